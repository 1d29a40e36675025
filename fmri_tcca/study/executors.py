"""Execution of a study's acquisitions in local processes or threads, or on a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from copy import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

lazy from distributed import Client, get_worker
lazy from distributed.scheduler import NoValidWorkerError, NoWorkerError

from fmri_tcca import parallel
from fmri_tcca.errors import InputError, convert_parameters_to_flags
from fmri_tcca.io.paths import get_stem
from fmri_tcca.parameters import Scheduling
from fmri_tcca.study import manifest
from fmri_tcca.study.acquisition import FAILED, Acquisition, StatusUpdate, process_acquisition, record_failure
from fmri_tcca.study.image import estimate_image_memory
from fmri_tcca.workflow import limits

MEMORY_FRACTION = 0.8  # The remainder is reserved for the system, and for estimates that are too low.
BUFFERED_TASKS_PER_THREAD = 8
NO_WORKER_WARNING_DELAY_S = 20  # This is long enough for Dask to restart a worker.
CONNECT_TIMEOUT_S = 10  # It is short, so that a wrong address fails quickly.
FETCH_TIMEOUT_S = 10  # A finished task's result is small, so a longer wait indicates a dead worker.
MAX_FETCH_ATTEMPTS = 3  # The retries give Dask time to recompute the result.
POLL_INTERVAL_S = 0.01
PLACEHOLDER_RESOURCE = "fmri-tcca-placeholder"  # a Dask resource that no worker has


def run_acquisitions(
    acquisitions: Sequence[Acquisition], output_directory: Path, scheduling: Scheduling
) -> Iterator[list[StatusUpdate]]:
    """Process this shard of `acquisitions`, and yield the status updates of each as it finishes.

    The selected images of all shards are first added to the manifest in `output_directory`.
    """
    shard_number, shard_count = scheduling.shard
    shard = acquisitions[shard_number - 1 :: shard_count]
    if scheduling.dry_run:
        yield from (process_acquisition(acquisition, dry_run=True) for acquisition in shard)
        return
    selected_images = (image for acquisition in acquisitions for image in acquisition if image.is_selected)
    manifest.write_entries(output_directory, selected_images)
    results = run_on_dask(shard, scheduling.scheduler) if scheduling.scheduler else run_locally(shard, scheduling)
    for updates in results:
        for update in updates:
            record_failure(update.image, update.error and convert_parameters_to_flags(update.error))
        yield updates


def collect_run_errors(updates: Sequence[StatusUpdate], output_directory: Path) -> dict[Path, str | None]:
    """Return the error of each of `updates`, or None if it has none, by its output stem below `output_directory`."""
    run_errors = {}
    for update in updates:
        relative_stem = get_stem(update.image.output_path).relative_to(output_directory.absolute())
        run_errors[output_directory / relative_stem] = update.error and convert_parameters_to_flags(update.error)
    return run_errors


def run_locally(acquisitions: Sequence[Acquisition], scheduling: Scheduling) -> Iterator[list[StatusUpdate]]:
    """Process `acquisitions` in threads or processes on this machine, and yield the status updates of each."""
    job_count = choose_job_count(acquisitions, scheduling)
    cores_per_job = count_usable_cores(scheduling) // job_count
    thread_count = min(cores_per_job, parallel.count_available_cores(), parallel.MAX_DEFAULT_THREADS)
    acquisitions = [limit_resources(acquisition, thread_count) for acquisition in acquisitions]
    if scheduling.in_threads:
        with ThreadPoolExecutor(job_count) as pool:
            yield from pool.map(process_acquisition, acquisitions, buffersize=BUFFERED_TASKS_PER_THREAD * job_count)
    else:
        yield from run_in_processes(acquisitions, job_count)


def count_usable_cores(scheduling: Scheduling) -> int:
    """Return the number of cores to divide among the jobs.

    `OMP_NUM_THREADS` always limits each job's threads, but limits this number only if `nprocs` and `jobs` are unset.
    """
    if scheduling.nprocs or scheduling.jobs:
        core_count = parallel.count_granted_cores()
        return min(core_count, scheduling.nprocs or core_count)
    return parallel.count_available_cores()


def choose_job_count(acquisitions: Sequence[Acquisition], scheduling: Scheduling) -> int:
    """Return the number of concurrent jobs: as requested, limited by the cores and the memory, and at least 1."""
    available_bytes = limits.get_available_memory()
    estimates = (estimate_image_memory(image) for acquisition in acquisitions for image in acquisition)
    # An image that exceeds the available memory on its own does not limit the concurrency of the others.
    max_job_bytes = max((estimate for estimate in estimates if 0 < estimate <= available_bytes), default=1)
    memory_limited_count = int(MEMORY_FRACTION * available_bytes // max_job_bytes)
    requested_count = min(scheduling.jobs or len(acquisitions), len(acquisitions))
    return max(1, min(requested_count, count_usable_cores(scheduling), memory_limited_count))


def limit_resources(acquisition: Acquisition, thread_count: int, memory_bytes: int | None = None) -> Acquisition:
    """Return `acquisition` with a memory limit of `memory_bytes`, and `thread_count` as its default for `threads`."""
    limited_images = []
    for image in acquisition:
        options = replace(image.options, threads=image.options.threads or thread_count, memory_limit=memory_bytes)
        limited_images.append(replace(image, options=options))
    return limited_images


def make_worker_failures(acquisition: Acquisition, cause: str) -> list[StatusUpdate]:
    """Return a failure for each selected image of an `acquisition` whose task was lost because of `cause`."""
    remedy = "If memory ran out, lower `jobs` or request more memory. Then rerun."
    return [
        StatusUpdate(image, FAILED, f"{image.bold_path}: {cause}. {remedy}")
        for image in acquisition
        if image.is_selected
    ]


def initialise_worker() -> None:
    """Configure a worker process to ignore Ctrl-C, and to receive SIGTERM when its parent process exits."""

    def wait_for_parent_exit() -> None:
        """Block until the parent process exits, and then send SIGTERM to this process."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    parallel.configure_malloc()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def process_in_worker(acquisition: Acquisition) -> list[StatusUpdate]:
    """Process `acquisition` in a worker process, and return its status updates.

    Meanwhile SIGTERM raises an exception before the process exits, so that the temporary files are removed.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return process_acquisition(acquisition)
    except KeyboardInterrupt:
        os._exit(1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def run_in_processes(acquisitions: Sequence[Acquisition], job_count: int) -> Iterator[list[StatusUpdate]]:
    """Process `acquisitions` in `job_count` worker processes, and yield the status updates of each as it finishes.

    Each worker has a separate pool, so a killed worker fails only the acquisition that it was processing.
    """
    spawn_context = multiprocessing.get_context("spawn")
    pending = deque(acquisitions)
    idle_pools: list[ProcessPoolExecutor] = []
    running: dict[Future[list[StatusUpdate]], tuple[Acquisition, ProcessPoolExecutor]] = {}
    try:
        while pending or running:
            while pending and len(running) < job_count:
                pool = idle_pools.pop() if idle_pools else ProcessPoolExecutor(1, spawn_context, initialise_worker)
                with suppress(BrokenProcessPool):  # The worker was killed while idle, so the loop tries another.
                    future = pool.submit(process_in_worker, pending[0])
                    running[future] = pending.popleft(), pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                acquisition, pool = running.pop(future)
                if future.exception() is None:
                    idle_pools.append(pool)
                    yield future.result()
                else:
                    yield make_worker_failures(acquisition, "its worker was killed")
    finally:
        for pool in idle_pools:
            pool.shutdown()
        for _, pool in running.values():
            pool.terminate_workers()  # Unlike SIGKILL, SIGTERM lets each worker remove its temporary files.
        if running:
            for worker in multiprocessing.active_children():
                worker.join()


def process_on_dask(acquisition: Acquisition) -> list[StatusUpdate]:
    """Process `acquisition` on a Dask worker, and return its status updates.

    A run that would exceed the worker's memory limit is rejected, so that Dask does not kill the worker.
    """
    memory_bytes = get_worker().memory_manager.memory_limit
    return process_acquisition(limit_resources(acquisition, thread_count=1, memory_bytes=memory_bytes))


def connect_to_scheduler(address: str) -> Client:
    """Return a client of the Dask scheduler at `address`, or raise `InputError`."""
    try:
        return Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except ImportError as error:
        raise InputError("`scheduler` requires Dask. Install this package with its extra, as '.[dask]'.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {address}. Check `scheduler`.") from error


class Backlog:
    """The acquisitions that have not been submitted to Dask yet.

    An adaptive cluster scales with the tasks on its scheduler, so each acquisition has a placeholder task there that no
    worker can run. The placeholders have the same prefix as the real tasks, so that Dask estimates the same duration.
    """

    def __init__(self, client: Client, acquisitions: Sequence[Acquisition]) -> None:
        """Queue `acquisitions`, and submit one placeholder task for each through `client`."""
        self.client = client
        self.pending = deque(acquisitions)
        task_name = f"{process_on_dask.__name__}-{uuid4().hex}"
        keys = [(task_name, index) for index in range(len(acquisitions))]
        self.placeholders = client.map(process_on_dask, [()] * len(keys), key=keys, resources={PLACEHOLDER_RESOURCE: 1})

    def take_next(self) -> Acquisition:
        """Remove and return the next acquisition, and release one placeholder."""
        self.placeholders.pop().release()
        return self.pending.popleft()

    def retry_placeholders(self) -> None:
        """Resubmit the placeholders that Dask's no-workers-timeout has failed."""
        if expired_placeholders := [future for future in self.placeholders if future.status == "error"]:
            self.client.retry(expired_placeholders)


def poll_worker_threads(client: Client) -> Iterator[int]:
    """Yield the workers' current total thread count indefinitely, and warn once for each long period with none."""
    last_seen_time = time.monotonic()
    has_warned = False
    while True:
        thread_count = sum(client.nthreads().values())
        if thread_count:
            last_seen_time = time.monotonic()
            has_warned = False
        elif not has_warned and time.monotonic() - last_seen_time > NO_WORKER_WARNING_DELAY_S:
            logging.getLogger(__name__).warning("Dask has no worker. Waiting for one; press Ctrl-C to stop.")
            has_warned = True
        yield thread_count


def fetch_updates(future: Any, acquisition: Acquisition, failure_counts: Counter[str]) -> list[StatusUpdate] | None:
    """Return the status updates of the finished task `future`, or None if the fetch should be retried.

    `failure_counts` has the number of failed fetches by task key, and is updated in place.
    """
    try:
        updates: list[StatusUpdate] = future.result(timeout=FETCH_TIMEOUT_S)
    except NoWorkerError, NoValidWorkerError:
        raise
    except Exception as error:
        failure_counts[future.key] += 1
        if isinstance(error, TimeoutError) and failure_counts[future.key] < MAX_FETCH_ATTEMPTS:
            return None  # If the worker that held the result has died, Dask recomputes it on another.
        return make_worker_failures(acquisition, "its worker was lost")
    return updates


def run_on_dask(acquisitions: Sequence[Acquisition], address: str) -> Iterator[list[StatusUpdate]]:
    """Process `acquisitions` on the Dask cluster at `address`, and yield the status updates of each as it finishes.

    Dask reschedules a killed worker's tasks and counts a failure against all of them, so only one task is submitted for
    each worker thread. Workers may be in a job queue, so this waits for them until the scheduler closes or its
    no-workers-timeout expires.
    """
    running: dict[Any, Acquisition] = {}
    failure_counts: Counter[str] = Counter()
    with connect_to_scheduler(address) as client:
        backlog = Backlog(client, acquisitions)
        thread_counts = poll_worker_threads(client)
        try:
            while backlog.pending or running:
                backlog.retry_placeholders()
                free_slot_count = max(next(thread_counts), 1) - len(running)
                for _ in range(min(free_slot_count, len(backlog.pending))):
                    future = client.submit(process_on_dask, backlog.pending[0], pure=False)
                    running[future] = backlog.take_next()
                finished_futures = [future for future in running if future.done()]
                time.sleep(0 if finished_futures else POLL_INTERVAL_S)
                for future in finished_futures:
                    if (updates := fetch_updates(future, running[future], failure_counts)) is not None:
                        del running[future]
                        future.release()  # Otherwise Dask would recompute the result if its worker died.
                        yield updates
        except NoWorkerError, NoValidWorkerError:
            cause = "no worker became available within Dask's no-workers-timeout"
        except Exception as error:
            if not isinstance(error, OSError) and client.status == "running":
                raise
            cause = "the connection to the Dask scheduler was lost"
        else:
            return
        for acquisition in (*running.values(), *backlog.pending):
            yield make_worker_failures(acquisition, cause)
