"""Synthetic recordings with known phases, and runs that contain the noise that is locked to them."""

import gzip
from typing import NamedTuple

import numpy as np
from helpers import get_data, make_image, write_json

from fmri_tcca.evaluation import physiology

SAMPLING_HZ = 50
START_S = -10


class Trace(NamedTuple):
    times_s: np.ndarray
    phases: np.ndarray  # unwrapped
    values: np.ndarray


def draw_trace(process, frequency_hz, duration_s, seed=0, sampling_hz=SAMPLING_HZ):
    rng = np.random.default_rng(seed)
    times_s = np.arange(0, duration_s - 2 * START_S, 1 / sampling_hz)
    phases, amplitudes = physiology.draw_cycles(process, frequency_hz, times_s, rng)
    waveform = sum(weight * np.cos(order * phases) for order, weight in enumerate(process.harmonic_amplitudes, 1))
    return Trace(times_s + START_S, phases, 100 + amplitudes * waveform + 0.1 * rng.standard_normal(len(times_s)))


def draw_traces(duration_s, seed=0):
    return {
        "cardiac": draw_trace(physiology.CARDIAC, 1.17, duration_s, seed),
        "respiratory": draw_trace(physiology.RESPIRATORY, 0.29, duration_s, seed + 1),
    }


def write_recording(path, columns, **fields):
    """Write `columns`, a mapping from names to samples, as a BIDS recording with its sidecar."""
    rows = ("\t".join(f"{value:.4f}" for value in row).replace("nan", "n/a") for row in zip(*columns.values()))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(f"{row}\n" for row in rows).encode()))
    metadata = {"SamplingFrequency": SAMPLING_HZ, "StartTime": START_S, "Columns": list(columns)} | fields
    write_json(path.with_name(path.name.replace(".tsv.gz", ".json")), **metadata)
    return path


def write_traces(path, traces, **fields):
    return write_recording(path, {name: trace.values for name, trace in traces.items()}, **fields)


def add_phase_locked_noise(simulation, trace, amplitude=5, tr_s=2.0):
    """Return the run with noise that follows `trace` at each slice's time, that noise, and the slice times."""
    data = get_data(simulation.bold)
    slice_times_s = physiology.compute_slice_times(data.shape[2], tr_s)
    phases = np.interp(np.add.outer(slice_times_s, tr_s * np.arange(data.shape[3])), trace.times_s, trace.phases)
    delays = np.random.default_rng(0).uniform(0, 2 * np.pi, (*data.shape[:3], 1))
    noise = (amplitude * get_data(simulation.mask)[..., None] * np.cos(phases + delays)).astype(np.float32)
    return make_image(simulation.bold, data + noise, tr_s), noise, slice_times_s.tolist()
