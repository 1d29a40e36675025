"""The command `apply`: clean a run with a stored decomposition and its manual edits, without refitting."""

from collections.abc import Mapping, Sequence
from copy import replace
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images import masks, timing
from fmri_tcca.io.images.reader import ImageReader, format_shape, read_header
from fmri_tcca.io.paths import get_sidecar_path, get_stem
from fmri_tcca.io.results import ownership
from fmri_tcca.io.results.decomposition import StoredDecomposition, read_classification, read_time_courses
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.sidecar import Summary, is_own_sidecar
from fmri_tcca.io.tables import confounds_table
from fmri_tcca.method import pipeline
from fmri_tcca.method.components import Components
from fmri_tcca.method.diagnostics import matching
from fmri_tcca.method.run_context import Regressors
from fmri_tcca.parameters import Edits, ExecutionOptions, Inputs
from fmri_tcca.workflow import editing, validation
from fmri_tcca.workflow.assembly import assemble_result
from fmri_tcca.workflow.job import open_run, plan_output_paths
from fmri_tcca.workflow.loading import LoadedRun
from fmri_tcca.workflow.result import Result, read_cleaned_image
from fmri_tcca.workflow.validation import RunInputs
lazy from fmri_tcca.workflow.parcels import read_stored_atlas

TR_TOLERANCE = 0.01  # relative: larger than a rounding error, and smaller than the difference between protocols
OTHER_SPACE_HINT = " For the same acquisition in another space, give `other_space`."


def apply_decomposition(
    inputs: Inputs,
    stored: Path | StoredDecomposition,
    out: Path | None,
    edits: Edits,
    options: ExecutionOptions,
    *,
    retain_images: bool = False,
) -> Result:
    """Clean `inputs.image` with a `stored` decomposition and further `edits`, and write it to `out` if that is given.

    `stored` is the stem of a result's files, or a decomposition in memory. If `out` has that stem, the stored result
    is updated. `inputs.mask` requires `edits.other_space`. With `retain_images`, the result holds its images.
    """
    options = replace(options, discard_edits=edits.discard_edits)
    decomposition = read_decomposition(get_stem(stored), edits) if isinstance(stored, Path) else stored
    summary = decomposition.summary
    files = decomposition.files
    stored_record = decomposition.get_edit_record()
    empty_record = ManualClassification.from_summary(summary)
    base_record = editing.read_replacement_edits(edits, empty_record) or stored_record
    edit_record = replace(editing.apply_edit_options(base_record, edits, decomposition), label_file_checksums={})
    decomposition = replace(decomposition, edit_record=edit_record)
    run_inputs = build_run_inputs(inputs, decomposition, edits.other_space)
    label_paths = [] if edits.labels is None else [Path(edits.labels)]

    if files and out and ownership.is_same_file(files["sidecar"], get_sidecar_path(out)):
        if edits.other_space:
            raise InputError(
                f"`other_space` requires a separate output, but {out} has the stem of the components. "
                "Choose another output name."
            )
        label_file_checksums = dict(stored_record.label_file_checksums)
        if any(ownership.is_same_file(path, files["labels"]) for path in label_paths):
            label_file_checksums |= editing.record_label_files(edit_record, [files["labels"]]).label_file_checksums
        edit_record = replace(edit_record, label_file_checksums=label_file_checksums)
        decomposition = replace(decomposition, edit_record=edit_record)
        result = update_stored_result(run_inputs, decomposition, out, options, label_paths, retain_images)
        return read_cleaned_image(result)

    if edits.other_space:
        summary = replace(summary, fitted_to=summary.fitted_to or summary.input)
        decomposition = replace(decomposition, summary=summary)
    result = clean_run(
        "apply",
        run_inputs,
        decomposition,
        out,
        options,
        protected_paths=[*label_paths, *files.values()],
        is_same_image=not edits.other_space,
        retain_images=retain_images,
    )
    return read_cleaned_image(result)


def update_stored_result(
    run_inputs: RunInputs,
    decomposition: StoredDecomposition,
    out: Path,
    options: ExecutionOptions,
    label_paths: Sequence[Path],
    retain_images: bool,
) -> Result:
    """Clean a run into `out`, and replace the files of `decomposition`, which have the same stem.

    `label_paths` are the label files that were read. They are never replaced.
    """
    summary = decomposition.summary
    files = decomposition.files
    # The original command is retained, so that undoing an edit restores the files byte for byte.
    command = summary.command if summary.cleaned else "apply"
    has_report = options.report or files["report"].exists()
    result = clean_run(
        command,
        run_inputs.with_provenance(summary.others),
        decomposition,
        out,
        replace(options, report=has_report, edit_record=out.with_name(files["edits"].name)),
        protected_paths=[*label_paths, files["mask"]],
        is_same_image=True,
        is_update=True,
        retain_images=retain_images,
    )
    confounds_table.update_copies(files["sidecar"].with_suffix(""), summary.confounds_table)
    return result


def clean_run(
    command: str,
    run_inputs: RunInputs,
    decomposition: StoredDecomposition,
    out: Path | None,
    options: ExecutionOptions,
    *,
    protected_paths: Sequence[Path] = (),
    is_same_image: bool = False,
    is_update: bool = False,
    retain_images: bool = False,
) -> Result:
    """Subtract the components of `decomposition`, weighted by its edit record, from the run in `run_inputs`.

    `protected_paths` are inputs that no output may replace. With `is_same_image`, the run must be the image of the
    stored result, under that result's mask; otherwise it may be the same acquisition in another space.
    With `is_update`, the stored result's own files are replaced without `overwrite`.
    """
    summary = decomposition.summary
    components = decomposition.apply_edits()
    settings = summary.settings
    files = plan_output_paths(run_inputs, out, settings, options, has_cleaned_image=True)
    with open_run(command, run_inputs, settings, options, files, protected_paths, is_update) as (run, series, writer):
        require_matching_series(run, series, summary, components, is_same_image)
        if is_same_image:  # These values cannot be recovered from the stored mask.
            run = replace(run, excluded_voxel_count=summary.voxels_left_out, brain_covered=summary.brain_covered)
        return assemble_result(
            command,
            run,
            pipeline.apply(series, run.context, components, decomposition.removal_settings),
            settings,
            options,
            files,
            writer,
            retain_images=retain_images,
            decomposition=decomposition,
            input_summary=summary if is_same_image else None,
            audit=summary.audit,
        )


def read_decomposition(stem: Path, edits: Edits) -> StoredDecomposition:
    """Read the whole decomposition at `stem`. Its stored edits are skipped if `edits` replaces them."""
    decomposition = read_classification(stem)
    files = decomposition.files
    empty_record = ManualClassification.from_summary(decomposition.summary)
    if editing.read_replacement_edits(edits, empty_record) is None:
        edit_record = editing.merge_edits(empty_record, files["edits"], [decomposition], with_label_files=False)
    else:
        label_file_checksums = ownership.try_read_json(files["edits"]).get("LabelsRead", {})
        edit_record = replace(empty_record, label_file_checksums=label_file_checksums)
    return replace(
        read_time_courses(decomposition),
        edit_record=edit_record,
        mask=files["mask"],
        parcels=files["parcels"],
        input_confounds=confounds_table.read_input_confounds(stem, decomposition.summary),
    )


def build_run_inputs(inputs: Inputs, decomposition: StoredDecomposition, other_space: bool) -> RunInputs:
    """Validate `inputs`, and return them with the volume selection, timing and regressors of `decomposition`.

    The mask, the atlas and the metadata are the stored ones too, unless the image is in an `other_space`.
    """
    summary = decomposition.summary
    reader = read_header(inputs.image)
    mask = inputs.mask
    if not other_space:
        if (summary.voxels, summary.volumes) != (reader.voxel_count, reader.volume_count):
            hint = OTHER_SPACE_HINT if summary.volumes == reader.volume_count else ""
            raise make_run_mismatch_error(summary, reader, describe_shape(reader), hint)
        if mask is not None:
            raise InputError("`mask` requires `other_space`. In the space of the fit, the stored mask is used.")
        inputs = replace(inputs, metadata=summary.others)
        mask = decomposition.mask
    metadata = validation.validate_image(reader, inputs, summary.settings.assume_bold)
    run_timing = timing.find_timing(reader, summary.repetition_time, metadata)
    stored_atlas = None
    if summary.parcels and decomposition.parcels is not None and not (other_space or inputs.atlas):
        stored_atlas = read_stored_atlas(decomposition.parcels, summary.parcels)
    flat_mask = None if mask is None else masks.read_mask(mask, reader)
    run_inputs = RunInputs(
        inputs=inputs,
        reader=reader,
        timing=run_timing,
        mask=flat_mask,
        dummy_count=len(summary.dummy_volumes),
        regressors=Regressors(),
        metadata=metadata,
        confounds=decomposition.input_confounds,
        needs_mesh=False,
        assume_bold=summary.settings.assume_bold,
        has_brain_mask=mask is not None if other_space else summary.mask_from == "given",
        atlas=validation.select_run_atlas(inputs, reader) or stored_atlas,
    )
    run_inputs = reuse_fit_inputs(run_inputs, summary)
    validation.require_minimum_memory(run_inputs, summary.settings)
    return run_inputs


def reuse_fit_inputs(run_inputs: RunInputs, summary: Summary) -> RunInputs:
    """Return `run_inputs`, for any image of an acquisition, with the volumes, timing and regressors of its fit."""
    require_same_acquisition(summary, run_inputs.reader, run_inputs.metadata)
    return replace(
        run_inputs,
        volume_selection=summary.volume_selection,
        echoes=(),
        echo_times_s=summary.echo_times,
        timing=replace(run_inputs.timing, tr_s=summary.repetition_time, origin=summary.repetition_time_from),
        regressors=Regressors(**{name: np.array(rows, float) for name, rows in summary.regressors.items()}),
    )


def require_same_acquisition(summary: Summary, reader: ImageReader, metadata: Mapping[str, Any]) -> None:
    """Raise `InputError` if the image is already cleaned, or its volume count or TR differs from `summary`."""
    if summary.volumes != reader.volume_count:
        raise make_run_mismatch_error(summary, reader, describe_shape(reader))
    if is_own_sidecar(metadata) and "VarianceRemoved" in metadata and Path(reader.name).name != summary.input:
        raise make_run_mismatch_error(summary, reader, "it is already cleaned")
    tr_s = metadata.get("RepetitionTime", summary.repetition_time)
    if summary.repetition_time_from != "--tr" and abs(tr_s / summary.repetition_time - 1) > TR_TOLERANCE:
        raise make_run_mismatch_error(summary, reader, f"its TR is {tr_s:g} s, not {summary.repetition_time:g} s")


def require_matching_series(
    run: LoadedRun, series: Array, summary: Summary, components: Components, is_same_image: bool
) -> None:
    """Raise `InputError` unless `series`, of shape (voxel_count, volume_count), belongs to the fitted acquisition.

    With `is_same_image`, its checksum must equal that in `summary`. Otherwise `components` must explain it.
    """
    if run.checksum == summary.input_checksum:
        return
    if is_same_image:
        raise make_run_mismatch_error(summary, run.reader, "its values differ", OTHER_SPACE_HINT)
    for run_slice in run.context.volume_selection.runs:
        run_context = run.context.extract_run(run_slice)
        if not matching.is_same_acquisition(series[:, run_slice], run_context, components.time_courses[run_slice]):
            raise make_run_mismatch_error(summary, run.reader, "their time courses do not explain it")


def describe_shape(reader: ImageReader) -> str:
    """Return a clause that states the shape of the image in `reader`, for an error message."""
    return f"its shape is {format_shape((*reader.grid_shape, reader.volume_count))}"


def make_run_mismatch_error(summary: Summary, reader: ImageReader, reason: str, hint: str = "") -> InputError:
    """Return the error for an image in `reader` that is not the run that `summary` describes."""
    return InputError(
        f"The components of {summary.input} were fitted to a different run from {reader.name}: {reason}. "
        f"Give the image that they were fitted to, before it was cleaned.{hint}"
    )
