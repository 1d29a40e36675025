"""The terms in which the reports name artefact classes, metrics and the findings that decide a label."""

from fmri_tcca.method.classification import labelling
from fmri_tcca.method.classification.rules import GLOBAL_CHANGE, RULE_METRICS, STRENGTH, TASK_FIT

REASON_TITLES = {  # by the value in the `reason` column
    labelling.SPIKE: "spike",
    "motion": "head motion",
    "ghost": "ghosting",
    "gain": "receiver gain change",
    "fast": "high-frequency noise",
    "stripes": "stripe artefact",
    "pulse": "CSF or vascular pulsation",
    "scalp": "extracerebral signal",
    "rough": "spatially incoherent noise",
    "echo": "TE-independent noise",
    labelling.LOCAL: "slice-specific noise",
    "task": "task-related",
    "bold-like": "BOLD-like",
    labelling.WEAK: "near the noise floor",
    labelling.NOT_UNMIXED: "low-frequency",
    labelling.MANUAL: "manually labelled",
}
METRICS = {  # the title and the definition, by column of the metrics table
    "variance_share": ("Variance", "Its fraction of the run's variance, after each voxel is scaled by its noise."),
    "autocorrelation": (
        "Autocorrelation",
        "The correlation of its time course with a delayed copy. It is high for slow signals, including head motion.",
    ),
    "p_value": ("p value", "The probability that white noise gives a component with this autocorrelation or more."),
    STRENGTH.column: (STRENGTH.title, STRENGTH.description),
    "te_dependence": (
        "TE dependence",
        "How far its amplitude grows with echo time (TE): 0 if it is constant, and 1 for BOLD signal.",
    ),
    **{metric.column: (metric.title, metric.description) for metric in RULE_METRICS},
    "smoothness": ("Smoothness", "The correlation of its map with the mean of each voxel's neighbours."),
    "skewness": ("Skewness", "The skewness of its smoothed map. It is high for clusters of one sign, as in a network."),
    "motion_fit": ("Motion fit", "The fraction of its time course that the motion parameters explain."),
    "cardiac_fit": ("Cardiac fit", "The fraction of its time course that the recorded cardiac phase explains."),
    "respiratory_fit": ("Respiratory fit", "The fraction of its time course that the recorded breathing explains."),
    **{metric.column: (metric.title, metric.description) for metric in (TASK_FIT, GLOBAL_CHANGE)},
}
FINDINGS = {  # what it means that a component meets a criterion, by the criterion's column
    "fast_share": "it fluctuates faster than the haemodynamic response",
    "step_share": "its time course has abrupt steps",
    "scalp_ratio": "it is present in the scalp",
    "air_ratio": "it is present in the background outside the head",
    "roughness": "its map changes from one voxel to the next",
    "reach": "it extends across the brain",
    "dark_ratio": "it is present in white matter",
    "fluid_contrast": "it is concentrated in CSF and vessels",
    "fluid_balance": "it has opposite signs among those",
    "stripiness": "its map has stripes",
    "stripes_across": "the stripes span the brain",
    "s0_share": "its amplitude does not grow with echo time as that of BOLD signal does",
    "shift_fit": "its map matches a small displacement of the head",
    "shift_detail": "that displacement also moves edges inside the brain",
    "gain_fit": "it scales the intensity of all tissue alike",
    "gain_in_scalp": "the scalp is scaled in the same way",
    "ghost_detail": "its map has the detail of an aliased copy of the head",
    "ghost_fit": "it also has the outline of that copy",
}
PROTECTION_FINDINGS = {  # by the name of the protection
    "Weak high frequency": "it is weak enough to be a rapid BOLD response mixed with thermal noise",
    "Task": "its time course follows the task",
    "Slow global change": "it is a large, slow change of the global signal, as in a breath-hold or a gas challenge",
}
