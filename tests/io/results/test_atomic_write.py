"""Atomic writes: failures and concurrent writers leave no partial file under a final name."""

import errno
import itertools
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import read_directory, run_cli, start_process

import fmri_tcca
from fmri_tcca.io.results import atomic_write, locking


def truncate_gzip(path):
    """Remove the end of `path`, so that its header is valid but reading its data fails with exit status 3."""
    path.write_bytes(path.read_bytes()[:-9])


def write_unrelated_file(bold_path):
    Path("out.nii").write_text("written by another program")


def run_competing_job(bold_path):
    if not Path("out.nii").exists():
        fmri_tcca.denoise(bold_path, "out.nii", tr=3)


@pytest.mark.parametrize(
    "output_name", ["in.nii.gz/out.nii", pytest.param("x" * 300 + ".nii", id="name_too_long"), "out.mgz"]
)
def test_unwritable_output_rejected_before_reading(bold_path, output_name):
    truncate_gzip(bold_path)
    run_cli("denoise", bold_path, output_name, status=4)


def test_created_directories_removed_on_failure(bold_path):
    run_cli("denoise", bold_path, "out/raw/a.nii.gz")
    truncate_gzip(bold_path)
    run_cli("denoise", bold_path, "other/raw/a.nii.gz", status=3)
    assert Path("out/raw/a.json").exists()
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("max_file_bytes", "expected_cause"), [(100_000, "TMPDIR"), (500_000, "out.nii cannot be written")]
)
def test_full_disk_preserves_previous_outputs(bold_path, max_file_bytes, expected_cause):
    """The lower limit is reached by the scratch file, and the higher one by the output image."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    run_cli("denoise", bold_path, "out.nii")
    original_files = read_directory(Path())
    process = start_process("denoise", bold_path, "out.nii", "--overwrite", "--tr", 3, preexec_fn=limit_file_size)
    _, stderr = process.communicate()
    assert process.returncode == 4
    assert expected_cause in stderr
    assert stderr.count("\n") == 1
    assert read_directory(Path()) == original_files


def test_failed_rename_rolls_back_commit(bold_path, monkeypatch):
    run_cli("denoise", bold_path, "out.nii.gz", "--report")
    original_files = read_directory(Path())
    original_replace = Path.replace

    def fail_mixing_rename(path, destination):
        if path.name == ".out_mixing.tsv.new.partial":
            raise OSError(errno.EIO, "Input/output error")
        return original_replace(path, destination)

    monkeypatch.setattr(Path, "replace", fail_mixing_rename)
    run_cli("denoise", bold_path, "out.nii.gz", "--overwrite", "--tr", 3, status=4)
    assert read_directory(Path()) == original_files


@pytest.mark.parametrize("interrupted_rename_number", range(1, 6))
def test_interrupt_after_rename_rolls_back_commit(tmp_path, monkeypatch, interrupted_rename_number):
    """Python raises a signal that arrives during a rename only after the file has moved."""
    stale_path = tmp_path / "stale"
    stale_path.write_text("stale")
    existing_target = tmp_path / "existing"
    existing_target.write_text("old")
    targets = [tmp_path / "first", existing_target, tmp_path / "last"]
    original_files = read_directory(tmp_path)
    original_replace = Path.replace
    rename_numbers = itertools.count(1)

    def interrupt_after_rename(path, destination):
        new_path = original_replace(path, destination)
        if next(rename_numbers) == interrupted_rename_number:
            raise KeyboardInterrupt
        return new_path

    monkeypatch.setattr(Path, "replace", interrupt_after_rename)
    with pytest.raises(KeyboardInterrupt), atomic_write.write_atomically(targets, [stale_path]) as writer:
        writer.write_content(existing_target, "new")
    assert read_directory(tmp_path) == original_files


def test_rollback_ignores_abandoned_backup(tmp_path, monkeypatch):
    """A backup that a killed job left must not replace a newer target."""
    target = tmp_path / "out"
    target.write_text("newer")
    atomic_write.get_temporary_path(target, "old").write_text("older")
    original_replace = Path.replace

    def fail_target_rename(path, destination):
        if path == target:
            raise PermissionError
        return original_replace(path, destination)

    monkeypatch.setattr(Path, "replace", fail_target_rename)
    with pytest.raises(fmri_tcca.OutputError), atomic_write.write_atomically([target]):
        pass
    assert target.read_text() == "newer"


@pytest.mark.parametrize(
    ("create_output", "expected_cause"),
    [(write_unrelated_file, "Another process created out.nii"), (run_competing_job, "another job")],
)
def test_concurrently_created_output_is_preserved(bold_path, monkeypatch, create_output, expected_cause):
    monkeypatch.setattr(locking, "lock_file", lambda file: None)  # as on a file system without locks
    concurrent_contents = []

    def create_output_during_fit(stage, fraction):
        if stage == "fitting":
            create_output(bold_path)
            concurrent_contents.append(Path("out.nii").read_bytes())

    with pytest.raises(fmri_tcca.OutputError, match=expected_cause):
        fmri_tcca.denoise(bold_path, "out.nii", progress=create_output_during_fit)
    assert [Path("out.nii").read_bytes()] == concurrent_contents
    assert not list(Path().glob(".*"))


def test_concurrent_group_summaries_all_succeed(bold_path):
    fmri_tcca.batch(bold_path, "out")
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(fmri_tcca.group, ["out"] * 12))
    assert [table["status"].tolist() for table in tables] == [["done"]] * 12


def test_shared_file_complete_during_concurrent_writes(tmp_path):
    path = tmp_path / "shared.json"

    def write_and_read_json(index):
        atomic_write.write_json(path, {"Index": index})
        return path.read_text()

    with ThreadPoolExecutor(4) as pool:
        observed_texts = set(pool.map(write_and_read_json, range(200)))
    complete_texts = {f'{{\n  "Index": {index}\n}}\n' for index in range(200)}
    assert observed_texts <= complete_texts
    assert list(tmp_path.iterdir()) == [path]
