"""Selection of a dataset's images by entity labels and by an fMRIPrep-style BIDS filter file."""

import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fmri_tcca.errors import InputError
from fmri_tcca.io.inheritance import INDEX_ENTITIES, BidsFile
from fmri_tcca.io.results.sidecar import read_json
from fmri_tcca.options import to_path
from fmri_tcca.parameters import Selection

type MetadataReader = Callable[[BidsFile], dict[str, Any]]

ENTITY_KEYS = {  # the key in a file name, by the long name that filter files use
    "subject": "sub",
    "session": "ses",
    "acquisition": "acq",
    "ceagent": "ce",
    "reconstruction": "rec",
    "direction": "dir",
    "resolution": "res",
    "density": "den",
    "hemisphere": "hemi",
    "modality": "mod",
    "nucleus": "nuc",
    "segmentation": "seg",
    "staining": "stain",
    "tracer": "trc",
    "volume": "voi",
}
LONG_NAMES = {key: name for name, key in ENTITY_KEYS.items()}
PYBIDS_ENTITIES = {  # all entities in the default configuration of pybids, or in that of fMRIPrep
    *ENTITY_KEYS,
    *("task", "run", "echo", "part", "space", "cohort", "res", "den", "hemi", "desc"),
    *("datatype", "suffix", "extension"),
    *("atlas", "chunk", "flip", "fmap", "fmapid", "from", "hash", "inv", "label", "mode", "model", "mt", "proc"),
    *("pvc", "recording", "roi", "sample", "scans", "seg", "subset", "to", "tracksys"),
}
NON_BOLD_QUERIES = {"asl", "dwi", "flair", "fmap", "pet", "roi", "sbref", "t1w", "t2w"}  # the other queries of fMRIPrep
QUERY_CONSTANT = re.compile(r"<Query\.(NONE|ANY|REQUIRED|OPTIONAL): \d>")  # the repr of a pybids Query member


def select_images(
    images: Sequence[BidsFile], selection: Selection, root: Path, read_metadata: MetadataReader
) -> list[BidsFile]:
    """Return the `images` that match the labels and the filter file of `selection`.

    `root` names the dataset in error messages, and `read_metadata` returns an image's sidecar fields.
    """
    selected_images = filter_by_labels(images, selection, root)
    if selection.bids_filter_file is None:
        return selected_images
    filter_path = to_path(selection.bids_filter_file)
    query = read_query(filter_path)
    if selection.task:
        query.pop("task", None)  # The `task` parameter overrides the filter file, as in fMRIPrep.
    if field_names := query.keys() - PYBIDS_ENTITIES:
        require_metadata_fields(field_names, images, read_metadata, filter_path)
    for name, allowed_values in query.items():
        selected_images = [
            file
            for file in selected_images
            if is_value_allowed(get_file_value(file, name, read_metadata), name, allowed_values)
        ]
    if not selected_images:
        raise InputError(f"{root} has no BOLD run that matches {filter_path}. Check the filter file's entities.")
    return selected_images


def filter_by_labels(images: Sequence[BidsFile], selection: Selection, root: Path) -> list[BidsFile]:
    """Return the `images` with the selected participants, sessions, tasks and spaces. Every label must occur."""
    labels_by_entity = {
        "subject": selection.participants,
        "session": selection.sessions,
        "task": selection.task,
        "space": selection.space,
    }
    selected_images = list(images)
    for name, user_labels in labels_by_entity.items():
        key = ENTITY_KEYS.get(name, name)
        labels = {label.removeprefix(f"{key}-") for label in user_labels}
        if labels:
            selected_images = [file for file in selected_images if file.entities.get(key) in labels]
        if missing_labels := labels - {file.entities.get(key) for file in selected_images}:
            raise InputError(f"{root} has no BOLD run with the {name} {min(missing_labels)!r}. Check that label.")
    return selected_images


def read_query(filter_path: Path) -> dict[str, list[Any]]:
    """Return the allowed values in the "bold" query of a filter file, by entity name or sidecar field."""
    queries = read_json(filter_path)
    for name, query in queries.items():
        is_mistaken_for_bold = "bold" not in queries and name not in NON_BOLD_QUERIES
        if is_mistaken_for_bold or not isinstance(query, dict):
            raise InputError(
                f"{filter_path} has the top-level key {name!r}, which is not an fMRIPrep query with an object of "
                'entities. Use the form {"bold": {"run": 1}}.'
            )
    allowed_values = {
        LONG_NAMES.get(name, name): value if isinstance(value, list) else [value]
        for name, value in queries.get("bold", {}).items()
    }
    for name, values in allowed_values.items():
        for value in map(str, values):
            if "Query." in value and not QUERY_CONSTANT.fullmatch(value):
                raise InputError(
                    f'{filter_path} has the unknown value {value!r} for {name!r}. Use null for none, or "*" for any.'
                )
    return allowed_values


def require_metadata_fields(
    field_names: set[str], images: Sequence[BidsFile], read_metadata: MetadataReader, filter_path: Path
) -> None:
    """Raise `InputError` unless each of `field_names` occurs in the sidecar of at least one of `images`."""
    known_fields = {field for file in images for field in read_metadata(file)}
    if unknown_names := field_names - known_fields:
        name = min(unknown_names)
        suggestions = get_close_matches(name, PYBIDS_ENTITIES | known_fields)
        remedy = f"Did you mean {suggestions[0]!r}?" if suggestions else "Remove it."
        raise InputError(
            f"{filter_path} has the key {name!r}, which is neither a pybids entity nor a field of any sidecar. {remedy}"
        )


def get_file_value(file: BidsFile, name: str, read_metadata: MetadataReader) -> Any:
    """Return the value of the entity or sidecar field `name` for `file`, or None if it has none."""
    if name not in PYBIDS_ENTITIES:
        return read_metadata(file).get(name)
    entities = file.entities | {"datatype": "func", "suffix": file.suffix, "extension": file.extension}
    return entities.get(ENTITY_KEYS.get(name, name))


def is_value_allowed(file_value: Any, name: str, allowed_values: Sequence[Any]) -> bool:
    """Return whether `file_value` matches any of `allowed_values` for `name`. An empty list allows every value."""
    return not allowed_values or any(is_value_match(file_value, name, value) for value in allowed_values)


def is_value_match(file_value: Any, name: str, query_value: Any) -> bool:
    """Return whether `file_value`, which is None if the file lacks `name`, matches `query_value` as in pybids."""
    match = QUERY_CONSTANT.fullmatch(str(query_value))
    constant = match[1] if match else None
    if constant == "OPTIONAL":
        return True
    if query_value is None or constant == "NONE":
        return file_value is None
    if file_value is None:
        return False
    if query_value == "*" or constant in ("ANY", "REQUIRED"):
        return True
    if name in INDEX_ENTITIES:
        ignored_prefix = "0"
    elif name == "extension":
        ignored_prefix = "."
    else:
        ignored_prefix = ""
    return file_value == query_value or str(file_value).lstrip(ignored_prefix) == str(query_value).lstrip(
        ignored_prefix
    )
