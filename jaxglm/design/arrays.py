"""Matrices and responses given directly, without a formula."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxglm import tuning
from jaxglm.checksums import BorrowedArray
from jaxglm.design.columns import Column, as_numbers, read_column
from jaxglm.design.frames import Table, is_frame, raise_for_infinite
from jaxglm.design.limits import check_column_count
from jaxglm.design.matrix import Matrix, read_dense_block
from jaxglm.errors import DataError


def read_matrix(X: Any, names: tuple[str, ...] | None = None) -> tuple[Matrix, list[str], pd.Index]:
    """Return `X` as a numeric matrix, with its column names and row labels. `names` selects columns of a frame."""
    if is_frame(X):
        table = Table(X)
        column_names = list(names or table.names)
        check_column_count(len(column_names), "X")
        matrix = np.empty((len(table), len(column_names)))
        for j, name in enumerate(column_names):
            matrix[:, j] = as_numbers(table.read_column(name, DataError))
        return matrix, column_names, table.labels
    if hasattr(X, "tocsr") and X.ndim == 2:
        # A dtype conversion alone would share the indices with X, and can sort them in place.
        array = sparse.csr_array(X, copy=X.dtype != float).astype(float, copy=False)
    else:
        array = X if hasattr(X, "block_size") else _as_array(X, "X")  # a `DeviceSource` stays on its device
    if array.ndim != 2:
        raise DataError(f"X must be a matrix, but has shape {array.shape}. Pass one column as X.reshape(-1, 1).")
    check_column_count(array.shape[1], "X")
    default_names = [f"x{j + 1}" for j in range(array.shape[1])]
    if array.dtype.kind not in "fiub":
        return read_matrix(pd.DataFrame(array, columns=default_names))
    return array, default_names, pd.RangeIndex(array.shape[0])


def retain_matrix(X: Any, matrix: Matrix) -> tuple[Matrix, BorrowedArray | None, bool]:
    """Protect `matrix`, which `read_matrix` made from `X`, from later edits to `X`.

    Return the matrix to retain, its checksum if it is not a copy, and whether it is known to be finite.
    """
    if sparse.issparse(X):
        shares_memory = X.format == "csr" and X.dtype == float
    else:
        shares_memory = not (is_frame(X) or isinstance(X, list | tuple | np.ma.MaskedArray))
    if not shares_memory:
        return matrix, None, False
    if sparse.issparse(matrix) and matrix.nnz <= tuning.MAX_COPIED_ELEMENTS:
        return matrix.copy(), None, False
    if not isinstance(matrix, np.ndarray):
        return matrix, BorrowedArray.create(matrix, "X"), False
    if matrix.size <= tuning.MAX_COPIED_ELEMENTS:
        return np.array(matrix), None, False

    matrix = matrix.view()  # the caller can assign to the shape and dtype of the original
    squared_norms: list[float] = []
    visit_block = (lambda block: squared_norms.append(np.vdot(block, block))) if matrix.dtype.kind == "f" else None
    borrowed = BorrowedArray.create(matrix, "X", visit_block)
    return matrix, borrowed, bool(np.isfinite(squared_norms).all())


def find_incomplete_rows(matrix: Matrix, names: list[str], labels: pd.Index) -> np.ndarray:
    """Return the mask of the rows of `matrix` that have a missing value. Raise DataError for an infinite value."""
    if matrix.dtype.kind != "f":
        return np.zeros(len(labels), bool)
    with np.errstate(all="ignore"):  # reductions find the candidate rows without a temporary matrix
        is_large = isinstance(matrix, np.ndarray) and matrix.size > tuning.HOST_BLOCK_ELEMENTS
        if is_large and matrix.flags.forc and np.isfinite(np.vdot(flat := matrix.ravel("K"), flat)):
            return np.zeros(len(labels), bool)
        is_incomplete = ~np.isfinite(matrix @ np.ones(matrix.shape[1], matrix.dtype))
    candidate_indices = np.flatnonzero(is_incomplete)
    block_size = max(tuning.HOST_BLOCK_ELEMENTS // max(len(names), 1), 1)
    is_infinite_column = np.zeros(len(names), bool)
    for start in range(0, len(candidate_indices), block_size):
        rows = read_dense_block(matrix, block_indices := candidate_indices[start : start + block_size])
        is_infinite_column |= np.isinf(rows).any(axis=0)
        is_incomplete[block_indices] = np.isnan(rows).any(axis=1)
    for j in np.flatnonzero(is_infinite_column):
        raise_for_infinite(np.isinf(read_dense_block(matrix, np.s_[:, j : j + 1])[:, 0]), labels, names[j])
    return is_incomplete


def read_response(y: Any, table: Table) -> Column:
    """Read `y` as one column, or as two columns of successes and failures, aligned with `table`."""
    if isinstance(y, list | tuple):
        y = _as_array(y, "y")
    if pd.api.types.is_scalar(y):
        raise DataError(f"y must have a value for each row, but is {y!r}.")
    if getattr(y, "shape", ())[1:] != (2,):
        return read_column(table.align_values(y, "y"), "y")
    if isinstance(y, pd.DataFrame):
        columns = [y.iloc[:, 0], y.iloc[:, 1]]
    else:
        columns = list((y if isinstance(y, np.ma.MaskedArray) else np.asarray(y)).T)
    return np.column_stack([as_numbers(read_response(column, table)) for column in columns])


def _as_array(values: object, name: str) -> np.ndarray:
    has_masked_rows = isinstance(values, list | tuple) and np.ma.MaskedArray in map(type, values)
    try:
        if not (has_masked_rows or isinstance(values, np.ma.MaskedArray)):
            return values if isinstance(values, np.memmap) else np.asarray(values)
        masked = np.ma.asarray(values)
    except ValueError:
        raise DataError(f"The rows of {name} differ in length.") from None
    return np.ma.filled(masked.astype(float if masked.dtype.kind in "fiub" else object), np.nan)
