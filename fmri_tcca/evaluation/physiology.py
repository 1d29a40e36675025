"""Synthetic cardiac and respiratory cycles, sampled at the acquisition time of each slice."""

import math
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array

MIN_EXCITATION_INTERVAL_S = 0.045  # about the shortest time in which one echo-planar slice is acquired
CYCLE_AUTOCORRELATION = 0.7  # of the duration, and of the amplitude, between consecutive cycles
MIN_RELATIVE_DURATION = 0.5  # of a cycle, relative to the nominal period
FACTORISATION_TOLERANCE = 1e-3  # the fraction of the variance that `factorise_waveforms` may discard


@dataclass(frozen=True)
class PhysiologicalProcess:
    """The statistics of a quasi-periodic process."""

    frequency_range_hz: tuple[float, float]  # of the mean rate, over participants
    duration_variation: float  # the coefficient of variation of a cycle's duration
    amplitude_variation: float  # the same for its amplitude
    harmonic_amplitudes: tuple[float, ...]  # starting with the fundamental


# Both are typical of a resting adult. The steep systolic upstroke gives the cardiac waveform its second harmonic.
CARDIAC = PhysiologicalProcess((0.95, 1.25), 0.05, 0.1, harmonic_amplitudes=(1, 0.4))
RESPIRATORY = PhysiologicalProcess((0.22, 0.32), 0.1, 0.2, harmonic_amplitudes=(1, 0.2))


def compute_slice_times(slice_count: int, tr_s: float) -> Array:
    """Return each slice's time in seconds from the start of the volume, with shape (`slice_count`,).

    The acquisition is interleaved, even indices first, with the lowest multiband factor at which it fits in `tr_s`.
    """
    multiband_factor = math.ceil(slice_count * MIN_EXCITATION_INTERVAL_S / tr_s)
    excitation_count = math.ceil(slice_count / multiband_factor)
    acquisition_order = np.r_[0:excitation_count:2, 1:excitation_count:2]
    excitation_times_s = np.argsort(acquisition_order) * tr_s / excitation_count
    return np.asarray(excitation_times_s[np.arange(slice_count) % excitation_count])


def draw_cycle_factors(rng: np.random.Generator, cycle_count: int, variation: float) -> Array:
    """Draw `cycle_count` autocorrelated log-normal factors, with a median of 1 and a log-scale std of `variation`."""
    values = rng.standard_normal(cycle_count)
    innovation_std = math.sqrt(1 - CYCLE_AUTOCORRELATION**2)
    for index in range(1, cycle_count):
        values[index] = CYCLE_AUTOCORRELATION * values[index - 1] + innovation_std * values[index]
    return np.exp(variation * values)


def draw_cycles(
    process: PhysiologicalProcess, frequency_hz: float, times_s: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw consecutive cycles of `process` at a mean rate of `frequency_hz`, and sample them at `times_s`.

    Return the phase in radians and the relative amplitude, each with the shape of `times_s`, which is non-negative.
    """
    cycle_count = math.ceil((times_s.max() * frequency_hz + 1) / MIN_RELATIVE_DURATION) + 1
    durations = np.maximum(draw_cycle_factors(rng, cycle_count, process.duration_variation), MIN_RELATIVE_DURATION)
    onsets_s = (durations.cumsum() - durations[0] - rng.random()) / frequency_hz
    phases = np.interp(times_s, onsets_s, 2 * np.pi * np.arange(cycle_count))
    amplitudes = np.interp(times_s, onsets_s, draw_cycle_factors(rng, cycle_count, process.amplitude_variation))
    return phases, amplitudes


def factorise_waveforms(waveforms: Array) -> tuple[Array, Array]:
    """Return low-rank factors of the complex `waveforms`, which has shape (volume_count, slice_count).

    They are slice weights (slice_count, rank) and time courses (volume_count, rank), such that `waveforms` is close to
    `time_courses @ slice_weights.T`. A map for each slice would take far more memory.
    """
    left_vectors, singular_values, right_vectors = np.linalg.svd(waveforms, full_matrices=False)
    variance_fractions = np.cumsum(singular_values**2) / np.sum(singular_values**2)
    rank = np.searchsorted(variance_fractions, 1 - FACTORISATION_TOLERANCE) + 1
    return right_vectors[:rank].T, left_vectors[:, :rank] * singular_values[:rank]
