"""Injection of synthetic signals into a real run, and the statistical analysis that evaluates the denoised result."""

from collections.abc import Callable, Sequence
from copy import replace
from typing import cast

import numpy as np
lazy from scipy.linalg import block_diag
lazy from scipy.special import ndtri, stdtrit

from fmri_tcca import parallel
from fmri_tcca.core import spatial
from fmri_tcca.core.correlation_variance import estimate_cross_z_variance
from fmri_tcca.core.linalg import Array, normalise_columns, orthonormalise_columns, project_out
from fmri_tcca.core.projection import Subtraction
from fmri_tcca.errors import InputError
from fmri_tcca.evaluation import glm
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.method import drift, pipeline
from fmri_tcca.method.removal import filters
from fmri_tcca.method.removal.model import Removal
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.method.tuning import TUNING, Tuning
from fmri_tcca.parameters import Settings

SIGNIFICANCE_LEVEL = 0.01  # two-sided
NULL_VOXEL_COUNT, NULL_DESIGN_COUNT = 3000, 64  # these give about 2,000 false positives
BLOB_SIGMA_MM = 10  # a region about 25 mm across
MIN_BRAIN_EXTENT_SIGMAS = 12  # blobs shrink to fit this often in a smaller brain, such as an animal's
CORTEX_AREA_MM2 = 180_000  # of both human hemispheres
SMOOTHING_WEIGHT = 0.29  # of an adjacent voxel, under a Gaussian of 1.5 voxels FWHM
MIN_STANDARD_CUTOFF_S = 100  # 0.01 Hz; a shorter high-pass period removes signal that usual analyses need
MIN_PASSBAND_FRACTION = 0.5  # of a design's variance; below it, the high-pass filter is unsuitable for the design
MAX_CORRELATION = 0.999999  # keeps Fisher's z finite
GREY_MATTER_QUANTILES = (0.35, 0.92)  # of the brain's intensities: above white matter and below CSF
MIN_GREY_MATTER_VOXELS = 30
NO_FILTERS = Settings()

type Denoiser = Callable[[Array, RunContext], Removal]  # may overwrite the series


def make_denoiser(settings: Settings, tuning: Tuning = TUNING) -> Denoiser:
    """Return a denoiser that runs the pipeline with `settings` and `tuning`."""
    return lambda series, context: cast(Removal, pipeline.denoise(series, context, settings, tuning).removal)


class InjectionExperiment:
    """A run with its grey matter, null designs and baseline denoising, against which injections are compared."""

    def __init__(
        self,
        series: Array,
        context: RunContext,
        voxel_sizes_mm: Array,
        denoiser: Denoiser,
        seed: int,
        settings: Settings = NO_FILTERS,
        baseline_removal: Removal | None = None,
    ) -> None:
        """Prepare the analysis of `series`, which has shape (voxel_count, volume_count).

        `settings` specify the filters and regressors that the user requested. `baseline_removal` is the result of
        `denoiser` for `series`, and is computed if omitted. A surface is assumed to cover a whole cortex, which
        determines its vertex spacing.
        """
        self.series = series
        self.context = context
        self.denoiser = denoiser
        self.settings = settings
        self.run_lengths = [run.stop - run.start for run in context.volume_selection.runs]
        self.band_passes = build_run_filters(context, settings)
        self.standard_cutoff_s = settings.high_pass_s and max(settings.high_pass_s, MIN_STANDARD_CUTOFF_S)
        standard_settings = replace(settings, high_pass=self.standard_cutoff_s, low_pass=None)
        self.standard_high_passes = build_run_filters(context, standard_settings)

        self.positions = context.layout.positions
        self.voxel_sizes_mm = voxel_sizes_mm
        self.voxel_mm = float(voxel_sizes_mm.max())
        self.blob_sigma_mm = float(BLOB_SIGMA_MM)
        if self.positions is not None:
            extent_mm = float((np.ptp(self.positions, axis=0) * voxel_sizes_mm).max())
            self.blob_sigma_mm = min(BLOB_SIGMA_MM, extent_mm / MIN_BRAIN_EXTENT_SIGMAS)
        else:
            self.voxel_mm = (CORTEX_AREA_MM2 / len(series)) ** 0.5
            neighbours = context.layout.neighbours
            self.neighbour_table = spatial.build_chain_neighbours(len(series)) if neighbours is None else neighbours

        self.rng = np.random.default_rng(seed)
        self.design_generator = DesignGenerator(self.rng, series.shape[1], context.tr_s)
        self.is_grey_matter = find_grey_matter(series, context)
        self.null_voxel_indices = self.rng.permutation(np.flatnonzero(self.is_grey_matter))[:NULL_VOXEL_COUNT]
        self.null_designs = self.draw_designs(NULL_DESIGN_COUNT)
        drift_cutoff_s = min(drift.SLOW_CUTOFF_S, self.standard_cutoff_s or np.inf)
        self.drift_basis = glm.build_drift_basis(self.run_lengths, context.tr_s, drift_cutoff_s)
        null_stds = project_out(self.get_raw_series(self.null_voxel_indices).T, self.drift_basis).std(0)
        self.noise_std = float(np.median(null_stds))
        self.baseline_removal = baseline_removal or self.denoise_injected(
            maps=np.empty((len(series), 0)), time_courses=np.empty((len(self.drift_basis), 0))
        )

    @property
    def is_for_connectivity(self) -> bool:
        """Whether the analysis uses correlations instead of a GLM, as a low-pass filter without events implies."""
        return self.settings.low_pass is not None and self.context.regressors.task is None

    @property
    def excludes_global_signal(self) -> bool:
        """Whether the analysis treats the global signal as a nuisance."""
        return self.is_for_connectivity and self.settings.global_signal

    def draw_designs(self, count: int) -> Array:
        """Draw task designs, or resting signals for connectivity, with shape (volume_count, `count`)."""
        if not self.is_for_connectivity:
            return self.design_generator.draw_tasks(count)
        resting_signals = [self.design_generator.draw_resting_signal() for _ in range(count)]
        return self.restrict_to_band(np.column_stack(resting_signals))

    def build_polynomial_basis(self, degree: int) -> Array:
        """Return each run's polynomials up to `degree`, as orthonormal columns."""
        return np.asarray(block_diag(*(drift.build_polynomial_basis(length, degree) for length in self.run_lengths)))

    def centre_runs(self, time_courses: Array) -> Array:
        """Subtract each run's mean from `time_courses` (volume_count, column_count), and zero the unusable volumes."""
        centred = np.zeros_like(time_courses)
        for run in self.context.volume_selection.runs:
            is_usable = self.context.is_usable[run, None]
            mean = time_courses[run].mean(0, where=is_usable)
            np.subtract(time_courses[run], mean, out=centred[run], where=is_usable)
        return centred

    def apply_filters(self, time_courses: Array, run_filters: Sequence[Subtraction]) -> Array:
        """Filter and centre each run of `time_courses` (volume_count, column_count) with its item of `run_filters`."""
        runs = self.context.volume_selection.runs
        filtered_runs = [run_filter(time_courses[run]) for run_filter, run in zip(run_filters, runs)]
        return self.centre_runs(np.concatenate(filtered_runs))

    def apply_band_pass(self, time_courses: Array) -> Array:
        """Apply the temporal filters in `settings` to `time_courses` (volume_count, column_count)."""
        return self.apply_filters(time_courses, self.band_passes)

    def restrict_to_band(self, time_courses: Array) -> Array:
        """Remove the frequencies that the analysis excludes from `time_courses`, and restore unit variance.

        A connectivity analysis excludes all that its filters remove. A task analysis excludes only what a standard
        high-pass filter removes, and a design that lies mostly below the cutoff is unchanged, so that its loss counts.
        """
        scale = np.sqrt(self.context.is_usable.sum())
        if self.is_for_connectivity:
            return np.asarray(normalise_columns(self.apply_band_pass(time_courses)) * scale)
        if not self.standard_cutoff_s:
            return time_courses
        filtered = self.apply_filters(normalise_columns(self.centre_runs(time_courses)), self.standard_high_passes)
        is_in_passband = (filtered**2).sum(0) >= MIN_PASSBAND_FRACTION
        return np.where(is_in_passband, normalise_columns(filtered) * scale, time_courses)

    def fit_glm(self, series: Array, designs: Array) -> tuple[Array, Array]:
        """Return the effects and t values (voxel_count, design_count), with a mean and a drift model for each run."""
        return glm.fit_glm(series, designs, self.context.tr_s, self.drift_basis)

    def compute_t_values(self, series: Array, designs: Array) -> Array:
        """Return the test statistic of each design in each voxel, with shape (voxel_count, design_count).

        It is the GLM's t value, or for connectivity the z score of the correlation within the passband.
        """
        if not self.is_for_connectivity:
            return self.fit_glm(series, designs)[1]
        filtered = normalise_columns(self.apply_band_pass(series.T))
        centred_designs = normalise_columns(self.centre_runs(designs))
        fisher_z = np.arctanh(np.clip(filtered.T @ centred_designs, -MAX_CORRELATION, MAX_CORRELATION))
        variance = estimate_cross_z_variance(filtered, centred_designs, self.context.is_usable)
        return np.asarray(np.nan_to_num(fisher_z / np.sqrt(variance)))

    @property
    def t_threshold(self) -> float:
        """The critical value of `compute_t_values` at `SIGNIFICANCE_LEVEL`."""
        quantile = 1 - SIGNIFICANCE_LEVEL / 2
        if self.is_for_connectivity:
            return float(ndtri(quantile))
        return float(stdtrit(glm.count_degrees_of_freedom(self.drift_basis), quantile))

    def get_removed_series(self, removal: Removal, voxel_indices: Array) -> Array:
        """Return what `removal` subtracts at `voxel_indices`, centred and censored like `get_raw_series`."""
        return self.centre_runs(removal.get_voxel_series(voxel_indices).T).T

    def get_raw_series(self, voxel_indices: Array) -> Array:
        """Return the centred series at `voxel_indices`, with unusable volumes censored as the manual advises."""
        return self.centre_runs(self.series[voxel_indices].T).T

    def denoise_injected(self, maps: Array, time_courses: Array) -> Removal:
        """Denoise the run with the BOLD signal `maps` @ `time_courses`.T added.

        BOLD signal scales with echo time, so the S0 series of a multi-echo run is unchanged.
        """
        return self.denoiser(add_components(self.series, maps, time_courses), self.context.copy_writable())

    def estimate_retained_maps(
        self, maps: Array, time_courses: Array, removal: Removal, nuisance_basis: Array, rows: Array
    ) -> Array:
        """Return what remains of the injected `maps` after `removal`, with shape (len(`rows`), component_count).

        The loss is the regression on `time_courses` of what `removal` subtracts beyond the baseline, with the columns
        of `nuisance_basis` as covariates.
        """
        is_usable = self.context.is_usable[:, None]
        regressors = project_out(time_courses * is_usable, orthonormalise_columns(nuisance_basis * is_usable))
        projectors = np.linalg.pinv(regressors).T.astype(np.float32)

        def estimate_loss(voxel_indices: Array) -> Array:
            """Return the removed amplitude of each injected component at `voxel_indices`."""
            removed = removal.get_voxel_series(voxel_indices) - self.baseline_removal.get_voxel_series(voxel_indices)
            return np.asarray(removed @ projectors)

        chunks = [rows[chunk] for chunk in parallel.split_range(len(rows))]
        losses = np.concatenate(list(parallel.map_parallel(estimate_loss, chunks)))
        return np.asarray(maps[rows] - losses)

    def draw_distances_mm(self, rng: np.random.Generator | None = None) -> Array:
        """Return each voxel's distance from a random grey-matter voxel, drawn with `rng` or else `self.rng`."""
        centre_index = int((rng or self.rng).choice(np.flatnonzero(self.is_grey_matter)))
        if self.positions is None:
            max_step_count = round(4 * self.blob_sigma_mm / self.voxel_mm) + 4
            return self.voxel_mm * spatial.compute_graph_distances(centre_index, self.neighbour_table, max_step_count)
        offsets_mm = ((self.positions - self.positions[centre_index]) * self.voxel_sizes_mm).astype(np.float32)
        return np.asarray(np.sqrt(np.einsum("vk,vk->v", offsets_mm, offsets_mm)))

    def substitute_conditions(self, designs: Array) -> Array:
        """Overwrite up to the first half of the columns of `designs` with the run's task conditions, and return it."""
        task = self.context.regressors.task
        if task is not None:
            conditions = task[:, task.std(0) > 0][:, : designs.shape[1] // 2]
            designs[:, : conditions.shape[1]] = (conditions - conditions.mean(0)) / conditions.std(0)
        return designs

    def build_smoothing_kernel(self, voxel_indices: Array) -> tuple[Array, Array]:
        """Return the rows and weights of each voxel's neighbourhood, with shape (len(`voxel_indices`), tap_count).

        The first tap is the voxel itself. A missing neighbour has row −1 and weight 0.
        """
        if self.positions is None:
            rows = np.c_[voxel_indices, self.neighbour_table[voxel_indices]]
            weights = np.where(rows == voxel_indices[:, None], 1, SMOOTHING_WEIGHT * (rows >= 0))
            return rows, weights.astype(np.float32)
        cube_offsets = spatial.build_cube_offsets(3)
        offsets = np.roll(cube_offsets, -(len(cube_offsets) // 2), axis=0)
        rows = spatial.find_offset_rows(self.positions, self.positions[voxel_indices], offsets)
        return rows, (SMOOTHING_WEIGHT ** abs(offsets).sum(1) * (rows >= 0)).astype(np.float32)


def build_run_filters(context: RunContext, settings: Settings) -> list[Subtraction]:
    """Return the temporal filter that `settings` specify, for each of the concatenated runs in `context`."""
    return [filters.build_band_pass(context.extract_run(run), settings) for run in context.volume_selection.runs]


def add_components(series: Array, maps: Array, time_courses: Array) -> Array:
    """Return `series` + `maps` @ `time_courses`.T, as a new float32 array of shape (voxel_count, volume_count)."""
    total: Array = (time_courses.astype(np.float32) @ maps.T.astype(np.float32)).T
    total += series
    return total


def find_grey_matter(series: Array, context: RunContext) -> Array:
    """Return an approximate grey-matter mask of shape (voxel_count,), from the intensities in the brain's interior.

    In data without a voxel grid, every location counts as grey matter.
    """
    neighbour_table = context.layout.grid_neighbours
    if neighbour_table is None:
        return np.ones(len(series), bool)
    means = series[:, np.flatnonzero(context.is_usable)[::8]].mean(1)
    is_brain = means >= 0.5 * np.quantile(means, 0.75)
    brain_neighbour_counts = np.r_[is_brain, False][neighbour_table].sum(1)
    is_interior = is_brain & (brain_neighbour_counts == brain_neighbour_counts.max())
    low, high = np.quantile(means[is_brain], GREY_MATTER_QUANTILES) if is_brain.any() else (0, 0)
    is_grey_matter: Array = is_interior & (means >= low) & (means <= high)
    if (voxel_count := is_grey_matter.sum()) < MIN_GREY_MATTER_VOXELS:
        raise InputError(
            f"Signal injection requires at least {MIN_GREY_MATTER_VOXELS} grey-matter voxels; found {voxel_count}. "
            "Audit a whole-brain run."
        )
    return is_grey_matter
