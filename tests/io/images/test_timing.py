"""The sources of the TR and their precedence."""

import json
from pathlib import Path

import nibabel as nib
import pytest
from helpers import get_data, make_image, run_cli, save_image


@pytest.mark.parametrize(
    ("header_tr", "unit"), [(0, "sec"), (1, "unknown"), (2000, "sec"), (2000, "unknown"), (2, "msec")]
)
def test_invalid_header_tr_requires_override(small_simulation, bold_path, header_tr, unit):
    save_image(make_image(small_simulation.bold, get_data(small_simulation.bold), header_tr, unit), bold_path)
    assert "--tr" in run_cli("denoise", bold_path, "out.nii", status=3)

    Path("in.json").write_text(json.dumps({"RepetitionTime": 1.5, "EchoTime": 0.03}), "utf-8-sig")
    assert "TR 1.5 s from the sidecar" in run_cli("denoise", bold_path, "a.nii")

    assert "TR 2.5 s from --tr" in run_cli("denoise", bold_path, "b.nii", "--tr", 2.5)
    header = nib.load("b.nii").header
    assert header.get_zooms()[3] == 2.5
    assert header.get_xyzt_units()[1] == "sec"
    assert json.loads(Path("b.json").read_text())["EchoTime"] == 0.03
