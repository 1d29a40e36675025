"""Disable each step of the method in turn, score the remaining steps, and print a Markdown table.

It scores the files given, or else simulated runs. The first columns are the fractions removed of the variance of the
files' own noise; cardiac and respiratory noise require a BIDS physiological recording and `SliceTiming`. The other
columns are from the audit. An `events.tsv` in a file's directory is used to score the real task.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from copy import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from runs import build_noise_scorer, load_scored_run, simulate_runs

from fmri_tcca import parallel
from fmri_tcca.evaluation import audit
from fmri_tcca.evaluation.injection import InjectionExperiment, make_denoiser
from fmri_tcca.evaluation.real_noise import NOISE_NAMES
from fmri_tcca.evaluation.strength import DEFAULT_ARTEFACT_VARIANCE
from fmri_tcca.method.classification.rules import ECHO_TIME_RULE, RULES
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.parameters import Settings

MIN_REPORTED_DECREASE = 0.015  # in the fraction removed of one artefact class
AUDIT_HEADINGS = ("Removed", "Most affected class", "Retained, mean", "Retained, minimum", "Sensitivity gain")
BASELINE_STEP = "Nothing"
TUNING_OVERRIDES = {  # one row each: the name of the disabled step, and the fields of `Tuning` that disable it
    BASELINE_STEP: {},
    "Spike repair": {"spike_thresholds": None},
    **{rule.name: {"disabled_rules": (rule.name,)} for rule in RULES if rule is not ECHO_TIME_RULE},
    "Thermal discount": {"thermal_discount": 0},
    "Crosstalk correction of noise time courses": {"signal_crosstalk": 0},
    "Crosstalk correction of signal time courses": {"noise_crosstalk": 0, "broad_map_crosstalk": 0},
    "Retained components as covariates": {"network_variance": 0},
    "Weighting by the BOLD spectrum": {"bold_variance": 0},
    "Exclusion of the drift band": {"slow_variance": 0},
    "Attenuation of the drift band": {"drift_band_weight": 1},
    "Shrinkage in patches": {"use_shrinkage": False},
    "CCA within slices": {"slice_component_count": 0},
    "Autocorrelation test within slices": {"slice_high_frequency": (-1, 0)},
    "Continuity test within slices": {"slice_continuity": (100, 99)},
    "Attenuation of the BOLD band within slices": {"slice_whiteness": (-1, 0)},
    "Shrinkage within slices": {"slice_shrinkage_power": 0},
}

# Pairs of a run and its noise scorer. The forked workers inherit them, so each run is loaded once and never pickled.
loaded_runs = []


class RunScore(NamedTuple):
    real_noise: dict[str, float]  # the fraction of the variance that is removed, by noise name
    audit_result: audit.AuditResult | None


def score_run(run_index, tuning, arguments):
    """Denoise `loaded_runs[run_index]` with `tuning`, and return its `RunScore`."""
    run, noise_scorer = loaded_runs[run_index]
    denoiser = make_denoiser(Settings(), tuning)
    with parallel.limit_threads(1):
        removal = denoiser(run.series.copy(order="K"), run.context.copy_writable())
        real_noise = noise_scorer.measure_removal(removal) if noise_scorer else {}
        if arguments.audit == "none":
            return RunScore(real_noise, None)
        experiment = InjectionExperiment(
            run.series, run.context, run.voxel_sizes_mm, denoiser, arguments.seed, baseline_removal=removal
        )
        result = audit.run_audit(experiment, arguments.audit == "brief", arguments.artefact_variance)
        if run.task is not None:
            result.survival["task"] = audit.measure_task_retention(experiment, run.task)
    return RunScore(real_noise, result)


def average_by_name(fractions_by_run):
    """Return the mean of each key of the dictionaries `fractions_by_run`, over those that have the key."""
    names = dict.fromkeys(name for fractions in fractions_by_run for name in fractions)
    return {name: np.mean([fractions[name] for fractions in fractions_by_run if name in fractions]) for name in names}


def format_noise_cells(scores):
    """Return the cells under `NOISE_NAMES` for the `scores` of all runs."""
    removed = average_by_name([score.real_noise for score in scores])
    return [f"{removed[name]:.3f}" if name in removed else "" for name in NOISE_NAMES]


def format_removal_cells(removed, baseline_removed):
    """Return the mean of `removed`, and the artefact class whose fraction is furthest below `baseline_removed`."""
    if not removed:
        return ["", ""]
    worst_class = min(removed, key=lambda name: removed[name] - baseline_removed[name])
    decrease_text = ""
    if baseline_removed[worst_class] - removed[worst_class] > MIN_REPORTED_DECREASE:
        decrease_text = f"{worst_class}, {baseline_removed[worst_class]:.2f} to {removed[worst_class]:.2f}"
    return [f"{np.mean(list(removed.values())):.3f}", decrease_text]


def format_audit_cells(scores, baseline_scores):
    """Return the cells under `AUDIT_HEADINGS` for the `scores` of all runs."""
    results = [score.audit_result for score in scores]
    removal_cells = format_removal_cells(
        average_by_name([result.removed for result in results]),
        average_by_name([score.audit_result.removed for score in baseline_scores]),
    )
    retained = [fraction for result in results for fraction in result.survival.values()]
    mean_gain = np.exp(np.mean([np.log(result.sensitivity_gain) for result in results]))
    return [*removal_cells, f"{np.mean(retained):.3f}", f"{min(retained):.2f}", f"{mean_gain:.3f}"]


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def select_steps(parser, substrings):
    """Return the baseline and the step names that contain any of `substrings`, ignoring case."""
    step_names = {BASELINE_STEP}
    for substring in substrings:
        matches = [name for name in TUNING_OVERRIDES if substring.lower() in name.lower()]
        if not matches:
            parser.error(f"--steps: no step contains {substring!r}. The steps are: {'; '.join(TUNING_OVERRIDES)}.")
        step_names.update(matches)
    return [name for name in TUNING_OVERRIDES if name in step_names]


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--steps", nargs="+", default=[""], metavar="TEXT", help="only steps whose name contains TEXT")
    parser.add_argument(
        "--audit", choices=("none", "brief", "full"), default="brief", help="1, 4 or 16 fits for each step and run"
    )
    parser.add_argument("--artefact-variance", type=float, default=DEFAULT_ARTEFACT_VARIANCE, help="as in `audit`")
    parser.add_argument("--seed", type=int, default=0, help="as in `audit`")
    parser.add_argument("--jobs", type=int, default=2, help="number of processes")
    return parser


def main():
    parser = build_parser()
    arguments = parser.parse_args()
    has_audit = arguments.audit != "none"
    if not arguments.files and not has_audit:
        parser.error("--audit none requires at least one file.")
    tunings = {name: replace(TUNING, **TUNING_OVERRIDES[name]) for name in select_steps(parser, arguments.steps)}
    with parallel.limit_threads(1):
        for path in arguments.files:
            run = load_scored_run(path)
            loaded_runs.append((run, build_noise_scorer(run, path)))
        if not arguments.files:
            loaded_runs.extend((run, None) for run in simulate_runs())

    headings = ["Disabled", *(name.capitalize() for name in NOISE_NAMES), *(AUDIT_HEADINGS if has_audit else ())]
    print_row(headings)
    print_row(["---"] * len(headings))
    tasks = [(run_index, tuning, arguments) for tuning in tunings.values() for run_index in range(len(loaded_runs))]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as executor:
        all_scores = executor.map(score_run, *zip(*tasks))
        baseline_scores = None
        for step_name in tunings:
            scores = list(islice(all_scores, len(loaded_runs)))
            baseline_scores = baseline_scores or scores
            audit_cells = format_audit_cells(scores, baseline_scores) if has_audit else []
            print_row([step_name, *format_noise_cells(scores), *audit_cells])


if __name__ == "__main__":
    main()
