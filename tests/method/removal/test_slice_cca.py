"""Tests of CCA within slices, on a box of white noise to which known sources are added.

Every array of data has shape (*SHAPE, VOLUME_COUNT), in units of the thermal noise.
"""

from copy import replace

import numpy as np
import pytest
from helpers import detrend_series
from scipy import ndimage

from fmri_tcca.core import spatial
from fmri_tcca.method.preprocessing.standardisation import preprocess_run
from fmri_tcca.method.removal import slice_cca, slices
from fmri_tcca.method.removal.amplitudes import ArtefactModel
from fmri_tcca.method.run_context import Regressors, RunContext, VoxelLayout
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.method.volumes import VolumeSelection

SHAPE = (22, 22, 7)
VOLUME_COUNT = 160
TR_S = 1.0
CARDIAC_HZ = 0.31  # after aliasing
MIDDLE_SLICE = 3
SLICE_INDICES = np.arange(SHAPE[2])
IS_MIDDLE_SLICE = SLICE_INDICES == MIDDLE_SLICE
METHODS = ["temporal", "spatial"]


@pytest.fixture(autouse=True)
def axial_slices(monkeypatch):
    """Fix the slice axis. The random maps have zero mean in each slice, so they do not identify it."""
    monkeypatch.setattr(slices, "find_slice_axis", lambda *_: slices.AXIAL)


def make_sinusoid(frequency_hz, phase=0.0):
    """Return a sinusoid with unit variance. Its last axis is time, and its other axes are those of `phase`."""
    return np.sqrt(2) * np.cos(np.add.outer(phase, 2 * np.pi * frequency_hz * TR_S * np.arange(VOLUME_COUNT)))


def draw_thermal_noise(seed=0):
    return np.random.default_rng(seed).standard_normal((*SHAPE, VOLUME_COUNT))


def make_global_fluctuation():
    """Return a slow time course that dominates the global signal, as BOLD signal does in a brain."""
    return 0.5 * make_sinusoid(0.023)


def draw_baseline():
    """Return thermal noise with the global fluctuation in every voxel."""
    return draw_thermal_noise() + make_global_fluctuation()


def draw_map(seed, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape)


def draw_vessel_map(seed=1):
    """Return amplitudes that are ±1.5 in a tenth of the voxels, independently in each slice, and 0 elsewhere."""
    return np.random.default_rng(seed).choice([-1.5, 0, 1.5], SHAPE, p=[0.05, 0.9, 0.05])


def make_cardiac_noise(amplitude_map, phase_step=2.4):
    """Return an oscillation with `amplitude_map`, whose phase increases by `phase_step` radians in each slice."""
    return amplitude_map[..., None] * make_sinusoid(CARDIAC_HZ, phase_step * SLICE_INDICES)


def estimate_local_noise(data, method="temporal", tuning=TUNING, artefact=None, retained=None, **context_fields):
    """Return the `LocalNoise` of `data`, or None.

    `artefact` is the map and the time course of a whole-brain component that is subtracted first, and `retained` is a
    time course that the user chose to retain.
    """
    positions = np.argwhere(np.ones(data.shape[:3]))
    voxel_count = len(positions)
    layout = VoxelLayout(voxel_count, positions, spatial.build_grid_neighbours(positions))
    context = replace(RunContext(TR_S, VolumeSelection(np.ones(data.shape[3], bool)), layout), **context_fields)
    preprocessed = preprocess_run(np.asfortranarray(data.reshape(voxel_count, -1), np.float32), context)
    scale = preprocessed.scale[:, None]
    no_time_courses = np.empty((data.shape[3], 0))
    artefacts = ArtefactModel(np.empty((voxel_count, 0), np.float32), no_time_courses, no_time_courses)
    if artefact is not None:
        artefact_map, time_course = artefact
        maps = (artefact_map.reshape(-1, 1) / scale).astype(np.float32)
        artefacts = ArtefactModel(maps, time_course[:, None], np.linalg.pinv(time_course[None]))
    retained_time_courses = no_time_courses if retained is None else retained[:, None]
    analysis = slice_cca.SliceAnalysis(
        preprocessed, artefacts, 1 / scale, retained_time_courses, context, method, tuning
    )
    return slice_cca.estimate_local_noise(analysis)


def compute_removed(data, **options):
    """Return what CCA within slices subtracts from `data`."""
    local_noise = estimate_local_noise(data, **options)
    return local_noise.get_voxel_series(slice(None)).reshape(data.shape) if local_noise else np.zeros_like(data)


def regress_on_sources(removed, *sources):
    """Return the coefficient of each of `sources` in `removed`: the fraction of its amplitude that is subtracted."""
    design = np.column_stack([detrend_series(source).ravel() for source in sources])
    return np.linalg.lstsq(design, removed.ravel())[0]


def measure_removed_fractions(*sources, **options):
    """Return the fraction of each of `sources` that is subtracted from their sum with the baseline."""
    return regress_on_sources(compute_removed(draw_baseline() + sum(sources), **options), *sources)


# Noise


@pytest.mark.parametrize("method", METHODS)
def test_slice_timed_noise_removed(method):
    """The contrast also contains the neighbours' vessels, which limits the amplitude that is removed to about 0.7."""
    cardiac_noise = make_cardiac_noise(draw_vessel_map())
    removed = compute_removed(draw_baseline() + cardiac_noise, method=method)
    assert (removed - cardiac_noise).var() < 0.25 * cardiac_noise.var()


@pytest.mark.parametrize("phase_step", [np.pi, 2.0])
def test_neighbour_noise_not_subtracted(phase_step):
    """A vessel crosses all slices, so the contrast has up to twice the amplitude of the voxel's own noise."""
    vessel_map = np.repeat(draw_vessel_map()[..., :1], SHAPE[2], axis=2)
    cardiac_noise = make_cardiac_noise(vessel_map, phase_step)
    removed = compute_removed(draw_baseline() + cardiac_noise)
    assert (removed - cardiac_noise).var() < 0.15 * cardiac_noise.var()


def test_voxels_without_vessels_mostly_unchanged():
    """With the bound at the null level, 32% of the squared amplitudes of thermal noise exceed it."""
    vessel_map = draw_vessel_map() * IS_MIDDLE_SLICE
    tuning = replace(TUNING, slice_shrinkage_power=1)
    removed = compute_removed(draw_baseline() + make_cardiac_noise(vessel_map), tuning=tuning)
    is_changed = removed.any(3)
    assert is_changed[vessel_map != 0].all()
    assert is_changed[(vessel_map == 0) & IS_MIDDLE_SLICE].mean() < 0.4
    assert not is_changed[..., [0, -1]].any()


def test_noise_removed_in_image_units():
    """The thermal noise differs 100-fold between voxels, and the noisiest ones must not dominate the components."""
    voxel_gains = np.geomspace(1, 100, SHAPE[0])[:, None, None, None]
    cardiac_noise = make_cardiac_noise(draw_vessel_map() * IS_MIDDLE_SLICE)
    removed = compute_removed(voxel_gains * (draw_baseline() + cardiac_noise)) / voxel_gains
    assert regress_on_sources(removed, cardiac_noise) > 0.85


def test_strong_noise_removed():
    """The noise dominates each voxel's variance, and its maps in adjacent slices are independent."""
    noise = 3 * draw_map(2)[..., None] * make_sinusoid(CARDIAC_HZ)
    assert measure_removed_fractions(noise) > 0.4


def test_partial_weight_scales_removal():
    """The noise has a high-frequency fraction of about 1, which is the midpoint of this ramp."""
    cardiac_noise = make_cardiac_noise(draw_vessel_map() * IS_MIDDLE_SLICE)
    full_fraction = measure_removed_fractions(cardiac_noise)
    partial_fraction = measure_removed_fractions(cardiac_noise, tuning=replace(TUNING, slice_high_frequency=(0, 2)))
    assert partial_fraction == pytest.approx(full_fraction / 2, abs=0.05)


def test_whole_brain_artefact_not_subtracted_twice():
    artefact_map = 0.5 * draw_map(2)
    time_course = detrend_series(make_sinusoid(CARDIAC_HZ) + make_sinusoid(0.43))
    artefact = artefact_map[..., None] * time_course
    cardiac_noise = make_cardiac_noise(draw_vessel_map() * IS_MIDDLE_SLICE)
    assert measure_removed_fractions(artefact, cardiac_noise)[0] > 0.5

    artefact_fraction, cardiac_fraction = measure_removed_fractions(
        artefact, cardiac_noise, artefact=(artefact_map, time_course)
    )
    assert abs(artefact_fraction) < 0.02
    assert cardiac_fraction == pytest.approx(0.95, abs=0.1)


def test_unusable_volumes_do_not_affect_estimate():
    is_usable = np.random.default_rng(0).random(VOLUME_COUNT) > 0.2
    cardiac_noise = make_cardiac_noise(draw_vessel_map() * IS_MIDDLE_SLICE)
    slow_pattern = 0.5 * draw_map(2)[..., None] * make_sinusoid(0.04)
    data = draw_baseline() + cardiac_noise + slow_pattern
    removed = compute_removed(data, volume_selection=VolumeSelection(is_usable))
    cardiac_fraction, pattern_fraction = regress_on_sources(
        removed[..., is_usable], cardiac_noise[..., is_usable], slow_pattern[..., is_usable]
    )
    assert cardiac_fraction == pytest.approx(0.95, abs=0.1)
    assert abs(pattern_fraction) < 0.03

    corrupted_data = data + 50 * draw_thermal_noise(1) * ~is_usable
    np.testing.assert_array_equal(compute_removed(corrupted_data, volume_selection=VolumeSelection(is_usable)), removed)


def test_degrees_of_freedom_match_white_noise_loss():
    """The degrees of freedom are the trace of the operator, which is the covariance of removed and added noise."""
    data = draw_baseline() + make_cardiac_noise(draw_map(1))
    local_noise = estimate_local_noise(data)
    probe_std = 0.1
    probe = probe_std * draw_thermal_noise(1)
    response = compute_removed(data + probe) - compute_removed(data - probe)
    measured_loss = (response * probe).sum(3).mean() / (2 * probe_std**2)
    assert measured_loss > 0.5
    assert local_noise.degrees_of_freedom == pytest.approx(measured_loss, rel=0.2)


# Signal


def test_temporal_cca_separates_slow_pattern_from_noise():
    """The two maps are correlated and equally strong, so each principal component is an equal mixture of both."""
    shared_map = draw_map(1)
    cardiac_noise = make_cardiac_noise((shared_map + draw_map(2)) * IS_MIDDLE_SLICE)
    slow_pattern = ((shared_map + draw_map(3)) * IS_MIDDLE_SLICE)[..., None] * make_sinusoid(0.04)
    cardiac_fraction, pattern_fraction = measure_removed_fractions(cardiac_noise, slow_pattern)
    assert cardiac_fraction > 0.9
    assert abs(pattern_fraction) < 0.03


def test_spatial_cca_separates_continuous_signal_from_noise():
    """Both sources are high-frequency, so only the continuity of the map across slices distinguishes them."""
    signal_map = draw_map(1, (*SHAPE[:2], 1)) * np.exp(-0.5 * ((SLICE_INDICES - MIDDLE_SLICE) / 1.3) ** 2)
    fast_signal = 3 * signal_map[..., None] * make_sinusoid(0.25)
    cardiac_noise = make_cardiac_noise(0.6 * (signal_map + draw_map(2)) * IS_MIDDLE_SLICE)
    cardiac_fraction, signal_fraction = measure_removed_fractions(cardiac_noise, fast_signal, method="spatial")
    assert cardiac_fraction > 0.8
    assert abs(signal_fraction) < 0.06


@pytest.mark.parametrize("method", METHODS)
def test_smooth_fast_signal_retained(method):
    signal_map = ndimage.gaussian_filter(draw_map(2), 1.2, mode="wrap")
    fast_signal = 3 * (signal_map / signal_map.std())[..., None] * make_sinusoid(1 / 6)
    cardiac_fraction, signal_fraction = measure_removed_fractions(
        make_cardiac_noise(draw_vessel_map() * IS_MIDDLE_SLICE), fast_signal, method=method
    )
    assert cardiac_fraction > 0.75
    assert abs(signal_fraction) < 0.03


@pytest.mark.parametrize("odd_slice_noise", [1, 3])
def test_signal_at_noise_frequency_cancels_in_contrast(odd_slice_noise):
    """Regression on the noise's time course would remove all of this signal, which is equal in every slice."""
    fast_signal = 0.5 * draw_map(2, (*SHAPE[:2], 1, 1)) * make_sinusoid(CARDIAC_HZ, np.zeros(SHAPE[2]))
    cardiac_noise = make_cardiac_noise(2 * draw_map(1) * IS_MIDDLE_SLICE, phase_step=0)
    thermal_noise = draw_thermal_noise() * np.where(SLICE_INDICES % 2, odd_slice_noise, 1)[:, None]
    removed = compute_removed(thermal_noise + make_global_fluctuation() + cardiac_noise + fast_signal)[
        :, :, MIDDLE_SLICE
    ]
    cardiac_fraction, signal_fraction = regress_on_sources(
        removed, cardiac_noise[:, :, MIDDLE_SLICE], fast_signal[:, :, MIDDLE_SLICE]
    )
    assert cardiac_fraction > 0.85
    assert abs(signal_fraction) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_slow_fine_scale_pattern_retained(method):
    slow_pattern = draw_map(2)[..., None] * make_sinusoid(0.04)
    assert abs(measure_removed_fractions(slow_pattern, method=method)) < 0.01


def test_slow_pattern_retained_despite_noisy_global_signal():
    """The global signal is a mixture of this pattern's small mean and of thermal noise."""
    slow_pattern = draw_map(2)[..., None] * make_sinusoid(0.04)
    assert abs(regress_on_sources(compute_removed(draw_thermal_noise() + slow_pattern), slow_pattern)) < 0.03


def test_global_response_with_sharp_borders_retained():
    """The response has one sign in voxels that are scattered like folded cortex, so it does not cancel."""
    response = (draw_map(2) > 0)[..., None] * make_sinusoid(1 / 6)
    assert abs(regress_on_sources(compute_removed(draw_thermal_noise() + response), response)) < 0.03


def test_events_protect_fast_fine_scale_pattern():
    response = make_sinusoid(1 / 6)
    pattern = draw_map(2)[..., None] * response
    assert measure_removed_fractions(pattern) > 0.5
    assert abs(measure_removed_fractions(pattern, regressors=Regressors(task=response[:, None]))) < 0.01


def test_task_is_covariate_of_noise_amplitudes():
    """The response is too weak to be a component, and correlates with the noise's time course."""
    response = 0.4 * make_sinusoid(CARDIAC_HZ) + make_sinusoid(1 / 6)
    pattern = 0.05 * (draw_map(2) * IS_MIDDLE_SLICE)[..., None] * response
    data = draw_baseline() + make_cardiac_noise(2 * draw_map(1) * IS_MIDDLE_SLICE, phase_step=0)

    def measure_loss(**options):
        """Return the fraction of `pattern` that is subtracted."""
        difference = compute_removed(data + pattern, **options) - compute_removed(data, **options)
        return regress_on_sources(difference, pattern)

    assert abs(measure_loss(regressors=Regressors(task=response[:, None]))) < 0.6 * measure_loss()


def test_retained_time_course_not_removed():
    time_course = detrend_series(0.5 * make_sinusoid(CARDIAC_HZ) + make_sinusoid(0.43))
    kept_artefact = 0.5 * draw_map(2)[..., None] * time_course
    cardiac_noise = make_cardiac_noise(draw_vessel_map() * IS_MIDDLE_SLICE)
    assert measure_removed_fractions(kept_artefact, cardiac_noise)[0] > 0.5

    artefact_fraction, cardiac_fraction = measure_removed_fractions(kept_artefact, cardiac_noise, retained=time_course)
    assert abs(artefact_fraction) < 0.02
    assert cardiac_fraction > 0.7


@pytest.mark.parametrize("role", ["artefact", "retained"])
def test_known_time_course_does_not_affect_estimate(role):
    """The known source is stronger than the noise and lies in the same voxels, and a slice has only one component."""
    vessel_map = draw_vessel_map() * IS_MIDDLE_SLICE
    time_course = detrend_series(make_sinusoid(0.23) + make_sinusoid(0.43))
    time_course += 0.3 * detrend_series(make_sinusoid(CARDIAC_HZ))
    cardiac_noise = make_cardiac_noise(vessel_map, phase_step=0)
    known_source = 2 * vessel_map[..., None] * time_course
    data = draw_baseline() + cardiac_noise
    options = {"tuning": replace(TUNING, slice_component_count=1)}
    if role == "artefact":
        removed = compute_removed(data + known_source, artefact=(2 * vessel_map, time_course), **options)
        expected = compute_removed(data, **options)
    else:
        removed = compute_removed(data + known_source, retained=time_course, **options)
        expected = compute_removed(data, retained=time_course, **options)
    assert regress_on_sources(expected, cardiac_noise) > 0.8
    assert regress_on_sources(removed, expected) == pytest.approx(1, abs=0.05)


# Data without noise that differs between slices


@pytest.mark.parametrize("method", METHODS)
def test_white_noise_has_no_local_noise(method):
    assert estimate_local_noise(draw_thermal_noise(), method) is None


@pytest.mark.parametrize("sigma_voxels", [(0.6, 0.6, 0.6), (1.5, 1.5, 1.5), (0.6, 0.6, 0)])
def test_smoothed_noise_almost_unchanged(sigma_voxels):
    data = ndimage.gaussian_filter(draw_thermal_noise(), (*sigma_voxels, 0))
    assert compute_removed(data).var() < 0.01 * data.var()


def test_equal_slices_have_no_local_noise():
    """Nearest-neighbour upsampling duplicates slices, so their contrast is zero."""
    data = draw_baseline() + make_cardiac_noise(draw_vessel_map())
    assert estimate_local_noise(np.repeat(data[:, :, :1], SHAPE[2], axis=2)) is None


@pytest.mark.parametrize(
    "selection", [np.s_[:, :, :1], np.s_[:4, :4], np.s_[..., :7]], ids=["one slice", "few voxels", "few volumes"]
)
def test_small_data_has_no_local_noise(selection):
    data = draw_baseline() + make_cardiac_noise(draw_map(1))
    assert estimate_local_noise(data[selection]) is None


def test_surface_data_has_no_local_noise():
    data = draw_baseline() + make_cardiac_noise(draw_vessel_map())
    assert estimate_local_noise(data, layout=VoxelLayout(int(np.prod(SHAPE)))) is None


def test_uncertain_tr_has_no_local_noise():
    """The true TR may be so long that BOLD signal has any frequency."""
    data = draw_baseline() + make_cardiac_noise(draw_vessel_map())
    assert compute_removed(data, is_tr_certain=False).var() < 1e-4


def test_voxels_with_strong_retained_signal_are_shrunk_more():
    """Slow fine-scale signal raises the null level, so less is subtracted from its voxels than from the others."""
    has_signal = np.indices(SHAPE)[0] < SHAPE[0] // 2
    signal = (2 * draw_map(5) * has_signal)[..., None] * make_sinusoid(0.04)
    data = draw_baseline() + signal + make_cardiac_noise(0.3 * draw_map(6))

    def measure_variance_ratio(tuning):
        removed = compute_removed(data, tuning=tuning)
        return removed[has_signal].var() / removed[~has_signal].var()

    assert measure_variance_ratio(TUNING) < 0.7 * measure_variance_ratio(replace(TUNING, slice_leakage=0))


def test_bold_band_of_mixed_variate_attenuated():
    """One map has an oscillation and a slower, stronger fluctuation, which could be BOLD signal."""
    vessel_map = (draw_vessel_map() * IS_MIDDLE_SLICE)[..., None]
    fast_source = vessel_map * make_sinusoid(CARDIAC_HZ)
    slow_source = 1.3 * vessel_map * make_sinusoid(0.04)
    fast_fraction, slow_fraction = measure_removed_fractions(fast_source, slow_source)
    assert fast_fraction > 0.8
    assert slow_fraction < 0.5
