"""Tests of the options that select the method and what it removes: artefact classes, the trend and edited weights."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import correlate_columns, detrend_series, get_data, make_image, run_cli, save_image, write_events
from scipy import ndimage

import fmri_tcca
from fmri_tcca.method import haemodynamics
from fmri_tcca.method.classification.rules import RULES


@pytest.fixture(scope="module")
def artefact_simulation():
    artefacts = ["ghost", "stripes", "coil", "hum", "pulse", "sway"]
    return fmri_tcca.simulate(seed=5, shape=(32, 38, 28), volumes=120, scalp=True, artefacts=artefacts)


@pytest.fixture(scope="module")
def results_by_method(artefact_simulation):
    return {method: fmri_tcca.denoise(artefact_simulation.bold, method=method) for method in ("temporal", "spatial")}


@pytest.fixture
def linear_drift(small_simulation):
    """A 4D ramp from -30 to 30 in each brain voxel of `small_simulation`."""
    brain_mask = get_data(small_simulation.mask) > 0
    return np.linspace(-30, 30, 72, dtype="f4") * brain_mask[..., None]


def is_rule_satisfied(rule, metrics):
    """Return whether `metrics` exceed the lower thresholds of the primary criterion and of one supporting group."""
    return any(
        all(metrics[criterion.metric.column] > criterion.ramp[0] for criterion in (rule.primary_criterion, *group))
        for group in rule.supporting_criteria or [()]
    )


def measure_neighbour_crosstalk(result, brain_mask):
    """Return the largest normalised product of one signal map with the Laplacian of another.

    It is 0 for spatial canonical variates, which are uncorrelated with each other and with each other's neighbours.
    """
    kernel = ndimage.generate_binary_structure(3, 1) / 6
    kernel[1, 1, 1] = 0
    is_signal = np.array(result.metrics["reason"]) == "bold-like"
    map_volumes = get_data(result.components)[..., is_signal]
    maps = map_volumes[brain_mask]
    neighbour_means = ndimage.convolve(map_volumes, kernel[..., None])[brain_mask]
    norms = np.linalg.norm(maps, axis=0)
    products = maps.T @ (neighbour_means - maps) / np.outer(norms, norms)
    return abs(np.triu(products, 1)).max()


def update_metrics_table(row_index, **cells):
    """Set `cells` in one row of out_metrics.tsv, and reverse the rows, as sorting in a spreadsheet would."""
    table = pd.read_csv("out_metrics.tsv", sep="\t", dtype={"weight": float})
    table.loc[row_index, list(cells)] = list(cells.values())
    table[::-1].to_csv("out_metrics.tsv", sep="\t", index=False)


@pytest.mark.parametrize("method", ["temporal", "spatial"])
def test_reported_metrics_satisfy_reported_reason(results_by_method, method):
    noise_table = pd.DataFrame(results_by_method[method].metrics).query("label == 'noise' and reason != 'spike'")
    assert {"ghost", "stripes", "motion", "fast"} <= set(noise_table["reason"])
    for _, metrics in noise_table.iterrows():
        rules = [rule for rule in RULES if rule.artefact_class == metrics["reason"]]
        assert any(is_rule_satisfied(rule, metrics) for rule in rules)


def test_spatial_method_unmixes_by_smoothness(artefact_simulation, results_by_method):
    """It unmixes and ranks the components by smoothness, and removes similar noise with a distinct result."""
    temporal_result = results_by_method["temporal"]
    spatial_result = results_by_method["spatial"]
    table = pd.DataFrame(spatial_result.metrics)
    assert table["smoothness"].dropna().is_monotonic_decreasing
    assert not table["autocorrelation"].is_monotonic_decreasing

    brain_mask = get_data(artefact_simulation.mask) > 0
    temporal_crosstalk = measure_neighbour_crosstalk(temporal_result, brain_mask)
    assert measure_neighbour_crosstalk(spatial_result, brain_mask) < 0.6 * temporal_crosstalk

    temporal_series = get_data(temporal_result.cleaned)[brain_mask]
    spatial_series = get_data(spatial_result.cleaned)[brain_mask]
    removed_series = get_data(artefact_simulation.bold)[brain_mask] - temporal_series
    assert 0.02 < (temporal_series - spatial_series).std() / removed_series.std() < 0.3


@pytest.mark.parametrize("keep_kinds", ["stripes", "ghost,spike"])
def test_keep_kinds_equals_keeping_components(artefact_simulation, results_by_method, keep_kinds):
    default_result = results_by_method["temporal"]
    keep_result = fmri_tcca.denoise(artefact_simulation.bold, keep_kinds=keep_kinds)
    reasons = default_result.metrics["reason"]
    component_numbers = [number for number, reason in enumerate(reasons, 1) if reason in keep_kinds.split(",")]
    reclassified_numbers = set(default_result.sidecar["NoiseComponents"]) - set(keep_result.sidecar["NoiseComponents"])
    assert component_numbers
    assert reclassified_numbers == set(component_numbers)

    expected = get_data(keep_result.cleaned)
    assert abs(expected - get_data(default_result.cleaned)).max() > 5
    for stored_result, edits in (
        (default_result, {"keep": component_numbers, "keep_kinds": ["local"] if keep_kinds == "stripes" else []}),
        (default_result, {"keep_kinds": keep_kinds}),
        (keep_result, {}),
    ):
        applied_result = fmri_tcca.apply(artefact_simulation.bold, stored_result, **edits)
        np.testing.assert_allclose(get_data(applied_result.cleaned), expected, atol=0.05)


def test_commands_apply_and_validate_keep_kinds(bold_path):
    run_cli("denoise", bold_path, "default.nii.gz")
    run_cli("apply", bold_path, "default", "applied.nii.gz", "--keep-kind", "spike")
    run_cli("batch", bold_path, "--out-dir", "batch", "--keep-kinds", "spike,pulse", "--keep-trend")
    for prefix, expected_weight in (("default", 1), ("applied", 0), ("batch/in_desc-tcca_bold", 0)):
        spike_table = pd.read_csv(f"{prefix}_metrics.tsv", sep="\t").query("automatic_reason == 'spike'")
        assert set(spike_table["weight"]) == {expected_weight}

    for arguments in (("denoise", bold_path), ("apply", bold_path, "default")):
        output = run_cli(*arguments, "x.nii.gz", "--keep-kinds", "heart", status=3)
        assert "--keep-kinds must be among spike, motion" in output
        assert "got 'heart'" in output


@pytest.mark.parametrize(
    "options",
    [{}, {"dummy_scans": 3}, {"low_pass": 0.2}, {"confounds": np.random.default_rng(0).standard_normal((150, 2))}],
    ids=["default", "dummy_scans", "low_pass", "confounds"],
)
def test_events_protect_long_block_from_detrending(large_simulation, tmp_path, options):
    amplitude = 20
    block_response = haemodynamics.convolve_stimulus(haemodynamics.build_time_grid(150, 2) > 120, 150, 2)
    coordinates = np.moveaxis(np.indices((32, 38, 28)), 0, -1)
    squared_distances = ((coordinates - [22, 12, 16]) ** 2).sum(-1)
    pattern = get_data(large_simulation.mask) * np.exp(-squared_distances / 30)
    activation = (amplitude * pattern[..., None] * block_response).astype("f4")
    injected_image = make_image(large_simulation.bold, get_data(large_simulation.bold) + activation)

    def measure_retention(**extra_options):
        baseline = get_data(fmri_tcca.denoise(large_simulation.bold, **options, **extra_options).cleaned)
        cleaned = get_data(fmri_tcca.denoise(injected_image, **options, **extra_options).cleaned)
        time_course = np.tensordot(pattern, cleaned - baseline, 3)
        slope = np.polyfit(block_response, time_course, 1)[0]
        return slope / (amplitude * (pattern**2).sum())

    events_path = write_events(tmp_path / "events.tsv", [(120, 180, "drug")])
    assert measure_retention(events=events_path, keep_trend=False) == pytest.approx(1, abs=0.08)
    if not options:
        assert measure_retention() > 0.92
        assert measure_retention(keep_trend=False) < 0.4


@pytest.mark.parametrize("events", [[(20, 20, "a"), (80, 20, "a")], [(-40, 400, "whole run")]])
def test_detrending_removes_drift_with_events(small_simulation, linear_drift, events):
    def denoise_data(data):
        image = make_image(small_simulation.bold, data)
        return get_data(fmri_tcca.denoise(image, events=events, keep_trend=False).cleaned)

    data = get_data(small_simulation.bold)
    retained_drift = denoise_data(data + linear_drift) - denoise_data(data)
    assert retained_drift.std() < 0.1 * linear_drift.std()


@pytest.mark.parametrize(
    ("flags", "expected_fraction"), [([], 1), (["--keep-trend"], 1), (["--detrend"], 0), (["--high-pass", 128], 0)]
)
def test_trend_flags_set_retained_drift(small_simulation, bold_path, linear_drift, flags, expected_fraction):
    drifting_image = make_image(small_simulation.bold, get_data(small_simulation.bold) + linear_drift)
    save_image(drifting_image, Path("drifting.nii"))
    run_cli("denoise", bold_path, "baseline.nii", *flags)
    run_cli("denoise", "drifting.nii", "out.nii", *flags)
    run_cli("apply", "drifting.nii", "out", "applied.nii")
    for filename in ("out.nii", "applied.nii"):
        retained_drift = get_data(Path(filename)) - get_data(Path("baseline.nii"))
        assert (retained_drift - expected_fraction * linear_drift).std() < 0.02 * linear_drift.std()


def test_keeping_all_components_returns_input(bold_path):
    assert "trend" not in run_cli("denoise", bold_path, "out.nii.gz")
    component_numbers = pd.read_csv("out_metrics.tsv", sep="\t")["component"]
    result = fmri_tcca.apply(bold_path, "out", keep=component_numbers, keep_kinds=["local"])
    np.testing.assert_allclose(get_data(result.cleaned), get_data(bold_path), atol=2e-3)


def test_edited_weight_scales_removal(bold_path):
    """Local noise is retained, because its estimate depends on which components are kept."""
    original_result = fmri_tcca.denoise(bold_path, "out.nii.gz", keep_kinds=["local"])
    has_strength = np.isfinite(original_result.metrics["strength"])  # Spike components have none.
    component_index = np.argmax(np.array(original_result.metrics["variance_share"]) * has_strength)
    retained_data = get_data(fmri_tcca.apply(bold_path, "out", keep=[component_index + 1]).cleaned)
    removed_data = get_data(fmri_tcca.apply(bold_path, "out", noise=[component_index + 1]).cleaned)

    update_metrics_table(component_index, weight=0.4)
    result = fmri_tcca.apply(bold_path, "out")
    assert result.metrics["weight"][component_index] == 0.4
    assert result.metrics["label"][component_index] == "noise"
    assert result.metrics["reason"][component_index] == "set by hand"

    time_course = original_result.mixing[:, component_index]
    partial_map = detrend_series(retained_data - get_data(result.cleaned)) @ time_course
    full_map = detrend_series(retained_data - removed_data) @ time_course
    assert (partial_map * full_map).sum() / (full_map**2).sum() == pytest.approx(0.4, abs=0.1)
    assert correlate_columns(partial_map.ravel(), full_map.ravel()).item() > 0.9


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        ({"weight": 40}, "weight must be a fraction from 0 to 1"),
        ({"weight": 0.5, "label": "signal"}, "the label and the weight disagree"),
    ],
)
def test_invalid_edited_weight_rejected(bold_path, cells, expected_message):
    noise_index = fmri_tcca.denoise(bold_path, "out.nii.gz").metrics["weight"].index(1)
    update_metrics_table(noise_index, **cells)
    assert expected_message in run_cli("apply", bold_path, "out", "applied.nii.gz", status=3)
    assert not Path("applied.nii.gz").exists()
