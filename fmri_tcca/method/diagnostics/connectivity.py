"""The mean time series of parcels, and the correlations between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.correlation_variance import estimate_fisher_z_variance
from fmri_tcca.core.linalg import Array, count_cached_rows, normalise_columns
from fmri_tcca.core.projection import centre_usable_rows
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal import filters
from fmri_tcca.method.removal.model import Removal, RunRemoval
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings

MIN_COVERAGE = 0.5  # A parcel with less has no time series.


@dataclass(frozen=True)
class Parcels:
    """The parcels of an atlas. Each sequence has one item for each parcel."""

    atlas: str  # the file name
    labels: Sequence[int]  # in ascending order
    names: Sequence[str]
    sizes: Sequence[float]  # in voxels or vertices of the run, including those outside its mask or field of view


@dataclass(frozen=True)
class Parcellation:
    """The assignment of a run's fitted voxels to parcels."""

    parcels: Parcels
    voxel_labels: Array  # (voxel_count,); 0 outside the parcels and outside the brain mask

    @cached_property
    def rows(self) -> Array:
        """The rows of the voxels that belong to a parcel."""
        return np.flatnonzero(self.voxel_labels)

    @cached_property
    def parcel_indices(self) -> Array:
        """The index in `parcels` of each of `rows`."""
        return np.searchsorted(self.parcels.labels, self.voxel_labels[self.rows])

    @cached_property
    def voxel_counts(self) -> Array:
        """The number of voxels in each parcel, with shape (parcel_count,)."""
        return np.bincount(self.parcel_indices, minlength=len(self.parcels.labels))

    @property
    def coverage(self) -> Array:
        """The fraction of each parcel that is in the brain mask, with shape (parcel_count,)."""
        return np.asarray(self.voxel_counts / np.maximum(self.parcels.sizes, 1))


@dataclass(frozen=True)
class Connectome:
    """The parcels' series and correlations. They are NaN for a parcel with less than `MIN_COVERAGE`."""

    parcels: Parcels
    coverage: Array  # (parcel_count,)
    series: Array  # (file_volume_count, parcel_count), in image units; NaN at dummy, outlier and censored volumes
    correlations: Array  # (parcel_count, parcel_count)
    standard_errors: Array  # same shape: of Fisher's z under the null hypothesis; NaN on the diagonal
    input_correlations: Array  # same shape: before denoising, with the same temporal filters and volumes


def compute_connectome(
    denoise_result: DenoiseResult, parcellation: Parcellation, context: RunContext, settings: Settings
) -> Connectome:
    """Return the connectome of the cleaned run in `denoise_result`."""
    assert denoise_result.removal is not None
    run_means = [
        average_parcels(preprocessed, run_removal, parcellation)
        for preprocessed, run_removal in zip(denoise_result.runs, denoise_result.removal.runs)
    ]
    input_series, series = np.concatenate(run_means, axis=1)
    is_covered = parcellation.coverage >= MIN_COVERAGE
    is_covered_pair = np.outer(is_covered, is_covered)
    centred = filter_regions(series, context, Settings())
    variances = estimate_fisher_z_variance(centred, context.is_usable)
    input_correlations = correlate_columns(filter_regions(input_series, context, settings))
    masked_series = np.where(np.outer(context.is_usable, is_covered), series, np.nan)
    return Connectome(
        parcels=parcellation.parcels,
        coverage=parcellation.coverage,
        series=context.volume_selection.pad_dummy_volumes(masked_series, np.nan),
        correlations=np.where(is_covered_pair, correlate_columns(centred), np.nan),
        standard_errors=np.where(is_covered_pair, np.sqrt(variances), np.nan),
        input_correlations=np.where(is_covered_pair, input_correlations, np.nan),
    )


def average_parcels(preprocessed: PreprocessedRun, run_removal: RunRemoval, parcellation: Parcellation) -> Array:
    """Return each parcel's mean series in the input and in the output, with shape (2, volume_count, parcel_count)."""
    volume_count = preprocessed.scaled.shape[1]

    def sum_block(block: slice) -> tuple[Array, Array]:
        """Return the indices of the parcels in a block of rows, and their sums in the input and the output."""
        rows = parcellation.rows[block]
        block_parcels = np.unique(parcellation.parcel_indices[block])
        membership = (parcellation.parcel_indices[block, None] == block_parcels).astype(np.float32)
        input_sums = preprocessed.get_original_series(rows).T @ membership
        removed_sums = Removal([run_removal]).get_voxel_series(rows).T @ membership
        return block_parcels, np.stack([input_sums, input_sums - removed_sums])

    sums = np.zeros((2, volume_count, len(parcellation.voxel_counts)))
    blocks = parallel.split_range(len(parcellation.rows), count_cached_rows(volume_count))
    for block_parcels, block_sums in parallel.map_parallel(sum_block, blocks):
        sums[..., block_parcels] += block_sums
    return np.asarray(sums / np.maximum(parcellation.voxel_counts, 1))


def filter_regions(series: Array, context: RunContext, settings: Settings) -> Array:
    """Apply the temporal filters of `settings` to each concatenated run of `series`, and subtract that run's mean.

    `series` has shape (volume_count, region_count). The result is 0 at the unusable volumes.
    """
    filtered_runs = []
    for run_slice in context.volume_selection.runs:
        band_pass = filters.build_band_pass(context.extract_run(run_slice), settings)
        filtered_runs.append(centre_usable_rows(band_pass(series[run_slice]), context.is_usable[run_slice]))
    return np.concatenate(filtered_runs)


def correlate_columns(centred: Array) -> Array:
    """Return the Pearson correlations between the columns of `centred`, which has shape (volume_count, count)."""
    normalised = normalise_columns(centred)
    return np.asarray((normalised.T @ normalised).clip(-1, 1))
