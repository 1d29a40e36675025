"""Estimate the noise that differs between slices, by CCA within each slice.

Slices are acquired at different times, so pulsation and respiration have another time course in each. Over the whole
brain this noise has a high rank and weak components, but within a slice it has a few strong ones.

The analysis uses each voxel's contrast: its series minus the mean series of its neighbours in the adjacent slices.
BOLD signal continues across slices and mostly cancels in the contrast, even if it is too weak to be detected.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import cca, pca
from fmri_tcca.core.linalg import (
    EPSILON,
    Array,
    apply_ramp,
    count_cached_rows,
    interpolate_rows,
    normalise_columns,
    orthonormalise_columns,
    project_out,
    take_rows,
)
from fmri_tcca.method.decomposition.task_isolation import isolate_task
from fmri_tcca.method.lags import choose_lags, extract_response_band
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun, estimate_noise_variance
from fmri_tcca.method.removal import amplitudes, slices
from fmri_tcca.method.removal.amplitudes import ArtefactModel
from fmri_tcca.method.removal.slices import LocalNoise, Slice, SliceNoise
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import Tuning

MIN_SAMPLES_PER_COMPONENT = 8  # both volumes and voxels
MIN_CONTRAST_VARIANCE = 1e-8  # of a voxel's noise variance; prevents division by zero where adjacent slices are equal


@dataclass(frozen=True)
class SliceSeries:
    """The data of one slice, with one row for each of its voxels."""

    series: Array  # (row_count, volume_count)
    artefact_maps: Array  # (row_count, artefact_count): the amplitudes of the whole-brain artefacts in `series`
    contrast: Array  # (row_count, volume_count): without those artefacts, in units of `noise_std`; 0 where unusable
    noise_std: Array  # (row_count, 1): the noise level of the contrast

    def project_contrast(self, projectors: Array) -> Array:
        """Return the product of the contrast and `projectors` (volume_count, count), in the units of `series`."""
        return np.asarray(self.contrast @ projectors.astype(np.float32) * self.noise_std)


@dataclass(frozen=True)
class Variates:
    """The canonical variates of one slice."""

    time_courses: Array  # (volume_count, variate_count), with unit norm
    variances: Array  # (variate_count,): the mean square of each contrast map, relative to thermal noise
    weights: Array  # (variate_count,): the fraction that is subtracted


@dataclass(frozen=True)
class SliceAnalysis:
    """The inputs that all slices of a run share. Series are in units of each voxel's noise."""

    preprocessed: PreprocessedRun
    artefacts: ArtefactModel  # the whole-brain model, which is subtracted first
    residual_std: Array  # (voxel_count, 1): what the whole-brain components leave in each voxel
    retained_time_courses: Array  # (volume_count, count): of the components that the user chose to retain
    context: RunContext
    method: str
    tuning: Tuning

    @cached_property
    def component_count(self) -> int:
        """The maximum number of principal components of a slice."""
        return min(self.tuning.slice_component_count, int(self.context.is_usable.sum()) // MIN_SAMPLES_PER_COMPONENT)

    @cached_property
    def protected_basis(self) -> Array:
        """An orthonormal basis of `retained_time_courses` and the global BOLD signal, shape (volume_count, rank).

        A response of all grey matter has sharp borders, so it does not cancel in the contrast. Projecting out the high
        frequencies of the global signal too would add them to any slow signal that correlates with it.
        """
        brain_weights = self.context.layout.is_brain.astype(np.float32)
        artefact_sum = self.artefacts.time_courses @ (brain_weights @ self.artefacts.maps)
        global_signal = brain_weights @ self.preprocessed.scaled - artefact_sum
        bold_signal = extract_response_band(global_signal[:, None], self.context.response_tr_s)
        return orthonormalise_columns(normalise_columns(np.c_[self.retained_time_courses, bold_signal]))

    @cached_property
    def dimension_count(self) -> int:
        """The temporal degrees of freedom of a contrast."""
        return int(self.context.is_usable.sum() - self.preprocessed.trend.shape[1] - self.protected_basis.shape[1])

    @cached_property
    def task_regressors(self) -> Array:
        """The result of `amplitudes.build_task_regressors`, with one row for each volume."""
        return amplitudes.build_task_regressors(self.context, self.tuning)

    @cached_property
    def task_basis(self) -> Array:
        """An orthonormal basis of `task_regressors`."""
        return orthonormalise_columns(self.task_regressors)

    @cached_property
    def bold_spectrum(self) -> Array:
        """The result of `amplitudes.compute_bold_spectrum`, with shape (volume_count + 1,)."""
        return amplitudes.compute_bold_spectrum(len(self.context.is_usable), self.context.response_tr_s)

    def subtract_neighbours(self, values: Array, image_slice: Slice) -> tuple[Array, Array]:
        """Return the rows of `image_slice` in `values`, which has a row for each voxel, and their contrast.

        The neighbours are converted to the units of the voxel, so that equal changes of intensity cancel.
        """
        scale = self.preprocessed.scale
        neighbour_weights = scale[image_slice.neighbour_rows] / (2 * scale[image_slice.rows, None])
        slice_values = take_rows(values, image_slice.rows)
        contrast = slice_values.copy(order="K")
        for columns in parallel.split_range(values.shape[1], count_cached_rows(len(contrast))):
            for neighbour_rows, weights in zip(image_slice.neighbour_rows.T, neighbour_weights.T):
                contrast[:, columns] -= take_rows(values[:, columns], neighbour_rows) * weights[:, None]
        return slice_values, contrast

    def extract_series(self, image_slice: Slice) -> SliceSeries:
        """Return the series of `image_slice` and their contrast."""
        series, contrast = self.subtract_neighbours(self.preprocessed.scaled, image_slice)
        artefact_maps, artefact_contrast = self.subtract_neighbours(self.artefacts.maps, image_slice)
        artefact_time_courses = self.artefacts.time_courses.astype(np.float32)
        protected_basis = self.protected_basis.astype(np.float32)
        noise_std = np.empty((len(contrast), 1), np.float32)
        for block in parallel.split_range(len(contrast), count_cached_rows(contrast.shape[1])):
            block_series = contrast[block].T - artefact_time_courses @ artefact_contrast[block].T
            block_series = project_out(block_series, protected_basis)
            noise_std[block, 0] = np.sqrt(estimate_noise_variance(block_series) + MIN_CONTRAST_VARIANCE)
            np.divide(block_series.T, noise_std[block], out=contrast[block])
        contrast[:, ~self.context.is_usable] = 0
        return SliceSeries(series, artefact_maps, contrast, noise_std)

    def project_series(self, slice_series: SliceSeries, projectors: Array) -> Array:
        """Return `series @ projectors`, where `series` is that of the slice without the whole-brain artefacts."""
        artefact_amplitudes = slice_series.artefact_maps @ (self.artefacts.time_courses.T @ projectors)
        return np.asarray(slice_series.series @ projectors.astype(np.float32) - artefact_amplitudes)

    def find_principal_axes(self, contrast: Array) -> tuple[Array, Array]:
        """Return the principal time courses of `contrast` that exceed thermal noise, and their relative variances."""
        row_count = len(contrast)
        axes, variances = pca.approximate_leading_axes(contrast, self.component_count)
        total_variance = np.einsum("vt,vt->v", contrast, contrast).mean(dtype=float)
        thermal_variance = (total_variance - variances.sum()) / max(self.dimension_count - len(variances), 1)
        relative_variances = variances / max(thermal_variance, MIN_CONTRAST_VARIANCE)
        marchenko_pastur_edge = (1 + np.sqrt(len(axes) / row_count)) ** 2
        is_significant = relative_variances > self.tuning.slice_null_margin * marchenko_pastur_edge
        return axes[:, is_significant], relative_variances[is_significant]

    def fit_variates(self, slice_series: SliceSeries) -> Variates | None:
        """Unmix the significant components of the contrast by CCA, and weight each variate by its evidence for noise.

        A variate is noise if it is less autocorrelated than BOLD signal, and its map does not continue in the adjacent
        slices. Return None if no component is significant.
        """
        axes, variances = self.find_principal_axes(slice_series.contrast)
        if not len(variances):
            return None
        maps = self.project_series(slice_series, axes)
        neighbour_maps = maps - slice_series.project_contrast(axes)
        power_form = maps.T @ maps
        neighbour_form = maps.T @ neighbour_maps
        interpolate_rows(axes, self.context.is_usable)

        lags = choose_lags(self.context.response_tr_s)
        if self.method == "spatial":
            axis_weights = np.linalg.pinv(cca.solve_symmetric_cca(power_form, neighbour_form)[1]).T
        else:
            isolated, (other_indices,) = isolate_task(axes, [np.arange(len(variances))], self.task_regressors)
            others = isolated[:, other_indices]
            unmixed = np.c_[np.delete(isolated, other_indices, axis=1), others @ lags.fit_cca(others)]
            axis_weights = np.linalg.lstsq(axes, unmixed)[0]
        axis_weights = normalise_columns(axis_weights)
        time_courses = axes @ axis_weights
        map_weights = np.linalg.pinv(axis_weights).T

        map_power = (map_weights * (power_form @ map_weights)).sum(0)
        continuities = (map_weights * (neighbour_form @ map_weights)).sum(0) / (map_power + EPSILON)
        task_fits = ((self.task_basis.T @ time_courses) ** 2).sum(0)
        high_frequency_fractions = lags.compute_high_frequency_fraction(time_courses)
        weights = (
            apply_ramp(high_frequency_fractions, self.tuning.slice_high_frequency)
            * apply_ramp(continuities, self.tuning.slice_continuity)
            * (task_fits < self.tuning.task_fit)
        )
        return Variates(time_courses, variances @ map_weights**2, weights)

    def compute_projectors(self, variates: Variates) -> Array:
        """Return the temporal weights that estimate the noise variates' amplitudes, shape (volume_count, noise_count).

        The other variates and the task are covariates.
        """
        is_noise = variates.weights > 0
        prior_std = np.sqrt(self.tuning.network_variance * variates.variances[~is_noise])
        covariates = np.c_[variates.time_courses[:, ~is_noise] * prior_std, self.task_regressors]
        projectors = amplitudes.compute_gls_projectors(
            variates.time_courses[:, is_noise], covariates, self.bold_spectrum, self.context.response_tr_s, self.tuning
        )
        return project_out(projectors, self.protected_basis) * self.context.is_usable[:, None]

    def compute_gains(self, noise_power: Array, retained_maps: Array, rows: Array) -> Array:
        """Return the factor, from 0 to 1, on the noise amplitudes of each voxel at `rows`.

        Most voxels contain no vessel. One is unchanged if its amplitudes could be due to thermal noise, or to leakage
        from the retained variates. `noise_power` is the squared amplitudes, per unit variance of thermal noise. It and
        `retained_maps` have one row for each voxel.
        """
        leaked_variance = self.tuning.slice_leakage * (retained_maps**2).sum(1)
        null_bound = self.tuning.slice_shrinkage_power * (self.residual_std[rows, 0] ** 2 + leaked_variance)
        return amplitudes.compute_shrinkage_gains(noise_power.mean(1), null_bound, exponent=2)

    def attenuate_response_band(self, time_courses: Array) -> tuple[Array, Array]:
        """Return `time_courses` without the BOLD signal that they may contain, and each filter's mean gain.

        The spatial filter of a variate also passes some BOLD signal. So its part in the band of the haemodynamic
        response is subtracted in full only if the variate has as much high-frequency power as white noise.
        """
        tr_s = self.context.response_tr_s
        lags = choose_lags(tr_s)
        whiteness = lags.compute_high_frequency_fraction(time_courses) / lags.white_fraction
        attenuations = 1 - apply_ramp(whiteness, self.tuning.slice_whiteness)
        attenuated = time_courses - attenuations * extract_response_band(time_courses, tr_s)
        return attenuated, 1 - attenuations * (1 - lags.white_fraction)

    def estimate_noise(self, image_slice: Slice) -> SliceNoise | None:
        """Return the noise of `image_slice` in image units, or None if it has no noise variate."""
        rows = image_slice.rows
        slice_series = self.extract_series(image_slice)
        variates = self.fit_variates(slice_series)
        if variates is None or not variates.weights.any():
            return None
        is_noise = variates.weights > 0
        projectors = self.compute_projectors(variates)

        # The contrast also contains the neighbours' noise, so its amplitudes are calibrated against the voxels' own.
        # Predicting those from the contrast, and not using them directly, is what cancels the BOLD signal.
        contrast_maps = slice_series.project_contrast(projectors)
        spatial_filters = np.linalg.pinv(contrast_maps / slice_series.noise_std) / slice_series.noise_std.T
        calibration = spatial_filters @ self.project_series(slice_series, projectors)
        maps = contrast_maps @ calibration

        retained_maps = slice_series.project_contrast(variates.time_courses[:, ~is_noise])
        gains = self.compute_gains(maps**2 / (projectors**2).sum(0), retained_maps, rows)
        maps *= gains[:, None]

        # The amplitudes cost temporal degrees of freedom. The time courses are fitted too, which costs spatial ones.
        weights = variates.weights[is_noise]
        time_courses, mean_gains = self.attenuate_response_band(variates.time_courses[:, is_noise])
        voxel_count = len(self.preprocessed.scale)
        spatial_count = float(np.einsum("kv,vk,k->", spatial_filters, maps, weights * mean_gains))
        return SliceNoise(
            rows=rows,
            maps=(maps * self.preprocessed.scale[rows, None]).astype(np.float32),
            time_courses=(time_courses * weights).astype(np.float32),
            projectors=projectors @ calibration * gains.sum() / voxel_count,
            spatial_degrees_of_freedom=spatial_count * (self.dimension_count - len(weights)) / voxel_count,
        )


def estimate_local_noise(analysis: SliceAnalysis) -> LocalNoise | None:
    """Return the noise of every slice, or None if there is none, or if the run has no grid with adjacent slices."""
    layout = analysis.context.layout
    if layout.positions is None or not analysis.component_count:
        return None
    axis = slices.find_slice_axis(analysis.preprocessed.scaled, layout)
    min_row_count = MIN_SAMPLES_PER_COMPONENT * analysis.component_count
    large_slices = [item for item in slices.list_slices(layout, axis) if len(item.rows) >= min_row_count]
    estimates = [noise for noise in parallel.map_parallel(analysis.estimate_noise, large_slices) if noise is not None]
    return LocalNoise(axis, layout.voxel_count, estimates) if estimates else None
