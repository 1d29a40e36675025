"""Public functions that process or summarise many runs.

`batch` and `bids` build their records from `locals()`, so a local variable must not be named after a record field.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fmri_tcca.api.docstrings import document_parameters, select_array_confounds
from fmri_tcca.errors import InputError, emit_warnings
from fmri_tcca.options import PathLike, build_record, require_path, to_path, to_tuple
from fmri_tcca.parameters import (
    DEFAULT_DESC,
    DEFAULT_THERMAL_STRENGTH,
    ExecutionOptions,
    Inputs,
    MaskLike,
    Scheduling,
    Selection,
    Settings,
    TableLike,
    is_bids_label,
)
from fmri_tcca.report.group_report import GroupEntry
from fmri_tcca.study.acquisition import Acquisition
from fmri_tcca.study.batch import plan_acquisitions
from fmri_tcca.study.bids import Dataset
from fmri_tcca.study.executors import collect_run_errors, run_acquisitions
from fmri_tcca.study.group import COLUMNS, collect_entries, format_row, update_summary, write_summary


@document_parameters(Inputs, Settings, ExecutionOptions, Scheduling)
def batch(
    files: PathLike | Iterable[PathLike],
    out_dir: PathLike,
    *,
    mask: MaskLike | None = None,
    confounds: TableLike | None = None,
    motion: TableLike | None = None,
    motion_format: str | None = None,
    events: TableLike | None = None,
    physio: PathLike | Sequence[PathLike] | None = None,
    echoes: Sequence[PathLike] = (),
    echo_times: Sequence[float] | None = None,
    tr: float | None = None,
    dummy_scans: int | None = None,
    run_starts: Sequence[int] | None = None,
    assume_bold: bool = False,
    surface: PathLike | Sequence[PathLike] | None = None,
    method: str = "temporal",
    components: int | None = None,
    keep_kinds: str | Sequence[str] = (),
    keep_trend: bool | None = None,
    high_pass: float | None = None,
    low_pass: float | None = None,
    global_signal: bool = False,
    censor: float | None = None,
    censor_dvars: float | None = None,
    censor_volumes: PathLike | Sequence[int] | None = None,
    censor_padding: int = 0,
    motion_filter: Sequence[float] | None = None,
    min_duration: float | None = None,
    head_radius: float | None = None,
    confound_columns: str | Sequence[str] | None = None,
    thermal: bool = False,
    thermal_strength: float = DEFAULT_THERMAL_STRENGTH,
    atlas: PathLike | Sequence[PathLike] | None = None,
    atlas_labels: TableLike | None = None,
    report: bool = False,
    audit: bool = False,
    desc: str = DEFAULT_DESC,
    discard_edits: bool = False,
    jobs: int | None = None,
    nprocs: int | None = None,
    scheduler: str | None = None,
    shard: tuple[int, int] = (1, 1),
    overwrite: bool = False,
    threads: int | None = None,
) -> pd.DataFrame:
    """Denoise a list of runs. A failed run does not stop the others, and a rerun skips completed runs.

    Parameters
    ----------
    files : path or iterable of paths
        The 4D runs.
    out_dir : path
        Output directory.
    mask, confounds, motion, events : path or in-memory object, optional
        As for `denoise`. The placeholders ``{dir}``, ``{name}``, ``{entities}`` and ``{acquisition}`` in a path are
        expanded for each run. An image, DataFrame or array is used for every run.
    physio, echoes : sequence of paths, optional
        As for `denoise`, with the same placeholders.
    desc : str
        BIDS desc entity of the outputs.
    overwrite : bool
        Recompute results that were produced from different inputs or settings, or by a different version.

    Returns
    -------
    DataFrame
        The table that `group` returns for `out_dir`. A failed run has `status` "failed" and its error in `notes`.

    Examples
    --------
    >>> import tempfile, fmri_tcca
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fmri_tcca.simulate(shape=(12, 14, 10), volumes=80).bold.to_filename(f"{directory}/a.nii")
    ...     fmri_tcca.batch([f"{directory}/a.nii", f"{directory}/b.nii"], directory)["status"].iloc[1]
    'failed'
    """
    settings, options, scheduling = build_records(select_array_confounds(locals()))
    input_templates = build_record(Inputs, locals())
    output_directory = to_path(out_dir)
    image_paths = [require_path("files", file) for file in to_tuple(files)]
    acquisitions = plan_acquisitions(image_paths, input_templates, output_directory, settings, options, desc)
    return run_study(acquisitions, output_directory, scheduling)


@document_parameters(Selection, Inputs, Settings, ExecutionOptions, Scheduling)
def bids(
    bids_dir: PathLike,
    out_dir: PathLike,
    *,
    participants: str | Sequence[str] = (),
    sessions: str | Sequence[str] = (),
    task: str | Sequence[str] = (),
    space: str | Sequence[str] = (),
    bids_filter_file: PathLike | None = None,
    raw_dir: PathLike | None = None,
    physio: bool = False,
    no_events: bool = False,
    no_echoes: bool = False,
    extra_confounds: PathLike | None = None,
    tr: float | None = None,
    dummy_scans: int | None = None,
    run_starts: Sequence[int] | None = None,
    assume_bold: bool = False,
    surface: PathLike | Sequence[PathLike] | None = None,
    method: str = "temporal",
    components: int | None = None,
    keep_kinds: str | Sequence[str] = (),
    keep_trend: bool | None = None,
    high_pass: float | None = None,
    low_pass: float | None = None,
    global_signal: bool = False,
    censor: float | None = None,
    censor_dvars: float | None = None,
    censor_volumes: PathLike | Sequence[int] | None = None,
    censor_padding: int = 0,
    motion_filter: Sequence[float] | None = None,
    min_duration: float | None = None,
    head_radius: float | None = None,
    confound_columns: str | Sequence[str] = (),
    thermal: bool = False,
    thermal_strength: float = DEFAULT_THERMAL_STRENGTH,
    atlas: PathLike | Sequence[PathLike] | None = None,
    atlas_labels: TableLike | None = None,
    report: bool = False,
    audit: bool = False,
    desc: str = DEFAULT_DESC,
    discard_edits: bool = False,
    jobs: int | None = None,
    nprocs: int | None = None,
    scheduler: str | None = None,
    shard: tuple[int, int] = (1, 1),
    overwrite: bool = False,
    threads: int | None = None,
) -> pd.DataFrame:
    """Denoise a BIDS or fMRIPrep dataset. Each acquisition is fitted once and denoised in all its output spaces.

    Parameters
    ----------
    bids_dir, out_dir : path
        Root directories of the input dataset and of the derivative dataset to write.
    desc : str
        BIDS desc entity of the outputs.
    overwrite : bool
        Recompute results that were produced from different inputs or settings, or by a different version.

    Returns
    -------
    DataFrame
        The table that `group` returns for `out_dir`.

    Examples
    --------
    >>> import fmri_tcca
    >>> table = fmri_tcca.bids("fmriprep", "tcca", participants=["01", "02"], space="T1w")  # doctest: +SKIP
    """
    settings, options, scheduling = build_records(locals())
    dataset = Dataset(to_path(bids_dir), build_record(Selection, locals()))
    input_templates = build_record(Inputs, locals() | {"physio": None})  # Here `physio` is a flag, not a path.
    output_directory = to_path(out_dir)
    acquisitions = dataset.plan_acquisitions(output_directory, input_templates, settings, options, desc)
    dataset.write_description(output_directory, dry_run=False)
    emit_warnings(f"{path} is ignored: {reason}." for path, reason in dataset.find_ignored_images().items())
    return run_study(acquisitions, output_directory, scheduling, is_partial=bool(participants))


def group(folder: PathLike) -> pd.DataFrame:
    """Write `group.tsv` and `group.html`, which summarise all results in a directory and its subdirectories.

    Parameters
    ----------
    folder : path
        Directory that contains the results.

    Returns
    -------
    DataFrame
        The contents of `group.tsv`, with one row per acquisition.

    Examples
    --------
    >>> import fmri_tcca
    >>> fmri_tcca.group("tcca").query("status != 'done'")  # doctest: +SKIP
    """
    output_directory = to_path(folder)
    entries = collect_entries(output_directory)
    write_summary(output_directory, entries)
    return build_group_table(entries)


def build_records(arguments: Mapping[str, Any]) -> tuple[Settings, ExecutionOptions, Scheduling]:
    """Validate `desc`, and build the parameter records of a study from the `arguments` of a public function."""
    desc = str(arguments["desc"])
    if not is_bids_label(desc):
        raise InputError(f"`desc` must contain only ASCII letters and digits; got {desc!r}.")
    settings = build_record(Settings, arguments)
    options = build_record(ExecutionOptions, arguments)
    scheduling = build_record(Scheduling, {**arguments, "in_threads": True})
    return settings, options, scheduling


def run_study(
    acquisitions: Sequence[Acquisition], output_directory: Path, scheduling: Scheduling, is_partial: bool = False
) -> pd.DataFrame:
    """Process `acquisitions`, and write and return the group table of `output_directory`; see `update_summary`.

    Warnings are emitted last, so that a filter that raises them as exceptions does not interrupt the study.
    """
    updates = [update for batch in run_acquisitions(acquisitions, output_directory, scheduling) for update in batch]
    warning_messages = []
    for update in updates:
        warning_messages += [f"{update.image.bold_path}: {warning}" for warning in update.details]
        if update.error:
            warning_messages.append(f"A run failed. {update.error}")
    run_errors = collect_run_errors(updates, output_directory)
    entries, summary_warnings = update_summary(output_directory, run_errors, is_partial or scheduling.shard[1] > 1)
    emit_warnings([*warning_messages, *summary_warnings])
    return build_group_table(entries)


def build_group_table(entries: Sequence[GroupEntry]) -> pd.DataFrame:
    """Return `entries` as a DataFrame with the columns of `group.tsv`, and with empty strings instead of "n/a"."""
    return pd.DataFrame(map(format_row, entries), columns=COLUMNS).replace("n/a", "")
