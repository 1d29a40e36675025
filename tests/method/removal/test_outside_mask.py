"""Temporal filtering of the voxels outside the mask."""

import nibabel as nib
import numpy as np
import pytest
from helpers import get_data, make_image, save_image
from scipy import fft

import fmri_tcca
from fmri_tcca.io.images import builders, reader

TR_S = 2.0
VOLUME_COUNT = 72
FILTER_OPTIONS = [{"low_pass": 0.15}, {"high_pass": 40}, {"low_pass": 0.15, "high_pass": 40}]


def filter_with_dct(series, low_pass=np.inf, high_pass=np.inf):
    """Return `series` (voxel_count, volume_count) with only its mean and the cosines in the passband.

    `low_pass` is in Hz, and `high_pass` in seconds.
    """
    volume_count = series.shape[1]
    frequencies_hz = np.arange(volume_count) / (2 * volume_count * TR_S)
    is_in_passband = (frequencies_hz > 1 / high_pass) & (frequencies_hz <= low_pass)
    is_retained = is_in_passband | (frequencies_hz == 0)
    return fft.idct(fft.dct(series.astype(float)) * is_retained)


@pytest.mark.parametrize("options", FILTER_OPTIONS)
def test_varying_voxels_filtered_per_run(small_simulation, tmp_path, monkeypatch, options):
    """Dummy volumes, constant voxels and voxels with a non-finite value are copied unchanged."""
    # Small chunks and batches put their boundaries inside each run.
    monkeypatch.setattr(reader, "CHUNK_VALUE_COUNT", 3 * small_simulation.mask.dataobj.size)
    monkeypatch.setattr(builders, "BATCH_VALUE_COUNT", 1)
    data = get_data(small_simulation.bold)
    data[0, 0, 0] = 7.1
    data[0, 0, 1, 9] = np.nan
    data[0, 0, 2, 70] = np.inf
    is_filtered = get_data(small_simulation.mask) == 0
    is_filtered[0, 0, :3] = False
    input_path = save_image(make_image(small_simulation.bold, data), tmp_path / "in.nii")

    result = fmri_tcca.denoise(
        input_path,
        tmp_path / "out.nii",
        mask=small_simulation.mask,
        dummy_scans=2,
        run_starts=[35],
        keep_trend=True,
        **options,
    )

    cleaned = get_data(result.cleaned)
    for run_slice in (slice(2, 35), slice(35, None)):
        expected = filter_with_dct(data[is_filtered][:, run_slice], **options)
        np.testing.assert_allclose(cleaned[is_filtered][:, run_slice], expected, atol=1e-3)
    np.testing.assert_array_equal(cleaned[..., :2], data[..., :2])
    np.testing.assert_array_equal(cleaned[0, 0, :3], data[0, 0, :3])
    applied = fmri_tcca.apply(input_path, tmp_path / "out")
    np.testing.assert_array_equal(get_data(applied.cleaned), cleaned)


@pytest.mark.parametrize("options", FILTER_OPTIONS)
def test_filter_identical_inside_and_outside_mask(small_simulation, options):
    """With no component removed, a copy of a brain voxel outside the mask must get that voxel's output."""
    background_voxel = (0, 0, 0)
    brain_voxel = (7, 8, 6)
    censored_volumes = [20, 21, 49, 71]
    data = get_data(small_simulation.bold)
    data[..., 50] = 0
    data[background_voxel] = data[brain_voxel]
    image = make_image(small_simulation.bold, data)
    motion = np.zeros((VOLUME_COUNT, 6))
    motion[:, 0] = np.isin(range(VOLUME_COUNT), censored_volumes).cumsum()

    fitted = fmri_tcca.denoise(image, mask=small_simulation.mask, motion=motion, censor=0.5, **options)
    applied = fmri_tcca.apply(image, fitted, keep=fitted.metrics["component"], keep_kinds="local")

    assert fitted.sidecar["CensoredVolumes"] == censored_volumes
    assert fitted.sidecar["WreckedVolumes"] == [50]
    cleaned = get_data(applied.cleaned)
    assert abs(cleaned[background_voxel] - data[background_voxel]).max() > 1
    np.testing.assert_allclose(cleaned[background_voxel], cleaned[brain_voxel], atol=2e-3)


def test_cifti_vertices_outside_mask_filtered():
    data = (1000 + 10 * np.random.default_rng(0).standard_normal((VOLUME_COUNT, 300))).astype(np.float32)
    vertex_axis = nib.cifti2.BrainModelAxis.from_mask(np.ones(300, bool), "CortexLeft")
    image = nib.Cifti2Image(data, (nib.cifti2.SeriesAxis(0, TR_S, VOLUME_COUNT), vertex_axis))
    mask = nib.Cifti2Image(np.float32([np.arange(300) < 200]), (nib.cifti2.ScalarAxis(["mask"]), vertex_axis))

    cleaned = get_data(fmri_tcca.denoise(image, mask=mask, low_pass=0.15).cleaned)

    np.testing.assert_allclose(cleaned.T[200:], filter_with_dct(data.T[200:], low_pass=0.15), atol=1e-3)
