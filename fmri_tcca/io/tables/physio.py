"""The reader for BIDS physiological recordings."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.timing import Timing, parse_float
from fmri_tcca.io.inheritance import read_inherited_metadata
from fmri_tcca.io.paths import convert_read_errors, get_sidecar_path
from fmri_tcca.io.results.sidecar import read_json
from fmri_tcca.io.tables.delimited import MAX_QUOTED_LENGTH, MISSING_VALUES, normalise_column_name
from fmri_tcca.method.physiology.recordings import CARDIAC, RESPIRATORY, Recording

CHANNELS_BY_COLUMN = frozendict(  # by normalised name: those that BIDS defines, and those that converters write
    dict.fromkeys((CARDIAC, "pulse", "puls", "ppg", "ecg"), CARDIAC)
    | dict.fromkeys((RESPIRATORY, "respiration", "resp"), RESPIRATORY)
)
ONSET_TOLERANCE = 1e-3  # of the TR, for a StartTime that was rounded


def read_recordings(paths: Sequence[Path], timing: Timing) -> list[Recording]:
    """Return the cardiac and respiratory columns of the files at `paths`, timed from the start of the first volume.

    An image's own StartTime is under one TR after slice-timing correction. Any whole TRs in it are volumes that were
    dropped, and the recording is shifted by them.
    """
    onset_s = math.floor(timing.start_s / timing.tr_s + ONSET_TOLERANCE) * timing.tr_s
    recordings = [recording for path in paths for recording in read_file(path, onset_s)]
    if not recordings:
        raise InputError(
            f"The sidecar of {' and '.join(map(str, paths))} lists no column named {CARDIAC} or {RESPIRATORY} in its "
            "Columns. Rename the columns, or omit `physio`."
        )
    return recordings


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the fields of the sidecar of the recording at `path`, including those that it inherits."""
    sidecar_path = get_sidecar_path(path)
    return read_inherited_metadata(path) | (read_json(sidecar_path) if sidecar_path.exists() else {})


def read_file(path: Path, onset_s: float) -> list[Recording]:
    """Return the recordings in the file at `path`. `onset_s` is the time of the first volume on its time axis."""
    with convert_read_errors(path, "a recording"):
        metadata = read_metadata(path)
    column_names = metadata.get("Columns")
    if not isinstance(column_names, list):
        raise make_field_error(path, metadata, "Columns", "a list of column names")
    channels = {
        index: CHANNELS_BY_COLUMN[key]
        for index, name in enumerate(column_names)
        if (key := normalise_column_name(str(name))) in CHANNELS_BY_COLUMN
    }
    if not channels:
        return []
    sampling_hz = parse_float(metadata.get("SamplingFrequency"))
    start_s = parse_float(metadata.get("StartTime"))
    if not 0 < sampling_hz < math.inf:
        raise make_field_error(path, metadata, "SamplingFrequency", "a positive number in Hz")
    if not math.isfinite(start_s):
        raise make_field_error(path, metadata, "StartTime", "the time of the first sample in seconds")
    table = read_samples(path, column_names)
    return [
        Recording(path.name, channel, parse_samples(path, table[index]), sampling_hz, start_s - onset_s)
        for index, channel in channels.items()
    ]


def make_field_error(path: Path, metadata: Mapping[str, Any], name: str, expected: str) -> InputError:
    """Return the error for the missing or invalid field `name` in the `metadata` of the recording at `path`."""
    actual = f"{metadata[name]!r:.40}" if name in metadata else "none"
    return InputError(f"{path} requires {name} in its sidecar {get_sidecar_path(path).name}: {expected}; got {actual}.")


def read_samples(path: Path, column_names: Sequence[str]) -> pd.DataFrame:
    """Return the rows of the recording at `path`, without any header. A blank line is a missing sample.

    A recording can have millions of rows, for which `delimited.read_table` is too slow.
    """
    with convert_read_errors(path, "a recording"):
        table = pd.read_csv(
            path, sep="\t", header=None, skip_blank_lines=False, na_values=MISSING_VALUES, low_memory=False
        )
    if table.shape[1] != len(column_names):
        raise InputError(
            f"{path} has {table.shape[1]} tab-separated columns, but its sidecar lists {len(column_names)}. "
            "Separate the columns with tabs, and list each in Columns."
        )
    has_header = table.iloc[0].tolist() == list(column_names)
    return table.iloc[1:] if has_header else table


def parse_samples(path: Path, cells: pd.Series) -> Array:
    """Return the `cells` of one column as floats, with NaN for a missing sample."""
    values = pd.to_numeric(cells, errors="coerce")
    invalid_cells = cells[values.isna() & cells.notna()]
    if len(invalid_cells):
        raise InputError(
            f"{path}, line {invalid_cells.index[0] + 1}: {str(invalid_cells.iloc[0])[:MAX_QUOTED_LENGTH]!r} is not a "
            "number. Use decimal points, and n/a for a missing sample."
        )
    return np.asarray(values, float)
