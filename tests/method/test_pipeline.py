"""The denoising pipeline, compared with the ground truth of simulated runs."""

from copy import replace

import nibabel as nib
import numpy as np
import pytest
from helpers import (
    correlate_columns,
    detrend_series,
    get_brain_series,
    get_data,
    make_image,
    make_motion_columns,
    measure_retention_and_error,
    write_events,
    write_table,
)
from scipy import stats

import fmri_tcca
from fmri_tcca.core import spatial
from fmri_tcca.evaluation import glm
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.method import drift, pipeline
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import Settings


def score_image(simulation, image):
    """Return the fraction of the neural signal of `simulation` in `image`, and the normalised squared error."""
    return measure_retention_and_error(simulation, get_brain_series(simulation, image))


@pytest.mark.parametrize("method", ["temporal", "spatial"])
@pytest.mark.parametrize(("seed", "tr_s", "volume_count"), [(3, 2, 150), (4, 0.8, 300), (5, 3.5, 100)])
def test_denoise_retains_signal_and_reduces_error(method, seed, tr_s, volume_count):
    simulation = fmri_tcca.simulate(seed=seed, shape=(32, 38, 28), tr=tr_s, volumes=volume_count, movement=3)
    result = fmri_tcca.denoise(simulation.bold, method=method)
    _, input_error = score_image(simulation, simulation.bold)
    retention, output_error = score_image(simulation, result.cleaned)
    assert 0.9 < retention < 1.05
    assert output_error < 0.8 * input_error


def test_task_component_labelled_signal(large_simulation, large_result):
    task_time_course = large_simulation.network_courses[:, 0]
    task_correlations = correlate_columns(large_result.mixing, task_time_course)[:, 0]
    assert task_correlations.max() > 0.75
    assert large_result.metrics["label"][task_correlations.argmax()] == "signal"


def test_components_ranked_by_autocorrelation(large_result):
    centred = large_result.mixing - large_result.mixing.mean(0)
    autocorrelations = (centred[1:] * centred[:-1]).sum(0) / (centred**2).sum(0)
    np.testing.assert_allclose(large_result.metrics["autocorrelation"], autocorrelations, atol=1e-4)
    assert (np.diff(autocorrelations) < 1e-4).all()


@pytest.mark.parametrize("factor", [2.0**-70, 0.37, 1e20])
def test_output_independent_of_intensity_scale(small_simulation, small_result, factor):
    scaled_bold = get_data(small_simulation.bold) * np.float32(factor)
    result = fmri_tcca.denoise(make_image(small_simulation.bold, scaled_bold))
    assert result.metrics["label"] == small_result.metrics["label"]
    np.testing.assert_allclose(get_data(result.cleaned) / factor, get_data(small_result.cleaned), atol=0.1)


def test_output_independent_of_voxel_size(small_simulation, small_result):
    scaled_affine = small_simulation.bold.affine @ np.diag([0.02, 0.02, 0.02, 1])
    result = fmri_tcca.denoise(nib.Nifti1Image(small_simulation.bold.dataobj, scaled_affine), tr=2)
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(small_result.cleaned))


def test_output_independent_of_thread_count(large_simulation, large_result):
    """The input array must not be modified either."""
    image = make_image(large_simulation.bold, get_data(large_simulation.bold))
    for thread_count in (1, 3):
        result = fmri_tcca.denoise(image, threads=thread_count)
        np.testing.assert_array_equal(get_data(result.cleaned), get_data(large_result.cleaned))
    np.testing.assert_array_equal(image.dataobj, get_data(large_simulation.bold))


@pytest.mark.parametrize("seed", range(3))
def test_white_noise_left_unchanged(small_simulation, seed):
    noise = 1000 + 10 * np.random.default_rng(seed).standard_normal((16, 16, 12, 100))
    result = fmri_tcca.denoise(make_image(small_simulation.bold, noise))
    assert set(result.metrics["reason"]) == {"weak"}
    assert len(result.sidecar["Warnings"]) == 2
    np.testing.assert_allclose(get_data(result.cleaned), noise, atol=1e-3)


@pytest.mark.parametrize("slices", [slice(14, 15), slice(12, 15)])
def test_thin_slab_retains_signal(large_simulation, slices):
    brain_mask = get_data(large_simulation.mask)[:, :, slices] > 0
    result = fmri_tcca.denoise(large_simulation.bold.slicer[:, :, slices])
    series = detrend_series(get_data(result.cleaned)[brain_mask])
    true_series = detrend_series(get_data(large_simulation.truth)[:, :, slices][brain_mask])
    assert (series * true_series).sum() / (true_series**2).sum() > 0.88


def test_confounds_filter_and_components_removed_jointly(large_simulation, large_result, tmp_path):
    """In sequential regressions, a later step would reintroduce what an earlier one removed."""
    table_path = write_table(tmp_path / "confounds.tsv", make_motion_columns(large_simulation.motion))
    result = fmri_tcca.denoise(
        large_simulation.bold, confounds=table_path, confound_columns="trans_*,rot_x", high_pass=100
    )
    time_courses = get_brain_series(large_simulation, result.cleaned)[::20].T
    drift_basis = drift.build_cosine_basis(150, 2, 100)[:, 1:]
    nuisance_regressors = np.c_[large_simulation.motion[:, :4], drift_basis]
    assert correlate_columns(time_courses, nuisance_regressors).max() < 1e-3

    spike_volumes = result.sidecar["SpikeVolumes"]
    squared_deviations = (time_courses - time_courses.mean(0)) ** 2
    assert spike_volumes
    assert squared_deviations[spike_volumes].mean() < 1.3 * squared_deviations.mean()
    assert result.sidecar["DegreesOfFreedomRemoved"] > large_result.sidecar["DegreesOfFreedomRemoved"] + 6


def test_large_mean_confound_and_square_removed(small_simulation, tmp_path):
    """The large mean makes the two columns almost collinear."""
    fluctuation = np.random.default_rng(0).standard_normal(72)
    csf_signal = 16_000 + fluctuation
    table_path = write_table(tmp_path / "confounds.tsv", {"csf": csf_signal, "csf_power2": csf_signal**2})
    result = fmri_tcca.denoise(small_simulation.bold, confounds=table_path, confound_columns="csf*")
    time_courses = get_brain_series(small_simulation, result.cleaned)[::10].T
    assert correlate_columns(time_courses, np.c_[fluctuation, fluctuation**2]).max() < 1e-3


def test_high_pass_frequency_equals_period(small_simulation):
    period_result = fmri_tcca.denoise(small_simulation.bold, high_pass=50)
    frequency_result = fmri_tcca.denoise(small_simulation.bold, high_pass=0.02)
    np.testing.assert_array_equal(get_data(period_result.cleaned), get_data(frequency_result.cleaned))


def test_motion_parameters_change_only_reasons(large_simulation, large_result, tmp_path):
    table_path = write_table(tmp_path / "confounds.tsv", make_motion_columns(large_simulation.motion))
    result = fmri_tcca.denoise(large_simulation.bold, confounds=table_path)
    motion_fits = np.array(result.metrics["motion_fit"])
    weights = np.array(result.metrics["weight"])
    reasons = np.array(result.metrics["reason"])
    assert np.nanmax(motion_fits) > 0.8
    assert set(reasons[(motion_fits > 0.5) & (weights > 0)]) == {"motion"}
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(large_result.cleaned))


def test_events_protect_motion_like_task(large_simulation, tmp_path):
    bold = get_data(large_simulation.bold)
    brain_mask = get_data(large_simulation.mask) > 0
    time_course = DesignGenerator(np.random.default_rng(0), 150, 2).build_blocks(22, 10)
    amplitude_map = 0.03 * np.gradient(bold.mean(3), axis=1)
    image = make_image(large_simulation.bold, bold + amplitude_map[..., None] * time_course)
    events_path = write_events(tmp_path / "events.tsv", [(onset_s, 22, "a") for onset_s in range(-34, 300, 44)])

    def measure_activation(source):
        return get_data(source)[brain_mask] @ time_course @ amplitude_map[brain_mask]

    unprotected = fmri_tcca.denoise(image).cleaned
    protected = fmri_tcca.denoise(image, events=events_path).cleaned
    assert measure_activation(unprotected) / measure_activation(image) < 0.5
    assert measure_activation(protected) / measure_activation(image) > 0.93


def test_events_do_not_inflate_false_positives(tmp_path):
    rest = fmri_tcca.simulate(seed=6, shape=(24, 28, 20), volumes=150, task=False)
    degrees_of_freedom = glm.count_degrees_of_freedom(glm.build_drift_basis([150], 2))
    t_threshold = stats.t.isf(0.005, degrees_of_freedom)

    def measure_false_positive_rate(image, design):
        t_values = glm.fit_glm(get_brain_series(rest, image), design, 2)[1]
        return (abs(t_values) > t_threshold).mean()

    rng = np.random.default_rng(0)
    durations_s = rng.uniform(8, 26, 24)
    first_onsets_s = rng.uniform(0, 16, 24)
    input_rates = []
    output_rates = []
    for duration_s, first_onset_s in zip(durations_s, first_onsets_s):
        onsets_s = np.arange(first_onset_s - 2 * duration_s, 300, 2 * duration_s)
        events_path = write_events(tmp_path / "events.tsv", [(onset_s, duration_s, "a") for onset_s in onsets_s])
        design = DesignGenerator(rng, 150, 2).build_blocks(duration_s, first_onset_s)[:, None]
        result = fmri_tcca.denoise(rest.bold, events=events_path)
        input_rates.append(measure_false_positive_rate(rest.bold, design))
        output_rates.append(measure_false_positive_rate(result.cleaned, design))
    assert np.mean(output_rates) < 1.2 * max(np.mean(input_rates), 0.01)


def test_thermal_reduces_error_and_maps_noise(large_simulation, large_result):
    result = fmri_tcca.denoise(large_simulation.bold, thermal=True)
    retention, error = score_image(large_simulation, result.cleaned)
    _, default_error = score_image(large_simulation, large_result.cleaned)
    assert retention > 0.8
    assert error < 0.4 * default_error
    assert np.median(get_brain_series(large_simulation, result.noise_map)) == pytest.approx(10, rel=0.1)
    np.testing.assert_allclose(get_data(result.cleaned).mean(3), get_data(large_simulation.bold).mean(3), atol=0.01)


def test_zero_thermal_strength_matches_default(small_simulation, small_result):
    result = fmri_tcca.denoise(small_simulation.bold, thermal=True, thermal_strength=0)
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(small_result.cleaned))


def test_shrinkage_uses_tuned_patch_size(large_simulation, monkeypatch):
    """`patch_voxel_count` must have the same effect as forcing every tiling to that size."""
    series = get_brain_series(large_simulation, large_simulation.bold)
    positions = np.argwhere(get_data(large_simulation.mask))

    def compute_removal(tuning):
        layout = VoxelLayout(len(series), positions, spatial.build_grid_neighbours(positions))
        context = RunContext(2.0, VolumeSelection(np.ones(150, bool)), layout)
        return pipeline.denoise(series.copy(), context, Settings(), tuning).removal

    default_removal = compute_removal(TUNING)
    tuned_removal = compute_removal(replace(TUNING, patch_voxel_count=100))
    build_tilings = spatial.build_tilings
    monkeypatch.setattr(
        spatial, "build_tilings", lambda voxel_count, positions, _: build_tilings(voxel_count, positions, 100)
    )
    forced_removal = compute_removal(TUNING)
    all_volumes = slice(0, 150)
    np.testing.assert_array_equal(tuned_removal.get_volumes(all_volumes), forced_removal.get_volumes(all_volumes))
    # A smaller patch has a higher null bound, so fewer amplitudes exceed it.
    assert 0 < tuned_removal.degrees_of_freedom < 0.95 * default_removal.degrees_of_freedom
