"""The manifest of the runs that a study has scheduled.

Each run has a separate small file, so that concurrent jobs can write to the same output directory.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from fmri_tcca.errors import OutputError
from fmri_tcca.io.paths import make_relative_path
from fmri_tcca.io.results.atomic_write import write_json
from fmri_tcca.io.results.ownership import try_read_json
from fmri_tcca.study.image import StudyImage, compute_digest

MANIFEST_DIRECTORY = ".fmri-tcca"


class ManifestEntry(NamedTuple):
    """One scheduled run."""

    input_path: Path  # relative to the study's output directory
    output_path: Path  # of the cleaned image, including the output directory
    settings: dict[str, Any]  # the fields of `Settings`


def write_entries(output_directory: Path, images: Iterable[StudyImage]) -> None:
    """Add or update an entry for each of `images` in the manifest of `output_directory`."""
    for image in images:
        relative_output = image.output_path.relative_to(output_directory.absolute()).as_posix()
        content = {
            "Input": make_relative_path(output_directory, image.bold_path),
            "Output": relative_output,
            "Settings": asdict(image.settings),
        }
        with suppress(OutputError):  # The run itself reports an unwritable directory.
            write_json(output_directory / MANIFEST_DIRECTORY / f"{compute_digest(relative_output)}.run", content)


def find_enclosing_entries(directory: Path) -> list[ManifestEntry]:
    """Return the runs below `directory` that are listed in the manifests of its parent directories."""
    resolved_directory = directory.resolve()
    return [
        entry._replace(output_path=directory / entry.output_path.relative_to(resolved_directory))
        for parent in resolved_directory.parents
        for entry in read_entries(parent)
        if entry.output_path.is_relative_to(resolved_directory)
    ]


def read_entries(output_directory: Path) -> list[ManifestEntry]:
    """Return the entries in the manifest of `output_directory`, skipping unreadable or unrecognised files."""
    entry_paths = sorted((output_directory / MANIFEST_DIRECTORY).glob("*.run"))
    return [
        ManifestEntry(Path(content["Input"]), output_directory / content["Output"], content["Settings"])
        for content in map(try_read_json, entry_paths)
        if content.keys() == {"Input", "Output", "Settings"}
    ]
