"""Performance measures of a method over simulated samples, each with its Monte Carlo standard error (MCSE)."""

from typing import Literal, NamedTuple, get_args

import numpy as np

from jaxglm.simulation.methods import IntervalEstimates

type MeasureName = Literal["bias", "rmse", "mean_se", "sd", "se_ratio", "coverage", "size", "power"]
MEASURE_NAMES: tuple[MeasureName, ...] = get_args(MeasureName.__value__)


class _Measure(NamedTuple):
    value: float = np.nan
    mcse: float = np.nan


def _estimate_mean(values: np.ndarray) -> _Measure:
    return _Measure(values.mean(), values.std(ddof=1) / np.sqrt(len(values))) if len(values) >= 2 else _Measure()


def _estimate_root_mean(values: np.ndarray) -> _Measure:
    """Return the square root of the mean of `values`, with its MCSE by the delta method."""
    mean, mcse = _estimate_mean(values)
    return _Measure(np.sqrt(mean), mcse / (2 * np.sqrt(mean) or np.nan))


def _build_columns(measures: dict[MeasureName, _Measure], is_failed: np.ndarray) -> dict[str, float]:
    """Return the measure columns of one row of a study's table, with NaN for those absent from `measures`."""
    columns: dict[str, float] = {}
    for name in MEASURE_NAMES:
        columns[name], columns[f"{name}_mcse"] = measures.get(name, _Measure())
    return columns | {"failed": int(is_failed.sum())}


def summarize_intervals(intervals: IntervalEstimates, term_index: int, truth: float) -> dict[str, float]:
    """Return the measures of one term. `size` is the fraction of `intervals` that exclude `truth`; `power`, zero."""
    is_failed = np.any([np.isnan(array[:, term_index]) for array in intervals], axis=0)
    estimate, se, lower, upper = (array[~is_failed, term_index] for array in intervals)
    if (sample_count := len(estimate)) < 2:
        return _build_columns({}, is_failed)
    squared_deviations = (estimate - estimate.mean()) ** 2 * sample_count / (sample_count - 1)
    variance, is_covered = squared_deviations.mean(), (lower <= truth) & (truth <= upper)
    se_ratio = se.mean() / (np.sqrt(variance) or np.nan)
    log_ratio_influence = se / se.mean() - squared_deviations / (2 * variance or np.nan)
    measures: dict[MeasureName, _Measure] = {
        "bias": _estimate_mean(estimate - truth),
        "rmse": _estimate_root_mean((estimate - truth) ** 2),
        "mean_se": _estimate_mean(se),
        "sd": _estimate_root_mean(squared_deviations),
        "se_ratio": _Measure(se_ratio, se_ratio * _estimate_mean(log_ratio_influence).mcse),
        "coverage": _estimate_mean(is_covered),
        "size": _estimate_mean(~is_covered),
        "power": _estimate_mean((lower > 0) | (upper < 0)),
    }
    return _build_columns(measures, is_failed)


def summarize_p_values(p_values: np.ndarray, level: float, is_null_true: bool) -> dict[str, float]:
    """Return the measures of a test. `power` is its rejection rate, and so is `size` if `is_null_true`."""
    is_failed = np.isnan(p_values)
    rejection_rate = _estimate_mean(p_values[~is_failed] < 1 - level)
    return _build_columns({"power": rejection_rate, "size": rejection_rate if is_null_true else _Measure()}, is_failed)
