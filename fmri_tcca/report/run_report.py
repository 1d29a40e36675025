"""The HTML report on one run, and the data that it embeds for its JavaScript."""

from copy import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fmri_tcca.core import temporal_cca
from fmri_tcca.core.linalg import EPSILON, Array, apply_ramp, normalise_columns, sample_indices
from fmri_tcca.io.paths import get_stem
from fmri_tcca.io.results import filenames
from fmri_tcca.io.results.sidecar import Summary
from fmri_tcca.method import drift
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.classification.rules import RULES
from fmri_tcca.method.components import Components
from fmri_tcca.method.diagnostics import attribution, echo_amplitudes, quality
from fmri_tcca.method.diagnostics.attribution import Contribution
from fmri_tcca.method.diagnostics.connectivity import Connectome
from fmri_tcca.method.lags import find_cutoff_frequency
from fmri_tcca.method.removal import model
from fmri_tcca.report import methods_text, views
from fmri_tcca.report.explanation import explain_label, explain_spike
from fmri_tcca.report.glossary import METRICS, REASON_TITLES
from fmri_tcca.report.packing import downsample_columns, pack_array
from fmri_tcca.report.rendering import render_template
from fmri_tcca.report.report_data import ReportData
from fmri_tcca.report.statements import join_phrases

# These are about the sizes of the plots in pixels.
CARPET_ROW_COUNT = 100
MAX_COLUMN_COUNT = 800
SPECTRUM_POINT_COUNT = 250

CARPET_QUANTISATION_STEP = 0.25  # in standard deviations of the noise
TRACE_QUANTISATION_STEP = 1 / 60  # of a time course's or a spectrum's peak
CORRELATION_QUANTISATION_STEP = 0.01
MAX_CONDITION_COUNT = 8  # more cannot be distinguished in one plot
NULL_SAMPLE_COUNT = 39  # enough to estimate a 95th percentile
TITLE_DIRECTORY_COUNT = 3  # as in subject/session/func
STEP_TITLES = {
    attribution.COMPONENTS: "Noise components and spikes",
    model.SLICE_CCA: "Slice-specific noise, such as vessel pulsation",
    model.RETROICOR: "Recorded physiological noise (RETROICOR)",
}
RANKINGS = {  # by `Settings.method`, if it is not "temporal": the order of the components, and the metric to plot
    "spatial": ("the smoothness of their maps, which spatial CCA maximises", "smoothness"),
    "pca": ("their variance", "variance_share"),
    "pls": ("their covariance with a delayed copy", "autocorrelation"),
    "continuum": ("a combination of variance and autocorrelation", "autocorrelation"),
}
DEFAULT_RANKING = ("their autocorrelation", "autocorrelation")


def render_run_report(report_data: ReportData) -> str:
    """Return the self-contained HTML report on one run."""
    summary = report_data.summary
    output_names = report_data.names
    stem = output_names[0] if output_names else get_stem(Path(summary.input)).name
    element = methods_text.SURFACE_ELEMENT if report_data.geometry.positions is None else methods_text.VOXEL
    metric_descriptions = {
        column: (title, description.replace("voxel", element)) for column, (title, description) in METRICS.items()
    }
    ranking_description, ranking_column = RANKINGS.get(summary.settings.method, DEFAULT_RANKING)
    data = {
        "edits": replace(report_data.edits, label_file_checksums={}).to_json(),
        "automatic": summary.automatic_weights,
        "paths": [summary.input_path, *output_names] if output_names and summary.input_path else None,
        "labelFile": stem + filenames.SUFFIXES["labels"],
        "tr": summary.repetition_time,
        "first": len(summary.dummy_volumes),
        "last": summary.volumes - 1,
        "rankingMetric": ranking_column,
        "chance": estimate_null_autocorrelation(summary, report_data.components),
        "censorMm": summary.settings.censor,
        "echoTimesMs": [1000 * time_s for time_s in summary.echo_times],
        "reasonTitles": REASON_TITLES,
        "censored": summary.censored_volumes,
        "outliers": summary.outlier_volumes,
        "figures": metric_descriptions,
        "components": build_component_entries(report_data, element),
        "view": views.build_viewer_data(report_data),
        "connectome": report_data.connectome and build_connectome_plots(report_data.connectome),
        **build_run_plots(report_data),
        **build_component_plots(report_data.components, summary.repetition_time),
    }
    return render_template(
        "run.html",
        name=format_title(summary),
        summary=summary,
        data=data,
        methods=methods_text.write_methods([summary], element),
        element_name=element,
        contributions=list_contributions(report_data),
        max_displacement=find_max_displacement(report_data),
        ranking_description=ranking_description,
    )


def list_contributions(report_data: ReportData) -> list[tuple[str, Contribution]]:
    """Return the title and the contribution of each step. The other steps are named, or omitted if there are none."""
    summary = report_data.summary
    settings = summary.settings
    is_applied_by_step = {
        "detrending": not settings.keep_trend,
        "temporal filtering": settings.high_pass or settings.low_pass,
        "confound regression": "confounds" in summary.regressors,
        "global signal regression": settings.global_signal,
        "baseline shift correction": summary.step_volumes,
        "interpolation of censored volumes": summary.censored_volumes,
        "thermal denoising": settings.thermal,
    }
    other_title = join_phrases([step for step, is_applied in is_applied_by_step.items() if is_applied]).capitalize()
    titles = STEP_TITLES | {attribution.OTHER_STEPS: other_title}
    return [(titles[step], contribution) for step, contribution in report_data.contributions.items() if titles[step]]


def find_max_displacement(report_data: ReportData) -> tuple[float, int] | None:
    """Return the largest framewise displacement in mm and its volume in the file, or None if it is unknown."""
    displacement = report_data.displacement
    if displacement is None:
        return None
    return float(displacement.max()), len(report_data.summary.dummy_volumes) + int(displacement.argmax())


def estimate_null_autocorrelation(summary: Summary, components: Components) -> float:
    """Return the 95th percentile of the autocorrelation that temporal CCA finds in white noise of the same size."""
    component_count = len(components.weights) - len(summary.spike_volumes)
    null_autocorrelations = temporal_cca.sample_null_autocorrelations(
        max(component_count // len(summary.run_starts), 1),
        drift.build_trend_basis(len(components.time_courses)),
        summary.settings.lag,
        NULL_SAMPLE_COUNT,
    )
    return float(np.quantile(null_autocorrelations, 0.95))


def format_title(summary: Summary) -> str:
    """Return the input's file name, preceded by its parent directories unless a BIDS name identifies the subject."""
    if summary.input.startswith("sub-") or not summary.input_path:
        return summary.input
    directory_names = [name for name in PurePosixPath(summary.input_path).parent.parts if name != ".."]
    return "/".join([*directory_names[-TITLE_DIRECTORY_COUNT:], summary.input])


def round_values(values: Array) -> list[float]:
    """Round `values` to four significant digits."""
    return [float(f"{value:.4g}") for value in values]


def build_difference_trace(differences: Array) -> list[float]:
    """Downsample volume-to-volume `differences` for a line plot, repeating the first value for the first volume."""
    padded = np.r_[differences[0], differences]
    return round_values(downsample_columns(padded[None], 2 * MAX_COLUMN_COUNT)[0])


def build_carpet(series: Array) -> dict[str, Any]:
    """Return the packed carpet plot of `series`, which has shape (voxel_count, volume_count).

    Each row pools several voxels, so that global changes are visible above the noise.
    """
    row_starts = sample_indices(len(series), CARPET_ROW_COUNT)
    pooled_noise_std = np.sqrt(len(series) / len(row_starts))
    carpet = np.add.reduceat(series, row_starts) / pooled_noise_std
    return pack_array(downsample_columns(carpet, MAX_COLUMN_COUNT), CARPET_QUANTISATION_STEP)


def build_run_plots(report_data: ReportData) -> dict[str, Any]:
    """Return the data for the carpet, DVARS, framewise displacement and task plots."""
    series_by_title = {"Before": report_data.before}
    if report_data.summary.cleaned:
        series_by_title |= {"After": report_data.after, "Removed": report_data.before - report_data.after}
    conditions: Array = np.empty((0, 0))
    if (task := report_data.task) is not None:
        conditions = downsample_columns(task.T[:MAX_CONDITION_COUNT] / (abs(task).max() + EPSILON), MAX_COLUMN_COUNT)
    displacement = report_data.displacement
    return {
        "carpets": {title: build_carpet(series) for title, series in series_by_title.items()},
        "dvars": {
            title: build_difference_trace(quality.compute_dvars(series))
            for title, series in series_by_title.items()
            if title != "Removed"
        },
        "motion": None if displacement is None else build_difference_trace(displacement[1:]),
        "censorDvars": build_dvars_criterion(report_data.summary),
        "task": [np.round(condition, 2).tolist() for condition in conditions],
    }


def build_dvars_criterion(summary: Summary) -> dict[str, Any] | None:
    """Return the standardised DVARS by which volumes were censored, with its threshold, or None if none was."""
    if "dvars" not in summary.regressors:
        return None
    values = np.array(summary.regressors["dvars"], float)[len(summary.dummy_volumes) + 1 :, 0]
    return {"values": build_difference_trace(values), "threshold": summary.settings.censor_dvars}


def build_component_plots(components: Components, tr_s: float) -> dict[str, Any]:
    """Return the components' time courses and amplitude spectra, each relative to its peak.

    "peaks" has the time courses' peaks in standard deviations, and "fastHz" the start of the high-frequency band.
    """
    centred = components.time_courses - components.time_courses.mean(0)
    time_courses = normalise_columns(centred).T * np.sqrt(len(centred))
    peaks = abs(time_courses).max(1, keepdims=True) + EPSILON
    spectra = downsample_columns(abs(np.fft.rfft(time_courses, axis=1)), SPECTRUM_POINT_COUNT)
    return {
        "courses": pack_array(downsample_columns(time_courses / peaks, MAX_COLUMN_COUNT), TRACE_QUANTISATION_STEP),
        "peaks": round_values(peaks[:, 0]),
        "spectra": pack_array(spectra / (spectra.max(1, keepdims=True) + EPSILON), TRACE_QUANTISATION_STEP),
        "fastHz": find_cutoff_frequency(tr_s),
    }


def build_connectome_plots(connectome: Connectome) -> dict[str, Any]:
    """Return the correlation matrices before and after denoising, with the names and the validity of the parcels."""
    return {
        "names": connectome.parcels.names,
        "isCovered": np.isfinite(connectome.correlations.diagonal()).tolist(),
        "before": pack_array(connectome.input_correlations, CORRELATION_QUANTISATION_STEP),
        "after": pack_array(connectome.correlations, CORRELATION_QUANTISATION_STEP),
    }


def compute_label_uncertainty(components: Components) -> Array:
    """Return the uncertainty of each component's label, from 0 to 1.

    It is high for noise that is only partly removed, resembles a network or correlates with the task, and for signal
    that nearly meets a primary criterion.
    """
    zeros = np.zeros(len(components.weights))
    metrics = {column: np.nan_to_num(components.metrics.get(column, zeros)) for column in METRICS}
    proximities = []
    for rule in RULES:
        criterion = rule.primary_criterion
        lower_threshold = criterion.ramp[0]
        proximities.append(apply_ramp(metrics[criterion.metric.column], (lower_threshold / 2, lower_threshold)))
    signal_uncertainty = 0.8 * np.max(proximities, axis=0) * apply_ramp(metrics["strength"], (0.8, 1.5))

    network_similarity = (
        apply_ramp(metrics["skewness"], (1, 3))
        * apply_ramp(metrics["fast_share"], (0.5, 0.2))
        * apply_ramp(metrics["scalp_ratio"], (2, 0.5))
    )
    weight_ambiguity = 4 * components.weights * (1 - components.weights) * apply_ramp(metrics["strength"], (0.5, 2))
    task_similarity = apply_ramp(metrics["task_fit"], (0.05, 0.3))
    noise_uncertainty = np.max([weight_ambiguity, network_similarity, task_similarity], axis=0)
    return np.asarray(np.where(components.is_noise, noise_uncertainty, signal_uncertainty))


def build_component_entries(report_data: ReportData, element: str) -> list[dict[str, Any]]:
    """Return the embedded data of every component, with the uncertainty of its label. `element` names a voxel."""
    return [
        build_component_entry(report_data, index, element) | {"doubt": round(float(uncertainty), 2)}
        for index, uncertainty in enumerate(compute_label_uncertainty(report_data.components))
    ]


def build_component_entry(report_data: ReportData, index: int, element: str) -> dict[str, Any]:
    """Return the number, reason, explanation and finite metrics of the component at `index`."""
    summary = report_data.summary
    components = report_data.components
    metrics = {
        column: float(values[index])
        for column, values in components.metrics.items()
        if column in METRICS and np.isfinite(values[index])
    }
    automatic_reason = summary.automatic_reasons[index]
    if automatic_reason == labelling.SPIKE:
        explanation = explain_spike(len(summary.dummy_volumes) + int(abs(components.time_courses[:, index]).argmax()))
    else:
        explanation = explain_label(metrics, automatic_reason, summary.automatic_weights[index], summary.unmixed)
    echo_columns = map(echo_amplitudes.get_column_name, range(len(summary.echo_times)))
    amplitudes = np.array(
        [components.metrics[column][index] for column in echo_columns if column in components.metrics]
    )
    return {
        "number": index + 1,
        "reason": components.reasons[index],
        "isClassRetained": automatic_reason in labelling.NOISE_REASONS and not summary.automatic_weights[index],
        "explanation": explanation.sentence.replace("voxel", element),
        "thresholds": [threshold._asdict() for threshold in explanation.thresholds],
        "echoAmplitudes": round_values(amplitudes[np.isfinite(amplitudes)]),
        "figures": {column: round(value, 4) for column, value in metrics.items()},
    }
