"""Time every command and the Python API, compared with nilearn and with reading and writing alone. Prints Markdown.

Each measurement is the median of whole processes, with the jobs in alternation. Inputs are simulated once into
DIRECTORY; `--sizes` chooses among them, and `--jobs` among the jobs.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

lazy import nibabel as nib
lazy import numpy as np
lazy from nibabel import cifti2

lazy import fmri_tcca

SIZES = {  # grid shape, volume count and stored data type
    "small": ((64, 64, 36), 200, "i2"),
    "large": ((91, 109, 91), 300, "f4"),
    "hcp": ((91, 109, 91), 1200, "i2"),
    "500 volumes": ((40, 48, 36), 500, "i2"),
    "5000 volumes": ((40, 48, 36), 5000, "i2"),
    "10x voxels": ((86, 104, 77), 500, "i2"),
    "cifti": ((91_282,), 1200, "f4"),
}
FULLY_TIMED_SIZES = ("small", "large")
COPY_JOB = "reading and writing alone"
PARCEL_GRID = (6, 6, 5)
PHYSIO_SAMPLING_HZ = 50
BATCH_RUN_COUNT = 16
UNRELATED_FILE_COUNT = 18_000
STUDY_RUN_COUNTS = (500, 5000)
TITLE_WORD_COUNTS = {"--method spatial": 2, "--global-signal --low-pass 0.1": 3}
TCCA_COMMAND = [str(Path(sys.executable).with_name("fmri-tcca"))]
COPY_SCRIPT = """
import sys, contextlib
from pathlib import Path
from fmri_tcca import parallel
from fmri_tcca.io.images import builders, reader
with contextlib.ExitStack() as stack, parallel.limit_threads(None), open(sys.argv[2], "wb") as file:
    image = reader.open_data(reader.read_header(sys.argv[1]), stack)
    read_chunk, chunks = image.read_volumes, image.split_volumes()
    if image.is_voxel_major:
        read_chunk, chunks = image.read_voxels, image.split_voxels()
    factories = lambda: (lambda chunk=chunk: builders.read_as_float32(read_chunk, chunk) for chunk in chunks)
    builders.LazyImage(image, image.volume_count, factories, True, 2.0).write(file, sys.argv[2].endswith(".gz"))
"""


def write_inputs(size, directory):
    """Write a low-resolution simulation, upsampled to the grid of `size`, with independent thermal noise."""
    grid, volume_count, dtype = SIZES[size]
    rng = np.random.default_rng(0)
    simulation = fmri_tcca.simulate(seed=7, shape=(32, 38, 28), volumes=volume_count, thermal_noise=0.2)
    coarse_bold = np.asarray(simulation.bold.dataobj)
    np.savetxt(
        directory / "confounds.tsv",
        simulation.motion,
        "%.6f",
        "\t",
        header="trans_x\ttrans_y\ttrans_z\trot_x\trot_y\trot_z",
        comments="",
    )
    (directory / "events.tsv").write_text(
        "onset\tduration\n" + "".join(f"{event[0]}\t{event[1]}\n" for event in simulation.events)
    )
    if size == "cifti":
        brain_series = coarse_bold[np.asarray(simulation.mask.dataobj) > 0]
        series = brain_series[np.arange(grid[0]) * len(brain_series) // grid[0]] + 10 * rng.standard_normal(
            (*grid, volume_count), "f4"
        )
        axes = cifti2.SeriesAxis(0, 2, volume_count), cifti2.BrainModelAxis.from_mask(np.ones(grid), "CortexLeft")
        nib.save(cifti2.Cifti2Image(series.T, axes), directory / "in.dtseries.nii")
        return
    data = np.empty((*grid, volume_count), dtype, "F")
    nearest_indices = np.ix_(
        *(np.arange(length) * coarse_length // length for length, coarse_length in zip(grid, coarse_bold.shape))
    )
    for volume in range(volume_count):
        data[..., volume] = abs(coarse_bold[..., volume][nearest_indices] + 10 * rng.standard_normal(grid, "f4"))
    image = nib.Nifti1Image(data, simulation.bold.affine @ np.diag([*np.divide(coarse_bold.shape[:3], grid), 1]))
    image.header["pixdim"][4] = 2
    for name in ["in.nii"] * (size in FULLY_TIMED_SIZES) + ["in.nii.gz"]:
        nib.save(image, directory / name)
    write_recordings(directory, 2 * volume_count)
    parcel_coordinates = [
        indices * count // length for indices, count, length in zip(np.indices(grid), PARCEL_GRID, grid)
    ]
    labels = np.ravel_multi_index(parcel_coordinates, PARCEL_GRID) + 1
    is_brain = np.asarray(simulation.mask.dataobj)[nearest_indices] > 0
    nib.save(nib.Nifti1Image((labels * is_brain).astype("i2"), image.affine), directory / "atlas.nii.gz")


def write_recordings(directory, duration_s):
    """Write a BIDS recording of a pulse and a respiratory trace whose rates vary slowly."""
    times_s = np.arange(duration_s * PHYSIO_SAMPLING_HZ) / PHYSIO_SAMPLING_HZ
    traces = np.sin(2 * np.pi * np.outer(times_s + np.sin(times_s / 20), [1.1, 0.27]))
    np.savetxt(directory / "physio.tsv.gz", traces, "%.4f", "\t")
    sidecar = {"SamplingFrequency": PHYSIO_SAMPLING_HZ, "StartTime": 0, "Columns": ["cardiac", "respiratory"]}
    (directory / "physio.json").write_text(json.dumps(sidecar))


def list_commands(size):
    """Yield the title and the argument list of each job for the input of `size`."""
    input_name, output_name = (
        ("in.dtseries.nii", "out/a.dtseries.nii") if size == "cifti" else ("in.nii.gz", "out/a.nii.gz")
    )
    denoise_command = [*TCCA_COMMAND, "denoise", input_name, output_name]
    yield COPY_JOB, [sys.executable, "-c", COPY_SCRIPT, input_name, output_name]
    yield "`denoise`", denoise_command
    if size not in FULLY_TIMED_SIZES:
        return
    yield "`apply`", [*TCCA_COMMAND, "apply", input_name, "stored/a", output_name]
    yield (
        "nilearn's CompCor",
        [sys.executable, Path(__file__).with_name("peers.py").absolute(), input_name, output_name],
    )
    yield "`denoise`, `.nii` to `.nii`", [*TCCA_COMMAND, "denoise", "in.nii", "out/a.nii"]
    yield (
        "`fmri_tcca.denoise`, in memory",
        [sys.executable, "-c", f"import fmri_tcca; fmri_tcca.denoise({input_name!r})"],
    )
    yield "`apply --other-space`", [*TCCA_COMMAND, "apply", input_name, "stored/a", output_name, "--other-space"]
    for options in (
        "--global-signal --low-pass 0.1",
        "--confounds confounds.tsv --confound-columns trans_*",
        "--events events.tsv",
        "--censor 0.3 --confounds confounds.tsv",
        "--physio physio.tsv.gz",
        "--atlas atlas.nii.gz",
        "--method spatial",
        "--thermal",
        "--report",
    ):
        yield (
            f"`denoise {' '.join(options.split()[: TITLE_WORD_COUNTS.get(options, 1)])}`",
            [*denoise_command, *options.split()],
        )
    yield "`decompose`", [*TCCA_COMMAND, "decompose", input_name, "out/a"]
    yield "`regress`", [*TCCA_COMMAND, "regress", input_name, "confounds.tsv", "out/a", "--column", "trans_x"]
    yield "`audit`", [*TCCA_COMMAND, "audit", input_name]
    yield "`batch`, of one run", [*TCCA_COMMAND, "batch", input_name, "--out-dir", "out"]
    yield "`batch --audit`", [*TCCA_COMMAND, "batch", input_name, "--out-dir", "out", "--audit"]


def measure_process(command, directory):
    """Return the time in seconds and the peak memory in MiB of `command`. Its outputs stay in the directory `out`."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    (directory / "out").mkdir()
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def measure_commands(commands, directory, round_count):
    """Run `commands` in alternation `round_count` times, and return the median (seconds, peak MiB) of each."""
    rounds = [[measure_process(command, directory) for command in commands] for _ in range(round_count)]
    return [tuple(map(statistics.median, zip(*measurements))) for measurements in zip(*rounds)]


def benchmark_size(size, directory, job_pattern, round_count):
    """Print a table row for each job on the input of `size` whose title matches `job_pattern`."""
    if not list(directory.glob("in.*.*")):  # in a child, since a process inherits its parent's peak memory
        directory.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, directory, "--make", "--sizes", size], check=True)
    commands = {job: command for job, command in list_commands(size) if job == COPY_JOB or re.search(job_pattern, job)}
    if any("apply" in job for job in commands):
        store_command = [*TCCA_COMMAND, "denoise", "in.nii.gz", "stored/a.nii.gz", "--overwrite", "--quiet"]
        subprocess.run(store_command, cwd=directory, check=True)
    measurements = dict(zip(commands, measure_commands(commands.values(), directory, round_count)))
    copy_s, _ = measurements[COPY_JOB]
    for job, (seconds, peak_mib) in measurements.items():
        print(f"| {size} | {job} | {seconds:.2f} | {seconds / copy_s:.1f} | {peak_mib:.0f} |", flush=True)
    shutil.rmtree(directory / "out")


def benchmark_batch(directory):
    """Compare `batch` with a shell loop, and `--help` with importing click."""
    names = [f"copy-{number}.nii.gz" for number in range(BATCH_RUN_COUNT)]
    for name in names:
        if not (directory / name).exists():
            (directory / name).hardlink_to(directory / "in.nii.gz")
    loop_command = ["sh", "-c", f'for f in copy-*; do "{TCCA_COMMAND[0]}" denoise $f out/$f; done']
    loop_s, _ = measure_process(loop_command, directory)
    batch_s, _ = measure_process([*TCCA_COMMAND, "batch", *names, "--out-dir", "out", "--jobs", "2"], directory)
    speedup = loop_s / batch_s
    print(f"\n`batch --jobs 2` has {speedup:.2f}× the throughput of a shell loop over {BATCH_RUN_COUNT} small runs.")
    commands = [sys.executable, "-c", "import click"], [*TCCA_COMMAND, "--help"]
    (import_s, _), (help_s, _) = measure_commands(commands, directory, 10)
    print(f"`--help` takes {help_s / import_s:.1f}× as long as importing click.")


def benchmark_echoes(directory):
    """Compare jobs on three echoes of a small run with `denoise` on their combination."""
    directory.mkdir(exist_ok=True)
    names, echo_times = [f"in_echo-{number}.nii.gz" for number in (1, 2, 3)], ["0.012", "0.029", "0.046"]
    shape = map(str, SIZES["small"][0])
    subprocess.run(
        [*TCCA_COMMAND, "simulate", "in.nii.gz", "--shape", *shape, "--echo-times", *echo_times, "-q", "--overwrite"],
        cwd=directory,
        check=True,
    )
    denoise_command = [*TCCA_COMMAND, "denoise", "in.nii.gz", "out/a.nii.gz"]
    commands = (
        denoise_command,
        [*denoise_command, "--echoes", *names],
        [*TCCA_COMMAND, "combine", *names, "out/a.nii.gz"],
    )
    (seconds, peak_mib), *measurements = measure_commands(commands, directory, 3)
    for job, (job_s, job_mib) in zip(("denoise --echoes", "combine"), measurements):
        print(f"`{job}` takes {job_s / seconds:.1f}× the time of `denoise`, and {job_mib / peak_mib:.1f}× its memory.")


def benchmark_large_directory(directory):
    """Time one small batch with and without many unrelated files in its input and output directories."""
    shutil.rmtree(directory, ignore_errors=True)
    sample_path = Path(__file__).parent.parent / "data" / "sample.nii.gz"
    commands = []
    for file_count in (0, UNRELATED_FILE_COUNT):
        input_directory, output_directory = (directory / f"{name}-{file_count}" for name in ("raw", "done"))
        for parent in (input_directory, output_directory):
            parent.mkdir(parents=True)
            for file_index in range(file_count):
                extension = ".json" if file_index % 2 else ".nii.gz"
                (parent / f"sub-x{file_index // 2}_task-rest_bold{extension}").write_text("{}")
        runs = [
            shutil.copy(sample_path, input_directory / f"sub-{run}_task-rest_bold.nii.gz")
            for run in range(BATCH_RUN_COUNT)
        ]
        commands.append([*TCCA_COMMAND, "batch", *runs, "--out-dir", output_directory, "--overwrite", "--quiet"])
    (empty_s, _), (crowded_s, _) = measure_commands(commands, directory, 3)
    slowdown = crowded_s / empty_s
    print(f"Among {UNRELATED_FILE_COUNT:,} other files, `batch` takes {slowdown:.2f}× as long as among none.")


def benchmark_large_studies(directory):
    """Time the overhead of a study for each run. The runs are small, and each result links to the same tables."""
    print("\n| Runs | `bids --dry-run`, ms a run | `group`, ms a run |\n|---|---|---|")
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "raw").mkdir(parents=True)
    (directory / "raw" / "dataset_description.json").write_text('{"Name": "Study", "BIDSVersion": "1.10.0"}')
    sample_path = shutil.copy(Path(__file__).parent.parent / "data" / "sample.nii.gz", directory)
    subprocess.run([*TCCA_COMMAND, "denoise", sample_path, directory / "first.nii.gz", "--quiet"], check=True)
    for previous_count, run_count in zip((0, *STUDY_RUN_COUNTS), STUDY_RUN_COUNTS):
        for subject in range(previous_count, run_count):
            for root, link_target, suffix in (
                ("raw", sample_path, "bold.nii.gz"),
                ("done", directory / "first.json", "desc-tcca_bold.json"),
                ("done", directory / "first_metrics.tsv", "desc-tcca_bold_metrics.tsv"),
            ):
                path = directory / root / f"sub-{subject}" / "func" / f"sub-{subject}_task-rest_{suffix}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.hardlink_to(link_target)
        jobs = (["bids", "raw", "out", "participant", "--dry-run"], ["group", "done"])
        bids_ms, group_ms = (1000 * measure_process([*TCCA_COMMAND, *job], directory)[0] / run_count for job in jobs)
        print(f"| {run_count:,} | {bids_ms:.1f} | {group_ms:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--jobs", default="", help="a regular expression for the titles of the jobs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--make", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.make:
        return write_inputs(arguments.sizes[0], arguments.directory)
    print("| Input | Job | Seconds | × reading and writing | Peak MiB |\n|---|---|---|---|---|")
    for size in arguments.sizes:
        benchmark_size(size, arguments.directory / size, arguments.jobs, arguments.rounds)
    if "small" in arguments.sizes and not arguments.jobs:
        benchmark_batch(arguments.directory / "small")
        benchmark_echoes(arguments.directory / "echoes")
        benchmark_large_directory(arguments.directory.absolute() / "large_directory")
        benchmark_large_studies(arguments.directory.absolute() / "study")


if __name__ == "__main__":
    main()
