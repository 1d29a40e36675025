"""Outputs and caching of the Nipype interface."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, get_data
lazy from nipype import Node

lazy from fmri_tcca.nipype import Denoise


@pytest.fixture(autouse=True)
def disabled_version_check(monkeypatch):
    """Nipype checks for updates online unless NO_ET is set, so it is imported lazily, after this fixture."""
    monkeypatch.setenv("NO_ET", "1")


def run_node(base_directory, **inputs):
    """Run `Denoise` with `inputs` in a node that is cached under `base_directory`, and return its outputs."""
    return Node(Denoise(**inputs), name="tcca", base_dir=base_directory).run().outputs


def test_node_denoises_and_tracks_sidecar(bold_path, small_result, tmp_path):
    outputs = run_node(tmp_path, in_file=bold_path, report=True)
    assert Path(outputs.report).exists()
    np.testing.assert_array_equal(get_data(Path(outputs.out_file)), get_data(small_result.cleaned))

    Path("in.json").write_text('{"RepetitionTime": 2.5}')
    outputs = run_node(tmp_path, in_file=bold_path, report=True)
    assert json.loads(Path(outputs.sidecar).read_text())["RepetitionTime"] == 2.5


def test_absolute_output_cached_until_change(bold_path, tmp_path):
    output_path = tmp_path / "out.nii.gz"
    run_node(tmp_path, in_file=bold_path, out_file=output_path, tr=2)
    initial_inode = output_path.stat().st_ino
    run_node(tmp_path, in_file=bold_path, out_file=output_path, tr=2)
    assert output_path.stat().st_ino == initial_inode

    run_node(tmp_path, in_file=bold_path, out_file=output_path, tr=2.5)
    assert json.loads(Path("out.json").read_text())["RepetitionTime"] == 2.5


def test_every_output_trait_documented():
    page_text = (ROOT / "docs" / "pipelines.md").read_text()
    undocumented_names = [name for name in Denoise.output_spec().get() if f"`{name}`" not in page_text]
    assert undocumented_names == []
