"""Censoring by DVARS and by list, the motion filter and the minimum duration."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_image, make_motion_columns, read_directory, read_sidecar, run_cli, save_image

import fmri_tcca


@pytest.fixture
def corrupted_path(small_simulation, bold_path):
    """A run with extra noise in volume 30, which raises DVARS at volumes 30 and 31."""
    data = get_data(small_simulation.bold)
    data[..., 30] += 60 * np.random.default_rng(0).standard_normal(data.shape[:3])
    return save_image(make_image(small_simulation.bold, data), bold_path)


def test_criteria_combine_and_apply_repeats_them(corrupted_path):
    Path("volumes.txt").write_text("50\n")
    options = ["--censor-dvars", 2.8, "--censor-volumes", "volumes.txt", "--censor-padding", 1, "--dummy-scans", 2]
    run_cli("denoise", corrupted_path, "out/a.nii", *options)
    expected = [29, 30, 31, 32, 49, 50, 51]
    assert read_sidecar("out/a")["CensoredVolumes"] == expected
    assert np.flatnonzero(pd.read_csv("out/a_confounds.tsv", sep="\t")["keep"] == 0).tolist() == [0, 1, *expected]

    expected_files = read_directory(Path("out"))
    Path("volumes.txt").unlink()
    run_cli("apply", corrupted_path, "out/a", "out/a.nii", "--overwrite")
    assert read_directory(Path("out")) == expected_files


def test_other_space_shares_censored_volumes(small_simulation, corrupted_path):
    result = fmri_tcca.denoise(corrupted_path, censor_dvars=2.8)
    applied = fmri_tcca.apply(small_simulation.bold, result, other_space=True)
    assert applied.sidecar["CensoredVolumes"] == result.sidecar["CensoredVolumes"] == [30, 31]


def test_dvars_column_takes_precedence(corrupted_path):
    confounds = pd.DataFrame({"std_dvars": np.r_[np.nan, np.where(np.arange(1, 72) == 10, 3, 1)]})
    assert fmri_tcca.denoise(corrupted_path, confounds=confounds, censor_dvars=2).sidecar["CensoredVolumes"] == [10]


def test_motion_filter_replaces_displacement_column(bold_path):
    motion = np.zeros((72, 6))
    motion[:, 1] = 0.3 * np.cos(2 * np.pi * 18 / 60 * 2 * (np.arange(72) + 0.5))
    motion[40:, 0] = 0.8
    confounds = pd.DataFrame(make_motion_columns(motion)).assign(framewise_displacement=1.0)
    result = fmri_tcca.denoise(bold_path, confounds=confounds, censor=0.4, motion_filter=(16, 20))
    assert result.sidecar["CensoredVolumes"] == [40]
    assert result.confounds["framewise_displacement"].median() < 0.05


def test_short_run_fails_with_cause_in_group_table(small_simulation, bold_path):
    save_image(small_simulation.bold.slicer[...], Path("other.nii"))
    Path("in.txt").write_text("10-19")
    Path("other.txt").write_text("10-18")
    table = fmri_tcca.batch([bold_path, "other.nii"], "out", censor_volumes="{dir}/{name}.txt", min_duration=126)
    assert (table["status"] == "failed").tolist() == [True, False]
    run_cli("group", "out")
    assert "retains only 124 s (62 of 72 volumes), and --min-duration is 126 s" in Path("out/group.tsv").read_text()


def test_changed_list_invalidates_study_result(bold_path):
    run_cli("batch", bold_path, "--out-dir", "out", "--censor-volumes", "5")
    run_cli("batch", bold_path, "--out-dir", "out", "--censor-volumes", "6", "--overwrite")
    assert read_sidecar("out/in_desc-tcca_bold")["CensoredVolumes"] == [6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censor_padding": 1}, "`censor_padding` requires"),
        ({"motion_filter": (12, 20)}, "`motion_filter` requires the six motion parameters"),
        ({"motion_filter": (20, 12)}, "two ascending rates"),
        ({"motion_filter": (0.2, 0.4)}, "breaths per minute"),
        ({"censor_dvars": 50}, "from 0.5 to 10"),
    ],
)
def test_invalid_options_rejected(small_simulation, options, message):
    with pytest.raises(fmri_tcca.InputError, match=message):
        fmri_tcca.denoise(small_simulation.bold, **options)
