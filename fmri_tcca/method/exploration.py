"""`decompose`: the exploratory analysis of Friman et al. (2002), which ranks components and removes nothing.

`series` has shape (voxel_count, volume_count), is in image units and excludes the dummy volumes. It is overwritten.
"""

from copy import replace

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import temporal_cca
from fmri_tcca.core.linalg import Array, multiply_matrices
from fmri_tcca.errors import InputError
from fmri_tcca.method import concatenation, drift
from fmri_tcca.method.classification import component_metrics, labelling, scoring
from fmri_tcca.method.classification.brain_sample import BrainSample
from fmri_tcca.method.components import Components
from fmri_tcca.method.decomposition import subspace, variants
from fmri_tcca.method.decomposition.unmixing import ComponentSample
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.pipeline import fit_component_maps, validate_settings
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun, preprocess_run
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.parameters import DEFAULT_ALPHA, Settings

HIGH_FREQUENCY_THRESHOLD = 0.7  # the `fast_share` above which `decompose` labels a component as noise
MIN_RESIDUAL_DEGREES_OF_FREEDOM = 2  # after the trend, the high-pass filter and the components


def decompose(series: Array, context: RunContext, settings: Settings) -> DenoiseResult:
    """Return the unrotated components of `settings.method`, each with a p value for its autocorrelation."""
    validate_settings(context, settings)
    run_results = [
        decompose_run(series[:, run_slice], context.extract_run(run_slice), settings)
        for run_slice in context.volume_selection.runs
    ]
    return concatenation.concatenate_results(
        run_results, context, settings, lambda components: np.arange(len(components.weights))
    )


def decompose_run(series: Array, context: RunContext, settings: Settings) -> DenoiseResult:
    """Return the result of `decompose` for a single run."""
    is_usable = context.is_usable
    preprocessed = preprocess_run(series, context)
    if settings.high_pass_s:
        preprocessed = apply_high_pass(preprocessed, context.tr_s, settings.high_pass_s)
    requested_count = len(settings.alpha) if len(settings.alpha) > 1 else settings.components
    component_count = requested_count or variants.choose_component_count(
        context.layout.voxel_count, int(is_usable.sum())
    )
    if settings.high_pass_s:
        validate_component_count(component_count, int(is_usable.sum()), preprocessed.trend.shape[1])
    principal_time_courses, variances = subspace.compute_principal_time_courses(
        preprocessed.scaled, is_usable, component_count
    )
    fitted_subspace = subspace.fit_subspace(preprocessed.scaled, is_usable, principal_time_courses)
    sample = ComponentSample.from_subspace(fitted_subspace, context.layout)
    alphas = settings.alpha or [DEFAULT_ALPHA]
    map_weights = variants.compute_map_weights(settings.method, sample, variances, settings.lag, alphas)
    sample = sample.mix_components(map_weights)

    metric_forms = scoring.build_metric_forms(BrainSample(context, fitted_subspace, preprocessed.scale), TUNING)
    metrics = component_metrics.measure_components(sample, metric_forms, context, preprocessed.scale)
    autocorrelations = temporal_cca.compute_autocorrelation(sample.time_courses, settings.lag)
    # `preprocessed.trend` includes the high-pass cosines, so the null series are filtered like the run.
    null_draws = temporal_cca.sample_null_autocorrelations(len(autocorrelations), preprocessed.trend, settings.lag)
    metrics["autocorrelation"] = component_metrics.round_metric_values(autocorrelations)
    metrics["p_value"] = temporal_cca.compute_p_values(autocorrelations, null_draws)

    signal_reasons = np.array(labelling.assign_signal_reasons(metrics, labelling.NOT_UNMIXED, TUNING))
    is_noise = (metrics["fast_share"] > HIGH_FREQUENCY_THRESHOLD) & (signal_reasons == labelling.NOT_UNMIXED)
    reasons = np.where(is_noise, "fast", signal_reasons).tolist()
    components = Components.from_sample(sample, is_noise.astype(float), reasons, metrics)
    return fit_component_maps(preprocessed, context, components, TUNING)[0]


def apply_high_pass(preprocessed: PreprocessedRun, tr_s: float, period_s: float) -> PreprocessedRun:
    """Project the cosines with a period of at least `period_s` out of `preprocessed.scaled`, in place.

    Return a record whose trend includes those cosines, so that it still restores the original series.
    """
    scaled = preprocessed.scaled
    basis = drift.build_drift_band_basis(preprocessed.trend, tr_s, period_s)
    if not basis.size:
        return preprocessed
    coefficients = multiply_matrices(scaled, basis)

    def filter_block(rows: slice) -> None:
        """Subtract the fitted cosines from `rows` of `scaled`."""
        scaled[rows] -= coefficients[rows] @ basis.T.astype(scaled.dtype)

    parallel.run_parallel(filter_block, parallel.split_range(len(scaled)))
    return replace(
        preprocessed,
        trend=np.c_[preprocessed.trend, basis],
        trend_maps=np.c_[preprocessed.trend_maps, coefficients * preprocessed.scale[:, None]],
    )


def validate_component_count(component_count: int, usable_count: int, drift_term_count: int) -> None:
    """Raise `InputError` if `usable_count` volumes, less `drift_term_count` terms, are too few for the components."""
    max_count = usable_count - drift_term_count - MIN_RESIDUAL_DEGREES_OF_FREEDOM
    if component_count > max_count:
        raise InputError(
            f"`components` must be at most {max_count} for {usable_count} usable volumes, because the trend and "
            f"`high_pass` remove {drift_term_count} degrees of freedom; got {component_count}."
        )
