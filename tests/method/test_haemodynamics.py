"""Tests of the haemodynamic response and its stopband against nilearn's SPM response."""

import numpy as np
import pytest
from nilearn.glm.first_level import spm_hrf

from fmri_tcca.method import haemodynamics
from fmri_tcca.method.lags import RESPONSE_POWER_CUTOFF


def test_hrf_matches_spm():
    assert np.corrcoef(haemodynamics.sample_hrf(), spm_hrf(1, 20))[0, 1] > 0.999


@pytest.mark.parametrize("tr_s", [0.5, 1, 2, 3, 4, 6])
def test_stopband_excludes_most_response_power(tr_s):
    """A white noise stimulus represents an event-related design, which has the fastest BOLD signal."""
    sampling_rate_hz = 10
    stimulus = np.random.default_rng(0).standard_normal(400_000)
    response = np.convolve(stimulus, spm_hrf(1, sampling_rate_hz))
    sampled_response = response[:: int(sampling_rate_hz * tr_s)]
    power = abs(np.fft.rfft(sampled_response)) ** 2
    stopband_weights = haemodynamics.compute_stopband_weights(len(power) - 1, tr_s, RESPONSE_POWER_CUTOFF)
    assert np.average(stopband_weights, weights=power) < 0.25
