"""Removal of the noise that is locked to recorded cardiac and respiratory phases."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import get_data, make_image, read_directory, run_cli, save_image, write_json, write_table
from physiological_data import add_phase_locked_noise, draw_traces, write_recording, write_traces

import fmri_tcca

VOLUME_COUNT = 120
CARDIAC_CLASSES = ["fast", "rough", "stripes", "pulse"]  # Keeping them leaves cardiac noise for RETROICOR.
TRACES = draw_traces(2 * VOLUME_COUNT)


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=3, shape=(20, 24, 14), volumes=VOLUME_COUNT)


@pytest.fixture
def noise(simulation, tmp_path, monkeypatch):
    """The cardiac noise in `bold.nii`, which is written to the working directory with `physio.tsv.gz`."""
    monkeypatch.chdir(tmp_path)
    image, noise, slice_times_s = add_phase_locked_noise(simulation, TRACES["cardiac"])
    save_image(image, Path("bold.nii"))
    write_json(Path("bold.json"), SliceTiming=slice_times_s)
    write_traces(Path("physio.tsv.gz"), TRACES)
    return noise


def measure_remaining_fraction(result, pattern):
    cleaned = get_data(result.cleaned)
    centred = pattern - pattern.mean(3, keepdims=True)
    return (cleaned * centred).sum(dtype=float) / (centred**2).sum(dtype=float)


@pytest.mark.parametrize("has_slice_times", [True, False])
def test_noise_removed_and_signal_retained(simulation, noise, has_slice_times):
    if not has_slice_times:
        Path("bold.json").unlink()
    plain = fmri_tcca.denoise("bold.nii", keep_kinds=CARDIAC_CLASSES)
    result = fmri_tcca.denoise("bold.nii", physio="physio.tsv.gz", keep_kinds=CARDIAC_CLASSES)
    assert measure_remaining_fraction(plain, noise) > 0.6
    assert abs(measure_remaining_fraction(result, noise)) < 0.2
    truth = get_data(simulation.truth)
    assert measure_remaining_fraction(result, truth) > 0.97 * measure_remaining_fraction(plain, truth)
    assert result.metrics["weight"] == plain.metrics["weight"]

    summary = result.sidecar["PhysiologicalNoise"]
    assert (summary["Recordings"], summary["SliceTiming"]) == (["cardiac", "respiratory"], has_slice_times)
    assert 0.5 < summary["DegreesOfFreedom"] < 4
    added_count = result.sidecar["DegreesOfFreedomRemoved"] - plain.sidecar["DegreesOfFreedomRemoved"]
    assert added_count == pytest.approx(summary["DegreesOfFreedom"], abs=0.02)


def test_noise_within_slices_not_subtracted_twice(simulation, noise):
    image, strong_noise, _ = add_phase_locked_noise(simulation, TRACES["cardiac"], amplitude=25)
    save_image(image, Path("bold.nii"))
    result = fmri_tcca.denoise("bold.nii", physio="physio.tsv.gz", components=1, keep_kinds="rough")
    assert result.sidecar["LocalNoise"]["VarianceShare"] > 0.05
    assert abs(measure_remaining_fraction(result, strong_noise)) < 0.05


def test_unrelated_recording_costs_few_degrees_of_freedom(noise):
    write_traces(Path("other.tsv.gz"), draw_traces(2 * VOLUME_COUNT, seed=5))
    assert fmri_tcca.denoise("bold.nii", physio="other.tsv.gz").sidecar["PhysiologicalNoise"]["DegreesOfFreedom"] < 0.5


def test_separate_files_equal_one_file(noise):
    paths = [write_traces(Path(f"{name}.tsv.gz"), {name: trace}) for name, trace in TRACES.items()]
    run_cli("denoise", "bold.nii", "separate.nii", "--physio", paths[1], "--physio", paths[0])
    assert "cardiac and respiratory phase" in run_cli("denoise", "bold.nii", "one.nii", "--physio", "physio.tsv.gz")
    assert Path("separate.nii").read_bytes() == Path("one.nii").read_bytes()


@pytest.mark.parametrize(
    "options", [{}, {"dummy_scans": 3, "run_starts": [0, 60], "global_signal": True, "high_pass": 100, "low_pass": 0.2}]
)
def test_apply_repeats_removal_without_recording(noise, options):
    values = TRACES["cardiac"].values.copy()
    values[2000:2500] = np.nan
    write_recording(Path("physio.tsv.gz"), {"cardiac": values})
    fmri_tcca.denoise("bold.nii", "out/a.nii", physio="physio.tsv.gz", **options)
    json.loads(Path("out/a.json").read_text(), parse_constant=pytest.fail)
    expected_files = read_directory(Path("out"))
    Path("physio.tsv.gz").unlink()
    fmri_tcca.apply("bold.nii", "out/a", "out/a.nii", overwrite=True)
    assert read_directory(Path("out")) == expected_files


def test_slow_regressors_removed_only_by_name(noise):
    confounds = np.random.default_rng(0).standard_normal((VOLUME_COUNT, 1))
    default = fmri_tcca.denoise("bold.nii", physio="physio.tsv.gz", confounds=confounds)
    named = fmri_tcca.denoise("bold.nii", physio="physio.tsv.gz", confound_columns="heart_rate")
    assert np.shape(default.sidecar["Regressors"]["confounds"]) == (VOLUME_COUNT, 1)
    assert "respiration_volume" in default.confounds

    def measure_correlation(result):
        series = get_data(result.cleaned)[get_data(result.mask) > 0][::20]
        return abs(np.corrcoef(np.ravel(result.sidecar["Regressors"]["heart_rate"]), series)[0, 1:]).mean()

    assert measure_correlation(default) > 0.04
    assert measure_correlation(named) < 0.001


def test_duplicate_column_rejected(noise):
    write_table(Path("confounds.tsv"), {"heart_rate": range(VOLUME_COUNT)})
    with pytest.raises(fmri_tcca.InputError, match="'heart_rate', which `physio` also writes"):
        fmri_tcca.denoise("bold.nii", physio="physio.tsv.gz", confounds="confounds.tsv")


def test_metric_identifies_respiratory_component(simulation, noise):
    trace = TRACES["respiratory"]
    time_course = np.cos(np.interp(2 * np.arange(VOLUME_COUNT) + 1, trace.times_s, trace.phases))
    data = get_data(simulation.bold)
    result = fmri_tcca.denoise(make_image(simulation.bold, data * (1 + 0.01 * time_course)), physio="physio.tsv.gz")
    index = abs(time_course @ result.mixing).argmax()
    assert result.metrics["respiratory_fit"][index] > 0.7
    assert result.metrics["cardiac_fit"][index] < 0.2
    assert np.nanmedian(result.metrics["respiratory_fit"]) < 0.1
