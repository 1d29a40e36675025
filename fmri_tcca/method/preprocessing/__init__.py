"""Preprocessing: volume and voxel selection, head segmentation, standardisation and despiking."""
