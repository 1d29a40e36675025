"""The command `combine`: compute the T2*-weighted combination of a run's echoes, and the T2* map."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.errors import OutputError
from fmri_tcca.io.images import builders, echoes, timing
from fmri_tcca.io.images.lazy_image import ChunkFactory, LazyImage
from fmri_tcca.io.images.reader import ImageReader, list_image_files
from fmri_tcca.io.paths import append_to_stem, get_sidecar_path, get_stem
from fmri_tcca.io.results import filenames, ownership
from fmri_tcca.io.results.atomic_write import write_atomically
from fmri_tcca.io.results.migrations import RETIRED_FIELDS
from fmri_tcca.io.results.sidecar import (
    GENERATED_BY,
    STUDY_KEYS,
    SUMMARY_KEYS,
    convert_timing_fields,
    format_json,
    is_own_sidecar,
)
from fmri_tcca.method.preprocessing import decay
from fmri_tcca.parameters import ExecutionOptions, ImageLike
from fmri_tcca.workflow import limits

T2_STAR_SUFFIX = "_T2starmap.nii.gz"
ECHO_SPECIFIC_FIELDS = {"EchoTime", "EchoNumber", "Sources", "RawSources"}
BYTES_PER_VOXEL = 1000  # the sampled volumes of two echoes, and temporary copies
BYTES_PER_VOXEL_AND_ECHO = 64  # the statistics, the weights and their temporary arrays


@dataclass(frozen=True)
class Combined:
    """The result of `combine`."""

    bold: Any  # a nibabel image of the combined series
    t2_star: Any  # a nibabel image of T2*, in seconds
    files: list[Path]  # the paths that were written


def combine(
    echo_images: Sequence[ImageLike],
    echo_times_s: Sequence[float],
    out: Path | None,
    options: ExecutionOptions,
    *,
    retain_images: bool = False,
) -> Combined:
    """Combine `echo_images`, acquired at `echo_times_s` seconds, and write the result to `out` unless that is None.

    The result's images are None without `retain_images`, because the command line needs only the files.
    """
    sorted_echoes = echoes.read_echo_headers(echo_images, echo_times_s)
    readers = [echo.reader for echo in sorted_echoes]
    first_reader = readers[0]
    limits.require_size(first_reader)
    limits.require_memory(first_reader, estimate_memory(readers, is_in_memory=out is None))
    sidecar = build_sidecar(sorted_echoes)
    files = [] if out is None else plan_combined_paths(out, list_image_files(list(echo_images)), options.overwrite)

    with write_atomically(files) as writer, ExitStack() as stack, parallel.limit_threads(options.threads):
        volume_count = first_reader.volume_count
        voxel_indices = np.arange(first_reader.voxel_count)
        echo_reader = echoes.EchoReader(sorted_echoes, first_reader, voxel_indices, stack)
        fitted_decay = echo_reader.estimate_decay(decay.sample_volumes(volume_count))
        weights = fitted_decay.bold_weights.astype(np.float32)
        contributions = abs(weights * fitted_decay.means).astype(np.float32)

        def make_chunk_factories() -> Iterator[ChunkFactory]:
            """Return one function for each chunk of volumes, which reads and combines that chunk."""
            return (
                partial(echo_reader.combine_volumes, weights, contributions, volume_slice)
                for volume_slice in first_reader.split_volumes()
            )

        tr_s = timing.get_header_tr_s(first_reader)
        bold = LazyImage(first_reader, volume_count, make_chunk_factories, is_series=True, tr_s=tr_s)
        t2_star = builders.build_single_map_image(first_reader, voxel_indices, fitted_decay.t2_star_s)
        contents: list[LazyImage | str] = [bold, t2_star, format_json(sidecar)]
        for path, content in zip(files, contents):
            writer.write_content(path, content)
        if not retain_images:
            return Combined(None, None, files)
        return Combined(bold.build_image(), t2_star.build_image(), files)


def estimate_memory(readers: Sequence[ImageReader], is_in_memory: bool) -> int:
    """Return the peak memory in bytes to combine the echoes in `readers`.

    With `is_in_memory`, the whole combined series is held in memory.
    """
    voxel_count = readers[0].voxel_count
    volume_count = readers[0].volume_count
    unstreamed_count = sum(not reader.is_streamable for reader in readers)
    bytes_per_value = limits.FLOAT32_BYTES * is_in_memory + limits.BYTES_PER_UNSTREAMED_VALUE * unstreamed_count
    bytes_per_voxel = BYTES_PER_VOXEL + BYTES_PER_VOXEL_AND_ECHO * len(readers) + bytes_per_value * volume_count
    return limits.BASE_BYTES + bytes_per_voxel * voxel_count


def build_sidecar(sorted_echoes: Sequence[echoes.Echo]) -> dict[str, Any]:
    """Return the first echo's metadata, without the fields that do not apply to the combined image."""
    metadata = echoes.read_metadata(sorted_echoes[0].reader)
    excluded_fields = set(ECHO_SPECIFIC_FIELDS)
    if is_own_sidecar(metadata):  # a denoised echo
        excluded_fields |= (SUMMARY_KEYS | RETIRED_FIELDS | STUDY_KEYS) - {"RepetitionTime"}
    if "VolumeTiming" in metadata:  # `combine` retains this field, and BIDS forbids RepetitionTime together with it.
        excluded_fields.add("RepetitionTime")
    elif "RepetitionTime" in metadata:
        converted_metadata = convert_timing_fields(metadata, timing.parse_float(metadata["RepetitionTime"]))
        excluded_fields |= metadata.keys() - converted_metadata.keys()
    sidecar = {name: value for name, value in metadata.items() if name not in excluded_fields}
    return sidecar | {"GeneratedBy": GENERATED_BY, "CombinedEchoTimes": [echo.time_s for echo in sorted_echoes]}


def plan_combined_paths(out: Path, input_paths: Sequence[Path], overwrite: bool) -> list[Path]:
    """Return the paths of the combined series, the T2* map and the sidecar.

    Raise `OutputError` if any of them may not be written.
    """
    filenames.require_extension(out, filenames.NIFTI_EXTENSIONS)
    stem = get_stem(out)
    sidecar_path = get_sidecar_path(out)
    files = [out, append_to_stem(stem, T2_STAR_SUFFIX), sidecar_path]
    existing_sidecar = ownership.try_read_json(sidecar_path)
    # Only an earlier output of `combine` is replaceable. `out` may instead be an echo that was intended as an input,
    # or a denoised image, which inherits CombinedEchoTimes.
    is_combined = "CombinedEchoTimes" in existing_sidecar and not is_own_sidecar(existing_sidecar)
    replaceable_paths = files if is_combined else []
    ownership.require_writable(files, input_paths, replaceable_paths, overwrite)
    for extension in filenames.NIFTI_EXTENSIONS:
        other_image_path = append_to_stem(stem, extension)
        if os.path.lexists(other_image_path) and not ownership.is_same_file(other_image_path, out):
            raise OutputError(f"{out} would share its sidecar with {other_image_path}. Choose another output name.")
    return files
