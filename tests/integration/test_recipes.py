"""The recipes in docs/recipes.md, run verbatim on simulated studies and compared with the ground truth."""

import re
import shlex
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import (
    ROOT,
    get_data,
    make_image,
    make_motion_columns,
    run_cli,
    save_image,
    write_events,
    write_json,
    write_table,
)
from nilearn.glm.first_level import FirstLevelModel
from nilearn.interfaces.fmriprep import load_confounds_strategy
from nilearn.maskers import NiftiLabelsMasker
from scipy import fft, ndimage

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator

SHAPE = (26, 30, 22)
TR_S = 2.0
FMRIPREP_DIRECTORY = Path("study/derivatives/fmriprep")
DISPLACEMENT_WEIGHTS = np.repeat([1, 50], 3)  # Rotations are converted to mm with a head radius of 50 mm.
Z_THRESHOLD = 3.09  # p < 0.001, one-sided

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*Generation of a mask")


def run_recipe(heading):
    """Run the command and the Python block of the section `heading`, and return the block's global variables."""
    page = (ROOT / "docs" / "recipes.md").read_text()
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    code_blocks = dict(re.findall(r"```(sh|py)\n(.*?)```", section, re.DOTALL))
    run_cli(*shlex.split(code_blocks["sh"])[1:])
    namespace = {}
    exec(code_blocks["py"], namespace)
    return namespace


def expand_confounds(columns):
    """Return a table of `columns`, their derivatives, and the squares of both."""
    table = pd.DataFrame(columns)
    table = table.join(table.diff().add_suffix("_derivative1"))
    return table.join((table**2).add_suffix("_power2"))


def build_fmriprep_confounds(simulation, bold):
    """Return a confounds table with fMRIPrep's columns for the array `bold`, which is derived from `simulation`."""
    brain_mask = get_data(simulation.mask) > 0
    grey_mask = get_data(simulation.truth).std(3) > 0
    mean_image = bold.mean(3)
    is_darker_than_grey = mean_image < np.median(mean_image[grey_mask])
    tissue_signals = {
        "white_matter": bold[brain_mask & ~grey_mask & is_darker_than_grey].mean(0),
        "csf": bold[brain_mask & ~grey_mask & ~is_darker_than_grey].mean(0),
    }
    table = expand_confounds(make_motion_columns(simulation.motion) | tissue_signals)

    motion_derivatives = table.filter(regex="^(trans|rot)_._derivative1$")
    table["framewise_displacement"] = motion_derivatives.abs() @ DISPLACEMENT_WEIGHTS
    dvars = np.r_[np.nan, np.sqrt(np.mean(np.diff(bold[brain_mask]) ** 2, axis=0))]
    table["std_dvars"] = dvars / np.nanmedian(dvars)

    volume_count = len(table)
    volume_indices = np.arange(volume_count)
    for order in range(1, int(2 * volume_count * TR_S / 128)):
        table[f"cosine{order - 1:02}"] = np.cos(np.pi * order * (volume_indices + 0.5) / volume_count)
    for outlier_index, volume in enumerate(np.flatnonzero(table["std_dvars"] > 1.5)):
        table[f"motion_outlier{outlier_index:02}"] = (volume_indices == volume).astype(int)
    return table


def write_study(simulation, bold, task):
    """Write the array `bold` as the fMRIPrep output of a study with one run of `task`, and return the image's path."""
    write_json(Path("study/dataset_description.json"), Name="Raw", BIDSVersion="1.10.0")
    write_json(FMRIPREP_DIRECTORY / "dataset_description.json", Name="Preprocessed", DatasetType="derivative")
    prefix = FMRIPREP_DIRECTORY / f"sub-01/func/sub-01_task-{task}"
    image_path = save_image(make_image(simulation.bold, bold), Path(f"{prefix}_space-T1w_desc-preproc_bold.nii.gz"))
    write_json(Path(f"{prefix}_space-T1w_desc-preproc_bold.json"), RepetitionTime=TR_S, StartTime=0)
    confounds = build_fmriprep_confounds(simulation, bold)
    confounds.to_csv(f"{prefix}_desc-confounds_timeseries.tsv", sep="\t", index=False, na_rep="n/a")
    write_json(Path(f"{prefix}_desc-confounds_timeseries.json"))
    return image_path


def build_atlas(truth):
    """Return labels for the voxels with signal in `truth`, by cubes of side 6. Regions under 25 voxels are omitted."""
    cube_coordinates = np.indices(SHAPE).T // 6
    labels = (cube_coordinates @ [1, 5, 25] + 1).T * truth.any(3)
    region_sizes = np.bincount(labels.ravel())
    labels[region_sizes[labels] < 25] = 0
    return labels


def compute_true_connectome(truth, labels):
    """Return the correlations between the regional means of `truth`, within the recipe's passband."""
    region_series = np.array([truth[labels == label].mean(0) for label in np.unique(labels)[1:]])
    volume_count = truth.shape[3]
    frequencies_hz = np.arange(volume_count) / (2 * volume_count * TR_S)
    is_in_passband = (frequencies_hz > 0.008) & (frequencies_hz <= 0.1)
    return np.corrcoef(fft.idct(fft.dct(region_series) * is_in_passband))


def compute_nilearn_connectome(image_path, atlas_path, strategy):
    """Return the connectome of `image_path` after nilearn's confound regression `strategy`."""
    confounds, sample_mask = load_confounds_strategy(str(image_path), strategy)
    masker = NiftiLabelsMasker(str(atlas_path), standardize=None, low_pass=0.1, t_r=TR_S)
    region_series = masker.fit_transform(str(image_path), confounds=confounds, sample_mask=sample_mask)
    return np.corrcoef(region_series.T)


def test_task_recipe_detects_network_despite_outlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulation = fmri_tcca.simulate(seed=61, shape=SHAPE, volumes=150, movement=3)
    brain_mask = get_data(simulation.mask) > 0
    task_map = simulation.network_maps[:, 0]
    is_active = task_map > 0.3 * task_map.max()
    event_rows = [(onset_s, duration_s, "faces") for onset_s, duration_s, _ in simulation.events]
    events_path = write_events(Path("study/sub-01/func/sub-01_task-faces_events.tsv"), event_rows)
    events = pd.read_csv(events_path, sep="\t")

    def count_detections(z_map):
        return (get_data(z_map)[brain_mask][is_active] > Z_THRESHOLD).sum()

    # The two baselines are fitted to the run without the outlier volume.
    model = FirstLevelModel(t_r=TR_S, smoothing_fwhm=6, mask_img=simulation.mask)
    denoised_image = fmri_tcca.denoise(simulation.bold, events=events).cleaned
    denoised_count = count_detections(model.fit(denoised_image, events).compute_contrast("faces"))
    raw_count = count_detections(model.fit(simulation.bold, events).compute_contrast("faces"))

    bold = get_data(simulation.bold)
    bold[..., 70] *= 0.3
    shutil.copy(write_study(simulation, bold, "faces"), "study/sub-01/func/sub-01_task-faces_bold.nii.gz")
    namespace = run_recipe("A task, with nilearn")
    assert namespace["kept"][0].tolist() == [volume for volume in range(150) if volume != 70]

    z_map_path = Path("sub-01_z.nii.gz")
    recipe_count = count_detections(z_map_path)
    assert recipe_count >= 0.95 * denoised_count
    assert recipe_count > raw_count
    assert recipe_count > 0.5 * is_active.sum()
    null_z_scores = get_data(z_map_path)[brain_mask][task_map < 0.1]
    assert np.mean(null_z_scores > Z_THRESHOLD) < 0.02


def test_connectome_recipe_matches_best_nilearn_strategy(tmp_path, monkeypatch):
    recipe_errors = []
    nilearn_errors = {"simple": [], "scrubbing": []}
    for seed, movement in enumerate([1, 3, 3], start=70):
        working_directory = tmp_path / str(seed)
        working_directory.mkdir()
        monkeypatch.chdir(working_directory)
        simulation = fmri_tcca.simulate(seed=seed, shape=SHAPE, volumes=200, movement=movement, task=False)
        image_path = write_study(simulation, get_data(simulation.bold), "rest")
        truth = get_data(simulation.truth)
        labels = build_atlas(truth)
        atlas_path = save_image(nib.Nifti1Image(labels.astype("i2"), simulation.bold.affine), Path("atlas.nii.gz"))
        true_connectome = compute_true_connectome(truth, labels)

        namespace = run_recipe("A connectome")
        displacements_mm = abs(np.diff(simulation.motion, axis=0)) @ DISPLACEMENT_WEIGHTS
        assert namespace["keep"].sum() == 200 - (displacements_mm > 0.5).sum()
        true_correlations = true_connectome[namespace["edges"]]
        z_scores = namespace["z_scores"]
        assert np.mean(z_scores[true_correlations > 0.6] > 1.96) > 0.95
        assert np.mean(abs(z_scores[abs(true_correlations) < 0.1]) > 1.96) < 0.06

        recipe_errors.append(np.mean((namespace["connectome"] - true_connectome) ** 2))
        for strategy, errors in nilearn_errors.items():
            connectome = compute_nilearn_connectome(image_path, atlas_path, strategy)
            errors.append(np.mean((connectome - true_connectome) ** 2))
    assert np.mean(recipe_errors) < 1.1 * min(np.mean(errors) for errors in nilearn_errors.values())


def test_removed_subspace_corrects_residual_variance(tmp_path):
    """The run has 20 high-frequency artefacts in white noise of variance 100. The subspace must not absorb a task."""
    rng = np.random.default_rng(0)
    volume_count = 120
    simulation = fmri_tcca.simulate(seed=62, shape=SHAPE, volumes=volume_count)
    spectra = rng.standard_normal((20, volume_count)) * (np.arange(volume_count) > 70)
    time_courses = fft.idct(spectra, norm="ortho")
    maps = 40 * ndimage.gaussian_filter(rng.standard_normal((*SHAPE, 20)), (1, 1, 1, 0))
    noise = 10 * rng.standard_normal((*SHAPE, volume_count))
    bold = get_data(simulation.bold).mean(3, keepdims=True) + noise + maps @ time_courses

    image = make_image(simulation.bold, bold.astype("f4"))
    result = fmri_tcca.denoise(image, tmp_path / "out.nii", mask=simulation.mask)
    removed_subspace = pd.read_csv(result.files["confounds"], sep="\t").filter(like="tcca_freedom").to_numpy()
    brain_series = get_data(result.cleaned)[get_data(simulation.mask) > 0].astype(float)

    def estimate_residual_variance(design):
        residual_sums_of_squares = np.linalg.lstsq(design, brain_series.T)[1]
        return residual_sums_of_squares.mean() / (volume_count - design.shape[1])

    trend = np.vander(np.linspace(-1, 1, volume_count), 3)
    uncorrected_variance = estimate_residual_variance(trend)
    assert uncorrected_variance < 88
    assert estimate_residual_variance(np.c_[trend, removed_subspace]) == pytest.approx(100, abs=3)
    assert result.sidecar["DegreesOfFreedomLeft"] == pytest.approx(117 * uncorrected_variance / 100, abs=3)

    task = DesignGenerator(rng, volume_count, TR_S).draw_blocks()
    assert np.sum((task @ removed_subspace) ** 2) < 0.03 * (task @ task)


def test_regressors_exports_subspace_and_censoring(large_simulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bold = get_data(large_simulation.bold)
    bold[..., 40] = 0
    fmri_tcca.denoise(make_image(large_simulation.bold, bold), "out.nii", dummy_scans=2, motion=large_simulation.motion)
    censored_volumes = [0, 1, 40]
    table_path = "out_confounds.tsv"
    table = pd.read_csv(table_path, sep="\t")
    removed_subspace = table.filter(like="tcca_freedom").to_numpy()

    run_cli("regressors", table_path, "spm.txt")
    spike_regressors = np.eye(150)[:, censored_volumes]
    np.testing.assert_allclose(np.loadtxt("spm.txt"), np.c_[removed_subspace, spike_regressors])

    run_cli("regressors", table_path, "afni.1D", "--censor-file", "censor.1D", "--columns", "trans_?")
    translations = table[["trans_x", "trans_y", "trans_z"]]
    np.testing.assert_allclose(np.loadtxt("afni.1D"), np.c_[removed_subspace, translations])
    expected_flags = ["0" if volume in censored_volumes else "1" for volume in range(150)]
    assert Path("censor.1D").read_text().split() == expected_flags

    assert "exists" in run_cli("regressors", table_path, "spm.txt", status=4)
    assert "the input" in run_cli("regressors", table_path, table_path, "--overwrite", status=4)
    duplicate_message = run_cli("regressors", table_path, "same.1D", "--censor-file", "same.1D", status=4)
    assert "--censor-file must differ from the output" in duplicate_message
    unrelated_path = write_table(Path("unrelated.tsv"), {"a": [1, 2]})
    assert "fmri-tcca wrote" in run_cli("regressors", unrelated_path, "unrelated.txt", status=3)
