"""BIDS file names, and the metadata that an image inherits under the BIDS inheritance principle."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fmri_tcca.errors import InputError
from fmri_tcca.io.paths import get_sidecar_path
from fmri_tcca.io.results.sidecar import read_json

NAME_PATTERN = re.compile(r"((?:[a-zA-Z]+-[^_.]+_)*)([a-zA-Z0-9]+)(\..+)")  # entities, suffix and extension
MISSING_SUFFIX_PATTERN = re.compile(r"(?<=_hemi-[LR])(?=\.func\.gii$)")  # fMRIPrep 1 omitted it for surface series
INDEX_ENTITIES = ("run", "echo")  # their values are integers, so 1 equals 01
MAX_DEPTH = 3  # directories below the dataset's root: subject, session and data type


@dataclass(frozen=True)
class BidsFile:
    """A path, and the parts of its BIDS name."""

    path: Path
    entities: dict[str, str]  # by their keys in the name, such as "sub"
    suffix: str
    extension: str


def parse_name(path: Path) -> BidsFile | None:
    """Split the name of `path` into entities, suffix and extension. Return None if it is not a BIDS name."""
    match = NAME_PATTERN.fullmatch(MISSING_SUFFIX_PATTERN.sub("_bold", path.name))
    if not match:
        return None
    entities = dict(pair.split("-", 1) for pair in match[1].split("_") if pair)
    return BidsFile(path, entities, match[2], match[3])


def normalise_entities(entities: Mapping[str, str]) -> set[tuple[str, str]]:
    """Return `entities` as (key, value) pairs for comparison, without the zero padding of indices."""
    return {(key, value.lstrip("0") if key in INDEX_ENTITIES else value) for key, value in entities.items()}


def is_applicable(file: BidsFile, entities: Mapping[str, str], suffix: str, extensions: Sequence[str]) -> bool:
    """Return whether `file` has `suffix`, one of `extensions`, and a subset of an image's `entities`."""
    if file.suffix != suffix or file.extension not in extensions:
        return False
    return normalise_entities(file.entities) <= normalise_entities(entities)


def select_most_specific(files: Sequence[BidsFile], image_path: Path) -> Path:
    """Return the absolute path of the file with the most entities, and reject a tie.

    `files` are in one directory, and all apply to `image_path`. The less specific ones describe other images.
    """
    max_entity_count = max(len(file.entities) for file in files)
    best_path, *tied_paths = (file.path for file in files if len(file.entities) == max_entity_count)
    if tied_paths:
        raise InputError(f"{image_path} matches both {best_path.name} and {tied_paths[0].name}. Remove or rename one.")
    return best_path.absolute()


def read_inherited_metadata(image_path: Path) -> dict[str, Any]:
    """Merge the sidecars that apply to `image_path`, from the root of its dataset down.

    The result is empty if the image is outside a dataset, or does not have a BIDS name.
    """
    target = parse_name(get_sidecar_path(image_path))
    if target is None:
        return {}
    metadata: dict[str, Any] = {}
    for directory in list_dataset_directories(image_path):
        files = filter(None, map(parse_name, sorted(directory.glob("*.json"))))
        sidecars = [file for file in files if is_applicable(file, target.entities, target.suffix, [target.extension])]
        if sidecars:
            metadata |= read_json(select_most_specific(sidecars, image_path))
    return metadata


def list_dataset_directories(image_path: Path) -> list[Path]:
    """Return the directories from the dataset's root to the image's, or none if it is not in a subject directory."""
    parents = Path(os.path.abspath(image_path)).parents  # noqa: PTH100 (a link to a directory must not be resolved)
    for depth, directory in enumerate(parents[:MAX_DEPTH]):
        if directory.name.startswith("sub-") and os.path.lexists(directory.parent / "dataset_description.json"):
            return list(reversed(parents[: depth + 2]))
    return []
