"""The package's public names, and the signatures and docstrings of its functions."""

import inspect
import re

import pytest

import fmri_tcca
from fmri_tcca.cli import program

FUNCTION_NAMES = ("denoise", "decompose", "apply", "combine", "regress", "audit", "simulate", "batch", "bids", "group")
# The Python parameter for each click parameter that has a different name, by command.
PARAMETER_ALIASES = {"audit": {"json_path": "out"}, "group": {"directory": "folder"}}
PARAMETER_HEADING = re.compile(r"^([a-z_, ]+)(?: :|$)", re.MULTILINE)  # numpydoc's "name, other_name : type"


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
def test_options_are_typed_documented_parameters(function_name):
    function = getattr(fmri_tcca, function_name)
    parameters = inspect.signature(function).parameters
    parameter_section = inspect.getdoc(function).split("Returns")[0]
    headings = PARAMETER_HEADING.findall(parameter_section)
    documented_names = [name for heading in headings for name in heading.split(", ")]
    assert sorted(parameters) == sorted(documented_names)
    for parameter in parameters.values():
        assert parameter.annotation is not parameter.empty
        assert parameter.kind != parameter.VAR_KEYWORD

    aliases = PARAMETER_ALIASES.get(function_name, {})
    option_names = {aliases.get(option.name, option.name) for option in program.commands[function_name].params}
    cli_only_names = (
        {"quiet", "out", "overwrite"} if function_name == "simulate" else {"quiet", "dry_run", "level", "from_report"}
    )
    assert option_names - set(parameters) <= cli_only_names


def test_public_names_listed_and_resolvable():
    listed_names = dir(fmri_tcca)
    assert {*FUNCTION_NAMES, "InputError", "OutputError", "LimitError", "Result"} <= set(listed_names)
    assert all(getattr(fmri_tcca, name) for name in listed_names)
