"""Canonical correlation analysis (CCA) and whitening."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fmri_tcca.core.linalg import Array, normalise_columns
from fmri_tcca.errors import InputError

RANK_TOLERANCE = 1e-12  # eigenvalues below this fraction of the largest are rounding error


@dataclass(frozen=True)
class Canonical:
    """The canonical correlations of `x` and `y`, with their weights.

    Column k of `(x - x.mean(0)) @ x_weights` and column k of `(y - y.mean(0)) @ y_weights` have unit variance, and
    their correlation is `correlations[k]`.
    """

    correlations: Array  # (variate_count,), in descending order
    x_weights: Array  # (x_variable_count, variate_count)
    y_weights: Array  # (y_variable_count, variate_count)


def compute_whitening_matrix(covariance: Array) -> Array:
    """Return W, of shape (variable_count, rank), such that `W.T @ covariance @ W` is the identity.

    Directions in which `covariance` has no variance are dropped.
    """
    std = np.sqrt(np.diag(covariance)).astype(float)
    std[std == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(std, std))
    is_nonzero = eigenvalues > RANK_TOLERANCE * eigenvalues.max(initial=0)
    whitening_matrix: Array = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero]) / std[:, None]
    return whitening_matrix


def solve_symmetric_cca(within_covariance: Array, between_covariance: Array) -> tuple[Array, Array]:
    """Solve a CCA in which both sets of variables use the same weights.

    The weights w are the stationary points of `(w.T @ between_covariance @ w) / (w.T @ within_covariance @ w)`.
    Return the signed correlations in descending order, and the weights with shape (variable_count, rank).
    """
    whitening_matrix = compute_whitening_matrix(within_covariance)
    whitened_covariance = whitening_matrix.T @ between_covariance @ whitening_matrix
    correlations, rotation = np.linalg.eigh((whitened_covariance + whitened_covariance.T) / 2)
    return correlations[::-1], whitening_matrix @ rotation[:, ::-1]


def cca(x: ArrayLike, y: ArrayLike) -> Canonical:
    """Compute the canonical correlations of two sets of variables, and their weights.

    Parameters
    ----------
    x, y : array
        Each has shape (sample_count, variable_count) or (sample_count,).

    Returns
    -------
    Canonical
        The `correlations` in descending order, and one column of `x_weights` and of `y_weights` for each.

    Examples
    --------
    >>> import fmri_tcca
    >>> fmri_tcca.cca([1, 2, 3, 4], [1, 3, 2, 4]).correlations.round(6)
    array([0.8])
    """
    x_values = validate_samples(x, "x")
    y_values = validate_samples(y, "y")
    if len(x_values) != len(y_values) or len(x_values) < 2:
        raise InputError(
            f"`x` and `y` must have the same number of samples, at least 2; got {len(x_values)} and {len(y_values)}."
        )
    x_centred = centre_samples(x_values)
    y_centred = centre_samples(y_values)
    x_whitening_matrix = compute_whitening_matrix(x_centred.T @ x_centred)
    y_whitening_matrix = compute_whitening_matrix(y_centred.T @ y_centred)
    cross_correlation = (x_centred @ x_whitening_matrix).T @ (y_centred @ y_whitening_matrix)
    left_vectors, correlations, right_vectors = np.linalg.svd(cross_correlation, full_matrices=False)
    x_weights = x_whitening_matrix @ left_vectors
    y_weights = y_whitening_matrix @ right_vectors.T
    signs = compute_skewness_signs(normalise_columns(x_weights))
    return Canonical(np.minimum(correlations, 1), x_weights * signs, y_weights * signs)


def validate_samples(samples: ArrayLike, parameter_name: str) -> Array:
    """Return `samples` in float64, or raise `InputError` unless it is a finite, non-empty vector or matrix."""
    values = np.asarray(samples, float)
    if values.ndim not in (1, 2) or not values.size:
        raise InputError(
            f"`{parameter_name}` must be a non-empty array of shape (sample_count, variable_count) or "
            f"(sample_count,); got {values.shape}."
        )
    if not np.isfinite(values).all():
        raise InputError(f"`{parameter_name}` must be finite; got NaN or infinite values. Drop those samples.")
    return values


def centre_samples(samples: Array) -> Array:
    """Return `samples` as a centred matrix X, scaled so that `X.T @ X` is the sample covariance."""
    sample_count = len(samples)
    centred = (samples - samples.mean(0)).reshape(sample_count, -1)
    return np.asarray(centred / np.sqrt(sample_count - 1))


def compute_skewness_signs(columns: Array) -> Array:
    """Return for each of `columns` the sign, 1 or -1, that makes its third moment and so its peaks positive."""
    third_moments: Array = np.einsum("ik,ik,ik->k", columns, columns, columns)
    return np.where(third_moments < 0, -1, 1)
