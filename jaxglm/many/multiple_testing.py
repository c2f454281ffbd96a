"""Tables of many tests, with p-values adjusted for the false discovery rate."""

import numpy as np
import pandas as pd

type TestColumns = dict[str, np.ndarray]  # by column name, each with a value for every test


def adjust_benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    """Return the Benjamini-Hochberg adjusted `p_values`. A NaN stays NaN, and does not count as a test."""
    test_count = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:test_count]
    scaled = p_values[order] * test_count / np.arange(1, test_count + 1)
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return adjusted


def build_test_table(columns: TestColumns, keys: pd.Index, has_p_adjusted: bool = True) -> pd.DataFrame:
    """Return a copy of `columns` indexed by `keys`, with `p_adjusted` after `p_value` if `has_p_adjusted`."""
    table = pd.DataFrame(columns, keys.copy(), copy=True)
    if has_p_adjusted:
        table.insert(table.columns.get_loc("p_value") + 1, "p_adjusted", adjust_benjamini_hochberg(columns["p_value"]))
    return table
