"""Factorizations of a symmetric matrix that report rank deficiency as data.

Every result is zero in the fixed coordinates, and in any that depend linearly on earlier ones. A negative pivot is
replaced by its absolute value, so that `solve` always turns a score into a descent direction.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxglm import tuning
from jaxglm.arrays import AnyArray
from jaxglm.linalg.control import batched_cond
from jaxglm.linalg.products import get_singularity_tolerance, matmul


def _multiply(matrix: AnyArray, vector: AnyArray) -> AnyArray:
    """Return `matrix @ vector`, on the host or in a program, where XLA fuses the elementwise form over a batch."""
    return matrix @ vector if isinstance(vector, np.ndarray) else (matrix * vector).sum(axis=1)


class DenseFactorization(NamedTuple):
    """An explicit inverse, from the sweep operator or from a Cholesky factor."""

    inverse: AnyArray
    min_relative_pivot: AnyArray  # relative to the largest entry of the matrix

    def solve(self, vector: AnyArray) -> AnyArray:
        """Return the inverse times `vector`."""
        return _multiply(self.inverse, vector)

    def compute_inverse(self) -> AnyArray:
        """Return the inverse as a dense matrix."""
        return self.inverse


class SchurFactorization(NamedTuple):
    """The block LDL' factorization of [[D, B], [B', C]] with a diagonal D. A solve is linear in the order of D."""

    reciprocal_pivots: AnyArray  # the diagonal of inv(D)
    multipliers: AnyArray  # inv(D) B
    complement: DenseFactorization  # of C - B' inv(D) B
    min_relative_pivot: AnyArray

    def solve(self, vector: AnyArray) -> AnyArray:
        """Return the inverse times `vector`."""
        head, tail = vector[: len(self.multipliers)], vector[len(self.multipliers) :]
        tail_solution = self.complement.solve(tail - _multiply(self.multipliers.T, head))
        head_solution = self.reciprocal_pivots * head - _multiply(self.multipliers, tail_solution)
        return vector.__array_namespace__().concat([head_solution, tail_solution])

    def compute_inverse(self) -> np.ndarray:
        """Return the inverse as a dense matrix, on the host."""
        columns = np.vstack([-self.multipliers, np.eye(self.multipliers.shape[1])])
        inverse = columns @ self.complement.inverse @ columns.T
        inverse[np.diag_indices(len(self.multipliers))] += self.reciprocal_pivots
        return inverse


type Factorization = DenseFactorization | SchurFactorization


def factorize_symmetric(matrix: Array, fixed_mask: Array, diagonal_order: int = 0) -> Factorization:
    """Factorize `matrix` outside `fixed_mask`. Its leading block of order `diagonal_order` must be diagonal."""
    matrix = jnp.where(~fixed_mask[:, None] & ~fixed_mask, matrix, 0)
    scale = jnp.maximum(jnp.abs(jnp.diagonal(matrix) if diagonal_order else matrix).max(), jnp.finfo(matrix.dtype).tiny)
    if not diagonal_order:
        return _factorize_dense(matrix, fixed_mask, scale)
    pivots, coupling = jnp.diagonal(matrix)[:diagonal_order], matrix[:diagonal_order, diagonal_order:]
    reciprocal_pivots = _invert_pivot(pivots, scale)
    multipliers = coupling * reciprocal_pivots[:, None]
    complement = _factorize_dense(
        matrix[diagonal_order:, diagonal_order:] - matmul(coupling.T, multipliers), fixed_mask[diagonal_order:], scale
    )
    min_relative_pivot = jnp.minimum(
        complement.min_relative_pivot, jnp.where(fixed_mask[:diagonal_order], scale, pivots).min() / scale
    )
    return SchurFactorization(reciprocal_pivots, multipliers, complement, min_relative_pivot)


def _invert_pivot(pivot: Array, scale: Array) -> Array:
    """Return 1 / |`pivot`|, or 0 if `pivot` is at the level of rounding error relative to `scale`."""
    return jnp.where(jnp.abs(pivot) > get_singularity_tolerance(pivot.dtype) * scale, 1 / jnp.abs(pivot), 0)


def _factorize_dense(matrix: Array, fixed_mask: Array, scale: Array) -> DenseFactorization:
    """Invert `matrix` by Cholesky factorization, or by sweeps if it is small or not positive definite."""
    if len(fixed_mask) <= tuning.MAX_SWEEP_ORDER:
        return _invert_by_sweep(matrix, fixed_mask, scale)
    identity = jnp.eye(len(fixed_mask), dtype=matrix.dtype)
    factor = jnp.linalg.cholesky(matrix + scale * fixed_mask * identity, symmetrize_input=False)
    min_pivot = jnp.square(jnp.diagonal(factor)).min() / scale
    inverse_factor = solve_triangular(factor, identity, lower=True)
    inverse = jnp.where(~fixed_mask[:, None] & ~fixed_mask, matmul(inverse_factor.T, inverse_factor), 0)
    has_failed = ~(min_pivot > get_singularity_tolerance(matrix.dtype)) & jnp.isfinite(scale)
    return batched_cond(
        has_failed,
        lambda matrix: _invert_by_sweep(matrix, fixed_mask, scale),
        matrix,
        DenseFactorization(inverse, min_pivot),
    )


def _invert_by_sweep(matrix: Array, fixed_mask: Array, scale: Array) -> DenseFactorization:
    """Invert `matrix` by the sweep operator (Gauss-Jordan elimination in column order)."""

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, min_pivot = carry
        row, pivot = swept[k], swept[k, k]
        is_pivot = jnp.arange(len(row)) == k
        reciprocal_pivot = _invert_pivot(pivot, scale)
        row = jnp.where(is_pivot, -1, row)
        swept = jnp.where(is_pivot[:, None] | is_pivot, 0, swept) - row[:, None] * (row * reciprocal_pivot)
        return swept, jnp.where(fixed_mask[k], min_pivot, jnp.minimum(min_pivot, pivot))

    swept, min_pivot = lax.fori_loop(0, len(fixed_mask), eliminate, (matrix, scale))
    return DenseFactorization(-swept, min_pivot / scale)
