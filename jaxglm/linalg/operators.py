"""Design matrices as linear operators, which are the solver's only access to X."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import gcd
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm.arrays import AnyArray, allocate_aligned
from jaxglm.linalg.products import assemble_symmetric, compute_weighted_gram, matmul

# An (n,) array or, with several linear predictors, nested tuples of them. The structure follows the family.
type RowValues = Any


class DesignOperator(Protocol):
    """An (n, p) matrix X, as a pytree."""

    def matvec(self, coef: Array) -> RowValues:
        """Return X @ `coef`."""

    def rmatvec(self, row_values: RowValues) -> Array:
        """Return X.T @ `row_values`."""

    def compute_gram(self, weights: RowValues) -> Array:
        """Return X.T @ diag(`weights`) @ X."""

    def compute_column_max_abs(self) -> Array:
        """Return an upper bound on the absolute values in each column."""


class ColumnMajorOperator(NamedTuple):
    """A dense matrix stored by column. With `products`, the Gram matrices of a batch are one matrix product."""

    columns: AnyArray  # (p, n)
    products: AnyArray | None = None  # (n, p (p + 1) / 2)

    def matvec(self, coef: Array) -> Array:
        """Return X @ `coef`."""
        return matmul(coef, self.columns)

    def rmatvec(self, row_values: Array) -> Array:
        """Return X.T @ `row_values`."""
        return _multiply_transposed(self.columns, row_values, is_shared=self.products is not None)

    def compute_gram(self, weights: Array) -> Array:
        """Return X.T @ diag(`weights`) @ X."""
        if self.products is None:
            return compute_weighted_gram(self.columns, weights, row_axis=1)
        upper = np.triu_indices(len(self.columns))
        pair_index = np.zeros((len(self.columns),) * 2, np.int32)
        pair_index[upper] = pair_index.T[upper] = np.arange(len(upper[0]))
        return matmul(weights, self.products)[pair_index]

    def compute_column_max_abs(self) -> Array:
        """Return an upper bound on the absolute values in each column."""
        if jax.device_count() > 1:  # the rows may be sharded, and the reshape would gather them
            return jnp.abs(self.columns).max(axis=1)
        column_count, row_count = self.columns.shape
        return _reduce_max_abs(
            self.columns.reshape(column_count, segment_count := gcd(row_count, 16), row_count // segment_count)
        ).max(axis=1)

    def with_products(self) -> ColumnMajorOperator:
        """Return a copy with the row-wise product of each pair of columns, for a batch that shares the design."""
        first, second = np.triu_indices(len(self.columns))
        products = allocate_aligned((self.columns.shape[1], len(first)))
        for start in range(0, len(products), block_rows := max((1 << 16) // len(first), 1)):  # fits in cache
            part = self.columns[:, start : start + block_rows]
            products[start : start + block_rows] = (part[first] * part[second]).T
        return ColumnMajorOperator(self.columns, products)


def _multiply_transposed(columns: Array, row_values: Array, is_shared: bool) -> Array:
    """Return `columns @ row_values`. If `is_shared`, XLA transposes a copy of `columns`, which a batch amortizes."""
    return matmul(row_values, columns.T) if is_shared else matmul(columns, row_values)


def _reduce_max_abs(segments: Array) -> Array:
    """Return the largest absolute values along the short axis 1, several times faster than XLA's reduction."""
    magnitudes = map(jnp.abs, jnp.unstack(segments, axis=1))
    return lax.optimization_barrier(reduce(lambda a, b: jnp.where(a > b, a, b), magnitudes))


class TransformedOperator(NamedTuple):
    """X = `design @ basis`, never formed, so that the models of a batch can share `design`."""

    design: DesignOperator
    basis: AnyArray  # (p, q)

    def matvec(self, coef: Array) -> Array:
        """Return X @ `coef`."""
        return self.design.matvec(matmul(self.basis, coef))

    def rmatvec(self, row_values: Array) -> Array:
        """Return X.T @ `row_values`."""
        return matmul(self.design.rmatvec(row_values), self.basis)

    def compute_gram(self, weights: Array) -> Array:
        """Return X.T @ diag(`weights`) @ X."""
        return matmul(self.basis.T, matmul(self.design.compute_gram(weights), self.basis))

    def compute_column_max_abs(self) -> Array:
        """Return an upper bound on the absolute values in each column."""
        return matmul(self.design.compute_column_max_abs(), jnp.abs(self.basis))


class BorderedOperator(NamedTuple):
    """X = a shared `design` whose last column, which must be zero, is replaced by one model's `column`."""

    design: DesignOperator
    column: AnyArray

    def matvec(self, coef: Array) -> Array:
        """Return X @ `coef`."""
        return self.design.matvec(coef) + coef[-1] * self.column

    def rmatvec(self, row_values: Array) -> Array:
        """Return X.T @ `row_values`."""
        return self.design.rmatvec(row_values).at[-1].set((row_values * self.column).sum())

    def compute_gram(self, weights: Array) -> Array:
        """Return X.T @ diag(`weights`) @ X."""
        border = self.rmatvec(weights * self.column)
        return self.design.compute_gram(weights).at[-1].set(border).at[:, -1].set(border)

    def compute_column_max_abs(self) -> Array:
        """Return an upper bound on the absolute values in each column."""
        return self.design.compute_column_max_abs().at[-1].set(jnp.abs(self.column).max())


class RowMajorOperator(NamedTuple):
    """A dense matrix stored by row, in any numeric dtype, so that the caller's array needs no copy."""

    rows: AnyArray  # (n, p)

    def matvec(self, coef: Array) -> Array:
        """Return X @ `coef`."""
        rows = self.rows.astype(coef.dtype)
        return matmul(rows, coef) if len(coef) >= 24 else matmul(coef, rows.T)  # XLA's faster kernel

    def rmatvec(self, row_values: Array) -> Array:
        """Return X.T @ `row_values`."""
        return matmul(row_values, self.rows.astype(row_values.dtype))

    def compute_gram(self, weights: Array) -> Array:
        """Return X.T @ diag(`weights`) @ X."""
        return compute_weighted_gram(self.rows.astype(weights.dtype), weights, row_axis=0)

    def compute_column_max_abs(self) -> Array:
        """Return an upper bound on the absolute values in each column."""
        magnitudes = self.rows.astype(float)
        for _ in range(2):
            if (segment_count := gcd(len(magnitudes), 16)) == 1:
                break
            segments = magnitudes.reshape(
                -1, segment_count, gcd(len(magnitudes) // segment_count, 32) * self.rows.shape[1]
            )
            magnitudes = _reduce_max_abs(segments).reshape(-1, self.rows.shape[1])
        return jnp.abs(magnitudes).max(axis=0)


class ExternalOperator(NamedTuple):
    """A placeholder for a matrix that the caller multiplies outside the program, such as a sparse one."""

    product: AnyArray

    def matvec(self, coef: Array) -> Array:
        """Return `product`, the caller's X @ `coef`."""
        return self.product

    def rmatvec(self, row_values: Array) -> Array:
        """Return `row_values`, for the caller to multiply by X.T."""
        return row_values

    def compute_gram(self, weights: Array) -> Array:
        """Return `weights`, for the caller to form the Gram matrix."""
        return weights

    def compute_column_max_abs(self) -> Array:
        """Return a scalar zero, for the caller to replace."""
        return jnp.zeros(())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MultiPredictorOperator:
    """The designs of several linear predictors, concatenated. Row values are tuples with one array per predictor."""

    columns: AnyArray  # (p, n)
    predictor_splits: tuple[int, ...] = field(metadata={"static": True})  # as `jnp.split` takes them
    products: list[list[AnyArray]] | None = None  # the row-wise column products of each pair of predictors

    def _split_columns(self) -> list[Array]:
        return jnp.split(self.columns, self.predictor_splits)

    def matvec(self, coef: Array) -> tuple[Array, ...]:
        """Return each predictor's design times its part of `coef`."""
        return tuple(map(matmul, jnp.split(coef, self.predictor_splits), self._split_columns(), strict=True))

    def rmatvec(self, row_values: tuple[Array, ...]) -> Array:
        """Return each transposed design times its entry of `row_values`, concatenated."""
        multiply = partial(_multiply_transposed, is_shared=self.products is not None)
        return jnp.concatenate(list(map(multiply, self._split_columns(), row_values, strict=True)))

    def compute_gram(self, weights: Sequence[Sequence[Array]]) -> Array:
        """Return the symmetric matrix with blocks X_k.T @ diag(`weights[k][l]`) @ X_l for l <= k."""
        parts = self._split_columns()

        def compute_block(k: int, other: int) -> Array:
            if self.products is None:
                return matmul(parts[k] * weights[k][other], parts[other].T)
            return matmul(weights[k][other], self.products[k][other]).reshape(len(parts[k]), len(parts[other]))

        return assemble_symmetric([[compute_block(k, other) for other in range(k + 1)] for k in range(len(parts))])

    def compute_column_max_abs(self) -> Array:
        """Return the largest absolute value in each column."""
        return ColumnMajorOperator(self.columns).compute_column_max_abs()

    def with_products(self) -> MultiPredictorOperator:
        """Return a copy with `products`, for a batch that shares the design."""
        parts = [part.T for part in np.split(self.columns, self.predictor_splits)]
        pairs = [[a[:, :, None] * b[:, None] for b in parts[: k + 1]] for k, a in enumerate(parts)]
        return replace(self, products=jax.tree.map(lambda pair: pair.reshape(len(pair), -1), pairs))
