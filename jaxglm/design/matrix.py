"""The design matrix: variables encoded as columns by R's rules, with factors stored as integer codes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxglm import tuning
from jaxglm.arrays import allocate_aligned
from jaxglm.design.bases import compute_polynomial_contrasts
from jaxglm.design.columns import Column, Factor
from jaxglm.design.formula import Formula
from jaxglm.design.limits import check_column_count, check_matrix_size
from jaxglm.errors import DataError

_MAX_ORDERED_LEVELS = 20  # polynomials of higher degree on equally spaced points are inaccurate

# A dense or CSR array, or an `execution` source that wraps a device array. All have shape, dtype, indexing and `@`.
type Matrix = Any


class VariableCoding(NamedTuple):
    """The coding of one variable within a term."""

    variable: str
    column_count: int
    baseline_count: int = 0  # 1 if the first level of a factor is the baseline
    contrasts: np.ndarray | None = None  # levels by columns, for an ordered factor
    has_sum_contrasts: bool = False  # a row of the last level has -1 in every column


@dataclass(frozen=True)
class Term:
    """A term of the model, and its columns in the design."""

    label: str
    columns: slice
    variables: frozenset[str]
    codings: tuple[VariableCoding, ...] = field(default=(), repr=False, compare=False)


class IndicatorGroup(NamedTuple):
    """Design columns of which at most one is nonzero in each row."""

    column_indices: np.ndarray  # the column indices in the design
    codes: np.ndarray  # each row's index into the columns, or their count if the row is zero in all
    values: np.ndarray | None  # each row's nonzero element, or None if all are 1


@dataclass(frozen=True, eq=False)
class Design:
    """The design matrix. `values` maps each variable of a formula to its column, or is the `Matrix` of an array fit.

    That matrix is not copied. It may be sparse, memory-mapped or on a device, so its rows are selected by index.
    """

    names: tuple[str, ...]
    terms: tuple[Term, ...]
    has_intercept: bool
    shape: tuple[int, int]
    values: Any = field(repr=False)
    row_indices: np.ndarray | None = field(default=None, repr=False)
    predictor_splits: tuple[int, ...] = ()  # the first column of each linear predictor after the first

    @property
    def intercept_index(self) -> int | None:
        """The index of the constant column, if any."""
        return next((term.columns.start for term in self.terms if not term.variables), None)

    def to_dense(self) -> np.ndarray:
        """Return the float64 matrix. It may be the caller's array, so do not write to it."""
        check_matrix_size(*self.shape)
        if not isinstance(self.values, Mapping):
            return read_dense_block(self.values, slice(None) if self.row_indices is None else self.row_indices)
        matrix = np.zeros(self.shape, order="F")
        for term in self.terms:
            _write_term(matrix[:, term.columns], term.codings, self.values)
        return matrix

    def to_categorical(self) -> tuple[np.ndarray, np.ndarray, list[IndicatorGroup]]:
        """Return a formula's design without indicator columns: numeric columns, their indices, and indicator groups."""
        numeric_columns: dict[int, np.ndarray | float] = {}
        groups = []
        for term in self.terms:
            shifts, shift_codes, products = _compute_term_elements(term.codings, self.values)
            codes = None if shift_codes is None else _replace_negative_codes(shift_codes, len(shifts))
            for column_index, x in products:
                column_index += term.columns.start
                if codes is None or len(shifts) == 1:
                    numeric_columns[column_index] = x if codes is None else x * (codes == 0)
                else:
                    values = None if isinstance(x, float) else np.asarray(x, float)
                    groups.append(IndicatorGroup(column_index + shifts, codes, values))
        check_matrix_size(self.shape[0], len(numeric_columns))
        numbers = allocate_aligned((self.shape[0], len(numeric_columns)))
        block_size = _compute_write_block_size(len(numeric_columns))
        for start in range(0, len(numbers), block_size):
            for j, x in enumerate(numeric_columns.values()):
                numbers[start : start + block_size, j] = x if isinstance(x, float) else x[start : start + block_size]
        return numbers, np.array(list(numeric_columns), int), groups

    def take_rows(self, row_indices: np.ndarray) -> Design:
        """Return the design of the rows at `row_indices`."""
        values = self.values
        if isinstance(values, Mapping):
            values = {name: values[name][row_indices] for name in values}
        else:
            values = read_dense_block(
                values, row_indices if self.row_indices is None else self.row_indices[row_indices]
            )
        return replace(self, shape=(len(row_indices), self.shape[1]), values=values, row_indices=None)

    def describe_rows(self, row_mask: np.ndarray) -> list[str]:
        """Describe each level, and each combination not implied by one, whose rows all lie in `row_mask`."""
        if not isinstance(self.values, Mapping):
            return []
        combinations: list[dict[str, str]] = []
        factors_by_label = {label: value for label, value in self.values.items() if isinstance(value, Factor)}
        term_labels = ([coding.variable for coding in term.codings] for term in self.terms)
        term_factors = [
            {label: factors_by_label[label] for label in labels if label in factors_by_label} for labels in term_labels
        ]
        for factors in sorted(filter(None, term_factors), key=len):
            level_counts = [len(factor.levels) for factor in factors.values()]
            row_combinations = np.ravel_multi_index([factor.codes for factor in factors.values()], level_counts)
            for combination in np.setdiff1d(row_combinations[row_mask], row_combinations[~row_mask]):
                codes = np.unravel_index(combination, level_counts)
                levels = {name: factors[name].levels[code] for name, code in zip(factors, codes, strict=True)}
                if not any(earlier.items() <= levels.items() for earlier in combinations):
                    combinations.append(levels)
        return [" and ".join(f"{name} = {level!r}" for name, level in levels.items()) for levels in combinations]


def encode_terms(formula: Formula, values: Mapping[str, Column], row_count: int) -> Design:
    """Build the design of `formula` from the `values` of its variables."""
    names = ["(Intercept)"] if formula.has_intercept else []
    terms = [Term(name, slice(0, 1), frozenset()) for name in names]
    for labels, contrasted in zip(formula.terms, _find_contrasted_factors(formula, values), strict=True):
        codings = tuple(_select_coding(label, values[label], label in contrasted) for label in labels)
        label, start = ":".join(labels), len(names)
        check_column_count(start + math.prod(coding.column_count for coding in codings), label, row_count)
        _check_product([values[label] for label in labels], label)
        names += _build_column_names(codings, values)
        terms.append(Term(label, slice(start, len(names)), frozenset(labels), codings))
    if duplicate := _find_duplicate(names):
        column_terms = _get_column_terms(terms)
        labels_in_conflict = dict.fromkeys(column_terms[index].label for index in duplicate)
        _raise_duplicate_name(names[duplicate[0]], " and ".join(f"the term {label!r}" for label in labels_in_conflict))
    return Design(tuple(names), tuple(terms), formula.has_intercept, (row_count, len(names)), values)


def join_designs(designs: Mapping[str, Design]) -> Design:
    """Concatenate the `designs` of several linear predictors. Each key except "mean" prefixes its column names."""
    names: list[str] = []
    terms, stops = [], []
    for predictor, design in designs.items():
        prefix, start = "" if predictor == "mean" else f"{predictor}_", len(names)
        names += [prefix + name for name in design.names]
        stops.append(len(names))
        for term in design.terms:
            columns = slice(start + term.columns.start, start + term.columns.stop)
            variables = frozenset(prefix + name for name in term.variables)
            terms.append(Term(prefix + term.label, columns, variables, term.codings))
    if duplicate := _find_duplicate(names):
        sources = [
            (predictor, term.label) for predictor, design in designs.items() for term in _get_column_terms(design.terms)
        ]
        description = " and ".join("the term {1!r} of the {0} part".format(*sources[index]) for index in duplicate)
        _raise_duplicate_name(names[duplicate[0]], description)
    first = next(iter(designs.values()))
    return replace(
        first,
        names=tuple(names),
        terms=tuple(terms),
        shape=(first.shape[0], len(names)),
        predictor_splits=tuple(stops[:-1]),
    )


def encode_matrix(matrix: Matrix, names: Sequence[str], row_indices: np.ndarray | None) -> Design:
    """Wrap `matrix` as a design with a term for each column. As in a formula, the intercept's has no variables."""
    if duplicate := _find_duplicate(names):
        raise DataError(
            f"The columns of X at indices {duplicate[0]} and {duplicate[1]} are both named {names[duplicate[0]]!r}. "
            "Rename one, so that each coefficient has its own name."
        )
    selection = slice(None) if row_indices is None else row_indices
    probe = slice(tuning.INTERCEPT_PROBE_ROWS)
    first_rows = read_dense_block(matrix, probe if row_indices is None else row_indices[probe])
    candidates = np.flatnonzero((first_rows[0] != 0) & (first_rows == first_rows[0]).all(axis=0))

    def is_constant(index: int) -> bool:
        return bool((read_dense_block(matrix, np.s_[:, index : index + 1])[selection] == first_rows[0, index]).all())

    intercept = next(filter(is_constant, candidates.tolist()), None)
    terms = (Term(name, slice(j, j + 1), frozenset([] if j == intercept else [name])) for j, name in enumerate(names))
    shape = matrix.shape[0] if row_indices is None else len(row_indices), len(names)
    return Design(tuple(names), tuple(terms), intercept is not None, shape, matrix, row_indices)


def read_dense_block(matrix: Matrix, index: slice | np.ndarray | tuple[slice, slice]) -> np.ndarray:
    """Return `matrix[index]` as a dense float64 array."""
    block = matrix[index]
    return np.asarray(block.toarray() if hasattr(block, "toarray") else block, float)


def _find_duplicate(names: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the first two equal `names`, if any."""
    first_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if first_indices.setdefault(name, index) != index:
            return first_indices[name], index
    return None


def _get_column_terms(terms: Sequence[Term]) -> list[Term]:
    """Return the term of each column."""
    return [term for term in terms for _ in range(term.columns.start, term.columns.stop)]


def _raise_duplicate_name(name: str, sources: str) -> NoReturn:
    raise DataError(
        f"Two coefficients would be named {name!r}, from {sources}. "
        "Rename a column or a level, or wrap one variable in I(), which changes only its name."
    )


def _replace_negative_codes(codes: np.ndarray, count: int) -> np.ndarray:
    """Replace negative `codes` with `count`. Viewed as unsigned, a negative code exceeds every other."""
    return np.minimum(codes.view(np.uint32), count, out=allocate_aligned(codes.shape, np.uint32)).view(np.int32)


def _compute_write_block_size(column_count: int) -> int:
    """Return the rows per block. Writing one column at a time is fast only while the block stays in cache."""
    return max(tuning.COLUMN_WRITE_ELEMENTS // max(column_count, 1), tuning.MIN_COLUMN_WRITE_ROWS)


def _check_product(values: Sequence[Column], label: str) -> None:
    numbers = [value for value in values if isinstance(value, np.ndarray)]
    if len(numbers) > 1 and math.isinf(math.prod(float(np.abs(x).max()) for x in numbers)):
        raise DataError(f"The product {label} can overflow. Rescale its columns.")


def _find_contrasted_factors(formula: Formula, values: Mapping[str, Column]) -> Iterator[set[str]]:
    """Yield, for each term, the factors that are coded by contrasts instead of an indicator for every level.

    By R's rule, these are the factors without which the term is contained in an earlier term. In a model with no
    intercept, the first factor keeps every level, so that its columns span the constant.
    """
    earlier_term_indices: dict[str, set[int]] = {label: set() for label in values}
    has_constant = formula.has_intercept
    for index, term in enumerate(formula.terms):
        factors = [label for label in term if isinstance(values[label], Factor)]
        if factors and not has_constant:
            factors, has_constant = factors[1:], True
        yield {
            factor
            for factor in factors
            if len(term) == 1 or set.intersection(*(earlier_term_indices[label] for label in term if label != factor))
        }
        for label in term:
            earlier_term_indices[label].add(index)


def _select_coding(label: str, value: Column, is_contrasted: bool) -> VariableCoding:
    if not isinstance(value, Factor):
        return VariableCoding(label, 1 if value.ndim == 1 else value.shape[1])
    level_count = len(value.levels)
    if level_count < 2:
        raise DataError(
            f"{label!r} has the single level {value.levels[0]!r} in the rows used, so it has no effect "
            "to estimate. Remove it from the formula."
        )
    if is_contrasted and value.contrast == "sum":
        return VariableCoding(label, level_count - 1, has_sum_contrasts=True)
    if not (is_contrasted and value.kind == "ordered"):
        return VariableCoding(label, level_count - is_contrasted, baseline_count=int(is_contrasted))
    if level_count > _MAX_ORDERED_LEVELS:
        raise DataError(
            f"{label!r} is ordered and has {level_count} levels, but the limit for polynomial contrasts is "
            f"{_MAX_ORDERED_LEVELS}. Write factor({label}, ordered = FALSE)."
        )
    return VariableCoding(label, level_count - 1, contrasts=compute_polynomial_contrasts(level_count))


def _build_column_names(codings: Sequence[VariableCoding], values: Mapping[str, Column]) -> list[str]:
    """Return R's names for the columns of a term, in which the first variable varies fastest."""
    variable_names = [
        [coding.variable + suffix for suffix in _get_name_suffixes(coding, values[coding.variable])]
        for coding in reversed(codings)
    ]
    return [":".join(reversed(names)) for names in itertools.product(*variable_names)]


def _get_name_suffixes(coding: VariableCoding, value: Column) -> Sequence[str]:
    count = coding.column_count
    if coding.contrasts is not None:
        return [".L", ".Q", ".C", *(f"^{degree}" for degree in range(4, count + 1))][:count]
    if isinstance(value, Factor) and not coding.has_sum_contrasts:
        return value.levels[coding.baseline_count :]
    return [""] if count == 1 and not coding.has_sum_contrasts else [str(index + 1) for index in range(count)]


def _build_contrast_columns(coding: VariableCoding, codes: np.ndarray) -> np.ndarray:
    """Return the contrasts of each row. Sum contrasts take one byte per element, and no levels-by-levels matrix."""
    check_matrix_size(len(codes), coding.column_count)
    if coding.contrasts is not None:
        return coding.contrasts[codes]
    columns = (np.arange(coding.column_count)[:, None] == codes).view(np.int8)
    columns[:, codes == coding.column_count] = -1
    return columns.T


def _compute_term_elements(
    codings: Sequence[VariableCoding], values: Mapping[str, Column]
) -> tuple[np.ndarray, np.ndarray | None, list[tuple[int, np.ndarray | float]]]:
    """Return the nonzero elements of a term as `(shifts, shift_codes, products)`.

    Each `(column_index, x)` in `products` is a product of numeric columns. In row i, `x[i]` belongs in column
    `column_index + shifts[shift_codes[i]]` of the term, and nowhere if that code is negative.
    `shift_codes` is None if no factor is coded by indicators.
    """
    stride, shifts, column_count = 1, np.zeros(1, int), math.prod(coding.column_count for coding in codings)
    shift_codes: np.ndarray | None = None
    products: list[tuple[int, np.ndarray | float]] = [(0, 1.0)]
    for coding in codings:
        value = values[coding.variable]
        if isinstance(value, Factor) and coding.contrasts is None and not coding.has_sum_contrasts:
            # The code of a baseline row is so negative that its sum with the other factors' codes stays negative.
            level_codes = len(shifts) * np.arange(-coding.baseline_count, coding.column_count, dtype=np.int32)
            level_codes[: coding.baseline_count] = -column_count
            shift_codes = (
                level_codes.take(value.codes) if shift_codes is None else shift_codes + level_codes.take(value.codes)
            )
            shifts = (shifts + stride * np.arange(coding.column_count)[:, None]).ravel()
        else:
            numbers = _build_contrast_columns(coding, value.codes) if isinstance(value, Factor) else value
            columns = [numbers] if numbers.ndim == 1 else numbers.T
            products = [
                (column_index + stride * j, column if isinstance(x, float) else x * column)
                for j, column in enumerate(columns)
                for column_index, x in products
            ]
        stride *= coding.column_count
    return shifts, shift_codes, products


def _write_term(block: np.ndarray, codings: Sequence[VariableCoding], values: Mapping[str, Column]) -> None:
    """Write a term into `block`, its zero-initialised columns."""
    shifts, shift_codes, products = _compute_term_elements(codings, values)
    if shift_codes is None:
        for column_index, x in products:
            block[:, column_index] = x
        return
    nonzero_rows = np.flatnonzero(shift_codes >= 0)
    columns: np.ndarray = shifts[shift_codes[nonzero_rows]]
    for column_index, x in products:
        block[nonzero_rows, columns + column_index] = x if isinstance(x, float) else x[nonzero_rows]
