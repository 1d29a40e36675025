"""Atomic writes: a set of output files appears complete and together, or not at all."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fmri_tcca.errors import OutputError
from fmri_tcca.io.images import gzip
from fmri_tcca.io.images.lazy_image import LazyImage
from fmri_tcca.io.results import locking
from fmri_tcca.io.results.sidecar import format_json


@contextmanager
def convert_write_errors(target: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `OutputError` that names `target`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OutputError(
            f"{target} cannot be written: {cause}. Check the free space and permissions, or choose another output path."
        ) from error


def make_busy_error(target: Path) -> OutputError:
    """Return the error for a `target` that another job is writing."""
    return OutputError(f"{target} is being written by another job. Wait for it, or use a separate output for each job.")


def get_temporary_path(target: Path, role: str = "new") -> Path:
    """Return the hidden file for the "new" or "old" content of `target`, according to `role`.

    The name is deterministic, so that a rerun can remove a file that a killed job left.
    """
    return target.parent / f".{target.name}.{role}.partial"


def restore_backup(target: Path) -> None:
    """Move the old content of `target` back, unless it is still in place."""
    if not os.path.lexists(target):
        get_temporary_path(target, "old").replace(target)


class AtomicWriter:
    """A set of locked temporary files that replace their targets together."""

    def __init__(self) -> None:
        """Create a writer with no targets."""
        self.temporary_paths: dict[Path, Path] = {}  # by target
        self.locked_files: dict[Path, BinaryIO] = {}  # by target; open until the target is discarded

    def add_target(self, target: Path, wait: bool) -> None:
        """Create and lock the temporary file of `target`. If another job holds it, `wait` or raise `OutputError`."""
        temporary_path = get_temporary_path(target)
        acquire_file = locking.wait_for_locked_file if wait else locking.try_create_locked_file
        with convert_write_errors(target):
            file = acquire_file(temporary_path)
        if file is None:
            raise make_busy_error(target)
        self.locked_files[target] = file
        self.temporary_paths[target] = temporary_path

    def require_ownership(self, target: Path) -> None:
        """Raise `OutputError` if another job has replaced the temporary file of `target`.

        That can happen on a file system whose locks are absent, or local to each node.
        """
        if not locking.is_file_at(self.locked_files[target], self.temporary_paths[target]):
            raise make_busy_error(target)

    def write_content(self, target: Path, content: LazyImage | bytes | str) -> None:
        """Write `content` to the temporary file of `target`. Images and bytes are compressed for a gzip name."""
        self.require_ownership(target)
        # SMB allows writes only through the locked descriptor. Closing the duplicate reports delayed write errors.
        with convert_write_errors(target), os.fdopen(os.dup(self.locked_files[target].fileno()), "wb") as file:
            if isinstance(content, str):
                file.write(content.encode(errors="backslashreplace"))
            elif isinstance(content, bytes):
                gzip.write_chunks(file, [lambda: memoryview(content)], is_compressed=gzip.is_gzip(target))
            else:
                content.write(file, is_compressed=gzip.is_gzip(target))

    def discard_target(self, target: Path) -> None:
        """Remove the temporary file of `target`, if it has not been committed, and release its lock."""
        locking.release_file(self.locked_files.pop(target), self.temporary_paths.pop(target))

    def discard_all(self) -> None:
        """Discard every target."""
        for target in list(self.temporary_paths):
            self.discard_target(target)

    def commit_targets(self, stale_paths: Collection[Path]) -> None:
        """Remove `stale_paths` and rename the temporary files to their targets in order, rolling back on failure.

        Each rollback action is registered before its step, because an interrupt can occur between the two.
        """
        for target in self.temporary_paths:
            self.require_ownership(target)
        for file in self.locked_files.values():
            locking.close_if_windows(file)
        affected_paths = [*stale_paths, *self.temporary_paths]
        with ExitStack() as rollback:
            for path in affected_paths:
                with convert_write_errors(path):
                    if os.path.lexists(path):
                        rollback.callback(restore_backup, path)
                        path.replace(get_temporary_path(path, "old"))
                    if path in self.temporary_paths:
                        rollback.callback(path.unlink, missing_ok=True)
                        self.temporary_paths[path].replace(path)
            rollback.pop_all()
        for path in affected_paths:
            with suppress(OSError):
                get_temporary_path(path, "old").unlink()


@contextmanager
def write_atomically(
    targets: Sequence[Path], stale_paths: Collection[Path] = (), wait: bool = False
) -> Iterator[AtomicWriter]:
    """Yield a writer for `targets`, and commit them all and remove `stale_paths` if the block succeeds.

    Missing directories are created, and every target is checked for writability, before the block runs. A target that
    another job is writing, or that is created meanwhile, is an error. With `wait`, wait for that job and replace its
    file.
    """
    new_targets = [] if wait else [target for target in targets if not os.path.lexists(target)]
    new_directories = {parent for target in targets for parent in target.parents if not os.path.lexists(parent)}
    writer = AtomicWriter()
    try:
        for target in targets:
            writer.add_target(target, wait)
        yield writer
        if conflicts := [str(target) for target in new_targets if os.path.lexists(target)]:
            raise OutputError(
                f"Another process created {', '.join(conflicts)} during this job, so nothing was written."
            )
        writer.commit_targets([path for path in stale_paths if path not in writer.temporary_paths])
    finally:
        writer.discard_all()
        for directory in sorted(new_directories, reverse=True):
            with suppress(OSError):
                directory.rmdir()  # This succeeds only if the directory is still empty.


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Atomically write `content` to `path` as JSON, unless the file already has that content."""
    write_shared_file(path, format_json(content))


def write_shared_file(path: Path, text: str) -> None:
    """Atomically replace a small file that several jobs may read and write at once, unless it already has `text`."""
    content = text.encode(errors="backslashreplace")
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    temporary_path = get_temporary_path(path, os.urandom(4).hex())
    try:
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_bytes(content)
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()
