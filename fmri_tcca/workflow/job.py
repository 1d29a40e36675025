"""The steps that the commands share: plan and validate the output paths, load the run, and commit the outputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError, OutputError
from fmri_tcca.io.paths import get_stem
from fmri_tcca.io.results import filenames, melodic, ownership
from fmri_tcca.io.results.atomic_write import AtomicWriter, write_atomically
from fmri_tcca.io.results.filenames import Extensions
from fmri_tcca.parameters import ExecutionOptions, Settings
from fmri_tcca.workflow import overwriting
from fmri_tcca.workflow.loading import LoadedRun, load_run
from fmri_tcca.workflow.validation import RunInputs


def list_output_file_types(
    has_cleaned_image: bool, has_thermal_denoising: bool, has_input_confounds: bool, has_report: bool, has_atlas: bool
) -> list[str]:
    """Return the types of a result's files, in the order in which they are committed.

    The sidecar is last, so that its presence implies that the other files are complete.
    """
    is_written_by_file_type = {
        "cleaned": has_cleaned_image,
        "confounds": has_cleaned_image,
        "descriptions": has_cleaned_image,
        "report": has_report,
        "noise": has_cleaned_image and has_thermal_denoising,
        "given": has_input_confounds,
        **dict.fromkeys(filenames.CONNECTOME_FILE_TYPES, has_atlas),
    }
    optional_file_types = [file_type for file_type, is_written in is_written_by_file_type.items() if is_written]
    return [*optional_file_types, *filenames.STORED_FILE_TYPES]


def get_result_paths(out: Path, extensions: Extensions, file_types: Sequence[str]) -> dict[str, Path]:
    """Return the output path for each of `file_types`.

    `out` is the path of the cleaned image if `file_types` includes one, and otherwise the stem.
    """
    files: dict[str, Path] = {}
    if "cleaned" in file_types:
        filenames.require_extension(out, extensions.cleaned)
        files["cleaned"] = out
    other_file_types = [file_type for file_type in file_types if file_type != "cleaned"]
    return files | filenames.get_output_paths(get_stem(out), extensions.maps, other_file_types)


def plan_output_paths(
    run_inputs: RunInputs, out: Path | None, settings: Settings, options: ExecutionOptions, *, has_cleaned_image: bool
) -> dict[str, Path]:
    """Return the paths, by file type, of the result at `out` and of the files in the MELODIC directory.

    `out` is the path of the cleaned image if `has_cleaned_image` is true, and otherwise the stem. If it is None, only
    the MELODIC directory can be written.
    """
    reader = run_inputs.reader
    if options.melodic and reader.is_surface:
        raise InputError(f"`melodic` requires volumetric data, but {reader.name} is not a volume. Omit `melodic`.")
    if options.report and out is None:
        raise InputError("`report` requires an output path, because the report is written beside the output.")
    files = {name: Path(options.melodic, name) for name in melodic.FILENAMES} if options.melodic else {}
    if out is not None:
        has_input_confounds = run_inputs.confounds is not None
        file_types = list_output_file_types(
            has_cleaned_image,
            settings.thermal,
            has_input_confounds,
            options.report,
            has_atlas=run_inputs.atlas is not None,
        )
        files |= get_result_paths(out, filenames.get_extensions(reader), file_types)
        files["edits"] = options.edit_record or files["edits"]
    return files


def validate_output_paths(
    command: str,
    input_name: str,
    input_paths: Sequence[Path],
    files: Mapping[str, Path],
    options: ExecutionOptions,
    is_update: bool = False,
) -> AbstractContextManager[AtomicWriter]:
    """Check that `files` may be written, and return a context manager that commits them if its block succeeds.

    `input_name` is the file name of the run, and `input_paths` are never replaced. With `is_update`, the files of the
    stored decomposition are replaced without `options.overwrite`, but an existing cleaned image still requires it.
    """
    previous_paths: set[Path] = set()
    failure_log_paths = []
    if "sidecar" in files:
        stem = files["sidecar"].with_suffix("")
        previous_paths = ownership.find_previous_outputs(stem, input_name, command, files.get("cleaned"))
        failure_log_paths = [filenames.get_output_path(stem, "failure")]

    user_named_paths = {path for file_type, path in files.items() if file_type in ("cleaned", "audit")}
    if options.melodic and ownership.is_own_melodic_directory(Path(options.melodic)):
        user_named_paths |= {files[name] for name in melodic.FILENAMES}
    exempt_paths = {*previous_paths, options.edit_record} if is_update else {options.edit_record}
    checked_paths = [path for path in files.values() if path not in exempt_paths]
    ownership.require_writable(checked_paths, input_paths, previous_paths | user_named_paths, options.overwrite)
    # `regress` writes no edit record, so it cannot retain the edits of a result that it replaces.
    if "edits" not in files and overwriting.read_existing_edits(files, options):
        raise OutputError(f"{files['sidecar']} describes a result with manual edits. Choose another output name.")

    stale_paths = [
        path
        for path in previous_paths
        if options.overwrite and not any(ownership.is_same_file(path, input_path) for input_path in input_paths)
    ]
    return write_atomically(list(files.values()), [*stale_paths, *failure_log_paths])


@contextmanager
def open_run(
    command: str,
    run_inputs: RunInputs,
    settings: Settings,
    options: ExecutionOptions,
    files: Mapping[str, Path],
    protected_paths: Sequence[Path] = (),
    is_update: bool = False,
    copy_count: int = 1,
) -> Iterator[tuple[LoadedRun, Array, AtomicWriter]]:
    """Validate the output paths `files`, load the run, and yield it with its series and the writer of those paths.

    The series has shape (voxel_count, volume_count). `protected_paths` are further inputs that no output may replace.
    See `validate_output_paths` for `is_update`, and `load_run` for `copy_count`.
    """
    input_name = Path(run_inputs.reader.name).name
    input_paths = [*run_inputs.list_paths(), *protected_paths]
    with ExitStack() as stack:
        writer = stack.enter_context(validate_output_paths(command, input_name, input_paths, files, options, is_update))
        stack.enter_context(parallel.limit_threads(options.threads))
        run, series = load_run(run_inputs, settings, options, stack, copy_count)
        options.report_progress("fitting", 0)
        yield run, series, writer
