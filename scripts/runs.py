"""The runs that the evidence scripts score, loaded as the arrays that the method takes."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import fmri_tcca
from fmri_tcca.evaluation.real_noise import RealNoiseScorer
from fmri_tcca.io.images import masks
from fmri_tcca.io.paths import get_sidecar_path
from fmri_tcca.io.tables.physio import read_file
from fmri_tcca.method.physiology.recordings import analyse_recording
from fmri_tcca.method.run_context import RunContext
from fmri_tcca.parameters import ExecutionOptions, Inputs, Settings
from fmri_tcca.workflow.loading import load_run
from fmri_tcca.workflow.validation import validate_inputs

SIMULATION_OPTIONS = {
    "low motion, TR 2 s": {"seed": 11, "movement": 1},
    "high motion, TR 2 s": {"seed": 12, "movement": 3, "volumes": 150},
    "TR 0.8 s": {"seed": 13, "tr": 0.8, "volumes": 300, "thermal_noise": 1.8},
    "TR 3 s": {"seed": 14, "tr": 3, "volumes": 100},
}


@dataclass
class ScoredRun:
    name: str
    series: np.ndarray
    context: RunContext
    voxel_sizes_mm: np.ndarray
    motion: np.ndarray | None  # in FSL's order
    task: np.ndarray | None  # used only for scoring: no method receives it
    grid_positions: np.ndarray | None  # (voxel_count, 3), on the file's axes; None for surface data


def build_scored_run(name, image, motion, task):
    """Load all volumes of `image`, a path or a nibabel image."""
    run_inputs = validate_inputs(Inputs(image), Settings(dummy_scans=0))
    with ExitStack() as stack:
        run, series = load_run(run_inputs, Settings(), ExecutionOptions(), stack)
    voxel_sizes_mm, grid_positions = np.ones(3), None
    if run.reader.is_volumetric:
        voxel_sizes_mm = masks.compute_canonical_voxel_sizes(run.reader)
        grid_positions = np.column_stack(np.unravel_index(run.voxel_indices, run.reader.grid_shape, order="F"))
    return ScoredRun(name, series, run.context, voxel_sizes_mm, motion, task, grid_positions)


def simulate_runs():
    for name, options in SIMULATION_OPTIONS.items():
        simulation = fmri_tcca.simulate(shape=(34, 40, 30), scalp=True, **options)
        yield build_scored_run(
            name, simulation.bold, np.roll(simulation.motion, 3, axis=1), simulation.network_courses[:, :1]
        )


def load_scored_run(path: Path):
    """Load the image at `path`, with any `motion.par` and `events.tsv` in its directory."""
    motion, events = (path.with_name(name) for name in ("motion.par", "events.tsv"))
    task = validate_inputs(Inputs(path, events=events), Settings()).regressors.task if events.exists() else None
    return build_scored_run(path.parent.name, path, np.loadtxt(motion) if motion.exists() else None, task)


def find_recording(path: Path):
    """Return the physiological recording of the image at `path`, or None.

    That of `bold.nii.gz` is `physio.tsv.gz`, and that of `sub-1_bold.nii.gz` is `sub-1_physio.tsv.gz`.
    """
    prefix, suffix, _ = path.name.rpartition("bold.")
    recording_path = path.with_name(f"{prefix}physio.tsv.gz")
    return recording_path if suffix and recording_path.exists() else None


def read_phases(recording_path: Path, sample_times_s):
    """Return the phase at `sample_times_s` of each cardiac or respiratory column of a BIDS recording, by name."""
    recordings = read_file(recording_path, onset_s=0)
    return {recording.channel: analyse_recording(recording).sample_phases(sample_times_s) for recording in recordings}


def build_noise_scorer(run: ScoredRun, path: Path):
    """Return the scorer of the real noise in `run`, with the slice axis and any recording of the image at `path`."""
    if run.grid_positions is None:
        return RealNoiseScorer(run.series, run.context)
    sidecar_path = get_sidecar_path(path)
    metadata = json.loads(sidecar_path.read_text()) if sidecar_path.exists() else {}
    direction = metadata.get("SliceEncodingDirection", "k")
    slice_axis = "ijk".index(direction[0])
    phases = {}
    if "SliceTiming" in metadata and (recording_path := find_recording(path)):
        slice_times_s = metadata["SliceTiming"][:: -1 if direction.endswith("-") else 1]
        volume_times_s = np.arange(run.series.shape[1]) * run.context.tr_s
        phases = read_phases(recording_path, np.add.outer(volume_times_s, slice_times_s))
    return RealNoiseScorer(run.series, run.context, np.roll(run.grid_positions, 2 - slice_axis, axis=1), phases)
