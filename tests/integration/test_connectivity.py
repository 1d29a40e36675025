"""Censoring, temporal filters and global signal regression in one model, and the confounds of the cleaned run."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    correlate_columns,
    get_brain_series,
    get_data,
    make_image,
    make_motion_columns,
    run_cli,
    save_image,
    write_table,
)
from scipy import fft

import fmri_tcca
from fmri_tcca.method.diagnostics.quality import compute_dvars

GRID_SHAPE = (24, 28, 20)
VOLUME_COUNT = 140
TR_S = 2


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=41, shape=GRID_SHAPE, volumes=VOLUME_COUNT, movement=3, task=False)


def compute_displacement(motion):
    """Return the framewise displacement in mm of `motion` (volume_count, 6), for a head radius of 50 mm."""
    motion_mm = motion * [1, 1, 1, 50, 50, 50]
    return np.r_[0, abs(np.diff(motion_mm, axis=0)).sum(1)]


def compute_cosine_amplitudes(series):
    """Return the standard deviation over voxels of each DCT coefficient of `series` (voxel_count, volume_count)."""
    return fft.dct(series.astype(float), norm="ortho").std(0)


def measure_residual_interference(series, confound, interference):
    """Return the amplitude of `interference` in `series` (voxel_count, volume_count) after regressing `confound`."""
    design = np.c_[np.ones(len(confound)), confound]
    residuals = series - series @ np.linalg.pinv(design).T @ design.T
    return np.std(residuals @ interference)


def make_abrupt_motion(is_censored):
    """Return motion parameters with a displacement of 1 mm where `is_censored`, and 0 elsewhere."""
    motion = np.zeros((len(is_censored), 6))
    motion[:, 0] = is_censored.cumsum() % 2
    return motion


def make_gaussian_maps(grid_shape, centres):
    """Return one Gaussian of peak 20 for each voxel in `centres`, with shape (*grid_shape, centre_count)."""
    coordinates = np.moveaxis(np.indices(grid_shape), 0, -1)
    squared_distances = ((coordinates[..., None, :] - np.array(centres)) ** 2).sum(-1)
    return 20 * np.exp(-squared_distances / 6)


def test_stopband_and_global_signal_removed_jointly(simulation):
    result = fmri_tcca.denoise(simulation.bold, mask=simulation.mask, high_pass=100, low_pass=0.1, global_signal=True)

    cleaned = get_brain_series(simulation, result.cleaned).astype(float)
    amplitudes = compute_cosine_amplitudes(cleaned)
    frequencies_hz = np.arange(VOLUME_COUNT) / (2 * VOLUME_COUNT * TR_S)
    is_in_passband = (frequencies_hz > 0.01) & (frequencies_hz <= 0.1)
    is_in_stopband = ~is_in_passband & (frequencies_hz > 0)
    assert amplitudes[is_in_stopband].max() < 1e-3
    assert amplitudes[is_in_passband].min() > 1e-3
    true_global_signal = get_brain_series(simulation, simulation.truth).mean(0)
    assert cleaned.mean(0).std() < 0.02 * true_global_signal.std()

    all_components = range(1, result.sidecar["Components"] + 1)
    filter_only_result = fmri_tcca.apply(simulation.bold, result, keep=all_components, keep_kinds=["local"])
    demeaned = get_brain_series(simulation, filter_only_result.cleaned) - cleaned.mean(1, keepdims=True)
    rank = np.linalg.matrix_rank(demeaned, tol=0.5)
    assert rank == is_in_passband.sum() - 1
    assert filter_only_result.sidecar["DegreesOfFreedomLeft"] == rank
    assert result.sidecar["DegreesOfFreedomLeft"] < rank - 0.5


@pytest.mark.parametrize("extra_options", [{}, {"low_pass": 0.1, "global_signal": True, "thermal": True}])
def test_censored_volumes_excluded_interpolated_and_listed(simulation, extra_options, tmp_path):
    censored_volumes = np.flatnonzero(compute_displacement(simulation.motion) > 0.8)
    assert len(censored_volumes) > 1
    noise = 30 * np.random.default_rng(0).standard_normal((*GRID_SHAPE, len(censored_volumes)))
    corrupted_data = get_data(simulation.bold)
    corrupted_data[..., censored_volumes] += noise
    options = {"mask": simulation.mask, "motion": simulation.motion, "censor": 0.8, **extra_options}

    result = fmri_tcca.denoise(simulation.bold, tmp_path / "out.nii", **options)
    corrupted_result = fmri_tcca.denoise(make_image(simulation.bold, corrupted_data), **options)

    cleaned = get_brain_series(simulation, result.cleaned)
    assert (cleaned - get_brain_series(simulation, corrupted_result.cleaned)).std() < 0.3

    retained_volumes = np.setdiff1d(range(VOLUME_COUNT), censored_volumes)
    interpolated = np.interp(range(VOLUME_COUNT), retained_volumes, cleaned[0, retained_volumes])
    np.testing.assert_allclose(cleaned[0], interpolated, atol=0.01)

    assert result.sidecar["CensoredVolumes"] == censored_volumes.tolist()
    assert not result.sidecar["WreckedVolumes"]
    outlier_columns = pd.read_csv(result.files["confounds"], sep="\t").filter(like="motion_outlier")
    assert outlier_columns.to_numpy().argmax(0).tolist() == censored_volumes.tolist()

    applied = fmri_tcca.apply(simulation.bold, result)
    np.testing.assert_array_equal(get_data(applied.cleaned), get_data(result.cleaned))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"low_pass": 0.02}, "left with 9 degrees of freedom"),
        ({"censor": 0.01}, "too few volumes"),
        ({"low_pass": 0.01, "high_pass": 50}, "passband is empty"),
    ],
)
def test_insufficient_degrees_of_freedom_rejected(simulation, options, expected_message):
    with pytest.raises(fmri_tcca.InputError, match=expected_message):
        fmri_tcca.denoise(simulation.bold, motion=simulation.motion, **options)


def test_sidecar_records_dvars_displacement_correlation(simulation):
    result = fmri_tcca.denoise(simulation.bold, mask=simulation.mask, motion=simulation.motion)
    displacement_mm = compute_displacement(simulation.motion)[1:]
    images_by_field = {"DvarsFdCorrelationBefore": simulation.bold, "DvarsFdCorrelationAfter": result.cleaned}
    for field, image in images_by_field.items():
        dvars = compute_dvars(get_brain_series(simulation, image))
        expected_correlation = np.corrcoef(dvars, displacement_mm)[0, 1]
        assert result.sidecar[field] == pytest.approx(expected_correlation, abs=0.12)


def test_confounds_table_describes_cleaned_run(simulation, tmp_path, monkeypatch):
    """Regressing an output confound must not reintroduce an artefact that the input confound contained."""
    monkeypatch.chdir(tmp_path)
    interference = np.sin(2 * np.pi * 0.19 * TR_S * np.arange(VOLUME_COUNT))
    interference_map = 8 * np.random.default_rng(0).standard_normal((*GRID_SHAPE, 1))
    data = get_data(simulation.bold) + interference_map * interference
    tissue_signal = simulation.network_courses[:, :3].sum(1) + 2 * interference
    input_columns = make_motion_columns(simulation.motion) | {
        "csf": tissue_signal,
        "a_comp_cor_00": tissue_signal**2,
        "dvars": interference,
        "cosine07": interference,
    }
    write_table(Path("confounds.tsv"), input_columns)
    Path("confounds.json").write_text(json.dumps({"a_comp_cor_00": {"Mask": "WM"}}))
    save_image(simulation.mask, Path("mask.nii"))
    save_image(make_image(simulation.bold, data), Path("in.nii.gz"))

    run_cli("denoise", "in.nii.gz", "out.nii", "--confounds", "confounds.tsv", "--dummy-scans", 2, "--mask", "mask.nii")

    table = pd.read_csv("out_confounds.tsv", sep="\t")
    descriptions = json.loads(Path("out_confounds.json").read_text())
    assert list(descriptions) == list(table)
    assert descriptions["a_comp_cor_00"]["Mask"] == "WM"
    assert len(table) == VOLUME_COUNT
    assert {"rot_z_derivative1_power2", "non_steady_state_outlier01", "cosine02"} <= set(table)
    assert "cosine07" not in table

    cleaned = get_brain_series(simulation, Path("out.nii"))[:, 2:].astype(float)
    np.testing.assert_allclose(table["global_signal"][2:], cleaned.mean(0), rtol=1e-3)
    expected_dvars = compute_dvars(cleaned) * 1000 / np.median(cleaned)
    np.testing.assert_allclose(table["dvars"][3:], expected_dvars, rtol=0.05)
    expected_displacement_mm = compute_displacement(simulation.motion)
    np.testing.assert_allclose(table["framewise_displacement"][3:], expected_displacement_mm[3:], rtol=1e-6)
    output_motion = table.filter(regex="^(trans|rot)_.$").to_numpy()
    assert np.diag(correlate_columns(output_motion[2:], simulation.motion[2:])).min() > 0.9

    output_interference = measure_residual_interference(cleaned, table["csf"].to_numpy()[2:], interference[2:])
    input_interference = measure_residual_interference(cleaned, tissue_signal[2:], interference[2:])
    assert output_interference < 0.5 * input_interference


@pytest.mark.parametrize("burst_length", [1, 12])
@pytest.mark.parametrize(("tr_s", "volume_count"), [(0.5, 600), (0.8, 400), (2, 200), (3, 150)])
def test_passband_retained_under_heavy_censoring(tr_s, volume_count, burst_length):
    """30% of the volumes are censored, in bursts of `burst_length` consecutive volumes."""
    grid_shape = (18, 20, 16)
    simulation = fmri_tcca.simulate(seed=43, shape=grid_shape, volumes=volume_count, tr=tr_s)
    rng = np.random.default_rng(burst_length)
    volume_indices = np.arange(volume_count)
    burst_count = round(0.3 * volume_count / burst_length)
    burst_indices = rng.permutation(np.arange(1, volume_count // burst_length))[:burst_count]
    is_censored = np.isin(volume_indices // burst_length, burst_indices)
    sinusoids = np.sin(2 * np.pi * np.outer([0.02, 0.05, 0.09], tr_s * volume_indices) + rng.random((3, 1)))
    maps = make_gaussian_maps(grid_shape, [[5, 10, 8], [12, 6, 8], [11, 14, 9]])
    motion = make_abrupt_motion(is_censored)

    def denoise_data(data):
        image = make_image(simulation.bold, data.astype("f4"), tr_s)
        return fmri_tcca.denoise(image, mask=simulation.mask, motion=motion, censor=0.5, high_pass=0.008, low_pass=0.1)

    baseline_result = denoise_data(get_data(simulation.bold))
    injected_result = denoise_data(get_data(simulation.bold) + maps @ sinusoids)
    assert injected_result.sidecar["CensoredVolumes"] == np.flatnonzero(is_censored).tolist()

    baseline_series = get_brain_series(simulation, baseline_result.cleaned)
    difference = get_brain_series(simulation, injected_result.cleaned) - baseline_series
    design = np.c_[sinusoids.T, np.ones(volume_count)]
    estimated_maps = np.linalg.lstsq(design[~is_censored], difference.T[~is_censored])[0][:3]
    brain_maps = maps[get_data(simulation.mask) > 0]
    retention = (estimated_maps * brain_maps.T).sum(1) / (brain_maps**2).sum(0)
    assert retention.mean() > 0.95
    assert retention[1:].min() > 0.95
    assert retention[0] > (0.95 if burst_length == 1 else 0.9)

    uncensored_series = baseline_series[:, ~is_censored].astype(float)
    uncensored_series -= uncensored_series.mean(1, keepdims=True)
    singular_values = np.linalg.svd(uncensored_series, compute_uv=False)
    rank = (singular_values > 1e-4 * singular_values[0]).sum()
    assert rank - 10 < baseline_result.sidecar["DegreesOfFreedomLeft"] <= rank

    if tr_s <= 1:
        # At these TRs, 85% of the Nyquist frequency is far above the passband.
        stopband_sinusoid = np.sin(2 * np.pi * 0.85 * volume_indices / 2)[~is_censored]
        input_series = get_brain_series(simulation, simulation.bold)[:, ~is_censored]
        input_amplitude = np.std(input_series @ (stopband_sinusoid - stopband_sinusoid.mean()))
        assert np.std(uncensored_series @ stopband_sinusoid) < 0.5 * input_amplitude


@pytest.mark.parametrize(
    ("options", "expected_warning"),
    [
        ({"high_pass": 100, "low_pass": 0.06}, r"Only 2\d degrees of freedom"),
        ({"low_pass": 0.3}, r"not below the Nyquist frequency of 0\.25 Hz"),
    ],
)
def test_extreme_low_pass_cutoff_warns(simulation, options, expected_warning):
    result = fmri_tcca.denoise(simulation.bold, **options)
    assert re.search(expected_warning, " ".join(result.sidecar["Warnings"]))


@pytest.mark.parametrize(
    ("has_events", "low_pass_hz", "should_warn"), [(True, 0.15, True), (True, 0.3, False), (False, 0.15, False)]
)
def test_low_pass_with_events_warns(small_simulation, has_events, low_pass_hz, should_warn):
    events = small_simulation.events if has_events else None
    result = fmri_tcca.denoise(small_simulation.bold, events=events, low_pass=low_pass_hz)
    assert any("--events" in warning for warning in result.sidecar["Warnings"]) == should_warn


def test_thermal_noise_estimated_before_low_pass(simulation):
    """The filter must not change the noise map, and thermal denoising must not restore the stopband."""
    unfiltered_result = fmri_tcca.denoise(simulation.bold, mask=simulation.mask, thermal=True, low_pass=None)
    filtered_result = fmri_tcca.denoise(simulation.bold, mask=simulation.mask, thermal=True, low_pass=0.1)

    np.testing.assert_array_equal(get_data(filtered_result.noise_map), get_data(unfiltered_result.noise_map))
    amplitudes = compute_cosine_amplitudes(get_brain_series(simulation, filtered_result.cleaned))
    stopband_start = 57  # the first cosine above 0.1 Hz
    assert amplitudes[stopband_start:].max() < 0.01
    assert amplitudes[3:stopband_start].min() > 0.01
