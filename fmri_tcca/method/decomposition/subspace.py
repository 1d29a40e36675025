"""Compute a run's principal time courses, their maps, and the thermal noise level that they are compared with.

`series` has shape (voxel_count, volume_count) and is in units of each voxel's noise. `is_usable` has shape
(volume_count,).
"""

from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import pca
from fmri_tcca.core.linalg import (
    EPSILON,
    Array,
    MemoryOrder,
    interpolate_rows,
    multiply_matrices,
    normalise_columns,
    orthonormalise_columns,
    project_out,
    sample_indices,
    take_rows,
)
from fmri_tcca.errors import InputError
from fmri_tcca.method import drift
from fmri_tcca.method.tuning import Tuning

NULL_MAP_COUNT = 12  # Their 66 pairs estimate the spread of the null distribution.
MAX_COMPONENT_FRACTION = 0.4  # of the degrees of freedom. The rest are needed to estimate thermal noise.
STOP_BAND_VARIANCE = 0.02  # A filter has removed a dimension with less variance. Thermal noise has about 1.
MAX_DEFAULT_COMPONENTS = 100  # The time for classification grows with the cube of the component count.
MIN_VOXELS_PER_COMPONENT = 8
MIN_THERMAL_POWER = 1e-4  # keeps ratios to thermal noise finite


@dataclass(frozen=True)
class Subspace:
    """Component time courses and their maps, followed by null maps.

    The null time courses are the residuals of a few voxels, so their maps sample the null distribution.
    """

    time_courses: Array  # (volume_count, component_count), interpolated over the unusable volumes
    projectors: Array  # (volume_count, component_count + null_count). `series @ projectors` gives the maps.
    maps: Array  # (voxel_count, component_count + null_count)

    @property
    def component_count(self) -> int:
        """The number of components, without the null maps."""
        return int(self.time_courses.shape[1])

    def estimate_thermal_power(self, rows: Array) -> float:
        """Return the mean square of the null maps at the voxels `rows`, or 1 without null maps."""
        null_maps = self.maps[rows, self.component_count :]
        return max(float(np.mean(null_maps**2)), MIN_THERMAL_POWER) if null_maps.size else 1.0

    def estimate_thermal_scatter(self, rows: Array, patches: list[Array], volume_count: int) -> float:
        """Return the square root of the Marchenko-Pastur edge for a PCA of the voxels `rows`.

        The edge is the largest variance that thermal noise gives a principal component, relative to the mean variance.
        """
        effective_voxel_count = len(rows) / self.estimate_spatial_dependence(patches)
        return float(1 + np.sqrt(volume_count / effective_voxel_count))

    def estimate_spatial_dependence(self, patches: list[Array]) -> float:
        """Return the number of voxels per independent sample, estimated within `patches` (arrays of rows).

        Over n independent samples, the mean squared correlation of unrelated maps is 1 / n.
        """
        first, second = np.triu_indices(self.maps.shape[1] - self.component_count, 1)
        if not len(first):
            return 1.0
        patch_sizes = np.array([len(patch) for patch in patches])
        patch_maps = (take_rows(self.maps[:, self.component_count :], patch) for patch in patches)
        products = np.stack([null_maps.T @ null_maps for null_maps in patch_maps]).astype(float)
        powers = np.einsum("pkk->pk", products) + EPSILON**2
        squared_correlations = products[:, first, second] ** 2 / (powers[:, first] * powers[:, second])
        patch_dependences = patch_sizes * np.mean(squared_correlations, axis=1)
        return max(1.0, float(np.average(patch_dependences, weights=patch_sizes)))


def choose_component_count(voxel_count: int, volume_count: int, tuning: Tuning) -> int:
    """Return the default number of components for denoising.

    It is high so that weak networks become components, which protects them from removal.
    """
    target_count = tuning.base_component_count + tuning.components_per_volume * volume_count
    max_count = min(
        MAX_DEFAULT_COMPONENTS, MAX_COMPONENT_FRACTION * volume_count, voxel_count / MIN_VOXELS_PER_COMPONENT
    )
    return max(2, int(min(target_count, max_count)))


def compute_principal_time_courses(
    series: Array, is_usable: Array, component_count: int, rows: Array | None = None, limit_to_rank: bool = False
) -> tuple[Array, Array]:
    """Return the principal time courses, shape (volume_count, component_count), and the mean square of each map.

    The time courses are orthonormal over the usable volumes. `rows` restricts the PCA to those voxels. `limit_to_rank`
    limits the count to `MAX_COMPONENT_FRACTION` of the effective rank of `series`, which is low after a band-pass.
    """
    rows = np.arange(len(series)) if rows is None else rows
    usable_count = int(is_usable.sum())
    max_count = min(usable_count - drift.TREND_DEGREE - 3, len(rows) - 1)
    if component_count > max_count:
        raise InputError(
            f"`components` must be at most {max_count} for {usable_count} usable volumes and {len(rows)} voxels; "
            f"got {component_count}."
        )
    columns = slice(None) if is_usable.all() else is_usable
    axes, variances = pca.compute_leading_axes(series, component_count, rows=rows, columns=columns)
    if limit_to_rank:
        effective_rank = (variances > STOP_BAND_VARIANCE).sum()
        component_count = max(1, min(component_count, int(MAX_COMPONENT_FRACTION * effective_rank)))
    variances = variances[:component_count]
    time_courses = np.empty((len(is_usable), len(variances)))
    time_courses[is_usable] = axes[:, :component_count]
    interpolate_rows(time_courses, is_usable)
    return time_courses, variances


def fit_subspace(series: Array, is_usable: Array, time_courses: Array, order: MemoryOrder = "C") -> Subspace:
    """Regress `series` on `time_courses` and on null time courses. `order` is the memory order of the maps."""
    usable_mask = is_usable[:, None]
    model_basis = orthonormalise_columns(np.c_[drift.build_trend_basis(len(is_usable)), time_courses] * usable_mask)
    null_rows = sample_indices(len(series), NULL_MAP_COUNT + 1)[1:]
    null_series = normalise_columns(series[null_rows].T.astype(float) * usable_mask)
    null_time_courses = orthonormalise_columns(project_out(null_series, model_basis))
    projectors = np.c_[np.linalg.pinv(time_courses * usable_mask).T, null_time_courses]
    return Subspace(time_courses, projectors, multiply_matrices(series, projectors, order))


def compute_total_power(series: Array, is_usable: Array) -> Array:
    """Return each voxel's sum of squares over the usable volumes, shape (voxel_count,)."""

    def compute_block_power(rows: slice) -> Array:
        """Return the sums of squares of the voxels `rows`."""
        block = series[rows] if is_usable.all() else series[rows][:, is_usable]
        return np.asarray(np.einsum("vt,vt->v", block, block))

    return np.concatenate(list(parallel.map_parallel(compute_block_power, parallel.split_range(len(series)))))
