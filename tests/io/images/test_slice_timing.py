"""Slice times in RAS orientation."""

import nibabel as nib
import numpy as np
import pytest

from fmri_tcca.io.images.reader import read_header
from fmri_tcca.io.images.slice_timing import find_slice_timing

TIMES_S = [0, 1, 0.5]


def make_reader(name="bold.nii", shape=(4, 5, 3, 2), affine=None):
    image = nib.Nifti1Image(np.zeros(shape, np.float32), np.eye(4) if affine is None else affine)
    image.set_filename(name)
    return read_header(image)


@pytest.mark.parametrize(
    ("direction", "z_sign", "expected"), [("k", 1, TIMES_S), ("k-", 1, TIMES_S[::-1]), ("k-", -1, TIMES_S)]
)
def test_times_follow_ras_order(direction, z_sign, expected):
    metadata = {"SliceTiming": TIMES_S, "SliceEncodingDirection": direction}
    slice_timing = find_slice_timing(make_reader(affine=np.diag([1, 1, z_sign, 1])), metadata, 1.5)
    assert (slice_timing.axis, slice_timing.times_s.tolist()) == (2, expected)


def test_sagittal_slices_have_first_axis():
    reader = make_reader(affine=np.eye(4)[[2, 0, 1, 3]])
    assert find_slice_timing(reader, {"SliceTiming": TIMES_S}, 1.5).axis == 0


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("bold.nii", {}),
        ("bold.nii", {"SliceTiming": TIMES_S, "SliceTimingCorrected": True}),
        ("bold.nii", {"SliceTiming": [0, 1]}),
        ("bold.nii", {"SliceTiming": [0, 1000, 500]}),
        ("sub-1_space-T1w_bold.nii", {"SliceTiming": TIMES_S}),
    ],
)
def test_inapplicable_times_ignored(name, metadata):
    assert find_slice_timing(make_reader(name), metadata, 1.5) is None
