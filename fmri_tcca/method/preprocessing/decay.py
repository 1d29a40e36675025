"""Fit the signal decay over echo time, S = S0 · exp(−TE / T2*), and derive the weights that combine echoes.

For small changes, ΔS / S = ΔS0 / S0 − TE · ΔR2*. BOLD signal changes only R2*, and most artefacts change S0.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import EPSILON, Array, sample_indices
from fmri_tcca.method.preprocessing import voxel_selection

# In units of thermal noise. A magnitude below this floor is mostly noise, and no longer follows the decay.
FLOOR_DEVIATIONS = 3
T2_STAR_LIMITS_S = (0.001, 0.5)  # Brain tissue has 0.02 to 0.07 s, and CSF more than fMRI echo times can measure.
# This many pairs of consecutive volumes give the mean to within 0.2%, and distinguish one run from another.
SAMPLE_PAIRS = 20
MIN_LOG_DECAY = 0.01  # It applies to `MIN_INTERVAL_S`, over which brain tissue decays by 0.07 or more.
# Over a shorter interval, as in EPTI, the difference between odd and even readouts can exceed the decay.
MIN_INTERVAL_S = 0.005
# The ratio of the decay rates in adjacent intervals. A first echo time that is 10 times too small gives about 1.6.
MAX_RATE_RATIO = 1.5
# That ratio is significant only if an echo deviates this much from the exponential through its neighbours.
MIN_LOG_RESIDUAL = 0.04
MIN_VALID_FRACTION = 0.25  # The decay between echoes is measured only if this fraction of the head is valid.
# Relative to the last echo's median noise. Every echo has the same thermal noise unless it is clipped.
SATURATED_NOISE_RATIO = 0.25
SATURATION_MARGIN = 2  # A voxel whose mean is within this many noise deviations of the clipping level often clips.
MIN_SATURATED_VOXELS = 5  # Fewer voxels can have such a low noise estimate by chance.


@dataclass(frozen=True)
class EchoStatistics:
    """One echo's statistics, each of shape (voxel_count,), in image units."""

    mean: Array
    noise: Array  # The median absolute difference of consecutive volumes, which is 0.95 standard deviations.

    @classmethod
    def from_sample(cls, sample: Array) -> EchoStatistics:
        """Compute the statistics of `sample`: pairs of consecutive volumes, of shape (volume_count, voxel_count)."""
        mean = voxel_selection.compute_voxel_statistics(sample).mean
        noise = np.median(abs(compute_pair_differences(sample)), axis=0)
        return cls(mean, noise)

    def find_saturated_voxels(self, head_indices: Array, thermal_noise: float) -> Array:
        """Return a mask of the voxels that reach the clipping level, if the brightest voxels are clipped.

        Clipping is detected by the absence of noise, since resampling does not preserve the exact maximum.
        `thermal_noise` is the noise level of an unclipped echo, in image units.
        """
        is_brightest = self.mean >= 0.95 * np.quantile(self.mean[head_indices], 0.99)
        is_clipped = is_brightest & (self.noise < SATURATED_NOISE_RATIO * thermal_noise)
        if is_clipped.sum() < MIN_SATURATED_VOXELS:
            return np.zeros(len(self.mean), bool)
        clipping_level = np.median(self.mean[is_clipped])
        return np.asarray(self.mean > clipping_level - SATURATION_MARGIN * thermal_noise)


@dataclass(frozen=True)
class Decay:
    """The mean signal of each voxel at each echo time, in ascending order of echo time."""

    times_s: Array  # (echo_count, 1)
    means: Array  # (echo_count, voxel_count), in image units
    is_valid: Array  # Same shape. False where an echo is saturated, or it or an earlier echo is below the noise floor.

    @classmethod
    def from_statistics(cls, statistics: Sequence[EchoStatistics], times_s: Array) -> Decay:
        """Build the decay from `statistics` and `times_s`, which have one element per echo, in ascending order."""
        means = np.array([echo.mean for echo in statistics], float)
        head_indices = find_head_indices(means[0])
        noise_levels = np.array([np.median(echo.noise[head_indices]) for echo in statistics])
        is_valid = np.logical_and.accumulate(means > FLOOR_DEVIATIONS * noise_levels[:, None])
        for index, echo in enumerate(statistics[:-1]):
            is_valid[index] &= ~echo.find_saturated_voxels(head_indices, noise_levels[-1])
        return cls(times_s[:, None], means, is_valid)

    def measure_log_decays(self, echo_indices: Sequence[int]) -> Array | None:
        """Return the median decrease of the log mean from each echo in `echo_indices` to the next.

        Only head voxels that are valid in all of those echoes are used. Return None if their fraction of the head is
        below `MIN_VALID_FRACTION`.
        """
        selection = np.ix_(echo_indices, find_head_indices(self.means[0]))
        is_valid = self.is_valid[selection].all(0)
        if is_valid.mean() < MIN_VALID_FRACTION:
            return None
        log_means = np.log(self.means[selection][:, is_valid])
        return np.asarray(np.median(-np.diff(log_means, axis=0), axis=1))

    def find_non_decaying_pair(self) -> tuple[int, int] | None:
        """Return the indices of an echo and a later one that is not dimmer, if there are such echoes.

        Each echo is compared with the latest that precedes it by `MIN_INTERVAL_S`, and the last with the first.
        """
        times_s = self.times_s[:, 0]
        predecessors = np.searchsorted(times_s, times_s - MIN_INTERVAL_S, "right") - 1
        pairs = [(int(earlier), later) for later, earlier in enumerate(predecessors) if earlier >= 0]
        for earlier, later in [*pairs, (0, len(times_s) - 1)]:
            log_decays = self.measure_log_decays([earlier, later])
            min_decay = MIN_LOG_DECAY * min((times_s[later] - times_s[earlier]) / MIN_INTERVAL_S, 1)
            if log_decays is not None and log_decays[0] < min_decay:
                return earlier, later
        return None

    def find_non_exponential_triple(self) -> tuple[int, Array] | None:
        """Return the index of the first of three consecutive echoes that contradict their times, if any do.

        Also return the decay rates in their two intervals, in 1/s.
        """
        for first_index in range(len(self.means) - 2):
            log_decays = self.measure_log_decays(range(first_index, first_index + 3))
            if log_decays is None:
                continue
            intervals_s = np.diff(self.times_s[first_index : first_index + 3, 0])
            rates_hz = log_decays / intervals_s
            residual = log_decays[0] - log_decays.sum() * intervals_s[0] / intervals_s.sum()
            if abs(residual) > MIN_LOG_RESIDUAL and rates_hz.max() > MAX_RATE_RATIO * rates_hz.min():
                return first_index, rates_hz
        return None

    def compute_regression_weights(self, is_included: Array) -> tuple[Array, Array]:
        """Return the weights that give the intercept and the slope of fractional signal change against echo time.

        `is_included` and both results have shape (echo_count, voxel_count). Thermal noise is the same in every echo,
        so each echo is weighted by its squared mean.
        """
        weights = is_included * self.means**2
        weights /= weights.sum(0) + EPSILON
        mean_time_s = (weights * self.times_s).sum(0)
        offsets_s = self.times_s - mean_time_s
        time_variance = (weights * offsets_s**2).sum(0)
        slope_weights = weights * offsets_s / (time_variance + EPSILON)
        return weights - mean_time_s * slope_weights, slope_weights

    @property
    def t2_star_s(self) -> Array:
        """Each voxel's T2* in seconds: 0 without signal, and an upper bound if only the first echo has signal."""
        is_included = self.is_valid.copy()
        # The regression requires two echoes, even if the second is not valid.
        first_valid = np.minimum(self.is_valid.argmax(0), len(is_included) - 2)
        np.put_along_axis(is_included, np.array([first_valid, first_valid + 1]), True, axis=0)
        slope_weights = self.compute_regression_weights(is_included)[1]
        rate_hz = -(slope_weights * np.log(np.maximum(self.means, EPSILON))).sum(0)
        shortest_s, longest_s = T2_STAR_LIMITS_S
        return np.asarray(self.is_valid.any(0) / np.clip(rate_hz, 1 / longest_s, 1 / shortest_s))

    @property
    def bold_weights(self) -> Array:
        """The weights that maximise the BOLD contrast-to-noise ratio (Posse et al., 1999).

        They have shape (echo_count, voxel_count). A voxel without signal uses only the first echo.
        """
        delays_s = self.times_s - self.times_s[0]
        weights = self.is_valid * self.times_s * np.exp(-delays_s / (self.t2_star_s + EPSILON))
        weights[0, ~self.is_valid.any(0)] = 1
        return np.asarray(weights / weights.sum(0))

    @property
    def s0_weights(self) -> Array:
        """The weights that give S0 divided by its mean, which contains no BOLD signal.

        They have shape (echo_count, voxel_count), and are 0 where fewer than two echoes are valid.
        """
        intercept_weights = self.compute_regression_weights(self.is_valid)[0]
        has_two_echoes = self.is_valid.sum(0) >= 2
        return np.asarray(has_two_echoes * intercept_weights / np.maximum(self.means, EPSILON))


def sample_volumes(volume_count: int) -> Array:
    """Return the indices of up to `SAMPLE_PAIRS` evenly spaced pairs of consecutive volumes."""
    pair_starts = 2 * sample_indices(volume_count // 2, SAMPLE_PAIRS)
    return np.column_stack([pair_starts, pair_starts + 1]).ravel()


def compute_pair_differences(sample: Array) -> Array:
    """Return the difference within each pair of rows of `sample`, which has the volumes from `sample_volumes`."""
    return np.asarray(sample[1::2] - sample[::2])


def find_complete_pairs(sample: Array) -> Array:
    """Return a mask of the volumes whose pair has no volume that is mostly zero.

    `sample` has shape (volume_count, voxel_count).
    """
    nonzero_counts = np.count_nonzero(sample, axis=1)
    is_complete = nonzero_counts > nonzero_counts.max() / 2
    return np.repeat(is_complete[::2] & is_complete[1::2], 2)


def find_head_indices(mean: Array) -> Array:
    """Return the indices of the voxels whose `mean` is at least half of the 98th percentile."""
    return np.flatnonzero(mean >= np.quantile(mean, 0.98) / 2)


def measure_agreement(first_sample: Array, second_sample: Array) -> float:
    """Return a z value for simultaneous changes in two images, as are expected of the echoes of one run.

    Both samples have shape (volume_count, voxel_count), with the volumes from `sample_volumes`.
    """
    head_indices = find_head_indices(first_sample.mean(0))
    first_signs = np.sign(compute_pair_differences(first_sample[:, head_indices]))
    second_signs = np.sign(compute_pair_differences(second_sample[:, head_indices]))
    products = (first_signs - first_signs.mean(1, keepdims=True)) @ second_signs.T
    is_simultaneous = np.eye(len(products), dtype=bool)
    null_products = products[~is_simultaneous]
    excess = products[is_simultaneous].mean() - null_products.mean()
    return float(excess / (null_products.std() + EPSILON) * len(products) ** 0.5)
