"""The audit: its result for default and harmful settings, detrending, high-pass filters and concatenated runs."""

import json
from copy import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import STRONG_ARTEFACT_VARIANCE, get_data, make_image, run_cli, save_image, write_events

import fmri_tcca
from fmri_tcca.evaluation import artefacts
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.classification.rules import RULES
from fmri_tcca.parameters import ARTEFACTS

SHAPE = (24, 28, 20)
VOLUME_COUNT = 160
RUN_STARTS = [0, 40, 80, 120]


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=1, shape=SHAPE, volumes=VOLUME_COUNT)


@pytest.fixture(scope="module")
def concatenated_image(simulation):
    """Four runs of 80 s, whose voxel means differ by 3%."""
    run_scales = 1 + 0.03 * np.random.default_rng(0).standard_normal((*SHAPE, len(RUN_STARTS)))
    series = get_data(simulation.bold) * np.repeat(run_scales, 40, axis=3)
    return make_image(simulation.bold, series.astype(np.float32))


@pytest.fixture
def skip_artefacts(monkeypatch):
    """Omit the ten fits that measure artefact removal."""
    monkeypatch.setattr(artefacts, "ARTEFACT_GENERATORS", {})


def test_default_settings_pass_audit(large_simulation, tmp_path):
    events_path = write_events(tmp_path / "events.tsv", large_simulation.events)
    report = fmri_tcca.audit(large_simulation.bold, events=events_path, artefact_variance=STRONG_ARTEFACT_VARIANCE)
    expected_signal_names = {"focal", "network", "mixed", "slow", "whole-brain", "fine", "monotonic", "task"}
    assert set(report["survival"]) == expected_signal_names
    assert not report["concerns"]
    assert report["sensitivity_gain"] > 1.1
    assert abs(report["spread"]) < 0.03
    assert list(report["removed"]) == list(ARTEFACTS)
    assert np.mean(list(report["removed"].values())) > 0.75


def test_audit_detects_residual_artefact(large_simulation):
    """One component is too few to remove slow motion (`sway`)."""
    report = fmri_tcca.audit(large_simulation.bold, components=1, artefact_variance=STRONG_ARTEFACT_VARIANCE)
    assert report["removed"]["sway"] < 0.5


def test_default_artefacts_are_weak(bold_path):
    weak_report = fmri_tcca.audit(bold_path)
    strong_report = json.loads(run_cli("audit", bold_path, "--artefact-variance", STRONG_ARTEFACT_VARIANCE, "--json"))
    assert (weak_report["artefact_variance"], strong_report["artefact_variance"]) == (0.03, STRONG_ARTEFACT_VARIANCE)
    assert sum(weak_report["removed"].values()) < sum(strong_report["removed"].values())
    assert weak_report["survival"] == strong_report["survival"]


@pytest.mark.parametrize("artefact_variance", [0, -1, 11, np.nan, "strong"])
def test_invalid_artefact_variance_rejected(small_simulation, artefact_variance):
    with pytest.raises(fmri_tcca.InputError, match="artefact_variance"):
        fmri_tcca.audit(small_simulation.bold, artefact_variance=artefact_variance)


@pytest.mark.usefixtures("skip_artefacts")
@pytest.mark.parametrize(("options", "signal_name"), [({"high_pass": 30}, "slow"), ({"thermal": True}, "focal")])
def test_audit_detects_signal_loss(large_simulation, options, signal_name):
    report = fmri_tcca.audit(large_simulation.bold, **options)
    assert report["survival"][signal_name] < 0.8
    assert any(signal_name in concern for concern in report["concerns"])


@pytest.mark.usefixtures("skip_artefacts")
@pytest.mark.parametrize(("rule_name", "signal_name"), [("Receiver gain", "whole-brain"), ("Stripes", "fine")])
def test_audit_detects_missing_supporting_criteria(large_simulation, monkeypatch, rule_name, signal_name):
    """BOLD signal can meet these rules' primary criteria, so without supporting criteria they remove it."""
    rules = [replace(rule, supporting_criteria=()) for rule in RULES if rule.name == rule_name]
    monkeypatch.setattr(labelling, "RULES", rules)
    concerns = fmri_tcca.audit(large_simulation.bold)["concerns"]
    assert any(signal_name in concern for concern in concerns)


def test_concurrent_fits_do_not_change_result(small_simulation):
    serial, concurrent = (fmri_tcca.audit(small_simulation.bold, threads=thread_count) for thread_count in (1, 3))
    assert concurrent == serial


def test_command_outputs_summary_and_json(bold_path):
    assert "Audit result" in run_cli("audit", bold_path, "--json", "audit.json")
    printed_report = json.loads(run_cli("audit", bold_path, "--json"))
    assert printed_report == json.loads(Path("audit.json").read_text())


@pytest.mark.usefixtures("skip_artefacts")
def test_monotonic_response_lost_only_with_detrending(simulation):
    default_report = fmri_tcca.audit(simulation.bold, keep_trend=None)
    assert default_report["survival"]["monotonic"] == pytest.approx(1, abs=0.05)
    assert default_report["concerns"] == []

    detrended_report = fmri_tcca.audit(simulation.bold, keep_trend=False)
    assert detrended_report["survival"]["monotonic"] < 0.15
    (concern,) = detrended_report["concerns"]
    assert "monotonic" in concern


@pytest.mark.usefixtures("skip_artefacts")
@pytest.mark.parametrize("high_pass", [128, 0.01])
def test_standard_high_pass_passes_audit(simulation, high_pass):
    report = fmri_tcca.audit(simulation.bold, high_pass=high_pass)
    assert report["concerns"] == []
    assert report["survival"]["slow"] > 0.9
    assert "monotonic" not in report["survival"]


@pytest.mark.usefixtures("skip_artefacts")
def test_short_cutoff_removes_slow_signal(simulation):
    assert fmri_tcca.audit(simulation.bold, high_pass=60)["survival"]["slow"] < 0.5


@pytest.mark.usefixtures("skip_artefacts")
@pytest.mark.parametrize(("block_s", "is_in_stopband"), [(20, False), (80, True)])
def test_only_stopband_events_fail_audit(simulation, block_s, is_in_stopband):
    events = [(onset_s, block_s, "task") for onset_s in range(block_s // 2, 2 * VOLUME_COUNT, 2 * block_s)]
    report = fmri_tcca.audit(simulation.bold, events=events, high_pass=128)
    assert bool(report["concerns"]) == is_in_stopband


@pytest.mark.usefixtures("skip_artefacts")
@pytest.mark.parametrize(
    ("options", "expected_losses"), [({}, []), ({"high_pass": 128}, []), ({"keep_trend": False}, ["monotonic"])]
)
def test_concatenation_adds_no_concerns(concatenated_image, options, expected_losses):
    report = fmri_tcca.audit(concatenated_image, run_starts=RUN_STARTS, **options)
    losses = [signal_name for signal_name, retention in report["survival"].items() if retention < 0.9]
    assert losses == expected_losses
    assert len(report["concerns"]) == len(expected_losses)


@pytest.mark.usefixtures("skip_artefacts")
def test_signal_loss_detected_in_concatenated_runs(concatenated_image):
    report = fmri_tcca.audit(concatenated_image, run_starts=RUN_STARTS, high_pass=30)
    assert report["survival"]["slow"] < 0.5


def test_study_retention_includes_optional_monotonic_response(simulation, tmp_path, monkeypatch):
    """`signal_kept` is the lowest retention of any signal. A stored audit may lack the monotonic response."""
    monkeypatch.chdir(tmp_path)
    input_path = save_image(simulation.bold, Path("run.nii"))
    assert fmri_tcca.batch(input_path, "default", audit=True)["signal_kept"].item() > 0.85
    assert fmri_tcca.batch(input_path, "detrended", audit=True, keep_trend=False)["signal_kept"].item() < 0.15
    assert "1 flagged" in run_cli("group", "detrended")

    (sidecar_path,) = (path for path in Path("detrended").glob("*.json") if '"Audit"' in path.read_text())
    sidecar = json.loads(sidecar_path.read_text())
    del sidecar["Audit"]["survival"]["monotonic"]
    sidecar["Audit"]["concerns"] = []
    sidecar_path.write_text(json.dumps(sidecar))
    expected_minimum = min(sidecar["Audit"]["survival"].values())
    assert expected_minimum > 0.85
    assert fmri_tcca.group("detrended")["signal_kept"].item() == pytest.approx(expected_minimum)
