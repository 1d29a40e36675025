"""Tests that results in every released format can be applied, edited and replaced."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, get_data, run_cli

import fmri_tcca

# Each subdirectory has the output of a release. Never regenerate one: add a directory for each new format.
FORMATS_DIRECTORY = ROOT / "tests" / "formats"
FORMAT_VERSIONS = sorted(int(path.name) for path in FORMATS_DIRECTORY.iterdir())


@pytest.fixture(autouse=True)
def working_directory(version, tmp_path, monkeypatch):
    """Run each test in a copy of the stored result of format `version`."""
    monkeypatch.chdir(shutil.copytree(FORMATS_DIRECTORY / str(version), tmp_path / "copy"))


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_apply_reads_every_format(version):
    result = fmri_tcca.apply("in.nii.gz", "out")
    noise_numbers = json.loads(Path("out.json").read_text())["NoiseComponents"]
    assert result.sidecar["NoiseComponents"] == noise_numbers
    assert bool(result.sidecar["LocalNoise"]) == (version >= 7)
    header, *rows = (line.split("\t") for line in Path("out_metrics.tsv").read_text().splitlines())
    assert set(header) <= set(result.metrics)
    assert result.metrics["label"] == [row[1] for row in rows]
    np.testing.assert_array_equal(result.mixing, np.loadtxt("out_mixing.tsv", "f4", skiprows=1))

    # The difference from a result that keeps every component excludes the trend.
    baseline = get_data(fmri_tcca.apply("in.nii.gz", "out", keep=noise_numbers, keep_kinds=["local"]).cleaned)
    expected_noise = baseline - get_data(Path("out.nii.gz"))
    removed_noise = baseline - get_data(result.cleaned)
    min_correlation = 0.999 if version > 2 else 0.6  # Formats 1 and 2 used another subtraction method.
    assert np.corrcoef(expected_noise.ravel(), removed_noise.ravel())[0, 1] > min_correlation


@pytest.mark.parametrize("version", [8])
def test_recordings_censoring_and_parcels_restored(version):
    result = fmri_tcca.apply("in.nii.gz", "out")
    assert result.sidecar["PhysiologicalNoise"]["Recordings"] == ["cardiac", "respiratory"]
    assert result.sidecar["CensoredVolumes"] == json.loads(Path("out.json").read_text())["CensoredVolumes"] != []
    pd.testing.assert_frame_equal(result.timeseries, pd.read_csv("out_timeseries.tsv", sep="\t"), rtol=1e-4)


@pytest.mark.parametrize("version", [1])
def test_thermal_components_retained_unless_listed(version):
    """Format 1 labelled thermal components as noise without removing them."""
    expected = fmri_tcca.apply("in.nii.gz", "out")
    metrics_path = Path("out_metrics.tsv")
    metrics_path.write_text(metrics_path.read_text().replace("1\tsignal\tbold-like", "1\tnoise\tthermal"))

    unedited_result = fmri_tcca.apply("in.nii.gz", "out", noise=[])
    assert unedited_result.metrics["label"][0] == "signal"
    assert unedited_result.metrics["weight"][0] == 0
    np.testing.assert_array_equal(get_data(unedited_result.cleaned), get_data(expected.cleaned))

    edited_result = fmri_tcca.apply("in.nii.gz", "out", noise=[1])
    assert edited_result.metrics["label"][0] == "noise"
    assert edited_result.metrics["weight"][0] == 1
    assert edited_result.sidecar["NoiseComponents"][0] == 1


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_migration_retains_edits_and_confounds(version):
    metrics = pd.read_csv("out_metrics.tsv", sep="\t", dtype={"weight": float})
    sidecar = json.loads(Path("out.json").read_text())
    csf_signal = np.random.default_rng(0).random(48).round(5)
    metrics.loc[0, "label"] = "noise"  # a pending edit
    expected_weights = {"1": 1}
    if version > 1:  # Format 1 has neither weights nor a confounds table.
        metrics.loc[1, ["label", "weight"]] = "noise", 0.5  # an applied edit
        sidecar["Weights"][1] = 0.5
        expected_weights["2"] = 0.5
        confounds = pd.read_csv("out_confounds.tsv", sep="\t").assign(csf=csf_signal)
        confounds.to_csv("out_confounds.tsv", sep="\t", index=False)
    metrics.to_csv("out_metrics.tsv", sep="\t", index=False)
    Path("out.json").write_text(json.dumps(sidecar))

    for _ in range(2):  # The second iteration reads the migrated files.
        result = fmri_tcca.apply("in.nii.gz", "out", "out.nii.gz", overwrite=True)
        assert result.edits["Weights"] == expected_weights
        if version > 1:
            np.testing.assert_array_equal(result.confounds["csf"], csf_signal)


@pytest.mark.parametrize("version", FORMAT_VERSIONS)
def test_overwrite_replaces_only_unedited_results(version):
    has_edits = bool(fmri_tcca.apply("in.nii.gz", "out").edits["Weights"])
    run_cli("denoise", "in.nii.gz", "out.nii.gz", "--overwrite", "--components", 5, status=4 if has_edits else 0)
