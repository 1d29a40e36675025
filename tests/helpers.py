"""Functions that several test modules share."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from click.testing import CliRunner
from scipy import signal

from fmri_tcca.cli import program

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "fmri_tcca"]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
STRONG_ARTEFACT_VARIANCE = 0.25  # relative to the run's; the method should remove most of such an artefact


def get_data(image):
    """Return the values of `image`, a path or a nibabel image, as float32."""
    return np.asarray((nib.load(image) if isinstance(image, Path) else image).dataobj).astype(np.float32)


def get_brain_series(simulation, image):
    """Return the values of `image` in the mask of `simulation`, with shape (voxel_count, volume_count)."""
    return get_data(image)[get_data(simulation.mask) > 0]


def make_image(image, data, tr=2.0, unit="sec", kind=nib.Nifti1Image):
    """Return an image of the class `kind` that holds `data`, with the affine of `image` and a TR of `tr`."""
    new_image = kind(data, image.affine)
    new_image.header["pixdim"][4] = tr
    new_image.header.set_xyzt_units("mm", unit)
    return new_image


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def run_cli(*arguments, status=0):
    """Run the command line in this process, check its exit `status`, and return its output.

    An error must be one line, without a traceback.
    """
    result = CliRunner().invoke(program, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    if status >= 3:
        assert result.stderr.startswith("Error: ")
        assert result.stderr.count("\n") == 1
    return result.output


def start_process(*arguments, **options):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def simulate_autoregressive(rng, autocorrelations, volume_count):
    time_courses = np.column_stack(
        [signal.lfilter([1], [1, -rho], rng.standard_normal(volume_count)) for rho in autocorrelations]
    )
    return (time_courses - time_courses.mean(0)) / time_courses.std(0)


def correlate_columns(first, second):
    """Return the absolute correlations between the columns of two matrices."""
    first, second = (np.reshape(matrix, (len(matrix), -1)) for matrix in (first, second))
    return abs(np.corrcoef(first.T, second.T)[: first.shape[1], first.shape[1] :])


def detrend_series(series, degree=2):
    trend = np.vander(np.linspace(-1, 1, series.shape[-1]), degree + 1)
    return series - series @ np.linalg.pinv(trend).T @ trend.T


def measure_retention_and_error(simulation, series):
    """Return the fraction of neural signal in `series` (brain voxels, volumes), and the normalised squared error."""
    truth = detrend_series(get_data(simulation.truth)[get_data(simulation.mask) > 0])
    series = detrend_series(series)
    return (series * truth).sum() / (truth**2).sum(), ((series - truth) ** 2).sum() / (truth**2).sum()


def write_table(path, columns, delimiter="\t"):
    rows = [list(columns), *zip(*columns.values())]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    return path


def write_events(path, events):
    return write_table(path, dict(zip(("onset", "duration", "trial_type"), zip(*events))))


def make_motion_columns(motion):
    return dict(zip(("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"), motion.T))


def write_json(path, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields))


def read_sidecar(stem):
    return json.loads(Path(f"{stem}.json").read_text())


def validate_bids(directory):
    validator = shutil.which("bids-validator-deno", path=PATH)
    process = subprocess.run(
        [validator, directory, "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": PATH, "DENO_NO_UPDATE_CHECK": "1"},
    )
    errors = [issue for issue in json.loads(process.stdout)["issues"]["issues"] if issue["severity"] == "error"]
    assert not errors, errors
