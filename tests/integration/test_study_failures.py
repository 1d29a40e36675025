"""Tests of how a study reports failures when the disk is full."""

import errno
import os
from pathlib import Path

import pytest
from helpers import save_image

import fmri_tcca
from fmri_tcca.io.results import atomic_write

RUN_PATH = Path("in/sub-01/func/sub-01_task-rest_bold.nii")


@pytest.fixture(autouse=True)
def study_directory(small_simulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(small_simulation.bold, RUN_PATH)


def simulate_full_disk(monkeypatch):
    """Make every write to a temporary output file fail with ENOSPC."""

    def raise_no_space(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fail_write(writer, target, content):
        with atomic_write.convert_write_errors(target):
            raise_no_space()

    monkeypatch.setattr(atomic_write.AtomicWriter, "write_content", fail_write)
    monkeypatch.setattr(Path, "write_bytes", raise_no_space)


@pytest.mark.parametrize(
    ("run_study", "input_path"), [(fmri_tcca.batch, RUN_PATH), (fmri_tcca.bids, "in")], ids=["batch", "bids"]
)
def test_rerun_on_full_disk_returns_failed(run_study, input_path, monkeypatch):
    assert run_study(input_path, "out")["status"].tolist() == ["done"]
    simulate_full_disk(monkeypatch)
    table = run_study(input_path, "out", high_pass=60, overwrite=True)
    assert table["status"].tolist() == ["failed"]
    assert "No space left on device" in table["notes"][0]
    assert not list(Path("out").rglob("*_failure.json"))
    assert not list(Path("out").rglob("*.partial"))


def test_first_batch_on_full_disk_returns_failed(monkeypatch):
    simulate_full_disk(monkeypatch)
    assert fmri_tcca.batch(RUN_PATH, "out")["status"].tolist() == ["failed"]


def test_unwritable_dataset_description_raises_error(monkeypatch):
    simulate_full_disk(monkeypatch)
    with pytest.raises(fmri_tcca.OutputError, match=r"dataset_description\.json cannot be written"):
        fmri_tcca.bids("in", "out")
