"""Quadratic forms for the power of time courses that is too fast or too abrupt for the haemodynamic response.

`time_courses` has shape (volume_count, component_count), and each form has shape (component_count, component_count).
"""

import numpy as np

from fmri_tcca.core import temporal_cca
from fmri_tcca.core.linalg import Array, project_out
from fmri_tcca.method import drift
from fmri_tcca.method.lags import choose_lags

MIN_STEP_TO_MEDIAN_RATIO = 6.0  # A step exceeds the median absolute change by this factor.
MIN_STEP_TO_ADJACENT_RATIO = 2.5  # It also exceeds the larger of the two adjacent changes by this factor.
MAX_STEP_TR_S = 3.5  # At a longer TR, the haemodynamic response too can rise between two volumes.


def compute_thermal_high_frequency_fraction(tr_s: float) -> float:
    """Return the fraction of the power of white noise that is high-frequency."""
    return choose_lags(tr_s).white_fraction


def compute_high_frequency_power(time_courses: Array, tr_s: float) -> Array:
    """Return the form of the power outside the band of the haemodynamic response, from the lagged covariance."""
    return choose_lags(tr_s).compute_high_frequency_power(time_courses)


def compute_step_power(time_courses: Array, tr_s: float) -> Array:
    """Return the form of the detrended power that is lost if abrupt steps between consecutive volumes are removed."""
    current, previous = temporal_cca.build_lagged_pairs(time_courses, 1)
    changes = np.pad(current - previous, ((1, 0), (0, 0)))
    magnitudes = np.pad(abs(changes), ((1, 1), (0, 0)))
    is_large = magnitudes[1:-1] > MIN_STEP_TO_MEDIAN_RATIO * np.median(magnitudes, axis=0)
    is_abrupt = magnitudes[1:-1] > MIN_STEP_TO_ADJACENT_RATIO * np.maximum(magnitudes[:-2], magnitudes[2:])
    is_step = (is_large & is_abrupt).any(1, keepdims=True) & (tr_s <= MAX_STEP_TR_S)
    trend_basis = drift.build_trend_basis(len(time_courses))
    with_steps = project_out(time_courses, trend_basis)
    without_steps = project_out(np.cumsum(changes * ~is_step, axis=0), trend_basis)
    form: Array = with_steps.T @ with_steps - without_steps.T @ without_steps
    return form
