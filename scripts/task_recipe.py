"""Print, as Markdown, the activation and the false-positive rate of the manual's nilearn model on real runs.

A `motion.par` and an `events.tsv` in a file's directory are used. Active voxels have z > 3.09 for all events
together, after 6 mm of smoothing. False positives are for 64 null designs at p < 0.01, in unsmoothed grey matter.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn.glm import compute_contrast
from nilearn.glm.first_level import FirstLevelModel, make_first_level_design_matrix, run_glm
from nilearn.masking import apply_mask, compute_epi_mask
from scipy import ndimage

import fmri_tcca
from fmri_tcca.evaluation.designs import DesignGenerator

RECIPE_MODEL = {"high_pass": 1 / 150}
DEFAULT_MODEL = {"high_pass": 0.01}  # nilearn's
NULL_VOXELS = 2000
NULL_DESIGNS = 64


def count_active_voxels(image, mask, tr_s, events, model, confounds=None, retained_volumes=None):
    if events is None:
        return ""
    first_level = FirstLevelModel(t_r=tr_s, mask_img=mask, smoothing_fwhm=6, **model)
    first_level.fit(
        image, pd.read_csv(events, sep="\t").assign(trial_type="task"), confounds, sample_masks=retained_volumes
    )
    return f"{(first_level.compute_contrast('task').get_fdata() > 3.09).sum():,}"


def measure_false_positives(image, grey_mask, tr_s, model, confounds=None, retained_volumes=slice(None)):
    series = apply_mask(image, grey_mask).astype(float)
    series = series[:, :: max(series.shape[1] // NULL_VOXELS, 1)]
    times_s = np.arange(len(series)) * tr_s
    rates = []
    nuisance = make_first_level_design_matrix(times_s, high_pass=model["high_pass"], add_regs=confounds).to_numpy()
    for design in DesignGenerator(np.random.default_rng(0), len(series), tr_s).draw_tasks(NULL_DESIGNS).T:
        design_matrix = np.c_[design, nuisance][retained_volumes]
        fit = run_glm(series[retained_volumes], design_matrix)
        rates.append(np.mean(abs(compute_contrast(*fit, np.eye(design_matrix.shape[1])[0]).z_score()) > 2.576))
    return f"{np.mean(rates):.2%}"


def compute_masks(image):
    """Return the brain mask, and a grey-matter mask of the intensities between white matter and CSF."""
    data = image.get_fdata(dtype="f4")
    mean_image, brain_mask = data.mean(3), data.std(3) > 0
    if brain_mask.mean() > 0.5:  # not masked yet
        brain_mask &= compute_epi_mask(nib.Nifti1Image(mean_image, image.affine)).get_fdata() > 0
    low, high = np.quantile(mean_image[brain_mask], [0.35, 0.92])
    grey_mask = ndimage.binary_erosion(brain_mask) & (mean_image > low) & (mean_image < high)
    return (nib.Nifti1Image(mask.astype("u1"), image.affine) for mask in (brain_mask, grey_mask))


def format_row(path):
    image = nib.load(path)
    motion, events = (file if file.exists() else None for file in map(path.with_name, ("motion.par", "events.tsv")))
    with tempfile.TemporaryDirectory() as directory:
        result = fmri_tcca.denoise(path, Path(directory, "cleaned.nii"), motion=motion, events=events)
        table = pd.read_csv(result.files["confounds"], sep="\t")
    tr_s = result.sidecar["RepetitionTime"]
    brain_mask, grey_mask = compute_masks(image)
    recipe = RECIPE_MODEL, table.filter(like="tcca_freedom"), np.flatnonzero(table["keep"])
    cases = [(image, DEFAULT_MODEL), (result.cleaned, DEFAULT_MODEL), (image, RECIPE_MODEL), (result.cleaned, *recipe)]
    active_counts = [count_active_voxels(run, brain_mask, tr_s, events, *model) for run, *model in cases]
    false_positive_rates = [measure_false_positives(run, grey_mask, tr_s, *model) for run, *model in cases]
    return f"| {path.parent.name} | {' | '.join(active_counts)} | {' | '.join(false_positive_rates)} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    titles = ["raw, defaults", "cleaned, defaults", "raw, recipe", "cleaned, recipe"]
    columns = [f"{metric}: {title}" for metric in ("Active", "False") for title in titles]
    print(f"| Run | {' | '.join(columns)} |\n" + "|---" * 9 + "|")
    for name in sys.argv[1:]:
        print(format_row(Path(name)), flush=True)
