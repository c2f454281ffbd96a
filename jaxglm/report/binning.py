"""Quantile bins for trend lines and binned variances."""

import numpy as np

_TIE_TOLERANCE = 1e-9  # relative


def assign_quantile_bins(x: np.ndarray, bin_count: int, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the index of each value's bin, among at most `bin_count` bins of about equal total weight.

    Values of `x` that differ only by rounding get the same bin, so the bins do not depend on the order of the rows.
    """
    order = np.argsort(x)
    sorted_x, sorted_weights = x[order], np.ones(len(x)) if weights is None else weights[order]
    magnitude = np.abs(sorted_x)
    is_tie_start = np.diff(sorted_x, prepend=-np.inf) > _TIE_TOLERANCE * (magnitude + np.median(magnitude))
    weight_below = np.maximum.accumulate(np.where(is_tie_start, np.cumsum(sorted_weights) - sorted_weights, 0))
    bins = np.empty(len(x), int)
    bins[order] = np.unique(weight_below * bin_count // sorted_weights.sum(), return_inverse=True)[1]
    return bins


def average_by_bin(values: np.ndarray, bins: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the weighted mean of `values` in each bin."""
    return np.bincount(bins, values if weights is None else weights * values) / np.bincount(bins, weights)
