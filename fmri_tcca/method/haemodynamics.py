"""The canonical haemodynamic response function (HRF): its power spectrum, and convolution of stimuli with it."""

import math

import numpy as np

from fmri_tcca.core.linalg import Array

STEP_S = 0.05  # the sampling interval, which is short compared with any event and with the HRF
HRF_DURATION_S = 32  # includes the undershoot
LATENCY_OFFSETS_S = np.linspace(-2, 2, 9)  # from the canonical latency: the range across regions and participants
UNDERSHOOT_RATIO = 6  # the area of the main response divided by that of the undershoot
SPECTRUM_FFT_SIZE = 8192
MAX_ALIAS_ORDER = 8  # multiples of the sampling frequency that are folded in, on each side
RESPONSE_DECIMALS = 9  # removes the rounding error of the FFT, so that the baseline is exactly 0


def sample_hrf() -> Array:
    """Return the canonical double-gamma impulse response, sampled every `STEP_S` seconds."""
    times_s = np.arange(0, HRF_DURATION_S, STEP_S)
    peak_term = times_s**5 / math.factorial(5)
    undershoot_term = times_s**15 / math.factorial(15) / UNDERSHOOT_RATIO
    hrf: Array = np.exp(-times_s) * (peak_term - undershoot_term)
    return hrf


def compute_hrf_spectrum(volume_count: int, tr_s: float) -> Array:
    """Return the power spectrum of the HRF sampled every `tr_s` seconds, including aliases, with a peak of 1.

    The result has shape (volume_count + 1,), and element k is at k / (2 * volume_count * tr_s) Hz.
    """
    frequencies_hz = np.fft.rfftfreq(SPECTRUM_FFT_SIZE, STEP_S)
    power = abs(np.fft.rfft(sample_hrf(), SPECTRUM_FFT_SIZE)) ** 2
    cycles_per_volume = np.arange(volume_count + 1)[:, None] / (2 * volume_count)
    alias_frequencies_hz = abs(cycles_per_volume + np.arange(-MAX_ALIAS_ORDER, MAX_ALIAS_ORDER + 1)) / tr_s
    aliased_power: Array = np.interp(alias_frequencies_hz, frequencies_hz, power).sum(1)
    return aliased_power / float(aliased_power.max())


def compute_stopband_weights(volume_count: int, tr_s: float, cutoff_power: float) -> Array:
    """Return a weight for each frequency of `compute_hrf_spectrum`: near 0 in the HRF's passband, near 1 outside it.

    The weight is 0.5 where the HRF's relative power equals `cutoff_power`. A long TR aliases the HRF to every
    frequency, which leaves no stopband.
    """
    power = compute_hrf_spectrum(volume_count, tr_s)
    weights: Array = 1 / (1 + (power / cutoff_power) ** 2)
    return weights


def build_time_grid(volume_count: int, tr_s: float) -> Array:
    """Return the stimulus sampling times in seconds: every `STEP_S`, starting `HRF_DURATION_S` before the run."""
    return np.arange(-HRF_DURATION_S, volume_count * tr_s, STEP_S)


def build_stimulus(onsets_s: Array, durations_s: Array, volume_count: int, tr_s: float) -> Array:
    """Return the number of active trials at each time of `build_time_grid`, with a minimum duration of `STEP_S`."""
    midpoints_s = build_time_grid(volume_count, tr_s) + STEP_S / 2
    ends_s = onsets_s + np.maximum(durations_s, STEP_S)
    started_counts = np.searchsorted(np.sort(onsets_s), midpoints_s)
    ended_counts = np.searchsorted(np.sort(ends_s), midpoints_s)
    active_counts: Array = started_counts - ended_counts
    return active_counts


def convolve_stimulus(stimulus: Array, volume_count: int, tr_s: float) -> Array:
    """Return the BOLD response, of shape (volume_count,), to a `stimulus` that is sampled on `build_time_grid`.

    The HRF is normalised so that a sustained stimulus of 1 gives a response of 1.
    """
    hrf = sample_hrf()
    kernel = hrf / hrf.sum()
    fft_size = 2 ** (len(stimulus) + len(kernel)).bit_length()
    oversampled_response = np.fft.irfft(np.fft.rfft(stimulus, fft_size) * np.fft.rfft(kernel, fft_size), fft_size)
    grid_indices = np.rint((HRF_DURATION_S + np.arange(volume_count) * tr_s) / STEP_S).astype(int)
    response: Array = oversampled_response[grid_indices].round(RESPONSE_DECIMALS)
    return response


def shift_latency(regressors: Array, tr_s: float) -> list[Array]:
    """Return `regressors`, shape (volume_count, condition_count), delayed by each of `LATENCY_OFFSETS_S`."""
    times_s = np.arange(len(regressors)) * tr_s
    return [
        np.column_stack([np.interp(times_s - offset_s, times_s, regressor) for regressor in regressors.T])
        for offset_s in LATENCY_OFFSETS_S
    ]
