"""The sampling variance of correlations between autocorrelated time series."""

import numpy as np
from numpy.typing import ArrayLike

from fmri_tcca.core.linalg import Array, standardise_columns
from fmri_tcca.errors import InputError

MIN_VOLUME_COUNT = 4  # with fewer, Fisher's z has no usable variance


def estimate_fisher_z_variance(series: ArrayLike, keep: ArrayLike | None = None) -> Array:
    """Estimate the null variance of Fisher's z for each pair of time series, by Bartlett's formula.

    It accounts for the autocorrelation of each series, including that from temporal filters, and for censoring.
    It is for testing whether a correlation is zero. For a strong correlation it overestimates the variance.

    Parameters
    ----------
    series : array of shape (volume_count, region_count)
        Evenly sampled time series of one run. Include the censored volumes, whose values are ignored.
    keep : array of shape (volume_count,), optional
        1 or True at the volumes that are correlated, as in the `keep` column of the confounds table. Default: all.

    Returns
    -------
    array of shape (region_count, region_count)
        The variance of `arctanh(r)`, at most 1. It is NaN on the diagonal and for a constant series.

    Examples
    --------
    >>> import numpy as np
    >>> from fmri_tcca import estimate_fisher_z_variance
    >>> white_noise = np.random.default_rng(0).standard_normal((1003, 2))
    >>> print(f"{estimate_fisher_z_variance(white_noise)[0, 1]:.3f}")
    0.001
    """
    values = np.asarray(series, float)
    is_kept = validate_inputs(values, keep)
    variance = estimate_cross_z_variance(values, values, is_kept)
    np.fill_diagonal(variance, np.nan)
    return variance


def estimate_cross_z_variance(first: Array, second: Array, is_kept: Array) -> Array:
    """Return the null variance of Fisher's z, as column of `first` × column of `second`; NaN for a constant column.

    Both have shape (volume_count, column_count), and the boolean `is_kept` selects the volumes that are correlated.
    """
    first_products, second_products = (sum_normalised_products(series, is_kept) for series in (first, second))
    pair_counts = np.rint(sum_lagged_products(is_kept.astype(float)))
    # Var(r) = sum over lags of pair_count * acf_x * acf_y / kept_count², and acf = product * kept_count / pair_count.
    # No lag is tapered: a band-pass filter has a long autocorrelation, and a taper would underestimate the variance.
    lag_weights = 1 / np.maximum(pair_counts, 1)
    lag_weights[1:] *= 2  # for the negative lags
    correlation_variance = first_products.T * lag_weights @ second_products
    effective_dof = 1 / np.where(correlation_variance == 0, np.nan, correlation_variance)
    # With known autocorrelations the variance of z is 1 / (effective_dof - 2). The estimate above grows with the
    # sample's own r², which makes that conservative; subtracting 1 gives the nominal rate in null simulations.
    return np.asarray(1 / np.maximum(effective_dof - 1, 1))


def sum_normalised_products(series: Array, is_kept: Array) -> Array:
    """Return `sum_lagged_products` of the kept volumes of `series`, with each column centred and of unit norm."""
    normalised = np.zeros(series.shape)
    normalised[is_kept] = standardise_columns(series[is_kept])
    return sum_lagged_products(normalised)


def sum_lagged_products(series: Array) -> Array:
    """Return the sum over t of x(t) * x(t + lag), for lags 0 to volume_count - 1, in the shape of `series`."""
    power = abs(np.fft.rfft(series, 2 * len(series), axis=0)) ** 2
    return np.fft.irfft(power, axis=0)[: len(series)]


def validate_inputs(series: Array, keep: ArrayLike | None) -> Array:
    """Raise `InputError` unless `series` and `keep` are valid together. Return `keep` as a boolean mask."""
    if series.ndim != 2:
        raise InputError(f"`series` must have shape (volume_count, region_count); got {series.shape}.")
    flags = np.ones(len(series)) if keep is None else np.asarray(keep)
    if flags.shape != (len(series),) or not np.isin(flags, (0, 1)).all():
        raise InputError(
            f"`keep` must have a 0 or 1 for each of the {len(series)} rows of `series`. "
            "Pass a mask, not indices, and include the censored volumes in `series`."
        )
    is_kept = flags.astype(bool)
    if is_kept.sum() < MIN_VOLUME_COUNT:
        raise InputError(f"`series` must have at least {MIN_VOLUME_COUNT} kept volumes; got {is_kept.sum()}.")
    if not np.isfinite(series[is_kept]).all():
        raise InputError("`series` has NaN or infinite values. Set `keep` to 0 at those volumes, or drop the regions.")
    return is_kept
