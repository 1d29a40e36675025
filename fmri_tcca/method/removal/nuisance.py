"""Build the regression that removes confounds, the global signal, the trend and baseline shifts without shrinkage."""

from collections.abc import Iterable

import numpy as np

from fmri_tcca.core.linalg import Array, normalise_columns, orthonormalise_columns, project_out, standardise_columns
from fmri_tcca.core.projection import Subtraction, centre_usable_rows
from fmri_tcca.method import drift
from fmri_tcca.method.diagnostics.quality import compute_dvars_in_blocks
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal import filters
from fmri_tcca.method.removal.amplitudes import ArtefactModel
from fmri_tcca.method.removal.slices import LocalNoise
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings

SAMPLE_VOXELS = 2000  # This is enough to estimate DVARS.
MAX_TREND_COSINE = 0.9999  # At a higher cosine similarity, a task regressor differs from the trend only by rounding.
ABRUPT_DVARS_RATIO = 1.6  # A multiple of the median DVARS.
# The penalties on a regressor's first differences, centred on a volume with abrupt motion.
SMOOTHING_PENALTIES = (1, 2, 4, 8, 16, 200, 16, 8, 4, 2, 1)


def find_abrupt_motion(preprocessed: PreprocessedRun, context: RunContext) -> Array:
    """Return a mask of the volumes whose DVARS before denoising exceeds `ABRUPT_DVARS_RATIO` times the median."""

    def get_scaled_series(rows: Array) -> Array:
        """Return the demeaned series of `rows`, in units of each voxel's noise."""
        return np.asarray(preprocessed.get_centred_series(rows) / preprocessed.scale[rows, None])

    dvars = compute_dvars_in_blocks(context.layout.sample_brain_rows(SAMPLE_VOXELS), get_scaled_series)
    is_abrupt: Array = np.r_[False, dvars > ABRUPT_DVARS_RATIO * np.median(dvars)]
    return is_abrupt


def smooth_abrupt_motion(regressors: Array, is_abrupt: Array) -> Array:
    """Smooth `regressors`, of shape (volume_count, regressor_count), around the volumes where `is_abrupt`.

    A regressor's coefficient in a voxel is determined mostly by low-frequency signal. Subtracting a regressor with an
    abrupt change would therefore reintroduce that change at the volume from which it was just removed. An indicator
    of a single volume is returned unchanged, because that volume determines its coefficient.
    """
    half_width = len(SMOOTHING_PENALTIES) // 2
    penalties = np.convolve(is_abrupt[1:], SMOOTHING_PENALTIES)[half_width:][: len(is_abrupt) - 1]
    affected_indices = np.flatnonzero(np.r_[penalties, 0] + np.r_[0, penalties])
    affected_count = len(affected_indices)
    difference_matrix = np.diff(np.eye(affected_count), axis=0)
    system_matrix = np.eye(affected_count) + difference_matrix.T * penalties[affected_indices[:-1]] @ difference_matrix
    smoothed = regressors.astype(float)
    smoothed[affected_indices] = np.linalg.solve(system_matrix, smoothed[affected_indices])
    is_indicator = (regressors != np.median(regressors, axis=0)).sum(0) == 1
    return np.where(is_indicator, regressors, smoothed)


def compute_brain_weights(context: RunContext) -> Array:
    """Return each voxel's weight in the mean over the brain, of shape (voxel_count,)."""
    voxel_weights: Array = (context.layout.is_brain / context.layout.is_brain.sum()).astype(np.float32)
    return voxel_weights


def compute_despiked_mean(preprocessed: PreprocessedRun, voxel_weights: Array) -> Array:
    """Return the mean of the despiked series with `voxel_weights`, of shape (volume_count,), in image units."""
    baseline = float(voxel_weights.astype(float) @ preprocessed.mean)
    signal: Array = preprocessed.compute_interpolated_mean(voxel_weights) + baseline
    signal[preprocessed.censored.volumes] += voxel_weights @ preprocessed.censored.maps
    return signal


def build_nuisance_subtraction(
    preprocessed: PreprocessedRun,
    artefacts: ArtefactModel,
    local_terms: Iterable[LocalNoise],
    context: RunContext,
    settings: Settings,
) -> Subtraction:
    """Build the band-pass filter, followed by one regression on the confounds, the trend and the baseline shifts.

    The global signal, if `settings` requests it, is the brain's mean without `artefacts` and `local_terms`.
    """
    is_usable = context.is_usable
    band_pass = filters.build_band_pass(context, settings)

    # The coefficients are fitted to `fitted_confounds`, and then multiply `subtracted_confounds`.
    fitted_confounds = subtracted_confounds = np.empty((len(is_usable), 0))
    if settings.global_signal:
        voxel_weights = compute_brain_weights(context)
        artefact_mean = artefacts.time_courses @ (voxel_weights * preprocessed.scale @ artefacts.maps)
        for term in local_terms:
            artefact_mean += term.compute_weighted_mean(voxel_weights)
        global_signal = compute_despiked_mean(preprocessed, voxel_weights) - artefact_mean
        fitted_confounds = subtracted_confounds = standardise_columns(global_signal[:, None])
    if context.regressors.confounds is not None:
        confounds = standardise_columns(context.regressors.confounds)
        smoothed_confounds = smooth_abrupt_motion(confounds, find_abrupt_motion(preprocessed, context))
        fitted_confounds = np.c_[fitted_confounds, confounds]
        subtracted_confounds = np.c_[subtracted_confounds, smoothed_confounds]

    if settings.keep_trend:
        trend = preprocessed.trend[:, 1 + drift.TREND_DEGREE :]
        # The shift columns of `trend` are orthogonalised against the polynomials, so subtracting them would add drift.
        subtracted_trend = standardise_columns(context.volume_selection.shift_regressors)
    else:
        trend = preprocessed.trend[:, 1 + filters.count_filtered_trend_terms(context, settings) :]
        subtracted_trend = trend
    fitted_trend = orthogonalise_trend(trend, np.c_[band_pass.projectors, fitted_confounds], context, band_pass)

    regressors = centre_usable_rows(np.c_[fitted_confounds, fitted_trend], is_usable)
    regressors = project_out(regressors, orthonormalise_columns(band_pass.projectors))
    regressors = band_pass.apply_passband(regressors)
    time_courses = band_pass(centre_usable_rows(np.c_[subtracted_confounds, subtracted_trend], is_usable))
    if np.allclose(time_courses, regressors):
        time_courses = regressors
    return band_pass.append_subtraction(Subtraction.from_regressors(regressors, time_courses, is_usable))


def orthogonalise_trend(trend: Array, confounds: Array, context: RunContext, band_pass: Subtraction) -> Array:
    """Project the task regressors out of `trend`, so that detrending removes no task response, as in a joint model.

    `trend` and `confounds` have one row for each volume. `confounds` are removed even where they correlate with the
    task. A task regressor that is almost collinear with the trend cannot be separated from it, and is not protected.
    """
    if context.regressors.task is None or not trend.size:
        return trend
    is_usable = context.is_usable[:, None]
    constant = normalise_columns(is_usable.astype(float))
    confound_basis = orthonormalise_columns(np.c_[constant, band_pass.apply_passband(confounds * is_usable)])

    def compute_residual_basis(regressors: Array) -> Array:
        """Return an orthonormal basis of `regressors` after low-pass filtering and removal of the confounds."""
        return orthonormalise_columns(project_out(band_pass.apply_passband(regressors * is_usable), confound_basis))

    task_basis = compute_residual_basis(standardise_columns(context.regressors.task))
    trend_basis = compute_residual_basis(trend)
    directions, cosines, _ = np.linalg.svd(task_basis.T @ trend_basis, full_matrices=False)
    return project_out(trend * is_usable, task_basis @ directions[:, cosines < MAX_TREND_COSINE])
