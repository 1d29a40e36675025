"""Baseline shifts are attributed to movement or to concatenation, and a misclassification is harmless."""

import numpy as np
import pytest
from helpers import get_data, make_image
from scipy import ndimage

import fmri_tcca

SHAPE = (24, 28, 20)
VOLUME_COUNT = 120


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=31, shape=SHAPE, volumes=VOLUME_COUNT, movement=0.5, thermal_noise=0.5, scalp=True)


@pytest.fixture(scope="module")
def brain_mask(simulation):
    return get_data(simulation.mask) > 0


def measure_median_correlation(series):
    """Return the median absolute correlation between a sample of the rows of `series`."""
    return np.median(abs(np.corrcoef(series[::20])))


def measure_step(series, volume):
    """Return the 99th percentile, over voxels, of the change between the 10-volume means on each side of `volume`."""
    mean_before = series[:, volume - 10 : volume].mean(1)
    mean_after = series[:, volume : volume + 10].mean(1)
    return np.quantile(abs(mean_after - mean_before), 0.99)


@pytest.mark.parametrize(
    ("shift_volume", "options"),
    [
        (60, {}),
        (108, {}),
        (60, {"keep_trend": False}),
        (25, {"censor": 0.5, "low_pass": 0.1, "keep_trend": False}),
        (60, {"run_starts": 0}),
    ],
)
def test_movement_step_removed_within_run(simulation, brain_mask, shift_volume, options, tmp_path):
    motion = np.zeros((VOLUME_COUNT, 6))
    motion[shift_volume:, 0] = 1.7
    motion[4:14:2, 1] = 1
    bold = get_data(simulation.bold)
    bold[..., shift_volume:] = ndimage.shift(bold[..., shift_volume:], (0.4, 0.7, 0.3, 0), order=1, mode="nearest")
    image = make_image(simulation.bold, bold)

    result = fmri_tcca.denoise(image, tmp_path / "out.nii", motion=motion, **options)
    assert result.sidecar["RunStarts"] == [0]
    assert result.sidecar["StepVolumes"] == [shift_volume]
    assert "--run-starts" in " ".join(result.sidecar["Warnings"])
    assert not result.sidecar["WreckedVolumes"]

    series = get_data(result.cleaned)[brain_mask]
    reference_series = get_data(fmri_tcca.denoise(simulation.bold, motion=motion, **options).cleaned)[brain_mask]
    assert measure_median_correlation(series) == pytest.approx(measure_median_correlation(reference_series), abs=0.05)
    max_step = 1.5 * measure_step(reference_series, shift_volume)
    assert measure_step(series, shift_volume) < max_step
    assert max_step < 0.3 * measure_step(bold[brain_mask], shift_volume)

    reapplied = fmri_tcca.apply(image, tmp_path / "out")
    np.testing.assert_array_equal(get_data(reapplied.cleaned), get_data(result.cleaned))


@pytest.mark.parametrize("keep_trend", [True, False])
def test_step_removed_at_ambiguous_run_start(simulation, brain_mask, keep_trend):
    """A detected run start could be a movement, so only an explicit `run_starts` preserves each run's mean."""
    bold = get_data(simulation.bold)
    bold[..., 60:] *= 1 + 0.1 * np.random.default_rng(0).standard_normal((*SHAPE, 1), "f4")
    image = make_image(simulation.bold, bold)

    result = fmri_tcca.denoise(image, keep_trend=keep_trend)
    assert result.sidecar["RunStarts"] == [0, 60]
    assert "--run-starts 0" in " ".join(result.sidecar["Warnings"])

    series = get_data(result.cleaned)[brain_mask]
    reference_series = get_data(fmri_tcca.denoise(simulation.bold, keep_trend=keep_trend).cleaned)[brain_mask]
    assert measure_median_correlation(series) == pytest.approx(measure_median_correlation(reference_series), abs=0.04)
    np.testing.assert_allclose(series.mean(1), bold[brain_mask].mean(1), atol=0.05)

    explicit_series = get_data(fmri_tcca.denoise(image, run_starts=[60]).cleaned)[brain_mask]
    np.testing.assert_allclose(explicit_series[:, 60:].mean(1), bold[brain_mask][:, 60:].mean(1), atol=0.05)


@pytest.mark.parametrize("volumes_before_start", [1, 2, 5])
@pytest.mark.parametrize("gain", [1.1, 0.9])
def test_run_start_ignores_preceding_motion(simulation, volumes_before_start, gain):
    bold = get_data(simulation.bold)
    bold[..., 70:] *= gain
    motion_volume = 70 - volumes_before_start
    bold[..., motion_volume] = ndimage.shift(bold[..., motion_volume], (0.7, 0.7, 0.3), order=1)
    sidecar = fmri_tcca.denoise(make_image(simulation.bold, bold)).sidecar
    assert sidecar["RunStarts"] == [0, 70]
    assert sidecar["StepVolumes"] == []
