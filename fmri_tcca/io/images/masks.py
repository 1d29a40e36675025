"""Voxel grids, and the matching of user-supplied masks and surface meshes to a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.cifti2 import BrainModelAxis, Cifti2Image
from nibabel.gifti import GiftiImage
lazy from nilearn.datasets import fetch_surf_fsaverage

from fmri_tcca.core import spatial
from fmri_tcca.core.linalg import Array
from fmri_tcca.errors import InputError
from fmri_tcca.io.images.reader import ImageReader, format_shape, read_image
from fmri_tcca.io.paths import convert_read_errors
from fmri_tcca.options import PathLike
from fmri_tcca.parameters import ImageLike

GRID_TOLERANCE_VOXELS = 0.05
FSAVERAGE5_VERTEX_COUNT = 10_242  # per hemisphere
MIN_MASK_THRESHOLD = 1e-12  # excludes zeros if a fractional mask has no positive value
GRID_NEIGHBOUR_COUNT = 6  # one per face of a voxel


def get_affine(reader: ImageReader) -> Array:
    """Return the image's voxel-to-world affine, or its header's best affine if it has none."""
    affine = reader.image.affine
    return np.asarray(reader.image.header.get_best_affine() if affine is None else affine)


def compute_orientation(reader: ImageReader) -> Array:
    """Return the image's nibabel orientation array, with shape (3, 2); RAS if the affine is not invertible."""
    affine = get_affine(reader)
    is_invertible = np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3
    return np.asarray(orientations.io_orientation(affine if is_invertible else np.eye(4)))


def compute_canonical_order(reader: ImageReader) -> Array:
    """Return each voxel's index in a flattened volume, arranged on the grid reoriented to RAS.

    Visiting voxels in this order makes results independent of the storage orientation. Surfaces are not reoriented.
    """
    voxel_indices = np.arange(reader.voxel_count, dtype=np.int32).reshape(reader.grid_shape, order="F")
    if reader.is_surface:
        return voxel_indices
    return np.asarray(orientations.apply_orientation(voxel_indices, compute_orientation(reader)))


def compute_canonical_voxel_sizes(reader: ImageReader) -> Array:
    """Return the voxel sizes in mm along the RAS axes, with 1 in place of a size that is not positive."""
    axis_order = np.argsort(compute_orientation(reader)[:, 0])
    sizes_mm: Array = voxel_sizes(get_affine(reader))[axis_order]
    return np.where(sizes_mm > 0, sizes_mm, 1.0)


def wrap_mask_array(values: Array, run_reader: ImageReader) -> ImageReader:
    """Return a reader for the mask array `values`, which has no affine and so must have the run's grid shape."""
    grid_shape = run_reader.grid_shape
    expected_shape = tuple(size for size in grid_shape if size != 1)
    if values.dtype.kind not in "iufb" or values.squeeze().shape != expected_shape:
        raise InputError(
            f"`mask` must be a numeric or boolean array of shape {format_shape(grid_shape)}, like a volume of "
            f"{run_reader.name}; got dtype {values.dtype} and shape {format_shape(values.shape)}."
        )
    return ImageReader("`mask`", run_reader.image, values.reshape(*grid_shape, 1), len(grid_shape))


def read_mask(mask: ImageLike | Array, run_reader: ImageReader) -> Array:
    """Return `mask` as a boolean array of shape (voxel_count,), in the voxel order of the run.

    An integer-valued mask selects its positive voxels. Any other is thresholded at half of its maximum.
    """
    mask_reader = wrap_mask_array(mask, run_reader) if isinstance(mask, np.ndarray) else read_image(mask)
    if mask_reader.volume_count != 1:
        raise InputError(f"{mask_reader.name} has {mask_reader.volume_count} volumes; expected 1. Use a 3D mask.")
    values = np.nan_to_num(mask_reader.read_volumes(slice(1))[0].astype(float), posinf=0)
    is_integer_valued = (values == values.round()).all()
    is_inside = values > 0 if is_integer_valued else values >= max(values.max() / 2, MIN_MASK_THRESHOLD)
    if not is_inside.any() or not is_same_grid(mask_reader, run_reader):
        problem = "is on a different grid" if is_inside.any() else "is empty"
        raise InputError(
            f"{mask_reader.name} {problem}: it is {describe_grid(mask_reader)}, and {run_reader.name} is "
            f"{describe_grid(run_reader)}. Use a brain mask on the run's grid, or omit the mask."
        )
    return np.asarray(is_inside[map_voxel_indices(mask_reader, run_reader)])


def map_voxel_indices(reader: ImageReader, run_reader: ImageReader) -> Array:
    """Return the flat index in `reader` of each voxel of the run, with shape (voxel_count,).

    The images must be on the same grid, but may be stored in different orientations.
    """
    voxel_indices = np.empty(run_reader.voxel_count, np.intp)
    voxel_indices[compute_canonical_order(run_reader)] = compute_canonical_order(reader)
    return voxel_indices


def is_same_grid(first: ImageReader, second: ImageReader) -> bool:
    """Return whether two images have the same voxel positions in any storage orientation, or the same vertex count."""
    if first.is_surface or second.is_surface:
        return first.grid_shape == second.grid_shape
    if compute_canonical_order(first).shape != compute_canonical_order(second).shape:
        return False
    tolerance_mm = GRID_TOLERANCE_VOXELS * voxel_sizes(get_affine(second)).min()
    return bool(np.allclose(compute_corners_mm(first), compute_corners_mm(second), rtol=0, atol=tolerance_mm))


def compute_corners_mm(reader: ImageReader) -> Array:
    """Return the world coordinates in mm of the corner voxels of the RAS grid, with shape (8, 3)."""
    canonical_order = compute_canonical_order(reader)
    corner_indices = [canonical_order[corner] for corner in product((0, -1), repeat=3)]
    return compute_coordinates_mm(reader, np.array(corner_indices))


def compute_coordinates_mm(reader: ImageReader, voxel_indices: Array) -> Array:
    """Return the world coordinates in mm of the flat `voxel_indices`, with shape (voxel_count, 3)."""
    grid_coordinates = np.transpose(np.unravel_index(voxel_indices, reader.grid_shape, order="F"))
    return np.asarray(apply_affine(get_affine(reader), grid_coordinates))


def describe_grid(reader: ImageReader) -> str:
    """Return the shape, voxel sizes and origin of a grid, or the vertex count of a surface, for error messages."""
    if reader.is_surface:
        return f"{reader.voxel_count} vertices"
    affine = get_affine(reader)
    sizes = "×".join(f"{size_mm:.4g}" for size_mm in voxel_sizes(affine))
    origin = ", ".join(f"{coordinate_mm:.1f}" for coordinate_mm in affine[:3, 3])
    return f"{format_shape(reader.grid_shape)} at {sizes} mm from ({origin})"


def find_standard_mesh(reader: ImageReader) -> list[Path]:
    """Return a list with the path of nilearn's bundled mesh for an fsaverage5 hemisphere, or else an empty list.

    fsLR has a different mesh with the same vertex count, so it is excluded by file name.
    """
    filename = Path(reader.name).name
    is_fslr = isinstance(reader.image, Cifti2Image) or "fslr" in filename.lower()
    if reader.voxel_count != FSAVERAGE5_VERTEX_COUNT or is_fslr:
        return []
    mesh_key = "infl_right" if "hemi-R" in filename else "infl_left"
    return [Path(fetch_surf_fsaverage("fsaverage5")[mesh_key])]


@dataclass(frozen=True)
class Mesh:
    """A triangulated surface."""

    points: Array  # (vertex_count, 3), coordinates in mm
    triangles: Array  # (triangle_count, 3), vertex indices
    structure: str  # the file's AnatomicalStructurePrimary in upper case, such as CORTEXLEFT


def read_mesh(path: Path) -> Mesh:
    """Read the GIFTI surface at `path`."""
    with convert_read_errors(path, "a GIFTI surface"):
        image: Any = nib.load(path)
        if not isinstance(image, GiftiImage) or not image.get_arrays_from_intent("triangle"):
            raise InputError(f"{path} contains no triangles. `surface` requires a .surf.gii file.")
        points = image.get_arrays_from_intent("pointset")[0]
        structure = {**image.meta, **points.meta}.get("AnatomicalStructurePrimary", "")
        return Mesh(np.asarray(points.data), np.asarray(image.agg_data("triangle")), structure.upper())


def get_brain_model_axis(reader: ImageReader) -> Any:
    """Return the BrainModelAxis that lists a CIFTI image's vertices and voxels, or None for other formats."""
    if not isinstance(reader.image, Cifti2Image):
        return None
    axis = reader.image.header.get_axis(1)
    if not isinstance(axis, BrainModelAxis):
        raise InputError(f"{reader.name} contains parcels, which have no neighbours. Omit `surface`.")
    return axis


def map_structure_rows(reader: ImageReader, voxel_rows: Array) -> dict[str, Array]:
    """Return the entry of `voxel_rows` for each mesh vertex, by surface structure; -1 for a vertex without data.

    An image that is not CIFTI has a single structure, whose name is empty.
    """
    axis = get_brain_model_axis(reader)
    if axis is None:
        return {"": voxel_rows}
    rows_by_structure: dict[str, Array] = {}
    for cifti_name, structure_slice, brain_model in axis.iter_structures():
        if cifti_name in axis.nvertices:
            vertex_rows = np.full(axis.nvertices[cifti_name], -1)
            vertex_rows[brain_model.vertex] = voxel_rows[structure_slice]
            structure = cifti_name.removeprefix("CIFTI_STRUCTURE_").replace("_", "")
            rows_by_structure[structure] = vertex_rows
    return rows_by_structure


def match_meshes(paths: Sequence[PathLike], reader: ImageReader, voxel_rows: Array) -> list[tuple[Array, Mesh]]:
    """Read the meshes at `paths`, and return a (vertex_rows, mesh) pair for each surface structure of the image.

    `voxel_rows` has shape (voxel_count,) and holds each voxel's row in the masked series, or -1 outside the mask.
    `vertex_rows` holds the same for each vertex. Meshes are matched by structure name if possible, or else by order.
    """
    meshes = [read_mesh(Path(path)) for path in paths]
    rows_by_structure = map_structure_rows(reader, voxel_rows)
    structures = list(rows_by_structure)
    if {mesh.structure for mesh in meshes} == set(structures):
        meshes.sort(key=lambda mesh: structures.index(mesh.structure))
    expected_counts = [len(vertex_rows) for vertex_rows in rows_by_structure.values()]
    actual_counts = [len(mesh.points) for mesh in meshes]
    if expected_counts != actual_counts:
        raise InputError(
            f"{reader.name} requires meshes with {expected_counts} vertices; `surface` has {actual_counts}. "
            "Specify one matching `surface` per hemisphere, left first."
        )
    return list(zip(rows_by_structure.values(), meshes))


def build_surface_neighbours(paths: Sequence[PathLike], reader: ImageReader, voxel_rows: Array) -> Array:
    """Return the neighbour table of the masked series, from the meshes at `paths` and the grid of any CIFTI voxels.

    `voxel_rows` is as in `match_meshes`. The table has one row per masked vertex or voxel, with -1 for no neighbour.
    """
    triangles = [vertex_rows[mesh.triangles] for vertex_rows, mesh in match_meshes(paths, reader, voxel_rows)]
    row_count = int(voxel_rows.max()) + 1
    neighbour_table = spatial.build_mesh_neighbours(np.concatenate(triangles), row_count)
    axis = get_brain_model_axis(reader)
    if axis is None:
        return neighbour_table
    subcortical_indices = np.flatnonzero(axis.volume_mask & (voxel_rows >= 0))
    if len(subcortical_indices):
        subcortical_rows = voxel_rows[subcortical_indices]
        grid_neighbours = spatial.build_grid_neighbours(axis.voxel[subcortical_indices])
        neighbour_rows = np.where(grid_neighbours < 0, -1, subcortical_rows[grid_neighbours])
        neighbour_table[subcortical_rows, :GRID_NEIGHBOUR_COUNT] = neighbour_rows
    return neighbour_table
