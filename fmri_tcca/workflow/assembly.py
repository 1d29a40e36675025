"""Build the `Result` of a command from the output of the method, while the input image is open."""

from collections.abc import Mapping
from copy import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.orientations import inv_ornt_aff

from fmri_tcca.core.linalg import Array, sample_indices
from fmri_tcca.io.images import builders, masks, matrices
from fmri_tcca.io.images.lazy_image import LazyImage
from fmri_tcca.io.images.reader import IN_MEMORY_NAME
from fmri_tcca.io.results import filenames, melodic
from fmri_tcca.io.results.atomic_write import AtomicWriter
from fmri_tcca.io.results.decomposition import StoredDecomposition
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.io.tables.regressors import InputConfounds
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.diagnostics import confounds
from fmri_tcca.method.diagnostics.attribution import attribute_removal
from fmri_tcca.method.removal.outside_mask import build_temporal_filter
from fmri_tcca.parameters import ExecutionOptions, Settings
from fmri_tcca.report.report_data import TRACE_VOXELS, DisplayGeometry, ReportData, compute_variance_removed_map
from fmri_tcca.workflow.image_cache import ImageCache
from fmri_tcca.workflow.loading import LoadedRun
from fmri_tcca.workflow.result import Result, write_result
from fmri_tcca.workflow.summarising import SAMPLE_VOXEL_COUNT, summarise_result
lazy from fmri_tcca.method.diagnostics.connectivity import compute_connectome
lazy from fmri_tcca.workflow.auditing import compute_connectomes


def assemble_result(
    command: str,
    run: LoadedRun,
    denoise_result: DenoiseResult,
    settings: Settings,
    options: ExecutionOptions,
    files: dict[str, Path],
    writer: AtomicWriter,
    *,
    retain_images: bool,
    decomposition: StoredDecomposition | None = None,
    input_summary: Summary | None = None,
    audit: Mapping[str, Any] | None = None,
) -> Result:
    """Return the result of `command`, and write its `files` with `writer`.

    With `retain_images`, the result also has its images and its report data, as Python callers need.
    `decomposition` is the source of the components and their edits, unless they were just fitted.
    `input_summary` is passed to `summarise_result`, and `audit` holds the audit metrics to store in the sidecar.
    """
    reader = run.run_inputs.reader
    images = build_images(run, denoise_result, settings, options, files)
    image_cache = build_image_cache(images, files) if retain_images else ImageCache({})

    def build_result() -> Result:
        """Compute the summary, the confounds, the connectome and, with `retain_images`, the report data."""
        summary = summarise_result(command, run, denoise_result, settings, decomposition, input_summary)
        if audit is not None:
            summary = replace(summary, audit=audit, connectomes=compute_connectomes(run, denoise_result))
        edit_record = decomposition.get_edit_record() if decomposition else ManualClassification.from_summary(summary)
        is_cleaned = denoise_result.removal is not None
        connectome = None
        if run.parcellation is not None:
            connectome = compute_connectome(denoise_result, run.parcellation, run.context, settings)
        return Result(
            summary=summary,
            classified_components=denoise_result.components,
            edit_record=edit_record,
            confound_columns=compute_confound_columns(run, denoise_result, settings) if is_cleaned else None,
            connectome=connectome,
            input_confounds=run.run_inputs.confounds,
            extensions=filenames.get_extensions(reader),
            input_image_path=None if reader.name == IN_MEMORY_NAME else Path(reader.name).absolute(),
            input_paths=[path.absolute() for path in run.run_inputs.list_paths()],
            files=files,
            images=image_cache,
            report_data=build_report_data(run, denoise_result, summary, edit_record) if retain_images else None,
        )

    def build_full_report_data(result: Result) -> ReportData:
        """Return the report data with the map of the variance removed, which takes a pass over the whole run."""
        report_data = result.report_data or build_report_data(run, denoise_result, result.summary, result.edit_record)
        if denoise_result.removal is None:
            return report_data
        return replace(report_data, variance_removed=compute_variance_removed_map(denoise_result))

    contents: dict[str, LazyImage | str] = dict(images)
    if options.melodic:
        mixing = run.context.volume_selection.pad_dummy_volumes(denoise_result.components.time_courses)
        contents |= melodic.build_contents(
            reader, run.voxel_indices, run.mean, denoise_result.maps, mixing, denoise_result.components.is_noise
        )
    result = write_result(writer, files, contents.items(), build_result, build_full_report_data, options)
    image_cache.get_image("cleaned")  # An unwritten cleaned image must be built while the input is still open.
    return result


def build_images(
    run: LoadedRun,
    denoise_result: DenoiseResult,
    settings: Settings,
    options: ExecutionOptions,
    files: Mapping[str, Path],
) -> dict[str, LazyImage]:
    """Return the output images by file type. Their values are computed only when they are written or loaded."""
    reader = run.run_inputs.reader
    images = {
        "components": builders.build_maps_image(reader, run.voxel_indices, denoise_result.maps),
        "mask": builders.build_mask_image(reader, run.voxel_indices),
    }
    if denoise_result.noise_map is not None:
        images["noise"] = builders.build_single_map_image(reader, run.voxel_indices, denoise_result.noise_map)
    if run.parcellation is not None:
        images["parcels"] = builders.build_single_map_image(reader, run.voxel_indices, run.parcellation.voxel_labels)
    if denoise_result.removal is not None:
        report_progress = partial(options.report_progress, "writing")
        has_unfitted_voxels = len(run.voxel_indices) < run.reader.voxel_count
        temporal_filter = build_temporal_filter(run.context, settings) if has_unfitted_voxels else None
        images["cleaned"] = builders.build_cleaned_image(
            run.reader, run.voxel_indices, run.context, denoise_result.removal, temporal_filter, report_progress
        )
        if "cleaned" in files and files["cleaned"].suffix.lower() in filenames.MGH_EXTENSIONS:
            images["cleaned"] = replace(images["cleaned"], is_mgh=True)
    return images


def build_image_cache(images: Mapping[str, LazyImage], files: Mapping[str, Path]) -> ImageCache:
    """Return a cache of `images`. A cleaned image that has a path in `files` is left for `read_cleaned_image`."""
    image_builders = {file_type: image.build_image for file_type, image in images.items()}
    if "cleaned" not in files:
        return ImageCache(image_builders)
    del image_builders["cleaned"]
    return ImageCache(image_builders, images["cleaned"].image_class)


def build_report_data(
    run: LoadedRun, denoise_result: DenoiseResult, summary: Summary, edit_record: ManualClassification
) -> ReportData:
    """Return the data for the report, including a sample of voxel series from before and after cleaning."""
    context = run.context
    row_indices = context.layout.sample_brain_rows(TRACE_VOXELS)
    before, after = denoise_result.get_series_pair(row_indices)
    contributions = {}
    if denoise_result.removal is not None:
        summary_rows = sample_indices(denoise_result.voxel_count, SAMPLE_VOXEL_COUNT)
        contributions = attribute_removal(denoise_result, summary_rows, context.volume_selection.is_cleaned)
    return ReportData(
        summary,
        denoise_result.components,
        edit_record,
        denoise_result.maps,
        build_display_geometry(run),
        context.displacement,
        context.regressors.task,
        before,
        after,
        contributions,
    )


def build_display_geometry(run: LoadedRun) -> DisplayGeometry:
    """Return the mean image and the positions of the fitted voxels, on a grid or on meshes."""
    reader = run.reader
    if reader.is_volumetric:
        mean_image = run.mean[masks.compute_canonical_order(reader)]
        return DisplayGeometry(
            mean_image,
            run.context.layout.positions,
            masks.compute_canonical_voxel_sizes(reader),
            index_affine=inv_ornt_aff(masks.compute_orientation(reader), reader.grid_shape),
            affine=masks.get_affine(reader),
        )
    row_indices = np.full(reader.voxel_count, -1)
    row_indices[run.voxel_indices] = np.arange(len(run.voxel_indices))
    meshes = run.run_inputs.inputs.surface or masks.find_standard_mesh(reader)
    hemispheres = masks.match_meshes(meshes, reader, row_indices) if meshes else []
    return DisplayGeometry(
        run.mean[run.voxel_indices], hemispheres=[(vertex_rows, mesh.points) for vertex_rows, mesh in hemispheres]
    )


def compute_confound_columns(run: LoadedRun, denoise_result: DenoiseResult, settings: Settings) -> dict[str, Array]:
    """Return the columns of the cleaned run's confounds table by name, each with shape (volume_count,)."""

    def read_fitted_voxels(file_indices: Array) -> Array:
        """Return the input volumes at `file_indices`, with shape (len(file_indices), voxel_count)."""
        return matrices.read_volumes(run.reader, file_indices, run.voxel_indices)

    input_confounds = run.run_inputs.confounds or InputConfounds({}, {})
    original_run = confounds.OriginalRun(
        run.run_inputs.regressors, input_confounds.columns, read_fitted_voxels, input_confounds.are_cleaned
    )
    return confounds.compute_confounds(denoise_result, run.context, settings, original_run)
