"""Whether an atlas is in the space of a run."""

import nibabel as nib
import numpy as np
import pytest

from fmri_tcca.io.images import atlas_matching
from fmri_tcca.io.images.reader import read_header

MNI_RUN = "sub-1_task-rest_space-MNI152NLin2009cAsym_res-2_desc-preproc_bold.nii"
T1W_RUN = "sub-1_task-rest_space-T1w_desc-preproc_bold.nii"
NATIVE_RUN = "sub-1_task-rest_desc-preproc_bold.nii"


def make_reader(name, voxel_mm, sform_code):
    image = nib.Nifti1Image(np.zeros((4, 4, 4), np.int16), None)
    image.set_sform(np.diag([voxel_mm] * 3 + [1]), sform_code)
    image.set_filename(name)
    return read_header(image)


@pytest.mark.parametrize(
    ("atlas_name", "atlas_code", "run_name", "run_code", "is_same_grid", "is_match"),
    [
        ("tpl-MNI152NLin2009cAsym_atlas-A_dseg.nii", 1, MNI_RUN, 1, False, True),
        ("tpl-MNI152NLin6Asym_atlas-A_dseg.nii", 4, MNI_RUN, 4, True, False),
        ("Schaefer_FSLMNI152_2mm.nii", 2, MNI_RUN, 4, False, True),
        ("Schaefer_FSLMNI152_2mm.nii", 2, T1W_RUN, 2, False, False),
        ("atlas.nii", 2, MNI_RUN, 4, False, True),
        ("atlas.nii", 2, T1W_RUN, 2, False, False),
        ("atlas.nii", 4, T1W_RUN, 2, True, True),
        ("atlas.nii", 4, "bold.nii", 1, False, False),
        ("atlas.nii", 1, "bold.nii", 1, False, True),
        ("sub-1_desc-aseg_dseg.nii", 1, T1W_RUN, 1, False, True),
        ("sub-1_desc-aseg_dseg.nii", 1, "bold.nii", 1, False, True),
        ("sub-1_desc-aseg_dseg.nii", 1, NATIVE_RUN, 1, False, False),
        ("sub-1_desc-aseg_dseg.nii", 1, "bold.nii", 4, False, False),
    ],
)
def test_volume_spaces(atlas_name, atlas_code, run_name, run_code, is_same_grid, is_match):
    atlas = make_reader(atlas_name, 2 if is_same_grid else 1, atlas_code)
    assert (atlas_matching.find_mismatch(atlas, make_reader(run_name, 2, run_code)) is None) == is_match


@pytest.mark.parametrize(
    ("atlas_name", "is_match"),
    [
        ("lh.aparc.label.gii", True),
        ("tpl-fsaverage_hemi-L_den-10k_dseg.label.gii", True),
        ("atlas.R.10k.label.gii", False),
        ("tpl-fsLR_hemi-L_dseg.label.gii", False),
        ("atlas.dlabel.nii", False),
        ("atlas.nii.gz", False),
    ],
)
def test_surface_names(atlas_name, is_match):
    run_name = "sub-1_task-rest_hemi-L_space-fsaverage5_bold.func.gii"
    assert atlas_matching.is_name_compatible(atlas_name, run_name) == is_match
