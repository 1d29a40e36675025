"""Read an atlas with the names of its parcels, and map it to the voxels or vertices of a run."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from nibabel.cifti2 import Cifti2Image, LabelAxis
from nibabel.gifti import GiftiImage
from nibabel.nifti1 import Nifti1Image
lazy from nilearn.image import resample_img

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io import inheritance
from fmri_tcca.io.images import atlas_matching, masks
from fmri_tcca.io.images.reader import IN_MEMORY_NAME, ImageReader, read_header, read_image
from fmri_tcca.io.paths import get_stem
from fmri_tcca.io.tables.delimited import load_table
from fmri_tcca.method.diagnostics.connectivity import Parcels
from fmri_tcca.method.run_context import POSITION_KEY_BASE, encode_positions
from fmri_tcca.parameters import MAX_GRID_VOXELS, MAX_PARCELS, ImageLike, TableLike

MAX_LABEL = 2**24  # float32 represents every integer up to it
SIZE_DECIMALS = 2


@dataclass(frozen=True)
class AtlasSource:
    """An atlas that is in the space of a run, before its data are read."""

    reader: ImageReader
    table: TableLike | None  # the names of its parcels


@dataclass(frozen=True)
class MappedAtlas:
    """An atlas on the grid of a run."""

    parcels: Parcels
    grid_labels: Array  # (grid_voxel_count,): the label of each voxel of a flat volume, or 0


def select_atlas(images: Sequence[ImageLike], table: TableLike | None, run: ImageReader) -> AtlasSource:
    """Return the one of `images` that is in the space of `run`, with `table` or else the table beside it."""
    readers = [read_atlas_header(image) for image in images]
    mismatches = [atlas_matching.find_mismatch(reader, run) for reader in readers]
    matches = [reader for reader, mismatch in zip(readers, mismatches) if mismatch is None]
    if not matches:
        causes = "; ".join(f"{reader.name}: {mismatch}" for reader, mismatch in zip(readers, mismatches))
        raise InputError(
            f"No `atlas` is in the space of {run.name} ({causes}). Use an atlas in that space. If they are in the "
            "same space, add its BIDS space entity to both file names."
        )
    if len(matches) > 1:
        raise InputError(
            f"Both {matches[0].name} and {matches[1].name} are in the space of {run.name}. Give one `atlas` for each "
            "space."
        )
    (reader,) = matches
    return AtlasSource(reader, find_name_table(reader) if table is None else table)


def read_atlas_header(image: ImageLike) -> ImageReader:
    """Open an atlas, and check that it has a single map of a supported size."""
    reader = read_header(image)
    if reader.volume_count != 1 or reader.voxel_count > MAX_GRID_VOXELS:
        raise InputError(
            f"{reader.name} has {reader.volume_count} maps of {reader.voxel_count:,} values. `atlas` must be one map "
            f"of at most {MAX_GRID_VOXELS:,} integer labels."
        )
    return reader


def find_name_table(reader: ImageReader) -> Path | None:
    """Return the TSV file in the directory of the atlas that has its stem, or a subset of its BIDS entities."""
    if reader.name == IN_MEMORY_NAME:
        return None
    stem = get_stem(Path(reader.name))
    table_path = stem.with_name(re.sub(r"\.d?label$", "", stem.name) + ".tsv")
    if table_path.exists():
        return table_path
    target = inheritance.parse_name(table_path)
    if target is None:
        return None
    files = filter(None, map(inheritance.parse_name, sorted(stem.parent.glob("*.tsv"))))
    tables = [file for file in files if inheritance.is_applicable(file, target.entities, target.suffix, [".tsv"])]
    return inheritance.select_most_specific(tables, Path(reader.name)) if tables else None


def read_labels(image: ImageLike) -> tuple[ImageReader, Array]:
    """Return a reader for the label image, and its values as a flat array of integers. NaN is background."""
    reader = read_image(image)
    values = np.nan_to_num(reader.read_volumes(slice(1))[0])
    is_label = (values == values.round()) & (values >= -1) & (values <= MAX_LABEL)
    if not is_label.all():
        raise InputError(
            f"{reader.name} has the value {values[~is_label][0]:g}. `atlas` must have integer labels from 0 to "
            f"{MAX_LABEL}; resample it with nearest-neighbour interpolation."
        )
    return reader, np.maximum(values.astype(np.int32), 0)  # FreeSurfer marks unlabelled vertices with −1.


def map_atlas(source: AtlasSource, run: ImageReader) -> MappedAtlas:
    """Read the atlas of `source`, and return it on the grid of `run`."""
    reader, atlas_labels = read_labels(source.reader.image)
    labelled_indices = np.flatnonzero(atlas_labels)
    labels, parcel_indices = np.unique(atlas_labels[labelled_indices], return_inverse=True)
    if not 2 <= len(labels) <= MAX_PARCELS:
        raise InputError(f"{reader.name} has {len(labels)} parcels. `atlas` must have 2 to {MAX_PARCELS}.")
    names = resolve_names(source, labels.tolist())

    sizes = np.bincount(parcel_indices).astype(float)
    if isinstance(run.image, Cifti2Image):
        grid_labels = map_brain_models(reader, atlas_labels, run)
    elif not run.is_volumetric:
        grid_labels = atlas_labels
    elif masks.is_same_grid(reader, run):
        grid_labels = atlas_labels[masks.map_voxel_indices(reader, run)]
    else:
        grid_labels = resample_labels(reader, atlas_labels, run)
        # A parcel that extends beyond the field of view is larger than its part on the grid.
        inside_fractions = np.bincount(parcel_indices, is_in_field_of_view(reader, labelled_indices, run)) / sizes
        grid_sizes = np.bincount(np.searchsorted(labels, grid_labels[grid_labels > 0]), minlength=len(labels))
        sizes = np.divide(grid_sizes, inside_fractions, out=1.0 * grid_sizes, where=inside_fractions > 0)
    parcels = Parcels(Path(reader.name).name, labels.tolist(), names, sizes.round(SIZE_DECIMALS).tolist())
    return MappedAtlas(parcels, grid_labels)


def resample_labels(reader: ImageReader, atlas_labels: Array, run: ImageReader) -> Array:
    """Return the nearest label for each voxel of a flat volume of `run`."""
    image = Nifti1Image(atlas_labels.reshape(reader.grid_shape, order="F"), masks.get_affine(reader))
    resampled = resample_img(image, masks.get_affine(run), run.grid_shape, interpolation="nearest")
    return np.asarray(resampled.dataobj, np.int32).ravel(order="F")


def is_in_field_of_view(reader: ImageReader, voxel_indices: Array, run: ImageReader) -> Array:
    """Return whether each of the flat `voxel_indices` of `reader` lies within the grid of `run`."""
    coordinates_mm = masks.compute_coordinates_mm(reader, voxel_indices)
    run_positions = apply_affine(np.linalg.inv(masks.get_affine(run)), coordinates_mm).round()
    return np.asarray(((run_positions >= 0) & (run_positions < run.grid_shape)).all(1))


def map_brain_models(reader: ImageReader, atlas_labels: Array, run: ImageReader) -> Array:
    """Return the label of each vertex and voxel of the CIFTI image `run`, which may list others than the atlas."""
    atlas_axis, run_axis = map(masks.get_brain_model_axis, (reader, run))
    surface_names = sorted(atlas_axis.nvertices.keys() | run_axis.nvertices.keys())

    def encode_locations(axis: Any) -> Array:
        """Return a key for each location: its grid position, or its surface and vertex."""
        surface_offsets = POSITION_KEY_BASE**3 * (1 + np.searchsorted(surface_names, axis.name))
        return np.where(axis.volume_mask, encode_positions(axis.voxel), surface_offsets + axis.vertex)

    _, atlas_indices, run_indices = np.intersect1d(
        encode_locations(atlas_axis), encode_locations(run_axis), return_indices=True
    )
    grid_labels = np.zeros(run.voxel_count, np.int32)
    grid_labels[run_indices] = atlas_labels[atlas_indices]
    return grid_labels


def resolve_names(source: AtlasSource, labels: Sequence[int]) -> list[str]:
    """Return a distinct name for each of `labels`: from the table, else from the image, else the label itself."""
    if source.table is None:
        names_by_label = read_embedded_names(source.reader.image)
    else:
        names_by_label = read_name_table(source.table, labels)
    names = [names_by_label.get(label) or str(label) for label in labels]
    name_counts = Counter(names)
    return [name if name_counts[name] == 1 else f"{name} ({label})" for name, label in zip(names, labels)]


def read_embedded_names(image: Any) -> Mapping[int, str]:
    """Return the label table of a CIFTI or GIFTI image, which is empty for other formats."""
    if isinstance(image, GiftiImage):
        return dict(image.labeltable.get_labels_as_dict())
    if isinstance(image, Cifti2Image) and isinstance(axis := image.header.get_axis(0), LabelAxis):
        return {label: name for label, (name, _) in axis.label[0].items()}
    return {}


def read_name_table(table_like: TableLike, labels: Sequence[int]) -> Mapping[int, str]:
    """Return the names in a BIDS table with the columns index and name, which must list all `labels` once."""
    table = load_table(table_like, "`atlas_labels`", ("index", "name"))
    name_column = "label" if table.has_column("label") and not table.has_column("name") else "name"
    indices = table.parse_numbers("index").tolist()
    index_counts = Counter(indices)
    for label in labels:
        if index_counts[label] != 1:
            raise InputError(
                f"{table.name} has {index_counts[label]} rows with the index {label}, which is a label of the atlas; "
                "expected 1. Use the table of this atlas."
            )
    return dict(zip(indices, table.get_cells(name_column)))
