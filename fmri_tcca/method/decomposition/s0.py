"""Decompose S0, the part of a multi-echo run that does not depend on echo time and so holds no BOLD signal."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array, multiply_matrices, take_rows
from fmri_tcca.method.decomposition import subspace
from fmri_tcca.method.preprocessing import despiking
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun, standardise_series
from fmri_tcca.method.run_context import SAMPLE_VOXEL_COUNT, RunContext, VoxelLayout, encode_positions
from fmri_tcca.method.tuning import Tuning

CUBE_SIDE = 3  # voxels. Averaging a cube raises a smooth artefact's amplitude fivefold relative to thermal noise.
SAMPLE_VALUES = 2**24  # the most values that are copied. A long run needs fewer voxels, as each is more informative.
MAX_S0_FRACTION = 0.5  # of the components. The rest are reserved for networks, which protects them from removal.
MAX_RELATIVE_NOISE = 3  # times the median. Where a later echo has little signal, the extrapolation to S0 is unreliable.


@dataclass(frozen=True)
class S0Components:
    """The principal time courses of S0 that exceed thermal noise, and the data from which to compute maps."""

    time_courses: Array  # (volume_count, s0_count), orthonormal over the usable volumes
    series: Array  # (voxel_count, volume_count): S0 in units of its noise
    rows: Array  # (sample_size,): the sampled brain voxels
    noise_ratios: Array  # (sample_size,): the noise of S0 over that of the run; 0 where S0 is unreliable

    def compute_maps(self, projectors: Array) -> Array:
        """Return the maps of `projectors` in S0, in units of the run's noise; shape (sample_size, map_count)."""
        return np.asarray(multiply_matrices(self.series, projectors)[self.rows] * self.noise_ratios[:, None])


def decompose_s0(
    preprocessed: PreprocessedRun, context: RunContext, component_count: int, tuning: Tuning
) -> S0Components | None:
    """Return the principal components of S0, or None for a single-echo run.

    `component_count` is the run's total. `context.s0` is standardised and despiked in place.
    """
    if context.s0 is None:
        return None
    noise_std = standardise_series(context.s0, context).scale
    spike_maps = despiking.find_spikes(context.s0, context, tuning, preprocessed.spikes.volumes).maps_by_volume
    for volume, spike_map in spike_maps.items():
        context.s0[:, volume] -= spike_map
    del spike_maps  # This lowers the peak memory of the decomposition below.

    pca_rows = context.layout.sample_brain_rows(min(SAMPLE_VOXEL_COUNT, SAMPLE_VALUES // len(context.is_usable)))
    voxel_series = take_rows(context.s0, pca_rows)
    cube_series = sum_cubes(context.s0, context.layout)
    # With this weight, the thermal noise of both sets of rows spreads the eigenvalues equally.
    cube_series *= (len(voxel_series) / len(cube_series)) ** 0.25
    max_count = max(int(MAX_S0_FRACTION * component_count), 1)
    time_courses = find_significant_time_courses(np.r_[voxel_series, cube_series], context.is_usable, max_count)

    rows = context.layout.sample_brain_rows()
    noise_ratios = noise_std[rows] / preprocessed.scale[rows]
    is_reliable = noise_ratios < MAX_RELATIVE_NOISE * np.median(noise_ratios)
    return S0Components(time_courses, context.s0, rows, np.where(is_reliable, noise_ratios, 0))


def sum_cubes(series: Array, layout: VoxelLayout) -> Array:
    """Sum the brain's `series` in cubes of `CUBE_SIDE` voxels, each scaled to the thermal noise of one voxel.

    `series` has shape (voxel_count, volume_count), and the result (cube_count, volume_count).
    """
    assert layout.positions is not None
    rows = np.flatnonzero(layout.is_brain)
    cube_keys = encode_positions(layout.positions[rows] // CUBE_SIDE)
    _, cube_indices, voxel_counts = np.unique(cube_keys, return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(cube_indices, volume[rows]) for volume in series.T])
    return np.asarray(sums / np.sqrt(voxel_counts)[:, None], np.float32)


def find_significant_time_courses(series: Array, is_usable: Array, max_count: int) -> Array:
    """Return up to `max_count` principal time courses of `series` whose variance exceeds the Marchenko-Pastur edge."""
    time_courses, variances = subspace.compute_principal_time_courses(series, is_usable, max_count)
    fitted_subspace = subspace.fit_subspace(series, is_usable, time_courses)
    rows = np.arange(len(series))
    thermal_scatter = fitted_subspace.estimate_thermal_scatter(rows, [rows], int(is_usable.sum()))
    thermal_ceiling = fitted_subspace.estimate_thermal_power(rows) * thermal_scatter**2
    return time_courses[:, variances > thermal_ceiling]


def prepend_s0_time_courses(time_courses: Array, variances: Array, s0: S0Components | None, is_usable: Array) -> Array:
    """Return the time courses of `s0`, followed by the principal components of what they leave of `time_courses`.

    `time_courses` has shape (volume_count, component_count), and `variances` (component_count,). The result has the
    shape of `time_courses`, and is orthonormal over the usable volumes.
    """
    if s0 is None:
        return time_courses
    coefficients = s0.time_courses[is_usable].T @ time_courses[is_usable]
    residuals = (time_courses - s0.time_courses @ coefficients) * np.sqrt(variances)
    _, singular_values, right_vectors = np.linalg.svd(residuals[is_usable], full_matrices=False)
    remaining_count = max(time_courses.shape[1] - s0.time_courses.shape[1], 0)
    remaining_time_courses = residuals @ right_vectors[:remaining_count].T / singular_values[:remaining_count]
    return np.column_stack([s0.time_courses, remaining_time_courses])
