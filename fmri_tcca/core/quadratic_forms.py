"""Quadratic forms: symmetric matrices F that assign the value `u.T @ F @ u` to each linear combination u of maps.

The functions that take forms also accept stacks of them, with shape (..., map_count, map_count).
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from fmri_tcca.core.linalg import Array

RANK_TOLERANCE = 1e-6  # relative eigenvalue below which patterns are collinear


def compute_second_moment(maps: Array) -> Array:
    """Return the float64 form for the mean square over voxels of `maps`, which has shape (voxel_count, map_count)."""
    return np.asarray(maps.T @ maps / max(len(maps), 1), float)


def fit_coefficients(maps: Array, patterns: Array) -> Array:
    """Return the least-squares coefficients of `maps` on `patterns`, with shape (pattern_count, map_count).

    Both arguments have one row per voxel.
    """
    cross_moment = np.asarray(patterns.T @ maps, float) / max(len(maps), 1)
    inverse_moment = np.linalg.pinv(compute_second_moment(patterns), RANK_TOLERANCE, hermitian=True)
    coefficients: Array = inverse_moment @ cross_moment
    return coefficients


def compute_fitted_power(patterns: Array, coefficients: Array) -> Array:
    """Return the form for the mean square of the fitted maps `patterns @ coefficients`."""
    form: Array = coefficients.T @ compute_second_moment(patterns) @ coefficients
    return form


def map_eigenvalues(form: Array, function: Callable[[Array], Array]) -> Array:
    """Return `form` with `function` applied to its eigenvalues, and the same eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(form)
    mapped_form: Array = eigenvectors * function(eigenvalues)[..., None, :] @ eigenvectors.mT
    return mapped_form


def compute_maximum(first: Array, second: Array) -> Array:
    """Return a form that is an upper bound of both forms for every u, and their maximum if they are 1 × 1."""
    maximum: Array = (first + second + map_eigenvalues(first - second, np.abs)) / 2
    return maximum


def compute_minimum(first: Array, second: Array) -> Array:
    """Return a form that is a lower bound of both forms for every u, and their minimum if they are 1 × 1."""
    return -compute_maximum(-first, -second)


def reduce_maximum(forms: Array) -> Array:
    """Return an upper bound of all `forms`, by applying `compute_maximum` along the first axis."""
    return reduce(compute_maximum, forms)


def compute_median(first: Array, second: Array, third: Array) -> Array:
    """Return the matrix analogue of the median of three forms, which is exact if they are 1 × 1."""
    lower = compute_minimum(first, second)
    upper = compute_maximum(first, second)
    return compute_maximum(lower, compute_minimum(upper, third))
