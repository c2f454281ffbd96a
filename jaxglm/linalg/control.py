"""Control flow that is efficient under `vmap`, and the JAX settings that the solver assumes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax


class TraceSetting(Protocol):
    """A JAX configuration option that changes what is traced."""

    @property
    def value(self) -> object:
        """The current value."""

    def __call__(self, value: Any, /) -> AbstractContextManager[object]:
        """Return a context in which the option has `value`."""


# Each setting, with JAX's default.
TRACE_SETTINGS: list[tuple[TraceSetting, str | None]] = [
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.default_matmul_precision, None),
]


def tree_where[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where(condition, ...)` to each pair of leaves of `if_true` and `if_false`."""
    return jax.tree.map(partial(jnp.where, condition), if_true, if_false)


def batched_cond[Operand, Tree](
    condition: Array, compute: Callable[[Operand], Tree], operand: Operand, otherwise: Tree
) -> Tree:
    """Return `compute(operand)` if `condition` holds, else `otherwise`.

    Under `vmap`, `lax.cond` runs both branches. A loop of at most one iteration is skipped if `condition` is false for
    the whole batch.
    """

    def run_once(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        # XLA hoists loop-invariant code, which would then always run, so the operand must depend on the carry.
        dependent_operand = tree_where(carry[0], operand, jax.tree.map(jnp.zeros_like, operand))
        return jnp.zeros((), bool), compute(dependent_operand)

    return lax.while_loop(lambda carry: carry[0], run_once, (condition, otherwise))[1]


@contextmanager
def use_default_trace_settings() -> Iterator[None]:
    """Enter JAX's default broadcasting, type promotion and matrix precision, which a caller may have changed."""
    with ExitStack() as stack:
        for setting, default in TRACE_SETTINGS:
            stack.enter_context(setting(default))
        yield
