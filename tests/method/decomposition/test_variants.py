"""Tests of the methods of `decompose`, against scikit-learn and their defining properties."""

import numpy as np
import pytest
from helpers import correlate_columns, get_data, make_image
from sklearn.decomposition import PCA

import fmri_tcca
from fmri_tcca.method.preprocessing.standardisation import standardise_series
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import DECOMPOSE_METHODS

COMPONENT_COUNT = 8


@pytest.fixture(scope="module")
def standardised_series(small_simulation, small_result):
    """The series that `decompose` analyses for `small_simulation`, of shape (voxel_count, volume_count)."""
    series = get_data(small_simulation.bold)[get_data(small_result.mask) > 0]
    context = RunContext(2.0, VolumeSelection(np.ones(72, bool)), VoxelLayout(len(series)))
    standardise_series(series, context)
    return series.astype(float)


def fit_time_courses(simulation, **options):
    return fmri_tcca.decompose(simulation.bold, components=COMPONENT_COUNT, **options).mixing


@pytest.mark.parametrize(("alpha", "method"), [(0, "pca"), (1 / 3, "pls"), (1, "temporal")])
def test_continuum_reproduces_named_methods(small_simulation, alpha, method):
    time_courses = fit_time_courses(small_simulation, method="continuum", alpha=alpha)
    expected = fit_time_courses(small_simulation, method=method)
    np.testing.assert_allclose(time_courses, expected, atol=1e-4)


def test_pca_matches_scikit_learn(small_simulation, standardised_series):
    result = fmri_tcca.decompose(small_simulation.bold, method="pca", components=COMPONENT_COUNT)
    reference_pca = PCA(COMPONENT_COUNT, svd_solver="full")
    expected_scores = reference_pca.fit_transform(standardised_series.T)
    assert np.diag(correlate_columns(result.mixing, expected_scores)).min() > 0.9999
    np.testing.assert_allclose(result.metrics["variance_share"], reference_pca.explained_variance_ratio_, rtol=1e-3)


def test_pls_maximises_lagged_covariance(small_simulation, standardised_series):
    scores = PCA(COMPONENT_COUNT, svd_solver="full").fit_transform(standardised_series.T)
    lagged_covariance = scores[1:].T @ scores[:-1] + scores[:-1].T @ scores[1:]
    expected = scores @ np.linalg.eigh(lagged_covariance).eigenvectors[:, -1]
    first_time_course = fit_time_courses(small_simulation, method="pls")[:, 0]
    assert correlate_columns(first_time_course, expected).item() > 0.9999


def test_continuum_accepts_alpha_per_component(small_simulation):
    time_courses = fmri_tcca.decompose(small_simulation.bold, method="continuum", alpha=[0, 1, 0.5]).mixing
    principal_time_courses = fit_time_courses(small_simulation, method="pca")
    assert time_courses.shape[1] == 3
    assert correlate_columns(time_courses[:, 0], principal_time_courses[:, 0]).item() > 0.9999


@pytest.mark.parametrize("method", DECOMPOSE_METHODS)
def test_method_spans_principal_subspace_deterministically(small_simulation, method):
    time_courses = fit_time_courses(small_simulation, method=method)
    principal_basis = fit_time_courses(small_simulation, method="pca")
    np.testing.assert_allclose(principal_basis @ principal_basis.T @ time_courses, time_courses, atol=1e-4)
    np.testing.assert_array_equal(time_courses, fit_time_courses(small_simulation, method=method))
    if method not in ("spatial", "ica"):
        np.testing.assert_allclose(time_courses.T @ time_courses, np.eye(COMPONENT_COUNT), atol=1e-4)


def test_spatial_cca_ranks_smooth_map_first(small_simulation):
    shape = (12, 12, 12)
    rng = np.random.default_rng(0)
    white_noise_map = rng.standard_normal(shape)
    smooth_map = np.sin(np.indices(shape).sum(0) / 4)
    maps = np.stack([white_noise_map, smooth_map], -1)
    time_courses = rng.standard_normal((80, 2))
    data = 100 + maps @ time_courses.T + rng.standard_normal((*shape, 80))
    result = fmri_tcca.decompose(make_image(small_simulation.bold, data), method="spatial", components=2)
    assert correlate_columns(result.mixing[:, 0], time_courses[:, 1]).item() > 0.95


def test_p_values_distinguish_signal_from_noise(large_simulation, small_simulation):
    white_noise = 100 + np.random.default_rng(0).standard_normal((12, 12, 12, 100))
    noise_result = fmri_tcca.decompose(make_image(small_simulation.bold, white_noise))
    signal_result = fmri_tcca.decompose(large_simulation.bold, lag=[1, 2])
    assert min(noise_result.metrics["p_value"]) > 0.05
    assert signal_result.metrics["p_value"][0] < 0.01


@pytest.mark.parametrize(
    ("options", "parameter_name"),
    [
        ({"components": 71}, "components"),
        ({"lag": 40}, "lag"),
        ({"lag": 0}, "lag"),
        ({"alpha": 0.5}, "alpha"),
        ({"method": "continuum", "alpha": 2}, "alpha"),
    ],
)
def test_decompose_rejects_invalid_options(small_simulation, options, parameter_name):
    with pytest.raises(fmri_tcca.TccaError, match=f"`{parameter_name}`"):
        fmri_tcca.decompose(small_simulation.bold, **options)
