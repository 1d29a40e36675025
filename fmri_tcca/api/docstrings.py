"""Generation of parameter documentation from the options in `parameters.py`, and defaults shared by the API."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fmri_tcca.options import Option, OptionType, get_declared_options

DOCSTRING_WIDTH = 116  # characters
DOCSTRING_INDENT = "    "
TYPE_NAMES = {
    OptionType.BOOLEAN: "bool",
    OptionType.INTEGER: "int",
    OptionType.NUMBER: "float",
    OptionType.TEXT: "str",
    OptionType.NAMES: "str",
    OptionType.FILE: "path",
    OptionType.DIRECTORY: "path",
}


def document_parameters[Function: Callable[..., Any]](*record_types: Any) -> Callable[[Function], Function]:
    """Return a decorator that completes the Parameters section of a numpydoc docstring.

    Each undocumented parameter is described by the first of `record_types` that declares an option of that name.
    """
    options: dict[str, Option] = {}
    for record_type in reversed(record_types):
        options |= get_declared_options(record_type)

    def complete_docstring(function: Function) -> Function:
        """Insert the missing parameter entries before the Returns section of the docstring of `function`."""
        text_before, returns_heading, text_after = (function.__doc__ or "").partition("\nReturns\n")
        if not returns_heading:  # `python -OO` strips docstrings.
            return function
        documented_names = find_documented_names(text_before)
        entries = [
            format_parameter(name, options[name], parameter.default)
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in documented_names
        ]
        function.__doc__ = text_before + "".join(entries) + returns_heading + text_after
        return function

    return complete_docstring


def find_documented_names(docstring: str) -> set[str]:
    """Return the parameter names in the lines of `docstring` that have the form "name, other_name : type"."""
    names: set[str] = set()
    for line in docstring.splitlines():
        names_text, separator, _ = line.partition(" : ")
        if separator:
            names.update(names_text.split(", "))
    return names


def format_type(option: Option) -> str:
    """Return the numpydoc type description of `option`."""
    if option.python_type:
        return option.python_type
    if option.choices:
        type_name = "{" + ", ".join(f'"{choice}"' for choice in option.choices) + "}"
    else:
        type_name = TYPE_NAMES[option.value_type]
    if option.is_multiple or option.value_type is OptionType.NAMES:
        return f"{type_name} or a sequence of them"
    return type_name


def format_parameter(name: str, option: Option, default: Any) -> str:
    """Return the numpydoc entry of the parameter `name`, which is marked optional if `default` is None."""
    optional_suffix = ", optional" if default is None else ""
    description = textwrap.fill(
        f"{option.help} {option.python_help}",
        DOCSTRING_WIDTH,
        initial_indent=DOCSTRING_INDENT,
        subsequent_indent=DOCSTRING_INDENT,
    )
    return f"{name} : {format_type(option)}{optional_suffix}\n{description}\n"


def select_array_confounds(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Default `confound_columns` to all columns if `confounds` is an array, as unnamed columns have no other use."""
    is_array = isinstance(arguments.get("confounds"), np.ndarray | list | tuple)
    if is_array and arguments.get("confound_columns") is None:
        return {**arguments, "confound_columns": "*"}
    return arguments
