"""A column as float64 numbers or as a factor, and the validation of text columns."""

import datetime
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal, NoReturn

import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.arrays import copy_aligned
from jaxglm.design.conversion import ColumnArray, factorize
from jaxglm.design.limits import check_column_count
from jaxglm.design.syntax import format_number
from jaxglm.errors import DataError, DataWarning, emit_warning, format_list
from jaxglm.spellings import suggest_names

_MIN_INEXACT_INTEGER = 2**53  # from this value on, different integers round to the same float64
_NUMBER_LIKE = re.compile(r"\s*[-+(\u2212]?[$€£¥]?\s?[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%$€£)]?\s*")
_DATE_LIKE = re.compile(r"\s*(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?)([T ]\d\d?:.*)?\s*")
_NUMBER_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_DATE_TYPES = {"date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period"}
_MAX_INSPECTED_LEVELS = 1000  # matched against the patterns of numbers and dates
_MIN_IDENTIFIER_ROWS = 100  # with fewer rows, a level per row can be intended


@dataclass(frozen=True)
class Factor:
    """A categorical column as integer codes into `levels`, with -1 for a missing value."""

    name: str
    codes: np.ndarray
    levels: tuple[str, ...]  # for text, in arbitrary order until `drop_unused_levels` sorts them
    kind: Literal["text", "date", "logical", "factor", "ordered"]
    contrast: str | None = None  # the coding that the formula requests; None selects R's default for `kind`

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> Factor:
        return replace(self, codes=self.codes[rows])

    def map_levels(self, level_values: Sequence[object] | np.ndarray) -> np.ndarray:
        """Return each row's entry of `level_values`, with NaN for a missing value."""
        return np.append(np.asarray(level_values, dtype=float), np.nan)[self.codes]

    def recode(self, levels: Sequence[str]) -> Factor:
        """Return the factor with codes into `levels`. A row with any other level becomes missing."""
        if levels == self.levels:
            return self
        code_by_level = {level: code for code, level in enumerate(levels)}
        codes = np.array([*(code_by_level.get(level, -1) for level in self.levels), -1])
        return replace(self, codes=codes[self.codes], levels=tuple(levels))

    def relabel(self, labels: Sequence[str]) -> Factor:
        """Rename the levels to `labels`, and merge those with equal labels."""
        return replace(self, levels=tuple(labels)).recode(tuple(dict.fromkeys(labels)))

    def order_levels(self, levels: Sequence[str]) -> tuple[str, ...]:
        """Return `levels` sorted if the factor is text or dates, which declare no order, and otherwise unchanged."""
        return tuple(sorted(levels) if self.kind in ("text", "date") else levels)

    def find_used_levels(self, frequencies: np.ndarray | None = None) -> list[str]:
        """Return the levels that occur in a row, counting only rows with nonzero `frequencies`."""
        can_probe = frequencies is None and len(self) > tuning.LEVEL_PROBE_ROWS
        if can_probe and self[: tuning.LEVEL_PROBE_ROWS].find_used_levels() == [*self.levels]:
            return [*self.levels]
        counts = np.bincount(self.codes + 1, frequencies, len(self.levels) + 1)[1:]
        return [level for level, count in zip(self.levels, counts.tolist(), strict=True) if count]

    def drop_unused_levels(self) -> Factor:
        """Return the factor with only the levels that occur, in their final order."""
        levels = self.find_used_levels()
        check_column_count(len(levels) - 1, self.name, len(self))
        return self.recode(self.order_levels(levels))

    def match_levels(self, levels: Sequence[str]) -> Factor:
        """Recode new data to the fitted `levels`, and raise DataError for any other level."""
        known_levels, factor = set(levels), self
        if not known_levels.issuperset(self.levels):
            factor = self.relabel(
                [level if level in known_levels else _match_float32(level, known_levels) for level in self.levels]
            )
        if unseen_levels := [level for level in factor.find_used_levels() if level not in known_levels]:
            raise DataError(
                f"{self.name!r} has levels that the fit has not seen: {format_quoted(unseen_levels)}."
                f"{suggest_names(unseen_levels[0], levels)} Its levels in the fit are {format_quoted(levels)}."
            )
        return factor.recode(levels)


type Column = np.ndarray | Factor


def format_quoted(labels: Sequence[str]) -> str:
    """Format the first few `labels`, in quotes, for a message."""
    return format_list([*map(repr, labels[:5]), *labels[5:]])


def reduce_any_by_row(mask: np.ndarray) -> np.ndarray:
    """Return whether each row of the one- or two-dimensional `mask` has a true element."""
    return mask if mask.ndim == 1 else np.asarray(mask.any(axis=1))


def find_missing(column: Column) -> np.ndarray:
    """Return the mask of the rows of `column` that have a missing value."""
    if isinstance(column, Factor):
        return column.codes < 0
    return reduce_any_by_row(np.isnan(column))


def find_nonfinite(column: Column) -> np.ndarray:
    """Return the mask of the rows of `column` that have a missing or infinite value."""
    if isinstance(column, Factor):
        return find_missing(column)
    return reduce_any_by_row(~np.isfinite(column))


def build_logical(name: str, values: np.ndarray, is_missing: np.ndarray | bool = False) -> Factor:
    """Return the boolean `values` as a factor of FALSE and TRUE, with a missing value where `is_missing` is set."""
    return Factor(name, np.where(is_missing, -1, values), ("FALSE", "TRUE"), "logical")


def format_level(value: object) -> str:
    """Format `value` as R does in a coefficient name. Text is normalised to Unicode NFC and stripped of spaces."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, bool | np.bool_):
        return "TRUE" if value else "FALSE"
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, float | np.floating):
        number = float(value)
        if number.is_integer() and abs(number) < _MIN_INEXACT_INTEGER:
            return str(int(number))
        return format_number(_remove_float32_error(number))
    if isinstance(value, datetime.timedelta | np.timedelta64):
        value = pd.Timedelta(value)
    elif isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    return str(value).removesuffix(" 00:00:00")


def _round_to_float32(number: float) -> np.float32:
    with np.errstate(over="ignore"):
        return np.float32(number)


def _remove_float32_error(number: float) -> float:
    """Return the shortest decimal of a `number` widened from float32: 0.1 for 0.10000000149011612. Keep others."""
    is_short_decimal = float(f"{number:.15g}") == number
    is_short_binary = (math.frexp(number)[0] * 2**12).is_integer()  # such as 2**-30
    if is_short_decimal or is_short_binary or float(single := _round_to_float32(number)) != number:
        return number
    return float(str(single))


def _match_float32(level: str, known_levels: set[str]) -> str:
    """Return the label in `known_levels` of the float32 that prints as `level`, or else `level`."""
    single = _round_to_float32(number := parse_number(level))
    return label if float(str(single)) == number and (label := format_level(single)) in known_levels else level


def as_factor(column: Column, name: str) -> Factor:
    """Return `column` as a factor. Numbers become levels in ascending order."""
    if isinstance(column, Factor):
        return column
    check_column_count(len(pd.unique(column)) - 1, name, len(column))
    codes, values = pd.factorize(column, sort=True)
    if (np.abs(values[np.isfinite(values)]) >= _MIN_INEXACT_INTEGER).any():
        raise DataError(f"{name!r} has numbers of 2^53 or more, which are not exact as levels. Convert them to text.")
    return Factor(name, codes, (), "factor").relabel([format_level(value) for value in values.tolist()])


def as_numbers(column: Column) -> np.ndarray:
    """Return `column` as numbers. A logical factor becomes 0 and 1, and any other raises DataError."""
    if not isinstance(column, Factor):
        return column
    if column.kind == "logical":
        return column.map_levels([0, 1])
    check_categorical_intent(column, suggest_factor=False)
    raise DataError(
        f"{column.name!r} must hold numbers here, but holds text or categories: {format_quoted(column.levels)}."
    )


def encode_like(fitted: Column, new: Column, is_ignored: np.ndarray | bool = False) -> Column:
    """Convert `new` to the type and the levels of `fitted`. The levels of `is_ignored` rows are not checked."""
    if not isinstance(fitted, Factor):
        return as_numbers(new)
    factor = as_factor(new, fitted.name)
    factor = replace(factor, codes=np.where(is_ignored, -1, factor.codes), contrast=fitted.contrast)
    return factor.match_levels(fitted.levels)


def read_column(array: ColumnArray, name: str) -> Column:
    """Convert `array` to float64 numbers or to a factor, sharing no memory with it."""
    if isinstance(array, np.ndarray):
        if array.dtype.kind in "fiu":
            return copy_aligned(array, float)
        if array.dtype.kind == "b":
            return build_logical(name, array)
    elif type(array) is pd.Categorical:
        declared = Factor(name, array.codes.astype(np.intp), (), "ordered" if array.ordered else "factor")
        return declared.relabel([format_level(value) for value in array.categories.tolist()])
    elif array.dtype.kind in "fiu":
        return array.to_numpy(dtype=float, na_value=np.nan, copy=True)

    codes, distinct = factorize(array, name)
    values = np.asarray(distinct, dtype=object).tolist() if array.dtype.kind not in "mM" else [*pd.Index(distinct)]
    inferred_type = pd.api.types.infer_dtype(values)
    factor = Factor(name, codes, tuple(values), "date" if inferred_type in _DATE_TYPES else "text")
    if inferred_type in _NUMBER_TYPES:
        return factor.map_levels(values)
    if inferred_type == "boolean":
        return build_logical(name, factor.map_levels(values) == 1, codes < 0)
    if inferred_type in ("complex", "bytes"):
        raise DataError(f"{name!r} holds {inferred_type} values. Convert them to real numbers or to text.")
    return factor.relabel([format_level(value) for value in values])


def read_identifiers(array: ColumnArray, name: str) -> Column:
    """Convert `array` as `read_column` does, but to a factor if it has integers that float64 cannot distinguish."""
    column = read_column(array, name)
    if isinstance(column, Factor) or array.dtype.kind == "f" or not (np.abs(column) >= _MIN_INEXACT_INTEGER).any():
        return column
    codes, distinct = factorize(array, name, sort=True)
    return Factor(name, codes, (), "factor").relabel([format_level(value) for value in distinct.tolist()])


def read_groups(array: ColumnArray, name: str) -> tuple[np.ndarray, pd.Index]:
    """Return a code for each row of `array` (-1 if missing), and the sorted labels in their original dtype.

    Text is normalised by `format_level`.
    """
    if array.dtype == np.float16:  # pandas has no index of this dtype
        array = array.astype(np.float32)
    codes, distinct = factorize(array, name, sort=True)
    labels = pd.Index(np.asarray(distinct) if isinstance(distinct, pd.Categorical) else distinct).infer_objects()
    if labels.dtype.kind != "O":
        return codes, labels
    original = labels.tolist()
    normalized = [format_level(label) if isinstance(label, str) else label for label in original]
    if normalized == original:
        return codes, labels
    has_declared_order = type(array) is pd.Categorical
    merged_codes, labels = factorize(pd.Index(normalized), name, sort=not has_declared_order)
    return np.append(merged_codes, -1)[codes], labels


def check_categorical_intent(factor: Factor, suggest_factor: bool = True) -> None:
    """Raise DataError if `factor` holds dates, or text that resembles dates or numbers: levels are rarely intended."""

    def raise_error(problem: str) -> NoReturn:
        alternative = f", or write factor({factor.name}) if each value is a category" if suggest_factor else ""
        raise DataError(f"{factor.name!r} {problem}{alternative}.")

    if factor.kind not in ("text", "date"):
        return
    levels = factor.levels[:_MAX_INSPECTED_LEVELS]
    if factor.kind == "date" or _has_matching_majority(factor, _DATE_LIKE.fullmatch):
        raise_error(
            f"holds dates or times, such as {levels[0]!r}, which have no single numeric meaning. "
            "Convert them to a number, such as days since a start"
        )
    if _has_matching_majority(factor, _NUMBER_LIKE.fullmatch):
        unparsable = [level for level in factor.levels if np.isnan(parse_number(level))]
        unparsable.sort(key=lambda level: bool(_NUMBER_LIKE.fullmatch(level)))
        examples = (
            f"; the values that do not parse are {format_quoted(unparsable)}"
            if unparsable
            else f", such as {levels[0]!r}"
        )
        raise_error(
            f"is text that looks like numbers{examples}. Convert it to numbers (pandas.read_csv takes "
            "na_values=, decimal= and thousands=)"
        )


def check_levels(factor: Factor) -> None:
    """Raise DataError if `factor` is a row identifier, and warn of blank levels and of those that differ by case."""
    if factor.kind == "text" and len(factor.levels) == len(factor) >= _MIN_IDENTIFIER_ROWS:
        raise DataError(
            f"{factor.name!r} has a different value in each of its {len(factor):,} rows, like an identifier. "
            f"Leave it out, or write factor({factor.name}) to give every row a coefficient."
        )
    levels_by_casefold: dict[str, list[str]] = {}
    for level in factor.levels:
        levels_by_casefold.setdefault(level.casefold(), []).append(level)
    if case_variants := [" and ".join(map(repr, group)) for group in levels_by_casefold.values() if len(group) > 1]:
        emit_warning(
            f"{factor.name!r} has levels that differ only by case: {format_list(case_variants)}. "
            "They are fitted as separate levels; if they mean the same, make them match.",
            DataWarning,
        )
    if "" in levels_by_casefold:
        emit_warning(
            f"{factor.name!r} has a blank level. If it represents a missing value, set it to None.", DataWarning
        )


def parse_number(text: str) -> float:
    """Return the number that `text` represents, or NaN."""
    try:
        return float(text)
    except ValueError:
        return np.nan


def _has_matching_majority(factor: Factor, predicate: Callable[[str], object]) -> bool:
    """Return whether `predicate` holds for the majority of the levels of `factor`, or of its rows."""
    matching_codes = [code for code, level in enumerate(factor.levels[:_MAX_INSPECTED_LEVELS]) if predicate(level)]
    if not matching_codes:
        return False
    is_majority_of_levels = 2 * len(matching_codes) > min(len(factor.levels), _MAX_INSPECTED_LEVELS)
    return is_majority_of_levels or bool(2 * np.isin(factor.codes, matching_codes).sum() > (factor.codes >= 0).sum())
