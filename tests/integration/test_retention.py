"""Signals that resemble an artefact, or that pass through an upstream step, are retained with default options."""

from itertools import product

import numpy as np
import pytest
from helpers import detrend_series, get_data, make_image
from scipy import ndimage, stats

import fmri_tcca

SHAPE = (34, 40, 30)
VOLUME_COUNT = 120
TR_S = 2.0
TIMES_S = np.arange(VOLUME_COUNT) * TR_S


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=41, shape=SHAPE, volumes=VOLUME_COUNT, movement=1, scalp=True)


@pytest.fixture(scope="module")
def brain_mask(simulation):
    return get_data(simulation.mask) > 0


@pytest.fixture(scope="module")
def grey_mask(simulation, brain_mask):
    """The brighter half of the brain."""
    mean_image = get_data(simulation.bold).mean(3)
    return brain_mask & (mean_image > np.median(mean_image[brain_mask]))


def build_response(onsets_s, duration_s):
    """Return the response to the events at each volume, with a range of 1."""
    fine_times_s = np.arange(-40, TIMES_S[-1], 0.1)
    stimulus = sum((fine_times_s >= onset_s) & (fine_times_s < onset_s + duration_s) for onset_s in onsets_s)
    kernel = stats.gamma.pdf(np.arange(0, 32, 0.1), 6) - stats.gamma.pdf(np.arange(0, 32, 0.1), 16) / 6
    response = np.interp(TIMES_S, fine_times_s, np.convolve(stimulus, kernel)[: len(stimulus)])
    return (response - response.mean()) / np.ptp(response)


def measure_retention(simulation, signal, voxel_mask, preprocess=np.asarray, **options):
    """Return the fraction of `signal`, shape (x, y, z, t), retained in `voxel_mask` after `preprocess`."""
    inputs = [preprocess(get_data(simulation.bold) + offset).astype("f4") for offset in (0, signal)]
    outputs = [get_data(fmri_tcca.denoise(make_image(simulation.bold, bold), **options).cleaned) for bold in inputs]
    expected = (inputs[1] - inputs[0])[voxel_mask]
    return np.vdot((outputs[1] - outputs[0])[voxel_mask], expected) / np.vdot(expected, expected)


def truncate_patches(bold, side, rank):
    """Emulate patch-wise thermal denoising: keep the leading `rank` components of each cube of `side` voxels."""
    output = bold.copy()
    for corner in product(*(range(0, size, side) for size in SHAPE)):
        patch = tuple(slice(start, start + side) for start in corner)
        series = bold[patch].reshape(-1, VOLUME_COUNT)
        means = series.mean(1, keepdims=True)
        basis = np.linalg.eigh((series - means).T @ (series - means))[1][:, -rank:]
        output[patch] = (means + (series - means) @ basis @ basis.T).reshape(bold[patch].shape)
    return output


def smooth_run(bold):
    return ndimage.gaussian_filter(bold, (1.4, 1.4, 1.4, 0))


def test_monotonic_response_retained(simulation, grey_mask):
    signal = 20 * grey_mask[..., None] * np.tanh((TIMES_S - 120) / 25) * (np.indices(SHAPE)[0] > 20)[..., None]
    assert measure_retention(simulation, signal, grey_mask) > 0.95


@pytest.mark.parametrize(("side", "rank"), [(12, 12), (18, 25)])
def test_thermally_denoised_run_retains_signal(simulation, brain_mask, side, rank):
    bold = truncate_patches(get_data(simulation.bold), side, rank)
    cleaned = get_data(fmri_tcca.denoise(make_image(simulation.bold, bold)).cleaned)
    truth = detrend_series(get_data(simulation.truth)[brain_mask])
    assert np.vdot(cleaned[brain_mask], truth) / np.vdot(bold[brain_mask], truth) > 0.9


def test_noise_confined_to_signal_subspace(simulation, brain_mask):
    """The extreme of thermal denoising: all remaining noise, in the background too, follows the networks."""
    truth = get_data(simulation.truth)
    basis = np.linalg.svd(detrend_series(truth[brain_mask][::9]), full_matrices=False)[2][:30].T
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((*SHAPE, 30)) @ basis.T * 12 + rng.standard_normal(truth.shape)
    bold = (get_data(simulation.bold).mean(3, keepdims=True) + truth + noise).astype("f4")
    cleaned = get_data(fmri_tcca.denoise(make_image(simulation.bold, bold)).cleaned)
    signal_power = np.sum(detrend_series(truth[brain_mask]) ** 2)
    assert np.vdot(detrend_series(cleaned[brain_mask]), truth[brain_mask]) > 0.95 * signal_power


def test_trace_in_suppressed_background_ignored(simulation, brain_mask, grey_mask):
    mean_image = get_data(simulation.bold).mean(3, keepdims=True)
    is_background = mean_image < 60
    signal = 20 * grey_mask[..., None] * build_response(np.arange(10, 240, 45), 20)
    signal = signal * (np.indices(SHAPE)[0] > 17)[..., None]
    ghost = 0.01 * np.roll(signal, SHAPE[1] // 2, axis=1)

    def scale_background(bold):
        neural_part = bold - get_data(simulation.bold)
        return np.where(is_background, 0.005 * get_data(simulation.bold) + neural_part, bold)

    assert measure_retention(simulation, signal + ghost, brain_mask, scale_background) > 0.95


@pytest.mark.parametrize("period_s", [6, 8])
def test_periodic_grey_matter_response_retained(simulation, grey_mask, period_s):
    signal = 14 * grey_mask[..., None] * build_response(np.arange(-40, 240, period_s), period_s / 2)
    assert measure_retention(simulation, signal, grey_mask) > 0.9


@pytest.mark.parametrize(("period_s", "latency_s"), [(8, 2), (8, -2), (5, 1.2), (5, -2)])
def test_events_protect_shifted_response(simulation, brain_mask, period_s, latency_s):
    """The map covers all tissue, so only the events distinguish the response from respiration."""
    onsets_s = np.arange(-30, 236, period_s)
    signal = 14 * brain_mask[..., None] * build_response(onsets_s + latency_s, period_s / 2)
    events = [(onset_s, period_s / 2) for onset_s in onsets_s]
    assert measure_retention(simulation, signal, brain_mask, events=events) > 0.9


def test_response_anticorrelated_with_csf_retained(simulation, brain_mask, grey_mask):
    mean_image = get_data(simulation.bold).mean(3)
    is_csf = brain_mask & (mean_image > 1.08 * ndimage.median_filter(mean_image, 5))
    tissue_mask = brain_mask & ~is_csf
    has_inflow = is_csf & (np.cos(0.5 * np.indices(SHAPE)[2]) > -0.5)
    signal = (12 * tissue_mask * grey_mask - 40 * has_inflow)[..., None] * build_response([15, 50, 110, 135, 190], 12)
    assert measure_retention(simulation, signal, tissue_mask) > 0.9


@pytest.mark.parametrize("pattern", ["brief events", "cortical surface", "whole brain"])
def test_smoothed_run_retains_signal(simulation, brain_mask, grey_mask, pattern):
    blocks = build_response(np.arange(10, 240, 45), 20)
    amplitude_map, time_course = {
        "brief events": (50 * grey_mask * (np.indices(SHAPE)[1] > 20), build_response([21, 70.5, 122, 163, 200], 0.5)),
        "cortical surface": (20 * (brain_mask & ~ndimage.binary_erosion(brain_mask, iterations=2)), blocks),
        "whole brain": (0.01 * get_data(simulation.bold).mean(3) * brain_mask, blocks),
    }[pattern]
    assert measure_retention(simulation, amplitude_map[..., None] * time_course, brain_mask, smooth_run) > 0.9


def test_keep_kinds_retains_cardiac_with_echoes():
    echo_times = [0.014, 0.034, 0.054]
    runs = [
        fmri_tcca.simulate(seed=1, shape=(24, 28, 20), volumes=120, echo_times=echo_times, artefacts=artefacts)
        for artefacts in ([], ["pulse"])
    ]
    cardiac = detrend_series(get_data(runs[1].bold) - get_data(runs[0].bold))

    def measure_cardiac(results):
        return np.vdot(get_data(results[1].cleaned) - get_data(results[0].cleaned), cardiac) / np.vdot(cardiac, cardiac)

    def denoise_runs(**options):
        return [fmri_tcca.denoise(run.bold, echoes=run.echoes, echo_times=echo_times, **options) for run in runs]

    default_results = denoise_runs()
    edited = [fmri_tcca.apply(run.bold, fit, keep_kinds="pulse,fast") for run, fit in zip(runs, default_results)]
    assert measure_cardiac(default_results) < 0.4
    assert measure_cardiac(denoise_runs(keep_kinds="pulse,fast")) > 0.9
    assert measure_cardiac(edited) > 0.9
