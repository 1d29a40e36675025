"""Neighbour tables and patch tilings for voxel grids and surface meshes.

A neighbour table has shape (voxel_count, max_neighbour_count). Each row holds the row indices of one voxel's
neighbours, padded with -1. Positions are integer grid coordinates with shape (voxel_count, 3).
"""

import numpy as np

from fmri_tcca.core.linalg import Array, take_rows

MAX_PATCHES = 150  # patches are enlarged to stay near this count, which bounds their total cost
MIN_MESH_TABLE_WIDTH = 6  # as wide as the neighbour table of a grid


def find_offset_rows(positions: Array, centres: Array, offsets: Array) -> Array:
    """Return the row of `positions` that lies at each of `offsets` from each of `centres`, or -1 if there is none.

    The result has shape (centre_count, offset_count).
    """
    lower_corner = np.minimum(positions.min(0), centres.min(0) + offsets.min(0))
    upper_corner = np.maximum(positions.max(0), centres.max(0) + offsets.max(0))
    shape = upper_corner - lower_corner + 1
    strides = np.array([1, shape[0], shape[0] * shape[1]])
    row_by_flat_index = np.full(shape.prod(), -1, np.int32)
    row_by_flat_index[(positions - lower_corner) @ strides] = np.arange(len(positions))
    flat_centres = (centres - lower_corner) @ strides
    rows: Array = row_by_flat_index[flat_centres[:, None] + offsets @ strides]
    return rows


def build_cube_offsets(side_length: int) -> Array:
    """Return the offset of each voxel of a cube from its centre, with shape (side_length**3, 3)."""
    return np.argwhere(np.ones((side_length,) * 3)) - side_length // 2


def build_grid_neighbours(positions: Array) -> Array:
    """Return the table of face neighbours among `positions`, with columns in the order +x, +y, +z, -x, -y, -z."""
    unit_offsets = np.eye(3, dtype=int)
    return find_offset_rows(positions, positions, np.r_[unit_offsets, -unit_offsets])


def build_mesh_neighbours(triangles: Array, vertex_count: int) -> Array:
    """Return the table of neighbours along the edges of a mesh.

    `triangles` has shape (triangle_count, 3). It holds rows below `vertex_count`, or -1 for a vertex without data.
    """
    directed_edges = triangles[:, [0, 1, 1, 0, 1, 2, 2, 1, 2, 0, 0, 2]].reshape(-1, 2).astype(np.int64)
    has_data = (directed_edges >= 0).all(1)
    edge_keys = np.unique(directed_edges[has_data] @ [vertex_count, 1])
    sources, targets = np.divmod(edge_keys, vertex_count)
    # `sources` is sorted, so an edge's column is its distance from the first edge with the same source.
    columns = np.arange(len(sources)) - np.searchsorted(sources, sources)
    column_count = columns.max(initial=MIN_MESH_TABLE_WIDTH - 1) + 1
    neighbour_table = np.full((vertex_count, column_count), -1, np.int32)
    neighbour_table[sources, columns] = targets
    return neighbour_table


def concatenate_neighbours(neighbour_tables: list[Array]) -> Array:
    """Return the neighbour table of the concatenated voxel sets that `neighbour_tables` describe."""
    column_count = max(table.shape[1] for table in neighbour_tables)
    row_offsets = np.cumsum([0, *map(len, neighbour_tables)])
    shifted_tables = []
    for table, row_offset in zip(neighbour_tables, row_offsets):
        padded = np.pad(table, ((0, 0), (0, column_count - table.shape[1])), constant_values=-1)
        shifted_tables.append(np.where(padded < 0, -1, padded + row_offset))
    return np.concatenate(shifted_tables)


def compute_graph_distances(source_row: int, neighbour_table: Array, max_distance: int) -> Array:
    """Return the number of edges from `source_row` to each row, or infinity where it exceeds `max_distance`."""
    distances = np.full(len(neighbour_table), np.inf)
    frontier = np.array([source_row])
    for distance in range(max_distance + 1):
        distances[frontier] = distance
        neighbours = np.unique(neighbour_table[frontier])
        frontier = neighbours[(neighbours >= 0) & np.isinf(distances[neighbours])]
    return distances


def average_neighbours(maps: Array, neighbour_table: Array) -> Array:
    """Return the mean of `maps` over the neighbours in each row of `neighbour_table`, or 0 if it has none.

    `maps` has shape (voxel_count, map_count), and the result has shape (len(neighbour_table), map_count).
    """
    total = np.zeros_like(maps, shape=(len(neighbour_table), maps.shape[1]))
    neighbour_counts = np.zeros(len(neighbour_table), maps.dtype)
    for neighbour_rows in neighbour_table.T:
        has_neighbour = neighbour_rows >= 0
        values = take_rows(maps, neighbour_rows)
        values[~has_neighbour] = 0
        total += values
        neighbour_counts += has_neighbour
    total /= np.maximum(neighbour_counts, 1)[:, None]
    return total


def build_chain_neighbours(row_count: int) -> Array:
    """Return a fallback neighbour table for unknown geometry, with the three rows before and after each row."""
    neighbour_table = np.arange(row_count)[:, None] + np.array([1, 2, 3, -1, -2, -3])
    return np.where((neighbour_table >= 0) & (neighbour_table < row_count), neighbour_table, -1)


def smooth_maps(maps: Array, neighbour_table: Array, rows: Array) -> Array:
    """Return the mean of `maps` over each of `rows` and its neighbours, with shape (len(rows), map_count)."""
    neighbourhoods = np.vstack([rows, take_rows(neighbour_table, rows).T]).T
    return average_neighbours(maps, neighbourhoods)


def build_tilings(voxel_count: int, positions: Array | None, patch_voxel_count: int) -> list[list[Array]]:
    """Return two partitions of the voxels into patches, offset from each other by half a patch.

    Each patch is an array of rows, with a nominal size of `patch_voxel_count` or more (see `MAX_PATCHES`). Patches are
    cubes on the grid, or ranges of consecutive rows if `positions` is None.
    """
    coordinates = np.arange(voxel_count)[:, None] if positions is None else positions
    dimension_count = np.count_nonzero(coordinates.max(0) > coordinates.min(0))
    patch_size = max(patch_voxel_count, voxel_count / MAX_PATCHES)
    side_length = round(patch_size ** (1 / dimension_count))
    tilings = []
    for offset in (0, side_length // 2):
        patch_coordinates: Array = (coordinates + offset) // side_length
        patch_labels = np.ravel_multi_index(tuple(patch_coordinates.T), patch_coordinates.max(0) + 1)
        # A stable sort of a small integer type is a radix sort, which takes linear time.
        sorted_rows = np.argsort(patch_labels.astype(np.min_scalar_type(patch_labels.max())), kind="stable")
        patch_starts = np.flatnonzero(np.diff(patch_labels[sorted_rows])) + 1
        tilings.append(np.split(sorted_rows, patch_starts))
    return tilings
