"""The measures of a run's own noise, on white noise with sources of known variance."""

import numpy as np
import pytest

from fmri_tcca.evaluation import physiology, real_noise
from fmri_tcca.method import drift
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection

SLICE_COUNT = 12
VOLUME_COUNT = 150
TR_S = 2
POSITIONS = np.argwhere(np.ones((16, 16, SLICE_COUNT)))
SLICE_INDICES = POSITIONS[:, 2]
SOURCE_VARIANCE = 0.1
THERMAL_NOISE = np.random.default_rng(0).standard_normal((len(POSITIONS), VOLUME_COUNT))
SAMPLE_TIMES_S = TR_S * np.arange(VOLUME_COUNT)[:, None] + physiology.compute_slice_times(SLICE_COUNT, TR_S)
PHASES = {"cardiac": physiology.draw_cycles(physiology.CARDIAC, 1.1, SAMPLE_TIMES_S, np.random.default_rng(1))[0]}


class FixedRemoval:
    """A stand-in for `Removal` that subtracts the given series."""

    def __init__(self, series):
        self.get_voxel_series = series.__getitem__


def draw_source(name):
    """Return noise of the type `name`, or smooth low-frequency "signal", with a variance of `SOURCE_VARIANCE`."""
    rng = np.random.default_rng(2)
    amplitudes = rng.standard_normal((len(POSITIONS), 1))
    source = {
        "cardiac": amplitudes * np.cos(PHASES["cardiac"].T[SLICE_INDICES] + 1),
        "slice-locked": rng.standard_normal((SLICE_COUNT, VOLUME_COUNT))[SLICE_INDICES],
        "high-frequency": amplitudes * drift.build_cosines(VOLUME_COUNT, np.array([120])).T,
        "signal": np.sin(POSITIONS / 6).sum(1, keepdims=True) * drift.build_cosines(VOLUME_COUNT, np.array([20])).T,
    }[name]
    return source * np.sqrt(SOURCE_VARIANCE) / source.std()


def build_scorer(series, tr_s=TR_S, grid_positions=POSITIONS):
    context = RunContext(tr_s, VolumeSelection(np.ones(VOLUME_COUNT, bool)), VoxelLayout(len(series)))
    return real_noise.RealNoiseScorer(series, context, grid_positions, PHASES)


@pytest.mark.parametrize("name", ["cardiac", "slice-locked", "high-frequency"])
def test_source_variance_and_removal_measured(name):
    source = draw_source(name)
    scorer = build_scorer(THERMAL_NOISE + source)
    assert scorer.variances_before[name] == pytest.approx(SOURCE_VARIANCE / (1 + SOURCE_VARIANCE), rel=0.25)
    for amplitude_fraction, expected_fraction in [(0, 0), (0.5, 0.75), (1, 1)]:
        removed_fractions = scorer.measure_removal(FixedRemoval(amplitude_fraction * source))
        assert removed_fractions[name] == pytest.approx(expected_fraction, abs=0.04)


def test_signal_and_thermal_noise_not_counted():
    variances = build_scorer(THERMAL_NOISE + draw_source("signal")).variances_before
    assert all(abs(variance) < 0.05 * SOURCE_VARIANCE for variance in variances.values())


def test_inapplicable_measures_omitted():
    source = draw_source("high-frequency")
    removal = FixedRemoval(source)
    surface_scorer = build_scorer(THERMAL_NOISE + source, grid_positions=None)
    assert list(surface_scorer.measure_removal(removal)) == ["high-frequency"]
    assert "high-frequency" not in build_scorer(THERMAL_NOISE + source, tr_s=4).measure_removal(removal)
