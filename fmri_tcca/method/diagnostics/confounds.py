"""The confounds table of a denoised run, with fMRIPrep's column names.

The columns are processed so that regressing them from the denoised run does not reintroduce what was removed.
Throughout, `file_indices` are the volumes of one run in the file, including any dummy volumes.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, interpolate_rows, standardise_columns
from fmri_tcca.core.projection import Subtraction, centre_usable_rows
from fmri_tcca.method import drift
from fmri_tcca.method.concatenation import build_block_diagonal
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.diagnostics import quality
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal import filters, nuisance
from fmri_tcca.method.removal.model import Removal, RunRemoval
from fmri_tcca.method.run_context import MOTION_NAMES, Regressors, RunContext
from fmri_tcca.parameters import Settings

type Columns = dict[str, Array]  # by column name, with one value per volume of the file

DISPLACEMENT_COLUMN = "framewise_displacement"
CENSORING_COLUMNS = (DISPLACEMENT_COLUMN, "rmsd")  # motion summaries for censoring, which are never filtered
KEEP_COLUMN = "keep"
REMOVED_SUBSPACE_PREFIX = "tcca_freedom"
EXPANSION_SUFFIXES = ("_derivative1", "_power2", "_derivative1_power2")
RECOMPUTED_COLUMN_PATTERN = re.compile(
    rf"global_signal|.*dvars|cosine|non_?steady_?state|motion_outlier|{REMOVED_SUBSPACE_PREFIX}|{KEEP_COLUMN}$", re.I
)


@dataclass(frozen=True)
class OriginalRun:
    """The data of a run before denoising, including its dummy volumes."""

    regressors: Regressors
    columns: Mapping[str, Array]  # the input confounds, by name
    read_volumes: Callable[[Array], Array]  # from file indices to the fitted voxels, (index_count, voxel_count)
    are_columns_cleaned: bool = False  # True if `columns` were already processed for an earlier result


def compute_confounds(
    denoise_result: DenoiseResult, context: RunContext, settings: Settings, original: OriginalRun
) -> Columns:
    """Return the confounds table, with one row per volume of the output image.

    Concatenated runs are measured separately.
    """
    assert denoise_result.removal is not None
    run_removals = denoise_result.removal.runs
    components = denoise_result.components
    noise_time_courses = components.time_courses[:, components.is_noise & ~components.is_spike].astype(float)
    run_tables = []
    cosine_blocks = []
    for preprocessed, run_removal, run_slice in zip(denoise_result.runs, run_removals, context.volume_selection.runs):
        run_context = context.extract_run(run_slice)
        file_indices = context.volume_selection.get_run_file_indices(run_slice)
        image_columns = compute_image_columns(preprocessed, run_removal, run_context, file_indices, original)
        input_columns = process_input_columns(
            preprocessed, run_context, noise_time_courses[run_slice], settings, file_indices, original
        )
        run_tables.append(image_columns | input_columns)
        cosine_blocks.append(build_high_pass_cosines(run_context, has_constant=run_slice.start > 0))

    table = {name: concatenate_run_values([run_table[name] for run_table in run_tables]) for name in run_tables[0]}
    subspace_blocks = [
        run_removal.removed_subspace for run_removal in run_removals if run_removal.removed_subspace is not None
    ]
    for prefix, blocks in (("cosine", cosine_blocks), (REMOVED_SUBSPACE_PREFIX, subspace_blocks)):
        table |= build_numbered_columns(
            prefix, context.volume_selection.pad_dummy_volumes(build_block_diagonal(blocks))
        )
    return table | build_indicator_columns(context, original)


def compute_image_columns(
    preprocessed: PreprocessedRun,
    run_removal: RunRemoval,
    context: RunContext,
    file_indices: Array,
    original: OriginalRun,
) -> Columns:
    """Return the global signal with its expansions, and DVARS, for one run of the output image."""
    volume_selection = context.volume_selection
    brain_weights = nuisance.compute_brain_weights(context)
    sample_rows = context.layout.sample_brain_rows(quality.count_dvars_voxels(len(file_indices)))
    global_signal = volume_selection.pad_dummy_volumes(compute_global_signal(preprocessed, run_removal, brain_weights))
    series = volume_selection.pad_dummy_volumes(compute_output_series(preprocessed, run_removal, sample_rows).T).T

    # Dummy and outlier volumes are written unchanged, so their values come from the input image.
    unchanged_indices = volume_selection.unchanged_file_indices
    unchanged_volumes = np.nan_to_num(original.read_volumes(file_indices[unchanged_indices]), posinf=0, neginf=0)
    global_signal[unchanged_indices] = unchanged_volumes @ brain_weights
    series[:, unchanged_indices] = unchanged_volumes[:, sample_rows].T

    dvars, standardised_dvars = quality.compute_fmriprep_dvars(series)
    return {
        "global_signal": global_signal,
        **compute_expansions("global_signal", global_signal),
        "std_dvars": np.r_[np.nan, standardised_dvars],
        "dvars": np.r_[np.nan, dvars],
    }


def compute_output_series(preprocessed: PreprocessedRun, run_removal: RunRemoval, rows: Array) -> Array:
    """Return the series of the voxels at `rows` in the output image, with shape (row_count, volume_count)."""
    series = preprocessed.get_original_series(rows)
    series -= Removal([run_removal]).get_voxel_series(rows)
    return series


def compute_global_signal(preprocessed: PreprocessedRun, run_removal: RunRemoval, voxel_weights: Array) -> Array:
    """Return the weighted mean of the denoised series in image units, with shape (volume_count,).

    `voxel_weights` has shape (voxel_count,). Only the series of voxels with gaps are computed explicitly.
    """
    gap_rows = preprocessed.gaps.rows
    gap_free_weights = voxel_weights.copy()
    gap_free_weights[gap_rows] = 0
    global_signal = nuisance.compute_despiked_mean(preprocessed, gap_free_weights)
    global_signal[preprocessed.spikes.volumes] += gap_free_weights * preprocessed.scale @ preprocessed.spikes.maps
    global_signal -= run_removal.time_courses @ (gap_free_weights @ run_removal.maps)
    for term in run_removal.extra_terms:
        global_signal -= term.compute_weighted_mean(gap_free_weights)
    global_signal += voxel_weights[gap_rows] @ compute_output_series(preprocessed, run_removal, gap_rows)
    return global_signal


def process_input_columns(
    preprocessed: PreprocessedRun,
    context: RunContext,
    noise_time_courses: Array,
    settings: Settings,
    file_indices: Array,
    original: OriginalRun,
) -> Columns:
    """Return the motion parameters and input confounds of one run, without what was removed from the image.

    Regressing the unprocessed columns would reintroduce it. Motion parameters and recorded physiology are band-pass
    filtered, and the other confounds are also orthogonalised to `noise_time_courses`, of shape
    (volume_count, noise_count). Indicator columns and `CENSORING_COLUMNS` are unchanged, and expansions are recomputed
    from the processed columns.
    """
    input_columns = {
        name: values[file_indices] for name, values in original.columns.items() if is_retained_column(name, values)
    }
    columns = {DISPLACEMENT_COLUMN: np.full(len(file_indices), np.nan)} | input_columns
    if original.regressors.displacement is not None:
        columns[DISPLACEMENT_COLUMN] = np.r_[np.nan, original.regressors.displacement[file_indices[1:], 0]]
    if original.regressors.motion is not None:
        for name, values in zip(MOTION_NAMES, original.regressors.motion[file_indices].T):
            columns |= {name: values} | compute_expansions(name, values)
    slow_physiology = original.regressors.slow_physiology
    columns |= {name: values[file_indices] for name, values in slow_physiology.items()}
    measured_names = {*MOTION_NAMES, *slow_physiology}

    cleaned_names = input_columns.keys() - MOTION_NAMES if original.are_columns_cleaned else set()
    expansion_names = {name + suffix for name in columns for suffix in EXPANSION_SUFFIXES}.intersection(columns)
    skipped_names = {*expansion_names, *cleaned_names, *CENSORING_COLUMNS}
    base_names = [name for name in columns if name not in skipped_names and not is_indicator_column(name, original)]
    if not base_names:
        return columns

    is_usable = context.is_usable
    band_pass = filters.build_band_pass(context, settings)
    has_abrupt_motion = nuisance.find_abrupt_motion(preprocessed, context)
    artefacts = band_pass(centre_usable_rows(standardise_columns(noise_time_courses), is_usable))
    full_subtraction = band_pass.append_subtraction(Subtraction.from_regressors(artefacts, artefacts, is_usable))
    measured_columns = {name: columns[name] for name in base_names if name in measured_names}
    other_columns = {name: columns[name] for name in base_names if name not in measured_names}
    columns |= clean_columns(measured_columns, band_pass, is_usable, has_abrupt_motion)
    columns |= clean_columns(other_columns, full_subtraction, is_usable, has_abrupt_motion)

    expansions = {
        name: values
        for base_name in base_names
        for name, values in compute_expansions(base_name, columns[base_name]).items()
        if name in expansion_names
    }
    if settings.high_pass or settings.low_pass:
        # Squaring creates frequencies outside the passband.
        expansions = clean_columns(expansions, band_pass, is_usable, np.zeros_like(has_abrupt_motion))
    return columns | expansions


def clean_columns(columns: Columns, subtraction: Subtraction, is_usable: Array, has_abrupt_motion: Array) -> Columns:
    """Return `columns` with `subtraction` applied, smoothed across the volumes where `has_abrupt_motion` is True.

    Missing values are interpolated first. The means and the values at the dummy volumes are preserved. Both masks
    have shape (volume_count,), which excludes the dummy volumes.
    """
    if not columns:
        return {}
    matrix = np.column_stack(list(columns.values()))
    steady_state = matrix[-len(is_usable) :]
    for column in steady_state.T:
        if np.isnan(column).all():
            column[:] = 0
        interpolate_rows(column, np.isfinite(column))
    means = steady_state[is_usable].mean(0)
    residuals = subtraction(steady_state - means)
    steady_state[:] = means + nuisance.smooth_abrupt_motion(residuals, has_abrupt_motion)
    return dict(zip(columns, matrix.T))


def is_retained_column(name: str, values: Array) -> bool:
    """Return whether an input column appears in the output: it is not recomputed, and it has a finite value."""
    return not RECOMPUTED_COLUMN_PATTERN.match(name) and bool(np.isfinite(values).any())


def is_indicator_column(name: str, original: OriginalRun) -> bool:
    """Return whether `name` is an input column of only zeros and ones, other than a motion parameter."""
    if name not in original.columns or name in MOTION_NAMES:
        return False
    return bool(np.isin(original.columns[name], (0, 1)).all())


def compute_expansions(name: str, values: Array) -> Columns:
    """Return the backward difference, square and squared difference of the column `name`, with fMRIPrep's suffixes."""
    derivative = np.r_[np.nan, np.diff(values)]
    expansions = (derivative, values**2, derivative**2)
    return {name + suffix: column for suffix, column in zip(EXPANSION_SUFFIXES, expansions)}


def concatenate_run_values(values_by_run: list[Array]) -> Array:
    """Concatenate one column across runs, overwriting an undefined difference at a later run's start with 0.

    Readers of the table accept a missing difference only in its first row.
    """
    for values in values_by_run[1:]:
        if np.isnan(values[0]) and np.isfinite(values[1]):
            values[0] = 0
    return np.concatenate(values_by_run)


def build_high_pass_cosines(context: RunContext, has_constant: bool) -> Array:
    """Return fMRIPrep's cosine regressors for one run, preceded by the constant if `has_constant` is True.

    Like fMRIPrep, this omits the last of the cosines with a period of at least 128 s.
    """
    volume_count = len(context.is_usable)
    cosine_count = drift.count_slow_cosines(volume_count, context.tr_s, drift.SLOW_CUTOFF_S)
    first_index = 0 if has_constant else 1
    return drift.build_cosines(volume_count, np.arange(first_index, max(cosine_count - 1, 1)))


def build_numbered_columns(prefix: str, matrix: Array) -> Columns:
    """Return the columns of `matrix`, each named `prefix` followed by its index with at least two digits."""
    return {f"{prefix}{index:02}": column for index, column in enumerate(matrix.T)}


def build_indicator_columns(context: RunContext, original: OriginalRun) -> Columns:
    """Return the `keep` column, and a one-hot column for each dummy volume and each unusable volume.

    Volumes that a `motion_outlier` column of the input flags also get a one-hot column.
    """
    is_kept = context.volume_selection.pad_dummy_volumes(context.is_usable)
    is_outlier = context.volume_selection.pad_dummy_volumes(~context.is_usable)
    for name, values in original.columns.items():
        if name.startswith("motion_outlier"):
            is_outlier |= values > EPSILON
    file_indices = np.arange(len(is_kept))
    dummy_indicators = np.equal.outer(file_indices, range(context.volume_selection.dummy_count)).astype(float)
    outlier_indicators = np.equal.outer(file_indices, file_indices[is_outlier]).astype(float)
    return {
        KEEP_COLUMN: is_kept.astype(float),
        **build_numbered_columns("non_steady_state_outlier", dummy_indicators),
        **build_numbered_columns("motion_outlier", outlier_indicators),
    }
