"""Chunked gzip compression and background decompression."""

import io
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli
from isal import isal_zlib

import fmri_tcca
from fmri_tcca.io.images import gzip

GZIP_WBITS = 31  # makes zlib expect a gzip header and trailer


def compress_chunks(*chunks):
    """Return the gzip stream that `write_chunks` writes for the byte strings `chunks`."""
    file = io.BytesIO()
    chunk_factories = [lambda chunk=chunk: memoryview(chunk) for chunk in chunks]
    gzip.write_chunks(file, chunk_factories, is_compressed=True)
    return file.getvalue()


@pytest.mark.parametrize(
    "byte_count", [0, 1, 7, 8, 9, 17, gzip.COMPRESSION_CHUNK_BYTES + 8, gzip.COMPRESSION_CHUNK_BYTES + 9]
)
def test_zlib_decompresses_any_chunk_length(byte_count):
    chunk = np.random.default_rng(byte_count).integers(0, 4, byte_count, np.uint8).tobytes()
    assert zlib.decompress(compress_chunks(chunk, b"", chunk), GZIP_WBITS) == 2 * chunk


def test_compression_independent_of_memory_address():
    """ISA-L's fast loop hashes the compressor's address, which matters if the first bytes of a chunk recur."""
    pattern = np.random.default_rng(0).bytes(40)
    chunk = pattern + pattern[2:] + 20 * pattern
    distinct_streams = set()
    retained_compressors = []
    for _ in range(10_000):
        distinct_streams.add(compress_chunks(chunk))
        # Occupy the freed address, so that the next compressor is allocated at a new one.
        retained_compressors.append(isal_zlib.compressobj(0))
    assert len(distinct_streams) == 1


def test_output_is_single_reproducible_member(bold_path):
    run_cli("denoise", bold_path, "out.nii.gz")
    run_cli("denoise", bold_path, "uncompressed.nii")
    compressed = Path("out.nii.gz").read_bytes()
    decompressor = zlib.decompressobj(GZIP_WBITS)
    assert decompressor.decompress(compressed) == Path("uncompressed.nii").read_bytes()
    assert decompressor.eof
    assert not decompressor.unused_data
    assert compressed[3:8] == bytes(5)  # no file name flag and no timestamp


def test_single_thread_reports_reading_progress(bold_path):
    progress_updates = []
    fmri_tcca.denoise(bold_path, threads=1, progress=lambda *update: progress_updates.append(update))
    assert ("reading", 1) in progress_updates
