"""Merge manual edits from metrics tables, label files and the options of `apply` into one edit record."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import replace
from pathlib import Path

import numpy as np

from fmri_tcca.errors import InputError, OutputError
from fmri_tcca.io.results.decomposition import StoredDecomposition
from fmri_tcca.io.results.edits import ManualClassification, find_changed_weights, read_manual_classification
from fmri_tcca.io.tables import labels
from fmri_tcca.method.classification.labelling import is_local_noise_kept, match_kept_classes, validate_keep_kinds
from fmri_tcca.parameters import Edits

CHECKSUM_LENGTH = 16  # hexadecimal digits


def merge_edits(
    empty_record: ManualClassification,
    record_path: Path,
    decompositions: Sequence[StoredDecomposition],
    with_label_files: bool,
) -> ManualClassification:
    """Return the edit record at `record_path`, merged with the pending edits of `decompositions`.

    `empty_record` identifies the fit. If there is no record of that fit, the edits that `decompositions` have already
    applied are included too. Label files are read only if `with_label_files` is true.
    Raise `OutputError` if any edit belongs to another fit, and `InputError` if two pending edits conflict.
    """
    stored_record = read_manual_classification(record_path) if record_path.exists() else None
    edit_record = empty_record
    has_matching_record = False
    if stored_record is not None:
        has_matching_record = stored_record.fit_checksum == empty_record.fit_checksum
        if has_matching_record:
            edit_record = stored_record
        elif stored_record.has_edits:
            raise make_fit_mismatch_error(record_path)
    label_file_checksums = stored_record.label_file_checksums if stored_record else {}

    merged_changes: dict[int, float] = {}
    for decomposition in decompositions:
        summary = decomposition.summary
        is_same_fit = summary.mixing_checksum == empty_record.fit_checksum
        pending_changes = find_pending_changes(decomposition, label_file_checksums, with_label_files)
        automatic_weights = np.array(summary.automatic_weights)
        # A stored record supersedes the applied edits, unless they edit the current fit and the record does not.
        is_recorded = stored_record is not None and (has_matching_record or not is_same_fit)
        applied_changes = {} if is_recorded else find_changed_weights(automatic_weights, np.array(summary.weights))
        has_unrecorded_keep_local = summary.keep_local and not is_recorded
        if not is_same_fit:
            if pending_changes or applied_changes or has_unrecorded_keep_local:
                raise make_fit_mismatch_error(decomposition.files["sidecar"])
            continue
        require_consistent_changes(merged_changes, pending_changes)
        merged_changes |= pending_changes
        edit_record = edit_record.merge_changes(applied_changes | merged_changes, automatic_weights)
        if has_unrecorded_keep_local:
            edit_record = replace(edit_record, keeps_local_noise=True)

    if not with_label_files:
        return edit_record
    return record_label_files(edit_record, [decomposition.files["labels"] for decomposition in decompositions])


def require_consistent_changes(first: Mapping[int, float], second: Mapping[int, float]) -> None:
    """Raise `InputError` if `first` and `second`, which are weights by component number, differ for any component."""
    for number, weight in second.items():
        if first.get(number, weight) != weight:
            raise InputError(
                f"Component {number} has conflicting edits in two spaces: weights {first[number]:g} and {weight:g}. "
                "Set the same weight in both."
            )


def has_edits(record_path: Path, decompositions: Sequence[StoredDecomposition]) -> bool:
    """Return whether the edit record at `record_path`, or any of `decompositions`, has a manual edit of any fit.

    Label files are not read. Edits that are already applied count only if there is no edit record.
    """
    edit_record = read_manual_classification(record_path) if record_path.exists() else None
    if edit_record is not None and edit_record.has_edits:
        return True
    has_pending_edits = any(
        not np.array_equal(decomposition.summary.weights, decomposition.table_weights)
        for decomposition in decompositions
    )
    has_unrecorded_edits = edit_record is None and any(
        decomposition.summary.edited or decomposition.summary.keep_local for decomposition in decompositions
    )
    return has_pending_edits or has_unrecorded_edits


def find_pending_changes(
    decomposition: StoredDecomposition, label_file_checksums: Mapping[str, str], with_label_file: bool
) -> dict[int, float]:
    """Return the weights, by component number, that were edited in the files of `decomposition` but not applied.

    They come from the metrics table and, if `with_label_file` is true, from the label file, which takes precedence.
    A label file is skipped if `label_file_checksums` shows that it was already read.
    """
    summary = decomposition.summary
    label_path = decomposition.files["labels"]
    applied_weights = np.array(summary.weights)
    changes = find_changed_weights(applied_weights, decomposition.table_weights)
    has_label_file = with_label_file and label_path.exists()
    if has_label_file and label_file_checksums.get(label_path.name) != compute_file_checksum(label_path):
        is_noise = labels.read_labels(label_path, summary.components, summary.mixing_checksum)
        labelled_weights = labels.apply_labels(applied_weights, is_noise, np.array(summary.automatic_weights))
        changes |= find_changed_weights(applied_weights, labelled_weights)
    return changes


def record_label_files(edit_record: ManualClassification, label_paths: Sequence[Path]) -> ManualClassification:
    """Return `edit_record` with the checksums of the existing files in `label_paths`.

    An unchanged label file is then not read again, so it cannot undo later edits.
    """
    checksums = {path.name: compute_file_checksum(path) for path in label_paths if path.exists()}
    return replace(edit_record, label_file_checksums=checksums)


def compute_file_checksum(path: Path) -> str:
    """Return the truncated SHA-256 digest of the file at `path`."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:CHECKSUM_LENGTH]


def make_fit_mismatch_error(path: Path) -> OutputError:
    """Return the error for manual edits at `path` that belong to a different fit."""
    return OutputError(
        f"{path} has manual edits of another fit, which used other inputs, other settings or another version. "
        "Give `overwrite` and `discard_edits` to discard them."
    )


def read_replacement_edits(edits: Edits, empty_record: ManualClassification) -> ManualClassification | None:
    """Return the edit record with which `edits` replaces the stored one, or None if the stored one is retained.

    Raise `InputError` if `edits.edits` belongs to another fit than `empty_record`.
    """
    if edits.edits is None:
        return empty_record if edits.discard_edits else None
    if edits.edits == {}:
        return empty_record
    edit_record = read_manual_classification(edits.edits)
    if edit_record.fit_checksum != empty_record.fit_checksum:
        raise InputError(
            f"`edits` belongs to another run or fit: expected fit {empty_record.fit_checksum} of {empty_record.input}; "
            f"got fit {edit_record.fit_checksum} of {edit_record.input}."
        )
    return replace(empty_record, weights=edit_record.weights, keeps_local_noise=edit_record.keeps_local_noise)


def apply_edit_options(
    edit_record: ManualClassification, edits: Edits, decomposition: StoredDecomposition
) -> ManualClassification:
    """Return `edit_record` updated with the options in `edits`.

    In ascending order of precedence, they are `labels`, `keep_kinds` and `keep`, and `noise`. A component in `noise`
    gets weight 1, so it is removed completely, and a kept component gets weight 0.
    """
    validate_keep_kinds(edits.keep_kinds)
    summary = decomposition.summary
    components = decomposition.components
    automatic_weights = components.weights
    initial_weights = edit_record.apply_to(automatic_weights)
    component_count = len(initial_weights)

    weights = initial_weights
    if edits.labels is not None:
        mixing = summary.volume_selection.pad_dummy_volumes(components.time_courses)
        is_noise = labels.read_labels(Path(edits.labels), component_count, summary.mixing_checksum, mixing)
        weights = labels.apply_labels(weights, is_noise, automatic_weights)

    is_removed = labels.parse_component_list(edits.noise, component_count, "`noise`")
    is_kept = labels.parse_component_list(edits.keep, component_count, "`keep`")
    is_conflicting = is_removed & is_kept
    if is_conflicting.any():
        number = is_conflicting.argmax() + 1
        raise InputError(f"Component {number} is in both `noise` and `keep`. Remove it from one of them.")
    is_kept |= match_kept_classes(components.reasons, edits.keep_kinds)
    weights = np.select([is_removed, is_kept], [1, 0], weights)

    is_full_replacement = edits.discard_edits or edits.edits is not None or edits.labels is not None
    is_explicit = is_removed | is_kept | (weights != initial_weights) | is_full_replacement
    explicit_components = edit_record.explicit_components.union((np.flatnonzero(is_explicit) + 1).tolist())
    merged_record = edit_record.merge_changes(find_changed_weights(initial_weights, weights), automatic_weights)
    keeps_local_noise = edit_record.keeps_local_noise or is_local_noise_kept(edits.keep_kinds)
    return replace(merged_record, explicit_components=explicit_components, keeps_local_noise=keeps_local_noise)
