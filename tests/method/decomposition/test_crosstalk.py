"""Tests of the crosstalk estimate between a noise time course and a signal time course."""

import numpy as np
import pytest
from helpers import simulate_autoregressive

from fmri_tcca.method.decomposition import crosstalk

TR_S = 2.0
PRIOR_VARIANCE = np.full((1, 1), 0.008)


def estimate_injected_crosstalk(noise, signal, into_noise, into_signal):
    """Mix `noise` and `signal` with the coefficients `into_noise` and `into_signal`, and return their estimates."""
    mixed_noise = noise + into_noise * signal
    mixed_signal = signal + into_signal * noise
    estimates = crosstalk.estimate_crosstalk(
        mixed_noise[:, None], mixed_signal[:, None], TR_S, PRIOR_VARIANCE, PRIOR_VARIANCE
    )
    return [estimate.item() for estimate in estimates]


def test_crosstalk_into_weak_artefact_estimated():
    noise, signal = simulate_autoregressive(np.random.default_rng(1), [0.7, 0.7], 160).T
    into_noise, into_signal = estimate_injected_crosstalk(noise, 10 * signal, into_noise=0.1, into_signal=0)
    assert into_noise == pytest.approx(0.1, abs=0.06)
    assert abs(into_signal) < 0.05


def test_crosstalk_into_weak_network_estimated():
    noise, signal = simulate_autoregressive(np.random.default_rng(1), [0.7, 0.7], 160).T
    into_noise, into_signal = estimate_injected_crosstalk(20 * noise, signal, into_noise=0, into_signal=0.05)
    assert into_signal == pytest.approx(0.05, abs=0.03)
    assert abs(into_noise) < 0.05


@pytest.mark.parametrize(("into_noise", "into_signal"), [(0.15, 0), (0, 0.15), (-0.1, 0.1)])
def test_distinct_spectra_determine_crosstalk_direction(into_noise, into_signal):
    noise, signal = simulate_autoregressive(np.random.default_rng(2), [-0.9, 0.85], 600).T
    estimates = estimate_injected_crosstalk(noise, signal, into_noise, into_signal)
    assert estimates == pytest.approx([into_noise, into_signal], abs=0.04)
