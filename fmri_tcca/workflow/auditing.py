"""The audit metrics and the connectomes that a study stores in each sidecar when `audit` is set."""

from dataclasses import asdict
from typing import Any

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.evaluation import qc_fc
from fmri_tcca.evaluation.audit import run_audit
from fmri_tcca.evaluation.injection import InjectionExperiment, make_denoiser
from fmri_tcca.io.images import masks, spaces
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.removal.model import Removal
from fmri_tcca.parameters import Settings
from fmri_tcca.workflow.loading import LoadedRun

CONNECTOME_VOXEL_COUNT = 8000  # about 100 voxels for each region


def build_experiment(
    run: LoadedRun, series: Array, settings: Settings, seed: int, baseline_removal: Removal | None = None
) -> InjectionExperiment:
    """Return an experiment that injects signals into `series` and denoises it with `settings`.

    `series` has shape (voxel_count, volume_count). `baseline_removal` is what denoising removes from it without any
    injected signal, if that is already known.
    """
    voxel_sizes_mm = masks.compute_canonical_voxel_sizes(run.reader) if run.reader.is_volumetric else np.ones(3)
    denoiser = make_denoiser(settings)
    return InjectionExperiment(series, run.context, voxel_sizes_mm, denoiser, seed, settings, baseline_removal)


def run_brief_audit(run: LoadedRun, series: Array, settings: Settings, denoise_result: DenoiseResult) -> dict[str, Any]:
    """Return the metrics of a brief audit, or the error message under the key "absent" if the run cannot be audited.

    `series` has shape (voxel_count, volume_count), and `denoise_result` is the result of denoising it.
    """
    seed = int(run.checksum, 16)  # The runs of a study thus get different injected signals.
    try:
        experiment = build_experiment(run, series, settings, seed, denoise_result.removal)
        return asdict(run_audit(experiment, brief=True))
    except InputError as error:
        return {"absent": str(error)}


def compute_connectomes(run: LoadedRun, denoise_result: DenoiseResult) -> dict[str, Any] | None:
    """Return the connectomes before and after cleaning, for QC-FC.

    Return None unless `run` is a resting-state run in a template space.
    """
    context = run.context
    space = spaces.find_template_space(run.reader)
    if space is None or context.regressors.task is not None:
        return None
    row_indices = context.layout.sample_brain_rows(CONNECTOME_VOXEL_COUNT)
    affine = masks.get_affine(run.reader)
    coordinates_mm = masks.compute_coordinates_mm(run.reader, run.voxel_indices[row_indices])
    brain_volume_mm3 = abs(np.linalg.det(affine[:3, :3])) * context.layout.is_brain.sum()
    volume_per_sample_mm3 = brain_volume_mm3 / len(row_indices)
    before, after = denoise_result.get_series_pair(row_indices, np.ones(1, np.float32))  # in the image's units
    connectomes = qc_fc.compute_cube_connectomes(before, after, coordinates_mm, volume_per_sample_mm3, context)
    return {"space": space} | connectomes
