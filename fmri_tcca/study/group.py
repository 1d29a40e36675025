"""The group table and report of a study, with one entry for each acquisition."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fmri_tcca.errors import InputError, OutputError, TccaError, convert_parameters_to_flags
from fmri_tcca.io.inheritance import parse_name
from fmri_tcca.io.paths import append_to_stem, get_stem
from fmri_tcca.io.results import decomposition, filenames, locking
from fmri_tcca.io.results.atomic_write import write_atomically
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.ownership import try_read_json
from fmri_tcca.io.results.sidecar import FINGERPRINT, Summary, format_json, is_own_sidecar, read_summary
from fmri_tcca.io.tables.delimited import format_table, read_table
from fmri_tcca.method.preprocessing.screening import estimate_robust_std
from fmri_tcca.parameters import Settings
from fmri_tcca.report.group_report import GROUP_METRICS, GroupEntry, OutputLink, render_group_report
from fmri_tcca.report.study_methods import format_audit_sentence, write_study_methods
from fmri_tcca.study import entities, manifest, motion
from fmri_tcca.study.image import find_file_damage
from fmri_tcca.workflow import editing

type RunErrors = Mapping[Path, str | None]  # by output stem; None for a run that succeeded

OUTLIER_Z_THRESHOLD = 3.5  # Iglewicz and Hoaglin's threshold for a robust z score
MIN_RUNS = 5  # With fewer runs, the median and the robust standard deviation are unreliable.
COLUMNS = ["run", *GROUP_METRICS, "outlier", "status", "edited", "notes", "output"]
REPEAT_COMMAND = "repeat the batch or bids command"
NON_SIDECAR_SUFFIXES = tuple(filenames.SUFFIXES[file_type] for file_type in ("given", "descriptions", "edits"))


@dataclass
class ResultStatus:
    """The status of the existing or scheduled result at one output stem."""

    stem: Path
    summary: Summary | None = None
    errors: list[str] = field(default_factory=list)
    pending_reasons: list[str] = field(default_factory=list)  # why a rerun would change this result


def find_results(output_directory: Path, participants: Sequence[str], run_errors: RunErrors) -> list[ResultStatus]:
    """Return the status of each result below `output_directory`, for `participants` or for all if that is empty.

    Hidden files, such as the ._* files that macOS creates, and other programs' JSON files are skipped.
    """
    prefixes = tuple(f"sub-{label.removeprefix('sub-')}_" for label in participants) or ("",)
    stems = set(run_errors)
    manifest_entries = {
        get_stem(entry.output_path): entry for entry in manifest.find_enclosing_entries(output_directory)
    }
    for parent, directory_names, file_names in os.walk(output_directory):
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        manifest_entries |= {get_stem(entry.output_path): entry for entry in manifest.read_entries(Path(parent))}
        for name in file_names:
            if name.endswith(".json") and not name.startswith(".") and not name.endswith(NON_SIDECAR_SUFFIXES):
                stem_name = name.removesuffix(filenames.SUFFIXES["failure"]).removesuffix(".json")
                stems.add(Path(parent, stem_name))
    results = (
        inspect_result(stem, manifest_entries.get(stem), run_errors)
        for stem in sorted({*stems, *manifest_entries})
        if stem.name.startswith(prefixes)
    )
    return [result for result in results if result.summary or result.errors or result.pending_reasons]


def find_failure(stem: Path, manifest_entry: manifest.ManifestEntry | None, run_errors: RunErrors) -> str | None:
    """Return the error of the last attempt at `stem`. A run with no `manifest_entry` and no result is withdrawn."""
    if stem in run_errors:
        return run_errors[stem]
    if manifest_entry is None and not filenames.get_output_path(stem, "sidecar").exists():
        return None
    return try_read_json(filenames.get_output_path(stem, "failure")).get("Error")


def inspect_result(stem: Path, manifest_entry: manifest.ManifestEntry | None, run_errors: RunErrors) -> ResultStatus:
    """Return the status of the result at `stem`, which is empty if no cleaned run exists or is scheduled there."""
    result = ResultStatus(stem)
    if failure := find_failure(stem, manifest_entry, run_errors):
        result.errors.append(str(failure))
    sidecar_path = filenames.get_output_path(stem, "sidecar")
    sidecar = try_read_json(sidecar_path)
    is_cleaned = is_own_sidecar(sidecar) and "VarianceRemoved" in sidecar
    # The mixing table identifies an unreadable sidecar as this program's, so that its read error is reported.
    is_corrupt = not sidecar and sidecar_path.exists() and filenames.get_output_path(stem, "mixing").exists()
    try:
        if is_cleaned or is_corrupt:
            summary = read_summary(sidecar_path, sidecar)
            result.summary = summary
            if damage := find_file_damage(summary, stem.parent):
                result.errors.append(damage)
            elif has_pending_edits(stem, summary):
                remedy = REPEAT_COMMAND if FINGERPRINT in summary.others else "run fmri-tcca apply on this result"
                result.pending_reasons.append(f"It has edits that are not yet applied. To apply them, {remedy}.")
            if manifest_entry and Settings(**manifest_entry.settings) != summary.settings:
                result.pending_reasons.append(
                    f"Its settings differ from the study's latest settings. To update it, {REPEAT_COMMAND} with "
                    "--overwrite."
                )
        elif manifest_entry and not result.errors:
            result.pending_reasons.append("It was scheduled, but has no result.")
    except TccaError as error:
        result.errors.append(convert_parameters_to_flags(str(error)))
    return result


def has_pending_edits(stem: Path, summary: Summary) -> bool:
    """Return whether the manual edits at `stem` differ from those that `summary` records as applied."""
    stored = decomposition.read_classification(stem, summary)
    is_study_result = FINGERPRINT in summary.others  # Only a study reads the label files automatically.
    empty_record = ManualClassification.from_summary(summary)
    edit_record = editing.merge_edits(empty_record, stored.files["edits"], [stored], is_study_result)
    edited_weights = edit_record.apply_to(np.array(stored.summary.automatic_weights))
    has_pending_weights = not np.array_equal(edited_weights, stored.summary.weights)
    return has_pending_weights or edit_record.keeps_local_noise != stored.summary.keep_local


def parse_bids_stem(stem: Path) -> dict[str, str] | None:
    """Return the entities of the result at `stem`, or None unless it has a BIDS name with a participant."""
    file = parse_name(append_to_stem(stem, ".json"))
    return file.entities if file and "sub" in file.entities else None


def get_acquisition_key(result: ResultStatus) -> tuple[Path, str]:
    """Return a key that is equal for the results of one acquisition and `desc` in all spaces."""
    stem_entities = parse_bids_stem(result.stem)
    if stem_entities is None:
        return result.stem.parent, result.stem.name
    return result.stem.parent, f"{entities.get_acquisition_name(stem_entities)} {stem_entities.get('desc')}"


def get_run_name(stem: Path, output_directory: Path) -> str:
    """Return the name of the acquisition at `stem`, which does not depend on the space that was fitted."""
    if stem_entities := parse_bids_stem(stem):
        return entities.get_acquisition_name(stem_entities)
    return stem.name if stem.name.startswith("sub-") else stem.relative_to(output_directory).as_posix()


def rank_result(result: ResultStatus) -> tuple[bool, bool]:
    """Return a sort key that puts the fitted image's result first, and results without a summary last."""
    return result.summary is None, bool(result.summary and result.summary.fitted_to)


def build_output_link(stem: Path, output_directory: Path) -> OutputLink:
    """Return the link to the report at `stem`, relative to `output_directory`, with no target if there is none."""
    report_path = filenames.get_output_path(stem, "report")
    return OutputLink(stem.name, report_path.relative_to(output_directory).as_posix() if report_path.exists() else None)


def build_entry(results: Sequence[ResultStatus], output_directory: Path) -> GroupEntry:
    """Return the group entry for the `results` of one acquisition. Its metrics are those of the fitted image."""
    results = sorted(results, key=rank_result)
    summaries = [result.summary for result in results if result.summary]
    edited_count = max((summary.edited for summary in summaries), default=0)
    notes_by_status = {  # in order of precedence
        "failed": [error for result in results for error in result.errors],
        "pending": list(dict.fromkeys(reason for result in results for reason in result.pending_reasons)),
        "warned": list(dict.fromkeys(warning for summary in summaries for warning in summary.warnings)),
        "edited": [f"Manually edited components: {edited_count}."] if edited_count else [],
    }
    status = next((status for status, status_notes in notes_by_status.items() if status_notes), "done")
    notes = [note for status_notes in notes_by_status.values() for note in status_notes]
    links = [build_output_link(result.stem, output_directory) for result in results]
    name = get_run_name(results[0].stem, output_directory)
    values = {column: metric.get_value(summaries[0]) if summaries else None for column, metric in GROUP_METRICS.items()}

    audit = (summaries[0].audit if summaries else None) or {}
    flags = {}
    if audit.get("concerns"):
        flags["signal_kept"] = " ".join(["The audit found adverse effects.", *audit["concerns"]])
    if "absent" in audit:
        notes.append(f"It has no audit. {audit['absent']}")
    elif audit and (edited_count or any(summary.keep_local for summary in summaries)):
        notes.append("Its signal retention, artefact removal and sensitivity gain refer to the automatic labels.")
    stems = [result.stem for result in results if result.summary]
    return GroupEntry(name, status, edited_count, notes, links, values, flags, summaries, stems)


def flag_outliers(entries: Sequence[GroupEntry]) -> None:
    """Add a flag, in place, for each metric of `entries` that is much worse than the study's median.

    The test is one-sided, because an unusually clean run is not a concern. A metric whose `min_spread` is 0 is
    compared with 0 instead of the median, and one whose `min_spread` is None is never flagged.
    """
    for column, metric in GROUP_METRICS.items():
        values_by_index = {
            index: value for index, entry in enumerate(entries) if (value := entry.values[column]) is not None
        }
        if metric.min_spread is None or (metric.min_spread and len(values_by_index) < MIN_RUNS):
            continue
        values = np.array(list(values_by_index.values()))
        centre = float(np.median(values)) if metric.min_spread else 0
        spread = max(estimate_robust_std(values), metric.min_spread) if metric.min_spread else 0
        for index, value in values_by_index.items():
            deviation = value - centre if metric.is_high_worse else centre - value
            if deviation > OUTLIER_Z_THRESHOLD * spread:
                direction = "high" if metric.is_high_worse else "low"
                comparison = f", against a median of {metric.format_value(centre)}" if metric.min_spread else ""
                entries[index].flags[column] = (
                    f"{metric.title} {direction}: {metric.format_value(value)}{comparison}. {metric.description}"
                )


def collect_entries(
    output_directory: Path, participants: Sequence[str] = (), run_errors: RunErrors = frozendict()
) -> list[GroupEntry]:
    """Return one entry for each acquisition below `output_directory`, with its outlier flags.

    `participants` restricts the entries unless it is empty. `run_errors` takes precedence over the failure files,
    which cannot be written on a full disk.
    """
    results_by_acquisition = defaultdict(list)
    for result in find_results(output_directory, participants, run_errors):
        results_by_acquisition[get_acquisition_key(result)].append(result)
    if not results_by_acquisition:
        raise InputError(f"{output_directory} contains no results. Write cleaned runs to it first.")
    entries = [build_entry(results, output_directory) for results in results_by_acquisition.values()]
    flag_outliers(entries)
    return entries


def require_own_group_files(table_path: Path, report_path: Path, marker_path: Path) -> None:
    """Raise `OutputError` if the group table or report exists and was written by another program.

    The table is recognised by its first two columns, and the report by such a table or by the marker file.
    """
    replaceable_names = set(try_read_json(marker_path).get("Files", ())) & {report_path.name}
    with suppress(InputError):
        if read_table(table_path).header[:2] == COLUMNS[:2]:
            replaceable_names |= {table_path.name, report_path.name}
    foreign_paths = [
        str(path) for path in (table_path, report_path) if os.path.lexists(path) and path.name not in replaceable_names
    ]
    if foreign_paths:
        raise OutputError(f"Another program wrote {' and '.join(foreign_paths)}. Move or delete each file, and rerun.")


def write_summary(output_directory: Path, entries: Sequence[GroupEntry], is_partial: bool = False) -> list[Path]:
    """Write or replace `group.tsv` and `group.html` in `output_directory`, and return their paths.

    See `update_summary` for `is_partial`.
    """
    table_path = output_directory / "group.tsv"
    report_path = output_directory / "group.html"
    marker_path = output_directory / manifest.MANIFEST_DIRECTORY / "group"
    with write_atomically([table_path, report_path, marker_path], wait=True) as writer:
        require_own_group_files(table_path, report_path, marker_path)
        writer.write_content(table_path, format_table(COLUMNS, map(format_row, entries)))
        report = render_group_report(
            entries,
            OUTLIER_Z_THRESHOLD,
            audit=format_audit_sentence(entries),
            methods=write_study_methods(entries),
            qc_fc=motion.compute_study_qc_fc(entries, is_partial),
        )
        writer.write_content(report_path, report)
        writer.write_content(marker_path, format_json({"Files": [table_path.name, report_path.name]}))
    return [table_path, report_path]


def update_summary(
    output_directory: Path, run_errors: RunErrors, is_partial: bool
) -> tuple[list[GroupEntry], list[str]]:
    """Write the group files after a job, and return their entries, and a warning if they cannot be written.

    `is_partial` is true for one job of an array, which omits QC-FC so that it does not read every matrix.
    """
    # Without the lock, a job that collected its entries first could write them last.
    with locking.hold_lock(output_directory / manifest.MANIFEST_DIRECTORY / "group.lock"):
        entries = collect_entries(output_directory, run_errors=run_errors)
        try:
            write_summary(output_directory, entries, is_partial)
        except OutputError as error:
            return entries, [f"The group page was not written. {error}"]
    return entries, []


def format_row(entry: GroupEntry) -> list[object]:
    """Return the cells of the group table for `entry`, in the order of `COLUMNS`."""
    values = (np.nan if value is None else value for value in entry.values.values())
    outlier_columns = ",".join(entry.flags) or "n/a"
    notes = " ".join([*entry.notes, *entry.flags.values()]) or "n/a"
    return [entry.name, *values, outlier_columns, entry.status, entry.edits, notes, entry.outputs[0].name]
