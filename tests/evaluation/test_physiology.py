"""Synthetic physiological noise: slice timing, the variable rate, and its sampling by slices."""

import numpy as np
import pytest

from fmri_tcca.evaluation import physiology
from fmri_tcca.evaluation.artefacts import ArtefactContext


@pytest.mark.parametrize(
    ("slice_count", "tr_s", "expected_times_s"),
    [(1, 2, [0]), (5, 1, [0, 0.6, 0.2, 0.8, 0.4]), (8, 0.2, [0, 0.1, 0.05, 0.15] * 2), (3, 0.01, [0, 0, 0])],
)
def test_slice_times_are_interleaved_and_multiband(slice_count, tr_s, expected_times_s):
    np.testing.assert_allclose(physiology.compute_slice_times(slice_count, tr_s), expected_times_s)


@pytest.mark.parametrize("process", [physiology.CARDIAC, physiology.RESPIRATORY])
def test_cycles_have_nominal_rate_and_variation(process):
    times_s = np.arange(0, 2000, 0.5)
    phases, amplitudes = physiology.draw_cycles(process, 0.8, times_s, np.random.default_rng(0))
    onsets_s = np.interp(2 * np.pi * np.arange(1, phases[-1] // (2 * np.pi)), phases, times_s)
    durations_s = np.diff(onsets_s)
    assert durations_s.mean() == pytest.approx(1 / 0.8, rel=0.02)
    assert durations_s.std() / durations_s.mean() == pytest.approx(process.duration_variation, rel=0.15)
    assert amplitudes.std() == pytest.approx(process.amplitude_variation, rel=0.15)


@pytest.mark.parametrize("tr_s", [0.5, 2, 3.5])
def test_noise_matches_direct_sampling_at_slice_times(tr_s):
    slice_count, volume_count = 30, 80
    positions = np.argwhere(np.ones((1, 1, slice_count)))
    image = np.ones((1, 1, slice_count))
    delays_s = np.linspace(0, 0.3, slice_count)
    context = ArtefactContext(image, image > 0, positions, volume_count, tr_s, np.random.default_rng(0))
    maps, time_courses = context.draw_physiological_noise(physiology.CARDIAC, np.ones(slice_count), delays_s)

    rng = np.random.default_rng(0)
    frequency_hz = rng.uniform(*physiology.CARDIAC.frequency_range_hz)
    times_s = tr_s * np.arange(volume_count)[:, None] + physiology.compute_slice_times(slice_count, tr_s)
    phases, amplitudes = physiology.draw_cycles(physiology.CARDIAC, frequency_hz, times_s, rng)
    delayed_phases = phases - 2 * np.pi * frequency_hz * delays_s
    expected = amplitudes * (np.cos(delayed_phases) + 0.4 * np.cos(2 * delayed_phases))
    assert np.mean((time_courses @ maps.T - expected) ** 2) < 2 * physiology.FACTORISATION_TOLERANCE * expected.var()
