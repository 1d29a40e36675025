"""The slices of a voxel grid, and the subtracted term that has separate time courses in each of them."""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmri_tcca.core.linalg import Array, take_rows
from fmri_tcca.method.run_context import VoxelLayout

AXIS_NAMES = ("sagittal", "coronal", "axial")  # of the slices that are perpendicular to each RAS axis
AXIAL = 2
AXIS_SAMPLE_VOXELS = 6000  # about a hundred in each plane
MIN_PLANE_VOXELS = 20  # of that sample
AXIAL_PREFERENCE = 1.3  # Most runs are axial, so another axis must have this many times the slice-locked variance.


@dataclass(frozen=True)
class Slice:
    """The brain voxels of one slice that have a brain voxel beside them in an adjacent slice."""

    rows: Array  # (row_count,)
    neighbour_rows: Array  # (row_count, 2): on each side. If one is outside the brain, both are the other.


def list_slices(layout: VoxelLayout, axis: int) -> list[Slice]:
    """Return the slices of the voxel grid of `layout` that are perpendicular to `axis`."""
    assert layout.positions is not None
    assert layout.neighbours is not None
    neighbour_rows = layout.neighbours[:, axis::3]
    is_valid = (neighbour_rows >= 0) & layout.is_brain[neighbour_rows]
    neighbour_rows = np.where(is_valid, neighbour_rows, neighbour_rows[:, ::-1])
    rows = np.flatnonzero(layout.is_brain & is_valid.any(1))
    slice_indices = layout.positions[rows, axis]
    rows_by_slice = (rows[slice_indices == index] for index in np.unique(slice_indices))
    return [Slice(slice_rows, neighbour_rows[slice_rows]) for slice_rows in rows_by_slice]


def find_slice_axis(scaled: Array, layout: VoxelLayout) -> int:
    """Return the RAS axis along which the mean series of adjacent planes differ most, relative to thermal noise.

    Reorienting an image loses the slice axis of its header, so the axis is estimated from `scaled`, which has shape
    (voxel_count, volume_count) and is in units of each voxel's noise.
    """
    assert layout.positions is not None
    rows = layout.sample_brain_rows(AXIS_SAMPLE_VOXELS)
    changes = np.diff(take_rows(scaled, rows).T, axis=0)
    variance_ratios = np.zeros(3)
    for axis, plane_indices in enumerate(layout.positions[rows].T):
        is_member = plane_indices[:, None] == np.flatnonzero(np.bincount(plane_indices) >= MIN_PLANE_VOXELS)
        contrast_weights = np.diff(is_member / is_member.sum(0), 2, axis=1).astype(np.float32)
        if contrast_weights.size:
            contrast_variances = np.mean((changes @ contrast_weights) ** 2, axis=0)
            variance_ratios[axis] = np.median(contrast_variances / (contrast_weights**2).sum(0))
    variance_ratios[AXIAL] *= AXIAL_PREFERENCE
    return int(variance_ratios.argmax()) if variance_ratios[AXIAL] else AXIAL


@dataclass(frozen=True)
class SliceNoise:
    """The noise of one slice, `maps @ time_courses.T`, in image units."""

    rows: Array  # (row_count,), in ascending order
    maps: Array  # (row_count, variate_count)
    time_courses: Array  # (volume_count, variate_count)
    projectors: Array  # same shape: the weights that give a voxel's amplitudes, averaged over all voxels of the run
    spatial_degrees_of_freedom: float  # what fitting the time courses costs, averaged likewise


@dataclass(frozen=True)
class LocalNoise:
    """The noise of every slice that has any. All methods return values in image units."""

    axis: int | None  # an index of `AXIS_NAMES`, or None if `slices` has one item for all voxels
    voxel_count: int
    slices: Sequence[SliceNoise]

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom that the average voxel of the run loses."""
        temporal_count = sum(np.vdot(noise.projectors, noise.time_courses) for noise in self.slices)
        return float(temporal_count + sum(noise.spatial_degrees_of_freedom for noise in self.slices))

    @cached_property
    def slice_indices(self) -> Array:
        """The index in `slices` of each voxel, or -1 if it is in none; shape (voxel_count,)."""
        indices = np.full(self.voxel_count, -1, np.int32)
        for index, noise in enumerate(self.slices):
            indices[noise.rows] = index
        return indices

    def transform_time_courses(self, transform: Callable[[Array], Array]) -> LocalNoise:
        """Return a copy with `transform` applied to the time courses of each slice."""
        slices = [
            replace(noise, time_courses=transform(noise.time_courses).astype(np.float32)) for noise in self.slices
        ]
        return replace(self, slices=slices)

    def scale_spatial_degrees_of_freedom(self, factor: float) -> LocalNoise:
        """Return a copy with the `spatial_degrees_of_freedom` of each slice multiplied by `factor`."""
        slices = [
            replace(noise, spatial_degrees_of_freedom=factor * noise.spatial_degrees_of_freedom)
            for noise in self.slices
        ]
        return replace(self, slices=slices)

    def get_voxel_series(self, voxels: slice | Array) -> Array:
        """Return the noise of `voxels`, of shape (voxel_count, volume_count)."""
        rows = np.arange(self.voxel_count)[voxels] if isinstance(voxels, slice) else voxels
        slice_indices = self.slice_indices[rows]
        series = np.zeros((len(rows), len(self.slices[0].time_courses)), np.float32)
        for index in np.unique(slice_indices[slice_indices >= 0]):
            noise = self.slices[index]
            is_in_slice = slice_indices == index
            series[is_in_slice] = noise.maps[np.searchsorted(noise.rows, rows[is_in_slice])] @ noise.time_courses.T
        return series

    def get_volumes(self, volumes: slice) -> Array:
        """Return the noise at `volumes`, of shape (volume_count, voxel_count)."""
        values = np.zeros((len(self.slices[0].time_courses[volumes]), self.voxel_count), np.float32)
        for noise in self.slices:
            values[:, noise.rows] = noise.time_courses[volumes] @ noise.maps.T
        return values

    def compute_weighted_mean(self, voxel_weights: Array) -> Array:
        """Return the mean over voxels with `voxel_weights`, of shape (volume_count,)."""
        slice_sums = [noise.time_courses @ (voxel_weights[noise.rows] @ noise.maps) for noise in self.slices]
        return np.asarray(np.sum(slice_sums, axis=0, dtype=float))
