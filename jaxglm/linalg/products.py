"""Matrix products at full precision, weighted Gram matrices, and whitening inside a program."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxglm import tuning


def matmul(left: Array, right: Array) -> Array:
    """Return `left @ right` at the full precision of their dtype.

    Accelerators reduce float32 precision by default. A CPU does not, and `precision="highest"` makes its matrix-vector
    products ten times slower.
    """
    if left.dtype == jnp.float64:
        return left @ right
    return lax.platform_dependent(left, right, cpu=jnp.matmul, default=partial(jnp.matmul, precision="highest"))


def compute_weighted_gram(matrix: Array, weights: Array, row_axis: int) -> Array:
    """Return X.T @ diag(`weights`) @ X, where axis `row_axis` of `matrix` indexes the rows of X."""

    def compute_untiled(matrix: Array, weights: Array) -> Array:
        columns = jnp.moveaxis(matrix, row_axis, 1)
        return matmul(columns * weights, columns.T)

    # With several devices the rows may be sharded, and slicing tiles would gather them.
    if len(weights) < tuning.GRAM_TILE_ROWS or matrix.size <= tuning.MAX_UNTILED_ELEMENTS or jax.device_count() > 1:
        return compute_untiled(matrix, weights)
    compute_tiled = partial(_compute_tiled_gram, row_axis=row_axis)
    return lax.platform_dependent(matrix, weights, cpu=compute_tiled, default=compute_untiled)


def _compute_tiled_gram(matrix: Array, weights: Array, row_axis: int) -> Array:
    row_count, column_count, tile_rows = len(weights), matrix.shape[1 - row_axis], tuning.GRAM_TILE_ROWS

    def add_tile(tile: Array, total: Array) -> Array:
        start = tile * tile_rows
        tile_weights = lax.dynamic_slice_in_dim(weights, start, tile_rows)
        if row_count % tile_rows:  # the last slice is clamped, and so overlaps the previous tile
            tile_weights = jnp.where(jnp.arange(tile_rows) < start + tile_rows - row_count, 0, tile_weights)
        columns = jnp.moveaxis(lax.dynamic_slice_in_dim(matrix, start, tile_rows, row_axis), row_axis, 1)
        # Without the barrier, XLA fuses the transposition into the product and selects a kernel half as fast.
        return total + lax.optimization_barrier(columns * tile_weights) @ columns.T

    tile_count = -(-row_count // tile_rows)
    return lax.fori_loop(0, tile_count, add_tile, jnp.zeros((column_count, column_count), weights.dtype))


def assemble_symmetric(lower: list[list[Array]]) -> Array:
    """Return the symmetric matrix whose blocks on and below the diagonal are `lower`."""
    count = len(lower)
    return jnp.block([[lower[i][j] if j <= i else lower[j][i].T for j in range(count)] for i in range(count)])


def get_singularity_tolerance(dtype: jnp.dtype) -> float:
    """Return the largest pivot, relative to the matrix scale, that rounding in `dtype` alone can produce."""
    return 64 * float(jnp.finfo(dtype).eps)


def compute_whitening(gram: Array) -> Array:
    """Return a triangular B for which X @ B is nearly orthonormal, given `gram` = X.T @ X.

    This is shifted Cholesky QR: the factor exists even if `gram` is numerically singular. Nearly dependent columns then
    have norms below 1, but are far better conditioned than before.
    """
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    norms = jnp.sqrt(jnp.where(jnp.diagonal(gram) > 0, jnp.diagonal(gram), 1))
    shift = 32 * len(gram) * jnp.finfo(gram.dtype).eps
    factor = jnp.linalg.cholesky(gram / norms / norms[:, None] + shift * identity)
    return solve_triangular(factor, identity, lower=True).T / norms[:, None]
