"""Average marginal effects and effect curves, with delta-method standard errors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from jaxglm import tuning
from jaxglm.design import CounterfactualRows
from jaxglm.design.columns import Column, as_numbers
from jaxglm.design.counterfactual import Levels, Predictor
from jaxglm.errors import DataWarning, check_level, emit_warning, format_list
from jaxglm.inference.averages import WeightedRows, WeightedSums
from jaxglm.inference.covariance import Covariance, compute_critical_value, compute_two_sided_p_value
from jaxglm.inference.prediction_rows import compute_link_limits, warn_nonestimable
from jaxglm.model import Estimate

_MAX_CURVE_ELEMENTS, _MIN_CURVE_ROWS = 200_000, 5000  # a curve averages over a sample of a larger design
_MIN_GRID_POINTS, _MAX_GRID_POINTS, _GRID_POINTS_PER_COLUMN = 32, 20_000, 2
_MAX_DISTINCT_GRID_VALUES = 256  # up to this count, every observed value is a grid point
_MAX_REFINEMENTS = 15  # locates a discontinuity to 1e-5 of the predictor's range
_CURVE_TOLERANCE = 1e-3  # of linear interpolation, relative to the range of the curve
_SPLIT_FRACTION = 2**0.5 - 1  # irrational, so that the grid does not alias a periodic term


def compute_marginal_effects(covariance: Covariance, names: str | Sequence[str] | None, level: float) -> pd.DataFrame:
    """Return the effects of the predictors `names` on the mean response, averaged over the fitted rows."""
    estimate, model = covariance.estimate, covariance.estimate.model
    critical_value = compute_critical_value(level, covariance.df)
    row_indices = np.flatnonzero(model.observation_counts)
    all_rows = CounterfactualRows.from_observations(model.observations)
    predictors = dict(_select_predictors(all_rows, names))
    if not predictors:
        raise ValueError("Marginal effects need a predictor, but none is selected. Use predict() for the mean.")
    levels = {name: all_rows.find_levels(predictor, row_indices) for name, predictor in predictors.items()}

    totals: dict[str, WeightedSums] = {}
    element_count = len(row_indices) * all_rows.design.shape[1]
    block_count = min(element_count // tuning.AVERAGE_BLOCK_ELEMENTS + 1, len(row_indices))
    for block_indices in np.array_split(row_indices, block_count):
        rows = WeightedRows.from_indices(estimate, all_rows, block_indices, model.nobs)
        for name, predictor in predictors.items():
            with np.errstate(invalid="ignore"):  # infinite limits can cancel
                sums = _sum_effects(rows, predictor, levels[name])
                if (total := totals.get(name)) is not None:
                    sums = WeightedSums(total.table + sums.table, total.reasons | sums.reasons)
                totals[name] = sums
    _warn_nonfinite(estimate, totals)

    keys = [(name, contrast) for name in predictors for contrast in _get_contrast_labels(levels[name])]
    # `from_tuples` would take half as long as a small fit.
    labels, codes = zip(*(np.unique(column, return_inverse=True) for column in np.array(keys, object).T), strict=True)
    index = pd.MultiIndex(labels, codes, names=["predictor", "contrast"], verify_integrity=False)
    value, se = _apply_delta_method(covariance, np.concatenate([total.table for total in totals.values()]))
    tests = {"statistic": (statistic := value / se), "p_value": compute_two_sided_p_value(statistic, covariance.df)}
    limits = {"lower": value - critical_value * se, "upper": value + critical_value * se}
    return pd.DataFrame({"estimate": value, "se": se, **tests, **limits}, index)


def _select_predictors(
    all_rows: CounterfactualRows, names: str | Sequence[str] | None
) -> Iterator[tuple[str, Predictor]]:
    """Yield the label and predictor for `names`. If a name matches several factors, each keeps its term label."""
    for name in all_rows.predictor_names if names is None else [names] if isinstance(names, str) else names:
        predictors = all_rows.find_predictors(name)
        yield from ((name if len(predictors) == 1 else predictor.name, predictor) for predictor in predictors)


def _sum_effects(rows: WeightedRows, predictor: Predictor, levels: Levels | None) -> WeightedSums:
    """Sum the slope in `predictor` if `levels` is None, and otherwise the contrast of each level with the first."""
    if levels is None:
        return rows.sum_slopes(predictor)
    table, reasons = rows.sum_means(predictor, levels.values)
    return WeightedSums(table[1:] - table[0], reasons)


def _get_contrast_labels(levels: Levels | None) -> list[str]:
    return ["slope"] if levels is None else [f"{label} - {levels.labels[0]}" for label in levels.labels[1:]]


def compute_effect_curve(covariance: Covariance, name: str, level: float) -> pd.DataFrame:
    """Return the average prediction and its confidence limits with predictor `name` set to each point of a grid."""
    check_level(level)
    estimate = covariance.estimate
    observation_counts = estimate.model.observation_counts
    row_indices = np.flatnonzero(observation_counts)
    all_rows = CounterfactualRows.from_observations(estimate.model.observations)
    predictor, *other_predictors = all_rows.find_predictors(name)
    if other_predictors:  # several factors depend on the column, so vary the column itself
        predictor = all_rows.get_predictor(name)
    max_row_count = max(_MAX_CURVE_ELEMENTS // all_rows.design.shape[1], _MIN_CURVE_ROWS)
    sample_indices = row_indices
    if len(row_indices) > max_row_count:  # the fixed seed gives the same sample on every call
        sample_indices = np.random.default_rng(0).choice(row_indices, max_row_count, replace=False)
    rows = WeightedRows.from_indices(estimate, all_rows, sample_indices, observation_counts[sample_indices].sum())
    reasons: set[str] = set()

    def evaluate_curve(values: Column) -> np.ndarray:
        sums = rows.sum_means(predictor, values)
        reasons.update(sums.reasons)
        mean, se = _apply_delta_method(covariance, sums.table)
        limits = compute_link_limits(estimate.family, mean, compute_critical_value(level, covariance.df) * se)
        return np.column_stack([mean, se, *limits])

    if (levels := all_rows.find_levels(predictor, row_indices, is_for_curve=True)) is not None:
        index, curve = pd.Index(levels.labels, name=name), evaluate_curve(levels.values)
    else:
        grid = _create_grid(as_numbers(all_rows.columns[name])[row_indices], len(predictor.column_indices))
        grid, curve = _refine_grid(grid, evaluate_curve)
        index = pd.Index(grid, name=f"as.numeric({name})" if name in all_rows.date_names else name)
    _warn_nonfinite(estimate, {name: WeightedSums(curve, reasons)})
    return pd.DataFrame(curve, index, ["estimate", "se", "lower", "upper"])


def _create_grid(values: np.ndarray, column_count: int) -> np.ndarray:
    """Return evenly spaced points, and quantiles of `values`, where a spline of `column_count` columns has knots."""
    values = np.sort(values[np.isfinite(values)])
    unique_values = np.unique(values)
    point_count = min(_MIN_GRID_POINTS + _GRID_POINTS_PER_COLUMN * column_count, _MAX_GRID_POINTS // 8)
    quantiles = values[np.linspace(0, len(values) - 1, point_count).round().astype(int)]
    observed_points = unique_values if len(unique_values) <= max(point_count, _MAX_DISTINCT_GRID_VALUES) else quantiles
    return np.union1d(np.linspace(values[0], values[-1], point_count), observed_points)


def _refine_grid(grid: np.ndarray, evaluate_curve: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Split intervals of `grid` until linear interpolation reproduces the curve, and return the grid and curve."""
    curve = evaluate_curve(grid)
    starts = np.arange(len(grid) - 1)  # indices of the intervals to split
    for _ in range(_MAX_REFINEMENTS):
        points = grid[starts] + _SPLIT_FRACTION * (grid[starts + 1] - grid[starts])
        is_distinct = (grid[starts] < points) & (points < grid[starts + 1])
        starts, points = starts[is_distinct], points[is_distinct]
        if not len(starts) or len(grid) + len(starts) > _MAX_GRID_POINTS:
            break
        new_rows, left, right = evaluate_curve(points), curve[starts, 0], curve[starts + 1, 0]
        grid, curve = np.insert(grid, starts + 1, points), np.insert(curve, starts + 1, new_rows, axis=0)
        means = curve[np.isfinite(curve[:, 0]), 0]
        tolerance = _CURVE_TOLERANCE * np.ptp(means) + 1e-12 * np.abs(means).max() if len(means) else 0
        with np.errstate(invalid="ignore"):
            is_accurate = np.abs(left + _SPLIT_FRACTION * (right - left) - new_rows[:, 0]) <= tolerance
        is_defined = np.isfinite(left) | np.isfinite(new_rows[:, 0]) | np.isfinite(right)
        shifted_starts = (starts + np.arange(len(starts)))[~is_accurate & is_defined]
        starts = (shifted_starts[:, None] + [0, 1]).ravel()
    return grid, curve


def _apply_delta_method(covariance: Covariance, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the standard error of each row of `table`, a `WeightedSums.table`."""
    value, is_finite = table[:, 0], np.isfinite(table).all(axis=1)
    gradients = np.where(is_finite[:, None], table[:, 1:], 0)
    se = covariance.compute_standard_errors(gradients @ covariance.estimate.basis.transform)
    return value, np.where(se == 0, np.nan, se)  # separation or a step function makes the gradient zero


def _warn_nonfinite(estimate: Estimate, totals: dict[str, WeightedSums]) -> None:
    """Emit a DataWarning, with the cause, for the predictors in `totals` that have a non-finite effect."""
    nonestimable_names = []
    for name, (table, reasons) in totals.items():
        if np.isfinite(table[:, 0]).all():
            continue
        if reasons:
            emit_warning(f"Effects of {name!r} are infinite or NaN: {'; '.join(sorted(reasons))}.", DataWarning)
        else:
            nonestimable_names.append(repr(name))
    if nonestimable_names:
        warn_nonestimable(estimate, f"Effects of {format_list(nonestimable_names)} are infinite or NaN")
