"""Tests that the stored weights and reasons follow from the stored metrics."""

import numpy as np
import pandas as pd
import pytest

import fmri_tcca
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.classification.component_metrics import METRIC_COLUMNS
from fmri_tcca.method.classification.rules import PROTECTIONS, RULES
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.report.explanation import explain_label

ECHO_TIMES_S = (0.014, 0.03, 0.046)


def make_metrics(criteria):
    """Return the metrics of one strong component that fully meets `criteria`. Every other metric is missing."""
    values = {"autocorrelation": 0.5, "strength": 10, "task_fit": 0}
    values |= {criterion.metric.column: criterion.ramp[1] for criterion in criteria}
    return {column: np.array([float(value)]) for column, value in values.items()}


@pytest.mark.parametrize(
    ("seed", "method", "echo_times_s"),
    [(0, "temporal", ()), (1, "spatial", ()), (2, "temporal", ECHO_TIMES_S), (3, "spatial", ECHO_TIMES_S)],
)
def test_stored_labels_follow_from_stored_metrics(seed, method, echo_times_s, tmp_path):
    simulation = fmri_tcca.simulate(
        seed=seed, shape=(20, 24, 18), volumes=90, scalp=True, artefacts=["pulse", "ghost"], echo_times=echo_times_s
    )
    echo_options = {"echoes": simulation.echoes, "echo_times": echo_times_s} if echo_times_s else {}
    result = fmri_tcca.denoise(
        simulation.bold, tmp_path / "out.nii", method=method, events=simulation.events, **echo_options
    )
    table = pd.read_csv(result.files["metrics"], sep="\t").query("reason != 'spike'")
    assert set(table["label"]) == {"noise", "signal"}

    metrics = {column: table[column].to_numpy(float) for column in METRIC_COLUMNS if column in table}
    classification = labelling.classify_components(metrics, TUNING)
    assert classification.weights.tolist() == table["weight"].tolist()
    assert classification.reasons == table["reason"].tolist()

    for index, (reason, weight) in enumerate(zip(table["reason"], table["weight"])):
        available_metrics = {column: values[index] for column, values in metrics.items() if np.isfinite(values[index])}
        explanation = explain_label(available_metrics, reason, weight, is_unmixed=True)
        assert "earlier version" not in explanation.sentence
        if weight:
            assert explanation.thresholds[0].column == classification.rules[index].primary_criterion.metric.column
        if weight and not classification.protections[index]:
            assert all(threshold.is_met for threshold in explanation.thresholds)
        if reason == "bold-like" and not classification.protections[index]:
            assert not all(threshold.is_met for threshold in explanation.thresholds)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_rule_requires_primary_and_supporting_criteria(rule):
    for supporting_criteria in rule.supporting_criteria or [()]:
        criteria = [rule.primary_criterion, *supporting_criteria]
        classification = labelling.classify_components(make_metrics(criteria), TUNING)
        assert classification.weights.tolist() == [1]
        assert classification.reasons == [rule.artefact_class]
        for omitted_criterion in criteria:
            metrics = make_metrics([criterion for criterion in criteria if criterion is not omitted_criterion])
            assert labelling.score_rule(rule, metrics).tolist() == [0]


@pytest.mark.parametrize("protection", PROTECTIONS, ids=lambda protection: protection.name)
def test_protection_overrides_rule(protection):
    rule = next(rule for rule in RULES if not rule.supporting_criteria)
    metrics = make_metrics([rule.primary_criterion, *protection.criteria])
    classification = labelling.classify_components(metrics, TUNING)
    assert classification.weights.tolist() == [0]
    assert classification.reasons[0] in labelling.SIGNAL_REASONS
    assert (classification.rules, classification.protections) == ([rule], [protection])
