"""Measures of the noise that a run already contains, which require no injection.

Each measure is a function from standardised series, of shape (voxel_count, volume_count), to a variance beyond that
of thermal noise. `docs/evidence.md` defines them.
"""

from collections.abc import Callable, Mapping

import numpy as np

from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import EPSILON, Array, orthonormalise_columns, project_out
from fmri_tcca.evaluation import glm
from fmri_tcca.method import drift
from fmri_tcca.method.physiology import retroicor
from fmri_tcca.method.removal.model import Removal
from fmri_tcca.method.run_context import RunContext

type NoiseMeasure = Callable[[Array], float]

NOISE_NAMES = ("cardiac", "respiratory", "slice-locked", "high-frequency")
NULL_SHIFT_COUNT = 20  # the null level then adds little to the variance of the estimate
NULL_SHIFT_RANGE = (0.2, 0.8)  # of the run's duration; the shifted recording is then out of phase with the run
HIGH_FREQUENCY_HZ = 0.15  # the haemodynamic response has almost no power above it
MIN_HIGH_FREQUENCY_COSINES = 8  # with fewer, the median eigenvalue is no estimate of thermal noise
MIN_SLICE_VOXELS = 40
ADJACENT_SLICE_OFFSETS = np.array([[0, 0, -1], [0, 0, 1]])
SECOND_DIFFERENCE_GAIN = 1.5  # the variance of x[z] − (x[z − 1] + x[z + 1]) / 2 for independent slices


class RealNoiseScorer:
    """The noise measures that apply to one run, and their values before denoising."""

    def __init__(
        self,
        series: Array,
        context: RunContext,
        grid_positions: Array | None = None,
        phases: Mapping[str, Array] = frozendict(),
    ) -> None:
        """Prepare the measures for the brain voxels of `series`, which has shape (voxel_count, volume_count).

        `grid_positions` has shape (voxel_count, 3), with the slice index last, or is None for data without slices.
        `phases` maps "cardiac" or "respiratory" to recorded phases in radians, of shape (volume_count, slice_count).
        """
        self.rows = np.flatnonzero(context.layout.is_brain)
        is_usable = context.is_usable
        run_lengths = [run.stop - run.start for run in context.volume_selection.runs]
        drift_basis = glm.build_drift_basis(run_lengths, context.tr_s)
        # Projecting out an unusable volume's indicator sets that volume to zero.
        indicators = np.equal.outer(np.arange(len(is_usable)), np.flatnonzero(~is_usable))
        self.nuisance_basis = orthonormalise_columns(np.c_[drift_basis, indicators])
        residuals = project_out(series[self.rows].T.astype(float), self.nuisance_basis).T
        self.voxel_stds = residuals.std(1, keepdims=True) + EPSILON
        self.standardised = residuals / self.voxel_stds

        self.measures: dict[str, NoiseMeasure] = {}
        if grid_positions is not None:
            positions = grid_positions[self.rows]
            for name, slice_phases in phases.items():
                self.measures[name] = make_retroicor_measure(slice_phases, positions[:, 2], self.nuisance_basis)
            self.measures["slice-locked"] = make_slice_locked_measure(positions)
        self.measures["high-frequency"] = make_high_frequency_measure(self.standardised, context.tr_s)
        self.variances_before = {name: measure(self.standardised) for name, measure in self.measures.items()}

    def measure_removal(self, removal: Removal) -> dict[str, float]:
        """Return the fraction of each noise variance that `removal` removes, omitting noise that the run lacks."""
        removed = project_out(removal.get_voxel_series(self.rows).T, self.nuisance_basis).T
        denoised = self.standardised - removed / self.voxel_stds
        return {
            name: 1 - self.measures[name](denoised) / variance_before
            for name, variance_before in self.variances_before.items()
            if variance_before > 0
        }


def make_retroicor_measure(phases: Array, slice_indices: Array, nuisance_basis: Array) -> NoiseMeasure:
    """Return a measure of the variance that the Fourier regressors of `phases` explain beyond the null level.

    `phases` has shape (volume_count, slice_count), and `slice_indices` (voxel_count,). The null level is what the same
    regressors explain after circular shifts in time, which preserve their spectrum.
    """
    null_shifts = np.rint(len(phases) * np.linspace(*NULL_SHIFT_RANGE, NULL_SHIFT_COUNT)).astype(int)
    shift_weights = np.r_[1, np.full(NULL_SHIFT_COUNT, -1 / NULL_SHIFT_COUNT)]
    slice_models = []
    for slice_index in np.unique(slice_indices):
        regressors = retroicor.build_fourier_regressors(phases[:, slice_index])
        bases = [
            orthonormalise_columns(project_out(np.roll(regressors, shift, axis=0), nuisance_basis))
            for shift in (0, *null_shifts)
        ]
        column_weights = np.repeat(shift_weights, [basis.shape[1] for basis in bases])
        slice_models.append((np.flatnonzero(slice_indices == slice_index), np.hstack(bases), column_weights))

    def measure_variance(series: Array) -> float:
        """Return the mean over voxels of the explained variance of `series`, minus the null level."""
        excess = sum(((series[rows] @ bases) ** 2).sum(0) @ weights for rows, bases, weights in slice_models)
        return float(excess / series.size)

    return measure_variance


def make_slice_locked_measure(positions: Array) -> NoiseMeasure:
    """Return a measure of the variance that a slice's voxels share with each other but not with the adjacent slices.

    `positions` has shape (voxel_count, 3), with the slice index last. The second difference across slices cancels
    smooth signal, and the covariance between two halves of a slice has no contribution from thermal noise.
    """
    adjacent_rows = spatial.find_offset_rows(positions, positions, ADJACENT_SLICE_OFFSETS)
    is_interior = (adjacent_rows >= 0).all(1)
    slice_halves = []
    for slice_index in np.unique(positions[:, 2]):
        rows = np.flatnonzero(is_interior & (positions[:, 2] == slice_index))
        if len(rows) >= MIN_SLICE_VOXELS:
            slice_halves.append(np.array_split(rows[np.argsort(positions[rows, 1], kind="stable")], 2))

    def measure_variance(series: Array) -> float:
        """Return the covariance between the halves in `series`, averaged over slices by voxel count; 0 without any."""
        weighted_sum, voxel_count = 0.0, 0
        for halves in slice_halves:
            first, second = (series[rows].mean(0) - series[adjacent_rows[rows].ravel()].mean(0) for rows in halves)
            weighted_sum += len(halves[0]) * np.mean(first * second)
            voxel_count += len(halves[0])
        return float(weighted_sum / max(voxel_count, 1) / SECOND_DIFFERENCE_GAIN)

    return measure_variance


def make_high_frequency_measure(raw_series: Array, tr_s: float) -> NoiseMeasure:
    """Return a measure of the variance above `HIGH_FREQUENCY_HZ` that voxels share, or of 0 if the TR is too long.

    It sums the excess of each eigenvalue of the band's temporal covariance over the largest that thermal noise gives.
    That threshold is estimated once, from `raw_series` of shape (voxel_count, volume_count).
    """
    voxel_count, volume_count = raw_series.shape
    cosine_indices = np.arange(drift.count_slow_cosines(volume_count, tr_s, 1 / HIGH_FREQUENCY_HZ), volume_count)
    if len(cosine_indices) < MIN_HIGH_FREQUENCY_COSINES:
        return lambda _: 0.0
    cosines = drift.build_cosines(volume_count, cosine_indices)

    def compute_eigenvalues(series: Array) -> Array:
        """Return the eigenvalues of the covariance between the cosine amplitudes of `series`."""
        amplitudes = series @ cosines
        return np.linalg.eigvalsh(amplitudes.T @ amplitudes / voxel_count)

    marchenko_pastur_edge = (1 + np.sqrt(len(cosine_indices) / voxel_count)) ** 2
    threshold = marchenko_pastur_edge * np.median(compute_eigenvalues(raw_series))
    return lambda series: float(np.maximum(compute_eigenvalues(series) - threshold, 0).sum() / volume_count)
