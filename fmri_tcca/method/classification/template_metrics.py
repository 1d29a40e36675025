"""Quadratic forms for the part of a map that a displaced, scaled or aliased copy of the mean image explains.

The model is a template, derived from the mean image, times a polynomial field of the voxel coordinates.
Each `fit_` function returns forms of shape (component_count, component_count), less the null bound.
The list is empty if the run lacks the input for the metric.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import combinations_with_replacement

import numpy as np

from fmri_tcca.core import quadratic_forms
from fmri_tcca.core.linalg import Array
from fmri_tcca.method.classification.brain_sample import BrainSample, VoxelSample
from fmri_tcca.method.preprocessing import segmentation
from fmri_tcca.method.run_context import MIN_REGION_VOXEL_COUNT

type Template = Callable[[Array, Array], Array]  # (mean_image, positions) -> values, shape (voxel_count, image_count)
type TemplateFit = Callable[[Template, int, BrainSample], list[Array]]

LINEAR = 1  # the degrees of the polynomial field
QUADRATIC = 2
CUBIC = 3
EXPANSION_PENALTY = 2  # times a map's squared mean, which holds only half the power of a response at the surface
GHOST_AXES = (0, 1)  # the possible phase-encoding axes
GHOST_SHIFTS = (1 / 2, 1 / 3, 2 / 3)  # of the field of view: the Nyquist ghost, and the aliases of parallel imaging


def get_intensity(mean_image: Array, positions: Array) -> Array:
    """Return the values of `mean_image` at `positions`, shape (voxel_count, 1)."""
    intensities: Array = mean_image[tuple(positions.T)][:, None]
    return intensities


def get_ghost_intensity(axis: int, shift_fraction: float, mean_image: Array, positions: Array) -> Array:
    """Return the values at `positions` of `mean_image`, circularly shifted by `shift_fraction` of `axis`."""
    axis_length = mean_image.shape[axis]
    source_positions = positions.copy()
    source_positions[:, axis] = (positions[:, axis] - int(shift_fraction * axis_length)) % axis_length
    return get_intensity(mean_image, source_positions)


def fit_ghosts(fit_function: TemplateFit, sample: BrainSample) -> list[Array]:
    """Return the forms that `fit_function` gives for each ghost of the mean image, with a linear field."""
    templates = [partial(get_ghost_intensity, axis, shift) for axis in GHOST_AXES for shift in GHOST_SHIFTS]
    return [form for template in templates for form in fit_function(template, LINEAR, sample)]


def build_design(voxels: VoxelSample, template: Template, mean_image: Array, degree: int) -> Array:
    """Return the `template`, in noise units, times each monomial of the coordinates up to `degree`.

    The result has shape (voxel_count, regressor_count).
    """
    voxel_count = len(voxels.normalised_coordinates)
    factors = [np.ones(voxel_count, np.float32), *voxels.normalised_coordinates.T]
    monomials = np.array([reduce(np.multiply, term) for term in combinations_with_replacement(factors, degree)])
    template_images = template(mean_image, voxels.positions).T / voxels.noise_std
    design: Array = (template_images[:, None] * monomials).reshape(-1, voxel_count).T
    return design


def fit_template(template: Template, degree: int, sample: BrainSample) -> list[Array]:
    """Return the form of the power of a map's least-squares fit by `template` times a field of this `degree`."""
    if sample.segmentation is None:
        return []
    design = build_design(sample.brain, template, sample.segmentation.mean, degree)
    coefficients = quadratic_forms.fit_coefficients(sample.maps, design)
    return [sample.subtract_null_bound(quadratic_forms.compute_fitted_power(design, coefficients))]


def fit_shift(sample: BrainSample) -> list[Array]:
    """Return the form of the power that head motion explains.

    Motion conserves intensity, so the map's mean is penalised. After smoothing, a response over the whole cortical
    surface would otherwise be fitted as an expansion of the head.
    """
    component_count = sample.subspace.component_count
    global_power = sample.global_power[:component_count, :component_count]
    forms = fit_template(segmentation.compute_gradient, QUADRATIC, sample)
    return [form - EXPANSION_PENALTY * global_power for form in forms]


def fit_by_detail(template: Template, degree: int, sample: BrainSample) -> list[Array]:
    """Return the form of the power that `template` explains, with its field fitted only to interior fine detail.

    Smoothing leaves little detail, so the fitted field can be arbitrarily large. In a smoothed run, the
    result is therefore limited to the power that subtracting the prediction removes from the map.
    """
    if sample.segmentation is None or len(sample.interior_indices) < MIN_REGION_VOXEL_COUNT:
        return []
    coefficients = quadratic_forms.fit_coefficients(
        sample.detail.maps, build_design(sample.detail, template, sample.mean_detail, degree)
    )
    design = build_design(sample.brain, template, sample.segmentation.mean, degree)
    predicted_power = quadratic_forms.compute_fitted_power(design, coefficients)
    if not sample.is_smoothed:
        return [sample.subtract_null_bound(predicted_power)]
    explained_power = 2 * compute_shared_power(design, coefficients, sample.maps) - predicted_power
    return [sample.subtract_null_bound(quadratic_forms.compute_minimum(predicted_power, explained_power))]


def fit_by_scalp(template: Template, degree: int, sample: BrainSample) -> list[Array]:
    """Return the form of a map's mean product with `template` times a field that is fitted only to the scalp."""
    if sample.segmentation is None or (scalp := sample.outside_samples.get("scalp")) is None:
        return []
    if sample.is_smoothed:  # A real global signal then has a `gain_in_scalp` of up to 0.7.
        return []
    mean_image = sample.segmentation.mean
    coefficients = quadratic_forms.fit_coefficients(scalp.maps, build_design(scalp, template, mean_image, degree))
    design = build_design(sample.brain, template, mean_image, degree)
    return [sample.subtract_null_bound(compute_shared_power(design, coefficients, sample.maps))]


def compute_shared_power(design: Array, coefficients: Array, maps: Array) -> Array:
    """Return the symmetric form of the mean product of `design @ coefficients` and `maps` (voxel_count, map_count)."""
    products = coefficients.T @ (design.T @ maps) / len(design)
    return np.asarray((products + products.T) / 2)
