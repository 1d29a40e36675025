"""Classify a run's volumes: dummy volumes, outliers, starts of concatenated runs and baseline shifts."""

from collections.abc import Callable, Sequence
from copy import replace
from itertools import pairwise

import numpy as np

from fmri_tcca.core.linalg import Array, sample_indices
from fmri_tcca.method.preprocessing import screening
from fmri_tcca.method.preprocessing.baseline_shifts import find_run_starts_and_shifts
from fmri_tcca.method.volumes import VolumeSelection

INITIAL_SAMPLE_VOXELS = 4000  # of the whole grid, so that about a thousand are in the head


def select_initial_sample(canonical_order: Array, volume_count: int, tr_s: float) -> tuple[Array, Array]:
    """Return the file indices of the volumes and of the voxels from which dummy volumes are detected.

    `canonical_order` has the shape of the grid in RAS orientation, and holds each voxel's index in a flat volume.
    """
    coordinates = np.unravel_index(sample_indices(canonical_order.size, INITIAL_SAMPLE_VOXELS), canonical_order.shape)
    return np.arange(screening.get_dummy_window_length(volume_count, tr_s)), canonical_order[coordinates]


def exclude_dummy_volumes(
    initial_volumes: Array, volume_count: int, tr_s: float, dummy_count: int | None
) -> VolumeSelection:
    """Return the steady-state volumes of a file with `volume_count` volumes, all marked as usable.

    If `dummy_count` is None, it is detected from `initial_volumes`, of shape (volume_count, voxel_count).
    """
    if dummy_count is None:
        dummy_count = screening.count_dummies(initial_volumes, tr_s)
    return VolumeSelection.from_dummy_count(dummy_count, volume_count)


def classify_volumes(
    sample: Array,
    volume_selection: VolumeSelection,
    tr_s: float,
    run_starts: Sequence[int] | None,
    read_images: Callable[[Array], Array],
) -> VolumeSelection:
    """Return `volume_selection` with its outliers, starts of concatenated runs and baseline shifts.

    `sample` has shape (voxel_count, volume_count), without the dummy volumes. `run_starts` are file indices, or None to
    detect them. `read_images` takes file indices, and returns those volumes in RAS orientation, stacked on the first
    axis. It is called only around a baseline shift, so that the whole grid need not be in memory.
    """

    def compute_median_image(volume_indices: Array) -> Array:
        """Return the 3D median image of the steady-state volumes at `volume_indices`."""
        images = np.nan_to_num(read_images(volume_selection.to_file_indices(volume_indices)), posinf=0, neginf=0)
        median_image: Array = np.median(images.astype(float), axis=0)
        return np.atleast_3d(median_image)

    known_starts = None if run_starts is None else sorted(set(volume_selection.from_file_indices(run_starts)) - {0})
    later_run_starts, baseline_shifts = find_run_starts_and_shifts(sample, tr_s, known_starts, compute_median_image)
    is_usable = screening.find_inlier_volumes(sample, [*later_run_starts, *baseline_shifts])
    # Each concatenated run can start with dummy volumes of its own, which are treated as outliers.
    for start, stop in pairwise([*later_run_starts, len(is_usable)]):
        initial_series = sample[:, start : start + screening.get_dummy_window_length(stop - start, tr_s)]
        dummy_count = screening.count_dummies(initial_series.T, tr_s)
        is_usable[start : start + dummy_count] = False
    return replace(volume_selection, is_usable=is_usable, run_starts=later_run_starts, baseline_shifts=baseline_shifts)
