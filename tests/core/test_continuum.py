"""The continuum between PCA and CCA, against scikit-learn and numerical optimisation of its criterion."""

import numpy as np
import pytest
from core.regression_data import simulate_regression_data
from helpers import simulate_autoregressive
from scipy import linalg, optimize
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from fmri_tcca import ContinuumRegression
from fmri_tcca.core import continuum, temporal_cca

START_COUNT = 8


def compute_reference_variates(x, compute_correlation, alphas):
    """Return one orthonormal variate of `x` per alpha, from a general optimiser with `START_COUNT` random starts.

    Each maximises (correlation²)^alpha * variance^(1 - alpha), where `compute_correlation` takes the variate.
    """

    def compute_loss(weights, predictors, alpha):
        variate = predictors @ weights / np.linalg.norm(weights)
        return -alpha * np.log(compute_correlation(variate) ** 2) - (1 - alpha) * np.log(variate.var())

    rng = np.random.default_rng(0)
    variates = np.empty((len(x), 0))
    for alpha in alphas:
        deflated_x = x @ linalg.null_space(variates.T @ x) if variates.size else x
        solutions = [
            optimize.minimize(compute_loss, initial_weights, args=(deflated_x, alpha), tol=1e-10)
            for initial_weights in rng.standard_normal((START_COUNT, deflated_x.shape[1]))
        ]
        best_variate = deflated_x @ min(solutions, key=lambda solution: solution.fun).x
        variates = np.c_[variates, best_variate / np.linalg.norm(best_variate)]
    return variates


@pytest.mark.parametrize("shape", [(60, 5), (20, 40)])
@pytest.mark.parametrize("component_count", [1, 3])
def test_special_cases_match_scikit_learn(shape, component_count):
    """Alphas of 1, 0.5 and 0 give ordinary least squares, partial least squares and principal component regression."""
    x, y = simulate_regression_data(0, *shape)
    x_test, _ = simulate_regression_data(1, *shape)
    reference_models = {
        1: LinearRegression(),
        0.5: PLSRegression(component_count, scale=False),
        0: make_pipeline(PCA(component_count), LinearRegression()),
    }
    for alpha, reference_model in reference_models.items():
        prediction = ContinuumRegression(component_count, alpha).fit(x, y).predict(x_test)
        expected_prediction = reference_model.fit(x, y).predict(x_test)
        np.testing.assert_allclose(prediction, expected_prediction, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("alphas", [[0.1, 0.1], [0.3, 0.3], [0.7, 0.7], [0.2, 0.9, 0.45]])
def test_regression_matches_numerical_optimum(alphas):
    x, y = simulate_regression_data(2)
    variates = compute_reference_variates(x, lambda variate: np.corrcoef(variate, y)[0, 1], alphas)
    prediction = ContinuumRegression(len(alphas), alphas).fit(x, y).predict(x)
    np.testing.assert_allclose(prediction, y.mean() + variates @ variates.T @ y, atol=1e-3)


@pytest.mark.parametrize("alpha", [0.15, 1 / 3, 0.6, 0.9])
def test_lagged_weights_match_numerical_optimum(alpha):
    def compute_autocorrelation(variate):
        return variate[1:] @ variate[:-1] / (variate @ variate)

    rng = np.random.default_rng(3)
    x = simulate_autoregressive(rng, [0.9, 0.4, -0.7, 0.1], 200) @ rng.standard_normal((4, 4))
    alphas = [alpha] * 3
    time_courses, singular_values, _ = np.linalg.svd(x, full_matrices=False)
    lagged_covariance = temporal_cca.compute_lagged_covariance(time_courses, [1])
    variates = time_courses @ continuum.fit_lagged_weights(singular_values**2, lagged_covariance, alphas)
    expected_variates = compute_reference_variates(x, compute_autocorrelation, alphas)
    np.testing.assert_allclose(abs(variates.T @ expected_variates), np.eye(3), atol=1e-3)
