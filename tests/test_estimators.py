"""The scikit-learn estimators."""

import numpy as np
import pytest
from helpers import correlate_columns, simulate_autoregressive
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from fmri_tcca import ContinuumRegression, TemporalCCA


@parametrize_with_checks([TemporalCCA(), ContinuumRegression()])
def test_estimators_pass_scikit_learn_checks(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, scikit-learn skips its array API check.
    check(estimator)


@pytest.mark.parametrize("feature_count", [3, 900])
def test_temporal_cca_recovers_sources_and_maps(feature_count):
    rng = np.random.default_rng(0)
    sources = simulate_autoregressive(rng, [0.9, 0.2, -0.7], 600)
    maps = rng.standard_normal((feature_count, 3))
    samples = sources @ maps.T + 0.01 * rng.standard_normal((600, feature_count))
    model = TemporalCCA(3).fit(samples)
    variates = model.transform(samples)
    assert np.diag(correlate_columns(variates, sources)).min() > 0.98
    np.testing.assert_allclose(np.cov(variates.T), np.eye(3), atol=1e-8)
    np.testing.assert_allclose(variates @ model.mixing_.T + model.mean_, samples, atol=0.06)


def test_badly_scaled_float32_input_keeps_rank():
    """One feature with 1000 times the scale must not push the other components below the rank tolerance."""
    samples = np.random.default_rng(0).standard_normal((200, 6)).astype(np.float32)
    samples[:, 0] *= 1000
    variates = TemporalCCA(4).fit_transform(samples)
    np.testing.assert_allclose(np.cov(variates.T), np.eye(4), atol=1e-3)


@pytest.mark.parametrize(("feature_count", "component_count"), [(6, 6), (6, 3), (200, 5)])
def test_inverse_transform_matches_pca_reconstruction(feature_count, component_count):
    """CCA only mixes the principal components, so both models reconstruct unseen rows alike."""
    rng = np.random.default_rng(0)
    training, held_out = 50 + rng.standard_normal((2, 80, feature_count)) * rng.uniform(1, 5, feature_count)
    model = TemporalCCA(component_count).fit(training)
    oracle = PCA(component_count, svd_solver="full").fit(training)
    expected = oracle.inverse_transform(oracle.transform(held_out))
    np.testing.assert_allclose(model.inverse_transform(model.transform(held_out)), expected, atol=1e-8)


def test_inverse_transform_of_one_component_matches_regression():
    samples = 50 + np.random.default_rng(0).standard_normal((80, 12))
    model = TemporalCCA(4).fit(samples)
    time_courses = model.transform(samples) * [0, 1, 0, 0]
    design = np.c_[np.ones(80), time_courses[:, 1]]
    expected = design @ np.linalg.lstsq(design, samples)[0]
    np.testing.assert_allclose(model.inverse_transform(time_courses), expected, atol=1e-8)


def test_inverse_transform_rejects_invalid_input():
    samples = np.random.default_rng(0).standard_normal((30, 5))
    with pytest.raises(NotFittedError):
        TemporalCCA(2).inverse_transform(samples[:, :2])
    with pytest.raises(ValueError, match=r"one column per component \(2\); got 5"):
        TemporalCCA(2).fit(samples).inverse_transform(samples)
