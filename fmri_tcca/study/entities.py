"""BIDS entities, and an index for finding the files of a dataset that apply to a run."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fmri_tcca.io.inheritance import BidsFile, is_applicable, parse_name, select_most_specific
from fmri_tcca.io.results.sidecar import read_json

DIRECTORY_PATTERNS = ("", "sub-*", "sub-*/func", "sub-*/ses-*", "sub-*/ses-*/func")
ECHO_ENTITIES = {"echo", "part"}
SPATIAL_ENTITIES = {"space", "cohort", "res", "den", "hemi", "variant"}
# The `space` labels of a run's native grid. fMRIPrep 26 omits the entity for series, but not for masks.
RUN_SPACE_NAMES = (None, "run", "boldref")


def get_acquisition_name(entities: dict[str, str]) -> str:
    """Return the file name prefix that all spaces, hemispheres and echoes of an acquisition have in common."""
    varying_keys = SPATIAL_ENTITIES | ECHO_ENTITIES | {"desc"}
    return "_".join(f"{key}-{value}" for key, value in entities.items() if key not in varying_keys)


def list_space_aliases(entities: dict[str, str]) -> list[dict[str, str]]:
    """Return `entities`, followed by a copy for each other name of its space."""
    space = entities.get("space")
    if space not in RUN_SPACE_NAMES:
        return [entities]
    without_space = {key: value for key, value in entities.items() if key != "space"}
    aliases = (without_space | ({"space": name} if name else {}) for name in RUN_SPACE_NAMES if name != space)
    return [entities, *aliases]


class DatasetIndex:
    """The files of one dataset that can apply to a BOLD run, by suffix and participant."""

    def __init__(self, root: Path) -> None:
        """Index the dataset at `root` by file name alone, without resolving symbolic links to files."""
        self.root = root
        self.files: dict[tuple[str, str | None], list[BidsFile]] = defaultdict(list)
        for pattern in DIRECTORY_PATTERNS:
            candidates = sorted(root.glob(pattern)) if pattern else [root]
            for directory in filter(Path.is_dir, candidates):
                for name in sorted(os.listdir(directory)):  # noqa: PTH208 (a glob pattern would skip dangling links)
                    if file := parse_name(directory / name):
                        self.files[file.suffix, file.entities.get("sub")].append(file)

    def list_files(self, suffix: str) -> list[BidsFile]:
        """Return the files with `suffix` that belong to a participant."""
        return [
            file
            for (file_suffix, participant), files in self.files.items()
            if file_suffix == suffix and participant
            for file in files
        ]

    def find_applicable_files(
        self,
        subdirectory: Path,
        entities: dict[str, str],
        suffix: str,
        extensions: Sequence[str],
        optional_entities: set[str] | None = None,
    ) -> list[list[BidsFile]]:
        """Return the files whose entities are a subset of `entities`, in one list for each directory that has any.

        The lists are ordered from the dataset's root down to `subdirectory`, which is relative to the root. A file may
        omit only the `optional_entities`, or any entity if that is None, as under the BIDS inheritance principle.
        """
        directories = (*reversed(subdirectory.parents), subdirectory)
        files_by_directory: dict[Path, list[BidsFile]] = {self.root / directory: [] for directory in directories}
        for file in self.files[suffix, None] + self.files[suffix, entities["sub"]]:
            if optional_entities is not None and not entities.keys() - file.entities.keys() <= optional_entities:
                continue
            if is_applicable(file, entities, suffix, extensions) and file.path.parent in files_by_directory:
                files_by_directory[file.path.parent].append(file)
        return [files for files in files_by_directory.values() if files]

    def read_metadata(self, subdirectory: Path, entities: dict[str, str], bold_path: Path) -> dict[str, Any]:
        """Return the merged BOLD sidecars that apply to `entities`. `bold_path` names the run in error messages."""
        metadata: dict[str, Any] = {}
        for sidecars in self.find_applicable_files(subdirectory, entities, "bold", [".json"]):
            metadata |= read_json(select_most_specific(sidecars, bold_path))
        return metadata


def find_nearest_file(levels: Sequence[Sequence[BidsFile]], bold_path: Path) -> Path | None:
    """Return the most specific file for `bold_path` in the last of `levels`, or None if there are no levels.

    Unlike sidecars, tables and images are not merged across levels, so only the deepest directory is used.
    """
    return select_most_specific(levels[-1], bold_path) if levels else None
