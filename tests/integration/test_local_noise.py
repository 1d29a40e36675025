"""Tests of the noise that is removed within slices: its effect, its combination with options, and its accounting."""

import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import (
    correlate_columns,
    detrend_series,
    get_data,
    make_image,
    read_directory,
    read_sidecar,
    run_cli,
    save_image,
    write_json,
)
from scipy import fft, ndimage

import fmri_tcca
from fmri_tcca.method import haemodynamics
from fmri_tcca.method.classification.labelling import NOISE_REASONS

SHAPE = (24, 28, 14)
VOLUME_COUNT = 120
TR_S = 2.0
CENSORED_VOLUMES = [30, 31, 77]
OUTLIER_VOLUME = 50
KEEP_LOCAL = {"keep_kinds": ["local"]}


class CardiacRun:
    """A simulated run with added cardiac noise, which has another phase in each slice and high rank over the brain."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.simulation = fmri_tcca.simulate(seed=61, shape=SHAPE, volumes=VOLUME_COUNT, movement=0.5)
        self.mask = get_data(self.simulation.mask) > 0
        # The heart rate varies, so slices that are acquired at different times have different time courses.
        slice_count = SHAPE[2]
        phase_steps = 2 * np.pi * TR_S / slice_count * rng.normal(1.13, 0.6, VOLUME_COUNT * slice_count)
        acquisition_order = np.argsort(np.r_[0:slice_count:2, 1:slice_count:2])
        phases = phase_steps.cumsum().reshape(VOLUME_COUNT, slice_count).T[acquisition_order]
        vessel_map = 14 * (self.mask & (rng.random(SHAPE) < 0.15))
        self.cardiac_noise = (vessel_map[..., None] * np.cos(phases + rng.uniform(0, 7, (*SHAPE, 1)))).astype("f4")
        self.data = get_data(self.simulation.bold) + self.cardiac_noise
        self.image = make_image(self.simulation.bold, self.data)
        self.result = self.denoise()
        self.result_with_noise = self.denoise(**KEEP_LOCAL)

    def denoise(self, data=None, **options):
        """Denoise the brain voxels of `data`, which defaults to this run's."""
        image = self.image if data is None else make_image(self.image, data.astype("f4"))
        return fmri_tcca.denoise(image, mask=self.simulation.mask, **options)

    def get_series(self, result):
        """Return the cleaned brain voxels of `result`, with shape (voxel_count, volume_count)."""
        return get_data(result.cleaned)[self.mask].astype(float)

    def measure_coefficient(self, data, source):
        """Return the coefficient of the detrended 4D `source` in the 4D `data`, within the brain."""
        source_series = detrend_series(source[self.mask])
        return (data[self.mask] * source_series).sum() / (source_series**2).sum()


@pytest.fixture(scope="module")
def run():
    return CardiacRun()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stored_result(run):
    """The input as `in.nii`, and its result with the stem `out`."""
    save_image(make_image(run.image, run.data), Path("in.nii"))
    return fmri_tcca.denoise("in.nii", "out.nii", mask=run.simulation.mask)


def assert_same_image(result, expected_result):
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(expected_result.cleaned))


def make_censoring_options():
    """Return the options that censor `CENSORED_VOLUMES`."""
    step_counts = np.isin(range(VOLUME_COUNT), CENSORED_VOLUMES).cumsum()
    return {"motion": np.outer(step_counts, [3, 0, 0, 0, 0, 0]), "censor": 2}


# Noise and signal


@pytest.mark.parametrize("method", ["temporal", "spatial"])
def test_weak_cardiac_noise_removed_within_slices(run, method):
    remaining_fraction, fraction_without_step = (
        run.measure_coefficient(get_data(run.denoise(method=method, **options).cleaned), run.cardiac_noise)
        for options in ({}, KEEP_LOCAL)
    )
    assert remaining_fraction < 0.5
    assert remaining_fraction < fraction_without_step - 0.15


@pytest.mark.parametrize("method", ["temporal", "spatial"])
@pytest.mark.parametrize("signal_name", ["smooth and fast", "fine-scale and slow"])
def test_injected_signal_retained(run, method, signal_name):
    rng = np.random.default_rng(1)
    squared_distances = ((np.indices(SHAPE).T - [16, 9, 8]) ** 2).sum(-1).T
    if signal_name == "smooth and fast":
        signal_map = 12 * np.exp(-squared_distances / 8)
        onsets_s, duration_s = np.cumsum(rng.uniform(3, 9, 45)), 0.5
    else:
        signal_map = 12 * (squared_distances < 20) * rng.standard_normal(SHAPE)
        onsets_s, duration_s = np.arange(10, 240, 44), 20
    stimulus = haemodynamics.build_stimulus(onsets_s, np.full(len(onsets_s), duration_s), VOLUME_COUNT, TR_S)
    response = haemodynamics.convolve_stimulus(stimulus, VOLUME_COUNT, TR_S)
    source = (signal_map * run.mask)[..., None] * (response - response.mean()) / response.std()
    baseline, injected = (get_data(run.denoise(data, method=method).cleaned) for data in (run.data, run.data + source))
    assert run.measure_coefficient(injected - baseline, source) > 0.92


def test_spatial_method_has_own_result(run):
    spatial_result = run.denoise(method="spatial")
    assert spatial_result.sidecar["LocalNoise"]
    assert (run.get_series(spatial_result) - run.get_series(run.result)).std() > 0.2
    truth = get_data(run.simulation.truth)
    retention = run.measure_coefficient(get_data(spatial_result.cleaned), truth) / run.measure_coefficient(
        run.data, truth
    )
    assert retention > 0.93


def test_smoothed_run_loses_no_signal(run):
    sigma_voxels = (1, 1, 1, 0)
    data, truth = (ndimage.gaussian_filter(array, sigma_voxels) for array in (run.data, get_data(run.simulation.truth)))
    removed = get_data(run.denoise(data, **KEEP_LOCAL).cleaned) - get_data(run.denoise(data).cleaned)
    assert abs(run.measure_coefficient(removed, truth)) < 0.01


def test_single_slice_has_no_local_noise(run):
    result = fmri_tcca.denoise(make_image(run.image, run.data[:, :, 7:8]))
    assert result.sidecar["LocalNoise"] is None


def test_surface_has_no_local_noise(run):
    darrays = [nib.gifti.GiftiDataArray(volume.copy(), "time series") for volume in run.data[run.mask].T]
    assert fmri_tcca.denoise(nib.GiftiImage(darrays=darrays), tr=TR_S).sidecar["LocalNoise"] is None


@pytest.mark.parametrize(("axis", "orientation"), [(0, "sagittal"), (1, "coronal")])
def test_slice_orientation_detected(run, axis, orientation):
    data, mask = (np.swapaxes(array, 2, axis) for array in (run.data, run.mask.astype("u1")))
    result = fmri_tcca.denoise(make_image(run.image, data), mask=nib.Nifti1Image(mask, run.image.affine))
    assert result.sidecar["LocalNoise"]["Orientation"] == orientation
    cleaned = np.swapaxes(get_data(result.cleaned), 2, axis)
    assert run.measure_coefficient(cleaned, run.cardiac_noise) < 0.5


def test_storage_order_does_not_affect_result(run):
    orientation = np.array([[2, -1], [0, 1], [1, -1]])
    image, mask = (image.as_reoriented(orientation) for image in (run.image, run.simulation.mask))
    result = fmri_tcca.denoise(image, mask=mask, tr=TR_S)
    assert result.sidecar["LocalNoise"] == run.result.sidecar["LocalNoise"]
    np.testing.assert_array_equal(get_data(nib.as_closest_canonical(result.cleaned)), get_data(run.result.cleaned))


# Combinations with options


def test_censored_and_outlier_volumes_handled(run):
    data = run.data.copy()
    data[..., OUTLIER_VOLUME] *= 0.3
    result = run.denoise(data, **make_censoring_options())
    assert result.sidecar["LocalNoise"]
    assert result.sidecar["CensoredVolumes"] == CENSORED_VOLUMES
    series = run.get_series(result)
    np.testing.assert_array_equal(series[:, OUTLIER_VOLUME], data[run.mask][:, OUTLIER_VOLUME])

    kept_volumes = np.setdiff1d(range(VOLUME_COUNT), [*CENSORED_VOLUMES, OUTLIER_VOLUME])
    expected = [np.interp(CENSORED_VOLUMES, kept_volumes, row[kept_volumes]) for row in series]
    np.testing.assert_allclose(series[:, CENSORED_VOLUMES], expected, atol=0.01)
    np.testing.assert_allclose((series - data[run.mask])[:, kept_volumes].mean(1), 0, atol=0.01)
    assert_same_image(fmri_tcca.apply(make_image(run.image, data), result), result)


def test_gaps_do_not_affect_other_voxels(run):
    has_gap = np.zeros(SHAPE, bool)
    has_gap[8:14, 8:14, 7] = True
    data = run.data.copy()
    data[has_gap, 80:] = 0
    result = run.denoise(data)
    assert result.sidecar["LocalNoise"]
    cleaned = get_data(result.cleaned)
    assert not cleaned[has_gap, 80:].any()
    np.testing.assert_allclose((cleaned - data)[has_gap, :80].mean(1), 0, atol=0.01)
    is_adjacent = ndimage.binary_dilation(has_gap) & ~has_gap
    assert (cleaned - get_data(run.result.cleaned))[is_adjacent].std() < 3  # The thermal noise is 10.


@pytest.mark.parametrize(
    ("options", "stopband"), [({"high_pass": 60}, np.s_[1:8]), ({"low_pass": 0.15}, np.s_[73:])], ids=["high", "low"]
)
def test_filtered_band_stays_empty(run, options, stopband):
    result = run.denoise(**options)
    assert result.sidecar["LocalNoise"]
    assert abs(fft.dct(run.get_series(result), norm="ortho")[:, stopband]).max() < 0.01


def test_filtered_noise_counted_once(run):
    """The low-pass filter removes part of the local noise, and that part uses no further degrees of freedom."""
    filtered_noise = run.denoise(low_pass=0.1).sidecar["LocalNoise"]
    assert filtered_noise["DegreesOfFreedom"] < 0.5 * run.result.sidecar["LocalNoise"]["DegreesOfFreedom"]


def test_global_signal_stays_removed(run):
    result = run.denoise(global_signal=True)
    assert result.sidecar["LocalNoise"]
    assert run.get_series(result).mean(0).std() < 0.2 * run.get_series(run.result).mean(0).std()


def test_confound_stays_removed(run):
    confound = run.cardiac_noise[:, :, 7].sum((0, 1)).astype(float)
    result = run.denoise(confounds=pd.DataFrame({"csf": confound}), confound_columns=["csf"])
    assert result.sidecar["LocalNoise"]
    assert correlate_columns(run.get_series(result).T, confound).max() < 1e-3


def test_task_response_is_not_local_noise(run):
    events = [(float(onset_s), 1.0) for onset_s in range(4, 236, 7)]
    response = np.ravel(run.denoise(events=events).sidecar["Regressors"]["task"])
    signal_map = np.zeros(SHAPE)
    signal_map[:, :, 7] = 6 * np.random.default_rng(1).standard_normal(SHAPE[:2])
    source = (signal_map * run.mask)[..., None] * (response - response.mean()) / response.std()

    def measure_retention(**options):
        baseline, injected = (run.denoise(data, events=events, **options) for data in (run.data, run.data + source))
        return run.measure_coefficient(get_data(injected.cleaned) - get_data(baseline.cleaned), source)

    assert measure_retention() > measure_retention(**KEEP_LOCAL) - 0.03


def test_thermal_denoising_follows_local_noise(run):
    result = run.denoise(thermal=True)
    assert result.sidecar["LocalNoise"] == run.result.sidecar["LocalNoise"]
    cleaned = get_data(result.cleaned)
    assert 0 < run.measure_coefficient(cleaned, run.cardiac_noise) < 0.5
    truth = get_data(run.simulation.truth)[run.mask]
    assert (
        detrend_series(cleaned[run.mask] - truth).var() < 0.8 * detrend_series(run.get_series(run.result) - truth).var()
    )
    assert_same_image(fmri_tcca.apply(run.image, result), result)


def test_concatenated_runs_have_separate_local_noise(run):
    result = run.denoise(np.concatenate([run.data, run.data], 3), run_starts=[0, VOLUME_COUNT])
    expected = run.result.sidecar["LocalNoise"]
    for key, factor in [("Slices", 2), ("Components", 2), ("DegreesOfFreedom", 2), ("VarianceShare", 1)]:
        assert result.sidecar["LocalNoise"][key] == pytest.approx(factor * expected[key], rel=0.02)
    np.testing.assert_allclose(run.get_series(result), np.tile(run.get_series(run.result), 2), atol=0.05)


def test_thread_count_does_not_affect_files(run):
    for thread_count in (1, 3):
        Path(str(thread_count)).mkdir()
        assert run.denoise(out=f"{thread_count}/out.nii", threads=thread_count).sidecar["LocalNoise"]
    assert read_directory(Path("1")) == read_directory(Path("3"))


def test_confounds_global_signal_excludes_local_noise(run):
    expected = (run.get_series(run.result) - run.get_series(run.result_with_noise)).mean(0)
    difference = run.result.confounds["global_signal"] - run.result_with_noise.confounds["global_signal"]
    assert expected.std() > 0.01
    assert (difference - expected).std() < 0.25 * expected.std()


# Stored results and edits


def test_apply_reproduces_local_noise(stored_result):
    result = fmri_tcca.apply("in.nii", "out")
    assert result.sidecar["LocalNoise"] == stored_result.sidecar["LocalNoise"] is not None
    assert_same_image(result, stored_result)


@pytest.mark.parametrize("class_name", ["local", "pulse"])
def test_keep_kinds_equal_in_apply_and_denoise(run, class_name):
    denoised = run.denoise(keep_kinds=[class_name])
    applied = fmri_tcca.apply(run.image, run.result, keep_kinds=[class_name])
    assert denoised.sidecar["LocalNoise"] is applied.sidecar["LocalNoise"] is None
    np.testing.assert_allclose(get_data(applied.cleaned), get_data(denoised.cleaned), atol=1e-3)
    assert_same_image(fmri_tcca.apply(run.image, denoised), denoised)
    assert_same_image(fmri_tcca.apply(run.image, run.result, edits=applied.edits), applied)


def test_keep_local_edit_persists_until_discarded(run, stored_result):
    original_files = read_directory(Path())
    run_cli("apply", "in.nii", "out", "out.nii", "--keep-kinds", "local", "--overwrite")
    assert json.loads(Path("out_edits.json").read_text())["KeepLocal"] is True
    np.testing.assert_array_equal(get_data(Path("out.nii")), get_data(run.result_with_noise.cleaned))

    edited_files = read_directory(Path())
    run_cli("apply", "in.nii", "out", "out.nii", "--overwrite")
    assert read_directory(Path()) == edited_files
    with pytest.raises(fmri_tcca.OutputError, match="discard_edits"):
        fmri_tcca.denoise("in.nii", "out.nii", mask=run.simulation.mask, components=20, overwrite=True)
    rerun_result = fmri_tcca.denoise("in.nii", "out.nii", mask=run.simulation.mask, overwrite=True)
    assert rerun_result.edits["KeepLocal"] is True
    assert_same_image(rerun_result, run.result_with_noise)

    run_cli("apply", "in.nii", "out", "out.nii", "--discard-edits", "--overwrite")
    assert read_directory(Path()) == original_files


def test_keep_local_edit_recovered_without_edit_record(run, stored_result):
    assert stored_result.sidecar["KeepLocal"] is False
    fmri_tcca.apply("in.nii", "out", "out.nii", keep_kinds=["local"], overwrite=True)
    Path("out_edits.json").unlink()
    result = fmri_tcca.apply("in.nii", "out")
    assert result.sidecar["KeepLocal"] is result.edits["KeepLocal"] is True
    assert_same_image(result, run.result_with_noise)


def test_manually_kept_component_stays(run):
    """The artefact differs between slices, so it would be local noise if the user had not kept its component."""
    time_course = detrend_series(np.sin(2 * np.pi * 0.21 * TR_S * np.arange(VOLUME_COUNT)))
    artefact = (8 * run.mask * np.random.default_rng(1).standard_normal(SHAPE))[..., None] * time_course
    data = (run.data + artefact).astype("f4")
    result = run.denoise(data)
    assert run.measure_coefficient(get_data(result.cleaned), artefact) < 0.2

    component_number = int(correlate_columns(result.mixing, time_course).argmax()) + 1
    edited_result = fmri_tcca.apply(make_image(run.image, data), result, keep=[component_number])
    assert edited_result.sidecar["LocalNoise"]
    assert run.measure_coefficient(get_data(edited_result.cleaned), artefact) > 0.9


def test_kept_spike_stays(run):
    spike = np.zeros_like(run.data)
    spike[:, :, 7, 60] = -0.15 * run.data[:, :, 7, 60]
    data = run.data + spike
    result = run.denoise(data)
    assert 60 in result.sidecar["SpikeVolumes"]
    applied_result = fmri_tcca.apply(make_image(run.image, data), result, keep_kinds=["spike"])
    for kept_result in (run.denoise(data, keep_kinds=["spike"]), applied_result):
        assert kept_result.sidecar["LocalNoise"]
        assert run.measure_coefficient(get_data(kept_result.cleaned), spike) > 0.9


def test_keeping_every_class_returns_input(run):
    result = run.denoise(keep_kinds=list(NOISE_REASONS), keep_trend=True)
    np.testing.assert_allclose(get_data(result.cleaned), run.data, atol=1e-3)


def test_apply_of_decompose_removes_no_local_noise(run):
    decomposition = fmri_tcca.decompose(run.image, mask=run.simulation.mask)
    result = fmri_tcca.apply(run.image, decomposition, noise=[1])
    assert result.sidecar["LocalNoise"] is None
    assert fmri_tcca.apply(run.image, result).sidecar["LocalNoise"] is None


def test_format_6_removes_no_local_noise(run, stored_result):
    """The stored runs in `tests/formats` may be too small to have local noise, so this result is converted."""
    sidecar = read_sidecar("out")
    del sidecar["LocalNoise"], sidecar["KeepLocal"]
    write_json(Path("out.json"), **sidecar | {"FormatVersion": 6})
    for _ in range(2):  # The second iteration reads the migrated files.
        result = fmri_tcca.apply("in.nii", "out", "out.nii", overwrite=True)
        assert result.sidecar["LocalNoise"] is None
        assert_same_image(result, run.result_with_noise)


def test_other_space_estimates_own_local_noise(run):
    def resample_series(data):
        """Return `data` on a finer grid within each slice."""
        return ndimage.zoom(data, (1.25, 1.25, 1, 1), order=1)

    image = make_image(run.image, resample_series(run.data))
    cardiac_noise = detrend_series(resample_series(run.cardiac_noise))
    result, kept_result = (
        fmri_tcca.apply(image, run.result, other_space=True, **options) for options in ({}, KEEP_LOCAL)
    )
    assert result.sidecar["LocalNoise"]
    assert kept_result.sidecar["LocalNoise"] is None
    removed = get_data(kept_result.cleaned) - get_data(result.cleaned)
    assert (removed * cardiac_noise).sum() > 0.15 * (cardiac_noise**2).sum()


def test_bids_propagates_keep_local_edit(run):
    write_json(Path("data/dataset_description.json"), Name="Preprocessed", DatasetType="derivative")
    prefixes = [f"sub-01/func/sub-01_task-rest_space-{space}" for space in ("T1w", "MNI152NLin2009cAsym")]
    for prefix, data in zip(prefixes, (run.data, run.data[::-1])):
        save_image(make_image(run.image, data), Path(f"data/{prefix}_desc-preproc_bold.nii"))
        write_json(Path(f"data/{prefix}_desc-preproc_bold.json"), RepetitionTime=TR_S)
    stems = [f"out/{prefix}_desc-tcca_bold" for prefix in prefixes]

    def run_study(*options):
        """Process the dataset, and return whether each space has local noise removed."""
        run_cli("bids", "data", "out", "participant", *options)
        return [read_sidecar(stem)["LocalNoise"] is not None for stem in stems]

    assert run_study() == [True, True]
    run_cli("group", "out")
    assert any("between each slice and its neighbours" in path.read_text() for path in Path("out").glob("*.html"))

    (output_path,) = Path().glob(f"{stems[1]}.nii*")
    edit_options = ["--keep-kinds", "local", "--overwrite"]
    run_cli("apply", f"data/{prefixes[1]}_desc-preproc_bold.nii", stems[1], output_path, *edit_options)
    assert run_study() == [False, False]
    assert run_study("--overwrite") == [False, False]
    assert run_study("--discard-edits") == [True, True]


# Accounting


def test_sidecar_describes_local_noise(run):
    sidecar = run.result.sidecar
    local_noise = sidecar["LocalNoise"]
    removed = get_data(run.result_with_noise.cleaned) - get_data(run.result.cleaned)
    is_changed = abs(removed).max((0, 1, 3)) > 0.01
    ranks = [np.linalg.matrix_rank(removed[:, :, index].reshape(-1, VOLUME_COUNT), 0.05) for index in range(SHAPE[2])]
    assert local_noise["Orientation"] == "axial"
    assert local_noise["Slices"] == is_changed.sum()
    assert local_noise["Components"] == sum(ranks)
    variance_fractions = removed[run.mask].var(1) / run.data[run.mask].var(1)
    assert local_noise["VarianceShare"] == pytest.approx(variance_fractions.mean(), rel=0.1)

    assert local_noise["DegreesOfFreedom"] > 0
    for key, sign in [("DegreesOfFreedomRemoved", 1), ("DegreesOfFreedomLeft", -1)]:
        difference = sidecar[key] - run.result_with_noise.sidecar[key]
        assert difference == pytest.approx(sign * local_noise["DegreesOfFreedom"], abs=0.02)


def test_summary_and_report_describe_local_noise(run):
    save_image(make_image(run.image, run.data), Path("in.nii"))
    output = run_cli("denoise", "in.nii", "out.nii", "--report")
    local_noise = read_sidecar("out")["LocalNoise"]
    assert re.search(f"Local noise +{local_noise['Components']} components in {local_noise['Slices']} axial", output)
    report = Path("out_report.html").read_text()
    percentage, count = re.search(r"such as vessel pulsation</th><td>(\d+)%</td><td>(.*?)<", report).groups()
    assert int(percentage) == pytest.approx(100 * local_noise["VarianceShare"], abs=2)
    assert float(count) == pytest.approx(local_noise["DegreesOfFreedom"], abs=0.06)
    assert f"subtracted ({local_noise['Components']} components in {local_noise['Slices']} slices)" in report

    output = run_cli("denoise", "in.nii", "kept.nii", "--report", "--keep-kinds", "local")
    assert "Local noise" not in output
    report = Path("kept_report.html").read_text()
    assert "vessel pulsation" not in report
    assert "removal of slice-specific noise was disabled" in report
