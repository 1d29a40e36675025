"""Type validation of the sidecar and the edit record."""

import json

import numpy as np
import pytest
from helpers import ROOT

from fmri_tcca.errors import InputError, convert_parameters_to_flags
from fmri_tcca.io.results.edits import read_manual_classification
from fmri_tcca.io.results.sidecar import FORMAT_VERSION, read_summary

FORMATS_DIRECTORY = ROOT / "tests" / "formats"
EDIT_RECORD = {"Input": "bold.nii.gz", "Fit": "1a2b3c4d", "Weights": {"2": 0, "7": 0.5}}


def capture_read_error(read_file, content, path):
    """Write `content` to `path`, and return the one-line message with which `read_file` rejects that file."""
    path.write_text(json.dumps(content))
    with pytest.raises(InputError) as error:
        read_file(path)
    message = convert_parameters_to_flags(str(error.value))
    assert message.startswith(str(path))
    assert "\n" not in message
    return message


@pytest.mark.parametrize("version", [2, FORMAT_VERSION])
@pytest.mark.parametrize(
    ("changes", "field_name"),
    [
        ({"FormatVersion": "6"}, "FormatVersion"),
        ({"Volumes": "48"}, "Volumes"),
        ({"RepetitionTime": None}, "RepetitionTime"),
        ({"Weights": [0, "1"]}, "Weights[1]"),
        ({"WreckedVolumes": [1.5]}, "WreckedVolumes[0]"),
        ({"Files": ["mask"]}, "Files"),
        ({"Regressors": []}, "Regressors"),
        ({"Settings": None}, "Settings"),
        ({"Settings": {"thermal": "false"}}, "Settings.thermal"),
    ],
)
def test_sidecar_rejects_wrong_type(version, changes, field_name, tmp_path):
    content = json.loads((FORMATS_DIRECTORY / str(version) / "out.json").read_text())
    message = capture_read_error(read_summary, content | changes, tmp_path / "out.json")
    assert f"field {field_name} has the wrong type (expected " in message


def test_sidecar_validation_retains_integers():
    path = FORMATS_DIRECTORY / str(FORMAT_VERSION) / "out.json"
    summary = read_summary(path, json.loads(path.read_text()) | {"RepetitionTime": 2})
    assert json.dumps(summary.to_json()["RepetitionTime"]) == "2"


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (EDIT_RECORD | {"Fit": 12345678}, "field Fit has the wrong type (expected str, got int)"),
        (EDIT_RECORD | {"Input": None}, "field Input has the wrong type"),
        (EDIT_RECORD | {"Weights": [1]}, "field Weights has the wrong type"),
        (EDIT_RECORD | {"Weights": {"2": "1"}}, "field Weights[2] has the wrong type"),
        (EDIT_RECORD | {"Weights": {"two": 1}}, "field Weights has the key 'two'"),
        (EDIT_RECORD | {"LabelsRead": ["a"]}, "field LabelsRead has the wrong type"),
        ({"Weights": {}}, "field Fit is missing"),
    ],
)
def test_edit_record_rejects_wrong_type(content, expected_cause, tmp_path):
    assert expected_cause in capture_read_error(read_manual_classification, content, tmp_path / "out_edits.json")


def test_edit_record_accepts_numpy_scalars():
    record = read_manual_classification(EDIT_RECORD | {"Weights": {np.int64(7): np.float32(0.5), 2: np.int64(1)}})
    assert record.weights == {2: 1.0, 7: 0.5}
