"""The selection of censored volumes, and the filter on the motion parameters."""

import numpy as np
import pytest
from scipy import ndimage, signal

from fmri_tcca import InputError
from fmri_tcca.method.diagnostics.quality import compute_framewise_displacement
from fmri_tcca.method.preprocessing import censoring
from fmri_tcca.method.run_context import Regressors
from fmri_tcca.parameters import Settings


@pytest.mark.parametrize("padding", [0, 1, 3, 40])
def test_padding_dilates_union_within_each_run(padding):
    displacement, dvars, listed = np.random.default_rng(padding).random((3, 60, 1)) ** 20
    displacement[[0, 25]] = dvars[24] = 1
    regressors = Regressors(displacement=displacement, dvars=2 * dvars, listed=1.0 * (listed > 0.5))
    settings = Settings(censor=0.5, censor_dvars=1, censor_padding=padding)
    is_flagged = censoring.find_flagged_volumes(regressors, settings, [slice(0, 25), slice(25, 60)])

    is_selected = (np.maximum(displacement, dvars) > 0.5)[:, 0]
    is_selected[[0, 25]] = False
    is_selected |= listed[:, 0] > 0.5
    expected = [ndimage.binary_dilation(run, np.ones(2 * padding + 1)) for run in np.split(is_selected, [25])]
    np.testing.assert_array_equal(is_flagged, np.concatenate(expected))


def test_unaliased_gains_match_butterworth_filter():
    frequencies_bpm = np.arange(301) / 600 * 60 / 0.5
    _, response = signal.freqs(*signal.butter(4, (12, 20), "bandstop", analog=True), frequencies_bpm)
    np.testing.assert_allclose(censoring.compute_band_stop_gains(300, 0.5, (12, 20)), abs(response) ** 2, atol=1e-6)


@pytest.mark.parametrize("tr_s", [0.72, 1.5, 2, 2.5])
def test_filter_removes_aliased_respiration_and_keeps_abrupt_motion(tr_s):
    times_s = tr_s * np.arange(300)
    motion = np.zeros((300, 6))
    motion[:, 1] = 0.3 * np.sin(2 * np.pi * 17.5 / 60 * times_s)
    motion[150:, 2] = 1
    filtered, _ = censoring.filter_motion(motion, tr_s, (15, 20))
    displacement_mm = compute_framewise_displacement(filtered)
    assert np.median(displacement_mm) < 0.05 * np.median(compute_framewise_displacement(motion))
    assert displacement_mm.argmax() == 149
    assert displacement_mm.max() > 0.5


def test_wide_alias_warns_or_is_rejected():
    motion = np.zeros((100, 6))
    assert not censoring.filter_motion(motion, 2, (12, 20))[1]
    assert "hides much real motion" in censoring.filter_motion(motion, 2.5, (12, 20))[1][0]
    with pytest.raises(InputError, match="omit `motion_filter`"):
        censoring.filter_motion(motion, 4, (12, 24))
