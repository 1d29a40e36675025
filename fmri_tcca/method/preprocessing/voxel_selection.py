"""Compute voxel statistics, select the voxels to fit, and sample the regions outside the brain."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array, count_cached_rows, sample_indices, subsample_keys
from fmri_tcca.method.run_context import encode_positions

EARLY_VOLUMES = 30  # See `select_early_volumes`.
STATISTICS_VOLUMES = 12  # This is enough to distinguish the head from the background.
RANGE_DEVIATIONS = 3.26  # The expected range of `STATISTICS_VOLUMES` standard normal values.
INTENSITY_SAMPLE_VOXELS = 5000  # The sample size for each volume's total intensity.
REGION_VOXEL_BOUNDS = (2000, 5000)
REGION_VALUES = 3_000_000  # In a long run each voxel is more informative, and needs more memory.
BLOCK_VOXELS = 8192


@dataclass(frozen=True)
class VoxelStatistics:
    """Temporal statistics from a few volumes, each of shape (voxel_count,), in image units."""

    mean: Array
    std: Array
    is_finite: Array  # False for a voxel without finite statistics, whose `mean` and `std` are 0.


def select_early_volumes(volume_count: int) -> Array:
    """Return the indices of the volumes for the initial statistics.

    They are near the start, so that reading can begin while the file is still being decompressed.
    """
    return sample_indices(min(volume_count, EARLY_VOLUMES), STATISTICS_VOLUMES)


def select_late_volumes(volume_count: int) -> Array:
    """Return the indices of a few volumes that are spaced over the whole run, counting back from its end."""
    return volume_count - 1 - sample_indices(volume_count, STATISTICS_VOLUMES // 2)


def merge_statistics(early: VoxelStatistics, late: VoxelStatistics) -> VoxelStatistics | None:
    """Return `early` with the values of `late` in the bright voxels that vary only there, or None if there are none.

    If no voxel varies in `early`, the dim voxels are replaced too.
    """
    is_varying = late.std > 0
    if not is_varying.any():
        return None
    is_bright = abs(late.mean) > abs(late.mean[is_varying]).mean()
    is_replaced = (early.std == 0) & early.is_finite & is_varying & (is_bright | ~early.std.any())
    if not is_replaced.any():
        return None
    mean = np.where(is_replaced, late.mean, early.mean)
    std = np.where(is_replaced, late.std, early.std)
    return VoxelStatistics(mean, std, early.is_finite)


def compute_voxel_statistics(sample: Array) -> VoxelStatistics:
    """Estimate each voxel's mean and standard deviation from `sample`, of shape (volume_count, voxel_count).

    Volumes whose total intensity is not within a factor of 2 of the median are ignored, as are zeros.
    """
    volume_count, voxel_count = sample.shape
    subsample = sample[:, sample_indices(voxel_count, INTENSITY_SAMPLE_VOXELS)]
    intensities = abs(np.nan_to_num(subsample, posinf=0, neginf=0)).sum(1, float)
    median_intensity = np.median(intensities[intensities > 0]) if intensities.any() else 0
    is_typical = (intensities / 2 <= median_intensity) & (median_intensity <= 2 * intensities)
    included_volumes = is_typical if is_typical.any() and not is_typical.all() else slice(None)
    mean, std = np.empty((2, voxel_count), np.float32)

    def compute_block_statistics(voxels: slice) -> None:
        """Store the mean and the standard deviation of `voxels`."""
        block = sample[included_volumes, voxels]
        with np.errstate(invalid="ignore", over="ignore"):
            is_finite_value = np.isfinite(block)
            is_valid = is_finite_value & (block != 0)  # Zeros are padding.
            valid_sums = np.where(is_valid, block, 0).sum(0)
            valid_counts = np.maximum(is_valid.sum(0, np.float32), 1)
            mean[voxels] = np.where(is_finite_value.any(0), valid_sums / valid_counts, np.nan)
            std[voxels] = np.ptp(np.where(is_valid, block, mean[voxels]), axis=0) / RANGE_DEVIATIONS

    parallel.run_parallel(compute_block_statistics, parallel.split_range(voxel_count, count_cached_rows(volume_count)))
    is_finite = np.isfinite(mean) & np.isfinite(std)
    return VoxelStatistics(np.where(is_finite, mean, 0), np.where(is_finite, std, 0), is_finite)


def count_omitted_voxels(statistics: VoxelStatistics, is_inside: Array) -> int:
    """Count the voxels that the automatic mask `is_inside` omits only because they are constant or non-finite."""
    is_bright = statistics.mean > np.median(abs(statistics.mean[is_inside])) / 2
    is_invalid = ~statistics.is_finite | (is_bright & (statistics.std == 0))
    return int((is_invalid & ~is_inside).sum())


def get_region_sample_size(volume_count: int) -> int:
    """Return the number of voxels to sample from each of the scalp and the background."""
    return int(np.clip(REGION_VALUES // volume_count, *REGION_VOXEL_BOUNDS))


def sample_region(region_mask: Array, volume_count: int) -> Array:
    """Return the grid coordinates, of shape (voxel_count, 3), of a sample of the voxels in the 3D `region_mask`."""
    positions = np.argwhere(region_mask)
    sample: Array = positions[subsample_keys(encode_positions(positions), get_region_sample_size(volume_count))]
    return sample


def find_varying_voxels(series: Array, is_usable: Array) -> Array:
    """Return a mask of the voxels that are finite and not constant over the volumes where `is_usable`.

    `series` has shape (voxel_count, volume_count).
    """

    def check_block(rows: slice) -> Array:
        """Return the mask for `rows`."""
        block = series[rows] if is_usable.all() else series[rows][:, is_usable]
        minimum = block.min(1, initial=np.inf)
        maximum = block.max(1, initial=-np.inf)
        is_varying: Array = np.isfinite(minimum) & np.isfinite(maximum) & (maximum > minimum)
        return is_varying

    block_masks = parallel.map_parallel(check_block, parallel.split_range(len(series), BLOCK_VOXELS))
    return np.concatenate([np.empty(0, bool), *block_masks])


def count_intermittent_voxels(series: Array, is_usable: Array) -> int:
    """Count the voxels that are non-finite in some, but not all, of the volumes where `is_usable`.

    `series` has shape (voxel_count, volume_count).
    """
    is_finite = np.isfinite(series)[:, is_usable]
    return int((is_finite.any(1) & ~is_finite.all(1)).sum())


def compact_series(series: Array, is_retained: Array) -> Array:
    """Return `series[is_retained]` in the memory of `series`, which is overwritten.

    `series` has shape (voxel_count, volume_count), in Fortran order.
    """
    if is_retained.all():
        return series
    retained_count = int(is_retained.sum())
    volume_count = series.shape[1]
    compacted = series.T.reshape(-1)[: retained_count * volume_count].reshape(volume_count, retained_count)
    for volume_index in range(volume_count):
        compacted[volume_index] = series[:, volume_index][is_retained]
    return compacted.T
