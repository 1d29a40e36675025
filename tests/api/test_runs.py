"""Accepted argument types and returned results of the Python functions that process one run."""

import pickle
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_image, make_motion_columns, write_events, write_table

import fmri_tcca


def test_denoise_accepts_in_memory_tables(small_simulation, bold_path):
    motion = small_simulation.motion
    events = small_simulation.events
    motion_frame = pd.DataFrame(make_motion_columns(motion))
    fsl_motion = np.roll(motion, 3, axis=1)  # FSL lists the rotations first.
    confounds_path = write_table(Path("confounds.tsv"), make_motion_columns(motion))
    events_path = write_events(Path("events.tsv"), events)
    events_frame = pd.read_csv(events_path, sep="\t")
    events_array = np.array([(onset_s, duration_s) for onset_s, duration_s, _ in events])

    expected = fmri_tcca.denoise(bold_path, confounds=confounds_path, confound_columns="*", events=events_path)
    for table_arguments in (
        {"confounds": motion_frame, "confound_columns": ["trans_*", "rot_*"], "events": events_frame},
        {"confounds": motion, "motion": motion, "events": events},
        {"confounds": motion, "motion": motion_frame, "events": events_array},
        {"confounds": motion, "motion": fsl_motion, "motion_format": "fsl", "events": events_path},
    ):
        result = fmri_tcca.denoise(bold_path, **table_arguments)
        assert result.sidecar["Regressors"] == expected.sidecar["Regressors"]
        np.testing.assert_array_equal(get_data(result.cleaned), get_data(expected.cleaned))
    with pytest.raises(fmri_tcca.InputError, match="`motion` has 71 rows"):
        fmri_tcca.denoise(bold_path, motion=motion[1:])


def test_framewise_displacement_uses_power_definition(small_simulation):
    """A translation and a rotation, each of 0.71 mm on a 50 mm sphere, are averaged over 71 differences."""
    motion = np.zeros((72, 6))
    motion[10:, 0] = 0.71
    motion[20:, 5] = 0.0142
    result = fmri_tcca.denoise(small_simulation.bold, motion=motion)
    assert result.sidecar["MeanFramewiseDisplacement"] == 0.02


def test_denoise_coerces_unambiguous_arguments(small_simulation, bold_path):
    expected = fmri_tcca.denoise(bold_path, tr=2, dummy_scans=2, mask=small_simulation.mask, components=9)
    volumes = np.moveaxis(get_data(small_simulation.bold), 3, 0)
    volume_images = [nib.Nifti1Image(volume, small_simulation.bold.affine) for volume in volumes]
    mask_array = get_data(small_simulation.mask) > 0
    for image in (bold_path, [bold_path], volume_images):
        result = fmri_tcca.denoise(image, tr="2", dummy_scans=2.0, mask=mask_array, components=np.int64(9), threads="1")
        np.testing.assert_array_equal(get_data(result.cleaned), get_data(expected.cleaned))
        assert result.sidecar["Settings"] == expected.sidecar["Settings"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tr": "2 s"}, "`tr` must be a number; got '2 s'"),
        ({"dummy_scans": 2.5}, "`dummy_scans` must be an integer"),
        ({"censor": [0.5]}, "`censor` must be a number"),
        ({"run_starts": ["a"]}, "`run_starts` must be an integer"),
        ({"mask": np.ones((16, 14, 12))}, "got .* shape 16×14×12"),
        ({"image": np.ones((14, 16, 12, 72))}, "Nifti1Image"),
        ({"image": ["in.nii.gz", "in.nii.gz"]}, "3D volumes of one run"),
        ({"out": 3}, "Expected a path.*got 3"),
    ],
)
def test_denoise_rejects_ambiguous_arguments(bold_path, arguments, message):
    with pytest.raises(fmri_tcca.InputError, match=message):
        fmri_tcca.denoise(**({"image": bold_path} | arguments))


def test_denoise_never_overwrites_input_volume(small_simulation, tmp_path):
    volume_paths = [tmp_path / f"{index}.nii" for index in range(72)]
    for path, volume_image in zip(volume_paths, nib.four_to_three(small_simulation.bold)):
        nib.save(volume_image, path)
    with pytest.raises(fmri_tcca.OutputError, match="the input"):
        fmri_tcca.denoise(volume_paths, volume_paths[5], tr=2, overwrite=True)


def test_apply_accepts_result_object(bold_path):
    result = fmri_tcca.denoise(bold_path, "out.nii.gz")
    result_from_memory = fmri_tcca.apply(bold_path, result, noise=[1])
    result_from_files = fmri_tcca.apply(bold_path, "out", noise=[1])
    np.testing.assert_array_equal(get_data(result_from_memory.cleaned), get_data(result_from_files.cleaned))
    chained_result = fmri_tcca.apply(bold_path, result_from_memory, noise=[2])
    assert chained_result.sidecar["NoiseComponents"][:2] == [1, 2]


@pytest.mark.parametrize("output_path", [None, "out.nii", "out.nii.gz"])
def test_result_picklable_after_files_overwritten(small_simulation, small_result, bold_path, output_path):
    result = fmri_tcca.denoise(bold_path, output_path)
    zero_image = make_image(small_simulation.bold, np.zeros(small_simulation.bold.shape, np.float32))
    for path in Path().glob("*.nii*"):
        nib.save(zero_image, path)

    unpickled_result = pickle.loads(pickle.dumps(result))
    for actual in (unpickled_result, result):
        np.testing.assert_array_equal(get_data(actual.cleaned), get_data(small_result.cleaned))
        np.testing.assert_array_equal(get_data(actual.components), get_data(small_result.components))
        assert actual.cleaned.header.get_zooms()[3] == 2
        assert "components as noise" in actual._repr_html_()
    noise_count = len(result.sidecar["NoiseComponents"])
    assert f"denoise on in.nii.gz: {noise_count} of" in repr(result)


def test_apply_labels_must_be_path(small_simulation, small_result):
    with pytest.raises(fmri_tcca.InputError, match="`labels` must be a path; got list"):
        fmri_tcca.apply(small_simulation.bold, small_result, labels=[1, 2])
