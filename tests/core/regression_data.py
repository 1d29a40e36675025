"""Simulated data for the tests of continuum regression and its cross-validation."""

import numpy as np


def simulate_regression_data(seed, sample_count=60, predictor_count=5):
    """Return centred, correlated predictors (sample_count, predictor_count) and a noisy linear response."""
    rng = np.random.default_rng(seed)
    sources = rng.standard_normal((sample_count, predictor_count))
    x = sources @ rng.standard_normal((predictor_count, predictor_count))
    y = x @ rng.standard_normal(predictor_count) + rng.standard_normal(sample_count)
    return x - x.mean(0), y
