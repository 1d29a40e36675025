"""Conversion of stored results from earlier formats to the current one.

Each `migrate_format_N` function converts the JSON content of a format N sidecar to the next format, and returns a new
dictionary. The remaining functions cover what a sidecar migration cannot: differences in a result's other files.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method.classification.labelling import LOCAL, MANUAL, NOISE_REASONS, REASONS, WEAK
from fmri_tcca.method.diagnostics.quality import compute_framewise_displacement

type SidecarContent = Mapping[str, Any]

RETIRED_FIELDS = frozenset({"SharedWeights", "LabelsRead"})  # sidecar keys of formats 2 to 4
FORMAT_1_REASONS = frozendict(thermal=WEAK, edge="motion", widespread="bold-like")  # their current names
# The file types that any result may have had before format 5, whose sidecar is the first to list them.
UNLISTED_FILE_TYPES = frozenset({"components", "mask", "mixing", "metrics", "sidecar", "report", "map", "prediction"})


class RecoveredClassification(NamedTuple):
    """The classification of a result whose sidecar does not store it. Each field has one entry per component."""

    is_noise: Array  # the current labels in the metrics table, including manual edits
    automatic_weights: list[float]
    automatic_reasons: list[str]


def migrate_format_1(content: SidecarContent) -> dict[str, Any]:
    """Add the fields that format 2 introduced to the sidecar `content`.

    The weights and reasons are left empty, because `recover_classification` needs the metrics table to compute them.
    """
    added_fields: dict[str, Any] = {
        "RunStarts": [0],
        "Weights": [],
        "AutomaticWeights": [],
        "AutomaticReasons": [],
        "FittedTo": None,
        "MaskFrom": None,
        "Unmixed": content["Command"] == "denoise",
        "CensoredVolumes": [],
        "BrainCovered": None,
    }
    return {**added_fields, **content}


def migrate_format_2(content: SidecarContent) -> dict[str, Any]:
    """Add the `keep_trend` setting to the sidecar `content`. Formats 1 and 2 always removed the trend."""
    return {**content, "Settings": {"keep_trend": False, **content["Settings"]}}


def migrate_format_3(content: SidecarContent) -> dict[str, Any]:
    """Add `StepVolumes` to the sidecar `content`. Format 3 did not detect baseline shifts."""
    return {"StepVolumes": [], **content}


def migrate_format_4(content: SidecarContent) -> dict[str, Any]:
    """Add `InputWarnings` to the sidecar `content`, and drop the fields that the edit record replaced.

    `Files` is not added: a listed file is required to exist, and format 4 does not record which were written.
    """
    retained_fields = {name: value for name, value in content.items() if name not in RETIRED_FIELDS}
    return {"InputWarnings": [], **retained_fields}


def migrate_format_5(content: SidecarContent) -> dict[str, Any]:
    """Add `EchoTimes` to the sidecar `content`. Format 5 had no multi-echo classification."""
    return {"EchoTimes": [], **content}


def migrate_format_6(content: SidecarContent) -> dict[str, Any]:
    """Add `local` to the retained classes of the sidecar `content`. Format 6 removed no noise within slices."""
    settings = content["Settings"]
    if content["Unmixed"]:
        settings = {**settings, "keep_kinds": [*settings.get("keep_kinds", []), LOCAL]}
    return add_displacement({**content, "Settings": settings})


def add_displacement(content: SidecarContent) -> dict[str, Any]:
    """Add the framewise displacement (mm) to the sidecar `content`, if it was written before that was stored.

    Such results computed the displacement from the motion parameters, with the default head radius.
    """
    regressors = content["Regressors"]
    if "displacement" in regressors or "motion" not in regressors:
        return {"DisplacementFrom": None, **content}
    displacement_mm = np.r_[0, compute_framewise_displacement(np.array(regressors["motion"]))]
    regressors = {**regressors, "displacement": displacement_mm[:, None].tolist()}
    return {**content, "Regressors": regressors, "DisplacementFrom": "motion"}


def migrate_format_7(content: SidecarContent) -> dict[str, Any]:
    """Return a copy of `content`, because format 8 only added fields that have defaults."""
    return dict(content)


MIGRATIONS = (
    migrate_format_1,
    migrate_format_2,
    migrate_format_3,
    migrate_format_4,
    migrate_format_5,
    migrate_format_6,
    migrate_format_7,
)


def migrate_sidecar(content: SidecarContent) -> dict[str, Any]:
    """Return the sidecar `content` of a decomposition in the current format.

    `FormatVersion` must be a supported version. It is left unchanged, since it also describes the result's other files.
    """
    migrated = dict(content)
    for migrate in MIGRATIONS[content["FormatVersion"] - 1 :]:
        migrated = migrate(migrated)
    return migrated


def recover_classification(
    format_version: int, is_noise: Array, reasons: Sequence[str]
) -> RecoveredClassification | None:
    """Compute the classification from the metrics table, or return None if `format_version` stores it in the sidecar.

    `is_noise` and `reasons` are the table's `label` and `reason` columns, each of shape (component_count,).
    """
    if format_version > 1:
        return None
    is_thermal = np.array(reasons) == "thermal"  # format 1 labelled these as noise, but did not remove them
    renamed_reasons = [FORMAT_1_REASONS.get(reason, reason) for reason in reasons]
    return RecoveredClassification(
        is_noise=is_noise & ~is_thermal,
        automatic_weights=[float(reason in NOISE_REASONS) for reason in renamed_reasons],
        automatic_reasons=[reason if reason in REASONS else MANUAL for reason in renamed_reasons],
    )


def list_file_types(content: SidecarContent) -> set[str]:
    """Return the types of file that belong to the result of any command, given its unmigrated sidecar `content`.

    Before format 5 the types are inferred, and include some that the result may lack.
    """
    if "Files" in content:
        return set(content["Files"])
    file_types = set(UNLISTED_FILE_TYPES)
    if content.get("Settings", {}).get("thermal"):
        file_types.add("noise")
    if content.get("ConfoundsTable"):
        file_types |= {"confounds", "descriptions"}
    return file_types


def find_cleaned_confounds(stem: Path, files: Mapping[str, str], table_name: str | None) -> Path | None:
    """Return the cleaned confounds table at `stem` if it must substitute for the input confounds, or else None.

    Formats before 5 did not store the input confounds. `files` and `table_name` are the sidecar's `Files` and
    `ConfoundsTable`.
    """
    if files or not table_name:
        return None
    path = stem.with_name(Path(table_name).name)
    return path if path.exists() else None


def has_shared_confounds_only(content: SidecarContent) -> bool:
    """Return whether a study's result, given its sidecar `content`, has its confounds only under fMRIPrep's name.

    From format 5, each result has a table at its own stem, and the one under fMRIPrep's name is a copy.
    """
    return "Files" not in content


def is_unmarked_confounds_copy(path: Path, table_name: str | None) -> bool:
    """Return whether the table at `path`, under fMRIPrep's name, belongs to a result although it has no `CopyOf`.

    Before format 5, the sidecar's `ConfoundsTable`, given as `table_name`, named that table directly.
    """
    return path.name == table_name
