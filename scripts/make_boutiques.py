"""Print the Boutiques descriptor of `fmri-tcca denoise`, which is stored as `data/boutiques.json`."""

import json

import click

from fmri_tcca import __version__
from fmri_tcca.cli import program
from fmri_tcca.io.results.filenames import CONNECTOME_FILE_TYPES, STORED_FILE_TYPES, SUFFIXES

OUTPUT_PARAMETERS = ("out", "melodic")  # Boutiques reserves its File type for inputs.
REQUIRED_OUTPUTS = (*STORED_FILE_TYPES, "confounds", "descriptions")
OPTIONAL_OUTPUTS = ("noise", "report", *CONNECTOME_FILE_TYPES)


def build_boutiques_input(parameter):
    """Return the Boutiques input entry for the click option or argument `parameter`."""
    entry = {
        "id": parameter.name,
        "name": parameter.name.replace("_", " "),
        "value-key": f"[{parameter.name.upper()}]",
        "type": "String",
    }
    if isinstance(parameter, click.Option):
        entry |= {"description": parameter.help, "optional": True, "command-line-flag": max(parameter.opts, key=len)}
    if parameter.multiple:
        entry |= {"list": True, "list-separator": f" {parameter.opts[0]} "}
    if getattr(parameter, "is_flag", False):
        entry["type"] = "Flag"
    elif isinstance(parameter.type, click.Choice):
        entry["value-choices"] = list(parameter.type.choices)
    elif isinstance(parameter.type, click.types.IntParamType | click.types.FloatParamType):
        entry |= {"type": "Number", "integer": isinstance(parameter.type, click.types.IntParamType)}
    elif isinstance(parameter.type, click.Path) and parameter.name not in OUTPUT_PARAMETERS:
        entry["type"] = "File"
    return entry


def build_boutiques_output(file_key):
    """Return the Boutiques output entry for `file_key`, a key of `SUFFIXES`."""
    return {
        "id": f"{file_key}_file",
        "name": file_key,
        "path-template": "[OUT]" + SUFFIXES[file_key].format(".nii.gz"),
        "path-template-stripped-extensions": [".nii.gz", ".nii"],
        "optional": file_key in OPTIONAL_OUTPUTS,
    }


def list_boutiques_parameters(command):
    """Yield the parameters of `command`. Boutiques has no on/off flag, so each off flag is a separate parameter."""
    for parameter in command.params:
        yield parameter
        for off_flag in parameter.secondary_opts:
            yield click.Option([off_flag], is_flag=True, help=f"The opposite of {parameter.opts[0]}.")


def build_boutiques_descriptor():
    """Return the Boutiques descriptor of `fmri-tcca denoise`."""
    command = program.commands["denoise"]
    inputs = [build_boutiques_input(parameter) for parameter in list_boutiques_parameters(command)]
    outputs = [{"id": "cleaned", "name": "cleaned image", "path-template": "[OUT]"}]
    outputs += [build_boutiques_output(file_key) for file_key in (*REQUIRED_OUTPUTS, *OPTIONAL_OUTPUTS)]
    return {
        "name": "fmri-tcca denoise",
        "tool-version": __version__,
        "schema-version": "0.5",
        "description": " ".join(command.help.split()),
        "command-line": " ".join(["fmri-tcca denoise", *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": outputs,
    }


if __name__ == "__main__":
    print(json.dumps(build_boutiques_descriptor(), indent=2))
