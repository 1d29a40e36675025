"""Attribute the variance and the degrees of freedom that denoising removed to its steps."""

from typing import NamedTuple

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array
from fmri_tcca.method.denoise_result import DenoiseResult
from fmri_tcca.method.removal.model import RETROICOR, SLICE_CCA, RunRemoval

COMPONENTS, OTHER_STEPS = "components", "other steps"


class Contribution(NamedTuple):
    """What one step removes from the average voxel."""

    variance_fraction: float
    degrees_of_freedom: float


def attribute_removal(denoise_result: DenoiseResult, rows: Array, is_cleaned: Array) -> dict[str, Contribution]:
    """Return the contribution of the components, of each local step that was applied, and of all other steps.

    The fractions refer to the voxels at `rows` and the volumes where `is_cleaned`. They sum to the total, because
    var(x) − var(y) = cov(x − y, x + y), which is linear in the subtracted signal x − y.
    """
    assert denoise_result.removal is not None
    run_removals = denoise_result.removal.runs
    unit = denoise_result.runs[0].scale[rows, None]
    before, after = (series[:, is_cleaned] for series in denoise_result.get_series_pair(rows))
    weights = before + after
    weights -= weights.mean(1, keepdims=True)
    weights /= before.var(1, keepdims=True) + EPSILON

    def extract_step(run: RunRemoval, step: str) -> tuple[Array, float]:
        """Return the series, (row_count, volume_count), and the degrees of freedom that `step` removes from `run`."""
        if step == COMPONENTS:
            columns = slice(run.component_count)
            return run.maps[rows, columns] @ run.time_courses[:, columns].T, run.component_degrees_of_freedom
        if term := run.local_terms.get(step):
            return term.get_voxel_series(rows), term.degrees_of_freedom
        return np.zeros((len(rows), len(run.time_courses)), np.float32), 0

    contributions = {}
    for step in (COMPONENTS, SLICE_CCA, RETROICOR):
        if step == COMPONENTS or any(step in run.local_terms for run in run_removals):
            blocks, counts = zip(*(extract_step(run, step) for run in run_removals))
            removed = np.hstack(blocks)[:, is_cleaned] / unit
            contributions[step] = Contribution(float(np.mean(removed * weights)), sum(counts))
    total = Contribution(float(np.mean((before - after) * weights)), denoise_result.removal.degrees_of_freedom)
    remainder = np.subtract(total, np.sum(list(contributions.values()), axis=0))
    return contributions | {OTHER_STEPS: Contribution(*remainder.tolist())}
