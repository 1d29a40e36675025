"""Tests that the output confounds table describes the cleaned image, by fMRIPrep's conventions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_data, make_image
from nilearn.interfaces.fmriprep import load_confounds
from nipype.algorithms.confounds import _cosine_drift
from statsmodels.regression import yule_walker

import fmri_tcca

VOLUME_COUNT = 120
VOLUME_INDICES = np.arange(VOLUME_COUNT)
OUTPUT_STEM = "sub-01_desc-preproc_bold"


@pytest.fixture(scope="module")
def simulation():
    return fmri_tcca.simulate(seed=43, shape=(20, 24, 18), volumes=VOLUME_COUNT)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_confounds(simulation, data=None, **options):
    """Denoise the brain voxels of `simulation`, or of `data` on its grid, and return the written confounds table."""
    if data is None:
        data = get_data(simulation.bold)
    mask = get_data(simulation.mask) > 0
    masked_image = make_image(simulation.bold, data * mask[..., None])
    result = fmri_tcca.denoise(masked_image, f"{OUTPUT_STEM}.nii.gz", mask=simulation.mask, overwrite=True, **options)
    return pd.read_csv(result.files["confounds"], sep="\t")


def compute_reference_dvars(series):
    """Return DVARS and standardised DVARS as defined by Nipype's `compute_dvars`, which itself requires nitime."""
    series = 1000 * series / np.median(series)
    upper_quartile, lower_quartile = np.percentile(series, [75, 25], axis=1, method="lower")
    robust_std = (upper_quartile - lower_quartile) / 1.349
    autocorrelations = np.array([yule_walker(row, 1, "mle", result_object=False)[0][0] for row in series])
    difference_std = robust_std * np.sqrt(2 * (1 - autocorrelations))
    dvars = np.sqrt(np.mean(np.diff(series) ** 2, axis=0))
    return dvars, dvars / np.mean(difference_std)


def make_indicator(volume_index):
    """Return a column that is 1 at `volume_index` and 0 elsewhere."""
    return np.isin(VOLUME_INDICES, volume_index).astype(int)


def test_confounds_reflect_corrupt_volumes(simulation):
    data = get_data(simulation.bold)
    data[..., :2] *= 1.2  # dummy volumes
    data[..., 90] *= 0.3  # an outlier volume
    data[:, :, 9, 40:50] = 0  # a slice that is missing from ten volumes
    table = compute_confounds(simulation, data)

    cleaned_series = get_data(Path(f"{OUTPUT_STEM}.nii.gz"))[get_data(simulation.mask) > 0].astype(float)
    expected_dvars, expected_std_dvars = compute_reference_dvars(cleaned_series)
    np.testing.assert_allclose(table["global_signal"], cleaned_series.mean(0), rtol=0.02)
    np.testing.assert_allclose(table["dvars"][1:], expected_dvars, rtol=0.05)
    np.testing.assert_allclose(table["std_dvars"][1:], expected_std_dvars, rtol=0.05)
    assert np.flatnonzero(table["keep"] == 0).tolist() == [0, 1, 90]

    for extension in ("tsv", "json"):
        Path(f"{OUTPUT_STEM}_confounds.{extension}").rename(f"sub-01_desc-confounds_timeseries.{extension}")
    _, retained_volumes = load_confounds(f"{OUTPUT_STEM}.nii.gz", ("high_pass", "scrub"), scrub=0)
    assert 90 not in retained_volumes
    assert len(retained_volumes) > 110


def test_derived_columns_match_fmriprep(simulation):
    # The input's expansions are wrong, so they must be recomputed.
    input_confounds = pd.DataFrame(
        {"csf": simulation.network_courses[:, 1], "csf_derivative1": VOLUME_INDICES, "csf_power2": VOLUME_INDICES}
    )
    table = compute_confounds(simulation, dummy_scans=3, motion=simulation.motion, confounds=input_confounds)

    steady_state_cosines = _cosine_drift(128, 2.0 * VOLUME_INDICES[:-3])[:, :-1]
    expected_cosines = np.pad(steady_state_cosines, ((3, 0), (0, 0)))
    np.testing.assert_allclose(table.filter(like="cosine"), expected_cosines, atol=1e-7)

    expected_displacement = abs(np.diff(simulation.motion, axis=0)) @ np.repeat([1, 50], 3)
    np.testing.assert_allclose(table["framewise_displacement"], np.r_[np.nan, expected_displacement], rtol=1e-6)

    for name in ("global_signal", "trans_x", "rot_z", "csf"):
        np.testing.assert_allclose(table[f"{name}_derivative1"], table[name].diff(), atol=1e-4 * table[name].std())
        np.testing.assert_allclose(table[f"{name}_power2"], table[name] ** 2, rtol=1e-6)


@pytest.mark.parametrize("motion_names", ["X Y Z RotX RotY RotZ", "Trans-X Trans-Y Trans-Z rot-x rot-y rot-z"])
def test_input_columns_merge_without_duplicates(simulation, motion_names):
    """Aliases of computed columns are dropped, and indicator columns are retained."""
    input_columns = dict(zip(motion_names.split(), simulation.motion.T)) | {
        "FramewiseDisplacement": VOLUME_INDICES,
        "stdDVARS": VOLUME_INDICES,
        "motion_outlier00": make_indicator(50),
        "motion_outlier01": make_indicator(20),
        "cough": make_indicator(7),
    }
    data = get_data(simulation.bold)
    data[..., [20, 30]] = 0
    table = compute_confounds(simulation, data, confounds=pd.DataFrame(input_columns))
    motion_only_table = compute_confounds(simulation, data, motion=simulation.motion)

    assert set(table) - set(motion_only_table) == {"cough", "motion_outlier02"}
    assert table.filter(like="motion_outlier").to_numpy().argmax(0).tolist() == [20, 30, 50]
    assert np.flatnonzero(table["keep"] == 0).tolist() == [20, 30]
    assert np.flatnonzero(table["cough"]).tolist() == [7]


def test_concatenated_runs_have_independent_confounds(simulation):
    run_start = 70
    data = get_data(simulation.bold)
    data[..., run_start:] *= 1.5
    motion = simulation.motion + 3.0 * (run_start <= VOLUME_INDICES)[:, None]
    table = compute_confounds(simulation, data, motion=motion, run_starts=[run_start], censor=2)
    single_run_table = compute_confounds(simulation, data[..., run_start:], motion=motion[run_start:], censor=2)

    for name in ("dvars", "std_dvars", "framewise_displacement", "global_signal_derivative1", "trans_x_derivative1"):
        expected = single_run_table[name]
        np.testing.assert_allclose(table[name][run_start:], expected.fillna(0), rtol=0.03, atol=0.03 * expected.std())
    assert table["keep"][run_start] == 1
    for cosine in table.filter(like="cosine").to_numpy().T:
        spans_both_runs = cosine[:run_start].any() and cosine[run_start:].any()
        assert not spans_both_runs
