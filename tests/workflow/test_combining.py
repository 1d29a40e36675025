"""`combine`: the T2* fit, missing values, metadata, output ownership and memory."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import get_data, make_image, read_directory, run_cli, save_image, write_json

import fmri_tcca
from fmri_tcca.workflow import limits

ECHO_TIMES_S = [0.014, 0.033, 0.052]
ECHO_PATHS = [Path(f"data/sub-1/func/sub-1_task-rest_echo-0{number}_bold.nii") for number in (1, 2, 3)]
TIMING_FIELDS = {"RepetitionTime", "VolumeTiming", "FrameAcquisitionDuration"}


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=2, shape=(16, 18, 14), volumes=80, echo_times=ECHO_TIMES_S)


@pytest.fixture
def bids_dataset(simulation, tmp_path, monkeypatch):
    """A BIDS dataset whose only sidecars are in its root directory."""
    monkeypatch.chdir(tmp_path)
    write_json(Path("data/dataset_description.json"), Name="test")
    for number, (echo, time_s, path) in enumerate(zip(simulation.echoes, ECHO_TIMES_S, ECHO_PATHS), 1):
        save_image(echo, path)
        write_json(Path(f"data/task-rest_echo-{number}_bold.json"), EchoTime=time_s, RepetitionTime=2, TaskName="rest")


def combine_and_read_sidecar():
    run_cli("combine", *ECHO_PATHS, "combined.nii")
    return json.loads(Path("combined.json").read_text())


def test_t2_star_fit_excludes_dropout_echoes(simulation):
    """From x = 9, T2* is so short that only the first echo is above the noise floor."""
    rng = np.random.default_rng(0)
    shape = (12, 12, 12, 60)
    echo_times_s = [0.013, 0.031, 0.049]
    true_t2_star_s = np.repeat([0.05, 0.03, 0.009, 0.004], 3)[:, None, None, None]
    s0 = 2000 * (1 + 0.01 * rng.standard_normal(shape))
    complex_noise = 10 * rng.standard_normal((3, 2, *shape))
    echo_arrays = [
        np.hypot(s0 * np.exp(-time_s / true_t2_star_s) + real_noise, imaginary_noise)
        for time_s, (real_noise, imaginary_noise) in zip(echo_times_s, complex_noise)
    ]
    echo_arrays[2][6:, 0, 0] = np.nan
    echoes = [make_image(simulation.bold, array) for array in echo_arrays]

    combined = fmri_tcca.combine(echoes, echo_times=echo_times_s)

    t2_star_s = get_data(combined.t2_star)
    np.testing.assert_allclose(np.median(t2_star_s[:9], (1, 2)), true_t2_star_s[:9].ravel(), rtol=0.03)
    assert t2_star_s[9:].max() < 0.012
    bold = get_data(combined.bold)
    expected_weights = np.array(echo_times_s) * np.exp(-np.array(echo_times_s) / 0.05)
    np.testing.assert_allclose(bold[0], np.average(echo_arrays, axis=0, weights=expected_weights)[0], rtol=0.01)
    np.testing.assert_allclose(bold[9:], echo_arrays[0][9:], rtol=1e-6)
    assert np.isfinite(bold).all()


@pytest.mark.parametrize("fill_value", [0, np.nan, np.inf, 7])
def test_missing_volume_estimated_from_other_echoes(simulation, fill_value):
    echo_arrays = [get_data(echo) for echo in simulation.echoes]
    echo_arrays[1][..., 40] = fill_value
    echoes = [make_image(simulation.bold, array) for array in echo_arrays]

    bold = get_data(fmri_tcca.combine(echoes, echo_times=ECHO_TIMES_S).bold)

    brain_mask = get_data(simulation.mask) > 0
    relative_errors = bold[brain_mask] / get_data(simulation.bold)[brain_mask] - 1
    assert np.isfinite(bold).all()
    assert abs(np.median(relative_errors[:, 40])) < 0.003
    assert np.median(abs(relative_errors[:, 40])) < 0.015
    assert np.median(abs(relative_errors)) < 0.003


def test_metadata_inherited_within_dataset(bids_dataset):
    write_json(Path("data/task-other_echo-1_bold.json"), EchoTime=0.02)
    write_json(Path("data/sub-1/sub-1_bold.json"), TaskName="subject level")
    sidecar = combine_and_read_sidecar()
    assert sidecar["CombinedEchoTimes"] == ECHO_TIMES_S
    assert sidecar["RepetitionTime"] == 2
    assert sidecar["TaskName"] == "subject level"
    assert fmri_tcca.denoise("combined.nii", echoes=ECHO_PATHS).sidecar["EchoTimes"] == ECHO_TIMES_S


def test_ambiguous_inheritance_rejected(bids_dataset):
    write_json(Path("data/sub-1_echo-1_bold.json"), EchoTime=0.02)
    assert "matches both" in run_cli("combine", *ECHO_PATHS, "combined.nii", status=3)


def test_metadata_not_inherited_outside_dataset(bids_dataset):
    Path("data/dataset_description.json").unlink()
    message = run_cli("combine", *ECHO_PATHS, "combined.nii", status=3)
    assert "no EchoTime" in message
    assert "--echo-times" not in message


@pytest.mark.parametrize(
    ("input_fields", "expected_fields"),
    [
        ({}, {"RepetitionTime"}),
        ({"VolumeTiming": list(range(0, 160, 2))}, {"VolumeTiming", "FrameAcquisitionDuration"}),
    ],
)
def test_mutually_exclusive_timing_fields_omitted(bids_dataset, input_fields, expected_fields):
    write_json(ECHO_PATHS[0].with_suffix(".json"), FrameAcquisitionDuration=1.5, **input_fields)
    assert combine_and_read_sidecar().keys() & TIMING_FIELDS == expected_fields


@pytest.mark.parametrize("output_name", ["denoised.nii", "denoised.nii.gz", "combined.nii.gz"])
def test_overwrite_preserves_other_results(bids_dataset, output_name):
    run_cli("combine", *ECHO_PATHS, "combined.nii")
    run_cli("denoise", "combined.nii", "denoised.nii.gz")
    expected_files = read_directory(Path())
    run_cli("combine", *ECHO_PATHS, output_name, "--overwrite", status=4)
    run_cli("combine", *ECHO_PATHS, "combined.nii", "--overwrite")
    assert read_directory(Path()) == expected_files


def test_denoising_fields_omitted_from_sidecar(bids_dataset):
    """A combination of denoised echoes must not be mistaken for a stored result, so it remains replaceable."""
    for index, path in enumerate(ECHO_PATHS):
        run_cli("denoise", path, f"{index}.nii")
    for _ in range(2):
        run_cli("combine", "0.nii", "1.nii", "2.nii", "combined.nii", "--echo-times", *ECHO_TIMES_S, "--overwrite")
    assert "MixingChecksum" not in json.loads(Path("combined.json").read_text())


def test_insufficient_memory_rejected_before_writing(bids_dataset, monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: limits.BASE_BYTES)
    assert "GiB of memory" in run_cli("combine", *ECHO_PATHS, "combined.nii", status=5)
    assert not list(Path().glob("*combined*"))
