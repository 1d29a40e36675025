"""QC-FC, the correlation between head motion and functional connectivity, over a study's resting-state runs.

It uses the parcels of an atlas where the runs have them, and otherwise the cubes that an audit stores.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmri_tcca.core.linalg import Array, sample_indices
from fmri_tcca.errors import InputError
from fmri_tcca.evaluation.qc_fc import Connectomes, QcFc, compute_qc_fc, find_shared_regions
from fmri_tcca.io.results import filenames
from fmri_tcca.io.results.connectome import read_square_matrix
from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.method.diagnostics.connectivity import MIN_COVERAGE
from fmri_tcca.report.group_report import GroupEntry

# With fewer participants or regions, almost any QC-FC value can occur by chance.
MIN_PARTICIPANTS = 10
MIN_REGIONS = 8
MAX_PARCELS = 400  # A sample of this size gives 80,000 connections, and bounds the memory of a large study.
ACQUISITION_ENTITY_PATTERN = re.compile(r"\b(?:(?:sub|ses|task|acq|dir|run)-[^_]+_)+")


class StoredRun(NamedTuple):
    """One result of an acquisition."""

    stem: Path
    summary: Summary


class StudyQcFc(NamedTuple):
    """The QC-FC of a study. The group report's template reads these fields by name."""

    regions: str  # a plural noun phrase that describes the regions
    participants: int  # the number of participants included
    figures: QcFc  # the QC-FC metrics
    has_distances: bool


def compute_study_qc_fc(entries: Sequence[GroupEntry], is_partial: bool = False) -> StudyQcFc | str:
    """Return the QC-FC for the regions and settings with the most participants, or the reason that there is none.

    With `is_partial`, the matrices of parcels are not read.
    """
    resting_entries = [entry for entry in entries if entry.is_denoised and "task" not in entry.summaries[0].regressors]
    summaries = [summary for entry in resting_entries for summary in entry.summaries]
    if not summaries:
        return "it requires resting-state runs, and this study has none"
    has_parcels = any(summary.parcels for summary in summaries)
    if not has_parcels and not any(summary.audit for summary in summaries):
        return "the study was not run with --audit or --atlas"
    if not has_parcels and not any(summary.connectomes for summary in summaries):
        return "no volume is in a common space, according to its file name or its header"
    groups = group_runs(resting_entries, describe_parcels if has_parcels else describe_cubes)
    if not groups:
        return "the runs have no head motion estimates"

    (description, _), runs_by_participant = max(groups.items(), key=lambda group: len(group[1]))
    participants = list(runs_by_participant.values())
    if len(participants) < MIN_PARTICIPANTS:
        return f"it requires {MIN_PARTICIPANTS} participants in one space, and there are {len(participants)}"
    if has_parcels and is_partial:
        return "one job of an array wrote this page. When all have finished, run fmri-tcca group"
    try:
        connectomes, centres = (read_parcel_connectomes if has_parcels else get_cube_connectomes)(participants)
    except InputError as error:
        return f"a result is damaged: {str(error).removesuffix('.')}"
    if len(find_shared_regions([run for runs in connectomes for run in runs])) < MIN_REGIONS:
        return f"the runs have fewer than {MIN_REGIONS} brain regions in common"
    displacements_mm = [
        np.mean([run.summary.mean_framewise_displacement or 0 for run in runs]) for runs in participants
    ]
    qc_fc = compute_qc_fc(connectomes, np.array(displacements_mm), centres)
    return StudyQcFc(description, len(participants), qc_fc, has_distances=centres is not None)


def describe_parcels(summary: Summary) -> str | None:
    """Return a phrase that identifies the atlas of `summary` across participants, or None if it has none."""
    return f"parcels of {ACQUISITION_ENTITY_PATTERN.sub('', summary.parcels['Atlas'])}" if summary.parcels else None


def describe_cubes(summary: Summary) -> str | None:
    """Return a phrase that identifies the cubes of `summary`, or None if it has none."""
    return f"cubes of 30 mm in {summary.connectomes['space']}, from 0.008 to 0.1 Hz" if summary.connectomes else None


def group_runs(
    entries: Sequence[GroupEntry], describe_regions: Callable[[Summary], str | None]
) -> dict[tuple[str, str], dict[str, list[StoredRun]]]:
    """Return the results that have regions and motion, by (regions, settings) and then by participant."""
    groups: dict[tuple[str, str], dict[str, list[StoredRun]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        participant = entry.name.split("_")[0] if entry.name.startswith("sub-") else entry.name
        runs_by_regions: dict[str | None, StoredRun] = {}
        for run in map(StoredRun, entry.stems, entry.summaries):
            runs_by_regions.setdefault(describe_regions(run.summary), run)
        for description, run in runs_by_regions.items():
            if description and run.summary.mean_framewise_displacement is not None:
                groups[description, str(run.summary.settings)][participant].append(run)
    return groups


def get_cube_connectomes(participants: Sequence[Sequence[StoredRun]]) -> tuple[list[list[Connectomes]], Array | None]:
    """Return the connectomes in the sidecars of `participants`, and the positions of the cubes that all runs share."""
    connectomes = [[run.summary.connectomes or {} for run in runs] for runs in participants]
    return connectomes, np.array(find_shared_regions([run for runs in connectomes for run in runs]))


def read_parcel_connectomes(
    participants: Sequence[Sequence[StoredRun]],
) -> tuple[list[list[Connectomes]], Array | None]:
    """Return the connectomes of `participants` for the parcels that all runs cover, and those parcels' centres."""
    descriptions: list[Any] = [run.summary.parcels for runs in participants for run in runs]
    covered_labels = (
        {label for label, coverage in zip(parcels["Labels"], parcels["Coverage"]) if coverage >= MIN_COVERAGE}
        for parcels in descriptions
    )
    labels = np.array(sorted(set.intersection(*covered_labels)), int)
    labels = labels[sample_indices(len(labels), MAX_PARCELS)] if len(labels) else labels

    def read_connectomes(run: StoredRun) -> Connectomes:
        """Return the upper triangles of the matrices of `run`, for `labels`."""
        assert run.summary.parcels is not None
        run_labels = run.summary.parcels["Labels"]
        rows, columns = np.searchsorted(run_labels, labels)[np.array(np.triu_indices(len(labels), 1))]
        return {"regions": labels[:, None].tolist()} | {
            key: read_square_matrix(filenames.get_output_path(run.stem, file_type), len(run_labels))[rows, columns]
            for key, file_type in (("before", "connectivity_before"), ("after", "connectivity"))
        }

    first_parcels = descriptions[0]
    centres_mm = None
    if first_parcels["Centres"] is not None:
        centres_mm = np.array(first_parcels["Centres"])[np.searchsorted(first_parcels["Labels"], labels)]
    return [[read_connectomes(run) for run in runs] for runs in participants], centres_mm
