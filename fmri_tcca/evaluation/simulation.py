"""Simulation of a BOLD run: networks and a task, with drift, head motion, physiological noise and thermal noise."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from nibabel.nifti1 import Nifti1Image
from scipy import ndimage

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import LimitError
from fmri_tcca.evaluation import artefacts
from fmri_tcca.evaluation.artefacts import Pattern
from fmri_tcca.evaluation.designs import DesignGenerator
from fmri_tcca.method import drift
from fmri_tcca.parameters import MAX_SIMULATED_VALUES, SimulationSettings

FIELD_OF_VIEW_MM = (168, 200, 150)  # an adult's head
HEAD_RADIUS_MM = 50  # converts rotations to displacements
FWHM_PER_SIGMA = 2.355
GREY_MATTER_INTENSITY = 1000
WHITE_MATTER_INTENSITY = 760
CSF_INTENSITY = 1350
SCALP_INTENSITY = 250
BACKGROUND_INTENSITY = 15
NETWORK_COUNT = 10  # as in a low-order ICA of resting-state data
LOCAL_SOURCE_COUNT = 40
BLOCK_S = 16  # a usual duration in a block design
ARTEFACT_PERCENT = 0.7  # of the grey-matter intensity; about as strong as the thermal noise
# The root mean square in the brain, in the same unit, of the physiological noise that every run has.
PHYSIOLOGICAL_PERCENTS = frozendict(pulse=0.24, breathing=0.25)
REFERENCE_ECHO_TIME_S = 0.03  # the intensities and amplitudes in this module apply at this echo time
TISSUE_T2_STAR_S, CSF_T2_STAR_S, SINUS_T2_STAR_S = 0.048, 0.11, 0.011  # typical at 3 T
SINUS_CENTRE_MM = (0, 50, -35)  # above the nasal sinuses, where the later echoes have signal dropout
SINUS_RADIUS_MM = 18


@dataclass(frozen=True)
class Simulation:
    """A simulated run and its ground truth. The images are nibabel `Nifti1Image` objects."""

    bold: Any  # int16
    truth: Any  # the neural signal alone
    mask: Any
    network_maps: Array  # (mask_voxel_count, network_count); the first network responds to the task, if there is one
    network_courses: Array  # (volume_count, network_count)
    motion: Array  # (volume_count, 6): three translations in mm, then three rotations in radians
    events: list[tuple[float, float, str]]  # onset in s, duration in s, trial type
    echoes: list[Any]  # empty without echo times; `bold` is their sum, weighted by the true T2*


class Phantom:
    """An ellipsoidal brain with white matter, a folded cortex and ventricles.

    `image`, `t2_star_s` and the masks are 3D. Every other array has one row for each voxel of `support_mask`, which
    is the brain with a margin.
    """

    def __init__(self, shape: tuple[int, int, int], has_scalp: bool, rng: np.random.Generator) -> None:
        """Draw the anatomy on a grid of `shape` that covers `FIELD_OF_VIEW_MM`."""
        self.rng = rng
        self.shape = shape
        self.voxel_sizes_mm = np.divide(FIELD_OF_VIEW_MM, shape)
        grid_mm = (np.moveaxis(np.indices(shape), 0, -1) - np.subtract(shape, 1) / 2) * self.voxel_sizes_mm
        radius = np.linalg.norm(grid_mm / np.multiply(FIELD_OF_VIEW_MM, 0.42), axis=-1)  # 1 at the brain's surface
        self.brain_mask = radius < 1
        self.support_mask = radius < 1.12

        ventricle_mask = np.linalg.norm((abs(grid_mm) - [12, 0, 0]) / [9, 30, 12], axis=-1) < 1
        csf_mask = self.brain_mask & (ventricle_mask | (radius + 0.05 * self.draw_grid_field(12) > 0.99))
        grey_matter_mask = self.brain_mask & ~csf_mask & (radius + 0.16 * self.draw_grid_field(16) > 0.62)
        scalp_mask = has_scalp & (radius > 1.12) & (radius < 1.22)
        intensities = np.select(
            [csf_mask, grey_matter_mask, self.brain_mask, scalp_mask],
            [CSF_INTENSITY, GREY_MATTER_INTENSITY, WHITE_MATTER_INTENSITY, SCALP_INTENSITY],
            0,
        ).astype(float)
        bias_field = np.exp(0.1 * self.draw_grid_field(100))
        self.image = ndimage.gaussian_filter(intensities, 0.45) * bias_field + BACKGROUND_INTENSITY

        self.coordinates_mm = grid_mm[self.support_mask]
        self.is_grey_matter = grey_matter_mask[self.support_mask]
        self.one_percent = self.image[self.support_mask, None] / 100  # converts percent signal change to intensity
        self.slice_indices = np.nonzero(self.support_mask)[2]
        sinus_weights = np.exp(-0.5 * (np.linalg.norm(grid_mm - SINUS_CENTRE_MM, axis=-1) / SINUS_RADIUS_MM) ** 2)
        self.t2_star_s = 1 / (1 / np.where(csf_mask, CSF_T2_STAR_S, TISSUE_T2_STAR_S) + sinus_weights / SINUS_T2_STAR_S)

    def draw_grid_field(self, fwhm_mm: float) -> Array:
        """Draw a standardised 3D Gaussian random field with a smoothness of `fwhm_mm`."""
        sigmas = fwhm_mm / FWHM_PER_SIGMA / self.voxel_sizes_mm
        field = ndimage.gaussian_filter(self.rng.standard_normal(self.shape), sigmas, mode="wrap")
        return np.asarray((field - field.mean()) / field.std())

    def draw_fields(self, count: int, fwhm_mm: float) -> Array:
        """Draw random fields with a smoothness of `fwhm_mm`, with shape (support_voxel_count, `count`)."""
        return np.column_stack([self.draw_grid_field(fwhm_mm)[self.support_mask] for _ in range(count)])

    def draw_blobs(self, is_candidate: Array, count: int, sigma_mm: float) -> Array:
        """Draw a map of `count` Gaussian blobs, centred where `is_candidate` is true, or anywhere if it never is."""
        candidates_mm = self.coordinates_mm[is_candidate] if is_candidate.any() else self.coordinates_mm
        centres_mm = self.rng.choice(candidates_mm, count)
        squared_distances = ((self.coordinates_mm[:, None] - centres_mm) ** 2).sum(2)
        return np.asarray(np.exp(-0.5 * squared_distances / sigma_mm**2).max(1))


class Echo(NamedTuple):
    """An echo's properties, relative to an echo at `REFERENCE_ECHO_TIME_S`."""

    relative_time: float  # also the relative size of BOLD percent signal change
    relative_intensity: Array  # 3D

    @classmethod
    def from_echo_time(cls, echo_time_s: float, phantom: Phantom) -> Echo:
        """Return the echo at `echo_time_s`, under monoexponential T2* decay."""
        relative_intensity = np.exp((REFERENCE_ECHO_TIME_S - echo_time_s) / phantom.t2_star_s)
        return cls(echo_time_s / REFERENCE_ECHO_TIME_S, relative_intensity)


def simulate_neural_signal(phantom: Phantom, design_generator: DesignGenerator, has_task: bool) -> Pattern:
    """Return the maps and time courses of `NETWORK_COUNT` networks, followed by those of weaker local activity."""
    network_maps = np.column_stack(
        [
            phantom.draw_blobs(phantom.is_grey_matter, 4, sigma_mm=13) * phantom.rng.uniform(0.9, 1.5)
            for _ in range(NETWORK_COUNT)
        ]
    )
    local_maps = 0.04 * phantom.draw_fields(LOCAL_SOURCE_COUNT, fwhm_mm=14)
    maps = np.c_[network_maps, local_maps] * phantom.is_grey_matter[:, None] * phantom.one_percent
    time_courses = np.column_stack([design_generator.draw_resting_signal() for _ in maps.T])
    if has_task:
        time_courses[:, 0] = design_generator.build_blocks(BLOCK_S, BLOCK_S)
    return maps, time_courses


def simulate_physiological_noise(phantom: Phantom, settings: SimulationSettings) -> list[Pattern]:
    """Return cardiac and respiratory noise at the strengths in `PHYSIOLOGICAL_PERCENTS`."""
    (rng,) = phantom.rng.spawn(1)
    context = artefacts.ArtefactContext(
        phantom.image, phantom.brain_mask, np.argwhere(phantom.support_mask), settings.volumes, settings.tr, rng
    )
    return [
        artefacts.generate_artefact(name, context, GREY_MATTER_INTENSITY * percent / 100)
        for name, percent in PHYSIOLOGICAL_PERCENTS.items()
    ]


def simulate_motion(phantom: Phantom, settings: SimulationSettings) -> tuple[Pattern, Array]:
    """Return the motion artefacts, and the motion parameters in the format of `Simulation.motion`.

    Motion is a random walk with a few abrupt steps. The artefacts are its realignment residuals, and signal loss in
    random slices at each abrupt step.
    """
    rng = phantom.rng
    volume_count = settings.volumes
    abrupt_count = min(volume_count // 20, 1 + int(volume_count * settings.tr / 80))
    abrupt_indices = rng.choice(np.arange(3, volume_count - 3), abrupt_count, replace=False)
    steps_mm = 0.015 * np.sqrt(settings.tr) * rng.standard_normal((volume_count, 6))
    steps_mm[abrupt_indices] += 0.12 * rng.standard_normal((abrupt_count, 6))
    displacements_mm = settings.movement * steps_mm.cumsum(0)

    gradient = np.column_stack(
        [derivative[phantom.support_mask] for derivative in np.gradient(phantom.image, *phantom.voxel_sizes_mm)]
    )
    rigid_body_maps = np.c_[gradient, np.cross(phantom.coordinates_mm, gradient) / HEAD_RADIUS_MM]
    residual_maps = rigid_body_maps * (0.4 + 0.2 * phantom.draw_fields(6, fwhm_mm=40))
    is_affected = rng.random((phantom.shape[2], abrupt_count))[phantom.slice_indices] < 0.4
    modulation = 1 + 0.5 * phantom.draw_fields(abrupt_count, fwhm_mm=50)
    dropout_maps = -2.5 * settings.movement * is_affected * modulation * phantom.one_percent

    maps = np.c_[residual_maps, dropout_maps]
    time_courses = np.c_[displacements_mm, np.equal.outer(range(volume_count), abrupt_indices)]
    motion_parameters = displacements_mm / [1, 1, 1, HEAD_RADIUS_MM, HEAD_RADIUS_MM, HEAD_RADIUS_MM]
    return (maps, time_courses), motion_parameters


def simulate_drift(phantom: Phantom, volume_count: int) -> Pattern:
    """Return linear, quadratic and cubic drifts with smooth maps."""
    maps = phantom.draw_fields(3, fwhm_mm=45) * [0.6, 0.25, 0.1] * phantom.one_percent
    time_courses = drift.build_polynomial_basis(volume_count, 3)[:, 1:] * volume_count**0.5
    return maps, time_courses


def generate_requested_artefacts(phantom: Phantom, settings: SimulationSettings) -> list[Pattern]:
    """Generate the artefacts in `settings`, with maps that cover the whole grid."""
    positions = np.indices(settings.shape).reshape(3, -1).T
    patterns = []
    for name in settings.artefacts:
        # Each artefact has its own random generator, so that the rest of the run does not depend on it.
        rng = np.random.default_rng([settings.seed, list(artefacts.ARTEFACT_GENERATORS).index(name)])
        context = artefacts.ArtefactContext(
            phantom.image, phantom.brain_mask, positions, settings.volumes, settings.tr, rng
        )
        patterns.append(artefacts.generate_artefact(name, context, GREY_MATTER_INTENSITY * ARTEFACT_PERCENT / 100))
    return patterns


def simulate_run(settings: SimulationSettings) -> Simulation:
    """Simulate the run that `settings` specify, with Rician thermal noise."""
    value_count = math.prod(settings.shape) * settings.volumes * max(len(settings.echo_times), 1)
    if value_count > MAX_SIMULATED_VALUES:
        raise LimitError(
            f"A simulation may have at most {MAX_SIMULATED_VALUES:,} values; got {value_count:,}. "
            "Reduce `shape` or `volumes`."
        )
    rng = np.random.default_rng(settings.seed)
    phantom = Phantom(settings.shape, settings.scalp, rng)
    design_generator = DesignGenerator(rng, settings.volumes, settings.tr)
    signal_maps, signal_time_courses = simulate_neural_signal(phantom, design_generator, settings.task)
    (motion_maps, motion_time_courses), motion_parameters = simulate_motion(phantom, settings)
    noise_patterns = [
        (motion_maps, motion_time_courses),
        simulate_drift(phantom, settings.volumes),
        *simulate_physiological_noise(phantom, settings),
    ]
    noise_maps, noise_time_courses = (np.column_stack(arrays) for arrays in zip(*noise_patterns))
    artefact_patterns = generate_requested_artefacts(phantom, settings)

    echoes = [Echo.from_echo_time(time_s, phantom) for time_s in settings.echo_times or [REFERENCE_ECHO_TIME_S]]
    echo_weights = np.array([echo.relative_time * echo.relative_intensity for echo in echoes])
    echo_weights /= echo_weights.sum(0)
    run_shape = (*settings.shape, settings.volumes)
    echo_series = [np.zeros(run_shape, np.int16, "F") for _ in echoes]
    truth = np.zeros(run_shape, np.float32, "F")
    support_mask = phantom.support_mask
    thermal_std = GREY_MATTER_INTENSITY / 100 * settings.thermal_noise
    for volume_index in range(settings.volumes):
        signal = signal_maps @ signal_time_courses[volume_index]
        noise = noise_maps @ noise_time_courses[volume_index]
        motion_artefact = motion_maps @ motion_time_courses[volume_index]
        for echo, weights, series in zip(echoes, echo_weights, echo_series):
            image = phantom.image.copy()
            field_artefact = (echo.relative_time - 1) * artefacts.FIELD_FRACTION * motion_artefact
            image[support_mask] += echo.relative_time * signal + noise + field_artefact
            for artefact_maps, artefact_time_courses in artefact_patterns:
                image += (artefact_maps @ artefact_time_courses[volume_index]).reshape(settings.shape)
            real_noise, imaginary_noise = thermal_std * rng.standard_normal((2, *settings.shape), np.float32)
            magnitude = np.hypot(echo.relative_intensity * image + real_noise, imaginary_noise)
            series[..., volume_index] = magnitude.round().clip(0, np.iinfo(np.int16).max)
            signal_weights = (weights * echo.relative_intensity)[support_mask]
            truth[support_mask, volume_index] += signal_weights * echo.relative_time * signal

    bold = echo_series[0]
    if settings.echo_times:
        bold = np.einsum("exyz,exyzt->xyzt", echo_weights.astype(np.float32), echo_series).round().astype(np.int16)
    onsets_s = np.arange(-BLOCK_S, settings.volumes * settings.tr, 2 * BLOCK_S)
    return Simulation(
        bold=build_image(bold, phantom, settings.tr),
        truth=build_image(truth, phantom, settings.tr),
        mask=build_image(phantom.brain_mask.astype(np.uint8), phantom, settings.tr),
        network_maps=signal_maps[phantom.brain_mask[support_mask], :NETWORK_COUNT],
        network_courses=signal_time_courses[:, :NETWORK_COUNT],
        motion=motion_parameters,
        events=[(float(onset_s), float(BLOCK_S), "task") for onset_s in onsets_s] if settings.task else [],
        echoes=[build_image(series, phantom, settings.tr) for series in echo_series] if settings.echo_times else [],
    )


def build_image(data: Array, phantom: Phantom, tr_s: float) -> Any:
    """Return the 3D or 4D `data` as a NIfTI image on the grid of `phantom`, with the origin at its centre."""
    affine = np.diag([*phantom.voxel_sizes_mm, 1])
    affine[:3, 3] = -phantom.voxel_sizes_mm * np.subtract(phantom.shape, 1) / 2
    image = Nifti1Image(data, affine)
    image.header.set_zooms((*phantom.voxel_sizes_mm, tr_s)[: data.ndim])
    image.header.set_xyzt_units("mm", "sec")
    return image
