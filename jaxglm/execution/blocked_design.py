"""A large design in the solver's coordinates, which is never formed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, overload

import numpy as np
from scipy import sparse

from jaxglm.arrays import to_dense
from jaxglm.execution.sources import HostMatrix, RowSelection, RowSource, SparseSource, TransformedSource
from jaxglm.linalg.operators import DesignOperator
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.threads import map_parallel

_compute_block_gram = CompiledFunction(lambda operator, weights: operator.compute_gram(weights))


class RowBlock(NamedTuple):
    """The rows of one call. Blocks overlap instead of being padded, so that all have the same length."""

    rows: RowSelection
    duplicate_count: int  # leading rows that are counted elsewhere, and get weight zero here


@dataclass(frozen=True, eq=False)
class BlockedDesign:
    """The matrix Z = `source[rows] @ transform`, with the array operations that a fit needs."""

    source: RowSource
    transform: HostMatrix  # sparse for the identity and for a matrix-free fit
    rows: np.ndarray | None = None  # None for all the rows
    diagonal_block_columns: np.ndarray | None = None  # as in `Basis`

    @classmethod
    def from_source(cls, source: RowSource, rows: np.ndarray | None = None) -> BlockedDesign:
        """Return `source[rows]` with the identity transform."""
        return cls(source, sparse.eye_array(source.shape[1], format="csr"), rows)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of Z."""
        return self.source.shape[0] if self.rows is None else len(self.rows), self.transform.shape[1]

    @property
    def diagonal_block_size(self) -> int:
        """The order of the leading diagonal block of every Gram matrix of Z."""
        return 0 if self.diagonal_block_columns is None else len(self.diagonal_block_columns)

    def take(self, rows: np.ndarray) -> BlockedDesign:
        """Return `Z[rows]` without forming it."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def with_transform(self, transform: np.ndarray) -> BlockedDesign:
        """Return `Z @ transform`, with the product applied to each block so that no precision is lost."""
        return BlockedDesign.from_source(TransformedSource(self.source, self.transform @ transform), self.rows)

    @overload
    def __getitem__(self, index: tuple[slice, RowSelection]) -> BlockedDesign: ...
    @overload
    def __getitem__(self, index: RowSelection) -> np.ndarray: ...
    def __getitem__(self, index: tuple[slice, RowSelection] | RowSelection) -> BlockedDesign | np.ndarray:
        """Return `Z[rows]` as an array, or `Z[:, columns]` without forming it."""
        if isinstance(index, tuple):
            return replace(self, transform=self.transform[index], diagonal_block_columns=None)
        rows = slice(*index.indices(self.shape[0])[:2]) if isinstance(index, slice) else np.arange(self.shape[0])[index]
        return to_dense(self.source.multiply_rows(self.to_source_rows(rows), self.transform))

    def __matmul__(self, other: np.ndarray) -> np.ndarray:
        coef = self.transform @ other
        if self.source.devices and self.shape[0] > self.source.block_size:
            return (self.source @ coef)[self.to_source_rows(slice(None))]
        product, slices = np.empty((self.shape[0], *other.shape[1:])), self._create_slices()
        blocks = self.map_jobs(lambda rows: self.source.multiply_rows(self.to_source_rows(rows), coef), slices)
        for rows, block in zip(slices, blocks, strict=True):
            product[rows] = block
        return product

    def to_source_rows(self, rows: RowSelection) -> RowSelection:
        """Convert `rows` of Z to rows of `source`."""
        return rows if self.rows is None else self.rows[rows]

    def build_operator(self, rows: RowSelection, coef: np.ndarray) -> DesignOperator:
        """Return the operator that evaluates `coef` on `rows` of Z. Both use the columns of `source`."""
        return self.source.build_operator(self.to_source_rows(rows), coef)

    def map_jobs[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Map a `function` that reads the source: serially on devices, whose collectives must run in one order."""
        return map(function, jobs) if self.source.base.devices else map_parallel(function, jobs)

    def map_blocks[Result](self, function: Callable[[slice, HostMatrix], Result]) -> Iterator[Result]:
        """Yield `function(rows, block)` for each block of rows, in the columns of `source`."""
        return self.map_jobs(
            lambda rows: function(rows, self.source.read_rows(self.to_source_rows(rows))), self._create_slices()
        )

    def _create_slices(self) -> list[slice]:
        row_count, block_size = self.shape[0], self.source.block_size
        return [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]

    def partition_rows(self, block_size: int) -> list[RowBlock]:
        """Return blocks of exactly `block_size` rows that together count each row once."""
        row_count = self.shape[0]
        if row_count < block_size:
            return [RowBlock(np.maximum(np.arange(row_count - block_size, row_count), 0), block_size - row_count)]
        shift = self.source.alignment_row_shift if self.rows is None else 0
        later_ends = range(2 * block_size - shift, row_count + block_size, block_size)
        ends = [min(end, row_count) for end in (block_size, *later_ends)]
        return [
            RowBlock(slice(end - block_size, end), previous_end - end + block_size)
            for previous_end, end in pairwise([0, *ends])
            if end > previous_end
        ]

    def complete_gram(self, rows: RowSelection, gram: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of `rows`. For a sparse source, the operator's `gram` holds only the row weights."""
        if not isinstance(self.source, SparseSource):
            return gram
        block = self.source.read_rows(self.to_source_rows(rows))
        return (block.T @ (sparse.diags_array(gram) @ block)).toarray()

    def compute_gram(self, weights: np.ndarray) -> np.ndarray:
        """Return Z' diag(weights) Z."""
        zero_coef, block_size = np.zeros(self.source.shape[1]), self.source.block_size

        def compute_block_gram(block: RowBlock) -> np.ndarray:
            block_weights = np.where(np.arange(block_size) < block.duplicate_count, 0.0, weights[block.rows])
            gram = _compute_block_gram(self.build_operator(block.rows, zero_coef), block_weights)
            return self.complete_gram(block.rows, gram)

        return self.transform_gram(reduce(np.add, self.map_jobs(compute_block_gram, self.partition_rows(block_size))))

    def transform_gram(self, gram: np.ndarray) -> np.ndarray:
        """Return `transform.T @ gram @ transform`, with no work cubic in the size of the diagonal block."""
        if (columns := self.diagonal_block_columns) is None:
            return self.transform.T @ gram @ self.transform
        size = len(columns)
        diagonal, result = np.arange(size), np.zeros((self.shape[1],) * 2)
        scales, dense_transform = self.transform[columns, diagonal], self.transform[:, size:]
        product = gram @ dense_transform
        result[diagonal, diagonal] = scales**2 * gram[columns, columns]
        result[:, size:] = np.vstack([scales[:, None] * product[columns], dense_transform.T @ product])
        result[size:, :size] = result[:size, size:].T
        return result


def select_stratified_rows(row_count: int, sample_size: int) -> np.ndarray:
    """Return a deterministic sample of row indices, one from each of `sample_size` consecutive strata."""
    if row_count <= sample_size:
        return np.arange(row_count)
    offsets = np.random.default_rng(0).integers(row_count // sample_size, size=sample_size)
    return np.arange(sample_size) * row_count // sample_size + offsets
