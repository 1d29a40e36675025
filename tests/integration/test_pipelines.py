"""The Boutiques descriptor matches the command line and its output files."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from helpers import PATH, ROOT, get_data, write_json

import fmri_tcca

DESCRIPTOR_PATH = ROOT / "data" / "boutiques.json"


def test_boutiques_launches_descriptor(bold_path, small_result, tmp_path):
    write_json(Path("invocation.json"), image=bold_path.name, out="out.nii.gz", tr=2, report=True)
    command = ["bosh", "exec", "launch", "--skip-data-collection", DESCRIPTOR_PATH, "invocation.json"]
    environment = os.environ | {"PATH": PATH, "HOME": str(tmp_path)}
    log = subprocess.check_output(command, env=environment, text=True)
    output_files_section = log.split("Output files")[1].split("Missing files")[0]
    assert "out_metrics.tsv" in output_files_section
    np.testing.assert_array_equal(get_data(Path("out.nii.gz")), get_data(small_result.cleaned))


def test_descriptor_requires_default_outputs(bold_path):
    result = fmri_tcca.denoise(bold_path, "out.nii.gz")
    written_names = {path.name for path in result.files.values()}
    cleaned_entry, *other_entries = json.loads(DESCRIPTOR_PATH.read_text())["output-files"]
    required_names = {cleaned_entry["path-template"].replace("[OUT]", "out.nii.gz")}
    required_names |= {
        entry["path-template"].replace("[OUT]", "out") for entry in other_entries if not entry["optional"]
    }
    assert required_names == written_names
