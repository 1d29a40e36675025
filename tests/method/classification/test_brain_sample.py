"""Tests of the thermal noise bound on the spatial metrics."""

import numpy as np

from fmri_tcca.method.classification.brain_sample import subtract_null_bound


def test_null_bound_matches_largest_noise_eigenvalue():
    """Subtracting only the mean eigenvalue would leave a largest eigenvalue of 0.3."""
    noise_maps = np.random.default_rng(0).standard_normal((3000, 72))
    excess_form = subtract_null_bound(noise_maps.T @ noise_maps / 3000, component_count=60)
    assert abs(np.linalg.eigvalsh(excess_form)[-1]) < 0.06
