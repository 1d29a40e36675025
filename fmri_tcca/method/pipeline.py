"""The top-level steps of the method: `denoise` and `apply`.

`series` has shape (voxel_count, volume_count), is in image units and excludes the dummy volumes. The steps overwrite
it, because a run is too large to hold twice in memory. Concatenated runs are processed separately.
"""

from copy import replace

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, multiply_matrices, sample_indices
from fmri_tcca.errors import InputError
from fmri_tcca.method import concatenation
from fmri_tcca.method.classification import component_metrics, labelling, scoring
from fmri_tcca.method.classification.brain_sample import BrainSample
from fmri_tcca.method.components import Components
from fmri_tcca.method.decomposition import separation, subspace, task_isolation, unmixing
from fmri_tcca.method.decomposition.s0 import decompose_s0, prepend_s0_time_courses
from fmri_tcca.method.decomposition.unmixing import ComponentSample
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.lags import choose_lags
from fmri_tcca.method.preprocessing import despiking, gaps
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun, preprocess_run
from fmri_tcca.method.removal import amplitudes, model, physiological, slice_cca, thermal
from fmri_tcca.method.removal.model import Removal
from fmri_tcca.method.removal.slices import LocalNoise
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import TUNING, Tuning
from fmri_tcca.parameters import DENOISE_METHODS, Settings

PCA_VOXEL_COUNT = 40_000  # a larger sample takes longer and hardly changes the time courses
GAP_PRIOR_VOXEL_COUNT = 2000  # the sample from which the prior variance of each component's amplitude is estimated
GAP_TREND_PENALTY = 1e-3  # a ridge penalty that leaves the trend almost unconstrained


def denoise(series: Array, context: RunContext, settings: Settings, tuning: Tuning = TUNING) -> DenoiseResult:
    """Find and classify the components of `series`, and build the model that removes the noise components."""
    if settings.method not in DENOISE_METHODS:
        raise InputError(
            f"`method` must be {' or '.join(DENOISE_METHODS)} for denoise; got {settings.method}. "
            "Use decompose for the other methods."
        )
    validate_settings(context, settings)
    run_results = [
        denoise_run(series[:, run_slice], context.extract_run(run_slice), settings, tuning)
        for run_slice in context.volume_selection.runs
    ]
    return concatenation.concatenate_results(
        run_results, context, settings, lambda components: components.rank_components(settings.method)
    )


def denoise_run(series: Array, context: RunContext, settings: Settings, tuning: Tuning) -> DenoiseResult:
    """Return the result of `denoise` for a single run."""
    preprocessed = preprocess_run(series, context)
    spikes = despiking.find_spikes(preprocessed.scaled, context, tuning)
    # The components are always fitted without spikes. Despiking works in place, so retained spikes are saved first.
    retained_volumes = spikes.volumes if labelling.SPIKE in settings.keep_kinds else spikes.volumes[:0]
    retained_values = preprocessed.scaled[:, retained_volumes]
    despiked = preprocessed.subtract_spikes(spikes)
    components = find_components(despiked, context, settings, tuning)
    preprocessed.scaled[:, retained_volumes] = retained_values
    return fit_removal(preprocessed if len(retained_volumes) else despiked, context, components, settings, tuning)


def apply(series: Array, context: RunContext, components: Components, settings: Settings) -> DenoiseResult:
    """Build the model that removes previously classified `components` from `series`, keeping their order."""
    run_results = []
    for run_slice in context.volume_selection.runs:
        run_context = context.extract_run(run_slice)
        run_components = concatenation.extract_run_components(components, run_slice)
        is_noise_spike = run_components.is_noise[run_components.is_spike]
        spike_volumes = np.sort(run_components.spike_volumes[is_noise_spike])
        preprocessed = preprocess_run(series[:, run_slice], run_context)
        spikes = despiking.find_spikes(preprocessed.scaled, run_context, TUNING, spike_volumes)
        despiked = preprocessed.subtract_spikes(spikes)
        run_results.append(fit_removal(despiked, run_context, run_components, settings, TUNING))
    original_indices = np.concatenate(
        [concatenation.find_run_components(components, run_slice) for run_slice in context.volume_selection.runs]
    )
    return concatenation.concatenate_results(run_results, context, settings, lambda _: np.argsort(original_indices))


def find_components(
    preprocessed: PreprocessedRun, context: RunContext, settings: Settings, tuning: Tuning
) -> Components:
    """Return the classified and ranked components of one despiked run, including one for each spike."""
    # Reduce the run to its leading principal components.
    is_usable = context.is_usable
    brain_rows = context.layout.sample_brain_rows(PCA_VOXEL_COUNT)
    component_count = settings.components or subspace.choose_component_count(
        len(brain_rows), int(is_usable.sum()), tuning
    )
    principal_time_courses, variances = subspace.compute_principal_time_courses(
        preprocessed.scaled, is_usable, component_count, brain_rows, limit_to_rank=not settings.components
    )
    s0_components = decompose_s0(preprocessed, context, len(variances), tuning)
    time_courses = prepend_s0_time_courses(principal_time_courses, variances, s0_components, is_usable)
    fitted_subspace = subspace.fit_subspace(preprocessed.scaled, is_usable, time_courses)

    # Separate the artefacts from the signal, and unmix each group.
    metric_forms = scoring.build_metric_forms(
        BrainSample(context, fitted_subspace, preprocessed.scale, s0_components), tuning
    )
    separated = separation.separate_artefacts(metric_forms, labelling.list_enabled_rules(tuning), tuning)
    time_courses, artefact_groups = task_isolation.isolate_task(
        separated.time_courses, separated.artefact_groups, amplitudes.build_task_regressors(context, tuning)
    )
    sample = ComponentSample.from_subspace(fitted_subspace, context.layout).with_time_courses(time_courses)
    sample = unmixing.unmix_components(
        sample, artefact_groups, separated.network_indices, settings.method, choose_lags(metric_forms.tr_s)
    )

    # Classify each component by its metrics after unmixing.
    metrics = component_metrics.measure_components(sample, metric_forms, context, preprocessed.scale)
    classification = labelling.classify_components(metrics, tuning)
    components = Components.from_sample(sample, classification.weights, classification.reasons, metrics)
    components = components.with_spikes(preprocessed.spikes.volumes).retain_classes(settings.keep_kinds)
    return components.select_components(components.rank_components(settings.method))


def validate_settings(context: RunContext, settings: Settings) -> None:
    """Raise `InputError` if `settings` require geometry or a run length that `context` does not have."""
    if settings.method == "spatial" and context.layout.neighbours is None:
        raise InputError(
            "`method` spatial requires vertex neighbours, but this file has no mesh. Pass one with `surface`."
        )
    if settings.thermal and context.layout.positions is None:
        raise InputError("`thermal` requires a voxel grid, but this file contains surface vertices. Omit `thermal`.")
    volume_count = min(run_slice.stop - run_slice.start for run_slice in context.volume_selection.runs)
    max_lag = volume_count // 2
    if max(settings.lag) > max_lag:
        raise InputError(
            f"`lag` must be at most {max_lag} (half of the shortest run's {volume_count} volumes); "
            f"got {max(settings.lag)}."
        )


def fit_component_maps(
    preprocessed: PreprocessedRun, context: RunContext, components: Components, tuning: Tuning
) -> tuple[DenoiseResult, subspace.Subspace, Array]:
    """Fit the map of each of `components`, and add the metric `variance_share`.

    Return a result without a removal model, the subspace of the components that are not spikes, and each voxel's sum
    of squares with shape (voxel_count,).
    """
    is_spike = components.is_spike
    spike_volumes = components.spike_volumes
    time_courses = components.time_courses[:, ~is_spike].astype(float)
    fitted_subspace = subspace.fit_subspace(preprocessed.scaled, context.is_usable, time_courses, order="F")

    # Retained spikes are still in the series, so their maps are not in `preprocessed.spikes`.
    retained_volumes = np.setdiff1d(spike_volumes, preprocessed.spikes.volumes)
    retained_spikes = despiking.find_spikes(preprocessed.scaled, context, tuning, retained_volumes)
    spike_maps_by_volume = {**preprocessed.spikes.maps_by_volume, **retained_spikes.maps_by_volume}
    spike_maps = (spike_maps_by_volume[volume] for volume in spike_volumes)
    subspace_maps = iter(fitted_subspace.maps.T)
    maps = [next(spike_maps if is_spike_component else subspace_maps) for is_spike_component in is_spike]

    voxel_power = subspace.compute_total_power(preprocessed.scaled, context.is_usable)
    component_power = np.array([component_map @ component_map for component_map in maps], float)
    total_power = voxel_power.sum(dtype=float) + component_power[is_spike].sum()
    components = components.with_metrics(variance_share=component_power / total_power)
    return DenoiseResult([preprocessed], components, maps), fitted_subspace, voxel_power


def fit_removal(
    preprocessed: PreprocessedRun, context: RunContext, components: Components, settings: Settings, tuning: Tuning
) -> DenoiseResult:
    """Return the result for one run, with the model of everything that is subtracted from each voxel.

    The model covers the noise components, the noise within slices, any recorded physiological noise, and the trend,
    filters, confounds and thermal noise that `settings` select.
    """
    fill_gaps(preprocessed, components)
    denoise_result, fitted_subspace, voxel_power = fit_component_maps(preprocessed, context, components, tuning)
    weights = components.weights[~components.is_spike]
    residual_std = amplitudes.estimate_residual_std(voxel_power, preprocessed.scale, fitted_subspace, context)
    artefacts = amplitudes.estimate_artefacts(
        preprocessed.scaled, residual_std, context, fitted_subspace, weights, tuning
    )
    local_terms: dict[str, LocalNoise] = {}
    if not labelling.is_local_noise_kept(settings.keep_kinds):
        retained_time_courses = components.time_courses[:, components.is_retained_by_user]
        slice_analysis = slice_cca.SliceAnalysis(
            preprocessed, artefacts, residual_std, retained_time_courses, context, settings.method, tuning
        )
        if local_noise := slice_cca.estimate_local_noise(slice_analysis):
            local_terms[model.SLICE_CCA] = local_noise
    if context.regressors.phases:
        physiological_analysis = physiological.PhysiologicalAnalysis(
            preprocessed,
            artefacts,
            local_terms.get(model.SLICE_CCA),
            residual_std,
            amplitudes.build_signal_regressors(fitted_subspace, weights, context, tuning),
            fitted_subspace.estimate_spatial_dependence(context.layout.get_tilings(tuning.patch_voxel_count)[0]),
            context,
            tuning,
        )
        local_terms[model.RETROICOR] = physiological.estimate_physiological_noise(physiological_analysis)
    run_removal = model.build_run_removal(preprocessed, artefacts, local_terms, context, settings)
    if settings.thermal:
        broadband_removal = run_removal
        if settings.low_pass:
            # Thermal noise is measured at high frequencies, which the low-pass filter removes.
            broadband_settings = replace(settings, low_pass=None)
            broadband_removal = model.build_run_removal(
                preprocessed, artefacts, local_terms, context, broadband_settings
            )
        del artefacts  # Freeing the amplitudes lowers the peak memory of the next step.
        thermal_noise, noise_map = thermal.estimate_run_thermal_noise(
            preprocessed, broadband_removal, context, settings
        )
        run_removal = replace(run_removal, dense_terms=[*run_removal.dense_terms, thermal_noise])
        denoise_result = replace(denoise_result, noise_map=noise_map)
    run_removal = model.interpolate_censored_volumes(run_removal, preprocessed, context)
    run_removal = model.restore_gaps(run_removal, preprocessed, context)
    return replace(denoise_result, removal=Removal([run_removal]))


def fill_gaps(preprocessed: PreprocessedRun, components: Components) -> None:
    """Overwrite each gap in `preprocessed.scaled` with a ridge prediction from the trend and `components`.

    The amplitudes of a voxel with gaps then depend only on its valid volumes.
    """
    if not len(preprocessed.gaps.rows):
        return
    time_courses = components.time_courses[:, ~components.is_spike].astype(float)
    sample_rows = sample_indices(len(preprocessed.scaled), GAP_PRIOR_VOXEL_COUNT)
    sample_maps = multiply_matrices(preprocessed.scaled[sample_rows], np.linalg.pinv(time_courses).T)
    trend_penalties = np.full(preprocessed.trend.shape[1], GAP_TREND_PENALTY)
    component_penalties = 1 / (np.mean(sample_maps**2, axis=0) + EPSILON)
    design = np.c_[preprocessed.trend, time_courses]
    gaps.fill_gaps(preprocessed.scaled, preprocessed.gaps, design, np.r_[trend_penalties, component_penalties])
