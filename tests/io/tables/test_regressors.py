"""Reading of motion parameters, confounds and events as regressors."""

from pathlib import Path

import numpy as np
import pytest
from helpers import correlate_columns, make_motion_columns, run_cli, write_events, write_json, write_table
from nilearn.glm.first_level import compute_regressor

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.io.images.timing import Timing
from fmri_tcca.io.tables import regressors
from fmri_tcca.io.tables.delimited import read_table

VOLUME_COUNT = 72  # of `small_simulation`


def convert_to_afni(motion):
    """Return `motion` in AFNI's layout: rotations about z, x and y in degrees, then translations along them."""
    return np.c_[np.degrees(motion[:, [5, 3, 4]]), motion[:, [2, 0, 1]]]


@pytest.mark.parametrize("delimiter", ["  ", "\t", ",", ", ", " \t"])
def test_motion_formats_yield_same_parameters(small_simulation, tmp_path, delimiter):
    motion = small_simulation.motion
    cases = [
        ("mc.par", motion[:, [3, 4, 5, 0, 1, 2]], ""),
        ("rp_run.txt", motion, ""),
        ("dfile.1D", convert_to_afni(motion), "3dvolreg, roll; pitch"),
    ]
    for filename, values, comment in cases:
        np.savetxt(tmp_path / filename, values, delimiter=delimiter, header=comment)
        np.testing.assert_allclose(regressors.read_motion(tmp_path / filename, None, VOLUME_COUNT), motion)

    unrecognised_path = (tmp_path / "mc.par").rename(tmp_path / "motion.txt")
    np.testing.assert_allclose(regressors.read_motion(unrecognised_path, "fsl", VOLUME_COUNT), motion)
    with pytest.raises(fmri_tcca.TccaError, match="`motion_format`"):
        regressors.read_motion(unrecognised_path, None, VOLUME_COUNT)


def test_motion_accepts_extra_columns_and_headers(small_simulation, tmp_path):
    motion = small_simulation.motion
    volume_indices = np.arange(VOLUME_COUNT)
    afni_motion = convert_to_afni(motion)
    hcp_motion = np.c_[motion[:, :3], np.degrees(motion[:, 3:])]
    cases = [
        ("seven.1D", np.c_[volume_indices, afni_motion], ""),
        ("nine.1D", np.c_[volume_indices, afni_motion, volume_indices + 9.5, volume_indices + 3.5], ""),
        ("Movement_Regressors.txt", np.c_[hcp_motion, hcp_motion], ""),
        ("mc.par", np.roll(motion, 3, 1), "rx ry rz tx ty tz"),
        ("named.tsv", motion[:, ::-1], "rot_z rot_y rot_x trans_z trans_y trans_x"),
    ]
    for filename, values, header in cases:
        np.savetxt(tmp_path / filename, values, header=header, comments="")
        np.testing.assert_allclose(regressors.read_motion(tmp_path / filename, None, VOLUME_COUNT), motion)

    np.savetxt(tmp_path / "wide.1D", np.c_[afni_motion, volume_indices])
    with pytest.raises(fmri_tcca.InputError, match="the first is not a volume index"):
        regressors.read_motion(tmp_path / "wide.1D", None, VOLUME_COUNT)


def test_legacy_fmriprep_confounds_are_read(small_simulation, bold_path):
    """A selected column may have a missing value only in its first row."""
    columns = dict(zip(["X", "Y", "Z", "RotX", "RotY", "RotZ"], small_simulation.motion.T))
    columns["FramewiseDisplacement"] = ["n/a", *range(1, VOLUME_COUNT)]
    columns["Unused"] = ["n/a"] * VOLUME_COUNT
    columns |= {f"NonSteadyStateOutlier0{index}": np.eye(VOLUME_COUNT)[index] for index in range(2)}
    path = write_table(Path("confounds.tsv"), columns)

    sidecar = fmri_tcca.denoise(bold_path, confounds=path, confound_columns=["framewise_displacement"]).sidecar
    assert sidecar["DummyVolumes"] == [0, 1]
    assert sidecar["Regressors"]["confounds"][:3] == [[1], [1], [2]]
    np.testing.assert_allclose(sidecar["Regressors"]["motion"], small_simulation.motion)

    message = run_cli("denoise", bold_path, "out.nii", "--confounds", path, "--confound-columns", "unused", status=3)
    assert "row 2 (line 3), column Unused" in message


@pytest.mark.parametrize("cell", ["1,250", "1,250.5"])
def test_ambiguous_confound_value_is_rejected(tmp_path, cell):
    path = write_table(tmp_path / "confounds.tsv", {"csf": [980.5, cell, 990.5]})
    path.write_text(path.read_text().replace("\n", "\t0\n"))  # A second column makes the tab the delimiter.
    with pytest.raises(fmri_tcca.InputError, match=r"row 2 .* column csf: .* is ambiguous"):
        regressors.read_confounds([path], 3)


def test_regressors_incompatible_with_run_are_rejected(small_simulation, bold_path):
    write_table(Path("short.tsv"), make_motion_columns(small_simulation.motion[1:]))
    write_table(Path("wide.tsv"), {f"a_comp_cor_{index:02}": np.eye(VOLUME_COUNT)[index] for index in range(60)})
    write_events(Path("milliseconds.tsv"), [(0, 1000, "a"), (16000, 1000, "a"), (32000, 1000, "a")])
    expected_causes = {
        "--confounds short.tsv": "71 rows for 72 volumes",
        "--confounds wide.tsv --confound-columns a_comp_cor_*": "too few for 60 regressors",
        "--confounds wide.tsv --confound-columns csf": "no columns named 'csf'",
        "--confound-columns csf": "--confounds",
        "--high-pass 5": "longer period",
        "--events milliseconds.tsv": "in seconds",
    }
    for options, expected_cause in expected_causes.items():
        assert expected_cause in run_cli("denoise", bold_path, "out.nii", *options.split(), status=3)


def test_task_regressor_offset_by_start_time(bold_path):
    """The first block precedes the run."""
    events_path = write_table(Path("events.tsv"), {"onset": range(-26, 150, 32), "duration": [16] * 6})
    write_json(Path("in.json"), StartTime=6)
    sidecar = fmri_tcca.denoise(bold_path, events=events_path).sidecar
    task_regressor = np.array(sidecar["Regressors"]["task"])
    expected = DesignGenerator(None, VOLUME_COUNT, 2).build_blocks(16, 0)
    assert correlate_columns(task_regressor, expected).item() > 0.999


def test_impulse_modelled_and_late_event_dropped(tmp_path):
    events = read_table(write_events(tmp_path / "events.tsv", [(20, 0, "a"), (900, 1, "late")]))
    conditions = regressors.build_condition_regressors(events, Timing(1, "header", 0), 60)
    assert list(conditions) == ["a"]
    assert conditions["a"].argmax() == 25


def test_condition_regressor_matches_nilearn(tmp_path):
    rng = np.random.default_rng(0)
    onsets_s = np.sort(rng.uniform(-10, 190, 20))
    durations_s = rng.uniform(0.5, 12, 20)
    rows = [(onset_s, duration_s, "a") for onset_s, duration_s in zip(onsets_s, durations_s)]
    events = read_table(write_events(tmp_path / "events.tsv", rows))
    conditions = regressors.build_condition_regressors(events, Timing(2, "header", 0), 100)
    expected, _ = compute_regressor([onsets_s, durations_s, np.ones(20)], "spm", np.arange(100) * 2.0)
    np.testing.assert_allclose(conditions["a"], expected[:, 0], atol=0.04)


def test_irregular_events_table_is_read(tmp_path):
    """The table has a missing onset, unbalanced quotation marks and two column names that differ only in case."""
    lines = [
        "onset\tduration\tDuration\ttrial_type",
        '4\t2\t2000\t"say "a"',
        "n/a\t2\t2000\tmissed",
        '20\t2\t2000\t5" disc',
        '40\t2\t2000\t"go"',
    ]
    path = tmp_path / "events.tsv"
    path.write_text("\n".join(lines))
    conditions = regressors.build_condition_regressors(read_table(path), Timing(1, "sidecar", 0), 60)
    peak_indices = {name: time_course.argmax() for name, time_course in conditions.items()}
    assert peak_indices == {'"say "a"': 10, '5" disc': 26, "go": 46}


@pytest.mark.parametrize(
    ("rows", "expected_cause"),
    [("", "has no events"), ("n/a\t1\n", "has no events"), ("0\t16000\n32\t16000\n", "in seconds")],
)
def test_empty_or_implausible_events_are_rejected(bold_path, rows, expected_cause):
    Path("events.tsv").write_text("onset\tduration\n" + rows)
    assert expected_cause in run_cli("denoise", bold_path, "out.nii", "--events", "events.tsv", status=3)
