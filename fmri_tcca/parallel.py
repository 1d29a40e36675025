"""Deterministic multithreading over blocks of work, and detection of the available CPU cores.

BLAS runs on one thread, blocks have fixed sizes and results are returned in order, so the output is byte-identical
for any thread count.
"""

import ctypes
import math
import os
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from importlib import import_module
from pathlib import Path

lazy from threadpoolctl import threadpool_limits

BLOCK_VOXELS = 4096  # enough work per block to outweigh the overhead of dispatching it to a thread
MAX_DEFAULT_THREADS = 8  # gzip decompression is serial, so more threads give little speed-up
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CPU_QUOTA_FILENAMES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # for cgroup v2 and v1

# Parameters of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8
MALLOC_OPTIONS = {M_ARENA_MAX: 1, M_MMAP_THRESHOLD: 8 * 2**20, M_TRIM_THRESHOLD: 32 * 2**20}

_thread_count = ContextVar("thread_count", default=1)


def list_cgroup_directories(controller: str) -> list[Path]:
    """Return the directories of this process's cgroups for `controller` ("cpu" or "memory"), and their ancestors.

    Any of them may set a limit. A container may mount its cgroup at the root, so the deeper ones may not exist.
    """
    directories = []
    with suppress(OSError):
        for line in PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)  # `controllers` is empty in cgroup v2.
            if not controllers or controller in controllers.split(","):
                root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
                cgroup_path = Path(cgroup_name.lstrip("/"))
                directories += [root / path for path in (cgroup_path, *cgroup_path.parents)]
    return directories


def read_cpu_quotas() -> Iterator[int]:
    """Yield the CPU quota of each cgroup that has one, rounded up to an integer number of cores."""
    for directory in list_cgroup_directories("cpu"):
        for filenames in CPU_QUOTA_FILENAMES:
            # A cgroup without a quota has "max" (v2), which raises ValueError, or -1 (v1).
            with suppress(OSError, ValueError):
                fields = [field for filename in filenames for field in (directory / filename).read_text().split()]
                quota_us, period_us = map(int, fields)
                if quota_us > 0:
                    yield math.ceil(quota_us / period_us)


def count_granted_cores() -> int:
    """Return the number of cores that the system grants: the minimum of the CPU affinity and the cgroup quotas."""
    return min([os.process_cpu_count() or 1, *read_cpu_quotas()])


def count_available_cores() -> int:
    """Return the number of granted cores, or `OMP_NUM_THREADS` if that is a lower positive integer."""
    core_count = count_granted_cores()
    omp_setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if omp_setting.isdecimal() and int(omp_setting):
        return min(core_count, int(omp_setting))
    return core_count


@contextmanager
def set_thread_count(thread_count: int | None) -> Iterator[int]:
    """Set the number of threads that this module uses within the `with` block, and yield it.

    None selects the number of available cores, up to `MAX_DEFAULT_THREADS`.
    """
    token = _thread_count.set(thread_count or min(count_available_cores(), MAX_DEFAULT_THREADS))
    try:
        yield _thread_count.get()
    finally:
        _thread_count.reset(token)


def get_thread_count() -> int:
    """Return the number of threads that `set_thread_count` has set for the calling thread."""
    return _thread_count.get()


class SingleThreadedBlas:
    """A reference-counted context manager that limits BLAS to one thread while any caller is inside it.

    The limit applies to the whole process. Only the thread that set it can restore it, so a dedicated thread does both.
    """

    def __init__(self) -> None:
        """Start with no callers and no limit."""
        self.lock = threading.Lock()
        self.caller_count = 0
        self.exit_stack = ExitStack()

    def __enter__(self) -> None:
        """Register a caller, and set the limit if it is the first."""
        import_module("numpy")  # BLAS can be limited only after it is loaded.
        with self.lock:
            if not self.caller_count:
                executor = self.exit_stack.enter_context(ThreadPoolExecutor(1))
                limiter = executor.submit(threadpool_limits, 1, "blas").result()
                self.exit_stack.callback(executor.submit, limiter.restore_original_limits)
            self.caller_count += 1

    def __exit__(self, *_: object) -> None:
        """Unregister a caller, and restore the original limits if it is the last."""
        with self.lock:
            self.caller_count -= 1
            if not self.caller_count:
                self.exit_stack.close()


_single_threaded_blas = SingleThreadedBlas()


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Apply `set_thread_count` and limit BLAS to one thread within the `with` block."""
    with set_thread_count(thread_count), _single_threaded_blas:
        yield


def configure_malloc() -> None:
    """Make glibc release freed arrays, of which it otherwise retains tens of MiB per thread.

    The settings are process-wide, so call this only in a process that runs nothing but this package.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def split_range(length: int, block_size: int = BLOCK_VOXELS) -> list[slice]:
    """Return consecutive slices of at most `block_size` indices that cover `range(length)`."""
    return [slice(start, min(start + block_size, length)) for start in range(0, length, block_size)]


def map_parallel[Item, Value](function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """Return a lazy, ordered `map` of `function` over `items`, computed on the configured number of threads."""
    thread_count = _thread_count.get()
    return map(function, items) if thread_count == 1 else _map_with_prefetch(function, items, thread_count)


def _map_with_prefetch[Item, Value](
    function: Callable[[Item], Value], items: Iterable[Item], thread_count: int
) -> Iterator[Value]:
    """Yield `function(item)` in order from a thread pool, at most `thread_count + 1` results ahead of the consumer."""
    with ThreadPoolExecutor(thread_count) as executor:
        pending_futures: deque[Future[Value]] = deque()
        for item in items:
            pending_futures.append(executor.submit(function, item))
            if len(pending_futures) > thread_count + 1:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()


def run_parallel[Item](function: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `function` on all `items` in parallel, and discard the results."""
    deque(map_parallel(function, items), maxlen=0)


def start_task[Value](function: Callable[[], Value], exit_stack: ExitStack) -> Future[Value]:
    """Run `function` on a background thread, or synchronously if the thread count is 1, and return its future.

    Closing `exit_stack` waits for the background thread.
    """
    if _thread_count.get() > 1:
        executor = exit_stack.enter_context(ThreadPoolExecutor(1))
        return executor.submit(copy_context().run, function)
    future: Future[Value] = Future()
    future.set_result(function())
    return future


def consume_in_background[Item](consume: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `consume` on `items` in order, on a background thread while this thread produces the next items.

    With a thread count of 1, both run on this thread.
    """
    results = _map_with_prefetch(consume, items, 1) if _thread_count.get() > 1 else map(consume, items)
    deque(results, maxlen=0)
