"""Tests of the principal axes against the singular value decomposition."""

import numpy as np
import pytest

from fmri_tcca.core import pca


@pytest.mark.parametrize("volume_count", [200, pca.MAX_GRAM_COLUMNS + 100], ids=["gram", "krylov"])
def test_leading_axes_match_svd(volume_count):
    voxel_count = 600
    rank = 5
    rng = np.random.default_rng(0)
    maps = rng.standard_normal((voxel_count, rank)) * [2, 1.5, 1, 0.7, 0.5]
    series = maps @ rng.standard_normal((rank, volume_count))
    series += rng.standard_normal(series.shape)
    axes, variances = pca.compute_leading_axes(series.astype(np.float32), rank)
    _, singular_values, right_vectors = np.linalg.svd(series, full_matrices=False)
    np.testing.assert_allclose(abs(right_vectors[:rank] @ axes[:, :rank]), np.eye(rank), atol=1e-3)
    np.testing.assert_allclose(variances[:rank], singular_values[:rank] ** 2 / voxel_count, rtol=1e-4)


def test_two_gram_passes_orthonormalise_ill_conditioned_columns():
    rng = np.random.default_rng(0)
    expected_basis = np.linalg.qr(rng.standard_normal((300, 6)))[0]
    columns = expected_basis * np.logspace(0, -5, 6) @ np.linalg.qr(rng.standard_normal((8, 6)))[0].T
    basis = pca.orthonormalise_by_gram_matrix(pca.orthonormalise_by_gram_matrix(columns))
    np.testing.assert_allclose(basis.T @ basis, np.eye(6), atol=1e-12)
    np.testing.assert_allclose(basis @ basis.T, expected_basis @ expected_basis.T, atol=1e-9)


def test_approximate_axes_match_svd():
    """The axes above the noise are accurate in any row order, and no variance is overestimated."""
    rank = 4
    axis_count = 12
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((900, rank)) * [2, 1, 0.6, 0.4] @ rng.standard_normal((rank, 150))
    matrix += rng.standard_normal(matrix.shape)
    _, singular_values, right_vectors = np.linalg.svd(matrix, full_matrices=False)
    expected_variances = singular_values[:axis_count] ** 2 / len(matrix)

    axes, variances = pca.approximate_leading_axes(matrix.astype(np.float32), axis_count)
    np.testing.assert_allclose(axes.T @ axes, np.eye(axis_count), atol=1e-6)
    np.testing.assert_allclose(abs(right_vectors[:rank] @ axes[:, :rank]), np.eye(rank), atol=1e-3)
    np.testing.assert_allclose(variances[:rank], expected_variances[:rank], rtol=1e-3)
    assert (variances <= 1.0001 * expected_variances).all()

    _, shuffled_variances = pca.approximate_leading_axes(rng.permutation(matrix).astype(np.float32), axis_count)
    np.testing.assert_allclose(shuffled_variances, variances, rtol=1e-3)


@pytest.mark.parametrize("rank", [0, 2])
def test_approximate_axes_of_rank_deficient_matrix(rank):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((200, rank)) @ rng.standard_normal((rank, 30))
    axes, variances = pca.approximate_leading_axes(matrix.astype(np.float32), 6)
    np.testing.assert_allclose(matrix @ axes @ axes.T, matrix, atol=1e-4)
    assert variances.sum() == pytest.approx((matrix**2).sum() / len(matrix), rel=1e-4)
