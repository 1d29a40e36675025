"""Noise removal: estimate each voxel's artefact amplitudes, and combine them with confounds and filters."""
