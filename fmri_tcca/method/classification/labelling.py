"""Decide the weight of each component, and the reason for its label, from its metrics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array, apply_ramp
from fmri_tcca.errors import InputError
from fmri_tcca.method.classification.definitions import ClassificationRule, Criterion, Protection
from fmri_tcca.method.classification.rules import ECHO_TIME_RULE, PROTECTIONS, RULES, S0_FRACTION
from fmri_tcca.method.tuning import Tuning

WEIGHT_DECIMALS = 3  # as in the metrics table
MAX_QUOTED_LENGTH = 40  # characters of an invalid value that an error message repeats

SPIKE = "spike"
LOCAL = "local"  # the noise that is estimated within slices, and is not among the components
WEAK = "weak"
NOT_UNMIXED = "not unmixed"
MANUAL = "set by hand"
NOISE_REASONS = tuple(dict.fromkeys([SPIKE, *(rule.artefact_class for rule in RULES)]))
SIGNAL_REASONS = ("task", "bold-like", WEAK, NOT_UNMIXED)
LOCAL_NOISE_CLASSES = frozenset({LOCAL, "pulse", "fast", "stripes"})  # Local noise may belong to any of these.
REASONS = (*NOISE_REASONS, *SIGNAL_REASONS, MANUAL)


@dataclass(frozen=True)
class Classification:
    """The decision for each component, with the rule and the protection that it follows from."""

    weights: Array  # (component_count,): the fraction that is subtracted
    reasons: list[str]  # items of `REASONS`
    rules: list[ClassificationRule | None]  # the rule with the highest score, or None if it gives no weight
    protections: list[Protection | None]  # the protection that reduces the rule's weight, if there is one


def classify_components(metrics: Mapping[str, Array], tuning: Tuning) -> Classification:
    """Decide each component's weight and reason from its `metrics` alone, each of shape (component_count,).

    A missing metric or a NaN meets no criterion. The pipeline and the report both call this function.
    """
    component_count = len(metrics["autocorrelation"])
    rules = list_enabled_rules(tuning)
    scores = np.array([score_rule(rule, metrics) for rule in rules])
    # With echoes, the echo-time rule replaces the rules for artefacts that do not depend on echo time.
    has_echoes = np.isfinite(metrics.get(S0_FRACTION.column, np.full(component_count, np.nan)))
    is_replaced = np.outer([rule.is_in_s0 for rule in rules], has_echoes)
    deciding_scores = np.where(is_replaced, 0, scores)
    protection_scores = np.array([score_criteria(protection.criteria, metrics) for protection in PROTECTIONS])
    rule_weights = apply_ramp(deciding_scores.max(0), tuning.noise_scores)
    max_weights = apply_ramp(1 - protection_scores.max(0), tuning.noise_scores)
    weights = np.minimum(rule_weights, max_weights).round(WEIGHT_DECIMALS)

    # The echo-time rule does not identify a cause, so it names only the components that no other rule does.
    is_echo_rule = np.array([[rule is ECHO_TIME_RULE] for rule in rules])
    naming_scores = np.where(is_echo_rule, np.minimum(scores, tuning.noise_scores[0]), scores)
    noise_reasons = [rules[index].artefact_class for index in naming_scores.argmax(0)]
    signal_reasons = assign_signal_reasons(metrics, "bold-like", tuning)
    return Classification(
        weights=weights,
        reasons=np.where(weights > 0, noise_reasons, signal_reasons).tolist(),
        rules=[rules[index] if weight else None for index, weight in zip(deciding_scores.argmax(0), rule_weights)],
        protections=[
            PROTECTIONS[index] if is_limited else None
            for index, is_limited in zip(protection_scores.argmax(0), max_weights < rule_weights)
        ],
    )


def list_enabled_rules(tuning: Tuning) -> list[ClassificationRule]:
    """Return the rules that `tuning` does not disable."""
    return [rule for rule in RULES if rule.name not in tuning.disabled_rules]


def score_criteria(criteria: Sequence[Criterion], metrics: Mapping[str, Array]) -> Array:
    """Return each component's lowest score among `criteria`, from 0 to 1; shape (component_count,)."""
    missing = np.full(len(metrics["autocorrelation"]), np.nan)
    scores = [apply_ramp(metrics.get(criterion.metric.column, missing), criterion.ramp) for criterion in criteria]
    return np.asarray(np.nan_to_num(scores).min(0))


def score_rule(rule: ClassificationRule, metrics: Mapping[str, Array]) -> Array:
    """Return each component's score for the primary criterion of `rule` with its best supporting criteria."""
    groups = rule.supporting_criteria or [()]
    return np.asarray(np.max([score_criteria([rule.primary_criterion, *group], metrics) for group in groups], axis=0))


def assign_signal_reasons(metrics: Mapping[str, Array], default_reason: str, tuning: Tuning) -> list[str]:
    """Return the reason that each component has if it is retained: `task`, `weak` or `default_reason`."""
    is_task_related = metrics["task_fit"] > tuning.task_fit
    is_weak = metrics["strength"] < 1
    return list(map(str, np.select([is_task_related, is_weak], ["task", WEAK], default_reason)))


def match_kept_classes(reasons: Sequence[str], keep_kinds: Sequence[str]) -> Array:
    """Return which components `keep_kinds` retains, given their `reasons`; shape (component_count,).

    An `echo` component is noise of an unidentified class, so it may belong to any class but `spike`.
    """
    unidentified = [ECHO_TIME_RULE.artefact_class] if set(keep_kinds) - {SPIKE, LOCAL} else []
    return np.isin(reasons, [*keep_kinds, *unidentified])


def is_local_noise_kept(keep_kinds: Iterable[str]) -> bool:
    """Return whether `keep_kinds` names a class to which the noise within slices may belong."""
    return not LOCAL_NOISE_CLASSES.isdisjoint(keep_kinds)


def validate_keep_kinds(names: Iterable[str]) -> None:
    """Raise `InputError` if one of `names` is not an artefact class."""
    class_names = [*NOISE_REASONS, LOCAL]
    for name in names:
        if name not in class_names:
            raise InputError(f"`keep_kinds` must be among {', '.join(class_names)}; got {name[:MAX_QUOTED_LENGTH]!r}.")
