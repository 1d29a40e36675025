"""The null variance of Fisher's z, against false-positive rates and closed-form values."""

import numpy as np
import pytest
from helpers import simulate_autoregressive

from fmri_tcca.core.correlation_variance import estimate_fisher_z_variance
from fmri_tcca.errors import InputError
from fmri_tcca.method.removal import filters
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import Settings

REGION_COUNT = 300
BAND_PASS = Settings(high_pass=0.008, low_pass=0.1)


def draw_keep_mask(rng, volume_count, censored_fraction):
    """Censor segments of 1 to 6 volumes until `censored_fraction` is reached."""
    keep = np.ones(volume_count, bool)
    while 1 - keep.mean() < censored_fraction:
        start = rng.integers(volume_count)
        keep[start : start + rng.integers(1, 7)] = False
    return keep


@pytest.mark.parametrize(
    ("volume_count", "tr_s", "ar_range", "settings", "censored_fraction"),
    [
        (60, 2, (0, 0), Settings(), 0),
        (200, 2, (0.8, 0.8), Settings(), 0),
        (200, 2, (-0.3, 0.9), Settings(), 0.2),
        (200, 2, (0.6, 0.6), BAND_PASS, 0),
        (200, 2, (0.3, 0.8), BAND_PASS, 0.2),
        (200, 2, (0.8, 0.8), BAND_PASS, 0.4),
        (110, 1.16, (0.8, 0.8), BAND_PASS, 0),
        (600, 0.72, (0.9, 0.97), BAND_PASS, 0.2),
    ],
)
def test_false_positive_rate_is_nominal(volume_count, tr_s, ar_range, settings, censored_fraction):
    rng = np.random.default_rng(0)
    keep = draw_keep_mask(rng, volume_count, censored_fraction)
    noise = simulate_autoregressive(rng, rng.uniform(*ar_range, REGION_COUNT), volume_count + 100)[100:]
    context = RunContext(tr_s, VolumeSelection(keep), VoxelLayout(REGION_COUNT))
    apply_band_pass = filters.build_band_pass(context, settings)
    series = apply_band_pass(noise)
    edges = np.triu_indices(REGION_COUNT, 1)
    fisher_z = np.arctanh(np.corrcoef(series[keep].T)[edges])
    z_scores = fisher_z / np.sqrt(estimate_fisher_z_variance(series, keep)[edges])
    assert 0.04 < np.mean(abs(z_scores) > 1.96) < 0.06
    assert np.mean(abs(z_scores) > 3.29) < 0.003


def test_ar1_variance_matches_closed_form():
    series = simulate_autoregressive(np.random.default_rng(0), [0.8, 0.5], 50_000)
    expected_variance = (1 + 0.8 * 0.5) / (1 - 0.8 * 0.5) / 50_000
    assert estimate_fisher_z_variance(series)[0, 1] == pytest.approx(expected_variance, rel=0.05)


def test_variance_ignores_censored_values_offset_and_scale():
    rng = np.random.default_rng(0)
    series = rng.standard_normal((100, 3))
    keep = draw_keep_mask(rng, 100, 0.2)
    transformed = np.where(keep[:, None], 1000 + series * [1, 10, 100], np.nan)
    expected_variance = estimate_fisher_z_variance(series, keep)
    np.testing.assert_allclose(estimate_fisher_z_variance(transformed, keep.astype(int)), expected_variance)


def test_diagonal_and_constant_series_give_nan():
    series = np.c_[np.random.default_rng(0).standard_normal((50, 2)), np.full(50, 0.1)]
    assert np.argwhere(np.isfinite(estimate_fisher_z_variance(series))).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("series", "keep", "message"),
    [
        (np.ones(10), None, "must have shape"),
        (np.eye(10), np.ones(8), "each of the 10 rows"),
        (np.eye(10), np.arange(10), "not indices"),
        (np.eye(10), np.arange(10) < 3, "at least 4 kept volumes; got 3"),
        (np.full((10, 2), np.nan), None, "NaN or infinite"),
    ],
)
def test_invalid_input_is_rejected(series, keep, message):
    with pytest.raises(InputError, match=message):
        estimate_fisher_z_variance(series, keep)
