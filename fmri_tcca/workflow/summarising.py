"""Build the summary that the sidecar records, including its quality metrics and warnings."""

from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, sample_indices, standardise_columns
from fmri_tcca.io.results.decomposition import StoredDecomposition, compute_checksum
from fmri_tcca.io.results.migrations import RETIRED_FIELDS
from fmri_tcca.io.results.sidecar import (
    STUDY_KEYS,
    SUMMARY_KEYS,
    RunSummary,
    Summary,
    convert_timing_fields,
    is_own_sidecar,
)
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.components import Components
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.diagnostics.quality import compute_dvars, compute_variance_removed
from fmri_tcca.method.removal import model
from fmri_tcca.method.removal.slices import AXIS_NAMES, LocalNoise
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings
from fmri_tcca.workflow.loading import LoadedRun
lazy from fmri_tcca.method.diagnostics.connectivity import MIN_COVERAGE
lazy from fmri_tcca.workflow.parcels import describe_parcels

METRIC_DECIMALS = 4
SAMPLE_VOXEL_COUNT = 1000  # enough to estimate a mean over the voxels to two decimals
MAX_LISTED_VOLUME_COUNT = 20  # in one warning; the sidecar lists all of them
NON_INHERITED_FIELDS = SUMMARY_KEYS | STUDY_KEYS | RETIRED_FIELDS | {"Sources", "RawSources", "Simulation"}

# The thresholds for warnings:
MAX_GAP_FRACTION = 0.005  # of the voxels; most realigned runs have a few gaps at the edge of the field of view
LOW_VOLUME_COUNT = 60  # such a run supports only about 24 components
LOW_DEGREES_OF_FREEDOM = 30
MIN_BRAIN_COVERAGE = 0.9  # automatic masks cover over 0.99; the margin allows for a tight anatomical mask
MAX_CENSORED_FRACTION = 0.2  # of the volumes
MAX_MEAN_DISPLACEMENT_MM = 0.5  # a common criterion for excluding a run
MAX_RIGID_MOTION_FRACTION = 0.3  # of the variance


def summarise_run(command: str, run: LoadedRun) -> RunSummary:
    """Return the sidecar fields that describe the input `run`. Volume indices refer to the input file."""
    volume_selection = run.context.volume_selection
    return RunSummary(
        command=command,
        input=Path(run.reader.name).name,
        input_checksum=run.checksum,
        repetition_time=run.context.tr_s,
        repetition_time_from=run.run_inputs.timing.origin,
        voxels=run.reader.voxel_count,
        volumes=run.reader.volume_count,
        voxels_fitted=len(run.voxel_indices),
        voxels_left_out=run.excluded_voxel_count,
        dummy_volumes=list(range(volume_selection.dummy_count)),
        outlier_volumes=volume_selection.to_file_indices(volume_selection.outliers).tolist(),
        run_starts=[0, *volume_selection.to_file_indices(volume_selection.run_starts).tolist()],
        step_volumes=volume_selection.to_file_indices(volume_selection.baseline_shifts).tolist(),
    )


def summarise_result(
    command: str,
    run: LoadedRun,
    denoise_result: DenoiseResult,
    settings: Settings,
    decomposition: StoredDecomposition | None = None,
    input_summary: Summary | None = None,
) -> Summary:
    """Return the summary of `command` for the sidecar.

    `decomposition` is the source of the components, unless they were just fitted. `input_summary` is an earlier
    summary of the same image, whose input warnings and mask origin cannot be determined again.
    """
    context = run.context
    run_inputs = run.run_inputs
    volume_selection = context.volume_selection
    components = denoise_result.components
    automatic_components = decomposition.components if decomposition else components
    if input_summary:
        input_warnings = input_summary.input_warnings
        mask_from = input_summary.mask_from
    else:
        input_warnings = [*run_inputs.inputs.notes, *list_input_warnings(run)]
        mask_from = "automatic" if run_inputs.mask is None else "given"
    mean_displacement_mm = compute_mean_displacement(context)
    noise_reasons = [reason for reason, is_noise in zip(components.reasons, components.is_noise) if is_noise]
    inherited_fields = {name: value for name, value in run_inputs.metadata.items() if name not in NON_INHERITED_FIELDS}
    summary = Summary(
        **vars(summarise_run(command, run)),
        settings=settings,
        components=len(components.weights),
        noise_components=(np.flatnonzero(components.is_noise) + 1).tolist(),
        weights=components.weights.tolist(),
        automatic_weights=automatic_components.weights.tolist(),
        automatic_reasons=automatic_components.reasons,
        keep_local=decomposition is not None and decomposition.get_edit_record().keeps_local_noise,
        fitted_to=decomposition.summary.fitted_to if decomposition else None,
        echo_times=list(context.echo_times_s),
        mask_from=mask_from,
        unmixed=decomposition.summary.unmixed if decomposition else command == "denoise",
        censored_volumes=volume_selection.to_file_indices(volume_selection.censored).tolist(),
        brain_covered=None if run.brain_covered is None else round_metric(run.brain_covered),
        artefacts={reason: noise_reasons.count(reason) for reason in labelling.REASONS if reason in noise_reasons},
        spike_volumes=sorted(volume_selection.to_file_indices(components.spike_volumes).tolist()),
        displacement_from=decomposition.summary.displacement_from if decomposition else run_inputs.displacement_from,
        mean_framewise_displacement=None if mean_displacement_mm is None else round_metric(mean_displacement_mm),
        warnings=[
            *input_warnings,
            *list_denoising_warnings(run, denoise_result, settings),
            *list_quality_warnings(run),
            *list_parcel_warnings(run, settings),
        ],
        input_warnings=input_warnings,
        parcels=describe_parcels(run.parcellation, run.reader, run.voxel_indices) if run.parcellation else None,
        mixing_checksum=compute_checksum(volume_selection.pad_dummy_volumes(components.time_courses)),
        regressors={
            name: np.ma.masked_invalid(matrix).tolist()
            for name, matrix in vars(run_inputs.regressors).items()
            if matrix is not None
        },
        others=convert_timing_fields(inherited_fields | dict(run_inputs.inputs.provenance), context.tr_s),
    )
    return add_removal_metrics(summary, denoise_result, context)


def compute_mean_displacement(context: RunContext) -> float | None:
    """Return the mean framewise displacement in mm, or None if it is unknown.

    The first volume of each concatenated run has no predecessor, so it is not counted.
    """
    displacement = context.displacement
    if displacement is None:
        return None
    transition_count = len(displacement) - len(context.volume_selection.runs)
    return float(displacement.sum() / transition_count)


def round_metric(value: float) -> float:
    """Return `value` as a Python float, rounded for the sidecar."""
    return round(float(value), METRIC_DECIMALS)


def count_residual_degrees_of_freedom(denoise_result: DenoiseResult, context: RunContext) -> float:
    """Return the temporal degrees of freedom after cleaning, at least 1. The mean of each run uses one."""
    assert denoise_result.removal is not None
    initial_degrees_of_freedom = int(context.is_usable.sum()) - len(context.volume_selection.runs)
    return max(initial_degrees_of_freedom - denoise_result.removal.degrees_of_freedom, 1.0)


def list_local_terms(denoise_result: DenoiseResult, step: str) -> list[LocalNoise]:
    """Return what `step`, a key of `RunRemoval.local_terms`, subtracts from each concatenated run."""
    assert denoise_result.removal is not None
    return [run.local_terms[step] for run in denoise_result.removal.runs if step in run.local_terms]


def measure_local_terms(terms: Sequence[LocalNoise], row_indices: Array, input_power: Array) -> dict[str, float]:
    """Return the average voxel's degrees of freedom and fraction of variance in `terms`, by sidecar key.

    `input_power` is the sum of squares of each voxel at `row_indices`, in image units.
    """
    local_power = sum((term.get_voxel_series(row_indices).astype(float) ** 2).sum(1) for term in terms)
    return {
        "DegreesOfFreedom": round(sum(term.degrees_of_freedom for term in terms), 2),
        "VarianceShare": round_metric(np.mean(local_power / input_power)),
    }


def summarise_local_noise(
    denoise_result: DenoiseResult, row_indices: Array, input_power: Array
) -> dict[str, Any] | None:
    """Return the sidecar's `LocalNoise`, or None if no slice has a noise variate; see `measure_local_terms`."""
    terms = list_local_terms(denoise_result, model.SLICE_CCA)
    if not terms:
        return None
    assert terms[0].axis is not None
    return {
        "Orientation": AXIS_NAMES[terms[0].axis],
        "Slices": sum(len(term.slices) for term in terms),
        "Components": sum(noise.maps.shape[1] for term in terms for noise in term.slices),
        **measure_local_terms(terms, row_indices, input_power),
    }


def summarise_physiological_noise(
    denoise_result: DenoiseResult, context: RunContext, row_indices: Array, input_power: Array
) -> dict[str, Any] | None:
    """Return the sidecar's `PhysiologicalNoise`, or None without recordings; see `measure_local_terms`."""
    terms = list_local_terms(denoise_result, model.RETROICOR)
    if not terms:
        return None
    return {
        "Recordings": list(context.regressors.phases),
        "SliceTiming": context.slice_timing is not None,
        **measure_local_terms(terms, row_indices, input_power),
    }


def add_removal_metrics(summary: Summary, denoise_result: DenoiseResult, context: RunContext) -> Summary:
    """Return `summary` with the degrees of freedom, the variance removed and DVARS, if the run was cleaned.

    The variance and DVARS are estimated from a sample of voxels.
    """
    if denoise_result.removal is None:
        return summary
    row_indices = sample_indices(denoise_result.voxel_count, SAMPLE_VOXEL_COUNT)
    volume_indices = np.flatnonzero(context.volume_selection.is_cleaned)
    before, after = (series[:, volume_indices] for series in denoise_result.get_series_pair(row_indices))
    preprocessed = denoise_result.runs[0]
    voxel_scales = preprocessed.scale[row_indices].astype(float)
    mean_intensity = float(preprocessed.mean[row_indices].mean(dtype=float))
    dvars_before = compute_dvars(before, voxel_scales)
    dvars_after = compute_dvars(after, voxel_scales)
    has_baseline = mean_intensity > voxel_scales.mean()  # A percentage of the mean is undefined for demeaned data.
    input_power = ((before**2).sum(1) + EPSILON) * voxel_scales**2
    summary = replace(
        summary,
        local_noise=summarise_local_noise(denoise_result, row_indices, input_power),
        physiological_noise=summarise_physiological_noise(denoise_result, context, row_indices, input_power),
        degrees_of_freedom_removed=round(denoise_result.removal.degrees_of_freedom, 2),
        degrees_of_freedom_left=round(count_residual_degrees_of_freedom(denoise_result, context), 2),
        variance_removed=round_metric(compute_variance_removed(before, after).mean()),
        dvars_ratio=round_metric(compute_dvars(after).mean() / compute_dvars(before).mean()),
        dvars_before=round_metric(100 * dvars_before.mean() / mean_intensity) if has_baseline else None,
        dvars_after=round_metric(100 * dvars_after.mean() / mean_intensity) if has_baseline else None,
    )
    displacement = context.displacement
    if displacement is None:
        return summary

    # DVARS is comparable with the displacement only between consecutive volumes of the same run.
    later_indices = volume_indices[1:]
    is_consecutive = (np.diff(volume_indices) == 1) & ~np.isin(later_indices, context.volume_selection.run_starts)
    standardised_displacement = standardise_columns(displacement[later_indices][is_consecutive])
    standardised_dvars = standardise_columns(np.column_stack([dvars_before, dvars_after])[is_consecutive])
    correlation_before, correlation_after = standardised_displacement @ standardised_dvars
    return replace(
        summary,
        dvars_fd_correlation_before=round_metric(correlation_before),
        dvars_fd_correlation_after=round_metric(correlation_after),
    )


def list_quality_warnings(run: LoadedRun) -> list[str]:
    """Return the warnings about mask coverage and head motion, which do not depend on what was removed."""
    messages = []
    if run.brain_covered is not None and run.brain_covered < MIN_BRAIN_COVERAGE:
        messages.append(f"The mask excludes {1 - run.brain_covered:.0%} of the brain, which is not cleaned.")
    mean_displacement_mm = compute_mean_displacement(run.context)
    if mean_displacement_mm is not None and mean_displacement_mm > MAX_MEAN_DISPLACEMENT_MM:
        messages.append(
            f"The mean framewise displacement is {mean_displacement_mm:.2g} mm, above {MAX_MEAN_DISPLACEMENT_MM:g} mm. "
            "Denoising cannot correct that much motion."
        )
    censored_count = len(run.context.volume_selection.censored)
    volume_count = run.reader.volume_count
    if censored_count > MAX_CENSORED_FRACTION * volume_count:
        messages.append(
            f"{censored_count} of {volume_count} volumes ({censored_count / volume_count:.0%}) were censored. "
            "Consider excluding the run."
        )
    return messages


def list_parcel_warnings(run: LoadedRun, settings: Settings) -> list[str]:
    """Return the warnings about the parcels without a time series, and about drift in the connectome."""
    if run.parcellation is None:
        return []
    messages = []
    coverage = run.parcellation.coverage
    if uncovered_count := int((coverage < MIN_COVERAGE).sum()):
        messages.append(
            f"The results are n/a for {uncovered_count} of {len(coverage)} parcels, of which less than half is in the "
            "brain mask."
        )
    if settings.keep_trend and not settings.high_pass:
        messages.append("The correlations between parcels include scanner drift. Give --high-pass or --detrend.")
    return messages


def list_input_warnings(run: LoadedRun) -> list[str]:
    """Return the warnings about an input that was already cleaned, or that lacks a surface mesh."""
    run_inputs = run.run_inputs
    metadata = run_inputs.metadata
    messages = []
    is_metadata_from_sidecar = run_inputs.inputs.metadata is None
    if is_metadata_from_sidecar and is_own_sidecar(metadata) and "MixingChecksum" in metadata:
        messages.append(
            "This image was already cleaned by fmri-tcca. Cleaning it again removes signal and little further noise."
        )
    if run_inputs.needs_mesh and run.context.layout.neighbours is None:
        messages.append(
            "Without a mesh there are no spatial neighbours, so only spikes and high-frequency components are "
            "classified as noise."
        )
    return messages


def is_unrealigned(components: Components) -> bool:
    """Return whether rigid shifts of the mean image explain more variance than is plausible after realignment."""
    metrics = components.metrics
    if "shift_fit" not in metrics:
        return False
    rigid_motion_fraction = np.nansum(metrics["shift_fit"] * metrics["variance_share"])
    return bool(rigid_motion_fraction > MAX_RIGID_MOTION_FRACTION)


def count_voxels_with_gaps(denoise_result: DenoiseResult) -> int:
    """Return the number of voxels that have a persistent gap in any of the concatenated runs."""
    row_indices: set[int] = set()
    for preprocessed in denoise_result.runs:
        gaps = preprocessed.gaps
        row_indices.update(gaps.rows[gaps.is_persistent.any(1)])
    return len(row_indices)


def list_volume_warnings(context: RunContext, settings: Settings, is_cleaned: bool) -> list[str]:
    """Return the warnings about outlier volumes, concatenated runs and, if `is_cleaned`, removed baseline shifts."""
    volume_selection = context.volume_selection

    def format_volumes(volume_indices: Array | Sequence[int]) -> str:
        """Return the steady-state `volume_indices` as a comma-separated list of indices in the file."""
        return ", ".join(map(str, volume_selection.to_file_indices(volume_indices)))

    messages = []
    if len(volume_selection.outliers):
        outliers = format_volumes(volume_selection.outliers[:MAX_LISTED_VOLUME_COUNT])
        messages.append(f"Blank or outlier volumes were left unchanged; censor them in your model: {outliers}.")
    if volume_selection.run_starts:
        run_starts = format_volumes(volume_selection.run_starts)
        remedy = "" if settings.run_starts else " If the image is a single run, give --run-starts 0."
        messages.append(
            f"Concatenated runs start at these volumes, and each was cleaned separately: {run_starts}.{remedy}"
        )
    if is_cleaned and volume_selection.baseline_shifts:
        shifts = format_volumes(volume_selection.baseline_shifts[:MAX_LISTED_VOLUME_COUNT])
        messages.append(
            f"Baseline shifts, as from a persistent change of head position, were removed at these volumes: {shifts}. "
            "If one is the start of a run that should retain its mean, give --run-starts."
        )
    return messages


def list_denoising_warnings(run: LoadedRun, denoise_result: DenoiseResult, settings: Settings) -> list[str]:
    """Return the warnings about the classification, the volumes, the filters and the reliability of the result."""
    context = run.context
    components = denoise_result.components
    is_cleaned = denoise_result.removal is not None

    messages = []
    if is_cleaned and not components.is_noise.any():
        messages.append("No component was classified as noise, so none was removed.")
    if set(components.reasons) <= {labelling.WEAK, *labelling.NOISE_REASONS}:
        messages.append("No component is distinguishable from noise as signal.")
    messages += list_volume_warnings(context, settings, is_cleaned)

    nyquist_hz = 0.5 / context.tr_s
    if settings.low_pass and settings.low_pass >= nyquist_hz:
        messages.append(
            f"The low-pass filter removed nothing: its cutoff of {settings.low_pass:g} Hz is not below the Nyquist "
            f"frequency of {nyquist_hz:.3g} Hz."
        )
    elif is_cleaned and settings.low_pass and context.regressors.task is not None:
        messages.append(
            f"--low-pass removes the task's response above {settings.low_pass:g} Hz despite --events, and makes the "
            "noise autocorrelated, which inflates a GLM's statistics. Omit --low-pass for a GLM."
        )
    if is_cleaned:
        degrees_of_freedom = count_residual_degrees_of_freedom(denoise_result, context)
        if degrees_of_freedom < LOW_DEGREES_OF_FREEDOM:
            messages.append(
                f"Only {degrees_of_freedom:.0f} degrees of freedom are left, so null correlations have a standard "
                f"deviation of about {degrees_of_freedom**-0.5:.2f}, or more with autocorrelation."
            )
    gap_voxel_count = count_voxels_with_gaps(denoise_result)
    if gap_voxel_count > MAX_GAP_FRACTION * len(context.layout.is_brain):
        element_name = "voxels" if run.reader.is_volumetric else "locations"
        messages.append(
            f"{gap_voxel_count:,} {element_name} have zero or extreme values for an interval of the run. "
            "Those intervals are unchanged."
        )
    if not context.is_tr_certain:
        messages.append(
            "The header's TR is exactly 1 s, which some tools write as a placeholder, so no component was removed for "
            "its high-frequency content. Give the TR to remove more noise."
        )
    if is_unrealigned(components):
        messages.append(
            "Rigid head motion explains much of the variance, so this run may not be realigned. Realign it first."
        )
    usable_count = context.is_usable.sum()
    if usable_count < LOW_VOLUME_COUNT:
        messages.append(f"With only {usable_count} volumes, the separation of noise from signal is unreliable.")
    if is_cleaned and settings.thermal:
        messages.append("Thermal denoising attenuates weak activation along with the noise.")
    return messages
