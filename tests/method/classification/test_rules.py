"""Tests that each classification rule removes its injected artefact and retains BOLD signal that resembles it."""

from typing import NamedTuple

import nibabel as nib
import numpy as np
import pytest
from helpers import detrend_series, get_data, make_image
from scipy import ndimage

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.method import drift
from fmri_tcca.method.tuning import TUNING

SHAPE = (34, 40, 30)
VOLUME_COUNT = 120
COORDINATES = np.moveaxis(np.indices(SHAPE), 0, -1)  # (*SHAPE, 3), in voxels
MAX_BACKGROUND_INTENSITY = 60
MIN_SCALP_INTENSITY = 90
ACTIVATION_NAMES = [
    "uniform",
    "broad",
    "grey matter",
    "opposite edges",
    "cortical columns",
    "fine-grained",
    "veins",
    "brief stimuli",
]


class Removal(NamedTuple):
    """The effect of denoising on an injected source."""

    fraction: float  # of the source's amplitude that is removed within the brain
    reason: str  # the `reason` column of the component that best matches the source's time course


class InjectionRun:
    """A simulated run to which a source, the product of a map and a time course, is added before denoising."""

    def __init__(self, is_skull_stripped=False, **simulation_options):
        defaults = {"shape": SHAPE, "volumes": VOLUME_COUNT, "movement": 1, "scalp": True}
        self.simulation = fmri_tcca.simulate(**defaults | simulation_options)
        self.tr_s = simulation_options.get("tr", 2)
        self.brain_mask = get_data(self.simulation.mask) > 0
        self.data_mask = self.brain_mask[..., None] if is_skull_stripped else 1
        self.data = get_data(self.simulation.bold) * self.data_mask
        self.mean_image = self.data.mean(3)
        self.baseline_cache = {}

    def denoise_data(self, data, **options):
        return fmri_tcca.denoise(make_image(self.simulation.bold, data, self.tr_s), **options)

    def get_baseline(self, **options):
        """Return the denoised data without an injected source, cached by `options`."""
        key = str(options)
        if key not in self.baseline_cache:
            self.baseline_cache[key] = get_data(self.denoise_data(self.data, **options).cleaned)
        return self.baseline_cache[key]

    def draw_resting_signal(self):
        """Return a time course with the spectrum of resting BOLD signal. Every call returns the same one."""
        volume_count = self.data.shape[3]
        return DesignGenerator(np.random.default_rng(0), volume_count, self.tr_s).draw_resting_signal()

    def measure_retention(self, difference, source):
        """Return the coefficient of the 4D `source` in the 4D `difference`, within the brain and after detrending."""
        difference = detrend_series(difference[self.brain_mask])
        source = detrend_series(source[self.brain_mask])
        return (difference * source).sum() / (source**2).sum()

    def measure_removal(self, pattern, time_course, amplitude=7, **options):
        """Denoise with `pattern` × `time_course` injected; `pattern` is scaled to a brain RMS of `amplitude`."""
        pattern_rms = np.sqrt((pattern[self.brain_mask] ** 2).mean())
        source = (pattern * amplitude / pattern_rms)[..., None] * time_course * self.data_mask
        result = self.denoise_data(self.data + source.astype("f4"), **options)
        difference = get_data(result.cleaned) - self.get_baseline(**options)
        match_scores = abs(detrend_series(time_course) @ result.mixing) * np.sqrt(result.metrics["variance_share"])
        reason = result.metrics["reason"][match_scores.argmax()]
        return Removal(1 - self.measure_retention(difference, source), reason)


@pytest.fixture(scope="module")
def whole_head_run():
    return InjectionRun(seed=21)


@pytest.fixture(scope="module")
def stripped_run():
    return InjectionRun(is_skull_stripped=True, seed=21)


def draw_random_field(sigma_voxels):
    """Return smoothed Gaussian noise of shape `SHAPE`, with unit variance and a fixed seed."""
    white_noise = np.random.default_rng(0).standard_normal(SHAPE)
    field = ndimage.gaussian_filter(white_noise, sigma_voxels, mode="wrap")
    return field / field.std()


def compute_distances(centre):
    """Return the distance of each voxel from `centre`, in voxels."""
    return np.linalg.norm(COORDINATES - centre, axis=-1)


def find_bright_voxels(mean_image):
    """Return a mask of the voxels that are brighter than their neighbourhood, as CSF and veins are."""
    return mean_image > 1.08 * ndimage.median_filter(mean_image, 5)


def build_activations(run):
    """Return the (pattern, time course, amplitude) of BOLD activations that resemble artefacts, by name."""
    centre = np.subtract(SHAPE, 1) / 2
    x_offsets, _, z_offsets = np.moveaxis(COORDINATES - centre, -1, 0)
    grey_matter = get_data(run.simulation.truth).std(3) > 0
    region = compute_distances(np.add(centre, [8, -6, 3])) < 7
    broad_blob = np.exp(-(compute_distances(np.add(centre, [6, 0, 0])) ** 2) / 70)
    brain_edge = run.brain_mask & ~ndimage.binary_erosion(run.brain_mask, iterations=2)
    veins = find_bright_voxels(run.mean_image)
    resting_signal = run.draw_resting_signal()
    stimulus_period_s = 6
    periodic_signal = np.sqrt(2) * np.sin(2 * np.pi / stimulus_period_s * run.tr_s * np.arange(VOLUME_COUNT))
    return {
        "uniform": (run.mean_image, resting_signal, 10),
        "broad": (run.mean_image * broad_blob, resting_signal, 7),
        "grey matter": (grey_matter * 1.0, resting_signal, 3),
        "opposite edges": (brain_edge * x_offsets, resting_signal, 7),
        "cortical columns": (region * np.cos(2 * z_offsets), resting_signal, 4),
        "fine-grained": (region * grey_matter * draw_random_field(0), resting_signal, 4),
        "veins": (veins + 0.2 * grey_matter, resting_signal, 5),
        "brief stimuli": (region * grey_matter, periodic_signal, 3),
    }


def assert_removed(removal, expected_reason, min_fraction=0.75):
    assert removal.fraction > min_fraction
    assert removal.reason == expected_reason


# Artefacts


@pytest.mark.parametrize(("tr_s", "volume_count"), [(0.7, 300), (2, 120)])
def test_oscillation_above_response_band_removed(tr_s, volume_count):
    """An oscillation at 0.17 Hz is removed at either TR, while the same map with a BOLD time course is retained."""
    run = InjectionRun(is_skull_stripped=True, seed=22, tr=tr_s, volumes=volume_count)
    pattern = draw_random_field(2)
    oscillation = np.sqrt(2) * np.sin(2 * np.pi * 0.17 * tr_s * np.arange(volume_count))
    assert_removed(run.measure_removal(pattern, oscillation), "fast", min_fraction=0.9)
    assert run.measure_removal(pattern, run.draw_resting_signal()).fraction < 0.05


def test_slow_translation_classified_as_motion(stripped_run):
    pattern = np.gradient(stripped_run.mean_image, axis=1)
    assert_removed(stripped_run.measure_removal(pattern, stripped_run.draw_resting_signal()), "motion")


def test_motion_attenuated_in_drift_band(stripped_run):
    """The part of a motion artefact with a period over 128 s is removed with the weight `drift_band_weight`."""
    pattern = np.gradient(stripped_run.mean_image, axis=0)
    drift_cosine = drift.build_cosine_basis(VOLUME_COUNT, 2, 128)[:, 3]
    time_course = np.sqrt(VOLUME_COUNT) * drift_cosine + 0.5 * stripped_run.draw_resting_signal()
    source = (0.05 * pattern[..., None] * time_course * stripped_run.data_mask).astype("f4")
    result = stripped_run.denoise_data(stripped_run.data + source)
    difference = get_data(result.cleaned) - stripped_run.get_baseline()
    residual_map = detrend_series(difference[stripped_run.brain_mask]) @ drift_cosine
    source_map = detrend_series(source[stripped_run.brain_mask]) @ drift_cosine
    removed_fraction = 1 - residual_map @ source_map / (source_map @ source_map)
    assert 0.75 < removed_fraction / TUNING.drift_band_weight < 1.25


def test_weak_motion_partly_removed(stripped_run):
    """At this amplitude, thermal noise dominates the component's map."""
    pattern = np.gradient(stripped_run.mean_image, axis=2)
    removal = stripped_run.measure_removal(pattern, stripped_run.draw_resting_signal(), amplitude=2)
    assert removal.fraction > 0.3


def test_receiver_gain_change_removed(whole_head_run, stripped_run):
    """Either supporting criterion suffices: abrupt steps, or a map that extends into the scalp."""
    coil_profile = np.exp(-compute_distances([30, 20, 15]) / 14)
    square_wave = np.where(np.arange(VOLUME_COUNT) % 34 < 15, 1, -1)
    assert_removed(stripped_run.measure_removal(stripped_run.mean_image * coil_profile, square_wave), "gain")
    resting_signal = whole_head_run.draw_resting_signal()
    assert_removed(whole_head_run.measure_removal(whole_head_run.mean_image * coil_profile, resting_signal), "gain")


@pytest.mark.parametrize("axis", [0, 1])
def test_ghost_removed_after_skull_stripping(axis):
    stripped_run = InjectionRun(is_skull_stripped=True, seed=22)
    pattern = np.roll(stripped_run.mean_image, SHAPE[axis] // 2, axis)
    removal = stripped_run.measure_removal(pattern, stripped_run.draw_resting_signal())
    assert_removed(removal, "ghost", min_fraction=0.5)


def test_artefact_in_background_octant_removed(whole_head_run):
    octant = (np.divide(SHAPE, 2) > COORDINATES).all(-1)
    background_octant = octant & (whole_head_run.mean_image < MAX_BACKGROUND_INTENSITY)
    pattern = draw_random_field(2) * (whole_head_run.brain_mask + 1.0 * background_octant)
    assert_removed(whole_head_run.measure_removal(pattern, whole_head_run.draw_resting_signal()), "ghost")


@pytest.mark.parametrize("use_brain_mask", [False, True])
@pytest.mark.parametrize(("region_name", "expected_reason"), [("background", "ghost"), ("scalp", "scalp")])
def test_artefact_outside_brain_removed(whole_head_run, region_name, expected_reason, use_brain_mask):
    """The voxels outside the brain are measured even if `mask` excludes them."""
    regions = {
        "background": whole_head_run.mean_image < MAX_BACKGROUND_INTENSITY,
        "scalp": whole_head_run.mean_image > MIN_SCALP_INTENSITY,
    }
    region = regions[region_name] & ~ndimage.binary_dilation(whole_head_run.brain_mask)
    pattern = draw_random_field(2) * (whole_head_run.brain_mask + 2.0 * region)
    options = {"mask": whole_head_run.simulation.mask} if use_brain_mask else {}
    removal = whole_head_run.measure_removal(pattern, whole_head_run.draw_resting_signal(), **options)
    assert_removed(removal, expected_reason)


@pytest.mark.parametrize("normal_vector", [(0, 0, 1), (1, 0, 0), (0, 0.94, 0.34), (0.71, 0, -0.71)])
def test_stripes_removed_in_any_orientation(stripped_run, normal_vector):
    pattern = np.cos(1.3 * (COORDINATES @ normal_vector)) * stripped_run.mean_image
    assert_removed(stripped_run.measure_removal(pattern, stripped_run.draw_resting_signal()), "stripes")


def test_aliased_csf_pulsation_removed(stripped_run):
    """Pulsation throughout the CSF is removed, while an activation around one vein is retained."""
    csf_mask = find_bright_voxels(stripped_run.mean_image) & ndimage.binary_erosion(stripped_run.brain_mask)
    resting_signal = stripped_run.draw_resting_signal()
    slice_gains = np.cos(0.5 * COORDINATES[..., 2])  # Each slice samples a different cardiac phase.
    assert_removed(stripped_run.measure_removal(csf_mask * slice_gains, resting_signal, amplitude=4), "pulse")

    vein_mask = csf_mask & (compute_distances([23, 10, 20]) < 8)
    vein_pattern = ndimage.gaussian_filter(vein_mask * 1.0, 0.6)
    assert stripped_run.measure_removal(vein_pattern, resting_signal, amplitude=2).fraction < 0.08


@pytest.mark.parametrize("method", ["temporal", "spatial"])
def test_white_noise_map_removed(stripped_run, method):
    removal = stripped_run.measure_removal(draw_random_field(0), stripped_run.draw_resting_signal(), method=method)
    assert_removed(removal, "rough")


@pytest.mark.parametrize("axis", range(3))
def test_slice_dropout_corrected_locally(whole_head_run, axis):
    """The affected slice is corrected, and the other slices of its volume are retained."""
    slice_index = 15
    volume_index = 60
    slice_selector = (slice(None),) * axis + (slice_index,)
    data = whole_head_run.data.copy()
    data[(*slice_selector, ..., volume_index)] *= 0.85
    result = whole_head_run.denoise_data(data)
    assert volume_index in result.sidecar["SpikeVolumes"]

    error = (get_data(result.cleaned) - whole_head_run.get_baseline())[..., volume_index]
    slice_error = error[slice_selector][whole_head_run.brain_mask[slice_selector]]
    other_slices_error = np.delete(error, slice_index, axis)[np.delete(whole_head_run.brain_mask, slice_index, axis)]
    assert abs(slice_error.mean()) < 5  # The dropout is about 140.
    assert other_slices_error.std() < 4  # The standard deviation of the thermal noise is 10.


# BOLD signal


@pytest.mark.parametrize("run_name", ["whole_head_run", "stripped_run"])
@pytest.mark.parametrize("activation_name", ACTIVATION_NAMES)
def test_artefact_like_activation_retained(request, run_name, activation_name):
    run = request.getfixturevalue(run_name)
    pattern, time_course, amplitude = build_activations(run)[activation_name]
    removal = run.measure_removal(pattern * run.brain_mask, time_course, amplitude)
    assert abs(removal.fraction) < 0.08


@pytest.mark.parametrize("run_name", ["whole_head_run", "stripped_run"])
@pytest.mark.parametrize("activation_name", ["uniform", "opposite edges"])
def test_activation_retained_after_smoothing(request, run_name, activation_name):
    """Smoothing spreads brain signal into the scalp and the background, and makes the brain edge a local maximum."""
    run = request.getfixturevalue(run_name)
    pattern, time_course, amplitude = build_activations(run)[activation_name]
    pattern_rms = pattern[run.brain_mask].std(mean=0)
    source = (amplitude * pattern * run.brain_mask / pattern_rms)[..., None] * time_course
    sigma_voxels = (0.7, 0.7, 0.7, 0)
    smoothed_data = ndimage.gaussian_filter(run.data, sigma_voxels).astype("f4")
    smoothed_source = ndimage.gaussian_filter(source, sigma_voxels).astype("f4")
    baseline = get_data(run.denoise_data(smoothed_data).cleaned)
    cleaned = get_data(run.denoise_data(smoothed_data + smoothed_source).cleaned)
    assert run.measure_retention(cleaned - baseline, smoothed_source) > 0.85


def test_initial_onset_not_a_spike(whole_head_run):
    region = compute_distances([22, 14, 17]) < 8
    onset_response = np.r_[-28, -17, -6, np.zeros(VOLUME_COUNT - 3)].astype("f4")
    result = whole_head_run.denoise_data(whole_head_run.data + region[..., None] * onset_response)
    assert 0 not in result.sidecar["SpikeVolumes"]


def test_brief_blocks_retained_at_long_tr():
    """At a TR of 6 s, a response occupies one volume, as a spike does."""
    run = InjectionRun(seed=23, tr=6, volumes=70)
    blob = np.exp(-(compute_distances([17, 8, 15]) ** 2) / 60)
    time_course = 1.0 * (np.arange(70) % 9 == 4)
    assert run.measure_removal(blob * run.brain_mask, time_course, amplitude=9).fraction < 0.08


def test_events_protect_artefact_like_task(stripped_run):
    events = [(onset_s, 12, "task") for onset_s in range(10, 240, 31)]
    regressors = stripped_run.denoise_data(stripped_run.data, events=events).sidecar["Regressors"]
    time_course = 2 * np.array(regressors["task"])[:, 0]
    stripes = np.cos(1.3 * COORDINATES[..., 2]) * stripped_run.mean_image
    assert stripped_run.measure_removal(stripes, time_course).fraction > 0.7
    assert abs(stripped_run.measure_removal(stripes, time_course, events=events).fraction) < 0.05


def test_output_stable_under_small_perturbation(whole_head_run):
    perturbation = 0.5 * np.random.default_rng(0).standard_normal(whole_head_run.data.shape, "f4")
    result = whole_head_run.denoise_data(whole_head_run.data + perturbation)
    error = get_data(result.cleaned) - whole_head_run.get_baseline() - perturbation
    assert error[whole_head_run.brain_mask].std() < 0.5


def test_signal_retained_after_resampling(whole_head_run):
    zoom_factors = np.array([1, 1.4, 1.4, 1])
    data = ndimage.zoom(whole_head_run.data, zoom_factors, order=1)
    truth = detrend_series(ndimage.zoom(get_data(whole_head_run.simulation.truth), zoom_factors, order=1))
    image = nib.Nifti1Image(data, whole_head_run.simulation.bold.affine @ np.diag(1 / zoom_factors))
    cleaned = get_data(fmri_tcca.denoise(image, tr=2).cleaned)
    assert (cleaned * truth).sum() / (get_data(image) * truth).sum() > 0.95
