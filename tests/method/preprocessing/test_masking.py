"""Estimation of the automatic mask, and selection of the voxels to fit."""

from copy import replace

import numpy as np
import pytest
from helpers import detrend_series, get_data, make_image
from scipy import ndimage

import fmri_tcca
from fmri_tcca.method import drift
from fmri_tcca.method.preprocessing import segmentation
from fmri_tcca.method.tuning import TUNING


def test_means_and_unmasked_voxels_preserved(large_simulation, large_result):
    bold = get_data(large_simulation.bold)
    output = get_data(large_result.cleaned)
    brain_mask = get_data(large_simulation.mask) > 0
    automatic_mask = get_data(large_result.mask) > 0
    np.testing.assert_allclose(output.mean(3, dtype=float), bold.mean(3, dtype=float), atol=1e-3)
    np.testing.assert_array_equal(output[~automatic_mask], bold[~automatic_mask])
    assert automatic_mask[brain_mask].all()
    assert automatic_mask.sum() < 1.3 * brain_mask.sum()


@pytest.mark.parametrize("preprocessing", ["smoothed", "stripped", "demeaned", "z-scored", "biased", "band-passed"])
def test_preprocessed_run_masked_and_signal_retained(large_simulation, preprocessing):
    bold = get_data(large_simulation.bold)
    brain_mask = get_data(large_simulation.mask) > 0
    cosine_basis = drift.build_cosine_basis(150, 2, 10)
    preprocess = {
        "smoothed": lambda values: ndimage.gaussian_filter(values, [0.8, 0.8, 0.8, 0]),
        "stripped": lambda values: values * brain_mask[..., None],
        "biased": lambda values: values * np.geomspace(0.4, 2.5, 32)[:, None, None, None],
        "z-scored": lambda values: (values - values.mean(3, keepdims=True)) / bold.std(3, keepdims=True),
        "demeaned": lambda values: values - values.mean(3, keepdims=True),
        "band-passed": lambda values: values @ cosine_basis @ cosine_basis.T,
    }[preprocessing]
    baseline = bold.mean(3, keepdims=True) + np.zeros_like(bold)
    preprocessed_truth = preprocess(baseline + get_data(large_simulation.truth)) - preprocess(baseline)
    true_series = detrend_series(preprocessed_truth[brain_mask])

    result = fmri_tcca.denoise(make_image(large_simulation.bold, preprocess(bold)))
    series = detrend_series(get_data(result.cleaned)[brain_mask])
    assert get_data(result.mask)[brain_mask].mean() > 0.99
    assert (series * true_series).sum() / (true_series**2).sum() > 0.88


@pytest.mark.parametrize("has_user_mask", [False, True])
def test_invalid_voxels_excluded_and_counted(small_simulation, has_user_mask):
    bold = get_data(small_simulation.bold)
    bold[7, 8, 6] = np.nan
    bold[6, 8, 6, 11] = np.nan
    bold[7, 7, 6, 40] = np.inf
    bold[7, 9, 6] = 900
    invalid_voxels = ([7, 6, 7, 7], [8, 8, 7, 9], [6, 6, 6, 6])
    user_mask = small_simulation.mask if has_user_mask else None

    result = fmri_tcca.denoise(make_image(small_simulation.bold, bold), mask=user_mask)
    output = get_data(result.cleaned)
    np.testing.assert_array_equal(output[invalid_voxels], bold[invalid_voxels])
    np.testing.assert_array_equal(np.isfinite(output), np.isfinite(bold))
    assert result.sidecar["VoxelsLeftOut"] == 4
    assert not get_data(result.mask)[invalid_voxels].any()


def test_segmentation_uses_brightness_threshold(large_simulation):
    bold = get_data(large_simulation.bold)
    mean_image = bold.mean(3)
    std_image = bold.std(3)
    voxel_sizes_mm = np.full(3, 5.0)

    def count_brain_voxels(tuning):
        return segmentation.segment_head(mean_image, std_image, mean_image > 200, voxel_sizes_mm, tuning).brain.sum()

    assert count_brain_voxels(replace(TUNING, brain_brightness=1.0)) < 0.9 * count_brain_voxels(TUNING)
