"""Stored decompositions: the mixing and metrics tables that `denoise` and `decompose` write, and `apply` reads."""

import math
from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.timing import parse_float
from fmri_tcca.io.paths import convert_read_errors
from fmri_tcca.io.results import filenames, migrations
from fmri_tcca.io.results.edits import ManualClassification
from fmri_tcca.io.results.sidecar import Summary, read_summary
from fmri_tcca.io.tables import labels
from fmri_tcca.io.tables.delimited import Table, format_matrix, format_table, read_table
from fmri_tcca.io.tables.regressors import InputConfounds
from fmri_tcca.method.classification.component_metrics import METRIC_COLUMNS
from fmri_tcca.method.classification.labelling import LOCAL, MANUAL
from fmri_tcca.method.components import Components
from fmri_tcca.method.diagnostics import echo_amplitudes
from fmri_tcca.parameters import ImageLike, Settings

IS_NOISE_BY_LABEL = {"noise": True, "signal": False}
WEIGHT_RELATIVE_TOLERANCE = 1e-5  # The metrics table stores six significant digits.
MAX_QUOTED_LENGTH = 40  # characters of an invalid label in an error message


@dataclass(frozen=True, kw_only=True)
class StoredDecomposition:
    """The components of an earlier result, with their automatic classification and their manual edits.

    It is read in steps, because checking a result for edits needs only its sidecar and its metrics table.
    `read_classification` reads those, `read_time_courses` adds `time_courses`, and `apply` adds the later fields.
    """

    summary: Summary
    table_weights: Array  # (component_count,): what the metrics table specifies now, including unapplied edits
    metrics: Mapping[str, Array] = frozendict()  # each of shape (component_count,)
    files: Mapping[str, Path] = frozendict()  # by file type; empty if it was not read from files
    time_courses: Array | None = None  # (volume_count, component_count), without the dummy volumes
    edit_record: ManualClassification | None = None
    mask: ImageLike | None = None
    parcels: ImageLike | None = None  # the label image, if the summary has `parcels`
    input_confounds: InputConfounds | None = None

    @classmethod
    def from_components(cls, summary: Summary, components: Components) -> StoredDecomposition:
        """Return the decomposition of `components` in memory. `summary` supplies their automatic classification."""
        return cls(
            summary=summary,
            table_weights=components.weights,
            metrics=components.metrics,
            time_courses=components.time_courses,
        )

    @property
    def components(self) -> Components:
        """The components with their automatic classification. It requires `time_courses`."""
        assert self.time_courses is not None
        weights = np.array(self.summary.automatic_weights)
        return Components(self.time_courses, weights, self.summary.automatic_reasons, dict(self.metrics))

    def get_edit_record(self) -> ManualClassification:
        """Return `edit_record`, or an empty record of this fit if there is none."""
        return self.edit_record or ManualClassification.from_summary(self.summary)

    @property
    def removal_settings(self) -> Settings:
        """The stored settings, with the noise within slices retained if an edit says so or `decompose` made the fit."""
        settings = self.summary.settings
        if self.summary.unmixed and not self.get_edit_record().keeps_local_noise:
            return settings
        return replace(settings, keep_kinds=[*settings.keep_kinds, LOCAL])

    def apply_edits(self) -> Components:
        """Return the components with the weights that `edit_record` gives them."""
        components = self.components
        weights = self.get_edit_record().apply_to(components.weights)
        reasons = np.where(weights == components.weights, components.reasons, MANUAL).tolist()
        return replace(components, weights=weights, reasons=reasons)


def compute_checksum(values: Array) -> str:
    """Return the CRC-32 of `values` as little-endian float32, in eight hexadecimal digits."""
    # Adding zero converts -0.0 to 0.0, so that equal values have equal bytes.
    content = (values + np.float32(0)).astype("<f4").tobytes()
    return f"{isal_zlib.crc32(content):08x}"


def format_mixing(mixing: Array) -> str:
    """Return the TSV text of `mixing`, which has shape (volume_count, component_count)."""
    header = [f"component_{index + 1:02}" for index in range(mixing.shape[1])]
    return format_matrix(header, mixing)


def build_metric_columns(components: Components, summary: Summary) -> dict[str, list[Any]]:
    """Return the metrics table's columns by name. `summary` supplies the automatic classification."""
    return {
        "component": list(range(1, len(components.weights) + 1)),
        "label": components.labels,
        "reason": components.reasons,
        "weight": components.weights.tolist(),
        **{name: values.tolist() for name, values in components.metrics.items()},
        "automatic_label": ["noise" if weight else "signal" for weight in summary.automatic_weights],
        "automatic_reason": summary.automatic_reasons,
    }


def format_metrics(components: Components, summary: Summary) -> str:
    """Return the TSV text of the metrics table, with one row for each of `components`."""
    columns = build_metric_columns(components, summary)
    return format_table(list(columns), zip(*columns.values()))


def read_time_courses(result: StoredDecomposition) -> StoredDecomposition:
    """Return `result` with the time courses from its mixing table, which must match the sidecar's checksum."""
    mixing_path = result.files["mixing"]
    table = read_table(mixing_path)
    with convert_read_errors(mixing_path, "stored components"):
        mixing = np.array(list(table.rows.values()), float).astype(np.float32)
    if compute_checksum(mixing) != result.summary.mixing_checksum:
        raise InputError(
            f"{mixing_path} does not match the checksum in {result.files['sidecar']}. Restore the table, or refit."
        )
    return replace(result, time_courses=mixing[result.summary.volume_selection.steady_state_slice])


def read_metrics_table(path: Path, component_count: int) -> Table:
    """Return the metrics table at `path` in component order, since the user may have sorted its rows."""
    table = read_table(path)
    component_numbers = table.parse_numbers("component")
    if sorted(component_numbers) != list(range(1, component_count + 1)):
        raise InputError(
            f"{table.name} must list each of components 1 to {component_count} exactly once. Restore its rows."
        )
    rows = list(table.rows.items())
    return replace(table, rows=dict(rows[index] for index in np.argsort(component_numbers)))


def read_classification(stem: Path, summary: Summary | None = None) -> StoredDecomposition:
    """Return the decomposition at `stem` without its time courses. The sidecar is read unless `summary` is passed."""
    summary = summary or read_summary(filenames.get_output_path(stem, "sidecar"))
    files = filenames.find_stored_paths(stem, summary.files)
    component_count = summary.components
    table = read_metrics_table(files["metrics"], component_count)
    is_noise = parse_labels(table)
    reasons = table.get_cells("reason") if table.has_column("reason") else [""] * component_count
    if recovered := migrations.recover_classification(summary.format_version, is_noise, reasons):
        is_noise = recovered.is_noise
        summary = replace(
            summary,
            weights=recovered.automatic_weights,
            automatic_weights=recovered.automatic_weights,
            automatic_reasons=recovered.automatic_reasons,
        )
    if not len(summary.weights) == len(summary.automatic_weights) == len(summary.automatic_reasons) == component_count:
        raise InputError(
            f"{files['sidecar']} must have a weight for each component, and a reason ({component_count} of each). "
            "Restore it, or refit."
        )
    metrics = {"autocorrelation": np.full(component_count, math.nan)}
    for name in table.header:
        if name in METRIC_COLUMNS or echo_amplitudes.COLUMN_PATTERN.fullmatch(name):
            metrics[name] = np.array([parse_float(cell) for cell in table.get_cells(name)])
    table_weights = resolve_table_weights(table, is_noise, summary)
    return StoredDecomposition(summary=summary, table_weights=table_weights, metrics=metrics, files=files)


def resolve_table_weights(table: Table, is_noise: Array, summary: Summary) -> Array:
    """Return the weights that the metrics `table` specifies, with shape (component_count,).

    `is_noise` is its label column. A weight that differs from `summary` is used, and otherwise the label determines
    the weight. If both were edited, they must agree.
    """
    stored_weights = np.array(summary.weights)
    label_weights = labels.apply_labels(stored_weights, is_noise, np.array(summary.automatic_weights))
    if not table.has_column("weight"):
        return label_weights
    weights = table.parse_numbers("weight")
    line_numbers = np.array(list(table.rows))
    is_invalid = ~((weights >= 0) & (weights <= 1))
    if is_invalid.any():
        raise InputError(
            f"{table.name}, line {line_numbers[is_invalid][0]}: the weight must be a fraction from 0 to 1; "
            f"got {weights[is_invalid][0]:g}."
        )
    is_weight_edited = ~np.isclose(weights, stored_weights, rtol=WEIGHT_RELATIVE_TOLERANCE, atol=0)
    is_label_edited = label_weights != stored_weights
    is_conflict = is_weight_edited & is_label_edited & ((weights > 0) != is_noise)
    if is_conflict.any():
        raise InputError(
            f"{table.name}, line {line_numbers[is_conflict][0]}: the label and the weight disagree. "
            f"The weight must be 0 for signal and above 0 for noise; got {weights[is_conflict][0]:g}."
        )
    return np.where(is_weight_edited, weights, label_weights)


def parse_labels(table: Table) -> Array:
    """Return whether each row of the metrics `table` is labelled as noise, with shape (component_count,)."""
    cells = table.get_cells("label")
    for line_number, label in zip(table.rows, cells):
        if label.casefold() not in IS_NOISE_BY_LABEL:
            raise InputError(
                f"{table.name}, line {line_number}: the label must be signal or noise; "
                f"got {label[:MAX_QUOTED_LENGTH]!r}."
            )
    return np.array([IS_NOISE_BY_LABEL[label.casefold()] for label in cells])
