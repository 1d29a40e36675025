"""Fast gzip: background decompression to a scratch file with a CRC check, and multithreaded compression."""

import math
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO

from isal import igzip, isal_zlib

from fmri_tcca import parallel
from fmri_tcca.errors import OutputError
from fmri_tcca.io.images.scratch import ScratchFile
from fmri_tcca.io.paths import convert_read_errors

DECOMPRESSION_BLOCK_BYTES = 2**21  # about one volume, so that readers lag little behind the decompressor
COMPRESSION_CHUNK_BYTES = 2**18  # small enough for the output to stay in the CPU cache
COMPRESSION_LEVEL = 1
RAW_DEFLATE_WBITS = -15  # a 32 KiB window, with no zlib header or trailer
# When ISA-L's fast loop starts a stream, it hashes the stream's memory address, so a few blocks in ten thousand
# compress to different bytes on a rerun. A prefix of 4 to 16 bytes, flushed separately, is handled by its slow loop,
# which is deterministic.
PREFIX_BYTES = 8
MAX_COMPRESSION_RATIO = 1032  # the theoretical maximum of deflate
GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # no file name or timestamp, so the output is reproducible
FINAL_DEFLATE_BLOCK = b"\x03\x00"  # an empty block that ends the stream


class BackgroundDecompressor:
    """A task that decompresses a gzip file into an unnamed scratch file, which can be read while it grows."""

    def __init__(self, path: Path, stack: ExitStack, required_bytes: float, progress: Callable[[float], None]) -> None:
        """Start to decompress `path`, until it is complete or `stack` closes.

        Blocks beyond `required_bytes` of output count towards the CRC, but are not stored. `progress` receives the
        fraction of `required_bytes` that is stored.
        """
        self.path = path
        self.required_bytes = required_bytes
        self.progress = progress
        self.file = ScratchFile(stack.enter_context(tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
        self.is_cancelled = False
        self.condition = threading.Condition()  # notified when the file grows or the task ends
        self.task = parallel.start_task(self.decompress_file, stack)
        self.task.add_done_callback(lambda _: self.notify_readers())
        stack.callback(setattr, self, "is_cancelled", True)

    def decompress_file(self) -> None:
        """Decompress the file to its end, where the CRC is stored, unless the task is cancelled."""
        with convert_read_errors(self.path, "an image"), igzip.open(self.path, "rb") as compressed_file:

            def read_block() -> bytes:
                """Return the next decompressed block, which is empty at the end or after cancellation."""
                return b"" if self.is_cancelled else compressed_file.read(DECOMPRESSION_BLOCK_BYTES)

            parallel.consume_in_background(self.store_block, iter(read_block, b""))

    def store_block(self, block: bytes) -> None:
        """Append `block` to the scratch file if it is required, and report progress."""
        try:
            if self.file.size < self.required_bytes:
                self.file.append(block)
        except OSError as error:
            raise OutputError(
                f"{self.path} cannot be decompressed in {tempfile.gettempdir()}: {error.strerror}. "
                "Free disk space there, or set TMPDIR to another directory."
            ) from error
        self.progress(min(self.file.size / self.required_bytes, 1))
        self.notify_readers()

    def notify_readers(self) -> None:
        """Wake the threads that are blocked in `wait_for_bytes`."""
        with self.condition:
            self.condition.notify_all()

    def wait_for_bytes(self, byte_count: int) -> int:
        """Block until `byte_count` bytes are stored or the task ends, and return the number stored.

        A request for all the required bytes also waits for the CRC check. An error in the task is raised here.
        """
        with self.condition:
            is_final_request = byte_count >= self.required_bytes
            self.condition.wait_for(lambda: self.task.done() or (self.file.size >= byte_count and not is_final_request))
        if self.task.done():
            self.task.result()
        return self.file.size


_active_decompressor: ContextVar[BackgroundDecompressor | None] = ContextVar("active_decompressor", default=None)


@contextmanager
def start_decompression(path: Path, thread_count: int | None) -> Iterator[None]:
    """Start to decompress `path` before it is read, if it is a gzip file and more than one thread is allowed."""
    with ExitStack() as stack:
        if stack.enter_context(parallel.set_thread_count(thread_count)) > 1 and is_gzip(path):
            with suppress(OSError):  # The reader gets the same error later, and reports it.
                decompressor = BackgroundDecompressor(path, stack, math.inf, lambda fraction: None)
                stack.enter_context(_active_decompressor.set(decompressor))
        yield


def get_decompressor(
    path: Path, stack: ExitStack, required_bytes: int, progress: Callable[[float], None]
) -> BackgroundDecompressor:
    """Return the decompressor that `start_decompression` started for `path`, or else a new one."""
    decompressor = _active_decompressor.get()
    if decompressor is None or decompressor.path != path:
        return BackgroundDecompressor(path, stack, required_bytes, progress)
    decompressor.required_bytes = required_bytes
    decompressor.progress = progress
    return decompressor


def is_gzip(path: Path) -> bool:
    """Return whether the extension of `path` denotes gzip compression."""
    return path.suffix.lower() in (".gz", ".mgz")


def compress_chunk(make_chunk: Callable[[], memoryview]) -> tuple[list[bytes], int, int]:
    """Compress the result of `make_chunk`, and return its deflate segments, CRC and uncompressed size in bytes."""
    chunk = make_chunk()
    compressor = isal_zlib.compressobj(COMPRESSION_LEVEL, wbits=RAW_DEFLATE_WBITS)
    segments = [compressor.compress(chunk[:PREFIX_BYTES]), compressor.flush(isal_zlib.Z_SYNC_FLUSH)]
    remainder = chunk[PREFIX_BYTES:]
    for byte_slice in parallel.split_range(len(remainder), COMPRESSION_CHUNK_BYTES):
        segments.append(compressor.compress(remainder[byte_slice]))
    segments.append(compressor.flush(isal_zlib.Z_SYNC_FLUSH))
    return segments, isal_zlib.crc32(chunk), len(chunk)


def write_chunks(file: IO[bytes], chunk_factories: Iterable[Callable[[], memoryview]], is_compressed: bool) -> None:
    """Call `chunk_factories` in parallel, and write their results to `file` in order.

    If `is_compressed`, the output is a single gzip member, because some readers stop after the first member.
    """
    if not is_compressed:
        file.writelines(parallel.map_parallel(lambda make_chunk: make_chunk(), chunk_factories))
        return
    file.write(GZIP_HEADER)
    crc = 0
    total_bytes = 0
    for segments, chunk_crc, chunk_bytes in parallel.map_parallel(compress_chunk, chunk_factories):
        file.writelines(segments)
        crc = isal_zlib.crc32_combine(crc, chunk_crc, chunk_bytes)
        total_bytes += chunk_bytes
    trailer = struct.pack("<II", crc, total_bytes % 2**32)
    file.write(FINAL_DEFLATE_BLOCK + trailer)
