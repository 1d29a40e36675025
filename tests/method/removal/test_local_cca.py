"""Tests of the patch tilings and the thermal noise estimate of local CCA."""

import numpy as np
import pytest

from fmri_tcca import parallel
from fmri_tcca.method.removal import local_cca


@pytest.fixture
def positions():
    """The grid coordinates of a random 80% of the voxels in a box."""
    mask = np.random.default_rng(0).random((13, 12, 11)) < 0.8
    return np.argwhere(mask) + 3


@pytest.mark.parametrize("offset", local_cca.TILING_OFFSETS)
def test_patches_partition_voxels_into_cubes(positions, offset):
    patches = local_cca.find_patches(positions, offset)
    assert sorted(patches[patches >= 0]) == list(range(len(positions)))
    for patch in patches:
        cube_coordinates = np.argwhere(patch.reshape(5, 5, 5) >= 0)
        cube_origins = positions[patch[patch >= 0]] - cube_coordinates
        assert (cube_origins == cube_origins[0]).all()


def test_adjacent_voxels_share_some_patch(positions):
    patch_indices = np.empty((len(positions), len(local_cca.TILING_OFFSETS)), int)
    for tiling_index, offset in enumerate(local_cca.TILING_OFFSETS):
        for patch_index, patch in enumerate(local_cca.find_patches(positions, offset)):
            patch_indices[patch[patch >= 0], tiling_index] = patch_index
    is_adjacent = abs(positions[:, None] - positions).sum(2) == 1
    first_rows, second_rows = np.nonzero(is_adjacent)
    is_same_patch = patch_indices[first_rows] == patch_indices[second_rows]
    assert is_same_patch.any(1).all()


def test_patch_weights_sum_to_one(positions, monkeypatch):
    """If every patch leaves the same residual, the weighted mean over a voxel's patches equals that residual."""
    series = np.random.default_rng(1).normal(size=(len(positions), 40)).astype(np.float32)
    monkeypatch.setattr(local_cca, "estimate_patch_signal", lambda bands, whitening: 0.25 * bands.series)
    with parallel.limit_threads(3):
        estimated_noise, _ = local_cca.estimate_thermal_noise(series.__getitem__, 40, positions, 2.0)
    np.testing.assert_allclose(estimated_noise, 0.75 * series, rtol=2e-3, atol=1e-6)


def test_heteroscedastic_noise_separated_from_signal(positions):
    volume_count = 200
    rng = np.random.default_rng(2)
    noise_std = rng.uniform(1, 5, (len(positions), 1))
    noise = noise_std * rng.normal(size=(len(positions), volume_count))
    signal = noise_std * np.sin(2 * np.pi * np.arange(volume_count) / 20)
    series = (signal + noise).astype(np.float32)
    estimated_noise, estimated_std = local_cca.estimate_thermal_noise(series.__getitem__, volume_count, positions, 2.0)
    assert np.median(estimated_std / noise_std[:, 0]) == pytest.approx(1, abs=0.03)
    assert np.sum((estimated_noise - noise) ** 2) < 0.15 * np.sum(noise**2)
    assert abs(np.sum(estimated_noise * signal)) < 0.05 * np.sum(signal**2)
