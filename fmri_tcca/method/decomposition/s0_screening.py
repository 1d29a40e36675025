"""Repair the estimate of S0, and check that it is reliable enough for classification."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca.core import pca
from fmri_tcca.core.linalg import (
    Array,
    compute_cross_moment,
    interpolate_rows,
    multiply_matrices,
    sample_indices,
    subsample_keys,
)
from fmri_tcca.method.decomposition.s0 import CUBE_SIDE, MAX_RELATIVE_NOISE, SAMPLE_VALUES, sum_cubes
from fmri_tcca.method.preprocessing import screening
from fmri_tcca.method.preprocessing.standardisation import standardise_series
from fmri_tcca.method.run_context import RunContext, VoxelLayout, encode_positions
from fmri_tcca.method.volumes import VolumeSelection

CHECK_VOLUMES = 500  # for `measure_s0_quality`: minutes of BOLD signal, but few enough to sample many voxels
CHECK_COMPONENTS = 30  # more than the strong networks and artefacts of a run
MIN_POWER_RATIO = 2  # of a component to the strongest of independent noise. Resampling correlates the noise
GAIN_CLUSTER_WIDTH = 0.15  # the gains of BOLD components scatter by this much, and those of motion are 0.4 or more

# Within these limits, simulated runs are denoised better with the echoes than without them.
MAX_INTERPOLATED_FRACTION = 0.1  # of the usable volumes
MIN_S0_COVERAGE = 0.7  # of the brain
MAX_S0_NOISE_RATIO = 6  # three usual echoes give 1.4, and two that are 2 ms apart give over 20
BOLD_LEAKAGE_LIMITS = (-0.2, 0.1)  # a positive leakage removes signal, and a negative one amplifies it


@dataclass(frozen=True)
class S0Quality:
    """How well an estimate of S0 can separate artefacts from BOLD signal."""

    coverage: float  # the fraction of the brain whose S0 noise is below `MAX_RELATIVE_NOISE` times the median
    noise_ratio: float  # its median noise over the run's
    bold_leakage: float  # its amplitude over the run's, in the components that depend most on echo time. Ideally 0


def screen_s0(series: Array, s0_series: Array, context: RunContext) -> str | None:
    """Repair `s0_series` in place, and return the reason why it must not be used, or None.

    `series` is the run. Both have shape (voxel_count, volume_count).
    """
    if rejection_reason := repair_s0(s0_series, series, context.volume_selection.uncensored):
        return rejection_reason
    return find_s0_defect(measure_s0_quality(series, s0_series, context))


def repair_s0(s0_series: Array, series: Array, volume_selection: VolumeSelection) -> str | None:
    """Interpolate in place the volumes of `s0_series` that are blank or outliers in an echo.

    `series` is the run. Both have shape (voxel_count, volume_count). If more than `MAX_INTERPOLATED_FRACTION` of the
    usable volumes are invalid, return the reason why S0 must not be used.
    """
    is_valid = screening.find_inlier_volumes(
        screening.sample_finite_voxels(s0_series), [*volume_selection.run_starts, *volume_selection.baseline_shifts]
    )
    rows = sample_indices(len(series), screening.SAMPLE_VOXELS)
    rows = rows[s0_series[rows].any(1)]
    if len(rows):
        sample, s0_sample = (values[rows][:, volume_selection.is_usable] for values in (series, s0_series))
        is_valid[volume_selection.is_usable] &= ~screening.find_global_spikes(
            (s0_sample - sample) / sample.mean(1, keepdims=True)
        )
    invalid_fraction = 1 - is_valid[volume_selection.is_usable].mean()
    if invalid_fraction > MAX_INTERPOLATED_FRACTION:
        return f"{invalid_fraction:.0%} of the volumes are blank, non-finite or outliers in an echo."
    interpolate_rows(s0_series.T, is_valid & volume_selection.is_usable)
    return None


def find_s0_defect(quality: S0Quality) -> str | None:
    """Return the reason why an estimate of S0 with this `quality` must not be used, or None."""
    if quality.coverage < MIN_S0_COVERAGE:
        return f"saturation or dropout prevents an estimate of S0 in {1 - quality.coverage:.0%} of the brain."
    if quality.noise_ratio > MAX_S0_NOISE_RATIO:
        return f"the estimate of S0 has {quality.noise_ratio:.0f} times the run's noise. The echo times are too close."
    if not BOLD_LEAKAGE_LIMITS[0] <= quality.bold_leakage <= BOLD_LEAKAGE_LIMITS[1]:
        return "the run's components are not proportional to echo time, as BOLD signal is. Check the echo times."
    return None


def measure_s0_quality(series: Array, s0_series: Array, context: RunContext) -> S0Quality:
    """Compare `s0_series` with the run's `series` in the longest of the concatenated runs.

    Both have shape (voxel_count, volume_count).
    """
    run = max(context.volume_selection.runs, key=lambda run: context.is_usable[run].sum())
    usable_indices = np.flatnonzero(context.is_usable[run])[:CHECK_VOLUMES]
    run = slice(run.start, run.start + int(usable_indices[-1]) + 1)
    context = context.extract_run(run)
    rows = sample_cubes(context.layout, SAMPLE_VALUES // (2 * len(context.is_usable)))
    sample = series[rows, run]
    s0_sample = s0_series[rows, run]
    has_s0 = s0_sample.any(1)
    noise_ratios = standardise_series(s0_sample, context).scale / standardise_series(sample, context).scale
    noise_ratio = float(np.median(np.where(has_s0, noise_ratios, np.inf)))
    is_covered = has_s0 & (noise_ratios < MAX_RELATIVE_NOISE * noise_ratio)
    if not is_covered.any():
        return S0Quality(0, noise_ratio, 0)
    s0_sample *= noise_ratios[:, None]
    # Networks are smooth, so even weak ones exceed thermal noise in the sums of cubes.
    assert context.layout.positions is not None
    covered_layout = VoxelLayout(int(is_covered.sum()), context.layout.positions[rows[is_covered]])
    cubes, s0_cubes = (
        sum_cubes(values[is_covered], covered_layout)[:, context.is_usable] for values in (sample, s0_sample)
    )
    return S0Quality(float(is_covered.mean()), noise_ratio, estimate_bold_leakage(cubes, s0_cubes))


def sample_cubes(layout: VoxelLayout, voxel_count: int) -> Array:
    """Return the rows of about `voxel_count` brain voxels that form whole cubes."""
    assert layout.positions is not None
    rows = np.flatnonzero(layout.is_brain)
    sampled_rows: Array = rows[subsample_keys(encode_positions(layout.positions[rows] // CUBE_SIDE), voxel_count)]
    return sampled_rows


def estimate_bold_leakage(sample: Array, s0_sample: Array) -> float:
    """Return the gain from the run to S0 in the components with the lowest gain.

    Both samples are detrended, and have shape (voxel_count, volume_count).
    S0 has each source of the run times a gain: 1 for a change of S0, and 0 for BOLD signal if the echo times are
    correct. The gains are the eigenvalues of the regression of S0 on the run's principal components.
    """
    voxel_count, volume_count = sample.shape
    component_count = min(CHECK_COMPONENTS, volume_count // 3)
    axes = pca.compute_leading_axes(sample, component_count)[0][:, :component_count]
    maps = multiply_matrices(sample, axes)
    s0_maps = multiply_matrices(s0_sample, axes)
    powers = compute_cross_moment(maps, maps).diagonal()
    cross_powers = compute_cross_moment(maps, s0_maps)

    def estimate_thermal_power(other_sample: Array, component_powers: Array) -> float:
        """Return the mean product of `sample` and `other_sample` along each axis that is not a principal one."""
        total_power = np.mean(np.vecdot(sample, other_sample), dtype=float)
        return float((total_power - component_powers.sum()) / (volume_count - len(component_powers)))

    thermal_power = estimate_thermal_power(sample, powers)
    cross_powers -= estimate_thermal_power(s0_sample, cross_powers.diagonal()) * np.eye(len(powers))
    max_noise_power = thermal_power * (1 + (volume_count / voxel_count) ** 0.5) ** 2  # the Marchenko-Pastur edge
    is_strong = powers > MIN_POWER_RATIO * max_noise_power
    regression = cross_powers[np.ix_(is_strong, is_strong)] / (powers[is_strong, None] - thermal_power)
    gains = np.sort(np.linalg.eigvals(regression).real)
    if not len(gains):
        return 0
    lowest_gain = np.median(gains[:3])  # so that one outlier does not decide
    return float(np.median(gains[gains <= lowest_gain + GAIN_CLUSTER_WIDTH]))
