"""Tests of merging manual edits from options, metrics tables and label files into the edit record."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_image, make_motion_columns, read_directory, run_cli, save_image, write_table

import fmri_tcca
from fmri_tcca.io.tables.labels import read_labels
from fmri_tcca.method.classification import definitions

OUTPUT_DIRECTORY = Path("out")
EDIT_RECORD_PATH = OUTPUT_DIRECTORY / "a_edits.json"
METRICS_PATH = OUTPUT_DIRECTORY / "a_metrics.tsv"


@pytest.fixture
def fixlabels():
    """The module of fslpy that reads and writes label files."""
    return pytest.importorskip("fsl.data.fixlabels")


@pytest.fixture
def automatic_result(large_simulation, tmp_path, monkeypatch):
    """An unedited result in `OUTPUT_DIRECTORY`, with confounds, a report and one excluded voxel."""
    monkeypatch.chdir(tmp_path)
    data = get_data(large_simulation.bold)
    csf_signal = data[14:18, 17:21, 13:15].mean((0, 1, 2))
    confounds = make_motion_columns(large_simulation.motion) | {"csf": csf_signal}
    confounds_path = write_table(Path("confounds.tsv"), confounds)
    data[16, 19, 14] = np.nan
    image_path = save_image(make_image(large_simulation.bold, data), Path("run.nii"))
    return fmri_tcca.denoise(image_path, "out/a.nii.gz", confounds=confounds_path, report=True)


def read_weights():
    return json.loads((OUTPUT_DIRECTORY / "a.json").read_text())["Weights"]


def apply_in_place(*options):
    """Update the files of `automatic_result` by running `apply` with `options`."""
    run_cli("apply", "run.nii", "out/a", "out/a.nii.gz", "--overwrite", *options)


def test_edit_sources_give_identical_images(bold_path, fixlabels):
    """The sources are the options, a FIX label file, an ICA-AROMA list, and a table saved by a spreadsheet."""
    stored_result = fmri_tcca.denoise(bold_path, "out.nii.gz")
    labels = stored_result.metrics["label"]
    signal_number = labels.index("signal") + 1
    spike_number = stored_result.metrics["reason"].index("spike") + 1
    noise_numbers = sorted({*stored_result.sidecar["NoiseComponents"], signal_number} - {spike_number})

    expected = fmri_tcca.apply(bold_path, "out", noise=[signal_number], keep=str(spike_number))
    expected_data = get_data(expected.cleaned)
    assert expected.sidecar["NoiseComponents"] == noise_numbers
    assert expected.metrics["reason"][signal_number - 1] == "set by hand"
    assert abs(expected_data - get_data(stored_result.cleaned)).max() > 1

    fix_labels = [["Movement" if index + 1 in noise_numbers else "Signal"] for index in range(len(labels))]
    fixlabels.saveLabelFile(fix_labels, "fix.txt", ".")
    Path("aroma.txt").write_text(",".join(map(str, noise_numbers)))
    for file_name in ("fix.txt", "aroma.txt"):
        result = fmri_tcca.apply(bold_path, "out", labels=file_name)
        np.testing.assert_array_equal(get_data(result.cleaned), expected_data)

    metrics_path = Path("out_metrics.tsv")
    header, *rows = (line.split("\t") for line in metrics_path.read_text().splitlines())
    rows[signal_number - 1][1] = "Noise"
    rows[spike_number - 1][1] = "SIGNAL "
    csv_lines = [",".join(row) for row in [header, *reversed(rows)]]
    metrics_path.write_text("\r\n".join(csv_lines), "utf-8-sig")
    np.testing.assert_array_equal(get_data(fmri_tcca.apply(bold_path, "out").cleaned), expected_data)


@pytest.mark.parametrize("options", ["--noise 0", "--noise 999", "--keep x", "--noise 2 --keep 1-3"])
def test_invalid_component_list_is_rejected(bold_path, options):
    fmri_tcca.denoise(bold_path, "out.nii.gz")
    flag, *other_arguments = options.split()
    assert flag in run_cli("apply", bold_path, "out", "applied.nii.gz", flag, *other_arguments, status=3)


def test_edits_are_idempotent_and_reversible(automatic_result):
    automatic_files = read_directory(OUTPUT_DIRECTORY)
    Path("confounds.tsv").unlink()
    apply_in_place()
    assert read_directory(OUTPUT_DIRECTORY) == automatic_files

    edit_record = json.dumps(automatic_result.edits | {"Weights": {"1": 0.5, "40": 1}})
    apply_in_place("--edits", edit_record)
    edited_files = read_directory(OUTPUT_DIRECTORY)
    weights = read_weights()
    assert weights[0] == 0.5
    assert weights[39] == 1
    assert edited_files[Path("a_confounds.tsv")] != automatic_files[Path("a_confounds.tsv")]

    for repeat_options in ([], ["--edits", edit_record], ["--edits", EDIT_RECORD_PATH]):
        apply_in_place(*repeat_options)
        assert read_directory(OUTPUT_DIRECTORY) == edited_files

    for undo_options in (["--edits", json.dumps(automatic_result.edits)], ["--edits", "{}"], ["--discard-edits"]):
        apply_in_place("--noise", "2,3")
        apply_in_place(*undo_options)
        assert read_directory(OUTPUT_DIRECTORY) == automatic_files


def test_reverted_label_restores_automatic_weight(request, monkeypatch):
    monkeypatch.setattr(definitions, "RAMP_HALF_WIDTH", 0.9)  # With wide ramps, some weight is between 0 and 1.
    automatic_result = request.getfixturevalue("automatic_result")
    automatic_weights = read_weights()
    partial_index = next(index for index, weight in enumerate(automatic_weights) if 0 < weight < 1)
    Path("labels.txt").write_text(str(automatic_result.sidecar["NoiseComponents"]))
    for edit_source in ("metrics table", "label file"):
        apply_in_place("--keep", partial_index + 1)
        if edit_source == "metrics table":
            table = pd.read_csv(METRICS_PATH, sep="\t")
            table.loc[partial_index, "label"] = "noise"
            table.to_csv(METRICS_PATH, sep="\t", index=False)
            apply_in_place()
        else:
            apply_in_place("--labels", "labels.txt")
        assert read_weights() == automatic_weights
        assert json.loads(EDIT_RECORD_PATH.read_text())["Weights"] == {}


def test_modified_record_merges_with_options(automatic_result):
    EDIT_RECORD_PATH.write_text(json.dumps(automatic_result.edits | {"Weights": {"2": 0.25}}))
    apply_in_place("--noise", 3)
    assert read_weights()[1:3] == [0.25, 1]


@pytest.mark.parametrize(
    ("invalid_fields", "expected_message"),
    [
        ({"Fit": "00000000"}, "another run or fit"),
        ({"Weights": {"999": 1}}, "component 999"),
        ({"Weights": {"0": 1}}, "from 1.*got component 0"),
        ({"Weights": {"1": 2}}, "from 0 to 1.*with weight 2"),
        ({"Weights": [1, 2]}, "not an edit record"),
    ],
)
def test_invalid_edit_record_is_rejected(small_simulation, small_result, invalid_fields, expected_message):
    with pytest.raises(fmri_tcca.InputError, match=expected_message):
        fmri_tcca.apply(small_simulation.bold, small_result, edits=small_result.edits | invalid_fields)


def test_labels_of_other_fit_are_rejected(bold_path):
    component_count = fmri_tcca.denoise(bold_path, "a.nii", melodic="a.ica").mixing.shape[1]
    assert fmri_tcca.denoise(bold_path, "b.nii", method="spatial").mixing.shape[1] == component_count
    label_text = Path("a.ica/labels.txt").read_text()
    Path("fsleyes.txt").write_text(label_text.replace(".", str(Path("a.ica").absolute()), 1))
    Path("short.txt").write_text("missing.ica\n1, Signal, False\n2, Movement, True\n[2]")

    expected_messages = {
        "a.ica/labels.txt": "labels of another run or fit",
        "fsleyes.txt": "labels of another run or fit",
        "short.txt": f"labels of 2 components; expected {component_count}",
    }
    for label_path, expected_message in expected_messages.items():
        assert expected_message in run_cli("apply", bold_path, "b", "c.nii", "--labels", label_path, status=3)
    run_cli("apply", bold_path, "a", "c.nii", "--labels", "fsleyes.txt")


@pytest.mark.parametrize(
    "text",
    [
        "a.ica\n[2, 5]",
        "2, 5",
        "a.ica\n1, Signal, False\n2, Movement, True\n5, Cardiac, Respiratory\n[2, 5]",
        "a.ica\n1, Signal, False, 0.9\n2, Movement, True, 0.1\n3, Unknown, False, 0.5\n5, MRI, True, 0\n[2, 5]",
    ],
)
def test_label_file_parsing_matches_fslpy(tmp_path, text, fixlabels):
    label_path = tmp_path / "labels.txt"
    label_path.write_text(text)
    _, _, expected_numbers = fixlabels.loadLabelFile(str(label_path), returnIndices=True)
    is_noise = read_labels(label_path, component_count=9)
    assert (np.flatnonzero(is_noise) + 1).tolist() == expected_numbers
