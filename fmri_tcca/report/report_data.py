"""The data that a run report shows, which are small enough for a result to keep in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.method.components import Components
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.diagnostics import quality
from fmri_tcca.method.diagnostics.attribution import Contribution
lazy from fmri_tcca.method.diagnostics.connectivity import Connectome

TRACE_VOXELS = 1500  # 15 for each row of a carpet plot
CHUNK_VOXEL_COUNT = 1024


@dataclass(frozen=True)
class DisplayGeometry:
    """The spatial arrangement of the fitted voxels or vertices: a grid, meshes, or unknown."""

    mean: Array  # the 3D mean image in RAS orientation, or one value for each fitted vertex
    positions: Array | None = None  # indices into that image, with shape (voxel_count, 3)
    voxel_sizes_mm: Array | None = None
    index_affine: Array | None = None  # (4, 4): from those indices to the voxel indices of the file
    affine: Array | None = None  # (4, 4): from the voxel indices of the file to world coordinates in mm
    # For each mesh: the data row of each vertex (−1 if not fitted), and the coordinates (vertex_count, 3) in mm.
    hemispheres: Sequence[tuple[Array, Array]] = ()


@dataclass(frozen=True)
class ReportData:
    """The input of `render_run_report`."""

    summary: Summary
    components: Components
    edits: ManualClassification
    maps: Sequence[Array]  # one of shape (voxel_count,) for each component
    geometry: DisplayGeometry
    displacement: Array | None  # framewise, in mm, with shape (volume_count,)
    task: Array | None  # expected responses, with shape (volume_count, condition_count)
    before: Array  # a sample of brain voxels in units of their noise, with shape (sample_count, volume_count)
    after: Array  # the same voxels after denoising
    contributions: Mapping[str, Contribution]  # by step; empty if the run was not denoised
    variance_removed: Array | None = None  # the fraction of each voxel's variance
    connectome: Connectome | None = None
    names: tuple[str, str] | None = None  # of the output stem and the cleaned image, if the report is saved with them


def compute_variance_removed_map(denoise_result: DenoiseResult) -> Array:
    """Return the fraction of each voxel's variance that denoising removed, with shape (voxel_count,)."""

    def compute_fractions(rows: slice) -> Array:
        """Return the fractions for the voxels at `rows`."""
        return quality.compute_variance_removed(*denoise_result.get_series_pair(rows))

    chunks = parallel.split_range(denoise_result.voxel_count, CHUNK_VOXEL_COUNT)
    return np.concatenate(list(parallel.map_parallel(compute_fractions, chunks)))
