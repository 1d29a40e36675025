"""Tests of the generalised least squares estimate and the shrinkage of artefact amplitudes, on synthetic series."""

from copy import replace
from typing import NamedTuple

import numpy as np
import pytest
from helpers import simulate_autoregressive
from scipy import fft

from fmri_tcca.core import spatial
from fmri_tcca.method import haemodynamics
from fmri_tcca.method.decomposition.subspace import fit_subspace
from fmri_tcca.method.removal import amplitudes
from fmri_tcca.method.run_context import Regressors, RunContext, VoxelLayout
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.method.volumes import VolumeSelection

TR_S = 2.0
VOLUME_COUNT = 160
VOXEL_COUNT = 3000
CONTEXT = RunContext(TR_S, VolumeSelection(np.ones(VOLUME_COUNT, bool)), VoxelLayout(VOXEL_COUNT))


class Mixture(NamedTuple):
    """Two sources in white noise. Source 0 is an artefact, and source 1 is a network."""

    maps: np.ndarray  # (voxel_count, 2)
    time_courses: np.ndarray  # (volume_count, 2)
    series: np.ndarray  # (voxel_count, volume_count)


@pytest.fixture
def mixture():
    """An artefact and a network in the same tenth of the voxels, whose time courses have a correlation of 0.5."""
    rng = np.random.default_rng(0)
    orthonormal_basis = np.linalg.qr(simulate_autoregressive(rng, [0.6, 0.6], VOLUME_COUNT)).Q
    time_courses = orthonormal_basis @ [[1, 0.5], [0, 0.75**0.5]]
    is_active = np.arange(VOXEL_COUNT) < 300
    maps = 20 * rng.standard_normal((VOXEL_COUNT, 2)) * is_active[:, None]
    series = maps @ time_courses.T + rng.standard_normal((VOXEL_COUNT, VOLUME_COUNT))
    return Mixture(maps, time_courses, np.asfortranarray(series, np.float32))


def compute_residual_std(series, subspace, context):
    power = (series**2).sum(1)
    return amplitudes.estimate_residual_std(power, np.ones(len(series), "f4"), subspace, context)


def fit_artefact_model(series, time_courses, weights, context=CONTEXT):
    """Return the artefact model of `series`, with one removal weight for each column of `time_courses`."""
    subspace = fit_subspace(series, context.is_usable, time_courses)
    residual_std = compute_residual_std(series, subspace, context)
    return amplitudes.estimate_artefacts(series, residual_std, context, subspace, np.array(weights), TUNING)


def measure_removed_fractions(mixture, model):
    """Return the coefficients of the artefact map and the network map in what `model` removes."""
    removed_map = model.maps @ model.time_courses.T @ mixture.time_courses[:, 0]
    return np.linalg.lstsq(mixture.maps, removed_map)[0]


def test_projectors_match_gls_formula():
    rng = np.random.default_rng(0)
    noise_time_courses = rng.standard_normal((VOLUME_COUNT, 3))
    signal_regressors = rng.standard_normal((VOLUME_COUNT, 5))
    bold_spectrum = haemodynamics.compute_hrf_spectrum(VOLUME_COUNT, TR_S)
    dct_matrix = fft.dct(np.eye(VOLUME_COUNT), norm="ortho", axis=0)
    is_drift = np.arange(VOLUME_COUNT) <= 2 * VOLUME_COUNT * TR_S / 128
    error_spectrum = 1 + TUNING.bold_variance * bold_spectrum[:-1] + TUNING.slow_variance * is_drift
    error_covariance = dct_matrix.T * error_spectrum @ dct_matrix + signal_regressors @ signal_regressors.T
    precision = np.linalg.inv(error_covariance)
    expected = precision @ noise_time_courses @ np.linalg.inv(noise_time_courses.T @ precision @ noise_time_courses)

    projectors = amplitudes.compute_gls_projectors(noise_time_courses, signal_regressors, bold_spectrum, TR_S, TUNING)
    np.testing.assert_allclose(projectors, expected, atol=1e-8)


def test_network_correlated_with_artefact_retained(mixture):
    model = fit_artefact_model(mixture.series, mixture.time_courses, [1, 0])
    artefact_fraction, network_fraction = measure_removed_fractions(mixture, model)
    assert artefact_fraction > 0.9
    assert abs(network_fraction) < 0.1  # Ordinary least squares would remove 0.5.

    lost_degrees_of_freedom = np.vdot(model.projectors, model.time_courses)
    removed_series = model.maps @ model.time_courses.T
    assert lost_degrees_of_freedom < 0.3
    assert not removed_series[1200:].any()


def test_task_regressor_reduces_signal_loss(mixture):
    """The network is outside the subspace, so only the task regressor identifies it as signal."""

    def measure_network_loss(task_regressors):
        context = replace(CONTEXT, regressors=Regressors(task=task_regressors))
        model = fit_artefact_model(mixture.series, mixture.time_courses[:, :1], [1.0], context)
        return measure_removed_fractions(mixture, model)[1]

    assert 0 < measure_network_loss(mixture.time_courses[:, 1:]) < 0.8 * measure_network_loss(None)


def test_weight_scales_removed_amplitude(mixture):
    model = fit_artefact_model(mixture.series, mixture.time_courses, [0.4, 0])
    artefact_fraction, _ = measure_removed_fractions(mixture, model)
    assert artefact_fraction == pytest.approx(0.4, rel=0.1)


def test_residual_std_has_floor():
    rng = np.random.default_rng(0)
    time_courses = np.linalg.qr(rng.standard_normal((VOLUME_COUNT, 2))).Q
    series = np.asfortranarray(rng.standard_normal((VOXEL_COUNT, VOLUME_COUNT)), np.float32)
    series[:100] = rng.standard_normal((100, 2)) @ time_courses.T  # no residual, as after thermal denoising
    subspace = fit_subspace(series, CONTEXT.is_usable, time_courses)
    residual_std = compute_residual_std(series, subspace, CONTEXT)
    np.testing.assert_allclose(residual_std[:100], 0.7, atol=0.02)
    assert residual_std[100:].mean() == pytest.approx(1, abs=0.02)


def test_shrinkage_retains_only_local_artefact():
    estimates = np.random.default_rng(0).standard_normal((4320, 10)).astype(np.float32)
    estimates[:432, 3] += 8
    tilings = spatial.build_tilings(4320, None, 512)
    shrunk_estimates, mean_filter = amplitudes.shrink_amplitudes(estimates, tilings, spatial_dependence=1)
    assert shrunk_estimates[:400, 3].mean() == pytest.approx(8, rel=0.05)
    assert shrunk_estimates[700:].std() < 0.03
    assert np.trace(mean_filter) < 0.2
