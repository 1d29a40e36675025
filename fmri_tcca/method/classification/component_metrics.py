"""Compute the columns of the metrics table for each component. `docs/outputs.md` defines them."""

import numpy as np

from fmri_tcca.core import temporal_cca
from fmri_tcca.core.linalg import (
    EPSILON,
    Array,
    interpolate_rows,
    normalise_columns,
    orthonormalise_columns,
    project_out,
    standardise_columns,
)
from fmri_tcca.method import drift, haemodynamics
from fmri_tcca.method.classification import scoring
from fmri_tcca.method.classification.rules import RULE_METRICS
from fmri_tcca.method.classification.scoring import MetricForms
from fmri_tcca.method.decomposition.unmixing import ComponentSample, solve_map_weights
from fmri_tcca.method.diagnostics.echo_amplitudes import measure_echo_amplitudes
from fmri_tcca.method.physiology import retroicor
from fmri_tcca.method.preprocessing import segmentation
from fmri_tcca.method.run_context import RunContext, VoxelLayout

EDGE_QUANTILE = 0.75  # Edge voxels are the quarter with the largest intensity gradient.
MAX_AUTOCORRELATION = 0.95  # These three limits keep the null correction of `compute_explained_fraction` finite.
MAX_AUTOCORRELATION_PRODUCT = 0.9
MAX_NULL_FIT = 0.9
METRIC_COLUMNS = (
    "autocorrelation",
    "strength",
    "te_dependence",
    *(metric.column for metric in RULE_METRICS),
    "smoothness",
    "skewness",
    "one_signedness",
    "edge_share",
    "brightening",
    "motion_fit",
    "task_fit",
    "cardiac_fit",
    "respiratory_fit",
    "p_value",
    "variance_share",
)


def round_metric_values(values: Array) -> Array:
    """Return `values` rounded to the six significant digits of the metrics table."""
    return np.array([float(f"{value:.6g}") for value in values])


def measure_components(
    sample: ComponentSample, metric_forms: MetricForms, context: RunContext, noise_std: Array
) -> dict[str, Array]:
    """Return the metrics by column name, each of shape (component_count,), with NaN where the run lacks the input.

    The values are rounded as they are stored. `noise_std` has shape (voxel_count,) and is in image units.
    """
    layout = context.layout
    motion = context.regressors.motion
    time_courses = sample.time_courses
    missing = np.full(time_courses.shape[1], np.nan)
    sample_size = len(sample.maps)
    squared_maps = sample.maps**2
    map_power = squared_maps.sum(0) + EPSILON
    smoothed_maps = normalise_columns(sample.neighbour_means) * np.float32(np.sqrt(sample_size))
    smoothness = np.einsum("vk,vk->k", sample.maps, sample.neighbour_means) / map_power
    is_edge = find_edge_voxels(layout, sample.rows)
    map_weights = solve_map_weights(metric_forms.principal_time_courses, time_courses)
    metrics = {
        "autocorrelation": temporal_cca.compute_autocorrelation(time_courses),
        **scoring.evaluate_metrics(metric_forms, time_courses, map_weights),
        "smoothness": missing if layout.neighbours is None else smoothness,
        "skewness": abs(np.einsum("vk,vk,vk->k", smoothed_maps, smoothed_maps, smoothed_maps)) / sample_size,
        "one_signedness": abs(smoothed_maps.mean(0)),
        "edge_share": missing if is_edge is None else squared_maps[is_edge].sum(0) / map_power,
        "brightening": missing if layout.segmentation is None else measure_global_change(sample, layout, noise_std),
        "motion_fit": missing if motion is None else compute_explained_fraction(time_courses, motion),
        "task_fit": missing if context.regressors.task is None else fit_task(time_courses, context),
    }
    for channel, phases in context.regressors.phases.items():
        metrics[f"{channel}_fit"] = fit_phases(time_courses, phases, context.is_usable)
    if context.echo_sample is not None:
        trend_basis = context.volume_selection.trend_basis
        metrics |= measure_echo_amplitudes(context.echo_sample, time_courses, trend_basis, context.is_usable)
    return {name: round_metric_values(values) for name, values in metrics.items()}


def find_edge_voxels(layout: VoxelLayout, rows: Array) -> Array | None:
    """Return a mask of the `rows` whose mean-image gradient exceeds `EDGE_QUANTILE`, or None without a mean image."""
    if layout.segmentation is None or layout.positions is None:
        return None
    gradients = segmentation.compute_gradient(layout.segmentation.mean, layout.positions[rows])
    magnitudes = np.linalg.norm(gradients.astype(float), axis=1)
    is_edge: Array = magnitudes > np.quantile(magnitudes, EDGE_QUANTILE)
    return is_edge


def measure_global_change(sample: ComponentSample, layout: VoxelLayout, noise_std: Array) -> Array:
    """Return the standard deviation that each component adds to the global signal, as a fraction of its mean."""
    assert layout.segmentation is not None
    total_intensity = layout.get_voxel_values(layout.segmentation.mean)[sample.rows].sum(dtype=float)
    total_amplitudes = abs(noise_std[sample.rows].astype(float) @ sample.maps)
    relative_change: Array = total_amplitudes * sample.time_courses.std(0) / total_intensity
    return relative_change


def fit_task(time_courses: Array, context: RunContext) -> Array:
    """Return the fraction of each time course that the task explains at its best latency, shape (component_count,)."""
    assert context.regressors.task is not None
    designs = haemodynamics.shift_latency(context.regressors.task, context.tr_s)
    return np.asarray(np.max([compute_explained_fraction(time_courses, design) for design in designs], axis=0))


def fit_phases(time_courses: Array, phases: Array, is_usable: Array) -> Array:
    """Return the fraction of each time course that the phase matrix `phases` explains, at the best time in the TR."""
    fits = []
    for interval_phases in phases.T:
        regressors = retroicor.build_fourier_regressors(interval_phases)
        interpolate_rows(regressors, is_usable)
        fits.append(compute_explained_fraction(time_courses, regressors))
    return np.asarray(np.max(fits, axis=0))


def compute_explained_fraction(time_courses: Array, regressors: Array) -> Array:
    """Return the R² of each detrended time course on `regressors`, adjusted for the R² of unrelated regressors.

    Both arrays have one row for each volume. The result has shape (component_count,).
    """
    trend_basis = drift.build_trend_basis(len(time_courses))
    regressor_basis = orthonormalise_columns(project_out(standardise_columns(regressors), trend_basis))
    detrended = normalise_columns(project_out(time_courses, trend_basis))
    r_squared = ((regressor_basis.T @ detrended) ** 2).sum(0)

    # Bartlett's formula gives the expected squared correlation between two unrelated autocorrelated series.
    autocorrelations = temporal_cca.compute_autocorrelation(time_courses)
    autocorrelations = np.clip(autocorrelations, -MAX_AUTOCORRELATION, MAX_AUTOCORRELATION)
    products = np.outer(autocorrelations, temporal_cca.compute_autocorrelation(regressor_basis))
    products = np.clip(products, 0, MAX_AUTOCORRELATION_PRODUCT)
    variance_inflation = (1 + products) / (1 - products)
    degrees_of_freedom = len(trend_basis) - trend_basis.shape[1]
    null_fit = np.minimum(variance_inflation.sum(1) / degrees_of_freedom, MAX_NULL_FIT)

    adjusted_fit: Array = np.maximum(r_squared - null_fit, 0) / (1 - null_fit)
    return adjusted_fit
