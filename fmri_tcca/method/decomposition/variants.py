"""The methods of `decompose`. Each computes weights for the principal maps, one column per component, in rank order."""

import warnings
from collections.abc import Sequence

import numpy as np
lazy from sklearn.decomposition import FastICA

from fmri_tcca.core import continuum, temporal_cca
from fmri_tcca.core.linalg import Array
from fmri_tcca.method.decomposition.unmixing import ComponentSample, fit_spatial_cca

MAX_DEFAULT_COMPONENTS = 24  # See `choose_component_count`.
MIN_SAMPLES_PER_COMPONENT = 8  # both volumes and voxels


def choose_component_count(voxel_count: int, volume_count: int) -> int:
    """Return the default number of components for `decompose`.

    It is low because many components would include sources of similar autocorrelation, which no later step unmixes.
    """
    max_count = min(voxel_count, volume_count) // MIN_SAMPLES_PER_COMPONENT
    return max(2, min(MAX_DEFAULT_COMPONENTS, max_count))


def compute_map_weights(
    method: str, sample: ComponentSample, variances: Array, lags: Sequence[int], alphas: Sequence[float]
) -> Array:
    """Return the weights by which `method` combines the principal maps of `sample`.

    `variances` has shape (component_count,), and `lags` are in volumes. Only the continuum method uses `alphas`.
    """
    if method == "temporal":
        temporal_weights = temporal_cca.fit_temporal_cca(sample.time_courses, lags)[1]
        return np.linalg.pinv(temporal_weights).T
    if method == "spatial":
        return fit_spatial_cca(sample)
    if method == "ica":
        return fit_ica(sample)
    fixed_alphas = {"pca": [0.0], "pls": [continuum.LAGGED_PLS_ALPHA]}
    return fit_continuum(sample.time_courses, variances, lags, fixed_alphas.get(method, alphas))


def fit_continuum(time_courses: Array, variances: Array, lags: Sequence[int], alphas: Sequence[float]) -> Array:
    """Return the map weights of the continuum decomposition.

    With a single alpha, the components are ranked by the criterion times the sign of their autocorrelation.
    With one alpha for each component, they keep the order of `alphas`.
    """
    lagged_covariance = temporal_cca.compute_lagged_covariance(time_courses, lags)
    if len(alphas) > 1:
        return continuum.fit_lagged_weights(variances, lagged_covariance, alphas)
    alpha = alphas[0]
    weights = continuum.fit_lagged_weights(variances, lagged_covariance, [alpha] * len(variances))
    autocorrelations = np.einsum("ik,ij,jk->k", weights, lagged_covariance, weights)
    component_variances = 1 / (weights.T**2 @ (1 / variances))
    criterion_values = np.exp(continuum.compute_log_criterion(autocorrelations, component_variances, alpha))
    signs = np.sign(autocorrelations) if alpha else 1
    return weights[:, np.argsort(-criterion_values * signs, kind="stable")]


def fit_ica(sample: ComponentSample) -> Array:
    """Return the map weights of scikit-learn's FastICA on the maps, in descending order of autocorrelation."""
    # Gaussian maps have no optimal rotation, so convergence warnings are expected.
    with warnings.catch_warnings(action="ignore"):
        ica = FastICA(whiten_solver="eigh", random_state=0).fit(sample.maps)
    autocorrelations = temporal_cca.compute_autocorrelation(sample.time_courses @ ica.mixing_)
    weights: Array = ica.components_.T[:, np.argsort(-autocorrelations, kind="stable")]
    return weights
