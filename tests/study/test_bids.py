"""Discovery of a BIDS dataset's acquisitions, and the derivative dataset that is written for them."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import (
    get_data,
    make_image,
    make_motion_columns,
    run_cli,
    save_image,
    validate_bids,
    write_events,
    write_json,
    write_table,
)

from fmri_tcca.parameters import ExecutionOptions, Inputs, Selection, Settings
from fmri_tcca.study.bids import Dataset

FMRIPREP_ROOT = Path("raw/derivatives/fmriprep")
TEMPLATE_SPACE = "space-MNI152NLin2009cAsym_res-2"

# The file name endings that each version of fMRIPrep writes for one run.
FMRIPREP_OUTPUTS = {
    "1.5": [
        "desc-confounds_regressors.tsv",
        "space-T1w_desc-preproc_bold.nii.gz",
        "space-T1w_desc-preproc_bold.json",
        "space-T1w_desc-brain_mask.nii.gz",
        "space-T1w_boldref.nii.gz",
        "space-fsaverage5_hemi-L.func.gii",
        "space-fsaverage5_hemi-R.func.gii",
        "space-fsLR_den-91k_bold.dtseries.nii",
        "space-fsLR_den-91k_bold.dtseries.json",
        "space-MNI152NLin6Asym_desc-smoothAROMAnonaggr_bold.nii.gz",
    ],
    "20.2": [
        "desc-confounds_timeseries.tsv",
        "space-fsLR_den-91k_bold.dtseries.nii",
        "space-fsLR_den-91k_bold.json",
        "space-fsLR_den-91k_bold.dtseries.json",
        "space-fsaverage5_hemi-L_bold.func.gii",
        "space-fsaverage5_hemi-L_bold.json",
        "space-MNIPediatricAsym_cohort-1_desc-preproc_bold.nii.gz",
        "space-MNIPediatricAsym_cohort-1_desc-preproc_bold.json",
        "space-MNIPediatricAsym_cohort-2_desc-preproc_bold.nii.gz",
        "space-MNIPediatricAsym_cohort-2_desc-preproc_bold.json",
    ],
    "23": [
        "desc-confounds_timeseries.tsv",
        "echo-1_desc-preproc_bold.nii.gz",
        "echo-1_desc-preproc_bold.json",
        "echo-2_desc-preproc_bold.nii.gz",
        "echo-2_desc-preproc_bold.json",
        "desc-brain_mask.nii.gz",
        "hemi-L_space-fsnative_bold.func.gii",
        "hemi-L_space-fsnative_bold.json",
        "space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.nii.gz",
        "space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.json",
    ],
    "25": [
        "part-mag_desc-confounds_timeseries.tsv",
        "part-mag_desc-coreg_boldref.nii.gz",
        "part-mag_desc-preproc_bold.nii.gz",
        "part-mag_desc-preproc_bold.json",
        "part-mag_desc-brain_mask.nii.gz",
        "part-mag_space-fsLR_den-91k_bold.dtseries.nii",
        "part-mag_space-fsLR_den-91k_bold.json",
        "part-mag_from-boldref_to-T1w_mode-image_desc-coreg_xfm.txt",
    ],
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def datasets(small_simulation, bold_path):
    """A raw dataset and its fMRIPrep derivative: two participants, two phase-encoding directions and two spaces."""
    write_json(Path("raw/dataset_description.json"), Name="Raw", BIDSVersion="1.10.0")
    write_json(Path("raw/task-go_bold.json"), RepetitionTime=1.9, TaskName="Go!")
    write_json(FMRIPREP_ROOT / "dataset_description.json", Name="Preprocessed", DatasetType="derivative")
    write_events(Path("raw/task-go_events.tsv"), small_simulation.events)
    write_events(Path("raw/sub-02/ses-a/func/sub-02_ses-a_task-go_dir-PA_events.tsv"), small_simulation.events[:2])
    motion_columns = make_motion_columns(small_simulation.motion)
    mask_image = make_image(small_simulation.mask, get_data(small_simulation.mask))
    for subject in ("01", "02"):
        for direction in ("AP", "PA"):
            prefix = f"sub-{subject}/ses-a/func/sub-{subject}_ses-a_task-go_dir-{direction}"
            save_image(nib.load(bold_path), Path(f"raw/{prefix}_bold.nii.gz"))
            write_table(FMRIPREP_ROOT / f"{prefix}_desc-confounds_timeseries.tsv", motion_columns)
            for space in ("space-T1w", TEMPLATE_SPACE):
                bold_stem = FMRIPREP_ROOT / f"{prefix}_{space}_desc-preproc_bold"
                shutil.copy(bold_path, bold_stem.with_suffix(".nii.gz"))
                write_json(bold_stem.with_suffix(".json"), RepetitionTime=2.0, TaskName="Go!")
                save_image(mask_image, FMRIPREP_ROOT / f"{prefix}_{space}_desc-brain_mask.nii.gz")


def write_placeholder_dataset(name_endings):
    """Write one run's files without image data, each with a macOS AppleDouble file, and return their dataset."""
    for ending in name_endings:
        for name_prefix in ("", "._"):
            write_json(Path(f"fmriprep/sub-01/func/{name_prefix}sub-01_task-go_run-1_{ending}"), RepetitionTime=2)
    return Dataset(Path("fmriprep"), Selection())


def write_placeholder_series(*entity_strings):
    """Write an empty image and a sidecar for each of `entity_strings`, and return their dataset."""
    for index, entities in enumerate(entity_strings):
        stem = Path(f"fmriprep/sub-01/func/sub-01_task-rest_{entities}_desc-preproc_bold")
        write_json(stem.with_suffix(".json"), RepetitionTime=2, EchoTime=0.01 * (index + 1))
        stem.with_suffix(".nii.gz").touch()
    return Dataset(Path("fmriprep"), Selection())


def get_entity_string(path):
    """Return the argument of `write_placeholder_series` that produced `path`."""
    return path.name.removeprefix("sub-01_task-rest_").removesuffix("_desc-preproc_bold.nii.gz")


def plan_single_acquisition(dataset):
    """Return the images of the only acquisition in `dataset`. The image to fit is first."""
    (images,) = dataset.plan_acquisitions(Path("out"), Inputs(""), Settings(), ExecutionOptions(), "tcca")
    return images


def test_fmriprep_input_gives_valid_derivative(datasets, small_simulation):
    assert "8 done" in run_cli("bids", FMRIPREP_ROOT, "out", "participant", "--report")
    prefix = f"sub-02/ses-a/func/sub-02_ses-a_task-go_dir-PA_{TEMPLATE_SPACE}"
    sidecar = json.loads(Path(f"out/{prefix}_desc-tcca_bold.json").read_text())
    assert sidecar["Sources"] == [f"bids:source:{prefix}_desc-preproc_bold.nii.gz"]
    assert sidecar["TaskName"] == "Go!"
    assert "Resolution" in sidecar
    assert sidecar["VoxelsFitted"] == get_data(small_simulation.mask).sum()
    assert set(sidecar["Regressors"]) == {"motion", "task", "displacement"}
    assert not np.any(sidecar["Regressors"]["task"][40:])  # This run's events table has only the first two blocks.

    assert "4 runs, 0 flagged" in run_cli("bids", FMRIPREP_ROOT, "out", "group")
    validate_bids("out")
    assert "8 skipped" in run_cli("bids", FMRIPREP_ROOT, "out", "participant")


def test_raw_runs_inherit_root_sidecar(datasets):
    output_directory = Path("raw/derivatives/tcca")
    output = run_cli("bids", "raw", output_directory, "participant", "--participant_label", "sub-01", "--no-events")
    assert "2 done" in output
    stem = output_directory / "sub-01/ses-a/func/sub-01_ses-a_task-go_dir-AP_desc-tcca_bold"
    assert json.loads(stem.with_suffix(".json").read_text())["Regressors"] == {}
    assert nib.load(stem.with_suffix(".nii.gz")).header.get_zooms()[3] == pytest.approx(1.9)
    validate_bids(output_directory)


def test_dry_run_reports_without_writing(datasets):
    directory = FMRIPREP_ROOT / "sub-01/ses-a/func"
    mask_path = directory / "sub-01_ses-a_task-go_dir-AP_space-T1w_desc-brain_mask.nii.gz"
    shutil.copy(mask_path, mask_path.with_suffix(""))  # The .nii duplicate makes the mask ambiguous.
    annexed_path = directory / "sub-01_ses-a_task-go_dir-PA_space-T1w_desc-preproc_bold.nii.gz"
    annexed_path.unlink()
    annexed_path.symlink_to("missing")

    selection = ["--participant-label", "01", "sub-02", "--space", "T1w"]
    output = run_cli("bids", FMRIPREP_ROOT, "out", "participant", "--dry-run", *selection, status=1)
    assert "matches both" in output
    assert "datalad get" in output
    assert "TR 2 s (sidecar)" in output
    assert "MiB" in output
    assert "sub-02_ses-a_task-go_dir-PA_events.tsv" in output
    assert "2 failed, 2 ready" in output
    assert not Path("out").exists()


def test_invalid_labels_and_directories_rejected(datasets):
    assert "'03'" in run_cli("bids", "raw", "out", "participant", "--participant-label", "03", status=3)
    assert "another dataset" in run_cli("bids", "raw", FMRIPREP_ROOT, "participant", status=4)
    assert "contains no results" in run_cli("bids", "raw", "out", "group", status=3)


def test_selection_works_inside_dataset_directory(datasets, monkeypatch):
    monkeypatch.chdir(FMRIPREP_ROOT)
    write_json(Path("filter.json"), bold={"direction": ["PA"], "resolution": None, "session": "*"})
    arguments = ["bids", ".", "../tcca", "participant", "--dry-run", "--nprocs", "1"]
    arguments += ["--participant-label", "sub-01", "sub-02", "--session-label", "ses-a"]
    assert "8 ready" in run_cli(*arguments)
    assert "2 ready" in run_cli(*arguments, "--bids-filter-file", "filter.json")
    assert "session 'b'" in run_cli(*arguments, "b", status=3)


def test_unrelated_linked_dataset_events_ignored(datasets, small_simulation):
    """`DatasetLinks` usually has a container's mount point, which may now contain another study."""
    write_json(Path("other/dataset_description.json"), Name="Other")
    write_events(Path("other/task-go_events.tsv"), small_simulation.events)
    write_json(FMRIPREP_ROOT / "dataset_description.json", DatasetLinks={"raw": str(Path("other").absolute())})
    assert "other/" not in run_cli("bids", FMRIPREP_ROOT, "out", "participant", "--dry-run")

    moved_root = FMRIPREP_ROOT.rename("moved")
    output = run_cli("bids", moved_root, "out", "participant", "--participant-label", "01", "--space", "T1w")
    assert output.count("No events were found") == 2


@pytest.mark.parametrize(
    ("version", "series_count", "ignored_count"), [("1.5", 4, 1), ("20.2", 4, 0), ("23", 4, 0), ("25", 2, 0)]
)
def test_fmriprep_outputs_form_one_acquisition(version, series_count, ignored_count):
    dataset = write_placeholder_dataset(FMRIPREP_OUTPUTS[version])
    images = plan_single_acquisition(dataset)
    assert len(images) == series_count
    assert images[0].bold_path.name.endswith("desc-preproc_bold.nii.gz")
    for image in images:
        assert not image.pairing_error
        assert image.inputs.confounds
        assert image.inputs.metadata["RepetitionTime"] == 2
    ignored_paths = dataset.find_ignored_images()
    assert len(ignored_paths) == ignored_count
    assert all("AROMA" in path.name for path in ignored_paths)


def test_fmriprep_minimal_level_rejected():
    write_placeholder_dataset(["desc-coreg_boldref.nii.gz", "from-orig_to-boldref_mode-image_xfm.txt"])
    assert "--level full" in run_cli("bids", "fmriprep", "out", "participant", status=3)


@pytest.mark.parametrize(
    ("name_endings", "part_entity"),
    [
        (["echo-1_part-mag_bold.nii", "echo-2_part-mag_bold.nii", "echo-1_part-phase_bold.nii"], "_part-mag"),
        (["part-mag_bold.nii", "space-T1w_bold.nii"], ""),
    ],
)
def test_confounds_filename_has_common_entities(name_endings, part_entity):
    images = plan_single_acquisition(write_placeholder_dataset(name_endings))
    assert images[0].shared_table_path.name == f"sub-01_task-go_run-1{part_entity}_desc-confounds_timeseries.tsv"


@pytest.mark.filterwarnings("ignore:.*(slice_time_ref|StartTime|SliceTimingCorrected)")
def test_nilearn_finds_magnitude_run_confounds(small_simulation, bold_path):
    from nilearn.glm.first_level import first_level_from_bids
    from nilearn.interfaces.fmriprep import load_confounds

    prefix = "sub-01/func/sub-01_task-go_part-mag"
    write_json(Path("raw/dataset_description.json"), Name="Raw")
    write_events(Path(f"raw/{prefix}_events.tsv"), small_simulation.events)
    write_table(FMRIPREP_ROOT / f"{prefix}_desc-confounds_timeseries.tsv", make_motion_columns(small_simulation.motion))
    shutil.copy(bold_path, FMRIPREP_ROOT / f"{prefix}_space-T1w_desc-preproc_bold.nii.gz")
    run_cli("bids", FMRIPREP_ROOT, "raw/derivatives/tcca", "participant", "--desc", "preproc")

    _, [[image_path]], _, [[confounds]] = first_level_from_bids(
        "raw", "go", "T1w", img_filters=[("part", "mag")], derivatives_folder="derivatives/tcca"
    )
    assert Path(f"raw/derivatives/tcca/{prefix}_desc-confounds_timeseries.tsv").exists()
    motion, _ = load_confounds(image_path, strategy=["motion"], motion="basic", demean=False)
    assert len(motion) == 72
    assert motion["trans_x"].equals(confounds["trans_x"])


def test_run_space_fitted_with_echoes():
    """fMRIPrep omits the `space` entity from the echoes, although they are in `space-run`."""
    dataset = write_placeholder_series("echo-1", "echo-2", "space-MNI", "space-run")
    fitted_image, *_ = plan_single_acquisition(dataset)
    assert get_entity_string(fitted_image.bold_path) == "space-run"
    assert [get_entity_string(path) for path in fitted_image.inputs.echoes] == ["echo-1", "echo-2"]


def test_run_space_preferred_to_template():
    fitted_image, _ = plan_single_acquisition(write_placeholder_series("space-MNI", "space-run"))
    assert get_entity_string(fitted_image.bold_path) == "space-run"


@pytest.mark.parametrize("padding", ["", "0", "00"])
def test_second_echo_fitted_despite_padding(padding):
    dataset = write_placeholder_series(*(f"echo-{padding}{index}" for index in (1, 2, 3)))
    fitted_image, *_ = plan_single_acquisition(dataset)
    assert get_entity_string(fitted_image.bold_path) == f"echo-{padding}2"
