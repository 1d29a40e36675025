"""The volumes that the user lists for censoring, as indices or in a file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.paths import convert_read_errors
from fmri_tcca.io.tables.delimited import read_table
from fmri_tcca.method.diagnostics.confounds import KEEP_COLUMN
from fmri_tcca.options import INDEX_LIST_PATTERN, PathLike, parse_indices


def read_listed_volumes(source: PathLike | Sequence[int], volume_count: int) -> Array:
    """Return 1 for each volume that `source` lists and 0 for the others, with shape (volume_count, 1)."""
    is_file = isinstance(source, Path)
    indices = read_indices(source, volume_count) if isinstance(source, Path) else np.array(source)
    is_valid = np.isin(indices, range(volume_count))
    if not is_valid.all():
        raise InputError(
            f"{source if is_file else '`censor_volumes`'} lists volume {indices[~is_valid][0]:g}; expected integers "
            f"from 0 to {volume_count - 1}, since the run has {volume_count} volumes."
        )
    return np.isin(range(volume_count), indices).astype(float)[:, None]


def read_indices(path: Path, volume_count: int) -> Array:
    """Return the volume indices in the file at `path`, which has indices, or flags with one row for each volume."""
    with convert_read_errors(path, "a list of volumes"):
        text = path.read_text("utf-8-sig").strip()
    if not text:
        return np.empty(0)
    tokens = text.replace(",", " ").split()
    has_only_flags = set(tokens) <= {"0", "1"}
    if INDEX_LIST_PATTERN.fullmatch(text) and not has_only_flags:
        return np.array(parse_indices("censor_volumes", text))

    table = read_table(path, is_numeric_file=True)
    if table.has_column(KEEP_COLUMN):
        return np.flatnonzero(table.parse_series(KEEP_COLUMN, volume_count) == 0)
    has_header = bool(table.header)
    numbered_table = table.rename_columns([])
    values = np.column_stack([numbered_table.parse_numbers(name) for name in numbered_table.header])
    if np.isin(values, (0, 1)).all() and values.size > len(np.unique(values)):
        return find_flagged_rows(path, values, volume_count)
    if (has_header and values.shape[1] > 1) or (has_header and table.header[0][0].isdigit()):
        raise InputError(f"{path} is not a list of volumes. Use zero-based indices, or a column named {KEEP_COLUMN}.")
    return values.ravel()


def find_flagged_rows(path: Path, flags: Array, volume_count: int) -> Array:
    """Return the volumes that a matrix of zeros and ones censors, if its convention can be determined.

    An AFNI censor file has 0 at those volumes, and a matrix of spike regressors has a single 1 in each column.
    """
    if len(flags) != volume_count:
        raise InputError(f"{path} has {len(flags)} rows of 0 and 1 for {volume_count} volumes. Use this run's file.")
    if (flags.sum(0) == 1).all():
        return np.asarray(flags.argmax(0))
    if path.suffix.lower() == ".1d" and flags.shape[1] == 1:
        return np.flatnonzero(flags == 0)
    raise InputError(
        f"{path} has a 0 or 1 for each volume, and programs differ in which means censored. List the zero-based "
        f"indices instead, or add the header {KEEP_COLUMN} if 1 marks the volumes to keep."
    )
