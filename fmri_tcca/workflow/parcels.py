"""Assign the fitted voxels of a run to the parcels of an atlas."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images import masks
from fmri_tcca.io.images.atlas import MappedAtlas, read_labels
from fmri_tcca.io.images.reader import ImageReader
from fmri_tcca.io.results import connectome
from fmri_tcca.method.diagnostics.connectivity import Parcellation
from fmri_tcca.parameters import ImageLike

MIN_OVERLAP = 0.5  # between the parcels and the brain mask, as a fraction of the smaller


def read_stored_atlas(image: ImageLike, description: Mapping[str, Any]) -> MappedAtlas:
    """Return the atlas of an earlier result, from its label `image` and the `description` in its sidecar."""
    reader, grid_labels = read_labels(image)
    parcels = connectome.parse_parcels(description)
    if not np.isin(grid_labels, [0, *parcels.labels]).all():
        raise InputError(f"{reader.name} has labels that its sidecar does not list. Restore it, or give `atlas`.")
    return MappedAtlas(parcels, grid_labels)


def build_parcellation(atlas: MappedAtlas, reader: ImageReader, voxel_indices: Array, is_brain: Array) -> Parcellation:
    """Return the parcellation of the fitted voxels, or raise `InputError` if `atlas` does not lie on the brain.

    `voxel_indices` are the fitted voxels in a flat volume of `reader`, and `is_brain` marks those in the brain mask.
    """
    parcellation = Parcellation(atlas.parcels, atlas.grid_labels[voxel_indices] * is_brain)
    overlap = len(parcellation.rows) / max(min(np.count_nonzero(atlas.grid_labels), is_brain.sum()), 1)
    if overlap < MIN_OVERLAP:
        raise InputError(
            f"The parcels of {atlas.parcels.atlas} and the brain mask of {reader.name} overlap by only "
            f"{overlap:.0%}, so they appear to be in different spaces. Use an `atlas` in the space of the run."
        )
    return parcellation


def describe_parcels(parcellation: Parcellation, reader: ImageReader, voxel_indices: Array) -> dict[str, Any]:
    """Return the sidecar's `Parcels`, with the centre of each parcel of a volume."""
    if not reader.is_volumetric:
        return connectome.describe_parcellation(parcellation, None)
    coordinates_mm = masks.compute_coordinates_mm(reader, voxel_indices[parcellation.rows])
    voxel_counts = np.maximum(parcellation.voxel_counts, 1)
    sums_mm = [np.bincount(parcellation.parcel_indices, values, len(voxel_counts)) for values in coordinates_mm.T]
    return connectome.describe_parcellation(parcellation, np.transpose(sums_mm / voxel_counts))
