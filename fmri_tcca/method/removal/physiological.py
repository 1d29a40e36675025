"""Estimate the noise that is locked to the recorded cardiac and respiratory phases.

The amplitudes are estimated and shrunk like those of the components. They are fitted to what the components and the
noise within slices leave, so nothing is subtracted twice.
"""

from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import Array, interpolate_rows, multiply_matrices, project_out, take_rows
from fmri_tcca.method.physiology import retroicor
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal import amplitudes
from fmri_tcca.method.removal.amplitudes import ArtefactModel
from fmri_tcca.method.removal.slices import LocalNoise, SliceNoise
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import Tuning

# Without slice times, a voxel may have been acquired at any time in the TR. Regressors at this many times span those.
UNTIMED_INTERVAL_COUNT = 2


class Design(NamedTuple):
    """The regressors for one acquisition time. Both have shape (volume_count, regressor_count)."""

    projectors: Array  # They give amplitudes that are uncorrelated, with unit variance, under the null hypothesis.
    time_courses: Array  # what is subtracted for a unit amplitude


@dataclass(frozen=True)
class PhysiologicalAnalysis:
    """The inputs that all slices of a run share. Series are in units of each voxel's noise."""

    preprocessed: PreprocessedRun
    artefacts: ArtefactModel
    local_noise: LocalNoise | None
    residual_std: Array  # (voxel_count, 1): what the components leave in each voxel
    signal_regressors: Array  # (volume_count, count): the retained components and the task, which are covariates
    spatial_dependence: float  # the number of voxels per independent sample
    context: RunContext
    tuning: Tuning

    def build_design(self, interval_indices: Array) -> Design:
        """Return the design for the phases in the columns `interval_indices` of each phase matrix."""
        context = self.context
        regressors = np.hstack(
            [
                retroicor.build_fourier_regressors(phases[:, index])
                for phases in context.regressors.phases.values()
                for index in interval_indices
            ]
        )
        # The series were interpolated and detrended in the same way.
        interpolate_rows(regressors, context.is_usable)
        regressors = project_out(regressors, context.volume_selection.trend_basis)
        # Unlike a component, a recording cannot contain BOLD signal, so the null hypothesis is white noise.
        tuning = replace(self.tuning, null_bold_variance=0)
        projectors, whitening_matrix = amplitudes.compute_whitened_projectors(
            regressors, self.signal_regressors, context.response_tr_s, tuning
        )
        time_courses = amplitudes.attenuate_drift_band(regressors, context, self.tuning.drift_band_weight)
        return Design(projectors, time_courses @ np.linalg.pinv(whitening_matrix).T)

    def estimate_noise(self, rows: Array, design: Design) -> SliceNoise:
        """Return the noise of the voxels at `rows`, which share `design`, in image units.

        A patch is tested before the noise within slices is subtracted, since what that leaves is too weak to detect.
        """
        projectors = design.projectors.astype(np.float32)
        scale = self.preprocessed.scale[rows, None]
        residual_std = self.residual_std[rows]
        projected = np.empty((len(rows), projectors.shape[1]), np.float32)
        local = np.zeros_like(projected)
        for block in parallel.split_range(len(rows)):
            projected[block] = take_rows(self.preprocessed.scaled, rows[block]) @ projectors
            if self.local_noise:
                local[block] = self.local_noise.get_voxel_series(rows[block]) @ projectors / scale[block]
        overlaps = self.artefacts.time_courses.T @ design.projectors
        unexplained = projected - multiply_matrices(take_rows(self.artefacts.maps, rows), overlaps)

        positions = self.context.layout.positions
        row_positions = None if positions is None else positions[rows]
        tilings = spatial.build_tilings(len(rows), row_positions, self.tuning.patch_voxel_count)
        maps, mean_filter = amplitudes.shrink_amplitudes(
            (unexplained - local) / residual_std, tilings, self.spatial_dependence, unexplained / residual_std
        )
        remaining_projectors = design.projectors - self.artefacts.projectors @ overlaps
        return SliceNoise(
            rows=rows,
            maps=maps * residual_std * scale,
            time_courses=design.time_courses.astype(np.float32),
            projectors=remaining_projectors @ mean_filter * len(rows) / len(self.residual_std),
            spatial_degrees_of_freedom=0,
        )


def estimate_physiological_noise(analysis: PhysiologicalAnalysis) -> LocalNoise:
    """Return the phase-locked noise, from each slice's own acquisition time if that is known."""
    context = analysis.context
    voxel_count = context.layout.voxel_count
    interval_count = next(iter(context.regressors.phases.values())).shape[1]
    slice_timing = context.slice_timing
    if slice_timing is None:
        times_s = context.tr_s * (np.arange(UNTIMED_INTERVAL_COUNT) + 0.5) / UNTIMED_INTERVAL_COUNT
        interval_indices = retroicor.find_interval_indices(times_s, context.tr_s, interval_count)
        design = analysis.build_design(np.unique(interval_indices))
        return LocalNoise(None, voxel_count, [analysis.estimate_noise(np.arange(voxel_count), design)])

    assert context.layout.positions is not None
    slice_indices = context.layout.positions[:, slice_timing.axis]
    interval_indices = retroicor.find_interval_indices(slice_timing.times_s, context.tr_s, interval_count)
    designs = {index: analysis.build_design(np.array([index])) for index in np.unique(interval_indices)}

    def estimate_slice_noise(slice_index: int) -> SliceNoise:
        """Return the noise of one slice."""
        rows = np.flatnonzero(slice_indices == slice_index)
        return analysis.estimate_noise(rows, designs[interval_indices[slice_index]])

    estimates = list(parallel.map_parallel(estimate_slice_noise, np.unique(slice_indices)))
    return LocalNoise(slice_timing.axis, voxel_count, estimates)
