"""Reading observations from a formula or from arrays, and selecting the rows to fit."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxglm.design.arrays import find_incomplete_rows, read_matrix, read_response, retain_matrix
from jaxglm.design.columns import (
    Column,
    Factor,
    as_numbers,
    check_categorical_intent,
    check_levels,
    find_missing,
    find_nonfinite,
    format_quoted,
    reduce_any_by_row,
)
from jaxglm.design.evaluate import Scope
from jaxglm.design.formula import expand_formula, merge_formulas, split_predictor_formulas
from jaxglm.design.frames import ColumnLike, FrameLike, Table, is_frame, raise_for_infinite, raise_for_rows
from jaxglm.design.matrix import Design, Matrix, encode_matrix, encode_terms, join_designs
from jaxglm.design.observations import EncodingState, Observations, Response, read_option, sum_offsets
from jaxglm.design.retention import RetainedTable
from jaxglm.design.syntax import Node
from jaxglm.errors import DataError, DataWarning, FormulaError, emit_warning

# Functions that use the values of their first argument only as category labels.
_FACTOR_FUNCTIONS = {"factor", "as.factor", "ordered", "relevel", "C", "as.character"}


def read_formula(
    formula: str,
    data: FrameLike,
    *,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
    needs_response: bool = True,
    parts: Sequence[str] = ("mean",),
    last_formula: str | None = None,
    not_in_dot: Collection[object] = (),
) -> Observations:
    """Read the observations that `formula` selects from `data`. Each option is a column name or values.

    `parts` names the linear predictors, and `last_formula` may give the terms of the last. A dot in the formula
    excludes the columns `not_in_dot`.
    """
    table = Table(data)
    dot_columns = [name for name in table.names if name not in not_in_dot]
    formulas = [expand_formula(text, dot_columns) for text in split_predictor_formulas(formula, parts, last_formula)]
    merged = merge_formulas(formulas)
    if needs_response != (merged.response is not None):
        requirement = "needs a response, as in 'y ~ x'" if needs_response else "takes no response here, as in '~ x'"
        raise FormulaError(f"The formula {requirement}.")
    selector = _RowSelector(table, weights=weights, frequencies=frequencies, offset=offset, exposure=exposure)
    scope = Scope(table, selector.get_frequencies())
    nodes = [*filter(None, [merged.response]), *merged.variables, *merged.offsets]
    table.identifier_names = _find_identifier_names(nodes)
    values = {node.text: scope.evaluate_variable(node) for node in nodes}
    for node in nodes:
        if isinstance(value := values[node.text], Factor):
            check_categorical_intent(value)
        selector.drop_missing(node.text, scope.find_missing_rows(node, value))

    name = merged.response.text if merged.response else ""
    response = values.get(name)
    if isinstance(response, np.ndarray) and response.ndim == 2 and not name.startswith("cbind("):
        raise FormulaError(f"The response {name} must be one column, or cbind(successes, failures).")
    offset_terms = [as_numbers(values[node.text]) for node in merged.offsets]
    options = list(selector.offsets.values())
    selector.offsets |= {node.text: offset for node, offset in zip(merged.offsets, offset_terms, strict=True)}
    selector.drop_zero_exposure(response)
    selector.drop_zero_frequency(values.values())
    for node in nodes:
        scope.check_finite(node, values[node.text], selector.is_kept)
    selector.finalize_selection()

    variables = {node.text: selector.take_rows(values[node.text]) for node in merged.variables}
    designs = [encode_terms(predictor_formula, variables, len(selector.row_indices)) for predictor_formula in formulas]
    design = designs[0] if len(designs) == 1 else join_designs(dict(zip(parts, designs, strict=True)))
    for message in merged.warnings:
        emit_warning(message, DataWarning)
    retained = RetainedTable(table, scope.columns)
    encoding_state = EncodingState(
        retained, selector.offset_columns, merged, scope.transform_state, True, selector.weights_column
    )
    if last_formula is not None:
        formula = f"{formula}, {parts[-1]} {last_formula}"
    return selector.build_observations(
        formula, design, name, response, encoding_state, merged.compute_total_offset(offset_terms, options, len(table))
    )


def _find_identifier_names(variables: Sequence[Node]) -> set[str]:
    """Return the columns that `variables` use only as categories, as `factor(id)` uses `id`."""
    numeric_uses: Counter[str] = Counter()
    for node in (node for variable in variables for node in variable.walk()):
        if node.kind == "name":
            numeric_uses[node.value] += 1
        elif node.kind == "call" and node.value in (*_FACTOR_FUNCTIONS, "interaction"):
            arguments = node.args if node.value == "interaction" else node.args[:1]
            numeric_uses.subtract(argument.value for argument in arguments if argument.kind == "name")
    return {name for name, count in numeric_uses.items() if not count}


def read_arrays(
    X: FrameLike | Matrix,
    y: ColumnLike | None,
    *,
    weights: ColumnLike | None = None,
    frequencies: ColumnLike | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
) -> Observations:
    """Read the observations in `X` and `y`. No intercept is added, and a large `X` is not copied."""
    matrix, names, labels = read_matrix(X)
    matrix, borrowed_matrix, is_finite = retain_matrix(X, matrix)
    if not isinstance(X, pd.DataFrame):  # the first Series names the rows, and the others align with it
        inputs = (y, weights, frequencies, offset, exposure)
        labelled_inputs = (values for values in inputs if isinstance(values, pd.Series | pd.DataFrame))
        labels = next((values.index for values in labelled_inputs if len(values) == len(labels)), labels)
    table = Table(X if isinstance(X, pd.DataFrame) else {}, labels)
    selector = _RowSelector(table, weights=weights, frequencies=frequencies, offset=offset, exposure=exposure)
    if not is_finite:
        selector.drop_missing("X", find_incomplete_rows(matrix, names, labels))
    name = y.name if isinstance(y, pd.Series) and isinstance(y.name, str) else "y"
    response = None if y is None else read_response(y, table)
    if isinstance(response, Factor):
        check_categorical_intent(response := replace(response, name=name), suggest_factor=False)
    elif response is not None:
        raise_for_infinite(reduce_any_by_row(np.isinf(response)), labels, name)
    if response is not None:
        selector.drop_missing(name, find_missing(response))
    selector.drop_zero_exposure(response)
    selector.drop_zero_frequency([] if response is None else [response])
    selector.finalize_selection()
    columns = dict(zip(names, matrix.T, strict=True)) if table.names else {}
    for column_name in columns:
        table.get_array(column_name)  # marks it as used
    retained = RetainedTable(table, columns)
    encoding_state = EncodingState(
        retained, selector.offset_columns, None, {}, is_frame(X), selector.weights_column, borrowed_matrix
    )
    return selector.build_observations(
        None,
        encode_matrix(matrix, names, selector.row_indices if selector.dropped else None),
        name,
        response,
        encoding_state,
        sum_offsets(list(selector.offsets.values())),
    )


class _RowSelector:
    """A reader of the per-row options, which tracks the dropped rows and their reasons."""

    def __init__(self, table: Table, **options: ColumnLike | None) -> None:
        if not len(table):
            raise DataError("The data has no rows.")
        self.table = table
        self.is_kept = np.ones(len(table), bool)
        self.dropped: dict[str, int] = {}
        self.incomplete_names: list[str] = []
        self.options: dict[str, np.ndarray] = {}
        self.offsets: dict[str, np.ndarray] = {}  # on the link scale, by their name in messages
        self.offset_columns: dict[str, str | None] = {}
        self.weights_column = options["weights"] if isinstance(options["weights"], str) else None
        for option_name, option in options.items():
            if option is None:
                continue
            self.options[option_name] = values = read_option(table, option, option_name)
            column = option if isinstance(option, str) else None
            self.drop_missing(column or option_name, np.isnan(values))
            if option_name in ("offset", "exposure"):
                self.offsets[f"{option_name}={column!r}" if column else f"The {option_name}"] = values
                self.offset_columns[option_name] = column

    def get_frequencies(self) -> np.ndarray | None:
        frequencies = self.options.get("frequencies")
        return None if frequencies is None else np.nan_to_num(frequencies)

    def drop_rows(self, row_mask: np.ndarray, reason: str) -> None:
        if count := int(np.count_nonzero(row_mask & self.is_kept)):
            self.dropped[reason] = self.dropped.get(reason, 0) + count
            self.is_kept &= ~row_mask

    def drop_missing(self, name: str, is_missing: np.ndarray) -> None:
        if is_missing.any():
            self.incomplete_names.insert(0 if is_missing.all() else len(self.incomplete_names), name)
            self.drop_rows(is_missing, "missing values")

    def drop_zero_exposure(self, response: Column | None) -> None:
        """Drop the rows of zero exposure, in which a zero `response` is uninformative and any other is invalid."""
        for name, offset in self.offsets.items():
            is_unexposed = (offset == -np.inf) & self.is_kept
            is_invalid = is_unexposed
            if isinstance(response, np.ndarray):
                is_invalid = is_unexposed & reduce_any_by_row(response != 0)
            problem = f"{name} gives zero exposure, which allows only a response of zero,"
            raise_for_rows(is_invalid, self.table.labels, problem, "Correct the exposure, or drop those rows.")
            self.drop_rows(is_unexposed, "zero exposure")

    def drop_zero_frequency(self, values: Iterable[Column]) -> None:
        """Drop the rows of zero frequency whose mean the model of the other rows does not define."""
        if (frequencies := self.get_frequencies()) is None:
            return
        frequencies *= self.is_kept
        for value in values:
            if isinstance(value, Factor) and value.kind != "logical":
                value = value.recode(value.find_used_levels(frequencies))
            self.drop_rows((frequencies == 0) & find_nonfinite(value), "zero frequency")
        if not frequencies.any():
            self.drop_rows(self.is_kept, "zero frequency")

    def finalize_selection(self) -> None:
        """Compute `row_indices` after the last drop, and raise DataError if no row remains."""
        self.row_indices = np.flatnonzero(self.is_kept)
        self.selection = self.row_indices if self.dropped else slice(None)
        if not len(self.row_indices):
            reasons = " and ".join(f"{count:,} for {reason}" for reason, count in self.dropped.items())
            location = (
                f" The missing values are in {format_quoted(self.incomplete_names)}." if self.incomplete_names else ""
            )
            raise DataError(f"No rows are left after dropping {reasons}.{location}")

    def take_rows(self, value: Column) -> Column:
        """Return the selected rows of `value`. A factor keeps only the levels of those rows, in their final order."""
        value = value[self.row_indices] if self.dropped else value
        if not isinstance(value, Factor) or value.kind == "logical":
            return value
        value = value.drop_unused_levels()
        check_levels(value)
        return value

    def build_observations(
        self,
        formula: str | None,
        design: Design,
        name: str,
        values: Column | None,
        encoding_state: EncodingState,
        offset: np.ndarray | None,
    ) -> Observations:
        response = None
        if values is not None:
            values = self.take_rows(values)
            if isinstance(values, Factor):
                response = Response(
                    name, values.codes.astype(float), None if values.kind == "logical" else values.levels
                )
            else:
                response = Response(name, values, None)
        options = {option_name: values[self.selection] for option_name, values in self.options.items()}
        return Observations(
            formula=formula,
            design=design,
            response=response,
            weights=options.get("weights"),
            frequencies=options.get("frequencies"),
            offset=None if offset is None else offset[..., self.selection],
            has_exposure="exposure" in options,
            labels=encoding_state.table.labels[self.selection],
            row_indices=self.row_indices,
            input_row_count=len(self.table),
            dropped_counts=self.dropped,
            encoding_state=encoding_state,
        )
