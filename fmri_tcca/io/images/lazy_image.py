"""Output images that are computed chunk by chunk, either into a file or into memory."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np
from nibabel.brikhead import AFNIImage
from nibabel.cifti2 import Cifti2Header, Cifti2Image, ScalarAxis, SeriesAxis
from nibabel.freesurfer.mghformat import MGHImage
from nibabel.gifti import GiftiDataArray, GiftiImage, GiftiMetaData
from nibabel.nifti1 import Nifti1Extension, Nifti1Image, Nifti1Pair
from nibabel.nifti2 import Nifti2Header, Nifti2Image

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.io.images import gzip
from fmri_tcca.io.images.reader import ImageReader
from fmri_tcca.io.images.timing import NIFTI_TIME_UNIT_MASK, NIFTI_TIME_UNITS_S, get_header_tr_s

# Returns consecutive volumes with shape (volume_count, voxel_count), or for CIFTI consecutive voxels, transposed.
type ChunkFactory = Callable[[], Array]

AFNI_EXTENSION_CODE = 4  # in a NIfTI header
DENSE_CIFTI_INTENTS = ("ConnDenseSeries", "ConnDenseScalar")
PARCEL_CIFTI_INTENTS = ("ConnParcelSries", "ConnParcelScalr")  # abbreviated as in the CIFTI standard
NIFTI1_MAX_SIZE = 32767  # NIfTI-1 stores dimensions as int16
NIFTI_SPACE_UNIT_MASK = 0x07  # bits of xyzt_units
NIFTI_UNIT_MM = 2
NIFTI_UNIT_SECONDS = 8
TR_TOLERANCE_S = 5e-4
MAX_ACQUISITION_TR_RATIO = 1.001  # the total duration of the slices over the TR, with a margin for rounding


@dataclass(frozen=True)
class LazyImage:
    """An image on the grid of an input image, whose data are computed when it is built or written."""

    reader: ImageReader  # the input image, which supplies the grid and the header
    volume_count: int | None  # None for a 3D image
    chunk_factories: Callable[[], Iterator[ChunkFactory]]
    is_series: bool = False  # a time series keeps the input's full shape and header
    tr_s: float | None = None  # overrides the TR in the input's header
    dtype: str = "<f4"
    is_mgh: bool = False  # use FreeSurfer's MGH format instead of NIfTI

    def build_image(self) -> Any:
        """Compute all chunks, and return an in-memory nibabel image."""
        matrix_shape = (self.volume_count or 1, self.reader.voxel_count)
        matrix = np.empty(matrix_shape[::-1] if self.reader.is_voxel_major else matrix_shape, self.dtype)
        start = 0
        for chunk in parallel.map_parallel(lambda make_chunk: make_chunk(), self.chunk_factories()):
            matrix[start : start + len(chunk)] = chunk
            start += len(chunk)
        if self.reader.is_voxel_major:
            return Cifti2Image(matrix.T, *self.build_cifti_headers())
        if self.reader.is_surface:
            return self.build_gifti(matrix.astype(np.float32, copy=False))
        data = matrix.T.reshape(self.shape, order="F")
        return self.build_mgh(data) if self.is_mgh else self.build_nifti(data)

    def write(self, file: IO[bytes], is_compressed: bool) -> None:
        """Write the image to `file`, with gzip compression if `is_compressed`.

        NIfTI and CIFTI are streamed. MGH and GIFTI are built in memory first, and GIFTI ignores `is_compressed`.
        """
        if self.is_mgh:
            gzip.write_chunks(file, [lambda: memoryview(self.build_image().to_bytes())], is_compressed)
        elif isinstance(self.reader.image, GiftiImage):
            self.build_image().to_stream(file)
        else:
            data_factories = (partial(serialise_chunk, make_chunk) for make_chunk in self.chunk_factories())
            gzip.write_chunks(
                file, chain[Callable[[], memoryview]]([self.serialise_header], data_factories), is_compressed
            )

    def serialise_header(self) -> memoryview:
        """Return the bytes that precede the data in a NIfTI file, or in a CIFTI file, which is a NIfTI-2 file."""
        if self.reader.is_voxel_major:
            cifti_header, header = self.build_cifti_headers()
            header.extensions.append(Nifti1Extension("cifti", cifti_header.to_xml()))
        else:
            header = self.build_nifti(make_placeholder(self.shape, self.dtype)).header
        header.set_slope_inter(1, 0)
        buffer = io.BytesIO()
        header.write_to(buffer)
        return buffer.getbuffer()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the data array in a volumetric format."""
        if self.is_series and self.reader.time_axis:
            return tuple(map(int, self.reader.data.shape))
        return self.reader.grid_shape if self.volume_count is None else (*self.reader.grid_shape, self.volume_count)

    @property
    def image_class(self) -> Any:
        """The nibabel class of the output image."""
        input_image = self.reader.image
        if self.reader.is_surface or self.is_mgh:
            return type(input_image)
        is_nifti2 = isinstance(input_image.header, Nifti2Header) or max(self.shape) > NIFTI1_MAX_SIZE
        return Nifti2Image if is_nifti2 else Nifti1Image

    @property
    def has_corrected_tr(self) -> bool:
        """Whether `tr_s` is set, and the TR in the input's header is missing or different."""
        if self.tr_s is None:
            return False
        header_tr_s = get_header_tr_s(self.reader) or np.inf
        return abs(header_tr_s - self.tr_s) > TR_TOLERANCE_S

    def build_nifti(self, data: Array) -> Any:
        """Return a NIfTI image of `data`, with the input's affine and a header derived from the input's."""
        input_image = self.reader.image
        is_nifti_input = isinstance(input_image, Nifti1Pair)
        input_header = input_image.header.as_byteswapped("<") if is_nifti_input else None
        image = self.image_class(data, input_image.affine, input_header, dtype=self.dtype)
        header = image.header
        header["cal_min"] = header["cal_max"] = header["vox_offset"] = 0
        extensions = getattr(input_image.header, "extensions", [])
        header.extensions[:] = [extension for extension in extensions if extension.get_code() != AFNI_EXTENSION_CODE]
        space_unit = int(header["xyzt_units"]) & NIFTI_SPACE_UNIT_MASK if is_nifti_input else NIFTI_UNIT_MM
        if not is_nifti_input:
            space_code = infer_space_code(input_image)
            image.set_sform(input_image.affine, space_code)
            image.set_qform(input_image.affine, space_code)
        if not self.is_series:
            header.extensions.clear()
            header["pixdim"][4:] = 1
            header["xyzt_units"] = space_unit
            header["intent_code"] = 0
        elif self.tr_s and (self.has_corrected_tr or not is_nifti_input):
            set_nifti_tr(header, self.tr_s, space_unit)
        return image

    def build_mgh(self, data: Array) -> Any:
        """Return a float32 MGH image of `data`, with the input's affine and header."""
        image = MGHImage(data, self.reader.image.affine, self.reader.image.header)
        image.set_data_dtype(np.float32)
        image.header["tr"] = 1000 * (self.tr_s or 0)  # MGH stores milliseconds.
        return image

    def build_cifti_headers(self) -> tuple[Cifti2Header, Any]:
        """Return the CIFTI header, and the header of the NIfTI-2 file that contains it."""
        input_header = self.reader.image.header
        volume_count = self.volume_count or 1
        row_axis = input_header.get_axis(0)
        if not self.is_series:
            row_axis = ScalarAxis([str(index + 1) for index in range(volume_count)])
        elif self.has_corrected_tr:
            row_axis = SeriesAxis(row_axis.start, self.tr_s, row_axis.size, "SECOND")
        cifti_header = Cifti2Header.from_axes([row_axis])
        cifti_header.matrix.append(input_header.get_index_map(1))
        cifti_header.matrix.metadata = input_header.matrix.metadata
        nifti_shape = (1, 1, 1, 1, volume_count, self.reader.voxel_count)
        nifti_header = Nifti2Image(make_placeholder(nifti_shape, self.dtype), None).header
        series_intent, scalar_intent = PARCEL_CIFTI_INTENTS if self.reader.is_parcellated else DENSE_CIFTI_INTENTS
        intent = series_intent if self.is_series else scalar_intent
        nifti_header.set_intent(intent, name=intent)
        return cifti_header, nifti_header

    def build_gifti(self, volumes: Array) -> GiftiImage:
        """Return a GIFTI image of `volumes`, which has shape (volume_count, vertex_count).

        A time series keeps the layout and the metadata of the input's data arrays.
        """
        input_image = self.reader.image
        if not self.is_series:
            return GiftiImage(meta=input_image.meta, darrays=[GiftiDataArray(volume) for volume in volumes])
        tr_metadata = {"TimeStep": f"{1000 * self.tr_s:g}"} if self.tr_s and self.has_corrected_tr else {}
        data_arrays = []
        for block, input_array in zip(np.split(volumes, len(input_image.darrays)), input_image.darrays):
            data = block.T.reshape(input_array.data.shape)
            data_arrays.append(GiftiDataArray(data, input_array.intent, meta={**input_array.meta, **tr_metadata}))
        metadata = {**input_image.meta, **tr_metadata} if "TimeStep" in input_image.meta else input_image.meta
        return GiftiImage(meta=GiftiMetaData(metadata), darrays=data_arrays)


def set_nifti_tr(header: Any, tr_s: float, space_unit: int) -> None:
    """Set the TR of a NIfTI `header` in place, and convert its other time fields to seconds.

    `space_unit` is the NIfTI code of the spatial unit, which shares a field with the time unit.
    """
    unit_s = NIFTI_TIME_UNITS_S.get(int(header["xyzt_units"]) & NIFTI_TIME_UNIT_MASK, 1)
    has_slice_axis = header.get_dim_info()[2] is not None
    slice_count = header.get_n_slices() if has_slice_axis else 1
    header["toffset"] = header["toffset"] * unit_s
    header["slice_duration"] = header["slice_duration"] * unit_s
    if header["slice_duration"] * slice_count > MAX_ACQUISITION_TR_RATIO * tr_s:
        # The slices do not fit in the TR, so their duration is wrong by the same factor as the header's TR.
        header["slice_duration"] *= tr_s / (header["pixdim"][4] * unit_s or np.inf)
    header["pixdim"][4] = tr_s
    header["xyzt_units"] = space_unit | NIFTI_UNIT_SECONDS


def infer_space_code(image: Any) -> str:
    """Return the NIfTI sform and qform code for the coordinate space of an `image` in another format.

    The default is "scanner", because AFNI interprets any other code as a template space.
    """
    if isinstance(image, AFNIImage):
        space = str(image.header.info.get("TEMPLATE_SPACE", "ORIG")).upper()
        if space.startswith("MNI"):
            return "mni"
        if space != "ORIG" or "+tlrc" in (image.get_filename() or ""):
            return "talairach"
    return "scanner"


def make_placeholder(shape: tuple[int, ...], dtype: str) -> Array:
    """Return a read-only array of zeros with `shape` and `dtype`, which allocates only one element."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def serialise_chunk(make_chunk: ChunkFactory) -> memoryview:
    """Call `make_chunk`, and return the bytes of its result in C order."""
    return np.ascontiguousarray(make_chunk()).data.cast("B")
