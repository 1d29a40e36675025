"""Estimate the amplitude of each noise time course in each voxel, by generalised least squares and shrinkage."""

from copy import replace
from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import cca, spatial
from fmri_tcca.core.linalg import (
    EPSILON,
    Array,
    compute_cross_moment,
    multiply_matrices,
    project_out,
    standardise_columns,
    take_rows,
)
from fmri_tcca.method import drift, haemodynamics
from fmri_tcca.method.decomposition.subspace import Subspace
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import Tuning

SAMPLE_VOXELS = 10_000  # This gives 100 or more voxels for each component.
MIN_RESIDUAL_VARIANCE = 1e-4  # Relative to the noise variance. It prevents division by zero in a voxel without noise.
MIN_RELATIVE_RESIDUAL = 0.7  # A fraction of the median brain voxel's residual standard deviation.
FAST_RESPONSE_SPEED = 1.7  # The speed of a fast response, as in deep nuclei, relative to the canonical response.
SHRINKAGE_EXPONENT = 3  # With 1, the Wiener gain, even strong artefacts would be underestimated.
BATCH_PATCHES = 8


@dataclass(frozen=True)
class ArtefactModel:
    """The estimated artefacts, `maps @ time_courses.T`, in units of each voxel's noise."""

    maps: Array  # (voxel_count, artefact_count)
    time_courses: Array  # (volume_count, artefact_count)
    projectors: Array  # Same shape. For the average voxel, `series @ projectors` gives its row of `maps`.


def estimate_artefacts(
    scaled: Array, residual_std: Array, context: RunContext, subspace: Subspace, weights: Array, tuning: Tuning
) -> ArtefactModel:
    """Estimate the artefacts in `scaled`, of shape (voxel_count, volume_count), in units of each voxel's noise.

    `weights` is the fraction to remove of each component of `subspace`, and `residual_std` is the result of
    `estimate_residual_std`. With multi-echo data the noise time courses have no crosstalk from BOLD signal, so the
    estimate is as aggressive as the signal loss from chance correlations allows.
    """
    for null_bold_variance in tuning.echo_null_bold_variances if context.echo_times_s else ():
        echo_tuning = replace(tuning, **tuning.echo_overrides, null_bold_variance=null_bold_variance)
        artefacts = fit_amplitudes(scaled, residual_std, context, subspace, weights, echo_tuning)
        if estimate_signal_loss(artefacts, context.response_tr_s) <= tuning.max_echo_signal_loss:
            return artefacts
    return fit_amplitudes(scaled, residual_std, context, subspace, weights, tuning)


def estimate_signal_loss(artefacts: ArtefactModel, tr_s: float) -> float:
    """Return the expected fraction of BOLD signal that the average voxel loses to chance correlations.

    Periods longer than `drift.SLOW_CUTOFF_S` are ignored, since the usual high-pass filter removes them.
    """
    volume_count = len(artefacts.time_courses)
    spectrum = haemodynamics.compute_hrf_spectrum(volume_count, tr_s)
    spectrum[: drift.count_slow_cosines(volume_count, tr_s, drift.SLOW_CUTOFF_S)] = 0
    filtered_time_courses = drift.filter_time_courses(artefacts.time_courses, spectrum)
    return float(np.vdot(artefacts.projectors, filtered_time_courses) / spectrum.sum())


def fit_amplitudes(
    scaled: Array, residual_std: Array, context: RunContext, subspace: Subspace, weights: Array, tuning: Tuning
) -> ArtefactModel:
    """Fit and shrink the amplitudes of the components with positive `weights`; see `estimate_artefacts`."""
    is_noise = weights > 0
    noise_time_courses = subspace.time_courses[:, is_noise]
    if not noise_time_courses.size:
        return ArtefactModel(np.empty((len(scaled), 0), np.float32), noise_time_courses, noise_time_courses)
    signal_regressors = build_signal_regressors(subspace, weights, context, tuning)
    projectors, whitening_matrix = compute_whitened_projectors(
        noise_time_courses, signal_regressors, context.response_tr_s, tuning
    )
    amplitudes = multiply_matrices(scaled, projectors)
    amplitudes /= residual_std
    if tuning.use_shrinkage:
        tilings = context.layout.get_tilings(tuning.patch_voxel_count)
        spatial_dependence = subspace.estimate_spatial_dependence(tilings[0])
        amplitudes, mean_filter = shrink_amplitudes(amplitudes, tilings, spatial_dependence)
        projectors = projectors @ mean_filter
    amplitudes *= residual_std
    attenuated_time_courses = attenuate_drift_band(noise_time_courses, context, tuning.drift_band_weight)
    time_courses = attenuated_time_courses * weights[is_noise] @ np.linalg.pinv(whitening_matrix).T
    return ArtefactModel(amplitudes, time_courses, projectors)


def compute_whitened_projectors(
    noise_time_courses: Array, signal_regressors: Array, tr_s: float, tuning: Tuning
) -> tuple[Array, Array]:
    """Return the result of `compute_gls_projectors` times a whitening matrix, and that matrix.

    Shrinkage requires amplitudes that are uncorrelated and have unit variance under the null hypothesis.
    """
    bold_spectrum = compute_bold_spectrum(len(noise_time_courses), tr_s)
    projectors = compute_gls_projectors(noise_time_courses, signal_regressors, bold_spectrum, tr_s, tuning)
    null_spectrum = 1 + tuning.null_bold_variance * bold_spectrum
    null_covariance = projectors.T @ drift.filter_time_courses(projectors, null_spectrum)
    whitening_matrix = cca.compute_whitening_matrix(null_covariance)
    return projectors @ whitening_matrix, whitening_matrix


def attenuate_drift_band(time_courses: Array, context: RunContext, drift_weight: float) -> Array:
    """Return `time_courses`, whose first axis is time, with periods over `drift.SLOW_CUTOFF_S` times `drift_weight`.

    That band has so few degrees of freedom that long task blocks cannot be separated from noise in it.
    """
    trend_basis = context.volume_selection.trend_basis
    drift_basis = drift.build_drift_band_basis(trend_basis, context.response_tr_s, drift.SLOW_CUTOFF_S)
    return np.asarray(drift_weight * time_courses + (1 - drift_weight) * project_out(time_courses, drift_basis))


def compute_bold_spectrum(volume_count: int, tr_s: float) -> Array:
    """Return the larger of the power spectra of the canonical and of a fast response; shape (volume_count + 1,)."""
    canonical_spectrum = haemodynamics.compute_hrf_spectrum(volume_count, tr_s)
    fast_spectrum = haemodynamics.compute_hrf_spectrum(volume_count, FAST_RESPONSE_SPEED * tr_s)
    return np.asarray(np.maximum(canonical_spectrum, fast_spectrum))


def build_signal_regressors(subspace: Subspace, weights: Array, context: RunContext, tuning: Tuning) -> Array:
    """Return the covariates that protect the signal: the regressors of the networks, then those of the task."""
    network_regressors = build_network_regressors(subspace, weights, context, tuning)
    return np.hstack([network_regressors, build_task_regressors(context, tuning)])


def build_network_regressors(subspace: Subspace, weights: Array, context: RunContext, tuning: Tuning) -> Array:
    """Return time courses that span the retained components, scaled to their prior standard deviation in a voxel.

    The result has shape (volume_count, component_count). The maps are smoothed first, which raises the power of BOLD
    signal relative to thermal noise.
    """
    rows = context.layout.sample_brain_rows(SAMPLE_VOXELS)
    neighbour_table = context.layout.grid_neighbours
    maps = subspace.maps[rows] if neighbour_table is None else spatial.smooth_maps(subspace.maps, neighbour_table, rows)
    retained_maps = maps[:, : subspace.component_count] * (1 - weights).astype(np.float32)
    power, axes = np.linalg.eigh(compute_cross_moment(retained_maps, retained_maps))
    variances = tuning.network_variance * np.maximum(power, 0) / subspace.estimate_thermal_power(rows)
    time_courses: Array = subspace.time_courses @ axes * np.sqrt(variances)
    return time_courses


def build_task_regressors(context: RunContext, tuning: Tuning) -> Array:
    """Return the detrended response to each task condition, then its change with latency.

    They are scaled to their prior standard deviation in a voxel, and have shape (volume_count, 2 * condition_count).
    """
    if context.regressors.task is None:
        return np.empty((len(context.is_usable), 0))
    canonical = standardise_columns(context.regressors.task)
    earliest, *_, latest = haemodynamics.shift_latency(canonical, context.tr_s)
    responses = project_out(np.c_[canonical, (latest - earliest) / 2], context.volume_selection.trend_basis)
    responses *= tuning.task_variance**0.5
    return responses


def compute_gls_projectors(
    noise_time_courses: Array, signal_regressors: Array, bold_spectrum: Array, tr_s: float, tuning: Tuning
) -> Array:
    """Return the temporal weights that give the generalised least squares amplitude of each noise time course.

    `noise_time_courses` and the result have shape (volume_count, noise_count). `bold_spectrum` has one power for each
    cosine. The weights emphasise the frequencies at which BOLD signal is weak, and suppress the drift band. The
    columns of `signal_regressors` are modelled as random effects with unit variance.
    """
    volume_count, noise_count = noise_time_courses.shape
    is_drift = np.arange(len(bold_spectrum)) < drift.count_slow_cosines(volume_count, tr_s, drift.SLOW_CUTOFF_S)
    error_spectrum = 1 + tuning.bold_variance * bold_spectrum + tuning.slow_variance * is_drift
    design = np.c_[noise_time_courses, signal_regressors]
    weighted_design = drift.filter_time_courses(design, 1 / error_spectrum)
    penalty = np.diag(np.r_[np.zeros(noise_count), np.ones(signal_regressors.shape[1])])
    covariance = np.linalg.pinv(design.T @ weighted_design + penalty, hermitian=True)
    projectors: Array = weighted_design @ covariance[:, :noise_count]
    return projectors


def estimate_residual_std(power: Array, scale: Array, subspace: Subspace, context: RunContext) -> Array:
    """Return the standard deviation that `subspace` leaves in each voxel, in units of `scale`; shape (voxel_count, 1).

    `power` is each voxel's sum of squares in those units. Thermal denoising leaves some voxels with almost no
    residual, against which any chance correlation with BOLD signal would be significant. So the result has a floor,
    which follows the brain's median residual in image units.
    """
    is_usable = context.is_usable
    gram_matrix = (subspace.time_courses[is_usable].T @ subspace.time_courses[is_usable]).astype(np.float32)

    def compute_explained_power(rows: slice) -> Array:
        """Return the sum of squares that `subspace` explains in each of `rows`."""
        maps = subspace.maps[rows, : subspace.component_count]
        return np.asarray(np.einsum("vk,vk->v", maps @ gram_matrix, maps))

    blocks = parallel.split_range(len(power))
    residual_power = power - np.concatenate(list(parallel.map_parallel(compute_explained_power, blocks)))
    degrees_of_freedom = max(int(is_usable.sum()) - drift.TREND_DEGREE - 1 - subspace.component_count, 1)
    residual_std = np.sqrt(np.maximum(residual_power / degrees_of_freedom, np.float32(MIN_RESIDUAL_VARIANCE)))
    median_std = np.median((residual_std * scale)[context.layout.is_brain])
    floor = np.minimum(MIN_RELATIVE_RESIDUAL * median_std / scale, 1)
    return np.asarray(np.maximum(residual_std, floor)[:, None])


def compute_shrinkage_gains(power: Array, null_bound: Array, exponent: int) -> Array:
    """Return gains that are 0 where `power` is at most `null_bound`, and approach 1 faster with a higher `exponent`."""
    gains: Array = 1 - (null_bound / np.maximum(power, null_bound + EPSILON)) ** exponent
    return gains


def shrink_amplitudes(
    amplitudes: Array, tilings: list[list[Array]], spatial_dependence: float, evidence: Array | None = None
) -> tuple[Array, Array]:
    """Retain, in each patch, only the linear combinations of `amplitudes` whose power exceeds the null bound.

    `amplitudes` has shape (voxel_count, artefact_count), with a sampling variance of 1. A patch contains few
    artefacts, so each voxel loses few degrees of freedom. Each of `tilings` partitions the rows into patches.
    `spatial_dependence` is the number of voxels per independent sample. If `evidence` is given, with the shape of
    `amplitudes`, its power is tested instead.

    Return the shrunk amplitudes, averaged over `tilings`, and the average voxel's filter, of shape
    (artefact_count, artefact_count).
    """
    artefact_count = amplitudes.shape[1]

    def shrink_patches(patches: list[Array]) -> tuple[list[Array], Array]:
        """Return the shrunk amplitudes of each of `patches`, and the sum of their voxels' filters."""
        blocks = [take_rows(amplitudes, patch) for patch in patches]
        voxel_counts = np.array([[len(block)] for block in blocks])
        tested_blocks = blocks if evidence is None else [take_rows(evidence, patch) for patch in patches]
        power, eigenvectors = np.linalg.eigh(np.stack([block.T @ block for block in tested_blocks]))
        # The null bound is the upper edge of the Marchenko-Pastur distribution.
        effective_count = artefact_count * np.minimum(spatial_dependence, voxel_counts)
        null_bound = (np.sqrt(voxel_counts) + np.sqrt(effective_count)) ** 2
        gains = compute_shrinkage_gains(power, null_bound, SHRINKAGE_EXPONENT).astype(np.float32)
        filters = eigenvectors * gains[:, None] @ eigenvectors.transpose(0, 2, 1)
        filtered_blocks = [block @ patch_filter for block, patch_filter in zip(blocks, filters)]
        return filtered_blocks, np.tensordot(voxel_counts[:, 0], filters, 1)

    shrunk_amplitudes = np.zeros(amplitudes.shape, amplitudes.dtype)
    filter_sum = np.zeros((artefact_count, artefact_count))
    batches = [tiling[indices] for tiling in tilings for indices in parallel.split_range(len(tiling), BATCH_PATCHES)]
    for batch, (shrunk_blocks, batch_filter_sum) in zip(batches, parallel.map_parallel(shrink_patches, batches)):
        shrunk_amplitudes[np.concatenate(batch)] += np.concatenate(shrunk_blocks)
        filter_sum += batch_filter_sum
    shrunk_amplitudes /= len(tilings)
    return shrunk_amplitudes, filter_sum / len(tilings) / len(shrunk_amplitudes)
