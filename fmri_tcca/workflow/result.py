"""The result of `denoise`, `decompose` and `apply`, and the function that writes it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
lazy import html

from nibabel.freesurfer.mghformat import MGHImage
lazy import pandas as pd

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import emit_warnings
from fmri_tcca.io.images.lazy_image import LazyImage
from fmri_tcca.io.paths import make_relative_path
from fmri_tcca.io.results import decomposition, filenames, melodic
from fmri_tcca.io.results.atomic_write import AtomicWriter
from fmri_tcca.io.results.decomposition import StoredDecomposition
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.filenames import Extensions
from fmri_tcca.io.results.ownership import try_read_json
from fmri_tcca.io.results.sidecar import Summary, format_json
from fmri_tcca.io.tables import confounds_table
from fmri_tcca.io.tables.regressors import InputConfounds
from fmri_tcca.method.components import Components
from fmri_tcca.options import PathLike, to_path
from fmri_tcca.parameters import ExecutionOptions
from fmri_tcca.report.report_data import ReportData
from fmri_tcca.workflow import job, overwriting
from fmri_tcca.workflow.image_cache import ImageCache
lazy from fmri_tcca.io.results.connectome import format_connectome
lazy from fmri_tcca.method.diagnostics.connectivity import Connectome
lazy from fmri_tcca.report.run_report import render_run_report


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """What `denoise`, `decompose` and `apply` return.

    It holds all that it needs, and no open file, so it can be pickled, and it never changes when its files do.
    ``result.save(out, report=False, overwrite=False, discard_edits=False)`` writes it. In a notebook it shows
    its report.

    Attributes
    ----------
    cleaned : nibabel image or None
        The cleaned run; None after `decompose`.
    components : nibabel image
        One map for each component.
    mask : nibabel image
        The voxels that were fitted.
    noise_map : nibabel image or None
        Each voxel's thermal standard deviation; None without `thermal`.
    mixing : array
        The components' time courses, as volume × component.
    metrics : dict
        The columns of the metrics table. ``pandas.DataFrame(result.metrics)`` shows it.
    confounds : DataFrame or None
        The cleaned run's confounds table; None after `decompose`.
    timeseries, connectivity, connectivity_se : DataFrame or None
        The parcels' time series, their correlations and the standard errors of Fisher's z; None without `atlas`.
    coverage : Series or None
        The fraction of each parcel that is in the brain mask.
    parcels : nibabel image or None
        The atlas on the grid of the run, within the brain mask.
    edits : dict
        The edit record.
    sidecar : dict
        What was done, as the JSON sidecar records it.
    files : dict
        The paths that were written, by file type.

    Examples
    --------
    >>> import fmri_tcca
    >>> result = fmri_tcca.decompose(fmri_tcca.simulate(shape=(12, 14, 10), volumes=40).bold, components=3)
    >>> result.metrics["component"], result.cleaned
    ([1, 2, 3], None)
    """

    summary: Summary
    classified_components: Components  # with the manual edits applied
    edit_record: ManualClassification
    confound_columns: dict[str, Array] | None  # None after `decompose`
    connectome: Connectome | None
    input_confounds: InputConfounds | None
    extensions: Extensions
    input_image_path: Path | None  # None if the input image has no file
    input_paths: list[Path]  # `save` never replaces these
    files: dict[str, Path]
    # The command line and studies need neither of these, so they are empty and None without `retain_images`.
    images: ImageCache
    report_data: ReportData | None

    @property
    def cleaned(self) -> Any:
        """The cleaned run as a nibabel image, or None after `decompose`."""
        return self.images.get_image("cleaned")

    @property
    def components(self) -> Any:
        """The spatial maps as a nibabel image, with one volume for each component."""
        return self.images.get_image("components")

    @property
    def mask(self) -> Any:
        """The mask of the fitted voxels as a nibabel image."""
        return self.images.get_image("mask")

    @property
    def noise_map(self) -> Any:
        """Each voxel's thermal standard deviation as a nibabel image, or None without `thermal`."""
        return self.images.get_image("noise")

    @cached_property
    def mixing(self) -> Array:
        """The time courses, with shape (volume_count, component_count), including the dummy volumes."""
        return self.summary.volume_selection.pad_dummy_volumes(self.classified_components.time_courses)

    @cached_property
    def metrics(self) -> dict[str, list[Any]]:
        """The columns of the metrics table."""
        return decomposition.build_metric_columns(self.classified_components, self.summary)

    @cached_property
    def sidecar(self) -> dict[str, Any]:
        """The content of the JSON sidecar."""
        return self.summary.to_json()

    @property
    def confounds(self) -> pd.DataFrame | None:
        """The confounds table of the cleaned run, or None after `decompose`."""
        return None if self.confound_columns is None else pd.DataFrame(self.confound_columns)

    @property
    def parcels(self) -> Any:
        """The atlas on the grid of the run as a nibabel image, or None without `atlas`."""
        return self.images.get_image("parcels")

    @property
    def timeseries(self) -> pd.DataFrame | None:
        """The mean series of each parcel, with NaN at the excluded volumes, or None without `atlas`."""
        return self.connectome and pd.DataFrame(self.connectome.series, columns=self.connectome.parcels.names)

    @property
    def connectivity(self) -> pd.DataFrame | None:
        """The Pearson correlations between the parcels, or None without `atlas`."""
        return self.connectome and label_matrix(self.connectome.correlations, self.connectome)

    @property
    def connectivity_se(self) -> pd.DataFrame | None:
        """The standard error of Fisher's z for each pair of parcels, or None without `atlas`."""
        return self.connectome and label_matrix(self.connectome.standard_errors, self.connectome)

    @property
    def coverage(self) -> pd.Series | None:
        """The fraction of each parcel that is in the brain mask, or None without `atlas`."""
        return self.connectome and pd.Series(self.connectome.coverage, self.connectome.parcels.names, name="coverage")

    @property
    def edits(self) -> dict[str, Any]:
        """The content of the edit record."""
        return self.edit_record.to_json()

    def save(
        self, out: PathLike, *, report: bool = False, overwrite: bool = False, discard_edits: bool = False
    ) -> dict[str, Path]:
        """Write the files that the call would have written to `out`, and return their paths by file type.

        Raise `OutputError` if that would erase manual edits of the result at `out`, unless `discard_edits` is true.
        """
        summary = self.summary
        result = replace(self, summary=replace(summary, input_path=None))
        files = build_save_paths(self, to_path(out), report)
        stem = files["sidecar"].with_suffix("")
        options = ExecutionOptions(overwrite=overwrite, discard_edits=discard_edits)
        validation_options = options
        existing_summary = overwriting.read_existing_summary(files)
        is_applied = summary.command == "apply"
        if existing_summary and not (is_applied and overwriting.is_same_computation(existing_summary, summary)):
            existing_summary = None
        if existing_summary:  # Update that result, as `apply` does when `out` has the stem of the components.
            stored_files = filenames.find_stored_paths(stem, existing_summary.files)
            files = build_save_paths(self, to_path(out), report or stored_files["report"].exists())
            files["edits"] = stored_files["edits"]
            validation_options = replace(options, edit_record=files["edits"])
            result = copy_provenance(result, existing_summary, files["edits"])
        result = replace(result, files=files)
        images = (
            (file_type, self.images.get_image(file_type).to_bytes())
            for file_type in filenames.IMAGE_FILE_TYPES
            if file_type in files
        )
        is_update = existing_summary is not None
        with job.validate_output_paths(
            summary.command, summary.input, self.input_paths, files, validation_options, is_update
        ) as writer:
            saved_result = write_result(writer, files, images, lambda: result, get_report_data, options)
        if existing_summary:
            confounds_table.update_copies(stem, existing_summary.confounds_table)
        new_warnings = [message for message in saved_result.summary.warnings if message not in summary.warnings]
        emit_run_warnings(self, new_warnings)
        return saved_result.files

    def __repr__(self) -> str:
        """Return the command, the input name, the number of noise components and the variance removed."""
        summary = self.summary
        noise_text = f"{len(summary.noise_components)} of {summary.components} components are noise"
        variance_text = f", {summary.variance_removed:.0%} of the variance removed" if summary.cleaned else ""
        return f"<Result of {summary.command} on {summary.input}: {noise_text}{variance_text}>"

    def _repr_html_(self) -> str:
        """Return the report in an inline frame, for notebooks."""
        page = html.escape(render_run_report(get_report_data(self)))
        return (
            f'<iframe title="fmri-tcca report" srcdoc="{page}" style="width: 100%; height: 800px; border: 0"></iframe>'
        )


def label_matrix(matrix: Array, connectome: Connectome) -> pd.DataFrame:
    """Return `matrix`, of shape (parcel_count, parcel_count), with the names of the parcels of `connectome`."""
    return pd.DataFrame(matrix, connectome.parcels.names, connectome.parcels.names)


def extract_decomposition(result: Result) -> StoredDecomposition:
    """Return the decomposition in `result`, as `apply` would read it from the result's files."""
    decomposition = StoredDecomposition.from_components(result.summary, result.classified_components)
    return replace(
        decomposition,
        edit_record=result.edit_record,
        mask=result.mask,
        parcels=result.parcels,
        input_confounds=result.input_confounds,
    )


def get_report_data(result: Result) -> ReportData:
    """Return the data for the report of `result`, which must have been computed with `retain_images`."""
    assert result.report_data is not None
    return replace(result.report_data, summary=result.summary, connectome=result.connectome)


def emit_run_warnings(result: Result, messages: Iterable[str]) -> None:
    """Emit `messages` as Python warnings, prefixed with the name of the input of `result`.

    Without the name, Python's default filter would show a message only for the first run of a loop.
    """
    run_name = result.input_image_path or result.summary.input
    emit_warnings(f"{run_name}: {message}" for message in messages)


def build_save_paths(result: Result, out: Path, has_report: bool) -> dict[str, Path]:
    """Return the paths, by file type, of the files that saving `result` to `out` writes."""
    summary = result.summary
    has_input_confounds = result.input_confounds is not None
    file_types = job.list_output_file_types(
        summary.cleaned,
        summary.settings.thermal,
        has_input_confounds,
        has_report,
        has_atlas=result.connectome is not None,
    )
    is_mgh = isinstance(result.cleaned, MGHImage)
    allowed_extensions = tuple(
        extension for extension in result.extensions.cleaned if (extension in filenames.MGH_EXTENSIONS) == is_mgh
    )
    return job.get_result_paths(out, result.extensions._replace(cleaned=allowed_extensions), file_types)


def copy_provenance(result: Result, existing_summary: Summary, record_path: Path) -> Result:
    """Return `result` with the command, study fields and label checksums of the result that it updates.

    `existing_summary` is the summary of that result, and `record_path` is the path of its edit record.
    """
    command = existing_summary.command if existing_summary.cleaned else result.summary.command
    other_fields = {**result.summary.others, **existing_summary.others}
    summary = replace(result.summary, command=command, others=other_fields)
    label_file_checksums = try_read_json(record_path).get("LabelsRead", {})
    edit_record = replace(result.edit_record, label_file_checksums=label_file_checksums)
    return replace(result, summary=summary, edit_record=edit_record)


def write_result(
    writer: AtomicWriter,
    files: Mapping[str, Path],
    images: Iterable[tuple[str, LazyImage | bytes | str]],
    build_result: Callable[[], Result],
    build_report_data: Callable[[Result], ReportData],
    options: ExecutionOptions,
) -> Result:
    """Write a result to the temporary files of `writer`, and return it with the summary that its sidecar records.

    `files` has the output paths by file type. `images` has (file type, content) pairs; any without a path is skipped.
    Two arguments are evaluated lazily. `build_result` runs in the background, because computing the summary and the
    confounds can overlap with compressing the images. `build_report_data` runs only if a report is written.
    Raise `OutputError` if committing the files would erase a manual edit, including one that was made during the fit.
    """

    def build_and_write_tables() -> Result:
        """Build the result, and write its tables unless it stays in memory."""
        result = build_result()
        if "sidecar" in files:
            write_tables(writer, result)
        return result

    with ExitStack() as stack:
        future = parallel.start_task(build_and_write_tables, stack)
        for file_type, content in images:
            if file_type in files:
                writer.write_content(files[file_type], content)
        result = future.result()
    if "sidecar" in files:
        result = record_image_files(writer, result)
        if "report" in files:
            result = write_report(writer, result, build_report_data)
        result = write_sidecar(writer, result)
    overwriting.require_edits_retained(result.summary, result.edit_record, files, options)
    overwriting.require_melodic_labels_retained(result.classified_components.is_noise, files, options)
    return result


def write_tables(writer: AtomicWriter, result: Result) -> None:
    """Write the mixing matrix, the metrics, the edit record, the confounds and the connectome of `result`."""
    files = result.files
    columns = result.confound_columns
    input_confounds = result.input_confounds
    mixing = result.summary.volume_selection.pad_dummy_volumes(result.classified_components.time_courses)
    writer.write_content(files["mixing"], decomposition.format_mixing(mixing))
    writer.write_content(files["metrics"], decomposition.format_metrics(result.classified_components, result.summary))
    writer.write_content(files["edits"], format_json(result.edits))
    if input_confounds is not None:
        writer.write_content(files["given"], confounds_table.format_input_confounds(input_confounds))
    if columns is not None:
        writer.write_content(files["confounds"], confounds_table.format_confounds(columns))
        descriptions = confounds_table.format_descriptions(columns, input_confounds, result.summary)
        writer.write_content(files["descriptions"], descriptions)
    if result.connectome is not None:
        for file_type, text in format_connectome(result.connectome).items():
            writer.write_content(files[file_type], text)


def record_image_files(writer: AtomicWriter, result: Result) -> Result:
    """Return `result` with the output names, and the sizes in bytes of the images in `writer`, in its summary."""
    files = result.files
    summary = replace(
        result.summary,
        output=files["cleaned"].name if "cleaned" in files else None,
        confounds_table=files["confounds"].name if "confounds" in files else None,
        file_sizes={
            file_type: writer.temporary_paths[files[file_type]].stat().st_size
            for file_type in filenames.IMAGE_FILE_TYPES
            if file_type in files
        },
    )
    return replace(result, summary=summary)


def write_report(writer: AtomicWriter, result: Result, build_report_data: Callable[[Result], ReportData]) -> Result:
    """Write the report of `result`. If that fails, return `result` with a warning and without the report's path."""
    summary = result.summary
    files = dict(result.files)
    try:
        input_path = (
            make_relative_path(files["report"].parent, result.input_image_path) if result.input_image_path else None
        )
        summary = replace(summary, input_path=input_path)
        stem = files["sidecar"].with_suffix("").name
        output_name = summary.output or stem + result.extensions.cleaned[0]
        report_data = replace(
            build_report_data(result), summary=summary, connectome=result.connectome, names=(stem, output_name)
        )
        writer.write_content(files["report"], render_run_report(report_data))
    except Exception as error:  # A failed report must not discard the cleaned image.
        writer.discard_target(files.pop("report"))
        warning = f"The report failed, and was not written: {error!r}"
        summary = replace(summary, warnings=[*summary.warnings, warning])
    return replace(result, summary=summary, files=files)


def write_sidecar(writer: AtomicWriter, result: Result) -> Result:
    """Write the sidecar, and return `result` with the names of its files in its summary."""
    file_names = {
        file_type: path.name for file_type, path in result.files.items() if file_type not in melodic.FILENAMES
    }
    summary = replace(result.summary, files=file_names)
    writer.write_content(result.files["sidecar"], format_json(summary.to_json()))
    return replace(result, summary=summary)


def read_cleaned_image(result: Result) -> Result:
    """Return `result` with a copy of its committed cleaned image, if it retains images and wrote that one.

    Call this after the run's series is released, so that the two are never in memory together.
    """
    if result.images.cleaned_class is None:
        return result
    return replace(result, images=result.images.read_cleaned_file(result.files["cleaned"]))
