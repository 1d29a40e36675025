"""The parts of the methods text that only a study has, and the summary of its audits."""

from collections.abc import Sequence
from copy import replace

from fmri_tcca.errors import format_count
from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.report import methods_text
from fmri_tcca.report.group_report import GroupEntry
from fmri_tcca.report.methods_text import MethodsText
from fmri_tcca.report.statements import merge_statements

SURFACE_EXTENSIONS = (".gii", "series.nii")
RANGE_NOTE = "Values are per run, and are given as median [range] where they differ between runs."
MIN_DURATION_FLAG = "--min-duration"


def get_representative_summary(entry: GroupEntry) -> Summary:
    """Return the summary of the fitted image of `entry`, with the parcels of whichever of its spaces has them."""
    parcels = next((summary.parcels for summary in entry.summaries if summary.parcels), None)
    return replace(entry.summaries[0], parcels=parcels)


def format_audit_sentence(entries: Sequence[GroupEntry]) -> str | None:
    """Summarise the audits of the denoised `entries`, or return None if there are none."""
    summaries = [entry.summaries[0] for entry in entries if entry.is_denoised]
    statements = [statement for summary in summaries for statement in methods_text.describe_audit(summary)]
    if not statements:
        return None
    text = merge_statements([statements], len(summaries)).text
    return f"{text} {RANGE_NOTE}" if len(statements) > 1 else text


def describe_sample(entries: Sequence[GroupEntry]) -> str:
    """Return the sentences that count the runs that were denoised, that failed and that are outstanding."""
    denoised_count = sum(entry.is_denoised for entry in entries)
    failed_entries = [entry for entry in entries if entry.status == "failed"]
    short_count = sum(any(MIN_DURATION_FLAG in note for note in entry.notes) for entry in failed_entries)
    durations_s = {summary.settings.min_duration for entry in entries for summary in entry.summaries} - {None}
    minimum = f"{durations_s.pop():g} s" if len(durations_s) == 1 else "the minimum duration"
    counts_by_clause = {
        f"retained less than {minimum} of usable data": short_count,
        "could not be processed": len(failed_entries) - short_count,
        "had not yet been processed": len(entries) - denoised_count - len(failed_entries),
    }
    sentences = [f"Denoising was completed for {format_count(denoised_count, 'run')}."]
    sentences += [
        f"{format_count(count, 'further run')} {clause}." for clause, count in counts_by_clause.items() if count
    ]
    if pending_count := sum(entry.is_denoised and entry.status == "pending" for entry in entries):
        sentences.append(
            f"[Changes to the labels or settings of {format_count(pending_count, 'run')} are pending, and are not "
            "included in the results or in this text.]"
        )
    return " ".join([*sentences, RANGE_NOTE] if denoised_count > 1 else sentences)


def write_study_methods(entries: Sequence[GroupEntry]) -> MethodsText | None:
    """Return the methods text for `entries`, or None if none of them was denoised."""
    summaries = [get_representative_summary(entry) for entry in entries if entry.is_denoised]
    if not summaries:
        return None
    is_surface = all(summary.input.endswith(SURFACE_EXTENSIONS) for summary in summaries)
    element = methods_text.SURFACE_ELEMENT if is_surface else methods_text.VOXEL
    return methods_text.write_methods(summaries, element, describe_sample(entries))
