"""Padding to a few shapes, so that similar data share a compiled function."""

import numpy as np

from jaxglm import tuning
from jaxglm.arrays import allocate_aligned


def ceil_divide(numerator: int, denominator: int) -> int:
    """Return `numerator / denominator`, rounded up."""
    return -(-numerator // denominator)


def round_up(value: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `value`."""
    return ceil_divide(value, step) * step


def floor_power_of_two(value: int) -> int:
    """Return the largest power of two that is at most `value`, and at least 1."""
    return 1 << (max(value, 1).bit_length() - 1)


def round_row_count(row_count: int, min_row_count: int = tuning.MIN_PADDED_ROWS) -> int:
    """Round `row_count` up to one of a few sizes for each doubling. The smallest size is `min_row_count`."""
    if row_count <= min_row_count:
        return min_row_count
    is_coarse = row_count <= tuning.MAX_COARSELY_PADDED_ROWS
    size_count = tuning.COARSE_SIZES_PER_DOUBLING if is_coarse else tuning.FINE_SIZES_PER_DOUBLING
    return round_up(row_count, max(floor_power_of_two(row_count - 1) // size_count, 1))


def _round_column_count(column_count: int, min_count: int, step: int) -> int:
    return max(round_up(column_count, step), min_count)


def pad_zeros(values: np.ndarray, *shape: int) -> np.ndarray:
    """Extend the last axes of `values` to `shape` with zeros."""
    shape = (*values.shape[: values.ndim - len(shape)], *shape)
    if values.shape == shape:
        return values
    padded = allocate_aligned(shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    for axis, length in enumerate(values.shape):
        if length < shape[axis]:
            padded.swapaxes(0, axis)[length:] = 0
    return padded


def select_single_shape(row_count: int, column_count: int) -> tuple[int, int]:
    """Return the padded (rows, columns) of a single fit."""
    padding = tuning.SMALL_FIT_COLUMN_PADDING if row_count <= tuning.MAX_SMALL_ROWS else tuning.FIT_COLUMN_PADDING
    return round_row_count(row_count), _round_column_count(column_count, *padding)


def select_batch_shape(row_count: int, column_count: int) -> tuple[int, int]:
    """Return the padded (rows, columns) of each model of a batch."""
    padding = tuning.SMALL_BATCH_COLUMN_PADDING if row_count <= tuning.MAX_SMALL_ROWS else tuning.BATCH_COLUMN_PADDING
    return round_row_count(row_count, tuning.MIN_PADDED_BATCH_ROWS), _round_column_count(column_count, *padding)


def select_tight_shape(row_count: int, column_count: int) -> tuple[int, int]:
    """Return the padded (rows, columns) for thousands of models, where padding costs more than a compilation."""
    is_short = row_count <= tuning.MIN_PADDED_ROWS
    return round_up(row_count, tuning.TIGHT_ROW_STEP) if is_short else round_row_count(row_count), max(column_count, 1)
