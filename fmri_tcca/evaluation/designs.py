"""Synthetic BOLD time courses, each with a mean of 0 and a variance of 1."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method.haemodynamics import build_time_grid, convolve_stimulus

BLOCK_RANGE_S = (12, 26)  # the duration of a random block
EVENT_INTERVAL_RANGE_S = (3, 12)  # from one onset to the next
EVENT_DURATION_S = 1
MONOTONIC_RISE_FRACTION = 0.15  # of the run; the response rises from 10% to 90% in a third of the run


@dataclass(frozen=True)
class DesignGenerator:
    """A generator of standardised time courses of shape (volume_count,)."""

    rng: np.random.Generator
    volume_count: int
    tr_s: float

    @property
    def time_grid_s(self) -> Array:
        """The times at which a stimulus is sampled."""
        return build_time_grid(self.volume_count, self.tr_s)

    def convolve_stimulus(self, stimulus: Array) -> Array:
        """Return the standardised haemodynamic response to `stimulus`, which is sampled at `time_grid_s`."""
        time_course = convolve_stimulus(stimulus, self.volume_count, self.tr_s)
        standardised: Array = (time_course - time_course.mean()) / (time_course.std() or 1)
        return standardised

    def build_blocks(self, duration_s: float, onset_s: float) -> Array:
        """Return the response to alternating task and rest blocks of `duration_s`, with a task onset at `onset_s`."""
        return self.convolve_stimulus((self.time_grid_s - onset_s) % (2 * duration_s) < duration_s)

    def draw_blocks(self) -> Array:
        """Return the response to a block design with a random block duration and phase."""
        duration_s = self.rng.uniform(*BLOCK_RANGE_S)
        return self.build_blocks(duration_s, self.rng.uniform(0, 2 * duration_s))

    def draw_events(self) -> Array:
        """Return the response to an event-related design with random intervals."""
        times_s = self.time_grid_s
        min_interval_s, max_interval_s = EVENT_INTERVAL_RANGE_S
        intervals_s = self.rng.uniform(min_interval_s, max_interval_s, int(np.ptp(times_s) / min_interval_s))
        onsets_s = times_s[0] + np.r_[0, intervals_s.cumsum()]
        latest_onsets_s = onsets_s[np.searchsorted(onsets_s, times_s, "right") - 1]
        return self.convolve_stimulus(times_s - latest_onsets_s < EVENT_DURATION_S)

    def draw_resting_signal(self) -> Array:
        """Return the haemodynamic response to white noise."""
        return self.convolve_stimulus(self.rng.standard_normal(len(self.time_grid_s)))

    def draw_monotonic_response(self) -> Array:
        """Return a sigmoid whose midpoint is in the middle 40% of the run, like the response to a drug."""
        midpoint = self.rng.uniform(0.3, 0.7)
        sigmoid = np.tanh((np.linspace(0, 1, self.volume_count) - midpoint) / MONOTONIC_RISE_FRACTION)
        return np.asarray((sigmoid - sigmoid.mean()) / sigmoid.std())

    def draw_tasks(self, count: int) -> Array:
        """Return designs of shape (volume_count, `count`): blocks in the even columns, and events in the odd."""
        return np.column_stack([self.draw_events() if column % 2 else self.draw_blocks() for column in range(count)])
