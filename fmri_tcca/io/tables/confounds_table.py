"""The confounds table of a cleaned run, and the JSON sidecar that describes its columns."""

from collections.abc import Mapping, Sequence
from copy import replace
from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.paths import convert_read_errors, get_sidecar_path
from fmri_tcca.io.results import filenames, migrations
from fmri_tcca.io.results.atomic_write import write_atomically
from fmri_tcca.io.results.ownership import try_read_json
from fmri_tcca.io.results.sidecar import Summary, format_json, read_json
from fmri_tcca.io.tables import regressors
from fmri_tcca.io.tables.delimited import Table, format_matrix
from fmri_tcca.io.tables.regressors import InputConfounds
from fmri_tcca.method.diagnostics.confounds import DISPLACEMENT_COLUMN, KEEP_COLUMN, REMOVED_SUBSPACE_PREFIX

COPY_OF_KEY = "CopyOf"  # in the sidecar of a copy of the table; its value is the name of the result
RECORDED_COLUMNS = ("heart_rate", "respiration_volume")  # without recordings, these names are the user's
FILTERING_NOTE = "smoothed across abrupt motion and filtered like the image, so that regressing it restores no noise"
DESCRIPTIONS_BY_PREFIX = {
    "global_signal": "Derived from the mean over the brain of the image that fmri-tcca cleaned",
    "std_dvars": "DVARS of the cleaned image, divided by the value expected from its variance and autocorrelation",
    "dvars": "Root mean square change of the cleaned image, in a sample of the brain, for a median intensity of 1000",
    "framewise_displacement": "Framewise displacement in mm; n/a if no motion parameters were supplied",
    "trans_": f"Derived from a translation in mm, {FILTERING_NOTE}",
    "rot_": f"Derived from a rotation in radians, {FILTERING_NOTE}",
    "heart_rate": f"Standardised heart rate, convolved with the cardiac response function, {FILTERING_NOTE}",
    "respiration_volume": f"Standardised respiration volume, convolved with its response function, {FILTERING_NOTE}",
    "cosine": "A basis function of a 128 s high-pass filter",
    "tcca_freedom": "A degree of freedom that denoising removed. Include it in a GLM for an unbiased noise estimate",
    "keep": "1 for a volume to analyse; 0 for a dummy, outlier or censored volume",
    "non_steady_state_outlier": "Marks a dummy volume, to be censored",
    "motion_outlier": "Marks a volume that was excluded from the fit, or that the input confounds marked",
    "rmsd": "Copied from the input confounds",
}
INPUT_COLUMN_DESCRIPTION = (
    f"From the input confounds. Unless it marks volumes, the noise components were removed, and it was {FILTERING_NOTE}"
)


def format_confounds(columns: Mapping[str, Array]) -> str:
    """Return `columns`, each of shape (volume_count,), as tab-separated text with a header."""
    return format_matrix(list(columns), np.column_stack(list(columns.values())))


def find_description(column_name: str) -> str | None:
    """Return the description of a standard column, or None for any other column."""
    for prefix, description in DESCRIPTIONS_BY_PREFIX.items():
        is_match = column_name == prefix if prefix == KEEP_COLUMN else column_name.startswith(prefix)
        if is_match:
            return description
    return None


def format_descriptions(columns: Mapping[str, Array], input_confounds: InputConfounds | None, summary: Summary) -> str:
    """Return the JSON sidecar that describes `columns`.

    A non-standard column keeps its fields from the sidecar of `input_confounds`, such as a CompCor column's mask.
    """
    sidecar = {}
    for name in columns:
        is_user_column = name.startswith(RECORDED_COLUMNS) and name not in summary.regressors
        description = None if is_user_column else find_description(name)
        input_fields = input_confounds and input_confounds.descriptions.get(name)
        retained_fields = input_fields if description is None and isinstance(input_fields, dict) else {}
        sidecar[name] = retained_fields | {"Description": description or INPUT_COLUMN_DESCRIPTION}
    if summary.displacement_from:
        sidecar[DISPLACEMENT_COLUMN] = {
            "Description": f"Framewise displacement in mm, {summary.describe_displacement()}"
        }
    return format_json(sidecar)


def format_input_confounds(input_confounds: InputConfounds) -> str:
    """Return `input_confounds` as JSON, so that `apply` can start from the confounds before cleaning."""
    # Masked values are serialised as null.
    columns = {name: np.ma.masked_invalid(values, copy=False) for name, values in input_confounds.columns.items()}
    return format_json(
        {"AreCleaned": input_confounds.are_cleaned, "Descriptions": input_confounds.descriptions, "Columns": columns}
    )


def read_input_confounds(stem: Path, summary: Summary) -> InputConfounds | None:
    """Return the input confounds that are stored with the result at `stem`, or None if it has none.

    Earlier formats stored only the cleaned confounds, which are then returned with `are_cleaned` set.
    """
    if "given" in summary.files:
        path = filenames.get_output_path(stem, "given")
        content = read_json(path)
        with convert_read_errors(path, "stored confounds"):
            columns = [np.array(values, float) for values in content["Columns"].values()]
            return regressors.make_input_confounds(
                list(content["Columns"]), columns, content["Descriptions"], content["AreCleaned"]
            )
    table_path = migrations.find_cleaned_confounds(stem, summary.files, summary.confounds_table)
    if table_path is None:
        return None
    _, cleaned_confounds = regressors.read_confounds([table_path], summary.volumes)
    return replace(cleaned_confounds, are_cleaned=True)


def copy_table(stem: Path, copy_path: Path) -> None:
    """Copy the confounds table of the result at `stem` to `copy_path`, such as the name that fMRIPrep uses.

    The copy's sidecar records which result it belongs to. A copy that is up to date is not rewritten.
    """
    sidecar_path = get_sidecar_path(copy_path)
    sidecar = {COPY_OF_KEY: stem.name} | read_json(filenames.get_output_path(stem, "descriptions"))
    table_bytes = filenames.get_output_path(stem, "confounds").read_bytes()
    if try_read_json(sidecar_path) == sidecar and copy_path.exists() and copy_path.read_bytes() == table_bytes:
        return
    with write_atomically([copy_path, sidecar_path]) as writer:
        writer.write_content(copy_path, table_bytes)
        writer.write_content(sidecar_path, format_json(sidecar))


def update_copies(stem: Path, former_name: str | None) -> None:
    """Update the copies of the confounds table at `stem`.

    `former_name` is the `ConfoundsTable` value of the sidecar that was replaced.
    """
    for copy_path in stem.parent.glob("*_desc-confounds_timeseries.tsv"):
        is_marked = try_read_json(get_sidecar_path(copy_path)).get(COPY_OF_KEY) == stem.name
        if is_marked or migrations.is_unmarked_confounds_copy(copy_path, former_name):
            copy_table(stem, copy_path)


def select_glm_regressors(table: Table, extra_patterns: Sequence[str], with_spikes: bool) -> tuple[Array, Array]:
    """Return the nuisance regressors for a GLM of the cleaned run, and a boolean mask of the volumes to keep.

    The regressors have shape (volume_count, regressor_count). `extra_patterns` select additional columns of `table`,
    and `with_spikes` adds a spike regressor for each excluded volume.
    """
    volume_count = len(table.rows)
    if not table.has_column(KEEP_COLUMN):
        raise InputError(f"{table.name} has no column {KEEP_COLUMN!r}. Use the confounds table that fmri-tcca wrote.")
    is_kept = table.parse_series(KEEP_COLUMN, volume_count) > 0
    subspace_names = regressors.match_columns(table, f"{REMOVED_SUBSPACE_PREFIX}*")
    confounds = regressors.select_confounds(table, [*subspace_names, *extra_patterns], volume_count)
    spike_indices = np.flatnonzero(~is_kept & with_spikes)
    spikes = np.equal.outer(np.arange(volume_count), spike_indices).astype(float)
    nuisance_regressors = spikes if confounds is None else np.c_[confounds, spikes]
    return nuisance_regressors, is_kept
