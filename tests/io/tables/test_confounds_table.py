"""Compatibility of the output confounds table with nilearn."""

import json
from pathlib import Path

import numpy as np
from helpers import make_motion_columns, write_json, write_table
from nilearn.interfaces.fmriprep import load_confounds

import fmri_tcca


def test_nilearn_loads_converted_column_names(small_simulation, bold_path):
    output_names = {  # by input name
        "WhiteMatter": "white_matter",
        "CSF": "csf",
        "aCompCor00": "a_comp_cor_00",
        "Heart Rate": "heart_rate",
        "Resp": "resp_",
        "resp": "resp",
        "etCO2": "et_co2",
        "etCO2_power2": "et_co2_power2",
    }
    values = np.random.default_rng(0).random((len(output_names), 72))
    columns = make_motion_columns(small_simulation.motion) | dict(zip(output_names, values))
    write_table(Path("confounds.tsv"), columns)
    write_json(Path("confounds.json"), aCompCor00={"Mask": "combined"})
    output_name = "sub-01_desc-preproc_bold.nii.gz"
    result = fmri_tcca.denoise(bold_path, output_name, confounds="confounds.tsv")

    assert set(output_names.values()) <= set(result.confounds)
    np.testing.assert_allclose(result.confounds["et_co2_power2"], result.confounds["et_co2"] ** 2)
    descriptions = json.loads(result.files["descriptions"].read_text())
    assert descriptions["a_comp_cor_00"]["Mask"] == "combined"

    result.files["confounds"].rename("sub-01_desc-confounds_timeseries.tsv")
    nilearn_confounds, _ = load_confounds(output_name, ("wm_csf",), demean=False)
    tissue_columns = ["csf", "white_matter"]
    np.testing.assert_allclose(nilearn_confounds[tissue_columns], result.confounds[tissue_columns], rtol=1e-6)
