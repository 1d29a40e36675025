"""Validation and chunked reading of any image format that nibabel supports, as flattened volumes."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.brikhead import AFNIArrayProxy
from nibabel.cifti2 import Cifti2Image, SeriesAxis
from nibabel.filebasedimages import FileBasedImage
from nibabel.gifti import GiftiImage
from nibabel.minc1 import Minc1Image
from nibabel.openers import ImageOpener

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images import gzip
from fmri_tcca.io.images.scratch import ScratchFile
from fmri_tcca.io.paths import convert_read_errors, filter_paths
from fmri_tcca.parameters import ImageLike

CHUNK_VALUE_COUNT = 2**19  # values per read: enough to amortise the call overhead, and few compared with the series
MIN_IN_MEMORY_CHUNK_VOLUMES = 16
AFFINE_TOLERANCE = 1e-3  # between the 3D volumes of one run
IN_MEMORY_NAME = "the image"  # the name of an image that has no file


@dataclass(frozen=True)
class ImageReader:
    """A view of an image as a series of volumes, each flattened in Fortran order as in a NIfTI file."""

    name: str  # the path or IN_MEMORY, for messages
    image: Any  # the nibabel image
    data: Any  # an array or a nibabel array proxy
    time_axis: int  # equal to the number of dimensions of `data` if it has no time axis
    wait_for_volumes: Callable[[int], None] = lambda volume_count: None  # blocks until that many are readable

    @property
    def volume_count(self) -> int:
        """The number of volumes, which is 1 for an image without a time axis."""
        return int(self.data.shape[self.time_axis]) if self.time_axis < len(self.data.shape) else 1

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The shape of one volume: (vertex_count,) for a surface, and otherwise three sizes."""
        sizes = tuple(int(size) for axis, size in enumerate(self.data.shape) if axis != self.time_axis)
        return sizes[:1] if self.is_surface else (*sizes, 1, 1)[:3]

    @property
    def voxel_count(self) -> int:
        """The number of voxels, vertices or parcels in one volume."""
        return math.prod(self.grid_shape)

    @property
    def is_surface(self) -> bool:
        """Whether the format is CIFTI or GIFTI."""
        return isinstance(self.image, Cifti2Image | GiftiImage)

    @property
    def is_volumetric(self) -> bool:
        """Whether the grid has two or more dimensions, unlike the vertices that FreeSurfer stores in volume formats."""
        return sum(size > 1 for size in self.grid_shape) >= 2

    @property
    def is_streamable(self) -> bool:
        """Whether the data can be read from the file in chunks."""
        return isinstance(self.data, ArrayProxy)

    @property
    def is_voxel_major(self) -> bool:
        """Whether each voxel's time series is contiguous, as in CIFTI, rather than each volume."""
        return isinstance(self.image, Cifti2Image)

    @property
    def is_parcellated(self) -> bool:
        """Whether the image is a CIFTI image of parcels."""
        if not isinstance(self.image, Cifti2Image):
            return False
        return bool(self.image.header.get_index_map(1).indices_map_to_data_type == "CIFTI_INDEX_TYPE_PARCELS")

    def split_volumes(self, start: int = 0) -> list[slice]:
        """Split the volumes from index `start` onwards into slices of an efficient size for reading."""
        min_chunk_size = 1 if self.is_streamable else MIN_IN_MEMORY_CHUNK_VOLUMES
        chunk_size = max(CHUNK_VALUE_COUNT // self.voxel_count, min_chunk_size)
        offsets = parallel.split_range(self.volume_count - start, chunk_size)
        return [slice(start + offset.start, start + offset.stop) for offset in offsets]

    def read_volumes(self, volume_slice: slice) -> Array:
        """Return the volumes in `volume_slice`, with shape (volume_count, voxel_count).

        The header's scaling is applied, and determines the dtype. The result may be a view, so do not modify it.
        """
        self.wait_for_volumes(volume_slice.stop)
        if self.time_axis == len(self.data.shape):
            return np.asarray(self.data[...]).reshape(1, -1, order="F")
        index = (slice(None),) * self.time_axis + (volume_slice,)
        chunk = np.moveaxis(self.data[index], self.time_axis, -1)
        return np.asarray(chunk).reshape(self.voxel_count, -1, order="F").T

    def split_voxels(self) -> list[slice]:
        """Split the voxels of a voxel-major image into slices of an efficient size for reading."""
        chunk_size = max(CHUNK_VALUE_COUNT // self.volume_count, 1)
        return parallel.split_range(self.voxel_count, chunk_size)

    def read_voxels(self, voxel_slice: slice) -> Array:
        """Return the series in `voxel_slice` of a voxel-major image, with shape (voxel_count, volume_count).

        As in `read_volumes`, the result is scaled and must not be modified.
        """
        self.wait_for_volumes(self.volume_count)
        return np.asarray(self.data[:, voxel_slice]).T


def find_row_range(voxel_indices: Array, voxel_slice: slice) -> slice:
    """Return the slice of the ascending `voxel_indices` whose values are within `voxel_slice`."""
    return slice(*np.searchsorted(voxel_indices, [voxel_slice.start, voxel_slice.stop]))


def read_header(image_like: ImageLike) -> ImageReader:
    """Open an image, and validate from its header that it holds real values on a grid or a surface.

    `image_like` is a path, a nibabel image, or a list that `stack_volumes` accepts.
    """
    if isinstance(image_like, list | tuple):
        return stack_volumes(image_like)
    if not isinstance(image_like, str | os.PathLike | FileBasedImage):
        raise InputError(
            f"An image must be a path or a nibabel image; got {type(image_like).__name__}. "
            "Convert an array with nibabel.Nifti1Image(array, affine)."
        )
    image: Any = image_like
    if isinstance(image_like, FileBasedImage):
        name = str(image.get_filename() or IN_MEMORY_NAME)
    else:
        name = os.fspath(image_like)
        with convert_read_errors(Path(name), "an image"):
            # Open the file first, because nibabel reports a permission error as an unknown file type.
            Path(name).open("rb").close()
            image = nib.load(image_like)
    if isinstance(image, GiftiImage):
        return ImageReader(name, image, stack_gifti_arrays(name, image), 0)
    header_dtype = np.dtype(image.get_data_dtype())
    array_dtype = np.dtype(getattr(image.dataobj, "dtype", "f"))
    if header_dtype.kind not in "iufb" or array_dtype.kind == "c":
        raise InputError(f"{name} contains complex or RGB values. Use the magnitude image.")
    non_spatial_axis_count = np.count_nonzero(np.array(image.shape[3:]) > 1)
    if min(image.shape) < 1 or non_spatial_axis_count > 1:
        raise InputError(
            f"{name} has shape {format_shape(image.shape)}; expected one 4D series, such as a single echo."
        )
    affine = getattr(image, "affine", None)
    if affine is not None and not np.isfinite(affine).all():
        raise InputError(f"{name} has an affine that is not finite. Fix the qform and sform in its header.")
    return ImageReader(name, image, image.dataobj, find_time_axis(image))


def stack_volumes(images: Sequence[ImageLike]) -> ImageReader:
    """Return a reader for `images`, which holds either a single run or the 3D volumes of one run."""
    if len(images) == 1:
        return read_header(images[0])
    readers = [read_image(image_like) for image_like in images]
    if not readers or any(reader.volume_count != 1 or reader.is_surface for reader in readers):
        raise InputError("A list of images must be the 3D volumes of one run. Denoise multiple runs separately.")
    first_image = readers[0].image
    grid_shape = readers[0].grid_shape
    for reader in readers:
        has_same_affine = np.allclose(reader.image.affine, first_image.affine, atol=AFFINE_TOLERANCE)
        if reader.grid_shape != grid_shape or not has_same_affine:
            raise InputError(
                f"{reader.name} is on a different grid from the first volume. Reslice the volumes to one grid."
            )
    volumes = np.concatenate([reader.read_volumes(slice(1)) for reader in readers], dtype=np.float32)
    data = volumes.T.reshape((*grid_shape, -1), order="F")
    image = nib.Nifti1Image(data, first_image.affine, first_image.header)
    image.header.set_data_dtype(np.float32)
    image.header["pixdim"][4] = 0  # The header of a single volume does not specify the TR.
    return read_header(image)


def find_time_axis(image: Any) -> int:
    """Return the index of the time axis of `image`, or its number of dimensions if it has no time axis."""
    dimension_count = len(image.shape)
    if isinstance(image, Cifti2Image) or (isinstance(image, Minc1Image) and dimension_count == 4):
        return 0
    if dimension_count <= 3:
        return dimension_count
    return 3 + int(np.argmax(image.shape[3:]))


def stack_gifti_arrays(name: str, image: GiftiImage) -> Array:
    """Return the data of `image` with shape (volume_count, vertex_count), using `name` in error messages."""
    arrays: list[Any] = [data_array.data for data_array in image.darrays]
    intents = {nib.nifti1.intent_codes.label[data_array.intent] for data_array in image.darrays}
    is_mesh = bool(intents & {"pointset", "triangle"})
    if is_mesh or len({array.shape for array in arrays}) != 1:
        raise InputError(f"{name} does not contain one value per vertex and volume. Pass a mesh as `surface`.")
    return np.concatenate([array.reshape(len(array), -1).T for array in arrays])


def require_series(reader: ImageReader) -> None:
    """Raise InputError unless the image is a time series."""
    image = reader.image
    if isinstance(image, Cifti2Image) and not (image.ndim == 2 and isinstance(image.header.get_axis(0), SeriesAxis)):
        raise InputError(f"{reader.name} is CIFTI but not a time series. Use a .dtseries.nii or .ptseries.nii file.")
    if reader.volume_count == 1:
        raise InputError(
            f"{reader.name} is a single 3D volume ({format_shape(reader.grid_shape)}). Use the 4D time series."
        )


def format_shape(shape: tuple[int, ...]) -> str:
    """Return `shape` as text, such as "64×64×30"."""
    return "×".join(map(str, shape))


def get_data_path(reader: ImageReader) -> Path | None:
    """Return the path that the reader's array proxy reads, or None if it has no proxy on a path."""
    paths = filter_paths(reader.data.file_like) if isinstance(reader.data, ArrayProxy) else []
    return paths[0] if paths else None


def require_complete_file(reader: ImageReader) -> None:
    """Raise InputError if the file is too small for the data that its header declares, without reading the data."""
    path = get_data_path(reader)
    if path and path.suffix.lower() not in (".bz2", ".zst"):
        max_compression_ratio = gzip.MAX_COMPRESSION_RATIO if gzip.is_gzip(path) else 1
        with convert_read_errors(path, "an image"):
            max_bytes = path.stat().st_size * max_compression_ratio
        if max_bytes < count_required_bytes(reader, reader.volume_count):
            raise make_truncation_error(reader)


def count_required_bytes(reader: ImageReader, volume_count: int) -> int:
    """Return the uncompressed size in bytes of the header and the first `volume_count` volumes."""
    return int(reader.data.offset) + reader.voxel_count * volume_count * int(reader.data.dtype.itemsize)


def make_truncation_error(reader: ImageReader) -> InputError:
    """Return the error for a file that contains less data than its header declares."""
    return InputError(
        f"{reader.name} is truncated: its header declares {format_shape(reader.data.shape)} values, "
        "but the file contains fewer. Copy or download it again."
    )


def open_data(
    reader: ImageReader,
    stack: ExitStack,
    progress: Callable[[float], None] = lambda _: None,
) -> ImageReader:
    """Return a reader with fast random access to the data, which is valid until `stack` closes.

    Reading the last volume verifies the file's length and CRC. `progress` receives the decompressed fraction of a
    gzip file.
    """
    if isinstance(reader.data, np.ndarray):
        return reader
    path = get_data_path(reader)
    if path is None:
        with convert_read_errors(Path() if reader.name == IN_MEMORY_NAME else Path(reader.name), "an image"):
            return replace(reader, data=np.asarray(reader.data))
    with convert_read_errors(path, "an image"):
        total_bytes = count_required_bytes(reader, reader.volume_count)
        file, wait_for_bytes = open_uncompressed(path, total_bytes, stack, progress)

    def wait_for_volumes(volume_count: int) -> None:
        """Block until the first `volume_count` volumes are readable, and raise InputError if the file ends first."""
        required_bytes = count_required_bytes(reader, volume_count)
        if wait_for_bytes(required_bytes) < required_bytes:
            raise make_truncation_error(reader)

    return replace(reader, data=make_array_proxy(file, reader), wait_for_volumes=wait_for_volumes)


def make_array_proxy(file: IO[bytes] | ScratchFile, reader: ImageReader) -> Any:
    """Return a copy of the reader's nibabel array proxy that reads from `file`."""
    proxy = reader.data
    if isinstance(proxy, AFNIArrayProxy):  # AFNI has a separate scale factor for each volume.
        return AFNIArrayProxy(file, reader.image.header)
    return ArrayProxy(file, (proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter), order=proxy.order)


def open_uncompressed(
    path: Path, required_bytes: int, stack: ExitStack, progress: Callable[[float], None]
) -> tuple[IO[bytes] | ScratchFile, Callable[[int], int]]:
    """Return a file with the uncompressed content of `path`, and a function that waits for its bytes.

    The function blocks until the requested number of bytes is readable or the file ends, and returns the number that
    is readable. `required_bytes` is the size that the image's header declares.
    """
    if gzip.is_gzip(path):
        decompressor = gzip.get_decompressor(path, stack, required_bytes, progress)
        return decompressor.file, decompressor.wait_for_bytes
    if path.suffix.lower() in ImageOpener.compress_ext_map:
        file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with ImageOpener(str(path)) as compressed_file:
            shutil.copyfileobj(compressed_file, file)
    else:
        file = stack.enter_context(path.open("rb"))
    file_size = file.seek(0, os.SEEK_END)
    return file, lambda _: file_size


def read_image(image_like: ImageLike) -> ImageReader:
    """Validate a small image, and return a reader with all its data in memory."""
    reader = read_header(image_like)
    require_complete_file(reader)
    with ExitStack() as stack:
        open_reader = open_data(reader, stack)
        open_reader.wait_for_volumes(reader.volume_count)
        return replace(reader, data=np.asarray(open_reader.data).copy())


def list_image_files(value: object) -> list[Path]:
    """Return the files of `value`, which is a path, an image or a flat list of them; none for in-memory objects."""
    if isinstance(value, list | tuple):
        items = [item for item in value if not isinstance(item, list | tuple)]
        return [path for item in items for path in list_image_files(item)]
    if isinstance(value, FileBasedImage):
        return [Path(holder.filename) for holder in value.file_map.values() if holder.filename]
    return filter_paths(value)
