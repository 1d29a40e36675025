"""File names and extensions of the outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nibabel.cifti2 import Cifti2Image
from nibabel.freesurfer.mghformat import MGHImage

from fmri_tcca.errors import OutputError
from fmri_tcca.io.images.reader import ImageReader
from fmri_tcca.io.paths import append_to_stem

SUFFIXES = {  # appended to the stem, by file type; {} is replaced by the extension of the spatial maps
    "components": "_components{}",
    "mask": "_mask{}",
    "mixing": "_mixing.tsv",
    "metrics": "_metrics.tsv",
    "noise": "_noise{}",
    "report": "_report.html",
    "map": "_map{}",
    "prediction": "_prediction.tsv",
    "confounds": "_confounds.tsv",
    "descriptions": "_confounds.json",
    "parcels": "_parcels{}",
    "timeseries": "_timeseries.tsv",
    "connectivity": "_connectivity.tsv",
    "connectivity_se": "_connectivity_se.tsv",
    "connectivity_before": "_connectivity_before.tsv",
    "coverage": "_coverage.tsv",
    "given": "_given.json",
    "edits": "_edits.json",
    "labels": "_labels.txt",  # saved by the user from the report
    "failure": "_failure.json",
    "sidecar": ".json",
}
STORED_FILE_TYPES = ("components", "mask", "mixing", "metrics", "edits", "sidecar")
IMAGE_FILE_TYPES = ("components", "mask", "noise", "parcels", "cleaned")
CONNECTOME_FILE_TYPES = ("parcels", "timeseries", "connectivity", "connectivity_se", "connectivity_before", "coverage")
NIFTI_EXTENSIONS = (".nii.gz", ".nii")
MGH_EXTENSIONS = (".mgz", ".mgh")
MAP_EXTENSIONS = (".nii.gz", ".dscalar.nii", ".pscalar.nii", ".func.gii")


class Extensions(NamedTuple):
    """The output extensions for one input format."""

    cleaned: tuple[str, ...]  # those allowed for the cleaned image, with the default first
    maps: str  # of the spatial maps and the mask


def get_extensions(reader: ImageReader) -> Extensions:
    """Return the output extensions for the format of the image in `reader`."""
    if isinstance(reader.image, Cifti2Image):
        prefix = "p" if reader.is_parcellated else "d"
        return Extensions((f".{prefix}tseries.nii", ".nii"), f".{prefix}scalar.nii")
    if reader.is_surface:
        return Extensions((".func.gii", ".gii"), ".func.gii")
    if isinstance(reader.image, MGHImage):
        return Extensions((*NIFTI_EXTENSIONS, *MGH_EXTENSIONS), ".nii.gz")
    return Extensions(NIFTI_EXTENSIONS, ".nii.gz")


def get_output_path(stem: Path, file_type: str, map_extension: str = "") -> Path:
    """Return the path at `stem` for `file_type`, a key of `SUFFIXES`. Only images use `map_extension`."""
    return append_to_stem(stem, SUFFIXES[file_type].format(map_extension))


def get_output_paths(stem: Path, map_extension: str, file_types: Sequence[str]) -> dict[str, Path]:
    """Return the path at `stem` for each of `file_types`, or raise `OutputError` if `stem` has no file name."""
    if stem.name in ("", ".."):
        raise OutputError(f"The output stem {stem} has no file name. Specify a path such as results/run-1.")
    return {file_type: get_output_path(stem, file_type, map_extension) for file_type in file_types}


def find_stored_paths(stem: Path, listed_names: Mapping[str, str]) -> dict[str, Path]:
    """Return the paths of the decomposition at `stem` by file type, with the map format of its existing mask.

    `listed_names` is the sidecar's `Files`. It can name an edit record that several results share.
    """
    existing_extensions = (
        extension for extension in MAP_EXTENSIONS if get_output_path(stem, "mask", extension).exists()
    )
    map_extension = next(existing_extensions, MAP_EXTENSIONS[0])
    paths = get_output_paths(stem, map_extension, (*STORED_FILE_TYPES, "report", "labels", "parcels"))
    edit_record_name = Path(listed_names.get("edits", "")).name
    if edit_record_name.endswith(SUFFIXES["edits"]) and stem.with_name(edit_record_name).exists():
        paths["edits"] = stem.with_name(edit_record_name)
    return paths


def require_extension(output_path: Path, extensions: tuple[str, ...]) -> None:
    """Raise `OutputError` unless `output_path` ends with one of `extensions`, ignoring case."""
    if not output_path.name.lower().endswith(extensions):
        raise OutputError(
            f"{output_path} has the wrong extension for the output format. Use {' or '.join(extensions)}."
        )
