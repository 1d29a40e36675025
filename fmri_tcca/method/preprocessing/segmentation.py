"""Segment the mean image into head, brain, scalp and background."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array, sample_indices
from fmri_tcca.core.morphology import close_mask, dilate_mask, erode_mask
from fmri_tcca.method.tuning import Tuning

SAMPLE_VOXELS = 20_000  # This is enough for an intensity histogram.
BRIGHT_QUANTILE = 0.98  # A robust maximum.
BACKGROUND_CONTRAST = 4  # The background is darker than the head by far more than this factor, and no tissue is.
UNITS_PER_HEAD = 40  # This makes one unit of length about 3 mm in a human, and proportionally less in an animal.
# A fraction of the brain's median standard deviation. A voxel that varies less has no thermal noise, and contains
# only brain signal that was spread by smoothing.
MIN_RELATIVE_STD = 0.05
MIN_UNMASKED_FRACTION = 0.6  # At least this fraction of the voxels around the brain vary, unless the run was masked.


@dataclass(frozen=True)
class Segmentation:
    """The mean image and the tissue masks, as 3D arrays in RAS orientation."""

    mean: Array
    brain: Array
    scalp: Array  # Empty in a masked run.
    background: Array  # Empty in a masked run.
    dropout: Array  # The brain with its concavities closed, which includes the dim voxels with signal dropout.


def find_foreground(mean: Array, std: Array) -> Array:
    """Return a mask of the voxels that vary and are not background, from their temporal `mean` and `std`.

    Otsu's threshold is computed on logarithms, so that coil bias has little effect on it. If the two classes differ
    by less than `BACKGROUND_CONTRAST`, as after skull-stripping or z-scoring, there is no background.
    """
    is_foreground: Array = std > 0
    if not is_foreground.any():
        return is_foreground
    intensity = mean if has_baseline(mean, std) else std
    sorted_values = np.sort(intensity[is_foreground])
    sorted_values = sorted_values[sample_indices(len(sorted_values), SAMPLE_VOXELS)].astype(float)
    sorted_values = np.maximum(sorted_values, np.quantile(sorted_values, BRIGHT_QUANTILE) / 100)
    log_values = np.log(sorted_values)
    lower_counts = np.arange(1, len(sorted_values))
    upper_counts = len(sorted_values) - lower_counts
    lower_means = log_values.cumsum()[:-1] / lower_counts
    # This is the difference between the upper and the lower class mean at each possible threshold.
    log_contrasts = (log_values.mean() - lower_means) * len(log_values) / upper_counts
    if len(log_contrasts):
        threshold_index = np.argmax(lower_counts * upper_counts * log_contrasts**2)
        if log_contrasts[threshold_index] > np.log(BACKGROUND_CONTRAST):
            is_foreground &= intensity > sorted_values[threshold_index]
    return is_foreground


def has_baseline(mean: Array, std: Array) -> bool:
    """Return whether the voxels' temporal `mean` is large relative to their `std`; it is not in a demeaned run."""
    is_varying = std > 0
    indices = sample_indices(int(is_varying.sum()), SAMPLE_VOXELS)
    high_mean = np.quantile(mean[is_varying][indices], BRIGHT_QUANTILE)
    high_std = np.quantile(std[is_varying][indices], BRIGHT_QUANTILE)
    return bool(high_mean > 2 * high_std)


def segment_head(mean: Array, std: Array, is_head: Array, voxel_sizes_mm: Array, tuning: Tuning) -> Segmentation | None:
    """Segment the head, or return None if `is_head` is empty or the run was demeaned.

    `mean`, `std` and `is_head` are 3D arrays in RAS orientation. The brain is the morphological opening of the bright
    part of the head. The scalp and the background start two units of length (see `UNITS_PER_HEAD`) from it, so that
    they contain no activation from the brain's surface.
    """
    if not is_head.any() or not has_baseline(mean, std):
        return None
    unit_mm = np.cbrt(is_head.sum() * voxel_sizes_mm.prod()) / UNITS_PER_HEAD

    def to_radii(unit_count: float) -> list[int]:
        """Convert a length of `unit_count` units to a number of voxels along each axis."""
        return [max(1, round(unit_count * unit_mm / size_mm)) for size_mm in voxel_sizes_mm]

    is_interior = erode_mask(is_head, to_radii(4))
    brain_intensity = np.median(mean[is_interior if is_interior.any() else is_head])
    is_bright = is_head & (mean > tuning.brain_brightness * brain_intensity)
    is_opened = dilate_mask(erode_mask(is_bright, to_radii(3)), to_radii(4)) & is_bright
    is_brain = erode_mask(dilate_mask(is_opened, to_radii(3)), to_radii(3))

    is_near_brain = dilate_mask(is_brain, to_radii(2))
    is_shell = dilate_mask(is_near_brain, to_radii(4)) & ~dilate_mask(is_near_brain, to_radii(1.5))
    is_outside = (std > 0) & ~is_near_brain
    if not is_brain.any() or is_masked_run(std[is_shell], std[is_brain]):
        # In a masked run, the dim voxels also belong to the brain.
        is_outside[:] = False

    background_means = mean[(std > 0) & ~is_head]
    has_signal = is_head
    if len(background_means):
        has_signal = mean > 2 * np.median(background_means[sample_indices(len(background_means), SAMPLE_VOXELS)])
    is_dropout = close_mask(is_brain, to_radii(12)) & has_signal & (std > 0)
    is_outside &= ~is_dropout

    is_tissue = mean > tuning.tissue_brightness * brain_intensity
    is_scalp = is_outside & is_tissue
    is_background = is_outside & ~dilate_mask(is_tissue, to_radii(1))
    return Segmentation(mean, is_brain, is_scalp, is_background, is_dropout)


def is_masked_run(shell_std: Array, brain_std: Array) -> bool:
    """Return whether the run was masked, even if it was smoothed afterwards.

    `shell_std` and `brain_std` are the temporal standard deviations of the voxels around the brain and in it.
    """
    varying_count = np.sum(shell_std > MIN_RELATIVE_STD * np.median(brain_std))
    return bool(varying_count < MIN_UNMASKED_FRACTION * len(shell_std))


def compute_gradient(mean: Array, positions: Array) -> Array:
    """Return the gradient of the 3D image `mean` at the grid coordinates `positions`, in image units per voxel.

    `positions` and the result have shape (voxel_count, 3).
    """
    gradient = np.zeros(positions.shape, np.float32)
    last_indices = np.array(mean.shape) - 1
    for axis in np.flatnonzero(last_indices):
        offset = np.eye(3, dtype=int)[axis]
        next_positions = np.minimum(positions + offset, last_indices)
        previous_positions = np.maximum(positions - offset, 0)
        distances = (next_positions - previous_positions)[:, axis]
        gradient[:, axis] = (mean[tuple(next_positions.T)] - mean[tuple(previous_positions.T)]) / distances
    return gradient
