"""The audit's first-level GLM, against statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import simulate_autoregressive
from scipy.linalg import block_diag

from fmri_tcca.evaluation import glm
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.method import drift

TR_S = 2


def test_ar1_fit_matches_statsmodels():
    rng = np.random.default_rng(0)
    volume_count = 300
    designs = DesignGenerator(rng, volume_count, TR_S).draw_tasks(2)
    series = simulate_autoregressive(rng, [0.1, 0.4, 0.6], volume_count).T + 0.3 * designs[:, 0]
    effects, t_values = glm.fit_glm(series, designs, TR_S)

    drift_basis = drift.build_cosine_basis(volume_count, TR_S, 128)
    lags = abs(np.subtract.outer(range(volume_count), range(volume_count)))
    for voxel_index, voxel_series in enumerate(series):
        residuals = sm.OLS(voxel_series, drift_basis).fit().resid
        ar_coefficient = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
        expected = sm.GLS(voxel_series, np.c_[designs[:, 0], drift_basis], ar_coefficient**lags).fit()
        assert effects[voxel_index, 0] == pytest.approx(expected.params[0], rel=0.05)
        assert t_values[voxel_index, 0] == pytest.approx(expected.tvalues[0], rel=0.05)


def test_concatenated_fit_matches_statsmodels():
    rng = np.random.default_rng(0)
    run_lengths = [60, 60]
    design = rng.standard_normal((120, 1))
    run_trends = block_diag(*(np.vander(np.linspace(-1, 1, length), 3) for length in run_lengths))
    series = 2 * design[:, 0] + run_trends @ rng.normal(0, 50, 6) + rng.standard_normal(120)
    effects, t_values = glm.fit_glm(series[None], design, TR_S, glm.build_drift_basis(run_lengths, TR_S))
    expected = sm.OLS(series, np.c_[design, run_trends]).fit()
    assert effects.item() == pytest.approx(expected.params[0], rel=0.05)
    assert t_values.item() == pytest.approx(expected.tvalues[0], rel=0.05)
