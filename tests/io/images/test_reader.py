"""Reading of each supported image format, and rejection of invalid or corrupt images."""

import gzip
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import get_data, make_image, run_cli, save_image
from nibabel import orientations
from scipy.io import netcdf_file

import fmri_tcca

NIFTI_CONTAINERS = [
    (nib.Nifti1Image, "a.nii"),
    (nib.Nifti1Image, "a.nii.gz"),
    (nib.Nifti2Image, "a.nii.gz"),
    (nib.Nifti1Pair, "a.hdr"),
    (nib.Nifti2Pair, "a.img.gz"),
    (nib.Nifti1Image, "a.nii.bz2"),
]
SCALINGS = [(1, 0), (0.25, -8), (0.5, 0)]  # slope and intercept
GZIP_MEMBER_BYTES = 50_000


def write_patched_nifti(simulation, directory, **header_fields):
    """Write an uncompressed run, and then overwrite `header_fields` in the file, which nibabel would correct."""
    path = save_image(make_image(simulation.bold, get_data(simulation.bold)), directory / "a.nii")
    with path.open("r+b") as file:
        header = nib.Nifti1Header.from_fileobj(file, check=False)
        for name, value in header_fields.items():
            header[name] = value
        file.seek(0)
        file.write(header.binaryblock)
    return path


def format_afni_attribute(name, values):
    type_name = "float" if isinstance(values[0], float) else "integer"
    return f"type = {type_name}-attribute\nname = {name}\ncount = {len(values)}\n{' '.join(map(str, values))}"


def write_afni(simulation, directory, view="orig"):
    """Write the run as a HEAD file and a compressed BRIK file of scaled int16, and return the HEAD path."""
    dicom_affine = np.diag([-1, -1, 1, 1]) @ simulation.bold.affine
    attributes = {
        "DATASET_RANK": [3, 72],
        "DATASET_DIMENSIONS": [14, 16, 12],
        "BRICK_TYPES": [1] * 72,
        "BRICK_FLOAT_FACS": [0.5] * 72,
        "TAXIS_NUMS": [72, 0, 77001],
        "TAXIS_FLOATS": [0.0, 2000.0, 0.0, 0.0, 0.0],
        "DELTA": np.diag(dicom_affine)[:3].tolist(),
        "IJK_TO_DICOM_REAL": dicom_affine[:3].ravel().tolist(),
    }
    blocks = [format_afni_attribute(name, values) for name, values in attributes.items()]
    blocks.append("type = string-attribute\nname = BYTEORDER_STRING\ncount = 10\n'LSB_FIRST~")
    header_path = directory / f"a+{view}.HEAD"
    header_path.write_text("\n\n".join(blocks))
    stored_values = (2 * get_data(simulation.bold)).astype("<i2")
    header_path.with_suffix(".BRIK.gz").write_bytes(gzip.compress(stored_values.tobytes("F")))
    return header_path


def write_mgz(simulation, directory):
    image = nib.MGHImage(get_data(simulation.bold), simulation.bold.affine)
    image.header["tr"] = 2000
    return save_image(image, directory / "a.mgz")


def write_minc(simulation, directory):
    path = directory / "a.mnc"
    data = get_data(simulation.bold).T
    dimension_names = ("time", "zspace", "yspace", "xspace")
    steps = [2.0, *np.diag(simulation.bold.affine)[2::-1]]
    with netcdf_file(path, "w") as file:
        for name, size, step in zip(dimension_names, data.shape, steps):
            file.createDimension(name, size)
            axis = file.createVariable(name, "d", ())
            axis.spacing = b"regular__"
            axis.step = step
            axis.start = 0.0
        file.createVariable("image", "f", dimension_names)[:] = data
        for name in ("image-max", "image-min"):
            file.createVariable(name, "d", ())
    return path


def write_multimember_gzip(simulation, directory):
    content = simulation.bold.to_bytes()
    offsets = range(0, len(content), GZIP_MEMBER_BYTES)
    members = [gzip.compress(content[offset : offset + GZIP_MEMBER_BYTES]) for offset in offsets]
    path = directory / "a.nii.gz"
    path.write_bytes(b"".join(members))
    return path


def flip_bit(content, byte_offset, bit_index):
    modified = bytearray(content)
    modified[byte_offset] ^= 1 << bit_index
    return bytes(modified)


@pytest.mark.parametrize("seed", range(24))
def test_result_independent_of_nifti_storage(small_simulation, small_result, tmp_path, seed):
    """Each seed varies the container, scaling, orientation, byte order, dtype and singleton axes."""
    image_class, filename = NIFTI_CONTAINERS[seed % 6]
    slope, intercept = SCALINGS[seed // 6 % 3]
    rng = np.random.default_rng(seed)
    orientation = np.c_[rng.permutation(3), rng.choice([-1, 1], 3)]
    byte_order = rng.choice(["<", ">"])
    dtype = rng.choice(["i2", "u2", "i4", "f4", "f8"])
    reoriented = small_simulation.bold.as_reoriented(orientation)
    shapes = [reoriented.shape, (*reoriented.shape, 1), (*reoriented.shape[:3], 1, 72)]
    shape = shapes[rng.integers(3)]

    stored_values = ((get_data(reoriented) - intercept) / slope).astype(dtype).reshape(shape)
    image = image_class(stored_values, reoriented.affine, image_class.header_class(endianness=byte_order), dtype=dtype)
    image.header.set_slope_inter(slope, intercept)
    image.header["pixdim"][4] = 2
    cleaned = fmri_tcca.denoise(save_image(image, tmp_path / filename), tmp_path / "out.nii.gz").cleaned

    assert cleaned.shape == shape
    assert cleaned.get_data_dtype() == "<f4"
    expected = orientations.apply_orientation(get_data(small_result.cleaned), orientation)
    np.testing.assert_array_equal(get_data(cleaned).reshape(expected.shape), expected)
    np.testing.assert_allclose(cleaned.affine, reoriented.affine, atol=1e-4)


@pytest.mark.parametrize(
    "write_input",
    [
        write_afni,
        write_mgz,
        write_minc,
        write_multimember_gzip,
        pytest.param(partial(write_patched_nifti, scl_slope=0, scl_inter=7), id="zero_slope"),
        pytest.param(partial(write_patched_nifti, scl_slope=np.nan, scl_inter=7), id="nan_slope"),
    ],
)
def test_result_independent_of_file_format(small_simulation, small_result, tmp_path, write_input):
    cleaned = fmri_tcca.denoise(write_input(small_simulation, tmp_path), tmp_path / "out.nii").cleaned
    assert cleaned.header.get_zooms()[3] == 2
    assert cleaned.header.get_xyzt_units() == ("mm", "sec")
    np.testing.assert_array_equal(get_data(nib.as_closest_canonical(cleaned)), get_data(small_result.cleaned))


@pytest.mark.parametrize("write_input", [write_afni, write_mgz])
def test_converted_formats_retain_scanner_space(small_simulation, tmp_path, write_input):
    result = fmri_tcca.denoise(write_input(small_simulation, tmp_path), tmp_path / "out.nii")
    assert result.cleaned.header["sform_code"] == 1
    assert result.mask.header["sform_code"] == 1


def test_afni_tlrc_view_sets_talairach_space(small_simulation, tmp_path):
    path = write_afni(small_simulation, tmp_path, view="tlrc")
    assert fmri_tcca.denoise(path).cleaned.header["sform_code"] == 3


@pytest.mark.parametrize(
    ("data", "expected_cause"),
    [
        (np.ones((5, 5, 5), "f4"), "single 3D volume"),
        (np.ones((5, 5, 5, 30, 2), "f4"), "5×5×5×30×2"),
        (np.ones((5, 5, 5, 30), "c8"), "complex"),
        (np.ones((5, 5, 5, 30), [("R", "u1"), ("G", "u1"), ("B", "u1")]), "RGB"),
        (np.ones((5, 5, 5, 9), "f4"), "too few volumes"),
        (np.ones((5, 5, 5, 30), "f4"), "vary in time"),
        (np.full((5, 5, 5, 30), np.nan, "f4"), "vary in time"),
    ],
)
def test_invalid_time_series_is_rejected(small_simulation, bold_path, data, expected_cause):
    save_image(make_image(small_simulation.bold, data), bold_path)
    message = run_cli("denoise", bold_path, "out.nii", status=3)
    assert expected_cause in message
    assert bold_path.name in message
    assert list(Path().iterdir()) == [Path(bold_path.name)]


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_corrupt_gzip_is_rejected(bold_path, small_simulation, dtype):
    data = (1.2345 * get_data(small_simulation.bold)).astype(dtype)
    content = save_image(make_image(small_simulation.bold, data), bold_path).read_bytes()
    rng = np.random.default_rng(0)
    payload_offsets = rng.integers(10, len(content) - 10, 40)
    trailer_offsets = [len(content) - 6, len(content) - 2]  # in the CRC and in the uncompressed size
    bit_flips = [flip_bit(content, offset, rng.integers(8)) for offset in (*payload_offsets, *trailer_offsets)]
    truncations = [content[:-1], content[: len(content) // 2], content[:30], b""]
    for corrupt_content in (*bit_flips, *truncations, b"<html>"):
        bold_path.write_bytes(corrupt_content)
        assert bold_path.name in run_cli("denoise", bold_path, "out.nii", status=3)
    assert list(Path().iterdir()) == [Path(bold_path.name)]


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("dim", [[4, 14, 16, 12, 73, 1, 1, 1], [4, 3000, 3000, 3000, 3000, 1, 1, 1]])
def test_header_shape_exceeding_data_is_rejected(small_simulation, bold_path, dim, is_compressed):
    uncompressed_path = write_patched_nifti(small_simulation, Path(), dim=dim)
    bold_path.write_bytes(gzip.compress(uncompressed_path.read_bytes(), 1))
    input_path = bold_path if is_compressed else uncompressed_path
    assert "truncated" in run_cli("denoise", input_path, "out.nii", status=3)


def test_non_finite_affine_is_rejected(small_simulation, tmp_path):
    path = write_patched_nifti(small_simulation, tmp_path, srow_x=np.nan)
    assert "affine that is not finite" in run_cli("denoise", path, tmp_path / "out.nii", status=3)
