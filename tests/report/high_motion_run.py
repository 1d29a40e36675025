"""A denoised run with censored volumes and an outlier, for the tests of both reports."""

from contextlib import chdir
from pathlib import Path

import numpy as np
from helpers import get_data, make_image, run_cli, save_image

CENSORED_VOLUMES = list(range(10, 50, 2))
OUTLIER_VOLUME = 60


def denoise_high_motion_run(simulation, directory):
    """Add motion and an all-zero volume to `simulation`, denoise it in `directory`, and return the output directory."""
    series = get_data(simulation.bold)
    series[..., OUTLIER_VOLUME] = 0
    motion = np.zeros((72, 6))
    motion[CENSORED_VOLUMES, 3] = 1
    with chdir(directory):
        save_image(make_image(simulation.bold, series), Path("s1/func.nii.gz"))
        np.savetxt("motion.par", motion.cumsum(0))
        options = "--report", "--motion", "motion.par", "--censor", 0.5
        run_cli("denoise", "s1/func.nii.gz", "out/s1/func.nii.gz", *options)
    return directory / "out"
