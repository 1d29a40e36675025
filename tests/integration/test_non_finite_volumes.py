"""Non-finite input values: exclusion of volumes or voxels, and the reported brain coverage."""

import numpy as np
import pytest
from helpers import get_data, make_image

import fmri_tcca


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=11, shape=(24, 28, 20), volumes=80)


@pytest.mark.parametrize(
    ("voxel_fraction", "volume_index", "fill_value"), [(0.99, 5, np.nan), (0.99, 60, np.inf), (0.2, 0, np.nan)]
)
def test_non_finite_volume_treated_as_blank(simulation, voxel_fraction, volume_index, fill_value):
    """The volume is excluded from the fit, and its non-finite voxels remain in the mask."""
    brain_mask = get_data(simulation.mask) > 0
    is_non_finite = np.random.default_rng(0).random(brain_mask.shape) < voxel_fraction
    data = get_data(simulation.bold)
    data[is_non_finite, volume_index] = fill_value
    blank_data = get_data(simulation.bold)
    blank_data[..., volume_index] = 0

    result = fmri_tcca.denoise(make_image(simulation.bold, data), mask=simulation.mask)
    blank_result = fmri_tcca.denoise(make_image(simulation.bold, blank_data), mask=simulation.mask)
    automatic_mask = fmri_tcca.denoise(make_image(simulation.bold, data)).mask

    assert result.sidecar["WreckedVolumes"] == [volume_index]
    assert result.sidecar["VoxelsFitted"] == brain_mask.sum()
    cleaned = get_data(result.cleaned)
    np.testing.assert_array_equal(cleaned[..., volume_index], data[..., volume_index])
    actual_series = np.delete(cleaned[brain_mask], volume_index, axis=1)
    expected_series = np.delete(get_data(blank_result.cleaned)[brain_mask], volume_index, axis=1)
    assert np.std(actual_series - expected_series) < 0.2 * expected_series.std(1).mean()
    assert get_data(automatic_mask)[brain_mask].mean() > 0.99


def test_coverage_excludes_mostly_non_finite_voxels(simulation):
    data = get_data(simulation.bold)
    data[:, :, :8, 10:70] = np.nan
    brain_mask = get_data(simulation.mask) > 0
    expected_coverage = brain_mask[:, :, 8:].sum() / brain_mask.sum()

    sidecar = fmri_tcca.denoise(make_image(simulation.bold, data)).sidecar

    assert sidecar["WreckedVolumes"] == []
    assert sidecar["BrainCovered"] == pytest.approx(expected_coverage, abs=0.03)


def test_widespread_non_finite_values_rejected(simulation):
    """With 1.5% of the values missing at random, most voxels are non-finite in some volume."""
    data = get_data(simulation.bold)
    data[np.random.default_rng(0).random(data.shape) < 0.015] = np.nan
    with pytest.raises(fmri_tcca.InputError, match="NaN or infinite values at some volumes"):
        fmri_tcca.denoise(make_image(simulation.bold, data))
