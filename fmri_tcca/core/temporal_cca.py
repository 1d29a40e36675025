"""Temporal CCA: canonical correlation between time courses and their lagged copies.

Throughout, `time_courses` has shape (volume_count, component_count), and `lags` are in volumes. Several lags are
averaged with `lag_weights`, or with equal weights if that is None.
"""

from collections.abc import Sequence

import numpy as np

from fmri_tcca.core import cca
from fmri_tcca.core.linalg import EPSILON, Array, project_out

NULL_DRAW_COUNT = 499  # gives p values in steps of 0.002


def build_lagged_pairs(time_courses: Array, lag: int) -> tuple[Array, Array]:
    """Return x(t) and x(t - `lag`) as views of `time_courses`, each of shape (volume_count - lag, component_count)."""
    return time_courses[lag:], time_courses[:-lag]


def compute_lagged_covariance(time_courses: Array, lags: Sequence[int], lag_weights: Array | None = None) -> Array:
    """Return the symmetrised sum over t of the outer products of x(t) and x(t - lag), averaged over `lags`.

    The result has shape (component_count, component_count). `time_courses` are not centred here.
    """
    pairs = (build_lagged_pairs(time_courses, lag) for lag in lags)
    weights = np.ones(len(lags)) if lag_weights is None else lag_weights
    mean_products = np.tensordot(weights / weights.sum(), [current.T @ lagged for current, lagged in pairs], 1)
    covariance: Array = (mean_products + mean_products.T) / 2
    return covariance


def compute_autocorrelation(time_courses: Array, lags: Sequence[int] = (1,)) -> Array:
    """Return the autocorrelation of each column of `time_courses`, averaged over `lags`."""
    centred = time_courses - time_courses.mean(0)
    lagged_products = np.diag(compute_lagged_covariance(centred, lags))
    autocorrelations: Array = lagged_products / ((centred**2).sum(0) + EPSILON)
    return autocorrelations


def fit_temporal_cca(time_courses: Array, lags: Sequence[int], lag_weights: Array | None = None) -> tuple[Array, Array]:
    """Find the uncorrelated linear combinations of `time_courses` with the highest autocorrelation at `lags`.

    Return the autocorrelations in descending order, and one column of weights for each.
    """
    centred = time_courses - time_courses.mean(0)
    return cca.solve_symmetric_cca(centred.T @ centred, compute_lagged_covariance(centred, lags, lag_weights))


def sample_null_autocorrelations(
    component_count: int, trend_basis: Array, lags: Sequence[int], draw_count: int = NULL_DRAW_COUNT
) -> Array:
    """Return `draw_count` draws of the highest canonical autocorrelation of `component_count` white noise series.

    The noise is detrended with the orthonormal `trend_basis`, of shape (volume_count, term_count). The seed is fixed.
    """
    rng = np.random.default_rng(0)
    maxima = np.empty(draw_count)
    for draw_index in range(draw_count):
        time_courses = project_out(rng.standard_normal((len(trend_basis), component_count)), trend_basis)
        inverse_cholesky = np.linalg.inv(np.linalg.cholesky(time_courses.T @ time_courses))
        whitened_covariance = inverse_cholesky @ compute_lagged_covariance(time_courses, lags) @ inverse_cholesky.T
        maxima[draw_index] = np.linalg.eigvalsh(whitened_covariance)[-1]
    return maxima


def compute_p_values(observed: Array, null_draws: Array) -> Array:
    """Return the one-sided Monte Carlo p value of each `observed` statistic against `null_draws`."""
    exceedance_counts = (null_draws[:, None] >= observed).sum(0)
    p_values: Array = (1 + exceedance_counts) / (1 + len(null_draws))
    return p_values
