"""Entry point of the command line, which converts exceptions to error messages and exit codes.

Each command imports its implementation lazily, so that `--help` and usage errors do not load NumPy.
"""

import gc
import os
import signal
import sys
from types import FrameType
from typing import Any, NoReturn

import click

from fmri_tcca.cli import run_commands, study_commands
from fmri_tcca.errors import LimitError, TccaError, convert_parameters_to_flags
from fmri_tcca.version import __version__

SIGNAL_EXIT_CODE_BASE = 128  # By shell convention, the exit code after a signal is 128 plus the signal number.
GC_ALLOCATION_THRESHOLD = 200_000
THREAD_SWITCH_INTERVAL_S = 2e-4

# The backspace character stops click from rewrapping the paragraph that follows it.
PROGRAM_HELP = """
Denoise fMRI by temporal canonical correlation analysis (CCA).

Run it after realignment and before smoothing:

\b
    fmri-tcca denoise in.nii.gz out.nii.gz
"""


class CommandGroup(click.Group):
    """A click group that lists commands in declaration order and reports expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names in declaration order, instead of click's alphabetical order."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the selected command, and convert an expected exception to a one-line message and an exit code."""
        try:
            return super().invoke(ctx)
        except TccaError as error:
            message = convert_parameters_to_flags(str(error))
            exit_code = error.exit_code
        except MemoryError:
            message = "Out of memory. Allocate more memory to the job, or pass a --mask with fewer voxels."
            exit_code = LimitError.exit_code
        except KeyboardInterrupt:
            message = "Interrupted."
            exit_code = SIGNAL_EXIT_CODE_BASE + signal.SIGINT
        click.echo(f"Error: {message}", err=True)
        ctx.exit(exit_code)


@click.group(
    cls=CommandGroup,
    help=PROGRAM_HELP,
    commands=[*run_commands.COMMANDS, *study_commands.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="fmri-tcca", message="%(prog)s %(version)s")
def program() -> None:
    """Provide the top-level command, under which click dispatches to the subcommands."""


def exit_on_signal(signal_number: int, _frame: FrameType | None) -> NoReturn:
    """Raise `SystemExit`, so that the stack unwinds and partially written files are deleted."""
    sys.exit(SIGNAL_EXIT_CODE_BASE + signal_number)


def main() -> None:
    """Configure the interpreter for a short-lived, multithreaded process, and run the command line."""
    # The package manages its own threads, so starting the BLAS thread pool would only cost time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports allocate many objects and produce no garbage, so frequent collections would find nothing.
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    # Threads return from C code often, and by default would wait up to 5 ms for the GIL each time.
    sys.setswitchinterval(THREAD_SWITCH_INTERVAL_S)
    signal.signal(signal.SIGTERM, exit_on_signal)
    try:
        program(prog_name="fmri-tcca")
    finally:
        # The collection at interpreter shutdown would find no garbage either, so it is skipped.
        gc.freeze()
