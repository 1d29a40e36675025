"""The reader of the target time series that `regress` predicts."""

from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.timing import Timing
from fmri_tcca.io.paths import filter_paths
from fmri_tcca.io.tables import regressors
from fmri_tcca.io.tables.delimited import NUMBER_PATTERN, Table, load_table, read_table
from fmri_tcca.parameters import TableLike

MAX_LISTED_TRIAL_TYPES = 12  # in an error message
MAX_LISTED_COLUMNS = 6


def read_target_table(path: Path, column: str | None, motion_format: str | None) -> Table:
    """Read `path` as motion parameters, as a table with a header, or as a single column of numbers.

    A .1D file is read as motion parameters only if `column` or `motion_format` is set.
    """
    is_plain_1d = path.suffix.lower() == ".1d" and column is None
    if motion_format or (regressors.infer_motion_format(path) and not is_plain_1d):
        return regressors.read_motion_table(path, motion_format)[0]
    table = read_table(path)
    if len(table.header) == 1 and NUMBER_PATTERN.fullmatch(table.header[0]):
        return read_table(path, is_numeric_file=True).rename_columns([column or "value"])
    return table


def read_target(
    target: TableLike, column: str | None, motion_format: str | None, timing: Timing, volume_count: int
) -> Array:
    """Return the target time series, with shape (volume_count,).

    For an events table, it is the predicted response to the trial type `column`, or to all events if that is None.
    For any other table, it is the named `column`, or the only column.
    """
    paths = filter_paths(target)
    table = read_target_table(paths[0], column, motion_format) if paths else load_table(target, "`target`")
    if table.has_column("onset"):
        conditions = regressors.build_condition_regressors(table, timing, volume_count)
        if column not in (None, *conditions):
            trial_types = ", ".join(list(conditions)[:MAX_LISTED_TRIAL_TYPES])
            raise InputError(
                f"{table.name} has no events of the type {column!r} in this run. Its trial types are: {trial_types}."
            )
        return conditions[column] if column else np.asarray(sum(conditions.values()))
    if column is None and len(table.header) > 1:
        column_names = ", ".join(table.header[:MAX_LISTED_COLUMNS])
        raise InputError(f"{table.name} has several columns ({column_names} …). Select one with `column`.")
    return table.parse_series(column or table.header[0], volume_count)
