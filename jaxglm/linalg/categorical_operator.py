"""A design operator that stores factors as integer codes.

The cost of a segment sum is independent of the number of levels. Small factors are therefore crossed into one, and the
sums of each are the margins of the crossed table.
"""

from dataclasses import dataclass, field
from functools import partial, reduce
from math import isqrt, prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm import tuning
from jaxglm.arrays import AnyArray
from jaxglm.linalg.operators import RowMajorOperator
from jaxglm.linalg.products import assemble_symmetric


def _sum_segments(level: Array, level_count: int, row_values: Array) -> Array:
    return jax.ops.segment_sum(row_values, level, level_count, mode="promise_in_bounds")


class _CrossedFactor(NamedTuple):
    """The interaction of some column groups, with one level for each combination of their codes."""

    groups: list[int]
    shape: list[int]
    level: Array  # (n,): each row's flat index in a table of that shape
    values: Array | None

    @property
    def level_count(self) -> int:
        return prod(self.shape)

    def scale_rows(self, row_values: Array) -> Array:
        return row_values if self.values is None else row_values * self.values

    def gather_effects(self, group_effects: list[Array]) -> Array:
        """Return each row's sum of the entries of `group_effects` that its codes index."""
        axes = jnp.meshgrid(*(group_effects[group] for group in self.groups), indexing="ij", sparse=True)
        table = lax.optimization_barrier(reduce(jnp.add, axes).ravel())
        return self.scale_rows(table.at[self.level].get(mode="promise_in_bounds", wrap_negative_indices=False))

    def sum_by_level(self, row_values: Array) -> Array:
        return _sum_segments(self.level, self.level_count, row_values)

    def sum_by_level_pair(self, other: _CrossedFactor, row_values: Array) -> Array:
        pair_level = self.level * other.level_count + other.level
        sums = _sum_segments(pair_level, self.level_count * other.level_count, row_values)
        return sums.reshape(self.level_count, other.level_count)

    def compute_margins(self, sums: Array) -> list[Array]:
        """Return the marginal sums of each group, given `sums` with the crossed levels on axis 0."""
        table, axes = sums.reshape(*self.shape, *sums.shape[1:]), range(len(self.shape))
        return [table.sum([other for other in axes if other != axis]) for axis in axes]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CategoricalOperator:
    """Numeric columns, then column groups with at most one non-zero entry in a row, such as a factor's indicators.

    A code is the index of that entry's column in its group, or the group's column count if there is none. `order` gives
    the index of each column of X among the numeric columns followed by the groups, each with its extra code.
    """

    numeric_columns: AnyArray  # (n, d)
    codes: tuple[AnyArray, ...]
    values: tuple[AnyArray | None, ...]  # each group's non-zero entry in each row, or None for 1
    order: AnyArray
    group_column_counts: tuple[int, ...] = field(metadata={"static": True})

    def matvec(self, coef: Array) -> Array:
        """Return X @ `coef`."""
        splits = np.cumsum([self.numeric_columns.shape[1], *(width + 1 for width in self.group_column_counts)])
        numeric, *group_effects = jnp.split(jnp.zeros(splits[-1], coef.dtype).at[self.order].set(coef), splits[:-1])
        effects = (factor.gather_effects(group_effects) for factor in self._cross_groups(self._max_crossed_levels))
        return sum(effects, RowMajorOperator(self.numeric_columns).matvec(numeric))

    def rmatvec(self, row_values: Array) -> Array:
        """Return X.T @ `row_values`."""
        factors = self._cross_groups(self._max_crossed_levels)
        sums = [factor.sum_by_level(factor.scale_rows(row_values)) for factor in factors]
        numeric = RowMajorOperator(self.numeric_columns).rmatvec(row_values)
        return _reduce_to_margins(factors, jnp.concatenate([numeric, *sums]))[self.order]

    def compute_gram(self, weights: Array) -> Array:
        """Return X.T @ diag(`weights`) @ X."""
        # Taking margins copies the Gram matrix, which costs more than it saves if that is large for the row count.
        factors = self._cross_groups(isqrt(self._max_crossed_levels) if len(self.order) ** 2 < 4 * len(weights) else 0)
        lower = [[RowMajorOperator(self.numeric_columns).compute_gram(weights)]]
        for index, factor in enumerate(factors):
            scaled = factor.scale_rows(weights)
            numeric = factor.sum_by_level(self.numeric_columns * scaled[:, None])
            off_diagonal = [factor.sum_by_level_pair(other, other.scale_rows(scaled)) for other in factors[:index]]
            lower.append([numeric, *off_diagonal, jnp.diag(factor.sum_by_level(factor.scale_rows(scaled)))])
        reduce_to_margins = partial(_reduce_to_margins, factors)
        return jax.vmap(reduce_to_margins)(reduce_to_margins(assemble_symmetric(lower)))[self.order][:, self.order]

    def compute_column_max_abs(self) -> Array:
        """Return an upper bound on the absolute values in each column."""
        groups = (
            jnp.full(width + 1, 1 if values is None else jnp.abs(values).max(), self.numeric_columns.dtype)
            for values, width in zip(self.values, self.group_column_counts, strict=True)
        )
        return jnp.concatenate([jnp.abs(self.numeric_columns).max(axis=0), *groups])[self.order]

    @property
    def _max_crossed_levels(self) -> int:
        return len(self.numeric_columns) // tuning.MIN_ROWS_PER_CROSSED_LEVEL

    def _cross_groups(self, max_level_count: int) -> list[_CrossedFactor]:
        """Cross each run of consecutive 0/1 groups, up to `max_level_count` crossed levels."""
        runs: list[list[int]] = []
        for group in range(len(self.group_column_counts)):
            extended = [*runs[-1], group] if runs else []
            level_count = prod(self.group_column_counts[member] + 1 for member in extended)
            if extended and level_count <= max_level_count and all(self.values[member] is None for member in extended):
                runs[-1] = extended
            else:
                runs.append([group])
        return list(map(self._cross_run, runs))

    def _cross_run(self, groups: list[int]) -> _CrossedFactor:
        shape, level = [self.group_column_counts[group] + 1 for group in groups], jnp.zeros((), jnp.int32)
        for group, level_count in zip(groups, shape, strict=True):
            level = level * level_count + self.codes[group].astype(jnp.int32)
        return _CrossedFactor(groups, shape, lax.optimization_barrier(level), self.values[groups[0]])


def _reduce_to_margins(factors: list[_CrossedFactor], sums: Array) -> Array:
    """Replace the entries of `sums` for each crossed factor, which follow the numeric columns, by their margins."""
    if all(len(factor.groups) == 1 for factor in factors):
        return sums
    starts = len(sums) - np.cumsum([factor.level_count for factor in reversed(factors)])[::-1]
    numeric, *tables = jnp.split(sums, starts)
    margins = (*factor.compute_margins(table) for factor, table in zip(factors, tables, strict=True))
    return jnp.concatenate([numeric, *margins])
