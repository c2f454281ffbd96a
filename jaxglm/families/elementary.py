"""XLA's reciprocal and logarithms, with derivative rules that share one division among all orders.

JAX's default rules add a division for each derivative, and divisions are slow to compile and to run.
"""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """Return 1 / x. Its derivatives are polynomials in the result."""
    return 1 / x


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = reciprocal(*primals)
    return value, -value * (value * tangents[0])  # value * value would underflow for a large x


@jax.custom_jvp
def log(x: Array) -> Array:
    """Return `jnp.log(x)`, with the derivative `reciprocal(x)`."""
    return jnp.log(x)


@log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log(*primals), reciprocal(*primals) * tangents[0]


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """Return `jnp.log1p(x)`, with the derivative `reciprocal(1 + x)`."""
    return jnp.log1p(x)


@log1p.defjvp
def _log1p_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log1p(*primals), reciprocal(1 + primals[0]) * tangents[0]
