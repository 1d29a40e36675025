"""The fit of signal decay over echo time: its S0 weights and its plausibility checks."""

import numpy as np
import pytest

from fmri_tcca.method.preprocessing.decay import Decay


def make_decay(times_s, means):
    """Return a decay with every echo valid, from `times_s` (echo_count, 1) and `means` (echo_count, voxel_count)."""
    return Decay(times_s, means, np.ones(means.shape, bool))


def test_s0_weights_cancel_r2_star_changes():
    """The weights give the intercept of a weighted least-squares fit of fractional change against echo time."""
    rng = np.random.default_rng(0)
    voxel_count = 50
    times_s = np.array([0.013, 0.031, 0.049])[:, None]
    s0 = rng.uniform(500, 2000, voxel_count)
    t2_star_s = rng.uniform(0.02, 0.08, voxel_count)
    means = s0 * np.exp(-times_s / t2_star_s)

    s0_weights = make_decay(times_s, means).s0_weights

    for voxel_weights, voxel_means in zip(s0_weights.T, means.T, strict=True):
        fractional_changes = rng.standard_normal(3)
        expected_intercept = np.polyfit(times_s.ravel(), fractional_changes, 1, w=voxel_means)[1]
        assert voxel_weights @ (fractional_changes * voxel_means) == pytest.approx(expected_intercept)
    np.testing.assert_allclose((s0_weights * means * times_s).sum(0), 0, atol=1e-12)


@pytest.mark.parametrize(
    "echo_times_s", [[0.014, 0.033, 0.052], [0.003, 0.015, 0.04], [0.012, 0.028, 0.044, 0.06, 0.076]]
)
@pytest.mark.parametrize(
    "compute_signal",
    [
        lambda time_s: 0.75 * np.exp(-time_s / 0.045) + 0.25 * np.exp(-time_s / 0.5),
        lambda time_s: 0.85 * np.exp(-time_s / 0.05) + 0.15 * np.exp(-time_s / 0.01),
        lambda time_s: np.exp(-time_s / 0.05) * np.sinc(6 * time_s),
    ],
    ids=["CSF partial volume", "myelin water", "through-plane dephasing"],
)
def test_physical_non_exponential_decay_accepted(echo_times_s, compute_signal):
    times_s = np.array(echo_times_s)[:, None]
    decay = make_decay(times_s, compute_signal(times_s) * np.linspace(800, 1200, 50))
    assert decay.find_non_decaying_pair() is None
    assert decay.find_non_exponential_triple() is None
