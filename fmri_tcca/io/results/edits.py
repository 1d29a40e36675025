"""The edit record, which stores all manual changes to the weights of one fit, however they were made."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.results.sidecar import Summary, read_json
from fmri_tcca.io.results.type_checks import validate_type
from fmri_tcca.options import PathLike

EXAMPLE_RECORD = '{"Input": "bold.nii.gz", "Fit": "1a2b3c4d", "Weights": {"2": 0, "7": 1}}'
FIELD_TYPES = frozendict(Input=str, Fit=str, Weights=Mapping[Any, Any], KeepLocal=bool, LabelsRead=Mapping[str, str])


@dataclass(frozen=True)
class ManualClassification:
    """The manually set weights of one fit.

    The record is not incremental: every component that it omits has its automatic weight.
    """

    input: str  # the file name of the fitted image
    fit_checksum: str  # the checksum of the time courses
    weights: Mapping[int, float] = frozendict()  # the fraction to remove, by 1-based component number
    label_file_checksums: Mapping[str, str] = frozendict()  # of the label files already merged, by file name
    keeps_local_noise: bool = False  # whether the noise within slices is retained
    # The components that the caller set explicitly, even to their automatic weights. Not stored.
    explicit_components: frozenset[int] = field(default=frozenset(), compare=False)

    @classmethod
    def from_summary(cls, summary: Summary) -> ManualClassification:
        """Return a record without edits for the fit that `summary` describes."""
        return cls(summary.fitted_to or summary.input, summary.mixing_checksum)

    @property
    def has_edits(self) -> bool:
        """Whether the record changes anything that the fit decided."""
        return bool(self.weights) or self.keeps_local_noise

    def apply_to(self, automatic_weights: Array) -> Array:
        """Return a copy of `automatic_weights`, of shape (component_count,), with the edited weights substituted."""
        max_number = max(self.weights, default=0)
        if max_number > len(automatic_weights):
            raise InputError(
                f"The edits refer to component {max_number}, but {self.input} has {len(automatic_weights)} components."
            )
        return np.array([self.weights.get(index + 1, weight) for index, weight in enumerate(automatic_weights)])

    def merge_changes(self, changes: Mapping[int, float], automatic_weights: Array) -> ManualClassification:
        """Return this record updated with `changes`, which has new weights by 1-based component number.

        A change to a component's value in `automatic_weights` removes its edit.
        """
        reverted_numbers = {number for number, weight in changes.items() if weight == automatic_weights[number - 1]}
        merged_weights = sorted({**self.weights, **changes}.items())
        weights = {number: weight for number, weight in merged_weights if number not in reverted_numbers}
        return replace(self, weights=weights)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON content of the edit record file."""
        content: dict[str, Any] = {
            "Input": self.input,
            "Fit": self.fit_checksum,
            "Weights": {str(number): weight for number, weight in self.weights.items()},
        }
        if self.keeps_local_noise:
            content["KeepLocal"] = True
        if self.label_file_checksums:
            content["LabelsRead"] = dict(self.label_file_checksums)
        return content


def find_changed_weights(old_weights: Array, new_weights: Array) -> dict[int, float]:
    """Return the `new_weights` that differ from `old_weights`, by 1-based component number."""
    return {int(index) + 1: float(new_weights[index]) for index in np.flatnonzero(new_weights != old_weights)}


def validate_record_types(content: Mapping[str, Any]) -> None:
    """Raise `TypeError` if the edit record `content` lacks a required field, or has one of the wrong type."""
    for key in ("Fit", "Weights"):
        if key not in content:
            raise TypeError(f"field {key} is missing")
    for key, expected_type in FIELD_TYPES.items():
        if key in content:
            validate_type(content[key], expected_type, key)
    for number, weight in content["Weights"].items():
        try:
            int(number)
        except (TypeError, ValueError) as error:
            raise TypeError(f"field Weights has the key {number!r:.40}, which is not an integer") from error
        # A record that was built in Python may hold NumPy scalars.
        validate_type(weight.item() if isinstance(weight, np.generic) else weight, float, f"Weights[{int(number)}]")


def read_manual_classification(source: PathLike | Mapping[str, Any]) -> ManualClassification:
    """Validate and return the edit record `source`, which is a JSON file's path or its parsed content."""
    content = source if isinstance(source, Mapping) else read_json(Path(source))
    source_name = "`edits`" if isinstance(source, Mapping) else source
    try:
        validate_record_types(content)
    except TypeError as error:
        raise InputError(f"{source_name} is not an edit record: {error}. Use the form {EXAMPLE_RECORD}.") from error
    weights = dict(sorted((int(number), float(weight)) for number, weight in content["Weights"].items()))
    for number, weight in weights.items():
        if not (number > 0 and 0 <= weight <= 1):
            raise InputError(
                f"{source_name} must number components from 1, with weights from 0 to 1; "
                f"got component {number} with weight {weight:g}."
            )
    return ManualClassification(
        input=content.get("Input", "its run"),
        fit_checksum=content["Fit"],
        weights=weights,
        label_file_checksums=dict(content.get("LabelsRead", {})),
        keeps_local_noise=content.get("KeepLocal", False),
    )
