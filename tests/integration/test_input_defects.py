"""Defective or unusual input is reported, and does not degrade the denoising of the valid data."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    detrend_series,
    get_data,
    make_image,
    make_motion_columns,
    run_cli,
    save_image,
    write_json,
    write_table,
)
from scipy import ndimage

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.method.diagnostics.quality import compute_dvars

SHAPE = (24, 28, 20)
VOLUME_COUNT = 120


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=31, shape=SHAPE, volumes=VOLUME_COUNT)


@pytest.fixture(scope="module")
def brain_mask(simulation):
    return get_data(simulation.mask) > 0


@pytest.fixture(scope="module")
def reference_output(simulation):
    """The denoised values of `simulation` without any defect."""
    return denoise_array(simulation, get_data(simulation.bold))


def denoise_array(simulation, bold, **options):
    """Return the denoised values of the array `bold`, which is on the grid of `simulation`."""
    return get_data(fmri_tcca.denoise(make_image(simulation.bold, bold), **options).cleaned)


def measure_error(simulation, bold, voxel_mask=True, volumes=slice(None)):
    """Return the temporal standard deviation of `bold` minus the truth, averaged over the brain in `voxel_mask`."""
    residual = bold - get_data(simulation.truth)
    is_selected = voxel_mask & (get_data(simulation.mask) > 0)
    return residual[is_selected][:, volumes].std(1).mean()


def add_translation(bold, start_volume):
    """Translate `bold` in place by a quarter of a voxel along y, to first order, from `start_volume` on."""
    bold[..., start_volume:] += 0.25 * np.gradient(bold.mean(3), axis=1)[..., None]


@pytest.mark.parametrize("seed", range(12))
def test_corrupt_slab_does_not_spread(simulation, brain_mask, reference_output, seed):
    """A brief defect is repaired, a persistent one is left unchanged, and neither affects the valid values."""
    rng = np.random.default_rng(seed)
    axis = rng.integers(3)
    first_slice = rng.integers(5, 15)
    slice_count = rng.integers(1, 3)
    slab_mask = np.zeros(SHAPE, bool)
    np.moveaxis(slab_mask, axis, 0)[first_slice : first_slice + slice_count] = True

    corrupt_count = [1, 2, 5, 30, 45, 70][seed % 6]
    last_start = VOLUME_COUNT - corrupt_count
    start = [0, last_start, rng.integers(last_start)][seed // 2 % 3]
    is_corrupt = np.isin(np.arange(VOLUME_COUNT), range(start, start + corrupt_count))
    is_valid = ~is_corrupt

    bold = get_data(simulation.bold)
    corrupt_bold = bold.copy()
    corrupt_bold[slab_mask[..., None] & is_corrupt] *= 0 if corrupt_count > 45 else rng.choice([0, 0, 0.5, 3])
    output = denoise_array(simulation, corrupt_bold)

    slab_error = measure_error(simulation, output, slab_mask, is_valid)
    assert slab_error < 1.06 * measure_error(simulation, reference_output, slab_mask, is_valid)
    outside_error = measure_error(simulation, output, ~slab_mask)
    assert outside_error < 1.05 * measure_error(simulation, reference_output, ~slab_mask)

    brain_slab_mask = slab_mask & brain_mask
    slab_series = output[brain_slab_mask]
    np.testing.assert_allclose(slab_series[:, is_valid].mean(1), bold[brain_slab_mask][:, is_valid].mean(1), atol=0.5)
    if corrupt_count > 2:
        np.testing.assert_array_equal(slab_series[:, is_corrupt], corrupt_bold[brain_slab_mask][:, is_corrupt])
    else:
        assert abs(slab_series - reference_output[brain_slab_mask])[:, is_corrupt].mean() < 15


@pytest.mark.parametrize("blank_volumes", [slice(45, None), slice(75)])
def test_mostly_blank_run_denoised(simulation, blank_volumes):
    bold = get_data(simulation.bold)
    bold[..., blank_volumes] = 0
    is_valid = bold.any((0, 1, 2))
    output = denoise_array(simulation, bold, keep_trend=False)
    assert not output[..., blank_volumes].any()
    output_error = measure_error(simulation, output, volumes=is_valid)
    assert output_error < 0.93 * measure_error(simulation, bold, volumes=is_valid)


@pytest.mark.parametrize("true_tr_s", [1, 2.4, 6])
def test_placeholder_header_tr_retains_signal(true_tr_s):
    """Many programs write a TR of 1 s to the header, whatever the true TR is."""
    rest = fmri_tcca.simulate(seed=32, shape=SHAPE, volumes=VOLUME_COUNT, tr=true_tr_s)
    brain_mask = get_data(rest.mask) > 0
    time_course = DesignGenerator(np.random.default_rng(0), VOLUME_COUNT, true_tr_s).draw_events()
    squared_distances = ((np.indices(SHAPE).T - [12, 6, 10]) ** 2).sum(-1).T
    amplitude_map = 15 * np.exp(-squared_distances / 8) * brain_mask
    bold = get_data(rest.bold) + amplitude_map[..., None] * time_course
    output = get_data(fmri_tcca.denoise(make_image(rest.bold, bold, tr=1), keep_trend=False).cleaned)

    def measure_activation(values):
        return amplitude_map[brain_mask] @ detrend_series(values[brain_mask]) @ time_course

    assert measure_activation(output) / measure_activation(bold) > 0.9
    assert measure_error(rest, output) < 0.9 * measure_error(rest, bold)


def test_volume_timing_requires_even_spacing(bold_path):
    volume_indices = np.arange(72)
    write_json(Path("in.json"), VolumeTiming=(1.5 * volume_indices).tolist())
    assert "TR 1.5 s from the sidecar" in run_cli("denoise", bold_path, "even.nii")
    write_json(Path("in.json"), VolumeTiming=(volume_indices + 4 * (volume_indices // 3)).tolist())
    assert "uneven VolumeTiming" in run_cli("denoise", bold_path, "uneven.nii", status=3)


def test_regressor_limit_counts_usable_volumes(small_simulation):
    confounds = np.random.default_rng(0).random((72, 30))
    with pytest.raises(fmri_tcca.InputError, match="32 usable volumes, too few for 30"):
        fmri_tcca.denoise(small_simulation.bold, dummy_scans=40, confounds=confounds)


def test_confounds_do_not_reintroduce_step(simulation, brain_mask, tmp_path):
    bold = get_data(simulation.bold)
    add_translation(bold, 60)
    white_noise = np.random.default_rng(0).standard_normal(bold.shape, "f4")
    bold += 20 * ndimage.gaussian_filter(white_noise, (0, 0, 0, 5)) * 3
    motion = simulation.motion.copy()
    motion[60:, :3] += 0.5
    table_path = write_table(tmp_path / "confounds.tsv", make_motion_columns(motion))

    output = denoise_array(simulation, bold, confounds=table_path, confound_columns="*")
    output_dvars = compute_dvars(output[brain_mask])
    assert compute_dvars(bold[brain_mask])[59] > 2 * np.median(output_dvars)
    assert output_dvars[59] < 1.4 * np.median(output_dvars)


def test_written_motion_omits_removed_step(simulation, tmp_path):
    """A later regression on the written motion parameters must not reintroduce the step."""
    bold = get_data(simulation.bold)
    add_translation(bold, 60)
    motion = simulation.motion.copy()
    motion[60:, 0] += 2.0

    result = fmri_tcca.denoise(make_image(simulation.bold, bold), tmp_path / "out.nii", motion=motion)
    table = np.genfromtxt(result.files["confounds"], names=True, delimiter="\t")
    translation_mm = table["trans_x"]
    assert table["framewise_displacement"][60] > 1.5
    assert abs(translation_mm[60] - translation_mm[59]) < 0.2
    assert translation_mm[70] - translation_mm[50] > 1


def test_background_in_mask_preserves_accuracy(simulation, reference_output):
    full_mask = make_image(simulation.mask, np.ones(SHAPE, "u1"))
    output = denoise_array(simulation, get_data(simulation.bold), mask=full_mask)
    assert measure_error(simulation, output) < 1.02 * measure_error(simulation, reference_output)


def test_automatic_mask_includes_dropout(simulation, brain_mask):
    is_dropout = np.linalg.norm(np.indices(SHAPE).T - [12, 20, 6], axis=-1).T < 3.6
    bold = get_data(simulation.bold) * np.where(is_dropout, 0.08, 1)[..., None]
    automatic_mask = get_data(fmri_tcca.denoise(make_image(simulation.bold, bold)).mask)
    assert automatic_mask[is_dropout & brain_mask].mean() > 0.8


def test_cleaned_or_unaligned_input_warns(simulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bold = get_data(simulation.bold)
    save_image(make_image(simulation.bold, bold), Path("raw.nii"))
    assert "Warning" not in run_cli("denoise", "raw.nii", "once.nii")
    assert "already cleaned" in run_cli("denoise", "once.nii", "twice.nii")

    shifts = 0.03 * np.random.default_rng(0).standard_normal((VOLUME_COUNT, 3)).cumsum(0)
    shifted_volumes = [ndimage.shift(bold[..., index], shift, order=1) for index, shift in enumerate(shifts)]
    save_image(make_image(simulation.bold, np.stack(shifted_volumes, 3)), Path("unaligned.nii"))
    assert "Realign it first" in run_cli("denoise", "unaligned.nii", "out.nii")
