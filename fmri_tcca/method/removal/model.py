"""Combine the artefacts, spikes and nuisance regressors into one model of the signal to subtract from a run."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fmri_tcca.core.linalg import (
    Array,
    concatenate_columns,
    interpolate_rows,
    multiply_matrices,
    normalise_columns,
    orthonormalise_columns,
)
from fmri_tcca.core.projection import centre_usable_rows
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal import nuisance
from fmri_tcca.method.removal.amplitudes import ArtefactModel
from fmri_tcca.method.removal.dense import StopbandSignal, ThermalNoise
from fmri_tcca.method.removal.slices import LocalNoise
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import Settings

# A degree of freedom counts as removed if less than this fraction of the noise variance along it remains.
MAX_REMAINING_FRACTION = 0.9
SLICE_CCA, RETROICOR = "slice CCA", "RETROICOR"  # the keys of `RunRemoval.local_terms`


@dataclass(frozen=True)
class RunRemoval:
    """The signal to subtract from one run, in image units: `maps @ time_courses.T` plus `extra_terms`."""

    maps: Array  # (voxel_count, term_count)
    time_courses: Array  # (volume_count, term_count)
    degrees_of_freedom: float  # The number that the average voxel loses.
    dense_terms: Sequence[StopbandSignal | ThermalNoise] = ()
    local_terms: Mapping[str, LocalNoise] = frozendict()  # by the step that estimated each
    # The rows of the voxels with gaps, and the series, (row_count, volume_count), to subtract from them instead.
    gap_corrections: tuple[Array, Array] | None = None
    # (volume_count, dimension_count): a basis of the degrees of freedom that the noise components remove.
    removed_subspace: Array | None = None
    component_count: int = 0  # The first terms are the noise components and the spikes.
    component_degrees_of_freedom: float = 0  # their part of `degrees_of_freedom`

    @property
    def extra_terms(self) -> list[StopbandSignal | ThermalNoise | LocalNoise]:
        """The subtracted terms whose time courses differ between voxels."""
        return [*self.dense_terms, *self.local_terms.values()]

    def get_voxel_series(self, voxels: slice | Array) -> Array:
        """Return the signal to subtract from `voxels`, of shape (voxel_count, volume_count).

        It applies to the series with its gaps filled, so it ignores `gap_corrections`.
        """
        removed: Array = self.maps[voxels] @ self.time_courses.T
        for term in self.extra_terms:
            removed += term.get_voxel_series(voxels)
        return removed

    def get_volumes(self, volumes: slice) -> Array:
        """Return the signal to subtract from `volumes`, of shape (volume_count, voxel_count)."""
        removed: Array = self.time_courses[volumes] @ self.maps.T
        for term in self.extra_terms:
            removed += term.get_volumes(volumes)
        if self.gap_corrections is not None:
            gap_rows, corrections = self.gap_corrections
            removed[:, gap_rows] = corrections[:, volumes].T
        return removed


@dataclass(frozen=True)
class Removal:
    """The signal to subtract from an image, which contains one run or several concatenated runs."""

    runs: Sequence[RunRemoval]

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom that the average voxel loses in all runs."""
        return sum(run.degrees_of_freedom for run in self.runs)

    def get_volumes(self, volumes: slice) -> Array:
        """Return the signal to subtract from `volumes`, of shape (volume_count, voxel_count)."""
        blocks = []
        run_start = 0
        for run in self.runs:
            run_volumes = slice(max(volumes.start - run_start, 0), max(volumes.stop - run_start, 0))
            blocks.append(run.get_volumes(run_volumes))
            run_start += len(run.time_courses)
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def get_voxel_series(self, voxels: Array) -> Array:
        """Return the signal to subtract from the rows `voxels`, of shape (voxel_count, volume_count)."""
        blocks = []
        for run in self.runs:
            removed = run.get_voxel_series(voxels)
            if run.gap_corrections is not None:
                gap_rows, corrections = run.gap_corrections
                has_gaps = np.isin(voxels, gap_rows)
                removed[has_gaps] = corrections[np.searchsorted(gap_rows, voxels[has_gaps])]
            blocks.append(removed)
        return np.hstack(blocks)


def build_run_removal(
    preprocessed: PreprocessedRun,
    artefacts: ArtefactModel,
    local_terms: Mapping[str, LocalNoise],
    context: RunContext,
    settings: Settings,
) -> RunRemoval:
    """Build the model that subtracts `artefacts`, `local_terms` and spikes, then filters and regresses the rest.

    Unusable volumes are unchanged, and every voxel keeps its mean.
    """
    subtraction = nuisance.build_nuisance_subtraction(preprocessed, artefacts, local_terms.values(), context, settings)
    nuisance_projectors = subtraction.projectors
    spikes = preprocessed.spikes
    is_usable = context.is_usable

    # The nuisance coefficients are those of the original series, including its spikes and its trend.
    nuisance_maps = multiply_matrices(preprocessed.scaled, nuisance_projectors)
    nuisance_maps += multiply_matrices(spikes.maps, nuisance_projectors[spikes.volumes])
    maps = concatenate_columns(artefacts.maps, spikes.maps, nuisance_maps)
    maps *= preprocessed.scale[:, None]
    noise_count = maps.shape[1] - nuisance_projectors.shape[1]
    maps[:, noise_count:] += multiply_matrices(preprocessed.trend_maps, preprocessed.trend.T @ nuisance_projectors)

    # The nuisance terms are also removed from the noise time courses, so that nothing is subtracted twice.
    def remove_nuisance(noise_time_courses: Array) -> Array:
        """Return the residual of `noise_time_courses`, which is zero at the unusable volumes."""
        return np.asarray(subtraction(centre_usable_rows(noise_time_courses, is_usable)) * is_usable[:, None])

    spike_indicators = np.equal.outer(np.arange(len(is_usable)), spikes.volumes)
    noise_time_courses = remove_nuisance(np.c_[artefacts.time_courses, spike_indicators])
    time_courses = np.c_[noise_time_courses, subtraction.time_courses * is_usable[:, None]]

    affected_fractions = np.count_nonzero(spikes.maps, axis=0) / len(maps)
    noise_projectors = np.c_[artefacts.projectors, spike_indicators * affected_fractions]
    noise_degrees_of_freedom = float(np.vdot(noise_projectors, time_courses[:, :noise_count]))
    degrees_of_freedom = noise_degrees_of_freedom + subtraction.degrees_of_freedom
    # Fitting a time course costs nothing in the dimensions that the filters and confounds already remove.
    remaining_fraction = 1 - subtraction.degrees_of_freedom / int(is_usable.sum())
    local_terms = {
        step: term.transform_time_courses(remove_nuisance).scale_spatial_degrees_of_freedom(remaining_fraction)
        for step, term in local_terms.items()
    }
    degrees_of_freedom += sum(term.degrees_of_freedom for term in local_terms.values())

    passband = subtraction.passband
    dense_terms = [] if passband is None else [StopbandSignal.from_passband(passband, preprocessed, context)]
    artefact_count = artefacts.time_courses.shape[1]
    removed_subspace = find_removed_subspace(noise_projectors[:, :artefact_count], time_courses[:, :artefact_count])
    return RunRemoval(
        maps,
        time_courses.astype(np.float32),
        degrees_of_freedom,
        dense_terms,
        local_terms,
        removed_subspace=removed_subspace,
        component_count=noise_count,
        component_degrees_of_freedom=noise_degrees_of_freedom,
    )


def find_removed_subspace(projectors: Array, time_courses: Array) -> Array:
    """Return an orthonormal basis of the directions that subtracting `time_courses @ projectors.T` attenuates.

    Both arguments have shape (volume_count, artefact_count), and the result (volume_count, dimension_count). Along
    each direction, less than `MAX_REMAINING_FRACTION` of the variance of white noise remains.
    """
    directions = orthonormalise_columns(normalise_columns(projectors))
    residuals = directions - projectors @ (time_courses.T @ directions)
    remaining_fractions, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    basis: Array = directions @ eigenvectors[:, remaining_fractions < MAX_REMAINING_FRACTION]
    return basis


def compute_run_levels(preprocessed_runs: Sequence[PreprocessedRun], keep_trend: bool) -> Array:
    """Return the level to subtract from each run so that the runs are continuous, shape (voxel_count, run_count).

    That is its mean. With `keep_trend`, the change that the trends contribute between two means is retained.
    """
    levels = np.column_stack([preprocessed.mean for preprocessed in preprocessed_runs])
    if keep_trend:
        for index, (earlier, later) in enumerate(pairwise(preprocessed_runs)):
            trend_change = earlier.trend_maps @ earlier.trend[-1] - later.trend_maps @ later.trend[0]
            levels[:, index + 1 :] -= trend_change[:, None]
    return levels


def equalise_run_means(
    removals: Sequence[RunRemoval], preprocessed_runs: Sequence[PreprocessedRun], context: RunContext, keep_trend: bool
) -> list[RunRemoval]:
    """Return `removals` with a term that removes the step at each run boundary that could be a head movement.

    Runs that are separated by such boundaries form a group with a common level. A voxel whose mean is zero in any
    run of a group is unchanged in that group.
    """
    volume_selection = context.volume_selection
    run_slices = volume_selection.runs
    group_indices = np.cumsum([run.start not in volume_selection.baseline_shifts for run in run_slices])
    usable_counts = np.array([context.is_usable[run].sum() for run in run_slices])
    means = np.column_stack([preprocessed.mean for preprocessed in preprocessed_runs])
    levels = compute_run_levels(preprocessed_runs, keep_trend)
    equalised_removals = []
    for run_index, removal in enumerate(removals):
        is_in_group = group_indices == group_indices[run_index]
        if is_in_group.sum() > 1:
            group_level = np.average(levels[:, is_in_group], axis=1, weights=usable_counts[is_in_group])
            has_signal = means[:, is_in_group].all(1)
            offsets = ((levels[:, run_index] - group_level) * has_signal).astype(np.float32)
            time_course = volume_selection.is_cleaned[run_slices[run_index]].astype(np.float32)
            removal = replace(
                removal, maps=np.c_[removal.maps, offsets], time_courses=np.c_[removal.time_courses, time_course]
            )
            if removal.gap_corrections is not None:
                gap_rows, corrections = removal.gap_corrections
                is_persistent = preprocessed_runs[run_index].gaps.is_persistent
                gap_offsets = np.outer(offsets[gap_rows], time_course) * ~is_persistent
                removal = replace(removal, gap_corrections=(gap_rows, corrections + gap_offsets))
        equalised_removals.append(removal)
    return equalised_removals


def interpolate_censored_volumes(removal: RunRemoval, preprocessed: PreprocessedRun, context: RunContext) -> RunRemoval:
    """Extend `removal` so that each censored volume is interpolated linearly between the cleaned usable volumes."""
    censored = preprocessed.censored
    if not len(censored.volumes):
        return removal

    def interpolate_time_courses(time_courses: Array) -> Array:
        """Return a copy of `time_courses` that is interpolated at the censored volumes, and zero at the outliers."""
        interpolated = time_courses.copy()
        interpolate_rows(interpolated, context.is_usable)
        interpolated[context.volume_selection.outliers] = 0
        return interpolated

    indicators = np.equal.outer(np.arange(len(removal.time_courses)), censored.volumes).astype(np.float32)
    return replace(
        removal,
        maps=concatenate_columns(removal.maps, censored.maps),
        time_courses=np.c_[interpolate_time_courses(removal.time_courses), indicators],
        local_terms={
            step: term.transform_time_courses(interpolate_time_courses) for step, term in removal.local_terms.items()
        },
    )


def restore_gaps(removal: RunRemoval, preprocessed: PreprocessedRun, context: RunContext) -> RunRemoval:
    """Return `removal` with `gap_corrections` for the voxels that have gaps.

    Their valid volumes keep their mean, brief gaps take the fitted value, and persistent gaps are unchanged.
    """
    gaps = preprocessed.gaps
    if not len(gaps.rows):
        return removal
    corrections = gaps.original - (preprocessed.get_centred_series(gaps.rows) - removal.get_voxel_series(gaps.rows))
    corrections[:, preprocessed.censored.volumes] += preprocessed.censored.maps[gaps.rows]
    is_valid = ~gaps.is_missing & context.is_usable
    valid_counts = np.maximum(is_valid.sum(1, keepdims=True), 1)
    corrections -= (corrections * is_valid).sum(1, keepdims=True) / valid_counts
    corrections[:, context.volume_selection.outliers] = 0
    gap_corrections = (gaps.rows, np.where(gaps.is_persistent, 0, corrections).astype(np.float32))
    return replace(removal, gap_corrections=gap_corrections)
