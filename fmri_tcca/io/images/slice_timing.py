"""The acquisition time of each slice, for an image that has not been resampled in space or in time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fmri_tcca.io.images import masks, spaces
from fmri_tcca.io.images.reader import ImageReader
from fmri_tcca.io.images.timing import parse_float
from fmri_tcca.method.run_context import SliceTiming

AXIS_LETTERS = ("i", "j", "k")  # of the file's axes, as in SliceEncodingDirection


def find_slice_timing(reader: ImageReader, metadata: Mapping[str, Any], tr_s: float) -> SliceTiming | None:
    """Return the SliceTiming in `metadata` in RAS orientation, or None if it does not describe the image's slices."""
    is_on_acquisition_grid = spaces.get_space_entity(reader.name) in (None, *spaces.ACQUISITION_SPACES)
    listed_times = metadata.get("SliceTiming")
    direction = str(metadata.get("SliceEncodingDirection", "k"))
    axis_letter = direction.removesuffix("-")
    if not (reader.is_volumetric and is_on_acquisition_grid) or metadata.get("SliceTimingCorrected"):
        return None
    if not isinstance(listed_times, list) or axis_letter not in AXIS_LETTERS:
        return None

    file_axis = AXIS_LETTERS.index(axis_letter)
    times_s = np.array([parse_float(time_s) for time_s in listed_times])
    if len(times_s) != reader.grid_shape[file_axis] or not ((times_s >= 0) & (times_s <= tr_s)).all():
        return None
    ras_axis, orientation_sign = masks.compute_orientation(reader)[file_axis]
    is_reversed = direction.endswith("-") != (orientation_sign < 0)
    return SliceTiming(int(ras_axis), times_s[::-1] if is_reversed else times_s)
