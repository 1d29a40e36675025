"""Image input and output: file formats, voxel grids, timing and compression."""
