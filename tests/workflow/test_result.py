"""Tests of writing a result to files."""

from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import get_data, make_motion_columns

import fmri_tcca


def list_open_paths():
    return {file.path for file in psutil.Process().open_files()}


@pytest.mark.parametrize("file_name", ["a.nii", "a.nii.gz"])
def test_save_matches_direct_output(small_simulation, bold_path, file_name):
    """`save` writes the same files as `denoise` with an output path, and neither kind of result holds a file open."""
    options = {"confounds": pd.DataFrame(make_motion_columns(small_simulation.motion)), "thermal": True}
    initial_open_paths = list_open_paths()
    written_result = fmri_tcca.denoise(bold_path, f"direct/{file_name}", **options)
    memory_result = fmri_tcca.denoise(bold_path, **options)
    assert list_open_paths() == initial_open_paths
    expected_paths = written_result.files
    expected_confounds = pd.read_csv(expected_paths["confounds"], sep="\t")
    pd.testing.assert_frame_equal(memory_result.confounds, expected_confounds, check_dtype=False)

    for output_directory, result in (("from_files", written_result), ("from_memory", memory_result)):
        saved_paths = result.save(f"{output_directory}/{file_name}")
        assert saved_paths.keys() == expected_paths.keys()
        for file_type in saved_paths.keys() - {"sidecar"}:
            read_content = get_data if ".nii" in saved_paths[file_type].name else Path.read_bytes
            np.testing.assert_array_equal(read_content(saved_paths[file_type]), read_content(expected_paths[file_type]))
    applied_result = fmri_tcca.apply(bold_path, "from_memory/a")
    np.testing.assert_array_equal(get_data(applied_result.cleaned), get_data(written_result.cleaned))

    existing_path = f"from_memory/{file_name}"
    with pytest.raises(fmri_tcca.OutputError, match="exists"):
        memory_result.save(existing_path)
    with pytest.raises(fmri_tcca.OutputError, match="would replace the input"):
        memory_result.save(bold_path, overwrite=True)
    assert memory_result.save(existing_path, report=True, overwrite=True)["report"].exists()


def test_fslpy_reads_melodic_directory(bold_path):
    fixlabels = pytest.importorskip("fsl.data.fixlabels")
    melodicanalysis = pytest.importorskip("fsl.data.melodicanalysis")
    result = fmri_tcca.denoise(bold_path, "out.nii.gz", melodic="out.ica")
    component_count = result.mixing.shape[1]
    assert melodicanalysis.isMelodicDir("out.ica")
    assert melodicanalysis.getNumComponents("out.ica") == component_count
    assert get_data(Path(melodicanalysis.getMeanFile("out.ica"))).shape == (14, 16, 12)

    time_courses = melodicanalysis.getComponentTimeSeries("out.ica")
    np.testing.assert_allclose(time_courses, result.mixing * np.sqrt(72), rtol=1e-5)
    expected_spectra = abs(np.fft.fft(time_courses, axis=0)[1:37]) ** 2
    spectra = melodicanalysis.getComponentPowerSpectra("out.ica")
    np.testing.assert_allclose(spectra, expected_spectra, rtol=1e-3, atol=1e-4)

    _, labels, noise_numbers = fixlabels.loadLabelFile("out.ica/labels.txt", returnIndices=True)
    assert noise_numbers == result.sidecar["NoiseComponents"]
    assert labels.count(["Signal"]) == component_count - len(noise_numbers)
    applied_result = fmri_tcca.apply(bold_path, "out", labels="out.ica/labels.txt")
    np.testing.assert_array_equal(get_data(applied_result.cleaned), get_data(result.cleaned))
