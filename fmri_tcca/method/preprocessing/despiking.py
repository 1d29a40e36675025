"""Detect spikes and dropouts, which are local intensity changes that last one or two volumes."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import (
    EPSILON,
    Array,
    apply_ramp,
    average_in_blocks,
    count_cached_rows,
    normalise_columns,
    take_rows,
)
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import Ramp, Tuning

SAMPLE_VOXELS = 8000  # This is enough for most slices to reach `MIN_SLICE_VOXELS`.
MIN_SLICE_VOXELS = 30  # A slice with fewer sampled voxels is not tested.
SMOOTHNESS_VOXELS = 200  # The sample size for the median correlation between neighbours.
# The correlation of neighbours' noise is 0.2 to 0.45 in realigned runs, and 0.6 to 0.75 after resampling to a template.
SMOOTHED_CORRELATION = 0.8
ENERGY_FLOOR_VOXELS = 500  # The sample size for `estimate_energy_floor`.
# The ratio of the energy to half the mean squared first difference is 0.9 for white noise, and 0.8 to 0.95 in
# unfiltered runs. It falls below this value if a low-pass filter retains less than a third of the frequencies.
MIN_ENERGY_RATIO = 0.5
MAX_PEAK_RATIO = 1.5  # The ratio of a haemodynamic response's peak to the rise of its flanks and tail.
MAX_SPIKES = 200  # Each spike needs the memory of one map.


@dataclass(frozen=True)
class VolumeOffsets:
    """Values that are added to single volumes, such as spikes."""

    volumes: Array  # (offset_count,) volume indices
    maps: Array  # (voxel_count, offset_count). Spikes are in units of each voxel's noise, and 0 in unaffected voxels.

    @classmethod
    def create_empty(cls, voxel_count: int) -> VolumeOffsets:
        """Return a record without offsets for `voxel_count` voxels."""
        return cls(np.empty(0, int), np.empty((voxel_count, 0), np.float32))

    @property
    def maps_by_volume(self) -> dict[int, Array]:
        """The map of each offset, of shape (voxel_count,), by volume index."""
        return dict(zip(self.volumes.tolist(), self.maps.T))


def compute_middle_neighbours(time_courses: Array, volume_indices: Array) -> tuple[Array, Array]:
    """Return the lower and the upper middle value of the four volumes around each of `volume_indices`.

    `time_courses` has shape (volume_count, voxel_count), and is reflected at its ends.
    """
    padded_indices = np.pad(np.arange(len(time_courses)), 2, "reflect")
    first, second, third, fourth = (time_courses[padded_indices[volume_indices + shift]] for shift in (0, 1, 3, 4))
    larger_minimum = np.maximum(np.minimum(first, second), np.minimum(third, fourth))
    smaller_maximum = np.minimum(np.maximum(first, second), np.maximum(third, fourth))
    return np.minimum(larger_minimum, smaller_maximum), np.maximum(larger_minimum, smaller_maximum)


def compute_median_deviations(time_courses: Array) -> Array:
    """Return `time_courses`, of shape (volume_count, voxel_count), minus its running median over five volumes."""
    lower, upper = compute_middle_neighbours(time_courses, np.arange(len(time_courses)))
    deviations: Array = time_courses - np.clip(time_courses, lower, upper)
    return deviations


def estimate_energy_floor(scaled: Array, context: RunContext) -> float:
    """Return the lower bound on the median energy of a low-pass filtered run, or 0 for any other run.

    `scaled` has shape (voxel_count, volume_count). A filtered series equals its running median wherever it is
    monotonic, so its median energy is near 0, and BOLD peaks exceed it many times. The bound is therefore derived
    from the first differences. Both statistics are medians over the usable volumes, so spikes do not affect them.
    """
    time_courses = take_rows(scaled, context.layout.sample_brain_rows(ENERGY_FLOOR_VOXELS)).T
    energy = np.mean(compute_median_deviations(time_courses) ** 2, axis=1)[context.is_usable]
    difference_energy = np.mean(np.diff(time_courses, axis=0) ** 2, axis=1)[context.is_usable[1:]] / 2
    energy_floor = MIN_ENERGY_RATIO * float(np.median(difference_energy))
    return energy_floor if np.median(energy) < energy_floor else 0.0


def score_volumes_by_slice(scaled: Array, context: RunContext, energy_floor: float) -> tuple[Array, float]:
    """Return each volume's spike score, and the brain's median energy over the usable volumes.

    `scaled` has shape (voxel_count, volume_count). Energy is the mean squared deviation from the running median. The
    score is the highest ratio of a slice's energy to that slice's median energy, and is 0 at unusable volumes. Slices
    are taken along every axis. Without a grid, they are blocks of consecutive rows. No median energy is below
    `energy_floor`.
    """
    layout = context.layout
    rows = layout.sample_brain_rows(SAMPLE_VOXELS)
    indices_by_axis = (
        [np.arange(len(rows)) // (4 * MIN_SLICE_VOXELS)] if layout.positions is None else layout.positions[rows].T
    )
    slice_masks = [
        slice_indices[:, None] == np.flatnonzero(np.bincount(slice_indices) >= MIN_SLICE_VOXELS)
        for slice_indices in indices_by_axis
    ]
    # The first column is the whole sample.
    is_member = np.column_stack([np.ones(len(rows), bool), *slice_masks])

    def sum_block_energy(block: slice) -> Array:
        """Return the energy of `rows[block]` summed within each slice, of shape (volume_count, slice_count)."""
        energy = compute_median_deviations(take_rows(scaled, rows[block]).T) ** 2
        return np.asarray(energy @ is_member[block].astype(np.float32))

    slice_energy = average_in_blocks(sum_block_energy, len(rows), count_cached_rows(2 * scaled.shape[1]))
    # `slice_energy` is a sum over the slice divided by the sample size, so the floor is scaled in the same way.
    slice_floors = energy_floor * is_member.mean(0, dtype=np.float32)
    median_energy = np.maximum(np.median(slice_energy[context.is_usable], axis=0), slice_floors) + EPSILON
    return (slice_energy / median_energy).max(1) * context.is_usable, float(median_energy[0])


def find_spikes(
    scaled: Array, context: RunContext, tuning: Tuning, volume_indices: Array | None = None
) -> VolumeOffsets:
    """Estimate the spikes at `volume_indices`, or at the volumes where they are detected if that is None.

    `scaled` has shape (voxel_count, volume_count), in units of each voxel's noise.
    """
    if tuning.spike_thresholds is None or (volume_indices is not None and not len(volume_indices)):
        return VolumeOffsets.create_empty(len(scaled))
    # At a long TR, and at the ends of the run, a haemodynamic response resembles a spike.
    tr_factor = max(1, context.response_tr_s / tuning.spike_tr_s) ** 2
    lower_threshold, upper_threshold = np.multiply(tuning.spike_thresholds, tr_factor)
    energy_floor = estimate_energy_floor(scaled, context)
    scores, median_energy = score_volumes_by_slice(scaled, context, energy_floor)
    end_factors = np.ones(len(scores))
    end_factors[[0, 1, -2, -1]] = tuning.spike_boundary_factor
    scores /= end_factors
    if volume_indices is None:
        max_count = min(len(scores) // 3, MAX_SPIKES)
        candidates = np.argsort(-scores, kind="stable")[:max_count]
        volume_indices = np.sort(candidates[scores[candidates] > lower_threshold])

    neighbour_table = context.layout.grid_neighbours
    if neighbour_table is None:
        neighbour_table = spatial.build_chain_neighbours(context.layout.voxel_count)
    is_low_pass_filtered = energy_floor > 0
    is_smoothed = (
        is_low_pass_filtered or measure_noise_smoothness(scaled, context, neighbour_table) > SMOOTHED_CORRELATION
    )

    def estimate_volume_spike(volume_index: int) -> tuple[Array, Array]:
        """Return the result of `estimate_spike` with the thresholds for `volume_index`."""
        thresholds = (
            lower_threshold * median_energy * end_factors[volume_index],
            upper_threshold * median_energy * end_factors[volume_index],
        )
        return estimate_spike(scaled.T, volume_index, neighbour_table, thresholds, is_smoothed)

    maps = np.zeros((len(volume_indices), len(scaled)), np.float32)
    for spike_map, (rows, amplitudes) in zip(maps, parallel.map_parallel(estimate_volume_spike, volume_indices)):
        spike_map[rows] = amplitudes
    return VolumeOffsets(volume_indices, maps.T)


def measure_noise_smoothness(scaled: Array, context: RunContext, neighbour_table: Array) -> float:
    """Return the median correlation between the first differences of adjacent voxels in `neighbour_table`."""
    rows = context.layout.sample_brain_rows(SMOOTHNESS_VOXELS)
    rows = rows[neighbour_table[rows, 0] >= 0]
    differences = normalise_columns(np.diff(take_rows(scaled, rows)).T)
    neighbour_differences = normalise_columns(np.diff(take_rows(scaled, neighbour_table[rows, 0])).T)
    correlations = (differences * neighbour_differences).sum(0)
    return float(np.median(correlations)) if len(rows) else 0.0


def estimate_spike(
    time_courses: Array, volume_index: int, neighbour_table: Array, thresholds: Ramp, is_smoothed: bool
) -> tuple[Array, Array]:
    """Return the indices of the voxels that a spike at `volume_index` may affect, and its amplitude in each.

    `time_courses` has shape (volume_count, voxel_count). `thresholds` apply to the squared deviation from the running
    median, averaged over each voxel's neighbourhood. `is_smoothed` is True after spatial or temporal smoothing.
    """
    (lower,), (upper,) = compute_middle_neighbours(time_courses, np.array([volume_index]))
    values = time_courses[volume_index]
    energy = (values - np.clip(values, lower, upper)) ** 2
    if 0 < volume_index < len(time_courses) - 1:
        # A brief haemodynamic response also deviates from the median, but deviates less from the adjacent volumes.
        peak = values - (time_courses[volume_index - 1] + time_courses[volume_index + 1]) / 2
        if is_smoothed:
            # Smoothing leaves so little noise that even the curvature of a response exceeds the thresholds.
            peak = np.maximum(abs(peak) - estimate_response_peak(time_courses, volume_index, np.sign(peak)), 0)
        energy = np.minimum(energy, peak**2)
    candidates = np.flatnonzero(energy > thresholds[0] / 4)
    local_energy = spatial.smooth_maps(energy[:, None], neighbour_table, candidates)[:, 0]
    deviations = (values - (lower + upper) / 2)[candidates]
    return candidates, deviations * apply_ramp(local_energy, thresholds)


def estimate_response_peak(time_courses: Array, volume_index: int, direction: Array) -> Array:
    """Return how far a haemodynamic response could peak above the volumes adjacent to `volume_index`.

    `time_courses` has shape (volume_count, voxel_count). `direction` is the sign of each voxel's peak; it and the
    result have shape (voxel_count,). A response also raises the volumes on both of its flanks, or two volumes in its
    tail; a spike does neither.
    """
    indices = np.clip(volume_index + np.array([-2, -1, 1, 2]), 0, len(time_courses) - 1)
    earlier, previous, following, later = time_courses[indices] * direction
    flank_rise = np.minimum(previous - earlier, following - later)
    tail_rise = np.minimum(following, later) - earlier
    return np.asarray(MAX_PEAK_RATIO * (np.maximum(flank_rise, 0) + np.maximum(tail_rise, 0)))
