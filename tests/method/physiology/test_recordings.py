"""Phases, heart rate and respiration volume, from clean and defective recordings."""

import numpy as np
import pytest
from physiological_data import SAMPLING_HZ, START_S, draw_trace, draw_traces
from scipy import signal

from fmri_tcca import InputError
from fmri_tcca.evaluation import physiology
from fmri_tcca.method.physiology.recordings import Recording, analyse_recording
from fmri_tcca.method.physiology.regressors import build_physiological_regressors

TRACES = draw_traces(200)
TIMES_S = TRACES["cardiac"].times_s


def make_recording(channel, values, sampling_hz=SAMPLING_HZ, start_s=START_S):
    return Recording("a.tsv.gz", channel, values, sampling_hz, start_s)


def measure_phase_locking(recording, true_phases):
    """Return 1 if the estimated phase differs from `true_phases` by a constant, and 0 if they are unrelated."""
    return abs(np.nanmean(np.exp(1j * (analyse_recording(recording).phases - true_phases))))


@pytest.mark.parametrize(
    ("channel", "process", "frequency_hz"),
    [
        ("cardiac", physiology.CARDIAC, 0.7),
        ("cardiac", physiology.CARDIAC, 1.6),
        ("cardiac", physiology.CARDIAC, 2.5),
        ("respiratory", physiology.RESPIRATORY, 0.15),
        ("respiratory", physiology.RESPIRATORY, 0.5),
    ],
)
@pytest.mark.parametrize("sampling_hz", [25, 400])
def test_phase_follows_true_phase(channel, process, frequency_hz, sampling_hz):
    trace = draw_trace(process, frequency_hz, 100, sampling_hz=sampling_hz)
    assert measure_phase_locking(make_recording(channel, trace.values, sampling_hz), trace.phases) > 0.9


@pytest.mark.parametrize("channel", TRACES)
def test_clipped_recording_keeps_phase(channel):
    trace = TRACES[channel]
    clipped = trace.values.clip(*np.quantile(trace.values, (0.1, 0.75)))
    assert measure_phase_locking(make_recording(channel, clipped), trace.phases) > 0.9


@pytest.mark.parametrize("polarity", [1, -1])
def test_electrocardiogram_gives_one_beat_per_cycle(polarity):
    trace = draw_trace(physiology.CARDIAC, 1.0, 100, sampling_hz=250)
    angles = np.angle(np.exp(1j * trace.phases))
    r_wave, t_wave = np.exp(-((angles / 0.1) ** 2)), 0.3 * np.exp(-(((angles - 1.8) / 0.35) ** 2))
    assert measure_phase_locking(make_recording("cardiac", polarity * (r_wave + t_wave), 250), trace.phases) > 0.99


@pytest.mark.parametrize("channel", TRACES)
@pytest.mark.parametrize("fill_value", [np.nan, 0])
def test_gap_has_no_phase_and_warns(channel, fill_value):
    values = np.where((TIMES_S > 60) & (TIMES_S < 90), fill_value, TRACES[channel].values)
    regressors, warnings = build_physiological_regressors([make_recording(channel, values)], 100, 2)
    expected, _ = build_physiological_regressors([make_recording(channel, TRACES[channel].values)], 100, 2)
    phases, expected_phases = regressors[f"{channel}_phase"], expected[f"{channel}_phase"]
    assert np.isnan(phases[31:44]).all()
    assert np.exp(1j * (phases - expected_phases)[50:]).real.mean() > 0.98
    assert all(np.isfinite(matrix).all() for name, matrix in regressors.items() if "phase" not in name)
    assert len(warnings) == 1
    assert "% of the run" in warnings[0]


@pytest.mark.parametrize("channel", TRACES)
@pytest.mark.parametrize(
    ("change_values", "cause"),
    [
        (np.ones_like, "is flat"),
        (lambda values: values * np.nan, "is flat, missing"),
        (lambda values: values[: 100 * SAMPLING_HZ], "too short.*spans -10 to 90 s"),
        (lambda values: np.where((TIMES_S > 20) & (TIMES_S < 120), np.nan, values), "too many gaps"),
        (lambda values: np.random.default_rng(0).standard_normal(len(values)), "no regular pulse|no respiratory"),
    ],
)
def test_unusable_recording_rejected_with_cause(channel, change_values, cause):
    with pytest.raises(InputError, match=f"{channel} recording in a.tsv.gz.*({cause})"):
        build_physiological_regressors([make_recording(channel, change_values(TRACES[channel].values))], 100, 2)


def test_coarse_recording_rejected():
    with pytest.raises(InputError, match="SamplingFrequency of 2 Hz"):
        analyse_recording(make_recording("cardiac", TRACES["cardiac"].values[::25], 2))


def test_flat_channel_leaves_other_channel():
    recordings = [make_recording("cardiac", TRACES["cardiac"].values), make_recording("respiratory", TIMES_S * 0)]
    regressors, warnings = build_physiological_regressors(recordings, 100, 2)
    assert regressors.keys() == {"cardiac_phase", "heart_rate"}
    assert "respiratory recording in a.tsv.gz is flat" in warnings[0]


def test_slow_regressors_match_convolved_true_modulation():
    modulation = np.sin(2 * np.pi * TIMES_S / 70) + np.sin(2 * np.pi * TIMES_S / 43)
    pulse = np.cos(2 * np.pi * np.cumsum(1.1 + 0.08 * modulation) / SAMPLING_HZ)
    respiration = (1 + 0.2 * modulation) * np.sin(2 * np.pi * TIMES_S / 3)
    recordings = [make_recording("cardiac", pulse), make_recording("respiratory", respiration)]
    regressors, _ = build_physiological_regressors(recordings, 100, 2)

    lags_s = np.arange(0, 50, 1 / SAMPLING_HZ)
    kernels = {
        "heart_rate": 0.6 * lags_s**2.7 * np.exp(-lags_s / 1.6) - 2.128 * np.exp(-((lags_s - 12) ** 2) / 18),
        "respiration_volume": 0.6 * lags_s**2.1 * np.exp(-lags_s / 1.6)
        - 0.0023 * lags_s**3.54 * np.exp(-lags_s / 4.25),
    }
    for name, kernel in kernels.items():
        response = signal.fftconvolve(modulation - modulation.mean(), kernel)[: len(TIMES_S)]
        expected = np.interp(2 * np.arange(100) + 1, TIMES_S, response)
        assert np.corrcoef(regressors[name][:, 0], expected)[0, 1] > 0.995
        assert regressors[name].std() == pytest.approx(1)
