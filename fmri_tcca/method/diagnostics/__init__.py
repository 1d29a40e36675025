"""Measurements of a run that do not affect its denoising: confounds, quality metrics and predictions."""
