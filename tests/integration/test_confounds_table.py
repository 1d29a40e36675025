"""Tests of finding and reading the input confounds tables of a run."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_image, make_motion_columns, run_cli, save_image, write_json, write_table

import fmri_tcca


@pytest.mark.parametrize(
    ("pattern", "expected_indices"),
    [("a_comp_cor_0[0-3]", [0, 1, 2, 3]), ("A_comp_cor_0[1,4]", [1, 4]), ("*0[!0-3]", [4, 5])],
)
def test_character_class_selects_columns(bold_path, pattern, expected_indices):
    values = np.random.default_rng(0).random((6, 72)).round(6)
    columns = {f"a_comp_cor_{index:02}": column for index, column in enumerate(values)}
    confounds_path = write_table(Path("confounds.tsv"), columns)
    result = fmri_tcca.denoise(bold_path, confounds=confounds_path, confound_columns=pattern)
    np.testing.assert_array_equal(result.sidecar["Regressors"]["confounds"], values[expected_indices].T)


@pytest.mark.parametrize("has_header", [True, False])
def test_compressed_table_header_is_optional(small_simulation, bold_path, has_header):
    """Without a header, the column names come from the table's sidecar."""
    columns = make_motion_columns(small_simulation.motion)
    content = write_table(Path("uncompressed.tsv"), columns).read_bytes()
    if not has_header:
        _, content = content.split(b"\n", 1)
    Path("confounds.tsv.gz").write_bytes(gzip.compress(content))
    write_json(Path("confounds.json"), Columns=list(columns))

    result = fmri_tcca.denoise(bold_path, confounds="confounds.tsv.gz")
    np.testing.assert_array_equal(result.sidecar["Regressors"]["motion"], small_simulation.motion)


def test_bids_reads_extra_confounds_directory(small_simulation, tmp_path, monkeypatch):
    """Only run 1 has an extra table, so run 2 fails."""
    monkeypatch.chdir(tmp_path)
    cardiac_signal = np.sin(0.7 * np.arange(72))
    image = make_image(small_simulation.bold, get_data(small_simulation.bold) + 20 * np.float32(cardiac_signal))
    prefixes = [f"sub-01/func/sub-01_task-rest_run-{number}" for number in (1, 2)]
    for prefix in prefixes:
        save_image(image, Path(f"in/{prefix}_space-T1w_bold.nii.gz"))
        write_table(Path(f"in/{prefix}_desc-confounds_timeseries.tsv"), make_motion_columns(small_simulation.motion))
    write_table(Path(f"physio/{prefixes[0]}_desc-physio_timeseries.tsv"), {"cardiac_sin": cardiac_signal})

    options = ("--extra-confounds", "physio", "--confound-columns", "cardiac_*,trans_x", "--jobs", 1)
    output = run_cli("bids", "in", "out", "participant", *options, status=1)
    assert "physio has no confounds table for sub-01_task-rest_run-2" in output

    cleaned_data = get_data(Path(f"out/{prefixes[0]}_space-T1w_desc-tcca_bold.nii.gz"))
    cleaned_series = cleaned_data[get_data(small_simulation.mask) > 0].astype(float)
    assert abs(cleaned_series @ (cardiac_signal - cardiac_signal.mean())).max() < 0.1
    output_confounds = pd.read_csv(f"out/{prefixes[0]}_desc-confounds_timeseries.tsv", sep="\t")
    assert {"cardiac_sin", "rot_z"} <= set(output_confounds)
