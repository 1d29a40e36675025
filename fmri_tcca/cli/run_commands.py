"""Commands that process a single run. The docstring of each command is its `--help` text."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from pathlib import Path
from typing import Any

import click

from fmri_tcca.cli import formatting
from fmri_tcca.cli.options import (
    FILE_PATH,
    MultiValueCommand,
    NumberList,
    add_options,
    add_parsed_option,
    combine_decorators,
    image_argument,
    pass_records,
    quiet_option,
)
from fmri_tcca.evaluation.strength import ARTEFACT_VARIANCE_BOUNDS, DEFAULT_ARTEFACT_VARIANCE
from fmri_tcca.options import parse_names
from fmri_tcca.parameters import (
    ALPHA_SEARCHES,
    DECOMPOSE_METHODS,
    Edits,
    ExecutionOptions,
    ImageLike,
    Inputs,
    RegressionSettings,
    Settings,
    SimulationSettings,
)
lazy from fmri_tcca.io.images.gzip import start_decompression
lazy from fmri_tcca.io.paths import find_result_directory
lazy from fmri_tcca.parallel import configure_malloc
lazy from fmri_tcca.workflow import analyses, combining, denoising
lazy from fmri_tcca.workflow.apply import apply_decomposition
lazy from fmri_tcca.workflow.exporting import write_regressors
lazy from fmri_tcca.workflow.simulating import write_simulation
lazy from fmri_tcca.workflow.validation import validate_inputs

loading_options = combine_decorators(add_options(Inputs, "mask"), add_options(Settings, "timing"))
auxiliary_input_options = combine_decorators(add_options(Inputs, "auxiliary"), add_options(Settings, "motion_format"))
cleaning_options = combine_decorators(add_options(Settings, "cleaning"), add_options(Inputs, "cleaning"))
denoising_options = combine_decorators(
    loading_options, auxiliary_input_options, add_options(Inputs, "echoes"), cleaning_options
)


@contextmanager
def start_run(image: ImageLike, options: ExecutionOptions, quiet: bool) -> Iterator[ExecutionOptions]:
    """Start decompressing `image` in the background, and yield `options` with a progress callback.

    Call this before NumPy is first used. For a small run, importing NumPy takes as long as decompression, and the two
    can overlap.
    """
    configure_malloc()
    with start_decompression(Path(str(image)), options.threads), formatting.show_progress(quiet) as progress:
        yield replace(options, progress=progress)


def parse_edit_record(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
    """Parse the value of `--edits` as JSON if it starts with a brace, and otherwise return it unchanged as a path."""
    if not text or not text.startswith("{"):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"The value is not valid JSON: {error}.") from error


@click.command(cls=MultiValueCommand, short_help="Denoise one run.")
@image_argument
@click.argument("out", type=FILE_PATH)
@denoising_options
@add_options(Inputs, "parcels")
@add_options(ExecutionOptions, "review", "discard_edits", "execution")
@quiet_option
@pass_records(Inputs, Settings, ExecutionOptions)
def denoise(inputs: Inputs, settings: Settings, options: ExecutionOptions, out: Path, quiet: bool) -> None:
    """Denoise the run IN and write it to OUT, with its components in the same directory.

    Run it after realignment and before smoothing. It removes spikes, cardiac and respiratory noise, residual motion
    artefacts and scanner artefacts. The trend is retained unless --detrend or --high-pass is set. It does not realign
    the volumes, and cannot correct severe head motion.
    """
    with start_run(inputs.image, options, quiet) as options:
        run_inputs = validate_inputs(inputs, settings)
        result = denoising.denoise(run_inputs, out, settings, options)
    formatting.print_lines(formatting.format_result(result), quiet)


@click.command(short_help="Decompose a run into components by one of six methods.")
@image_argument
@click.argument("stem", type=FILE_PATH)
@add_options(Settings, "method", choices=DECOMPOSE_METHODS, help="Decomposition method.")
@add_options(Settings, "components", help="Number of components. Default: volume count / 8, at most 24.")
@add_options(Settings, "lag", "alpha", "high_pass")
@loading_options
@auxiliary_input_options
@add_options(ExecutionOptions, "review", "discard_edits", "execution")
@quiet_option
@pass_records(Inputs, Settings, ExecutionOptions)
def decompose(inputs: Inputs, settings: Settings, options: ExecutionOptions, stem: Path, quiet: bool) -> None:
    """Write the unrotated components of the run IN to files with the prefix STEM, without denoising the run."""
    with start_run(inputs.image, options, quiet) as options:
        run_inputs = validate_inputs(inputs, settings)
        result = denoising.decompose(run_inputs, stem, settings, options)
    formatting.print_lines(formatting.format_result(result), quiet)


@click.command(short_help="Denoise a run with stored components and manual labels.")
@image_argument
@click.argument("stem", type=FILE_PATH)
@click.argument("out", type=FILE_PATH)
@add_parsed_option(
    Edits,
    "edits",
    metavar="RECORD",
    callback=parse_edit_record,
    help="Edit record that replaces the stored one, as a file path or inline JSON.",
)
@click.option(
    "--from-report",
    type=FILE_PATH,
    help="Interpret IN, STEM and OUT relative to the directory of this HTML report, as in the command that it shows.",
)
@add_options(Edits)
@add_options(Inputs, "mask", help="Mask of the voxels to denoise, on the grid of IN. Requires `other_space`.")
@add_options(Inputs, "parcels")
@add_options(ExecutionOptions, "review", "execution")
@quiet_option
@pass_records(Inputs, Edits, ExecutionOptions)
def apply(
    inputs: Inputs,
    edits: Edits,
    options: ExecutionOptions,
    stem: Path,
    out: Path,
    from_report: Path | None,
    quiet: bool,
) -> None:
    """Denoise the run IN with the components stored at STEM, and write it to OUT.

    The stored label edits are applied, followed by any new ones. The decomposition is not refitted, and the stored
    settings are used. Without edits, OUT equals the output of denoise. If OUT has the stem STEM, the whole stored
    result is updated, and edits accumulate.
    """
    if from_report is not None:
        directory = find_result_directory(from_report, stem)
        inputs = replace(inputs, image=directory / str(inputs.image))
        stem, out = directory / stem, directory / out
    with start_run(inputs.image, options, quiet) as options:
        result = apply_decomposition(inputs, stem, out, edits, options)
    formatting.print_lines(formatting.format_result(result), quiet)


@click.command(cls=MultiValueCommand, short_help="Combine the echoes of a run and estimate a T2* map.")
@click.argument("echoes", metavar="ECHO...", type=FILE_PATH, nargs=-1, required=True)
@click.argument("out", type=FILE_PATH)
@add_options(Inputs, "echo_times")
@add_options(ExecutionOptions, "execution")
@quiet_option
@pass_records(ExecutionOptions)
def combine(
    options: ExecutionOptions, echoes: list[Path], out: Path, echo_times: list[float] | None, quiet: bool
) -> None:
    """Write the T2*-weighted combination of a run's realigned echoes to OUT, with a T2* map in seconds.

    An echo has zero weight in voxels where its signal has dropped out. Pass OUT to denoise, together with --echoes.
    """
    combined = combining.combine(echoes, echo_times or (), out, options)
    formatting.print_lines([formatting.format_written_files(combined.files)], quiet)


@click.command(short_help="Export nuisance regressors for AFNI, SPM or FEAT.")
@click.argument("table", type=FILE_PATH)
@click.argument("out", type=FILE_PATH)
@click.option(
    "--censor-file",
    type=FILE_PATH,
    help="Write an AFNI censor file (1 = keep, 0 = censor) instead of one regressor per excluded volume.",
)
@click.option(
    "--columns",
    multiple=True,
    metavar="NAMES",
    callback=lambda _context, _parameter, name_lists: parse_names(name_lists),
    help="Additional columns of TABLE to include, by name or glob pattern, such as csf,'trans_?'.",
)
@add_options(ExecutionOptions, "overwrite")
@quiet_option
def regressors(
    table: Path, out: Path, censor_file: Path | None, columns: tuple[str, ...], overwrite: bool, quiet: bool
) -> None:
    """Write the nuisance regressors in TABLE, the confounds table of a denoised run, to OUT without a header.

    The regressors account for the degrees of freedom that denoising removed. Each dummy, outlier or censored volume
    adds one spike regressor.
    """
    regressor_count, censored_count = write_regressors(table, out, censor_file, columns, overwrite)
    formatting.print_lines(formatting.format_regressors(out, censor_file, regressor_count, censored_count), quiet)


@click.command(short_help="Fit a spatial map that predicts a target time series.")
@image_argument
@click.argument("target", type=FILE_PATH)
@click.argument("stem", type=FILE_PATH)
@click.option(
    "--column",
    "--condition",
    metavar="NAME",
    help="Trial type or column to predict. Default: all events, or the only column.",
)
@add_options(RegressionSettings)
@add_parsed_option(RegressionSettings, "alpha", type=NumberList(float, ALPHA_SEARCHES))
@add_options(Settings, "motion_format")
@loading_options
@add_options(ExecutionOptions, "execution")
@quiet_option
@pass_records(RegressionSettings, Inputs, Settings, ExecutionOptions)
def regress(
    regression_settings: RegressionSettings,
    inputs: Inputs,
    settings: Settings,
    options: ExecutionOptions,
    target: Path,
    stem: Path,
    column: str | None,
    quiet: bool,
) -> None:
    """Predict TARGET, an events file or a table, from the run IN, and write files with the prefix STEM.

    The prediction is cross-validated on held-out blocks of consecutive volumes.
    """
    with start_run(inputs.image, options, quiet) as options:
        regression = analyses.regress(inputs, target, column, stem, regression_settings, settings, options)
    formatting.print_lines(formatting.format_regression(regression), quiet)


@click.command(cls=MultiValueCommand, short_help="Measure signal retention and artefact removal in a run.")
@image_argument
@click.option(
    "--json",
    "json_path",
    type=FILE_PATH,
    is_flag=False,
    flag_value="-",
    help="Also write the metrics to this JSON file. Without a path, print the JSON instead of the summary.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="Random seed for the injected signals and artefacts.",
)
@click.option(
    "--artefact-variance",
    type=click.FloatRange(*ARTEFACT_VARIANCE_BOUNDS),
    default=DEFAULT_ARTEFACT_VARIANCE,
    show_default=True,
    help="Variance of each injected artefact, relative to the run's. The default is typical of real cardiac noise.",
)
@denoising_options
@add_options(ExecutionOptions, "execution")
@quiet_option
@pass_records(Inputs, Settings, ExecutionOptions)
def audit(
    inputs: Inputs,
    settings: Settings,
    options: ExecutionOptions,
    json_path: Path | None,
    seed: int,
    artefact_variance: float,
    quiet: bool,
) -> None:
    """Inject known signals and artefacts into the run IN, and denoise it with these options.

    The summary reports the signal retained, the artefact removed, the sensitivity gain and the false-positive rates.
    """
    is_json_printed = json_path == Path("-")
    output_path = None if is_json_printed else json_path
    with start_run(inputs.image, options, quiet) as options:
        audited_run = analyses.audit(inputs, output_path, seed, artefact_variance, settings, options)
    if is_json_printed:
        click.echo(json.dumps(audited_run.to_json(), indent=2))
    else:
        formatting.print_lines(formatting.format_audit(audited_run.metrics), quiet)


@click.command(cls=MultiValueCommand, short_help="Simulate a run with known ground truth.")
@click.argument("out", type=FILE_PATH)
@add_options(SimulationSettings)
@add_options(ExecutionOptions, "overwrite")
@quiet_option
@pass_records(SimulationSettings)
def simulate(simulation_settings: SimulationSettings, out: Path, overwrite: bool, quiet: bool) -> None:
    """Write a simulated run to OUT, with its ground-truth neural signal, brain mask, motion parameters and events."""
    output_paths = write_simulation(out, simulation_settings, overwrite)
    formatting.print_lines([formatting.format_written_files(output_paths)], quiet)


COMMANDS = (denoise, decompose, apply, combine, regressors, regress, audit, simulate)
