"""Convert the recordings of a run to phase matrices and to slow regressors, with one row for each volume."""

from collections.abc import Sequence

import numpy as np

from fmri_tcca.core.linalg import Array, standardise_columns
from fmri_tcca.errors import InputError
from fmri_tcca.method.physiology import retroicor
from fmri_tcca.method.physiology.recordings import CARDIAC, RESPIRATORY, Cycles, Recording, analyse_recording

MIN_VALID_FRACTION = 0.7  # of the run; a recording that covers less probably has the wrong timing
WARNING_VALID_FRACTION = 0.95
STORED_DECIMALS = 3
RESPONSE_STEP_S = 0.1
RESPONSE_DURATION_S = 50


def compute_cardiac_response(times_s: Array) -> Array:
    """Return the cardiac response function of Chang et al. 2009, NeuroImage 44:857, at `times_s`."""
    peak = 0.6 * times_s**2.7 * np.exp(-times_s / 1.6)
    undershoot = 16 / np.sqrt(18 * np.pi) * np.exp(-((times_s - 12) ** 2) / 18)
    return np.asarray(peak - undershoot)


def compute_respiratory_response(times_s: Array) -> Array:
    """Return the respiration response function of Birn et al. 2008, NeuroImage 40:644, at `times_s`."""
    peak = 0.6 * times_s**2.1 * np.exp(-times_s / 1.6)
    undershoot = 0.0023 * times_s**3.54 * np.exp(-times_s / 4.25)
    return np.asarray(peak - undershoot)


# For each channel: the fields of `Regressors` for its phase and its slow regressor, and its response function.
CHANNELS = frozendict(
    {
        CARDIAC: ("cardiac_phase", "heart_rate", compute_cardiac_response),
        RESPIRATORY: ("respiratory_phase", "respiration_volume", compute_respiratory_response),
    }
)


def build_physiological_regressors(
    recordings: Sequence[Recording], volume_count: int, tr_s: float
) -> tuple[dict[str, Array], list[str]]:
    """Return the fields of `Regressors` from the first usable recording of each channel, and a list of warnings.

    Raise `InputError` with the causes if none of `recordings` is usable.
    """
    interval_times_s = retroicor.build_interval_times(volume_count, tr_s)
    regressors: dict[str, Array] = {}
    rejections = []
    gap_warnings = []
    for recording in recordings:
        phase_name, slow_name, _ = CHANNELS[recording.channel]
        if phase_name in regressors:
            continue
        try:
            cycles = analyse_recording(recording)
            phases = cycles.sample_phases(interval_times_s)
            valid_fraction = float(np.isfinite(phases).mean())
            require_coverage(recording, interval_times_s, valid_fraction)
        except InputError as error:
            rejections.append(str(error))
            continue
        regressors[phase_name] = phases.round(STORED_DECIMALS)
        regressors[slow_name] = convolve_slow_measure(cycles, interval_times_s.mean(1))[:, None]
        if valid_fraction < WARNING_VALID_FRACTION:
            gap_warnings.append(
                f"The {recording.channel} recording in {recording.source} is missing, flat or irregular for "
                f"{1 - valid_fraction:.0%} of the run. It was not used at those times."
            )
    if not regressors:
        raise InputError(" ".join([*rejections, "Check the recording and its sidecar, or omit `physio`."]))
    return regressors, [f"{rejection} It was not used." for rejection in rejections] + gap_warnings


def require_coverage(recording: Recording, interval_times_s: Array, valid_fraction: float) -> None:
    """Raise `InputError` if `valid_fraction`, the fraction of `interval_times_s` that has a phase, is too low."""
    if valid_fraction >= MIN_VALID_FRACTION:
        return
    start_s, stop_s = recording.times_s[[0, -1]]
    if np.mean((interval_times_s >= start_s) & (interval_times_s <= stop_s)) < MIN_VALID_FRACTION:
        raise recording.make_error(
            f"is too short: by its StartTime and SamplingFrequency it spans {start_s:.0f} to {stop_s:.0f} s, and the "
            f"run spans 0 to {interval_times_s.max():.0f} s"
        )
    raise recording.make_error(
        f"has too many gaps: it is missing, flat or irregular for {1 - valid_fraction:.0%} of the run, and the "
        f"maximum is {1 - MIN_VALID_FRACTION:.0%}"
    )


def convolve_slow_measure(cycles: Cycles, times_s: Array) -> Array:
    """Return the heart rate or the respiration volume, convolved with its response function, at `times_s`.

    The result has shape (volume_count,), a mean of 0 and a standard deviation of 1. Gaps are interpolated, and the
    measure is taken to be at its mean outside the recording.
    """
    recording = cycles.recording
    is_valid = np.isfinite(cycles.slow_measure)
    deviations = cycles.slow_measure[is_valid] - cycles.slow_measure[is_valid].mean()
    grid_s = np.arange(-RESPONSE_DURATION_S, times_s.max() + RESPONSE_STEP_S, RESPONSE_STEP_S)
    compute_response = CHANNELS[recording.channel][2]
    kernel = compute_response(np.arange(0, RESPONSE_DURATION_S, RESPONSE_STEP_S))
    response = np.convolve(np.interp(grid_s, recording.times_s[is_valid], deviations, left=0, right=0), kernel)
    regressor = np.interp(times_s, grid_s, response[: len(grid_s)])
    return np.asarray(standardise_columns(regressor) * np.sqrt(len(regressor)))
