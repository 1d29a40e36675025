"""The Python API emits each sidecar warning as a `TccaWarning` at the caller's line."""

import json
import warnings
from pathlib import Path

import pytest
from helpers import run_cli, save_image

import fmri_tcca

RUN_PATH = Path("in/sub-01/func/sub-01_task-rest_bold.nii")
SHORT_RUN_WARNING = "With only 40 volumes"
API_CALLS = {
    "denoise": lambda: fmri_tcca.denoise(RUN_PATH, "out/result.nii"),
    "decompose": lambda: fmri_tcca.decompose(RUN_PATH, "out/result"),
    "apply": lambda: fmri_tcca.apply(RUN_PATH, "stored", "out/result.nii"),
    "batch": lambda: fmri_tcca.batch(RUN_PATH, "out"),
    "bids": lambda: fmri_tcca.bids("in", "out"),
}


@pytest.fixture(autouse=True)
def short_run(small_simulation, tmp_path, monkeypatch):
    """A run at `RUN_PATH` that is short enough to cause a warning."""
    monkeypatch.chdir(tmp_path)
    save_image(small_simulation.bold.slicer[..., :40], RUN_PATH)


@pytest.mark.parametrize("function_name", API_CALLS)
def test_warnings_emitted_once_at_caller(function_name):
    api_call = API_CALLS[function_name]
    run_cli("denoise", RUN_PATH, "stored.nii")
    with pytest.warns(fmri_tcca.TccaWarning, match=SHORT_RUN_WARNING) as emitted_warnings:
        api_call()

    (mixing_path,) = Path("out").rglob("*_mixing.tsv")
    sidecar_path = mixing_path.with_name(mixing_path.name.replace("_mixing.tsv", ".json"))
    messages = [str(warning.message).partition(f"{RUN_PATH.name}: ")[2] for warning in emitted_warnings]
    assert messages == json.loads(sidecar_path.read_text())["Warnings"]
    locations = {(warning.filename, warning.lineno) for warning in emitted_warnings}
    assert locations == {(__file__, api_call.__code__.co_firstlineno)}


def test_error_filter_raises_after_batch(small_simulation):
    """A filter that turns warnings into exceptions must not prevent the remaining runs from being written."""
    other_path = save_image(small_simulation.bold, Path("other.nii"))
    with warnings.catch_warnings(action="error"), pytest.raises(fmri_tcca.TccaWarning, match=SHORT_RUN_WARNING):
        fmri_tcca.batch([RUN_PATH, other_path], "out", jobs=1)
    assert len(list(Path("out").glob("*_bold.nii.gz"))) == 2


def test_failed_run_emits_warning():
    with pytest.warns(fmri_tcca.TccaWarning, match="missing.nii does not exist"):
        fmri_tcca.batch("missing.nii", "out")


def test_ignored_bids_image_emits_warning():
    RUN_PATH.with_name("sub-01_task-rest_part-phase_bold.nii").touch()
    with pytest.warns(fmri_tcca.TccaWarning) as emitted_warnings:
        fmri_tcca.bids("in", "out")
    assert sum("not a magnitude image" in str(warning.message) for warning in emitted_warnings) == 1


def test_save_emits_only_new_warnings(monkeypatch):
    def fail_rendering(report_data):
        raise RuntimeError("simulated rendering failure")

    result = fmri_tcca.denoise(RUN_PATH)
    monkeypatch.setattr("fmri_tcca.workflow.result.render_run_report", fail_rendering)
    with pytest.warns(fmri_tcca.TccaWarning, match="The report failed") as emitted_warnings:
        result.save("result.nii", report=True)
    assert [warning.filename for warning in emitted_warnings] == [__file__]


def test_cli_prints_each_warning_once():
    with warnings.catch_warnings(action="error", category=fmri_tcca.TccaWarning):
        output = run_cli("denoise", RUN_PATH, "result.nii")
    assert output.count(SHORT_RUN_WARNING) == 1
