"""Tests of `decompose` with a high-pass filter."""

from pathlib import Path

import numpy as np
import pytest
from helpers import correlate_columns, get_data, read_sidecar, run_cli
from scipy import fft

import fmri_tcca
from fmri_tcca.method import exploration
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import Settings

VOXEL_COUNT, VOLUME_COUNT, TR_S = 300, 120, 2.0
TIMES_S = TR_S * np.arange(VOLUME_COUNT)


def simulate_series(time_courses=(), seed=0):
    """Return white noise plus `time_courses` on random maps, with shape (voxel_count, volume_count)."""
    rng = np.random.default_rng(seed)
    series = 1000 + rng.standard_normal((VOXEL_COUNT, VOLUME_COUNT))
    for time_course in time_courses:
        series += np.outer(rng.standard_normal(VOXEL_COUNT), time_course)
    return series.astype(np.float32)


def decompose_series(series, baseline_shifts=(), **options):
    volume_selection = VolumeSelection(np.ones(VOLUME_COUNT, bool), baseline_shifts=baseline_shifts)
    context = RunContext(TR_S, volume_selection, VoxelLayout(VOXEL_COUNT))
    return exploration.decompose(series.copy(), context, Settings(**options))


def measure_stopband_fraction(time_courses, period_s):
    """Return the fraction of the power of `time_courses`, with time on axis 0, at periods of at least `period_s`."""
    power = fft.dct(time_courses - time_courses.mean(0), axis=0, norm="ortho") ** 2
    is_stopband = np.arange(len(power)) * period_s <= 2 * len(power) * TR_S
    return power[is_stopband].sum() / power.sum()


@pytest.mark.parametrize(("high_pass", "expected_index"), [(None, 3), (40, 0), (1 / 40, 0)])
def test_high_pass_ranks_task_above_drift(high_pass, expected_index):
    task, *drifts = (np.cos(2 * np.pi * (TIMES_S + TR_S / 2) / period_s) for period_s in (20, 60, 80, 120))
    result = decompose_series(simulate_series([task, *drifts]), components=4, high_pass=high_pass)
    assert correlate_columns(result.components.time_courses, task)[expected_index, 0] > 0.95


def test_high_pass_removes_stopband_from_components():
    random_walks = np.random.default_rng(1).standard_normal((4, VOLUME_COUNT)).cumsum(1)
    result = decompose_series(simulate_series(random_walks), components=4, high_pass=40)
    assert measure_stopband_fraction(result.components.time_courses, 40) < 1e-3


@pytest.mark.parametrize(("high_pass", "baseline_shifts"), [(40, ()), (40, (50,)), (1000, ())])
def test_high_pass_result_restores_original_series(high_pass, baseline_shifts):
    series = simulate_series([np.sin(TIMES_S / 15)])
    result = decompose_series(series, baseline_shifts, components=4, high_pass=high_pass)
    restored = result.runs[0].get_centred_series(slice(None))
    np.testing.assert_allclose(restored, series - series.mean(1, keepdims=True), atol=1e-3)


def test_high_pass_p_values_are_calibrated():
    """An unfiltered null distribution would give p values near 1, because the filter lowers the autocorrelation."""
    results = [decompose_series(simulate_series(seed=seed), components=4, high_pass=20) for seed in range(10)]
    assert 0.25 < np.mean([result.components.metrics["p_value"][0] for result in results]) < 0.75


def test_high_pass_limits_component_count():
    with pytest.raises(fmri_tcca.TccaError, match=r"`components` must be at most 93 .* `high_pass`"):
        decompose_series(simulate_series(), components=94, high_pass=20)


def test_apply_uses_stored_high_pass(bold_path):
    run_cli("decompose", bold_path, "parts", "--high-pass", 40)
    assert read_sidecar("parts")["Settings"]["high_pass"] == 40
    run_cli("apply", bold_path, "parts", "cleaned.nii.gz", "--noise", 1)
    is_fitted = get_data(Path("parts_mask.nii.gz")) > 0
    assert measure_stopband_fraction(get_data(Path("cleaned.nii.gz"))[is_fitted].T, 40) < 1e-4


def test_python_high_pass_filters_mixing(small_simulation):
    assert measure_stopband_fraction(fmri_tcca.decompose(small_simulation.bold, high_pass=40).mixing, 40) < 1e-3
