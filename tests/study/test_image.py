"""Tests of a study image's output path, and of the check that its result is up to date."""

import shutil
from pathlib import Path

from helpers import run_cli, save_image

import fmri_tcca
from fmri_tcca.parameters import ExecutionOptions, Inputs, Settings
from fmri_tcca.study.acquisition import process_acquisition
from fmri_tcca.study.batch import plan_acquisitions


def test_rerun_skips_only_unchanged_results(bold_path, monkeypatch):
    def process_run(overwrite=False, report=False, **settings):
        """Process `bold_path` as a study of one run, and return its status."""
        options = ExecutionOptions(report=report, overwrite=overwrite)
        [acquisition] = plan_acquisitions([bold_path], Inputs(""), Path("out"), Settings(**settings), options)
        [update] = process_acquisition(acquisition)
        return update.status

    assert process_run() == "done"
    assert process_run() == "skipped"
    assert process_run(high_pass=60) == "failed"
    assert process_run(overwrite=True) == "skipped"
    assert process_run(high_pass=60, overwrite=True) == "done"
    assert process_run(overwrite=True) == "done"
    assert process_run(report=True) == "done"

    Path("out/in_desc-tcca_bold.nii.gz").unlink()
    assert process_run() == "done"
    assert process_run() == "skipped"
    assert process_run(thermal=True) == "failed"
    assert process_run(overwrite=True) == "skipped"

    Path("out/in_desc-tcca_bold_report.html").unlink()
    assert process_run(report=True) == "done"

    save_image(fmri_tcca.simulate(seed=9, shape=(14, 16, 12), volumes=72).bold, bold_path)
    assert process_run(overwrite=True) == "done"
    assert process_run() == "skipped"

    monkeypatch.setattr("fmri_tcca.study.image.__version__", "99")
    assert process_run(overwrite=True) == "done"


def test_duplicate_output_names_are_rejected(bold_path):
    duplicate_path = shutil.copy(bold_path, "in_bold.nii.gz")
    assert "would both be written" in run_cli("batch", bold_path, duplicate_path, "--out-dir", "out", status=4)
    assert not Path("out").exists()
