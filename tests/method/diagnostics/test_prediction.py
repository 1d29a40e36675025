"""Tests of the cross-validated prediction of a target by `regress`."""

import numpy as np
import pytest
from helpers import correlate_columns, get_data, write_events, write_table

import fmri_tcca
from fmri_tcca.method import drift


@pytest.mark.parametrize(
    ("method", "alpha"),
    [("ols", None), ("pcr", None), ("pls", None), ("continuum", "auto"), ("continuum", "per-component")],
)
def test_regress_recovers_task_and_network(large_simulation, tmp_path, method, alpha):
    events_path = write_events(tmp_path / "events.tsv", large_simulation.events)
    component_count = 20 if method == "pcr" else None
    result = fmri_tcca.regress(
        large_simulation.bold, events_path, tmp_path / "fit", method=method, alpha=alpha, components=component_count
    )
    expected_correlation = np.corrcoef(result.target, result.prediction)[0, 1]
    assert result.sidecar["HeldOutCorrelation"] == pytest.approx(expected_correlation, abs=1e-3)
    assert result.sidecar["HeldOutCorrelation"] > 0.75

    weight_map = get_data(result.map)
    brain_mask = get_data(large_simulation.mask) > 0
    network_correlations = correlate_columns(weight_map[brain_mask], large_simulation.network_maps)[0]
    assert network_correlations.argmax() == 0  # Network 0 responds to the task.

    # The weight map applied to the input reproduces the fitted values, apart from the trend.
    fitted_values = np.loadtxt(result.files["prediction"], skiprows=1)[:, 2]
    weighted_sum = np.tensordot(weight_map.astype(float), get_data(large_simulation.bold), 3)
    trend_basis = drift.build_trend_basis(150)
    detrended_sum = weighted_sum - trend_basis @ (trend_basis.T @ weighted_sum)
    np.testing.assert_allclose(detrended_sum, fitted_values, atol=0.01 * fitted_values.std())


@pytest.fixture
def table_path(tmp_path):
    """The path of a table with the columns "noise" and "ramp", and one row for each volume of `large_simulation`."""
    columns = {"noise": np.random.default_rng(0).standard_normal(150), "ramp": range(150)}
    return write_table(tmp_path / "targets.csv", columns, delimiter=",")


def test_regress_does_not_predict_noise(large_simulation, table_path):
    result = fmri_tcca.regress(large_simulation.bold, table_path, column="noise", method="continuum")
    assert result.sidecar["HeldOutRSquared"] < 0.05


def test_multi_column_target_requires_column(large_simulation, table_path):
    with pytest.raises(fmri_tcca.TccaError, match=r"several columns.*`column`"):
        fmri_tcca.regress(large_simulation.bold, table_path)
