"""The status of each volume of a run, and conversion between the method's volume indices and those of the file."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fmri_tcca.core.linalg import Array, interpolate_rows
from fmri_tcca.method import drift


@dataclass(frozen=True)
class VolumeSelection:
    """The dummy, outlier and censored volumes of a file, with its run boundaries and baseline shifts.

    Volume indices start at 0 after the dummy volumes, which the method never reads. File indices include them.
    """

    is_usable: Array  # (volume_count,): False at blank, outlier and censored volumes
    dummy_count: int = 0
    censored: Sequence[int] = ()  # volumes that are excluded from the fit, and interpolated in the output
    run_starts: Sequence[int] = ()  # the first volume of each concatenated run after the first
    baseline_shifts: Sequence[int] = ()  # the first volume at each new baseline; the shift is removed

    @classmethod
    def from_dummy_count(cls, dummy_count: int, file_volume_count: int) -> VolumeSelection:
        """Build the selection before screening, in which every volume after the dummy volumes is usable."""
        return cls(np.ones(max(file_volume_count - dummy_count, 0), bool), dummy_count)

    @property
    def steady_state_slice(self) -> slice:
        """The file indices of all volumes after the dummy volumes."""
        return slice(self.dummy_count, self.dummy_count + len(self.is_usable))

    def to_file_indices(self, volume_indices: Array | Sequence[int]) -> Array:
        """Convert `volume_indices` to file indices."""
        file_indices: Array = np.asarray(volume_indices, int) + self.dummy_count
        return file_indices

    def from_file_indices(self, file_indices: Sequence[int]) -> list[int]:
        """Convert `file_indices` to volume indices, dropping those of dummy volumes."""
        return [index - self.dummy_count for index in file_indices if index >= self.dummy_count]

    def from_file_slice(self, file_slice: slice) -> slice:
        """Convert `file_slice` to a slice of volume indices, dropping the dummy volumes."""
        return slice(max(file_slice.start - self.dummy_count, 0), max(file_slice.stop - self.dummy_count, 0))

    def get_run_file_indices(self, run_slice: slice) -> Array:
        """Return the file indices of the run at `run_slice`, including the dummy volumes for the first run."""
        start = run_slice.start + self.dummy_count if run_slice.start else 0
        return np.arange(start, run_slice.stop + self.dummy_count)

    def pad_dummy_volumes(self, values: Array, fill_value: float = 0) -> Array:
        """Return `values`, whose first axis is time, with a row of `fill_value` prepended for each dummy volume."""
        pad_widths = [(self.dummy_count, 0), *[(0, 0)] * (values.ndim - 1)]
        return np.pad(values, pad_widths, constant_values=fill_value)

    @property
    def outliers(self) -> Array:
        """The indices of the volumes that are neither usable nor censored, and are written unchanged."""
        return np.setdiff1d(np.flatnonzero(~self.is_usable), self.censored).astype(int)

    @property
    def is_cleaned(self) -> Array:
        """The boolean mask of the volumes that are not outliers, with shape (volume_count,)."""
        return np.isin(range(len(self.is_usable)), self.outliers, invert=True)

    @property
    def unchanged_file_indices(self) -> Array:
        """The file indices of the dummy and outlier volumes, which are written unchanged."""
        return np.concatenate([np.arange(self.dummy_count), self.to_file_indices(self.outliers)])

    @property
    def runs(self) -> list[slice]:
        """The volume indices of each concatenated run."""
        return [slice(start, stop) for start, stop in pairwise([0, *self.run_starts, len(self.is_usable)])]

    def extract_run(self, run_slice: slice) -> VolumeSelection:
        """Return the selection for the run at `run_slice`, with indices relative to its first volume."""
        start, stop = run_slice.start, run_slice.stop
        return VolumeSelection(
            self.is_usable[run_slice],
            dummy_count=0 if start else self.dummy_count,
            censored=[index - start for index in self.censored if start <= index < stop],
            baseline_shifts=[index - start for index in self.baseline_shifts if start < index < stop],
        )

    @property
    def uncensored(self) -> VolumeSelection:
        """A copy in which the censored volumes are usable."""
        return replace(self, is_usable=self.is_cleaned, censored=())

    def censor_volumes(self, is_flagged: Array) -> VolumeSelection:
        """Return a copy that censors only the volumes where `is_flagged` is True, except that outliers stay so."""
        is_censored = is_flagged & self.is_cleaned
        return replace(self, is_usable=self.is_cleaned & ~is_censored, censored=np.flatnonzero(is_censored).tolist())

    @cached_property
    def shift_regressors(self) -> Array:
        """A unit step for each baseline shift, with shape (volume_count, shift_count).

        Like the series, the steps are interpolated across unusable volumes.
        """
        volume_indices = np.arange(len(self.is_usable))
        regressors = np.greater_equal.outer(volume_indices, np.array(self.baseline_shifts)).astype(float)
        interpolate_rows(regressors, self.is_usable)
        return regressors

    @cached_property
    def trend_basis(self) -> Array:
        """The orthonormal basis that is projected out before the fit: the constant, drift, then baseline shifts."""
        polynomials = drift.build_trend_basis(len(self.is_usable))
        if not self.baseline_shifts:
            return polynomials
        return np.linalg.qr(np.c_[polynomials, self.shift_regressors])[0]
