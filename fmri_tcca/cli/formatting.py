"""Terminal output of the commands: the progress bar and the summaries."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
lazy from tqdm import tqdm

from fmri_tcca.errors import format_count
from fmri_tcca.io.paths import get_stem
from fmri_tcca.parameters import ProgressCallback
lazy from fmri_tcca.evaluation.audit import AuditResult
lazy from fmri_tcca.io.results.sidecar import RunSummary, Summary
lazy from fmri_tcca.workflow.analyses import Regression
lazy from fmri_tcca.workflow.result import Result

TITLE_WIDTH = 18  # characters in the first column of a summary
SIGNIFICANCE_LEVEL = 0.05  # for the autocorrelation of a component
LISTED_ARTEFACT_COUNT = 3  # The audit summary names the artefacts with the lowest removed fractions.

# The start and the width of each stage, as fractions of the progress bar.
PROGRESS_INTERVALS = {"reading": (0, 0.45), "fitting": (0.45, 0.2), "writing": (0.65, 0.35)}

# The keys are those of `AuditResult.survival`.
SIGNAL_DESCRIPTIONS = {
    "focal": "weak focal activation",
    "network": "distributed networks (minimum of three)",
    "mixed": "a network with activation and deactivation",
    "slow": "a long-block task response",
    "whole-brain": "a whole-brain response (such as a breath-hold)",
    "fine": "a fine-scale sensory map",
    "monotonic": "a monotonic response (such as a drug effect)",
    "task": "the measured effect of the run's task",
}


@contextmanager
def show_progress(quiet: bool) -> Iterator[ProgressCallback | None]:
    """Yield a callback that updates a progress bar, which appears after one second.

    Yield None if `quiet` is set or stderr is not a terminal.
    """
    if quiet or not sys.stderr.isatty():
        yield None
        return
    bar_format = "{desc} {percentage:3.0f}% |{bar:30}| {elapsed}"
    with tqdm(total=1, delay=1, leave=False, miniters=0, bar_format=bar_format) as progress_bar:

        def update_progress(stage_name: str, completed_fraction: float) -> None:
            """Move the bar to `completed_fraction` of the interval of `stage_name`."""
            start, width = PROGRESS_INTERVALS[stage_name]
            position = start + width * completed_fraction
            progress_bar.set_description_str(stage_name, refresh=False)
            progress_bar.update(position - progress_bar.n)

        yield update_progress


def print_lines(lines: Iterable[str], quiet: bool) -> None:
    """Print `lines` unless `quiet` is set, escaping any character that stdout cannot encode."""
    if quiet:
        return
    encoding = sys.stdout.encoding or "utf-8"
    encoded_text = "\n".join(lines).encode(encoding, "backslashreplace")
    click.echo(encoded_text.decode(encoding))


def format_row(title: str, text: str, colour: str | None = None) -> str:
    """Return one line of a summary: `title` in bold, padded to `TITLE_WIDTH`, followed by `text`."""
    return click.style(title.ljust(TITLE_WIDTH), fg=colour, bold=True) + text


def format_written_files(paths: Iterable[Path]) -> str:
    """Return the summary line that lists the output `paths`.

    The first path is shown in full. A path with the same stem is abbreviated to its suffix, and any other path to its
    directory.
    """
    first_path, *other_paths = paths
    stem_name = get_stem(first_path).name.removesuffix(".json")
    abbreviations = []
    for path in other_paths:
        has_same_stem = path.parent == first_path.parent and path.name.startswith(stem_name)
        abbreviations.append(f"*{path.name.removeprefix(stem_name)}" if has_same_stem else f"{path.parent}{os.sep}")
    unique_abbreviations = dict.fromkeys(abbreviations)
    return format_row("Output", f"{first_path}, and {', '.join(unique_abbreviations)}")


def format_input(summary: RunSummary) -> list[str]:
    """Return the summary lines for the size and TR of the input, and for any data excluded from the fit."""
    tr_source = summary.repetition_time_from
    if tr_source != "--tr":
        tr_source = f"the {tr_source}"
    size_text = f"{format_count(summary.voxels_fitted, 'voxel')}, {summary.volumes} volumes"
    tr_text = f"TR {summary.repetition_time:g} s from {tr_source}"
    lines = [format_row("Input", f"{summary.input}: {size_text}, {tr_text}")]

    exclusions = []
    if summary.dummy_volumes:
        exclusions.append(format_count(len(summary.dummy_volumes), "dummy volume"))
    if summary.voxels_left_out:
        exclusions.append(format_count(summary.voxels_left_out, "non-finite or constant voxel"))
    if exclusions:
        hint = "; --dummy-scans overrides the volume count" if summary.dummy_volumes else ""
        lines.append(format_row("Excluded from fit", f"{' and '.join(exclusions)}, left unchanged{hint}"))
    return lines


def format_noise_components(summary: Summary) -> str:
    """Return the number of noise components, in total and for each artefact class."""
    total_text = f"{len(summary.noise_components)} of {summary.components} components"
    if not summary.artefacts:
        return total_text
    class_counts = ", ".join(f"{count} {artefact_class}" for artefact_class, count in summary.artefacts.items())
    return f"{total_text} ({class_counts})"


def format_removal(summary: Summary) -> list[str]:
    """Return the summary lines for the components, variance and degrees of freedom that denoising removed."""
    removed_text = format_noise_components(summary)
    if not summary.settings.keep_trend:
        removed_text += " and the trend"
    lines = [
        format_row("Noise removed", removed_text),
        format_row("Variance removed", f"{summary.variance_removed:.0%} in the average voxel"),
        format_row("DOF removed", f"{summary.degrees_of_freedom_removed:.1f} degrees of freedom in the average voxel"),
    ]
    if local_noise := summary.local_noise:
        slices_text = format_count(local_noise["Slices"], f"{local_noise['Orientation']} slice")
        lines.insert(
            1, format_row("Local noise", f"{format_count(local_noise['Components'], 'component')} in {slices_text}")
        )
    if physiological_noise := summary.physiological_noise:
        timing_text = "with" if physiological_noise["SliceTiming"] else "without"
        recordings_text = f"{' and '.join(physiological_noise['Recordings'])} phase, {timing_text} slice times"
        lines.insert(-2, format_row("RETROICOR", recordings_text))
    if summary.parcels:
        lines.append(format_row("Parcels", f"{len(summary.parcels['Names'])} from {summary.parcels['Atlas']}"))
    if summary.censored_volumes or summary.settings.low_pass:
        censored_text = format_count(len(summary.censored_volumes), "volume")
        remaining_text = f"{summary.degrees_of_freedom_left:.0f} degrees of freedom, with {censored_text} censored"
        lines.append(format_row("DOF remaining", remaining_text))
    return lines


def format_decomposition(result: Result) -> str:
    """Return the summary line that counts the significantly autocorrelated components and the noise components."""
    p_values = result.classified_components.metrics["p_value"]
    significant_count = (p_values < SIGNIFICANCE_LEVEL).sum()
    significant_text = f"{significant_count} with significant autocorrelation (p < {SIGNIFICANCE_LEVEL})"
    noise_text = f"{format_noise_components(result.summary)} classified as noise"
    return format_row("Components", f"{significant_text}; {noise_text}")


def format_result(result: Result) -> list[str]:
    """Return the lines of the terminal summary of `denoise`, `decompose` or `apply`."""
    summary = result.summary
    lines = format_input(summary)
    if summary.echo_times:
        echo_times_text = ", ".join(f"{time_s:g}" for time_s in summary.echo_times)
        lines.append(format_row("Echo times", f"{echo_times_text} s"))
    if summary.cleaned:
        lines += format_removal(summary)
    else:
        lines.append(format_decomposition(result))
    # Only the first path is shown in full, so the cleaned image is sorted first and the sidecar second.
    file_keys = sorted(result.files, key=lambda file_key: (file_key != "cleaned", file_key != "sidecar"))
    lines.append(format_written_files(result.files[file_key] for file_key in file_keys))
    lines += [format_row("Warning", warning, "yellow") for warning in summary.warnings]
    return lines


def format_regressors(
    output_path: Path, censor_file: Path | None, regressor_count: int, censored_count: int
) -> list[str]:
    """Return the lines of the terminal summary of `regressors`."""
    hint = "" if regressor_count else "; omit this file from the model"
    lines = [format_row("Output", f"{output_path}: {format_count(regressor_count, 'regressor')}{hint}")]
    if censor_file:
        lines.append(format_row("Output", f"{censor_file}: {format_count(censored_count, 'volume')} to censor"))
    return lines


def format_regression(regression: Regression) -> list[str]:
    """Return the lines of the terminal summary of `regress`."""
    summary = regression.summary
    has_distinct_alphas = len(set(summary.alpha)) > 1
    alphas = summary.alpha if has_distinct_alphas else summary.alpha[:1]
    alpha_text = ", ".join(f"{alpha:.2g}" for alpha in alphas)
    latent_text = format_count(len(summary.alpha), "latent variable")
    score_text = f"r = {summary.held_out_correlation:.2f}, R² = {summary.held_out_r_squared:.2f}"
    return [
        *format_input(summary),
        format_row("Model", f"{summary.method}, {latent_text}, alpha {alpha_text}"),
        format_row("Cross-validation", f"{score_text} on held-out blocks of volumes"),
        format_written_files(reversed(regression.files.values())),
    ]


def format_artefact_removal(removed_fractions: dict[str, float]) -> str:
    """Return the audit line with the mean and the lowest of `removed_fractions`, which is keyed by artefact type."""
    mean_fraction = sum(removed_fractions.values()) / len(removed_fractions)
    lowest_names = sorted(removed_fractions, key=removed_fractions.__getitem__)[:LISTED_ARTEFACT_COUNT]
    lowest_text = ", ".join(f"{name} {removed_fractions[name]:.0%}" for name in lowest_names)
    mean_text = f"{mean_fraction:4.0%} on average over {len(removed_fractions)} artefact types"
    return format_row("Artefact removed", f"{mean_text} (lowest: {lowest_text})")


def format_audit(audit_result: AuditResult) -> list[str]:
    """Return the lines of the terminal summary of `audit`."""
    lines = [
        format_row("Signal retained", f"{retained_fraction:4.0%} of {SIGNAL_DESCRIPTIONS[signal_name]}")
        for signal_name, retained_fraction in audit_result.survival.items()
    ]
    if audit_result.removed:
        lines.append(format_artefact_removal(audit_result.removed))

    sensitivity_gain = audit_result.sensitivity_gain
    direction = "longer" if sensitivity_gain >= 1 else "shorter"
    equivalent_text = f"equivalent to a scan {abs(sensitivity_gain - 1):.0%} {direction}"
    lines.append(format_row("Sensitivity gain", f"{sensitivity_gain:.2f}, {equivalent_text}"))

    rates_text = f"{audit_result.false_positives_before:.1%} before, {audit_result.false_positives_after:.1%} after"
    test_text = " for correlations within the passband" if audit_result.analysis == "connectivity" else ""
    lines.append(format_row("False positives", f"{rates_text} denoising, at p < 0.01{test_text}"))

    if audit_result.concerns:
        lines.append(format_row("Audit result", " ".join(["FAILED.", *audit_result.concerns]), "red"))
    else:
        lines.append(format_row("Audit result", "Passed: no adverse effect detected.", "green"))
    return lines
