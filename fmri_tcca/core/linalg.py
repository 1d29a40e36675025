"""The array type, and the matrix operations that are used throughout the package."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fmri_tcca import parallel

type Array = NDArray[Any]
type MemoryOrder = Literal["C", "F"]  # row-major or column-major

EPSILON = 1e-20  # prevents division by zero, and is far below any value in the data
CACHE_VALUE_COUNT = 2**17  # 512 KiB in float32
MIN_CACHE_ROW_COUNT = 64
GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractional parts of its multiples form a low-discrepancy sequence
CONCATENATION_BLOCK_SIZE = 1024  # rows
CROSS_MOMENT_BLOCK_SIZE = 8192  # rows
MIN_SINGULAR_VALUE = 1e-6  # below which a direction is redundant, for columns with a norm near 1
CONSTANT_TOLERANCE = 1e-12  # a column is constant if centring leaves at most this fraction of its norm


def multiply_matrices(tall_matrix: Array, small_matrix: Array, order: MemoryOrder = "C") -> Array:
    """Return `tall_matrix @ small_matrix` in float32 with memory layout `order`, computed in parallel row blocks."""
    small_matrix = np.ascontiguousarray(small_matrix, np.float32)
    product = np.empty((len(tall_matrix), small_matrix.shape[1]), np.float32, order)

    def multiply_block(rows: slice) -> None:
        """Write `rows` of the product."""
        np.matmul(tall_matrix[rows], small_matrix, out=product[rows])

    parallel.run_parallel(multiply_block, parallel.split_range(len(tall_matrix)))
    return product


def take_rows(matrix: Array, rows: Array) -> Array:
    """Return `matrix[rows]`, faster than advanced indexing if `matrix` is contiguous."""
    # `take` copies its whole input unless that is C-contiguous, so a column-major matrix is transposed first.
    if matrix.flags.c_contiguous:
        return matrix.take(rows, axis=0)
    if matrix.flags.f_contiguous:
        return matrix.T.take(rows, axis=1).T
    return matrix[rows]


def concatenate_columns(*matrices: Array) -> Array:
    """Return the columns of all `matrices` as one float32 matrix, copied in parallel row blocks."""
    row_count = len(matrices[0])
    column_count = sum(matrix.shape[1] for matrix in matrices)
    concatenated = np.empty((row_count, column_count), np.float32)

    def concatenate_block(rows: slice) -> None:
        """Write `rows` of the result."""
        np.concatenate([matrix[rows] for matrix in matrices], axis=1, out=concatenated[rows])

    parallel.run_parallel(concatenate_block, parallel.split_range(row_count, CONCATENATION_BLOCK_SIZE))
    return concatenated


def average_in_blocks(sum_block: Callable[[slice], Array], row_count: int, block_size: int) -> Array:
    """Return the float64 mean of a quantity over `row_count` rows, computed in parallel.

    `sum_block` receives a slice of at most `block_size` rows, and returns the sum of the quantity over them.
    """
    block_sums = parallel.map_parallel(sum_block, parallel.split_range(row_count, block_size))
    total = next(block_sums).astype(float)
    for block_sum in block_sums:
        total += block_sum
    total /= row_count
    return total


def compute_cross_moment(left: Array, right: Array) -> Array:
    """Return `left.T @ right / len(left)`, computed in parallel row blocks and accumulated in float64."""
    return average_in_blocks(lambda rows: left[rows].T @ right[rows], len(left), CROSS_MOMENT_BLOCK_SIZE)


def orthonormalise_columns(columns: Array) -> Array:
    """Return an orthonormal basis of `columns`, with shape (row_count, rank).

    The rank threshold is absolute, so the caller must scale `columns` to norms near 1.
    """
    left_vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left_vectors[:, singular_values > MIN_SINGULAR_VALUE]


def project_out(columns: Array, orthonormal_basis: Array) -> Array:
    """Return `columns` minus their projection onto the columns of `orthonormal_basis`."""
    residual: Array = columns - orthonormal_basis @ (orthonormal_basis.T @ columns)
    return residual


def normalise_columns(columns: Array) -> Array:
    """Return `columns` scaled to unit norm, leaving all-zero columns at zero."""
    normalised: Array = columns / np.maximum(np.linalg.norm(columns, axis=0), EPSILON)
    return normalised


def standardise_columns(columns: Array) -> Array:
    """Return `columns` centred and scaled to unit norm, with constant columns set to zero.

    Centring comes first, so that a large mean does not push a column's variation below a later rank threshold.
    """
    centred = columns - columns.mean(0)
    is_varying = np.linalg.norm(centred, axis=0) > CONSTANT_TOLERANCE * np.linalg.norm(columns, axis=0)
    return normalise_columns(centred * is_varying)


def count_cached_rows(column_count: int) -> int:
    """Return the number of rows of `column_count` values to process at once, so that they fit in the CPU cache."""
    return max(MIN_CACHE_ROW_COUNT, CACHE_VALUE_COUNT // column_count)


def sample_indices(length: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices in `range(length)`."""
    index_count = min(length, max_count)
    return np.arange(index_count) * length // max(index_count, 1)


def subsample_keys(keys: Array, target_count: int) -> Array:
    """Return a boolean mask that selects about `target_count` of the integer `keys`, evenly distributed.

    Selection depends on a hash of each key's value, not on its index.
    """
    multiples = keys * GOLDEN_RATIO
    is_selected: Array = (multiples - np.floor(multiples)) * len(keys) < target_count
    return is_selected


def apply_ramp(values: Array | float, thresholds: tuple[float, float], maximum: float = 1) -> Array:
    """Map `values` linearly so that the two `thresholds` become 0 and 1, and clip the result to [0, `maximum`]."""
    lower, upper = thresholds
    return np.asarray(np.clip((values - lower) / (upper - lower), 0, maximum))


def interpolate_rows(values: Array, is_known: Array) -> None:
    """Overwrite the rows of `values` where `is_known` is False by linear interpolation between the known rows.

    Rows before the first known row or after the last take that row's values.
    """
    known_rows = np.flatnonzero(is_known)
    for row in np.flatnonzero(~is_known):
        fractional_index = np.interp(row, known_rows, np.arange(len(known_rows)))
        previous_values = values[known_rows[int(fractional_index)]]
        next_values = values[known_rows[int(np.ceil(fractional_index))]]
        values[row] = previous_values + float(fractional_index % 1) * (next_values - previous_values)
