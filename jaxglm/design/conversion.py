"""Conversion of a column from any library to a NumPy or pandas array, without loss of values, nulls or time zones."""

import sys
from typing import Any

import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.errors import DataError

type ColumnArray = np.ndarray | pd.api.extensions.ExtensionArray  # one-dimensional


class CodedText(pd.Categorical):
    """Text stored as codes to avoid a Python string per row. Unlike a categorical, it declares no levels."""


def as_array(values: Any, name: str) -> ColumnArray:
    """Convert `values`, from any library, to a one-dimensional array that may share memory with it."""
    if isinstance(values, pd.Series | pd.Index):
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    if isinstance(values, pd.api.extensions.ExtensionArray):
        return _convert_arrow(values.__arrow_array__(), name) if isinstance(values.dtype, pd.ArrowDtype) else values
    if isinstance(values, list | tuple | range):
        return np.fromiter(values, dtype=object, count=len(values))
    library = get_library(values)
    if library == "polars" and hasattr(values, "dtype"):
        return _convert_polars(values, name)
    if library == "pyarrow" and hasattr(values, "type"):
        return _convert_arrow(values, name)
    if isinstance(values, np.ma.MaskedArray):
        return _apply_mask(as_array(values.data, name), np.ma.getmaskarray(values).flatten())
    array = np.asarray(values)
    if not array.dtype.isnative:  # as read from netCDF or FITS; pandas hashes only the native byte order
        array = array.astype(array.dtype.newbyteorder("="))
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{name!r} must be a single column of values, but has shape {array.shape}.")
    return array


def get_library(values: object) -> str:
    """Return the top-level package that defines the type of `values`."""
    return type(values).__module__.partition(".")[0]


def factorize(array: ColumnArray, name: str, sort: bool = False) -> tuple[np.ndarray, ColumnArray]:
    """Return the codes and the distinct values of `array`, or raise DataError if its values are unhashable."""
    try:
        return pd.factorize(array, sort=sort)
    except TypeError as error:
        raise DataError(f"{name!r} must hold one number, text or boolean in each row ({error}).") from None


def _apply_mask(data: np.ndarray, mask: np.ndarray) -> ColumnArray:
    """Return `data` with a null where `mask` is set. Integers stay integers: float64 merges those above 2**53."""
    match data.dtype.kind:
        case "i" | "u":
            return pd.arrays.IntegerArray(data, mask)
        case "f":
            return np.where(mask, np.nan, data)
        case "m" | "M":
            return np.where(mask, np.array("NaT", data.dtype), data)
    return np.where(mask, np.array(None), data.astype(object))


def _convert_polars(series: Any, name: str) -> ColumnArray:
    polars, dtype, array_type = sys.modules["polars"], series.dtype, pd.Categorical
    if dtype == polars.String and len(series) > tuning.MAX_UNCODED_STRINGS:
        series, array_type = series.cast(polars.Enum(series.drop_nulls().unique().sort())), CodedText
    if isinstance(series.dtype, polars.Enum):
        codes = series.to_physical().cast(int).fill_null(-1).to_numpy()
        return array_type.from_codes(codes, series.dtype.categories.to_list())
    if dtype.is_nested() or dtype in (polars.Int128, polars.UInt128):  # NumPy has no equivalent dtype
        return as_array(series.to_list(), name)
    if dtype.is_integer() and series.has_nulls():
        return _apply_mask(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if time_zone := getattr(dtype, "time_zone", None):
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(time_zone).array
    return series.to_numpy()


def _convert_arrow(array: Any, name: str) -> ColumnArray:
    types = sys.modules["pyarrow"].types
    if types.is_dictionary(array.type):
        return _convert_arrow_dictionary(array, name)
    if types.is_integer(array.type) and array.null_count:
        return _apply_mask(np.asarray(array.fill_null(0)), np.asarray(array.is_null()))
    return as_array(array.to_pandas(), name)


def _convert_arrow_dictionary(array: Any, name: str) -> pd.Categorical:
    """Decode a dictionary `array`. Each chunk has a dictionary, which may hold nulls and duplicates, unlike pandas."""
    chunks, is_ordered = getattr(array, "chunks", [array]), array.type.ordered
    entries = sys.modules["pyarrow"].chunked_array([chunk.dictionary for chunk in chunks], array.type.value_type)
    # The order of an unordered dictionary depends on storage, and declares no reference level.
    entry_codes, distinct = factorize(_convert_arrow(entries, name), name, sort=not is_ordered)
    codes, row_start, entry_start = np.empty(len(array), np.intp), 0, 0
    for chunk in chunks:
        code_by_index = np.append(entry_codes[entry_start : entry_start + len(chunk.dictionary)], -1)
        indices = np.asarray(chunk.indices.cast("int64").fill_null(-1))
        codes[row_start : row_start + len(chunk)] = code_by_index[indices]
        row_start, entry_start = row_start + len(chunk), entry_start + len(chunk.dictionary)
    categories = pd.Index(distinct)
    array_type = CodedText if categories.inferred_type == "string" and not is_ordered else pd.Categorical
    return array_type.from_codes(codes, categories, ordered=is_ordered)
