"""The audit: inject known signals and artefacts into a run, and measure what denoising retains and removes.

Each measurement compares the run denoised with and without the injection. `docs/audit.md` defines the metrics.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri

from fmri_tcca import parallel
from fmri_tcca.core.linalg import EPSILON, Array, project_out, sample_indices
from fmri_tcca.evaluation import artefacts
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.evaluation.injection import SIGNIFICANCE_LEVEL, InjectionExperiment, add_components
from fmri_tcca.evaluation.strength import DEFAULT_ARTEFACT_VARIANCE
from fmri_tcca.method import drift
from fmri_tcca.method.removal.model import Removal

FOCAL_DESIGN_COUNT = 6  # injected together, so that one fit gives several samples
FOCAL_RADII = (1.01,) * 6 + (2.32,) * 2  # in voxels; one cluster of each radius for each design
FOCAL_MARGIN = 1.01  # in voxels; the width of the shell around a cluster in which spread is measured
FOCAL_T_VALUE = 2.5  # near the detection threshold, where a change in noise matters most
NETWORK_BLOB_COUNT = 5  # about the number of regions in a resting-state network
SLOW_BLOCK_S = 75  # a period of 150 s, just beyond the usual high-pass cutoff
MAX_BLOCK_FRACTION = 0.4  # of a high-pass cutoff or a run's duration, so that the period is 80% of it

# Amplitudes, in standard deviations of the noise.
WHOLE_BRAIN_AMPLITUDE = 0.7
FINE_AMPLITUDE = 1.2
MONOTONIC_AMPLITUDE = 1.0

# The spatial and temporal scales of a phase-encoded sensory mapping experiment.
FINE_RADIUS_SIGMAS = 3  # in units of `InjectionExperiment.blob_sigma_mm`
FINE_PERIOD_VOXELS = 3.5
SWEEP_PERIOD_S = 36

TASK_CANDIDATE_COUNT = 100_000  # voxels that are searched for a task response
TASK_CHUNK_COUNT = 50
TASK_VOXEL_COUNT = 300  # few enough that all of them have a true response
SCORED_VOXEL_COUNT = 8000  # enough to estimate a fraction to two decimals
SUPPORT_THRESHOLD = 0.01  # of a map's peak; voxels below it are not scored

# The audit reports a concern beyond these thresholds, which the default settings do not reach on real runs.
MIN_RETENTION = 0.85
MIN_SENSITIVITY_GAIN = 0.9
MAX_FALSE_POSITIVE_RATIO = 1.5


@dataclass(frozen=True)
class AuditResult:
    """The metrics of an audit. The field names are the keys of its JSON."""

    analysis: str  # "task" or "connectivity"
    survival: dict[str, float]  # the fraction of the amplitude that is retained, by signal type
    removed: dict[str, float]  # the fraction of the amplitude that is removed, by artefact name
    artefact_variance: float  # of each injected artefact, relative to the run's
    spread: float  # the fraction of a focal signal's amplitude that appears in adjacent voxels
    sensitivity_gain: float  # the equivalent factor in scan duration
    false_positives_before: float  # a rate, at `SIGNIFICANCE_LEVEL`
    false_positives_after: float
    concerns: list[str]  # one message for each threshold that is crossed


class Signal(NamedTuple):
    """A synthetic BOLD signal to inject."""

    name: str  # its key in `AuditResult.survival`
    maps: Array  # (voxel_count, component_count)
    time_courses: Array  # (volume_count, component_count)
    nuisance_degree: int = drift.TREND_DEGREE  # of the polynomial in each run that does not count as this signal


class FocalMetrics(NamedTuple):
    """The metrics of the focal injection, before rounding. `AuditResult` describes them."""

    retention: float
    spread: float
    sensitivity_gain: float
    false_positives_before: float
    false_positives_after: float


def measure_focal_signals(experiment: InjectionExperiment) -> FocalMetrics:
    """Inject small clusters near the detection threshold, and measure their retention and detectability."""
    is_active, is_near = np.zeros((2, len(experiment.is_grey_matter), FOCAL_DESIGN_COUNT), bool)
    for design_index, radius in product(range(FOCAL_DESIGN_COUNT), FOCAL_RADII):
        distances = experiment.draw_distances_mm() / experiment.voxel_mm
        is_active[:, design_index] |= experiment.is_grey_matter & (distances <= radius)
        is_near[:, design_index] |= distances <= radius + FOCAL_MARGIN
    designs = experiment.substitute_conditions(experiment.draw_designs(FOCAL_DESIGN_COUNT))
    time_courses = experiment.restrict_to_band(designs)
    amplitude = FOCAL_T_VALUE * experiment.noise_std / np.sqrt(len(time_courses))
    removal = experiment.denoise_injected(amplitude * is_active, time_courses)

    rows = np.flatnonzero(is_near.any(1))
    retained_maps = experiment.estimate_retained_maps(
        amplitude * is_active, time_courses, removal, experiment.drift_basis, rows
    )
    retained_fractions = retained_maps / amplitude
    z_increases, false_positive_rates = measure_detection(experiment, is_active, amplitude * time_courses, removal)
    # Scan duration scales with z², so the gain is the product of the unsmoothed and the smoothed ratio.
    sensitivity_gain = np.prod(np.maximum(z_increases[:, 1], 0) / z_increases[:, 0])
    return FocalMetrics(
        retention=float(retained_fractions[is_active[rows]].mean()),
        spread=float(retained_fractions[(is_near & ~is_active)[rows]].mean()),
        sensitivity_gain=float(sensitivity_gain),
        false_positives_before=false_positive_rates[0],
        false_positives_after=false_positive_rates[1],
    )


def measure_detection(
    experiment: InjectionExperiment, is_active: Array, time_courses: Array, removal: Removal
) -> tuple[Array, list[float]]:
    """Measure the increase in z that an injection causes, and the false-positive rates.

    `is_active` has shape (voxel_count, design_count), and `removal` was fitted to the run with the injection.
    The increases have shape (2, 2): unsmoothed and smoothed in the rows, before and after denoising in the columns.
    The rates are those of the unsmoothed data, before and after denoising.
    """
    active_indices = np.flatnonzero(is_active.any(1))
    null_count = len(experiment.null_voxel_indices)
    null_rows, active_rows = slice(null_count), slice(null_count, None)
    kernel_rows, kernel_weights = experiment.build_smoothing_kernel(
        np.r_[experiment.null_voxel_indices, active_indices]
    )
    voxel_indices, kernel_rows = np.unique(kernel_rows, return_inverse=True)
    raw = experiment.get_raw_series(voxel_indices)
    injected = raw + (is_active[voxel_indices] @ time_courses.T * experiment.context.is_usable).astype(np.float32)
    denoised = raw - experiment.get_removed_series(experiment.baseline_removal, voxel_indices)
    denoised_injected = injected - experiment.get_removed_series(removal, voxel_indices)

    def smooth_series(series: Array, rows: slice, taps: range) -> Array:
        """Return `series` at `rows` of the kernel, summed over the kernel's columns `taps`."""
        return np.asarray(sum(series[kernel_rows[rows, tap]] * kernel_weights[rows, tap, None] for tap in taps))

    def measure_case(case: tuple[range, tuple[Array, Array]]) -> tuple[float, float]:
        """Return the increase in z and the false-positive rate, for kernel taps and (baseline, injected) series."""
        taps, series_pair = case
        null_t = experiment.compute_t_values(smooth_series(series_pair[0], null_rows, taps), experiment.null_designs)
        t_values = np.array(
            [
                experiment.compute_t_values(smooth_series(series, active_rows, taps), time_courses)
                for series in series_pair
            ]
        )
        z_values = np.empty_like(t_values)
        # Block designs (even columns) and event designs (odd columns) have separate null distributions.
        for parity in (0, 1):
            null_distribution = np.sort(null_t[:, parity::2], axis=None)
            ranks = np.searchsorted(null_distribution, t_values[..., parity::2])
            z_values[..., parity::2] = ndtri((ranks + 0.5) / (len(null_distribution) + 1))
        z_increase = (z_values[1] - z_values[0])[is_active[active_indices]].mean()
        false_positive_rate = (abs(null_t) > experiment.t_threshold).mean()
        return float(z_increase), float(false_positive_rate)

    centre_tap, all_taps = range(1), range(kernel_rows.shape[1])
    cases = product((centre_tap, all_taps), ((raw, injected), (denoised, denoised_injected)))
    results = np.array(list(parallel.map_parallel(measure_case, cases)))
    return results[:, 0].reshape(2, 2), results[:2, 1].tolist()


def draw_network_map(experiment: InjectionExperiment, rng: np.random.Generator) -> Array:
    """Return a map of `NETWORK_BLOB_COUNT` Gaussian blobs in grey matter, with values from 0 to 1."""
    blobs = sum(
        np.exp(-0.5 * (experiment.draw_distances_mm(rng) / experiment.blob_sigma_mm) ** 2)
        for _ in range(NETWORK_BLOB_COUNT)
    )
    return np.asarray(np.minimum(blobs, 1) * experiment.is_grey_matter)


def exclude_global_signal(experiment: InjectionExperiment, maps: Array) -> Array:
    """Return `maps` (voxel_count, map_count), with a brain mean of zero if the analysis excludes the global signal."""
    if not experiment.excludes_global_signal:
        return maps
    is_brain = experiment.context.layout.is_brain
    return np.asarray(maps - maps[is_brain].mean(0) * is_brain[:, None])


def choose_slow_block_s(experiment: InjectionExperiment) -> float:
    """Return `SLOW_BLOCK_S`, shortened so that its period fits in the high-pass band and in each concatenated run."""
    min_duration_s = min(experiment.run_lengths) * experiment.context.tr_s
    max_period_s = min(experiment.standard_cutoff_s or np.inf, min_duration_s)
    return min(SLOW_BLOCK_S, MAX_BLOCK_FRACTION * max_period_s)


def make_network_signals(experiment: InjectionExperiment) -> list[Signal]:
    """Return three networks of increasing amplitude, one with zero skewness, and one with a slow block design.

    A connectivity analysis omits the slow block design.
    """
    draw_map = partial(draw_network_map, experiment, experiment.rng)
    activation = draw_map()
    deactivation = draw_map()
    mixed_map = activation - deactivation * np.cbrt((activation**3).sum() / (deactivation**3).sum())
    maps = (
        experiment.noise_std * np.c_[0.35 * draw_map(), 0.5 * draw_map(), 0.7 * draw_map(), 0.7 * mixed_map, draw_map()]
    )
    maps = exclude_global_signal(experiment, maps)

    generator = experiment.design_generator
    block_s = choose_slow_block_s(experiment)
    slow_design = generator.build_blocks(block_s, block_s / 2)
    designs = np.c_[experiment.draw_designs(2), generator.draw_resting_signal(), generator.draw_blocks(), slow_design]
    time_courses = experiment.substitute_conditions(designs)
    names = ["network", "network", "network", "mixed"]
    if not experiment.is_for_connectivity:
        names.append("slow")
    return [Signal(name, maps[:, [column]], time_courses[:, [column]]) for column, name in enumerate(names)]


def make_whole_brain_signals(experiment: InjectionExperiment) -> list[Signal]:
    """Return a breath-hold response, or nothing if the analysis excludes the global signal.

    The percent signal change is uniform over the brain, but halved in tissue that is darker than grey matter.
    """
    if experiment.excludes_global_signal:
        return []
    is_usable = experiment.context.is_usable
    layout = experiment.context.layout
    means = experiment.series @ (is_usable / np.float32(is_usable.sum()))
    grey_matter_means = means[experiment.is_grey_matter]
    tissue_weights = np.where(means >= grey_matter_means.min(), 1, 0.5)
    relative_intensities = means / np.median(grey_matter_means) if layout.segmentation else np.ones(len(means))
    spatial_map = WHOLE_BRAIN_AMPLITUDE * experiment.noise_std * relative_intensities * tissue_weights * layout.is_brain
    return [Signal("whole-brain", spatial_map[:, None], experiment.design_generator.draw_blocks()[:, None])]


def make_fine_scale_signals(experiment: InjectionExperiment) -> list[Signal]:
    """Return a travelling wave in one region, whose maps have a spatial period of `FINE_PERIOD_VOXELS`."""
    distances_mm = experiment.draw_distances_mm()
    is_in_region = experiment.is_grey_matter & (distances_mm < FINE_RADIUS_SIGMAS * experiment.blob_sigma_mm)
    if experiment.positions is None:
        coordinates_mm = distances_mm
    else:
        axis = experiment.rng.integers(3)
        coordinates_mm = (experiment.positions * experiment.voxel_sizes_mm)[:, axis]
    phases = 2 * np.pi * np.where(is_in_region, coordinates_mm, 0) / (FINE_PERIOD_VOXELS * experiment.voxel_mm)
    maps = FINE_AMPLITUDE * experiment.noise_std * is_in_region[:, None] * np.c_[np.cos(phases), np.sin(phases)]
    designs = [
        experiment.design_generator.build_blocks(SWEEP_PERIOD_S / 2, onset_s) for onset_s in (0, SWEEP_PERIOD_S / 4)
    ]
    return [Signal("fine", maps, np.column_stack(designs))]


def make_monotonic_signals(experiment: InjectionExperiment) -> list[Signal]:
    """Return a network with a monotonic response in each run, or nothing if a high-pass filter excludes it."""
    if experiment.settings.high_pass is not None:
        return []
    # A separate generator keeps the other injections independent of whether this one is made.
    (rng,) = experiment.rng.spawn(1)
    maps = MONOTONIC_AMPLITUDE * experiment.noise_std * draw_network_map(experiment, rng)[:, None]
    maps = exclude_global_signal(experiment, maps)
    tr_s = experiment.context.tr_s
    responses = [DesignGenerator(rng, length, tr_s).draw_monotonic_response() for length in experiment.run_lengths]
    return [Signal("monotonic", maps, np.concatenate(responses)[:, None], nuisance_degree=0)]


def sample_support_rows(maps: Array) -> Array:
    """Return the sorted union of a sample of the voxels in each map's support; `maps` is (voxel_count, map_count)."""
    is_in_support = abs(maps) > SUPPORT_THRESHOLD * abs(maps).max(0)
    samples = [
        rows[sample_indices(len(rows), SCORED_VOXEL_COUNT // 4)] for rows in map(np.flatnonzero, is_in_support.T)
    ]
    return np.unique(np.concatenate(samples))


def measure_signal_retention(experiment: InjectionExperiment, signals: Sequence[Signal]) -> dict[str, float]:
    """Inject `signals` together, and return the lowest retained fraction of the amplitude for each signal name."""
    if not signals:
        return {}
    maps = np.hstack([signal.maps for signal in signals])
    time_courses = experiment.restrict_to_band(np.hstack([signal.time_courses for signal in signals]))
    removal = experiment.denoise_injected(maps, time_courses)
    rows = sample_support_rows(maps)
    retained_by_degree = {
        degree: experiment.estimate_retained_maps(
            maps, time_courses, removal, experiment.build_polynomial_basis(degree), rows
        )
        for degree in {signal.nuisance_degree for signal in signals}
    }
    retention: dict[str, float] = {}
    split_indices = np.cumsum([signal.maps.shape[1] for signal in signals])[:-1]
    for signal, columns in zip(signals, np.split(np.arange(maps.shape[1]), split_indices)):
        retained_maps = retained_by_degree[signal.nuisance_degree][:, columns]
        injected_maps = signal.maps[rows]
        fraction = float(np.vdot(retained_maps, injected_maps) / np.vdot(injected_maps, injected_maps))
        retention[signal.name] = min(fraction, retention.get(signal.name, np.inf))
    return retention


def measure_task_retention(experiment: InjectionExperiment, task: Array) -> float:
    """Return the fraction of the real task effect that is retained in the voxels with the highest t values.

    `task` has the expected responses, with shape (volume_count, condition_count).
    """
    design = task.sum(1, keepdims=True)

    def compute_task_t_values(voxel_indices: Array) -> Array:
        """Return the t value of `design` in the raw series at `voxel_indices`."""
        return experiment.fit_glm(experiment.get_raw_series(voxel_indices), design)[1][:, 0]

    candidates = sample_indices(len(experiment.is_grey_matter), TASK_CANDIDATE_COUNT)
    chunks = np.array_split(candidates, TASK_CHUNK_COUNT)
    t_values = np.concatenate(list(parallel.map_parallel(compute_task_t_values, chunks)))
    responsive_count = min(TASK_VOXEL_COUNT, len(t_values) // 20)
    responsive_indices = candidates[np.argsort(-t_values)[:responsive_count]]
    raw = experiment.get_raw_series(responsive_indices)
    denoised = raw - experiment.get_removed_series(experiment.baseline_removal, responsive_indices)
    effect_before = experiment.fit_glm(raw, design)[0].mean()
    effect_after = experiment.fit_glm(denoised, design)[0].mean()
    return float(effect_after / effect_before)


class ArtefactInjection(NamedTuple):
    """Synthetic artefacts to inject together."""

    names: Sequence[str]
    patterns: list[artefacts.Pattern]  # one for each name, over the voxels of the mask and then of the outside regions


def draw_artefacts(
    experiment: InjectionExperiment, names: Sequence[str], artefact_variance: float
) -> ArtefactInjection:
    """Generate the artefacts `names`, each with `artefact_variance` times the variance of the median grey-matter voxel.

    A run without a segmented brain gets no artefacts.
    """
    context = experiment.context
    segmentation = context.layout.segmentation
    if segmentation is None or experiment.positions is None or not segmentation.brain.any():
        return ArtefactInjection([], [])
    position_groups = [experiment.positions, *(region.positions for region in context.outside_regions.values())]
    artefact_context = artefacts.ArtefactContext(
        mean_image=segmentation.mean,
        brain_mask=segmentation.brain,
        positions=np.concatenate(position_groups),
        volume_count=len(context.is_usable),
        tr_s=context.tr_s,
        rng=experiment.rng,
    )
    target_std = np.sqrt(artefact_variance) * experiment.noise_std
    return ArtefactInjection(names, [artefacts.generate_artefact(name, artefact_context, target_std) for name in names])


def measure_artefact_removal(experiment: InjectionExperiment, injection: ArtefactInjection) -> dict[str, float]:
    """Inject the artefacts together, and return the removed fraction of the amplitude of each.

    Removal is measured in the brain, after the standard high-pass filter.
    """
    names, patterns = injection
    if not names:
        return {}
    context = experiment.context
    maps, time_courses = (np.hstack(arrays) for arrays in zip(*patterns))
    row_counts = [len(experiment.series), *(len(region.positions) for region in context.outside_regions.values())]
    split_indices = np.cumsum(row_counts)[:-1]
    mask_maps, *outside_maps = np.split(maps, split_indices)
    outside_regions = {
        name: replace(region, series=add_components(region.series, region_maps, time_courses))
        for (name, region), region_maps in zip(context.outside_regions.items(), outside_maps)
    }
    s0_fractions = [1 - artefacts.FIELD_FRACTION * (name in artefacts.MOTION_ARTEFACTS) for name in names]
    s0_weights = np.repeat(s0_fractions, [pattern_maps.shape[1] for pattern_maps, _ in patterns])
    s0 = None if context.s0 is None else add_components(context.s0, mask_maps * s0_weights, time_courses)
    injected_context = replace(context, outside_regions=outside_regions, s0=s0)
    removal = experiment.denoiser(add_components(experiment.series, mask_maps, time_courses), injected_context)
    return dict(zip(names, estimate_removed_fractions(experiment, patterns, removal).tolist()))


def estimate_removed_fractions(
    experiment: InjectionExperiment, patterns: Sequence[artefacts.Pattern], removal: Removal
) -> Array:
    """Regress what `removal` subtracts beyond the baseline on the injected `patterns`, with one coefficient each."""
    rows = experiment.context.layout.sample_brain_rows(SCORED_VOXEL_COUNT)
    is_usable = experiment.context.is_usable[:, None]
    removed = experiment.get_removed_series(removal, rows) - experiment.get_removed_series(
        experiment.baseline_removal, rows
    )
    regressors = [
        (maps[rows], project_out(time_courses * is_usable, experiment.drift_basis) * is_usable)
        for maps, time_courses in patterns
    ]
    gram_matrix = [
        [
            np.vdot(maps.T @ other_maps, time_courses.T @ other_time_courses)
            for other_maps, other_time_courses in regressors
        ]
        for maps, time_courses in regressors
    ]
    cross_products = [np.vdot(removed @ time_courses.astype(np.float32), maps) for maps, time_courses in regressors]
    return np.asarray(np.linalg.solve(gram_matrix + EPSILON * np.eye(len(patterns)), cross_products))


def round_fractions(fractions: Mapping[str, float]) -> dict[str, float]:
    """Round each value of `fractions` to three decimals."""
    return {name: round(float(fraction), 3) for name, fraction in fractions.items()}


def list_concerns(retention: Mapping[str, float], focal_metrics: FocalMetrics) -> list[str]:
    """Return a message for each metric that is beyond its threshold; `retention` is by signal name."""
    concerns = [
        f"Only {fraction:.0%} of the {name} signal is retained."
        for name, fraction in retention.items()
        if fraction < MIN_RETENTION
    ]
    rate_before, rate_after = focal_metrics.false_positives_before, focal_metrics.false_positives_after
    if rate_after > MAX_FALSE_POSITIVE_RATIO * max(rate_before, SIGNIFICANCE_LEVEL):
        concerns.append(f"The false-positive rate increases from {rate_before:.1%} to {rate_after:.1%}.")
    if focal_metrics.sensitivity_gain < MIN_SENSITIVITY_GAIN:
        concerns.append(
            f"Sensitivity decreases as much as with a {1 - focal_metrics.sensitivity_gain:.0%} shorter scan."
        )
    return concerns


def run_injections[Injection](
    experiment: InjectionExperiment,
    measure: Callable[[InjectionExperiment, Injection], dict[str, float]],
    injections: Iterable[Injection],
    is_concurrent: bool,
) -> dict[str, float]:
    """Call `measure` on each of `injections`, on one thread each if `is_concurrent`, and merge the results in order."""
    results = (parallel.map_parallel if is_concurrent else map)(partial(measure, experiment), injections)
    return {name: value for result in results for name, value in result.items()}


def run_audit(
    experiment: InjectionExperiment,
    brief: bool = False,
    artefact_variance: float = DEFAULT_ARTEFACT_VARIANCE,
    is_concurrent: bool = False,
) -> AuditResult:
    """Run all injections, and return their metrics.

    With `brief`, the non-focal signals are injected together, and so are the artefacts: three fits instead of 15.
    `artefact_variance` is each artefact's variance relative to the run's. With `is_concurrent`, each thread fits
    its own copy of the run, which does not change the result.
    """
    focal_metrics = measure_focal_signals(experiment)
    retention = {"focal": focal_metrics.retention}
    factories = [make_network_signals, make_whole_brain_signals, make_fine_scale_signals, make_monotonic_signals]
    factory_batches = [factories] if brief else [[factory] for factory in factories]
    signal_batches = (
        [signal for make_signals in factory_batch for signal in make_signals(experiment)]
        for factory_batch in factory_batches
    )
    retention |= run_injections(experiment, measure_signal_retention, signal_batches, is_concurrent)
    if (task := experiment.context.regressors.task) is not None:
        retention["task"] = measure_task_retention(experiment, task)

    artefact_names = list(artefacts.ARTEFACT_GENERATORS)
    artefact_batches = [artefact_names] if brief else [[name] for name in artefact_names]
    injections = (draw_artefacts(experiment, names, artefact_variance) for names in artefact_batches)
    removed_fractions = run_injections(experiment, measure_artefact_removal, injections, is_concurrent)

    return AuditResult(
        analysis="connectivity" if experiment.is_for_connectivity else "task",
        survival=round_fractions(retention),
        removed=round_fractions(removed_fractions),
        artefact_variance=artefact_variance,
        spread=round(focal_metrics.spread, 3),
        sensitivity_gain=round(focal_metrics.sensitivity_gain, 3),
        false_positives_before=round(focal_metrics.false_positives_before, 4),
        false_positives_after=round(focal_metrics.false_positives_after, 4),
        concerns=list_concerns(retention, focal_metrics),
    )
