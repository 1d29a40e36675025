"""Declaration and validation of user options.

The command line, the input validation, the Python reference and the Nipype interface are all generated from these
declarations. A record is a frozen dataclass in `parameters.py` whose fields are declared with `declare_option`.
"""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmri_tcca.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

type PathLike = str | os.PathLike[str]

INDEX_LIST_PATTERN = re.compile(r"\d+(-\d+)?([\s,]+\d+(-\d+)?)*[\s,]*", re.ASCII)
MAX_INDEX = 10**5  # exceeds the length of any supported run, and bounds the size of a range


class OptionType(Enum):
    """The type of an option's value, which determines how it is parsed, validated and documented."""

    BOOLEAN = auto()
    INTEGER = auto()
    NUMBER = auto()
    TEXT = auto()
    NAMES = auto()  # a list of names, separated by commas or spaces
    FILE = auto()  # a path; in Python, also any object that its reader accepts, such as an image or a DataFrame
    INDICES = auto()  # zero-based indices, as integers, as text such as 3,7-9, or as the path of a file
    DIRECTORY = auto()
    OBJECT = auto()  # a Python object, for which no command-line option is generated


@dataclass(frozen=True)
class Option:
    """The declaration of one option: its type, constraints and documentation."""

    value_type: OptionType
    help: str  # names other options in backticks, as error messages do
    group: str = ""  # a command selects its options by group or by name
    is_multiple: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)  # inclusive
    unit: str = ""
    choices: Sequence[str] = ()
    all_choices: Sequence[str] = ()  # every valid value, if a command offers more than `choices`
    metavar: str | None = None
    flags: Sequence[str] = ()  # overrides the flag that is derived from the field name
    python_type: str = ""  # overrides the type description that is derived from `value_type`
    python_help: str = ""  # appended to `help` in Python docstrings

    def validate_value(self, name: str, user_value: Any) -> Any:
        """Validate `user_value` and return it as its declared type, or as a tuple if the option takes several values.

        `name` is the parameter name for error messages.
        """
        if self.value_type is OptionType.NAMES:
            return parse_names(user_value)
        if self.value_type is OptionType.INDICES:
            return to_indices_or_path(name, user_value)
        if self.is_multiple:
            return tuple(self.validate_element(name, element) for element in to_tuple(user_value))
        return self.validate_element(name, user_value)

    def validate_element(self, name: str, user_value: Any) -> Any:
        """Convert a single value to its declared type, and check it against the choices and bounds."""
        valid_choices = self.all_choices or self.choices
        if self.choices and user_value not in valid_choices:
            raise InputError(f"`{name}` must be one of {', '.join(valid_choices)}; got {user_value!r:.40}.")
        match self.value_type:
            case OptionType.INTEGER:
                return require_range(name, to_number(name, user_value, int), self.bounds, self.unit)
            case OptionType.NUMBER:
                return require_range(name, to_number(name, user_value, float), self.bounds, self.unit)
            case OptionType.BOOLEAN:
                return bool(user_value)
            case OptionType.TEXT:
                return str(user_value)
            case OptionType.DIRECTORY:
                return to_path(user_value)
        return user_value


def declare_option(default: Any, value_type: OptionType, help_text: str, **attributes: Any) -> Any:
    """Return a dataclass field with an `Option` in its metadata. `attributes` are further fields of that `Option`."""
    return field(default=default, metadata={Option: Option(value_type, help_text, **attributes)})


def get_declared_options(record: Any, *selectors: str) -> dict[str, Option]:
    """Return the options of `record`, a class or an instance, by name and in declaration order.

    `selectors` are option names or group names. Without any, all options are returned.
    """
    options = {}
    for record_field in fields(record):
        option = record_field.metadata.get(Option)
        if option is None:
            continue
        if not selectors or record_field.name in selectors or option.group in selectors:
            options[record_field.name] = option
    return options


def validate_record(record: Any) -> None:
    """Validate each option of the newly constructed `record`, and replace its value with the converted one.

    An empty sequence becomes None if the default of the option is None, since both mean that the option is unset.
    """
    for name, option in get_declared_options(record).items():
        user_value = getattr(record, name)
        if user_value is None:
            continue
        value = option.validate_value(name, user_value)
        default = getattr(type(record), name)
        is_unset = option.is_multiple and not value and default is None
        object.__setattr__(record, name, None if is_unset else value)


def build_record[Record: DataclassInstance](record_type: type[Record], arguments: Mapping[str, Any]) -> Record:
    """Construct `record_type` from the `arguments` that are named after its fields, and ignore the others.

    An argument that is absent or None selects the default of its field, or None if the field has no default.
    """
    field_values = {}
    for record_field in fields(record_type):
        value = arguments.get(record_field.name)
        if value is not None or record_field.default is MISSING:
            field_values[record_field.name] = value
    return record_type(**field_values)


def to_tuple(value: Any) -> tuple[Any, ...]:
    """Convert None, a single value or an iterable to a tuple. A string counts as a single value."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return () if value is None else (value,)


def to_number[Number: (int, float)](name: str, value: Any, number_type: type[Number]) -> Number:
    """Convert the value of the parameter `name` to `number_type`, or raise `InputError`.

    Numeric text such as "2" is accepted, and so is 2.0 for an integer. Booleans are rejected.
    """
    if type(value) is number_type:
        return value
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and (number_type is float or float(value).is_integer()):
            return number_type(float(value))
    expected = "an integer" if number_type is int else "a number"
    raise InputError(f"`{name}` must be {expected}; got {value!r:.40}.")


def require_range(name: str, value: float, bounds: tuple[float, float], unit: str = "") -> float:
    """Return the value of the parameter `name`, or raise `InputError` if it is NaN or outside inclusive `bounds`."""
    minimum, maximum = bounds
    if minimum <= value <= maximum:
        return value
    if minimum == -math.inf:
        expected = "a number"
    elif maximum == math.inf:
        expected = f"at least {minimum:g}"
    else:
        expected = f"from {minimum:g} to {maximum:g}"
    unit_suffix = f" {unit}" if unit else ""
    raise InputError(f"`{name}` must be {expected}{unit_suffix}; got {value!r:.40}.")


def to_path(path: PathLike) -> Path:
    """Convert `path` to a `Path`, or raise `InputError` if it is not a string or a path-like object."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path, as a string or a path-like object; got {path!r:.40}.")
    return Path(path)


def require_path(name: str, value: object) -> Path:
    """Return `value` as a path. `name` is the parameter, which does not accept in-memory objects."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"`{name}` must be a path; got {type(value).__name__}. Save it to a file, and pass its path.")
    return Path(value)


def to_indices_or_path(name: str, value: Any) -> tuple[int, ...] | Path:
    """Convert the value of the parameter `name` to a tuple of indices, or to a path if it is any other text."""
    if isinstance(value, str) and (not value or INDEX_LIST_PATTERN.fullmatch(value)):
        return parse_indices(name, value)
    if isinstance(value, str | os.PathLike):
        return Path(value)
    indices = tuple(to_number(name, element, int) for element in to_tuple(value))
    if set(indices) <= {0, 1} and len(indices) > len(set(indices)):
        raise InputError(f"`{name}` must be indices, not a mask; got {len(indices)} values that are all 0 or 1.")
    return indices


def parse_indices(name: str, text: str) -> tuple[int, ...]:
    """Return the indices in `text`, which matches `INDEX_LIST_PATTERN`. A range includes both of its ends."""
    indices: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        start, stop = float(first), float(last or first)
        if not start <= stop <= MAX_INDEX:
            raise InputError(f"`{name}` must have ascending ranges that end by {MAX_INDEX}; got {start:g}-{stop:g}.")
        indices.update(range(int(start), int(stop) + 1))
    return tuple(sorted(indices))


def parse_names(name_lists: str | Iterable[str]) -> tuple[str, ...]:
    """Split one or several strings into names or glob patterns, at commas and whitespace.

    A character class such as `[0,2]` is not split.
    """
    text = name_lists if isinstance(name_lists, str) else ",".join(name_lists)
    return tuple(re.findall(r"(?:\[[^]]*]|[^\s,])+", text))
