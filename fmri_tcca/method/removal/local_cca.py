"""Estimate thermal noise by local CCA: a spatial filter in overlapping patches that is the same at every volume.

A patch is a cube of `CUBE_VOXELS` positions, stored as the row index of the voxel at each position, or -1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.fft import dct

from fmri_tcca import parallel
from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import Array, sample_indices
from fmri_tcca.method import drift

CUBE_SIDE = 5  # This gives 125 voxels, which is fewer than the volume count of most runs.
CUBE_VOXELS = CUBE_SIDE**3
TILING_OFFSETS = ((0, 0, 0), (2, 2, 3), (3, 4, 2))  # The tilings are staggered so that their faces do not coincide.
# A voxel's weight is halved for each face of the cube that it lies on, since it has fewer neighbours in the patch.
POSITION_WEIGHTS = 0.5 ** (abs(spatial.build_cube_offsets(CUBE_SIDE)) == CUBE_SIDE // 2).sum(1)
BAND_SPLIT_PERIOD_S = 7.0  # BOLD signal has little power at shorter periods.
MAX_LOW_BAND_FRACTION = 0.7  # A fraction of the frequencies, so that a long TR still leaves a high-frequency band.
NOISE_COSINES = 64  # These give a voxel's noise level to within about 10%.
MIN_NOISE_STD = 1e-4  # This prevents division by zero in a voxel without noise.
POOLED_PATCHES = 200  # This gives 100 or more samples for each position in the cube.
# The weight of the pooled covariance in a patch's low-frequency covariance. It lets the spatially smooth variates
# that are typical of BOLD signal pass in every patch.
POOLED_WEIGHT = 0.75
NOISE_QUANTILE = 0.25  # The variate at this quantile of a patch's eigenvalues is assumed to contain only noise.
BATCH_VALUES = 2**17  # The number of values of the series that are read at a time.
RIDGE = 0.02  # This keeps the noise covariance of a smoothed run invertible.
WIENER_EXPONENT = 0.15  # With an exponent near 0, a variate above the null bound passes almost unattenuated.

# Takes row indices, and returns their demeaned series, of shape (voxel_count, volume_count).
type SeriesReader = Callable[[Array], Array]


def find_patches(positions: Array, offset: tuple[int, ...]) -> Array:
    """Tile the voxels with cubes, and return the patches, of shape (patch_count, `CUBE_VOXELS`).

    `positions` are grid coordinates, of shape (voxel_count, 3). `offset` shifts the tiling, in voxels. Every voxel is
    in exactly one patch.
    """
    origin = positions.min(0) - offset
    cube_coordinates = (positions - origin) // CUBE_SIDE
    is_occupied = np.zeros(cube_coordinates.max(0) + 1, bool)
    is_occupied[tuple(cube_coordinates.T)] = True
    centres = origin + CUBE_SIDE * np.argwhere(is_occupied) + CUBE_SIDE // 2
    return spatial.find_offset_rows(positions, centres, spatial.build_cube_offsets(CUBE_SIDE))


class FrequencyBands(NamedTuple):
    """The series of a set of voxels, and their cosine amplitudes in two frequency bands."""

    series: Array  # (voxel_count, volume_count)
    noise_std: Array  # (voxel_count, 1): the standard deviation of thermal noise
    low_band: Array  # (voxel_count, cosine_count), in units of `noise_std`
    high_band: Array  # The same for a sample of the high-frequency cosines.

    @classmethod
    def from_series(cls, series: Array, tr_s: float) -> FrequencyBands:
        """Split `series`, of shape (voxel_count, volume_count), at `BAND_SPLIT_PERIOD_S`."""
        volume_count = series.shape[1]
        max_split_index = int(MAX_LOW_BAND_FRACTION * volume_count)
        split_index = min(drift.count_slow_cosines(volume_count, tr_s, BAND_SPLIT_PERIOD_S), max_split_index)
        amplitudes = dct(series, norm="ortho")
        high_band = amplitudes[:, split_index + sample_indices(volume_count - split_index, NOISE_COSINES)]
        noise_std = np.maximum(np.sqrt(np.mean(high_band**2, axis=1, keepdims=True)), np.float32(MIN_NOISE_STD))
        return cls(series, noise_std, amplitudes[:, 1:split_index] / noise_std, high_band / noise_std)

    def take_rows(self, rows: slice) -> FrequencyBands:
        """Return the bands of the voxels at `rows`."""
        return FrequencyBands(*(field[rows] for field in self))


def iterate_patch_bands(
    patches: Array, read_series: SeriesReader, tr_s: float
) -> Iterator[tuple[Array, FrequencyBands]]:
    """Yield each of `patches` with the frequency bands of its voxels.

    All patches are read and transformed together, because one patch is too small to process efficiently.
    """
    bands = FrequencyBands.from_series(read_series(patches[patches >= 0]), tr_s)
    start = 0
    for patch in patches:
        stop = start + int((patch >= 0).sum())
        yield patch, bands.take_rows(slice(start, stop))
        start = stop


def split_patches(patches: Array, volume_count: int) -> list[Array]:
    """Split `patches` into batches whose series have about `BATCH_VALUES` values."""
    batch_size = max(BATCH_VALUES // (CUBE_VOXELS * volume_count), 1)
    return [patches[indices] for indices in parallel.split_range(len(patches), batch_size)]


def compute_pooled_covariances(patches: Array, read_series: SeriesReader, volume_count: int, tr_s: float) -> Array:
    """Return the low-band and high-band covariances between the cube's positions, pooled over the fullest patches.

    The result has shape (2, `CUBE_VOXELS`, `CUBE_VOXELS`).
    """
    voxel_counts = (patches >= 0).sum(1)
    fullest_patches = patches[voxel_counts >= np.median(voxel_counts)]
    sampled_patches = fullest_patches[sample_indices(len(fullest_patches), POOLED_PATCHES)]

    def sum_covariances(batch: Array) -> Array:
        """Return both covariances, summed over the patches in `batch`."""
        covariances = np.zeros((2, CUBE_VOXELS, CUBE_VOXELS))
        for patch, bands in iterate_patch_bands(batch, read_series, tr_s):
            for covariance, band in zip(covariances, (bands.low_band, bands.high_band)):
                covariance[np.ix_(patch >= 0, patch >= 0)] += band @ band.T / band.shape[1]
        return covariances

    root_counts = np.sqrt(np.maximum((sampled_patches >= 0).sum(0), 1))
    covariance_sums = sum(parallel.map_parallel(sum_covariances, split_patches(sampled_patches, volume_count)))
    return np.asarray(covariance_sums / np.outer(root_counts, root_counts))


@dataclass(frozen=True)
class Whitening:
    """The transform that whitens thermal noise in a patch. Each field has shape (voxel_count, voxel_count)."""

    cholesky_factor: Array  # The factor of the noise covariance.
    whitening_matrix: Array  # The inverse of `cholesky_factor`.
    pooled_covariance: Array  # The pooled low-band covariance after whitening.

    @classmethod
    def from_covariances(cls, low_covariance: Array, high_covariance: Array, is_present: Array) -> Whitening:
        """Build the transform from the pooled covariances, for the positions of the cube where `is_present`."""
        submatrix = np.ix_(is_present, is_present)
        cholesky_factor = np.linalg.cholesky(high_covariance[submatrix] + RIDGE * np.eye(is_present.sum()))
        whitening_matrix = np.linalg.inv(cholesky_factor)
        pooled_covariance = whitening_matrix @ low_covariance[submatrix] @ whitening_matrix.T
        return cls(cholesky_factor, whitening_matrix, pooled_covariance)


def estimate_patch_signal(bands: FrequencyBands, whitening: Whitening) -> Array:
    """Reconstruct a patch's series from the canonical variates whose power exceeds the null bound.

    The result has the shape and units of `bands.series`.
    """
    whitened = whitening.whitening_matrix.astype(np.float32) @ bands.low_band
    voxel_count, cosine_count = whitened.shape
    local_weight = 1 - POOLED_WEIGHT
    covariance = POOLED_WEIGHT * whitening.pooled_covariance + local_weight / cosine_count * (whitened @ whitened.T)
    power_ratios, variates = np.linalg.eigh(covariance)
    null_bound = POOLED_WEIGHT + local_weight * (1 + np.sqrt(voxel_count / cosine_count)) ** 2
    # Real noise is stronger in the low band than in the high band.
    null_bound *= max(1, power_ratios[int(NOISE_QUANTILE * len(power_ratios))])
    is_signal = power_ratios > null_bound
    signal_variates = variates[:, is_signal]
    gains = (1 - null_bound / power_ratios[is_signal]) ** WIENER_EXPONENT
    unmixing_matrix = signal_variates.T @ whitening.whitening_matrix / bands.noise_std.T
    time_courses = unmixing_matrix.astype(np.float32) @ bands.series
    maps = bands.noise_std * (whitening.cholesky_factor @ signal_variates) * gains
    return np.asarray(maps.astype(np.float32) @ time_courses)


def estimate_thermal_noise(
    read_series: SeriesReader, volume_count: int, positions: Array, tr_s: float
) -> tuple[Array, Array]:
    """Return the thermal noise, of shape (voxel_count, volume_count) in float16, and each voxel's standard deviation.

    `positions` are grid coordinates, of shape (voxel_count, 3). Each patch solves the generalised eigenproblem of its
    low-band covariance against the high-band covariance. The latter is pooled over patches, and so also describes
    noise that interpolation has correlated. A voxel's noise is the weighted mean of its residuals in its patches.
    """
    tilings = [find_patches(positions, offset) for offset in TILING_OFFSETS]
    patches = np.concatenate(tilings)
    low_covariance, high_covariance = compute_pooled_covariances(patches, read_series, volume_count, tr_s)
    full_cube_whitening = Whitening.from_covariances(low_covariance, high_covariance, np.ones(CUBE_VOXELS, bool))
    total_weights = np.bincount(patches[patches >= 0], POSITION_WEIGHTS[np.nonzero(patches >= 0)[1]])
    noise = np.zeros((len(positions), volume_count), np.float16)
    noise_std = np.empty(len(positions), np.float32)

    def accumulate_noise(batch: Array) -> None:
        """Add the weighted residual of each patch in `batch` to `noise`, and store its voxels' `noise_std`."""
        for patch, bands in iterate_patch_bands(batch, read_series, tr_s):
            is_present = patch >= 0
            rows = patch[is_present]
            whitening = full_cube_whitening
            if not is_present.all():
                whitening = Whitening.from_covariances(low_covariance, high_covariance, is_present)
            weights = (POSITION_WEIGHTS[is_present] / total_weights[rows]).astype(np.float32)
            noise[rows] += weights[:, None] * (bands.series - estimate_patch_signal(bands, whitening))
            noise_std[rows] = bands.noise_std[:, 0]

    # The patches of one tiling are disjoint, so threads can update them concurrently.
    for tiling in tilings:
        parallel.run_parallel(accumulate_noise, split_patches(tiling, volume_count))
    return noise, noise_std
