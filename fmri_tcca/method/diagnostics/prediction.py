"""Prediction of a target time series from the voxels of a run, with cross-validated accuracy."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca.core import continuum, regression
from fmri_tcca.core.linalg import Array, interpolate_rows, multiply_matrices, project_out
from fmri_tcca.errors import InputError
from fmri_tcca.method.decomposition import subspace
from fmri_tcca.method.preprocessing.standardisation import standardise_series
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.parameters import RegressionSettings

GAP_S = 12  # between training and test volumes, so that one haemodynamic response does not span both
MIN_VOLUMES_PER_GAP = 15  # limits the gap to 1/15 of the usable volumes, so that short runs keep training data
MIN_RELATIVE_STD = 1e-8  # of the detrended target, relative to its largest magnitude; less is rounding error
FIXED_ALPHAS = {"ols": 1.0, "pls": continuum.PLS_ALPHA, "pcr": 0.0}


@dataclass(frozen=True)
class Prediction:
    """A fitted voxel weight map, its predictions of the target, and their cross-validated accuracy."""

    weights: Array  # (voxel_count,), in target units per image unit
    target: Array  # (volume_count,), detrended like the voxels
    held_out: Array  # (volume_count,): the cross-validated prediction; NaN at unusable volumes
    fitted: Array  # (volume_count,): the prediction of the fit to all usable volumes; NaN at the others
    correlation: float  # of `held_out` with `target`
    r_squared: float  # of `held_out`
    alphas: list[float]  # of the fit to all usable volumes, one per latent variable


def detrend_target(target: Array, context: RunContext) -> Array:
    """Return `target` interpolated across unusable volumes and detrended per run, or raise if nothing remains."""
    interpolated = target.astype(float)
    interpolate_rows(interpolated, context.is_usable)
    detrended = np.concatenate(
        [
            project_out(interpolated[run_slice], context.volume_selection.extract_run(run_slice).trend_basis)
            for run_slice in context.volume_selection.runs
        ]
    )
    if detrended.std() <= MIN_RELATIVE_STD * abs(target).max():
        raise InputError(
            "The target is constant after detrending, so it cannot be predicted. "
            "Choose a target that varies within the run by more than a slow drift."
        )
    return detrended


def predict_target(series: Array, context: RunContext, target: Array, settings: RegressionSettings) -> Prediction:
    """Regress `target`, of shape (volume_count,), on the leading principal components of `series`.

    `series` has shape (voxel_count, volume_count), and is standardised in place.
    """
    run_noise_levels = [
        standardise_series(series[:, run_slice], context.extract_run(run_slice)).scale
        for run_slice in context.volume_selection.runs
    ]
    noise_levels = np.mean(run_noise_levels, axis=0)
    detrended_target = detrend_target(target, context)
    volume_indices = np.flatnonzero(context.is_usable)
    latent_count = settings.component_count
    principal_count = max(subspace.choose_component_count(len(series), len(volume_indices), TUNING), latent_count)
    time_courses, variances = subspace.compute_principal_time_courses(series, context.is_usable, principal_count)
    x = time_courses[volume_indices] * np.sqrt(variances)
    y = detrended_target[volume_indices]
    gap = min(round(GAP_S / context.tr_s), len(volume_indices) // MIN_VOLUMES_PER_GAP)

    def choose_alphas(rows: Array) -> list[float]:
        """Return one alpha per latent variable, from `settings` or by cross-validation within `rows`."""
        alpha = [FIXED_ALPHAS[settings.method]] if settings.method in FIXED_ALPHAS else settings.alpha or "auto"
        if isinstance(alpha, str):
            is_per_component = alpha == "per-component"
            return regression.search_alphas(x[rows], y[rows], volume_indices[rows], gap, latent_count, is_per_component)
        return list(alpha) * (latent_count // len(alpha))

    y_predicted = regression.predict_held_out(x, y, volume_indices, gap, choose_alphas)
    held_out = np.full(len(target), np.nan)
    held_out[volume_indices] = y_predicted
    correlation = float(np.corrcoef(y_predicted, y)[0, 1])
    r_squared = float(1 - ((y_predicted - y) ** 2).mean() / y.var())

    alphas = choose_alphas(np.arange(len(volume_indices)))
    coefficients, intercept = regression.build_problem(x, y).fit_coefficients(alphas)
    fitted = np.full(len(target), np.nan)
    fitted[volume_indices] = x @ coefficients + intercept

    # Each principal map is a weighted sum of the volumes, so the voxel weights are too.
    volume_weights = (time_courses * context.is_usable[:, None]) @ (coefficients / np.sqrt(variances) / len(series))
    voxel_weights = multiply_matrices(series, volume_weights[:, None])[:, 0] / noise_levels
    return Prediction(voxel_weights, detrended_target, held_out, fitted, correlation, r_squared, alphas)
