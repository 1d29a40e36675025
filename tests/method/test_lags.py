"""Tests of the lags and lag weights that follow from the TR, against periodograms."""

import numpy as np
import pytest
from helpers import correlate_columns, simulate_autoregressive
from scipy import signal, stats

from fmri_tcca.method import lags

REPETITION_TIMES_S = [0.4, 0.72, 1.3, 2.0, 3.0]
VOLUME_COUNT = 3000


def compute_expected_fraction(time_courses, tr_s):
    """Return the fraction of each column's periodogram at which the sampled double-gamma response has little power."""
    frequencies_hz, power = signal.periodogram(time_courses, 1 / tr_s, axis=0)
    # The mean over sampling phases includes the aliases.
    times_s = np.arange(0, 32, tr_s) + np.linspace(0, tr_s, 10, endpoint=False)[:, None]
    responses = stats.gamma.pdf(times_s, 6) - stats.gamma.pdf(times_s, 16) / 6
    response_power = np.mean(abs(np.fft.rfft(responses, len(time_courses))) ** 2, axis=0)
    assert len(response_power) == len(frequencies_hz)
    relative_power = response_power / response_power.max()
    stopband_weights = 1 / (1 + (relative_power / lags.RESPONSE_POWER_CUTOFF) ** 2)
    return stopband_weights @ power / power.sum(0)


def make_sinusoids(frequencies_hz, tr_s):
    """Return one sinusoid for each of `frequencies_hz`, with shape (VOLUME_COUNT, frequency_count)."""
    return np.sin(2 * np.pi * tr_s * np.outer(np.arange(VOLUME_COUNT), frequencies_hz) + 1)


@pytest.mark.parametrize("tr_s", REPETITION_TIMES_S)
def test_high_frequency_fraction_matches_periodogram(tr_s):
    broadband = simulate_autoregressive(np.random.default_rng(0), [0.95, 0.6, 0, -0.6], VOLUME_COUNT)
    time_courses = np.c_[broadband, make_sinusoids([0.03, 0.08, 0.1, 0.16], tr_s)]
    fractions = lags.choose_lags(tr_s).compute_high_frequency_fraction(time_courses)
    np.testing.assert_allclose(fractions, compute_expected_fraction(time_courses, tr_s), atol=0.05)


@pytest.mark.parametrize("tr_s", REPETITION_TIMES_S)
def test_white_fraction_matches_white_noise(tr_s):
    white_noise = np.random.default_rng(0).standard_normal((VOLUME_COUNT, 20))
    expected = compute_expected_fraction(white_noise, tr_s).mean()
    assert lags.choose_lags(tr_s).white_fraction == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("tr_s", REPETITION_TIMES_S)
def test_lags_span_fixed_duration(tr_s):
    chosen_lags = lags.choose_lags(tr_s).lags
    assert chosen_lags == tuple(range(1, len(chosen_lags) + 1))
    assert lags.MAX_LAG_S - tr_s < chosen_lags[-1] * tr_s <= lags.MAX_LAG_S


@pytest.mark.parametrize("tr_s", REPETITION_TIMES_S[:-1])
def test_cutoff_frequency_independent_of_tr(tr_s):
    cutoff_hz = lags.find_cutoff_frequency(tr_s)
    assert cutoff_hz == pytest.approx(0.1, abs=0.005)
    fraction = lags.choose_lags(tr_s).compute_high_frequency_fraction(make_sinusoids([cutoff_hz], tr_s))
    assert fraction.item() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("tr_s", [5.0, 20.0])
def test_long_tr_has_no_high_frequency_band(tr_s):
    assert lags.find_cutoff_frequency(tr_s) is None
    nyquist_oscillation = (-1.0) ** np.arange(100)[:, None]
    assert lags.choose_lags(tr_s).compute_high_frequency_fraction(nyquist_oscillation).item() < 0.25


@pytest.mark.parametrize("tr_s", REPETITION_TIMES_S[:-1])
def test_cca_orders_sources_by_frequency_band(tr_s):
    sources = make_sinusoids([0.04, 0.1, 0.21], tr_s)
    mixtures = sources @ np.random.default_rng(0).standard_normal((3, 3))
    variates = mixtures @ lags.choose_lags(tr_s).fit_cca(mixtures)
    assert np.diag(correlate_columns(variates, sources)).min() > 0.999


def test_lags_longer_than_run_are_ignored():
    """At a TR of 0.1 s, most lags exceed a run of 40 volumes."""
    time_courses = np.random.default_rng(0).standard_normal((40, 3))
    assert np.isfinite(lags.choose_lags(0.1).compute_high_frequency_fraction(time_courses)).all()
