"""Tests of running a study in local processes, in shards and on a Dask cluster."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dask
import psutil
import pytest
from distributed import Future, LocalCluster, get_worker
from helpers import read_directory, run_cli, save_image, start_process, wait_until

import fmri_tcca
from fmri_tcca.parameters import ExecutionOptions, Inputs, Scheduling, Settings
from fmri_tcca.study import batch, executors
from fmri_tcca.study.acquisition import DONE, StatusUpdate
from fmri_tcca.study.image import estimate_image_memory
from fmri_tcca.workflow import limits

INVALID_RUN_INDICES = (3, 50, 55, 60, 69)
GROUP_FILE_COUNT = 3  # the table, the page and their marker
MOCK_PATHS = [Path(f"run-{index}.nii") for index in range(6)]
SHORT_NO_WORKERS_TIMEOUT = {"distributed.scheduler.no-workers-timeout": "50ms"}


class ReferenceStudy(NamedTuple):
    bold_paths: list[Path]
    results: dict[Path, bytes]
    terminal_output: str


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """70 small runs, five of them invalid, with the results of an uninterrupted batch."""
    directory = tmp_path_factory.mktemp("study")
    bold_paths = [directory / f"sub-{index:03}_bold.nii.gz" for index in range(70)]
    images = [fmri_tcca.simulate(seed=seed, shape=(10, 10, 8), volumes=30).bold for seed in range(7)]
    for index, path in enumerate(bold_paths):
        save_image(images[index % 7], path)

    bold_paths[3].write_bytes(bold_paths[3].read_bytes()[:-20])
    bold_paths[50].write_text("not an image")
    bold_paths[55].unlink()
    save_image(images[0].slicer[..., 0], bold_paths[60])
    (directory / "sub-069_bold.json").write_text('{"RepetitionTime": 2000}')

    terminal_output = run_cli("batch", *bold_paths, "--out-dir", directory / "out", "--jobs", 2, status=1)
    return ReferenceStudy(bold_paths, read_results(directory / "out"), terminal_output)


@pytest.fixture
def mock_acquisitions(monkeypatch):
    """The acquisitions of `MOCK_PATHS`, with their processing replaced by `make_done_updates`."""
    monkeypatch.setattr(executors, "process_acquisition", make_done_updates)
    return plan_acquisitions(MOCK_PATHS)


def plan_acquisitions(bold_paths):
    return batch.plan_acquisitions(bold_paths, Inputs(""), Path("out"), Settings(), ExecutionOptions())


def make_done_updates(acquisition):
    return [StatusUpdate(image, DONE) for image in acquisition]


def start_cluster(worker_count, processes=False):
    """Return a Dask cluster on the loopback interface. Its workers are threads, unless `processes` is true."""
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        processes=processes,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=50,
    )


def collect_outcomes(updates):
    """Return the error, or else the status, of each single-image acquisition."""
    return [update.error or update.status for (update,) in updates]


def count_finished_runs(output_directory):
    return len(list(output_directory.glob("*_bold.json")))


def read_results(output_directory):
    """Return the files' contents, without the manifest, whose input paths are relative to `output_directory`."""
    return {path: content for path, content in read_directory(output_directory).items() if path.suffix != ".run"}


def find_differing_paths(output_directory, expected_results):
    """Return the missing, extra and changed files. A diff of their contents would take pytest minutes."""
    return sorted({path for path, _ in read_results(output_directory).items() ^ expected_results.items()})


def send_sigstop(process):
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


def test_invalid_runs_fail_independently(study, tmp_path):
    assert len(study.results) == 65 * 9 + 5 + GROUP_FILE_COUNT
    assert "65 done, 5 failed" in study.terminal_output
    assert "unexpected" not in study.terminal_output
    error_lines = sorted(line for line in study.terminal_output.splitlines() if line.startswith("Error"))
    for index, line in zip(INVALID_RUN_INDICES, error_lines, strict=True):
        assert study.bold_paths[index].name in line

    single_run_path = tmp_path / "single.nii.gz"
    run_cli("denoise", study.bold_paths[8], single_run_path)
    assert study.results[Path("sub-008_desc-tcca_bold.nii.gz")] == single_run_path.read_bytes()


def test_killed_batch_resumes_with_identical_results(study, tmp_path):
    batch_process = start_process("batch", *study.bold_paths, "--out-dir", tmp_path, "--jobs", 2)
    wait_until(lambda: count_finished_runs(tmp_path) >= 30)
    parent = psutil.Process(batch_process.pid)
    for process in (parent, *parent.children()):
        process.kill()
    batch_process.communicate()

    finished_count = count_finished_runs(tmp_path)
    assert f"{finished_count} skipped" in run_cli("batch", *study.bold_paths, "--out-dir", tmp_path, status=1)
    assert find_differing_paths(tmp_path, study.results) == []


def test_killed_worker_fails_one_run(study, tmp_path):
    def is_writing():
        return any(tmp_path.glob(".*.partial"))

    batch_process = start_process("batch", *study.bold_paths[4:44], "--out-dir", tmp_path, "--jobs", 1)
    wait_until(lambda: count_finished_runs(tmp_path) >= 3)
    children = psutil.Process(batch_process.pid).children()
    worker = next(child for child in children if "spawn_main" in str(child.cmdline()))
    send_sigstop(worker)
    while not is_writing():  # The worker must be killed during a run, not between two.
        worker.resume()
        wait_until(is_writing)
        send_sigstop(worker)
    worker.kill()

    stdout, stderr = batch_process.communicate()
    assert batch_process.returncode == 1
    assert "39 done, 1 failed" in stdout
    assert "worker was killed" in stderr


def test_concurrent_shards_share_output_directory(study, tmp_path):
    shard_processes = [
        start_process("batch", *study.bold_paths[4:13], "--out-dir", tmp_path, "--shard", f"{shard_number}/2")
        for shard_number in (1, 2)
    ]
    summary_lines = [process.communicate()[0].splitlines()[-1] for process in shard_processes]
    assert summary_lines == ["5 done", "4 done"]
    assert len(read_directory(tmp_path)) == 9 * 10 + GROUP_FILE_COUNT
    results = {path: content for path, content in read_results(tmp_path).items() if path.stem != "group"}
    assert results.items() <= study.results.items()
    assert "pending" not in (tmp_path / "group.tsv").read_text()


def test_job_count_limited_by_cores_and_memory(study, monkeypatch):
    acquisitions = plan_acquisitions(study.bold_paths[4:20])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("fmri_tcca.parallel.count_granted_cores", lambda: 8)
    assert executors.choose_job_count(acquisitions, Scheduling(jobs=None)) == 8
    assert executors.choose_job_count(acquisitions, Scheduling(jobs=3)) == 3
    assert executors.choose_job_count(acquisitions, Scheduling(jobs=64)) == 8

    image_bytes = estimate_image_memory(acquisitions[0][0])
    monkeypatch.setattr(limits, "get_available_memory", lambda: 3 * image_bytes)
    assert executors.choose_job_count(acquisitions, Scheduling(jobs=8)) == 2


def test_explicit_job_count_overrides_omp_num_threads(study, monkeypatch):
    acquisitions = plan_acquisitions(study.bold_paths[4:20])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("fmri_tcca.parallel.count_granted_cores", lambda: 8)
    assert executors.choose_job_count(acquisitions, Scheduling()) == 1
    assert executors.choose_job_count(acquisitions, Scheduling(jobs=2)) == 2
    assert executors.choose_job_count(acquisitions, Scheduling(nprocs=3)) == 3


def test_dask_results_identical_after_killed_worker(study, tmp_path):
    with start_cluster(2, processes=True) as cluster:
        batch_process = start_process(
            "batch", *study.bold_paths, "--out-dir", tmp_path, "--scheduler", cluster.scheduler_address
        )
        wait_until(lambda: count_finished_runs(tmp_path) >= 10)
        psutil.Process(cluster.workers[0].pid).kill()
        stdout, _ = batch_process.communicate()
        assert "5 failed" in stdout
    assert find_differing_paths(tmp_path, study.results) == []


def test_dask_retries_fetch_from_killed_worker(bold_path, monkeypatch):
    """The worker dies after it writes the result, so its replacement skips the run."""
    original_result = Future.result

    def kill_worker_during_fetch(future, timeout):
        monkeypatch.setattr(Future, "result", original_result)
        worker = psutil.Process(cluster.workers[0].pid)
        send_sigstop(worker)
        try:
            return original_result(future, 0.1)
        finally:
            worker.kill()

    with start_cluster(1, processes=True) as cluster:
        monkeypatch.setattr(Future, "result", kill_worker_during_fetch)
        [[update]] = executors.run_on_dask(plan_acquisitions([bold_path]), cluster.scheduler_address)
    assert update.status == "skipped"
    assert update.error is None


def test_dask_repeated_fetch_timeouts_fail_run(bold_path, monkeypatch):
    def raise_timeout(future, timeout):
        raise TimeoutError

    with start_cluster(1) as cluster:
        monkeypatch.setattr(Future, "result", raise_timeout)
        [[update]] = executors.run_on_dask(plan_acquisitions([bold_path]), cluster.scheduler_address)
    assert "its worker was lost" in update.error


def test_dask_worker_memory_limit_rejects_run(bold_path):
    with start_cluster(1) as cluster:
        memory_manager = cluster.workers[0].memory_manager
        memory_manager.memory_limit = 2**20
        memory_manager.memory_pause_fraction = False
        [[update]] = executors.run_on_dask(plan_acquisitions([bold_path]), cluster.scheduler_address)
    assert "GiB of memory" in update.error


def test_dask_adaptive_cluster_scales_with_backlog(mock_acquisitions, monkeypatch):
    """The barrier requires three concurrent workers, and each must be assigned one task at a time."""
    barrier = threading.Barrier(3, timeout=30)
    assigned_task_counts = []

    def process_at_barrier(acquisition):
        barrier.wait()
        worker_state = cluster.scheduler.workers[get_worker().address]
        assigned_task_counts.append(len(worker_state.processing))
        return make_done_updates(acquisition)

    monkeypatch.setattr(executors, "process_acquisition", process_at_barrier)
    with start_cluster(0) as cluster:
        cluster.adapt(minimum=0, maximum=3, interval="20ms", target_duration="1ms", wait_count=1000)
        assert collect_outcomes(executors.run_on_dask(mock_acquisitions, cluster.scheduler_address)) == [DONE] * 6
        wait_until(lambda: not cluster.scheduler.tasks)  # A remaining task would prevent scaling down.
    assert assigned_task_counts == [1] * 6


def test_dask_waits_for_replacement_worker(mock_acquisitions, monkeypatch, caplog):
    monkeypatch.setattr(executors, "NO_WORKER_WARNING_DELAY_S", 0)
    with ThreadPoolExecutor(1) as pool, start_cluster(1) as cluster:
        updates = executors.run_on_dask(mock_acquisitions, cluster.scheduler_address)
        next(updates)
        cluster.scale(0)
        wait_until(lambda: not cluster.scheduler.workers)
        remaining_outcomes = pool.submit(collect_outcomes, updates)
        wait_until(lambda: remaining_outcomes.done() or "Waiting for one" in caplog.text)
        cluster.scale(1)
        assert remaining_outcomes.result() == [DONE] * 5
    assert caplog.text.count("Waiting for one") == 1


def test_dask_no_workers_timeout_fails_runs(mock_acquisitions):
    with dask.config.set(SHORT_NO_WORKERS_TIMEOUT), start_cluster(0) as cluster:
        errors = collect_outcomes(executors.run_on_dask(mock_acquisitions, cluster.scheduler_address))
    assert len(errors) == 6
    for error in errors:
        assert "no-workers-timeout" in error


def test_dask_expired_placeholders_are_resubmitted(mock_acquisitions, monkeypatch):
    """The no-workers-timeout also fails the backlog's placeholder tasks while the cluster has workers."""

    def process_after_timeout(acquisition):
        if acquisition[0].bold_path == MOCK_PATHS[0]:
            wait_until(lambda: "no-workers-timeout-exceeded" in str(cluster.scheduler.get_events("scheduler")))
            wait_until(lambda: len(cluster.scheduler.unrunnable) == 5, 30)
        return make_done_updates(acquisition)

    monkeypatch.setattr(executors, "process_acquisition", process_after_timeout)
    with dask.config.set(SHORT_NO_WORKERS_TIMEOUT), start_cluster(1) as cluster:
        assert collect_outcomes(executors.run_on_dask(mock_acquisitions, cluster.scheduler_address)) == [DONE] * 6


def test_dask_closed_scheduler_fails_remaining_runs(mock_acquisitions, monkeypatch):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_S", 2)
    with start_cluster(1) as cluster:
        updates = executors.run_on_dask(mock_acquisitions, cluster.scheduler_address)
        next(updates)
    errors = collect_outcomes(updates)
    assert len(errors) == 5
    for error in errors:
        assert "connection to the Dask scheduler was lost" in error


def test_dask_empty_shard_needs_no_worker():
    with start_cluster(0) as cluster:
        assert list(executors.run_on_dask([], cluster.scheduler_address)) == []
