"""The in-memory result of `denoise`, `apply` and `decompose` in the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array
from fmri_tcca.method.components import Components
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.removal.model import Removal


@dataclass(frozen=True)
class DenoiseResult:
    """The preprocessed series, their components, and the model of what is subtracted from them."""

    runs: Sequence[PreprocessedRun]  # one for each concatenated run
    components: Components
    maps: Sequence[Array]  # one per component, of shape (voxel_count,), in units of each voxel's noise level
    removal: Removal | None = None  # None after `decompose`
    noise_map: Array | None = None  # (voxel_count,): the standard deviation of thermal noise; None without `thermal`

    @property
    def voxel_count(self) -> int:
        """The number of fitted voxels."""
        return len(self.runs[0].scaled)

    def get_series_pair(self, rows: slice | Array, unit: Array | None = None) -> tuple[Array, Array]:
        """Return the centred, gap-filled series of the voxels at `rows`, before and after denoising.

        Both have shape (row_count, volume_count), and they are equal after `decompose`. They are divided by `unit`,
        which is in image units and defaults to each voxel's noise level in the first run.
        """
        unit = self.runs[0].scale[rows, None] if unit is None else unit
        original = np.hstack([preprocessed.get_centred_series(rows) for preprocessed in self.runs])
        denoised = original
        if self.removal is not None:
            denoised = original - np.hstack([run_removal.get_voxel_series(rows) for run_removal in self.removal.runs])
        return original / unit, denoised / unit
