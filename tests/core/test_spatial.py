"""Tests of neighbour tables and patch tilings."""

import numpy as np
import pytest
from scipy import ndimage

from fmri_tcca.core import spatial


def test_neighbour_means_match_masked_convolution():
    rng = np.random.default_rng(0)
    mask = rng.random((6, 7, 5)) < 0.7
    image = rng.standard_normal((6, 7, 5))
    kernel = ndimage.generate_binary_structure(3, 1).astype(float)
    kernel[1, 1, 1] = 0
    neighbour_sums = ndimage.convolve(image * mask, kernel, mode="constant")[mask]
    neighbour_counts = ndimage.convolve(mask.astype(float), kernel, mode="constant")[mask]
    neighbour_table = spatial.build_grid_neighbours(np.argwhere(mask))
    neighbour_means = spatial.average_neighbours(image[mask][:, None], neighbour_table)
    np.testing.assert_allclose(neighbour_means[:, 0], neighbour_sums / np.maximum(neighbour_counts, 1))


def test_mesh_neighbours_follow_triangle_edges():
    triangles = np.array([[0, 1, 2], [1, 2, 3], [2, 3, -1]])  # -1 is a vertex outside the mask.
    neighbour_table = spatial.build_mesh_neighbours(triangles, 4)
    neighbour_sets = [set(row) - {-1} for row in neighbour_table.tolist()]
    assert neighbour_sets == [{1, 2}, {0, 2, 3}, {0, 1, 3}, {1, 2}]


@pytest.mark.parametrize(
    "positions",
    [None, np.argwhere(np.ones((20, 10, 5))), np.argwhere(np.ones((40, 25, 1)))],
    ids=["no_positions", "volume", "single_slice"],
)
def test_each_tiling_partitions_voxels(positions):
    for patches in spatial.build_tilings(1000, positions, 512):
        assert sorted(np.concatenate(patches)) == list(range(1000))
