"""A temporary file that one thread appends to while other threads read it."""

import io
import threading
from typing import IO, Any


class ScratchFile(io.RawIOBase):
    """A file wrapper whose read position is not affected by appending."""

    def __init__(self, file: IO[bytes]) -> None:
        """Wrap `file`, which must be empty and unbuffered."""
        self.file = file
        self.lock = threading.Lock()
        self.size = 0  # in bytes
        self.position = 0  # the byte offset of the next read

    def append(self, block: bytes) -> None:
        """Write all of `block` at the end of the file."""
        with self.lock:
            self.file.seek(self.size)
            while block:
                written_bytes = self.file.write(block)
                self.size += written_bytes
                block = block[written_bytes:]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move the read position to `offset` bytes from the origin `whence`, and return the new position."""
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position

    def read(self, byte_count: int = -1) -> bytes:
        """Read up to `byte_count` bytes at the read position, or all the remaining bytes if it is -1."""
        with self.lock:
            self.file.seek(self.position)
            block = self.file.read(byte_count)
            self.position += len(block)
        return block

    def readinto(self, buffer: Any) -> int:
        """Read into `buffer`, and return the number of bytes read."""
        block = self.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)
