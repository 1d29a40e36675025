"""Typed summaries of how a run was processed, and their serialisation as a JSON sidecar."""

import json
from collections.abc import Mapping
from copy import replace
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.errors import InputError
from fmri_tcca.io.paths import convert_read_errors
from fmri_tcca.io.results import migrations
from fmri_tcca.io.results.type_checks import validate_type
from fmri_tcca.method.diagnostics.quality import HEAD_RADIUS_MM
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import Settings
from fmri_tcca.version import __version__

FORMAT_VERSION = 8  # `CONTRIBUTING.md` says when to increment it.
PROGRAM = "fmri-tcca"
GENERATED_BY = [{"Name": PROGRAM, "Version": __version__}]
FINGERPRINT = "Fingerprint"
GROUP_PAGE = "GroupPage"
STUDY_KEYS = frozenset({FINGERPRINT, GROUP_PAGE})
SIDECAR_KEY_OVERRIDES = frozendict(outlier_volumes="WreckedVolumes")  # documented keys that differ from the field name
CLEANING_FIELDS = ("degrees_of_freedom_removed", "variance_removed", "dvars_ratio")


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The sidecar fields that every command writes. Each key is the field's name in upper camel case."""

    format_version: int = FORMAT_VERSION
    generated_by: list[dict[str, str]] = field(default_factory=lambda: GENERATED_BY)
    command: str
    input: str  # the input image's file name
    output: str | None = None  # the cleaned image's file name
    files: Mapping[str, str] = frozendict()  # the names of the result's files, by file type
    input_checksum: str
    repetition_time: float  # in seconds
    repetition_time_from: str  # "--tr", "sidecar" or "header"
    voxels: int  # This field and the next three are counts.
    volumes: int
    voxels_fitted: int
    voxels_left_out: int
    dummy_volumes: list[int]  # This field and the next three are 0-based volume indices in the input file.
    outlier_volumes: list[int]
    run_starts: list[int]  # the first volume of each concatenated run
    step_volumes: list[int]  # the baseline shifts

    @property
    def volume_selection(self) -> VolumeSelection:
        """The dummy volumes, outliers, run starts and baseline shifts as detected, before any censoring."""
        volume_selection = VolumeSelection.from_dummy_count(len(self.dummy_volumes), self.volumes)
        outlier_indices = volume_selection.from_file_indices(self.outlier_volumes)
        return replace(
            volume_selection,
            is_usable=~np.isin(range(len(volume_selection.is_usable)), outlier_indices),
            run_starts=volume_selection.from_file_indices(self.run_starts[1:]),
            baseline_shifts=volume_selection.from_file_indices(self.step_volumes),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the sidecar's content, with only built-in JSON types."""
        values = {get_sidecar_key(name): value for name, value in vars(self).items()}
        content: dict[str, Any] = json.loads(serialise_json(values))
        return content


@dataclass(frozen=True, kw_only=True)
class RegressionSummary(RunSummary):
    """The sidecar of a regression that predicts a target from a run."""

    target: str
    column: str | None
    method: str
    alpha: list[float]
    held_out_correlation: float
    held_out_r_squared: float


@dataclass(frozen=True, kw_only=True)
class Summary(RunSummary):
    """The sidecar of `denoise`, `decompose` and `apply`. `docs/outputs.md` defines the fields."""

    settings: Settings
    components: int  # the number of components
    noise_components: list[int]
    weights: list[float]  # the fraction of each component to remove
    automatic_weights: list[float]  # before any manual edits
    automatic_reasons: list[str]
    input_path: str | None = None  # relative to the result's directory, for the command in the report
    fitted_to: str | None  # the image that the components were fitted to, if it is not the input
    echo_times: list[float]  # of the echoes used for classification, in seconds
    mask_from: str | None  # "given" or "automatic"
    unmixed: bool  # whether the components are those of `denoise`, and not of `decompose`
    artefacts: dict[str, int]
    spike_volumes: list[int]
    censored_volumes: list[int]
    brain_covered: float | None
    displacement_from: str | None  # "confounds" (the table's column) or "motion" (the six parameters)
    mean_framewise_displacement: float | None  # in mm
    local_noise: Mapping[str, Any] | None = None  # what CCA within slices removed; None if it removed nothing
    physiological_noise: Mapping[str, Any] | None = None  # what RETROICOR removed; None without recordings
    keep_local: bool = False  # whether a manual edit retains the noise within slices
    degrees_of_freedom_removed: float | None = None
    variance_removed: float | None = None
    dvars_ratio: float | None = None
    degrees_of_freedom_left: float | None = None
    dvars_before: float | None = None  # in percent of the mean
    dvars_after: float | None = None
    dvars_fd_correlation_before: float | None = None
    dvars_fd_correlation_after: float | None = None
    confounds_table: str | None = None
    file_sizes: Mapping[str, int] = frozendict()  # of the images in bytes, so that a study can detect truncation
    warnings: list[str]
    input_warnings: list[str]  # the subset of `warnings` that `apply` cannot recompute
    audit: Mapping[str, Any] | None = None  # of the fitted image, with the automatic classification
    connectomes: Mapping[str, Any] | None = None  # only for an audited resting-state run in a common space
    parcels: Mapping[str, Any] | None = None  # the parcels of the connectome; None without an atlas
    mixing_checksum: str
    regressors: dict[str, list[list[float | None]]]  # None in the gaps of a recording
    others: Mapping[str, Any] = frozendict()  # the input's metadata, and the fields that a study adds

    @property
    def cleaned(self) -> bool:
        """Whether the run was cleaned, and not only decomposed."""
        return self.variance_removed is not None

    @property
    def edited(self) -> int:
        """The number of components whose weight differs from their automatic weight."""
        return sum(weight != automatic for weight, automatic in zip(self.weights, self.automatic_weights))

    def describe_displacement(self) -> str:
        """Return a phrase that defines the framewise displacement. `displacement_from` must not be None."""
        if self.displacement_from == "confounds":
            return "taken from the input confounds table"
        radius_mm = self.settings.head_radius or HEAD_RADIUS_MM
        description = f"computed from the motion parameters with a head radius of {radius_mm:g} mm"
        if band_bpm := self.settings.motion_filter:
            description += f", after a band-stop filter at {band_bpm[0]:g} to {band_bpm[1]:g} breaths per minute"
        return description

    def to_json(self) -> dict[str, Any]:
        """Return the sidecar's content, with `others` merged in. `CLEANING_FIELDS` are omitted before cleaning."""
        content = super().to_json()
        other_fields: dict[str, Any] = content.pop("Others")
        if not self.cleaned:
            for field_name in CLEANING_FIELDS:
                del content[get_sidecar_key(field_name)]
        return content | dict(sorted(other_fields.items()))


def get_sidecar_key(field_name: str) -> str:
    """Return the sidecar key of the summary field `field_name`."""
    return SIDECAR_KEY_OVERRIDES.get(field_name) or field_name.title().replace("_", "")


SUMMARY_KEYS = frozenset(get_sidecar_key(summary_field.name) for summary_field in fields(Summary))


def serialise_json(value: Any) -> str:
    """Return `value` as JSON on one line. It may contain `Settings`, and NumPy scalars and arrays."""
    return json.dumps(value, default=lambda item: asdict(item) if isinstance(item, Settings) else item.tolist())


def format_json(content: Mapping[str, Any]) -> str:
    """Return `content` as JSON with one line for each top-level key, so that lists of numbers stay compact."""
    lines = (f"  {serialise_json(key)}: {serialise_json(value)}" for key, value in content.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or raise `InputError`."""
    with convert_read_errors(path, "JSON"):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError(f"{path} does not contain a JSON object. Fix or remove it.")
    return content


def convert_timing_fields(metadata: Mapping[str, Any], tr_s: float) -> dict[str, Any]:
    """Return `metadata` without the fields that BIDS forbids together with a `RepetitionTime` of `tr_s` seconds.

    A volume's acquisition duration is preserved as `DelayTime`. `AcquisitionDuration` is the deprecated name of that
    duration only together with `VolumeTiming`; otherwise it is the duration of the whole run, and is retained.
    """
    converted = dict(metadata)
    has_volume_timing = converted.pop("VolumeTiming", None) is not None
    deprecated_duration_s = converted.pop("AcquisitionDuration", None) if has_volume_timing else None
    duration_s = converted.pop("FrameAcquisitionDuration", deprecated_duration_s)
    if isinstance(duration_s, int | float) and 0 < duration_s < tr_s:
        converted.setdefault("DelayTime", round(tr_s - duration_s, 6))
    return converted


def is_own_sidecar(content: Mapping[str, Any]) -> bool:
    """Return whether the sidecar `content` was last written by this program."""
    return PROGRAM in str(content.get("GeneratedBy")) and "FormatVersion" in content


def validate_field_types(content: Mapping[str, Any]) -> None:
    """Raise `TypeError` if a field of the sidecar `content` does not match its annotation in `Summary` or `Settings`.

    Absent fields are skipped, so `content` may have any supported format.
    """
    for summary_field in fields(Summary):
        key = get_sidecar_key(summary_field.name)
        expected_type = dict if summary_field.type is Settings else summary_field.type
        if key in content:
            validate_type(content[key], expected_type, key)
    settings = content.get("Settings", {})
    for setting in fields(Settings):
        if setting.name in settings:
            validate_type(settings[setting.name], setting.type, f"Settings.{setting.name}")


def read_summary(path: Path, content: Mapping[str, Any] | None = None) -> Summary:
    """Return the summary in the decomposition sidecar at `path`, which may have any supported format.

    `content` is the parsed file, if the caller has already read it.
    """
    content = content or read_json(path)
    version = content.get("FormatVersion")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, but the latest supported format is {FORMAT_VERSION}. Upgrade fmri-tcca."
        )
    is_below_range = isinstance(version, int) and version < 1
    if version is None or is_below_range or "MixingChecksum" not in content:
        raise InputError(f"{path} does not describe components. Specify the output stem of denoise or decompose.")
    with convert_read_errors(path, "stored components"):
        validate_field_types(content)
        content = migrations.migrate_sidecar(content)
        values: dict[str, Any] = {"others": {key: value for key, value in content.items() if key not in SUMMARY_KEYS}}
        for summary_field in fields(Summary):
            key = get_sidecar_key(summary_field.name)
            is_required = summary_field.default is MISSING and summary_field.default_factory is MISSING
            if is_required or key in content:
                values[summary_field.name] = content[key]
        values["settings"] = Settings(**content["Settings"])
        return Summary(**values)
