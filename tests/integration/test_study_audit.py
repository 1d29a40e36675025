"""Tests of auditing a study: each run's audit, the group metrics and QC-FC."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    STRONG_ARTEFACT_VARIANCE,
    get_data,
    make_image,
    make_motion_columns,
    read_directory,
    run_cli,
    save_image,
    write_events,
    write_table,
)

import fmri_tcca
from fmri_tcca.workflow import auditing

RESTING_STATE_SETTINGS = {"censor": 0.5, "high_pass": 0.008, "low_pass": 0.1}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(subject_number, task, space="MNI152NLin2009cAsym", shape=(24, 28, 20), **simulation_options):
    """Add a simulated run to the dataset "in", and return the simulation.

    Its "csf" confound correlates with the task, so regressing it out removes the task signal.
    """
    has_task = task != "rest"
    simulation = fmri_tcca.simulate(
        seed=80 + subject_number, shape=shape, volumes=150, task=has_task, **simulation_options
    )
    prefix = f"in/sub-{subject_number:02}/func/sub-{subject_number:02}_task-{task}"
    save_image(simulation.bold, Path(f"{prefix}_space-{space}_desc-preproc_bold.nii"))
    csf_series = simulation.network_courses[:, 0] + 0.3 * np.random.default_rng(0).standard_normal(150)
    confounds = make_motion_columns(simulation.motion) | {"csf": csf_series}
    write_table(Path(f"{prefix}_desc-confounds_timeseries.tsv"), confounds)
    if has_task:
        write_events(Path(f"{prefix}_events.tsv"), simulation.events)
    return simulation


def read_section(report_path, element_id):
    """Return the HTML from `element_id` to the end of its paragraph or table, with whitespace collapsed."""
    match = re.search(rf'id="{element_id}">(.*?)</(p|table)>', Path(report_path).read_text(), re.DOTALL)
    return " ".join(match[1].split())


def find_run_report(output_directory):
    return next(Path(output_directory).rglob("*_report.html"))


def test_audit_flags_only_harmful_settings(monkeypatch):
    monkeypatch.setattr(auditing, "run_audit", partial(auditing.run_audit, artefact_variance=STRONG_ARTEFACT_VARIANCE))
    for subject_number in (1, 2):
        write_run(subject_number, "go")

    default_table = fmri_tcca.bids("in", "default", audit=True, report=True, jobs=1)
    retention = default_table["signal_kept"]
    sensitivity_gain = default_table["gain"]
    assert not default_table["outlier"].any()
    assert retention.min() > 0.9
    assert default_table["artefacts_removed"].between(0.6, 1).all()
    assert sensitivity_gain.min() > 1
    assert f"{retention.min():.0%}–{retention.max():.0%}" in run_cli("group", "default")
    methods_text = Path("default/group.html").read_text().partition('id="methods"')[2]
    assert f"{sensitivity_gain.min():.2f}–{sensitivity_gain.max():.2f}" in methods_text
    assert "this study has none" in read_section("default/group.html", "qc-fc")
    assert "no adverse effect" in read_section(find_run_report("default"), "audit")

    run_cli("bids", "in", "harmful", "participant", "--audit", "--report", "--confound-columns", "csf", "--jobs", 1)
    assert "2 flagged" in run_cli("group", "harmful")
    harmful_table = pd.read_csv("harmful/group.tsv", sep="\t")
    assert harmful_table["signal_kept"].max() < 0.3
    assert harmful_table["notes"].str.contains("of the task signal is retained").all()
    assert "found adverse effects" in read_section(find_run_report("harmful"), "audit")


def test_later_audit_matches_immediate_audit():
    """Adding an audit changes no image, and the audit is kept when an edit is applied and discarded."""
    simulation = write_run(1, "rest", "T1w")
    template_path = Path("in/sub-01/func/sub-01_task-rest_space-MNI_desc-preproc_bold.nii")
    save_image(simulation.bold.slicer[1:], template_path)
    fmri_tcca.bids("in", "later")
    images = {path: content for path, content in read_directory(Path("later")).items() if path.suffix == ".gz"}

    fmri_tcca.bids("in", "later", audit=True)
    fmri_tcca.bids("in", "immediate", audit=True)
    audited_files = read_directory(Path("later"))
    assert audited_files == read_directory(Path("immediate"))
    assert images.items() <= audited_files.items()
    stem = "later/sub-01/func/sub-01_task-rest_space-MNI_desc-tcca_bold"
    sidecar = json.loads(Path(f"{stem}.json").read_text())
    assert sidecar["Connectomes"]["space"] == "MNI"

    for edit_option in ("--noise=1-4", "--discard-edits"):
        run_cli("apply", template_path, stem, f"{stem}.nii.gz", "--overwrite", edit_option)
    assert "2 skipped" in run_cli("bids", "in", "later", "participant")
    assert read_directory(Path("later")) == audited_files


def test_unauditable_run_is_still_denoised(small_simulation):
    cropped_data = get_data(small_simulation.bold)[6:8, 4:12, 3:9]
    input_path = save_image(make_image(small_simulation.bold, cropped_data), Path("cropped.nii"))
    [row] = fmri_tcca.batch(input_path, "out", audit=True).itertuples()
    assert row.status != "failed"
    assert "It has no audit" in row.notes
    assert np.isnan(row.signal_kept)


@pytest.mark.parametrize("global_signal", [False, True])
def test_band_pass_audited_for_connectivity(global_signal):
    simulation = fmri_tcca.simulate(seed=3, shape=(30, 36, 26), volumes=160, movement=3, task=False)
    audit = fmri_tcca.audit(
        simulation.bold, motion=simulation.motion, global_signal=global_signal, **RESTING_STATE_SETTINGS
    )
    assert audit["analysis"] == "connectivity"
    assert audit["concerns"] == []
    assert audit["sensitivity_gain"] > 0.95
    assert "slow" not in audit["survival"]
    assert ("whole-brain" in audit["survival"]) == (not global_signal)
    assert 0.005 < audit["false_positives_after"] < 0.015


def test_low_pass_with_events_raises_concerns(large_simulation):
    audit = fmri_tcca.audit(large_simulation.bold, events=large_simulation.events, low_pass=0.1)
    assert audit["analysis"] == "task"
    assert audit["concerns"]


def test_group_report_shows_qc_fc_or_reason():
    def read_qc_fc_section(output_directory):
        fmri_tcca.group(output_directory)
        return read_section(f"{output_directory}/group.html", "qc-fc")

    for subject_number in range(12):
        write_run(subject_number, "rest", shape=(20, 24, 18), movement=0.5 + 0.25 * subject_number)

    fmri_tcca.bids("in", "out", participants="00", **RESTING_STATE_SETTINGS)
    assert "not run with --audit" in read_qc_fc_section("out")

    fmri_tcca.bids("in", "out", participants=["00", "01"], audit=True, **RESTING_STATE_SETTINGS)
    assert "requires 10 participants in one space, and there are 2" in read_qc_fc_section("out")

    table = fmri_tcca.bids("in", "out", audit=True, **RESTING_STATE_SETTINGS)
    medians = re.findall(r"\d\.\d\d", read_qc_fc_section("out"))[:3]
    before, after, null_bound = map(float, medians)
    assert before > null_bound > after
    assert not table["outlier"].str.contains("signal_kept").any()

    write_run(20, "rest", "T1w", shape=(20, 24, 18))
    fmri_tcca.bids("in", "native", participants="20", audit=True)
    assert "common space" in read_qc_fc_section("native")
