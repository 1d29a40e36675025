"""Binary morphology on a grid.

It is implemented here because importing `scipy.ndimage` takes a fifth of the time needed to denoise a small run.
"""

from collections.abc import Sequence

import numpy as np

from fmri_tcca.core.linalg import Array


def dilate_mask(mask: Array, radii: Sequence[int]) -> Array:
    """Return the boolean `mask` dilated with face connectivity, by `radii[axis]` voxels along each axis."""
    for iteration in range(max(radii)):
        dilated = mask.copy(order="K")
        for axis in range(mask.ndim):
            if iteration < radii[axis]:
                source = np.moveaxis(mask, axis, 0)
                destination = np.moveaxis(dilated, axis, 0)
                destination[1:] |= source[:-1]
                destination[:-1] |= source[1:]
        mask = dilated
    return mask


def erode_mask(mask: Array, radii: Sequence[int]) -> Array:
    """Return the boolean `mask` eroded with face connectivity, by `radii[axis]` voxels along each axis.

    The border of the grid causes no erosion, so that a slab acquisition keeps its outer slices.
    """
    return ~dilate_mask(~mask, radii)


def close_mask(mask: Array, radii: Sequence[int]) -> Array:
    """Return the morphological closing of `mask` (dilation, then erosion, by `radii`) on an unbounded grid."""
    padded = np.pad(mask, [(radius, radius) for radius in radii])
    closed = erode_mask(dilate_mask(padded, radii), radii)
    return closed[tuple(slice(radius, radius + size) for radius, size in zip(radii, mask.shape))]
