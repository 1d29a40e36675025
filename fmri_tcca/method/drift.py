"""Polynomial and discrete cosine bases for drift removal and temporal filters.

Cosine k has k half periods in the run, so its frequency is k / (2 * volume_count * tr_s) Hz. Every basis has one row
per volume.
"""

from functools import lru_cache

import numpy as np

from fmri_tcca.core.linalg import Array, normalise_columns, orthonormalise_columns, project_out

TREND_DEGREE = 2  # scanner warm-up drift is nearly quadratic, and a higher degree would remove long task blocks
SLOW_CUTOFF_S = 128  # the conventional high-pass cutoff period


def count_slow_cosines(volume_count: int, tr_s: float, period_s: float) -> int:
    """Return the number of cosines with a period of at least `period_s`, including the constant."""
    return min(int(2 * volume_count * tr_s / period_s) + 1, volume_count)


def compute_band_edges(
    volume_count: int, tr_s: float, high_pass_s: float | None, low_pass_hz: float | None
) -> tuple[int, int]:
    """Return the start and the exclusive stop of the range of cosine indices that the filters pass.

    A cutoff of None disables its filter. The range never includes the constant.
    """
    start = count_slow_cosines(volume_count, tr_s, high_pass_s) if high_pass_s else 1
    stop = count_slow_cosines(volume_count, tr_s, 1 / low_pass_hz) if low_pass_hz else volume_count
    return start, max(stop, start)


def build_cosines(volume_count: int, cosine_indices: Array) -> Array:
    """Return one orthonormal DCT-II column for each of `cosine_indices`."""
    return normalise_columns(np.cos(np.pi / volume_count * np.outer(np.arange(volume_count) + 0.5, cosine_indices)))


def build_cosine_basis(volume_count: int, tr_s: float, period_s: float) -> Array:
    """Return an orthonormal basis of the constant and the cosines with a period of at least `period_s`."""
    return build_cosines(volume_count, np.arange(count_slow_cosines(volume_count, tr_s, period_s)))


def build_polynomial_basis(volume_count: int, degree: int) -> Array:
    """Return an orthonormal basis of the polynomials up to `degree`, in ascending order of degree."""
    polynomials = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, volume_count), degree)
    return np.linalg.qr(polynomials)[0]


@lru_cache(8)
def build_trend_basis(volume_count: int) -> Array:
    """Return the polynomial basis that is always projected out before the fit, as a cached read-only array."""
    basis = build_polynomial_basis(volume_count, TREND_DEGREE)
    basis.flags.writeable = False
    return basis


def build_drift_band_basis(trend_basis: Array, tr_s: float, period_s: float) -> Array:
    """Return an orthonormal basis of the cosines with a period of at least `period_s`, orthogonal to `trend_basis`.

    The polynomial trend replaces the slowest cosines, with which it is almost collinear.
    """
    cosines = build_cosine_basis(len(trend_basis), tr_s, period_s)[:, TREND_DEGREE + 1 :]
    return orthonormalise_columns(project_out(cosines, trend_basis))


def compute_mirrored_spectrum(time_courses: Array) -> Array:
    """Return the real FFT of `time_courses` followed by their reverse, with volume_count + 1 rows."""
    return np.fft.rfft(np.r_[time_courses, time_courses[::-1]], axis=0)


def filter_time_courses(time_courses: Array, frequency_response: Array) -> Array:
    """Return `time_courses`, of shape (volume_count, column_count), with cosine k scaled by `frequency_response[k]`.

    `frequency_response` has shape (volume_count + 1,), like the result of `haemodynamics.compute_hrf_spectrum`.
    """
    spectrum = compute_mirrored_spectrum(time_courses)
    return np.fft.irfft(spectrum * frequency_response[:, None], axis=0)[: len(time_courses)]


def compute_cosine_amplitudes(time_courses: Array) -> Array:
    """Return the unnormalised DCT-II of `time_courses`, with one row per cosine and one column per time course."""
    volume_count = len(time_courses)
    spectrum = compute_mirrored_spectrum(time_courses)[:volume_count]
    half_sample_shift = np.exp(-0.5j * np.pi * np.arange(volume_count) / volume_count)
    amplitudes: Array = (spectrum * half_sample_shift[:, None]).real
    return amplitudes
