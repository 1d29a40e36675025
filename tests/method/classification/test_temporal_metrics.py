"""Tests of the step metric of time courses."""

import numpy as np
import pytest

from fmri_tcca.method import drift, haemodynamics
from fmri_tcca.method.classification import temporal_metrics

VOLUME_COUNT = 160


def compute_step_fraction(time_course, tr_s):
    step_power = temporal_metrics.compute_step_power(time_course[:, None], tr_s).item()
    return step_power / (time_course @ time_course)


@pytest.mark.parametrize(("tr_s", "expected_fraction"), [(0.7, 1), (2, 1), (3, 1), (5, 0)])
def test_step_power_excludes_block_responses(tr_s, expected_fraction):
    """At a TR of 5 s a block response is as abrupt as a step, so neither is counted."""
    square_wave = np.arange(VOLUME_COUNT) % 50 < 25
    stimulus = haemodynamics.build_time_grid(VOLUME_COUNT, tr_s) % 120 < 60
    block_response = haemodynamics.convolve_stimulus(stimulus, VOLUME_COUNT, tr_s)
    noise = 0.01 * np.random.default_rng(0).standard_normal((VOLUME_COUNT, 2))
    time_courses = np.c_[square_wave, block_response] + noise
    trend_basis = drift.build_trend_basis(VOLUME_COUNT)
    time_courses -= trend_basis @ (trend_basis.T @ time_courses)
    assert compute_step_fraction(time_courses[:, 0], tr_s) == pytest.approx(expected_fraction, abs=0.05)
    assert abs(compute_step_fraction(time_courses[:, 1], tr_s)) < 0.02
