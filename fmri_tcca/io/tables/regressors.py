"""Readers that convert motion parameters, confounds and events to regressors with one row per volume."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.timing import Timing, parse_float
from fmri_tcca.io.paths import filter_paths, get_sidecar_path
from fmri_tcca.io.results.sidecar import read_json
from fmri_tcca.io.tables.delimited import (
    GROUPED_NUMBER_PATTERN,
    MISSING_VALUES,
    Table,
    load_table,
    normalise_column_name,
    read_table,
    strip_separators,
)
from fmri_tcca.method import haemodynamics
from fmri_tcca.method.diagnostics.confounds import EXPANSION_SUFFIXES
from fmri_tcca.method.run_context import MOTION_NAMES
from fmri_tcca.parameters import TableLike

TRANSLATIONS = MOTION_NAMES[:3]
ROTATIONS = MOTION_NAMES[3:]
MOTION_COLUMNS = {
    "fsl": (*ROTATIONS, *TRANSLATIONS),
    "spm": (*TRANSLATIONS, *ROTATIONS),
    "afni": ("rot_z", "rot_x", "rot_y", "trans_z", "trans_x", "trans_y"),  # roll, pitch, yaw, dS, dL, dP
    "hcp": (*TRANSLATIONS, *ROTATIONS),  # optionally followed by their derivatives
}
MOTION_COLUMN_COUNTS = {"fsl": (6,), "spm": (6,), "afni": (6, 7, 9), "hcp": (6, 12)}
FORMATS_IN_DEGREES = ("afni", "hcp")
MOTION_FORMATS_BY_PATTERN = {"*.par": "fsl", "rp_*.txt": "spm", "*.1d": "afni", "*movement_regressors*.txt": "hcp"}
DEFAULT_TRIAL_TYPE = "events"
# Event times are assumed not to be in seconds if their median exceeds the run's duration by these factors.
MAX_ONSET_RATIO = 10
MAX_DURATION_RATIO = 3
WORD_BOUNDARY_PATTERN = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=CompCor)(?=\d)|[\s-]+")
CANONICAL_COLUMN_NAMES = {  # fMRIPrep's current spelling, by normalised name
    normalise_column_name(name + suffix): name + suffix
    for name in (*MOTION_NAMES, "global_signal", "framewise_displacement", "csf", "white_matter")
    for suffix in ("", *EXPANSION_SUFFIXES)
}


@dataclass(frozen=True)
class InputConfounds:
    """The confounds that the user supplied, by their names in the output confounds table."""

    columns: dict[str, Array]  # each (volume_count,), with NaN where a cell is not a number
    descriptions: dict[str, Any]  # from the table's JSON sidecar
    are_cleaned: bool = False  # whether the noise components were already removed from the columns


def load_table_with_sidecar(table_like: TableLike, name: str) -> tuple[Table, dict[str, Any]]:
    """Return a table and the fields of its JSON sidecar, if it has one.

    The sidecar's "Columns" names the columns of a headerless file, as for a BIDS physiological recording. `name`
    identifies an in-memory table in messages.
    """
    paths = filter_paths(table_like)
    has_sidecar = bool(paths) and get_sidecar_path(paths[0]).exists()
    sidecar = read_json(get_sidecar_path(paths[0])) if has_sidecar else {}
    if not isinstance(sidecar.get("Columns"), list):
        return load_table(table_like, name), sidecar
    table = read_table(paths[0], is_numeric_file=True)
    if not table.header:
        table = table.rename_columns(list(map(str, sidecar["Columns"])))
    return table, sidecar


def read_confounds(tables: Sequence[TableLike], volume_count: int) -> tuple[Table, InputConfounds]:
    """Concatenate the columns of `tables`, each with `volume_count` rows, and return them as text and as numbers."""
    tables_with_sidecars = [load_table_with_sidecar(table_like, "`confounds`") for table_like in tables]
    merged_table = tables_with_sidecars[0][0]
    descriptions: dict[str, Any] = {}
    for index, (table, sidecar) in enumerate(tables_with_sidecars):
        table.require_rows(volume_count)
        if index > 0:
            merged_table = merged_table.append_columns(table)
        descriptions |= sidecar
    return merged_table, make_input_confounds(merged_table.header, parse_cells(merged_table).T, descriptions)


def parse_cells(table: Table) -> Array:
    """Return the cells of `table` with shape (row_count, column_count), and NaN where a cell is not a number.

    Raise InputError for a number with an ambiguous comma in a column that has other numbers.
    """
    values = np.empty((len(table.rows), table.column_count))
    for row_index, row in enumerate(table.rows.values()):
        values[row_index] = list(map(parse_float, row.tolist()))
    is_numeric_column = np.isfinite(values).any(0)
    for (line_number, row), row_values in zip(table.rows.items(), values):
        for column_index in np.flatnonzero(np.isnan(row_values) & is_numeric_column):
            if GROUPED_NUMBER_PATTERN.fullmatch(row[column_index]):
                raise table.make_cell_error(line_number, table.header[column_index], row[column_index])
    return values


def make_input_confounds(
    names: Sequence[str], columns: Iterable[Array], descriptions: dict[str, Any], are_cleaned: bool = False
) -> InputConfounds:
    """Return `columns` and their `descriptions` under the names that they have in the output confounds table."""
    output_names: dict[str, str] = {}
    reserved_names = set(names)
    for name in dict.fromkeys(names):
        output_name = get_canonical_name(name)
        if output_name != name and normalise_column_name(name) not in CANONICAL_COLUMN_NAMES:
            while output_name in reserved_names:  # Renaming can cause a collision, as for "Resp" and "resp".
                output_name += "_"
            reserved_names.add(output_name)
        output_names[name] = output_name
    return InputConfounds(
        {output_names[name]: values for name, values in zip(names, columns)},
        {output_names.get(name, name): description for name, description in descriptions.items()},
        are_cleaned,
    )


def get_canonical_name(name: str) -> str:
    """Return the column `name` in fMRIPrep's current spelling, which the output confounds table uses."""
    key = normalise_column_name(name)
    if key.startswith("motionoutlier"):
        return key.replace("motionoutlier", "motion_outlier")
    return CANONICAL_COLUMN_NAMES.get(key) or convert_camel_case(name)


def convert_camel_case(name: str) -> str:
    """Return `name` in snake case if it is in camel case, for which nilearn's `load_confounds` rejects a whole table.

    An expansion such as `Resp_power2` is renamed with its base column.
    """
    base_name = min((name.removesuffix(suffix) for suffix in EXPANSION_SUFFIXES), key=len)
    if "_" in base_name or base_name in (base_name.lower(), base_name.upper()):
        return name
    return WORD_BOUNDARY_PATTERN.sub("_", name).lower()


def infer_motion_format(path: Path) -> str | None:
    """Return the motion format that the file name of `path` implies, or None if it implies none."""
    for pattern, motion_format in MOTION_FORMATS_BY_PATTERN.items():
        if fnmatchcase(path.name.lower(), pattern):
            return motion_format
    return None


def read_motion_table(table_like: TableLike, motion_format: str | None) -> tuple[Table, str]:
    """Return a motion table with fMRIPrep's column names, and its format.

    Without `motion_format`, the format is inferred from the file name, or is "spm" for an in-memory table. A header
    that already has fMRIPrep's names takes precedence over the format's column order.
    """
    paths = filter_paths(table_like)
    table = read_table(paths[0], is_numeric_file=True) if paths else load_table(table_like, "`motion`")
    format_name = motion_format or (infer_motion_format(paths[0]) if paths else "spm")
    if all(map(table.has_column, MOTION_NAMES)):
        return table, format_name or "spm"
    if format_name is None:
        raise InputError(
            f"{table.name} is not named like FSL's .par, SPM's rp_*.txt, AFNI's .1D or the HCP's Movement_Regressors, "
            "so its column order is unknown. Specify `motion_format`."
        )
    if table.column_count not in MOTION_COLUMN_COUNTS[format_name]:
        expected_counts = " or ".join(map(str, MOTION_COLUMN_COUNTS[format_name]))
        raise InputError(
            f"{table.name} has {table.column_count} columns, and the {format_name} format has {expected_counts}. "
            "Check its format."
        )
    column_names = MOTION_COLUMNS[format_name]
    has_index_column = format_name == "afni" and table.column_count > len(column_names)
    table = table.rename_columns(("volume", *column_names) if has_index_column else column_names)
    if has_index_column and (np.diff(table.parse_numbers("volume")) != 1).any():
        raise InputError(
            f"{table.name} has {table.column_count} columns, but the first is not a volume index. "
            "Use a file with only the 6 motion parameters."
        )
    return table, format_name


def read_motion(table_like: TableLike, motion_format: str | None, volume_count: int) -> Array:
    """Return motion parameters with shape (volume_count, 6): translations in mm, then rotations in radians."""
    table, format_name = read_motion_table(table_like, motion_format)
    motion = np.column_stack([table.parse_series(name, volume_count) for name in MOTION_NAMES])
    if format_name in FORMATS_IN_DEGREES:
        motion[:, 3:] = np.radians(motion[:, 3:])
    return motion


def extract_motion(confounds: Table, volume_count: int) -> Array | None:
    """Return the motion columns of `confounds` with shape (volume_count, 6), or None if any is missing."""
    if not all(map(confounds.has_column, MOTION_NAMES)):
        return None
    return np.column_stack([confounds.parse_series(name, volume_count) for name in MOTION_NAMES])


def count_marked_dummies(confounds: Table, volume_count: int) -> int | None:
    """Return the number of leading volumes that fMRIPrep marked as non-steady-state, or None without such columns."""
    names = match_columns(confounds, "non_steady_state_outlier*")
    if not names:
        return None
    is_marked = np.any([confounds.parse_series(name, volume_count) for name in names], axis=0)
    return int(np.argmin(is_marked))


def normalise_pattern(pattern: str) -> str:
    """Return the glob `pattern` for normalised column names, keeping the hyphens of ranges such as `[0-3]`."""
    tokens = re.split(r"(\[[^]]+])", pattern)
    if len(tokens) == 1:
        return normalise_column_name(pattern)
    return "".join(token.casefold() if token.startswith("[") else strip_separators(token) for token in tokens)


def match_columns(table: Table, pattern: str) -> list[str]:
    """Return the column names that match `pattern`, which is a name or a glob with `*`, `?` and `[0-3]`."""
    literal_key = normalise_column_name(pattern)
    glob_pattern = normalise_pattern(pattern)
    keys = map(normalise_column_name, table.header)
    return [name for name, key in zip(table.header, keys) if key == literal_key or fnmatchcase(key, glob_pattern)]


def select_confounds(confounds: Table, patterns: Sequence[str], volume_count: int) -> Array | None:
    """Return the columns that match `patterns`, with shape (volume_count, column_count), or None if there are none.

    A pattern without a match raises InputError, unless it is a glob for outlier columns: fMRIPrep writes those only
    for runs that have outliers.
    """
    names: list[str] = []
    for pattern in patterns:
        is_glob = bool(set(pattern) & set("*?["))
        is_optional = is_glob and "outlier" in normalise_column_name(pattern)
        # An unmatched pattern is kept as a name, so that `parse_series` reports the missing column.
        names += match_columns(confounds, pattern) or ([] if is_optional else [pattern])
    if not names:
        return None
    return np.column_stack([confounds.parse_series(name, volume_count) for name in dict.fromkeys(names)])


def load_events(table_like: TableLike) -> Table:
    """Return an events table, in which the columns of an array are onset, duration and trial type."""
    return load_table(table_like, "`events`", ("onset", "duration", "trial_type"))


def build_condition_regressors(events: Table, timing: Timing, volume_count: int) -> dict[str, Array]:
    """Return each trial type's predicted response under SPM's haemodynamic model, with shape (volume_count,).

    Events whose response is entirely outside the run are omitted.
    """
    onsets_s = events.parse_numbers("onset", np.nan) - timing.start_s
    durations_s = events.parse_numbers("duration", 0)
    if (durations_s < 0).any():
        raise InputError(f"{events.name} has a negative duration, {durations_s.min():g} s; the minimum is 0 s.")
    type_cells = events.get_cells("trial_type") if events.has_column("trial_type") else [""] * len(onsets_s)
    trial_types = np.array([DEFAULT_TRIAL_TYPE if cell.casefold() in MISSING_VALUES else cell for cell in type_cells])
    last_volume_time_s = (volume_count - 1) * timing.tr_s
    ends_s = onsets_s + durations_s
    is_within_run = (onsets_s < last_volume_time_s) & (ends_s > -haemodynamics.HRF_DURATION_S)
    has_onset = np.isfinite(onsets_s)
    if not has_onset.any():
        raise InputError(f"{events.name} has no events with an onset. Use the events of this run, or omit them.")
    is_in_milliseconds = (
        np.median(onsets_s[has_onset]) / MAX_ONSET_RATIO > last_volume_time_s
        or np.median(durations_s[has_onset]) / MAX_DURATION_RATIO > last_volume_time_s
    )
    if is_in_milliseconds or not is_within_run.any():
        raise InputError(
            f"{events.name} has onsets from {np.nanmin(onsets_s):g} to {np.nanmax(onsets_s):g}, and the run lasts "
            f"{volume_count * timing.tr_s:g} s. Use the events of this run, in seconds."
        )
    conditions = {}
    for trial_type in np.unique(trial_types[is_within_run]):
        is_selected = is_within_run & (trial_types == trial_type)
        stimulus = haemodynamics.build_stimulus(
            onsets_s[is_selected], durations_s[is_selected], volume_count, timing.tr_s
        )
        conditions[str(trial_type)] = haemodynamics.convolve_stimulus(stimulus, volume_count, timing.tr_s)
    return conditions
