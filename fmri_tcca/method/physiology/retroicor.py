"""Regressors for the noise that is locked to the cardiac or respiratory phase (RETROICOR, Glover et al. 2000).

Each TR is divided into equal intervals, and a phase matrix of shape (volume_count, interval_count) has the phase at
the centre of each. It thus serves every image of an acquisition, whether or not that still has its slices.
"""

import math

import numpy as np

from fmri_tcca.core.linalg import Array

HARMONIC_COUNT = 2
# The cosine and sine absorb a constant delay, so only the variation of the rate within this interval causes an error.
MAX_INTERVAL_S = 0.2


def build_interval_times(volume_count: int, tr_s: float) -> Array:
    """Return the centre of each interval in seconds from the start of the run, in the shape of a phase matrix."""
    interval_count = math.ceil(tr_s / MAX_INTERVAL_S)
    volume_fractions = (np.arange(interval_count) + 0.5) / interval_count
    return np.asarray(tr_s * np.add.outer(np.arange(volume_count), volume_fractions))


def find_interval_indices(times_s: Array, tr_s: float, interval_count: int) -> Array:
    """Return the column of a phase matrix for each of `times_s`, which are measured from the start of a volume."""
    return np.asarray(np.minimum(times_s / tr_s * interval_count, interval_count - 1), int)


def build_fourier_regressors(phases: Array) -> Array:
    """Return the cosines and sines of multiples of `phases` (volume_count,), as 2 * `HARMONIC_COUNT` columns.

    They are 0 where the phase is NaN.
    """
    angles = np.outer(phases, np.arange(1, HARMONIC_COUNT + 1))
    return np.nan_to_num(np.hstack([np.cos(angles), np.sin(angles)]))
