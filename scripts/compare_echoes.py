"""Compare denoising of simulated three-echo runs: without echoes, with echoes, and by tedana if it is installed."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

from fmri_tcca.core.linalg import project_out
from fmri_tcca.method import drift

ECHO_TIMES_S = ["0.012", "0.029", "0.046"]
ECHO_NAMES = [f"in_echo-{number}.nii.gz" for number in (1, 2, 3)]
OUTPUT_NAME = "desc-denoised_bold.nii.gz"  # as tedana names it
TCCA_COMMAND = [sys.executable, "-m", "fmri_tcca"]
RUNS = {  # TR, and the other options of simulate
    "Low motion": (2.0, "--seed 21 --volumes 200 --movement 1"),
    "High motion": (2.0, "--seed 22 --volumes 160 --movement 3"),
    "Multiband": (1.0, "--seed 23 --volumes 360 --thermal-noise 1.6 --artefact stripes"),
}
METHODS = {
    "fmri-tcca": [*TCCA_COMMAND, "denoise", "in.nii.gz", OUTPUT_NAME, "--overwrite"],
    "fmri-tcca `--echoes`": [
        *TCCA_COMMAND,
        "denoise",
        "in.nii.gz",
        OUTPUT_NAME,
        "--overwrite",
        "--echoes",
        *ECHO_NAMES,
    ],
}
if shutil.which("tedana"):
    options = ["--mask", "in_brain.nii.gz", "--no-reports", "--overwrite"]
    METHODS["tedana"] = ["tedana", "-d", *ECHO_NAMES, "-e", *ECHO_TIMES_S, *options]
CUBE_SIDE = 5  # in voxels
LOW_PASS_HZ = 0.1


def score_output(path, tr_s):
    """Return the fraction of neural signal in `path`, and the mean squared error of its correlations between cubes."""
    truth = nib.load(path.with_name("in_truth.nii.gz")).get_fdata()
    grey_mask = truth.std(3) > 0
    drift_basis = drift.build_cosine_basis(truth.shape[3], tr_s, drift.SLOW_CUTOFF_S)
    truth, output = (project_out(data[grey_mask].T, drift_basis) for data in (truth, nib.load(path).get_fdata()))
    _, cube_indices, cube_sizes = np.unique(
        np.argwhere(grey_mask) // CUBE_SIDE, axis=0, return_inverse=True, return_counts=True
    )
    membership = np.equal.outer(cube_indices, np.flatnonzero(cube_sizes >= 30))
    passband = drift.build_cosine_basis(len(truth), tr_s, 1 / LOW_PASS_HZ)
    expected, actual = (np.corrcoef((passband @ passband.T @ series @ membership).T) for series in (truth, output))
    return np.vdot(output, truth) / np.vdot(truth, truth), np.mean((actual - expected) ** 2)


def main():
    print("| Run | Method | Neural signal retained | Relative connectivity error | Seconds |\n" + "|---" * 5 + "|")
    for name, (tr_s, options) in RUNS.items():
        with tempfile.TemporaryDirectory() as directory:
            simulate_arguments = [
                "simulate",
                "in.nii.gz",
                "--rest",
                "--tr",
                str(tr_s),
                *options.split(),
                "--echo-times",
                *ECHO_TIMES_S,
            ]
            subprocess.run([*TCCA_COMMAND, *simulate_arguments], cwd=directory, check=True, capture_output=True)
            input_error = score_output(Path(directory, "in.nii.gz"), tr_s)[1]
            for method, command in METHODS.items():
                start = time.perf_counter()
                subprocess.run(command, cwd=directory, check=True, capture_output=True)
                seconds = time.perf_counter() - start
                retained, error = score_output(Path(directory, OUTPUT_NAME), tr_s)
                print(f"| {name} | {method} | {retained:.2f} | {error / input_error:.2f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
