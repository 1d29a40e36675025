"""Multi-echo input: echo times, consistency checks, and weighted sums of the echoes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import EPSILON, Array
from fmri_tcca.errors import InputError
from fmri_tcca.io import inheritance
from fmri_tcca.io.images import masks, matrices, timing
from fmri_tcca.io.images.reader import (
    IN_MEMORY_NAME,
    ImageReader,
    open_data,
    read_header,
    require_complete_file,
    require_series,
)
from fmri_tcca.method.preprocessing import decay
from fmri_tcca.method.preprocessing.decay import Decay, EchoStatistics
from fmri_tcca.method.volumes import VolumeSelection
from fmri_tcca.parameters import ImageLike, require_echo_times

MIN_AGREEMENT_Z = 3.5  # echoes of the same run have a z value of 10 or more
MIN_COMPLETE_FRACTION = 0.5  # of the sampled pairs of volumes, to estimate the decay


@dataclass(frozen=True)
class Echo:
    """An echo's image and its echo time in seconds."""

    reader: ImageReader
    time_s: float


def read_echo_headers(
    images: Sequence[ImageLike], times_s: Sequence[float], run_reader: ImageReader | None = None
) -> list[Echo]:
    """Open and validate the echo `images`, and return them in order of echo time.

    If `times_s` is empty, the echo times are read from the sidecars. Each echo must have the grid and the length of
    `run_reader`, or of the first image if that is None.
    """
    if len(images) < 2:
        raise InputError(f"`echoes` requires at least 2 images; got {len(images)}.")
    if times_s and len(times_s) != len(images):
        raise InputError(f"`echo_times` requires one value for each of the {len(images)} `echoes`; got {len(times_s)}.")
    readers = [read_header(image_like) for image_like in images]
    for reader in readers:
        validate_echo(reader, run_reader or readers[0])
    times_s = times_s or [read_echo_time_s(reader) for reader in readers]
    require_echo_times(times_s)
    return sorted(map(Echo, readers, times_s), key=lambda echo: echo.time_s)


def read_metadata(reader: ImageReader) -> dict[str, Any]:
    """Return the fields of an echo's sidecar, and those that it inherits in a BIDS dataset."""
    if reader.name == IN_MEMORY_NAME:
        return {}
    return inheritance.read_inherited_metadata(Path(reader.name)) | timing.read_sidecar(reader)


def read_echo_time_s(reader: ImageReader) -> float:
    """Return the EchoTime in the image's metadata, in seconds, and raise InputError if it has none."""
    time_s = timing.parse_float(read_metadata(reader).get("EchoTime"))
    if np.isnan(time_s):
        raise InputError(
            f"{reader.name} has no EchoTime in a JSON sidecar. Add it there in seconds, or specify all the echo times."
        )
    return time_s


def validate_echo(echo_reader: ImageReader, run_reader: ImageReader) -> None:
    """Raise InputError unless the echo is a complete volumetric series with the run's grid and volume count."""
    require_series(echo_reader)
    require_complete_file(echo_reader)
    if not (echo_reader.is_volumetric and run_reader.is_volumetric):
        raise InputError(
            f"{run_reader.name} and its `echoes` must be volumetric. "
            "Fit on volumetric data, and apply the result to the surface."
        )
    if not masks.is_same_grid(echo_reader, run_reader):
        raise InputError(
            f"{echo_reader.name} is on a different grid: it is {masks.describe_grid(echo_reader)}, and "
            f"{run_reader.name} is {masks.describe_grid(run_reader)}. "
            "Fit in the space of the echoes, and apply the result to other spaces."
        )
    if echo_reader.volume_count != run_reader.volume_count:
        raise InputError(
            f"{echo_reader.name} has {echo_reader.volume_count} volumes, and {run_reader.name} has "
            f"{run_reader.volume_count}. Use echoes of the same length."
        )


class EchoReader:
    """A reader of all the echoes of a run at selected voxels."""

    def __init__(self, echoes: Sequence[Echo], run_reader: ImageReader, voxel_indices: Array, stack: ExitStack) -> None:
        """Open `echoes` until `stack` closes, for reading at the flat `voxel_indices` of `run_reader`."""
        self.times_s = np.array([echo.time_s for echo in echoes])
        self.readers = [open_data(echo.reader, stack) for echo in echoes]
        # Each echo has its own indices, because its storage orientation may differ from the run's.
        self.voxel_indices = [masks.map_voxel_indices(reader, run_reader)[voxel_indices] for reader in self.readers]

    def estimate_decay(self, volume_indices: Array, run_sample: tuple[str, Array] | None = None) -> Decay:
        """Estimate the signal decay from `volume_indices`, which select pairs of consecutive volumes.

        `run_sample` is the name of the run and its values at those volumes. Reject an echo that is mostly blank, that
        contradicts its echo time, or that is uncorrelated with `run_sample` or, if that is None, with the sum of the
        earlier echoes.
        """
        reference_name, reference = run_sample or (self.readers[0].name, None)
        statistics = []
        for reader, voxel_indices in zip(self.readers, self.voxel_indices):
            sample = set_missing_to_zero(matrices.read_volumes(reader, volume_indices, voxel_indices))
            is_complete = decay.find_complete_pairs(sample)
            if is_complete.mean() < MIN_COMPLETE_FRACTION:
                raise InputError(
                    f"{reader.name} has blank or non-finite volumes in {1 - is_complete.mean():.0%} of the sampled "
                    "pairs of volumes. Convert it again, or omit this echo."
                )
            if reference is not None:
                agreement_z = decay.measure_agreement(reference[is_complete], sample[is_complete])
                if agreement_z < MIN_AGREEMENT_Z:
                    raise InputError(
                        f"{reader.name} is from a different run than {reference_name}: their fluctuations are "
                        f"uncorrelated (z = {agreement_z:.1f}; the minimum is {MIN_AGREEMENT_Z}). Use the echoes of "
                        "one run, with the same realignment and the same volumes."
                    )
            statistics.append(EchoStatistics.from_sample(sample[is_complete]))
            if run_sample is None:
                reference = sample if reference is None else reference + sample
        fitted_decay = Decay.from_statistics(statistics, self.times_s)
        self.require_exponential_decay(fitted_decay)
        return fitted_decay

    def require_exponential_decay(self, fitted_decay: Decay) -> None:
        """Reject echoes whose mean intensities contradict their echo times."""
        labels = [f"{reader.name} at {time_s:g} s" for reader, time_s in zip(self.readers, self.times_s)]
        remedy = "Check each image's echo time, and that no echo is repeated or rescaled."
        if pair := fitted_decay.find_non_decaying_pair():
            earlier_index, later_index = pair
            raise InputError(
                f"{labels[later_index]} must have a lower intensity than the earlier echo {labels[earlier_index]}. "
                f"{remedy}"
            )
        if triple := fitted_decay.find_non_exponential_triple():
            start, rates_hz = triple
            raise InputError(
                f"The decay contradicts the echo times: its rate is {rates_hz[0]:.3g}/s from {labels[start]} to "
                f"{labels[start + 1]}, and {rates_hz[1]:.3g}/s from there to {labels[start + 2]}. {remedy}"
            )

    def sum_echoes(self, weights: Array, contributions: Array, file_slice: slice) -> tuple[Array, Array]:
        """Return the weighted sum of the echoes in `file_slice`, and the fraction of `contributions` present in it.

        `weights` and `contributions` have shape (echo_count, voxel_count), and both results have shape
        (volume_count, voxel_count). A missing value adds 0.
        """
        volume_count = file_slice.stop - file_slice.start
        voxel_count = weights.shape[1]
        weighted_sum, present_contribution = np.zeros((2, volume_count, voxel_count), "<f4")
        total_contribution = np.zeros(voxel_count, "<f4")
        with np.errstate(over="ignore", invalid="ignore"):
            for reader, voxel_indices, weight, contribution in zip(
                self.readers, self.voxel_indices, weights, contributions
            ):
                values = reader.read_volumes(file_slice).take(voxel_indices, axis=1).astype("<f4", copy=False)
                set_missing_to_zero(values)
                weighted_sum += values * weight
                present_contribution += (values != 0) * contribution
                total_contribution += contribution
        present_fraction = np.ones_like(present_contribution)
        np.divide(present_contribution, total_contribution, out=present_fraction, where=total_contribution > 0)
        return weighted_sum, present_fraction

    def combine_volumes(self, weights: Array, contributions: Array, file_slice: slice) -> Array:
        """Return the weighted sum from `sum_echoes`, rescaled to preserve the mean where an echo is missing."""
        weighted_sum, present_fraction = self.sum_echoes(weights, contributions, file_slice)
        weighted_sum /= np.maximum(present_fraction, EPSILON)
        return weighted_sum

    def read_sample(self, rows: Array, volume_selection: VolumeSelection) -> Array:
        """Return each echo at `rows` of the selected voxels, with shape (echo_count, row_count, volume_count).

        The dummy volumes are omitted, and a missing value is 0.
        """
        samples = [
            matrices.read_voxel_series(reader, [voxel_indices[rows]], volume_selection)[0].T
            for reader, voxel_indices in zip(self.readers, self.voxel_indices)
        ]
        return np.array([set_missing_to_zero(sample).T for sample in samples])

    def read_weighted_series(self, weights: Array, volume_selection: VolumeSelection) -> Array:
        """Return the weighted sum of the echoes without dummy volumes, with shape (voxel_count, volume_count).

        `weights` has shape (echo_count, voxel_count). The sum is 0, which marks a gap, where an echo with a non-zero
        weight is missing.
        """
        weights = weights.astype(np.float32)
        is_weighted = weights != 0
        volumes = np.empty((len(volume_selection.is_usable), weights.shape[1]), np.float32)

        def fill_chunk(file_slice: slice) -> None:
            """Store the weighted sum of the volumes in `file_slice`."""
            weighted_sum, present_fraction = self.sum_echoes(weights, is_weighted, file_slice)
            is_valid = (present_fraction == 1) & np.isfinite(weighted_sum)
            volumes[volume_selection.from_file_slice(file_slice)] = np.where(is_valid, weighted_sum, 0)

        parallel.run_parallel(fill_chunk, self.readers[0].split_volumes(volume_selection.steady_state_slice.start))
        return volumes.T


def set_missing_to_zero(values: Array) -> Array:
    """Set the non-finite values and the constant volumes of `values` to 0 in place, and return it.

    `values` has shape (volume_count, voxel_count).
    """
    values[~np.isfinite(values)] = 0
    is_constant = values.min(1) == values.max(1)
    values[is_constant] = 0
    return values
