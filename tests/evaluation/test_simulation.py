"""Simulated runs: their artefacts, their ground truth and their files."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import ROOT, correlate_columns, detrend_series, get_brain_series, get_data, read_sidecar, run_cli

import fmri_tcca
from fmri_tcca.core.linalg import project_out
from fmri_tcca.evaluation import artefacts
from fmri_tcca.evaluation import simulation as simulation_module
from fmri_tcca.evaluation.strength import DEFAULT_ARTEFACT_VARIANCE
from fmri_tcca.method import drift
from fmri_tcca.parameters import ARTEFACTS

# The parameters of the fixture `small_simulation`.
SEED = 2
SHAPE = (14, 16, 12)
VOLUME_COUNT = 72


@pytest.mark.parametrize("artefact_name", ARTEFACTS)
def test_artefact_has_nominal_amplitude_and_preserves_truth(small_simulation, artefact_name):
    simulation = fmri_tcca.simulate(seed=SEED, shape=SHAPE, volumes=VOLUME_COUNT, artefacts=[artefact_name])
    brain_mask = get_data(small_simulation.mask) > 0
    artefact = (get_data(simulation.bold) - get_data(small_simulation.bold))[brain_mask]
    assert np.sqrt((artefact**2).mean()) == pytest.approx(7, rel=0.03)
    np.testing.assert_array_equal(get_data(simulation.truth), get_data(small_simulation.truth))


def test_low_noise_run_correlates_with_truth():
    simulation = fmri_tcca.simulate(shape=SHAPE, volumes=VOLUME_COUNT, movement=0, thermal_noise=0.1)
    truth = get_data(simulation.truth)
    peak_voxel = np.unravel_index(truth.var(3).argmax(), SHAPE)
    assert correlate_columns(get_data(simulation.bold)[peak_voxel], truth[peak_voxel]).item() > 0.8


@pytest.mark.parametrize("artefact_name", ["pulse", "breathing"])
def test_physiological_noise_is_weak(small_simulation, monkeypatch, artefact_name):
    percents = simulation_module.PHYSIOLOGICAL_PERCENTS | {artefact_name: 0}
    monkeypatch.setattr(simulation_module, "PHYSIOLOGICAL_PERCENTS", percents)
    series = get_brain_series(small_simulation, small_simulation.bold)
    baseline = fmri_tcca.simulate(seed=SEED, shape=SHAPE, volumes=VOLUME_COUNT)
    noise = series - get_brain_series(baseline, baseline.bold)
    assert 0.02 < noise.var() / detrend_series(series).var() < 0.04


def inject_cardiac_artefact(simulation, variance_ratio=DEFAULT_ARTEFACT_VARIANCE, seed=0):
    """Return `simulation.bold` as a float32 image with the artefact `pulse` added, and that artefact as a 4D array.

    The artefact's mean variance in the brain is `variance_ratio` times that of the detrended run. It is independent of
    the cardiac noise that the run already has, so compare the results of denoising with and without it.
    """
    bold = np.asarray(simulation.bold.dataobj, np.float32)
    brain_mask = np.asarray(simulation.mask.dataobj) > 0
    volume_count = bold.shape[3]
    tr_s = float(simulation.bold.header.get_zooms()[3])
    context = artefacts.ArtefactContext(
        bold.mean(3), brain_mask, np.argwhere(brain_mask), volume_count, tr_s, np.random.default_rng(seed)
    )
    run_variance = project_out(bold[brain_mask].T, drift.build_trend_basis(volume_count)).var()
    maps, time_courses = artefacts.generate_artefact("pulse", context, np.sqrt(variance_ratio * run_variance))
    artefact = np.zeros_like(bold)
    artefact[brain_mask] = maps @ time_courses.T
    return nib.Nifti1Image(bold + artefact, simulation.bold.affine, simulation.bold.header, dtype=np.float32), artefact


def test_cardiac_injection_returns_ground_truth(small_simulation):
    image, artefact = inject_cardiac_artefact(small_simulation, variance_ratio=0.02)
    np.testing.assert_allclose(get_data(image) - get_data(small_simulation.bold), artefact, atol=1e-3)
    assert image.header.get_zooms() == small_simulation.bold.header.get_zooms()
    brain_mask = get_data(small_simulation.mask) > 0
    run_variance = detrend_series(get_data(small_simulation.bold)[brain_mask]).var()
    assert artefact[brain_mask].var() == pytest.approx(0.02 * run_variance, rel=0.01)
    assert not artefact[~brain_mask].any()


def test_cardiac_artefact_is_sparse_and_independent_of_intensity(large_simulation):
    brain_mask = get_data(large_simulation.mask) > 0
    variances = inject_cardiac_artefact(large_simulation)[1][brain_mask].var(1)
    assert variances[variances > np.quantile(variances, 0.9)].sum() > 0.8 * variances.sum()
    assert correlate_columns(variances, get_data(large_simulation.bold)[brain_mask].mean(1)).item() < 0.15


def test_command_writes_run_motion_and_events(bold_path, small_simulation):
    run_cli("simulate", "sim.nii.gz", "--shape", *SHAPE, "--volumes", VOLUME_COUNT, "--seed", SEED)
    np.testing.assert_array_equal(get_data(Path("sim.nii.gz")), get_data(bold_path))
    assert read_sidecar("sim")["SliceTiming"][:3] == pytest.approx([0, 1, 2 / SHAPE[2]], abs=1e-6)

    result = fmri_tcca.denoise("sim.nii.gz", motion="sim_motion.par", events="sim_events.tsv")
    regressors = result.sidecar["Regressors"]
    np.testing.assert_allclose(regressors["motion"], small_simulation.motion, atol=1e-6)
    task_time_course = small_simulation.network_courses[:, 0]
    assert correlate_columns(np.array(regressors["task"]), task_time_course).item() > 0.999


def test_sample_data_under_two_megabytes():
    assert sum(path.stat().st_size for path in (ROOT / "data").iterdir()) < 2e6
