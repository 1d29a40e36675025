"""Principal component analysis of tall matrices, by exact or block Krylov eigendecomposition of the Gram matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fmri_tcca.core.linalg import (
    MIN_SINGULAR_VALUE,
    Array,
    average_in_blocks,
    normalise_columns,
    project_out,
    sample_indices,
    take_rows,
)

MAX_GRAM_COLUMNS = 1500  # with more, the cubic cost of the exact solver exceeds the cost of the Krylov solver
KRYLOV_ITERATION_COUNT = 6  # the leading axes converge first, and the others are thermal noise
KRYLOV_OVERSAMPLING = 8  # vectors per block in addition to the requested axes
DOUBLE_TOLERANCE = 1e-13  # exceeds the rounding error of float32 data, and of a Gram matrix in float64
BLOCK_ROW_COUNT = 2048


@dataclass(frozen=True)
class Submatrix:
    """A selection of rows and columns of a matrix, which is copied only one block of rows at a time."""

    matrix: Array
    rows: Array  # indices into `matrix`
    columns: slice | Array

    def take_rows(self, indices: slice | Array) -> Array:
        """Return a copy of the submatrix's rows at `indices`."""
        return take_rows(self.matrix, self.rows[indices])[:, self.columns]

    @property
    def column_count(self) -> int:
        """The number of selected columns."""
        return int(self.take_rows(slice(0)).shape[1])

    def average_blocks(self, sum_block: Callable[[Array], Array]) -> Array:
        """Return the mean over all rows of a quantity that `sum_block` sums over one block of rows."""
        return average_in_blocks(lambda indices: sum_block(self.take_rows(indices)), len(self.rows), BLOCK_ROW_COUNT)


def compute_leading_axes(
    matrix: Array,
    axis_count: int,
    tolerance: float = 1e-6,
    rows: Array | None = None,
    columns: slice | Array = slice(None),
) -> tuple[Array, Array]:
    """Return the leading right singular vectors of a tall `matrix`, and the mean square of its rows along each.

    The vectors are columns, in descending order of variance. The first `axis_count` are accurate, and any others that
    the solver produces follow. Axes with a variance below `tolerance` times the largest are dropped. `rows` and
    `columns` restrict the analysis to a submatrix.
    """
    submatrix = Submatrix(matrix, np.arange(len(matrix)) if rows is None else rows, columns)
    if submatrix.column_count <= max(MAX_GRAM_COLUMNS, axis_count):
        variances, axes = np.linalg.eigh(submatrix.average_blocks(lambda block: block.T @ block))
    else:
        start_vectors = submatrix.take_rows(sample_indices(len(submatrix.rows), axis_count + KRYLOV_OVERSAMPLING)).T
        variances, axes = compute_krylov_eigenpairs(
            lambda vectors: submatrix.average_blocks(partial(apply_gram_matrix, vectors)), start_vectors
        )
    rank = np.count_nonzero(variances > tolerance * variances[-1])
    return axes[:, ::-1][:, :rank], variances[::-1][:rank]


def compute_principal_axes(centred: Array, max_axis_count: int | None = None) -> tuple[Array, Array]:
    """Return the principal axes of `centred`, and its sum of squares along each, in descending order.

    `centred` has shape (sample_count, variable_count), tall or wide. The axes have shape (variable_count, axis_count),
    where axis_count is the rank, or `max_axis_count` if that is lower.
    """
    matrix = np.asarray(centred, float)
    is_wide = matrix.shape[1] > len(matrix)
    tall_matrix = matrix.T if is_wide else matrix
    axes, variances = compute_leading_axes(tall_matrix, tall_matrix.shape[1], DOUBLE_TOLERANCE)
    axes = axes[:, :max_axis_count]
    sums_of_squares = variances[:max_axis_count] * len(tall_matrix)
    if is_wide:
        axes = tall_matrix @ axes / np.sqrt(sums_of_squares)
    return axes, sums_of_squares


def apply_gram_matrix(vectors: Array, block: Array) -> Array:
    """Return `block.T @ block @ vectors` without forming the Gram matrix of `block`."""
    return np.asarray(block.T @ (block @ vectors))


def approximate_leading_axes(matrix: Array, axis_count: int) -> tuple[Array, Array]:
    """Return at most `axis_count` leading right singular vectors of `matrix`, and its mean square along each.

    This is `compute_leading_axes` for a float32 matrix that fits in the CPU cache. It is several times faster, but the
    axes whose variance is near that of the remaining ones are not accurate. The start vectors are fixed, so the result
    does not depend on the order of the rows.
    """
    start_vectors = np.random.default_rng(0).standard_normal((matrix.shape[1], axis_count))
    variances, axes = compute_krylov_eigenpairs(
        lambda vectors: apply_gram_matrix(vectors, matrix) / len(matrix), start_vectors
    )
    return axes[:, ::-1][:, :axis_count], variances[::-1][:axis_count]


def orthonormalise_by_gram_matrix(columns: Array) -> Array:
    """Return an approximately orthonormal basis of the tall matrix `columns`, whose norms must be near 1.

    This is several times faster than `orthonormalise_columns`. Its error grows with the square of the condition
    number, and a second call removes that error.
    """
    eigenvalues, rotation = np.linalg.eigh(columns.T @ columns)
    is_independent = eigenvalues > MIN_SINGULAR_VALUE**2
    return np.asarray(columns @ (rotation[:, is_independent] / np.sqrt(eigenvalues[is_independent])))


def compute_krylov_eigenpairs(multiply: Callable[[Array], Array], start_vectors: Array) -> tuple[Array, Array]:
    """Return the leading eigenvalues and eigenvectors of a symmetric matrix, in ascending order.

    `multiply` returns the product of the matrix and float32 vectors, which are columns like `start_vectors`. The cost
    of the block Krylov iteration is linear in the size of the vectors.
    """
    vectors = start_vectors
    basis = np.empty((len(vectors), 0))
    products = []
    for _ in range(KRYLOV_ITERATION_COUNT):
        # The second pass restores the orthogonality that the first pass loses to rounding.
        vectors = orthonormalise_by_gram_matrix(project_out(normalise_columns(vectors.astype(float)), basis))
        vectors = orthonormalise_by_gram_matrix(project_out(vectors, basis))
        basis = np.hstack([basis, vectors])
        vectors = multiply(vectors.astype(np.float32))
        products.append(vectors)
    eigenvalues, rotation = np.linalg.eigh(basis.T @ np.hstack(products))
    return eigenvalues, basis @ rotation
