"""Quadratic forms for the part of a map that is in S0, the signal that does not depend on echo time."""

import numpy as np

from fmri_tcca.core import quadratic_forms
from fmri_tcca.core.linalg import Array, compute_cross_moment
from fmri_tcca.method.classification.brain_sample import BrainSample


def compute_s0_power(sample: BrainSample) -> list[Array]:
    """Return the form of a map's power in S0 less thermal noise, or no form for a single-echo run.

    The form is zero outside the block of S0's time courses, so that no other time course is classified with them.
    """
    if sample.s0 is None:
        return []
    component_count = sample.subspace.component_count
    s0_count = sample.s0.time_courses.shape[1]
    form = quadratic_forms.compute_second_moment(sample.s0_maps)
    null_count = max(len(form) - component_count, 1)
    thermal_power = np.trace(form[component_count:, component_count:]) / null_count
    s0_form = form[:s0_count, :s0_count] - thermal_power * np.eye(s0_count)
    return [np.pad(s0_form, (0, component_count - s0_count))]


def compute_s0_overlap(sample: BrainSample) -> Array | None:
    """Return the mean product of each principal map with each map in S0, or None for a single-echo run.

    The result has shape (component_count, component_count). The thermal noise of the two sets of maps is independent.
    """
    if sample.s0 is None:
        return None
    component_count = sample.subspace.component_count
    return compute_cross_moment(sample.maps[:, :component_count], sample.s0_maps[:, :component_count])
