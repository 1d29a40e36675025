"""Reduce a run to a subspace, and separate it into artefact and signal components."""
