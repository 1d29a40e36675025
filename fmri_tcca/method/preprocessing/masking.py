"""Estimate a run's mask, select the voxels to fit, and build their spatial layout.

A flat volume has the file's voxel order. `canonical_order` has the shape of the grid in RAS orientation, and holds
each voxel's index in a flat volume, so that no result depends on the orientation in which the file is stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import Array
from fmri_tcca.method.preprocessing import voxel_selection
from fmri_tcca.method.preprocessing.segmentation import Segmentation, find_foreground, segment_head
from fmri_tcca.method.preprocessing.voxel_selection import VoxelStatistics
from fmri_tcca.method.run_context import RegionSample, VoxelLayout
from fmri_tcca.method.tuning import TUNING


@dataclass(frozen=True)
class Geometry:
    """The spatial structure of an image."""

    canonical_order: Array
    voxel_sizes_mm: Array | None  # along the RAS axes; None unless the image is a 3D grid
    is_surface: bool


@dataclass(frozen=True)
class Mask:
    """The voxels to read, and the statistics and segmentation from which they were selected."""

    is_inside: Array  # a flat volume
    is_automatic: bool
    voxel_indices: Array  # of the voxels inside, in a flat volume, sorted canonically with x varying fastest
    statistics: VoxelStatistics
    segmentation: Segmentation | None


def build_mask(statistics: VoxelStatistics, geometry: Geometry, user_mask: Array | None) -> Mask:
    """Segment the mean image in `statistics`, and select the head's voxels, or those of the flat `user_mask`."""
    mean, std = statistics.mean, statistics.std
    order = geometry.canonical_order
    is_head = std > 0 if geometry.is_surface else find_foreground(mean, std)
    segmentation = None
    if geometry.voxel_sizes_mm is not None:
        segmentation = segment_head(mean[order], std[order], is_head[order], geometry.voxel_sizes_mm, TUNING)
    if segmentation is not None:
        is_head[order[segmentation.dropout]] = True
    is_inside = is_head if user_mask is None else user_mask
    voxel_indices = order.T[is_inside[order].T].astype(np.intp)
    return Mask(is_inside, user_mask is None, voxel_indices, statistics, segmentation)


def sample_outside_regions(segmentation: Segmentation | None, volume_count: int) -> dict[str, Array]:
    """Return the RAS coordinates of a sample of the scalp and of the background, by region name.

    Each array has shape (voxel_count, 3). The sample size decreases with `volume_count`. There are no regions without
    a `segmentation`.
    """
    if segmentation is None:
        return {}
    regions = {"scalp": segmentation.scalp, "background": segmentation.background}
    return {name: voxel_selection.sample_region(region, volume_count) for name, region in regions.items()}


def filter_region_voxels(regions: Mapping[str, RegionSample], is_usable: Array) -> dict[str, RegionSample]:
    """Return `regions` without the voxels that are constant or non-finite over the volumes where `is_usable`.

    The series are compacted in place, so `regions` must not be used afterwards.
    """
    filtered_regions = {}
    for name, region in regions.items():
        is_valid = voxel_selection.find_varying_voxels(region.series, is_usable)
        filtered_regions[name] = RegionSample(
            region.positions[is_valid], voxel_selection.compact_series(region.series, is_valid)
        )
    return filtered_regions


def count_excluded_voxels(mask: Mask, is_fitted: Array) -> int:
    """Count the voxels that are excluded only because they are constant or non-finite.

    `is_fitted` has one element for each voxel inside `mask`. An automatic mask omits such voxels, so they are added.
    """
    excluded_count = int((~is_fitted).sum())
    if mask.is_automatic:
        excluded_count += voxel_selection.count_omitted_voxels(mask.statistics, mask.is_inside)
    return excluded_count


def measure_brain_coverage(mask: Mask, canonical_order: Array, fitted_indices: Array) -> float | None:
    """Return the fraction of the brain's varying voxels that are in `fitted_indices`, or None without a brain."""
    if mask.segmentation is None or not mask.segmentation.brain.any():
        return None
    brain_indices = canonical_order[mask.segmentation.brain]
    varying_indices = brain_indices[mask.statistics.std[brain_indices] > 0]
    return float(np.isin(varying_indices, fitted_indices).mean())


def map_voxels_to_rows(fitted_indices: Array, voxel_count: int) -> Array:
    """Return a flat volume of `voxel_count` voxels with each one's position in `fitted_indices`, or -1."""
    row_indices = np.full(voxel_count, -1, np.int32)
    row_indices[fitted_indices] = np.arange(len(fitted_indices))
    return row_indices


def build_grid_layout(fitted_indices: Array, canonical_order: Array, segmentation: Segmentation | None) -> VoxelLayout:
    """Return the coordinates and neighbours of the voxels at `fitted_indices`, which are sorted canonically."""
    is_fitted = map_voxels_to_rows(fitted_indices, canonical_order.size)[canonical_order] >= 0
    coordinates = np.argwhere(is_fitted.T)[:, ::-1]
    return VoxelLayout(len(fitted_indices), coordinates, spatial.build_grid_neighbours(coordinates), segmentation)
