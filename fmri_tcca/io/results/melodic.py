"""Export of a decomposition as a MELODIC directory, which FSLeyes and FIX can open."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.io.images import builders
from fmri_tcca.io.images.lazy_image import LazyImage
from fmri_tcca.io.images.reader import ImageReader
from fmri_tcca.io.paths import convert_read_errors

FILENAMES = ("melodic_IC.nii.gz", "mean.nii.gz", "mask.nii.gz", "melodic_mix", "melodic_FTmix", "labels.txt")
MIXING_TOLERANCE = 1e-3  # absolute, on the scale of `melodic_mix`


def build_contents(
    reader: ImageReader, voxel_indices: Array, mean: Array, maps: Sequence[Array], mixing: Array, is_noise: Array
) -> dict[str, LazyImage | str]:
    """Return the content of each of `FILENAMES`.

    `maps` holds the spatial maps at `voxel_indices`, and `mean` has one value for every voxel of `reader`.
    `mixing` has shape (volume_count, component_count), and `is_noise` has shape (component_count,).
    """
    scaled_mixing = scale_mixing(mixing)
    fft_length = len(mixing) + len(mixing) % 2  # MELODIC pads to an even length, and omits the zero frequency.
    power_spectra: Array = abs(np.fft.rfft(scaled_mixing, fft_length, axis=0)[1:]) ** 2
    return {
        "melodic_IC.nii.gz": builders.build_maps_image(reader, voxel_indices, maps),
        "mean.nii.gz": builders.build_single_map_image(reader, np.arange(reader.voxel_count), mean),
        "mask.nii.gz": builders.build_mask_image(reader, voxel_indices),
        "melodic_mix": format_matrix(scaled_mixing),
        "melodic_FTmix": format_matrix(power_spectra),
        "labels.txt": format_labels(is_noise),
    }


def scale_mixing(mixing: Array) -> Array:
    """Rescale the columns of `mixing`, of shape (volume_count, component_count), from unit norm to unit mean square."""
    return np.asarray(mixing * np.sqrt(len(mixing)))


def format_labels(is_noise: Array) -> str:
    """Return the FSLeyes label file for `is_noise`, which has shape (component_count,)."""
    rows = [
        f"{number}, Unclassified noise, True" if is_noise_component else f"{number}, Signal, False"
        for number, is_noise_component in enumerate(is_noise, start=1)
    ]
    noise_numbers = (np.flatnonzero(is_noise) + 1).tolist()
    return "\n".join([".", *rows, str(noise_numbers)]) + "\n"


def has_edited_labels(path: Path) -> bool:
    """Return whether the label file at `path` exists, and is not in the exact form that `format_labels` writes."""
    if not path.is_file():
        return False
    with convert_read_errors(path, "a label file"):
        text = path.read_text(errors="replace")
    is_noise = np.array([row.endswith("True") for row in text.splitlines()[1:-1]])
    return text != format_labels(is_noise)


def is_compatible_directory(directory: Path, mixing: Array | None) -> bool:
    """Return False only if `directory` is a MELODIC directory whose time courses differ from `mixing`.

    `mixing` has shape (volume_count, component_count), or is None to skip the comparison.
    """
    path = directory / "melodic_mix"
    if mixing is None or not path.is_file():
        return True
    with convert_read_errors(path, "time courses"):
        stored_mixing = np.loadtxt(path, ndmin=2)
    if stored_mixing.shape != mixing.shape:
        return False
    return np.allclose(stored_mixing, scale_mixing(mixing), atol=MIXING_TOLERANCE)


def format_matrix(matrix: Array) -> str:
    """Return the 2D `matrix` as space-separated text without a header, with nine significant digits."""
    return "".join("  ".join(f"{value:.9g}" for value in row) + "\n" for row in matrix.tolist())
