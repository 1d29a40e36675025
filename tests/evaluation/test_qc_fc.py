"""Tests of the connectomes and statistics from which a study's QC-FC is computed."""

import numpy as np
import pytest
from scipy import fft, stats

from fmri_tcca.evaluation import qc_fc
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection


def test_connectomes_correlate_band_passed_cube_means():
    """The voxels fill three cubes with 100 each. The last voxel is in a fourth cube, which is too empty to count."""
    series = np.random.default_rng(0).standard_normal((301, 200))
    coordinates_mm = np.c_[np.arange(301) * 0.3, np.zeros((301, 2))]
    context = RunContext(2, VolumeSelection(np.ones(200, bool)), VoxelLayout(301))
    connectomes = qc_fc.compute_cube_connectomes(
        series, series[::-1], coordinates_mm, voxel_volume_mm3=200, context=context
    )

    frequencies_hz = np.arange(200) / 800
    is_in_band = (frequencies_hz > 0.008) & (frequencies_hz <= 0.1)
    cube_means = series[:300].reshape(3, 100, 200).mean(axis=1)
    filtered_means = fft.idct(fft.dct(cube_means) * is_in_band)
    expected_correlations = np.corrcoef(filtered_means)[np.triu_indices(3, 1)]
    assert connectomes["regions"] == [[0, 0, 0], [1, 0, 0], [2, 0, 0]]
    assert connectomes["after"] != connectomes["before"]
    np.testing.assert_allclose(connectomes["before"], expected_correlations, atol=0.01)


def test_qc_fc_matches_scipy_and_null_distribution():
    rng = np.random.default_rng(0)
    regions = np.indices((3, 3, 2)).reshape(3, -1).T
    row_indices, column_indices = np.triu_indices(len(regions), 1)
    distances = np.linalg.norm(regions[row_indices] - regions[column_indices], axis=1)
    displacements_mm = rng.random(40)
    fisher_z_after = 0.1 * rng.standard_normal((40, len(distances)))
    fisher_z_before = fisher_z_after + 0.3 * displacements_mm[:, None] / distances
    participants = [
        [{"regions": regions.tolist(), "before": np.tanh(before), "after": np.tanh(after)}]
        for before, after in zip(fisher_z_before, fisher_z_after)
    ]
    result = qc_fc.compute_qc_fc(participants, displacements_mm, regions)

    expected_correlations = stats.pearsonr(fisher_z_before, displacements_mm[:, None], axis=0).statistic
    expected_distance_dependence = stats.spearmanr(expected_correlations, distances).statistic
    assert result.before.median == pytest.approx(np.median(abs(expected_correlations)), rel=1e-5)
    assert result.before.distance_dependence == pytest.approx(expected_distance_dependence)
    assert result.null_bound.median == pytest.approx(0.128, abs=0.025)
    assert result.null_bound.distance_dependence == pytest.approx(1.96 / np.sqrt(len(distances)), abs=0.025)
