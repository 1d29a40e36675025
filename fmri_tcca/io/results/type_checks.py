"""Type validation of the JSON values in a stored result."""

from typing import Any

lazy import msgspec


def validate_type(value: object, expected_type: Any, field_name: str) -> None:
    """Raise `TypeError`, with a one-line message that names `field_name`, unless `value` matches `expected_type`.

    `expected_type` is a type annotation, and an integer is a valid float. The converted value is discarded, so that a
    stored value is written back with the same bytes.
    """
    try:
        msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        # The command line would show a word in backticks as a flag.
        mismatch, _, subscript = str(error).replace("`", "").partition(" - at $")
        raise TypeError(f"field {field_name}{subscript} has the wrong type ({mismatch.lower()})") from error
