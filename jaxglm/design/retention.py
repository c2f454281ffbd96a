"""The data that a result keeps: isolated from later edits, and reduced in a pickle to what the model uses."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, override

import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.checksums import BorrowedArray
from jaxglm.design.columns import Column, Factor
from jaxglm.design.conversion import ColumnArray, get_library
from jaxglm.design.frames import FrameLike, Table
from jaxglm.errors import DataError

# The polars and Arrow dtypes that can wrap a NumPy buffer without a copy. All others are immutable.
_ZERO_COPY_DTYPE = re.compile(r"u?int(8|16|32|64)|float|double|datetime|timestamp|duration|dictionary", re.IGNORECASE)


class RetainedTable(Table):
    """A table after the fit. It owns the columns that the model uses, and a pickle contains no others.

    The unused columns stay available to `cluster=` and `folds=`, as copies if small and with checksums if large.
    """

    def __init__(self, table: Table, owned_columns: Mapping[str, Column]) -> None:
        """Retain `table`. `owned_columns` are float64 copies that the caller has made, which are not copied again."""
        self.keys, self.names, self.identifier_names = table.keys, table.names, table.identifier_names
        self.labels = table.labels.copy(deep=True)
        self.arrays = {name: _copy_array(array, owned_columns.get(name)) for name, array in table.arrays.items()}
        self._unused_arrays: dict[str, ColumnArray | BorrowedArray] = {}
        self.data = {}
        if len(self.arrays) == len(self.names):
            return
        is_small_frame = isinstance(table.data, pd.DataFrame) and table.data.size <= tuning.MAX_COPIED_ELEMENTS
        self.data = table.data.copy() if is_small_frame else _copy_shallow(table.data)
        for index in self._select_unused_indices(is_small_frame):
            if _is_mutable(self.data[self.keys[index]]):
                with suppress(DataError):  # an invalid column is an error only when it is requested
                    self._retain_unused(self.names[index])

    @override
    def get_array(self, name: str, error_type: type[ValueError] = DataError) -> ColumnArray:
        if name in self.arrays:
            return self.arrays[name]
        if name not in self._unused_arrays:
            return self._retain_unused(name, error_type)
        retained = self._unused_arrays[name]
        if not isinstance(retained, BorrowedArray):
            return retained
        retained.check_unchanged()
        return retained.values

    def _retain_unused(self, name: str, error_type: type[ValueError] = DataError) -> ColumnArray:
        array = self._convert_column(name, error_type)
        is_large_table = len(self) * len(self.names) > tuning.MAX_COPIED_ELEMENTS
        if is_large_table and isinstance(array, np.ndarray) and not array.dtype.hasobject:
            self._unused_arrays[name] = BorrowedArray.create(array := array.view(), f"Column {name!r}")
        else:
            self._unused_arrays[name] = array = array.copy()
        return array

    def _select_unused_indices(self, is_deep_copy: bool) -> list[int]:
        """Return the indices of the unused columns to protect now. Any other is protected from its first use."""
        indices = [index for index, name in enumerate(self.names) if name not in self.arrays]
        if isinstance(self.data, Mapping):
            return indices
        dtypes = list(self.data.schema.types if get_library(self.data) == "pyarrow" else self.data.dtypes)
        if is_deep_copy:  # which still shares Arrow buffers
            indices = [index for index in indices if isinstance(dtypes[index], pd.ArrowDtype)]
        if len(indices) > tuning.MAX_PROTECTED_UNUSED_COLUMNS:
            # Floats are the least likely to label clusters or folds.
            is_float = {dtype: bool(re.match(r"[Ff]loat|double", str(dtype))) for dtype in set(dtypes)}
            indices.sort(key=lambda index: is_float[dtypes[index]])
        return indices[: tuning.MAX_PROTECTED_UNUSED_COLUMNS]

    @override
    def _describe_absent_column(self, name: str) -> str:
        if self.data is not None:
            return super()._describe_absent_column(name)
        return (
            f"The model does not use a column {name!r}, and a pickled or deep-copied result keeps only the columns "
            f"that it uses. Pass the values instead of the name, as in data[{name!r}]."
        )

    def redact_unobserved_levels(self, exempt_labels: set[str]) -> dict[str, Column]:
        """Return the used columns that declare a level without rows, with a placeholder for each such label."""
        columns: dict[str, Column] = {}
        for name, array in self.arrays.items():
            if type(array) is pd.Categorical and isinstance(factor := self.read_column(name), Factor):
                retained = exempt_labels.union(factor.find_used_levels())
                if not retained.issuperset(factor.levels):
                    ranked = enumerate(factor.levels, 1)
                    labels = [level if level in retained else f"<unobserved {rank}>" for rank, level in ranked]
                    columns[name] = factor.relabel(labels)
        return columns

    def __getstate__(self) -> dict[str, object]:
        names = [name for name in self.names if name in self.arrays]
        arrays = {
            name: array.remove_unused_categories() if isinstance(array, pd.Categorical) else array
            for name, array in self.arrays.items()
        }
        reduced = {"keys": names, "names": names, "arrays": arrays, "labels": compact_index(self.labels)}
        return vars(self) | reduced | {"data": None, "_unused_arrays": {}}


def compact_index(index: pd.Index) -> pd.Index:
    """Return `index` without the unused levels and categories that a subset inherits from a larger frame."""
    if isinstance(index, pd.MultiIndex):
        index = index.remove_unused_levels()
        return index.set_levels([compact_index(level) for level in index.levels])
    if isinstance(index.dtype, pd.ArrowDtype) and hasattr(index.dtype.pyarrow_dtype, "index_type"):
        return index.astype(pd.ArrowDtype(index.dtype.pyarrow_dtype.value_type))  # decodes an Arrow dictionary
    return index.remove_unused_categories() if isinstance(index, pd.CategoricalIndex) else index


def _copy_array(array: ColumnArray, owned: Column | None) -> ColumnArray:
    is_equivalent = isinstance(owned, np.ndarray) and isinstance(array, np.ndarray) and array.dtype == float
    return owned if is_equivalent else array.copy()


def _copy_shallow(data: Any) -> FrameLike:
    """Copy `data` so that assignments through pandas, polars or a dict do not affect it. Buffers stay shared."""
    if isinstance(data, pd.DataFrame):
        return data.copy(deep=False)  # pandas copies on write
    if isinstance(data, Mapping):
        return {key: values if isinstance(values, np.ndarray) else copy.copy(values) for key, values in data.items()}
    return data.clone() if hasattr(data, "clone") else data


def _is_mutable(column: object) -> bool:
    """Return whether the caller may hold a writable reference to the memory of `column`."""
    library = get_library(column)
    dtype = getattr(column, "type" if library == "pyarrow" else "dtype", None)
    if library in ("polars", "pyarrow") or isinstance(dtype, pd.ArrowDtype):
        return bool(_ZERO_COPY_DTYPE.match(str(dtype)))
    return dtype is not None and getattr(dtype, "storage", None) != "pyarrow"
