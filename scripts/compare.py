"""Audit fmri-tcca and its peers on the files given, or else on simulated runs, and print Markdown tables.

A `motion.par` and an `events.tsv` in a file's directory are used. The events only score the real task: no method
receives them. `--pair A B` prints how well each of two runs of one participant and task predicts the other.
`--real-noise` prints the fractions of each file's own noise that are removed.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from peers import PEERS
from runs import build_noise_scorer, load_scored_run, simulate_runs

from fmri_tcca import parallel
from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import normalise_columns, project_out
from fmri_tcca.evaluation import audit, glm
from fmri_tcca.evaluation.injection import InjectionExperiment, make_denoiser
from fmri_tcca.evaluation.real_noise import NOISE_NAMES
from fmri_tcca.method import drift
from fmri_tcca.method.removal.dense import ThermalNoise
from fmri_tcca.method.removal.model import Removal, RunRemoval
from fmri_tcca.parameters import Settings

TCCA_SETTINGS = {"fmri-tcca": Settings(), "fmri-tcca --thermal": Settings(thermal=True)}
SIGNAL_NAMES = ("focal", "network", "mixed", "slow", "whole-brain", "fine", "monotonic", "task")
ARTEFACT_VARIANCE = 0.25  # of the run's variance: strong artefacts. `ablate.py` measures real noise and weak ones.
ACTIVE_VOXEL_COUNT = 3000
NOMINAL_FALSE_POSITIVE_RATE = 0.01


def select_denoiser(method, run):
    """Return a function that maps a (voxel_count, volume_count) series and its context to a `Removal`."""
    if method in TCCA_SETTINGS:
        return make_denoiser(TCCA_SETTINGS[method])

    def run_peer(series, context):
        removed = (series - PEERS[method](series, context, run.motion)).astype(np.float32)
        removed -= removed.mean(1, keepdims=True)
        dense_term = ThermalNoise(removed, np.ones(len(removed), np.float32))  # a peer's removal has no low-rank form
        return Removal([RunRemoval(removed[:, :0], removed.T[:, :0], 0, [dense_term])])

    return run_peer


def score_method(run, method, seed):
    """Return the audit's metrics, by name, for `method` on `run`."""
    experiment = InjectionExperiment(run.series, run.context, run.voxel_sizes_mm, select_denoiser(method, run), seed)
    result = audit.run_audit(experiment, artefact_variance=ARTEFACT_VARIANCE)
    baseline_rate = max(result.false_positives_before, NOMINAL_FALSE_POSITIVE_RATE)
    metrics = {
        "removed": np.mean(list(result.removed.values())),
        "sensitivity_gain": result.sensitivity_gain,
        "false_positive_ratio": result.false_positives_after / baseline_rate,
        **result.survival,
    }
    if run.task is not None:
        metrics["task"] = audit.measure_task_retention(experiment, run.task)
    return metrics


def format_row(name, audits):
    """Return a row with the mean and range of removal and sensitivity gain, and the worst value of other metrics."""

    def get_values(metric):
        return [metrics[metric] for metrics in audits if metric in metrics] or [np.nan]

    def format_range(metric):
        values = get_values(metric)
        return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"

    cells = [
        format_range("removed"),
        *(f"{min(get_values(signal_name)):.2f}" for signal_name in SIGNAL_NAMES),
        format_range("sensitivity_gain"),
        f"{max(get_values('false_positive_ratio')):.2f}",
    ]
    return f"| {name} | {' | '.join(cells).replace('nan', '')} |"


def print_table(title, audits_by_name):
    print(f"\n| {title} | Removed | {' | '.join(SIGNAL_NAMES)} | Sensitivity gain | False-positive ratio |")
    print("|---" * (len(SIGNAL_NAMES) + 4) + "|")
    print("\n".join(format_row(name, audits) for name, audits in audits_by_name.items() if audits), flush=True)


def denoise_rows(run, rows, method):
    """Return the series of the voxels `rows` after `method`, shape (row_count, volume_count)."""
    if method == "None":
        return run.series[rows]
    removal = select_denoiser(method, run)(run.series.copy(order="F"), run.context)
    return run.series[rows] - removal.get_voxel_series(rows)


def measure_prediction(training_run, test_run, method):
    """Return the mean correlation of `test_run` with the task response that `training_run` predicts for it.

    The mean is over the voxels with the highest t values in `training_run`.
    """
    training_layout = training_run.context.layout
    zero_offset = np.zeros((1, 3), int)
    test_rows = spatial.find_offset_rows(test_run.context.layout.positions, training_layout.positions, zero_offset)[
        :, 0
    ]
    training_rows = np.flatnonzero((test_rows >= 0) & training_layout.is_brain)
    training_series = denoise_rows(training_run, training_rows, method)
    test_series = denoise_rows(test_run, test_rows[training_rows], method)

    training_design = training_run.task.sum(1, keepdims=True)
    effects, t_values = glm.fit_glm(training_series, training_design, training_run.context.tr_s)
    active_rows = np.argsort(-t_values[:, 0])[:ACTIVE_VOXEL_COUNT]
    drift_basis = drift.build_cosine_basis(len(test_run.task), test_run.context.tr_s, drift.SLOW_CUTOFF_S)
    predicted = project_out(test_run.task.sum(1, keepdims=True), drift_basis) * effects[active_rows, 0]
    observed = project_out(test_series[active_rows].T.astype(float), drift_basis)
    return np.mean((normalise_columns(predicted) * normalise_columns(observed)).sum(0))


def print_predictions(paths, methods):
    first_run, second_run = map(load_scored_run, paths)
    print("| Denoising | First predicts second, r | Second predicts first, r |\n|---|---|---|")
    for method in ("None", *methods):
        forward = measure_prediction(first_run, second_run, method)
        backward = measure_prediction(second_run, first_run, method)
        print(f"| {method} | {forward:.3f} | {backward:.3f} |")


def print_real_noise(paths, methods):
    print(
        f"| Run | Method | {' | '.join(map(str.capitalize, NOISE_NAMES))} |\n" + "|---" * (len(NOISE_NAMES) + 2) + "|"
    )
    for path in paths:
        run = load_scored_run(path)
        scorer = build_noise_scorer(run, path)
        for method in list_applicable_methods(methods, run):
            removal = select_denoiser(method, run)(run.series.copy(order="F"), run.context.copy_writable())
            fractions = scorer.measure_removal(removal)
            cells = [f"{fractions[name]:.2f}" if name in fractions else "" for name in NOISE_NAMES]
            print(f"| {run.name} | {method} | {' | '.join(cells)} |", flush=True)


def list_applicable_methods(methods, run):
    """Return `methods`, without motion regression if `run` has no motion parameters."""
    return [method for method in methods if method != "24 motion regressors" or run.motion is not None]


def print_audits(runs, methods, seed_count):
    audits_by_method = {method: [] for method in methods}
    audits_by_run = {}
    for run in runs:
        for method in list_applicable_methods(methods, run):
            with parallel.limit_threads(None):
                audits = [score_method(run, method, seed) for seed in range(seed_count)]
            audits_by_method[method] += audits
            audits_by_run[f"{run.name}, {method}"] = audits
    print_table("Method", audits_by_method)
    print_table("Run and method", audits_by_run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="number of injections in each run")
    parser.add_argument("--methods", nargs="+", default=["fmri-tcca", *PEERS], choices=[*TCCA_SETTINGS, *PEERS])
    parser.add_argument("--pair", nargs=2, type=Path)
    parser.add_argument("--real-noise", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.pair:
        print_predictions(arguments.pair, arguments.methods)
    elif arguments.real_noise:
        print_real_noise(arguments.files, arguments.methods)
    else:
        runs = map(load_scored_run, arguments.files) if arguments.files else simulate_runs()
        print_audits(runs, arguments.methods, arguments.seeds)


if __name__ == "__main__":
    main()
