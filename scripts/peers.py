"""Other denoising methods, for comparison.

Each takes a (voxel_count, volume_count) series, its `RunContext` and the motion parameters, and returns the denoised
series.

As a command, `python scripts/peers.py IN OUT` runs nilearn's CompCor from file to file, for the benchmark.
"""

import sys

import nibabel as nib
import numpy as np
from nilearn import image, masking, signal
lazy from scipy import ndimage
lazy from sklearn.decomposition import FastICA

lazy from fmri_tcca.core import spatial


def regress_confounds(series, confounds, **options):
    return signal.clean(series.T, confounds=confounds, standardize=None, **options).T


def expand_confounds(columns):
    """Return `columns`, their first differences, and the squares of both."""
    with_derivatives = np.c_[columns, np.diff(columns, axis=0, prepend=columns[:1])]
    return np.c_[with_derivatives, with_derivatives**2]


def apply_compcor(series, context, motion):
    """Apply nilearn's tCompCor: five components of the 2% of brain voxels with the highest variance."""
    return regress_confounds(series, signal.high_variance_confounds(series[context.layout.is_brain].T))


def regress_motion(series, context, motion):
    """Regress out the 24-parameter expansion of `motion`."""
    return regress_confounds(series, expand_confounds(motion))


def regress_spikes(series, context, motion):
    """Regress out each volume whose DVARS exceeds the upper Tukey fence, as `fsl_motion_outliers --dvars` does."""
    dvars = np.sqrt(np.mean(np.diff(series[context.layout.is_brain], axis=1) ** 2, axis=0))
    lower, upper = np.quantile(dvars, [0.25, 0.75])
    indicators = np.eye(series.shape[1])[:, 1:][:, dvars > upper + 1.5 * (upper - lower)]
    return regress_confounds(series, indicators if indicators.size else None)


def apply_ica(series, context, motion):
    """Fit 30 FastICA components, and remove the high-frequency and brain-edge ones by partial regression."""
    layout = context.layout
    rows = layout.sample_brain_rows(10_000)
    centred = regress_confounds(series, None)
    smoothed = spatial.smooth_maps(np.ascontiguousarray(centred), layout.neighbours, rows)
    model = FastICA(30, whiten_solver="eigh", random_state=0, tol=1e-2)
    maps = model.fit_transform(smoothed / (smoothed.std(1, keepdims=True) + 1e-9)) ** 2
    time_courses = model.mixing_ - model.mixing_.mean(0)
    is_edge = ~layout.get_voxel_values(ndimage.binary_erosion(layout.segmentation.brain, iterations=2))[rows]
    power = abs(np.fft.rfft(time_courses, axis=0)) ** 2
    frequencies_hz = np.fft.rfftfreq(len(time_courses), context.tr_s)
    is_high_frequency = power[frequencies_hz > 0.1].sum(0) > 0.5 * power.sum(0)
    is_at_edge = maps[is_edge].sum(0) > 1.5 * is_edge.mean() * maps.sum(0)
    is_noise = is_high_frequency | is_at_edge
    return centred - (centred @ np.linalg.pinv(time_courses)[is_noise].T) @ time_courses[:, is_noise].T


PEERS = {
    "CompCor": apply_compcor,
    "24 motion regressors": regress_motion,
    "Spike regressors": regress_spikes,
    "ICA": apply_ica,
}

if __name__ == "__main__":
    run = nib.load(sys.argv[1])
    mask = masking.compute_epi_mask(run)
    cleaned = image.clean_img(
        run, confounds=image.high_variance_confounds(run, mask_img=mask), mask_img=mask, standardize=None
    )
    cleaned.set_data_dtype("f4")
    nib.save(cleaned, sys.argv[2])
