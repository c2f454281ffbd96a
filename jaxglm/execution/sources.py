"""Large design matrices, kept in their input format and read one block of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, override

import jax
import numpy as np
from scipy import sparse

from jaxglm import tuning
from jaxglm.arrays import ALIGNMENT, AnyArray, take_rows
from jaxglm.linalg.categorical_operator import CategoricalOperator
from jaxglm.linalg.operators import (
    ColumnMajorOperator,
    DesignOperator,
    ExternalOperator,
    MultiPredictorOperator,
    RowMajorOperator,
)
from jaxglm.runtime.devices import Device
from jaxglm.runtime.padding import ceil_divide, floor_power_of_two, round_up

type RowSelection = slice | np.ndarray
type MatrixIndex = RowSelection | tuple[RowSelection | int, ...]
type HostMatrix = np.ndarray | sparse.csr_array
type IndicatorColumns = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # column indices, row codes, row values


class RowSource(ABC):
    """An (n, p) matrix whose rows are read in blocks."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and columns."""

    @property
    def base(self) -> RowSource:
        """The source that stores the data, beneath any transforms."""
        return self

    @property
    def devices(self) -> list[Device]:
        """The devices that hold the rows; empty for a source on the host."""
        return []

    @property
    def row_element_count(self) -> int | None:
        """The elements that `build_operator` stores for each row, or None if the rows must be read in blocks."""
        return None

    @property
    def block_size(self) -> int:
        """The number of rows in a block. It takes few values, so a new row count seldom needs a compilation."""
        row_count, column_count = self.shape
        max_rows = floor_power_of_two(tuning.STREAMING_BLOCK_ELEMENTS // max(column_count, 1))
        max_rows = min(max(max_rows, tuning.MIN_BLOCK_ROWS), tuning.MAX_BLOCK_ROWS)
        if row_count > tuning.MAX_FITTED_BLOCKS * max_rows:
            return max_rows
        block_count = max(_count_paired_blocks(row_count, max_rows), tuning.MIN_FITTED_BLOCKS)
        return min(round_up(row_count // block_count + 1, max_rows // tuning.FITTED_BLOCK_LENGTH_COUNT), max_rows)

    @property
    def alignment_row_shift(self) -> int:
        """The number of rows by which a block must start early for JAX to read it without a copy."""
        return 0

    @abstractmethod
    def read_rows(self, rows: RowSelection) -> HostMatrix:
        """Return `rows` as a NumPy or SciPy sparse array."""

    def build_operator(self, rows: RowSelection, coef: np.ndarray) -> DesignOperator:
        """Return `rows` as the operator with which a compiled function evaluates `coef`."""
        return RowMajorOperator(self.read_rows(rows))

    def multiply_rows(self, rows: RowSelection, other: HostMatrix) -> HostMatrix:
        """Return the product of `rows` and `other`."""
        return self.read_rows(rows) @ other

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        return self.read_rows(slice(0, self.shape[0])) @ other


def _count_paired_blocks(row_count: int, max_rows: int) -> int:
    """Return the smallest even number of blocks of at most `max_rows` rows, so that two threads finish together."""
    return round_up(ceil_divide(row_count, max_rows), 2)


@dataclass(frozen=True, eq=False)
class DenseSource(RowSource):
    """A NumPy or memory-mapped array, in either memory order and of any numeric dtype."""

    array: np.ndarray
    predictor_splits: tuple[int, ...] = ()  # the first column of each linear predictor after the first

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    @override
    def row_element_count(self) -> int | None:
        return None if isinstance(self.array, np.memmap) else self.shape[1]

    @property
    @override
    def block_size(self) -> int:
        return min(super().block_size, tuning.MAX_DENSITY_BLOCK_ROWS) if self.predictor_splits else super().block_size

    @property
    @override
    def alignment_row_shift(self) -> int:
        address, stride = self.array.ctypes.data, self.array.strides[0]
        shifts = range(ALIGNMENT // 8)  # float64 addresses repeat modulo ALIGNMENT with this period
        return next((shift for shift in shifts if (address - shift * stride) % ALIGNMENT == 0), 0)

    def __getitem__(self, index: MatrixIndex) -> np.ndarray:
        return np.asarray(take_rows(self.array, index) if isinstance(index, np.ndarray) else self.array[index], float)

    @override
    def read_rows(self, rows: RowSelection) -> np.ndarray:
        return self[rows]

    @override
    def build_operator(self, rows: RowSelection, coef: np.ndarray) -> DesignOperator:
        # The layout follows the whole array, so that sliced and gathered blocks share one compiled function.
        block = self.read_rows(rows)
        if self.predictor_splits:
            return MultiPredictorOperator(block.T, self.predictor_splits)
        return ColumnMajorOperator(block.T) if self.array.flags.f_contiguous else RowMajorOperator(block)


@dataclass(frozen=True, eq=False)
class SparseSource(RowSource):
    """A CSR array. SciPy computes its products, and the compiled function only the terms of each row."""

    array: sparse.csr_array
    block_size = tuning.SPARSE_BLOCK_ROWS

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @override
    def read_rows(self, rows: RowSelection) -> sparse.csr_array:
        if not isinstance(rows, slice):
            return self.array[rows]
        indptr = self.array.indptr[rows.start : rows.stop + 1]  # much faster than SciPy's slicing
        entries = slice(indptr[0], indptr[-1])
        components = self.array.data[entries], self.array.indices[entries], indptr - indptr[0]
        # Copy, because SciPy sums duplicate entries in place, and the array belongs to the caller.
        return sparse.csr_array(components, (len(indptr) - 1, self.shape[1]), copy=True)

    @override
    def build_operator(self, rows: RowSelection, coef: np.ndarray) -> DesignOperator:
        return ExternalOperator(self.read_rows(rows) @ coef)


@dataclass(frozen=True, eq=False)
class CategoricalSource(RowSource):
    """Numeric columns, and groups of indicator columns that are stored as one code for each row."""

    operator: CategoricalOperator

    @classmethod
    def from_columns(
        cls, numeric_columns: np.ndarray, numeric_indices: np.ndarray, groups: Sequence[IndicatorColumns]
    ) -> CategoricalSource:
        """Build a source from `numeric_columns`, their column indices in X, and the `groups` of indicator columns."""
        group_indices, codes, values = zip(*groups, strict=True)
        group_sizes, start = tuple(map(len, group_indices)), len(numeric_indices)
        order = np.zeros(start + sum(group_sizes), np.int32)
        order[numeric_indices] = np.arange(start)
        for indices in group_indices:
            order[indices] = start + np.arange(len(indices))
            start += len(indices) + 1  # the last code of a group stands for no column
        return cls(CategoricalOperator(numeric_columns, codes, values, order, group_sizes))

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return len(self.operator.numeric_columns), len(self.operator.order)

    @property
    @override
    def row_element_count(self) -> int:
        return self.operator.numeric_columns.shape[1] + len(self.operator.codes)

    @property
    @override
    def block_size(self) -> int:
        row_count, gram_entry_count, step = self.shape[0], self.shape[1] ** 2, tuning.CATEGORICAL_BLOCK_STEP
        max_rows = gram_entry_count // tuning.GRAM_ENTRIES_PER_CATEGORICAL_ROW
        max_rows = min(max(max_rows, tuning.MIN_CATEGORICAL_BLOCK_ROWS), tuning.MAX_CATEGORICAL_BLOCK_ROWS)
        if row_count > tuning.MAX_FITTED_BLOCKS * max_rows:
            return max_rows // step * step
        is_gram_dominant = gram_entry_count > tuning.MAX_SPLIT_GRAM_ENTRIES_PER_ROW * row_count
        block_count = 1 if is_gram_dominant else _count_paired_blocks(row_count, max_rows)
        return round_up(ceil_divide(row_count, block_count), step)

    @property
    def indicator_columns(self) -> list[np.ndarray]:
        """The column indices of each group whose entries are all 0 or 1."""
        groups = zip(self._column_indices[1:], self.operator.values, strict=True)
        return [indices[:-1] for indices, values in groups if values is None]

    @cached_property
    def _column_indices(self) -> list[np.ndarray]:
        """The index in X of each numeric column, then of each code of each group; -1 for a code with no column."""
        ends = np.cumsum(
            [self.operator.numeric_columns.shape[1], *(size + 1 for size in self.operator.group_column_counts)]
        )
        indices = np.full(ends[-1], -1, np.int32)
        indices[self.operator.order] = np.arange(len(self.operator.order))
        return np.split(indices, ends[:-1])

    @override
    def build_operator(self, rows: RowSelection, coef: np.ndarray | None = None) -> CategoricalOperator:
        return map_rows(lambda array: array[rows] if isinstance(rows, slice) else take_rows(array, rows), self.operator)

    @override
    def multiply_rows(self, rows: RowSelection, other: HostMatrix) -> HostMatrix:
        if sparse.issparse(other):
            return super().multiply_rows(rows, other)
        operator, (numeric_indices, *group_indices) = self.build_operator(rows), self._column_indices
        product = operator.numeric_columns @ other[numeric_indices]
        for indices, codes, values in zip(group_indices, operator.codes, operator.values, strict=True):
            table = np.concatenate([other[indices[:-1]], np.zeros_like(other[:1])])
            terms = table.take(codes, axis=0)
            product += terms if values is None else (terms.T * values).T
        return product

    @override
    def read_rows(self, rows: RowSelection) -> sparse.csr_array:
        operator, (numeric_indices, *group_indices) = self.build_operator(rows), self._column_indices
        row_count = len(operator.numeric_columns)
        group_columns = map(np.take, group_indices, operator.codes, strict=True)
        group_values = (np.ones(row_count) if values is None else values for values in operator.values)
        columns = np.column_stack([np.tile(numeric_indices, (row_count, 1)), *group_columns])
        data = np.where(columns < 0, 0, np.column_stack([operator.numeric_columns, *group_values]))
        indptr = np.arange(row_count + 1) * columns.shape[1]
        return sparse.csr_array((data.ravel(), np.maximum(columns, 0).ravel(), indptr), (row_count, self.shape[1]))


@dataclass(frozen=True, eq=False)
class TransformedSource(RowSource):
    """`source @ transform`, formed block by block: slower than transforming X'WX, but without its loss of precision."""

    source: RowSource
    transform: np.ndarray

    @property
    @override
    def shape(self) -> tuple[int, ...]:
        return self.source.shape[0], self.transform.shape[1]

    @property
    @override
    def base(self) -> RowSource:
        return self.source.base

    @property
    @override
    def row_element_count(self) -> int | None:
        return self.source.row_element_count if isinstance(self.base, DenseSource) else None

    @override
    def read_rows(self, rows: RowSelection) -> np.ndarray:
        return self.source.multiply_rows(rows, self.transform)


def map_rows(function: Callable[..., AnyArray], *operators: Any) -> Any:
    """Apply `function`, as `jax.tree.map` does, to the arrays of `operators` that have one entry for each row.

    A dense operator is returned as a `RowMajorOperator`, so that the rows are always on the first axis.
    """
    if not isinstance(operators[0], CategoricalOperator):
        arrays = (each.columns.T if isinstance(each, ColumnMajorOperator) else each.rows for each in operators)
        return RowMajorOperator(function(*arrays))
    numbers, codes, values = jax.tree.map(
        function, *((each.numeric_columns, each.codes, each.values) for each in operators)
    )
    return replace(operators[0], numeric_columns=numbers, codes=codes, values=values)
