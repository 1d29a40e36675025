"""Protection of the manual edits in a result that is about to be replaced."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError, OutputError
from fmri_tcca.io.results import filenames, melodic
from fmri_tcca.io.results.decomposition import StoredDecomposition, read_classification
from fmri_tcca.io.results.edits import ManualClassification, read_manual_classification
from fmri_tcca.io.results.sidecar import Summary, read_summary
from fmri_tcca.io.tables import labels
from fmri_tcca.parameters import ExecutionOptions
from fmri_tcca.workflow import editing

COMPUTATION_FIELDS = ("input_checksum", "mixing_checksum", "fitted_to", "settings", "regressors")


def read_existing_summary(files: Mapping[str, Path]) -> Summary | None:
    """Return the summary of the components that the output paths `files` would replace.

    Return None if the sidecar is missing or unreadable, or does not describe components.
    """
    if "sidecar" in files:
        with suppress(InputError):
            return read_summary(files["sidecar"])
    return None


def is_same_computation(first: Summary, second: Summary) -> bool:
    """Return whether two results differ at most in their edits."""
    return all(getattr(first, name) == getattr(second, name) for name in COMPUTATION_FIELDS)


def read_existing_edits(files: Mapping[str, Path], options: ExecutionOptions) -> ManualClassification | None:
    """Return the edits, applied or pending, of the result that the output paths `files` would replace.

    Return None if there are none to protect. A caller that sets `options.edit_record` has merged them already.
    """
    if options.discard_edits or options.edit_record or "sidecar" not in files:
        return None
    summary = read_existing_summary(files)
    if summary is None:
        require_no_orphaned_edits(files["sidecar"])
        return None
    stem = files["sidecar"].with_suffix("")
    stored_files = filenames.find_stored_paths(stem, summary.files)
    try:
        if stored_files["metrics"].exists():
            decomposition = read_classification(stem, summary)
        else:  # A workflow manager may delete some outputs before a rerun.
            decomposition = StoredDecomposition(
                summary=summary, files=stored_files, table_weights=np.array(summary.weights)
            )
        empty_record = ManualClassification.from_summary(summary)
        edit_record = editing.merge_edits(empty_record, stored_files["edits"], [decomposition], with_label_files=False)
    except InputError as error:
        raise InputError(f"{error} Or give `discard_edits`.") from error
    return edit_record if edit_record.has_edits else None


def require_no_orphaned_edits(sidecar_path: Path) -> None:
    """Raise `OutputError` if the edit record beside the missing or unreadable `sidecar_path` has weights.

    Without the sidecar, the edits cannot be validated and applied again, so replacing the result would erase them.
    """
    edit_record_path = filenames.get_output_path(sidecar_path.with_suffix(""), "edits")
    if not os.path.lexists(edit_record_path):
        return
    try:
        edit_record = read_manual_classification(edit_record_path)
    except InputError as error:
        raise InputError(f"{error} Or give `discard_edits`.") from error
    if edit_record.has_edits:
        raise OutputError(
            f"{edit_record_path} has manual edits that would be erased, because the sidecar {sidecar_path} is missing "
            "or unreadable. Restore the sidecar, choose another output name, or give `discard_edits`."
        )


def require_same_fit(edit_record: ManualClassification, summary: Summary, files: Mapping[str, Path]) -> None:
    """Raise `OutputError` unless `edit_record`, read from the result at `files`, edits the components of `summary`."""
    if edit_record.fit_checksum != summary.mixing_checksum:
        raise editing.make_fit_mismatch_error(files["sidecar"])


def require_edits_retained(
    summary: Summary, edit_record: ManualClassification, files: Mapping[str, Path], options: ExecutionOptions
) -> None:
    """Raise `OutputError` if writing a result to `files` would erase an edit that `edit_record` does not override."""
    existing_record = read_existing_edits(files, options)
    if existing_record is None:
        return
    require_same_fit(existing_record, summary, files)
    is_changed = existing_record.apply_to(np.array(summary.weights)) != summary.weights
    changed_numbers = (np.flatnonzero(is_changed) + 1).tolist()
    erased_numbers = [number for number in changed_numbers if number not in edit_record.explicit_components]
    if erased_numbers:
        raise OutputError(
            f"The result at {files['sidecar'].with_suffix('')} has manual edits that would be erased (components: "
            f"{', '.join(map(str, erased_numbers))}). Choose another output name, or give `discard_edits`."
        )


def require_melodic_labels_retained(is_noise: Array, files: Mapping[str, Path], options: ExecutionOptions) -> None:
    """Raise `OutputError` if the MELODIC directory has manual labels that would be erased.

    Labels may be replaced if they equal `is_noise`, of shape (component_count,), or were already applied.
    """
    path = files.get("labels.txt")
    if path is None or options.discard_edits or not melodic.has_edited_labels(path):
        return
    retained_labellings = [is_noise]
    if existing_summary := read_existing_summary(files):
        retained_labellings.append(np.array(existing_summary.weights) > 0)
    for labelling in retained_labellings:
        with suppress(InputError):
            if np.array_equal(labels.read_labels(path, len(labelling)), labelling):
                return
    raise OutputError(f"{path} has manual labels that would be erased. Move that file, or give `discard_edits`.")
