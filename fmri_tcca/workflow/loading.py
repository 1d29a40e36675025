"""Load the data of a validated run. `method.preprocessing` selects the volumes and voxels to read."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass
from functools import partial

from isal import isal_zlib

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images import echoes, masks, matrices
from fmri_tcca.io.images.reader import ImageReader, open_data
from fmri_tcca.method.diagnostics.echo_amplitudes import count_sample_voxels
from fmri_tcca.method.preprocessing import (
    censoring,
    echo_evidence,
    masking,
    screening,
    validation,
    volume_classification,
    voxel_selection,
)
from fmri_tcca.method.run_context import RegionSample, RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import ExecutionOptions, Settings
from fmri_tcca.workflow import limits
from fmri_tcca.workflow.validation import RunInputs, require_degrees_of_freedom, require_duration
lazy from fmri_tcca.io.images.atlas import MappedAtlas, map_atlas
lazy from fmri_tcca.io.images.slice_timing import find_slice_timing
lazy from fmri_tcca.method.diagnostics.connectivity import Parcellation
lazy from fmri_tcca.workflow.parcels import build_parcellation


@dataclass(frozen=True)
class LoadedRun:
    """A loaded run: the method's context, and the mapping from its voxels to the image."""

    run_inputs: RunInputs
    reader: ImageReader  # decompressed
    context: RunContext
    voxel_indices: Array  # shape (voxel_count,): the indices of the fitted voxels in a flat volume
    mean: Array  # shape (grid_voxel_count,): the mean of a sample of the initial volumes
    excluded_voxel_count: int  # the number of voxels that are excluded only because they are constant or non-finite
    checksum: str  # the CRC-32 of the fitted series
    brain_covered: float | None  # the fraction of the segmented brain that is fitted
    parcellation: Parcellation | None


@dataclass(frozen=True)
class MaskedSeries:
    """The series inside a mask and in the regions outside the brain, including constant and non-finite voxels."""

    mask: masking.Mask
    series: Array  # shape (voxel_count, volume_count)
    outside_regions: Mapping[str, RegionSample]


def load_run(
    run_inputs: RunInputs, settings: Settings, options: ExecutionOptions, stack: ExitStack, copy_count: int = 1
) -> tuple[LoadedRun, Array]:
    """Read the run in `run_inputs`, and return it with its series, of shape (voxel_count, volume_count).

    The series excludes the dummy volumes. `stack` owns the open files. `copy_count` is the number of copies of the
    series that the caller will hold, for the memory check.
    """
    reader = open_data(run_inputs.reader, stack, partial(options.report_progress, "reading"))
    atlas = run_inputs.atlas
    if atlas is not None and not isinstance(atlas, MappedAtlas):
        atlas = map_atlas(atlas, reader)
    parcel_count = 0 if atlas is None else len(atlas.parcels.labels)
    geometry = read_geometry(reader)
    canonical_order = geometry.canonical_order

    def require_memory(voxel_count: int) -> None:
        """Reject a mask of `voxel_count` voxels if the job would exceed the memory limit."""
        required_bytes = run_inputs.estimate_memory(settings, voxel_count, copy_count, parcel_count)
        limits.require_memory(reader, required_bytes, options.memory_limit)

    volume_selection = find_steady_volumes(run_inputs, reader, canonical_order)
    masked_series = read_series(reader, geometry, run_inputs.mask, volume_selection, require_memory)
    volume_selection = run_inputs.volume_selection or screen_volumes(
        run_inputs, reader, canonical_order, masked_series.series, volume_selection
    )

    is_fitted = voxel_selection.find_varying_voxels(masked_series.series, volume_selection.is_usable)
    validation.require_finite_majority(reader.name, masked_series.series, is_fitted, volume_selection.is_usable)
    validation.require_voxel_count(reader.name, int(is_fitted.sum()))
    series = voxel_selection.compact_series(masked_series.series, is_fitted)
    voxel_indices = masked_series.mask.voxel_indices[is_fitted]

    context = RunContext(
        tr_s=run_inputs.timing.tr_s,
        volume_selection=volume_selection,
        layout=build_layout(run_inputs, canonical_order, masked_series.mask, voxel_indices),
        regressors=run_inputs.regressors.take_volumes(volume_selection.steady_state_slice),
        outside_regions=masking.filter_region_voxels(masked_series.outside_regions, volume_selection.is_usable),
        is_tr_certain=run_inputs.timing.is_certain,
        echo_times_s=run_inputs.echo_times_s,
    )
    if context.regressors.phases:
        context = replace(context, slice_timing=find_slice_timing(reader, run_inputs.metadata, context.tr_s))
    if settings.censor_dvars and run_inputs.regressors.dvars is None:
        run_inputs, context = add_measured_dvars(run_inputs, context, series)
    context = censoring.censor_volumes(context, settings)
    validate_run_lengths(reader, context, settings)
    if run_inputs.echoes:
        run_inputs, context = load_echoes(run_inputs, context, series, voxel_indices)
    parcellation = None
    if atlas is not None:
        is_brain = context.layout.is_brain | run_inputs.has_brain_mask
        parcellation = build_parcellation(atlas, reader, voxel_indices, is_brain)

    run = LoadedRun(
        run_inputs=run_inputs,
        reader=reader,
        context=context,
        voxel_indices=voxel_indices,
        mean=masked_series.mask.statistics.mean,
        excluded_voxel_count=masking.count_excluded_voxels(masked_series.mask, is_fitted),
        checksum=f"{isal_zlib.crc32(series.T.data):08x}",
        brain_covered=masking.measure_brain_coverage(masked_series.mask, canonical_order, voxel_indices),
        parcellation=parcellation,
    )
    return run, series


def read_geometry(reader: ImageReader) -> masking.Geometry:
    """Return the spatial structure that the header in `reader` describes."""
    voxel_sizes_mm = masks.compute_canonical_voxel_sizes(reader) if reader.is_volumetric else None
    return masking.Geometry(masks.compute_canonical_order(reader), voxel_sizes_mm, reader.is_surface)


def find_steady_volumes(run_inputs: RunInputs, reader: ImageReader, canonical_order: Array) -> VolumeSelection:
    """Read the initial volumes, reject a phase image, and return a selection that excludes the dummy volumes."""
    tr_s = run_inputs.timing.tr_s
    volume_indices, voxel_indices = volume_classification.select_initial_sample(
        canonical_order, reader.volume_count, tr_s
    )
    initial_volumes = matrices.read_volumes(reader, volume_indices, voxel_indices)
    if not run_inputs.assume_bold:
        validation.require_magnitude(reader.name, initial_volumes)
    volume_selection = run_inputs.volume_selection
    if volume_selection is None:
        volume_selection = volume_classification.exclude_dummy_volumes(
            initial_volumes, reader.volume_count, tr_s, run_inputs.dummy_count
        )
    validation.require_volume_count(reader.name, len(volume_selection.is_usable))
    return volume_selection


def read_series(
    reader: ImageReader,
    geometry: masking.Geometry,
    user_mask: Array | None,
    volume_selection: VolumeSelection,
    require_memory: Callable[[int], None],
) -> MaskedSeries:
    """Read the series in `volume_selection` inside the flat `user_mask`, or inside an automatic mask if that is None.

    The mask is built from the initial volumes, so that reading overlaps decompression. If later volumes have signal
    in voxels that were blank, the mask is rebuilt and the series are read again. `require_memory` is called with the
    mask's voxel count before each read.
    """

    def read_statistics(volume_indices: Array) -> voxel_selection.VoxelStatistics:
        """Return each voxel's statistics over the steady-state volumes at `volume_indices`."""
        file_indices = volume_selection.to_file_indices(volume_indices)
        return voxel_selection.compute_voxel_statistics(matrices.read_volumes(reader, file_indices))

    def read_with_statistics(statistics: voxel_selection.VoxelStatistics) -> MaskedSeries:
        """Build the mask from `statistics`, and read its series."""
        mask = masking.build_mask(statistics, geometry, user_mask)
        require_memory(len(mask.voxel_indices))
        return read_masked_series(reader, geometry.canonical_order, mask, volume_selection)

    volume_count = len(volume_selection.is_usable)
    initial_statistics = read_statistics(voxel_selection.select_early_volumes(volume_count))
    masked_series = read_with_statistics(initial_statistics)
    completed_statistics = voxel_selection.merge_statistics(
        initial_statistics, read_statistics(voxel_selection.select_late_volumes(volume_count))
    )
    if completed_statistics is None:
        return masked_series
    del masked_series  # Otherwise two copies of the series would be in memory.
    return read_with_statistics(completed_statistics)


def read_masked_series(
    reader: ImageReader, canonical_order: Array, mask: masking.Mask, volume_selection: VolumeSelection
) -> MaskedSeries:
    """Read the series inside `mask` and in a sample of the regions outside the brain, in one pass over the image."""
    region_coordinates = masking.sample_outside_regions(mask.segmentation, len(volume_selection.is_usable))
    region_indices = [canonical_order[tuple(coordinates.T)] for coordinates in region_coordinates.values()]
    series, *region_series = matrices.read_voxel_series(reader, [mask.voxel_indices, *region_indices], volume_selection)
    outside_regions = {
        name: RegionSample(coordinates, values)
        for (name, coordinates), values in zip(region_coordinates.items(), region_series)
    }
    return MaskedSeries(mask, series, outside_regions)


def screen_volumes(
    run_inputs: RunInputs, reader: ImageReader, canonical_order: Array, series: Array, volume_selection: VolumeSelection
) -> VolumeSelection:
    """Return `volume_selection` with its outliers, run starts and baseline shifts, and reject interleaved acquisitions.

    `series` has shape (voxel_count, volume_count).
    """

    def read_images(file_indices: Array) -> Array:
        """Return the volumes at `file_indices` in RAS orientation, stacked on the first axis."""
        return matrices.read_volumes(reader, file_indices)[:, canonical_order]

    sample = screening.sample_finite_voxels(series)
    tr_s = run_inputs.timing.tr_s
    if not run_inputs.assume_bold:
        validation.require_single_series(reader.name, sample, tr_s, may_be_asl=not run_inputs.is_labelled_bold)
    return volume_classification.classify_volumes(sample, volume_selection, tr_s, run_inputs.run_starts, read_images)


def build_layout(
    run_inputs: RunInputs, canonical_order: Array, mask: masking.Mask, voxel_indices: Array
) -> VoxelLayout:
    """Return the layout of the voxels at `voxel_indices`, with neighbours from the grid or from a surface mesh."""
    reader = run_inputs.reader
    if reader.is_volumetric:
        if run_inputs.inputs.surface:
            raise InputError(f"`surface` requires CIFTI or GIFTI data, but {reader.name} is a volume. Omit `surface`.")
        return masking.build_grid_layout(voxel_indices, canonical_order, mask.segmentation)
    neighbour_table = None
    if run_inputs.needs_mesh and (meshes := run_inputs.inputs.surface or masks.find_standard_mesh(reader)):
        row_indices = masking.map_voxels_to_rows(voxel_indices, reader.voxel_count)
        neighbour_table = masks.build_surface_neighbours(meshes, reader, row_indices)
    return VoxelLayout(len(voxel_indices), None, neighbour_table)


def add_measured_dvars(run_inputs: RunInputs, context: RunContext, series: Array) -> tuple[RunInputs, RunContext]:
    """Return `run_inputs` and `context` with the DVARS of `series`, which is stored so that all spaces share it."""
    dvars = censoring.measure_standardised_dvars(series, context)[:, None]
    file_regressors = replace(run_inputs.regressors, dvars=context.volume_selection.pad_dummy_volumes(dvars))
    context = replace(context, regressors=replace(context.regressors, dvars=dvars))
    return replace(run_inputs, regressors=file_regressors), context


def validate_run_lengths(reader: ImageReader, context: RunContext, settings: Settings) -> None:
    """Raise `InputError` if `context`, or any concatenated run in it, has too few volumes or degrees of freedom."""
    require_duration(reader, settings, context.tr_s, int(context.is_usable.sum()))
    for run_slice in context.volume_selection.runs:
        is_usable = context.is_usable[run_slice]
        validation.require_volume_count(
            reader.name, int(is_usable.sum()), is_concatenated=bool(context.volume_selection.run_starts)
        )
        require_degrees_of_freedom(reader, settings, context.tr_s, context.regressors, is_usable)


def load_echoes(
    run_inputs: RunInputs, context: RunContext, series: Array, voxel_indices: Array
) -> tuple[RunInputs, RunContext]:
    """Return `run_inputs` and `context`, with the S0 series added to `context`.

    If the method rejects the echoes, a warning is added to `run_inputs` instead.
    `series` has shape (voxel_count, volume_count).
    """
    s0_series, echo_sample = read_echoes(run_inputs, context, series, voxel_indices)
    context, rejection_reason = echo_evidence.attach_s0(replace(context, echo_sample=echo_sample), series, s0_series)
    if rejection_reason is None:
        return run_inputs, context
    notes = [*run_inputs.inputs.notes, f"The echoes were not used for classification: {rejection_reason}"]
    return replace(run_inputs, inputs=replace(run_inputs.inputs, notes=notes)), context


def read_echoes(run_inputs: RunInputs, context: RunContext, series: Array, voxel_indices: Array) -> tuple[Array, Array]:
    """Read the echoes at `voxel_indices`, and return S0 and `RunContext.echo_sample`.

    S0 has the units of `series`, and its shape (voxel_count, volume_count).
    """
    volume_selection = context.volume_selection.uncensored
    sample_rows = context.layout.sample_brain_rows(count_sample_voxels(series.shape[1]))
    sample_indices = echo_evidence.select_decay_volumes(volume_selection.is_usable)
    sample = series[:, sample_indices].T
    validation.require_baseline(run_inputs.reader.name, sample)
    with ExitStack() as stack:
        echo_reader = echoes.EchoReader(run_inputs.echoes, run_inputs.reader, voxel_indices, stack)
        file_indices = volume_selection.to_file_indices(sample_indices)
        fitted_decay = echo_reader.estimate_decay(file_indices, (run_inputs.reader.name, sample))
        s0_weights = echo_evidence.scale_s0_weights(fitted_decay, sample)
        s0_series = echo_reader.read_weighted_series(s0_weights, volume_selection)
        return s0_series, echo_reader.read_sample(sample_rows, volume_selection)
