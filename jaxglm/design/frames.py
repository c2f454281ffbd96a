"""A uniform interface to pandas and polars frames, Arrow tables and mappings, and to per-row options."""

import re
from collections.abc import Collection, Mapping, Sized
from typing import Any, Protocol, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.design.columns import (
    Column,
    Factor,
    as_numbers,
    check_categorical_intent,
    find_missing,
    format_quoted,
    read_column,
    read_identifiers,
)
from jaxglm.design.conversion import ColumnArray, as_array
from jaxglm.design.syntax import parse_formula
from jaxglm.errors import DataError, FormulaError, format_list
from jaxglm.spellings import suggest_names

_LOG_PREFIX = re.compile(r"[Ll](og|n)[_.A-Z]")


class ColumnarFrame(Protocol):
    """A polars frame or an Arrow table, typed structurally so that neither library is imported."""

    @property
    def columns(self) -> Collection[object]:
        """The column names in polars, and the columns in Arrow."""

    def __len__(self) -> int: ...

    def __getitem__(self, name: str, /) -> object: ...


# A pandas or polars frame, an Arrow table, or a mapping from column names to columns.
type FrameLike = pd.DataFrame | ColumnarFrame | Mapping[str, ArrayLike]
# A column name, or a value for each row. A pandas Series is aligned by label, and a scalar is repeated.
type ColumnLike = str | pd.Series | ArrayLike


def is_frame(data: object) -> bool:
    """Return whether `data` has named columns."""
    return isinstance(data, Mapping) or hasattr(type(data), "columns")


class Table:
    """Named columns with row labels. Each column is converted on first access."""

    def __init__(self, data: FrameLike, labels: pd.Index | None = None) -> None:
        if not is_frame(data):
            raise DataError(
                "The data must be a pandas or polars frame, an Arrow table or a dict of columns, "
                f"not {type(data).__name__}."
            )
        if hasattr(type(data), "collect"):
            raise DataError("The data is a lazy frame. Call its collect() first.")
        self.data: Any = data  # each library has its own interface
        if isinstance(data, pd.DataFrame):
            frame = cast(pd.DataFrame, data)
            self.keys, self.labels = frame.columns.tolist(), frame.index
        elif isinstance(data, Mapping):
            self.keys, self.labels = list(data), _infer_row_labels(data) if labels is None else labels
        else:
            self.keys = list(data.column_names if hasattr(data, "column_names") else data.columns)
            self.labels = pd.RangeIndex(len(data))
        self.labels = self.labels.view()  # a separate object, so that its name is independent of the caller's
        self.names = [str(key) for key in self.keys]
        self.arrays: dict[str, ColumnArray] = {}  # the columns read so far
        self.identifier_names: Collection[str] = ()  # the columns that the formula uses only as categories

    def __len__(self) -> int:
        return len(self.labels)

    def get_array(self, name: str, error_type: type[ValueError] = DataError) -> ColumnArray:
        """Return the column `name` as an array, or raise `error_type` if there is none."""
        if name not in self.arrays:
            self.arrays[name] = self._convert_column(name, error_type)
        return self.arrays[name]

    def _convert_column(self, name: str, error_type: type[ValueError]) -> ColumnArray:
        if not (count := self.names.count(name)):
            raise error_type(self._describe_absent_column(name))
        if count > 1:
            raise DataError(f"The data has {count} columns named {name!r}.")
        values = self.data[self.keys[self.names.index(name)]]
        return self.align_values(values, name) if isinstance(self.data, Mapping) else as_array(values, name)

    def read_column(self, name: str, error_type: type[ValueError] = FormulaError) -> Column:
        """Return the column `name` as numbers or a factor, or raise `error_type` if there is none."""
        read = read_identifiers if name in self.identifier_names else read_column
        return read(self.get_array(name, error_type), name)

    def align_values(self, values: Any, name: str) -> ColumnArray:
        """Return one of `values` for each row: a Series by label, a scalar repeated, and anything else by position."""
        if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        array = as_array([values] * len(self) if pd.api.types.is_scalar(values) else values, name)
        if isinstance(values, pd.Series) and not values.index.equals(self.labels):
            index = values.index
            if not (index.is_unique and self.labels.is_unique and self.labels.isin(index).all()):
                raise DataError(
                    f"{name!r} is a Series whose labels do not match the rows of the data one to one. "
                    "Give it the same index, or pass its .to_numpy() to pair them by position."
                )
            return array[index.get_indexer(self.labels)]
        if len(array) != len(self):
            raise DataError(f"{name!r} has {len(array):,} values, but the data has {len(self):,} rows.")
        return array

    def resolve_option(self, option: ColumnLike, option_name: str) -> tuple[ColumnArray, str]:
        """Return the values of the option `option_name`, given as a column name or values, and its name in messages."""
        if not isinstance(option, str):
            return self.align_values(option, option_name), option_name
        if option not in self.names:
            advice = _describe_expression(option, option_name, self.names) or self._describe_absent_column(option)
            raise DataError(f"{option_name}={option!r} names no column. {advice}")
        return self.get_array(option), option

    def _describe_absent_column(self, name: str) -> str:
        problem = f"The data has no column {name!r}."
        for header in self.names:
            separator = re.search(r"[;,\t|]", header)
            if separator and name in [part.strip(" \"'") for part in header.split(separator[0])]:
                return (
                    f"{problem} Its column {header!r} looks like a whole header read as one column: "
                    f"read the file again with the separator {separator[0]!r}."
                )
        listing = f" Its columns are {format_quoted(self.names)}." if self.names else ""
        # A column on another scale is not a spelling correction, as with 'years' for 'log_years'.
        candidates = [other for other in self.names if bool(_LOG_PREFIX.match(other)) == bool(_LOG_PREFIX.match(name))]
        return problem + (suggest_names(name, candidates) or listing)


def _describe_expression(text: str, option_name: str, names: Collection[str]) -> str:
    """Return advice if `text`, given for `option_name`, is an expression instead of a column name, and otherwise ''."""
    try:
        node = parse_formula(text)
    except FormulaError:
        return ""
    if node.kind != "call" and not (node.args and any(name in names for name in node.find_column_names())):
        return ""
    advice = f"{option_name}= does not evaluate expressions: pass the values, or add them to the data as a column."
    if option_name != "offset":
        return advice
    is_log = node.kind == "call" and node.value.rpartition(".")[2] == "log" and len(node.args) == 1
    exposure = f", or pass exposure={node.args[0].value!r}" if is_log and node.args[0].kind == "name" else ""
    return f"offset= does not evaluate expressions: write offset({text}) in the formula{exposure}."


def _infer_row_labels(columns: Mapping[str, ArrayLike]) -> pd.Index:
    for values in columns.values():
        if isinstance(values, pd.Series):
            return values.index
    lengths = (
        len(values) for values in columns.values() if pd.api.types.is_list_like(values) and isinstance(values, Sized)
    )
    return pd.RangeIndex(next(lengths, int(bool(columns))))


def raise_for_rows(is_invalid: np.ndarray, labels: pd.Index, problem: str, advice: str) -> None:
    """Raise DataError with `problem`, the `labels` of the first invalid rows and `advice`, if any row `is_invalid`."""
    if is_invalid.any():
        rows = labels[is_invalid]
        listing = format_list([*rows[:5], *range(5, len(rows))])
        location = f"row {listing}" if len(rows) == 1 else f"{len(rows):,} rows ({listing})"
        raise DataError(f"{problem} in {location}. {advice}")


def raise_for_infinite(is_infinite: np.ndarray, labels: pd.Index, name: str) -> None:
    """Raise DataError if any row of the column `name` `is_infinite`."""
    raise_for_rows(is_infinite, labels, f"{name!r} is infinite", "Correct the values, or set them to NaN to drop them.")


def read_pair(y: ColumnLike, by: ColumnLike | None) -> tuple[np.ndarray, ColumnArray]:
    """Return `y` as numbers and `by` as numbers or categories, without the rows in which either is missing."""
    table = Table({"y": y, "by": 0 if by is None else by})
    values, groups = as_numbers(table.read_column("y")), table.read_column("by")
    raise_for_infinite(np.isinf(values), table.labels, "y")
    is_complete = ~(find_missing(values) | find_missing(groups))
    if not isinstance(groups, Factor):
        raise_for_infinite(np.isinf(groups), table.labels, "by")
        return values[is_complete], groups[is_complete]
    check_categorical_intent(groups, suggest_factor=False)
    groups = groups[is_complete].drop_unused_levels()
    return values[is_complete], pd.Categorical.from_codes(groups.codes, groups.levels)
