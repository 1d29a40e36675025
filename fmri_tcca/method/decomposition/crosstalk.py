"""Remove the crosstalk between noise and signal time courses that the overlap of their maps causes.

An unrelated noise time course x and signal time course y are estimated as x + e·y and y + g·x. Their expected
covariance in a frequency band is then e·q + g·p, where p and q are the powers of x and y in that band. A band in which
one of them has little power therefore determines the crosstalk into it. Otherwise the priors of e and g dominate. These
are narrow, because a task and head motion can be truly correlated.
"""

from itertools import pairwise

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array
from fmri_tcca.method import drift
from fmri_tcca.method.classification.scoring import MetricForms
from fmri_tcca.method.tuning import Tuning

BAND_COUNT = 8  # enough to include a band with little power, with several frequencies in each band
BAND_EDGE_EXPONENT = 1.5  # makes the bands narrow at the low frequencies of the haemodynamic response
POWER_FLOOR_FRACTION = 0.02  # of a time course's mean power, which is added to its power in every band


def remove_crosstalk(
    metric_forms: MetricForms, noise_directions: Array, signal_directions: Array, tuning: Tuning
) -> tuple[Array, Array]:
    """Return the time courses of `noise_directions` and of `signal_directions`, each without crosstalk from the other.

    Both have shape (component_count, direction_count), in whitened coordinates. The time courses of
    `signal_directions` must be uncorrelated. Each result has shape (volume_count, direction_count).
    """
    time_courses = metric_forms.time_courses_without_s0
    if not noise_directions.size or not signal_directions.size:
        return time_courses @ noise_directions, time_courses @ signal_directions

    # Crosstalk is estimated for each pair separately, which requires uncorrelated noise time courses too.
    rotation = np.linalg.svd(time_courses @ noise_directions, full_matrices=False)[2]
    noise_directions = noise_directions @ rotation.T
    noise = time_courses @ noise_directions
    signal = time_courses @ signal_directions

    # Two broad maps overlap more, so their priors are wider.
    smooth_fractions = [
        (directions * (metric_forms.smoothness_form @ directions)).sum(0).clip(0, 1)
        for directions in (noise_directions, signal_directions)
    ]
    extra_variance = tuning.broad_map_crosstalk * np.outer(*smooth_fractions)
    into_noise, into_signal = estimate_crosstalk(
        noise,
        signal,
        metric_forms.tr_s,
        tuning.signal_crosstalk + extra_variance,
        tuning.noise_crosstalk + extra_variance,
    )
    return (noise - signal @ into_noise.T) @ rotation, signal - noise @ into_signal


def estimate_crosstalk(
    noise: Array, signal: Array, tr_s: float, into_noise_variance: Array, into_signal_variance: Array
) -> tuple[Array, Array]:
    """Return the maximum a posteriori crosstalk into `noise` (e) and into `signal` (g), for each pair of columns.

    `noise` and `signal` have one row for each volume. The prior variances and both results have shape
    (noise_count, signal_count). Periods over 128 s are excluded, because long blocks and drift correlate by chance.
    """
    volume_count = len(noise)
    slow_count = drift.count_slow_cosines(volume_count, tr_s, drift.SLOW_CUTOFF_S)
    frequency_count = volume_count - slow_count
    relative_edges = np.linspace(0, 1, BAND_COUNT + 1) ** BAND_EDGE_EXPONENT
    band_edges = np.unique(slow_count + (relative_edges * frequency_count).astype(int))
    noise_spectra = drift.compute_cosine_amplitudes(noise)
    signal_spectra = drift.compute_cosine_amplitudes(signal)
    noise_floor = POWER_FLOOR_FRACTION * np.mean(noise_spectra**2, axis=0) + EPSILON
    signal_floor = POWER_FLOOR_FRACTION * np.mean(signal_spectra**2, axis=0) + EPSILON

    # Accumulate each pair's 2 × 2 normal equations. Their off-diagonal element is `frequency_count`.
    e_score, g_score, e_precision, g_precision = np.zeros((4, noise.shape[1], signal.shape[1]))
    for start, stop in pairwise(band_edges):
        noise_power = (np.mean(noise_spectra[start:stop] ** 2, axis=0) + noise_floor)[:, None]
        signal_power = np.mean(signal_spectra[start:stop] ** 2, axis=0) + signal_floor
        products = noise_spectra[start:stop].T @ signal_spectra[start:stop]
        e_score += products / noise_power
        g_score += products / signal_power
        e_precision += (stop - start) * signal_power / noise_power
        g_precision += (stop - start) * noise_power / signal_power
    e_precision += 1 / (into_noise_variance + EPSILON)
    g_precision += 1 / (into_signal_variance + EPSILON)

    determinant = e_precision * g_precision - frequency_count**2
    into_noise = (g_precision * e_score - frequency_count * g_score) / determinant
    into_signal = (e_precision * g_score - frequency_count * e_score) / determinant
    return into_noise, into_signal
