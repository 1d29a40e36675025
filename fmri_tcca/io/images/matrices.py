"""Parallel reading of image data into float32 matrices.

Floating-point warnings are suppressed during the conversion: the data are read before the file's CRC is checked, so a
corrupt file can supply any bit pattern.
"""

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.io.images.reader import ImageReader, find_row_range
from fmri_tcca.method.volumes import VolumeSelection


def read_volumes(reader: ImageReader, volume_indices: Array, voxel_indices: Array | None = None) -> Array:
    """Return the values at `volume_indices` and `voxel_indices`, with shape (volume_count, voxel_count).

    `voxel_indices` index a flattened volume, and default to all voxels.
    """
    if reader.is_voxel_major and len(volume_indices):
        selected_indices = np.arange(reader.voxel_count) if voxel_indices is None else voxel_indices
        return read_voxel_major_volumes(reader, volume_indices, selected_indices)
    voxel_count = reader.voxel_count if voxel_indices is None else len(voxel_indices)
    volumes = np.empty((len(volume_indices), voxel_count), np.float32)

    def copy_volume(row: int) -> None:
        """Read one volume into `row` of the result."""
        volume_index = volume_indices[row]
        with np.errstate(over="ignore", invalid="ignore"):
            (volume,) = reader.read_volumes(slice(volume_index, volume_index + 1))
            volumes[row] = volume if voxel_indices is None else volume[voxel_indices]

    parallel.run_parallel(copy_volume, range(len(volume_indices)))
    return volumes


def read_voxel_series(reader: ImageReader, voxel_groups: list[Array], volume_selection: VolumeSelection) -> list[Array]:
    """Return a matrix of shape (voxel_count, volume_count) for each array of flat voxel indices in `voxel_groups`.

    The dummy volumes of `volume_selection` are omitted.
    """
    if reader.is_voxel_major:
        volume_indices = np.arange(reader.volume_count)[volume_selection.steady_state_slice]
        return [read_voxel_major_volumes(reader, volume_indices, voxel_indices).T for voxel_indices in voxel_groups]
    volume_count = len(volume_selection.is_usable)
    matrices = [np.empty((volume_count, len(voxel_indices)), np.float32) for voxel_indices in voxel_groups]

    def copy_chunk(file_slice: slice) -> None:
        """Read the volumes in `file_slice` into every matrix."""
        with np.errstate(over="ignore", invalid="ignore"):
            chunk = reader.read_volumes(file_slice)
            for matrix, voxel_indices in zip(matrices, voxel_groups):
                matrix[volume_selection.from_file_slice(file_slice)] = chunk.take(voxel_indices, axis=1)

    parallel.run_parallel(copy_chunk, reader.split_volumes(volume_selection.steady_state_slice.start))
    return [matrix.T for matrix in matrices]


def read_voxel_major_volumes(reader: ImageReader, volume_indices: Array, voxel_indices: Array) -> Array:
    """Return values of a voxel-major image with shape (volume_count, voxel_count).

    `voxel_indices` must be in ascending order.
    """
    volumes = np.empty((len(volume_indices), len(voxel_indices)), np.float32)

    def copy_chunk(voxel_slice: slice) -> None:
        """Read the selected voxels in `voxel_slice` into their columns of the result."""
        columns = find_row_range(voxel_indices, voxel_slice)
        chunk_indices = voxel_indices[columns] - voxel_slice.start
        with np.errstate(over="ignore", invalid="ignore"):
            chunk = reader.read_voxels(voxel_slice).take(volume_indices, axis=1)
            volumes[:, columns] = chunk.take(chunk_indices, axis=0).T

    parallel.run_parallel(copy_chunk, reader.split_voxels())
    return volumes
