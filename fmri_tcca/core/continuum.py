"""The continuum from PCA (alpha = 0) to CCA (alpha = 1).

Each variate maximises the criterion (squared correlation)^alpha * variance^(1 - alpha). All weights apply to whitened
principal time courses, so orthogonal weights give uncorrelated variates. `variances` are those before whitening.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array

PLS_ALPHA = 0.5  # gives partial least squares against a fixed response
LAGGED_PLS_ALPHA = 1 / 3  # gives it against the lagged variate, where the variance enters twice

MAX_LOG_PENALTY = 30  # the initial grid spans penalties from exp(-30) to exp(30)
INITIAL_GRID_SIZE = 61
LOG_PENALTY_TOLERANCE = 1e-6  # the grid step at which the search stops
RIDGE_GRID_SIZE = 65
LAGGED_GRID_SIZE = 5  # small, because each grid point costs an eigendecomposition
CLOSED_FORM_PENALTIES = {1.0: 0.0, PLS_ALPHA: 1.0}  # by alpha: least squares and PLS need no search


def compute_log_criterion(correlation: Array, variance: Array, alpha: float) -> Array:
    """Return the logarithm of (`correlation`²)^`alpha` * `variance`^(1 - `alpha`), element by element."""
    log_criterion: Array = alpha * np.log(correlation**2 + EPSILON**2) + (1 - alpha) * np.log(variance)
    return log_criterion


def search_penalty_path(evaluate_path: Callable[[Array], tuple[Array, Array]], grid_size: int) -> tuple[float, Array]:
    """Return the highest log criterion over all positive penalties, and its weights.

    `evaluate_path` maps penalties of shape (penalty_count,) to their log criteria and one row of weights for each.
    Each iteration refines the grid to `grid_size` points around the best penalty.
    """
    log_penalties = np.linspace(-MAX_LOG_PENALTY, MAX_LOG_PENALTY, INITIAL_GRID_SIZE)
    while True:
        log_criteria, weights = evaluate_path(np.exp(log_penalties))
        best_index = int(np.argmax(log_criteria))
        step = log_penalties[1] - log_penalties[0]
        if step < LOG_PENALTY_TOLERANCE:
            return float(log_criteria[best_index]), weights[best_index]
        log_penalties = log_penalties[best_index] + np.linspace(-step, step, grid_size)


def fit_by_deflation(
    variances: Array, alphas: Sequence[float], fit_variate: Callable[[Array, Array, float], Array]
) -> Array:
    """Return one column of weights per alpha, each optimal among the variates uncorrelated with the earlier ones.

    `fit_variate` receives orthonormal axes of the remaining subspace, their variances relative to the largest, and
    alpha, and returns weights on those axes. The result has at most `len(variances)` columns.
    """
    axes = np.eye(len(variances))
    axis_variances = variances
    weight_columns: list[Array] = []
    for alpha in alphas[: len(variances)]:
        if weight_columns:
            previous_direction = axes.T @ weight_columns[-1][:, None]
            complement = axes @ np.linalg.qr(previous_direction, mode="complete")[0][:, 1:]
            inverse_variances, rotation = np.linalg.eigh(complement.T / variances @ complement)
            axes = complement @ rotation
            axis_variances = 1 / inverse_variances
        if alpha == 0:
            weight_columns.append(axes[:, np.argmax(axis_variances)])
        else:
            weight_columns.append(axes @ fit_variate(axes, axis_variances / axis_variances.max(), alpha))
    return np.column_stack(weight_columns)


def compute_variate_variances(weights: Array, axis_variances: Array) -> Array:
    """Return the variance before whitening of each variate, given one unit-norm row of `weights` for each."""
    return np.asarray(1 / (weights**2 @ (1 / axis_variances)))


def fit_regression_weights(variances: Array, response: Array, alphas: Sequence[float]) -> Array:
    """Return the weights of one latent variable per alpha, with shape (axis_count, latent_count).

    `response` has shape (axis_count,), and holds the inner products of the target with the whitened time courses.
    """

    def fit_variate(axes: Array, relative_variances: Array, alpha: float) -> Array:
        """Return the weights on `axes` that maximise the criterion against the response."""
        projected_response = axes.T @ response + EPSILON

        def evaluate_ridge_path(penalties: Array) -> tuple[Array, Array]:
            """Return the log criterion and the ridge regression weights for each of `penalties`."""
            # A penalty k is the ridge parameter k / (1 - k). So k = 0 gives least squares and k = 1 gives PLS.
            # For k > 1 the ridge parameter is below -1, and the weights tend to the first principal component.
            denominators = relative_variances + penalties[:, None] * (1 - relative_variances)
            weights = projected_response * relative_variances / denominators
            weights /= np.linalg.norm(weights, axis=1, keepdims=True)
            variate_variances = compute_variate_variances(weights, relative_variances)
            return compute_log_criterion(weights @ projected_response, variate_variances, alpha), weights

        penalty = CLOSED_FORM_PENALTIES.get(alpha)
        if penalty is None:
            return search_penalty_path(evaluate_ridge_path, RIDGE_GRID_SIZE)[1]
        return evaluate_ridge_path(np.array([penalty]))[1].ravel()

    return fit_by_deflation(variances, alphas, fit_variate)


def fit_lagged_weights(variances: Array, lagged_covariance: Array, alphas: Sequence[float]) -> Array:
    """Return one column of weights per alpha, with autocorrelation as the correlation in the criterion.

    `lagged_covariance` is that of the whitened time courses, with shape (axis_count, axis_count).
    """

    def evaluate_path(
        covariance: Array, relative_variances: Array, alpha: float, penalties: Array
    ) -> tuple[Array, Array]:
        """Return the log criterion and the weights for each of `penalties`."""
        # For some penalty, the optimum maximises correlation - penalty / variance, so it is a leading eigenvector.
        penalised_covariances = covariance - penalties[:, None, None] * np.diag(1 / relative_variances)
        weights = np.linalg.eigh(penalised_covariances)[1][..., -1]
        correlations = ((weights @ covariance) * weights).sum(1)
        variate_variances = compute_variate_variances(weights, relative_variances)
        return compute_log_criterion(correlations, variate_variances, alpha), weights

    def fit_variate(axes: Array, relative_variances: Array, alpha: float) -> Array:
        """Return the weights on `axes` that maximise the criterion, for either sign of the autocorrelation."""
        covariance = axes.T @ lagged_covariance @ axes
        if alpha == 1:
            correlations, weights = np.linalg.eigh(covariance)
            return weights[:, np.argmax(abs(correlations))]
        paths = (partial(evaluate_path, sign * covariance, relative_variances, alpha) for sign in (1, -1))
        optima = (search_penalty_path(path, LAGGED_GRID_SIZE) for path in paths)
        return max(optima, key=lambda optimum: optimum[0])[1]

    return fit_by_deflation(variances, alphas, fit_variate)
