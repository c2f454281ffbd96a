"""The rows that a model is fitted to, and the encoding of new rows in the same way."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxglm.checksums import BorrowedArray
from jaxglm.design.arrays import find_incomplete_rows, read_matrix
from jaxglm.design.call import TransformState
from jaxglm.design.columns import Factor, as_numbers, encode_like, format_level, read_column, read_groups
from jaxglm.design.evaluate import Scope
from jaxglm.design.formula import Formula, expand_formula, merge_formulas, split_predictor_formulas
from jaxglm.design.frames import ColumnLike, FrameLike, Table, is_frame, raise_for_infinite, raise_for_rows
from jaxglm.design.limits import check_matrix_size
from jaxglm.design.matrix import Design, Matrix, encode_terms, join_designs, read_dense_block
from jaxglm.design.retention import RetainedTable, compact_index
from jaxglm.design.syntax import create_name_node
from jaxglm.errors import DataError, FormulaError


@dataclass(frozen=True, eq=False)
class Response:
    """The response of the fitted rows."""

    name: str
    values: np.ndarray  # (n,), or (n, 2) for successes and failures; level codes if there are levels
    levels: tuple[str, ...] | None


@dataclass(frozen=True, eq=False)
class NewRows:
    """Encoded new data. Every input row is present, with NaN if it has a missing value."""

    matrix: np.ndarray
    offset: np.ndarray | None
    labels: pd.Index
    trials: np.ndarray | None = None  # binomial trial counts, where the new data define them


class EncodingState(NamedTuple):
    """The state that a fit needs to read more columns of its data, and to encode new data in the same way."""

    table: RetainedTable
    offsets: dict[str, str | None]  # "offset" and "exposure" if given: their column, or None for values
    formula: Formula | None
    transform_state: TransformState
    has_column_names: bool
    weights_column: str | None = None  # the name given as weights=, if any
    borrowed_matrix: BorrowedArray | None = None  # an X that is too large to copy

    def mark_offsets_as_values(self, option_names: Iterable[str]) -> EncodingState:
        """Return the state in which the offset options `option_names` were values, which new rows then require."""
        return self._replace(offsets=self.offsets | dict.fromkeys(option_names))

    def redact_unobserved_levels(self) -> EncodingState:
        """Return the state without the labels of categories that occur in neither the data nor the formula.

        A call can derive its levels from those labels, as interaction() does. So each call that stored levels is
        evaluated again on columns with placeholders, which also preserves the ranks of the other levels.
        """
        calls_with_levels = {text for text, state in self.transform_state.items() if _is_level_tuple(state)}
        if self.formula is None or not calls_with_levels:
            return self
        roots = filter(None, [self.formula.response, *self.formula.variables, *self.formula.offsets])
        nodes = [*root.walk() for root in roots]
        constants = {format_level(node.value) for node in nodes if node.kind == "constant"}
        columns = self.table.redact_unobserved_levels(constants)
        stale_calls = {
            node.text: node
            for node in nodes
            if node.text in calls_with_levels and columns.keys() & node.find_column_names()
        }
        scope = Scope(self.table)
        scope.columns = columns
        scope.transform_state = {text: state for text, state in self.transform_state.items() if text not in stale_calls}
        for node in stale_calls.values():
            scope.evaluate_variable(node)
        return self._replace(transform_state=scope.transform_state)


def _is_level_tuple(state: object) -> bool:
    return type(state) is tuple and all(isinstance(item, str) for item in state)


@dataclass(frozen=True, eq=False)
class Observations:
    """The complete rows of the data, encoded as numbers."""

    formula: str | None
    design: Design
    response: Response | None
    weights: np.ndarray | None
    frequencies: np.ndarray | None
    offset: np.ndarray | None  # the sum of offset() terms, offset= and log(exposure)
    has_exposure: bool
    labels: pd.Index
    row_indices: np.ndarray  # the indices of the rows in the input data
    input_row_count: int
    dropped_counts: dict[str, int]  # row counts by reason
    encoding_state: EncodingState = field(repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {
            "labels": compact_index(self.labels),
            "encoding_state": self.encoding_state.redact_unobserved_levels(),
        }

    def check_unchanged(self) -> None:
        """Raise DataError if the design is the caller's X and has been edited. Call it before reading the design.

        This reads all of a large X. `source.table` verifies its own columns.
        """
        if self.encoding_state.borrowed_matrix is not None:
            self.encoding_state.borrowed_matrix.check_unchanged()

    def read_grouping(
        self, option: ColumnLike, option_name: str, *, includes_dropped_rows: bool = False
    ) -> tuple[np.ndarray, pd.Index]:
        """Read a grouping variable as a code for each fitted row (-1 if missing), and its sorted labels."""
        if pd.api.types.is_scalar(option) and not isinstance(option, str):
            raise DataError(f"{option_name}= must be a column name or have one entry for each row, but is {option!r}.")
        array, name = self.encoding_state.table.resolve_option(option, option_name)
        return read_groups(array if includes_dropped_rows else array[self.row_indices], name)

    def take_rows(self, row_indices: np.ndarray, dropped: dict[str, int]) -> Observations:
        """Return the rows at `row_indices`, with the same columns and with `dropped` as the counts of dropped rows."""
        if not len(row_indices):
            raise DataError("No rows are left after dropping those with missing values.")
        row_fields = {name: getattr(self, name) for name in ("weights", "frequencies", "labels", "row_indices")}
        return replace(
            self,
            design=self.design.take_rows(row_indices),
            offset=None if self.offset is None else self.offset[..., row_indices],
            response=self.response and replace(self.response, values=self.response.values[row_indices]),
            dropped_counts={reason: count for reason, count in dropped.items() if count},
            **{name: values[row_indices] for name, values in row_fields.items() if values is not None},
        )

    def encode_nested_formula(self, formula: str, predictor_names: Sequence[str]) -> Design:
        """Build the design of a nested `formula` for these rows. Its offsets must be among those of the fit."""
        table = self.encoding_state.table
        texts = split_predictor_formulas(formula, predictor_names, None)
        formulas = [expand_formula(text, table.names) for text in texts]
        merged = merge_formulas(formulas)
        fitted_offsets = (
            {node.text for node in self.encoding_state.formula.offsets} if self.encoding_state.formula else set()
        )
        if extra_offsets := [node.text for node in merged.offsets if node.text not in fitted_offsets]:
            raise FormulaError(f"The fits do not have {extra_offsets[0]}, so a formula nested in theirs cannot.")
        scope, values = Scope(table), dict(self.design.values)
        for node in merged.variables:
            if node.text not in values:
                value = scope.evaluate_variable(node)
                scope.check_finite(node, value, np.isin(np.arange(len(table)), self.row_indices))
                value = value[self.row_indices]
                values[node.text] = value.drop_unused_levels() if isinstance(value, Factor) else value
        designs = (encode_terms(predictor_formula, values, len(self.row_indices)) for predictor_formula in formulas)
        return join_designs(dict(zip(predictor_names, designs, strict=True)))

    def encode(
        self, new_data: FrameLike | Matrix, *, offset: ColumnLike | None = None, exposure: ColumnLike | None = None
    ) -> NewRows:
        """Encode `new_data` with the levels, bases and offsets of the fit."""
        formula, offset_options = self.encoding_state.formula, {"offset": offset, "exposure": exposure}
        if formula is None:
            matrix, names, labels = read_matrix(
                new_data, self.design.names if self.encoding_state.has_column_names else None
            )
            if len(names) != self.design.shape[1]:
                raise DataError(f"The new X has {len(names)} columns, but the fit has {self.design.shape[1]}.")
            check_matrix_size(*matrix.shape)
            find_incomplete_rows(matrix := read_dense_block(matrix, slice(None)), names, labels)
            table, terms = Table(new_data if is_frame(new_data) else {}, labels), []
        else:
            table = Table(new_data)
            table.identifier_names = self.encoding_state.table.identifier_names
            scope = Scope(table, transform_state=self.encoding_state.transform_state)
            matrix = self._encode_new_matrix(formula, scope)
            is_offset_replaced = offset is not None and "offset" not in self.encoding_state.offsets
            terms = [] if is_offset_replaced else _evaluate_offset_terms(formula, scope)

        offsets = []
        for option_name, option in offset_options.items():
            if option_name in self.encoding_state.offsets:
                if option is None and (option := self.encoding_state.offsets[option_name]) is None:
                    raise DataError(f"The fit was given {option_name}= as values, so new rows need {option_name}= too.")
            elif option is not None and not (option_name == "offset" and formula and formula.offsets):
                raise DataError(f"The fit was not given {option_name}=, so the new rows cannot be given one.")
            if option is not None:
                offsets.append(read_option(table, option, option_name))
        total = sum_offsets(offsets) if formula is None else formula.compute_total_offset(terms, offsets, len(table))
        return NewRows(matrix, total, table.labels, self._read_trials(table))

    def _read_trials(self, table: Table) -> np.ndarray | None:
        """Return the trials or prior weights that `table` defines, with NaN for each missing or invalid value."""
        source = self.encoding_state
        if self.response is None or self.response.values.ndim == 1:
            node = None if source.weights_column is None else create_name_node(source.weights_column)
        else:
            node = source.formula.response if source.formula else None
        if node is None or any(
            name in source.table.names and name not in table.names for name in node.find_column_names()
        ):
            return None
        try:
            counts = as_numbers(Scope(table, transform_state=source.transform_state).evaluate_variable(node))
        except DataError:  # a predicted mean does not depend on these columns, so they must not make it fail
            return np.full(len(table), np.nan)
        counts = np.where(np.isfinite(counts) & (counts >= 0), counts, np.nan)
        return counts if counts.ndim == 1 else counts.sum(axis=1)

    def _encode_new_matrix(self, formula: Formula, scope: Scope) -> np.ndarray:
        values = {node.text: scope.evaluate_variable(node) for node in formula.variables}
        is_incomplete = np.zeros(len(scope.table), bool)
        for node in formula.variables:
            is_incomplete |= scope.find_missing_rows(node, values[node.text])
        for node in formula.variables:
            value, fitted = values[node.text], self.design.values[node.text]
            scope.check_finite(node, value, ~is_incomplete)
            values[node.text] = encode_like(fitted, value, is_incomplete)
        matrix = replace(self.design, shape=(len(is_incomplete), self.design.shape[1]), values=values).to_dense()
        matrix[is_incomplete] = np.nan
        return matrix


def read_option(table: Table, option: ColumnLike, option_name: str) -> np.ndarray:
    """Read and validate weights, frequencies, an offset or the log of an exposure, with NaN for a missing value."""
    array, name = table.resolve_option(option, option_name)
    values = as_numbers(read_column(array, name))
    raise_for_infinite(values == np.inf, table.labels, name)
    if option_name != "offset":
        advice = f"{option_name.capitalize()} cannot be negative; if these are missing-value codes, set them to NaN."
        raise_for_rows(values < 0, table.labels, f"{name!r} is negative", advice)
    if option_name == "frequencies":
        advice = "Frequencies count repeated rows; for other weights, use weights=."
        raise_for_rows(values > np.floor(values), table.labels, f"{name!r} is not an integer", advice)
    with np.errstate(divide="ignore"):
        return np.log(values) if option_name == "exposure" else values


def _evaluate_offset_terms(formula: Formula, scope: Scope) -> list[np.ndarray]:
    offsets = [as_numbers(scope.evaluate_variable(node)) for node in formula.offsets]
    for node, offset in zip(formula.offsets, offsets, strict=True):
        scope.check_finite(node, offset, ~scope.find_missing_rows(node, offset) & (offset != -np.inf))
    return offsets


def sum_offsets(offsets: list[np.ndarray]) -> np.ndarray | None:
    """Return the sum of `offsets`, or None if there are none."""
    return np.sum(offsets, axis=0) if offsets else None
