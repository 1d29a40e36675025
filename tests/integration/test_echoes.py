"""Multi-echo denoising through the API, the command line and the study commands."""

import html
import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import (
    STRONG_ARTEFACT_VARIANCE,
    detrend_series,
    get_data,
    make_image,
    measure_retention_and_error,
    run_cli,
    save_image,
    write_json,
)
from scipy import ndimage

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator

ECHO_TIMES_S = [0.013, 0.031, 0.049]
ECHO_FILENAMES = [f"in_echo-{number}.nii.gz" for number in (1, 2, 3)]
REFERENCE_ECHO_TIME_S = 0.03  # An injected BOLD change has its nominal amplitude at this echo time.
VOLUME_COUNT = 160


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=11, shape=(30, 36, 26), volumes=VOLUME_COUNT, echo_times=ECHO_TIMES_S)


@pytest.fixture(scope="module")
def multi_echo_result(simulation):
    return fmri_tcca.denoise(simulation.bold, echoes=simulation.echoes, echo_times=ECHO_TIMES_S)


@pytest.fixture
def echo_files(tmp_path, monkeypatch):
    """A temporary working directory with in.nii.gz, `ECHO_FILENAMES` and their sidecars."""
    monkeypatch.chdir(tmp_path)
    run_cli("simulate", "in.nii.gz", "--shape", 16, 18, 14, "--volumes", 80, "--echo-times", *ECHO_TIMES_S)


def score_image(simulation, image):
    """Return the fraction of neural signal that `image` retains, and its normalised squared error."""
    return measure_retention_and_error(simulation, get_data(image)[get_data(simulation.mask) > 0])


def inject_change(simulation, change, bold_fraction):
    """Return the combined image and the echoes of `simulation`, after a fractional signal `change`.

    `bold_fraction` of the change is proportional to echo time, and the remainder is a change in S0.
    """
    echoes = []
    for echo, time_s in zip(simulation.echoes, ECHO_TIMES_S):
        echo_change = change * (1 - bold_fraction + bold_fraction * time_s / REFERENCE_ECHO_TIME_S)
        echoes.append(make_image(echo, get_data(echo) * (1 + echo_change).astype("f4")))
    return fmri_tcca.combine(echoes, echo_times=ECHO_TIMES_S).bold, echoes


def measure_injection_retention(simulation, change, bold_fraction):
    """Return the fraction of `change`, injected by `inject_change`, that remains after denoising."""
    baseline_bold, baseline_echoes = inject_change(simulation, np.zeros(1), bold_fraction)
    injected_bold, injected_echoes = inject_change(simulation, change, bold_fraction)
    baseline_cleaned = fmri_tcca.denoise(baseline_bold, echoes=baseline_echoes, echo_times=ECHO_TIMES_S).cleaned
    injected_cleaned = fmri_tcca.denoise(injected_bold, echoes=injected_echoes, echo_times=ECHO_TIMES_S).cleaned
    brain_mask = get_data(simulation.mask) > 0
    input_difference = detrend_series((get_data(injected_bold) - get_data(baseline_bold))[brain_mask])
    output_difference = detrend_series((get_data(injected_cleaned) - get_data(baseline_cleaned))[brain_mask])
    return np.vdot(output_difference, input_difference) / np.vdot(input_difference, input_difference)


def make_block_change(simulation, map_name):
    """Return a fractional signal change of shape (*grid_shape, volume_count): a block response in a named map."""
    rng = np.random.default_rng(0)
    brain_mask = get_data(simulation.mask) > 0
    region_mask = brain_mask & (np.indices(brain_mask.shape)[1] < 14)
    network_map = ndimage.gaussian_filter(rng.standard_normal(brain_mask.shape), 2.5).clip(0) * brain_mask
    maps = {
        "whole brain": 0.005 * brain_mask,
        "high spatial frequency": 0.012 * region_mask * rng.standard_normal(brain_mask.shape),
        "network": 0.02 * network_map / network_map.max(),
    }
    response = DesignGenerator(np.random.default_rng(1), VOLUME_COUNT, 2.0).build_blocks(duration_s=20, onset_s=10)
    return maps[map_name][..., None] * response


def read_report_metric(result, column):
    """Return the value of `column` that the report embeds for each component, or None where it has none."""
    report_html = html.unescape(result._repr_html_())
    report_data = json.loads(re.search(r'<script type="application/json" id="data">(.*?)</script>', report_html)[1])
    return [component["figures"].get(column) for component in report_data["components"]]


def test_echoes_reduce_error_and_retain_signal(simulation, multi_echo_result):
    retention, error = score_image(simulation, multi_echo_result.cleaned)
    _, baseline_error = score_image(simulation, fmri_tcca.denoise(simulation.bold).cleaned)
    assert retention > 0.97
    assert error < 0.93 * baseline_error
    assert multi_echo_result.sidecar["EchoTimes"] == ECHO_TIMES_S
    assert "echo" in multi_echo_result.sidecar["Artefacts"]


def test_two_echoes_accepted_in_any_order_and_orientation(simulation):
    first_echo, _, last_echo = simulation.echoes
    reoriented_echo = first_echo.as_reoriented([[1, -1], [0, 1], [2, 1]])

    expected = fmri_tcca.denoise(simulation.bold, echoes=[first_echo, last_echo], echo_times=ECHO_TIMES_S[::2])
    actual = fmri_tcca.denoise(simulation.bold, echoes=[last_echo, reoriented_echo], echo_times=ECHO_TIMES_S[::-2])

    np.testing.assert_array_equal(get_data(actual.cleaned), get_data(expected.cleaned))
    retention, _ = score_image(simulation, expected.cleaned)
    assert retention > 0.97


def test_te_dependence_separates_signal_from_noise(multi_echo_result):
    strong_components = pd.DataFrame(multi_echo_result.metrics).query("strength > 2")
    assert strong_components.query("label == 'signal'")["te_dependence"].min() > 0.8
    assert strong_components.query("label == 'noise'")["te_dependence"].max() < 0.6


def test_report_embeds_te_dependence(multi_echo_result):
    # The metric is NaN for spike components.
    expected = [None if np.isnan(value) else value for value in multi_echo_result.metrics["te_dependence"]]
    assert any(expected)
    assert read_report_metric(multi_echo_result, "te_dependence") == pytest.approx(expected, abs=1e-4)


def test_single_echo_report_omits_te_dependence(small_result):
    assert set(read_report_metric(small_result, "te_dependence")) == {None}


@pytest.mark.parametrize("map_name", ["whole brain", "high spatial frequency", "network"])
def test_bold_retained_and_s0_change_removed(simulation, map_name):
    change = make_block_change(simulation, map_name)
    assert measure_injection_retention(simulation, change, bold_fraction=1) > 0.95
    assert measure_injection_retention(simulation, change, bold_fraction=0) < 0.3


def test_response_with_inflow_retained(simulation):
    """Inflow makes 20% of the response independent of echo time."""
    change = make_block_change(simulation, "network")
    assert measure_injection_retention(simulation, change, bold_fraction=0.8) > 0.93


def test_abrupt_bold_distinguished_from_receiver_gain(simulation):
    """At a long TR, a global response switches between consecutive volumes, as receiver gain does."""
    brain_mask = get_data(simulation.mask) > 0
    square_wave = np.arange(VOLUME_COUNT) // 12 % 2 * 2 - 1
    bold, echoes = inject_change(simulation, 0.005 * brain_mask[..., None] * square_wave, bold_fraction=1)

    assert "gain" in fmri_tcca.denoise(bold).sidecar["Artefacts"]
    assert "gain" not in fmri_tcca.denoise(bold, echoes=echoes, echo_times=ECHO_TIMES_S).sidecar["Artefacts"]


def test_te_dependent_motion_removed(simulation):
    mean_image = get_data(simulation.bold).mean(3)
    brain_mask = get_data(simulation.mask) > 0
    translation_map = 0.15 * np.gradient(mean_image, axis=1) / mean_image * brain_mask
    change = translation_map[..., None] * np.sin(np.arange(VOLUME_COUNT) * 2.4)
    assert measure_injection_retention(simulation, change, bold_fraction=1) < 0.3


def test_audit_injects_into_echoes(simulation):
    strength = {"artefact_variance": STRONG_ARTEFACT_VARIANCE}
    multi_echo_audit = fmri_tcca.audit(simulation.bold, echoes=simulation.echoes, echo_times=ECHO_TIMES_S, **strength)
    baseline_audit = fmri_tcca.audit(simulation.bold, **strength)

    assert min(multi_echo_audit["survival"].values()) > 0.9
    removed_fraction = np.mean(list(multi_echo_audit["removed"].values()))
    baseline_removed_fraction = np.mean(list(baseline_audit["removed"].values()))
    assert removed_fraction > baseline_removed_fraction + 0.03


def test_cli_combines_denoises_and_applies(echo_files):
    """Echo times from sidecars and from the flag give the same output, and `apply` does not read the echoes."""
    run_cli("combine", *ECHO_FILENAMES, "combined.nii.gz")
    assert nib.load("combined_T2starmap.nii.gz").shape == (16, 18, 14)
    assert json.loads(Path("combined.json").read_text())["CombinedEchoTimes"] == ECHO_TIMES_S

    summary = run_cli("denoise", "combined.nii.gz", "sidecar_times.nii", "--echoes", *ECHO_FILENAMES, "--report")
    assert "0.013, 0.031, 0.049 s" in summary
    assert "TE 13, 31, 49 ms" in Path("sidecar_times_report.html").read_text()
    expected_bytes = Path("sidecar_times.nii").read_bytes()

    run_cli("denoise", "--echoes", *ECHO_FILENAMES, "--echo-times", *ECHO_TIMES_S, "combined.nii.gz", "flag_times.nii")
    assert Path("flag_times.nii").read_bytes() == expected_bytes

    for filename in ECHO_FILENAMES:
        Path(filename).unlink()
    run_cli("apply", "combined.nii.gz", "sidecar_times", "applied.nii")
    assert Path("applied.nii").read_bytes() == expected_bytes


def test_echo_files_never_overwritten(echo_files):
    message = run_cli("denoise", "in.nii.gz", ECHO_FILENAMES[0], "--echoes", *ECHO_FILENAMES, "--overwrite", status=4)
    assert "would replace the input" in message
    # Without an output path, `combine` parses the last echo as its output.
    assert "belongs to another run" in run_cli("combine", *ECHO_FILENAMES, "--overwrite", status=4)


def test_echoes_support_volume_selection_and_mask(simulation):
    options = {
        "motion": simulation.motion,
        "dummy_scans": 3,
        "run_starts": [0, 80],
        "censor": 1.0,
        "mask": simulation.mask,
    }

    result = fmri_tcca.denoise(simulation.bold, echoes=simulation.echoes, echo_times=ECHO_TIMES_S, **options)
    baseline_result = fmri_tcca.denoise(simulation.bold, **options)

    retention, error = score_image(simulation, result.cleaned)
    baseline_retention, baseline_error = score_image(simulation, baseline_result.cleaned)
    assert result.sidecar["CensoredVolumes"]
    assert retention > baseline_retention - 0.03
    assert error < baseline_error
    applied = fmri_tcca.apply(simulation.bold, result)
    np.testing.assert_array_equal(get_data(applied.cleaned), get_data(result.cleaned))


@pytest.mark.parametrize(
    ("argument_template", "expected_message"),
    [
        ("--echoes {0} {1} {2} --echo-times 13 31 49", "milliseconds"),
        ("--echoes {0} {1} {2} --echo-times 0.013 0.031", "each of the 3 --echoes; got 2"),
        ("--echoes {0} {1} {2} --echo-times 0.013 0.013 0.049", "must be distinct"),
        ("--echoes {0}", "at least 2 images"),
        ("--echo-times 0.013 0.031", "requires --echoes"),
        ("--echoes {1} {0} {2} --echo-times 0.013 0.031 0.049", "must have a lower intensity"),
        ("--echoes {0} {0} --echo-times 0.013 0.031", "must have a lower intensity"),
        ("--echoes {0} truncated.nii --echo-times 0.013 0.031", "has 79 volumes"),
        ("--echoes {0} translated.nii --echo-times 0.013 0.031", "on a different grid"),
        ("--echoes {0} delayed.nii --echo-times 0.013 0.031", "from a different run"),
        ("--echoes {0} delayed.nii", "no EchoTime"),
    ],
)
def test_invalid_echoes_rejected_with_cause(echo_files, argument_template, expected_message):
    echo = nib.load(ECHO_FILENAMES[1])
    data = get_data(echo)
    save_image(make_image(echo, data[..., 1:]), Path("truncated.nii"))
    save_image(make_image(echo, np.roll(data, 17, axis=3)), Path("delayed.nii"))
    save_image(nib.Nifti1Image(data, echo.affine + np.eye(4, k=3) * 9), Path("translated.nii"))
    arguments = argument_template.format(*ECHO_FILENAMES).split()

    assert expected_message in run_cli("denoise", "in.nii.gz", "out.nii", *arguments, status=3)
    assert not list(Path().glob("*out*"))


def test_demeaned_run_rejected(simulation):
    demeaned_bold = make_image(simulation.bold, detrend_series(get_data(simulation.bold)))
    with pytest.raises(fmri_tcca.InputError, match="is demeaned"):
        fmri_tcca.denoise(demeaned_bold, echoes=simulation.echoes, echo_times=ECHO_TIMES_S)


def test_bids_applies_echo_fit_to_other_space(simulation, tmp_path):
    input_directory = tmp_path / "in"
    stem = input_directory / "sub-1" / "func" / "sub-1_task-rest"
    for number, (echo, time_s) in enumerate(zip(simulation.echoes, ECHO_TIMES_S), 1):
        save_image(make_image(echo, get_data(echo)), Path(f"{stem}_echo-{number}_desc-preproc_bold.nii"))
        write_json(Path(f"{stem}_echo-{number}_desc-preproc_bold.json"), RepetitionTime=2, EchoTime=time_s)
    # One additional slice puts the T1w image on a different grid from the echoes.
    padded_data = np.pad(get_data(simulation.bold), [(1, 0), (0, 0), (0, 0), (0, 0)], "edge")
    save_image(make_image(simulation.bold, padded_data), Path(f"{stem}_space-T1w_desc-preproc_bold.nii"))

    def run_bids(output_directory, *flags):
        """Return the sidecar of the T1w output, and its image cropped to the grid of `simulation`."""
        run_cli("bids", input_directory, output_directory, "participant", "--space", "T1w", *flags)
        (output_path,) = output_directory.rglob("*_bold.nii.gz")
        sidecar_path = output_path.with_name(output_path.name.replace(".nii.gz", ".json"))
        return json.loads(sidecar_path.read_text()), make_image(simulation.bold, get_data(output_path)[1:])

    sidecar, cleaned = run_bids(tmp_path / "multi_echo")
    baseline_sidecar, baseline_cleaned = run_bids(tmp_path / "baseline", "--no-echoes")

    assert sidecar["EchoTimes"] == ECHO_TIMES_S
    assert "echo-2" in str(sidecar["FittedTo"])
    assert baseline_sidecar["EchoTimes"] == []
    assert "echo-2" not in str(baseline_sidecar["FittedTo"])
    retention, error = score_image(simulation, cleaned)
    _, baseline_error = score_image(simulation, baseline_cleaned)
    assert retention > 0.97
    assert error < 0.92 * baseline_error


def test_batch_finds_echoes_by_pattern(echo_files):
    echo_patterns = [f"{{name}}_echo-{number}.nii.gz" for number in (1, 2, 3)]
    run_cli("batch", "in.nii.gz", "--out-dir", "batch", "--audit", "--echoes", *echo_patterns)
    run_cli("denoise", "in.nii.gz", "expected.nii.gz", "--echoes", *ECHO_FILENAMES)
    assert Path("batch/in_desc-tcca_bold.nii.gz").read_bytes() == Path("expected.nii.gz").read_bytes()
