"""Mutual exclusion between jobs that share an output directory."""

import errno
import fcntl
from pathlib import Path

import pytest
from helpers import read_directory, run_cli, save_image, start_process

import fmri_tcca
from fmri_tcca.io.results import atomic_write


def test_second_writer_rejected_while_first_completes(bold_path):
    def run_second_writer(stage, fraction):
        if stage == "fitting":
            assert "another job" in run_cli("denoise", bold_path, "out/a.nii", "--tr", 3, "--overwrite", status=4)

    fmri_tcca.denoise(bold_path, "out/a.nii", progress=run_second_writer)
    fmri_tcca.denoise(bold_path, "expected/a.nii")
    assert read_directory(Path("out")) == read_directory(Path("expected"))


def test_concurrent_studies_process_runs_once(small_simulation, tmp_path):
    input_directory = tmp_path / "in"
    output_directory = tmp_path / "out"
    for subject in range(6):
        save_image(small_simulation.bold, input_directory / f"sub-{subject}/func/sub-{subject}_task-rest_bold.nii")
    processes = [start_process("bids", input_directory, output_directory, "participant", "--jobs", 1) for _ in range(2)]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs

    summary_lines = [stdout.splitlines()[-1] for stdout, _ in outputs]
    status_counts = [entry.split() for line in summary_lines for entry in line.split(", ")]
    assert sum(int(count) for count, status in status_counts if status == "done") == 6
    fmri_tcca.bids(input_directory, tmp_path / "expected")
    assert read_directory(output_directory) == read_directory(tmp_path / "expected")


def test_file_system_without_locks_is_writable(bold_path, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    Path("out").mkdir()
    atomic_write.get_temporary_path(Path("out/in_desc-tcca_bold.nii.gz")).write_text("left by a killed job")
    assert fmri_tcca.batch(bold_path, "out")["status"].tolist() == ["done"]
    assert [path.name for path in Path("out").glob(".*")] == [".fmri-tcca"]


def test_failed_job_releases_lock(tmp_path):
    target = tmp_path / "out"
    with pytest.raises(ZeroDivisionError), atomic_write.write_atomically([target]):
        raise ZeroDivisionError
    with atomic_write.write_atomically([target]) as writer:
        writer.write_content(target, "content")
    assert read_directory(tmp_path) == {Path("out"): b"content"}
