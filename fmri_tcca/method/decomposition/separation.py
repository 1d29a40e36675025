"""Separate the subspace into artefact and signal directions, before there are components to label.

The computation uses whitened coordinates, in which the maps are orthonormal over the brain, so that a unit vector is
one component. Each classification rule gives a score matrix, and is assigned the eigenvectors with high scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method.classification import scoring
from fmri_tcca.method.classification.definitions import ClassificationRule
from fmri_tcca.method.classification.rules import ECHO_TIME_RULE
from fmri_tcca.method.classification.scoring import MetricForms
from fmri_tcca.method.decomposition import crosstalk
from fmri_tcca.method.tuning import Tuning


@dataclass(frozen=True)
class Separation:
    """Artefact and signal time courses that together span the subspace."""

    time_courses: Array  # (volume_count, component_count), artefacts first
    artefact_groups: list[Array]  # for each rule, the indices of the components that meet it in full
    network_indices: Array  # the other components that exceed thermal noise


def separate_artefacts(metric_forms: MetricForms, rules: Sequence[ClassificationRule], tuning: Tuning) -> Separation:
    """Assign directions of the subspace to `rules` greedily, and return the time courses.

    For each of `tuning.noise_scores`, from the highest, each rule in turn is assigned the remaining directions
    whose score reaches the threshold. The directions that no rule is assigned are signal.
    """
    remaining_directions = np.eye(len(metric_forms.power))
    noise_directions = remaining_directions[:, :0]
    artefact_groups: list[Array] = []
    is_from_s0: Array = np.empty(0, bool)
    for min_score, rule in product(reversed(tuning.noise_scores), order_rules(rules, metric_forms)):
        is_echo_rule = rule is ECHO_TIME_RULE
        scores, eigenvectors = np.linalg.eigh(scoring.compute_score_form(metric_forms, rule, remaining_directions))
        is_assigned = scores >= min_score
        directions = remaining_directions @ eigenvectors[:, is_assigned]
        if min_score == max(tuning.noise_scores):  # Any combination of these directions meets the rule.
            groups = split_by_class(metric_forms, directions, rules, tuning) if is_echo_rule else [directions]
            directions = np.hstack(groups)
            bounds = noise_directions.shape[1] + np.cumsum([0, *(group.shape[1] for group in groups)])
            artefact_groups += [np.arange(start, stop) for start, stop in pairwise(bounds) if stop > start]
        noise_directions = np.c_[noise_directions, directions]
        remaining_directions = remaining_directions @ eigenvectors[:, ~is_assigned]
        is_from_s0 = np.r_[is_from_s0, np.full(is_assigned.sum(), is_echo_rule)]

    # `remove_crosstalk` requires uncorrelated signal time courses. Those from S0 hold no BOLD signal to remove.
    remaining_time_courses = metric_forms.time_courses_without_s0 @ remaining_directions
    _, singular_values, rotation = np.linalg.svd(remaining_time_courses, full_matrices=False)
    signal_directions = remaining_directions @ rotation.T
    noise = metric_forms.time_courses @ noise_directions
    noise[:, ~is_from_s0], signal = crosstalk.remove_crosstalk(
        metric_forms, noise_directions[:, ~is_from_s0], signal_directions, tuning
    )
    signal_power = singular_values**2 + tuning.thermal_discount * metric_forms.thermal_power
    is_network = signal_power > metric_forms.thermal_ceiling
    return Separation(
        time_courses=np.c_[noise, signal],
        artefact_groups=artefact_groups,
        network_indices=noise_directions.shape[1] + np.flatnonzero(is_network),
    )


def split_by_class(
    metric_forms: MetricForms, directions: Array, rules: Sequence[ClassificationRule], tuning: Tuning
) -> list[Array]:
    """Partition the span of `directions`, shape (component_count, direction_count), by the single-echo rules.

    Echoes show that these directions are noise, but not of which class. Separating the classes changes no weight, and
    lets `keep_kinds` retain one of them. The last group is what no rule identifies.
    """
    groups = []
    for min_score, rule in product(reversed(tuning.noise_scores), rules):
        if rule is not ECHO_TIME_RULE and directions.size:
            scores, eigenvectors = np.linalg.eigh(scoring.compute_score_form(metric_forms, rule, directions))
            groups.append(directions @ eigenvectors[:, scores >= min_score])
            directions = directions @ eigenvectors[:, scores < min_score]
    return [*groups, directions]


def order_rules(rules: Sequence[ClassificationRule], metric_forms: MetricForms) -> list[ClassificationRule]:
    """Return the `rules` that apply to the run, in the order in which they are assigned directions.

    In a multi-echo run the echo-time rule comes first and is assigned all of S0, so rules with `is_in_s0` are omitted.
    """
    single_echo_rules = [rule for rule in rules if rule is not ECHO_TIME_RULE]
    if metric_forms.s0_overlap is None or ECHO_TIME_RULE not in rules:
        return single_echo_rules
    return [ECHO_TIME_RULE, *(rule for rule in single_echo_rules if not rule.is_in_s0)]
