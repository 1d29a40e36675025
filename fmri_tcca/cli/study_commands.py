"""Commands that process or summarise many runs. The docstring of each command is its `--help` text."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
lazy from tqdm import tqdm

from fmri_tcca.cli import formatting
from fmri_tcca.cli.options import (
    ANALYSIS_LEVELS,
    DIRECTORY_PATH,
    FILE_PATH,
    MultiValueCommand,
    add_options,
    add_parsed_option,
    combine_decorators,
    pass_records,
    quiet_option,
)
from fmri_tcca.cli.run_commands import cleaning_options, denoising_options
from fmri_tcca.errors import convert_parameters_to_flags, format_count
from fmri_tcca.parameters import DEFAULT_DESC, ExecutionOptions, Inputs, Scheduling, Selection, Settings, is_bids_label
lazy from fmri_tcca.report.study_methods import format_audit_sentence
lazy from fmri_tcca.study.acquisition import FAILED, Acquisition, StatusUpdate
lazy from fmri_tcca.study.batch import plan_acquisitions
lazy from fmri_tcca.study.bids import Dataset
lazy from fmri_tcca.study.executors import collect_run_errors, run_acquisitions
lazy from fmri_tcca.study.group import collect_entries, update_summary, write_summary


def parse_shard(_context: click.Context, _parameter: click.Parameter, text: str) -> tuple[int, int]:
    """Parse the value of `--shard`, "I/N", into a one-based shard index and a shard count."""
    index_text, _, count_text = text.partition("/")
    is_numeric = index_text.isdecimal() and count_text.isdecimal()
    if not (is_numeric and 1 <= int(index_text) <= int(count_text)):
        raise click.BadParameter(f"Expected I/N, with integer I from 1 to N; got {text!r}.")
    return int(index_text), int(count_text)


def parse_label(_context: click.Context, _parameter: click.Parameter, text: str) -> str:
    """Return `text` if it is a valid BIDS label, and raise a usage error otherwise."""
    if not is_bids_label(text):
        raise click.BadParameter(f"A BIDS label must contain only ASCII letters and digits; got {text!r}.")
    return text


study_options = combine_decorators(
    add_options(Inputs, "parcels"),
    add_options(ExecutionOptions, "report", "audit", "discard_edits"),
    click.option(
        "--desc",
        default=DEFAULT_DESC,
        show_default=True,
        metavar="LABEL",
        callback=parse_label,
        help="BIDS desc entity of the outputs. With preproc, they can substitute for fMRIPrep's outputs.",
    ),
    add_options(Scheduling),
    add_parsed_option(Scheduling, "shard", default="1/1", metavar="I/N", callback=parse_shard),
    add_options(ExecutionOptions, "execution"),
    quiet_option,
)


@click.command(cls=MultiValueCommand, short_help="Denoise a list of runs.")
@click.argument("files", metavar="FILE...", type=FILE_PATH, nargs=-1, required=True)
@click.option(
    "--out-dir",
    type=DIRECTORY_PATH,
    required=True,
    help="Output directory for NAME_desc-tcca_bold.nii.gz and its components.",
)
@denoising_options
@study_options
@pass_records(Inputs, Settings, ExecutionOptions, Scheduling)
def batch(
    input_templates: Inputs,
    settings: Settings,
    options: ExecutionOptions,
    scheduling: Scheduling,
    files: list[Path],
    out_dir: Path,
    desc: str,
    quiet: bool,
) -> None:
    """Denoise each FILE. A failed run does not stop the others, and a rerun skips completed runs.

    The path of a mask, table, recording, mesh, echo or atlas may contain placeholders, as in --motion '{dir}/mc.par'.
    {dir} is the directory of each run, and {name} is its file name without the extension. {entities} is that name
    without the desc entity and _bold, and {acquisition} also omits the space and echo entities.
    """
    acquisitions = plan_acquisitions(files, input_templates, out_dir, settings, options, desc)
    run_study(acquisitions, out_dir, scheduling, quiet)


@click.command(cls=MultiValueCommand, short_help="Denoise a BIDS or fMRIPrep dataset, or summarise the results.")
@click.argument("bids_dir", type=DIRECTORY_PATH)
@click.argument("out_dir", type=DIRECTORY_PATH)
@click.argument("level", type=click.Choice(ANALYSIS_LEVELS))
@add_options(Selection)
@add_options(Inputs, "surface")
@add_options(Settings, "timing")
@cleaning_options
@study_options
@pass_records(Selection, Inputs, Settings, ExecutionOptions, Scheduling)
def bids(
    selection: Selection,
    input_templates: Inputs,
    settings: Settings,
    options: ExecutionOptions,
    scheduling: Scheduling,
    bids_dir: Path,
    out_dir: Path,
    level: str,
    desc: str,
    quiet: bool,
) -> None:
    """Denoise the BOLD runs of BIDS_DIR, and write the derivative dataset OUT_DIR.

    Each run is paired with its mask, confounds and events. Each acquisition is fitted once and denoised in all its
    output spaces. The group level writes one table and one HTML report that summarise all results in OUT_DIR.
    """
    if level == "group":
        summarise_study(out_dir, selection.participants, scheduling.dry_run, quiet)
        return
    dataset = Dataset(bids_dir, selection)
    acquisitions = dataset.plan_acquisitions(out_dir, input_templates, settings, options, desc)
    dataset.write_description(out_dir, scheduling.dry_run)
    for path, reason in dataset.find_ignored_images().items():
        formatting.print_lines([formatting.format_row("Ignored", f"{path}: {reason}", "yellow")], quiet)
    run_study(acquisitions, out_dir, scheduling, quiet, is_partial=bool(selection.participants))


@click.command(short_help="Summarise the results in a directory.")
@click.argument("directory", type=DIRECTORY_PATH)
@quiet_option
def group(directory: Path, quiet: bool) -> None:
    """Write group.tsv and group.html, which summarise all results and failures in DIRECTORY and its subdirectories."""
    summarise_study(directory, participants=(), dry_run=False, quiet=quiet)


def summarise_study(output_directory: Path, participants: Sequence[str], dry_run: bool, quiet: bool) -> None:
    """Print the run counts of `output_directory`, and write its group table and report unless `dry_run` is set.

    An empty `participants` selects all participants.
    """
    entries = collect_entries(output_directory, participants)
    output_paths = [] if dry_run else write_summary(output_directory, entries)

    flagged_count = sum(bool(entry.flags) for entry in entries)
    counts_text = f"{format_count(len(entries), 'run')}, {flagged_count} flagged"
    for status in ("failed", "pending"):
        if run_count := sum(entry.status == status for entry in entries):
            counts_text += f", {run_count} {status}"

    lines = [formatting.format_row("Results", counts_text)]
    if audit_sentence := format_audit_sentence(entries):
        lines.append(formatting.format_row("Audit", audit_sentence))
    if output_paths:
        lines.append(formatting.format_written_files(output_paths))
    formatting.print_lines(lines, quiet)


def run_study(
    acquisitions: Sequence[Acquisition],
    output_directory: Path,
    scheduling: Scheduling,
    quiet: bool,
    is_partial: bool = False,
) -> None:
    """Process this shard of `acquisitions`, print each status update and write the group page; see `update_summary`.

    Exit with code 1 if any run failed.
    """
    shard_index, shard_count = scheduling.shard
    acquisition_count = len(acquisitions[shard_index - 1 :: shard_count])
    # With None, tqdm disables the bar unless it writes to a terminal.
    is_bar_disabled = True if quiet or scheduling.dry_run else None

    status_counts: Counter[str] = Counter()
    run_errors: dict[Path, str | None] = {}
    update_lists = run_acquisitions(acquisitions, output_directory, scheduling)
    for updates in tqdm(update_lists, total=acquisition_count, unit="run", leave=False, disable=is_bar_disabled):
        for update in updates:
            status_counts[update.status] += 1
            print_update(update, scheduling.dry_run, quiet)
        run_errors |= collect_run_errors(updates, output_directory)
    if run_errors and not scheduling.dry_run:
        _, warnings = update_summary(output_directory, run_errors, is_partial or shard_count > 1)
        for warning in warnings:
            formatting.print_lines([formatting.format_row("Warning", warning, "yellow")], quiet)

    counts_text = ", ".join(f"{run_count} {status}" for status, run_count in sorted(status_counts.items()))
    formatting.print_lines([counts_text or "No runs."], quiet)
    if status_counts[FAILED]:
        raise SystemExit(1)


def print_update(update: StatusUpdate, dry_run: bool, quiet: bool) -> None:
    """Print `update` without corrupting the progress bar. An error is printed even if `quiet` is set."""
    lines = format_dry_run(update) if dry_run else format_warnings(update)
    with tqdm.external_write_mode():
        if lines:
            formatting.print_lines(lines, quiet)
        if update.error:
            click.echo(f"Error: {convert_parameters_to_flags(update.error)}", err=True)


def format_warnings(update: StatusUpdate) -> list[str]:
    """Return one line for each warning about a processed image."""
    return [
        formatting.format_row("Warning", f"{update.image.bold_path}: {warning}", "yellow") for warning in update.details
    ]


def format_dry_run(update: StatusUpdate) -> list[str]:
    """Return the lines that `--dry-run` prints for one image: its status, its details and its associated files."""
    image = update.image
    inputs = image.inputs
    paths = {"mask": inputs.mask, "confounds": inputs.confounds, "events": inputs.events, "output": image.output_path}
    details = list(update.details)
    details += [f"{name}: {path or 'none'}" for name, path in paths.items()]
    details += [f"physio: {path}" for path in inputs.physio]
    details += [f"atlas: {path}" for path in inputs.atlas]
    details += [f"echo: {path}" for path in inputs.echoes]
    details += [f"extra confounds: {path}" for path in inputs.extra_confounds]
    indent = " " * formatting.TITLE_WIDTH
    return [formatting.format_row(update.status, str(image.bold_path)), *(indent + detail for detail in details)]


COMMANDS = (batch, bids, group)
