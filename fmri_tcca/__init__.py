"""Denoise fMRI by temporal canonical correlation analysis.

Each public name is imported lazily, on first use, so that importing the package is fast.
"""

from fmri_tcca.version import __version__ as __version__
lazy from fmri_tcca.api.runs import apply, audit, combine, decompose, denoise, regress, simulate
lazy from fmri_tcca.api.studies import batch, bids, group
lazy from fmri_tcca.core.cca import cca
lazy from fmri_tcca.core.correlation_variance import estimate_fisher_z_variance
lazy from fmri_tcca.errors import InputError, LimitError, OutputError, TccaError, TccaWarning
lazy from fmri_tcca.estimators import ContinuumRegression, TemporalCCA
lazy from fmri_tcca.workflow.result import Result

__all__ = [
    "ContinuumRegression",
    "InputError",
    "LimitError",
    "OutputError",
    "Result",
    "TccaError",
    "TccaWarning",
    "TemporalCCA",
    "apply",
    "audit",
    "batch",
    "bids",
    "cca",
    "combine",
    "decompose",
    "denoise",
    "estimate_fisher_z_variance",
    "group",
    "regress",
    "simulate",
]
