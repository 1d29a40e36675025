"""The record types from which `rules.py` builds the classification rules."""

from collections.abc import Callable
from dataclasses import dataclass

from fmri_tcca.core.linalg import Array
from fmri_tcca.core.quadratic_forms import reduce_maximum
from fmri_tcca.method.classification.brain_sample import BrainSample
from fmri_tcca.method.tuning import Ramp

# A fraction of a criterion's threshold. A hard threshold would let a small change of the input flip a label.
RAMP_HALF_WIDTH = 0.25


@dataclass(frozen=True)
class MetricDescription:
    """The names under which a metric is written and displayed."""

    column: str  # in the metrics table
    title: str  # in the report
    description: str  # in the report


@dataclass(frozen=True)
class SpatialMetric(MetricDescription):
    """A metric of a map, relative to its power in the brain: one quadratic form, or several that are pooled."""

    compute_forms: Callable[[BrainSample], list[Array]]  # returns no form if the run lacks the metric's input
    pool_forms: Callable[[Array], Array] = reduce_maximum


@dataclass(frozen=True)
class TemporalMetric(MetricDescription):
    """A metric of a time course, as a fraction of its power."""

    compute_form: Callable[[Array, float], Array]  # takes the time courses and the TR in seconds
    compute_thermal_value: Callable[[float], float]  # takes the TR in seconds


@dataclass(frozen=True)
class Criterion:
    """A soft threshold on a metric. Its score is 0.5 at `threshold`, and linear within `RAMP_HALF_WIDTH` of it."""

    metric: MetricDescription
    threshold: float
    is_upper_bound: bool = False  # True if the criterion is met below `threshold`

    @property
    def ramp(self) -> Ramp:
        """The values of the metric at which the score is 0 and 1."""
        half_width = self.threshold * (-RAMP_HALF_WIDTH if self.is_upper_bound else RAMP_HALF_WIDTH)
        return self.threshold - half_width, self.threshold + half_width


type SupportingCriteria = tuple[Criterion, ...]  # all of which must be met


@dataclass(frozen=True)
class ClassificationRule:
    """A rule that classifies a component as noise if it meets the primary criterion and any one supporting group."""

    name: str
    artefact_class: str  # the value in the `reason` column
    primary_criterion: Criterion
    supporting_criteria: tuple[SupportingCriteria, ...] = ()  # empty if BOLD signal cannot meet the primary criterion
    is_in_s0: bool = False  # The artefact is independent of echo time, so the echo-time rule replaces this one.

    @property
    def criteria(self) -> list[Criterion]:
        """The primary criterion, followed by every supporting criterion."""
        return [self.primary_criterion, *(criterion for group in self.supporting_criteria for criterion in group)]


@dataclass(frozen=True)
class Protection:
    """A condition under which a component is retained regardless of the rules: it meets all of `criteria`."""

    name: str
    criteria: tuple[Criterion, ...]
