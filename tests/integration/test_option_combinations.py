"""Tests of invariants under combinations of censoring, dummy volumes, concatenation, filters, events and confounds."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from helpers import correlate_columns, get_data, make_image, make_motion_columns
from scipy import fft

import fmri_tcca
from fmri_tcca.evaluation.simulation import Simulation
from fmri_tcca.method import haemodynamics
from fmri_tcca.method.classification.labelling import NOISE_REASONS

TR_S = 2.0
VOLUME_COUNT = 150
SECOND_RUN_START = 78
OUTLIER_VOLUME = 100
HIGH_MOTION_VOLUMES = [20, 21, 50, 110, 131]
EVENTS = [(float(onset_s), 14.0) for onset_s in range(20, 290, 36)]
ARTEFACT_CLASSES = list(NOISE_REASONS)
OPTION_VALUES = {
    "dummy_scans": 4,
    "run_starts": [0, SECOND_RUN_START],
    "censor": 2.0,
    "high_pass": 70,
    "low_pass": 0.16,
    "events": EVENTS,
    "confound_columns": ["csf"],
    "global_signal": True,
    "keep_trend": True,
}


@dataclass
class Case:
    """A simulated run, denoised with one combination of options."""

    simulation: Simulation
    data: np.ndarray  # the simulated values, with the dummy and outlier volumes scaled
    input_confounds: pd.DataFrame
    options: dict
    outlier_volumes: list[int]

    def __post_init__(self):
        self.result = self.denoise(self.data, self.input_confounds)
        self.mask = get_data(self.simulation.mask) > 0
        self.input_series = self.data[self.mask].astype(float)
        self.cleaned_series = get_data(self.result.cleaned)[self.mask].astype(float)
        self.dummy_count = self.options["dummy_scans"]
        self.censored_volumes = HIGH_MOTION_VOLUMES if "censor" in self.options else []
        excluded_volumes = [*range(self.dummy_count), *self.censored_volumes, *self.outlier_volumes]
        self.is_kept = ~np.isin(range(VOLUME_COUNT), excluded_volumes)
        run_boundaries = [self.dummy_count, *self.options["run_starts"][1:], VOLUME_COUNT]
        self.run_slices = [slice(start, stop) for start, stop in pairwise(run_boundaries)]

    def denoise(self, data, confounds, **overrides):
        """Denoise `data` with this case's options, updated with `overrides`."""
        image = make_image(self.simulation.bold, data)
        return fmri_tcca.denoise(image, mask=self.simulation.mask, confounds=confounds, **self.options | overrides)

    def denoise_from(self, first_volume, run_starts):
        """Denoise the volumes from `first_volume` onwards as a separate image without dummy volumes."""
        overrides = {"dummy_scans": 0, "run_starts": run_starts}
        if "events" in self.options:
            overrides["events"] = [(onset_s - first_volume * TR_S, duration_s) for onset_s, duration_s in EVENTS]
        return self.denoise(self.data[..., first_volume:], self.input_confounds[first_volume:], **overrides)

    def select_kept_volumes(self, series, run_slice):
        """Return the kept volumes of one run from `series`, whose last axis is time."""
        return series[..., run_slice][..., self.is_kept[run_slice]]


def make_step_motion(volume_indices):
    """Return motion parameters of shape (VOLUME_COUNT, 6), with a 3 mm step in x at each of `volume_indices`."""
    step_counts = np.isin(range(VOLUME_COUNT), volume_indices).cumsum()
    return np.outer(step_counts, [3, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module", params=range(16))
def case(request):
    """Seeds 2k and 2k + 1 have complementary options, so each option is enabled in half of the cases."""
    seed = request.param
    rng = np.random.default_rng(seed // 2)
    *option_flags, has_outlier = (rng.random(len(OPTION_VALUES) + 1) < 0.5) ^ (seed % 2 == 1)
    options = {"dummy_scans": 0, "run_starts": [0]}
    options |= {name: OPTION_VALUES[name] for name, is_enabled in zip(OPTION_VALUES, option_flags) if is_enabled}
    outlier_volumes = [OUTLIER_VOLUME] if has_outlier else []

    simulation = fmri_tcca.simulate(seed=seed, shape=(14, 16, 12), volumes=VOLUME_COUNT, movement=1)
    data = get_data(simulation.bold)
    data[..., : options["dummy_scans"]] *= 1.3
    data[..., outlier_volumes] *= 0.3
    motion = simulation.motion + make_step_motion(HIGH_MOTION_VOLUMES)
    confounds = pd.DataFrame(make_motion_columns(motion) | {"csf": rng.standard_normal(VOLUME_COUNT)})
    return Case(simulation, data, confounds, options, outlier_volumes)


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=20, shape=(20, 24, 18), volumes=VOLUME_COUNT, movement=0.5)


def test_excluded_volumes_handled_as_documented(case):
    """All are listed. Dummy and outlier volumes are unchanged, and censored volumes are interpolated."""
    sidecar = case.result.sidecar
    assert sidecar["CensoredVolumes"] == case.censored_volumes
    assert sidecar["WreckedVolumes"] == case.outlier_volumes
    assert sidecar["RunStarts"] == case.options["run_starts"]

    table = case.result.confounds
    assert table["keep"].tolist() == case.is_kept.tolist()
    indicators = table.filter(regex="outlier")
    assert (indicators.sum(axis=1) == ~case.is_kept).all()
    assert indicators.filter(like="non_steady").shape[1] == case.dummy_count

    unchanged_volumes = [*range(case.dummy_count), *case.outlier_volumes]
    np.testing.assert_array_equal(case.cleaned_series[:, unchanged_volumes], case.input_series[:, unchanged_volumes])
    for voxel_series in case.cleaned_series[::40]:
        expected = np.interp(case.censored_volumes, np.flatnonzero(case.is_kept), voxel_series[case.is_kept])
        np.testing.assert_allclose(voxel_series[case.censored_volumes], expected, atol=0.01)


def test_run_means_are_preserved(case):
    difference = case.cleaned_series - case.input_series
    for run_slice in case.run_slices:
        np.testing.assert_allclose(case.select_kept_volumes(difference, run_slice).mean(1), 0, atol=0.01)


def test_requested_signals_removed_per_run(case):
    for run_slice in case.run_slices:
        is_kept = case.is_kept[run_slice]
        volume_count = len(is_kept)
        frequencies_hz = np.arange(volume_count) / (2 * volume_count * TR_S)
        input_series = case.select_kept_volumes(case.input_series, run_slice)
        cleaned_series = case.select_kept_volumes(case.cleaned_series, run_slice)
        if "global_signal" in case.options:
            assert cleaned_series.mean(0).std() < 0.2 * input_series.mean(0).std()
        if "low_pass" in case.options:
            cosine_basis = fft.idct(np.eye(volume_count), axis=0)
            passband_basis = cosine_basis[is_kept][:, frequencies_hz <= case.options["low_pass"]]
            coefficients = np.linalg.lstsq(passband_basis, cleaned_series.T)[0]
            assert abs(passband_basis @ coefficients - cleaned_series.T).max() < 0.01
        if "high_pass" in case.options and is_kept.all():
            is_stopband = (frequencies_hz > 0) & (frequencies_hz <= 1 / case.options["high_pass"])
            assert abs(fft.dct(cleaned_series, norm="ortho")[:, is_stopband]).max() < 0.01
        if "confound_columns" in case.options:
            csf_signal = case.select_kept_volumes(case.input_confounds["csf"].to_numpy(), run_slice)
            max_correlation = 0.05 if "high_pass" in case.options and not is_kept.all() else 1e-3
            assert correlate_columns(cleaned_series.T, csf_signal).max() < max_correlation


def test_degrees_of_freedom_equal_operator_trace(case):
    """If every component is kept, cleaning is one linear operator, which least squares can recover."""
    result = fmri_tcca.apply(make_image(case.simulation.bold, case.data), case.result, keep_kinds=ARTEFACT_CLASSES)
    filtered_series = get_data(result.cleaned)[case.mask].astype(float)
    trace = 0
    for run_slice in case.run_slices:
        run_input = case.select_kept_volumes(case.input_series, run_slice)
        run_output = case.select_kept_volumes(filtered_series, run_slice)
        centred_input = run_input - run_input.mean(1, keepdims=True)
        centred_output = run_output - run_output.mean(1, keepdims=True)
        operator = np.linalg.lstsq(centred_input, centred_output, 1e-6)[0]
        trace += np.trace(operator)
    assert result.sidecar["DegreesOfFreedomLeft"] == pytest.approx(trace, abs=0.02)


def test_dummy_volumes_equivalent_to_trimming(case):
    dummy_count = case.dummy_count
    trimmed = case.denoise_from(dummy_count, [run_slice.start - dummy_count for run_slice in case.run_slices])
    np.testing.assert_allclose(get_data(trimmed.cleaned)[case.mask], case.cleaned_series[:, dummy_count:], atol=0.01)
    np.testing.assert_allclose(trimmed.mixing, case.result.mixing[dummy_count:], atol=1e-4)
    spike_volumes = [index + dummy_count for index in trimmed.sidecar["SpikeVolumes"]]
    assert spike_volumes == case.result.sidecar["SpikeVolumes"]
    for name in trimmed.confounds.filter(regex="^(csf|trans_y|cosine..|tcca_freedom..)$"):
        expected = case.result.confounds[name][dummy_count:]
        np.testing.assert_allclose(abs(trimmed.confounds[name]), abs(expected), atol=1e-3)


def test_last_run_matches_separate_denoising(case):
    """The match is approximate, because the separate run has a different mean image."""
    run_slice = case.run_slices[-1]
    separate_result = case.denoise_from(run_slice.start, run_starts=[0])
    difference = get_data(separate_result.cleaned)[case.mask] - case.cleaned_series[:, run_slice]
    removed_series = (case.input_series - case.cleaned_series)[:, run_slice]
    assert difference.std() < 0.15 * removed_series.std()


def test_apply_reproduces_result_across_spaces(case):
    image = make_image(case.simulation.bold, case.data)
    applied_result = fmri_tcca.apply(image, case.result)
    np.testing.assert_array_equal(get_data(applied_result.cleaned), get_data(case.result.cleaned))
    pd.testing.assert_frame_equal(applied_result.confounds, case.result.confounds)

    scaled_image = make_image(image, 2 * case.data)
    scaled_result = fmri_tcca.apply(scaled_image, case.result, other_space=True, mask=case.simulation.mask)
    np.testing.assert_allclose(get_data(scaled_result.cleaned)[case.mask], 2 * case.cleaned_series, atol=0.01)


def test_confounds_describe_cleaned_image(case):
    table = case.result.confounds
    global_signal = table["global_signal"]
    is_correlated = correlate_columns(global_signal.to_numpy(), case.cleaned_series.mean(0)).item() > 0.98
    is_removed = "global_signal" in case.options and global_signal[case.is_kept].diff().abs().median() < 0.01
    assert is_correlated or is_removed

    first_run_stop = case.run_slices[0].stop
    expected_dvars = np.sqrt(np.mean(np.diff(case.cleaned_series[:, :first_run_stop]) ** 2, axis=0))
    assert correlate_columns(table["dvars"][1:first_run_stop].to_numpy(), expected_dvars).item() > 0.98


def test_events_protect_final_block_from_detrending(case):
    onset_s = 230.0
    duration_s = 70.0
    stimulus = haemodynamics.build_stimulus(np.array([onset_s]), np.array([duration_s]), VOLUME_COUNT, TR_S)
    response = 10 * haemodynamics.convolve_stimulus(stimulus, VOLUME_COUNT, TR_S)
    region = np.s_[5:8, 3:6, 5:8]
    injected_data = case.data.copy()
    injected_data[region] += response

    overrides = {"events": [(onset_s, duration_s)], "high_pass": None, "global_signal": False}
    baseline_result = case.denoise(case.data, case.input_confounds, **overrides)
    injected_result = case.denoise(injected_data, case.input_confounds, **overrides)
    difference = get_data(injected_result.cleaned) - get_data(baseline_result.cleaned)
    run_slice = case.run_slices[-1]
    retained_response = case.select_kept_volumes(difference[region].mean((0, 1, 2)), run_slice)
    slope, _ = np.polyfit(case.select_kept_volumes(response, run_slice), retained_response, 1)
    assert slope > 0.85


def test_censoring_skips_outliers_and_run_starts(simulation):
    data = get_data(simulation.bold)
    data[..., OUTLIER_VOLUME] *= 0.3
    motion = make_step_motion([30, SECOND_RUN_START, OUTLIER_VOLUME])
    image = make_image(simulation.bold, data)
    result = fmri_tcca.denoise(image, motion=motion, censor=2, run_starts=[0, SECOND_RUN_START])
    assert result.sidecar["CensoredVolumes"] == [30]
    assert result.sidecar["WreckedVolumes"] == [OUTLIER_VOLUME]


def test_baseline_shift_removed_despite_censoring(simulation):
    """The shift starts at a censored volume of the second run."""
    shift_volume = 115
    data = get_data(simulation.bold)
    mean_image = data.mean(3)
    shift_map = sum(0.6 * np.gradient(mean_image, axis=axis) for axis in range(3))
    data[..., shift_volume:] += shift_map[..., None]
    options = {
        "motion": make_step_motion([shift_volume]),
        "censor": 2,
        "run_starts": [0, SECOND_RUN_START],
        "dummy_scans": 4,
        "mask": simulation.mask,
    }
    shifted_result = fmri_tcca.denoise(make_image(simulation.bold, data), **options)
    unshifted_result = fmri_tcca.denoise(simulation.bold, **options)
    assert shifted_result.sidecar["StepVolumes"] == [shift_volume]

    difference = get_data(shifted_result.cleaned) - get_data(unshifted_result.cleaned)
    residual = difference[get_data(simulation.mask) > 0][:, SECOND_RUN_START:]
    assert residual.std(1).mean() < 4
    assert np.diff(residual).std(0).max() < 12


def test_keep_trend_high_pass_removes_only_cosines(simulation):
    result = fmri_tcca.denoise(
        simulation.bold, mask=simulation.mask, high_pass=70, keep_trend=True, keep_kinds=ARTEFACT_CLASSES
    )
    removed_series = (get_data(simulation.bold) - get_data(result.cleaned))[get_data(simulation.mask) > 0]
    coefficients = fft.dct(removed_series, norm="ortho")
    assert abs(coefficients[:, 8]).max() > 0.01  # the last cosine with a period over 70 s
    assert abs(coefficients[:, 9:]).max() < 0.01


def test_low_pass_retains_task_in_passband(simulation):
    """Detrending must not remove any of the filtered task response."""
    events = [(200.0 + 3 * trial, 1.0) for trial in range(30)] + [(10.0 * trial, 3.0) for trial in range(20)]
    options = {"mask": simulation.mask, "events": events, "low_pass": 0.06, "keep_kinds": ARTEFACT_CLASSES}
    baseline_result = fmri_tcca.denoise(simulation.bold, **options)
    response = 20 * np.ravel(baseline_result.sidecar["Regressors"]["task"])
    injected_image = make_image(simulation.bold, get_data(simulation.bold) + response.astype("f4"))
    injected_result = fmri_tcca.denoise(injected_image, **options)

    retained_response = (get_data(injected_result.cleaned) - get_data(baseline_result.cleaned))[10, 12, 9]
    expected = fft.idct(fft.dct(response)[:37], n=VOLUME_COUNT)  # cosine 36 is at 0.06 Hz
    np.testing.assert_allclose(retained_response, expected, atol=0.01)


def test_thermal_denoising_interpolates_censored_volume(simulation):
    motion = make_step_motion([30])
    result = fmri_tcca.denoise(simulation.bold, mask=simulation.mask, motion=motion, censor=2, thermal=True)
    cleaned_series = get_data(result.cleaned)[get_data(simulation.mask) > 0]
    expected = (cleaned_series[:, 29] + cleaned_series[:, 31]) / 2
    np.testing.assert_allclose(cleaned_series[:, 30], expected, atol=0.02)


def test_low_pass_filters_squared_confounds(simulation):
    input_confounds = pd.DataFrame(make_motion_columns(simulation.motion))
    result = fmri_tcca.denoise(simulation.bold, confounds=input_confounds, low_pass=0.1)
    squared_columns = result.confounds.filter(regex="^rot_x_.*power2")
    assert squared_columns.shape[1] == 2
    power = fft.dct(squared_columns.to_numpy(), axis=0) ** 2
    assert (power[61:].sum(0) < 1e-6 * power[1:].sum(0)).all()  # cosine 60 is at 0.1 Hz
