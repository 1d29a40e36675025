"""Linear operators on time courses: passband projections and low-rank subtractions."""

from dataclasses import dataclass

import numpy as np

from fmri_tcca.core.linalg import Array, normalise_columns, orthonormalise_columns, project_out

MIN_COSINE = 1e-3  # between a regressor and the time course that is subtracted for it, relative to the largest
RANK_TOLERANCE = 1e-6  # relative singular value below which regressors are collinear


@dataclass(frozen=True)
class Passband:
    """An orthogonal projection onto the time courses that a filter passes. It leaves unusable volumes unchanged."""

    basis: Array  # (volume_count, rank), orthonormal; spans the constant, and is zero at unusable volumes
    is_usable: Array  # (volume_count,)

    def __call__(self, time_courses: Array) -> Array:
        """Return the filtered `time_courses`, whose first axis is time."""
        filtered: Array = self.basis @ (self.basis.T @ time_courses)
        filtered[~self.is_usable] = time_courses[~self.is_usable]
        return filtered


@dataclass(frozen=True)
class Subtraction:
    """The linear operator that maps y to `passband(y) - time_courses @ projectors.T @ y`."""

    projectors: Array  # (volume_count, rank); they estimate the amplitudes
    time_courses: Array  # (volume_count, rank); they are subtracted with those amplitudes
    passband: Passband | None = None  # `time_courses` lie within it

    @classmethod
    def from_regressors(cls, regressors: Array, safe_regressors: Array, is_usable: Array) -> Subtraction:
        """Build the operator that leaves y uncorrelated with `regressors` over the usable volumes, with its mean.

        It subtracts a combination of `safe_regressors`: versions of `regressors`, such as smoothed ones, that can be
        subtracted without adding artefacts. Both have shape (volume_count, regressor_count).
        """
        centred = centre_usable_rows(regressors, is_usable)
        basis = orthonormalise_columns(centred)
        if safe_regressors is regressors:
            return cls(basis, basis)
        basis_coefficients = np.linalg.lstsq(centred, basis, RANK_TOLERANCE)[0]
        safe_basis = centre_usable_rows(safe_regressors, is_usable) @ basis_coefficients
        return cls(basis, safe_basis @ np.linalg.pinv(basis.T @ safe_basis, MIN_COSINE))

    def __call__(self, time_courses: Array) -> Array:
        """Return the residual of `time_courses`, whose first axis is time."""
        residual: Array = self.apply_passband(time_courses) - self.time_courses @ (self.projectors.T @ time_courses)
        return residual

    def apply_passband(self, time_courses: Array) -> Array:
        """Return `time_courses` filtered by `passband`, or unchanged if that is None."""
        return time_courses if self.passband is None else self.passband(time_courses)

    def append_passband(self, passband: Passband | None) -> Subtraction:
        """Return this operator followed by `passband`, which replaces any existing passband unless it is None."""
        if passband is None:
            return self
        return Subtraction(self.projectors, passband(self.time_courses), passband)

    def append_subtraction(self, other: Subtraction) -> Subtraction:
        """Return this operator followed by `other`, whose columns must lie within this operator's passband."""
        composed_projectors = other.projectors - self.projectors @ (self.time_courses.T @ other.projectors)
        projectors = np.c_[self.projectors, composed_projectors]
        time_courses = np.c_[self.time_courses, other.time_courses]
        return Subtraction(projectors, time_courses, self.passband)

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom that the operator removes, including those of the stopband."""
        stopband_rank = 0
        if self.passband is not None:
            stopband_rank = int(self.passband.is_usable.sum()) - self.passband.basis.shape[1]
        return float(np.vdot(self.projectors, self.time_courses)) + stopband_rank


def centre_usable_rows(columns: Array, is_usable: Array) -> Array:
    """Return `columns` minus their means over the rows where `is_usable` is True, with zeros in the other rows."""
    row_mask = is_usable[:, None]
    return project_out(columns * row_mask, normalise_columns(row_mask.astype(float)))
