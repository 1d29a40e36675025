"""Choose the lags of temporal CCA, and their weights, from the TR.

The weighted mean of a time course's autocorrelations at these lags is a linear function of the fraction of its power
that lies above the band of the haemodynamic response. So a cutoff in Hz means the same at every TR.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fmri_tcca.core import temporal_cca
from fmri_tcca.core.linalg import Array
from fmri_tcca.method import drift, haemodynamics

RESPONSE_POWER_CUTOFF = 0.16  # of the response's peak power. The low-frequency band ends there, at about 0.1 Hz.
MAX_LAG_S = 13  # At any TR, the weights of longer lags are below 4% of the largest weight.
FREQUENCY_COUNT = 512  # the resolution of the spectrum from which the weights are computed


@dataclass(frozen=True)
class ResponseLags:
    """The lags at which the haemodynamic response makes BOLD signal autocorrelated."""

    lags: tuple[int, ...]  # in volumes
    weights: Array  # (lag_count,)
    white_fraction: float  # the high-frequency fraction of white noise, whose autocorrelation is 0

    def compute_high_frequency_power(self, time_courses: Array) -> Array:
        """Return the quadratic form of the high-frequency power of `time_courses`, shape (volume_count, count)."""
        lagged_covariance = temporal_cca.compute_lagged_covariance(time_courses, self.lags, self.weights)
        # Each lag contributes twice to the spectrum, because the autocorrelation function is symmetric.
        form: Array = self.white_fraction * (time_courses.T @ time_courses) - 2 * self.weights.sum() * lagged_covariance
        return form

    def compute_high_frequency_fraction(self, time_courses: Array) -> Array:
        """Return the fraction of the power of each column of `time_courses` that is high-frequency."""
        fractions: Array = np.diag(self.compute_high_frequency_power(time_courses)) / (time_courses**2).sum(0)
        return fractions

    def fit_cca(self, time_courses: Array) -> Array:
        """Return the weights of `time_courses` in each canonical variate, from the most autocorrelated to the least."""
        return temporal_cca.fit_temporal_cca(time_courses, self.lags, self.weights)[1]


def extract_response_band(time_courses: Array, tr_s: float) -> Array:
    """Return the part of `time_courses`, whose first axis is time, that is in the band of the haemodynamic response."""
    stopband_weights = haemodynamics.compute_stopband_weights(len(time_courses), tr_s, RESPONSE_POWER_CUTOFF)
    return drift.filter_time_courses(time_courses, 1 - stopband_weights)


def find_cutoff_frequency(tr_s: float) -> float | None:
    """Return the frequency in Hz at which the high-frequency band starts, or None if a long TR leaves no such band."""
    is_high = haemodynamics.compute_stopband_weights(FREQUENCY_COUNT, tr_s, RESPONSE_POWER_CUTOFF) > 0.5
    return float(is_high.argmax() / (2 * FREQUENCY_COUNT * tr_s)) if is_high.any() else None


@lru_cache(8)
def choose_lags(tr_s: float) -> ResponseLags:
    """Return the lags up to `MAX_LAG_S`, weighted by the impulse response of a filter that passes the BOLD band."""
    stopband_weights = haemodynamics.compute_stopband_weights(FREQUENCY_COUNT, tr_s, RESPONSE_POWER_CUTOFF)
    stopband_kernel = np.fft.irfft(stopband_weights)
    lag_count = min(max(int(MAX_LAG_S / tr_s), 1), FREQUENCY_COUNT)
    lags = tuple(range(1, lag_count + 1))
    return ResponseLags(lags, -stopband_kernel[list(lags)], float(stopband_kernel[0]))
