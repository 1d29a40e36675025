"""Explanations of automatic labels: one sentence, and the metrics that decided the label with their thresholds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method import exploration
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.classification.component_metrics import METRIC_COLUMNS
from fmri_tcca.method.classification.definitions import ClassificationRule, Criterion
from fmri_tcca.method.classification.rules import ECHO_TIME_RULE, RULES
from fmri_tcca.method.tuning import TUNING
from fmri_tcca.report.glossary import FINDINGS, PROTECTION_FINDINGS, REASON_TITLES
from fmri_tcca.report.statements import join_phrases

type MetricValues = Mapping[str, float]  # by column; a metric that cannot be computed for the run is missing

ECHO_TIME_CRITERION = ECHO_TIME_RULE.primary_criterion


class Threshold(NamedTuple):
    """A metric that decided a label. The field names are keys in the report's embedded data."""

    column: str
    condition: str
    is_met: bool


class Explanation(NamedTuple):
    """The displayed explanation of a label."""

    sentence: str
    thresholds: Sequence[Threshold] = ()


def explain_spike(volume_index: int) -> Explanation:
    """Explain the component of the spike at `volume_index`, which counts from the start of the file."""
    return Explanation(
        f"Classified as noise (spike), because part of volume {volume_index} differs from the adjacent volumes far "
        "more than thermal noise or a BOLD response can explain."
    )


def explain_label(metrics: MetricValues, reason: str, weight: float, is_unmixed: bool) -> Explanation:
    """Explain the automatic `reason` and `weight` of a component with these `metrics`.

    `is_unmixed` is false for a result of `decompose`, which classifies by the high-frequency fraction alone.
    """
    if reason == labelling.MANUAL:
        return Explanation("Its label was set manually, so it does not depend on its metrics.")
    if not is_unmixed:
        return explain_signal_reason(reason) or explain_exploratory_label(reason)

    metric_arrays = {column: np.array([metrics.get(column, np.nan)]) for column in METRIC_COLUMNS}
    classification = labelling.classify_components(metric_arrays, TUNING)
    (rule,), (protection,) = classification.rules, classification.protections
    is_kept_class = weight == 0 and reason in labelling.NOISE_REASONS
    if classification.reasons != [reason] or not (is_kept_class or classification.weights[0] == weight):
        return Explanation(f"An earlier version of fmri-tcca labelled it as {REASON_TITLES[reason]}, by other rules.")
    if rule is None:
        return explain_signal_reason(reason) or explain_unmet_rules(metrics, metric_arrays)

    criteria = select_criteria(rule, metrics)
    findings = join_phrases([FINDINGS[criterion.metric.column] for criterion in criteria])
    thresholds = [describe_criterion(criterion, metrics, "removal") for criterion in criteria]
    if protection is None:
        return Explanation(f"Classified as noise ({REASON_TITLES[reason]}), because {findings}.", thresholds)
    thresholds += [describe_criterion(criterion, metrics, "protection") for criterion in protection.criteria]
    decision = "Only partly removed" if classification.weights[0] else "Retained"
    return Explanation(
        f"{decision} because {PROTECTION_FINDINGS[protection.name]}, although it resembles "
        f"{REASON_TITLES[rule.artefact_class]} in that {findings}.",
        thresholds,
    )


def explain_signal_reason(reason: str) -> Explanation | None:
    """Return the explanation of the reasons `task` and `weak`, or None for any other `reason`."""
    if reason == "task":
        threshold = Threshold("task_fit", f"Task-related above {TUNING.task_fit:g}", is_met=True)
        return Explanation("Retained as signal, because its time course follows the task.", [threshold])
    if reason == labelling.WEAK:
        return Explanation(
            "Retained, because it cannot be distinguished from thermal noise and may contain weak BOLD signal.",
            [Threshold("strength", "Near the noise floor below 1", is_met=True)],
        )
    return None


def explain_exploratory_label(reason: str) -> Explanation:
    """Explain the `reason` of a component of `decompose`, which is neither task-related nor weak."""
    is_noise = reason in labelling.NOISE_REASONS
    sentence = "Retained, because it is slow enough to be BOLD signal; decompose does not test for slow artefacts."
    if is_noise:
        sentence = f"Classified as noise, because {FINDINGS['fast_share']}."
    return Explanation(
        sentence, [Threshold("fast_share", f"Noise above {exploration.HIGH_FREQUENCY_THRESHOLD:g}", is_noise)]
    )


def explain_unmet_rules(metrics: MetricValues, metric_arrays: Mapping[str, Array]) -> Explanation:
    """Explain a component to which no rule gives a weight, by the rule that it is closest to meeting."""
    rule = max(RULES, key=lambda rule: score_proximity(select_criteria(rule, metrics), metrics))
    title = REASON_TITLES[rule.artefact_class]
    criteria = select_criteria(rule, metrics)
    sentence = f"Retained as signal, because it does not meet all criteria of any artefact class (closest: {title})."
    if rule.is_in_s0 and labelling.score_rule(rule, metric_arrays)[0] > TUNING.noise_scores[0]:
        sentence = f"Retained as signal, because its amplitude grows with echo time, although it resembles {title}."
        criteria.append(ECHO_TIME_CRITERION)
    return Explanation(sentence, [describe_criterion(criterion, metrics, "removal") for criterion in criteria])


def score_proximity(criteria: Sequence[Criterion], metrics: MetricValues) -> float:
    """Score the least satisfied of `criteria`: 0 at zero, 1 at its lower threshold, and 2 at its upper threshold."""
    scores = [
        np.interp(metrics.get(criterion.metric.column, 0), (0, *criterion.ramp), (0, 1, 2)) for criterion in criteria
    ]
    return float(min(scores))


def select_criteria(rule: ClassificationRule, metrics: MetricValues) -> list[Criterion]:
    """Return the primary criterion of `rule`, and the set of supporting criteria that `metrics` satisfy best."""
    supporting_criteria = max(
        rule.supporting_criteria, key=lambda criteria: score_proximity(criteria, metrics), default=()
    )
    return [rule.primary_criterion, *supporting_criteria]


def describe_criterion(criterion: Criterion, metrics: MetricValues, outcome: str) -> Threshold:
    """Return the values at which `criterion` gives its `outcome` in part and in full, and whether `metrics` meet it."""
    partial_value, full_value = np.interp(TUNING.noise_scores, (0, 1), criterion.ramp)
    value = metrics.get(criterion.metric.column, np.nan)
    direction = "Below" if criterion.is_upper_bound else "Above"
    return Threshold(
        criterion.metric.column,
        f"{direction} {partial_value:.3g} for {outcome}; {full_value:.3g} for full {outcome}",
        is_met=bool(value < partial_value if criterion.is_upper_bound else value > partial_value),
    )
