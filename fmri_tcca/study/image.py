"""One image of a study: its output name, its input fingerprint and the state of its existing result."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from fmri_tcca.errors import InputError, OutputError, TccaError
from fmri_tcca.io.images import timing
from fmri_tcca.io.images.reader import read_header, require_series
from fmri_tcca.io.paths import EXTENSION_PATTERN, convert_read_errors, get_stem, make_relative_path
from fmri_tcca.io.results import decomposition, filenames
from fmri_tcca.io.results.atomic_write import get_temporary_path
from fmri_tcca.io.results.decomposition import StoredDecomposition
from fmri_tcca.io.results.ownership import try_read_json
from fmri_tcca.io.results.sidecar import GROUP_PAGE, Summary, read_summary, serialise_json
from fmri_tcca.options import require_path
from fmri_tcca.parameters import DEFAULT_DESC, ExecutionOptions, Inputs, Settings
from fmri_tcca.version import __version__
from fmri_tcca.workflow import limits
from fmri_tcca.workflow.validation import RunInputs, validate_inputs

PATH_LIST_INPUTS = ("physio", "surface", "echoes", "atlas")  # the fields of `Inputs` that list several files
BYTES_PER_MIB = 2**20
CHECKSUM_BLOCK_BYTES = BYTES_PER_MIB
DIGEST_LENGTH = 32  # hexadecimal digits
GIFTI_BYTES_PER_FILE_BYTE = 12  # The XML text, the decoded values and the series are all in memory at once.


@dataclass(frozen=True)
class StudyImage:
    """One BOLD image to clean, with its inputs, settings and output paths."""

    bold_path: Path
    output_path: Path  # the cleaned image, as an absolute path
    inputs: Inputs
    settings: Settings
    options: ExecutionOptions
    edit_record_path: Path  # shared by all images of the acquisition
    shared_table_path: Path | None = None  # the acquisition's copy of the confounds table, under fMRIPrep's name
    pairing_error: str | None = None  # the error from finding its mask, tables and metadata, if any
    is_selected: bool = True

    def get_output_path(self, file_type: str) -> Path:
        """Return the path of this image's output of `file_type`, which is a key of `filenames.SUFFIXES`."""
        return filenames.get_output_path(get_stem(self.output_path), file_type)


@dataclass(frozen=True)
class ImageState:
    """The validated inputs of an image, and the state of its existing result."""

    image: StudyImage
    run_inputs: RunInputs
    fingerprint: str  # the digest of this image's inputs and settings, without those of the fitted images
    sidecar: dict[str, Any]  # empty if it is missing or unreadable
    result: StoredDecomposition | None  # None if it is missing or unreadable
    is_complete: bool  # whether all expected output files are intact
    conflicting_path: Path | None  # an existing output file that a new result would replace


def make_image(
    inputs: Inputs,
    output_directory: Path,
    subdirectory: Path,
    settings: Settings,
    options: ExecutionOptions,
    desc: str,
) -> StudyImage:
    """Return the study image for `inputs`, with its result in `subdirectory` of `output_directory`.

    The paths in `inputs` are made absolute, because a worker may have another working directory.
    """
    bold_path = Path(str(inputs.image))
    absolute_paths: dict[str, Any] = {
        name: value.absolute() for name, value in vars(inputs).items() if isinstance(value, Path)
    }
    for name in PATH_LIST_INPUTS:
        absolute_paths[name] = [require_path(name, path).absolute() for path in getattr(inputs, name)]
    group_report_link = "../" * len(subdirectory.parts) + "group.html"
    inputs = replace(inputs, **absolute_paths, provenance={GROUP_PAGE: group_report_link})
    output_path = output_directory.absolute() / subdirectory / get_output_name(bold_path, desc)
    edit_record_path = filenames.get_output_path(get_stem(output_path), "edits")
    return StudyImage(bold_path, output_path, inputs, settings, options, edit_record_path)


def get_source_entities(bold_path: Path) -> str:
    """Return the file name of `bold_path` without its `desc` entity, `_bold` suffix and extension."""
    return re.sub(r"(_desc-[a-zA-Z0-9+]+)?_bold$", "", get_stem(bold_path).name)


def get_output_name(bold_path: Path, desc: str = DEFAULT_DESC) -> str:
    """Return the cleaned image's file name: the source's entities, `_desc-<desc>_bold` and its format's extension."""
    match = EXTENSION_PATTERN.search(bold_path.name)
    extension = match[1].lower() if match else ""
    if extension.endswith(".gii"):
        extension = ".func.gii"
    elif not extension.endswith("series.nii"):
        extension = ".nii.gz"
    return f"{get_source_entities(bold_path)}_desc-{desc}_bold{extension}"


def validate_distinct_outputs(images: list[StudyImage]) -> list[StudyImage]:
    """Return `images`, or raise `OutputError` if two have the same output stem or an output is also an input.

    The stems are compared without case, because the file system may be case-insensitive.
    """
    directories = {path.parent for image in images for path in (image.bold_path, image.output_path)}
    resolved_directories = {directory: directory.resolve() for directory in directories}
    input_paths = {resolved_directories[image.bold_path.parent] / image.bold_path.name for image in images}
    inputs_by_stem: dict[str, Path] = {}
    for image in images:
        stem = str(get_stem(image.output_path)).casefold()
        if stem in inputs_by_stem:
            raise OutputError(
                f"{inputs_by_stem[stem]} and {image.bold_path} would both be written to {image.output_path}. "
                "Rename one, or use a separate output directory for each."
            )
        if resolved_directories[image.output_path.parent] / image.output_path.name in input_paths:
            raise OutputError(f"{image.output_path} is both an input and an output. Choose another output directory.")
        inputs_by_stem[stem] = image.bold_path
    return images


def estimate_image_memory(image: StudyImage) -> int:
    """Estimate the peak memory for `image` in bytes from its header, or return 0 if it will fail immediately."""
    with suppress(TccaError, OSError):
        if image.bold_path.suffix == ".gii":  # A GIFTI header cannot be read without the data.
            return limits.BASE_BYTES + GIFTI_BYTES_PER_FILE_BYTE * image.bold_path.stat().st_size
        reader = read_header(image.bold_path)
        require_series(reader)
        brain_fraction = 1 if reader.is_surface else limits.TYPICAL_BRAIN_FRACTION
        factors = limits.MemoryFactors(
            brain_fraction * reader.voxel_count, limits.count_series_copies(image.options), bool(image.inputs.echoes)
        )
        tr_s = image.settings.tr or timing.get_header_tr_s(reader) or factors.tr_s
        return limits.estimate_memory(reader, image.settings, replace(factors, tr_s=tr_s))
    return 0


def compute_file_checksums(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Return the size in bytes and the CRC-32 of each file in `paths`."""
    checksums = []
    for path in paths:
        with convert_read_errors(path, "a file"), path.open("rb") as file:
            crc = 0
            while block := file.read(CHECKSUM_BLOCK_BYTES):
                crc = isal_zlib.crc32(block, crc)
            checksums.append((file.tell(), crc))
    return checksums


def compute_digest(value: Any) -> str:
    """Return a truncated SHA-256 digest of `value` as JSON, independent of the order of its keys."""
    canonical_json = json.dumps(json.loads(serialise_json(value)), sort_keys=True)
    return hashlib.sha256(canonical_json.encode()).hexdigest()[:DIGEST_LENGTH]


def find_file_damage(summary: Summary, directory: Path) -> str | None:
    """Return a message about the first file of `summary` that is missing from `directory` or has the wrong size.

    Return None if there is none. The report and the edit record are not checked.
    """
    names_by_type = {"cleaned": summary.output} | dict(summary.files)
    for file_type, name in names_by_type.items():
        if not name or file_type in ("report", "edits"):
            continue
        path = directory / name
        if not path.exists():
            return f"{name} is missing."
        expected_size = summary.file_sizes.get(file_type)
        actual_size = path.stat().st_size
        if expected_size not in (None, actual_size):
            return f"{name} has a size of {actual_size} bytes, but {expected_size} bytes were written."
    return None


def list_in_memory_values(run_inputs: RunInputs) -> list[Any]:
    """Return the parsed values of the mask, tables and lists that are not files, for the fingerprint."""
    inputs = run_inputs.inputs
    values: list[Any] = []
    if run_inputs.mask is not None and not isinstance(inputs.mask, Path):
        values.append(hashlib.sha256(run_inputs.mask.tobytes()).hexdigest())
    if not all(isinstance(table, Path | None) for table in (inputs.confounds, inputs.motion, inputs.events)):
        values += [vars(run_inputs.regressors), run_inputs.confounds and dict(run_inputs.confounds.columns)]
    if isinstance(inputs.censor_volumes, tuple):
        values.append(inputs.censor_volumes)
    if not isinstance(inputs.atlas_labels, Path | None):
        values.append(np.asarray(inputs.atlas_labels).astype(str))
    return values


def compute_input_fingerprint(image: StudyImage, run_inputs: RunInputs) -> str:
    """Return the digest of the program version and of the settings, metadata and input data of `image`."""
    dependencies = [
        __version__,
        image.settings,
        run_inputs.metadata,
        image.inputs.provenance,
        compute_file_checksums(run_inputs.list_paths()),
        *run_inputs.echo_times_s,
        *list_in_memory_values(run_inputs),
    ]
    return compute_digest(dependencies)


def is_result_complete(image: StudyImage, run_inputs: RunInputs, summary: Summary) -> bool:
    """Return whether the files that `summary` lists are intact, and the report is up to date if one is expected."""
    directory = image.output_path.parent
    if find_file_damage(summary, directory) is not None:
        return False
    if not image.options.report and "report" not in summary.files:
        return True
    # The report shows a command that contains the input's relative path, so it is stale if that path has changed.
    return image.get_output_path("report").exists() and (
        summary.input_path == make_relative_path(directory, Path(run_inputs.reader.name))
    )


def inspect_image(image: StudyImage) -> ImageState:
    """Validate the inputs of `image`, and return them with the state of its existing result."""
    if image.pairing_error:
        raise InputError(image.pairing_error)
    run_inputs = validate_inputs(image.inputs, image.settings)
    fingerprint = compute_input_fingerprint(image, run_inputs)

    sidecar_path = image.get_output_path("sidecar")
    sidecar = try_read_json(sidecar_path)
    summary = None
    with suppress(InputError):
        summary = read_summary(sidecar_path, sidecar)
    result = None
    try:
        if summary and image.get_output_path("metrics").exists():
            result = decomposition.read_classification(get_stem(image.output_path), summary)
    except InputError as error:
        if not image.options.discard_edits:
            raise InputError(f"{error} Alternatively, use `discard_edits`.") from error

    is_complete = summary is not None and is_result_complete(image, run_inputs, summary)
    # A job that was killed while renaming its files leaves a temporary sidecar. Its outputs may be replaced.
    is_interrupted = not sidecar and get_temporary_path(sidecar_path).exists()
    conflicting_path = None if is_interrupted else next(filter(Path.exists, [image.output_path, sidecar_path]), None)
    return ImageState(image, run_inputs, fingerprint, sidecar, result, is_complete, conflicting_path)
