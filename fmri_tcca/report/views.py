"""The mean image, mask and component maps for the report's viewer, on a grid that is small enough to embed."""

from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from fmri_tcca.core.linalg import EPSILON, Array, sample_indices
from fmri_tcca.report.packing import pack_array
from fmri_tcca.report.report_data import DisplayGeometry, ReportData

MAX_BACKGROUND_VOXELS = 400_000  # limits the report to a few megabytes
MAX_MAP_VALUES = 4_800_000  # each compresses to about 3.2 bits
MAP_QUANTISATION_STEP = 0.5  # of a map's root mean square
BACKGROUND_QUANTISATION_STEP = 1 / 48
FRACTION_QUANTISATION_STEP = 0.02
WHITE_QUANTILE = 0.98  # of the mean image in the mask; it is displayed as white
SURFACE_BRIGHTNESS = 0.55
HEMISPHERE_WIDTH_PIXELS = 90
MARGIN_PIXELS = 2
CANDIDATE_VERTEX_COUNT = 12  # for each pixel; the one closest to the viewer is shown
MAX_UNMESHED_VERTICES = 12_000  # shown when no mesh is known


def build_viewer_data(report_data: ReportData) -> dict[str, Any]:
    """Return the viewer's embedded data.

    To limit its size, the background is subsampled by "stride", and the maps are averaged over cubes of "bin" cells.
    """
    geometry = report_data.geometry
    # `row_grid` has the data row of each cell of the display grid, or −1 for an empty cell.
    if geometry.positions is None:
        view_type = "surface" if geometry.hemispheres else "vertices"
        row_grid = project_surfaces(geometry) if geometry.hemispheres else build_vertex_grid(len(geometry.mean))
        background = np.where(row_grid < 0, 0, SURFACE_BRIGHTNESS)
    else:
        view_type = "volume"
        row_grid = np.full(geometry.mean.shape, -1)
        row_grid[tuple(geometry.positions.T)] = np.arange(len(geometry.positions))
        background = geometry.mean / (np.quantile(abs(geometry.mean[row_grid >= 0]), WHITE_QUANTILE) + EPSILON)
    dimension_count = np.count_nonzero(np.array(row_grid.shape) > 1)
    stride = int(np.ceil((row_grid.size / MAX_BACKGROUND_VOXELS) ** (1 / dimension_count)))
    subsampling = (slice(None, None, stride),) * 3

    positions = np.argwhere(row_grid >= 0)
    bin_size = 1
    while (
        len(np.unique(compute_bin_indices(positions, row_grid.shape, bin_size))) * len(report_data.maps)
        > MAX_MAP_VALUES
    ):
        bin_size += 1
    occupied_bins, bin_labels = np.unique(compute_bin_indices(positions, row_grid.shape, bin_size), return_inverse=True)
    is_occupied = np.zeros(compute_binned_shape(row_grid.shape, bin_size), bool)
    is_occupied.flat[occupied_bins] = True

    def average_bins(values: Array) -> Array:
        """Average `values`, of shape (voxel_count,), within each occupied bin."""
        return np.bincount(bin_labels, values[row_grid[row_grid >= 0]]) / np.bincount(bin_labels)

    maps = np.array([average_bins(component_map) for component_map in report_data.maps])
    maps /= np.sqrt(np.mean(maps**2, axis=1, keepdims=True)) + EPSILON
    variance_removed = None
    if report_data.variance_removed is not None:
        variance_removed = pack_array(average_bins(report_data.variance_removed), FRACTION_QUANTISATION_STEP)
    return {
        "kind": view_type,
        "shape": row_grid.shape,
        "sizes": [1, 1, 1] if geometry.voxel_sizes_mm is None else geometry.voxel_sizes_mm.tolist(),
        "indexAffine": None if geometry.index_affine is None else geometry.index_affine.tolist(),
        "affine": None if geometry.affine is None else geometry.affine.tolist(),
        "stride": stride,
        "background": pack_array(np.clip(background[subsampling], 0, 1), BACKGROUND_QUANTISATION_STEP),
        "mask": pack_array(row_grid[subsampling] >= 0),
        "bin": bin_size,
        "covered": pack_array(is_occupied),
        "maps": pack_array(maps, MAP_QUANTISATION_STEP),
        "shares": variance_removed,
    }


def compute_binned_shape(shape: tuple[int, ...], bin_size: int) -> tuple[int, ...]:
    """Return the number of bins of `bin_size` cells that cover each axis of `shape`."""
    return tuple(-(-length // bin_size) for length in shape)


def compute_bin_indices(positions: Array, shape: tuple[int, ...], bin_size: int) -> Array:
    """Return the flat index of the cubic bin that contains each of `positions` (cell_count, 3) in a grid of `shape`."""
    return np.asarray(np.ravel_multi_index(tuple((positions // bin_size).T), compute_binned_shape(shape, bin_size)))


def project_surfaces(geometry: DisplayGeometry) -> Array:
    """Project each hemisphere from the left and from the right, and tile the views.

    Return the data row of the visible vertex at each pixel, or −1, with shape (width, height, 1).
    """
    hemisphere_views = []
    for vertex_rows, points_mm in geometry.hemispheres:
        sagittal_mm = points_mm[:, 1:]
        pixel_mm = np.ptp(sagittal_mm, axis=0).max() / (HEMISPHERE_WIDTH_PIXELS - 2 * MARGIN_PIXELS)
        projected = (sagittal_mm - sagittal_mm.min(0)) / pixel_mm + MARGIN_PIXELS
        height = int(projected[:, 1].max()) + MARGIN_PIXELS + 1
        pixels = np.argwhere(np.ones((HEMISPHERE_WIDTH_PIXELS, height)))
        search_radius = 1.2 * HEMISPHERE_WIDTH_PIXELS * np.sqrt(2 / len(points_mm)) + 0.5
        query_result = KDTree(projected).query(pixels, k=CANDIDATE_VERTEX_COUNT, distance_upper_bound=search_radius)
        distances = np.asarray(query_result[0], float)
        candidates = np.asarray(query_result[1], int)
        # The query marks a missing neighbour with an infinite distance and an out-of-range index.
        candidates = np.where(np.isfinite(distances), candidates, candidates[:, :1]).clip(0, len(points_mm) - 1)
        side_views = []
        for direction in (-1, 1):
            visibility = direction * points_mm[candidates, 0] / pixel_mm - distances.clip(0, search_radius)
            visible_vertices = np.take_along_axis(candidates, visibility.argmax(1)[:, None], 1)[:, 0]
            pixel_rows = np.where(np.isfinite(distances[:, 0]), vertex_rows[visible_vertices], -1)
            side_views.append(pixel_rows.reshape(HEMISPHERE_WIDTH_PIXELS, -1)[::direction])
        hemisphere_views.append(np.concatenate(side_views))
    return np.concatenate(hemisphere_views[::-1], axis=1)[..., None]


def build_vertex_grid(vertex_count: int) -> Array:
    """Arrange a sample of the vertex indices column by column, padded with −1, with shape (width, height, 1)."""
    vertex_indices = sample_indices(vertex_count, MAX_UNMESHED_VERTICES)
    height = max(int(np.sqrt(len(vertex_indices) / 3)), 2)
    padded = np.pad(vertex_indices, (0, -len(vertex_indices) % height), constant_values=-1)
    return padded.reshape(-1, height, 1)[:, ::-1]
