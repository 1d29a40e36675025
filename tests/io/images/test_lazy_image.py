"""The header and the file format of output images."""

import nibabel as nib
import numpy as np
import pytest
from helpers import get_data, make_image, save_image

import fmri_tcca

COMMENT_EXTENSION_CODE = 6


def test_output_header_copied_from_run(small_simulation, tmp_path):
    """The mask has a different header, which must not reach any output."""
    bold = small_simulation.bold
    image = make_image(bold, get_data(bold), 2000, "msec")
    image.set_qform(bold.affine + np.eye(4, k=3), 1)
    image.set_sform(bold.affine, 4)
    image.header["cal_max"] = 900
    image.header["descrip"] = b"scanner"
    image.header.extensions += [nib.nifti1.Nifti1Extension(code, b"text") for code in ("afni", "comment")]
    input_path = save_image(image, tmp_path / "a.nii")
    result = fmri_tcca.denoise(input_path, tmp_path / "out.nii.gz", mask=small_simulation.mask)

    input_header = nib.load(input_path).header
    output_header = result.cleaned.header
    for field_name in set(input_header) - {"cal_max", "vox_offset"}:
        np.testing.assert_array_equal(output_header[field_name], input_header[field_name], field_name)
    assert output_header["cal_max"] == 0
    assert output_header.extensions.get_codes() == [COMMENT_EXTENSION_CODE]
    assert result.sidecar["RepetitionTime"] == 2
    for file_type in ("components", "mask"):
        path = result.files[file_type]
        assert nib.load(path).header["sform_code"] == 4
        np.testing.assert_array_equal(get_data(path), get_data(getattr(result, file_type)))


def test_tr_override_updates_header_times(small_simulation):
    image = make_image(small_simulation.bold, get_data(small_simulation.bold), 3000, "msec")
    image.header.set_dim_info(slice=2)
    image.header["slice_duration"] = 250
    image.header["toffset"] = 500
    header = fmri_tcca.denoise(image, tr=1.5).cleaned.header
    assert header["pixdim"][4] == pytest.approx(1.5)
    assert header["slice_duration"] == pytest.approx(0.125)
    assert header["toffset"] == pytest.approx(0.5)


def test_freesurfer_surface_written_as_mgz(small_simulation, tmp_path):
    series = get_data(small_simulation.bold)[get_data(small_simulation.mask) > 0]
    image = nib.MGHImage(series[:, None, None], np.eye(4))
    image.header["tr"] = 2000
    result = fmri_tcca.denoise(save_image(image, tmp_path / "lh.mgz"), tmp_path / "out.mgz")
    output_image = nib.load(tmp_path / "out.mgz")
    assert isinstance(output_image, nib.MGHImage)
    assert output_image.header["tr"] == 2000
    np.testing.assert_array_equal(get_data(output_image), get_data(fmri_tcca.denoise(image).cleaned))
    np.testing.assert_array_equal(get_data(output_image), get_data(result.cleaned))
