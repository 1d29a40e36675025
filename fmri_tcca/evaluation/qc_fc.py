"""QC-FC: the correlation of connectivity with motion across participants (Ciric et al. 2017, NeuroImage 154:174)."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.stats import rankdata

from fmri_tcca.core.linalg import Array, standardise_columns
from fmri_tcca.method.diagnostics.connectivity import correlate_columns, filter_regions
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings

type Connectomes = Mapping[str, Any]  # one run's result of `compute_cube_connectomes`, or the same for parcels

CUBE_MM = 30  # gives a few dozen regions, whose correlations fit in a sidecar
MIN_BRAIN_FRACTION = 0.3  # of a cube's volume, for it to be a region
BAND_PASS_SETTINGS = Settings(high_pass=0.008, low_pass=0.1)
MAX_CORRELATION = 0.999  # keeps Fisher's z finite
PERMUTATION_COUNT = 200  # enough to estimate a 95th percentile


class QcFcMetrics(NamedTuple):
    """Summary statistics of QC-FC over all connections."""

    median: float  # of the absolute QC-FC
    distance_dependence: float  # the rank correlation of QC-FC with the distance between the regions, or NaN


class QcFc(NamedTuple):
    """A study's QC-FC before and after denoising, and under the null hypothesis."""

    region_count: int
    before: QcFcMetrics
    after: QcFcMetrics
    null_bound: QcFcMetrics  # the 95th percentile of each absolute value after denoising, with participants permuted


def compute_cube_connectomes(
    before: Array, after: Array, coordinates_mm: Array, voxel_volume_mm3: float, context: RunContext
) -> dict[str, Any]:
    """Correlate the band-passed mean time courses of cubic regions, before and after denoising.

    `before` and `after` have shape (voxel_count, volume_count), and `coordinates_mm` (voxel_count, 3). High-motion
    volumes are censored only in `after`. The result has each cube's grid indices under "regions", and the upper
    triangles of the correlation matrices under "before" and "after".
    """
    cubes, cube_labels, voxel_counts = np.unique(
        coordinates_mm // CUBE_MM, axis=0, return_inverse=True, return_counts=True
    )
    region_indices = np.flatnonzero(voxel_counts * voxel_volume_mm3 >= MIN_BRAIN_FRACTION * CUBE_MM**3)
    membership_matrix = (region_indices[:, None] == cube_labels.ravel()).astype(np.float32)

    def correlate_regions(series: Array, run_context: RunContext) -> Any:
        """Return the upper triangle of the regions' correlation matrix as a list, over the usable volumes."""
        region_sums = (membership_matrix @ series).T.astype(float)
        correlations = correlate_columns(filter_regions(region_sums, run_context, BAND_PASS_SETTINGS))
        return correlations[np.triu_indices(len(region_indices), 1)].round(3).tolist()

    return {
        "regions": cubes[region_indices].astype(int).tolist(),
        "before": correlate_regions(before, replace(context, volume_selection=context.volume_selection.uncensored)),
        "after": correlate_regions(after, context),
    }


def find_shared_regions(runs: Sequence[Connectomes]) -> list[tuple[int, ...]]:
    """Return the sorted grid indices of the regions that are in all `runs`."""
    return sorted(set.intersection(*(set(map(tuple, run["regions"])) for run in runs)))


def extract_connections(run: Connectomes, key: str, regions: Sequence[tuple[int, ...]]) -> Array:
    """Return Fisher's z for each pair of `regions`, from the connectome `key` ("before" or "after") of `run`."""
    run_regions = list(map(tuple, run["regions"]))
    upper_triangle = np.zeros((len(run_regions), len(run_regions)))
    upper_triangle[np.triu_indices(len(run_regions), 1)] = run[key]
    indices = [run_regions.index(region) for region in regions]
    matrix = (upper_triangle + upper_triangle.T)[np.ix_(indices, indices)]
    correlations = matrix[np.triu_indices(len(indices), 1)]
    return np.asarray(np.arctanh(correlations.clip(-MAX_CORRELATION, MAX_CORRELATION)), np.float32)


def compute_qc_fc(
    participants: Sequence[Sequence[Connectomes]], displacements_mm: Array, centres: Array | None
) -> QcFc:
    """Compute QC-FC over the regions that all runs share.

    `participants` has each participant's runs, which are averaged. `displacements_mm` has each participant's mean
    framewise displacement. `centres` has the position of each of `find_shared_regions`, with shape (region_count, 3),
    or is None if that is unknown.
    """
    regions = find_shared_regions([run for runs in participants for run in runs])
    distance_ranks = None
    if centres is not None:
        first_centres, second_centres = (centres[indices] for indices in np.triu_indices(len(regions), 1))
        distance_ranks = standardise_columns(rankdata(np.linalg.norm(first_centres - second_centres, axis=1)))

    def collect_connections(key: str) -> Array:
        """Return the connectomes `key`, standardised over participants: (participant_count, connection_count)."""
        means = [np.mean([extract_connections(run, key, regions) for run in runs], axis=0) for runs in participants]
        return standardise_columns(np.array(means))

    def compute_metrics(connections: Array, motion: Array) -> QcFcMetrics:
        """Summarise the correlations of `connections` with `motion`, which has one value for each participant."""
        correlations = standardise_columns(motion) @ connections
        distance_dependence = np.nan
        if distance_ranks is not None:
            distance_dependence = standardise_columns(rankdata(correlations)) @ distance_ranks
        return QcFcMetrics(float(np.median(abs(correlations))), float(distance_dependence))

    before, after = collect_connections("before"), collect_connections("after")
    rng = np.random.default_rng(0)
    null_metrics = np.abs([compute_metrics(after, rng.permutation(displacements_mm)) for _ in range(PERMUTATION_COUNT)])
    return QcFc(
        region_count=len(regions),
        before=compute_metrics(before, displacements_mm),
        after=compute_metrics(after, displacements_mm),
        null_bound=QcFcMetrics(*np.quantile(null_metrics, 0.95, axis=0).tolist()),
    )
