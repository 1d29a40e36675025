"""Compact encoding of arrays for a report's embedded data: quantised to int8, deflated and encoded in base64."""

import base64
import zlib
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array, sample_indices


def pack_array(values: Array, scale: float = 1) -> dict[str, Any]:
    """Encode `values` as signed bytes in steps of `scale`, for `decodeArray` in the report's JavaScript."""
    quantised = np.clip(np.rint(np.nan_to_num(values) / scale), -127, 127).astype(np.int8)
    # Run-length encoding is sufficient, because noisy data have no repeated sequences to search for.
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    compressed = compressor.compress(quantised.tobytes()) + compressor.flush()
    return {"bytes": base64.b64encode(compressed).decode(), "shape": quantised.shape, "scale": float(scale)}


def downsample_columns(series: Array, max_column_count: int) -> Array:
    """Reduce `series` to at most `max_column_count` columns, keeping each bin's extreme value to preserve spikes."""
    bin_starts = sample_indices(series.shape[1], max_column_count)
    maxima = np.maximum.reduceat(series, bin_starts, axis=1)
    minima = np.minimum.reduceat(series, bin_starts, axis=1)
    return np.where(maxima > -minima, maxima, minima)
