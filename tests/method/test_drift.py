"""Tests of the cosine transform and the cosine filter against SciPy."""

import numpy as np
from scipy import fft

from fmri_tcca.method import drift


def test_cosine_amplitudes_match_dct():
    time_courses = np.random.default_rng(0).standard_normal((37, 3))
    expected = fft.dct(time_courses, axis=0)
    np.testing.assert_allclose(drift.compute_cosine_amplitudes(time_courses), expected, atol=1e-10)


def test_filter_scales_dct_coefficients():
    rng = np.random.default_rng(0)
    time_courses = rng.standard_normal((50, 2))
    frequency_response = rng.random(51)
    expected = fft.idct(fft.dct(time_courses, axis=0) * frequency_response[:50, None], axis=0)
    np.testing.assert_allclose(drift.filter_time_courses(time_courses, frequency_response), expected, atol=1e-12)
