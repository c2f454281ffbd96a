"""Counterfactual designs: the fitted rows at other values of one predictor, and their derivatives in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.design.columns import Column, Factor, as_factor, as_numbers, find_nonfinite, format_level
from jaxglm.design.derivatives import differentiate
from jaxglm.design.evaluate import Scope
from jaxglm.design.formula import Formula
from jaxglm.design.frames import Table
from jaxglm.design.matrix import Design, Term, VariableCoding
from jaxglm.design.observations import EncodingState, Observations
from jaxglm.design.syntax import Node
from jaxglm.errors import check_choice


class Predictor(NamedTuple):
    """A column of the data, or a factor variable made from numbers, with the parts of the model that use it."""

    name: str
    variables: tuple[Node, ...]
    terms: tuple[Term, ...]
    column_indices: np.ndarray  # of `terms` in the design


class Levels(NamedTuple):
    """The distinct values of a discrete predictor."""

    labels: tuple[str, ...]
    values: Column


class DesignBlock(NamedTuple):
    """The design columns and the part of the offset that use a predictor, or their derivatives in it."""

    matrix: np.ndarray
    offset: np.ndarray  # (linear predictors, rows)
    nonfinite_variables: list[str]


@dataclass(frozen=True, eq=False)
class CounterfactualRows:
    """The fitted rows as a function of their predictors. An array fit has one variable per column."""

    encoding_state: EncodingState
    formula: Formula
    design: Design
    offset: np.ndarray  # (linear predictors, rows)
    columns: dict[str, Column]  # all that the formula reads, offsets included
    date_names: frozenset[str] = frozenset()  # the columns that were converted to days

    @classmethod
    def from_observations(cls, observations: Observations) -> CounterfactualRows:
        """Wrap all the rows of `observations`. This reads whole columns, so use `take_rows` for subsets."""
        observations.check_unchanged()
        source, design = observations.encoding_state, observations.design
        offset = np.zeros((len(design.predictor_splits) + 1, design.shape[0]))
        if observations.offset is not None:
            offset += observations.offset
        columns: dict[str, Column]
        if (formula := source.formula) is None:
            columns = dict(zip(design.names, design.to_dense().T, strict=True))
            terms = tuple(replace(term, codings=(VariableCoding(term.label, 1),)) for term in design.terms)
            variables = tuple(Node("name", term.label, term.label) for term in terms if term.variables)
            formula = Formula(None, variables, (), (), design.has_intercept, ())
            design = replace(design, terms=terms, values=columns, row_indices=None)
        else:
            names = {*node.find_column_names() for node in (*formula.variables, *formula.offsets)} & {
                *source.table.names
            }
            columns = {name: source.table.read_column(name)[observations.row_indices] for name in names}
        rows = cls(source, formula, design, offset, columns)
        days = rows._convert_dates()
        return replace(rows, columns=columns | days, date_names=frozenset(days))

    def _convert_dates(self) -> dict[str, Column]:
        """Convert to days the date and duration columns that the formula uses only as numbers, for slopes per day."""
        days: dict[str, Column] = {}
        for name, values in self.columns.items():
            if isinstance(values, Factor) and values.kind == "date":
                nodes = [*node.walk() for node in (*self.formula.variables, *self.formula.offsets)]
                uses = [node for node in nodes if node.kind == "name" and node.value == name]
                conversions = [node for node in nodes if node.kind == "call" and node.args[:1] == (uses[0],)]
                conversions = [node for node in conversions if node.value.endswith(("as.numeric", "as.integer"))]
                if len(conversions) == len(uses):
                    conversion = conversions[0]._replace(value="as.numeric")
                    days[name] = self._create_scope(self.columns, len(values)).evaluate_variable(conversion)
        return days

    def take_rows(self, row_indices: np.ndarray) -> CounterfactualRows:
        """Return the rows at `row_indices`."""
        columns = {name: values[row_indices] for name, values in self.columns.items()}
        return replace(
            self, design=self.design.take_rows(row_indices), offset=self.offset[:, row_indices], columns=columns
        )

    @cached_property
    def matrix(self) -> np.ndarray:
        """The dense design matrix at the observed values."""
        return self.design.to_dense()

    @cached_property
    def _variables_by_name(self) -> dict[str, list[Node]]:
        """For each column and each factor made from numbers, such as `factor(year)`, the variables that use it."""
        variables: dict[str, list[Node]] = {}
        for node in self.formula.variables:
            for name in [*self._get_column_names([node]), *[node.text] * self._is_derived_factor(node)]:
                variables.setdefault(name, []).append(node)
        return variables

    @property
    def predictor_names(self) -> list[str]:
        """The default predictors. A column that only derived factors use is represented by those factors."""
        names = (
            [node.text] if self._is_derived_factor(node) else self._get_column_names([node])
            for node in self.formula.variables
        )
        return list(dict.fromkeys([*variable_names for variable_names in names]))

    def _get_column_names(self, nodes: Iterable[Node]) -> list[str]:
        return [name for node in nodes for name in node.find_column_names() if name in self.columns]

    def _is_derived_factor(self, node: Node) -> bool:
        inputs = (self.columns[name] for name in self._get_column_names([node]))
        return isinstance(self.design.values[node.text], Factor) and not any(isinstance(x, Factor) for x in inputs)

    def _get_offset_terms(self, name: str) -> list[Node]:
        return [node for node in self.formula.offsets if name in node.find_column_names()]

    def find_predictors(self, name: str) -> list[Predictor]:
        """Return the predictors that `name` selects. A column that only derived factors use selects those factors.

        It selects itself if it has a level per value and other columns, variables or offsets are involved.
        """
        check_choice("predictor", name, self._variables_by_name)
        variables = self._variables_by_name[name]
        if name not in self.columns or not all(map(self._is_derived_factor, variables)):
            return [self.get_predictor(name)]
        is_in_offset = name in self.encoding_state.offsets.values() or bool(self._get_offset_terms(name))
        if (is_in_offset or len(self._get_column_names(variables)) > 1) and self._has_level_per_value(name):
            return [self.get_predictor(name)]
        return [self.get_predictor(node.text) for node in variables]

    def get_predictor(self, name: str) -> Predictor:
        """Return the column or derived factor `name`, with the variables, terms and design columns that use it."""
        variables = self._variables_by_name[name]
        labels = {node.text for node in variables}
        terms = tuple(term for term in self.design.terms if any(coding.variable in labels for coding in term.codings))
        return Predictor(name, tuple(variables), terms, np.r_[tuple(term.columns for term in terms)])

    def _has_level_per_value(self, name: str) -> bool:
        """Return whether some factor determines the numeric column `name`, as `interaction(year, site)` does `year`."""
        values = as_numbers(self.columns[name])
        for node in self._variables_by_name[name]:
            if isinstance(factor := self.design.values[node.text], Factor):
                level_values = np.empty(len(factor.levels))
                level_values[factor.codes] = values
                if np.array_equal(level_values[factor.codes], values):
                    return True
        return False

    def find_levels(
        self, predictor: Predictor, row_indices: np.ndarray, *, is_for_curve: bool = False
    ) -> Levels | None:
        """Return the levels of a factor, the values at `row_indices` of a discrete column, or None if continuous.

        A column with a level per value has a slope if a numeric variable uses it too, but never a continuous curve.
        """
        name = predictor.name
        values = self.columns[name] if name in self.columns else self.design.values[name]
        if isinstance(values, Factor):
            factor = values.drop_unused_levels() if name in self.columns else values
            return Levels(factor.levels, replace(factor, codes=np.arange(len(factor.levels))))
        is_categorical = all(isinstance(self.design.values[node.text], Factor) for node in predictor.variables)
        has_levels = (is_for_curve or is_categorical) and self._has_level_per_value(name)
        if not has_levels and len(_find_distinct(values[row_indices[: tuning.BINARY_PROBE_ROWS]])) > 2:
            return None
        distinct = _find_distinct(values[row_indices])
        if len(distinct) == 2 or (has_levels and len(distinct) > 2):
            return Levels(tuple(map(format_level, distinct.tolist())), distinct)
        return None

    def group_rows(self, predictor: Predictor) -> np.ndarray:
        """Return group numbers from 0, such that the rows of a group have the same `evaluate_at` result."""
        labels = {coding.variable for term in predictor.terms for coding in term.codings}
        nodes = [node for node in self.formula.variables if node.text in labels - {predictor.name}]
        groups = np.zeros(self.design.shape[0], np.intp)
        for name in {*self._get_column_names([*nodes, *self._get_offset_terms(predictor.name)])} - {predictor.name}:
            values = self.columns[name]
            codes, distinct = pd.factorize(getattr(values, "codes", values), use_na_sentinel=False)
            groups = pd.factorize(groups * len(distinct) + codes)[0] if groups.any() else codes
        return groups

    def evaluate_at(self, predictor: Predictor, settings: Column) -> DesignBlock:
        """Evaluate all the rows with `predictor` at the first of `settings`, then all at the second, and so on.

        A row in which a variable is undefined, or has a level that the fit has not seen, is NaN.
        """
        name, row_count = predictor.name, self.design.shape[0]
        setting_indices, row_indices = np.divmod(np.arange(len(settings) * row_count), row_count)
        labels = {coding.variable for term in predictor.terms for coding in term.codings}
        labels -= {node.text for node in predictor.variables}
        values = {label: self.design.values[label][row_indices] for label in labels}
        other_names = self._get_column_names([*predictor.variables, *self._get_offset_terms(name)])
        columns = {other: self.columns[other][row_indices] for other in other_names}
        scope = self._create_scope(columns | {name: settings[setting_indices]}, len(row_indices))
        is_invalid, invalid_variables = np.zeros(len(row_indices), bool), []
        for node in predictor.variables:
            if name not in self.columns:
                value = settings[setting_indices]
            elif self._get_column_names([node]) == [name]:  # evaluated once per setting, not once per row
                value = self._create_scope({name: settings}, len(settings)).evaluate_variable(node)[setting_indices]
            else:
                value = scope.evaluate_variable(node)
            fitted = self.design.values[node.text]
            if isinstance(fitted, Factor):
                value = as_factor(value, fitted.name).recode(fitted.levels)
            if (is_undefined := find_nonfinite(value)).any():
                is_invalid |= is_undefined
                invalid_variables.append(node.text)
            values[node.text] = replace(fitted, codes=value.codes.clip(0)) if isinstance(value, Factor) else value
        with np.errstate(invalid="ignore"):
            matrix = self._build_matrix(predictor.terms, values, len(row_indices))
        matrix[is_invalid] = np.nan
        return DesignBlock(matrix, self._evaluate_offset(name, scope), invalid_variables)

    def compute_fixed_offset(self, predictor: Predictor) -> np.ndarray:
        """Return the part of the offset that does not depend on `predictor`."""
        scope = self._create_scope(self.columns, self.design.shape[0])
        return self.offset - self._evaluate_offset(predictor.name, scope)

    def differentiate(self, predictor: Predictor) -> DesignBlock:
        """Return the derivatives with respect to the numeric `predictor`, by the product rule in interactions."""
        name, row_count = predictor.name, self.design.shape[0]
        scope = self._create_scope(self.columns, row_count)
        matrix, nonfinite_variables = np.zeros((row_count, len(predictor.column_indices)), order="F"), []

        def build_partial(label: str, tangent: np.ndarray) -> np.ndarray:
            return self._build_matrix(predictor.terms, {**self.design.values, label: tangent}, row_count, label)

        for node in predictor.variables:
            if isinstance(fitted := self.design.values[node.text], Factor):
                continue
            if not (tangent := differentiate(scope, node, name)).any():
                continue
            tangent = tangent.reshape(fitted.shape)
            if not (is_finite := np.isfinite(tangent)).all():
                # Signs replace the infinite entries, so that a zero in an interaction cancels them.
                signs = build_partial(node.text, np.where(is_finite, 0, np.sign(tangent)))
                with np.errstate(invalid="ignore"):
                    matrix += np.where(signs == 0, 0, signs * np.inf)
                tangent = np.where(is_finite, tangent, 0)
                nonfinite_variables.append(node.text)
            matrix += build_partial(node.text, tangent)

        terms = {node.text: differentiate(scope, node, name).ravel() for node in self._get_offset_terms(name)}
        nonfinite_variables += [label for label, tangent in terms.items() if not np.isfinite(tangent).all()]
        options = [
            1 / as_numbers(self.columns[name]) if option_name == "exposure" else np.ones(row_count)
            for option_name in self._get_offset_options(name)
        ]
        return DesignBlock(matrix, self._sum_offsets(terms, options, row_count), nonfinite_variables)

    def _create_scope(self, columns: dict[str, Column], row_count: int) -> Scope:
        scope = Scope(Table({}, pd.RangeIndex(row_count)), transform_state=self.encoding_state.transform_state)
        scope.columns = dict(columns)
        return scope

    def _build_matrix(
        self, terms: Iterable[Term], values: Mapping[str, Column], row_count: int, variable: str | None = None
    ) -> np.ndarray:
        """Return the columns of `terms`, concatenated. If `variable` is given, the terms without it are zero."""
        shifted_terms, stop = [], 0
        for term in terms:
            start, stop = stop, stop + term.columns.stop - term.columns.start
            if variable is None or any(coding.variable == variable for coding in term.codings):
                shifted_terms.append(replace(term, columns=slice(start, stop)))
        return replace(self.design, terms=tuple(shifted_terms), shape=(row_count, stop), values=values).to_dense()

    def _get_offset_options(self, name: str) -> list[str]:
        """Return the options, "offset" or "exposure", that name the column `name` and so vary with it."""
        return [option_name for option_name, column in self.encoding_state.offsets.items() if column == name]

    def _evaluate_offset(self, name: str, scope: Scope) -> np.ndarray:
        terms = {node.text: as_numbers(scope.evaluate_variable(node)) for node in self._get_offset_terms(name)}
        options = [
            (np.log if option_name == "exposure" else np.asarray)(as_numbers(scope.get_column(name)))
            for option_name in self._get_offset_options(name)
        ]
        return self._sum_offsets(terms, options, len(scope.table))

    def _sum_offsets(self, terms: dict[str, np.ndarray], options: list[np.ndarray], row_count: int) -> np.ndarray:
        zeros = np.zeros(row_count)
        all_terms = [terms.get(node.text, zeros) for node in self.formula.offsets]
        return np.atleast_2d(np.asarray(self.formula.compute_total_offset(all_terms, [zeros, *options], row_count)))


def _find_distinct(values: np.ndarray) -> np.ndarray:
    return np.unique(values[np.isfinite(values)])
