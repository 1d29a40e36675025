"""One fit and one edit record for an fMRIPrep acquisition in two volume spaces, CIFTI and GIFTI."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import (
    detrend_series,
    get_data,
    make_image,
    make_motion_columns,
    read_directory,
    run_cli,
    save_image,
    validate_bids,
    write_events,
    write_json,
    write_table,
)
from nibabel import cifti2, gifti
from scipy import ndimage

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator

GRID_SHAPE = (26, 30, 22)
VOLUME_COUNT = 110
FMRIPREP_ROOT = Path("raw/derivatives/fmriprep")
RUN_PREFIX = "sub-01/func/sub-01_task-go"
SPACES = {  # the spatial entities and the file extension of each image
    "anatomical": ("space-T1w", ".nii.gz"),
    "template": ("space-MNI152NLin2009cAsym", ".nii.gz"),
    "cifti": ("space-fsLR_den-91k", ".dtseries.nii"),
    "left": ("hemi-L_space-fsaverage", ".func.gii"),
    "right": ("hemi-R_space-fsaverage", ".func.gii"),
}


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=51, shape=GRID_SHAPE, volumes=VOLUME_COUNT)


@pytest.fixture(autouse=True)
def dataset(simulation, tmp_path, monkeypatch):
    """The simulated run as an fMRIPrep derivative in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    write_dataset(simulation, get_data(simulation.bold))


def get_input_path(space, extension=None):
    """Return the path of fMRIPrep's image in `space`, or of the file with the same stem and `extension`."""
    entities, image_extension = SPACES[space]
    desc_entity = "_desc-preproc" if image_extension == ".nii.gz" else ""
    return FMRIPREP_ROOT / f"{RUN_PREFIX}_{entities}{desc_entity}_bold{extension or image_extension}"


def get_output_stem(space, output_directory="out"):
    entities, _ = SPACES[space]
    return f"{output_directory}/{RUN_PREFIX}_{entities}_desc-tcca_bold"


def resample_to_spaces(simulation, data):
    """Return the 4D `data` in each space. A surface is the brain's outer voxels, as (vertex_count, volume_count)."""
    brain_mask = get_data(simulation.mask) > 0
    surface_series = data[brain_mask & ~ndimage.binary_erosion(brain_mask, iterations=2)]
    left_series, right_series = np.array_split(surface_series, 2)
    return {
        "anatomical": data,
        "template": ndimage.zoom(data, (1.1, 0.9, 1, 1), order=1),
        "cifti": surface_series,
        "left": left_series,
        "right": right_series,
    }


def build_image(simulation, series, extension):
    """Return `series`, with time on the last axis, as an image in the format of `extension`."""
    if extension == ".nii.gz":
        return make_image(simulation.bold, series)
    if extension == ".dtseries.nii":
        brain_model_axis = cifti2.BrainModelAxis.from_mask(np.ones(len(series)), "CortexLeft")
        return cifti2.Cifti2Image(series.T, (cifti2.SeriesAxis(0, 2, VOLUME_COUNT), brain_model_axis))
    return gifti.GiftiImage(darrays=[gifti.GiftiDataArray(volume.copy(), "time series") for volume in series.T])


def write_dataset(simulation, data):
    """Write a raw dataset with the events of `simulation`, and a derivative with the 4D `data` in each space."""
    write_json(Path("raw/dataset_description.json"), Name="Raw", BIDSVersion="1.10.0")
    write_json(FMRIPREP_ROOT / "dataset_description.json", Name="Preprocessed", DatasetType="derivative")
    write_events(Path(f"raw/{RUN_PREFIX}_events.tsv"), [event for event in simulation.events if event[0] > 0])
    write_table(FMRIPREP_ROOT / f"{RUN_PREFIX}_desc-confounds_timeseries.tsv", make_motion_columns(simulation.motion))
    metadata = {"RepetitionTime": 2.0, "TaskName": "go", "SliceTimingCorrected": True, "StartTime": 0.0}
    for space, series in resample_to_spaces(simulation, data.astype(np.float32)).items():
        _, extension = SPACES[space]
        save_image(build_image(simulation, series, extension), get_input_path(space))
        write_json(get_input_path(space, ".json"), **metadata)


def run_participant_level(*options, output_directory="out", status=0):
    return run_cli("bids", FMRIPREP_ROOT, output_directory, "participant", *options, status=status)


def read_sidecar(space):
    return json.loads(Path(f"{get_output_stem(space)}.json").read_text())


def read_cleaned_series(space, output_directory):
    """Return the cleaned image in `space` as an array with time on the last axis."""
    _, extension = SPACES[space]
    image = nib.load(get_output_stem(space, output_directory) + extension)
    if extension == ".func.gii":
        return image.agg_data()
    return get_data(image).T if extension == ".dtseries.nii" else get_data(image)


def measure_retention(simulation, injected_data, output_directory):
    """Clean the run with `injected_data` added, and return the retained fraction in each space.

    The baseline is the result in the directory `out`.
    """
    write_dataset(simulation, get_data(simulation.bold) + injected_data)
    run_participant_level(output_directory=output_directory)
    fractions = {}
    for space, injected_series in resample_to_spaces(simulation, detrend_series(injected_data)).items():
        difference = read_cleaned_series(space, output_directory) - read_cleaned_series(space, "out")
        fractions[space] = (difference * injected_series).sum() / (injected_series**2).sum()
    return fractions


def test_shared_fit_cleans_every_space(simulation):
    assert "5 done" in run_participant_level()
    assert len({Path(f"{get_output_stem(space)}_mixing.tsv").read_text() for space in SPACES}) == 1
    assert len({tuple(read_sidecar(space)["Weights"]) for space in SPACES}) == 1
    assert "1 run" in run_cli("group", "out")
    validate_bids("out")

    design_generator = DesignGenerator(np.random.default_rng(0), VOLUME_COUNT, 2)
    squared_distances = ((np.indices(GRID_SHAPE).T - [13, 5, 12]) ** 2).sum(-1).T
    has_neural_signal = get_data(simulation.truth).std(3) > 0
    activation_map = 12 * np.exp(-squared_distances / 10) * has_neural_signal
    activation = activation_map[..., None] * design_generator.draw_blocks()
    motion_map = 0.06 * np.gradient(get_data(simulation.bold).mean(3), axis=0)
    slow_motion = motion_map[..., None] * design_generator.draw_resting_signal()

    signal_retention = measure_retention(simulation, activation, "signal")
    assert min(signal_retention.values()) > 0.9
    motion_retention = measure_retention(simulation, slow_motion, "motion")
    for space in ("cifti", "left", "right"):  # The volumes also have voxels outside the mask.
        assert motion_retention[space] < 0.4


def test_hemispheres_fitted_jointly_without_volumes():
    sinusoids = np.sin(np.outer(np.arange(VOLUME_COUNT), [2.0, 2.7]))  # one column for each hemisphere
    for hemisphere, sinusoid in zip(("left", "right"), sinusoids.T):
        image = nib.load(get_input_path(hemisphere))
        for data_array, amplitude in zip(image.darrays, sinusoid):
            data_array.data = data_array.data + np.float32(15 * amplitude)
        nib.save(image, get_input_path(hemisphere))
    for space in ("anatomical", "template", "cifti"):
        get_input_path(space).unlink()

    assert "2 done" in run_participant_level("--space", "fsaverage")
    assert read_sidecar("left")["MixingChecksum"] == read_sidecar("right")["MixingChecksum"]
    mixing = np.loadtxt(f"{get_output_stem('left')}_mixing.tsv", skiprows=1)
    _, residual_sums_of_squares, *_ = np.linalg.lstsq(mixing, detrend_series(sinusoids.T).T)
    sinusoid_sum_of_squares = VOLUME_COUNT / 2
    assert (residual_sums_of_squares < 0.01 * sinusoid_sum_of_squares).all()


def test_rerun_adds_unselected_spaces():
    assert "2 done" in run_participant_level("--space", "fsaverage")
    assert "3 done, 2 skipped" in run_participant_level()


def test_edits_propagate_and_persist():
    """Edits from `apply`, a metrics table and a label file reach every space, and remain until `--discard-edits`."""
    run_participant_level()
    original_files = read_directory(Path("out"))
    automatic_weights = np.array(read_sidecar("anatomical")["Weights"])
    edited_indices = np.flatnonzero(automatic_weights == 0)[:3]
    apply_index, table_index, label_file_index = edited_indices

    template_stem = get_output_stem("template")
    edit_options = ["--noise", apply_index + 1, "--overwrite"]
    run_cli("apply", get_input_path("template"), template_stem, f"{template_stem}.nii.gz", *edit_options)

    metrics_path = f"{get_output_stem('cifti')}_metrics.tsv"
    metrics = pd.read_csv(metrics_path, sep="\t")
    metrics.loc[table_index, "label"] = "noise"
    metrics.to_csv(metrics_path, sep="\t", index=False)

    label_path = Path(f"{get_output_stem('anatomical')}_labels.txt")
    noise_numbers = np.flatnonzero(read_sidecar("anatomical")["Weights"]) + 1
    label_path.write_text(str([*noise_numbers.tolist(), int(label_file_index) + 1]))

    assert "5 done" in run_participant_level()
    for space in SPACES:
        weights = read_sidecar(space)["Weights"]
        assert [weights[index] for index in edited_indices] == [1, 1, 1]
    assert "5 skipped" in run_participant_level("--overwrite")
    assert "--discard-edits" in run_participant_level("--components", 20, "--overwrite", status=1)

    label_path.unlink()
    assert "5 done" in run_participant_level("--discard-edits")
    assert read_directory(Path("out")) == original_files


def test_rerun_rewrites_truncated_output():
    run_participant_level()
    output_path = Path(f"{get_output_stem('template')}.nii.gz")
    original_bytes = output_path.read_bytes()
    output_path.write_bytes(original_bytes[:-100])
    assert "1 done, 4 skipped" in run_participant_level()
    assert output_path.read_bytes() == original_bytes


@pytest.mark.filterwarnings("ignore:.*Generation of a mask")
def test_nilearn_reads_output_as_fmriprep(simulation):
    from nilearn.glm.first_level import first_level_from_bids
    from nilearn.interfaces.fmriprep import load_confounds
    from nilearn.maskers import NiftiLabelsMasker

    run_participant_level("--desc", "preproc", "--space", "T1w", output_directory="raw/derivatives/tcca")
    shutil.copy(get_input_path("anatomical"), f"raw/{RUN_PREFIX}_bold.nii.gz")
    brain_mask = get_data(simulation.mask) > 0
    network_maps = simulation.network_maps

    (model,), (image_paths,), (events,), (model_confounds,) = first_level_from_bids(
        "raw",
        "go",
        "T1w",
        derivatives_folder="derivatives/tcca",
        mask_img=simulation.mask,
        slice_time_ref=0,
        confounds_strategy=("motion", "scrub"),
    )
    z_map = model.fit(image_paths, events, model_confounds).compute_contrast("task")
    assert np.corrcoef(get_data(z_map)[brain_mask], network_maps[:, 0])[0, 1] > 0.4

    parcel_labels = np.zeros(GRID_SHAPE, np.int16)
    parcel_labels[brain_mask] = (network_maps.argmax(1) + 1) * (network_maps.max(1) > 6)
    masker = NiftiLabelsMasker(nib.Nifti1Image(parcel_labels, simulation.bold.affine), standardize=None)
    confounds, sample_mask = load_confounds(image_paths[0], strategy=("high_pass", "scrub"))
    parcel_series = masker.fit_transform(image_paths[0], confounds=confounds, sample_mask=sample_mask)
    true_series = simulation.network_courses if sample_mask is None else simulation.network_courses[sample_mask]
    correlations = [np.corrcoef(estimate, truth)[0, 1] for estimate, truth in zip(parcel_series.T, true_series.T)]
    assert np.median(correlations) > 0.8
