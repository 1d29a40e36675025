"""Dummy and outlier volumes are listed, excluded from the fit and left unchanged."""

import numpy as np
import pytest
from helpers import get_data, make_image, run_cli, save_image

import fmri_tcca


def test_dummy_volumes_excluded_from_fit(small_simulation, small_result):
    bold = get_data(small_simulation.bold)
    dummy_volumes = bold[..., :3] * [1.5, 1.2, 1.06]
    image = make_image(small_simulation.bold, np.concatenate([dummy_volumes, bold], 3))

    result = fmri_tcca.denoise(image)
    output = get_data(result.cleaned)
    assert result.sidecar["DummyVolumes"] == [0, 1, 2]
    assert len(result.mixing) == 75
    np.testing.assert_array_equal(output[..., :3], get_data(image)[..., :3])
    np.testing.assert_array_equal(output[..., 3:], get_data(small_result.cleaned))
    assert fmri_tcca.denoise(image, dummy_scans=0).sidecar["DummyVolumes"] == []


def test_dummy_volume_summary_names_override(small_simulation, bold_path):
    bold = get_data(small_simulation.bold)
    bold[..., 0] *= 1.2
    save_image(make_image(small_simulation.bold, bold), bold_path)
    assert "1 dummy volume, left unchanged; --dummy-scans" in run_cli("denoise", bold_path, "out.nii")


@pytest.mark.parametrize("thermal", [False, True])
def test_outlier_volumes_excluded_from_fit(large_simulation, thermal):
    bold = get_data(large_simulation.bold)
    bold[..., [0, 37]] = 0
    bold[..., 90] = np.roll(bold[..., 90], 5, 0)
    bold[..., 120] = np.nan
    outlier_volumes = [0, 37, 90, 120]
    brain_mask = get_data(large_simulation.mask) > 0

    def measure_inlier_error(image):
        residual = (get_data(image) - get_data(large_simulation.truth))[brain_mask]
        return np.delete(residual, outlier_volumes, 1).var(1).mean()

    result = fmri_tcca.denoise(make_image(large_simulation.bold, bold), thermal=thermal)
    reference_result = fmri_tcca.denoise(large_simulation.bold, thermal=thermal)
    assert result.sidecar["WreckedVolumes"] == outlier_volumes
    np.testing.assert_array_equal(get_data(result.cleaned)[..., outlier_volumes], bold[..., outlier_volumes])
    assert measure_inlier_error(result.cleaned) < 1.06 * measure_inlier_error(reference_result.cleaned)
