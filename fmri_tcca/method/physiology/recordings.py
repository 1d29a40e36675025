"""The phase and the slow variation of a cardiac or respiratory recording."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import ndimage, signal

from fmri_tcca.core.linalg import Array, standardise_columns
from fmri_tcca.errors import InputError

CARDIAC, RESPIRATORY = "cardiac", "respiratory"  # the column names in a BIDS recording
CARDIAC_BAND_HZ = (0.5, 8.0)  # includes the systolic upstroke of a pulse wave and the R wave of an electrocardiogram
RESPIRATORY_BAND_HZ = (0.05, 1.0)
FILTER_ORDER = 2
MAX_CUTOFF_FRACTION = 0.45  # of the sampling frequency, since a cutoff must be below the Nyquist frequency
MIN_SAMPLING_HZ = frozendict({CARDIAC: 10, RESPIRATORY: 4})
MAX_CONSTANT_S = frozendict({CARDIAC: 2, RESPIRATORY: 5})  # Clipping lasts less than a cycle; a gap lasts longer.
MIN_VALID_S = 10
BEAT_INTERVAL_RANGE_S = (1 / 3, 1.6)  # 180 to 37 beats per minute
HARMONIC_PEAK_FRACTION = 0.7  # A later autocorrelation peak is a multiple of the period, unless it is this much higher.
MIN_PEAK_DISTANCE = 0.6  # of the typical beat interval; a closer peak is the dicrotic wave or the T wave
MAX_RELATIVE_INTERVAL = 1.6  # of the typical beat interval; a longer interval contains a missed beat
MIN_BEAT_AUTOCORRELATION = 0.2  # at the typical beat interval; noise stays below it
BEAT_CUTOFF_RATIO = 1.6  # of the heart rate. Without its harmonics, even a clipped pulse has one peak in each cycle.
MIN_RESPIRATORY_BAND_FRACTION = 0.3  # of the variance above the band's lower edge
WINDOW_S = 6  # for heart rate and respiration volume, as in Chang et al. 2009


@dataclass(frozen=True)
class Recording:
    """One evenly sampled cardiac or respiratory signal."""

    source: str  # the file name, for messages
    channel: str  # CARDIAC or RESPIRATORY
    values: Array  # (sample_count,), with NaN for missing samples
    sampling_hz: float
    start_s: float  # the time of the first sample, relative to the start of the first volume

    @property
    def times_s(self) -> Array:
        """The time of each sample, with shape (sample_count,)."""
        return self.start_s + np.arange(len(self.values)) / self.sampling_hz

    def make_error(self, cause: str) -> InputError:
        """Return the error for a recording that cannot be used. `cause` completes the sentence."""
        return InputError(f"The {self.channel} recording in {self.source} {cause}.")


@dataclass(frozen=True)
class Cycles:
    """The cycles of a recording. Both arrays have one value for each sample, and NaN where it is not valid."""

    recording: Recording
    phases: Array  # in radians, from −π to π
    slow_measure: Array  # heart rate in beats per minute, or respiration volume in the units of the recording

    def sample_phases(self, times_s: Array) -> Array:
        """Return the phase at the sample nearest to each of `times_s`, or NaN outside the recording."""
        indices = np.rint((times_s - self.recording.start_s) * self.recording.sampling_hz)
        padded_phases = np.r_[np.nan, self.phases, np.nan]
        return np.asarray(padded_phases[indices.clip(-1, len(self.phases)).astype(int) + 1])


def analyse_recording(recording: Recording) -> Cycles:
    """Return the cycles of `recording`, or raise `InputError` if it is flat, too coarse or contains only noise."""
    min_sampling_hz = MIN_SAMPLING_HZ[recording.channel]
    if recording.sampling_hz < min_sampling_hz:
        raise recording.make_error(
            f"has a SamplingFrequency of {recording.sampling_hz:g} Hz; the minimum is {min_sampling_hz} Hz"
        )
    is_valid = find_valid_samples(recording)
    if is_valid.sum() < MIN_VALID_S * recording.sampling_hz:
        raise recording.make_error(f"is flat, missing or too short: it varies for less than {MIN_VALID_S} s")
    trace = interpolate_gaps(recording.values, is_valid)
    analyse_trace = analyse_pulse if recording.channel == CARDIAC else analyse_respiration
    phases, slow_measure = analyse_trace(recording, trace, is_valid)
    return Cycles(recording, phases, slow_measure)


def find_valid_samples(recording: Recording) -> Array:
    """Return a mask of the samples that are finite and not part of a long constant segment."""
    values = recording.values
    segment_indices = np.r_[0, np.cumsum(values[1:] != values[:-1])]
    segment_durations_s = np.bincount(segment_indices) / recording.sampling_hz
    is_varying = segment_durations_s[segment_indices] <= MAX_CONSTANT_S[recording.channel]
    return np.asarray(np.isfinite(values) & is_varying)


def interpolate_gaps(values: Array, is_valid: Array) -> Array:
    """Return `values`, of shape (sample_count,), linearly interpolated where `is_valid` is False."""
    return np.asarray(np.interp(np.arange(len(values)), np.flatnonzero(is_valid), values[is_valid]))


def filter_trace(trace: Array, sampling_hz: float, band_hz: tuple[float, float]) -> Array:
    """Return `trace`, of shape (sample_count,), after a zero-phase band-pass filter."""
    cutoffs_hz = np.minimum(band_hz, MAX_CUTOFF_FRACTION * sampling_hz)
    sections = signal.butter(FILTER_ORDER, cutoffs_hz, "bandpass", fs=sampling_hz, output="sos")
    return np.asarray(signal.sosfiltfilt(sections, trace))


def average_in_window(values: Array, sampling_hz: float) -> Array:
    """Return the moving average of `values` over `WINDOW_S`."""
    return np.asarray(ndimage.uniform_filter1d(values, round(WINDOW_S * sampling_hz)))


def estimate_beat_interval(recording: Recording, trace: Array) -> int:
    """Return the typical number of samples between beats, from the autocorrelation of `trace`."""
    min_lag, max_lag = (round(interval_s * recording.sampling_hz) for interval_s in BEAT_INTERVAL_RANGE_S)
    pulse = filter_trace(trace, recording.sampling_hz, CARDIAC_BAND_HZ)
    # The square root limits the influence of the large deflections that a moving sensor causes.
    compressed = standardise_columns(np.copysign(np.sqrt(abs(pulse)), pulse))
    autocorrelation = signal.correlate(compressed, compressed, method="fft")[len(pulse) - 1 :][min_lag:max_lag]
    min_height = max(HARMONIC_PEAK_FRACTION * autocorrelation.max(), MIN_BEAT_AUTOCORRELATION)
    peaks = signal.find_peaks(autocorrelation, height=min_height)[0]
    if not len(peaks):
        raise recording.make_error("has no regular pulse")
    return min_lag + int(peaks[0])


def find_beats(recording: Recording, trace: Array, is_valid: Array) -> Array:
    """Return the sample index of each beat. The arguments are those of `analyse_pulse`."""
    typical_interval = estimate_beat_interval(recording, trace)
    band_hz = (CARDIAC_BAND_HZ[0], BEAT_CUTOFF_RATIO * recording.sampling_hz / typical_interval)
    fundamental = filter_trace(trace, recording.sampling_hz, band_hz)
    peaks = signal.find_peaks(fundamental, height=0, distance=MIN_PEAK_DISTANCE * typical_interval)[0]
    return np.asarray(peaks[is_valid[peaks]])


def analyse_pulse(recording: Recording, trace: Array, is_valid: Array) -> tuple[Array, Array]:
    """Return the cardiac phase, which increases linearly by 2π from one beat to the next, and the heart rate.

    `trace` is the recording with its gaps interpolated. All arrays have shape (sample_count,).
    """
    sampling_hz = recording.sampling_hz
    beats = find_beats(recording, trace, is_valid)
    intervals = np.diff(beats)
    is_complete = intervals < MAX_RELATIVE_INTERVAL * np.median(intervals)
    sample_indices = np.arange(len(trace))
    interval_indices = np.searchsorted(beats, sample_indices, "right")
    sample_intervals = np.r_[np.nan, np.where(is_complete, intervals, np.nan), np.nan][interval_indices]
    cycle_fractions = (sample_indices - np.r_[0, beats][interval_indices]) / sample_intervals
    phases = 2 * np.pi * (cycle_fractions - np.rint(cycle_fractions))

    has_phase = np.isfinite(phases)
    heart_rate = average_in_window(interpolate_gaps(60 * sampling_hz / sample_intervals, has_phase), sampling_hz)
    return phases, np.where(has_phase, heart_rate, np.nan)


def analyse_respiration(recording: Recording, trace: Array, is_valid: Array) -> tuple[Array, Array]:
    """Return the respiratory phase and the respiration volume. The arguments are those of `analyse_pulse`.

    The phase is π times the quantile of the signal, and is negative while the signal falls (Glover et al. 2000).
    Respiration volume is the standard deviation of the signal in a moving window (Chang et al. 2009).
    """
    sampling_hz = recording.sampling_hz
    respiration = filter_trace(trace, sampling_hz, RESPIRATORY_BAND_HZ)
    broadband = filter_trace(trace, sampling_hz, (RESPIRATORY_BAND_HZ[0], np.inf))
    if respiration[is_valid].var() < MIN_RESPIRATORY_BAND_FRACTION * broadband[is_valid].var():
        raise recording.make_error(f"has no respiratory rhythm: most of it is above {RESPIRATORY_BAND_HZ[1]:g} Hz")
    quantiles = np.searchsorted(np.sort(respiration[is_valid]), respiration) / is_valid.sum()
    phases = np.copysign(np.pi * quantiles, np.gradient(respiration))
    variance = average_in_window(respiration**2, sampling_hz) - average_in_window(respiration, sampling_hz) ** 2
    volume = np.sqrt(np.maximum(variance, 0))
    return np.where(is_valid, phases, np.nan), np.where(is_valid, volume, np.nan)
