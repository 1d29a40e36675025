"""Temporal CCA: separation of mixed sources, and the null distribution."""

import numpy as np
import pytest
from helpers import correlate_columns, simulate_autoregressive

import fmri_tcca
from fmri_tcca.core import temporal_cca
from fmri_tcca.method import drift


@pytest.mark.parametrize("lag", [1, 3])
def test_lagged_pairs_differ_by_lag(lag):
    time_courses = np.arange(10)[:, None] + [0, 100]
    current, lagged = temporal_cca.build_lagged_pairs(time_courses, lag)
    assert current.tolist() == [[index, index + 100] for index in range(lag, 10)]
    np.testing.assert_array_equal(lagged, current - lag)


@pytest.mark.parametrize("lag_weights", [None, np.array([3, 2, -1])])
def test_lagged_covariance_matches_explicit_sum(lag_weights):
    lags = (1, 2, 5)
    time_courses = np.random.default_rng(0).standard_normal((20, 3))
    products = [sum(np.outer(time_courses[t], time_courses[t - lag]) for t in range(lag, 20)) for lag in lags]
    mean_products = np.average(products, axis=0, weights=lag_weights)
    covariance = temporal_cca.compute_lagged_covariance(time_courses, lags, lag_weights)
    np.testing.assert_allclose(covariance, (mean_products + mean_products.T) / 2)


def test_sources_recovered_in_signed_autocorrelation_order():
    rng = np.random.default_rng(0)
    expected_autocorrelations = [0.9, 0.5, 0.0, -0.5]
    sources = simulate_autoregressive(rng, expected_autocorrelations, 4000)
    mixtures = sources @ rng.standard_normal((4, 4))
    autocorrelations, weights = temporal_cca.fit_temporal_cca(mixtures, [1])
    np.testing.assert_allclose(autocorrelations, expected_autocorrelations, atol=0.04)
    assert np.diag(correlate_columns(mixtures @ weights, sources)).min() > 0.99


def test_multiple_lags_separate_tied_sources():
    """An AR(1) series and a sinusoid with equal autocorrelations at lag 1 differ at lags 2 and 3."""
    autoregressive_source = simulate_autoregressive(np.random.default_rng(0), [0.5], 3000)
    (autocorrelation,) = temporal_cca.compute_autocorrelation(autoregressive_source)
    sinusoid = np.cos(np.arccos(autocorrelation) * np.arange(3000))
    sources = np.c_[autoregressive_source, sinusoid / sinusoid.std()]
    mixtures = sources @ [[1, 0.8], [-0.6, 1]]

    def measure_recovery(model):
        """Return the lowest correlation of a source with its best matching variate."""
        return correlate_columns(model.transform(mixtures), sources).max(0).min()

    single_lag_model = fmri_tcca.TemporalCCA(lag=1).fit(mixtures)
    multiple_lag_model = fmri_tcca.TemporalCCA(lag=[1, 2, 3]).fit(mixtures)
    assert np.ptp(single_lag_model.autocorrelations_) < 0.02
    assert measure_recovery(single_lag_model) < 0.95
    assert measure_recovery(multiple_lag_model) > 0.995


def test_p_values_calibrated_on_white_noise():
    """About 5% of white noise datasets have p ≤ 0.05 for their highest canonical autocorrelation."""
    component_count = 15
    volume_count = 90
    lags = [1]
    rng = np.random.default_rng(1)
    constant_basis = drift.build_polynomial_basis(volume_count, 0)
    null_draws = temporal_cca.sample_null_autocorrelations(component_count, constant_basis, lags)
    max_autocorrelations = []
    for _ in range(400):
        white_noise = simulate_autoregressive(rng, [0] * component_count, volume_count)
        autocorrelations, _ = temporal_cca.fit_temporal_cca(white_noise, lags)
        max_autocorrelations.append(autocorrelations[0])
    p_values = temporal_cca.compute_p_values(np.array(max_autocorrelations), null_draws)
    assert 0.02 < (p_values <= 0.05).mean() < 0.09
