"""A typical first-level GLM, with one regressor of interest, cosine drift regressors and AR(1) noise."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.linalg import block_diag

from fmri_tcca.core.linalg import EPSILON, Array, project_out
from fmri_tcca.method import drift

MAX_AR_COEFFICIENT = 0.95  # keeps the noise model stationary


def build_drift_basis(run_lengths: Sequence[int], tr_s: float, cutoff_s: float = drift.SLOW_CUTOFF_S) -> Array:
    """Return each run's constant and drift regressors, as orthonormal columns.

    They are the cosines with a period of at least `cutoff_s`, or the quadratic trend in a run that has fewer of those.
    `run_lengths` are in volumes.
    """
    blocks = []
    for length in run_lengths:
        cosines = drift.build_cosine_basis(length, tr_s, cutoff_s)
        trend = drift.build_trend_basis(length)
        blocks.append(cosines if cosines.shape[1] >= trend.shape[1] else trend)
    return np.asarray(block_diag(*blocks))


def fit_glm(series: Array, designs: Array, tr_s: float, drift_basis: Array | None = None) -> tuple[Array, Array]:
    """Fit each design separately, and return the effects and t values, each of shape (voxel_count, design_count).

    `series` has shape (voxel_count, volume_count), and `designs` (volume_count, design_count). Each voxel is
    prewhitened with its own AR(1) coefficient. `drift_basis` has orthonormal columns; the default is for a single run.
    """
    if drift_basis is None:
        drift_basis = build_drift_basis([len(designs)], tr_s)
    y = project_out(series.T.astype(float), drift_basis)
    x = project_out(designs, drift_basis)
    sum_of_squares = (y * y).sum(0)[:, None] + EPSILON
    lagged_sum = (y[1:] * y[:-1]).sum(0)[:, None]
    rho = np.clip(lagged_sum / sum_of_squares, -MAX_AR_COEFFICIENT, MAX_AR_COEFFICIENT)

    def whiten_product(unlagged: Array, lagged: Array, interior: Array) -> Array:
        """Return aᵀQb for the AR(1) precision matrix Q, from three sums of products of a and b.

        `unlagged` is at lag 0, `lagged` at lags ±1, and `interior` at lag 0 without the first and last volume.
        """
        product: Array = unlagged - rho * lagged + rho**2 * interior
        return product

    xy = whiten_product(y.T @ x, y[1:].T @ x[:-1] + y[:-1].T @ x[1:], y[1:-1].T @ x[1:-1])
    xx = whiten_product((x * x).sum(0), 2 * (x[1:] * x[:-1]).sum(0), (x[1:-1] ** 2).sum(0)) + EPSILON
    yy = whiten_product(sum_of_squares, 2 * lagged_sum, (y[1:-1] ** 2).sum(0)[:, None])
    residual_sum_of_squares = np.maximum(yy - xy**2 / xx, EPSILON)
    t_values = xy / np.sqrt(xx * residual_sum_of_squares / count_degrees_of_freedom(drift_basis))
    return xy / xx, t_values


def count_degrees_of_freedom(drift_basis: Array) -> int:
    """Return the residual degrees of freedom of a model with `drift_basis` and one design, at least 1."""
    volume_count, drift_count = drift_basis.shape
    return max(int(volume_count - drift_count) - 1, 1)
