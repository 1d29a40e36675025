"""Decide whether an atlas is in the space of a run, from their file names and headers.

No header reliably identifies a space: some tools write the scanner's code into every image. Names therefore come
first, and `workflow.parcels` also checks that the parcels lie on the brain.
"""

import re
from pathlib import Path

from nibabel.cifti2 import Cifti2Image
from nibabel.gifti import GiftiImage

from fmri_tcca.io.images import masks, spaces
from fmri_tcca.io.images.reader import ImageReader

ACQUISITION_SPACE = "the run's native space"
ANATOMICAL_SPACE = "the participant's anatomical space"
SCANNER_SPACE = "scanner coordinates"  # either of those
MNI_SPACE = "MNI"  # any of the MNI templates
SCANNER_SFORM_CODE = 1
HEMISPHERE_PATTERN = re.compile(r"(?:hemi-|\.)([LR])[_.]|(?:^|[_.])([lr])h[_.]")
FORMATS_BY_EXTENSION = {".dlabel.nii": "CIFTI", ".dtseries.nii": "CIFTI", ".gii": "GIFTI"}


def infer_space(filename: str) -> str | None:
    """Return the space that `filename` implies, or None."""
    space = spaces.get_space_entity(filename)
    if space is None and filename.startswith("sub-"):
        return ACQUISITION_SPACE if "_task-" in filename else ANATOMICAL_SPACE
    if space is None:
        return MNI_SPACE if MNI_SPACE in filename else None
    if space in spaces.NATIVE_SPACES:
        return ACQUISITION_SPACE if space in spaces.ACQUISITION_SPACES else ANATOMICAL_SPACE
    return re.sub(r"(?<=^fsaverage)\d$", "", space)  # The vertex count distinguishes the densities.


def infer_hemisphere(filename: str) -> str | None:
    """Return "L" or "R" if `filename` names a hemisphere."""
    match = HEMISPHERE_PATTERN.search(filename)
    return (match[1] or match[2]).upper() if match else None


def infer_format(filename: str) -> str:
    """Return "CIFTI", "GIFTI" or "volumetric", according to the extension of `filename`."""
    return next(
        (name for extension, name in FORMATS_BY_EXTENSION.items() if filename.endswith(extension)), "volumetric"
    )


def find_space_conflict(atlas_space: str | None, run_space: str | None) -> str | None:
    """Return a clause that says how the two spaces differ, or None if they may be the same."""
    if atlas_space is None and run_space in (ACQUISITION_SPACE, ANATOMICAL_SPACE):
        return f"the run is in {run_space}, and the atlas has another grid and no space entity in its name"
    if atlas_space is None or run_space is None:
        return None
    space_names = {atlas_space, run_space}
    are_both_mni = MNI_SPACE in space_names and all(name.startswith(MNI_SPACE) for name in space_names)
    are_both_native = run_space == SCANNER_SPACE and atlas_space in (ACQUISITION_SPACE, ANATOMICAL_SPACE)
    if atlas_space == run_space or are_both_mni or are_both_native:
        return None
    return f"the atlas is in {atlas_space}, and the run is in {run_space}"


def is_name_compatible(atlas_filename: str, run_filename: str) -> bool:
    """Return whether the format, the hemisphere and the space in the names of an atlas and a BIDS run agree."""
    hemispheres = {infer_hemisphere(atlas_filename), infer_hemisphere(run_filename)} - {None}
    return (
        infer_format(atlas_filename) == infer_format(run_filename)
        and len(hemispheres) < 2
        and not find_space_conflict(infer_space(atlas_filename), infer_space(run_filename))
    )


def get_format(reader: ImageReader) -> str:
    """Return the type of the locations in `reader`: "CIFTI", "surface" or "volumetric"."""
    if isinstance(reader.image, Cifti2Image):
        return "parcellated CIFTI" if reader.is_parcellated else "CIFTI"
    return "volumetric" if reader.is_volumetric else "surface"


def get_hemisphere(reader: ImageReader) -> str | None:
    """Return "L" or "R" from the name or the GIFTI metadata of a surface image, or None."""
    metadata = reader.image.meta if isinstance(reader.image, GiftiImage) else {}
    structure = metadata.get("AnatomicalStructurePrimary", "")
    return infer_hemisphere(Path(reader.name).name) or {"CortexLeft": "L", "CortexRight": "R"}.get(structure)


def find_mismatch(atlas: ImageReader, run: ImageReader) -> str | None:
    """Return a clause that says why `atlas` does not fit `run`, or None if it does."""
    run_format = get_format(run)
    if get_format(atlas) != run_format or run.is_parcellated:
        return f"the atlas is {get_format(atlas)} data, and the run is {run_format} data"
    atlas_space, run_space = (infer_space(Path(reader.name).name) for reader in (atlas, run))
    has_space_entities = all(spaces.get_space_entity(reader.name) for reader in (atlas, run))
    if has_space_entities and (conflict := find_space_conflict(atlas_space, run_space)):
        return conflict
    if run_format == "CIFTI":
        return find_brain_model_mismatch(atlas, run)
    if run_format == "surface":
        if atlas.voxel_count != run.voxel_count:
            return f"the atlas has {atlas.voxel_count} vertices, and the run has {run.voxel_count}"
        is_other_hemisphere = {get_hemisphere(atlas), get_hemisphere(run)} == {"L", "R"}
        return "the atlas is for the other hemisphere" if is_other_hemisphere else None
    if masks.is_same_grid(atlas, run):
        return None
    if run_space is None and spaces.get_sform_code(run) == SCANNER_SFORM_CODE:
        run_space = SCANNER_SPACE
    return find_space_conflict(
        atlas_space or spaces.find_template_space(atlas), run_space or spaces.find_template_space(run)
    )


def find_brain_model_mismatch(atlas: ImageReader, run: ImageReader) -> str | None:
    """Return a clause that says how the meshes or the grids of two CIFTI images differ, or None."""
    atlas_axis, run_axis = map(masks.get_brain_model_axis, (atlas, run))
    for structure in sorted(atlas_axis.nvertices.keys() & run_axis.nvertices.keys()):
        atlas_count, run_count = (axis.nvertices[structure] for axis in (atlas_axis, run_axis))
        if atlas_count != run_count:
            return f"the mesh of the atlas has {atlas_count} vertices, and that of the run has {run_count}"
    if atlas_axis.affine is None or run_axis.affine is None:
        return None
    is_same_grid = abs(atlas_axis.affine - run_axis.affine).max() < masks.GRID_TOLERANCE_VOXELS
    return None if is_same_grid else "their subcortical voxels are on different grids"
