"""The command `simulate`: write a simulated run with its ground truth."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.evaluation.physiology import compute_slice_times
from fmri_tcca.evaluation.simulation import simulate_run
from fmri_tcca.io.paths import append_to_stem, get_stem
from fmri_tcca.io.results import filenames, ownership
from fmri_tcca.io.results.atomic_write import write_atomically
from fmri_tcca.io.results.sidecar import GENERATED_BY, format_json
from fmri_tcca.io.tables.delimited import format_table
from fmri_tcca.parameters import SimulationSettings

OUTPUT_SUFFIXES = ("_truth.nii.gz", "_brain.nii.gz", "_motion.par", "_events.tsv", ".json")


def write_simulation(out: Path, settings: SimulationSettings, overwrite: bool) -> list[Path]:
    """Simulate a run, write it to `out`, and return the paths of all files that were written.

    The ground truth, the brain mask, the motion parameters, the events, the sidecar and any echoes share its stem.
    """
    filenames.require_extension(out, filenames.NIFTI_EXTENSIONS)
    stem = get_stem(out)
    files = [out, *(append_to_stem(stem, suffix) for suffix in OUTPUT_SUFFIXES)]
    for echo_number in range(1, len(settings.echo_times) + 1):
        files += [append_to_stem(stem, f"_echo-{echo_number}{extension}") for extension in (".nii.gz", ".json")]
    has_previous_simulation = "Simulation" in ownership.try_read_json(append_to_stem(stem, ".json"))
    replaceable_paths = files if has_previous_simulation else [out]
    ownership.require_writable(files, [], replaceable_paths, overwrite)

    with write_atomically(files) as writer:
        simulation = simulate_run(settings)
        slice_times_s = compute_slice_times(settings.shape[2], settings.tr)
        timing = {"RepetitionTime": settings.tr, "SliceTiming": slice_times_s.round(6).tolist()}
        sidecar = {**timing, "GeneratedBy": GENERATED_BY, "Simulation": asdict(settings)}
        contents: list[bytes | str] = [
            simulation.bold.to_bytes(),
            simulation.truth.to_bytes(),
            simulation.mask.to_bytes(),
            format_fsl_motion(simulation.motion),
            format_table(["onset", "duration", "trial_type"], simulation.events),
            format_json(sidecar),
        ]
        for echo, echo_time_s in zip(simulation.echoes, settings.echo_times):
            contents += [echo.to_bytes(), format_json({**timing, "EchoTime": echo_time_s})]
        for path, content in zip(files, contents):
            writer.write_content(path, content)
    return files


def format_fsl_motion(motion: Array) -> str:
    """Return `motion` as the text of an FSL `.par` file, which has the rotations first.

    `motion` has shape (volume_count, 6): three translations in mm, then three rotations in radians.
    """
    rotations_first = np.roll(motion, 3, axis=1)
    lines = (" ".join(f"{value:.6f}" for value in row) for row in rotations_first)
    return "".join(f"{line}\n" for line in lines)
