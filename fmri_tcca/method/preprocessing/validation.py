"""Checks that a run's data can be denoised. Each raises `InputError`, whose message starts with `image_name`."""

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.method.preprocessing import screening, voxel_selection
from fmri_tcca.parameters import MIN_VOLUMES, MIN_VOXELS


def require_magnitude(image_name: str, initial_volumes: Array) -> None:
    """Reject a run whose `initial_volumes`, of shape (volume_count, voxel_count), resemble a phase image."""
    if screening.is_phase_image(initial_volumes):
        raise InputError(
            f"{image_name} contains angles, as a phase image does. Pass the magnitude image, or set `assume_bold`."
        )


def require_single_series(image_name: str, sample: Array, tr_s: float, may_be_asl: bool) -> None:
    """Reject a run that interleaves several echoes or, if `may_be_asl`, ASL label and control images.

    `sample` has shape (voxel_count, volume_count).
    """
    period = screening.detect_interleaving(sample, ~screening.find_blank_volumes(sample), tr_s, may_be_asl)
    if period:
        raise InputError(
            f"{image_name} repeats every {period} volumes, as ASL and interleaved echoes do. Pass one BOLD series, "
            "such as a single echo. If the period is physiological, as with a ventilator, set `assume_bold`."
        )


def require_baseline(image_name: str, sample: Array) -> None:
    """Reject a demeaned `sample`, of shape (volume_count, voxel_count), since S0 is scaled to the voxel means."""
    if np.median(sample.mean(0)) < np.median(sample.std(0)):
        raise InputError(
            f"{image_name} is demeaned, but `echoes` requires the voxel means. Pass the run before demeaning."
        )


def require_finite_majority(image_name: str, series: Array, is_fitted: Array, is_usable: Array) -> None:
    """Reject a run in which intermittent non-finite values exclude more voxels than are fitted.

    `series` has shape (voxel_count, volume_count). `is_fitted` is a mask of its voxels, and `is_usable` of its volumes.
    """
    fitted_count = int(is_fitted.sum())
    if fitted_count >= len(series) / 2:
        return
    intermittent_count = voxel_selection.count_intermittent_voxels(series, is_usable)
    if intermittent_count > fitted_count:
        raise InputError(
            f"{image_name} has NaN or infinite values at some volumes in {intermittent_count} voxels, which leaves "
            f"only {fitted_count} to fit. Interpolate those values, or repeat the step that wrote them."
        )


def require_voxel_count(image_name: str, voxel_count: int) -> None:
    """Reject a `voxel_count` below `MIN_VOXELS`."""
    if voxel_count < MIN_VOXELS:
        raise InputError(
            f"{image_name} has {voxel_count} finite voxels that vary in time; the minimum is {MIN_VOXELS}. "
            "Check the image and the mask."
        )


def require_volume_count(image_name: str, volume_count: int, is_concatenated: bool = False) -> None:
    """Reject a `volume_count` below `MIN_VOLUMES`. If `is_concatenated`, it is the count in one of several runs."""
    if volume_count < MIN_VOLUMES:
        remedy = " for each concatenated run. If it is a single run, set `run_starts` to 0" if is_concatenated else ""
        raise InputError(
            f"{image_name} has too few volumes after excluding dummy, outlier and censored volumes: {volume_count}. "
            f"The minimum is {MIN_VOLUMES}{remedy}."
        )
