"""The size and memory limits, and the peak memory and termination of a large job."""

import json
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import make_image, read_directory, run_cli, save_image, start_process, wait_until

from fmri_tcca import parallel
from fmri_tcca.io.tables import confounds_table, regressors
from fmri_tcca.parameters import Inputs, Settings
from fmri_tcca.workflow import limits
from fmri_tcca.workflow.validation import validate_inputs

BRAIN_VOXEL_COUNT = 40**3  # in `large_bold_path`


@pytest.fixture(scope="module")
def large_bold_path(small_simulation, tmp_path_factory):
    """The path of a 98 MB run, which dominates a job's memory and takes long enough to write to be interrupted."""
    data = np.random.default_rng(0).normal(20, 5, (64, 64, 40, 300)).astype(np.int16, order="F")
    data[12:52, 12:52] += 1000
    return save_image(make_image(small_simulation.bold, data), tmp_path_factory.mktemp("large") / "large.nii")


def test_excessive_volume_count_is_rejected(small_simulation, tmp_path):
    image = make_image(small_simulation.bold, np.zeros((2, 2, 2, 20_001), "u1"))
    path = save_image(image, tmp_path / "long.nii")
    assert "20,000 volumes" in run_cli("denoise", path, tmp_path / "out.nii", status=5)


@pytest.mark.parametrize(
    ("series_mib", "available_mib", "expected"), [(25, 1500, True), (25, 1499, False), (49, 100_000, False)]
)
def test_concurrent_fits_require_small_series_and_memory(monkeypatch, series_mib, available_mib, expected):
    monkeypatch.setattr(limits, "get_available_memory", lambda: available_mib * 2**20)
    with parallel.set_thread_count(4):
        assert limits.can_fit_concurrently(series_mib * 2**20) is expected


def test_job_exceeding_available_memory_is_rejected(bold_path, monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 2**20)
    assert "GiB of memory" in run_cli("denoise", bold_path, "out.nii", status=5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("options", [{}, {"thermal": True}, {"low_pass": 0.1, "high_pass": 100}])
def test_memory_formula_bounds_peak_usage(large_bold_path, tmp_path, options):
    script = (
        f"import sys, fmri_tcca; fmri_tcca.denoise(*sys.argv[1:], threads=2, **{options});"
        "print(open('/proc/self/status').read())"
    )
    command = [sys.executable, "-c", script, large_bold_path, tmp_path / "out.nii.gz"]
    process_status = subprocess.check_output(command, text=True)
    peak_bytes = 1024 * int(process_status.split("VmHWM:")[1].split()[0])
    settings = Settings(**options)
    estimated_bytes = validate_inputs(Inputs(large_bold_path), settings).estimate_memory(settings, BRAIN_VOXEL_COUNT)
    assert 0.5 * estimated_bytes < peak_bytes < estimated_bytes


def test_memory_formula_bounds_wide_table(tmp_path):
    matrix = np.random.default_rng(0).standard_normal((300, 500))
    matrix[0, 0] = np.nan
    path = tmp_path / "confounds.tsv"
    pd.DataFrame(matrix).add_prefix("column_").to_csv(path, sep="\t", index=False, na_rep="n/a")
    tracemalloc.start()
    try:
        input_confounds = regressors.read_confounds([path], len(matrix))[1]
        json_text = confounds_table.format_input_confounds(input_confounds)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < limits.BYTES_PER_TABLE_CELL * matrix.size
    assert json.loads(json_text)["Columns"]["column_0"] == [None, *matrix[1:, 0]]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_signal_during_write_preserves_outputs(bold_path, large_bold_path, signal_number):
    def reset_interrupt_handler():
        """Restore SIGINT in the child, because a test runner in the background ignores it."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    run_cli("denoise", bold_path, "out.nii.gz")
    original_files = read_directory(Path())
    process = start_process(
        "denoise", large_bold_path, "out.nii.gz", "--overwrite", "--threads", 1, preexec_fn=reset_interrupt_handler
    )
    wait_until(lambda: any(path.stat().st_size for path in Path().glob(".out.nii.gz.*")))
    process.send_signal(signal_number)
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    if signal_number == signal.SIGKILL:
        # A killed process leaves its temporary files, and the next job removes them.
        final_files = {path: content for path, content in read_directory(Path()).items() if path.suffix != ".partial"}
        assert final_files == original_files
        run_cli("denoise", bold_path, "out.nii.gz", "--overwrite")
    else:
        assert process.returncode == 128 + signal_number
    assert read_directory(Path()) == original_files
