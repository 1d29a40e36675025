"""Tests of the slices of a grid, and of the accessors of `LocalNoise` against a dense array."""

import numpy as np
import pytest

from fmri_tcca.core import spatial
from fmri_tcca.method.removal import slices
from fmri_tcca.method.run_context import VoxelLayout


def build_layout(mask):
    positions = np.argwhere(mask)
    return VoxelLayout(len(positions), positions, spatial.build_grid_neighbours(positions))


@pytest.mark.parametrize("axis", range(3))
def test_slices_list_adjacent_voxels(axis):
    layout = build_layout(np.random.default_rng(0).random((5, 6, 7)) < 0.6)
    offsets = layout.positions[:, None] - layout.positions
    is_adjacent = (abs(offsets) == np.eye(3)[axis]).all(2)
    image_slices = slices.list_slices(layout, axis)
    listed_rows = np.concatenate([image_slice.rows for image_slice in image_slices])
    assert sorted(listed_rows) == np.flatnonzero(is_adjacent.any(1)).tolist()
    for image_slice in image_slices:
        assert np.ptp(layout.positions[image_slice.rows, axis]) == 0
        for row, neighbour_rows in zip(image_slice.rows, image_slice.neighbour_rows):
            assert set(neighbour_rows) == set(np.flatnonzero(is_adjacent[row]))


@pytest.mark.parametrize(("noise_axis", "expected_axis"), [(0, 0), (1, 1), (2, 2), (None, slices.AXIAL)])
def test_slice_axis_follows_slice_locked_noise(noise_axis, expected_axis):
    rng = np.random.default_rng(0)
    layout = build_layout(np.ones((12, 14, 10), bool))
    series = rng.standard_normal((layout.voxel_count, 100), np.float32)
    if noise_axis is not None:
        series += 0.15 * rng.standard_normal((14, 100))[layout.positions[:, noise_axis]]
    assert slices.find_slice_axis(series, layout) == expected_axis


def test_accessors_match_dense_array():
    rng = np.random.default_rng(0)
    voxel_count = 12
    volume_count = 9
    slice_noises = [
        slices.SliceNoise(
            rows=np.array(rows),
            maps=rng.standard_normal((len(rows), rank)),
            time_courses=rng.standard_normal((volume_count, rank)),
            projectors=np.zeros((volume_count, rank)),
            spatial_degrees_of_freedom=0,
        )
        for rows, rank in [([0, 3, 4, 9], 2), ([1, 5, 11], 1)]
    ]
    expected = np.zeros((voxel_count, volume_count))
    for noise in slice_noises:
        expected[noise.rows] = noise.maps @ noise.time_courses.T
    local_noise = slices.LocalNoise(slices.AXIAL, voxel_count, slice_noises)

    for voxels in (slice(2, 10), np.array([11, 2, 0, 5, 0])):
        np.testing.assert_allclose(local_noise.get_voxel_series(voxels), expected[voxels], atol=1e-6)
    for volumes in (slice(3, 20), slice(0, 0)):
        np.testing.assert_allclose(local_noise.get_volumes(volumes), expected[:, volumes].T, atol=1e-6)
    voxel_weights = rng.random(voxel_count)
    np.testing.assert_allclose(local_noise.compute_weighted_mean(voxel_weights), voxel_weights @ expected)
    reversed_noise = local_noise.transform_time_courses(np.flipud)
    np.testing.assert_allclose(reversed_noise.get_voxel_series(slice(None)), expected[:, ::-1], atol=1e-6)
