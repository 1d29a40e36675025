"""Build the high-pass and low-pass filters of one run.

Both remove cosines. If volumes are missing, those cosines are not orthogonal to the passband, so ordinary regression
would also remove signal from it.
"""

import numpy as np

from fmri_tcca.core.linalg import Array, normalise_columns, orthonormalise_columns, project_out
from fmri_tcca.core.projection import Passband, Subtraction, centre_usable_rows
from fmri_tcca.method import drift, haemodynamics
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings

MIN_USABLE_FRACTION = 0.02  # A passband time course must have more than this fraction of its power at usable volumes.
NOISE_POWER = 0.02  # The expected noise power at any frequency, relative to the haemodynamic response's peak.


def get_band_edges(context: RunContext, settings: Settings) -> tuple[int, int]:
    """Return the start and stop indices of the cosines in the passband. Index 0 is the constant."""
    return drift.compute_band_edges(len(context.is_usable), context.tr_s, settings.high_pass_s, settings.low_pass)


def count_filtered_trend_terms(context: RunContext, settings: Settings) -> int:
    """Count the polynomial trend terms that the high-pass filter removes."""
    return 0 if settings.keep_trend else min(get_band_edges(context, settings)[0] - 1, drift.TREND_DEGREE)


def build_high_pass(context: RunContext, settings: Settings) -> Subtraction:
    """Build the high-pass filter.

    It subtracts the trend instead of the slowest cosines, so that detrending removes nothing from the passband.
    """
    volume_count = len(context.is_usable)
    band_start = get_band_edges(context, settings)[0]
    trend_count = count_filtered_trend_terms(context, settings)
    cosines = drift.build_cosines(volume_count, np.arange(1, band_start))
    trend = drift.build_trend_basis(volume_count)[:, 1 : 1 + trend_count]
    time_courses = np.c_[trend, cosines[:, trend_count:]]
    time_courses = time_courses @ np.linalg.inv(cosines.T @ time_courses)
    projectors = cosines
    if band_start != 1 and not context.is_usable.all():
        projectors = restrict_to_usable_volumes(cosines, context, band_start)
    return Subtraction(projectors, centre_usable_rows(time_courses, context.is_usable))


def restrict_to_usable_volumes(projectors: Array, context: RunContext, band_start: int) -> Array:
    """Return `projectors`, of shape (volume_count, cosine_count), with zero weight on the unusable volumes.

    Applying the result is equivalent to imputing those volumes with their most likely values under the BOLD spectrum,
    and then applying `projectors`. `band_start` is the index of the first cosine in the passband.
    """
    volume_count = len(context.is_usable)
    missing_indices = np.flatnonzero(~context.is_usable)
    power = haemodynamics.compute_hrf_spectrum(volume_count, context.tr_s) + NOISE_POWER
    # With low prior power in the stopband, variation that missing volumes make ambiguous is retained as signal.
    power[:band_start] = NOISE_POWER
    whitening_gains = power**-0.5
    whitened_trend = drift.filter_time_courses(drift.build_trend_basis(volume_count), whitening_gains)
    trend_basis = orthonormalise_columns(whitened_trend)
    is_missing_volume = np.equal.outer(np.arange(volume_count), missing_indices)
    whitened_indicators = drift.filter_time_courses(1.0 * is_missing_volume, whitening_gains)
    precision = drift.filter_time_courses(project_out(whitened_indicators, trend_basis), whitening_gains)
    correction = precision @ np.linalg.solve(precision[missing_indices], projectors[missing_indices])
    corrected_projectors: Array = projectors - correction
    return corrected_projectors * context.is_usable[:, None]


def build_low_pass(context: RunContext, settings: Settings) -> Passband | None:
    """Return the span of the cosines below the low-pass cutoff at the usable volumes, or None if all cosines pass."""
    volume_count = len(context.is_usable)
    band_stop = get_band_edges(context, settings)[1]
    if band_stop == volume_count:
        return None
    cosines = drift.build_cosines(volume_count, np.arange(band_stop))
    if context.is_usable.all():
        return Passband(cosines, context.is_usable)
    cosines[~context.is_usable] = 0
    usable_fractions, eigenvectors = np.linalg.eigh(cosines.T @ cosines)
    is_retained = usable_fractions > MIN_USABLE_FRACTION
    basis = cosines @ (eigenvectors[:, is_retained] / np.sqrt(usable_fractions[is_retained]))
    # The direction of the basis that is nearest to the constant is replaced by it, so that the mean passes exactly.
    constant = normalise_columns(cosines[:, 0])
    nearest_direction = normalise_columns(basis.T @ constant)
    basis += np.outer(constant - basis @ nearest_direction, nearest_direction)
    return Passband(basis, context.is_usable)


def build_band_pass(context: RunContext, settings: Settings) -> Subtraction:
    """Build the high-pass filter followed by the low-pass filter."""
    return build_high_pass(context, settings).append_passband(build_low_pass(context, settings))
