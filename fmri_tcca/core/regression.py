"""Continuum regression on one response, with nested cross-validation over contiguous blocks of time.

Throughout, `x` has shape (sample_count, predictor_count) and `y` has shape (sample_count,). `volume_indices` holds the
volume of each sample in ascending order, and `gap` is the number of volumes excluded on each side of a test block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import Bounds, differential_evolution

from fmri_tcca import parallel
from fmri_tcca.core import continuum, pca
from fmri_tcca.core.linalg import Array

# There are few folds, because each costs a full fit and each test block must span a long period.
OUTER_FOLDS = 5
INNER_FOLDS = 4
ALPHA_GRID = np.linspace(0, 1, 11)


@dataclass(frozen=True)
class RegressionProblem:
    """A regression problem, expressed in the whitened principal axes of its predictors."""

    x_mean: Array  # (predictor_count,)
    y_mean: float
    whitening_matrix: Array  # (predictor_count, rank)
    variances: Array  # (rank,): the sum of squares of the predictors along each axis
    response: Array  # (rank,): the inner products of the centred `y` with the whitened predictors

    def fit_coefficients(self, alphas: Sequence[float]) -> tuple[Array, float]:
        """Return the coefficients, of shape (predictor_count,), and the intercept, with a latent variable per alpha."""
        if not len(self.variances):
            return np.zeros_like(self.x_mean), self.y_mean
        weights = continuum.fit_regression_weights(self.variances, self.response, alphas)
        coefficients = self.whitening_matrix @ (weights @ (weights.T @ self.response))
        return coefficients, float(self.y_mean - self.x_mean @ coefficients)


def build_problem(x: Array, y: Array) -> RegressionProblem:
    """Centre and whiten the predictors `x`, and project the response `y` onto them."""
    x_mean = x.mean(0)
    y_mean = y.mean()
    centred = x - x_mean
    axes, sums_of_squares = pca.compute_principal_axes(centred)
    whitening_matrix = axes / np.sqrt(sums_of_squares)
    response = (centred @ whitening_matrix).T @ (y - y_mean)
    return RegressionProblem(x_mean, float(y_mean), whitening_matrix, sums_of_squares, response)


def split_folds(volume_indices: Array, fold_count: int, gap: int) -> list[tuple[Array, Array]]:
    """Return the training rows and the test rows of each fold.

    The test rows are contiguous, and every training row is more than `gap` volumes away from them.
    """
    folds = []
    for test_rows in np.array_split(np.arange(len(volume_indices)), fold_count):
        is_before = volume_indices < volume_indices[test_rows[0]] - gap
        is_after = volume_indices > volume_indices[test_rows[-1]] + gap
        folds.append((np.flatnonzero(is_before | is_after), test_rows))
    return folds


def search_alphas(
    x: Array, y: Array, volume_indices: Array, gap: int, component_count: int, is_per_component: bool
) -> list[float]:
    """Return the alphas of `component_count` latent variables that minimise the cross-validated squared error.

    They are all equal unless `is_per_component` is True.
    """
    folds = [
        (build_problem(x[train_rows], y[train_rows]), x[test_rows], y[test_rows])
        for train_rows, test_rows in split_folds(volume_indices, INNER_FOLDS, gap)
    ]

    def compute_test_error(alphas: Array) -> float:
        """Return the sum of squared prediction errors over all test blocks."""
        fold_errors = []
        for problem, x_test, y_test in folds:
            coefficients, intercept = problem.fit_coefficients(list(alphas))
            residuals = x_test @ coefficients + intercept - y_test
            fold_errors.append(float((residuals**2).sum()))
        return sum(fold_errors)

    best_alphas = min((np.full(component_count, alpha) for alpha in ALPHA_GRID), key=compute_test_error)
    if is_per_component:
        bounds = Bounds(np.zeros(component_count), np.ones(component_count))
        best_alphas = differential_evolution(
            compute_test_error, bounds, x0=best_alphas, popsize=4, maxiter=10, polish=False, rng=0
        ).x
    return [float(alpha) for alpha in best_alphas]


def predict_held_out(
    x: Array, y: Array, volume_indices: Array, gap: int, choose_alphas: Callable[[Array], Sequence[float]]
) -> Array:
    """Return the cross-validated prediction of `y`, with shape (sample_count,).

    `choose_alphas` receives the training rows of a fold, so neither model selection nor the fit uses its test block.
    """

    def predict_fold(fold: tuple[Array, Array]) -> Array:
        """Return the prediction at the test rows of `fold`."""
        train_rows, test_rows = fold
        problem = build_problem(x[train_rows], y[train_rows])
        coefficients, intercept = problem.fit_coefficients(choose_alphas(train_rows))
        prediction: Array = x[test_rows] @ coefficients + intercept
        return prediction

    folds = split_folds(volume_indices, OUTER_FOLDS, gap)
    return np.concatenate(list(parallel.map_parallel(predict_fold, folds)))
