"""Unmix groups of components, using their maps at a sample of brain voxels.

Map weights are a matrix with one column for each new component, whose maps are `maps @ weights`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fmri_tcca.core import cca, spatial
from fmri_tcca.core.linalg import Array, compute_cross_moment, multiply_matrices
from fmri_tcca.method.decomposition.subspace import Subspace
from fmri_tcca.method.lags import ResponseLags
from fmri_tcca.method.run_context import VoxelLayout

SAMPLE_VOXELS = 10_000  # a hundred or more for each component
ROTATION_ITERATIONS = 24  # Almost all of its components are retained in any rotation, so it need not converge.
NEIGHBOUR_COUNT = 6  # on a voxel grid


@dataclass(frozen=True)
class ComponentSample:
    """Component time courses, and their maps at a sample of brain voxels."""

    time_courses: Array  # (volume_count, component_count)
    rows: Array  # (sample_size,): the indices of the sampled voxels
    maps: Array  # (sample_size, component_count)
    neighbour_means: Array  # `maps` averaged over each voxel's neighbours; equal to `maps` without a neighbour table

    @classmethod
    def from_subspace(cls, subspace: Subspace, layout: VoxelLayout) -> ComponentSample:
        """Sample the components of `subspace` at about `SAMPLE_VOXELS` brain voxels."""
        rows = layout.sample_brain_rows(SAMPLE_VOXELS)
        neighbour_table = rows[:, None] if layout.neighbours is None else layout.neighbours[rows]
        neighbour_means = spatial.average_neighbours(subspace.maps, neighbour_table)
        return cls(
            subspace.time_courses,
            rows,
            subspace.maps[rows, : subspace.component_count],
            neighbour_means[:, : subspace.component_count],
        )

    def mix_components(self, weights: Array) -> ComponentSample:
        """Return the same data as components with the maps `maps @ weights`, rescaled to unit-norm time courses."""
        time_courses = self.time_courses @ np.linalg.pinv(weights).T
        norms = np.linalg.norm(time_courses, axis=0)
        scaled_weights = weights * norms
        return ComponentSample(
            time_courses / norms,
            self.rows,
            multiply_matrices(self.maps, scaled_weights),
            multiply_matrices(self.neighbour_means, scaled_weights),
        )

    def with_time_courses(self, time_courses: Array) -> ComponentSample:
        """Return the same data as components with these `time_courses`, which must span the same space."""
        return self.mix_components(solve_map_weights(self.time_courses, time_courses))


def solve_map_weights(old_time_courses: Array, new_time_courses: Array) -> Array:
    """Return the weights that transform the maps of `old_time_courses` into those of `new_time_courses`."""
    weights: Array = (np.linalg.pinv(new_time_courses) @ old_time_courses).T
    return weights


def fit_spatial_cca(sample: ComponentSample, component_indices: Array | slice = slice(None)) -> Array:
    """Return the map weights that maximise each map's correlation with its neighbours' mean, smoothest first."""
    maps = sample.maps[:, component_indices]
    covariance = compute_cross_moment(maps, maps)
    neighbour_covariance = compute_cross_moment(maps, sample.neighbour_means[:, component_indices])
    return cca.solve_symmetric_cca(covariance, neighbour_covariance)[1]


def unmix_by_autocorrelation(sample: ComponentSample, component_indices: Array, lags: ResponseLags) -> Array:
    """Return the map weights that maximise the autocorrelation of the time courses at `lags` (temporal CCA)."""
    return np.linalg.pinv(lags.fit_cca(sample.time_courses[:, component_indices])).T


def unmix_by_skewness(sample: ComponentSample, component_indices: Array) -> Array:
    """Return the map weights that make the maps clustered and mostly of one sign, as those of networks are."""
    whitening_matrix = fit_spatial_cca(sample, component_indices)
    smoothed_maps = sample.maps[:, component_indices] + NEIGHBOUR_COUNT * sample.neighbour_means[:, component_indices]
    smoothed_maps /= NEIGHBOUR_COUNT + 1
    weights: Array = whitening_matrix @ fit_skewness_rotation(multiply_matrices(smoothed_maps, whitening_matrix))
    return weights


def unmix_components(
    sample: ComponentSample, artefact_groups: Sequence[Array], network_indices: Array, method: str, lags: ResponseLags
) -> ComponentSample:
    """Unmix the components within each of `artefact_groups` and within `network_indices`, by `method`.

    Networks all have similar autocorrelations, so the temporal method unmixes them by the skewness of their maps.
    """
    unmix_artefacts = fit_spatial_cca if method == "spatial" else partial(unmix_by_autocorrelation, lags=lags)
    unmix_networks = fit_spatial_cca if method == "spatial" else unmix_by_skewness
    groups = [*((indices, unmix_artefacts) for indices in artefact_groups), (network_indices, unmix_networks)]
    weights = np.eye(sample.time_courses.shape[1])
    for indices, unmix_group in groups:
        if not len(indices):
            continue
        group_weights = unmix_group(sample, indices)
        if group_weights.shape[1] == len(indices):  # A rank-deficient group is left unchanged.
            weights[np.ix_(indices, indices)] = group_weights
    return sample.mix_components(weights)


def fit_skewness_rotation(maps: Array) -> Array:
    """Return the rotation that maximises the sum of cubes of the positive values of `maps @ rotation`."""
    rotation: Array = np.diag(cca.compute_skewness_signs(maps)).astype(np.float32)
    for _ in range(ROTATION_ITERATIONS):
        gradient = maps @ rotation
        np.maximum(gradient, 0, out=gradient)
        np.square(gradient, out=gradient)
        left_vectors, _, right_vectors = np.linalg.svd(maps.T @ gradient)
        rotation = left_vectors @ right_vectors
    return rotation
