"""Select the volumes to censor, and compute the measures that they are selected by."""

from collections.abc import Sequence
from copy import replace

import numpy as np

from fmri_tcca.core.linalg import Array, interpolate_rows, take_rows
from fmri_tcca.errors import InputError
from fmri_tcca.method import drift
from fmri_tcca.method.diagnostics import quality
from fmri_tcca.method.run_context import Regressors, RunContext
from fmri_tcca.parameters import Settings

FILTER_ORDER = 4  # of the Butterworth filter, which is applied forwards and backwards
MIN_PASSED_FRACTION = 0.25  # of the spectrum; an abrupt movement keeps about that fraction of its size
WARNING_PASSED_FRACTION = 0.5


def find_flagged_volumes(regressors: Regressors, settings: Settings, run_slices: Sequence[slice]) -> Array:
    """Return a mask of the volumes that exceed a threshold or are listed, with the padding within each run.

    The first volume of a run has no predecessor, so it exceeds no threshold.
    """
    is_flagged = np.zeros(run_slices[-1].stop, bool)
    for values, threshold in ((regressors.displacement, settings.censor), (regressors.dvars, settings.censor_dvars)):
        if threshold and values is not None:
            is_flagged |= values[:, 0] > threshold
    is_flagged[[run_slice.start for run_slice in run_slices]] = False
    if regressors.listed is not None:
        is_flagged |= regressors.listed[:, 0] > 0
    padding = settings.censor_padding
    for run_slice in run_slices:
        flagged_counts = np.convolve(is_flagged[run_slice], np.ones(2 * padding + 1))
        is_flagged[run_slice] = flagged_counts[padding : len(flagged_counts) - padding] > 0
    return is_flagged


def censor_volumes(context: RunContext, settings: Settings) -> RunContext:
    """Return `context` with the volumes censored that `settings` and its regressors select."""
    is_flagged = find_flagged_volumes(context.regressors, settings, context.volume_selection.runs)
    return replace(context, volume_selection=context.volume_selection.censor_volumes(is_flagged))


def measure_standardised_dvars(series: Array, context: RunContext) -> Array:
    """Return fMRIPrep's `std_dvars` of a sample of the brain, with shape (volume_count,).

    `series` has shape (voxel_count, volume_count). Outlier volumes are interpolated first, and the value is 0 at the
    first volume of each concatenated run.
    """
    sample = take_rows(series, context.layout.sample_brain_rows(quality.count_dvars_voxels(series.shape[1])))
    run_values = []
    for run_slice in context.volume_selection.runs:
        interpolate_rows(sample[:, run_slice].T, context.is_usable[run_slice])
        run_values.append(np.r_[0, quality.compute_fmriprep_dvars(sample[:, run_slice])[1]])
    return np.concatenate(run_values)


def compute_band_stop_gains(volume_count: int, tr_s: float, band_bpm: Sequence[float]) -> Array:
    """Return the gain of a band-stop filter for each cosine, with shape (volume_count + 1,).

    `band_bpm` is the stopband in breaths per minute, at whose edges the gain is 0.5. A cosine has the lowest gain of
    all frequencies that alias to it.
    """
    low_bpm, high_bpm = band_bpm
    sampling_bpm = 60 / tr_s
    max_order = int(high_bpm / sampling_bpm) + 1
    cycles_per_volume = np.arange(volume_count + 1)[:, None] / (2 * volume_count)
    alias_bpm = sampling_bpm * abs(cycles_per_volume + np.arange(-max_order, max_order + 1))
    detuning_power = (alias_bpm**2 - low_bpm * high_bpm) ** (2 * FILTER_ORDER)
    bandwidth_power = (alias_bpm * (high_bpm - low_bpm)) ** (2 * FILTER_ORDER)
    return np.asarray((detuning_power / (detuning_power + bandwidth_power)).min(1))


def filter_motion(motion: Array, tr_s: float, band_bpm: Sequence[float]) -> tuple[Array, list[str]]:
    """Return `motion`, of shape (volume_count, 6), without respiratory pseudo-motion, and a list of warnings.

    Raise `InputError` if `band_bpm` aliases to nearly every frequency, so that real motion would be hidden.
    """
    gains = compute_band_stop_gains(len(motion), tr_s, band_bpm)
    passed_fraction = gains.mean()
    message = (
        f"At a TR of {tr_s:g} s, {band_bpm[0]:g} to {band_bpm[1]:g} breaths per minute alias to "
        f"{1 - passed_fraction:.0%} of the spectrum, so the filter also hides much real motion."
    )
    if passed_fraction < MIN_PASSED_FRACTION:
        raise InputError(f"{message} Narrow the band, or omit `motion_filter`.")
    warnings = [message] if passed_fraction < WARNING_PASSED_FRACTION else []
    return drift.filter_time_courses(motion, gains), warnings
