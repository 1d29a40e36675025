"""The principal components' maps at a sample of brain voxels and outside the brain, as input to the spatial metrics.

A form is a symmetric matrix F that gives the weighted sum of maps `maps @ u` the value uᵀFu. `map_count` is the number
of components plus the number of null maps, which hold only thermal noise.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import quadratic_forms, spatial
from fmri_tcca.core.linalg import EPSILON, Array, multiply_matrices, take_rows
from fmri_tcca.core.morphology import dilate_mask, erode_mask
from fmri_tcca.method.decomposition.s0 import S0Components
from fmri_tcca.method.decomposition.subspace import Subspace
from fmri_tcca.method.preprocessing.segmentation import Segmentation
from fmri_tcca.method.preprocessing.standardisation import standardise_series
from fmri_tcca.method.run_context import MIN_REGION_VOXEL_COUNT, RunContext

MIN_MAP_VOXELS = 1500  # With fewer, some combination of maps has any spatial pattern by chance.
MIN_PAIRED_FRACTION = 0.25  # A slab of two slices reaches it; a single slice or a scattered mask does not.
OUTSIDE_CHUNK_VALUES = 2**20  # the number of values outside the brain that are copied at a time
END_FRACTION = 0.2  # of the brain, at each end of an axis. No single region spans both ends of two axes.
CELL_COUNT = 27  # 3 × 3 × 3
OPPOSITE_DIRECTION = 3  # In the neighbour table, the columns `axis` and `axis + 3` point in opposite directions.
MIN_THERMAL_ROUGHNESS = 0.45  # Noise that is smoother than resampling leaves it does not make stripes more likely.
DIAGONAL_SCALE = 0.5**0.5  # corrects for the greater length of a diagonal step
CSF_QUANTILE = 0.85  # CSF is the brightest part of the brain, and about 15% of it.
EDGE_BLUR_SIGMAS = 3  # the standard deviations over which smoothing spreads the brain edge inwards
SPILLOVER_SIGMAS = 5  # city-block distance from the brain, which is about 3 standard deviations along a diagonal
MIN_OUTSIDE_NOISE = 0.1  # of the brain's median noise level: three times the amplitude of a typical Nyquist ghost
MAX_BACKGROUND_EXCESS = 4  # the median component's power in the background, over a null map's. Real runs have 1 to 1.2.
MAX_UNSMOOTHED_CORRELATION = 0.65  # of neighbours' thermal noise
EDGE_DEPTH_VOXELS = 3  # the outer surface of the cortex and the CSF above it


@dataclass(frozen=True)
class VoxelSample:
    """The maps at a sample of voxels in the brain, the scalp or the background."""

    positions: Array  # (voxel_count, 3), grid coordinates
    noise_std: Array  # (voxel_count,), in image units
    maps: Array  # (voxel_count, map_count), in units of `noise_std`
    normalised_coordinates: Array  # (voxel_count, 3), in standard deviations from the centre of the brain


@dataclass(frozen=True)
class BrainSample:
    """A sample of brain voxels, with cached intermediate results that several spatial metrics use."""

    context: RunContext
    subspace: Subspace
    noise_std: Array  # (voxel_count,), for every voxel of the run, in image units
    s0: S0Components | None = None  # multi-echo runs only. Its time courses come first in `subspace`.

    @cached_property
    def rows(self) -> Array:
        """The indices of the sampled voxels in the run, shape (sample_size,)."""
        return self.context.layout.sample_brain_rows()

    @cached_property
    def maps(self) -> Array:
        """The maps at the sampled voxels, shape (sample_size, map_count)."""
        return take_rows(self.subspace.maps, self.rows)

    @cached_property
    def global_power(self) -> Array:
        """The quadratic form of a map's squared mean over the brain, shape (map_count, map_count)."""
        map_means = self.maps.mean(0, float)
        return np.outer(map_means, map_means)

    @cached_property
    def s0_maps(self) -> Array:
        """The maps of the same time courses in S0, shape (sample_size, map_count)."""
        assert self.s0 is not None
        return self.s0.compute_maps(self.subspace.projectors)

    @cached_property
    def axes(self) -> list[int]:
        """The axes along which enough voxels have a neighbour; empty if the sample is too small for spatial metrics."""
        if self.context.layout.neighbours is None or len(self.rows) < MIN_MAP_VOXELS:
            return []
        return [axis for axis in range(3) if has_enough_pairs(self.find_neighbour_rows(axis))]

    @property
    def segmentation(self) -> Segmentation | None:
        """The segmentation of the mean image, or None if there is none or `axes` is empty."""
        return self.context.layout.segmentation if self.axes else None

    @cached_property
    def brain(self) -> VoxelSample:
        """The sampled voxels, with their positions."""
        assert self.context.layout.positions is not None
        return self.build_voxel_sample(self.context.layout.positions[self.rows], self.noise_std[self.rows], self.maps)

    def build_voxel_sample(self, positions: Array, noise_std: Array, maps: Array) -> VoxelSample:
        """Return a `VoxelSample` whose coordinates are normalised by the centre and the extent of the brain."""
        assert self.context.layout.positions is not None
        brain_positions = self.context.layout.positions[self.rows]
        normalised_coordinates = (positions - brain_positions.mean(0)) / np.maximum(brain_positions.std(0), 1)
        return VoxelSample(positions, noise_std, maps, normalised_coordinates.astype(np.float32))

    def compute_shared_forms(self) -> None:
        """Fill the cached properties that several metrics read, in parallel, so that no thread repeats the work."""
        get_property = partial(getattr, self)
        parallel.run_parallel(get_property, ["roughness"] if self.axes else [])
        if self.segmentation is not None:
            parallel.run_parallel(get_property, ["outside_samples", "stripe_forms", "detail", "mean_detail"])

    def find_neighbour_rows(self, *directions: int) -> Array:
        """Return the row that each sampled voxel reaches by one step in each of `directions`; -1 outside the brain.

        `directions` are columns of the neighbour table. The result has shape (sample_size,).
        """
        layout = self.context.layout
        assert layout.neighbours is not None
        rows = self.rows
        for direction in directions:
            next_rows = layout.neighbours[rows, direction]
            is_in_brain = (rows >= 0) & (next_rows >= 0) & layout.is_brain[next_rows]
            rows = np.where(is_in_brain, next_rows, -1)
        return rows

    @cached_property
    def cells(self) -> list[Array]:
        """The sample's indices in 3 × 3 × 3 cells: the two ends and the middle of the brain along each axis.

        Without a voxel grid, the cells are consecutive ranges of the file's rows.
        """
        if self.context.layout.positions is None:
            return np.array_split(np.arange(len(self.rows)), CELL_COUNT)
        positions = self.brain.positions
        lower_bounds, upper_bounds = np.quantile(positions, [END_FRACTION, 1 - END_FRACTION], axis=0)
        cell_coordinates = 1 + (positions > upper_bounds) - (positions < lower_bounds)
        cell_indices = cell_coordinates @ [9, 3, 1]
        return [np.flatnonzero(cell_indices == index) for index in range(CELL_COUNT)]

    def average_cells(self, cell_forms: Array) -> Array:
        """Return the mean of `cell_forms`, shape (27, map_count, map_count), weighted by the cells' voxel counts."""
        cell_fractions = [len(cell) / len(self.rows) for cell in self.cells]
        form: Array = np.tensordot(cell_fractions, cell_forms, 1)
        return form

    def compute_end_forms(self, cell_forms: Array) -> list[Array]:
        """Average `cell_forms` over both ends of each axis, and return the six forms less the null bound."""
        voxel_counts = np.reshape([len(cell) for cell in self.cells], (3, 3, 3))
        cell_sums = voxel_counts[..., None, None] * cell_forms.reshape(3, 3, 3, *cell_forms.shape[1:])
        end_forms = []
        for axis in range(3):
            for end in (0, 2):
                end_sum = cell_sums.take(end, axis).sum((0, 1))
                voxel_count = max(voxel_counts.take(end, axis).sum(), 1)
                end_forms.append(self.subtract_null_bound(end_sum / voxel_count))
        return end_forms

    def compute_semivariance(self, paired_rows: Array) -> Array:
        """Return each cell's form of half the squared difference between its voxels and their `paired_rows`.

        `paired_rows` has shape (sample_size,), with -1 for no pair. The result has shape (27, map_count, map_count).
        """

        def compute_cell_form(cell: Array) -> Array:
            """Return the form for the voxels of `cell` that have a pair."""
            paired_indices = cell[paired_rows[cell] >= 0]
            differences = take_rows(self.subspace.maps, paired_rows[paired_indices])
            differences -= take_rows(self.maps, paired_indices)
            return quadratic_forms.compute_second_moment(differences) / 2

        return np.array([compute_cell_form(cell) for cell in self.cells])

    @cached_property
    def axis_semivariances(self) -> list[Array]:
        """The cells' semivariance forms between adjacent voxels, for each of `axes`."""
        return [self.compute_semivariance(self.find_neighbour_rows(axis)) for axis in self.axes]

    @cached_property
    def roughness(self) -> Array:
        """The semivariance form averaged over axes and cells, shape (map_count, map_count)."""
        return self.average_cells(np.mean(self.axis_semivariances, axis=0))

    @cached_property
    def stripe_forms(self) -> list[Array]:
        """For each axis and diagonal, the cells' forms of the roughness along it less the roughness across it."""
        if self.context.layout.positions is None or len(self.axes) < 2:
            return []
        total = np.sum(self.axis_semivariances, axis=0)
        other_axis_count = len(self.axes) - 1
        forms = [form - (total - form) / other_axis_count for form in self.axis_semivariances]
        for first_axis, second_axis in combinations(self.axes, 2):
            diagonal_rows = self.find_neighbour_rows(first_axis, second_axis)
            antidiagonal_rows = self.find_neighbour_rows(first_axis, second_axis + OPPOSITE_DIRECTION)
            if has_enough_pairs(diagonal_rows) and has_enough_pairs(antidiagonal_rows):
                contrast = self.compute_semivariance(diagonal_rows) - self.compute_semivariance(antidiagonal_rows)
                contrast *= DIAGONAL_SCALE
                forms += [contrast, -contrast]
        thermal_roughness = max(self.measure_null_fraction(self.roughness), MIN_THERMAL_ROUGHNESS)
        return [form / thermal_roughness for form in forms]

    @cached_property
    def contrast_masks(self) -> tuple[Array, Array]:
        """Masks of the voxels that are much brighter than their neighbours, as CSF is, and of the darker half.

        Both have shape (sample_size,) and exclude the brain's surface, which is bright and holds real activation.
        """
        assert self.segmentation is not None
        intensities = self.context.layout.get_voxel_values(self.segmentation.mean)
        has_all_neighbours = (self.neighbour_rows >= 0).all(1)
        neighbour_means = spatial.average_neighbours(intensities[:, None], self.neighbour_rows)[:, 0]
        contrast = intensities[self.rows] / (neighbour_means + np.float32(EPSILON))
        median, csf_threshold = (
            np.quantile(contrast[has_all_neighbours], [0.5, CSF_QUANTILE]) if has_all_neighbours.any() else (0, 0)
        )
        return has_all_neighbours & (contrast > csf_threshold), has_all_neighbours & (contrast < median)

    @cached_property
    def neighbour_rows(self) -> Array:
        """The rows of each sampled voxel's neighbours on both sides, shape (sample_size, 2 * len(axes))."""
        directions = [axis + offset for axis in self.axes for offset in (0, OPPOSITE_DIRECTION)]
        return np.column_stack([self.find_neighbour_rows(direction) for direction in directions])

    @cached_property
    def noise_correlation(self) -> float:
        """The correlation of thermal noise between neighbouring voxels."""
        return float(np.clip(1 - self.measure_null_fraction(self.roughness), 0.01, 0.99))

    @property
    def is_smoothed(self) -> bool:
        """Whether thermal noise is smoother than resampling to a template leaves it."""
        return self.noise_correlation > MAX_UNSMOOTHED_CORRELATION

    @cached_property
    def smoothing_sigma(self) -> float:
        """The standard deviation, in voxels, of the Gaussian kernel that explains the smoothness of thermal noise."""
        return float(np.sqrt(-0.25 / np.log(self.noise_correlation)))

    def find_distant_voxels(self, positions: Array) -> Array:
        """Return the indices of the `positions`, shape (voxel_count, 3), that smoothing does not mix with the brain."""
        if self.segmentation is None:
            return np.arange(len(positions))
        is_near_brain = dilate_mask(self.segmentation.brain, [int(SPILLOVER_SIGMAS * self.smoothing_sigma)] * 3)
        return np.flatnonzero(~is_near_brain[tuple(positions.T)])

    @cached_property
    def interior_indices(self) -> Array:
        """The sample's indices of the voxels that lie beneath the brain edge and have all their neighbours."""
        assert self.segmentation is not None
        depth = EDGE_DEPTH_VOXELS + int(EDGE_BLUR_SIGMAS * self.smoothing_sigma)
        is_interior = erode_mask(self.segmentation.brain, [depth] * 3)[tuple(self.brain.positions.T)]
        return np.flatnonzero(is_interior & (self.neighbour_rows >= 0).all(1))

    @cached_property
    def detail(self) -> VoxelSample:
        """The interior voxels, with the maps spatially high-pass filtered by subtracting the neighbours' mean."""
        indices = self.interior_indices
        noise_std = self.brain.noise_std[indices]
        neighbour_count = self.neighbour_rows.shape[1]
        filtered_maps = take_rows(self.maps, indices)
        for rows in self.neighbour_rows[indices].T:
            neighbour_maps = take_rows(self.subspace.maps, rows)
            neighbour_weights = self.noise_std[rows] / noise_std / neighbour_count
            neighbour_maps *= neighbour_weights[:, None]
            filtered_maps -= neighbour_maps
        return self.build_voxel_sample(self.brain.positions[indices], noise_std, filtered_maps)

    @cached_property
    def mean_detail(self) -> Array:
        """The mean image, spatially high-pass filtered by subtracting the neighbours' mean."""
        assert self.segmentation is not None
        mean_image = self.segmentation.mean
        neighbour_sum = sum(np.roll(mean_image, shift, axis) for axis in self.axes for shift in (1, -1))
        filtered_image: Array = mean_image - neighbour_sum / (2 * len(self.axes))
        return filtered_image

    @cached_property
    def outside_samples(self) -> dict[str, VoxelSample]:
        """The maps in the scalp ("scalp") and the background ("background"), for each region that has enough voxels."""
        chunk_size = max(1, OUTSIDE_CHUNK_VALUES // len(self.context.is_usable))
        samples = {}
        for name, region in self.context.outside_regions.items():
            distant_indices = self.find_distant_voxels(region.positions)
            if len(distant_indices) < MIN_REGION_VOXEL_COUNT:
                continue
            noise_chunks = []
            map_chunks = []
            for chunk in parallel.split_range(len(distant_indices), chunk_size):
                series = take_rows(region.series, distant_indices[chunk])
                measured_std = standardise_series(series, self.context).scale
                noise_std = np.maximum(measured_std, self.outside_noise_floor)
                attenuation = measured_std / noise_std
                noise_chunks.append(noise_std)
                map_chunks.append(multiply_matrices(series, self.subspace.projectors) * attenuation[:, None])
            samples[name] = self.build_voxel_sample(
                region.positions[distant_indices], np.concatenate(noise_chunks), np.concatenate(map_chunks)
            )
        return samples

    @cached_property
    def has_white_thermal_noise(self) -> bool:
        """Whether the null maps hold as much thermal noise as the components' maps, judged in the background.

        Patch-wise thermal denoising can confine the remaining noise to the time courses of the signal. That noise is
        rough and extends outside the brain, so neither property then marks an artefact.
        """
        if (background := self.outside_samples.get("background")) is None:
            return True
        component_power, null_power = np.split(np.mean(background.maps**2, axis=0), [self.subspace.component_count])
        return not len(null_power) or bool(np.median(component_power) < MAX_BACKGROUND_EXCESS * null_power.mean())

    @cached_property
    def outside_noise_floor(self) -> float:
        """The minimum noise level, in image units, by which a voxel outside the brain is standardised.

        Background suppression leaves such voxels with almost no noise, and dividing by that noise would magnify a
        trace of BOLD signal, such as its Nyquist ghost. Thermal denoising does the same, so the floor rises as the
        brain's own thermal noise falls.
        """
        structured_fraction = 1 - self.subspace.estimate_thermal_power(self.rows)
        floor = max(MIN_OUTSIDE_NOISE, structured_fraction)
        return floor * float(np.median(self.noise_std[self.rows]))

    def measure_null_fraction(self, form: Array) -> float:
        """Return the value of `form`, shape (map_count, map_count), for the null maps, as a fraction of their power."""
        component_count = self.subspace.component_count
        null_maps = self.maps[:, component_count:]
        null_power = np.einsum("vk,vk", null_maps, null_maps) / len(null_maps)
        return float(np.trace(form[component_count:, component_count:]) / (null_power + EPSILON))

    def subtract_null_bound(self, form: Array) -> Array:
        """Return the components' block of `form`, shape (map_count, map_count), less the bound for thermal noise."""
        return subtract_null_bound(form, self.subspace.component_count)


def has_enough_pairs(paired_rows: Array) -> bool:
    """Return whether at least `MIN_PAIRED_FRACTION` of `paired_rows` are valid, that is, not -1."""
    return bool((paired_rows >= 0).mean() >= MIN_PAIRED_FRACTION)


def subtract_null_bound(form: Array, component_count: int) -> Array:
    """Return the components' block of `form`, less the largest value that thermal noise gives any combination of them.

    The null maps' block gives the mean of that noise on its diagonal, and the standard deviation off it. The largest
    eigenvalue of such noise is the edge of Wigner's semicircle. The result is square, of size `component_count`.
    """
    component_form = form[:component_count, :component_count]
    null_form = form[component_count:, component_count:]
    if len(null_form) < 2:
        return component_form
    null_std = np.sqrt(np.mean(null_form[np.triu_indices(len(null_form), 1)] ** 2))
    null_bound = np.diag(null_form).mean() + 2 * np.sqrt(component_count) * null_std
    excess_form: Array = component_form - null_bound * np.eye(component_count)
    return excess_form
