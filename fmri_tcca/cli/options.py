"""Conversion of the options declared in `parameters.py` to click options, and of parsed values back to records."""

import re
from collections.abc import Callable
from copy import replace
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any

import click

from fmri_tcca.errors import convert_parameters_to_flags
from fmri_tcca.options import Option, OptionType, build_record, get_declared_options
from fmri_tcca.parameters import Selection

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]

# Click does not check readability, because the code that opens a file gives a more specific error message.
FILE_PATH = click.Path(path_type=Path, readable=False)
DIRECTORY_PATH = click.Path(path_type=Path, file_okay=False)
CLICK_TYPES = {
    OptionType.INTEGER: int,
    OptionType.NUMBER: float,
    OptionType.FILE: FILE_PATH,
    OptionType.DIRECTORY: DIRECTORY_PATH,
}
DEFAULT_METAVARS = {OptionType.INTEGER: "N", OptionType.NAMES: "NAMES"}
ANALYSIS_LEVELS = ("participant", "group")


class NumberList(click.ParamType):  # type: ignore[type-arg]
    """A click parameter type for comma-separated numbers, or one of a fixed set of keywords."""

    name = "list"

    def __init__(self, number_type: Any, keywords: tuple[str, ...] = ()) -> None:
        """Store `number_type` (int or float), and the `keywords` that are accepted instead of numbers."""
        self.number_type = number_type
        self.keywords = keywords

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return `value` unchanged if it is a keyword, and otherwise as a tuple of numbers."""
        if value in self.keywords:
            return value
        try:
            return tuple(map(self.number_type, str(value).split(",")))
        except ValueError:
            expected = " or ".join(("comma-separated numbers such as 1,2", *self.keywords))
            self.fail(f"Expected {expected}; got {value!r}.", param, ctx)


class MultiValueCommand(click.Command):
    """A command that accepts several values after one flag, which is usual in fMRI tools but unsupported by click."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Rewrite `--flag a b` as `--flag a --flag b` for each flag in `VALUE_PREDICATES`, then parse the result."""
        expanded_arguments: list[str] = []
        for argument in args:
            previous_flag = expanded_arguments[-2] if len(expanded_arguments) > 1 else ""
            if previous_flag in VALUE_PREDICATES and VALUE_PREDICATES[previous_flag](argument):
                expanded_arguments += [previous_flag, argument]
            elif argument.partition("=")[0] in VALUE_PREDICATES:
                # `--flag=a` is split, so that the next iteration finds the flag at index -2.
                expanded_arguments += argument.split("=", 1)
            else:
                expanded_arguments.append(argument)
        return super().parse_args(ctx, expanded_arguments)


def is_label(argument: str) -> bool:
    """Return whether `argument` is a participant or session label, rather than an analysis level or a directory."""
    if argument.startswith(("sub-", "ses-")):
        return argument.partition("-")[2].isalnum()
    return argument.isalnum() and argument not in ANALYSIS_LEVELS and not Path(argument).is_dir()


def is_number_list(argument: str) -> bool:
    """Return whether `argument` has the form of a number or of comma-separated numbers."""
    return bool(re.fullmatch(r"[\d.,eE+-]*\d[.,]?", argument))


LABEL_FLAGS = [
    flag for option in get_declared_options(Selection, "participants", "sessions").values() for flag in option.flags
]

# For each multi-value flag, a predicate that tests whether the next argument is another value of that flag.
VALUE_PREDICATES: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(LABEL_FLAGS, is_label),
    "--echoes": lambda argument: not argument.startswith("-"),
    "--echo-times": is_number_list,
    "--motion-filter": is_number_list,
    "--shape": is_number_list,
}


def get_metavar(option: Option) -> str | None:
    """Return the placeholder for the value of `option` in `--help`, or None for click's default."""
    if option.metavar:
        return option.metavar
    if option.is_multiple:
        return None
    return option.unit.upper() or DEFAULT_METAVARS.get(option.value_type)


def build_click_option(name: str, option: Option, default: Any) -> Decorator:
    """Return the `click.option` decorator for the record field `name`, which is declared by `option`."""
    click_type = click.Choice(option.choices) if option.choices else CLICK_TYPES.get(option.value_type, str)
    attributes: dict[str, Any]
    if option.value_type is OptionType.BOOLEAN:
        attributes = {"is_flag": True, "default": default, "show_default": bool(default)}
    elif option.is_multiple and option.value_type in (OptionType.INTEGER, OptionType.NUMBER):
        attributes = {"type": NumberList(click_type), "multiple": True, "callback": concatenate_values}
    elif option.is_multiple or option.value_type is OptionType.NAMES:
        attributes = {"type": click_type, "multiple": True}
    elif default is not None:
        attributes = {"type": click_type, "default": default, "show_default": True}
    else:
        attributes = {"type": click_type}
    flags = option.flags or [convert_parameters_to_flags(f"`{name}`")]
    help_text = convert_parameters_to_flags(option.help)
    return click.option(*flags, name, metavar=get_metavar(option), help=help_text, **attributes)


def concatenate_values(_context: click.Context, _parameter: click.Parameter, number_lists: tuple[Any, ...]) -> Any:
    """Concatenate the tuples of a repeated option, or return None if it is absent, so that its default applies."""
    return sum(number_lists, ()) or None


def add_options(record_type: Any, *selectors: str, **overrides: Any) -> Decorator:
    """Return a decorator that adds the options declared by `record_type` to a command.

    `selectors` are option names or group names; without any, all options are added. `overrides` replace attributes of
    each `Option` for this command. Options of type `OptionType.OBJECT` are skipped: see `add_parsed_option`.
    """
    decorators = [
        build_click_option(name, replace(option, **overrides), getattr(record_type, name))
        for name, option in get_declared_options(record_type, *selectors).items()
        if option.value_type is not OptionType.OBJECT
    ]
    return combine_decorators(*decorators)


def add_parsed_option(record_type: Any, name: str, **attributes: Any) -> Decorator:
    """Return a decorator that adds the `OptionType.OBJECT` option `name` to a command.

    `attributes` are passed to `click.option`, and supply the type or callback that parses the value from text.
    """
    attributes.setdefault("help", get_declared_options(record_type)[name].help)
    return click.option(convert_parameters_to_flags(f"`{name}`"), **attributes)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def decorate_command(command: Command) -> Command:
        """Apply the decorators to `command`, innermost first."""
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


def pass_records(*record_types: Any) -> Decorator:
    """Return a decorator that passes a command one instance of each of `record_types`, as positional arguments.

    Each record consumes the parsed values that are named after its fields. The others are passed by keyword.
    """

    def decorate_command(command: Command) -> Command:
        """Wrap `command` so that it receives records."""

        @wraps(command)
        def call_with_records(**parsed_values: Any) -> None:
            """Build the records from `parsed_values`, and call the command."""
            records = []
            for record_type in record_types:
                field_values = {field.name: parsed_values.pop(field.name, None) for field in fields(record_type)}
                records.append(build_record(record_type, field_values))
            command(*records, **parsed_values)

        return call_with_records

    return decorate_command


image_argument = click.argument("image", metavar="IN", type=FILE_PATH)
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print errors only.")
