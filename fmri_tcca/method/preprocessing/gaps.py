"""Detect and fill gaps: invalid values in a voxel's series, such as zero padding from realignment.

Gaps are filled before the fit, so that their errors cannot spread to the voxel's valid volumes.
"""

from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import EPSILON, Array, sample_indices, take_rows
from fmri_tcca.method import drift

# A fraction of both the voxel's intensity and the typical intensity. Activation and motion at an edge stay below it.
OUTLIER_FRACTION = 0.3
OUTLIER_DEVIATIONS = 20  # In units of the voxel's noise. No haemodynamic response changes this much in one volume.
DEMEANED_DEVIATIONS = 10  # In median absolute deviations, which is 6.7 standard deviations of a normal distribution.
ZERO_DEVIATIONS = 5  # A voxel that is this many noise deviations from zero does not reach zero by chance.
MAX_BRIEF_VOLUMES = 2  # A gap up to this length is repaired like a spike; a longer one is unchanged in the output.
SAMPLE_VOXELS = 200  # The sample size for the typical intensity.
BLOCK_VALUES = 2**19
MIN_BLOCK_VOXELS = 128


@dataclass(frozen=True)
class Gaps:
    """The voxels that have gaps."""

    rows: Array  # (voxel_count,) row indices in the run's series, in ascending order
    original: Array  # (voxel_count, volume_count): the series before filling, in image units
    is_missing: Array  # (voxel_count, volume_count)

    @property
    def is_persistent(self) -> Array:
        """A mask of the missing values in gaps that are longer than `MAX_BRIEF_VOLUMES`."""
        window_length = MAX_BRIEF_VOLUMES + 1
        is_window_missing = np.lib.stride_tricks.sliding_window_view(self.is_missing, window_length, axis=1).all(2)
        is_persistent = np.zeros_like(self.is_missing)
        for shift in range(window_length):
            is_persistent[:, shift : shift + is_window_missing.shape[1]] |= is_window_missing
        return is_persistent


def find_gaps(series: Array, is_shift: Array | None = None) -> Gaps:
    """Detect the gaps in `series`, which has shape (voxel_count, volume_count), in image units.

    `is_shift`, of shape (volume_count - 1,), marks the transitions between volumes that are baseline shifts. Those
    are not evidence of a gap.
    """
    volume_count = series.shape[1]
    tested_transitions = slice(None) if is_shift is None or not is_shift.any() else ~is_shift

    def find_candidate_rows(block: slice) -> Array:
        """Return the rows in `block` that pass a fast test, which every voxel with a gap passes."""
        minimum = series[block].min(1)
        maximum = series[block].max(1)
        # Values are halved so that their differences cannot overflow.
        has_wide_range = maximum / 2 - minimum / 2 > OUTLIER_FRACTION / 3 * np.maximum(maximum, -minimum)
        wide_range_rows = np.flatnonzero(has_wide_range) + block.start
        time_courses = take_rows(series, wide_range_rows).T
        differences = abs(np.diff(time_courses / 2, axis=0))
        has_abrupt_change = differences.max(0, initial=0) > OUTLIER_DEVIATIONS / 2 * differences.mean(0)
        has_zeros = (time_courses == 0).sum(0) > MAX_BRIEF_VOLUMES
        candidate_rows: Array = wide_range_rows[has_abrupt_change | has_zeros]
        return candidate_rows

    block_size = max(MIN_BLOCK_VOXELS, BLOCK_VALUES // volume_count)
    blocks = parallel.split_range(len(series), block_size)
    rows = np.concatenate(list(parallel.map_parallel(find_candidate_rows, blocks)))
    typical_intensity = 0.0
    if len(rows):
        typical_intensity = float(np.median(abs(series[sample_indices(len(series), SAMPLE_VOXELS)]).max(1)))

    def screen_candidates(block: slice) -> Array:
        """Return a mask of the missing values of the candidates `rows[block]`."""
        candidate_series = take_rows(series, rows[block]).astype(float, "C")
        return find_missing_values(candidate_series, typical_intensity, tested_transitions)

    block_masks = parallel.map_parallel(screen_candidates, parallel.split_range(len(rows), block_size // 2))
    is_missing = np.concatenate([np.empty((0, volume_count), bool), *block_masks])
    is_fillable = is_missing.any(1) & ((~is_missing).sum(1) > drift.TREND_DEGREE + 1)
    gap_rows = rows[is_fillable]
    return Gaps(gap_rows, take_rows(series, gap_rows).astype(float, "C"), is_missing[is_fillable])


def find_missing_values(series: Array, typical_intensity: float, tested_transitions: Array | slice) -> Array:
    """Return a mask of the outliers and the zero padding in `series`, of shape (voxel_count, volume_count).

    Outliers are marked only in voxels with an abrupt change at one of `tested_transitions`, which indexes the first
    differences. `typical_intensity` is in image units.
    """
    is_nonzero = series != 0
    baseline = compute_masked_median(series, is_nonzero)
    differences = abs(np.diff(series, axis=1))
    noise_level = compute_masked_median(differences, is_nonzero[:, 1:] & is_nonzero[:, :-1]) + EPSILON
    noise_threshold = OUTLIER_DEVIATIONS * noise_level
    intensity_threshold = OUTLIER_FRACTION * np.maximum(abs(baseline), typical_intensity)
    deviations = abs(series - baseline)
    # A demeaned voxel has no intensity, and after a low-pass filter its BOLD peaks can exceed `noise_threshold`.
    median_deviation = compute_masked_median(deviations, is_nonzero)
    demeaned_threshold = np.where(abs(baseline) < median_deviation, DEMEANED_DEVIATIONS * median_deviation, 0)
    is_outlier = deviations > np.maximum(np.maximum(noise_threshold, intensity_threshold), demeaned_threshold)
    has_abrupt_change = differences[:, tested_transitions].max(1, keepdims=True) > noise_threshold
    is_padding = ~is_nonzero & (abs(baseline) > ZERO_DEVIATIONS * noise_level)
    is_missing: Array = (is_outlier & has_abrupt_change) | is_padding
    return is_missing


def compute_masked_median(values: Array, is_included: Array) -> Array:
    """Return each row's upper median of `values` where `is_included`, as a column; infinity for a row with none."""
    sorted_values = np.sort(np.where(is_included, values, np.inf), axis=1)
    return np.take_along_axis(sorted_values, is_included.sum(1, keepdims=True) // 2, axis=1)


def fill_gaps(series: Array, gaps: Gaps, design: Array, penalties: Array) -> None:
    """Overwrite the missing values in `series` with a ridge regression fitted to each voxel's valid values.

    `series` has shape (voxel_count, volume_count), `design` has shape (volume_count, regressor_count), and
    `penalties` has one ridge penalty for each regressor.
    """
    gap_series = take_rows(series, gaps.rows).astype(float, "C")
    cross_products = np.where(gaps.is_missing, 0, gap_series) @ design
    penalised_gram = design.T @ design + np.diag(penalties)
    # Voxels with the same missing volumes share one system of normal equations.
    indices_by_pattern: dict[bytes, list[int]] = {}
    for index, is_missing in enumerate(gaps.is_missing):
        indices_by_pattern.setdefault(is_missing.tobytes(), []).append(index)
    for indices in indices_by_pattern.values():
        missing_volumes = np.flatnonzero(gaps.is_missing[indices[0]])
        missing_design = design[missing_volumes]
        coefficients = np.linalg.solve(penalised_gram - missing_design.T @ missing_design, cross_products[indices].T)
        series[gaps.rows[indices], missing_volumes[:, None]] = missing_design @ coefficients
