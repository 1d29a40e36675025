"""The inputs of the method other than the voxel series: timing, geometry, regressors and samples outside the brain."""

from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import Array, subsample_keys
from fmri_tcca.method.preprocessing.segmentation import Segmentation
from fmri_tcca.method.volumes import VolumeSelection

SAMPLE_VOXEL_COUNT = 20_000  # the sample on which metrics are measured: at least 200 voxels per component
MIN_REGION_VOXEL_COUNT = 300  # a few per component; with fewer, a combination of components fits any map in the region
PLACEHOLDER_TR_S = 5.0  # at this TR, no frequency lies outside the band of the haemodynamic response
POSITION_KEY_BASE = 1009  # a prime that exceeds the usual grid dimensions
MOTION_NAMES = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")


def encode_positions(positions: Array) -> Array:
    """Return one integer key for each row of `positions`, which holds grid indices with shape (voxel_count, 3)."""
    keys: Array = positions @ [1, POSITION_KEY_BASE, POSITION_KEY_BASE**2]
    return keys


@dataclass(frozen=True)
class VoxelLayout:
    """The spatial arrangement of the voxels or vertices that form the rows of a series."""

    voxel_count: int
    positions: Array | None = None  # (voxel_count, 3): grid indices in RAS orientation; None for surface data
    neighbours: Array | None = None  # a neighbour table (see `core.spatial`); None if the geometry is unknown
    segmentation: Segmentation | None = None  # None for surface data, and if there is no mean image

    @property
    def grid_neighbours(self) -> Array | None:
        """The neighbour table of a voxel grid, or None for surface data.

        Removal must not depend on a mesh, because the mesh is not stored with the components.
        """
        return None if self.positions is None else self.neighbours

    @cached_property
    def get_tilings(self) -> Callable[[int], list[list[Array]]]:
        """A cached function from a patch size in voxels to the result of `spatial.build_tilings` for this layout."""
        return cache(partial(spatial.build_tilings, self.voxel_count, self.positions))

    def get_voxel_values(self, image: Array) -> Array:
        """Return the values of the 3D `image` at `positions`, with shape (voxel_count,)."""
        assert self.positions is not None
        values: Array = image[tuple(self.positions.T)]
        return values

    @cached_property
    def is_brain(self) -> Array:
        """The brain mask, of shape (voxel_count,); all True if the segmentation is missing or has too few voxels."""
        if self.segmentation is not None:
            is_brain = self.get_voxel_values(self.segmentation.brain)
            if is_brain.sum() >= MIN_REGION_VOXEL_COUNT:
                return is_brain
        return np.ones(self.voxel_count, bool)

    @cached_property
    def brain_keys(self) -> tuple[Array, Array]:
        """The rows of the brain voxels, and a key for each: its encoded position, or its row for surface data."""
        rows = np.flatnonzero(self.is_brain)
        keys = rows if self.positions is None else encode_positions(self.positions[rows])
        return rows, keys

    def sample_brain_rows(self, target_count: int = SAMPLE_VOXEL_COUNT) -> Array:
        """Return the rows of about `target_count` brain voxels.

        Voxels are selected by position, so a change of mask changes little of the sample.
        """
        rows, keys = self.brain_keys
        sample_rows: Array = rows[subsample_keys(keys, target_count)]
        return sample_rows


@dataclass(frozen=True)
class Regressors:
    """Regressors from the user's tables, each with shape (volume_count, regressor_count)."""

    motion: Array | None = None  # three translations in mm, then three rotations in radians
    task: Array | None = None  # the response to each condition
    confounds: Array | None = None  # the columns to regress out
    displacement: Array | None = None  # framewise, in mm; this field and the next four have one column
    dvars: Array | None = None  # standardised; only for `censor_dvars`
    listed: Array | None = None  # 1 at the volumes in `censor_volumes`, and otherwise 0
    heart_rate: Array | None = None  # convolved with its response function
    respiration_volume: Array | None = None  # likewise
    cardiac_phase: Array | None = None  # a phase matrix (see `physiology.retroicor`), with NaN in gaps
    respiratory_phase: Array | None = None  # likewise

    @property
    def phases(self) -> dict[str, Array]:
        """The phase matrix of each recorded channel, by the channel's name."""
        matrices = {"cardiac": self.cardiac_phase, "respiratory": self.respiratory_phase}
        return {channel: matrix for channel, matrix in matrices.items() if matrix is not None}

    @property
    def slow_physiology(self) -> dict[str, Array]:
        """The columns of the confounds table that come from recordings, by name, each with shape (volume_count,)."""
        matrices = {"heart_rate": self.heart_rate, "respiration_volume": self.respiration_volume}
        return {name: matrix[:, 0] for name, matrix in matrices.items() if matrix is not None}

    def take_volumes(self, volume_slice: slice) -> Regressors:
        """Return the regressors at the volumes in `volume_slice`."""
        return Regressors(*(None if matrix is None else matrix[volume_slice] for matrix in vars(self).values()))


@dataclass(frozen=True)
class SliceTiming:
    """The acquisition times of an image that still has its slices."""

    axis: int  # the RAS axis that is perpendicular to the slices
    times_s: Array  # (slice_count,), from the start of the volume, in ascending order along that axis


@dataclass(frozen=True)
class RegionSample:
    """A sample of the voxels in a region, regardless of the analysis mask."""

    positions: Array  # (voxel_count, 3): grid indices
    series: Array  # (voxel_count, volume_count)


@dataclass(frozen=True)
class RunContext:
    """The metadata and auxiliary data of a run. Its arrays exclude the dummy volumes."""

    tr_s: float
    volume_selection: VolumeSelection
    layout: VoxelLayout
    regressors: Regressors = Regressors()
    outside_regions: Mapping[str, RegionSample] = frozendict()  # "scalp" and "background", if the image contains them
    is_tr_certain: bool = True  # False if `tr_s` may be a placeholder in the header
    echo_times_s: Sequence[float] = ()  # empty unless the components are, or were, fitted to multi-echo data
    s0: Array | None = None  # (voxel_count, volume_count), in a multi-echo fit: the series if only S0 changed
    echo_sample: Array | None = None  # (echo_count, sample_size, volume_count): each echo at some brain voxels
    slice_timing: SliceTiming | None = None  # only for physiological recordings

    @property
    def is_usable(self) -> Array:
        """The boolean mask of the volumes that are fitted, with shape (volume_count,)."""
        return self.volume_selection.is_usable

    @property
    def displacement(self) -> Array | None:
        """The framewise displacement in mm, with shape (volume_count,) and 0 at the first volume of each run."""
        displacement = self.regressors.displacement
        if displacement is None:
            return None
        return np.concatenate([np.r_[0, displacement[run_slice][1:, 0]] for run_slice in self.volume_selection.runs])

    @property
    def response_tr_s(self) -> float:
        """The TR in seconds that determines the BOLD frequency band.

        If `tr_s` may be a placeholder, the true TR could be long, so `PLACEHOLDER_TR_S` is assumed.
        """
        return self.tr_s if self.is_tr_certain else PLACEHOLDER_TR_S

    def copy_writable(self) -> RunContext:
        """Return a context with a separate copy of `s0`, which a fit overwrites."""
        return self if self.s0 is None else replace(self, s0=self.s0.copy(order="K"))

    def extract_run(self, run_slice: slice) -> RunContext:
        """Return the context of the run with the volumes `run_slice`, with views of this context's arrays."""
        outside_regions = {
            name: RegionSample(region.positions, region.series[:, run_slice])
            for name, region in self.outside_regions.items()
        }
        return replace(
            self,
            volume_selection=self.volume_selection.extract_run(run_slice),
            regressors=self.regressors.take_volumes(run_slice),
            outside_regions=outside_regions,
            s0=None if self.s0 is None else self.s0[:, run_slice],
            echo_sample=None if self.echo_sample is None else self.echo_sample[..., run_slice],
        )
