"""Evaluate the metrics: as quadratic forms over all combinations of a run's maps, and for each component."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core import quadratic_forms
from fmri_tcca.core.linalg import EPSILON, Array, apply_ramp
from fmri_tcca.method.classification import echo_time
from fmri_tcca.method.classification.brain_sample import BrainSample
from fmri_tcca.method.classification.definitions import (
    ClassificationRule,
    Criterion,
    SpatialMetric,
    SupportingCriteria,
    TemporalMetric,
)
from fmri_tcca.method.classification.rules import GAIN_FIT, RULE_METRICS, S0_FRACTION
from fmri_tcca.method.tuning import Ramp, Tuning

MAX_SCORE = 2.0  # It exceeds 1, so that a clear primary criterion offsets a slightly misaligned supporting criterion.
MAX_TEMPORAL_SCORE = 1.5  # the same for a temporal criterion
TEMPORAL_THRESHOLD_COUNT = 5  # A ramp is sampled at few thresholds, because each one costs an eigendecomposition.
MIN_SCORE = 0.02  # A direction below it can never be assigned, so its supporting criteria are not evaluated.
MIN_RELATIVE_POWER = 1e-6  # of the largest eigenvalue; keeps the whitening matrix finite


@dataclass(frozen=True)
class MetricForms:
    """The quadratic forms of a run's spatial metrics, and the whitened coordinates in which the rules are scored.

    In whitened coordinates the maps are orthonormal over the brain, after their thermal noise is discounted.
    """

    principal_time_courses: Array  # (volume_count, component_count), orthonormal
    tr_s: float
    power: Array  # (component_count, component_count): the form of a map's mean square in the brain
    thermal_power: float  # the mean square that thermal noise gives a map
    thermal_ceiling: float  # the largest mean square that thermal noise gives a principal component
    forms: dict[str, Array]  # by column, for each available metric: (form_count, component_count, component_count)
    tuning: Tuning
    s0_overlap: Array | None = None  # multi-echo runs only: the mean product of each map with each map in S0

    @cached_property
    def power_eigenpairs(self) -> tuple[Array, Array]:
        """The eigenvalues of `power` in ascending order, with a positive floor, and its eigenvectors as columns."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.power)
        return np.maximum(eigenvalues, MIN_RELATIVE_POWER * eigenvalues[-1]), eigenvectors

    def subtract_thermal_power(self, power: Array, thermal_power: Array | float) -> Array:
        """Return `power` less the fraction `tuning.thermal_discount` of `thermal_power`, with a positive floor."""
        discount = self.tuning.thermal_discount
        net_power: Array = np.maximum(power - discount * thermal_power, (1 - discount) * thermal_power)
        return net_power

    @cached_property
    def whitening_matrix(self) -> Array:
        """The weights of the principal maps (rows) in each whitened coordinate (columns)."""
        eigenvalues, eigenvectors = self.power_eigenpairs
        weights: Array = eigenvectors / np.sqrt(self.subtract_thermal_power(eigenvalues, self.thermal_power))
        return weights

    @cached_property
    def smoothness_form(self) -> Array:
        """The form, in whitened coordinates, of the fraction of a map that varies only over several centimetres."""
        gain_fit = self.forms.get(GAIN_FIT.column, np.zeros_like(self.power)[None])[0]
        form: Array = self.whitening_matrix.T @ gain_fit @ self.whitening_matrix
        return form

    @cached_property
    def time_courses(self) -> Array:
        """The time course of each whitened coordinate, shape (volume_count, component_count)."""
        time_courses: Array = self.principal_time_courses @ np.linalg.inv(self.whitening_matrix).T
        return time_courses

    @cached_property
    def time_courses_without_s0(self) -> Array:
        """The `time_courses`, less what S0 contributes through the same maps."""
        if self.s0_overlap is None:
            return self.time_courses
        is_in_s0 = self.forms[S0_FRACTION.column][0].any(0)
        s0_contribution = (self.principal_time_courses * is_in_s0) @ self.s0_overlap.T @ self.whitening_matrix
        time_courses: Array = self.time_courses - s0_contribution
        return time_courses


def build_metric_forms(sample: BrainSample, tuning: Tuning) -> MetricForms:
    """Compute the forms of every spatial metric that the run supports, and its thermal noise levels."""
    context = sample.context
    subspace = sample.subspace

    def compute_metric_forms(metric: SpatialMetric) -> tuple[str, Array]:
        """Return the column name of `metric` and its stacked forms."""
        return metric.column, np.array(metric.compute_forms(sample))

    sample.compute_shared_forms()
    spatial_metrics = [metric for metric in RULE_METRICS if isinstance(metric, SpatialMetric)]
    forms_by_column = dict(parallel.map_parallel(compute_metric_forms, spatial_metrics))
    thermal_power = subspace.estimate_thermal_power(sample.rows)
    patches = context.layout.get_tilings(tuning.patch_voxel_count)[0]
    thermal_scatter = subspace.estimate_thermal_scatter(sample.rows, patches, int(context.is_usable.sum()))
    return MetricForms(
        principal_time_courses=subspace.time_courses,
        tr_s=context.response_tr_s,
        power=quadratic_forms.compute_second_moment(sample.maps[:, : subspace.component_count]),
        thermal_power=thermal_power,
        # The square is the Marchenko-Pastur edge. The third factor corrects for the null maps being residuals.
        thermal_ceiling=thermal_power * thermal_scatter**3,
        forms={column: forms for column, forms in forms_by_column.items() if len(forms)},
        tuning=tuning,
        s0_overlap=echo_time.compute_s0_overlap(sample),
    )


def compute_score_form(metric_forms: MetricForms, rule: ClassificationRule, directions: Array) -> Array:
    """Return the form of the score of `rule` for combinations of `directions`.

    `directions` has shape (component_count, direction_count), with orthonormal columns in whitened coordinates.
    The result has shape (direction_count, direction_count).
    The supporting criteria are evaluated only in the subspace that meets the primary criterion.
    """
    tuning = metric_forms.tuning
    primary_form = score_criterion(metric_forms, rule.primary_criterion, directions, tuning.primary_power)
    if not rule.supporting_criteria:
        return primary_form
    primary_scores, eigenvectors = np.linalg.eigh(primary_form)
    is_candidate = primary_scores > MIN_SCORE
    candidates = eigenvectors[:, is_candidate]
    candidate_directions = directions @ candidates

    def score_supporting_criteria(criteria: SupportingCriteria) -> Array:
        """Return the form of the lowest score among `criteria`, for combinations of the candidates."""
        forms = [
            score_criterion(metric_forms, criterion, candidate_directions, tuning.supporting_power)
            for criterion in criteria
        ]
        return reduce(quadratic_forms.compute_minimum, forms)

    summed_form = np.sum([score_supporting_criteria(criteria) for criteria in rule.supporting_criteria], axis=0)
    supporting_form = quadratic_forms.map_eigenvalues(summed_form, lambda scores: scores.clip(0, 1))
    scaled_candidates = candidates * np.sqrt(primary_scores[is_candidate])
    form: Array = scaled_candidates @ supporting_form @ scaled_candidates.T
    return form


def score_criterion(
    metric_forms: MetricForms, criterion: Criterion, directions: Array, power_thresholds: Ramp
) -> Array:
    """Return the form of the score of `criterion` for combinations of `directions`; zero if its metric is unavailable.

    `power_thresholds` applies only to a temporal metric, and is in units of the thermal ceiling.
    """
    metric = criterion.metric
    if isinstance(metric, TemporalMetric):
        return score_temporal_criterion(metric_forms, metric, criterion.ramp, directions, power_thresholds)
    if not isinstance(metric, SpatialMetric) or metric.column not in metric_forms.forms:
        return np.zeros((directions.shape[1],) * 2)
    map_weights = metric_forms.whitening_matrix @ directions
    projected_forms = map_weights.T @ metric_forms.forms[metric.column] @ map_weights
    score_forms = quadratic_forms.map_eigenvalues(
        projected_forms, lambda fractions: apply_ramp(fractions, criterion.ramp, MAX_SCORE)
    )
    return metric.pool_forms(score_forms)


def score_temporal_criterion(
    metric_forms: MetricForms, metric: TemporalMetric, thresholds: Ramp, directions: Array, power_thresholds: Ramp
) -> Array:
    """Return the form of the score of a temporal `metric` against `thresholds`, for combinations of `directions`.

    The combinations whose metric exceeds a threshold are the eigenvectors of `metric_power - threshold * total_power`
    with positive eigenvalues. Each is a whole component. Its eigenvalue is its excess power in units of the thermal
    ceiling, and is scored against `power_thresholds`.
    """
    eigenvalues, eigenvectors = metric_forms.power_eigenpairs
    scaled_eigenvectors = eigenvectors * np.sqrt(eigenvalues / metric_forms.thermal_ceiling)
    time_courses = metric_forms.principal_time_courses @ (scaled_eigenvectors @ directions)
    thermal_form = metric_forms.thermal_power / metric_forms.thermal_ceiling * np.eye(directions.shape[1])
    thermal_value = metric.compute_thermal_value(metric_forms.tr_s)
    metric_power = metric.compute_form(time_courses, metric_forms.tr_s) - thermal_form * thermal_value
    total_power = time_courses.T @ time_courses - thermal_form
    sampled_thresholds = np.linspace(*thresholds, TEMPORAL_THRESHOLD_COUNT)
    excess_forms = metric_power - sampled_thresholds[:, None, None] * total_power
    score_forms = quadratic_forms.map_eigenvalues(excess_forms, lambda excess: apply_ramp(excess, power_thresholds))
    form: Array = MAX_TEMPORAL_SCORE * score_forms.mean(0)
    return form


def evaluate_metrics(metric_forms: MetricForms, time_courses: Array, map_weights: Array) -> dict[str, Array]:
    """Return `strength`, `te_dependence` and the rules' metrics by column name, each of shape (component_count,).

    Each component is one column of `time_courses` and one column of `map_weights`, its weights on the principal maps.
    A metric that the run does not support is NaN.
    """

    def evaluate_forms(forms: Array) -> Array:
        """Return uᵀFu for each form F of `forms` and each column u of `map_weights`."""
        return np.asarray((map_weights * (forms @ map_weights)).sum(-2))

    power = evaluate_forms(metric_forms.power) + EPSILON
    squared_norms = (map_weights**2).sum(0)
    net_power = metric_forms.subtract_thermal_power(power, metric_forms.thermal_power * squared_norms)
    s0_power = np.nan if metric_forms.s0_overlap is None else evaluate_forms(metric_forms.s0_overlap)
    metrics = {
        "strength": power / (metric_forms.thermal_ceiling * squared_norms),
        "te_dependence": np.clip(1 - s0_power / net_power, 0, 1),
    }
    for metric in RULE_METRICS:
        if isinstance(metric, TemporalMetric):
            metric_power = np.array(
                [metric.compute_form(time_course[:, None], metric_forms.tr_s).item() for time_course in time_courses.T]
            )
            metrics[metric.column] = metric_power.clip(0) / (time_courses**2).sum(0)
        elif isinstance(metric, SpatialMetric) and metric.column in metric_forms.forms:
            scalar_forms = evaluate_forms(metric_forms.forms[metric.column])[..., None, None]
            metric_power = metric.pool_forms(scalar_forms)[:, 0, 0]
            metrics[metric.column] = metric_power.clip(0) / net_power
        else:
            metrics[metric.column] = np.full(len(power), np.nan)
    return metrics
