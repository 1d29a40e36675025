"""Quadratic forms for a map's roughness, stripes, spatial extent, and power in each tissue and outside the brain.

Each `compute_` function returns forms of shape (component_count, component_count), less the null bound.
The list is empty if the run lacks the input for the metric.
"""

import numpy as np

from fmri_tcca.core import cca, quadratic_forms
from fmri_tcca.core.linalg import Array, take_rows
from fmri_tcca.method.classification.brain_sample import CSF_QUANTILE, MIN_MAP_VOXELS, BrainSample

MAX_LOWEST_ROUGHNESS = 0.75  # Every real run has some map that is smoother than this.
CSF_ROUGHNESS_WEIGHT = 0.2  # Roughness adds to the CSF contrast, because CSF has sharp borders.
COMMON_SIGN_PENALTY = 3  # It cancels a response that all veins have, even with unequal amplitudes.
DARK_QUANTILE = 0.3  # less than the fraction of the brain that is white matter


def compute_roughness(sample: BrainSample) -> list[Array]:
    """Return the form of one minus the correlation between neighbouring voxels."""
    if not sample.axes or not sample.has_white_thermal_noise:
        return []
    component_count = sample.subspace.component_count
    power_form = quadratic_forms.compute_second_moment(sample.maps[:, :component_count])
    roughness_form = sample.roughness[:component_count, :component_count]
    lowest_roughness = cca.solve_symmetric_cca(power_form, roughness_form)[0][-1]
    if lowest_roughness > MAX_LOWEST_ROUGHNESS:
        return []  # No map is smooth, so the neighbour table is wrong or the run has no signal.
    return [sample.subtract_null_bound(sample.roughness)]


def compute_stripiness(sample: BrainSample) -> list[Array]:
    """Return the form of the excess roughness in each direction."""
    return [sample.subtract_null_bound(sample.average_cells(cell_forms)) for cell_forms in sample.stripe_forms]


def compute_end_stripiness(sample: BrainSample) -> list[Array]:
    """Return six forms of the excess roughness for each direction, one for each end of the brain."""
    return [form for cell_forms in sample.stripe_forms for form in sample.compute_end_forms(cell_forms)]


def compute_end_power(sample: BrainSample) -> list[Array]:
    """Return the form of the power per voxel at each of the six ends of the brain."""
    if len(sample.rows) < MIN_MAP_VOXELS:
        return []
    cell_forms = [quadratic_forms.compute_second_moment(take_rows(sample.maps, cell)) for cell in sample.cells]
    return sample.compute_end_forms(np.array(cell_forms))


def pool_end_forms(end_forms: Array) -> Array:
    """Return the form of what is present at both ends of two of the three axes, as in a slice through the brain.

    `end_forms` stacks six forms for each direction. The result is the maximum over the directions.
    """
    grouped_forms = end_forms.reshape(len(end_forms) // 6, 3, 2, *end_forms.shape[1:])  # direction, axis, end
    lower_ends, upper_ends = np.moveaxis(grouped_forms, (2, 1), (0, 1))
    axis_forms = quadratic_forms.compute_minimum(lower_ends, upper_ends)
    return quadratic_forms.reduce_maximum(quadratic_forms.compute_median(*axis_forms))


def compute_scalp_power(sample: BrainSample) -> list[Array]:
    """Return the form of the power per voxel in the scalp."""
    if (scalp := sample.outside_samples.get("scalp")) is None or not sample.has_white_thermal_noise:
        return []
    return [sample.subtract_null_bound(quadratic_forms.compute_second_moment(scalp.maps))]


def compute_background_power(sample: BrainSample) -> list[Array]:
    """Return the form of the power per voxel in each octant of the background."""
    if (background := sample.outside_samples.get("background")) is None or not sample.has_white_thermal_noise:
        return []
    octants = (background.positions > np.median(background.positions, axis=0)) @ [1, 2, 4]
    return [
        sample.subtract_null_bound(quadratic_forms.compute_second_moment(background.maps[octants == octant]))
        for octant in np.unique(octants)
    ]


def compute_dark_power(sample: BrainSample) -> list[Array]:
    """Return the form of the power per voxel where BOLD signal is weakest.

    These are the darkest voxels or, without a mean image, the least noisy ones.
    """
    if len(sample.rows) < MIN_MAP_VOXELS:
        return []
    if sample.segmentation is None:
        levels = sample.noise_std[sample.rows]
    else:
        levels = sample.segmentation.mean[tuple(sample.brain.positions.T)]
    is_dark = levels <= np.quantile(levels, DARK_QUANTILE)
    return [sample.subtract_null_bound(quadratic_forms.compute_second_moment(sample.maps[is_dark]))]


def compute_csf_contrast(sample: BrainSample) -> list[Array]:
    """Return the form of the power in voxels much brighter than their neighbours, less that in the darker half."""
    if sample.segmentation is None:
        return []
    bright_power, dark_power = (
        quadratic_forms.compute_second_moment(sample.maps[mask]) * mask.mean() for mask in sample.contrast_masks
    )
    return [sample.subtract_null_bound(bright_power - dark_power + CSF_ROUGHNESS_WEIGHT * sample.roughness)]


def compute_csf_balance(sample: BrainSample) -> list[Array]:
    """Return the form of the power in bright interior voxels, less the power of their mean and of the brain's mean.

    CSF inflow can mirror a global BOLD response, as in sleep. No such response accompanies cardiac pulsation.
    """
    if sample.segmentation is None:
        return []
    is_bright = sample.contrast_masks[0]
    csf_indices = sample.interior_indices[is_bright[sample.interior_indices]]
    csf_maps = take_rows(sample.maps, csf_indices)
    csf_means = csf_maps.sum(0, float) / max(len(csf_maps), 1)
    form = quadratic_forms.compute_second_moment(csf_maps) - COMMON_SIGN_PENALTY * np.outer(csf_means, csf_means)
    return [sample.subtract_null_bound((1 - CSF_QUANTILE) * form - sample.global_power)]
