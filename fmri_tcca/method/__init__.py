"""The denoising method on in-memory arrays: from the series of a run to its components and removal model."""
