"""The high-pass and low-pass filters for voxels that are not fitted.

Those voxels' series are never held in memory. They are read in batches of volumes, and only their filter coefficients
are stored.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array, interpolate_rows, multiply_matrices
from fmri_tcca.method.concatenation import build_block_diagonal
from fmri_tcca.method.removal import filters
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings

# Takes volume indices and voxel indices, and returns float32 values of shape (volume_count, voxel_count).
type VolumeReader = Callable[[Array, Array], Array]

BATCH_VOLUMES = 16  # each batch updates every coefficient, so smaller batches are limited by memory bandwidth
BLOCK_VOXELS = 1024


@dataclass(frozen=True)
class TemporalFilter:
    """A temporal filter in low-rank form.

    It maps a series y to `synthesis @ analysis.T @ y`, plus y itself at the volumes where `adds_input` is True.
    All arrays have one row for each volume of the file. A constant series is unchanged.
    """

    analysis: Array  # (volume_count, coefficient_count); zero where `is_usable` is False
    synthesis: Array  # (volume_count, coefficient_count)
    adds_input: Array
    is_usable: Array


@dataclass(frozen=True)
class FilteredVoxels:
    """The filter coefficients of the voxels at `voxel_indices`."""

    temporal_filter: TemporalFilter
    voxel_indices: Array
    offsets: Array  # (voxel_count,); subtracted before filtering, so that a large mean does not reduce precision
    coefficients: Array  # (voxel_count, coefficient_count)

    def synthesise_volumes(self, volumes: slice) -> Array:
        """Return the values of `volumes` for `update_volumes`, with shape (volume_count, voxel_count)."""
        values = multiply_matrices(self.coefficients, self.temporal_filter.synthesis[volumes].T, order="F").T
        for row in np.flatnonzero(~self.temporal_filter.adds_input[volumes]):
            values[row] += self.offsets
        return values

    def update_volumes(self, chunk: Array, volumes: slice, synthesised: Array) -> None:
        """Filter `chunk`, the unmodified `volumes` with shape (volume_count, grid_voxel_count), in place."""
        for volume, values, adds_input in zip(chunk, synthesised, self.temporal_filter.adds_input[volumes]):
            if adds_input:
                volume[self.voxel_indices] += values
            else:
                volume[self.voxel_indices] = values


def build_temporal_filter(context: RunContext, settings: Settings) -> TemporalFilter | None:
    """Return the filter that `settings` requests, or None if it would remove nothing.

    As inside the mask, concatenated runs are filtered separately, censored volumes are interpolated, and dummy and
    outlier volumes are unchanged.
    """
    if not (settings.high_pass or settings.low_pass):
        return None
    runs = [context.extract_run(volumes) for volumes in context.volume_selection.runs]
    if all(filters.get_band_edges(run, settings) == (1, len(run.is_usable)) for run in runs):
        return None
    run_filters = [build_run_filter(run, settings) for run in runs]
    pad = context.volume_selection.pad_dummy_volumes
    return TemporalFilter(
        pad(build_block_diagonal([run_filter.analysis for run_filter in run_filters])),
        pad(build_block_diagonal([run_filter.synthesis for run_filter in run_filters])),
        pad(np.concatenate([run_filter.adds_input for run_filter in run_filters]), True),
        pad(context.is_usable),
    )


def build_run_filter(context: RunContext, settings: Settings) -> TemporalFilter:
    """Return the filter of one run, without rows for its dummy volumes."""
    band_pass = filters.build_band_pass(context, settings)
    if band_pass.passband is None:
        analysis = band_pass.projectors
        synthesis = -band_pass.time_courses
        interpolate_rows(synthesis, context.is_usable)
        censored = np.array(context.volume_selection.censored, int)
        indicators = np.equal.outer(np.arange(len(context.is_usable)), censored)
        analysis = np.c_[analysis, compute_interpolation_weights(context.is_usable, censored)]
        synthesis = np.c_[synthesis, indicators]
        adds_input = ~indicators.any(1)
    else:
        synthesis = band_pass.passband.basis
        analysis = synthesis - band_pass.projectors @ (band_pass.time_courses.T @ synthesis)
        interpolate_rows(synthesis, context.is_usable)
        adds_input = ~context.volume_selection.is_cleaned
    synthesis[context.volume_selection.outliers] = 0
    return TemporalFilter(analysis.astype(np.float32), synthesis.astype(np.float32), adds_input, context.is_usable)


def compute_interpolation_weights(is_usable: Array, target_volumes: Array) -> Array:
    """Return the weights, (volume_count, target_count), that interpolate `target_volumes` from the usable ones."""
    usable_indices = np.flatnonzero(is_usable)
    positions = np.interp(target_volumes, usable_indices, np.arange(len(usable_indices)))
    weights = np.zeros((len(is_usable), len(target_volumes)))
    weights[usable_indices] = np.maximum(1 - abs(np.arange(len(usable_indices))[:, None] - positions), 0)
    return weights


def filter_voxels(temporal_filter: TemporalFilter, read_volumes: VolumeReader, candidates: Array) -> FilteredVoxels:
    """Compute the coefficients of the voxel indices in `candidates` that are finite and vary in the usable volumes."""
    usable_volumes = np.flatnonzero(temporal_filter.is_usable)
    batches = [usable_volumes[batch] for batch in parallel.split_range(len(usable_volumes), BATCH_VOLUMES)]
    minimum = np.full(len(candidates), np.inf, np.float32)
    maximum = np.full(len(candidates), -np.inf, np.float32)
    for batch in batches:
        values = read_volumes(batch, candidates)
        minimum = np.minimum(minimum, values.min(0))
        maximum = np.maximum(maximum, values.max(0))
        del values
    is_varying = np.isfinite(minimum) & np.isfinite(maximum) & (maximum > minimum)
    voxel_indices = candidates[is_varying]
    offsets = minimum[is_varying] / 2 + maximum[is_varying] / 2
    coefficients = np.zeros((len(voxel_indices), temporal_filter.analysis.shape[1]), np.float32)

    def accumulate_batch(batch: Array) -> None:
        """Add the contribution of the volumes at the indices `batch` to `coefficients`."""
        values = read_volumes(batch, voxel_indices)
        analysis = temporal_filter.analysis[batch]

        def accumulate_block(voxels: slice) -> None:
            """Update the coefficients of `voxels`."""
            coefficients[voxels] += (values[:, voxels] - offsets[voxels]).T @ analysis

        parallel.run_parallel(accumulate_block, parallel.split_range(len(voxel_indices), BLOCK_VOXELS))

    for batch in batches:
        accumulate_batch(batch)
    return FilteredVoxels(temporal_filter, voxel_indices, offsets, coefficients)


def filter_series(temporal_filter: TemporalFilter, series: Array, candidates: Array) -> None:
    """Filter the rows `candidates` of `series`, with shape (voxel_count, volume_count), in place."""
    filtered = filter_voxels(temporal_filter, lambda volumes, voxels: series.T[np.ix_(volumes, voxels)], candidates)
    all_volumes = slice(None)
    filtered.update_volumes(series.T, all_volumes, filtered.synthesise_volumes(all_volumes))
