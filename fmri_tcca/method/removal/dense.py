"""Subtracted terms that do not have low rank: the stopband of a low-pass filter, and thermal noise.

Neither is stored as a second full-precision series, because a run is too large to hold in memory twice. All methods
return values in image units.
"""

from dataclasses import dataclass

import numpy as np

from fmri_tcca import parallel
from fmri_tcca.core.linalg import Array, interpolate_rows, multiply_matrices
from fmri_tcca.core.projection import Passband
from fmri_tcca.method.preprocessing.standardisation import PreprocessedRun
from fmri_tcca.method.run_context import RunContext

BLOCK_VOXELS = 512


@dataclass(frozen=True)
class StopbandSignal:
    """The signal that a low-pass filter removes: the series minus its passband signal, `maps @ time_courses.T`."""

    preprocessed: PreprocessedRun
    maps: Array  # (voxel_count, basis_count), in image units
    time_courses: Array  # (volume_count, basis_count), interpolated at the unusable volumes
    is_cleaned: Array  # (volume_count,); False at the volumes that are unchanged in the output

    @classmethod
    def from_passband(cls, passband: Passband, preprocessed: PreprocessedRun, context: RunContext) -> StopbandSignal:
        """Compute the part of the series in `preprocessed` that is outside `passband`."""
        time_courses = passband.basis.astype(np.float32)
        maps = np.empty((len(preprocessed.scaled), time_courses.shape[1]), np.float32)

        def project_block(rows: slice) -> None:
            """Store the passband coefficients of `rows` in `maps`."""
            np.matmul(preprocessed.get_centred_series(rows), time_courses, out=maps[rows])

        parallel.run_parallel(project_block, parallel.split_range(len(maps), BLOCK_VOXELS))
        interpolate_rows(time_courses, context.is_usable)
        return cls(preprocessed, maps, time_courses, context.volume_selection.is_cleaned)

    def get_voxel_series(self, voxels: slice | Array) -> Array:
        """Return the stopband signal of `voxels`, of shape (voxel_count, volume_count)."""
        signal = self.preprocessed.get_centred_series(voxels, with_censored=False)
        signal -= self.maps[voxels] @ self.time_courses.T
        signal *= self.is_cleaned
        return signal

    def get_volumes(self, volumes: slice) -> Array:
        """Return the stopband signal at `volumes`, of shape (volume_count, voxel_count)."""
        signal = self.preprocessed.get_interpolated_volumes(volumes)
        signal -= multiply_matrices(self.maps, self.time_courses[volumes].T, order="F").T
        signal[~self.is_cleaned[volumes]] = 0
        return signal

    def compute_weighted_mean(self, voxel_weights: Array) -> Array:
        """Return the mean over voxels with `voxel_weights`, of shape (volume_count,)."""
        spikes = self.preprocessed.spikes
        mean_signal = self.preprocessed.compute_interpolated_mean(voxel_weights)
        mean_signal[spikes.volumes] += voxel_weights * self.preprocessed.scale @ spikes.maps
        passband_signal = self.time_courses @ (voxel_weights @ self.maps)
        return np.asarray((mean_signal - passband_signal) * self.is_cleaned)


@dataclass(frozen=True)
class ThermalNoise:
    """Noise that is stored explicitly, with a scale factor for each voxel."""

    # (voxel_count, volume_count). Half precision is sufficient, since its rounding error is 1/2000 of the noise.
    values: Array
    scale: Array  # (voxel_count,); converts `values` to image units

    def get_voxel_series(self, voxels: slice | Array) -> Array:
        """Return the noise of `voxels`, of shape (voxel_count, volume_count)."""
        return np.asarray(self.values[voxels] * self.scale[voxels, None])

    def get_volumes(self, volumes: slice) -> Array:
        """Return the noise at `volumes`, of shape (volume_count, voxel_count)."""
        return np.asarray(self.values[:, volumes].T * self.scale)

    def compute_weighted_mean(self, voxel_weights: Array) -> Array:
        """Return the mean over voxels with `voxel_weights`, of shape (volume_count,)."""
        blocks = parallel.split_range(len(voxel_weights), BLOCK_VOXELS)
        return np.asarray(sum(voxel_weights[rows] @ self.get_voxel_series(rows) for rows in blocks))
