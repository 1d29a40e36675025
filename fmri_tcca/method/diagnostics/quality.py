"""Standard quality metrics: DVARS, framewise displacement and the fraction of variance removed.

Throughout, a series has shape (voxel_count, volume_count).
"""

from collections.abc import Callable

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, average_in_blocks

HEAD_RADIUS_MM = 50  # Power's convention
BLOCK_VOXEL_COUNT = 256  # bounds the memory that one block of a long run needs
NORMAL_QUARTILE_RANGE = 1.349  # the interquartile range of a normal distribution, in standard deviations
DVARS_MEDIAN_INTENSITY = 1000  # fMRIPrep scales the image to this median
DVARS_VOXEL_COUNT = 4000  # estimates DVARS to about 1%
MAX_DVARS_VALUE_COUNT = 2**22  # 16 MiB in float32


def count_dvars_voxels(volume_count: int) -> int:
    """Return the size of the sample of voxels from which fMRIPrep's DVARS is estimated."""
    return min(DVARS_VOXEL_COUNT, MAX_DVARS_VALUE_COUNT // volume_count)


def compute_dvars(series: Array, scale: Array | None = None) -> Array:
    """Return the root mean square over voxels of the temporal difference, with shape (volume_count - 1,).

    `scale` has shape (voxel_count,), and multiplies each voxel's series.
    """
    differences = np.diff(series, axis=1)
    voxel_weights = np.ones(len(series)) if scale is None else scale**2
    dvars: Array = np.sqrt(np.einsum("v,vt,vt->t", voxel_weights, differences, differences) / len(series))
    return dvars


def compute_dvars_in_blocks(rows: Array, get_series: Callable[[Array], Array]) -> Array:
    """Return `compute_dvars` of the voxels at `rows`, calling `get_series` on one block of rows at a time."""

    def sum_squared_differences(block: slice) -> Array:
        """Return the squared temporal differences, summed over the voxels at `rows[block]`."""
        series = get_series(rows[block])
        return np.asarray(len(series) * compute_dvars(series) ** 2)

    return np.asarray(np.sqrt(average_in_blocks(sum_squared_differences, len(rows), BLOCK_VOXEL_COUNT)))


def compute_fmriprep_dvars(series: Array) -> tuple[Array, Array]:
    """Return fMRIPrep's `dvars` and `std_dvars`, each with shape (volume_count - 1,).

    `dvars` is scaled to a median intensity of 1000, unless `series` has no baseline intensity, as after demeaning.
    `std_dvars` is relative to the value that each voxel's robust standard deviation and autocorrelation predict.
    """
    sorted_series = np.sort(series, axis=1)
    lower_quartiles, medians, upper_quartiles = (
        sorted_series[:, (series.shape[1] - 1) * quartile // 4].astype(float) for quartile in (1, 2, 3)
    )
    robust_std = (upper_quartiles - lower_quartiles) / NORMAL_QUARTILE_RANGE
    mean_std = robust_std.mean() + EPSILON
    median_intensity = np.median(medians)
    standardised = (series - series.mean(1, keepdims=True)) / np.float32(mean_std)
    power = np.einsum("vt,vt->v", standardised, standardised) + EPSILON
    autocorrelation = np.einsum("vt,vt->v", standardised[:, 1:], standardised[:, :-1]) / power
    dvars = mean_std * compute_dvars(standardised)
    expected_dvars = np.mean(robust_std * np.sqrt(2 * (1 - autocorrelation)))
    intensity_scale = DVARS_MEDIAN_INTENSITY / median_intensity if median_intensity > mean_std else 1
    return dvars * intensity_scale, dvars / (expected_dvars + EPSILON)


def compute_variance_removed(original: Array, denoised: Array) -> Array:
    """Return the fraction of each voxel's variance that denoising removed, with shape (voxel_count,)."""
    fraction: Array = 1 - denoised.var(1) / (original.var(1) + EPSILON)
    return fraction


def compute_framewise_displacement(motion: Array, head_radius_mm: float = HEAD_RADIUS_MM) -> Array:
    """Return Power's displacement in mm into each volume after the first, with shape (volume_count - 1,).

    `motion` has shape (volume_count, 6): three translations in mm, then three rotations in radians.
    """
    displacement: Array = abs(np.diff(motion, axis=0)) @ np.repeat([1, head_radius_mm], 3)
    return displacement
