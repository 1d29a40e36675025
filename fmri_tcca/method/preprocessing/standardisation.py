"""Convert a raw series to the detrended, noise-scaled and despiked series that is decomposed."""

from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array, interpolate_rows, take_rows
from fmri_tcca.method.preprocessing.despiking import VolumeOffsets
from fmri_tcca.method.preprocessing.gaps import Gaps, fill_gaps, find_gaps
from fmri_tcca.method.run_context import RunContext

TREND_RIDGE = 1e-6  # This keeps a trend that is fitted to a few volumes from diverging.
MIN_RELATIVE_NOISE = 1e-4  # Relative to the voxel's range, so that a voxel without noise can be divided by its scale.
BLOCK_VALUES = 2**18
MIN_BLOCK_VOXELS = 256


@dataclass(frozen=True)
class PreprocessedRun:
    """A standardised series, with the terms that restore the original.

    At every usable volume, series = `mean` + `trend_maps @ trend.T` + `scale` × (`scaled` + `spikes`).
    """

    scaled: Array  # (voxel_count, volume_count), interpolated at the unusable volumes
    scale: Array  # (voxel_count,): the noise level, in image units
    trend: Array  # (volume_count, term_count): the run's trend basis
    trend_maps: Array  # (voxel_count, term_count), in image units
    spikes: VolumeOffsets  # The spikes that were subtracted from `scaled`.
    gaps: Gaps  # These are filled in `scaled`.
    mean: Array  # (voxel_count,), in image units
    censored: VolumeOffsets  # The censored volumes minus their interpolated values, in image units.

    def subtract_spikes(self, spikes: VolumeOffsets) -> PreprocessedRun:
        """Subtract `spikes` from `scaled` in place, and return a record that includes them."""
        for volume_index, spike_map in spikes.maps_by_volume.items():
            self.scaled[:, volume_index] -= spike_map
        return replace(self, spikes=spikes)

    def get_centred_series(self, voxels: slice | Array, with_censored: bool = True) -> Array:
        """Return the demeaned series of `voxels`, of shape (voxel_count, volume_count), in image units.

        Censored volumes have their original values if `with_censored`, and are otherwise interpolated.
        """
        series = self.scaled[voxels].copy() if isinstance(voxels, slice) else take_rows(self.scaled, voxels)
        series[:, self.spikes.volumes] += self.spikes.maps[voxels]
        series *= self.scale[voxels, None]
        if with_censored:
            series[:, self.censored.volumes] += self.censored.maps[voxels]
        series += self.trend_maps[voxels] @ self.trend.T.astype(np.float32)
        return series

    def get_original_series(self, rows: Array) -> Array:
        """Return the input series of the voxels at `rows`, with their means and gaps; (row_count, volume_count)."""
        series = self.get_centred_series(rows)
        series += self.mean[rows, None]
        has_gap = np.isin(rows, self.gaps.rows)
        series[has_gap] = self.gaps.original[np.searchsorted(self.gaps.rows, rows[has_gap])]
        series[np.ix_(has_gap, self.censored.volumes)] += self.censored.maps[rows[has_gap]]
        return series

    def compute_interpolated_mean(self, voxel_weights: Array) -> Array:
        """Return the weighted mean of the demeaned, despiked series, with censored volumes interpolated.

        `voxel_weights` has shape (voxel_count,). The result has shape (volume_count,), in image units.
        """
        signal: Array = (voxel_weights * self.scale @ self.scaled).astype(float)
        signal += self.trend @ (voxel_weights @ self.trend_maps)
        return signal

    def get_interpolated_volumes(self, volumes: slice) -> Array:
        """Return `volumes` of the demeaned series, including spikes, with censored volumes interpolated.

        The result has shape (volume_count, voxel_count), in image units.
        """
        values = self.scaled[:, volumes].T.copy()
        for volume_index, spike_map in self.spikes.maps_by_volume.items():
            if volumes.start <= volume_index < volumes.stop:
                values[volume_index - volumes.start] += spike_map
        values *= self.scale
        values += self.trend[volumes].astype(np.float32) @ self.trend_maps.T
        return values


class Standardised(NamedTuple):
    """The terms that `standardise_series` removed from a series. `PreprocessedRun` describes the fields."""

    scale: Array
    trend_maps: Array
    gaps: Gaps
    mean: Array


def estimate_noise_variance(time_courses: Array) -> Array:
    """Return half the mean squared first difference of each column of `time_courses`, whose first axis is time."""
    differences = np.diff(time_courses, axis=0)
    variances: Array = np.einsum("tv,tv->v", differences, differences) / (2 * len(differences))
    return variances


def standardise_series(series: Array, context: RunContext) -> Standardised:
    """Detrend each voxel of `series`, of shape (voxel_count, volume_count), and divide it by its noise level, in place.

    The noise level is the root mean square of the first differences, divided by √2. Unusable volumes are first
    interpolated, and gaps are filled with the trend.
    """
    voxel_count, volume_count = series.shape
    interpolate_rows(series.T, context.is_usable)
    is_shift = np.diff(context.volume_selection.shift_regressors, axis=0).any(1)
    gaps = find_gaps(series, is_shift)
    trend_basis = context.volume_selection.trend_basis
    penalties = np.r_[0, np.full(trend_basis.shape[1] - 1, TREND_RIDGE)]
    fill_gaps(series, gaps, trend_basis, penalties)

    trend = trend_basis.astype(np.float32)
    scale, mean = np.empty((2, voxel_count), np.float32)
    trend_maps = np.empty((voxel_count, trend.shape[1]), np.float32)

    def standardise_block(rows: slice) -> None:
        """Standardise `rows` of `series`, and store their mean, scale and trend coefficients."""
        block = series[rows].T.copy()
        # Subtracting the first volume is exact, so a large mean does not reduce precision.
        mean[rows] = block[0]
        block -= mean[rows]
        # Dividing by a power of two is also exact, and keeps the squares within float32 for any image units.
        exponent = np.frexp(np.maximum(block.max(0), -block.min(0)))[1]
        magnitude = np.exp2(exponent, dtype=np.float32)
        block /= magnitude
        coefficients = trend.T @ block
        block -= trend @ coefficients
        mean[rows] += coefficients[0] * trend[0, 0] * magnitude
        coefficients[0] = 0
        noise_level = np.maximum(np.sqrt(estimate_noise_variance(block)), MIN_RELATIVE_NOISE)
        block /= noise_level
        series[rows] = block.T
        scale[rows] = noise_level * magnitude
        trend_maps[rows] = (coefficients * magnitude).T

    block_size = max(MIN_BLOCK_VOXELS, BLOCK_VALUES // volume_count)
    parallel.run_parallel(standardise_block, parallel.split_range(voxel_count, block_size))
    # Filled values have no noise, so the noise level of a voxel with gaps is underestimated by this factor.
    noise_bias = np.sqrt(1 - gaps.is_missing.mean(1))
    scale[gaps.rows] /= noise_bias
    series[gaps.rows] *= noise_bias[:, None]
    return Standardised(scale, trend_maps, gaps, mean)


def preprocess_run(series: Array, context: RunContext) -> PreprocessedRun:
    """Fill the gaps in `series`, of shape (voxel_count, volume_count), and standardise it without despiking.

    `series` is overwritten and becomes the result's `scaled`, because a run is too large to hold in memory twice.
    """
    censored_indices = np.array(context.volume_selection.censored, int)
    censored_offsets = series[:, censored_indices]
    interpolate_rows(series.T, context.is_usable)
    censored_offsets -= series[:, censored_indices]
    standardised = standardise_series(series, context)
    return PreprocessedRun(
        scaled=series,
        scale=standardised.scale,
        trend=context.volume_selection.trend_basis,
        trend_maps=standardised.trend_maps,
        spikes=VolumeOffsets.create_empty(len(series)),
        gaps=standardised.gaps,
        mean=standardised.mean,
        censored=VolumeOffsets(censored_indices, censored_offsets),
    )
