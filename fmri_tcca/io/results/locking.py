"""Advisory file locks between jobs. The kernel releases a lock when its process dies, so none goes stale."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

POLL_INTERVAL_S = 0.02
LOG_WAIT_AFTER_S = 20
MAX_CREATE_ATTEMPTS = 3  # A concurrent job that fails removes the empty directories that it created.


def lock_file(file: BinaryIO) -> None:
    """Lock `file` until it is closed. Raise `BlockingIOError` if another job holds the lock.

    Do nothing on a file system without locks, such as Lustre mounted with `noflock`.
    """
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            return


def is_file_at(file: BinaryIO, path: Path) -> bool:
    """Return whether `path` still names the open `file`."""
    with suppress(OSError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def remove_abandoned_file(path: Path) -> None:
    """Remove the file that a killed job left at `path`. Raise `BlockingIOError` if its job is still running."""
    if path.is_symlink():
        path.unlink(missing_ok=True)
        return
    is_writable = os.access(path, os.W_OK)  # NFS grants an exclusive lock only to a writer.
    with suppress(FileNotFoundError), path.open("r+b") if is_writable else path.open("rb") as file:
        lock_file(file)
        if is_file_at(file, path):
            close_if_windows(file)
            path.unlink()


def close_if_windows(file: BinaryIO) -> None:
    """Close `file` on Windows, which cannot rename or remove an open file.

    On other systems it stays open to hold the lock.
    """
    if sys.platform == "win32":
        file.close()


def create_file(path: Path) -> BinaryIO:
    """Create `path`, which must not exist, and its missing parent directories."""
    for _ in range(MAX_CREATE_ATTEMPTS):
        with suppress(FileNotFoundError):
            return path.open("xb")
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True)
    return path.open("xb")


def try_create_locked_file(path: Path) -> BinaryIO | None:
    """Return a new, empty, locked file at `path`, or None if another job has one there."""
    with suppress(BlockingIOError, FileExistsError), ExitStack() as on_failure:
        remove_abandoned_file(path)
        file = on_failure.enter_context(create_file(path))
        lock_file(file)
        if is_file_at(file, path):  # Another job can remove the file before it is locked.
            on_failure.pop_all()
            return file
    return None


def wait_for_locked_file(path: Path) -> BinaryIO:
    """Return a new, empty, locked file at `path`, as soon as no other job has one there."""
    log_time: float | None = time.monotonic() + LOG_WAIT_AFTER_S
    while (file := try_create_locked_file(path)) is None:
        if log_time is not None and time.monotonic() > log_time:
            logging.getLogger(__name__).warning("Waiting for another job to release %s.", path)
            log_time = None
        time.sleep(POLL_INTERVAL_S)
    return file


def release_file(file: BinaryIO, path: Path) -> None:
    """Remove `path` if it still names `file`, and then release the lock."""
    with suppress(OSError), file:
        if is_file_at(file, path):
            close_if_windows(file)
            path.unlink()


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Wait for the lock file `path`, and hold it during the block.

    If the file cannot be created, the block runs unlocked: it may only read, and its writes report their own errors.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(release_file, wait_for_locked_file(path), path)
        yield
