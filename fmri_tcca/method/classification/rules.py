"""The classification rules, with the metrics that they read and the reason for each threshold.

Some experiment produces almost any spatial or temporal pattern. A primary criterion that BOLD signal can meet therefore
classifies a component as noise only together with a supporting criterion that BOLD signal cannot meet.
The metrics table, the report, the reasons and `scripts/ablate.py` are all derived from `RULES`.
"""

from copy import replace
from functools import partial

from fmri_tcca.method.classification import echo_time, spatial_metrics, template_metrics, temporal_metrics
from fmri_tcca.method.classification.definitions import (
    ClassificationRule,
    Criterion,
    MetricDescription,
    Protection,
    SpatialMetric,
    TemporalMetric,
)
from fmri_tcca.method.preprocessing import segmentation

# Metrics

HIGH_FREQUENCY_FRACTION = TemporalMetric(
    "fast_share",
    "High-frequency fraction",
    "The fraction of its power above the band of the haemodynamic response. BOLD signal is mostly below 0.3.",
    temporal_metrics.compute_high_frequency_power,
    temporal_metrics.compute_thermal_high_frequency_fraction,
)
STEP_FRACTION = TemporalMetric(
    "step_share",
    "Step fraction",
    "The fraction of its power that is due to abrupt steps between consecutive volumes.",
    temporal_metrics.compute_step_power,
    lambda tr_s: 0,
)
SCALP_RATIO = SpatialMetric(
    "scalp_ratio",
    "Scalp ratio",
    "Its power per voxel in the scalp, relative to the brain.",
    spatial_metrics.compute_scalp_power,
)
BACKGROUND_RATIO = SpatialMetric(
    "air_ratio",
    "Background ratio",
    "Its power per voxel outside the head, in the octant where that is highest, relative to the brain.",
    spatial_metrics.compute_background_power,
)
ROUGHNESS = SpatialMetric(
    "roughness",
    "Roughness",
    "One minus the correlation of neighbouring voxels. Thermal noise has 1, and BOLD signal about 0.2 to 0.45.",
    spatial_metrics.compute_roughness,
)
SPATIAL_EXTENT = SpatialMetric(
    "reach",
    "Spatial extent",
    "Its lowest power per voxel among four outer parts of the brain, relative to the whole. A single region has 0.",
    spatial_metrics.compute_end_power,
    spatial_metrics.pool_end_forms,
)
DARK_RATIO = SpatialMetric(
    "dark_ratio",
    "White-matter ratio",
    "Its power per voxel in the darkest 30% of the brain, which is mostly white matter, relative to the whole.",
    spatial_metrics.compute_dark_power,
)
CSF_CONTRAST = SpatialMetric(
    "fluid_contrast",
    "CSF contrast",
    "Its excess power in voxels that are brighter than their neighbours, as CSF is, relative to its total power.",
    spatial_metrics.compute_csf_contrast,
)
CSF_BALANCE = SpatialMetric(
    "fluid_balance",
    "CSF sign balance",
    "Its relative power in deep CSF voxels, to the extent that they have opposite signs. BOLD signal has one sign.",
    spatial_metrics.compute_csf_balance,
)
STRIPINESS = SpatialMetric(
    "stripiness",
    "Stripe strength",
    "How much less neighbouring voxels of its map correlate in one direction than in the others.",
    spatial_metrics.compute_stripiness,
)
STRIPE_EXTENT = SpatialMetric(
    "stripes_across",
    "Stripe extent",
    "Its lowest stripe strength among four outer parts of the brain.",
    spatial_metrics.compute_end_stripiness,
    spatial_metrics.pool_end_forms,
)
S0_FRACTION = SpatialMetric(
    "s0_share",
    "S0 power ratio",
    "Its power when extrapolated to an echo time of zero (S0), relative to its power in the image. BOLD signal has 0. "
    "The extrapolation amplifies noise, so a weak component can exceed 1.",
    echo_time.compute_s0_power,
)
DISPLACEMENT_FIT = SpatialMetric(
    "shift_fit",
    "Displacement fit",
    "The fraction of its map that a displacement of the head explains.",
    template_metrics.fit_shift,
)
DISPLACEMENT_DETAIL = SpatialMetric(
    "shift_detail",
    "Displacement detail",
    "The fraction of its map that is predicted by a displacement estimated only from edges inside the brain.",
    partial(template_metrics.fit_by_detail, segmentation.compute_gradient, template_metrics.LINEAR),
)
GAIN_FIT = SpatialMetric(
    "gain_fit",
    "Gain fit",
    "The fraction of its map that a smooth scaling of the mean image explains.",
    partial(template_metrics.fit_template, template_metrics.get_intensity, template_metrics.CUBIC),
)
GAIN_IN_SCALP = SpatialMetric(
    "gain_in_scalp",
    "Gain in scalp",
    "The fraction of its map that is predicted by an intensity scaling estimated only from the scalp.",
    partial(template_metrics.fit_by_scalp, template_metrics.get_intensity, template_metrics.LINEAR),
)
GHOST_DETAIL = SpatialMetric(
    "ghost_detail",
    "Ghost detail",
    "The fraction of its map that the fine detail of an aliased copy of the head predicts.",
    partial(template_metrics.fit_ghosts, template_metrics.fit_by_detail),
)
GHOST_FIT = SpatialMetric(
    "ghost_fit",
    "Ghost fit",
    "The fraction of its map that an aliased copy of the head explains.",
    partial(template_metrics.fit_ghosts, template_metrics.fit_template),
)

STRENGTH = MetricDescription(
    "strength", "Strength", "Its power, relative to the strongest component that thermal noise alone would give."
)
TASK_FIT = MetricDescription(
    "task_fit", "Task fit", "The fraction of its time course that the task regressors explain."
)
GLOBAL_CHANGE = MetricDescription(
    "brightening",
    "Global change",
    "The standard deviation that it adds to the global signal, as a fraction of the mean.",
)

# Supporting criteria that several rules use

IN_SCALP = (Criterion(SCALP_RATIO, 0.42),)  # Real tasks reach 0.2 to 0.37, through the veins and the eyes.
ABRUPT_STEPS = (Criterion(STEP_FRACTION, 0.45),)  # Blood flow takes seconds to change, so BOLD has no steps.
HIGH_FREQUENCY = (Criterion(HIGH_FREQUENCY_FRACTION, 0.37),)  # A rapid event-related design has 0.1 to 0.3.
IN_WHITE_MATTER = Criterion(DARK_RATIO, 0.55)  # The map of a real task has about 0.2.

# Rules

# S0 holds no BOLD signal, so this rule is applied before all others. It names only the components that they cannot.
# Inflow gives a real response an S0 fraction of up to 0.1, whereas motion has 0.3 to 0.6.
ECHO_TIME_RULE = ClassificationRule("Echo time", "echo", Criterion(S0_FRACTION, 0.17))

# The rules are assigned components in this order, so those that identify the cause most reliably come first.
RULES = (
    ClassificationRule(
        "Displacement",
        "motion",
        # Strong activation biases realignment, so some combination of its maps reaches 0.45.
        Criterion(DISPLACEMENT_FIT, 0.6),
        # Activation on opposite surfaces of the brain meets the primary criterion, but displaces no interior edge.
        supporting_criteria=((Criterion(DISPLACEMENT_DETAIL, 0.25),), ABRUPT_STEPS, HIGH_FREQUENCY),
    ),
    # The ghost of BOLD signal stays below 0.1.
    ClassificationRule("Background", "ghost", Criterion(BACKGROUND_RATIO, 0.75)),
    ClassificationRule(
        "Receiver gain",
        "gain",
        Criterion(GAIN_FIT, 0.68),
        # Hypercapnia, breath-holds and drowsiness fully meet the primary criterion, at any speed of the response.
        supporting_criteria=(
            (
                # A real global signal has 0.13, and up to 0.35 after slight smoothing.
                Criterion(GAIN_IN_SCALP, 0.48),
                # Without power in the scalp, the prediction from the scalp is spurious.
                Criterion(SCALP_RATIO, 0.025),
            ),
            ABRUPT_STEPS,
        ),
        is_in_s0=True,
    ),
    ClassificationRule(
        "Ghost",
        "ghost",
        Criterion(GHOST_DETAIL, 0.55),
        # By chance, a rough map can match the ghost's detail and a broad map its outline, but no map matches both.
        supporting_criteria=((Criterion(GHOST_FIT, 0.5),),),
    ),
    ClassificationRule(
        "High frequency",
        "fast",
        Criterion(HIGH_FREQUENCY_FRACTION, 0.55),
        # Deep nuclei and brief stimuli give responses this fast in many regions, but with smooth maps in grey matter.
        supporting_criteria=(
            (Criterion(SPATIAL_EXTENT, 0.4), IN_WHITE_MATTER),
            IN_SCALP,
            (Criterion(ROUGHNESS, 0.56),),
        ),
    ),
    ClassificationRule(
        "Stripes",
        "stripes",
        Criterion(STRIPINESS, 0.52),
        # Sensory maps, cortical columns and sheets of cortex meet the primary criterion, but only within one region.
        supporting_criteria=(
            (Criterion(STRIPE_EXTENT, 0.2),),
            (Criterion(BACKGROUND_RATIO, 0.3),),
        ),
    ),
    ClassificationRule(
        "CSF",
        "pulse",
        # Strong activation at the brain edge reaches 0.1 in small voxels.
        Criterion(CSF_CONTRAST, 0.13),
        # Venous BOLD signal meets the primary criterion, but has one sign, or lies in one region or at the brain edge.
        supporting_criteria=(
            (
                Criterion(CSF_BALANCE, 0.06),
                Criterion(SPATIAL_EXTENT, 0.35),
                # After smoothing, CSF cannot be distinguished from the adjacent cortex.
                Criterion(ROUGHNESS, 0.09),
            ),
            HIGH_FREQUENCY,
        ),
        is_in_s0=True,
    ),
    # Real tasks reach 0.4, and more if eye movements correlate with them.
    ClassificationRule("Scalp", "scalp", Criterion(SCALP_RATIO, 2.2)),
    ClassificationRule(
        "Roughness",
        "rough",
        # Real tasks reach 0.46, because veins are narrow.
        Criterion(ROUGHNESS, 0.72),
        # The fine patterns that multivariate decoding uses meet the primary criterion, but only in grey matter.
        supporting_criteria=(
            IN_SCALP,
            HIGH_FREQUENCY,
            ABRUPT_STEPS,
            (Criterion(SPATIAL_EXTENT, 0.58), Criterion(DARK_RATIO, 0.78)),
        ),
        is_in_s0=True,
    ),
    ECHO_TIME_RULE,
)
RULE_METRICS = tuple(dict.fromkeys(criterion.metric for rule in RULES for criterion in rule.criteria))

# Protections

TASK_RELATED = Criterion(TASK_FIT, 0.55)  # Task-locked motion stays below it.
PROTECTIONS = (
    # Thermal noise raises the high-frequency fraction of a weak component, which may be a rapid event-related response.
    Protection("Weak high frequency", (Criterion(STRENGTH, 1.8, is_upper_bound=True), *HIGH_FREQUENCY)),
    Protection("Task", (TASK_RELATED,)),
    # A gas challenge reaches the scalp, so the rules would classify it as noise. Scanners are specified to be stable
    # to a few tenths of a percent.
    Protection(
        "Slow global change",
        (
            Criterion(GLOBAL_CHANGE, 0.0085),
            *(replace(criterion, is_upper_bound=True) for criterion in (*ABRUPT_STEPS, *HIGH_FREQUENCY)),
        ),
    ),
)
