"""Estimate the thermal noise that remains in a run after all other terms are subtracted."""

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array, interpolate_rows
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal import filters, local_cca
from fmri_tcca.method.removal.dense import BLOCK_VOXELS, ThermalNoise
from fmri_tcca.method.removal.model import RunRemoval
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings


def estimate_run_thermal_noise(
    preprocessed: PreprocessedRun, removal: RunRemoval, context: RunContext, settings: Settings
) -> tuple[ThermalNoise, Array]:
    """Return the thermal noise to subtract after `removal`, and each voxel's thermal standard deviation.

    The noise is restricted to the passband of any low-pass filter. The standard deviation has shape (voxel_count,),
    in image units.
    """
    assert context.layout.positions is not None

    def compute_cleaned_series(rows: Array) -> Array:
        """Return the demeaned series of `rows` after `removal`, in noise units, with 0 at unusable volumes."""
        series = preprocessed.get_centred_series(rows) - removal.get_voxel_series(rows)
        series -= series[:, context.is_usable].mean(1, keepdims=True)
        series *= context.is_usable / preprocessed.scale[rows, None]
        return series

    noise, noise_std = local_cca.estimate_thermal_noise(
        compute_cleaned_series, len(context.is_usable), context.layout.positions, context.response_tr_s
    )
    if passband := filters.build_low_pass(context, settings):
        for rows in parallel.split_range(len(noise), BLOCK_VOXELS):
            noise[rows] = passband(noise[rows].T.astype(float)).T
    interpolate_rows(noise.T, context.is_usable)
    noise[:, context.volume_selection.outliers] = 0
    noise_scale = np.float32(settings.thermal_strength) * preprocessed.scale
    return ThermalNoise(noise, noise_scale), noise_std * preprocessed.scale
