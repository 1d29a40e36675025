"""The size limits of an image, and the estimate of a job's peak memory."""

import math
from contextlib import suppress
from dataclasses import dataclass

import psutil

from fmri_tcca import parallel
from fmri_tcca.errors import InputError, LimitError
from fmri_tcca.io.images.reader import ImageReader, format_shape
from fmri_tcca.method import drift
from fmri_tcca.method.decomposition.subspace import choose_component_count
from fmri_tcca.method.preprocessing.voxel_selection import get_region_sample_size
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.parameters import MAX_GRID_VOXELS, MAX_TR_S, MAX_VOLUMES, MIN_VOLUMES, ExecutionOptions, Settings

MIN_BRAIN_FRACTION = 0.1  # of the voxels in the grid
TYPICAL_BRAIN_FRACTION = 0.35  # of the voxels in the grid
TYPICAL_CENSORED_FRACTION = 0.25  # of the volumes, for a high-motion participant
AUDITED_VOXEL_COUNT = 24_000  # the voxels in which an audit fits its models, and their neighbours
MAX_CONCURRENT_SERIES_BYTES = 48 * 2**20  # the fit of a larger series keeps all threads busy
BRIEF_AUDIT_COPY_COUNT = 4  # the number of copies of the series that denoising with an audit holds at one time

GIB = 2**30
FLOAT32_BYTES = 4
BASE_BYTES = 200 * 2**20  # Python, the libraries and the threads' buffers
BYTES_PER_GRID_VOXEL = 64
BYTES_PER_MAP_VALUE = 16  # for each voxel and component
RETROICOR_BYTES_PER_VOXEL = 512  # eight arrays of 16 amplitudes in float32
BYTES_PER_TABLE_CELL = 80  # a confound value, as text of up to 20 characters and in float64, while it is converted
BYTES_PER_CONNECTOME_VALUE = 128  # for each parcel, and each parcel or volume: several arrays, and their text
FILTER_BYTES_PER_VOXEL = 96  # of the grid: 16 volumes in float32, and the voxels' indices and ranges
# For each voxel and volume:
BYTES_PER_UNSTREAMED_VALUE = 12  # of an image that must be read completely
BYTES_PER_REGION_VALUE = 32  # of the scalp and background samples
BYTES_PER_THERMAL_VALUE = 3
BYTES_PER_AUDITED_VALUE = 16
# For each cosine that the low-pass filter retains:
LOW_PASS_BYTES_PER_VOXEL = 4
LOW_PASS_BYTES_PER_VOLUME = 32
# For each high-pass cosine and each censored volume:
REGRESSOR_BYTES_PER_VOXEL = 12
REGRESSOR_BYTES_PER_VOLUME = 64


@dataclass(frozen=True)
class MemoryFactors:
    """The factors that determine a job's memory, besides its image and its settings.

    The defaults of `tr_s` and `censored_count` are conservative, for use before the actual values are known.
    """

    voxel_count: float  # in the mask
    copy_count: int = 1  # the number of copies of the series held at one time; more than 1 only for an audit
    has_echoes: bool = False
    has_recordings: bool = False
    parcel_count: int = 0
    tr_s: float = MAX_TR_S
    censored_count: int | None = None  # in volumes; None if unknown
    confound_column_count: int = 0  # the table's columns, plus those selected by `confound_columns`


def count_series_copies(options: ExecutionOptions) -> int:
    """Return the number of copies of the series that denoising with `options` holds at one time."""
    return BRIEF_AUDIT_COPY_COUNT if options.audit else 1


def estimate_memory(reader: ImageReader, settings: Settings, factors: MemoryFactors) -> int:
    """Return the peak memory in bytes to denoise the image in `reader`. `docs/limits.md` gives the formula."""
    voxel_count = factors.voxel_count
    grid_voxel_count = reader.voxel_count
    volume_count = reader.volume_count
    component_count = settings.components or choose_component_count(grid_voxel_count, volume_count, TUNING)
    band_start, band_stop = drift.compute_band_edges(
        volume_count, factors.tr_s, settings.high_pass_s, settings.low_pass
    )
    censored_count = (
        TYPICAL_CENSORED_FRACTION * volume_count * bool(settings.censor or settings.censor_dvars)
        if factors.censored_count is None
        else factors.censored_count
    )
    regressor_count = band_start - 1 + censored_count

    series_bytes = FLOAT32_BYTES * voxel_count * volume_count * factors.copy_count * (1 + factors.has_echoes)
    map_bytes = BYTES_PER_MAP_VALUE * voxel_count * component_count
    region_bytes = BYTES_PER_REGION_VALUE * volume_count * min(voxel_count, get_region_sample_size(volume_count))
    unstreamed_bytes = 0 if reader.is_streamable else BYTES_PER_UNSTREAMED_VALUE * grid_voxel_count * volume_count
    grid_bytes = BYTES_PER_GRID_VOXEL * grid_voxel_count
    table_bytes = BYTES_PER_TABLE_CELL * volume_count * factors.confound_column_count
    connectome_bytes = BYTES_PER_CONNECTOME_VALUE * factors.parcel_count * (factors.parcel_count + volume_count)

    thermal_bytes = BYTES_PER_THERMAL_VALUE * voxel_count * volume_count * settings.thermal
    bytes_per_cosine = LOW_PASS_BYTES_PER_VOXEL * voxel_count + LOW_PASS_BYTES_PER_VOLUME * volume_count
    low_pass_bytes = bytes_per_cosine * band_stop * bool(settings.low_pass)
    bytes_per_regressor = REGRESSOR_BYTES_PER_VOXEL * voxel_count + REGRESSOR_BYTES_PER_VOLUME * volume_count
    retroicor_bytes = RETROICOR_BYTES_PER_VOXEL * voxel_count * factors.has_recordings
    option_bytes = thermal_bytes + low_pass_bytes + retroicor_bytes + bytes_per_regressor * regressor_count

    audit_bytes = 0.0
    if factors.copy_count > 1:
        audit_bytes = BYTES_PER_AUDITED_VALUE * volume_count * min(voxel_count, AUDITED_VOXEL_COUNT) + option_bytes

    outside_mask_bytes = 0.0
    has_high_pass = band_start > 1
    has_low_pass = band_stop < volume_count
    if has_high_pass or has_low_pass:
        coefficient_count = band_stop if has_low_pass else regressor_count
        coefficient_bytes = FLOAT32_BYTES * (grid_voxel_count - voxel_count) * coefficient_count
        outside_mask_bytes = coefficient_bytes + FILTER_BYTES_PER_VOXEL * grid_voxel_count

    return int(
        BASE_BYTES
        + series_bytes
        + map_bytes
        + region_bytes
        + unstreamed_bytes
        + grid_bytes
        + option_bytes
        + outside_mask_bytes
        + table_bytes
        + connectome_bytes
        + audit_bytes
    )


def get_available_memory() -> int:
    """Return the minimum, in bytes, of the physical memory, the address-space limit and the cgroup limits."""
    limits_bytes = [psutil.virtual_memory().total]
    if psutil.LINUX:
        soft_limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        limits_bytes.append(soft_limit)
    for directory in parallel.list_cgroup_directories("memory"):
        for filename in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # The file may be absent, or contain "max".
                limits_bytes.append(int((directory / filename).read_text()))
    return int(min(limit for limit in limits_bytes if limit > 0))


def can_fit_concurrently(series_bytes: int) -> bool:
    """Return whether a series of `series_bytes` is small, and the memory suffices to fit it on every thread at once."""
    required_bytes = (parallel.get_thread_count() + 1) * (BASE_BYTES + BRIEF_AUDIT_COPY_COUNT * series_bytes)
    return series_bytes <= MAX_CONCURRENT_SERIES_BYTES and required_bytes <= get_available_memory()


def require_size(reader: ImageReader) -> None:
    """Raise `InputError` if the image in `reader` has too few volumes, and `LimitError` if it is too large."""
    if reader.volume_count < MIN_VOLUMES:
        raise InputError(f"{reader.name} has too few volumes: {reader.volume_count}. The minimum is {MIN_VOLUMES}.")
    if reader.volume_count > MAX_VOLUMES or reader.voxel_count > MAX_GRID_VOXELS:
        shape = format_shape((*reader.grid_shape, reader.volume_count))
        raise LimitError(
            f"{reader.name} has shape {shape}, which exceeds the limit of {MAX_GRID_VOXELS:,} voxels or "
            f"{MAX_VOLUMES:,} volumes. Crop it, or denoise its runs separately."
        )


def require_memory(reader: ImageReader, required_bytes: int, limit_bytes: int | None = None) -> None:
    """Raise `LimitError` if `required_bytes` exceeds the available memory or `limit_bytes`."""
    available_bytes = min(get_available_memory(), limit_bytes or math.inf)
    if required_bytes > available_bytes:
        raise LimitError(
            f"{reader.name} needs at least {required_bytes / GIB:.1f} GiB of memory, but only "
            f"{available_bytes / GIB:.1f} GiB is available. Allocate more memory, or give a smaller `mask`."
        )
