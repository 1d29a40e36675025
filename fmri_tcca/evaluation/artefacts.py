"""Generators of ten types of synthetic artefact, each as spatial maps and time courses at any set of voxels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.evaluation import physiology
from fmri_tcca.method import drift
from fmri_tcca.method.preprocessing.segmentation import compute_gradient

# Maps of shape (voxel_count, component_count), and time courses of shape (volume_count, component_count).
type Pattern = tuple[Array, Array]

FIELD_WAVE_COUNT = 12  # enough plane waves for their sum to approximate a Gaussian random field
FIELD_FRACTION = 0.4  # of a motion artefact; this part is due to B0 changes, so it scales with echo time
MOTION_ARTEFACTS = ("jerks", "shifts", "sway", "breathing")
MULTIBAND_SLICE_STEP = 7  # the distance in slices between simultaneously excited slices
BOLD_BANDWIDTH_HZ = 0.06  # the frequency at which the amplitude of a slow time course falls to 1/e
EVENT_MARGIN = 3  # volumes without events at each end of the run
SPIN_RECOVERY_S = 1.5  # the time constant of a spin-history artefact
VESSEL_FIELD_CYCLES = 3  # across the brain; this spaces the vessels a few centimetres apart
VESSEL_RADIUS = 0.3  # in standard deviations of the fields that define the vessels; about 4 mm in an adult
PULSE_TRANSIT_S = 0.2  # the delay of the pulse from the base of the brain to its top
PULSE_DELAY_STD_S = 0.08  # between vessels at the same distance from the base, such as an artery and a vein
RESPIRATORY_DELAY_STD_S = 0.3  # the B0 change is instantaneous, but the associated motion and flow are not


@dataclass(frozen=True)
class ArtefactContext:
    """The anatomy, voxels, timing and random generator from which an artefact is generated."""

    mean_image: Array  # 3D
    brain_mask: Array  # on the grid of `mean_image`
    positions: Array  # grid indices, with shape (voxel_count, 3)
    volume_count: int
    tr_s: float
    rng: np.random.Generator

    @property
    def mean_intensities(self) -> Array:
        """The mean image at `positions`, with shape (voxel_count,)."""
        return np.asarray(self.mean_image[tuple(self.positions.T)], float)

    @property
    def times_s(self) -> Array:
        """The acquisition time of each volume."""
        return np.arange(self.volume_count) * self.tr_s

    @property
    def normalised_coordinates(self) -> Array:
        """The `positions`, scaled so that the brain's bounding box spans −1 to 1 on each axis."""
        brain_positions = np.argwhere(self.brain_mask)
        low, high = brain_positions.min(0), brain_positions.max(0)
        return np.asarray((2 * self.positions - low - high) / np.maximum(high - low, 1))

    def draw_field(self, cycles: float) -> Array:
        """Draw a smooth random map of unit variance, with about `cycles` periods across the brain."""
        wave_vectors = self.rng.normal(0, np.pi * cycles / 3**0.5, (3, FIELD_WAVE_COUNT))
        phases = self.rng.uniform(0, 2 * np.pi, FIELD_WAVE_COUNT)
        waves = np.cos(self.normalised_coordinates @ wave_vectors + phases)
        return np.asarray(waves.sum(1) * np.sqrt(2 / FIELD_WAVE_COUNT))

    def draw_slow_time_courses(self, count: int) -> Array:
        """Draw noise in the BOLD frequency band, with shape (volume_count, `count`)."""
        frequencies_hz = np.arange(self.volume_count + 1) / (2 * self.volume_count * self.tr_s)
        gains = np.exp(-((frequencies_hz / BOLD_BANDWIDTH_HZ) ** 2))
        white_noise = self.rng.standard_normal((self.volume_count, count))
        return drift.filter_time_courses(white_noise, gains)

    def draw_impulses(self, max_count: int) -> Array:
        """Draw unit impulses at distinct volumes, with shape (volume_count, impulse_count).

        There are `max_count` impulses, or one for every five volumes if that is fewer.
        """
        candidates = np.arange(EVENT_MARGIN, self.volume_count - EVENT_MARGIN)
        volume_indices = self.rng.choice(candidates, min(max_count, self.volume_count // 5), replace=False)
        return np.asarray(np.arange(self.volume_count)[:, None] == volume_indices, float)

    def draw_physiological_noise(
        self, process: physiology.PhysiologicalProcess, amplitudes: Array, delays_s: Array
    ) -> Pattern:
        """Draw one realisation of `process`, which each slice samples at its own acquisition time.

        `amplitudes` and `delays_s` have shape (voxel_count,). Slices are perpendicular to the third axis.
        """
        frequency_hz = self.rng.uniform(*process.frequency_range_hz)
        sample_times_s = self.times_s[:, None] + physiology.compute_slice_times(self.brain_mask.shape[2], self.tr_s)
        phases, cycle_amplitudes = physiology.draw_cycles(process, frequency_hz, sample_times_s, self.rng)
        maps, time_courses = [], []
        for order, harmonic_amplitude in enumerate(process.harmonic_amplitudes, 1):
            slice_weights, waveforms = physiology.factorise_waveforms(cycle_amplitudes * np.exp(1j * order * phases))
            voxel_weights = harmonic_amplitude * amplitudes * np.exp(-2j * np.pi * order * frequency_hz * delays_s)
            complex_maps = voxel_weights[:, None] * slice_weights[self.positions[:, 2]]
            # The noise is the real part of `complex_maps @ waveforms.T`.
            maps += [complex_maps.real, -complex_maps.imag]
            time_courses += [waveforms.real, waveforms.imag]
        return np.hstack(maps), np.hstack(time_courses)

    def draw_vessel_map(self) -> Array:
        """Draw the pulsation amplitude of curved vessels in the brain, with shape (voxel_count,).

        The vessels follow the curves on which two random fields are both zero, regardless of the image's intensity.
        """
        squared_distances = self.draw_field(VESSEL_FIELD_CYCLES) ** 2 + self.draw_field(VESSEL_FIELD_CYCLES) ** 2
        profiles = np.exp(-0.5 * squared_distances / VESSEL_RADIUS**2)
        # The largest arteries are at the base of the brain.
        peak_amplitudes = np.exp(0.3 * self.draw_field(2) - 0.5 * self.normalised_coordinates[:, 2])
        return np.asarray(profiles * peak_amplitudes * self.brain_mask[tuple(self.positions.T)])

    def draw_motion_maps(self, count: int) -> Array:
        """Draw the realignment residuals of small rigid-body movements, with shape (voxel_count, `count`)."""
        gradient = compute_gradient(self.mean_image, self.positions)
        maps = []
        for translation, rotation in self.rng.standard_normal((count, 2, 3)):
            displacement = translation + np.cross(rotation, self.normalised_coordinates)
            residual_scale = 1 + 0.4 * self.draw_field(1.5)  # Realignment is not equally accurate everywhere.
            maps.append((gradient * displacement).sum(1) * residual_scale)
        return np.column_stack(maps)


def generate_spikes(context: ArtefactContext) -> Pattern:
    """Generate spikes in single slices of single volumes: alternately signal dropouts and k-space spikes."""
    time_courses = context.draw_impulses(context.volume_count // 12)
    maps = []
    for index in range(time_courses.shape[1]):
        slice_index = context.rng.choice(np.nonzero(context.brain_mask)[2])
        is_in_slice = context.positions[:, 2] == slice_index
        wave_vector = context.rng.uniform(0.5, 2.5, 3)
        plane_wave = np.sin(context.positions @ wave_vector) * context.mean_image[context.brain_mask].mean()
        maps.append(is_in_slice * (plane_wave if index % 2 else -context.mean_intensities))
    return np.column_stack(maps), time_courses


def generate_spin_history(context: ArtefactContext) -> Pattern:
    """Generate spin history: abrupt motion excites the odd or even slices twice, and they recover exponentially."""
    onsets_s = context.times_s[context.draw_impulses(4).argmax(0)]
    elapsed_s = context.times_s[:, None] - onsets_s
    time_courses = np.exp(-abs(elapsed_s) / SPIN_RECOVERY_S) * (elapsed_s >= 0)
    slice_parities = context.positions[:, 2] % 2
    maps = []
    for _ in onsets_s:
        is_affected = slice_parities == context.rng.integers(2)
        maps.append(-context.mean_intensities * is_affected * (1 + 0.7 * context.draw_field(1)))
    return np.column_stack(maps), time_courses


def generate_abrupt_motion(context: ArtefactContext) -> Pattern:
    """Generate step changes in head position."""
    time_courses = context.draw_impulses(4).cumsum(0)
    return context.draw_motion_maps(time_courses.shape[1]), time_courses


def generate_slow_motion(context: ArtefactContext) -> Pattern:
    """Generate slow, continuous head motion."""
    return context.draw_motion_maps(4), context.draw_slow_time_courses(4)


def generate_respiratory_artefact(context: ArtefactContext) -> Pattern:
    """Generate respiratory B0 changes, which displace the image along the phase-encoding axis."""
    phase_encoding_gradient = compute_gradient(context.mean_image, context.positions)[:, 1]
    amplitudes = phase_encoding_gradient + 0.03 * context.mean_intensities * context.draw_field(0.7)
    delays_s = RESPIRATORY_DELAY_STD_S * context.draw_field(1)
    return context.draw_physiological_noise(physiology.RESPIRATORY, amplitudes, delays_s)


def generate_cardiac_artefact(context: ArtefactContext) -> Pattern:
    """Generate cardiac pulsation in vessels, with a delay that increases with distance from the base of the brain."""
    relative_distances = np.linalg.norm(context.normalised_coordinates - [0, 0, -1], axis=1) / 2
    delays_s = PULSE_TRANSIT_S * relative_distances + PULSE_DELAY_STD_S * context.draw_field(VESSEL_FIELD_CYCLES)
    return context.draw_physiological_noise(physiology.CARDIAC, context.draw_vessel_map(), delays_s)


def generate_narrowband_interference(context: ArtefactContext) -> Pattern:
    """Generate a sinusoid at a frequency just above the passband of the haemodynamic response."""
    frequency_hz = context.rng.uniform(0.16, 0.2)
    time_course = np.sin(2 * np.pi * frequency_hz * context.times_s + 1)
    spatial_map = context.mean_intensities * context.draw_field(2)
    return spatial_map[:, None], time_course[:, None]


def generate_multiband_artefact(context: ArtefactContext) -> Pattern:
    """Generate intensity changes that are shared by simultaneously excited slices."""
    slice_groups = context.rng.choice(MULTIBAND_SLICE_STEP, 2, replace=False)
    is_in_group = np.equal.outer(context.positions[:, 2] % MULTIBAND_SLICE_STEP, slice_groups)
    amplitudes = context.mean_intensities * (1 + 0.4 * context.draw_field(1))
    return is_in_group * amplitudes[:, None], context.draw_slow_time_courses(2)


def generate_nyquist_ghost(context: ArtefactContext) -> Pattern:
    """Generate a slowly fluctuating copy of the image, displaced by half of the field of view."""
    x, y, z = context.positions.T
    line_count = context.brain_mask.shape[1]
    ghost_map = np.asarray(context.mean_image[x, (y + line_count // 2) % line_count, z], float)
    return ghost_map[:, None], context.draw_slow_time_courses(1)


def generate_coil_artefact(context: ArtefactContext) -> Pattern:
    """Generate a receiver gain that switches between two values, weighted by one coil element's sensitivity."""
    direction = context.rng.standard_normal(3)
    coil_position = 1.1 * direction / np.linalg.norm(direction)
    distances = np.linalg.norm(context.normalised_coordinates - coil_position, axis=1)
    spatial_map = context.mean_intensities / (1 + 4 * distances**2)
    time_course = context.draw_impulses(8).sum(1).cumsum() % 2
    return spatial_map[:, None], time_course[:, None]


# The keys are the documented artefact names. Their order seeds the simulation, so add new ones at the end.
ARTEFACT_GENERATORS: dict[str, Callable[[ArtefactContext], Pattern]] = {
    "spikes": generate_spikes,
    "jerks": generate_spin_history,
    "shifts": generate_abrupt_motion,
    "sway": generate_slow_motion,
    "breathing": generate_respiratory_artefact,
    "pulse": generate_cardiac_artefact,
    "hum": generate_narrowband_interference,
    "stripes": generate_multiband_artefact,
    "ghost": generate_nyquist_ghost,
    "coil": generate_coil_artefact,
}


def generate_artefact(name: str, context: ArtefactContext, target_std: float) -> Pattern:
    """Generate the artefact `name`, with a temporal mean of zero and a variance of `target_std`² in the brain.

    The variance is the mean over the brain voxels. An artefact that has no variance there gets maps of zeros.
    """
    maps, time_courses = ARTEFACT_GENERATORS[name](context)
    time_courses = time_courses - time_courses.mean(0)
    brain_maps = maps[context.brain_mask[tuple(context.positions.T)]]
    sum_of_squares = np.sum((brain_maps.T @ brain_maps) * (time_courses.T @ time_courses))
    variance = sum_of_squares / max(len(brain_maps), 1) / len(time_courses)
    scale = target_std / np.sqrt(variance) if variance > 0 else 0
    return maps * scale, time_courses
