"""Tests of `batch`: output directories, path placeholders and in-memory inputs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    get_data,
    make_image,
    make_motion_columns,
    read_directory,
    read_sidecar,
    run_cli,
    save_image,
    write_table,
)

import fmri_tcca

SUBJECTS = ("01", "02")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def simulations():
    """A different simulated run for each subject."""
    return {
        subject: fmri_tcca.simulate(seed=seed, shape=(14, 16, 12), volumes=64) for seed, subject in enumerate(SUBJECTS)
    }


def make_in_memory_inputs(simulation, variant):
    """Return in-memory arguments by test case. Their content depends on the integer `variant`."""
    events = [(onset + 4 * variant, duration, name) for onset, duration, name in simulation.events]
    motion = simulation.motion * (1 + variant)
    confounds = make_motion_columns(simulation.motion) | {"csf": motion[:, 0]}
    mask = get_data(simulation.mask)
    mask[: 4 + variant] = 0
    return {
        "events frame": {"events": pd.DataFrame(events, columns=["onset", "duration", "trial_type"])},
        "events list": {"events": events},
        "motion array": {"motion": motion},
        "confounds array": {"confounds": motion},
        "confounds frame": {"confounds": pd.DataFrame(confounds)},
        "mask array": {"mask": mask > 0},
        "mask image": {"mask": make_image(simulation.mask, mask)},
    }


def test_placeholders_expand_per_run_directory(bold_path, small_simulation):
    """The outputs mirror the three input directories. The third run fails until it has a confounds table."""
    for number in (1, 2, 3):
        Path(f"s{number}").mkdir()
        shutil.copy(bold_path, f"s{number}/func.nii.gz")
    outlier_column = {"motion_outlier00": np.eye(72)[9]}
    write_table(Path("s1/func.tsv"), make_motion_columns(small_simulation.motion))
    write_table(Path("s2/func.tsv"), make_motion_columns(2 * small_simulation.motion) | outlier_column)
    options = "--out-dir out --confounds {dir}/{name}.tsv --confound-columns trans_x,motion_outlier* --thermal --jobs 1"
    arguments = ["batch", *Path().glob("s*/func.nii.gz"), *options.split()]

    terminal_output = run_cli(*arguments, status=1)
    assert "2 done, 1 failed" in terminal_output
    assert "s1/func.nii.gz: Thermal denoising" in terminal_output
    first_sidecar = read_sidecar("out/s1/func_desc-tcca_bold")
    second_sidecar = read_sidecar("out/s2/func_desc-tcca_bold")
    assert len(first_sidecar["Regressors"]["confounds"][0]) == 1
    assert len(second_sidecar["Regressors"]["confounds"][0]) == 2
    expected_displacement = 2 * first_sidecar["MeanFramewiseDisplacement"]
    assert second_sidecar["MeanFramewiseDisplacement"] == pytest.approx(expected_displacement, rel=0.01)
    assert "3 runs, 0 flagged, 1 failed" in run_cli("group", "out")
    assert "func.tsv does not exist" in Path("out/group.html").read_text()

    shutil.copy("s1/func.tsv", "s3")
    run_cli(*arguments)
    assert "failed" not in run_cli("group", "out")


def test_placeholders_expand_bids_entities(simulations, small_simulation):
    simulation = simulations["01"]
    data = get_data(simulation.bold)
    prefix = "in/sub-01/func/sub-01_task-rest"
    input_path = save_image(make_image(simulation.bold, data), Path(f"{prefix}_space-T1w_desc-preproc_bold.nii"))
    save_image(small_simulation.mask, Path(f"{prefix}_space-T1w_desc-brain_mask.nii"))
    confounds = make_motion_columns(simulation.motion) | {"csf": data[7, 8, 6]}
    write_table(Path(f"{prefix}_desc-confounds_timeseries.tsv"), confounds)

    table = fmri_tcca.batch(
        input_path,
        "out",
        mask="{dir}/{entities}_desc-brain_mask.nii",
        confounds="{dir}/{acquisition}_desc-confounds_timeseries.tsv",
    )
    [run_name] = table["output"]
    sidecar = read_sidecar(f"out/{run_name}")
    assert sidecar["MaskFrom"] == "given"
    assert "motion" in sidecar["Regressors"]


def test_output_paths_independent_of_invocation(simulations):
    """One call for each relative path writes the same files as a single call with absolute paths."""
    input_paths = [save_image(simulations[subject].bold, Path(f"s{subject}/func.nii")) for subject in SUBJECTS]
    for input_path in input_paths:
        run_cli("batch", input_path, "--out-dir", "separate", "--overwrite")
    fmri_tcca.batch(Path().absolute().glob("s0*/func.nii"), "combined")

    differing_items = read_directory(Path("separate")).items() ^ read_directory(Path("combined")).items()
    assert sorted({path for path, _ in differing_items}) == []
    assert Path("separate/s02/func_desc-tcca_bold.nii.gz").exists()
    assert "1 skipped" in run_cli("batch", "s01/func.nii", "--out-dir", "combined")


def test_temporary_inputs_keep_distinct_outputs(simulations):
    """The inputs have the same file name and never exist together, so only the manifest distinguishes them."""
    for subject in SUBJECTS * 2:
        input_path = save_image(simulations[subject].bold, Path(f"p{subject}/first/func.nii"))
        table = fmri_tcca.batch(str(input_path), "out", overwrite=True)
        shutil.rmtree(f"p{subject}")
    assert len(table) == 2
    input_checksums = {read_sidecar(f"out/{run_name}")["InputChecksum"] for run_name in table["run"]}
    assert len(input_checksums) == 2


@pytest.mark.parametrize(
    "case",
    ["events frame", "events list", "motion array", "confounds array", "confounds frame", "mask array", "mask image"],
)
def test_in_memory_inputs_match_denoise(small_simulation, bold_path, case):
    """A rerun also compares the inputs by content: it skips an equal copy, and reports a changed one."""
    output_path = Path("out/in_desc-tcca_bold.nii.gz")
    inputs = make_in_memory_inputs(small_simulation, variant=0)[case]
    assert fmri_tcca.batch(bold_path, "out", **inputs)["status"][0] != "failed"
    np.testing.assert_array_equal(get_data(output_path), get_data(fmri_tcca.denoise(bold_path, **inputs).cleaned))

    inode = output_path.stat().st_ino
    equal_inputs = make_in_memory_inputs(small_simulation, variant=0)[case]
    assert fmri_tcca.batch(bold_path, "out", **equal_inputs)["status"][0] != "failed"
    assert output_path.stat().st_ino == inode

    changed_inputs = make_in_memory_inputs(small_simulation, variant=1)[case]
    assert "from other inputs" in fmri_tcca.batch(bold_path, "out", **changed_inputs)["notes"][0]


@pytest.mark.parametrize("parameter", ["files", "echoes", "surface"])
def test_per_run_images_must_be_paths(small_simulation, bold_path, parameter):
    arguments = {"files": bold_path, "out_dir": "out"} | {parameter: [small_simulation.bold] * 2}
    with pytest.raises(fmri_tcca.InputError, match=f"`{parameter}` must be a path; got Nifti1Image"):
        fmri_tcca.batch(**arguments)
    assert not Path("out").exists()
