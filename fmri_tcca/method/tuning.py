"""The tuned constants of the method, with the reason for each value.

`scripts/ablate.py` overrides them to disable one step at a time. `docs/method.md` defines each quantity.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The thresholds at which a linear score is 0 and 1. Where None is allowed, it disables the step.
type Ramp = tuple[float, float]


@dataclass(frozen=True)
class Tuning:
    """The tuned constants, grouped by the step that uses them."""

    # --- Segmentation of the mean image ---

    # The minimum brain intensity, relative to the centre of the head. Coil bias reduces white matter to about 0.5,
    # and the scalp is darker.
    brain_brightness: float = 0.45
    # The minimum tissue intensity on the same scale. Ghosts in the background stay below it.
    tissue_brightness: float = 0.1

    # --- Despiking ---

    # The squared deviation from the adjacent volumes, relative to its typical value. Lower thresholds also alter
    # thermal noise and activation, which reduces sensitivity.
    spike_thresholds: Ramp | None = (4.0, 9.0)
    # Above this TR, BOLD peaks begin to resemble spikes, so `spike_thresholds` increase with the square of the TR.
    spike_tr_s: float = 2.2
    # The factor on `spike_thresholds` in the first two and last two volumes, where an onset resembles a spike.
    spike_boundary_factor: float = 3.0

    # --- Principal components ---

    # Real runs have 30 to 50 components above thermal noise, and weak networks need additional ones.
    base_component_count: int = 60
    # A longer run has more components above thermal noise.
    components_per_volume: float = 0.04
    # The fraction of thermal power that is subtracted from a map's power. At 1, noise dominates a weak map's ratios.
    thermal_discount: float = 0.8

    # --- Classification. The thresholds of each rule are in `classification/rules.py`. ---

    # The names of the rules to skip.
    disabled_rules: tuple[str, ...] = ()
    # The scores of a rule at which a component has weight 0 and weight 1. The subspace is searched for each.
    noise_scores: Ramp = (0.25, 0.75)
    # The power, relative to the maximum for thermal noise, that a temporal primary criterion requires. A weaker
    # component is not worth removing.
    primary_power: Ramp = (0.45, 1.2)
    # The same for a supporting criterion. It is lower because the primary criterion has established the strength.
    supporting_power: Ramp = (0, 0.15)
    # The fraction of a time course that the design must explain, above the null level, for the reason `task`.
    # Null designs stay below it.
    task_fit: float = 0.3

    # --- Protection of signal ---

    # The expected squared cosine between the spatial filter of a noise component and a network's map.
    signal_crosstalk: float = 0.005
    # The same between an artefact's map and a network's map. An error here removes signal.
    noise_crosstalk: float = 0.0015
    # Added to both values if both maps are spatially broad, such as those of a ghost and of the global signal.
    broad_map_crosstalk: float = 0.15
    # The variance of a network where it is active, relative to its mean variance in the brain.
    network_variance: float = 50.0
    # The prior variance of a condition's response in any voxel, relative to the thermal noise of one volume.
    task_variance: float = 15.0
    # The prior BOLD variance in any voxel at the peak frequency of the HRF, relative to thermal noise.
    bold_variance: float = 50.0
    # The same for periods above 128 s. It is so high that long task blocks never contribute to noise amplitudes.
    slow_variance: float = 1e6
    # The factor on that band of the noise time courses. It halves the loss of long blocks, and leaves a quarter of the
    # variance of slow noise, which a high-pass filter removes.
    drift_band_weight: float = 0.5
    # Replaces `bold_variance` when an amplitude is tested against the null distribution.
    null_bold_variance: float = 6.5
    # Without shrinkage, every voxel loses one degree of freedom to every noise component.
    use_shrinkage: bool = True
    # A patch must be small enough to contain few artefacts, and large enough to distinguish them from noise.
    patch_voxel_count: int = 700

    # --- CCA within slices ---

    # The principal components of a slice. Pulsation and respiration need two for each harmonic. 0 disables the step.
    slice_component_count: int = 12
    # The factor on the Marchenko-Pastur edge. Realignment correlates the noise of neighbours, which raises the edge.
    slice_null_margin: float = 1.3
    # The high-frequency fraction at which a variate has weight 0 and 1. BOLD signal has 0.1 to 0.15 at any TR.
    slice_high_frequency: Ramp = (0.16, 0.24)
    # The same for the slope of the adjacent slices' map on its own. Activation and smoothed noise exceed 0.5.
    slice_continuity: Ramp = (0.5, 0.25)
    # The high-frequency fraction, relative to white noise, at which none and all of its BOLD band is subtracted.
    slice_whiteness: Ramp = (0.3, 1.0)
    # The mean squared amplitude, relative to the null level, below which a voxel is unchanged.
    slice_shrinkage_power: float = 0.5
    # The fraction of a voxel's power in the retained variates that is added to that level. It protects fine patterns.
    slice_leakage: float = 0.025

    # --- Multi-echo data ---

    # Echoes give estimates of the networks that are free of artefacts, so the network prior can replace the spectral
    # prior as protection.
    echo_overrides: Mapping[str, Any] = frozendict(
        bold_variance=1.0, slow_variance=0.0, drift_band_weight=1.0, network_variance=200.0
    )
    # Values of `null_bold_variance` that are tried in order, before the single-echo values are used as a fallback.
    echo_null_bold_variances: tuple[float, ...] = (0.0, 1.5, 4.0)
    # The fraction of any BOLD signal that the average voxel may be expected to lose with one of those values.
    max_echo_signal_loss: float = 0.025


TUNING = Tuning()
