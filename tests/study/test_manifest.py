"""Tests of how the manifest determines which failed runs the group table lists."""

import shutil
from pathlib import Path

import pytest
from helpers import save_image

import fmri_tcca

RUN_PATH = Path("in/sub-01/func/sub-01_task-rest_bold.nii")


@pytest.fixture(autouse=True)
def study_directory(small_simulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(small_simulation.bold, RUN_PATH)


def test_deleting_manifest_withdraws_failed_run():
    assert fmri_tcca.batch([RUN_PATH, "missing.nii"], "out")["status"].tolist() == ["failed", "done"]
    assert fmri_tcca.batch(RUN_PATH, "out")["status"].tolist() == ["failed", "done"]
    shutil.rmtree("out/.fmri-tcca")
    assert fmri_tcca.group("out")["status"].tolist() == ["done"]
    assert "missing" not in Path("out/group.tsv").read_text()


def test_subdirectory_group_reads_parent_manifest():
    RUN_PATH.write_text("not an image")
    fmri_tcca.bids("in", "out")
    assert fmri_tcca.group("out/sub-01")["status"].tolist() == ["failed"]
