"""Rules for which existing files a job may replace.

These are the output that the user named, and the files that the previous result's sidecar lists.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fmri_tcca.errors import InputError, OutputError
from fmri_tcca.io.paths import get_sidecar_path
from fmri_tcca.io.results import filenames, migrations
from fmri_tcca.io.results.atomic_write import get_temporary_path
from fmri_tcca.io.results.sidecar import is_own_sidecar, read_json

# FSL's MELODIC writes these files, and this program does not.
FSL_MELODIC_FILENAMES = ("melodic_ICstats", "melodic_Tmodes", "melodic_PPCA", "log.txt")


def is_same_file(first_path: Path, second_path: Path) -> bool:
    """Return whether two paths refer to the same file, which need not exist."""
    with suppress(OSError):
        return first_path.samefile(second_path)
    return os.path.realpath(first_path) == os.path.realpath(second_path)


def try_read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or an empty dictionary if it is missing or unreadable."""
    with suppress(InputError):
        return read_json(path)
    return {}


def list_stem_file_types(sidecar: Mapping[str, Any]) -> set[str]:
    """Return the types of the files at the stem of the result that `sidecar` describes."""
    return migrations.list_file_types(sidecar) & filenames.SUFFIXES.keys()


def find_previous_outputs(stem: Path, input_name: str, command: str, output_path: Path | None) -> set[Path]:
    """Return the existing files at `stem` that belong to the result that this job replaces.

    That result must have the same `input_name`, the same existing cleaned image `output_path`, or the same `command`
    if `output_path` is None.
    """
    sidecar_path = filenames.get_output_path(stem, "sidecar")
    sidecar = try_read_json(sidecar_path)
    if output_path is None:
        is_same_job = sidecar.get("Command") == command
    else:
        is_same_job = output_path.name == sidecar.get("Output", output_path.name) and output_path.exists()
    file_types: set[str] = set()
    if is_own_sidecar(sidecar) and (is_same_job or sidecar.get("Input") == input_name):
        file_types |= list_stem_file_types(sidecar)
    # A job that was killed while renaming its files lists them only in its temporary sidecar.
    temporary_sidecar = try_read_json(get_temporary_path(sidecar_path))
    if is_own_sidecar(temporary_sidecar):
        file_types |= list_stem_file_types(temporary_sidecar)
    paths = {
        filenames.get_output_path(stem, file_type, extension)
        for file_type in file_types
        for extension in filenames.MAP_EXTENSIONS
    }
    return set(filter(os.path.lexists, paths))


def is_own_melodic_directory(directory: Path) -> bool:
    """Return whether `directory` has a label file, and none of the files that only FSL's MELODIC writes."""
    has_fsl_files = any((directory / name).exists() for name in FSL_MELODIC_FILENAMES)
    return (directory / "labels.txt").exists() and not has_fsl_files


def require_writable(
    targets: Collection[Path], input_paths: Sequence[Path], replaceable_paths: Collection[Path], overwrite: bool
) -> None:
    """Raise one `OutputError` that lists all `targets` that are inputs or directories, or may not be replaced.

    An existing target may be replaced only if it is in `replaceable_paths` and `overwrite` is set. The inputs' existing
    sidecars are protected too. That of the first input, the run, is protected even if it does not exist, because a
    later job would read it as metadata.
    """
    sidecar_paths = [get_sidecar_path(path) for path in input_paths]
    protected_paths = [*input_paths, *sidecar_paths[:1], *filter(os.path.lexists, sidecar_paths[1:])]
    conflict_messages = []
    overwrite_messages = []
    for target in targets:
        if protected_path := next((path for path in protected_paths if is_same_file(target, path)), None):
            role = "the input" if protected_path in input_paths else "the input's sidecar"
            conflict_messages.append(f"{target} would replace {role} {protected_path}")
        elif os.path.isdir(target):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            conflict_messages.append(f"{target} is a directory")
        elif os.path.lexists(target) and target not in replaceable_paths:
            conflict_messages.append(f"{target} exists, and belongs to another run or program")
        elif os.path.lexists(target) and not overwrite:
            overwrite_messages.append(f"{target} exists")
    if conflict_messages:
        raise OutputError(f"{'; '.join(conflict_messages + overwrite_messages)}. Choose another output name.")
    if overwrite_messages:
        raise OutputError(f"{'; '.join(overwrite_messages)}. Use `overwrite` to replace existing outputs.")
