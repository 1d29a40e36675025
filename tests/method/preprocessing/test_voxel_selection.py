"""Tests of the sampling of voxels around the brain."""

import numpy as np
import pytest

from fmri_tcca.method.preprocessing import voxel_selection


@pytest.mark.parametrize(("volume_count", "expected_count"), [(100, 5000), (600, 5000), (1000, 3000), (9000, 2000)])
def test_region_sample_size_and_uniformity(volume_count, expected_count):
    """A longer run samples fewer voxels, which still cover the octants of the region equally."""
    positions = voxel_selection.sample_region(np.ones((40, 40, 40), bool), volume_count)
    assert len(positions) == pytest.approx(expected_count, rel=0.05)
    octant_indices = (positions >= 20) @ [1, 2, 4]
    np.testing.assert_allclose(np.bincount(octant_indices), expected_count / 8, rtol=0.15)
