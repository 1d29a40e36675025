"""Read a run's tables and recordings, and convert them to regressors with one row for each volume of the file."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.reader import ImageReader
from fmri_tcca.io.images.timing import Timing
from fmri_tcca.io.tables import regressors as regressor_tables
from fmri_tcca.io.tables.delimited import Table, normalise_column_name
from fmri_tcca.io.tables.displacement import read_displacement
from fmri_tcca.io.tables.regressors import InputConfounds
from fmri_tcca.method.preprocessing import censoring
from fmri_tcca.method.run_context import Regressors
from fmri_tcca.options import require_path
from fmri_tcca.parameters import Inputs, Settings
lazy from fmri_tcca.io.tables.censor_list import read_listed_volumes
lazy from fmri_tcca.io.tables.physio import read_recordings
lazy from fmri_tcca.method.physiology.regressors import build_physiological_regressors

DVARS_COLUMN = "std_dvars"


@dataclass(frozen=True)
class RunTables:
    """The content of a run's tables and recordings."""

    regressors: Regressors
    confounds: InputConfounds | None  # all columns of the confounds table
    dummy_count: int | None  # None unless the confounds table marks the dummy volumes
    displacement_from: str | None  # see `Summary.displacement_from`
    warnings: Sequence[str]


def read_run_tables(reader: ImageReader, inputs: Inputs, settings: Settings, timing: Timing) -> RunTables:
    """Read the tables and recordings in `inputs`, and check that they supply what `settings` require."""
    volume_count = reader.volume_count
    table_sources = [source for source in (inputs.confounds, *inputs.extra_confounds) if source is not None]
    table, confounds = regressor_tables.read_confounds(table_sources, volume_count) if table_sources else (None, None)
    motion = read_motion(reader, inputs, table, settings)
    filtered_motion = motion
    warnings: list[str] = []
    if settings.motion_filter and motion is not None:
        filtered_motion, warnings = censoring.filter_motion(motion, timing.tr_s, settings.motion_filter)
    displacement, displacement_from = read_displacement(table, filtered_motion, settings)
    regressors = Regressors(motion=motion, task=read_task(inputs, timing, volume_count), displacement=displacement)
    regressors = add_censoring_criteria(regressors, reader, inputs, table, settings)
    if inputs.physio:
        recordings = read_recordings([require_path("physio", path) for path in inputs.physio], timing)
        recorded_fields, recording_warnings = build_physiological_regressors(recordings, volume_count, timing.tr_s)
        regressors = replace(regressors, **recorded_fields)
        warnings += recording_warnings
    selected_confounds = select_confounds(table, regressors.slow_physiology, settings.confound_columns, volume_count)
    dummy_count = None if table is None else regressor_tables.count_marked_dummies(table, volume_count)
    return RunTables(
        replace(regressors, confounds=selected_confounds), confounds, dummy_count, displacement_from, warnings
    )


def read_motion(reader: ImageReader, inputs: Inputs, table: Table | None, settings: Settings) -> Array | None:
    """Return the motion parameters, of shape (volume_count, 6), from `inputs.motion` or the confounds `table`."""
    motion = None
    if inputs.motion is not None:
        motion = regressor_tables.read_motion(inputs.motion, settings.motion_format, reader.volume_count)
    elif table is not None:
        motion = regressor_tables.extract_motion(table, reader.volume_count)
    if (settings.head_radius or settings.motion_filter) and motion is None:
        option_name = "head_radius" if settings.head_radius else "motion_filter"
        raise InputError(
            f"`{option_name}` requires the six motion parameters of {reader.name}. "
            "Give `motion`, or `confounds` with those columns."
        )
    return motion


def add_censoring_criteria(
    regressors: Regressors, reader: ImageReader, inputs: Inputs, table: Table | None, settings: Settings
) -> Regressors:
    """Return `regressors` with the listed volumes, and with the DVARS of the confounds `table` if it is needed."""
    if settings.censor and regressors.displacement is None:
        raise InputError(
            f"`censor` requires the framewise displacement of {reader.name}. Give `motion` or `confounds`."
        )
    if settings.censor_padding and not (settings.censor or settings.censor_dvars) and inputs.censor_volumes is None:
        raise InputError("`censor_padding` requires `censor`, `censor_dvars` or `censor_volumes`.")
    if settings.censor_dvars and table is not None and table.has_column(DVARS_COLUMN):
        regressors = replace(regressors, dvars=table.parse_series(DVARS_COLUMN, reader.volume_count)[:, None])
    if inputs.censor_volumes is not None:
        regressors = replace(regressors, listed=read_listed_volumes(inputs.censor_volumes, reader.volume_count))
    return regressors


def read_task(inputs: Inputs, timing: Timing, volume_count: int) -> Array | None:
    """Return the response to each condition, with shape (volume_count, condition_count), or None without events."""
    if inputs.events is None:
        return None
    events = regressor_tables.load_events(inputs.events)
    conditions = regressor_tables.build_condition_regressors(events, timing, volume_count)
    return np.column_stack(list(conditions.values()))


def select_confounds(
    table: Table | None, recorded_columns: Mapping[str, Array], patterns: Sequence[str], volume_count: int
) -> Array | None:
    """Return the columns that `patterns` select, with shape (volume_count, column_count), or None if there are none.

    `recorded_columns` correlate with neural activity, so only their exact names select them, and never a glob.
    """
    if table is not None and (duplicate_names := [name for name in recorded_columns if table.has_column(name)]):
        raise InputError(f"{table.name} has a column {duplicate_names[0]!r}, which `physio` also writes. Rename it.")
    recorded_by_key = {normalise_column_name(name): values for name, values in recorded_columns.items()}
    pattern_keys = set(map(normalise_column_name, patterns))
    columns = [values for key, values in recorded_by_key.items() if key in pattern_keys]
    table_patterns = [pattern for pattern in patterns if normalise_column_name(pattern) not in recorded_by_key]
    if table_patterns:
        if table is None:
            raise InputError(
                f"`confound_columns` requires a confounds table for {table_patterns[0]!r:.40}. "
                "Give that table with `confounds`."
            )
        if (table_columns := regressor_tables.select_confounds(table, table_patterns, volume_count)) is not None:
            columns.append(table_columns)
    return np.column_stack(columns) if columns else None
