"""The amplitude of each component in each echo, for inspection. It does not affect the classification."""

import re

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array

SAMPLE_VALUE_COUNT = 2**20  # for each echo: 4 MiB, or 5,000 voxels of a run of 200 volumes
MIN_SAMPLE_VOXELS = 500
COLUMN_PATTERN = re.compile(r"echo_\d+_amplitude")


def count_sample_voxels(volume_count: int) -> int:
    """Return the number of brain voxels at which to read each echo."""
    return max(SAMPLE_VALUE_COUNT // volume_count, MIN_SAMPLE_VOXELS)


def get_column_name(echo_index: int) -> str:
    """Return the column of the metrics table for the zero-based `echo_index`."""
    return f"echo_{echo_index + 1}_amplitude"


def measure_echo_amplitudes(
    echo_sample: Array, time_courses: Array, trend_basis: Array, is_usable: Array
) -> dict[str, Array]:
    """Return the standard deviation of each component in each echo, in percent of the mean, by column name.

    `echo_sample` has shape (echo_count, voxel_count, volume_count), with 0 for a missing value. The result is a mean
    over voxels, weighted by the cube of the component's map, so it describes the voxels in which the component is
    strongest. BOLD signal is proportional to echo time, and a change of S0 is constant.
    """
    is_fitted = is_usable & echo_sample.any(1).all(0)
    series = echo_sample[..., is_fitted]
    series = series[:, series.all((0, 2))]
    means = series.mean(2, dtype=float)
    design = np.c_[time_courses, trend_basis][is_fitted]
    projectors = np.linalg.pinv(design)[: time_courses.shape[1]].T
    maps = (series - means[..., None]) @ projectors  # (echo_count, voxel_count, component_count)
    voxel_weights = (maps.sum(0) / means.sum(0)[:, None]) ** 3
    weighted_amplitudes = (maps * voxel_weights).sum(1)
    weighted_means = means @ abs(voxel_weights)
    percentages = 100 * time_courses[is_fitted].std(0) * weighted_amplitudes / np.maximum(weighted_means, EPSILON**4)
    return {get_column_name(index): values for index, values in enumerate(percentages)}
