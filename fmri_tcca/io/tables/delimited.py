"""Parsing and formatting of delimited text tables, including the dialects that spreadsheets export."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.openers import Opener

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.paths import convert_read_errors, filter_paths
from fmri_tcca.parameters import TableLike

MISSING_VALUES = {"", "n/a", "na", "nan", "#n/a"}
NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?", re.ASCII)
GROUPED_NUMBER_PATTERN = re.compile(r"[+-]?\d+(,\d{3})+(\.\d*)?", re.ASCII)  # its commas may separate thousands
DECIMAL_POINT_PATTERN = re.compile(r"(^|[\s;])[+-]?\d*\.\d+($|[\s;eE])", re.ASCII)
PREAMBLE_PATTERN = re.compile(r"[\s,;]*$|\s*#|sep=.$")  # a blank line, a comment, or Excel's delimiter declaration
DELIMITERS = "\t;,"  # in order of precedence; whitespace is the fallback
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # spreadsheets evaluate a cell that starts with one
LEGACY_COLUMN_NAMES = {"x": "transx", "y": "transy", "z": "transz"}  # from early versions of fMRIPrep
SAMPLE_ROW_COUNT = 5  # the last rows, which cannot be titles, determine the delimiter and the column count
MAX_LISTED_COLUMNS = 8  # in an error message
MAX_QUOTED_LENGTH = 40  # characters of an invalid value in an error message


def strip_separators(name: str) -> str:
    """Return `name` case-folded, and without whitespace, underscores or hyphens."""
    return re.sub(r"[\s_-]", "", name.casefold())


def normalise_column_name(name: str) -> str:
    """Return a comparison key for `name` that is independent of case and of fMRIPrep's two naming styles."""
    key = strip_separators(name)
    return LEGACY_COLUMN_NAMES.get(key, key)


@dataclass(frozen=True)
class Table:
    """A table of text cells, whose columns are looked up by normalised name."""

    name: str  # the file path or the parameter name, for messages
    header: list[str]
    rows: dict[int, Array]  # by 1-based line number; see `pack_cells`

    def has_column(self, name: str) -> bool:
        """Return whether a column matches `name` after normalisation."""
        return normalise_column_name(name) in map(normalise_column_name, self.header)

    def get_cells(self, name: str) -> list[str]:
        """Return the text of the column `name`, and raise InputError if it is missing or ambiguous."""
        key = normalise_column_name(name)
        indices = [index for index, column_name in enumerate(self.header) if normalise_column_name(column_name) == key]
        if len(indices) > 1:  # An exact match takes precedence, as for "duration" and "Duration" in one table.
            indices = [index for index in indices if self.header[index] == name] or indices
        if len(indices) != 1:
            header_text = ", ".join(self.header[:MAX_LISTED_COLUMNS])
            if len(self.header) > MAX_LISTED_COLUMNS:
                header_text += " …"
            raise InputError(
                f"{self.name} has {len(indices) or 'no'} columns named {name!r}. Its header is: {header_text}"
            )
        return [row[indices[0]] for row in self.rows.values()]

    def parse_numbers(self, name: str, fill_value: float | None = None) -> Array:
        """Return the column `name` as floats, with shape (row_count,).

        Missing cells such as "n/a" become `fill_value`, or raise InputError if that is None.
        """
        values = []
        for line_number, cell in zip(self.rows, self.get_cells(name)):
            if fill_value is not None and cell.casefold() in MISSING_VALUES:
                values.append(fill_value)
            elif NUMBER_PATTERN.fullmatch(cell) and math.isfinite(float(cell)):
                values.append(float(cell))
            else:
                raise self.make_cell_error(line_number, name, cell)
        return np.array(values, float)

    def parse_series(self, name: str, volume_count: int) -> Array:
        """Return the column `name` as floats, with shape (volume_count,).

        Only the first cell may be missing, as it is in a derivative, and it then takes the second value.
        """
        self.require_rows(volume_count)
        values = self.parse_numbers(name, math.nan)
        missing_indices = np.flatnonzero(np.isnan(values[1:])) + 1
        if len(missing_indices):
            row_index = missing_indices[0]
            raise self.make_cell_error(list(self.rows)[row_index], name, self.get_cells(name)[row_index])
        return np.nan_to_num(values, nan=values[1])

    def rename_columns(self, names: Sequence[str]) -> Table:
        """Return a table with `names` for its first columns, and "column_N" for any others."""
        default_names = [f"column_{index + 1}" for index in range(self.column_count)]
        header = [*names, *default_names[len(names) :]]
        return Table(self.name, header[: self.column_count], self.rows)

    def append_columns(self, other: Table) -> Table:
        """Return a table with the columns of `other` appended, which must have the same row count."""
        if duplicate_names := [name for name in other.header if self.has_column(name)]:
            raise InputError(f"{self.name} and {other.name} both have a column {duplicate_names[0]!r}. Rename one.")
        rows = {
            line_number: np.concatenate([row, other_row])
            for (line_number, row), other_row in zip(self.rows.items(), other.rows.values())
        }
        return Table(f"{self.name} with {other.name}", self.header + other.header, rows)

    @property
    def column_count(self) -> int:
        """The number of cells in the first row, or in the header if there are no rows."""
        return len(next(iter(self.rows.values()), self.header))

    def require_rows(self, volume_count: int) -> None:
        """Raise InputError unless the table has `volume_count` rows below its header."""
        if len(self.rows) == volume_count - 1 and self.header and all(map(is_numeric_cell, self.header)):
            raise InputError(f"{self.name} has no header row. Add a first line with a name for each column.")
        if len(self.rows) != volume_count:
            raise InputError(
                f"{self.name} has {len(self.rows)} rows for {volume_count} volumes. Use the table of this run."
            )

    def make_cell_error(self, line_number: int, column_name: str, cell: str) -> InputError:
        """Return the error for a `cell` that cannot be parsed as a number."""
        problem = "is not a number. Enter a number without units."
        if GROUPED_NUMBER_PATTERN.fullmatch(cell):
            problem = "is ambiguous: the table has numbers with commas and with points. Use decimal points only."
        row_number = list(self.rows).index(line_number) + 1
        location = f"{self.name}, row {row_number} (line {line_number}), column {column_name}"
        return InputError(f"{location}: {cell[:MAX_QUOTED_LENGTH]!r} {problem}")


def pack_cells(cells: Sequence[str]) -> Array:
    """Return `cells` as a string array, which takes about half the memory of a list."""
    return np.array(cells, np.dtypes.StringDType())


def detect_delimiter(lines: Sequence[str], is_numeric_file: bool) -> str:
    """Return the delimiter of `lines`, or a space for any whitespace.

    It is inferred from the last lines, which cannot be titles. A numeric file may mix spaces and tabs.
    """
    last_lines = [line for line in lines if line.strip()][-SAMPLE_ROW_COUNT:]
    if is_numeric_file and all(not re.search(r";|,\s", line) and len(line.split()) > 1 for line in last_lines):
        return " "
    sample_lines = [lines[0], *last_lines]
    for delimiter in DELIMITERS:
        if has_constant_width(sample_lines, delimiter):
            return delimiter
    is_first_cell_numeric = is_numeric_cell(last_lines[-1].split()[0])
    has_other_delimiter = bool(re.search(r"\t|[,;] ", "\n".join(last_lines)))
    if is_first_cell_numeric and not has_other_delimiter and has_constant_width(sample_lines, " "):
        return " "
    for delimiter in DELIMITERS:
        is_in_last_two_lines = all(delimiter in line for line in last_lines[-2:])
        is_in_any_line = any(delimiter in line for line in last_lines)
        # An occasional comma may be a decimal comma, so it is not sufficient.
        if is_in_last_two_lines or (delimiter != "," and is_in_any_line):
            return delimiter
    return " "


def has_constant_width(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether `delimiter` splits all `lines` into the same number of cells, and into more than one."""
    widths = {len(split_cells(line, delimiter)) for line in lines}
    return len(widths) == 1 and min(widths) > 1


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` into stripped cells.

    A quotation mark that does not enclose a whole cell is literal text, and a quoted cell never spans lines.
    """
    if delimiter == " ":
        line = " ".join(line.split())
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def convert_decimal_commas(row: Array, has_decimal_points: bool) -> None:
    """Replace the decimal commas in `row`, in place.

    If the table `has_decimal_points`, a cell such as 1,250 is ambiguous. It is left as text, so that it is rejected
    only if its column is read as numbers.
    """
    for index in np.flatnonzero(np.strings.find(row, ",") >= 0):
        cell = row[index]
        is_ambiguous = has_decimal_points and GROUPED_NUMBER_PATTERN.fullmatch(cell)
        if DECIMAL_COMMA_PATTERN.fullmatch(cell) and not is_ambiguous:
            row[index] = cell.replace(",", ".")


def read_content_lines(path: Path, is_numeric_file: bool) -> dict[int, str]:
    """Return the lines of `path` by 1-based line number, without the leading blank lines and comments.

    In a numeric file, blank lines and comments are omitted throughout.
    """
    with convert_read_errors(path, "a table"), Opener(str(path)) as file:
        text = file.read().decode("utf-8-sig").replace("\N{MINUS SIGN}", "-")
    content_lines: dict[int, str] = {}
    for line_number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        is_table_body = bool(content_lines) and not is_numeric_file
        if is_table_body or not PREAMBLE_PATTERN.match(line):
            content_lines[line_number] = line
    if not content_lines:
        raise InputError(f"{path} is empty. Use a table with content, or omit it.")
    return content_lines


def read_table(path: Path, is_numeric_file: bool = False) -> Table:
    """Read a table delimited by tabs, semicolons, commas or spaces, skipping titles, blank lines and leading comments.

    If `is_numeric_file`, comments may appear anywhere and the header is optional; it is empty if the file has none.
    """
    lines = read_content_lines(path, is_numeric_file)
    delimiter = detect_delimiter(list(lines.values()), is_numeric_file)
    rows: dict[int, Array] = {}
    for line_number, line in lines.items():
        cells = split_cells(line, delimiter)
        if any(cells):
            rows[line_number] = pack_cells(cells)
    if not rows:
        raise InputError(f"{path} has only empty cells. Use a table with content, or omit it.")
    for line_number in find_title_lines(rows):
        del rows[line_number]
    if delimiter != ",":
        has_decimal_points = any(DECIMAL_POINT_PATTERN.search(lines[line_number]) for line_number in rows)
        for row in rows.values():
            convert_decimal_commas(row, has_decimal_points)
    first_line_number = min(rows)
    column_count = measure_row_width(rows[first_line_number])
    is_headerless = is_numeric_file and all(map(is_numeric_cell, rows[first_line_number]))
    header = [] if is_headerless else rows.pop(first_line_number)[:column_count].tolist()
    for line_number, row in rows.items():
        if any(row[column_count:]) or len(row) < column_count:
            raise InputError(
                f"{path}, line {line_number}: expected {column_count} values; got {len(row)}. Fix that line."
            )
    return Table(str(path), header, {line_number: row[:column_count] for line_number, row in rows.items()})


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` is a missing value, or a number with a decimal point or a decimal comma."""
    return cell.casefold() in MISSING_VALUES or bool(
        NUMBER_PATTERN.fullmatch(cell) or DECIMAL_COMMA_PATTERN.fullmatch(cell)
    )


def measure_row_width(row: Array) -> int:
    """Return the number of cells in `row`, excluding trailing empty cells."""
    return max(index + 1 for index, cell in enumerate(row) if cell)


def find_title_lines(rows: dict[int, Array]) -> list[int]:
    """Return the line numbers of the `rows` above the first row that is numeric or as wide as the table."""
    last_rows = list(rows.values())[-SAMPLE_ROW_COUNT:]
    width_counts = Counter(map(measure_row_width, last_rows))
    table_width = max(width_counts, key=lambda width: (width_counts[width], width))
    line_numbers = list(rows)
    for index, row in enumerate(rows.values()):
        is_full_width = sum(map(bool, row)) >= table_width
        if is_full_width or all(map(is_numeric_cell, row)):
            return line_numbers[:index]
    return []


def load_table(table_like: TableLike, name: str, default_header: Sequence[str] = ()) -> Table:
    """Convert a path, a DataFrame or an array to a Table.

    `name` identifies an in-memory table in messages, and `default_header` names the first columns of an array.
    """
    if paths := filter_paths(table_like):
        return read_table(paths[0])
    values = np.array(table_like, object)
    if values.ndim not in (1, 2) or not values.size:
        raise InputError(
            f"{name} must be a path, a DataFrame, or an array with a row for each volume or event; "
            f"got {type(table_like).__name__} with shape {values.shape}."
        )
    values = values.reshape(len(values), -1)
    rows = {index + 1: pack_cells([convert_to_cell(value) for value in row]) for index, row in enumerate(values)}
    header = [str(column_name) for column_name in getattr(table_like, "columns", ())]
    table = Table(name, header, rows)
    return table if header else table.rename_columns(default_header)


def convert_to_cell(value: object) -> str:
    """Return the text of an in-memory `value`: "0" or "1" for a boolean, and "n/a" for None or pandas.NA."""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    return "n/a" if value is None or str(value) == "<NA>" else str(value)


def format_cell(value: object) -> object:
    """Return `value` for the CSV writer, with floats at six significant digits and formula-like text escaped."""
    if isinstance(value, float):
        return "n/a" if math.isnan(value) else f"{value + 0.0:.6g}"  # Adding 0.0 converts -0.0 to 0.0.
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"  # The apostrophe makes a spreadsheet show the cell as text.
    return value


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Return `header` and `rows` as tab-separated text, with "n/a" for NaN as in BIDS."""
    buffer = io.StringIO()
    csv_writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
    csv_writer.writerow(header)
    csv_writer.writerows(map(format_cell, row) for row in rows)
    return buffer.getvalue()


def format_numbers(matrix: Array) -> str:
    """Return `matrix` as tab-separated text without a header, with "n/a" for NaN.

    Nine significant digits restore a float32 exactly.
    """
    row_format = "\t".join(["%.9g"] * matrix.shape[1]) + "\n"
    lines = (row_format % tuple((row + 0.0).tolist()) for row in matrix)  # Adding 0.0 converts -0.0 to 0.0.
    return "".join(line.replace("nan", "n/a") for line in lines)


def format_matrix(header: Sequence[str], matrix: Array) -> str:
    """Return `header` and `matrix`, which has shape (row_count, column_count), as tab-separated text."""
    return format_table(header, []) + format_numbers(matrix)
