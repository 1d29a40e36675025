"""The framewise displacement of a run. Censoring, the confounds table, the sidecar and the reports all use it."""

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.timing import parse_float
from fmri_tcca.io.tables.delimited import MAX_QUOTED_LENGTH, Table
from fmri_tcca.method.diagnostics.confounds import DISPLACEMENT_COLUMN
from fmri_tcca.method.diagnostics.quality import HEAD_RADIUS_MM, compute_framewise_displacement
from fmri_tcca.parameters import Settings


def read_displacement(table: Table | None, motion: Array | None, settings: Settings) -> tuple[Array | None, str | None]:
    """Return the displacement in mm, with shape (volume_count, 1), and its source: "confounds" or "motion".

    The column of `table` takes precedence over `motion` (volume_count, 6), unless `settings` specify how
    the displacement is computed. The first value is 0. Return (None, None) if neither source is available.
    """
    computed_mm = None
    if motion is not None:
        computed_mm = np.r_[0, compute_framewise_displacement(motion, settings.head_radius or HEAD_RADIUS_MM)]
    if (
        table is not None
        and table.has_column(DISPLACEMENT_COLUMN)
        and not (settings.head_radius or settings.motion_filter)
    ):
        column = read_displacement_column(table, computed_mm, is_required=bool(settings.censor))
        if column is not None:
            return column[:, None], "confounds"
    return (None, None) if computed_mm is None else (computed_mm[:, None], "motion")


def read_displacement_column(table: Table, computed_mm: Array | None, is_required: bool) -> Array | None:
    """Return the displacement column of `table`, or None if it has no numbers.

    Missing values, as in concatenated tables, are taken from `computed_mm` (volume_count,). If a value is still missing
    or is negative, raise InputError if the column `is_required`, and otherwise return None.
    """
    cells = table.get_cells(DISPLACEMENT_COLUMN)
    values = np.array([0, *map(parse_float, cells[1:])])
    if np.isnan(values[1:]).all():
        return None
    if computed_mm is not None:
        values = np.where(np.isnan(values), computed_mm, values)
    invalid_rows = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if not len(invalid_rows):
        return values
    if is_required:
        row_index = invalid_rows[0]
        raise InputError(
            f"{table.name}, row {row_index + 1}, column {DISPLACEMENT_COLUMN}: `censor` requires a displacement "
            f"of 0 mm or more; got {cells[row_index][:MAX_QUOTED_LENGTH]!r}. Fix the value, or specify `head_radius` "
            "to compute it from the motion parameters."
        )
    return None
