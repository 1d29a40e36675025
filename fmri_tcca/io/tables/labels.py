"""Manual component labels: lists of component numbers, and FSLeyes or FIX label files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.paths import convert_read_errors
from fmri_tcca.io.results import melodic
from fmri_tcca.io.tables.delimited import MAX_QUOTED_LENGTH

SIGNAL_LABELS = {"signal", "unknown", "false"}  # labels of components that are retained
LIST_LINE_PATTERN = re.compile(r"[\d\s,\[\]-]+")  # a line of the noise list, such as "[1, 4, 7-9]"
FIT_CHECKSUM_PATTERN = re.compile(r"fit-([0-9a-f]{8})")  # the report writes this in place of a MELODIC directory
COMPONENT_ROW_PATTERN = re.compile(r"\d+\s*,")  # the start of a row such as "3, Signal, False"
RANGE_PATTERN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")  # "4" or "7-9"


def apply_labels(weights: Array, is_noise: Array, automatic_weights: Array) -> Array:
    """Return removal weights that agree with `is_noise`; all arrays have shape (component_count,).

    A component whose label is unchanged keeps its weight, and one that reverts to its automatic label gets its
    automatic weight. Any other gets 1 for noise and 0 for signal.
    """
    is_unchanged = is_noise == (weights > 0)
    is_automatic_label = is_noise == (automatic_weights > 0)
    return np.select([is_unchanged, is_automatic_label], [weights, automatic_weights], 1.0 * is_noise)


def parse_component_list(numbers: str | Iterable[int | str], component_count: int, source: object) -> Array:
    """Return a boolean mask of shape (component_count,) for 1-based component `numbers`, such as "1,4,7-9".

    `source` is the parameter or the file that error messages name.
    """
    text = numbers if isinstance(numbers, str) else ",".join(map(str, numbers))
    is_selected = np.zeros(component_count, bool)
    for token in text.strip().strip("[]").replace(",", " ").split():
        match = RANGE_PATTERN.fullmatch(token)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= component_count:
            raise InputError(
                f"{source}: {token[:MAX_QUOTED_LENGTH]!r} is not among components 1 to {component_count}. "
                "Use a list such as 1,4,7-9."
            )
        is_selected[first - 1 : last] = True
    return is_selected


def read_labels(
    path: Path, component_count: int, fit_checksum: str | None = None, mixing: Array | None = None
) -> Array:
    """Return the noise components of the label file at `path`, as a boolean mask of shape (component_count,).

    The file ends with the list of noise components, which may follow a MELODIC directory and one row per component.
    Raise InputError if its first line has a checksum other than `fit_checksum`, or names a directory whose time
    courses differ from `mixing`, which has shape (volume_count, component_count).
    """
    with convert_read_errors(path, "a label file"):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty. Write [] to keep every component.")
    if has_directory_line(lines):
        directory = lines.pop(0)
        checksum_match = FIT_CHECKSUM_PATTERN.fullmatch(directory)
        is_other_fit = checksum_match is not None and fit_checksum not in (None, checksum_match[1])
        if is_other_fit or not melodic.is_compatible_directory(path.parent / directory, mixing):
            raise InputError(f"{path} has the labels of another run or fit, {directory}. Use the labels of this run.")
    row_count = len(lines) - 1
    while row_count and LIST_LINE_PATTERN.fullmatch(lines[row_count - 1]):  # The noise list may span several lines.
        row_count -= 1
    is_noise = parse_component_list(" ".join(lines[row_count:]), component_count, path)
    validate_component_rows(path, lines[:row_count], is_noise)
    return is_noise


def validate_component_rows(path: Path, rows: Sequence[str], is_noise: Array) -> None:
    """Raise InputError if the component `rows` of the label file at `path` contradict its noise list `is_noise`."""
    row_count = len(rows)
    component_count = len(is_noise)
    row_numbers = [row.split(",")[0].strip() for row in rows]
    is_consecutive = row_numbers == [str(index + 1) for index in range(row_count)]
    # Rows 1 to N, with no later component in the noise list, indicate a decomposition with N components.
    if is_consecutive and row_count > 1 and row_count != component_count and not is_noise[row_count:].any():
        raise InputError(
            f"{path} has the labels of {row_count} components; expected {component_count}. Use the labels of this run."
        )
    for row in rows:
        number, *labels = (cell.strip().casefold() for cell in row.split(","))
        is_noise_row = "true" in labels or not SIGNAL_LABELS & set(labels)
        is_in_row = parse_component_list(number, component_count, path)
        if (is_noise[is_in_row] != is_noise_row).any():
            raise InputError(f"{path} ends in a noise list that disagrees with its row {number}. Fix one of them.")


def has_directory_line(lines: Sequence[str]) -> bool:
    """Return whether the first of `lines` is a directory, rather than a component row or a part of the noise list.

    A numeric first line is a directory only if the next line starts the bracketed list.
    """
    first_line = lines[0]
    if len(lines) == 1 or COMPONENT_ROW_PATTERN.match(first_line):
        return False
    if LIST_LINE_PATTERN.fullmatch(first_line):
        return not first_line.startswith("[") and lines[1].startswith("[")
    return True
