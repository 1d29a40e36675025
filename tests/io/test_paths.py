"""Symbolic links, file permissions and non-ASCII file names."""

import errno
import subprocess
from pathlib import Path

from helpers import run_cli, start_process

import fmri_tcca


def test_annexed_file_uses_symlink_name(bold_path):
    """In a DataLad dataset, only the link has the BIDS name and a sidecar."""
    annex_path = bold_path.rename("MD5E-s1--abc.nii.gz")
    Path("sub-1_bold.nii.gz").symlink_to(annex_path)
    Path("sub-1_bold.json").write_text('{"RepetitionTime": 1.7}')
    sidecar = fmri_tcca.denoise("sub-1_bold.nii.gz").sidecar
    assert sidecar["Input"] == "sub-1_bold.nii.gz"
    assert sidecar["RepetitionTime"] == 1.7

    annex_path.unlink()
    assert "datalad get" in run_cli("denoise", "sub-1_bold.nii.gz", "out.nii", status=3)


def test_unreadable_input_reports_permission_error(bold_path, monkeypatch):
    def raise_permission_error(*arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "open", raise_permission_error)
    assert "Check its permissions" in run_cli("denoise", bold_path, "out.nii", "--threads", 1, status=3)


def test_restricted_environment_writes_non_ascii_filename(bold_path):
    """A cluster job may have a read-only home directory and input, an ASCII locale and no terminal."""
    home_directory = Path("home").absolute()
    home_directory.mkdir(0o555)
    bold_path.chmod(0o444)
    environment = {"HOME": str(home_directory), "LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    process = start_process(
        "denoise", bold_path, "<b> 'é' 脳.nii.gz", "--report", env=environment, stdin=subprocess.DEVNULL
    )
    _, stderr = process.communicate()
    assert stderr == ""
    assert process.returncode == 0
    assert Path("<b> 'é' 脳_report.html").exists()
    assert not list(home_directory.iterdir())
