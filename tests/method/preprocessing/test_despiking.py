"""Tests of spike detection."""

import numpy as np
import pytest
from scipy import ndimage

from fmri_tcca.method import drift
from fmri_tcca.method.preprocessing import despiking
from fmri_tcca.method.preprocessing.standardisation import preprocess_run
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.method.volumes import VolumeSelection


def test_median_deviations_match_scipy():
    series = np.random.default_rng(0).standard_normal((9, 40))
    expected = series - ndimage.median_filter(series, (1, 5), mode="mirror")
    np.testing.assert_allclose(despiking.compute_median_deviations(series.T).T, expected)


def test_spike_detection_ignores_slow_oscillation():
    spike_volumes = [20, 70]
    series = np.random.default_rng(0).standard_normal((2000, 100))
    series[:, spike_volumes] += 3
    series += 3 * np.sin(np.arange(100) / 4)
    context = RunContext(2.0, VolumeSelection(np.ones(100, bool)), VoxelLayout(2000))
    assert despiking.find_spikes(series, context, TUNING).volumes.tolist() == spike_volumes


def simulate_low_pass_surface(vertices_per_source):
    """Return a demeaned series of 1200 vertices and 300 volumes, filtered at 0.06 Hz, and its context.

    Groups of `vertices_per_source` consecutive vertices share a time course, as after smoothing. A quarter of the
    vertices also share a network time course.
    """
    rng = np.random.default_rng(0)
    passband = drift.build_cosines(300, np.arange(1, 36))
    sources = rng.standard_normal((1200 // vertices_per_source, passband.shape[1]))
    coefficients = np.repeat(sources, vertices_per_source, axis=0)
    coefficients[:300] += 2 * rng.standard_normal(passband.shape[1])
    context = RunContext(1.0, VolumeSelection(np.ones(300, bool)), VoxelLayout(1200))
    return (coefficients @ passband.T).astype(np.float32), context


@pytest.mark.parametrize("vertices_per_source", [1, 20])
def test_low_pass_peaks_are_not_spikes(vertices_per_source):
    series, context = simulate_low_pass_surface(vertices_per_source)
    spikes = despiking.find_spikes(preprocess_run(series, context).scaled, context, TUNING)
    assert spikes.volumes.tolist() == []


@pytest.mark.parametrize("vertices_per_source", [1, 20])
def test_spike_in_low_pass_surface_is_repaired(vertices_per_source):
    clean_series, context = simulate_low_pass_surface(vertices_per_source)
    spike = np.zeros_like(clean_series)
    spike[600:900, 150] = 3 * clean_series[600:900].std()
    preprocessed = preprocess_run(clean_series + spike, context)
    spikes = despiking.find_spikes(preprocessed.scaled, context, TUNING)
    removed = np.zeros_like(spike)
    removed[:, spikes.volumes] = spikes.maps * preprocessed.scale[:, None]
    assert abs(spikes.volumes - 150).max() <= 2
    assert np.sum((removed - spike) ** 2) < 0.05 * np.sum(spike**2)
