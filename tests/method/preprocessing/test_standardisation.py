"""Tests of the scaling of voxel series to unit noise variance."""

import numpy as np

from fmri_tcca.method.preprocessing import despiking
from fmri_tcca.method.preprocessing.standardisation import preprocess_run
from fmri_tcca.method.run_context import RunContext, VoxelLayout
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.method.volumes import VolumeSelection


def test_preprocessing_invertible_with_unit_noise():
    """The centred input, including its spike, can be reconstructed after scaling and despiking."""
    rng = np.random.default_rng(0)
    noise_std = rng.uniform(1, 20, (50, 1))
    series = (1000 + noise_std * rng.standard_normal((50, 400))).astype(np.float32)
    series[:, 100] += 60
    context = RunContext(2.0, VolumeSelection(np.ones(400, bool)), VoxelLayout(50))
    preprocessed = preprocess_run(series.copy(), context)
    despiked = preprocessed.subtract_spikes(despiking.find_spikes(preprocessed.scaled, context, TUNING))
    centred_series = despiked.get_centred_series(slice(None))
    assert despiked.spikes.volumes.tolist() == [100]
    np.testing.assert_allclose(centred_series, series - series.mean(1, keepdims=True), atol=2e-3)
    np.testing.assert_allclose(np.diff(centred_series).std(1) / despiked.scale, np.sqrt(2), rtol=1e-3)
