"""One framewise displacement is used for censoring, the confounds table, the sidecar and the report."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_motion_columns, run_cli

import fmri_tcca

VOLUME_COUNT = 72
ABRUPT_MOTION_VOLUME = 40
THRESHOLD_MM = 0.3
DISPLACEMENT_COLUMN = "framewise_displacement"


def compute_displacement(confounds, radius_mm):
    """Return the framewise displacement in mm from the motion columns of `confounds`. Its first value is NaN."""
    differences = confounds.filter(regex="^(trans|rot)_").diff().abs()
    return (differences * [1, 1, 1, radius_mm, radius_mm, radius_mm]).sum(axis=1, skipna=False)


def find_censored_volumes(displacement_mm):
    return np.flatnonzero(displacement_mm > THRESHOLD_MM).tolist()


@pytest.fixture
def confounds():
    """A rodent's confounds. At a head radius of 5 mm, only `ABRUPT_MOTION_VOLUME` exceeds `THRESHOLD_MM`."""
    motion = np.random.default_rng(0).standard_normal((VOLUME_COUNT, 6)) * np.repeat([0.005, 0.0015], 3)
    motion[ABRUPT_MOTION_VOLUME:, 0] += 0.5
    table = pd.DataFrame(make_motion_columns(motion))
    table[DISPLACEMENT_COLUMN] = compute_displacement(table, 5)
    return table


@pytest.mark.parametrize(
    ("column_pattern", "head_radius", "expected_radius_mm", "expected_source", "expected_phrase"),
    [
        (".", None, 5, "confounds", "taken from the input confounds table"),
        (DISPLACEMENT_COLUMN, None, 5, "confounds", "taken from the input confounds table"),
        (".", 35, 35, "motion", "head radius of 35 mm"),
        ("^(trans|rot)_", None, 50, "motion", "head radius of 50 mm"),
    ],
)
def test_displacement_consistent_across_outputs(
    bold_path, confounds, column_pattern, head_radius, expected_radius_mm, expected_source, expected_phrase
):
    expected_mm = compute_displacement(confounds, expected_radius_mm)
    input_table = confounds.filter(regex=column_pattern)

    fitted = fmri_tcca.denoise(bold_path, "a.nii", confounds=input_table, censor=THRESHOLD_MM, head_radius=head_radius)
    applied = fmri_tcca.apply(bold_path, "a", "b.nii", report=True)

    for result in (fitted, applied):
        assert result.sidecar["CensoredVolumes"] == find_censored_volumes(expected_mm)
        assert result.sidecar["DisplacementFrom"] == expected_source
        assert result.sidecar["MeanFramewiseDisplacement"] == pytest.approx(expected_mm.mean(), abs=1e-4)
        np.testing.assert_allclose(result.confounds[DISPLACEMENT_COLUMN], expected_mm)
        descriptions = json.loads(result.files["descriptions"].read_text())
        assert expected_phrase in descriptions[DISPLACEMENT_COLUMN]["Description"]
    np.testing.assert_array_equal(get_data(applied.cleaned), get_data(fitted.cleaned))
    report_html = applied.files["report"].read_text()
    assert expected_phrase in report_html
    plotted_mm = json.loads(re.search(r'"motion":(\[.*?\])', report_html)[1])
    np.testing.assert_allclose(plotted_mm[1:], expected_mm[1:], rtol=1e-3)


def test_sidecar_without_displacement_retains_censoring(bold_path, confounds):
    options = {"confounds": confounds, "censor": THRESHOLD_MM, "head_radius": 50}
    fitted = fmri_tcca.denoise(bold_path, "a.nii", keep_kinds=["local"], **options)  # as format 6 did
    sidecar = json.loads(Path("a.json").read_text())
    del sidecar["Regressors"]["displacement"]
    del sidecar["DisplacementFrom"]
    sidecar["FormatVersion"] = 6  # the last format that could lack them
    del sidecar["Settings"]["head_radius"]
    Path("a.json").write_text(json.dumps(sidecar))

    applied = fmri_tcca.apply(bold_path, "a", "b.nii")

    assert applied.sidecar["CensoredVolumes"] == find_censored_volumes(compute_displacement(confounds, 50))
    np.testing.assert_array_equal(get_data(applied.cleaned), get_data(fitted.cleaned))


@pytest.mark.parametrize("missing_rows", [[ABRUPT_MOTION_VOLUME], slice(None)])
def test_missing_displacement_computed_from_motion(bold_path, confounds, missing_rows):
    confounds.loc[missing_rows, DISPLACEMENT_COLUMN] = np.nan
    expected_mm = confounds[DISPLACEMENT_COLUMN].fillna(compute_displacement(confounds, 50))
    result = fmri_tcca.denoise(bold_path, confounds=confounds, censor=THRESHOLD_MM)
    assert result.sidecar["CensoredVolumes"] == find_censored_volumes(expected_mm)


@pytest.mark.parametrize("invalid_value", [np.nan, -0.1, np.inf])
def test_invalid_displacement_rejected_only_for_censoring(bold_path, confounds, invalid_value):
    confounds.loc[9, DISPLACEMENT_COLUMN] = invalid_value
    confounds[[DISPLACEMENT_COLUMN]].to_csv("confounds.tsv", sep="\t", index=False, na_rep="n/a")

    message = run_cli("denoise", bold_path, "a.nii", "--confounds", "confounds.tsv", "--censor", THRESHOLD_MM, status=3)
    uncensored_result = fmri_tcca.denoise(bold_path, confounds="confounds.tsv")

    assert f"confounds.tsv, row 10, column {DISPLACEMENT_COLUMN}" in message
    assert uncensored_result.sidecar["MeanFramewiseDisplacement"] is None


def test_head_radius_requires_motion_parameters(bold_path, confounds):
    with pytest.raises(fmri_tcca.InputError, match="`head_radius` requires the six motion parameters"):
        fmri_tcca.denoise(bold_path, confounds=confounds[[DISPLACEMENT_COLUMN]], head_radius=5)
