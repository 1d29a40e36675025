"""A test of whether stored time courses come from the same acquisition as a series, in any output space."""

import numpy as np

from fmri_tcca.core import pca
from fmri_tcca.core.linalg import (
    Array,
    normalise_columns,
    orthonormalise_columns,
    project_out,
    sample_indices,
    take_rows,
)
from fmri_tcca.method.preprocessing.standardisation import standardise_series
from fmri_tcca.method.run_context import RunContext

SAMPLE_VOXEL_COUNT = 6000  # each half has at least 30 voxels per component
MIN_MATCH_FRACTION = 0.5  # of the interval from the null level to the reference level


def is_same_acquisition(series: Array, context: RunContext, time_courses: Array) -> bool:
    """Return whether the power of `series` that `time_courses` explain is nearer a reference than a null level.

    `series` has shape (voxel_count, volume_count), and `time_courses` has shape (volume_count, component_count).
    The null level comes from the reversed time courses, which have the same spectra. The reference level comes from
    the principal components of half of the sampled voxels. All three are evaluated on the other half.
    """
    is_usable = context.is_usable
    sample = take_rows(series, sample_indices(len(series), SAMPLE_VOXEL_COUNT))
    standardise_series(sample, context)
    sample = sample[:, is_usable]
    train_series = sample[::2]
    test_series = sample[1::2]
    trend_basis = orthonormalise_columns(context.volume_selection.trend_basis[is_usable])

    def build_detrended_basis(columns: Array) -> Array:
        """Return an orthonormal basis of `columns` without the trend."""
        return orthonormalise_columns(project_out(normalise_columns(columns.astype(float)), trend_basis))

    def compute_explained_power(basis: Array) -> float:
        """Return the sum of squares of the test voxels within the orthonormal `basis`."""
        return float(np.square(test_series @ basis).sum())

    stored_basis = build_detrended_basis(time_courses[is_usable])
    reversed_basis = build_detrended_basis(time_courses[is_usable][::-1])
    rank = stored_basis.shape[1]
    principal_basis = pca.compute_leading_axes(train_series, rank)[0][:, :rank]
    stored_power = compute_explained_power(stored_basis)
    null_power = compute_explained_power(reversed_basis)
    reference_power = compute_explained_power(principal_basis)
    return stored_power - null_power > max(MIN_MATCH_FRACTION * (reference_power - null_power), 0)
