"""Tests of binary morphology against SciPy."""

import numpy as np
from scipy import ndimage

from fmri_tcca.core import morphology


def test_dilation_and_erosion_match_scipy():
    mask = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((20, 18, 9)), 2) > 0
    radii = [2, 2, 2]
    expected_dilation = ndimage.binary_dilation(mask, iterations=2)
    expected_erosion = ndimage.binary_erosion(mask, iterations=2, border_value=1)
    np.testing.assert_array_equal(morphology.dilate_mask(mask, radii), expected_dilation)
    np.testing.assert_array_equal(morphology.erode_mask(mask, radii), expected_erosion)
