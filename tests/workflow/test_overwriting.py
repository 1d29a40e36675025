"""Tests that no command erases manual edits unless `discard_edits` is set."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_motion_columns, read_directory, run_cli, save_image, write_table

import fmri_tcca

OUTPUT_DIRECTORY = Path("out")
OUTPUT_STEM = OUTPUT_DIRECTORY / "a"
OUTPUT_PATH = OUTPUT_DIRECTORY / "a.nii.gz"
SIDECAR_PATH = OUTPUT_DIRECTORY / "a.json"
METRICS_PATH = OUTPUT_DIRECTORY / "a_metrics.tsv"
EDIT_RECORD_PATH = OUTPUT_DIRECTORY / "a_edits.json"


def read_weights(stem=OUTPUT_STEM):
    return json.loads(Path(f"{stem}.json").read_text())["Weights"]


def update_json(path, **fields):
    """Set `fields` in the JSON file at `path`."""
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def update_metrics_table():
    """Set the weight of component 2 to 0.25 in the metrics table, without applying it."""
    table = pd.read_csv(METRICS_PATH, sep="\t", dtype={"weight": float})
    table.loc[1, "weight"] = 0.25
    table.to_csv(METRICS_PATH, sep="\t", index=False)


def update_edit_record():
    """Set the weight of component 2 to 0.25 in the edit record, without applying it."""
    update_json(EDIT_RECORD_PATH, Weights={"2": 0.25})


def apply_edit():
    """Set the weight of component 2 to 0.25, and apply it."""
    update_edit_record()
    run_cli("apply", "in.nii.gz", OUTPUT_STEM, OUTPUT_PATH, "--overwrite")


EDIT_FUNCTIONS = [update_metrics_table, update_edit_record, apply_edit]


@pytest.fixture
def unedited_files(bold_path):
    """The content of an unedited result in `OUTPUT_DIRECTORY`."""
    run_cli("denoise", bold_path, OUTPUT_PATH)
    return read_directory(OUTPUT_DIRECTORY)


@pytest.mark.parametrize("make_edit", EDIT_FUNCTIONS)
def test_denoise_preserves_same_fit_edits(bold_path, unedited_files, make_edit):
    make_edit()
    shutil.copytree(OUTPUT_DIRECTORY, "expected")
    run_cli("apply", bold_path, "expected/a", "expected/a.nii.gz", "--overwrite")

    run_cli("denoise", bold_path, OUTPUT_PATH, "--overwrite")
    assert read_weights()[1] == 0.25
    assert read_directory(OUTPUT_DIRECTORY) == read_directory(Path("expected"))

    run_cli("denoise", bold_path, OUTPUT_PATH, "--overwrite", "--discard-edits")
    assert read_directory(OUTPUT_DIRECTORY) == unedited_files


def test_refiltering_preserves_edits_without_outputs(bold_path, unedited_files):
    """A filter does not change the fit, and a workflow manager may delete outputs before a rerun."""
    apply_edit()
    OUTPUT_PATH.unlink()
    METRICS_PATH.unlink()
    result = fmri_tcca.denoise(bold_path, OUTPUT_PATH, overwrite=True, low_pass=0.1)
    assert result.edits["Weights"] == {"2": 0.25}

    unedited_result = fmri_tcca.denoise(bold_path, low_pass=0.1)
    expected = fmri_tcca.apply(bold_path, unedited_result, edits=result.edits)
    np.testing.assert_array_equal(get_data(result.cleaned), get_data(expected.cleaned))


@pytest.mark.parametrize("make_edit", EDIT_FUNCTIONS)
@pytest.mark.parametrize("command", [("denoise", "--components", 9), ("decompose",)])
def test_different_fit_requires_discard_edits(bold_path, unedited_files, make_edit, command):
    make_edit()
    edited_files = read_directory(OUTPUT_DIRECTORY)
    arguments = (*command, bold_path, OUTPUT_PATH, "--overwrite")
    assert "--discard-edits" in run_cli(*arguments, status=4)
    assert read_directory(OUTPUT_DIRECTORY) == edited_files

    run_cli(*arguments, "--discard-edits")
    assert json.loads(EDIT_RECORD_PATH.read_text())["Weights"] == {}


def test_regress_rejects_edited_output(small_simulation, bold_path, unedited_files):
    apply_edit()
    edited_files = read_directory(OUTPUT_DIRECTORY)
    with pytest.raises(fmri_tcca.OutputError, match="manual edits"):
        fmri_tcca.regress(bold_path, small_simulation.network_courses[:, 0], OUTPUT_STEM, overwrite=True)
    assert read_directory(OUTPUT_DIRECTORY) == edited_files


def test_decompose_preserves_same_fit_edits(bold_path):
    run_cli("decompose", bold_path, OUTPUT_STEM)
    update_metrics_table()
    run_cli("decompose", bold_path, OUTPUT_STEM, "--overwrite")
    assert read_weights()[1] == 0.25
    assert fmri_tcca.apply(bold_path, OUTPUT_STEM).edits["Weights"] == {"2": 0.25}


def test_invalid_label_requires_discard_edits(bold_path, unedited_files):
    METRICS_PATH.write_text(METRICS_PATH.read_text().replace("\tsignal\t", "\tnoies\t", 1))
    message = run_cli("denoise", bold_path, OUTPUT_PATH, "--overwrite", status=3)
    assert "noies" in message
    assert "--discard-edits" in message

    run_cli("denoise", bold_path, OUTPUT_PATH, "--overwrite", "--discard-edits")
    assert read_directory(OUTPUT_DIRECTORY) == unedited_files


@pytest.mark.parametrize("invalid_fields", [{"Weights": "invalid"}, {"FormatVersion": 1000}])
def test_unreadable_sidecar_requires_discard_edits(bold_path, unedited_files, invalid_fields):
    update_edit_record()
    update_json(SIDECAR_PATH, **invalid_fields)
    edited_files = read_directory(OUTPUT_DIRECTORY)
    with pytest.raises(fmri_tcca.OutputError, match=r"a_edits\.json.*`discard_edits`"):
        fmri_tcca.denoise(bold_path, OUTPUT_PATH, overwrite=True)
    assert read_directory(OUTPUT_DIRECTORY) == edited_files

    fmri_tcca.denoise(bold_path, OUTPUT_PATH, overwrite=True, discard_edits=True)
    assert read_directory(OUTPUT_DIRECTORY) == unedited_files


def test_unreadable_sidecar_without_edits_is_replaced(bold_path, unedited_files):
    update_json(SIDECAR_PATH, Weights="invalid")
    fmri_tcca.denoise(bold_path, OUTPUT_PATH, overwrite=True)
    assert read_directory(OUTPUT_DIRECTORY) == unedited_files


def test_edit_during_fit_is_preserved(bold_path, unedited_files):
    with pytest.raises(fmri_tcca.OutputError, match="`discard_edits`"):
        fmri_tcca.denoise(bold_path, OUTPUT_PATH, overwrite=True, progress=lambda stage, fraction: update_edit_record())
    assert "0.25" in EDIT_RECORD_PATH.read_text()


@pytest.mark.parametrize("make_edit", EDIT_FUNCTIONS)
def test_apply_protects_edits_at_destination(bold_path, unedited_files, make_edit):
    """Applying another stem may replace an edit only if the options set that component explicitly."""
    run_cli("denoise", bold_path, "source.nii.gz")
    make_edit()
    edited_files = read_directory(OUTPUT_DIRECTORY)
    arguments = ("apply", bold_path, "source", OUTPUT_PATH, "--overwrite")
    assert "--discard-edits" in run_cli(*arguments, "--noise", 3, status=4)
    assert read_directory(OUTPUT_DIRECTORY) == edited_files

    for _ in range(2):
        run_cli(*arguments, "--noise", "2,3")
        assert read_weights()[1:3] == [1, 1]
    run_cli(*arguments, "--edits", "source_edits.json")
    assert read_weights() == read_weights("source")


def test_save_protects_edits_at_destination(bold_path, unedited_files):
    denoise_result = fmri_tcca.denoise(bold_path)
    apply_result = fmri_tcca.apply(bold_path, OUTPUT_STEM, noise=[3])
    apply_edit()
    edited_files = read_directory(OUTPUT_DIRECTORY)
    for result in (denoise_result, apply_result):
        with pytest.raises(fmri_tcca.OutputError, match="`discard_edits`"):
            result.save(OUTPUT_PATH, overwrite=True)
    assert read_directory(OUTPUT_DIRECTORY) == edited_files

    denoise_result.save(OUTPUT_PATH, overwrite=True, discard_edits=True)
    assert read_weights() == denoise_result.sidecar["AutomaticWeights"]


def test_nipype_preserves_edits(bold_path, unedited_files, monkeypatch):
    monkeypatch.setenv("NO_ET", "1")  # Nipype otherwise checks for a new version over the network.
    from fmri_tcca.nipype import Denoise

    apply_edit()
    Denoise(in_file=bold_path, out_file=str(OUTPUT_PATH)).run()
    assert read_weights()[1] == 0.25

    Denoise(in_file=bold_path, out_file=str(OUTPUT_PATH), discard_edits=True).run()
    assert read_directory(OUTPUT_DIRECTORY) == unedited_files


def test_denoise_protects_fsleyes_labels(bold_path):
    arguments = ("denoise", bold_path, OUTPUT_PATH, "--melodic", "a.ica", "--overwrite")
    run_cli(*arguments)
    label_path = Path("a.ica/labels.txt")
    fixlabels = pytest.importorskip("fsl.data.fixlabels")
    melodic_directory, labels = fixlabels.loadLabelFile(str(label_path))
    labels[labels.index(["Signal"])] = ["Movement"]
    fixlabels.saveLabelFile(labels, str(label_path), melodic_directory)
    edited_labels = label_path.read_text()
    assert "--discard-edits" in run_cli(*arguments, status=4)
    assert label_path.read_text() == edited_labels

    run_cli("apply", bold_path, OUTPUT_STEM, OUTPUT_PATH, "--labels", label_path, "--overwrite")
    edited_weights = read_weights()
    run_cli(*arguments)
    assert read_weights() == edited_weights


def test_save_updates_source_stem(bold_path, unedited_files):
    automatic_weights = read_weights()
    assert automatic_weights[:2] != [1, 1]
    expected = fmri_tcca.apply(bold_path, OUTPUT_STEM, "expected.nii.gz", noise=[1, 2])
    result = fmri_tcca.apply(bold_path, OUTPUT_STEM, noise=[1, 2])
    with pytest.raises(fmri_tcca.OutputError, match="`overwrite`"):
        result.save(OUTPUT_PATH)

    result.save(OUTPUT_PATH, overwrite=True)
    assert read_weights()[:2] == [1, 1]
    np.testing.assert_array_equal(get_data(OUTPUT_PATH), get_data(expected.cleaned))

    fmri_tcca.apply(bold_path, OUTPUT_STEM, discard_edits=True).save(OUTPUT_PATH, overwrite=True)
    assert read_weights() == automatic_weights


def test_save_updates_shared_study_files(small_simulation, bold_path):
    prefix = "sub-01/func/sub-01_task-rest"
    native_path = save_image(small_simulation.bold, Path(f"in/{prefix}_space-T1w_bold.nii"))
    save_image(small_simulation.bold, Path(f"in/{prefix}_space-Z_bold.nii"))
    write_table(Path(f"in/{prefix}_desc-confounds_timeseries.tsv"), make_motion_columns(small_simulation.motion))
    fmri_tcca.bids("in", "out", report=True)

    stem = f"out/{prefix}_space-T1w_desc-tcca_bold"
    fmri_tcca.apply(native_path, stem, noise=[1, 2]).save(f"{stem}.nii.gz", overwrite=True)
    assert Path(f"{stem}_report.html").exists()
    shared_table_path = Path(f"out/{prefix}_desc-confounds_timeseries.tsv")
    assert shared_table_path.read_bytes() == Path(f"{stem}_confounds.tsv").read_bytes()

    assert fmri_tcca.bids("in", "out")["status"].tolist() == ["edited"]
    assert read_weights(stem.replace("T1w", "Z"))[:2] == [1, 1]
