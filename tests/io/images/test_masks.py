"""Reading of user masks, and selection of the standard surface mesh."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import get_data, run_cli, save_image
from nibabel import gifti
from nilearn.datasets import fetch_surf_fsaverage

import fmri_tcca
from fmri_tcca.io.images import masks, reader


@pytest.mark.parametrize("encoding", ["255", "labels", "4d", "rounded_affine", "reoriented", "probabilistic", "nan"])
def test_mask_encodings_select_same_voxels(small_simulation, tmp_path, encoding):
    expected = get_data(small_simulation.mask)
    affine = small_simulation.mask.affine
    rng = np.random.default_rng(0)
    mask_images = {
        "255": nib.Nifti1Image((255 * expected).astype("u1"), affine),
        "labels": nib.Nifti1Image((rng.integers(1, 90, expected.shape) * expected).astype("i2"), affine),
        "4d": nib.Nifti1Image(expected[..., None], affine),
        "rounded_affine": nib.Nifti1Image(expected, affine.round(3)),
        "reoriented": small_simulation.mask.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])),
        "probabilistic": nib.Nifti1Image(abs(expected - rng.uniform(0, 0.45, expected.shape)), affine),
        "nan": nib.Nifti1Image(np.where(expected, 1, np.nan), affine),
    }
    mask_path = save_image(mask_images[encoding], tmp_path / "mask.nii.gz")
    result = fmri_tcca.denoise(small_simulation.bold, mask=mask_path)
    np.testing.assert_array_equal(get_data(result.mask), expected)


def test_invalid_mask_error_describes_both_grids(small_simulation, bold_path):
    values = get_data(small_simulation.mask)
    affine = small_simulation.mask.affine
    cases = [
        (nib.Nifti1Image(values[1:], affine), "is on a different grid"),
        (nib.Nifti1Image(values, affine + 6 * np.eye(4, k=3)), "is on a different grid"),
        (nib.Nifti1Image(0 * values, affine), "is empty"),
    ]
    for mask_image, expected_cause in cases:
        mask_path = save_image(mask_image, Path("mask.nii"))
        message = run_cli("denoise", bold_path, "out.nii", "--mask", mask_path, status=3)
        assert expected_cause in message
        assert message.count("×16×12 at 12×12.5×12.5 mm") == 2


@pytest.mark.parametrize(
    ("relative_path", "expected_mesh_names"),
    [
        ("fsLR/hemi-R_bold.func.gii", ["infl_right"]),
        ("hemi-R/hemi-L_bold.func.gii", ["infl_left"]),
        ("fsaverage5/hemi-L_space-fsLR_bold.func.gii", []),
    ],
)
def test_standard_mesh_ignores_directory_names(tmp_path, relative_path, expected_mesh_names):
    image = gifti.GiftiImage(darrays=[gifti.GiftiDataArray(np.zeros(masks.FSAVERAGE5_VERTEX_COUNT, "f4"))])
    image_reader = reader.read_header(save_image(image, tmp_path / relative_path))
    expected_paths = [Path(fetch_surf_fsaverage("fsaverage5")[name]) for name in expected_mesh_names]
    assert masks.find_standard_mesh(image_reader) == expected_paths
