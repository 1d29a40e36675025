"""Exception and warning classes. Each error message names the file, the cause and the remedy.

A message refers to an option by its Python parameter name, in backticks. The command line substitutes the flag.
"""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path


class TccaError(Exception):
    """The base class of all errors that the package raises. `exit_code` is the exit code of the command line."""

    exit_code = 1


class InputError(TccaError, ValueError):
    """An error for an invalid or unreadable input, or an invalid parameter value."""

    exit_code = 3


class OutputError(TccaError):
    """An error for an output path that is not permitted, or an output that could not be written."""

    exit_code = 4


class LimitError(TccaError):
    """An error for a job that exceeds a documented limit or the available memory."""

    exit_code = 5


class TccaWarning(UserWarning):
    """A warning about a result that needs review, or about a run of a study that failed or was ignored."""


def emit_warnings(messages: Iterable[str]) -> None:
    """Emit each message as a `TccaWarning`, attributed to the first caller outside this package."""
    package_prefix = f"{Path(__file__).parent}{os.sep}"
    for message in messages:
        warnings.warn(message, TccaWarning, skip_file_prefixes=(package_prefix,))


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as "1,024 voxels"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def convert_parameters_to_flags(message: str) -> str:
    """Replace each backticked parameter name in `message` with its flag: `dummy_scans` becomes --dummy-scans."""
    return re.sub(r"`([a-z_]+)`", lambda match: "--" + match[1].replace("_", "-"), message)
