"""Detect baseline shifts: persistent steps in most voxels, caused by head movement or by concatenation of runs.

The two causes can be confused, so a misclassification in either direction must be harmless.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, sample_indices
from fmri_tcca.method.classification.temporal_metrics import MAX_STEP_TR_S
from fmri_tcca.method.preprocessing import screening
from fmri_tcca.parameters import MIN_VOLUMES

# In units of the median voxel's noise. After realignment, severe abrupt motion leaves a persistent step of 2.5.
STEP_DEVIATIONS = 4
WINDOW_VOLUMES = 14  # The baseline is estimated from this many volumes on each side of a step.
MIN_SEGMENT_VOLUMES = 5  # A shorter segment is a spike or an outlier.
# The fraction of the change that the movement model must explain. A translation of up to 1.5 voxels gives 0.8 or
# more, and two real runs give about 0.6.
MIN_MOVEMENT_FIT = 0.7
# The median signed step over the median absolute step. A movement brightens as many voxels as it dims.
ONE_SIGNED_RATIO = 0.5
ABRUPT_FRACTION = 0.7  # A step is abrupt if more than this fraction of it occurs in one volume.
FIT_VOXELS = 5000  # This gives hundreds of voxels for each term of the movement model.
MIN_HEAD_VOXELS = 10 * MIN_VOLUMES


class BaselineShift(NamedTuple):
    """A persistent step in most voxels."""

    volume: int  # The index of the first volume at the new baseline.
    indices_before: Array  # The indices of a few volumes on each side of the step.
    indices_after: Array
    is_one_signed: bool  # Whether most voxels change in the same direction.


def find_baseline_shifts(sample: Array, tr_s: float) -> list[BaselineShift]:
    """Return the baseline shifts in `sample`, of shape (voxel_count, volume_count), in temporal order."""
    non_blank_indices = np.flatnonzero(~screening.find_blank_volumes(sample))
    if not len(sample) or len(non_blank_indices) < MIN_VOLUMES:
        return []
    series = sample[:, non_blank_indices]
    noise_level = np.median(abs(np.diff(series, axis=1)), axis=1, keepdims=True)
    series = series / (noise_level + EPSILON)
    median_differences = np.median(abs(np.diff(series, axis=1)), axis=0)
    is_candidate = np.r_[0, median_differences] > STEP_DEVIATIONS

    shifts = []
    segment_start = 0
    for index in np.flatnonzero(is_candidate).tolist():
        if min(index - segment_start, len(non_blank_indices) - index) < MIN_SEGMENT_VOLUMES:
            continue
        window_before = slice(max(index - WINDOW_VOLUMES, segment_start), index)
        window_after = slice(index, index + WINDOW_VOLUMES)
        baseline_before = np.median(series[:, window_before], axis=1, keepdims=True)
        baseline_after = np.median(series[:, window_after], axis=1, keepdims=True)
        step_size = np.median(abs(baseline_after - baseline_before))
        if step_size > STEP_DEVIATIONS:
            segment_start = index + find_shift_onset(
                series[:, window_after], is_candidate[window_after], baseline_before, baseline_after
            )
            is_one_signed = bool(abs(np.median(baseline_after - baseline_before)) > ONE_SIGNED_RATIO * step_size)
            onset_change = np.median(abs(series[:, segment_start] - series[:, segment_start - 1]))
            is_abrupt = tr_s <= MAX_STEP_TR_S and onset_change > ABRUPT_FRACTION * step_size
            # A gradual, one-signed change could be haemodynamic.
            if is_abrupt or not is_one_signed:
                shift = BaselineShift(
                    volume=int(non_blank_indices[segment_start]),
                    indices_before=non_blank_indices[window_before][-MIN_SEGMENT_VOLUMES:],
                    indices_after=non_blank_indices[segment_start : segment_start + MIN_SEGMENT_VOLUMES],
                    is_one_signed=is_one_signed,
                )
                shifts.append(shift)
    return shifts


def find_shift_onset(series: Array, is_candidate: Array, baseline_before: Array, baseline_after: Array) -> int:
    """Return the index of the candidate volume from which `series` is at the new baseline.

    `series` has shape (voxel_count, volume_count), in units of each voxel's noise, and the baselines have shape
    (voxel_count, 1). `is_candidate` is a mask of the volumes. The first candidate need not be the onset, because
    abrupt motion can precede the shift. A volume that is brighter than both baselines is a dummy volume of a new run.
    """
    step = baseline_after - baseline_before
    is_past_midpoint = np.median((series - baseline_before) * np.sign(step), axis=0) > np.median(abs(step)) / 2
    is_dummy = np.median(series - np.maximum(baseline_before, baseline_after), axis=0) > STEP_DEVIATIONS
    votes = (is_past_midpoint | is_dummy) - 0.5
    remaining_votes = np.cumsum(votes[::-1])[::-1]
    return int(np.argmax(np.where(is_candidate, remaining_votes, -np.inf)))


def is_movement(image_before: Array, image_after: Array) -> bool:
    """Return whether two 3D images differ by a translation, a rotation and possibly blurring from resampling."""
    mean_image = (image_before + image_after) / 2
    axes = [axis for axis in range(3) if mean_image.shape[axis] > 2]
    head_threshold = np.quantile(mean_image, 0.98) / 3
    head_coordinates = np.argwhere((mean_image > head_threshold) & (image_before > 0) & (image_after > 0))
    if len(axes) < 2 or len(head_coordinates) < MIN_HEAD_VOXELS:
        return False
    coordinates = head_coordinates[sample_indices(len(head_coordinates), FIT_VOXELS)]
    grid_index = tuple(coordinates.T)
    affine_basis = np.c_[np.ones(len(coordinates)), coordinates - coordinates.mean(0)]
    displacement_terms = [np.gradient(mean_image, axis=axis)[grid_index][:, None] * affine_basis for axis in axes]
    blur_terms = [
        (np.roll(mean_image, 1, axis) + np.roll(mean_image, -1, axis) - 2 * mean_image)[grid_index] for axis in axes
    ]
    design = np.column_stack([*displacement_terms, *blur_terms])
    difference = (image_after - image_before)[grid_index]
    residual = difference - design @ np.linalg.lstsq(design, difference)[0]
    return bool(residual @ residual < (1 - MIN_MOVEMENT_FIT) * (difference @ difference))


def find_run_starts_and_shifts(
    sample: Array, tr_s: float, known_starts: Sequence[int] | None, compute_median_image: Callable[[Array], Array]
) -> tuple[list[int], list[int]]:
    """Return the volume indices at which later runs start, and those of the baseline shifts to remove.

    `sample` has shape (voxel_count, volume_count). Run starts are detected only if `known_starts` is None. A run
    start that could also be a movement is in both lists. `compute_median_image` takes volume indices, and returns
    their 3D median image.
    """
    volume_count = sample.shape[1]
    run_starts = list(known_starts or ())
    removed_shifts = []
    for shift in find_baseline_shifts(sample, tr_s):
        if any(abs(shift.volume - start) < MIN_SEGMENT_VOLUMES for start in known_starts or ()):
            continue
        preceding_count = shift.volume - max(run_starts, default=0)
        remaining_count = volume_count - shift.volume
        window_length = screening.get_dummy_window_length(remaining_count, tr_s)
        initial_series = sample[:, shift.volume : shift.volume + window_length]
        has_dummies = screening.count_dummies(initial_series.T, tr_s) > 0
        is_possible_start = known_starts is None and min(preceding_count, remaining_count) >= MIN_VOLUMES
        is_certain_start = is_possible_start and has_dummies
        if not is_certain_start and is_movement(
            compute_median_image(shift.indices_before), compute_median_image(shift.indices_after)
        ):
            removed_shifts.append(shift.volume)
        elif is_possible_start:
            run_starts.append(shift.volume)
            if not (has_dummies or shift.is_one_signed):
                removed_shifts.append(shift.volume)
    return run_starts, removed_shifts
