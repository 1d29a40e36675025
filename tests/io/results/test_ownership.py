"""The rules for which existing files a job may replace."""

import shutil
from pathlib import Path

from helpers import read_directory, run_cli, save_image


def test_rerun_requires_overwrite_and_reproduces_bytes(bold_path):
    run_cli("denoise", bold_path, "out.nii.gz", "--report")
    original_files = read_directory(Path())
    assert "--overwrite" in run_cli("denoise", bold_path, "out.nii.gz", status=4)
    assert "out_components.nii.gz exists" in run_cli("denoise", bold_path, "out.nii", status=4)
    run_cli("denoise", bold_path, "out.nii.gz", "--overwrite", "--report", "--threads", 1)
    assert read_directory(Path()) == original_files


def test_overwrite_never_replaces_inputs(bold_path, small_simulation):
    """The outputs collide with the run, its two links, its sidecar and the mask, in that order."""
    Path("symlink.nii.gz").symlink_to(bold_path)
    Path("hardlink.nii.gz").hardlink_to(bold_path)
    mask_path = save_image(small_simulation.mask, Path("out_mask.nii.gz"))
    original_files = read_directory(Path())
    for output_name in ("in.nii.gz", "symlink.nii.gz", "hardlink.nii.gz", "in.nii", "out.nii.gz"):
        message = run_cli("denoise", bold_path, output_name, "--overwrite", "--mask", mask_path, status=4)
        assert "would replace the input" in message
    assert read_directory(Path()) == original_files


def test_third_party_files_preserved_and_reported(bold_path):
    Path("fsl.ica").mkdir()
    conflicting_names = ["out.json", "out_mask.nii.gz", "fsl.ica/melodic_mix"]
    for name in (*conflicting_names, "fsl.ica/log.txt"):
        Path(name).write_text('{"EchoTime": 0.03}')
    original_files = read_directory(Path())
    message = run_cli("denoise", bold_path, "out.nii.gz", "--overwrite", "--melodic", "fsl.ica", status=4)
    for name in conflicting_names:
        assert f"{name} exists, and belongs to another run or program" in message
    assert read_directory(Path()) == original_files


def test_replacing_other_run_requires_same_output(bold_path):
    run_cli("denoise", bold_path, "out.nii.gz")
    other_path = shutil.copy(bold_path, "other.nii.gz")
    expected_cause = "out.json exists, and belongs to another run"
    assert expected_cause in run_cli("denoise", other_path, "out.nii", "--overwrite", status=4)
    assert expected_cause in run_cli("decompose", other_path, "out", "--overwrite", status=4)
    run_cli("denoise", other_path, "out.nii.gz", "--overwrite")


def test_overwrite_removes_stale_outputs(bold_path):
    run_cli("denoise", bold_path, "out.nii.gz", "--report", "--thermal", "--melodic", "view.ica")
    run_cli("denoise", bold_path, "out.nii.gz", "--overwrite", "--melodic", "view.ica")
    assert not Path("out_report.html").exists()
    assert not Path("out_noise.nii.gz").exists()
