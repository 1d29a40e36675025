"""Canonical correlation analysis, against statsmodels and its defining equations."""

import numpy as np
import pytest
from scipy import linalg
from statsmodels.multivariate.cancorr import CanCorr

import fmri_tcca

SAMPLE_COUNT = 80


def simulate_correlated_sets(seed):
    """Return `x` with 2 to 6 variables, and `y` with 4 variables that depend on the first two of `x`."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((SAMPLE_COUNT, rng.integers(2, 7)))
    y = x[:, :2] @ rng.standard_normal((2, 4)) + rng.standard_normal((SAMPLE_COUNT, 4))
    return x, y


@pytest.mark.parametrize("seed", range(5))
def test_correlations_match_statsmodels_and_definition(seed):
    x, y = simulate_correlated_sets(seed)
    correlations = fmri_tcca.cca(x, y).correlations
    np.testing.assert_allclose(correlations, CanCorr(y, x).cancorr, atol=1e-10)

    covariance = np.cov(x.T, y.T)
    x_count = x.shape[1]
    x_whitening_matrix = linalg.inv(linalg.sqrtm(covariance[:x_count, :x_count]))
    y_whitening_matrix = linalg.inv(linalg.sqrtm(covariance[x_count:, x_count:]))
    whitened_cross_covariance = x_whitening_matrix @ covariance[:x_count, x_count:] @ y_whitening_matrix
    np.testing.assert_allclose(correlations, linalg.svdvals(whitened_cross_covariance), atol=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_variates_correlate_only_within_pairs(seed):
    x, y = simulate_correlated_sets(seed)
    result = fmri_tcca.cca(x, y)
    identity = np.eye(len(result.correlations))
    cross_covariance = np.diag(result.correlations)
    expected_covariance = np.block([[identity, cross_covariance], [cross_covariance, identity]])
    covariance = np.cov((x @ result.x_weights).T, (y @ result.y_weights).T)
    np.testing.assert_allclose(covariance, expected_covariance, atol=1e-10)


def test_correlations_ignore_scale_and_redundant_columns():
    x, y = simulate_correlated_sets(0)
    rescaled_x = x * np.logspace(-8, 8, x.shape[1])
    rank_deficient_x = np.c_[rescaled_x, x[:, 0], np.ones(len(x))]
    expected_correlations = fmri_tcca.cca(x, y).correlations
    np.testing.assert_allclose(fmri_tcca.cca(rank_deficient_x, y).correlations, expected_correlations, atol=1e-8)


def test_single_response_gives_least_squares_weights():
    """With one variable in `y`, the weights are proportional to the regression coefficients."""
    x, y = simulate_correlated_sets(1)
    response = y[:, 0]
    coefficients = np.linalg.lstsq(x - x.mean(0), response)[0]
    ratios = fmri_tcca.cca(x, response).x_weights[:, 0] / coefficients
    np.testing.assert_allclose(ratios, ratios[0])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones(5), "same number of samples, at least 2; got 80 and 5"),
        (np.full(SAMPLE_COUNT, np.nan), "`y` must be finite"),
    ],
)
def test_invalid_samples_are_rejected(y, message):
    x, _ = simulate_correlated_sets(0)
    with pytest.raises(ValueError, match=message):
        fmri_tcca.cca(x, y)
