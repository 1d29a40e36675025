"""The repetition time (TR) and start time of a run, from the options, the sidecar or the image header."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from nibabel.brikhead import AFNIImage
from nibabel.cifti2 import Cifti2Image
from nibabel.freesurfer.mghformat import MGHImage
from nibabel.gifti import GiftiImage
from nibabel.minc1 import Minc1Image
from nibabel.nifti1 import Nifti1Pair

from fmri_tcca.errors import InputError
from fmri_tcca.io.images.reader import IN_MEMORY_NAME, ImageReader
from fmri_tcca.io.paths import get_sidecar_path
from fmri_tcca.io.results.sidecar import read_json
from fmri_tcca.parameters import MAX_TR_S, MIN_TR_S

NIFTI_TIME_UNIT_MASK = 0x38  # bits of xyzt_units
NIFTI_TIME_UNITS_S = {8: 1.0, 16: 1e-3, 24: 1e-6}  # by unit code
AFNI_MILLISECONDS_CODE = 77001  # in the third entry of TAXIS_NUMS
MAX_INTERVAL_RANGE_FRACTION = 0.02  # the range of the intervals between volumes, as a fraction of their mean


@dataclass(frozen=True)
class Timing:
    """The acquisition timing of a run."""

    tr_s: float
    origin: str  # the source of the TR: "--tr", "sidecar" or "header"
    start_s: float  # the reference time of the first volume, on the time axis of the events

    @property
    def is_certain(self) -> bool:
        """Whether the TR is reliable, unlike a header's TR of 1 s, which some tools write into every image."""
        return not (self.origin == "header" and self.tr_s == 1)


def read_sidecar(reader: ImageReader) -> dict[str, Any]:
    """Return the fields of the image's JSON sidecar, or an empty dictionary if it has none."""
    path = get_sidecar_path(Path(reader.name))
    return read_json(path) if reader.name != IN_MEMORY_NAME and os.path.lexists(path) else {}


def get_header_tr_s(reader: ImageReader) -> float | None:
    """Return the header's TR in seconds, or None if it is missing or is the placeholder 1 without a unit."""
    image = reader.image
    unit_s = None
    if isinstance(image, Cifti2Image):
        axis = image.header.get_axis(0)
        if axis.unit != "SECOND":
            return None
        time_step = axis.step
        unit_s = 1.0
    elif isinstance(image, GiftiImage):
        # GIFTI specifies no unit and writers differ, so a value that is too large for seconds is in milliseconds.
        time_step = parse_float(image.darrays[0].meta.get("TimeStep", image.meta.get("TimeStep", 0)))
        unit_s = 1e-3 if time_step > MAX_TR_S else None
    elif isinstance(image, Minc1Image):
        # Time is the first axis in MINC, and nibabel's header holds a voxel size in its place.
        time_step = cast(Any, image.dataobj).minc_file.get_zooms()[0]
    else:
        time_step = image.header.get_zooms()[3]
        if isinstance(image, Nifti1Pair):
            unit_s = NIFTI_TIME_UNITS_S.get(int(image.header["xyzt_units"]) & NIFTI_TIME_UNIT_MASK)
        elif isinstance(image, MGHImage):
            unit_s = 1e-3
        elif isinstance(image, AFNIImage):
            is_milliseconds = AFNI_MILLISECONDS_CODE in image.header.info.get("TAXIS_NUMS", [])[2:3]
            unit_s = 1e-3 if is_milliseconds else 1.0
    is_placeholder = time_step == 1 and unit_s is None
    if not time_step > 0 or is_placeholder:
        return None
    tr_s = float(time_step) * (unit_s or 1)
    return float(f"{tr_s:.6g}")  # Six digits remove the rounding error of a float32 header field.


def parse_float(value: Any) -> float:
    """Return `value` as a float, or NaN if it cannot be converted."""
    try:
        return float(value)
    except TypeError, ValueError:
        return math.nan


def compute_volume_timing_tr_s(reader: ImageReader, metadata: Mapping[str, Any]) -> float | None:
    """Return the mean interval in seconds of the VolumeTiming in `metadata`, or None if it has none.

    Raise InputError if the intervals are uneven.
    """
    times_s = metadata.get("VolumeTiming")
    if not isinstance(times_s, list) or len(times_s) < 2:
        return None
    intervals_s = np.diff([parse_float(time_s) for time_s in times_s])
    if not np.ptp(intervals_s) <= MAX_INTERVAL_RANGE_FRACTION * intervals_s.mean():
        raise InputError(
            f"{reader.name} has an uneven VolumeTiming, with intervals from {intervals_s.min():g} to "
            f"{intervals_s.max():g} s. The method requires evenly spaced volumes."
        )
    return float(f"{intervals_s.mean():.6g}")


def find_timing(reader: ImageReader, tr_s: float | None, metadata: Mapping[str, Any]) -> Timing:
    """Return the run's timing, with the TR from `tr_s`, or else the sidecar `metadata`, or else the header."""
    origin = "--tr"
    volume_timing_tr_s = compute_volume_timing_tr_s(reader, metadata)
    if tr_s is None and "RepetitionTime" in metadata:
        tr_s = parse_float(metadata["RepetitionTime"])
        origin = "sidecar"
    if tr_s is None and volume_timing_tr_s is not None:
        tr_s = volume_timing_tr_s
        origin = "sidecar"
    if tr_s is None:
        tr_s = get_header_tr_s(reader)
        origin = "header"
    if tr_s is None:
        raise InputError(f"{reader.name} has no TR in its header, or only a placeholder. Specify `tr` in seconds.")
    if not MIN_TR_S <= tr_s <= MAX_TR_S:
        raise InputError(
            f"{reader.name} has an implausible TR of {tr_s:g} s in its {origin}; expected {MIN_TR_S:g} to "
            f"{MAX_TR_S:g} s. Specify `tr` in seconds."
        )
    start_s = parse_float(metadata.get("StartTime", 0))
    if not math.isfinite(start_s):
        raise InputError(
            f"{reader.name} has a StartTime in its sidecar that is not a number: {metadata['StartTime']!r:.40}. "
            "Fix or remove it."
        )
    return Timing(float(tr_s), origin, start_s)
