"""Chunked reading of a matrix that has a column for each model."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from jaxglm import tuning
from jaxglm.arrays import to_dense
from jaxglm.checksums import compute_row_checksums, create_modified_error
from jaxglm.design import FrameLike, Observations
from jaxglm.design.arrays import read_matrix
from jaxglm.design.frames import is_frame
from jaxglm.design.retention import compact_index
from jaxglm.errors import DataError, format_list
from jaxglm.execution.device_source import fetch_to_host

# A frame, a Series, or a two-dimensional NumPy, memory-mapped, masked, JAX or SciPy sparse array.
type MatrixLike = FrameLike | pd.Series | ArrayLike | sparse.sparray | sparse.spmatrix
type _SliceableMatrix = pd.DataFrame | np.ndarray | sparse.csc_array

_MIN_COUNT_BOUND = 32  # so that all matrices of small counts share a compiled shape


class ColumnReader:
    """A reader of the columns of `values`, labelled by `keys`, in the rows that `observations` retains.

    `name` is the argument's name in error messages.
    """

    def __init__(self, values: MatrixLike, name: str, observations: Observations | None = None) -> None:
        matrix, keys = _convert_matrix(fetch_to_host(values), name)
        self.keys = pd.RangeIndex(matrix.shape[1]) if keys is None else compact_index(keys).copy(deep=True)
        self._matrix, self._name = matrix, name
        self._checksums: np.ndarray | None = None  # by column, if the matrix is not copied; 0 until the first read
        self._row_indexer = slice(None) if observations is None else _match_rows(matrix, name, observations)

    def __len__(self) -> int:
        return len(self.keys)

    def retain_matrix(self) -> None:
        """Protect `read_verified` from edits to the caller's matrix: copy it or, if it is large, keep checksums."""
        matrix = self._matrix
        is_copied = sparse.issparse(matrix) or matrix.size <= tuning.MAX_COPIED_ELEMENTS
        if isinstance(matrix, pd.DataFrame):
            frame = matrix.reset_index(drop=True).set_axis(range(len(self)), axis=1)  # pandas copies on write
            frame.attrs = {}
            # A deep copy of a frame would still share Arrow buffers.
            self._matrix = frame.to_numpy(float, copy=True, na_value=np.nan) if is_copied else frame
        else:
            self._matrix = matrix.copy() if is_copied else matrix.view()
        self._checksums = None if is_copied else np.zeros(len(self), np.uint64)

    def read_raw(self, start: int, stop: int) -> np.ndarray:
        """Return columns `start:stop` as (rows, columns), in their own dtype if possible. It may be a view."""
        if isinstance(self._matrix, pd.DataFrame):
            return self._matrix.iloc[:, start:stop].to_numpy(float, na_value=np.nan)[self._row_indexer]
        block = self._matrix[:, start:stop]
        if isinstance(block, np.ma.MaskedArray):
            block = np.ma.filled(block.astype(float), np.nan)
        elif not block.dtype.isnative or block.dtype.itemsize > 8:  # JAX does not accept these dtypes
            block = block.astype(float)
        return np.asarray(to_dense(block))[self._row_indexer]

    def read_verified(self, start: int, stop: int) -> np.ndarray:
        """Return a float64 copy of columns `start:stop` as (columns, rows). Raise DataError if they were edited."""
        columns = np.array(self.read_raw(start, stop).T, float, order="C")
        if self._checksums is not None:
            expected, actual = self._checksums[start:stop], compute_row_checksums(columns)
            if ((expected != 0) & (expected != actual)).any():
                raise create_modified_error(self._name)
            expected[:] = actual
        return columns

    def find_count_bound(self, max_bound: int) -> int | None:
        """Return a power of two up to `max_bound` that exceeds every value, or None. The values must be integers."""
        bound, block_size = _MIN_COUNT_BOUND, max(tuning.HOST_BLOCK_ELEMENTS // self._matrix.shape[0], 1)
        for start in range(0, len(self), block_size):
            block = self.read_raw(start, start + block_size)
            max_value = np.fmax.reduce(block, None, initial=0)
            if max_value >= max_bound or (block.dtype.kind == "f" and (block > np.floor(block)).any()):
                return None
            bound = max(bound, 1 << int(max_value).bit_length())
        return bound if bound <= max_bound else None


def _convert_matrix(values: MatrixLike, name: str) -> tuple[_SliceableMatrix, pd.Index | None]:
    """Return `values` as a numeric matrix that can be sliced by column, and its column labels if it has any."""
    if isinstance(values, pd.Series | pd.DataFrame):
        frame = values.to_frame() if isinstance(values, pd.Series) else values
        if non_numeric_keys := [key for key, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]:
            raise DataError(
                f"{name} must hold numbers, and these columns do not: {format_list(non_numeric_keys)}. "
                "Convert them, or move labels to the index."
            )
        return frame, frame.columns
    if is_frame(values):
        matrix, names, _ = read_matrix(values)
        return matrix, pd.Index(names)
    if sparse.issparse(values):
        return sparse.csc_array(values), None
    array = np.asanyarray(values)
    if array.ndim != 2 or array.dtype.kind not in "fiub":
        hint = f" Pass one column as {name}.reshape(-1, 1)." if array.ndim == 1 else ""
        raise DataError(f"{name} must be a matrix of numbers, got {array.dtype} of shape {array.shape}.{hint}")
    return array, None


def _match_rows(matrix: _SliceableMatrix, name: str, observations: Observations) -> slice | np.ndarray:
    """Return the indexer of the rows of `matrix` that correspond to those of `observations`."""
    labels = observations.encoding_state.table.labels
    if _is_transposed(matrix, labels):
        raise DataError(
            f"{name} looks transposed: it has a column for each of the {len(labels):,} rows of the data. "
            f"It needs a row for each, and a column for each model, so pass {name}.T."
        )
    if matrix.shape[0] != len(labels) or not matrix.shape[1]:
        raise DataError(
            f"{name} has shape {matrix.shape}, but needs {len(labels):,} rows, as in the data, and at least one column."
        )
    positions = np.arange(len(labels))
    indices = _align_labels(matrix.index, labels, name) if isinstance(matrix, pd.DataFrame) else positions
    indices = indices[observations.row_indices]
    return slice(None) if np.array_equal(indices, positions) else indices


def _is_transposed(matrix: _SliceableMatrix, labels: pd.Index) -> bool:
    """Return whether the columns of `matrix`, and not its rows, match `labels`: by count or, if square, by label."""
    if matrix.shape[1] != len(labels):
        return False
    return matrix.shape[0] != len(labels) or (
        isinstance(matrix, pd.DataFrame)
        and not isinstance(labels, pd.RangeIndex)
        and labels.isin(matrix.columns).all()
        and not labels.isin(matrix.index).all()
    )


def _align_labels(index: pd.Index, labels: pd.Index, name: str) -> np.ndarray:
    """Return the position in `index` of each of `labels`. Rows pair by position only if one index is the default."""
    if index.equals(labels):
        return np.arange(len(labels))
    if index.is_unique and labels.is_unique and labels.isin(index).all():
        return index.get_indexer(labels)
    if any(side.equals(pd.RangeIndex(len(side))) for side in (index, labels)):
        return np.arange(len(labels))
    absent_labels = format_list(labels[~labels.isin(index)])
    raise DataError(
        f"The row labels of {name} do not match those of the data: it lacks {absent_labels}. "
        f"Give them the same index, or pass {name}.to_numpy() to pair the rows by position."
    )
