"""Print, as Markdown, how connectivity depends on motion and differs from the ground truth in a simulated study.

Half the participants have low motion and half high motion. Regions are cubes of grey matter, and every method is
followed by the same 0.008 to 0.1 Hz band-pass.
"""

import warnings

import numpy as np
from nilearn import signal
from peers import expand_confounds, regress_confounds
from scipy import fft, ndimage

import fmri_tcca
from fmri_tcca.method.diagnostics.quality import compute_framewise_displacement

PARTICIPANT_COUNT = 40
SHAPE = (30, 36, 27)
VOLUME_COUNT = 200
TR_S = 2
CUBE_SIDE = 5  # in voxels
MIN_REGION_VOXELS = 12
CENSOR_MM = 0.5


def apply_methods(run, data, brain_mask):
    """Return, by method, the denoised (voxel_count, volume_count) brain series and a mask of the retained volumes."""
    series = data[brain_mask]
    mean_image = data.mean(3)
    all_volumes = np.ones(VOLUME_COUNT, bool)
    grey_mask = run.truth.get_fdata().std(3) > 0
    interior_mask = ndimage.binary_erosion(brain_mask & ~grey_mask)
    white_series = data[interior_mask & (mean_image < np.median(mean_image[grey_mask]))]
    csf_series = data[brain_mask & ~grey_mask & (mean_image > np.median(mean_image[grey_mask]))]
    tissue_signals = np.c_[white_series.mean(0), csf_series.mean(0)]
    motion = expand_confounds(run.motion)
    noise_series = signal.clean(np.r_[white_series, csf_series].T, standardize="zscore_sample")
    compcor = np.linalg.svd(noise_series, full_matrices=False).U[:, :10]
    is_retained = np.r_[0, compute_framewise_displacement(run.motion)] <= CENSOR_MM
    scrubbing = np.c_[motion, expand_confounds(tissue_signals), np.eye(VOLUME_COUNT)[:, ~is_retained]]

    def run_tcca(**options):
        return fmri_tcca.denoise(run.bold, motion=run.motion, **options).cleaned.get_fdata(dtype="f4")[brain_mask]

    return {
        "None": (series, all_volumes),
        "fmri-tcca": (run_tcca(), all_volumes),
        f"fmri-tcca `--censor {CENSOR_MM}`": (run_tcca(censor=CENSOR_MM), is_retained),
        "fmri-tcca `--global-signal`": (run_tcca(global_signal=True), all_volumes),
        "nilearn's simple": (regress_confounds(series, np.c_[motion, tissue_signals]), all_volumes),
        "nilearn's simple, with the global signal": (
            regress_confounds(series, np.c_[motion, tissue_signals, series.mean(0)]),
            all_volumes,
        ),
        "nilearn's scrubbing": (regress_confounds(series, scrubbing), is_retained),
        "nilearn's compcor": (regress_confounds(series, np.c_[motion, compcor]), all_volumes),
        "The neural signal itself": (run.truth.get_fdata()[brain_mask], all_volumes),
    }


def compute_connectome(series, is_retained, regions):
    """Return the band-passed correlation of each pair of `regions`, or NaN where a region is too small."""
    region_count = np.prod(np.ceil(np.divide(SHAPE, CUBE_SIDE)).astype(int))
    region_series = np.full((region_count, VOLUME_COUNT), np.nan)
    for region in np.flatnonzero(np.bincount(regions[regions >= 0]) >= MIN_REGION_VOXELS):
        region_series[region] = series[regions == region].mean(0)
    frequencies_hz = np.arange(VOLUME_COUNT) / (2 * VOLUME_COUNT * TR_S)
    filtered = fft.idct(fft.dct(region_series) * ((frequencies_hz > 0.008) & (frequencies_hz <= 0.1)))
    return np.corrcoef(filtered[:, is_retained])[np.triu_indices(region_count, 1)]


def main():
    warnings.simplefilter("ignore")
    edges, mean_displacements = {}, []
    for seed in range(PARTICIPANT_COUNT):
        run = fmri_tcca.simulate(
            seed=100 + seed, shape=SHAPE, volumes=VOLUME_COUNT, task=False, movement=(0.7, 3)[seed % 2]
        )
        brain_mask = run.mask.get_fdata() > 0
        cube_indices = np.ravel_multi_index(
            (np.argwhere(brain_mask) // CUBE_SIDE).T, np.ceil(np.divide(SHAPE, CUBE_SIDE)).astype(int)
        )
        regions = np.where(run.truth.get_fdata()[brain_mask].any(1), cube_indices, -1)
        mean_displacements.append(compute_framewise_displacement(run.motion).mean())
        for method, (series, is_retained) in apply_methods(run, run.bold.get_fdata(), brain_mask).items():
            edges.setdefault(method, []).append(compute_connectome(series, is_retained, regions))
    truth = np.array(edges["The neural signal itself"])
    is_shared_edge = np.isfinite(truth).all(0)
    print("| Method | Median absolute QC-FC | Error, low motion | Error, high motion |\n|---|---|---|---|")
    for method, connectomes in edges.items():
        values = np.array(connectomes)[:, is_shared_edge]
        qc_fc = np.median([abs(np.corrcoef(edge, mean_displacements)[0, 1]) for edge in values.T])
        errors = np.sqrt(np.mean((values - truth[:, is_shared_edge]) ** 2, axis=1))
        print(f"| {method} | {qc_fc:.2f} | {errors[::2].mean():.3f} | {errors[1::2].mean():.3f} |")


if __name__ == "__main__":
    main()
