"""Builders of the output images: the cleaned run, spatial maps and masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from functools import partial

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.io.images import matrices
from fmri_tcca.io.images.lazy_image import ChunkFactory, LazyImage
from fmri_tcca.io.images.reader import CHUNK_VALUE_COUNT, ImageReader, find_row_range
from fmri_tcca.method.removal.model import Removal
from fmri_tcca.method.removal.outside_mask import TemporalFilter, filter_series, filter_voxels
from fmri_tcca.method.run_context import RunContext

# The removed signal is computed for a batch of volumes at once, because each matrix product reads all the maps.
BATCH_VALUE_COUNT = 2**20
MIN_REMOVAL_VOLUMES = 4
MIN_FILTER_VOLUMES = 8  # filter coefficients cover the whole grid, so they take longer to read than the maps


def build_cleaned_image(
    reader: ImageReader,
    voxel_indices: Array,
    context: RunContext,
    removal: Removal,
    temporal_filter: TemporalFilter | None,
    progress: Callable[[float], None],
) -> LazyImage:
    """Return the image with `removal` subtracted at `voxel_indices`, and `temporal_filter` applied to other voxels.

    Dummy volumes are copied unchanged, and so are the other voxels if `temporal_filter` is None. `progress` receives
    the completed fraction while the image is built or written.
    """
    volume_selection = context.volume_selection

    def clean_volumes(file_slice: slice, removed_signal: Array, filter_chunk: Callable[[Array], None] | None) -> Array:
        """Return the cleaned volumes in `file_slice`, with shape (volume_count, voxel_count).

        `removed_signal` has one row per steady-state volume, and `filter_chunk` modifies the volumes in place.
        """
        chunk = read_as_float32(reader.read_volumes, file_slice)
        dummy_count = len(chunk) - len(removed_signal)
        for volume, removed_values in zip(chunk[dummy_count:], removed_signal):
            volume[voxel_indices] -= removed_values
        if filter_chunk is not None:
            filter_chunk(chunk)
        return chunk

    def generate_volume_factories() -> Iterator[ChunkFactory]:
        """Yield a factory for each chunk of volumes of a volume-major image."""
        file_slices = reader.split_volumes()
        filtered_voxels = None
        batch_volume_count = max(BATCH_VALUE_COUNT // len(voxel_indices), MIN_REMOVAL_VOLUMES)
        if temporal_filter is not None:
            outside_indices = np.delete(np.arange(reader.voxel_count), voxel_indices)
            filtered_voxels = filter_voxels(temporal_filter, partial(matrices.read_volumes, reader), outside_indices)
            batch_volume_count = max(BATCH_VALUE_COUNT // reader.voxel_count, MIN_FILTER_VOLUMES)
        chunks_per_batch = math.ceil(batch_volume_count / file_slices[0].stop)
        for batch in parallel.split_range(len(file_slices), chunks_per_batch):
            # File slices count from the first volume in the file, and run slices from the first steady-state volume.
            batch_file_slice = slice(file_slices[batch][0].start, file_slices[batch][-1].stop)
            batch_run_slice = volume_selection.from_file_slice(batch_file_slice)
            removed_signal = removal.get_volumes(batch_run_slice)
            synthesised = None if filtered_voxels is None else filtered_voxels.synthesise_volumes(batch_file_slice)
            for file_slice in file_slices[batch]:
                filter_chunk = None
                if filtered_voxels is not None and synthesised is not None:
                    chunk_synthesised = synthesised[make_relative_slice(file_slice, batch_file_slice.start)]
                    filter_chunk = partial(
                        filtered_voxels.update_volumes, volumes=file_slice, synthesised=chunk_synthesised
                    )
                run_slice = volume_selection.from_file_slice(file_slice)
                chunk_removed_signal = removed_signal[make_relative_slice(run_slice, batch_run_slice.start)]
                yield partial(clean_volumes, file_slice, chunk_removed_signal, filter_chunk)
            progress(batch.stop / len(file_slices))

    def clean_voxels(voxel_slice: slice) -> Array:
        """Return the cleaned series in `voxel_slice`, with shape (voxel_count, volume_count)."""
        chunk = read_as_float32(reader.read_voxels, voxel_slice)
        row_slice = find_row_range(voxel_indices, voxel_slice)
        rows = np.arange(row_slice.start, row_slice.stop)
        inside_indices = voxel_indices[row_slice] - voxel_slice.start
        chunk[inside_indices, volume_selection.steady_state_slice] -= removal.get_voxel_series(rows)
        if temporal_filter is not None:
            outside_indices = np.delete(np.arange(len(chunk)), inside_indices)
            filter_series(temporal_filter, chunk, outside_indices)
        return chunk

    def generate_voxel_factories() -> Iterator[ChunkFactory]:
        """Yield a factory for each chunk of voxels of a voxel-major image."""
        for voxel_slice in reader.split_voxels():
            yield partial(clean_voxels, voxel_slice)
            progress(voxel_slice.stop / reader.voxel_count)

    chunk_factories = generate_voxel_factories if reader.is_voxel_major else generate_volume_factories
    return LazyImage(reader, reader.volume_count, chunk_factories, is_series=True, tr_s=context.tr_s)


def make_relative_slice(absolute_slice: slice, origin: int) -> slice:
    """Return `absolute_slice` with both bounds counted from the index `origin`."""
    return slice(absolute_slice.start - origin, absolute_slice.stop - origin)


def read_as_float32(read_chunk: Callable[[slice], Array], chunk_slice: slice) -> Array:
    """Return a writable, C-ordered, little-endian float32 copy of `read_chunk(chunk_slice)`."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(read_chunk(chunk_slice), "<f4", order="C")


def build_maps_image(reader: ImageReader, voxel_indices: Array, maps: Sequence[Array], dtype: str = "<f4") -> LazyImage:
    """Return an image with one volume per map, which is zero outside `voxel_indices`.

    Each of `maps` has one value per entry of `voxel_indices`.
    """

    def expand_maps(map_slice: slice) -> Array:
        """Return the maps in `map_slice` on the full grid, with shape (map_count, voxel_count)."""
        chunk = np.zeros((map_slice.stop - map_slice.start, reader.voxel_count), dtype)
        for volume, map_values in zip(chunk, maps[map_slice]):
            volume[voxel_indices] = map_values
        return chunk

    def generate_factories() -> Iterator[ChunkFactory]:
        """Yield a factory for each chunk of maps, or a single factory for a voxel-major image."""
        if reader.is_voxel_major:
            yield lambda: expand_maps(slice(0, len(maps))).T
            return
        maps_per_chunk = max(CHUNK_VALUE_COUNT // reader.voxel_count, 1)
        for map_slice in parallel.split_range(len(maps), maps_per_chunk):
            yield partial(expand_maps, map_slice)

    return LazyImage(reader, len(maps), generate_factories, dtype=dtype)


def build_single_map_image(reader: ImageReader, voxel_indices: Array, values: Array, dtype: str = "<f4") -> LazyImage:
    """Return a 3D image with `values` at `voxel_indices`, and zero elsewhere."""
    return replace(build_maps_image(reader, voxel_indices, [values], dtype), volume_count=None)


def build_mask_image(reader: ImageReader, voxel_indices: Array) -> LazyImage:
    """Return a 3D image that is 1 at `voxel_indices` and 0 elsewhere, as uint8, or as float32 for CIFTI."""
    dtype = "<f4" if reader.is_voxel_major else "u1"
    return build_single_map_image(reader, voxel_indices, np.ones(len(voxel_indices)), dtype)
