"""Prepare S0, the part of a multi-echo series that does not depend on echo time, for component classification."""

from copy import replace

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method.decomposition import s0_screening
from fmri_tcca.method.preprocessing import decay
from fmri_tcca.method.run_context import RunContext


def select_decay_volumes(is_usable: Array) -> Array:
    """Return the indices of the volumes on which to fit the decay: consecutive pairs of those where `is_usable`."""
    usable_indices = np.flatnonzero(is_usable)
    return np.asarray(usable_indices[decay.sample_volumes(len(usable_indices))])


def scale_s0_weights(fitted_decay: decay.Decay, sample: Array) -> Array:
    """Return the weights, of shape (echo_count, voxel_count), that give S0 in the units of `sample`.

    `sample` has shape (volume_count, voxel_count).
    """
    return np.asarray(fitted_decay.s0_weights * sample.mean(0))


def attach_s0(context: RunContext, series: Array, s0_series: Array) -> tuple[RunContext, str | None]:
    """Return `context` with `s0_series` attached, and the reason for rejecting S0 or None.

    If S0 is rejected, the result has neither S0 nor echo times. `series` and `s0_series` have shape
    (voxel_count, volume_count). Outlier volumes of `s0_series` are interpolated in place.
    """
    rejection_reason = s0_screening.screen_s0(series, s0_series, context)
    if rejection_reason is None:
        return replace(context, s0=s0_series), None
    return replace(context, echo_times_s=(), echo_sample=None), rejection_reason
