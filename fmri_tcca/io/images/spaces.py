"""The anatomical space of an image, according to its file name and its header."""

import re
from pathlib import Path

from nibabel.nifti1 import Nifti1Header

from fmri_tcca.io.images.reader import ImageReader

SPACE_ENTITY_PATTERN = re.compile(r"(?:^|_)(?:space|tpl)-([^_.]+(?:_cohort-[^_.]+)?)")
ACQUISITION_SPACES = ("boldref", "func", "run", "orig", "native")  # on the grid on which the run was acquired
NATIVE_SPACES = (*ACQUISITION_SPACES, "T1w", "T2w", "anat", "session", "subject", "individual", "fsnative")
TEMPLATES_BY_SFORM_CODE = {3: "Talairach", 4: "MNI"}  # as the NIfTI standard defines them


def get_space_entity(filename: str) -> str | None:
    """Return the `space` or `tpl` entity of `filename`, with any cohort, or None if it has none."""
    match = SPACE_ENTITY_PATTERN.search(Path(filename).name)
    return match[1] if match else None


def get_sform_code(reader: ImageReader) -> int | None:
    """Return the sform code of a NIfTI image, or None for other formats."""
    header = reader.image.header
    return int(header["sform_code"]) if isinstance(header, Nifti1Header) else None


def find_template_space(reader: ImageReader) -> str | None:
    """Return the template that the image is registered to, or None for native-space and surface data.

    The `space` entity of the file name takes precedence over the sform code of the header.
    """
    if not reader.is_volumetric:
        return None
    if space := get_space_entity(reader.name):
        return None if space in NATIVE_SPACES else space
    return TEMPLATES_BY_SFORM_CODE.get(get_sform_code(reader) or 0)
