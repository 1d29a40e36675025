"""The components of a run: their time courses, classification and metrics."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core import cca, temporal_cca
from fmri_tcca.core.linalg import Array, normalise_columns
from fmri_tcca.method.classification import labelling
from fmri_tcca.method.classification.component_metrics import round_metric_values
from fmri_tcca.method.decomposition.unmixing import ComponentSample

RANKING_DECIMALS = 6  # so that rounding error does not decide the order of tied components


@dataclass(frozen=True)
class Components:
    """The time course, weight, reason and metrics of each component."""

    # (volume_count, component_count), float32, with unit-norm columns. A spike's is 1 at its volume and 0 elsewhere.
    time_courses: Array
    weights: Array  # (component_count,): the fraction that is subtracted, 0 for signal and above 0 for noise
    reasons: list[str]  # items of `labelling.REASONS`
    metrics: dict[str, Array]  # by column name, each of shape (component_count,)

    @classmethod
    def from_sample(
        cls, sample: ComponentSample, weights: Array, reasons: list[str], metrics: dict[str, Array]
    ) -> Components:
        """Build the components of `sample`, with signs that give each map positive skewness."""
        signs = cca.compute_skewness_signs(sample.neighbour_means)
        time_courses = (normalise_columns(sample.time_courses) * signs).astype(np.float32)
        return cls(time_courses, weights, reasons, metrics)

    @property
    def is_noise(self) -> Array:
        """The boolean mask of components with a positive weight."""
        is_noise: Array = self.weights > 0
        return is_noise

    @property
    def is_retained_by_user(self) -> Array:
        """The boolean mask of components that are retained because of `keep_kinds` or a manual edit."""
        is_retained: Array = ~self.is_noise & np.isin(self.reasons, [*labelling.NOISE_REASONS, labelling.MANUAL])
        return is_retained

    @property
    def labels(self) -> list[str]:
        """The label of each component: "noise" or "signal"."""
        return ["noise" if is_noise else "signal" for is_noise in self.is_noise]

    @property
    def is_spike(self) -> Array:
        """The boolean mask of components whose time course is nonzero at exactly one volume."""
        is_spike: Array = np.count_nonzero(self.time_courses, axis=0) == 1
        return is_spike

    @property
    def spike_volumes(self) -> Array:
        """The volume index of each spike component, in component order."""
        volume_indices: Array = abs(self.time_courses[:, self.is_spike]).argmax(0)
        return volume_indices

    def with_metrics(self, **metrics: Array) -> Components:
        """Return a copy with `metrics` added, replacing any of the same name."""
        return replace(self, metrics={**self.metrics, **metrics})

    def with_spikes(self, spike_volumes: Array) -> Components:
        """Return a copy with a noise component appended for each volume index in `spike_volumes`.

        The only metric of a spike is `autocorrelation`; the others are NaN.
        """
        spike_count = len(spike_volumes)
        impulses = np.equal.outer(np.arange(len(self.time_courses)), spike_volumes).astype(np.float32)
        autocorrelations = temporal_cca.compute_autocorrelation(impulses.astype(float))
        spike_metrics = dict.fromkeys(self.metrics, np.full(spike_count, np.nan))
        spike_metrics["autocorrelation"] = round_metric_values(autocorrelations)
        return Components(
            np.c_[self.time_courses, impulses],
            np.r_[self.weights, np.ones(spike_count)],
            self.reasons + [labelling.SPIKE] * spike_count,
            {name: np.r_[values, spike_metrics[name]] for name, values in self.metrics.items()},
        )

    def retain_classes(self, artefact_classes: Sequence[str]) -> Components:
        """Return a copy in which the components whose reason matches one of `artefact_classes` have weight 0."""
        is_kept = labelling.match_kept_classes(self.reasons, artefact_classes)
        return replace(self, weights=np.where(is_kept, 0.0, self.weights))

    def rank_components(self, method: str) -> Array:
        """Return the component indices in descending order of the canonical correlation of `method`.

        The spatial method ranks by `smoothness`, which is NaN for spikes, so they come last.
        """
        correlations = self.metrics["smoothness" if method == "spatial" else "autocorrelation"]
        return np.argsort(-correlations.round(RANKING_DECIMALS), kind="stable")

    def select_components(self, indices: Array) -> Components:
        """Return the components at `indices`, in that order."""
        reasons = [self.reasons[index] for index in indices]
        metrics = {name: values[indices] for name, values in self.metrics.items()}
        return Components(self.time_courses[:, indices], self.weights[indices], reasons, metrics)
