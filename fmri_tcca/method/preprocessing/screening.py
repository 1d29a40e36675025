"""Detect dummy, outlier and non-finite volumes, and series that are not BOLD magnitude images."""

import math
from itertools import pairwise

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, interpolate_rows, sample_indices

SAMPLE_VOXELS = 500  # These defects affect most voxels, so a small sample is sufficient.
MAD_TO_STD = 1.4826  # The standard deviation of a normal distribution over its median absolute deviation.
MIN_DUMMY_WINDOW_VOLUMES = 75
MIN_DUMMY_WINDOW_S = 45
DUMMY_EXCESS = 0.015  # A fraction of the steady-state intensity.
MAX_RESPONSE = 0.08  # A fraction of the intensity. A gas challenge changes the whole brain by less.
SETTLING_S = 6  # Excess magnetisation more than halves in this time, even in CSF.
OUTLIER_DEVIATIONS = 15  # A multiple of the median deviation. A spike, which can be repaired, stays below it.
OUTLIER_QUANTILE = 0.7  # A quantile over voxels, so that a few missing slices do not make a volume an outlier.
MAX_INTERLEAVED = 8  # fMRI sequences have fewer echoes than this.
MIN_CYCLES = 5  # Interleaving is reported only if its period repeats this many times.
LABELLING_CONTRAST = 0.0005  # A fraction of the intensity. ASL has 0.003 or more.
ECHO_CONTRAST = 0.05  # A fraction of the intensity. Echoes differ by more, and BOLD signal cannot alternate as much.
SPARSE_TR_S = 6.5  # From this TR on, a task can alternate from volume to volume.
MIN_NON_FINITE_FRACTION = 0.02  # About one slice. Below this fraction the voxels are excluded, not the volume.
MIN_GLOBAL_SPIKE = 0.01  # A fraction of the intensity. BOLD signal changes the median voxel less in a single volume.
PHASE_LIMITS = (np.pi, 2 * np.pi, 2048, 4096)  # The largest absolute values of the usual phase encodings.
MAX_STABLE_DEVIATION = 0.02  # A stable phase has a lower median absolute deviation, as a fraction of the range.
MIN_WRAPPING_DEVIATION = 0.15  # A phase that wraps around has a higher one.


def estimate_robust_std(values: Array) -> float:
    """Estimate the standard deviation of `values` from their median absolute deviation."""
    return MAD_TO_STD * float(np.median(abs(values - np.median(values))))


def get_dummy_window_length(volume_count: int, tr_s: float) -> int:
    """Return the number of initial volumes that `count_dummies` requires.

    Up to a third of them can be dummy volumes: 25 volumes or 15 s, whichever is longer.
    """
    return min(volume_count, max(MIN_DUMMY_WINDOW_VOLUMES, round(MIN_DUMMY_WINDOW_S / tr_s)))


def count_dummies(initial_volumes: Array, tr_s: float) -> int:
    """Count the leading volumes that are significantly brighter than the steady state.

    `initial_volumes` has shape (volume_count, voxel_count). A persistent excess below `MAX_RESPONSE` is treated as a
    haemodynamic response, such as to a gas challenge. Only the volumes that exceed that response are then counted.
    """
    values = np.nan_to_num(initial_volumes, posinf=0, neginf=0).astype(float)
    steady_values = values[len(values) // 3 :]
    steady_values = steady_values[steady_values.any(1)]
    if not len(steady_values):
        return 0
    baseline = np.median(steady_values, axis=0)
    noise_level = np.median(abs(steady_values - baseline), axis=0)
    is_tissue = baseline > np.maximum(np.quantile(baseline, 0.98) / 3, 5 * noise_level)
    if not is_tissue.any():
        return 0

    intensities = np.median(values[:, is_tissue] / baseline[is_tissue], axis=1)
    steady_intensities = np.median(steady_values[:, is_tissue] / baseline[is_tissue], axis=1)
    excess = intensities[: len(intensities) // 3 + 1] - np.median(steady_intensities)
    threshold = max(5 * estimate_robust_std(steady_intensities), DUMMY_EXCESS)
    bright_count = int(np.argmin(excess > threshold))
    settling_count = max(math.ceil(SETTLING_S / tr_s), 4)
    for earlier_excess, settled_excess in zip(excess, excess[settling_count:bright_count]):
        if earlier_excess < MAX_RESPONSE and settled_excess > earlier_excess / 2:
            return int(np.argmin(excess > settled_excess + DUMMY_EXCESS))
    return bright_count


def sample_finite_voxels(series: Array) -> Array:
    """Return a sample of the rows of `series`, of shape (voxel_count, volume_count), with finite values only.

    The volumes that `find_non_finite_volumes` selects are set to zero in the sample.
    """
    sample = series[sample_indices(len(series), SAMPLE_VOXELS)].astype(float)
    sample[:, find_non_finite_volumes(sample)] = 0
    finite_sample: Array = sample[np.isfinite(sample).all(1)]
    return finite_sample


def find_non_finite_volumes(sample: Array) -> Array:
    """Return the indices of the volumes to exclude for their NaN or infinite values.

    `sample` has shape (voxel_count, volume_count). Each such value excludes either its voxel or its volume. Volumes
    are excluded in descending order of their non-finite count, up to the number that maximises the size of the
    remaining matrix.
    """
    is_missing = ~np.isfinite(sample)
    is_missing = is_missing[~is_missing.all(1)]
    if not is_missing.any():
        return np.empty(0, int)
    missing_fractions = is_missing.mean(0)
    order = np.argsort(-missing_fractions, kind="stable")
    excluded_counts = np.arange((missing_fractions >= MIN_NON_FINITE_FRACTION).sum() + 1)
    # A voxel is complete once the excluded volumes include the last in `order` that it lacks.
    required_counts = (is_missing[:, order] * np.arange(1, len(order) + 1)).max(1)
    complete_voxel_counts = np.searchsorted(np.sort(required_counts), excluded_counts, "right")
    return order[: np.argmax(complete_voxel_counts * (len(order) - excluded_counts))]


def find_blank_volumes(sample: Array) -> Array:
    """Return a mask of the volumes in which all voxels are equal; `sample` has shape (voxel_count, volume_count)."""
    is_blank: Array = np.ptp(sample, axis=0) == 0 if len(sample) else np.zeros(sample.shape[1], bool)
    # If every volume is uniform, the image has no spatial contrast, and no volume is missing.
    return np.zeros_like(is_blank) if is_blank.all() else is_blank


def find_outliers(sample: Array) -> Array:
    """Return a mask of the blank and outlier volumes in one run's `sample`, of shape (voxel_count, volume_count).

    An outlier deviates from the median image far more than the other volumes, and by more than `MAX_RESPONSE`.
    """
    is_blank = find_blank_volumes(sample)
    if not len(sample):
        return is_blank
    baseline = np.median(sample[:, ~is_blank], axis=1, keepdims=True)
    deviations = abs(sample - baseline)
    median_deviations = np.median(deviations[:, ~is_blank], axis=1, keepdims=True)
    noise_level = np.maximum(median_deviations, np.median(median_deviations) + EPSILON)
    scores = np.quantile(deviations / noise_level, OUTLIER_QUANTILE, axis=0)
    fractional_changes = np.quantile(deviations / (abs(baseline) + EPSILON), OUTLIER_QUANTILE, axis=0)
    is_extreme = scores > OUTLIER_DEVIATIONS * np.median(scores[~is_blank])
    is_outlier: Array = is_blank | ((fractional_changes > MAX_RESPONSE) & is_extreme)
    return is_outlier


def find_inlier_volumes(sample: Array, segment_starts: list[int]) -> Array:
    """Return a mask of the volumes that are neither blank nor outliers in their segment.

    `sample` has shape (voxel_count, volume_count), and is split at the volume indices in `segment_starts`.
    """
    boundaries = sorted({0, *segment_starts, sample.shape[1]})
    return ~np.concatenate([find_outliers(sample[:, start:stop]) for start, stop in pairwise(boundaries)])


def find_global_spikes(fractional_changes: Array) -> Array:
    """Return a mask of the volumes at which the median voxel deviates from its baseline for one or two volumes.

    `fractional_changes` has shape (voxel_count, volume_count), as fractions of each voxel's mean.
    """
    global_change = np.median(fractional_changes, axis=0)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(global_change, 2, "reflect"), 5)
    deviations = abs(global_change - np.median(windows, axis=1))
    threshold = max(MIN_GLOBAL_SPIKE, 5 * estimate_robust_std(np.diff(global_change)))
    return np.asarray(deviations > threshold)


def detect_interleaving(sample: Array, is_usable: Array, tr_s: float, may_be_asl: bool) -> int | None:
    """Return the number of interleaved series, such as echoes or ASL label and control images, or None.

    `sample` has shape (voxel_count, volume_count). The lower threshold for ASL applies only if `may_be_asl`, because
    a ventilator can cause the same alternation in BOLD signal.
    """
    if not len(sample):
        return None
    global_signal = np.median(sample - np.median(sample, axis=1, keepdims=True), axis=0)
    interpolate_rows(global_signal, is_usable)
    intensity = abs(np.median(sample))
    differences = np.diff(global_signal)
    for period in range(2, MAX_INTERLEAVED + 1):
        cycle_count = len(differences) // period
        cycles = differences[: cycle_count * period].reshape(-1, period)
        median_cycle = np.median(cycles, axis=0)
        peak_index = np.argmax(abs(median_cycle))
        peak_differences = cycles[:, peak_index]
        same_sign_fraction = np.mean(peak_differences * median_cycle[peak_index] > 0)
        is_consistent = same_sign_fraction > max(0.85, 1 - cycle_count / 200)
        min_contrast = LABELLING_CONTRAST if may_be_asl and period == 2 and tr_s < SPARSE_TR_S else ECHO_CONTRAST
        threshold = max(min_contrast * intensity, estimate_robust_std(peak_differences))
        if is_consistent and abs(median_cycle[peak_index]) > threshold and cycle_count >= MIN_CYCLES:
            return period
    return None


def is_phase_image(initial_volumes: Array) -> bool:
    """Return whether `initial_volumes`, of shape (volume_count, voxel_count), are distributed like phase angles.

    A phase image spans the range of an angle. Some of its voxels are stable, and it also has voxels that wrap around
    or are stable at a negative value.
    """
    values = np.nan_to_num(initial_volumes, posinf=0, neginf=0).astype(float)
    values = values[:, np.ptp(values, axis=0) > 0]
    if not values.size or not np.isclose(abs(values).max(), PHASE_LIMITS, rtol=0.03).any():
        return False
    value_range = np.ptp(values)
    baseline = np.median(values, axis=0)
    relative_deviations = np.median(abs(values - baseline), axis=0) / value_range
    is_stable = relative_deviations < MAX_STABLE_DEVIATION
    is_negative = is_stable & (baseline < -0.1 * value_range)
    is_wrapping = relative_deviations > MIN_WRAPPING_DEVIATION
    return bool(is_stable.mean() > 0.05 and (is_negative.mean() > 0.02 or is_wrapping.mean() > 0.05))
