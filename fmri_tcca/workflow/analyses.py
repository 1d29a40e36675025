"""The commands that analyse a run without writing a cleaned image: `regress` and `audit`."""

from copy import replace
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.evaluation.audit import AuditResult, run_audit
from fmri_tcca.evaluation.strength import ARTEFACT_VARIANCE_BOUNDS
from fmri_tcca.io.images import builders
from fmri_tcca.io.paths import filter_paths, get_stem
from fmri_tcca.io.results import filenames
from fmri_tcca.io.results.sidecar import RegressionSummary, format_json
from fmri_tcca.io.tables.delimited import format_table
from fmri_tcca.io.tables.target import read_target
from fmri_tcca.method.diagnostics import prediction
from fmri_tcca.options import require_range
from fmri_tcca.parameters import ExecutionOptions, Inputs, RegressionSettings, Settings, TableLike
from fmri_tcca.workflow.auditing import build_experiment
from fmri_tcca.workflow.job import open_run
from fmri_tcca.workflow.limits import can_fit_concurrently
from fmri_tcca.workflow.summarising import round_metric, summarise_run
from fmri_tcca.workflow.validation import validate_inputs

AUDIT_COPY_COUNT = 3  # the number of copies of the series that `audit` holds at one time


@dataclass(frozen=True)
class Regression:
    """The result of `regress`. Its series have shape (volume_count,), with NaN at the excluded volumes."""

    map: Any  # a nibabel image of the regression weights
    target: Array
    prediction: Array  # cross-validated: each block of volumes is predicted by a model fitted without it
    summary: RegressionSummary
    files: dict[str, Path]  # the paths that were written, by file type

    @property
    def sidecar(self) -> dict[str, Any]:
        """The content of the JSON sidecar."""
        return self.summary.to_json()


@dataclass(frozen=True)
class AuditedRun:
    """The result of `audit`."""

    input: str  # the file name of the image
    seed: int
    metrics: AuditResult

    def to_json(self) -> dict[str, Any]:
        """Return the input name, the seed and the metrics as one JSON object."""
        return {"input": self.input, "seed": self.seed, **asdict(self.metrics)}


def regress(
    inputs: Inputs,
    target: TableLike,
    column: str | None,
    stem: Path | None,
    regression_settings: RegressionSettings,
    settings: Settings,
    options: ExecutionOptions,
) -> Regression:
    """Predict `column` of the table `target` from the voxel series of a run.

    The weight map, the prediction table and the sidecar are written to `stem`, unless that is None.
    """
    run_inputs = validate_inputs(inputs, settings)
    target_paths = filter_paths(target)
    volume_count = run_inputs.reader.volume_count
    target_series = read_target(target, column, settings.motion_format, run_inputs.timing, volume_count)
    files: dict[str, Path] = {}
    if stem:
        map_extension = filenames.get_extensions(run_inputs.reader).maps
        files = filenames.get_output_paths(get_stem(stem), map_extension, ["map", "prediction", "sidecar"])

    with open_run("regress", run_inputs, settings, options, files, target_paths) as (run, series, writer):
        volume_selection = run.context.volume_selection
        steady_state_target = target_series[volume_selection.steady_state_slice]
        fit = prediction.predict_target(series, run.context, steady_state_target, regression_settings)
        table = volume_selection.pad_dummy_volumes(np.c_[fit.target, fit.held_out, fit.fitted], np.nan)
        weight_map = builders.build_single_map_image(run.reader, run.voxel_indices, fit.weights)
        file_names = {file_type: path.name for file_type, path in files.items()}
        run_summary = replace(summarise_run("regress", run), files=file_names)
        summary = RegressionSummary(
            **vars(run_summary),
            target=target_paths[0].name if target_paths else "the target",
            column=column,
            method=regression_settings.method,
            alpha=[round_metric(alpha) for alpha in fit.alphas],
            held_out_correlation=round_metric(fit.correlation),
            held_out_r_squared=round_metric(fit.r_squared),
        )
        if files:
            writer.write_content(files["map"], weight_map)
            writer.write_content(files["prediction"], format_table(["target", "prediction", "fitted"], table))
            writer.write_content(files["sidecar"], format_json(summary.to_json()))
        return Regression(
            map=weight_map.build_image(), target=table[:, 0], prediction=table[:, 1], summary=summary, files=files
        )


def audit(
    inputs: Inputs, out: Path | None, seed: int, artefact_variance: float, settings: Settings, options: ExecutionOptions
) -> AuditedRun:
    """Measure the effect of denoising with `settings` on signals that are injected into a run.

    `seed` determines the injected signals, and `artefact_variance` is each artefact's variance relative to the run's.
    The result is written to `out` as JSON, unless that is None.
    """
    require_range("artefact_variance", artefact_variance, ARTEFACT_VARIANCE_BOUNDS)
    run_inputs = validate_inputs(inputs, settings)
    files = {"audit": out} if out else {}
    with open_run("audit", run_inputs, settings, options, files, copy_count=AUDIT_COPY_COUNT) as (run, series, writer):
        experiment = build_experiment(run, series, settings, seed)
        audited_run = AuditedRun(
            Path(run.reader.name).name,
            seed,
            run_audit(
                experiment, artefact_variance=artefact_variance, is_concurrent=can_fit_concurrently(series.nbytes)
            ),
        )
        if out:
            writer.write_content(out, format_json(audited_run.to_json()))
        return audited_run
