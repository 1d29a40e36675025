"""The strength of injected artefacts. The command line imports this module at startup, so it does not import numpy."""

# An artefact's mean variance in the brain, relative to the run's. Real cardiac noise has 0.02 to 0.03.
DEFAULT_ARTEFACT_VARIANCE = 0.03
ARTEFACT_VARIANCE_BOUNDS = (0.001, 10.0)
