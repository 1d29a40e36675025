"""Tests of cleaning a run with a stored decomposition."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    detrend_series,
    get_data,
    make_image,
    make_motion_columns,
    run_cli,
    save_image,
    write_events,
    write_table,
)
from scipy import ndimage

import fmri_tcca


@pytest.fixture
def stored_result(bold_path):
    """The result of `denoise`, written to the stem "out"."""
    return fmri_tcca.denoise(bold_path, "out.nii.gz")


def read_noise_components(sidecar_path):
    return json.loads(Path(sidecar_path).read_text())["NoiseComponents"]


def resample_image(image):
    return make_image(image, ndimage.zoom(get_data(image), (0.8, 0.9, 0.85, 1), order=1))


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--thermal",
        "--method spatial --dummy-scans 2 --high-pass 60 --tr 2.2",
        "--confounds confounds.tsv --confound-columns rot_* --events events.tsv",
    ],
)
def test_apply_reproduces_denoise_bytes(bold_path, small_simulation, options):
    """The input tables are deleted first, because `apply` must need only the stored result."""
    confounds_path = write_table(Path("confounds.tsv"), make_motion_columns(small_simulation.motion))
    events_path = write_events(Path("events.tsv"), small_simulation.events)
    run_cli("denoise", bold_path, "out.nii.gz", *options.split())
    confounds_path.unlink()
    events_path.unlink()

    run_cli("apply", bold_path, "out", "applied.nii.gz")
    assert Path("applied.nii.gz").read_bytes() == Path("out.nii.gz").read_bytes()


def test_keeping_all_components_returns_input(bold_path, stored_result):
    result = fmri_tcca.apply(bold_path, "out", keep=stored_result.metrics["component"], keep_kinds=["local"])
    mask = get_data(stored_result.mask) > 0
    np.testing.assert_allclose(get_data(result.cleaned)[mask], get_data(bold_path)[mask], atol=2e-3)


def test_apply_writes_to_decompose_stem(bold_path):
    run_cli("decompose", bold_path, "out", "--method", "ica")
    run_cli("apply", bold_path, "out", "out.nii.gz", "--noise", "1-3")
    assert {1, 2, 3} <= set(read_noise_components("out.json"))

    run_cli("apply", bold_path, "out", "applied.nii.gz", "--noise", "1,2", "--noise", "3")
    assert Path("applied.nii.gz").read_bytes() == Path("out.nii.gz").read_bytes()


def test_apply_identifies_run_by_values(bold_path, small_simulation, stored_result):
    """A cleaned or truncated run is rejected, but another data type or compression is accepted."""
    truncated_path = save_image(small_simulation.bold.slicer[..., 1:], Path("truncated.nii"))
    for image_path in (stored_result.files["cleaned"], truncated_path):
        assert "fitted to a different run" in run_cli("apply", image_path, "out", "rejected.nii.gz", status=3)
    assert not list(Path().glob("*rejected*"))

    float64_image = make_image(small_simulation.bold, get_data(bold_path).astype(float))
    result = fmri_tcca.apply(save_image(float64_image, Path("float64.nii")), "out")
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(stored_result.cleaned))


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "expected_message"),
    [
        ("out_metrics.tsv", "signal", "sgnal", "must be signal or noise; got 'sgnal'"),
        ("out_metrics.tsv", "\n2\t", "\n1\t", "exactly once"),
        ("out_mixing.tsv", "\t0.", "\t1.", "does not match the checksum"),
        ("out.json", '"FormatVersion": ', '"FormatVersion": 9', "the latest supported format is"),
        ("out.json", '"Settings"', '"Renamed"', "stored components"),
    ],
)
def test_apply_rejects_corrupt_files(bold_path, stored_result, file_name, old_text, new_text, expected_message):
    path = Path(file_name)
    path.write_text(path.read_text().replace(old_text, new_text, 1))
    assert expected_message in run_cli("apply", bold_path, "out", "applied.nii.gz", status=3)


def test_in_place_edits_accumulate_consistently(bold_path):
    """After two updates of one stem, the image, the sidecar, the metrics table and the report have both edits."""
    automatic_result = fmri_tcca.denoise(bold_path, "out.nii.gz", report=True)
    automatic_metrics = automatic_result.metrics
    signal_number = automatic_metrics["label"].index("signal") + 1
    noise_number = automatic_result.sidecar["NoiseComponents"][0]
    arguments = ("apply", bold_path, "out", "out.nii.gz")
    assert "--overwrite" in run_cli(*arguments, "--noise", signal_number, status=4)
    run_cli(*arguments, "--noise", signal_number, "--overwrite")
    run_cli(*arguments, "--keep", noise_number, "--overwrite")

    expected = fmri_tcca.apply(bold_path, automatic_result, noise=[signal_number], keep=[noise_number])
    expected_noise_numbers = expected.sidecar["NoiseComponents"]
    np.testing.assert_array_equal(get_data(Path("out.nii.gz")), get_data(expected.cleaned))
    assert read_noise_components("out.json") == expected_noise_numbers
    table = pd.read_csv("out_metrics.tsv", sep="\t")
    assert table["component"][table["label"] == "noise"].tolist() == expected_noise_numbers
    assert table["automatic_label"].tolist() == automatic_metrics["label"]
    assert table["automatic_reason"].tolist() == automatic_metrics["reason"]
    assert "classification of 2 components was changed manually" in Path("out_report.html").read_text()

    reverted_result = fmri_tcca.apply(bold_path, "out", keep=[signal_number])
    assert reverted_result.metrics["reason"][signal_number - 1] == automatic_metrics["reason"][signal_number - 1]


def test_other_space_cleans_only_same_acquisition(large_simulation, large_result):
    resampled_image = resample_image(large_simulation.bold)
    result = fmri_tcca.apply(resampled_image, large_result, other_space=True)
    assert result.metrics["weight"] == large_result.metrics["weight"]
    assert result.sidecar["FittedTo"]

    truth_data = get_data(resample_image(large_simulation.truth))
    mask = truth_data.any(3)
    truth = truth_data[mask]
    input_series = detrend_series(get_data(resampled_image)[mask])
    cleaned_series = detrend_series(get_data(result.cleaned)[mask])
    assert (cleaned_series * truth).sum() > 0.9 * (input_series * truth).sum()
    detrended_truth = detrend_series(truth)
    assert (cleaned_series - detrended_truth).var() < 0.8 * (input_series - detrended_truth).var()

    with pytest.raises(fmri_tcca.InputError, match="give `other_space`"):
        fmri_tcca.apply(resampled_image, large_result)
    other_acquisition = fmri_tcca.simulate(seed=8, shape=(32, 38, 28), volumes=150)  # It has the same task.
    with pytest.raises(fmri_tcca.InputError, match="do not explain it"):
        fmri_tcca.apply(other_acquisition.bold, large_result, other_space=True)
