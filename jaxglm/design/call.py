"""The context of a function call in a formula: argument conversion, and the state that prediction reuses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxglm.design.columns import Column, Factor, as_factor, as_numbers, build_logical, format_level
from jaxglm.design.syntax import Node
from jaxglm.errors import DataError, FormulaError

# Hyndman and Fan's plotting positions (alpha, beta) for R's quantile types 4 to 9
_PLOTTING_POSITIONS = {4: (0, 1), 5: (0.5, 0.5), 6: (0, 0), 7: (1, 1), 8: (1 / 3, 1 / 3), 9: (3 / 8, 3 / 8)}


@dataclass(frozen=True)
class Contrast:
    """The second argument of C()."""

    name: str
    level: str | float | None = None  # the level without a coefficient, as a label or a 1-based position
    level_count: int | None = None  # the n of contr.sum(n)


type Constant = float | bool | str
# A tuple is a constant vector such as c(1, 2), and a two-dimensional array is a basis.
type Value = Column | Constant | tuple[Constant, ...] | Contrast
# What each call computed from the data of the fit, by the call's text. Each function defines the type of its entry.
type TransformState = dict[str, Any]


def is_na(value: Value) -> bool:
    """Return whether `value` is the constant NA."""
    return isinstance(value, float) and math.isnan(value)


def pack_constants(constants: Sequence[Constant]) -> Value:
    """Return `constants` as a tuple, or as a scalar if there is only one, as in R."""
    return constants[0] if len(constants) == 1 else tuple(constants)


def _describe_value(value: Value) -> str:
    if isinstance(value, np.ndarray | Factor):
        return "a column"
    return format_level(value) if isinstance(value, float | bool) else repr(value)


class Sample(NamedTuple):
    """Values with their frequencies, which act exactly as repeated rows."""

    values: np.ndarray
    counts: np.ndarray

    def compute_mean(self) -> float:
        """Return the frequency-weighted mean."""
        return float(self.counts @ self.values / self.counts.sum())

    def compute_mean_square(self, centre: float, ddof: int = 1) -> float:
        """Return the sum of squared deviations from `centre`, divided by the total frequency minus `ddof`."""
        return float(self.counts @ (self.values - centre) ** 2 / max(self.counts.sum() - ddof, 0))

    def compute_quantiles(self, probabilities: np.ndarray | float, quantile_type: int = 7) -> np.ndarray:
        """Return R's quantile(), computed in R's order of operations, since cut() compares the result with the data."""
        order = np.argsort(self.values)
        last_ranks = np.cumsum(self.counts[order])
        rank, weight = _locate_quantiles(np.asarray(probabilities), last_ranks[-1], quantile_type)
        indices = last_ranks.searchsorted(np.clip([rank, rank + 1], 1, last_ranks[-1]))
        below, above = self.values[order[indices]]
        interpolated = np.where(weight == 1, above, (1 - weight) * below + weight * above)
        return np.where((weight == 0) | (below == above), below, interpolated)


def _locate_quantiles(probabilities: np.ndarray, count: float, quantile_type: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the 1-based rank of the order statistic below each quantile, and the weight of the next one."""
    if quantile_type <= 3:
        position = count * probabilities - (0.5 if quantile_type == 3 else 0)
        rank = np.floor(position)
        weight_at_tie = {1: 0.0, 2: 0.5, 3: rank % 2}[quantile_type]
        return rank, np.where(position > rank, 1.0, weight_at_tie)
    alpha, beta = _PLOTTING_POSITIONS[quantile_type]
    position = alpha + probabilities * (count + 1 - alpha - beta)
    tolerance = 0 if quantile_type == 7 else 4 * np.finfo(float).eps
    rank = np.floor(position + tolerance)
    return rank, np.where(np.abs(position - rank) < tolerance, 0, position - rank)


@dataclass(frozen=True)
class Call:
    """The first argument of every formula function. Its conversions raise errors that quote the call."""

    node: Node
    row_count: int
    frequencies: np.ndarray | None
    transform_state: TransformState
    is_new_data: bool

    @property
    def row_frequencies(self) -> np.ndarray:
        """The frequency of each row, 1 by default."""
        return np.ones(self.row_count) if self.frequencies is None else self.frequencies

    def raise_error(self, problem: str, error_type: type[ValueError] = FormulaError) -> NoReturn:
        """Raise `error_type` with the text of the call and `problem`."""
        raise error_type(f"Cannot evaluate {self.node.text}: {problem}.") from None

    def memoize_state[T](self, compute: Callable[[], T]) -> T:
        """Return the state of this call: from `compute` in the fit, and as stored then for new data."""
        if self.node.text not in self.transform_state:
            if self.is_new_data:
                self.raise_error("the type of a column differs from its type in the fit", DataError)
            self.transform_state[self.node.text] = compute()
        return self.transform_state[self.node.text]

    def to_column(self, value: Value) -> Column:
        """Return `value` as a single column, repeating a scalar."""
        if isinstance(value, tuple | Contrast) or (isinstance(value, np.ndarray) and value.shape[1:] > (1,)):
            self.raise_error("expected a single column, got several values for each row")
        if isinstance(value, str):
            return Factor(value, np.zeros(self.row_count, np.intp), (format_level(value),), "text")
        if isinstance(value, bool):
            return build_logical(self.node.text, np.full(self.row_count, value))
        if isinstance(value, float):
            return np.full(self.row_count, value)
        return value if isinstance(value, Factor) else value.ravel()

    def to_numbers(self, value: Value) -> np.ndarray:
        """Return `value` as one number for each row."""
        return as_numbers(self.to_column(value))

    def to_factor(self, value: Value) -> Factor:
        """Return `value` as a factor."""
        return as_factor(self.to_column(value), self.node.text)

    def to_constants(self, value: Value) -> tuple[Constant, ...]:
        """Return `value`, which must not be a column, as a tuple of constants."""
        if isinstance(value, np.ndarray | Factor | Contrast):
            self.raise_error("expected a constant, got a column")
        return value if isinstance(value, tuple) else (value,)

    def to_labels(self, value: Value) -> list[str]:
        """Return the constants of `value` as level labels."""
        constants = self.to_constants(value)
        if any(isinstance(constant, float) and 2**53 <= abs(constant) < np.inf for constant in constants):
            self.raise_error("a number of 2^53 or more cannot identify a level exactly; write it as text, in quotes")
        return [format_level(constant) for constant in constants]

    def to_vector(self, value: Value) -> np.ndarray:
        """Return the constants of `value` as a float64 vector."""
        if any(isinstance(item, str) or np.isnan(item) for item in self.to_constants(value)):
            self.raise_error("expected a number, got text or NA")
        return np.array(self.to_constants(value), dtype=float)

    def to_integer(self, value: Value, name: str, minimum: int, maximum: int) -> int:
        """Return the argument `name` as an integer from `minimum` to `maximum`."""
        if not (isinstance(value, float) and value.is_integer() and minimum <= value <= maximum):
            self.raise_error(f"{name} must be an integer from {minimum:,} to {maximum:,}, got {_describe_value(value)}")
        return int(value)

    def to_bool(self, value: Value, name: str) -> bool:
        """Return the argument `name`, which must be TRUE or FALSE."""
        if not isinstance(value, bool):
            self.raise_error(f"{name} must be TRUE or FALSE, got {_describe_value(value)}")
        return value

    def to_sample(self, value: Value) -> Sample:
        """Return the finite elements of `value` that have a positive frequency."""
        x, counts = self.to_numbers(value), self.row_frequencies
        if not (is_usable := np.isfinite(x) & (counts > 0)).any():
            self.raise_error("there are no finite values", DataError)
        return Sample(x[is_usable], counts[is_usable])

    def match_fitted_levels(self, factor: Factor) -> Factor:
        """Recode `factor` to its levels in the fit, so that its codes have the same meaning in new data."""
        return factor.match_levels(self.memoize_state(lambda: factor.order_levels(factor.levels)))
