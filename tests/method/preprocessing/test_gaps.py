"""Detection of invalid values in a voxel's series."""

import numpy as np

from fmri_tcca.method.preprocessing.gaps import find_gaps


def test_zero_padding_detected_in_dim_voxel():
    series = 1000 + 10 * np.random.default_rng(0).standard_normal((50, 100), "f4")
    series[7] -= 880
    series[7, 80:] = 0
    gaps = find_gaps(series)
    assert gaps.rows.tolist() == [7]
    assert np.flatnonzero(gaps.is_missing[0]).tolist() == list(range(80, 100))


def test_peaks_of_smooth_demeaned_series_are_not_gaps():
    """The peaks exceed 20 median first differences, and the outlier supplies an abrupt change."""
    series = np.tile(np.sin(np.arange(600) / 30), (3, 1))
    series[0, 300] = 50
    gaps = find_gaps(series)
    assert gaps.rows.tolist() == [0]
    assert np.flatnonzero(gaps.is_missing[0]).tolist() == [300]
