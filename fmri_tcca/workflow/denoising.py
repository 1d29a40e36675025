"""The commands that fit components: `denoise` and `decompose`."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import replace
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import Array
from fmri_tcca.io.results.decomposition import StoredDecomposition
from fmri_tcca.method import exploration, pipeline
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.run_context import VoxelLayout
from fmri_tcca.parameters import ExecutionOptions, Settings
from fmri_tcca.workflow import overwriting
from fmri_tcca.workflow.assembly import assemble_result
from fmri_tcca.workflow.job import open_run, plan_output_paths
from fmri_tcca.workflow.limits import count_series_copies
from fmri_tcca.workflow.loading import LoadedRun, load_run
from fmri_tcca.workflow.result import Result, read_cleaned_image
from fmri_tcca.workflow.summarising import summarise_result
from fmri_tcca.workflow.validation import RunInputs
lazy from fmri_tcca.workflow.apply import clean_run, reuse_fit_inputs
lazy from fmri_tcca.workflow.auditing import run_brief_audit


def denoise(
    run_inputs: RunInputs,
    out: Path | None,
    settings: Settings,
    options: ExecutionOptions,
    *,
    retain_images: bool = False,
) -> Result:
    """Fit components to a run, remove the noise components, and write the result to `out` unless that is None.

    Manual edits of the result at `out` are applied again if the fit is unchanged.
    With `retain_images`, the result holds its images and its report data.
    """
    files = plan_output_paths(run_inputs, out, settings, options, has_cleaned_image=True)
    if options.overwrite and (edit_record := overwriting.read_existing_edits(files, options)):
        decomposition = replace(fit_decomposition([run_inputs], settings, options), edit_record=edit_record)
        overwriting.require_same_fit(edit_record, decomposition.summary, files)
        run_inputs = reuse_fit_inputs(run_inputs, decomposition.summary)
        result = clean_run("denoise", run_inputs, decomposition, out, options, retain_images=retain_images)
    else:
        result = fit_and_clean_run(run_inputs, files, settings, options, retain_images)
    return read_cleaned_image(result)


def fit_and_clean_run(
    run_inputs: RunInputs, files: dict[str, Path], settings: Settings, options: ExecutionOptions, retain_images: bool
) -> Result:
    """Fit and clean a run that is loaded once, and write `files`. The run's series is released on return."""
    copy_count = count_series_copies(options)
    with open_run("denoise", run_inputs, settings, options, files, copy_count=copy_count) as (run, series, writer):
        denoise_result, audit = denoise_and_audit(run, series, settings, options)
        return assemble_result(
            "denoise", run, denoise_result, settings, options, files, writer, retain_images=retain_images, audit=audit
        )


def denoise_and_audit(
    run: LoadedRun, series: Array, settings: Settings, options: ExecutionOptions
) -> tuple[DenoiseResult, dict[str, Any] | None]:
    """Denoise `series`, and return the result with the audit metrics, which are None without `options.audit`.

    `series` has shape (voxel_count, volume_count). The audit reuses the loaded series and this fit.
    """
    if not options.audit:
        return pipeline.denoise(series, run.context, settings), None
    # The pipeline modifies its input in place, and the audit needs the original values.
    denoise_result = pipeline.denoise(series.copy(order="K"), run.context.copy_writable(), settings)
    return denoise_result, run_brief_audit(run, series, settings, denoise_result)


def decompose(
    run_inputs: RunInputs,
    stem: Path | None,
    settings: Settings,
    options: ExecutionOptions,
    *,
    retain_images: bool = False,
) -> Result:
    """Fit components to a run, and write them to `stem` unless that is None. See `denoise` for `retain_images`."""
    files = plan_output_paths(run_inputs, stem, settings, options, has_cleaned_image=False)
    with open_run("decompose", run_inputs, settings, options, files) as (run, series, writer):
        denoise_result = exploration.decompose(series, run.context, settings)
        decomposition = None
        if edit_record := overwriting.read_existing_edits(files, options):
            summary = summarise_result("decompose", run, denoise_result, settings)
            overwriting.require_same_fit(edit_record, summary, files)
            decomposition = StoredDecomposition.from_components(summary, denoise_result.components)
            decomposition = replace(decomposition, edit_record=edit_record)
            denoise_result = replace(denoise_result, components=decomposition.apply_edits())
        return assemble_result(
            "decompose",
            run,
            denoise_result,
            settings,
            options,
            files,
            writer,
            retain_images=retain_images,
            decomposition=decomposition,
        )


def fit_decomposition(
    inputs_per_image: Sequence[RunInputs], settings: Settings, options: ExecutionOptions
) -> StoredDecomposition:
    """Fit one set of components to an image, or jointly to the hemispheres of an acquisition, and write nothing.

    The volumes are selected from the first image in `inputs_per_image`, and that selection applies to the others.
    """
    first_inputs, *other_inputs = inputs_per_image
    with ExitStack() as stack, parallel.limit_threads(options.threads):
        run, series = load_run(first_inputs, settings, options, stack, count_series_copies(options))
        shared_fields: dict[str, Any] = {
            "volume_selection": run.context.volume_selection.uncensored,
            "regressors": run.run_inputs.regressors,
        }
        other_images = [
            load_run(replace(run_inputs, **shared_fields), settings, options, stack) for run_inputs in other_inputs
        ]
        if other_images:
            # Concatenating the transposes keeps each volume contiguous in memory.
            series = np.concatenate([series.T, *(other_series.T for _, other_series in other_images)], axis=1).T
            layouts = [run.context.layout, *(other_run.context.layout for other_run, _ in other_images)]
            layout = concatenate_layouts(layouts, len(series))
            run = replace(run, context=replace(run.context, layout=layout))
        denoise_result, audit = denoise_and_audit(run, series, settings, options)
        summary = replace(summarise_result("denoise", run, denoise_result, settings), audit=audit)
        return StoredDecomposition.from_components(summary, denoise_result.components)


def concatenate_layouts(layouts: Sequence[VoxelLayout], voxel_count: int) -> VoxelLayout:
    """Return the layout of all `voxel_count` voxels in `layouts`. It has neighbours only if each of them does."""
    neighbour_tables = [layout.neighbours for layout in layouts if layout.neighbours is not None]
    has_neighbours = len(neighbour_tables) == len(layouts)
    neighbour_table = spatial.concatenate_neighbours(neighbour_tables) if has_neighbours else None
    return VoxelLayout(voxel_count, None, neighbour_table)
