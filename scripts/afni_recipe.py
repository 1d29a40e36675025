"""Run the manual's AFNI recipe on a simulated run, and compare its t map with the ground truth.

It needs AFNI on the path: `micromamba create -n afni -c conda-forge afni`.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

import fmri_tcca
from fmri_tcca.method import haemodynamics

RECIPES_PATH = Path(__file__).parent.parent / "docs" / "recipes.md"
VOLUME_COUNT = 180
TR_S = 2
BLOCK_S = 20
OUTLIER_VOLUME = 90
BASELINE_COMMAND = """3dDeconvolve -input realigned.nii.gz -polort A -censor censor.1D -num_stimts 1 \\
    -stim_times 1 task.1D 'BLOCK(20,1)' -tout -bucket plain.nii.gz"""


def write_run(directory):
    """Write a run with slow motion, one outlier volume and a 1.5% response in a sphere.

    Return the masks of that sphere and of the brain.
    """
    run = fmri_tcca.simulate(seed=7, volumes=VOLUME_COUNT, tr=TR_S, task=False, scalp=True, artefacts=["spikes"])
    data = run.bold.get_fdata(dtype="f4")
    brain_mask = run.mask.get_fdata() > 0
    active_mask = brain_mask & (np.linalg.norm(np.indices(brain_mask.shape).T - [20, 10, 20], axis=-1).T < 5)
    onsets_s = np.arange(20, VOLUME_COUNT * TR_S, 2 * BLOCK_S)
    stimulus = haemodynamics.build_stimulus(onsets_s, BLOCK_S, VOLUME_COUNT, TR_S)
    data[active_mask] *= 1 + 0.015 * haemodynamics.convolve_stimulus(stimulus, VOLUME_COUNT, TR_S)
    shifts = 0.01 * np.random.default_rng(0).standard_normal((VOLUME_COUNT, 3)).cumsum(0)
    for volume, shift in enumerate(shifts):
        data[..., volume] = ndimage.shift(data[..., volume], shift)
    data[..., OUTLIER_VOLUME] *= 0.3
    image = nib.Nifti1Image(data, run.bold.affine, run.bold.header, dtype="f4")
    nib.save(image, directory / "raw.nii.gz")
    (directory / "task.1D").write_text(" ".join(map(str, onsets_s)) + "\n")
    (directory / "events.tsv").write_text("onset\tduration\n" + "".join(f"{onset}\t{BLOCK_S}\n" for onset in onsets_s))
    return active_mask, brain_mask


def main():
    recipe = re.search(r"## AFNI.*?```sh\n(.*?)```", RECIPES_PATH.read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        active_mask, brain_mask = write_run(directory)
        process = subprocess.run(
            ["bash", "-ec", recipe + BASELINE_COMMAND], cwd=directory, capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(process.stderr)
        censored_volumes = np.flatnonzero(np.loadtxt(directory / "censor.1D") == 0).tolist()
        print(
            f"Censored: {censored_volumes}\n\n| | Effect, % | Mean t, active | Mean t, elsewhere |\n|---|---|---|---|"
        )
        mean_intensity = nib.load(directory / "realigned.nii.gz").get_fdata()[active_mask].mean()
        for title, filename in (("Not denoised", "plain.nii.gz"), ("The recipe", "stats.nii.gz")):
            _, effects, t_values = np.moveaxis(nib.load(directory / filename).get_fdata().squeeze(), 3, 0)
            effect_percent = 100 * effects[active_mask].mean() / mean_intensity
            active_t = t_values[active_mask].mean()
            inactive_t = t_values[brain_mask & ~active_mask].mean()
            print(f"| {title} | {effect_percent:.2f} | {active_t:.2f} | {inactive_t:.2f} |")
    if censored_volumes != [OUTLIER_VOLUME] or active_t <= 3 or abs(inactive_t) >= 0.3:
        sys.exit("The recipe does not detect the injected response.")


if __name__ == "__main__":
    main()
