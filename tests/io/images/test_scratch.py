"""Interleaved reads and appends on a scratch file."""

import io
import tempfile

import numpy as np

from fmri_tcca.io.images.scratch import ScratchFile


def test_append_preserves_read_position():
    rng = np.random.default_rng(0)
    reference = io.BytesIO()
    with tempfile.TemporaryFile(buffering=0) as file:
        scratch = ScratchFile(file)
        for _ in range(50):
            position = int(rng.integers(scratch.size + 1))
            scratch.seek(position)
            prefix = scratch.read(5)

            block = rng.bytes(int(rng.integers(1, 20)))
            scratch.append(block)
            reference.write(block)

            buffer = bytearray(9)
            byte_count = scratch.readinto(buffer)
            expected = reference.getvalue()[position : position + len(prefix) + len(buffer)]
            assert prefix + buffer[:byte_count] == expected
        final_position = scratch.tell()
        size = scratch.seek(0, io.SEEK_END)
        assert final_position <= size
        assert size == reference.tell()
