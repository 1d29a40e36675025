"""Cross-validation of continuum regression over contiguous blocks of time."""

import numpy as np
from core.regression_data import simulate_regression_data

from fmri_tcca.core import regression


def test_folds_cover_samples_and_respect_gap():
    volume_indices = np.delete(np.arange(103), [7, 50])
    folds = regression.split_folds(volume_indices, fold_count=5, gap=6)
    assert np.concatenate([test_rows for _, test_rows in folds]).tolist() == list(range(101))
    for train_rows, test_rows in folds:
        distances = abs(volume_indices[train_rows, None] - volume_indices[test_rows])
        assert distances.min() > 6


def test_prediction_ignores_held_out_response():
    """Neither the search for alphas nor the fit may use the test block, which is the first 20 samples."""
    x, y = simulate_regression_data(4, sample_count=100)
    volume_indices = np.arange(100)
    gap = 2

    def predict_first_block(response):
        def choose_alphas(rows):
            return regression.search_alphas(
                x[rows], response[rows], volume_indices[rows], gap, component_count=2, is_per_component=False
            )

        return regression.predict_held_out(x, response, volume_indices, gap, choose_alphas)[:20]

    modified_y = np.r_[np.zeros(20), y[20:]]
    np.testing.assert_array_equal(predict_first_block(y), predict_first_block(modified_y))
