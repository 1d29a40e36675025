"""The command line's entry point: imports at start-up, version, help and shell completion."""

import subprocess
import sys

from helpers import COMMAND, PATH, run_cli

import fmri_tcca

SLOW_OPTIONAL_MODULES = {"jinja2", "msgspec", "nilearn", "pandas", "scipy.linalg", "sklearn", "tqdm"}


def list_imported_modules(*arguments):
    """Run the command line with `arguments` in a new process, and return the names of the modules that it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "fmri_tcca", *map(str, arguments)]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}


def test_startup_avoids_slow_imports(bold_path):
    assert "numpy" not in list_imported_modules("denoise", "--help")
    assert not list_imported_modules("denoise", bold_path, "out.nii.gz") & SLOW_OPTIONAL_MODULES


def test_version_help_and_completion():
    assert run_cli("--version") == f"fmri-tcca {fmri_tcca.__version__}\n"
    assert "after realignment and before smoothing" in run_cli("denoise", "--help")
    completion_environment = {
        "PATH": PATH,
        "_FMRI_TCCA_COMPLETE": "bash_complete",
        "COMP_WORDS": "fmri-tcca den",
        "COMP_CWORD": "1",
    }
    assert "denoise" in subprocess.check_output(COMMAND, env=completion_environment, text=True)
