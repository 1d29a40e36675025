"""Planning of a study from a list of files: each run's associated inputs and its output directory."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from copy import replace
from pathlib import Path
from typing import Any

from fmri_tcca.errors import InputError
from fmri_tcca.io.inheritance import parse_name
from fmri_tcca.io.paths import append_to_stem, get_stem, resolve_parent
from fmri_tcca.options import require_path
from fmri_tcca.parameters import DEFAULT_DESC, ExecutionOptions, Inputs, Settings
from fmri_tcca.study import entities, manifest
from fmri_tcca.study.acquisition import Acquisition
from fmri_tcca.study.image import (
    PATH_LIST_INPUTS,
    get_output_name,
    get_source_entities,
    make_image,
    validate_distinct_outputs,
)

SINGLE_PATH_INPUTS = ("mask", "confounds", "motion", "events", "censor_volumes", "atlas_labels")  # fields of `Inputs`
MAX_SEARCH_DEPTH = 4  # directory levels between a study's root and a run
PLACEHOLDER = re.compile(r"\{(\w+)\}")


def plan_acquisitions(
    files: Iterable[Path],
    patterns: Inputs,
    output_directory: Path,
    settings: Settings,
    options: ExecutionOptions,
    desc: str = DEFAULT_DESC,
) -> list[Acquisition]:
    """Return one single-image acquisition for each distinct path in `files`, in sorted order.

    The paths in `patterns` may contain placeholders, which are expanded for each run.
    """
    bold_paths = sorted(set(files))
    if not bold_paths:
        raise InputError("`files` is empty. Specify at least one run.")
    subdirectories = choose_output_subdirectories([resolve_parent(path) for path in bold_paths], output_directory)
    images = [
        make_image(expand_patterns(patterns, bold_path), output_directory, subdirectory, settings, options, desc)
        for bold_path, subdirectory in zip(bold_paths, subdirectories)
    ]
    return [[image] for image in validate_distinct_outputs(images)]


def expand_patterns(patterns: Inputs, bold_path: Path) -> Inputs:
    """Return the inputs of the run at `bold_path`. An in-memory mask or table in `patterns` is shared by all runs."""
    stem = get_stem(bold_path)
    bids_file = parse_name(append_to_stem(stem, ".nii"))
    source_entities = get_source_entities(bold_path)
    if bids_file and bids_file.entities:
        acquisition_name = entities.get_acquisition_name(bids_file.entities)
    else:
        acquisition_name = source_entities
    substitutions = {
        "dir": str(bold_path.parent),
        "name": stem.name,
        "entities": source_entities,
        "acquisition": acquisition_name,
    }

    def expand_placeholders(value: Any) -> Any:
        """Substitute the known placeholders in a path, and return any other `value` unchanged."""
        if not isinstance(value, str | os.PathLike):
            return value
        return Path(PLACEHOLDER.sub(lambda match: substitutions.get(match[1], match[0]), os.fspath(value)))

    expanded_inputs = {name: expand_placeholders(getattr(patterns, name)) for name in SINGLE_PATH_INPUTS}
    for name in PATH_LIST_INPUTS:
        expanded_inputs[name] = [expand_placeholders(require_path(name, path)) for path in getattr(patterns, name)]
    return replace(patterns, image=bold_path, **expanded_inputs)


def choose_output_subdirectories(bold_paths: list[Path], output_directory: Path) -> list[Path]:
    """Return the directory of each run's result, relative to `output_directory`.

    A run that is in the manifest keeps its directory. Any other gets enough trailing parts of its input directory to
    distinguish it from the runs with the same output name.
    """
    previous_subdirectories, reserved_outputs = read_previous_assignments(output_directory)
    directories_by_name = find_directories_by_name(bold_paths, output_directory.resolve())
    subdirectories = []
    for bold_path in bold_paths:
        output_name = get_output_name(bold_path).casefold()
        root = Path(os.path.commonpath(directories_by_name[output_name]))
        if not has_unique_name(bold_path):
            while (bold_path.parent.relative_to(root), output_name) in reserved_outputs and root != root.parent:
                root = root.parent
        path_suffixes = (Path(*bold_path.parts[start:]) for start in range(len(bold_path.parts)))
        matches = (previous_subdirectories[suffix] for suffix in path_suffixes if suffix in previous_subdirectories)
        subdirectories.append(next(matches, bold_path.parent.relative_to(root)))
    return subdirectories


def read_previous_assignments(output_directory: Path) -> tuple[dict[Path, Path], set[tuple[Path, str]]]:
    """Return the manifest's subdirectory for each input path, and its (subdirectory, case-folded name) pairs."""
    subdirectories = {}
    reserved_outputs = set()
    for entry in manifest.read_entries(output_directory):
        subdirectory = entry.output_path.parent.relative_to(output_directory)
        input_path = resolve_parent(output_directory / entry.input_path)
        reserved_outputs.add((subdirectory, get_output_name(input_path).casefold()))
        if not os.path.lexists(input_path):
            # The input or the results have been moved, so only the trailing parts of the path are known.
            input_path = Path(*(name for name in entry.input_path.parts if name != ".."))
        subdirectories[input_path] = subdirectory
    return subdirectories, reserved_outputs


def has_unique_name(bold_path: Path) -> bool:
    """Return whether the file name includes the participant, and so identifies the run in any directory."""
    return bold_path.name.startswith("sub-")


def find_directories_by_name(bold_paths: list[Path], output_directory: Path) -> dict[str, set[Path]]:
    """Return, for each case-folded output name, the input directories that contain a run with that name.

    They include the directories of `bold_paths`, and any others at the same depth in the same study.
    """
    directories_by_name = defaultdict(set)
    names_by_search = defaultdict(set)
    for bold_path in bold_paths:
        directories_by_name[get_output_name(bold_path).casefold()].add(bold_path.parent)
        if not has_unique_name(bold_path):
            names_by_search[find_study_root(bold_path.parent, output_directory)].add(bold_path.name)
    for (root, depth), names in names_by_search.items():
        for subdirectory in glob.iglob("*/" * depth, root_dir=root):  # noqa: PTH207 (it skips hidden directories)
            directory = root / subdirectory
            with suppress(OSError):
                for name in names.intersection(os.listdir(directory)):  # noqa: PTH208
                    directories_by_name[get_output_name(Path(name)).casefold()].add(directory)
    return directories_by_name


def find_study_root(run_directory: Path, output_directory: Path) -> tuple[Path, int]:
    """Return the root of the study that contains `run_directory`, and the number of levels between the two.

    The root is the nearest ancestor that is the working directory or contains `output_directory`. If there is none
    within `MAX_SEARCH_DEPTH` levels, or it is the file system's root, the parent of `run_directory` is used.
    """
    for depth, ancestor in enumerate((run_directory, *run_directory.parents)):
        if ancestor == Path.cwd() or output_directory.is_relative_to(ancestor):
            if depth <= MAX_SEARCH_DEPTH and ancestor != ancestor.parent:
                return ancestor, depth
            break
    return run_directory.parent, 1
