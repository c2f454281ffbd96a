"""The functions of a formula that create factors, select their contrasts, or convert them to numbers."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from jaxglm.design.call import Call, Contrast, Value, is_na
from jaxglm.design.columns import Factor, as_numbers, format_level, format_quoted, parse_number
from jaxglm.design.limits import MAX_COLUMNS, MAX_VECTOR_LENGTH
from jaxglm.errors import DataError

_CONTRASTS = ("treatment", "sum", "poly", "sas")  # R's and patsy's names, in lower case and without "contr."


def convert_to_factor(call: Call, x: Value) -> Factor:
    """Evaluate R's as.factor(), which keeps the unused levels of a declared factor."""
    factor = call.to_factor(x)
    if factor.kind in ("factor", "ordered"):
        return factor
    return replace(factor if call.is_new_data else factor.drop_unused_levels(), kind="factor")


def build_factor(
    call: Call,
    x: Value,
    levels: Value | None = None,
    labels: Value | None = None,
    exclude: Value = np.nan,
    ordered: Value | None = None,
) -> Factor:
    """Evaluate R's factor()."""
    if not is_na(exclude):
        call.raise_error("its fourth argument, exclude, can only be NA; for an ordered factor write ordered = TRUE")
    factor = call.to_factor(x)
    is_ordered = factor.kind == "ordered" if ordered is None else call.to_bool(ordered, "ordered")
    if levels is not None:
        declared = call.to_labels(tuple(level for level in call.to_constants(levels) if not is_na(level)))
        factor = factor.recode(tuple(dict.fromkeys(declared)))
    elif not call.is_new_data:
        factor = factor.drop_unused_levels()
    # The kind is set first, since `match_fitted_levels` would sort text levels and so permute the labels.
    factor = replace(factor, kind="ordered" if is_ordered else "factor", contrast=None)
    return factor if labels is None else _apply_labels(call, call.match_fitted_levels(factor), labels)


def _apply_labels(call: Call, factor: Factor, labels: Value) -> Factor:
    if any(map(is_na, call.to_constants(labels))):
        call.raise_error("labels cannot contain NA; to drop rows write ifelse(test, NA, x)")
    if len(names := call.to_labels(labels)) != len(factor.levels):
        call.raise_error(f"it has {len(names)} labels for {len(factor.levels)} levels")
    return factor.relabel(names)


def find_level(call: Call, factor: Factor, level: Value) -> int:
    """Return the index in `factor` of `level`, which is a label or a 1-based position."""
    if not isinstance(level, str):
        return call.to_integer(level, "a level given by its position", 1, len(factor.levels)) - 1
    if (label := format_level(level)) not in factor.levels:
        call.raise_error(f"{level!r} is not among the levels {format_quoted(factor.levels)}")
    return factor.levels.index(label)


def _move_level(call: Call, factor: Factor, level: Value, *, to_end: bool = False) -> Factor:
    if call.is_new_data:  # the fit's levels are applied later, and the new rows need not have this one
        return factor
    others = list(factor.levels)
    moved = others.pop(find_level(call, factor, level))
    if moved not in factor.find_used_levels():  # R would silently use another level
        call.raise_error(f"the level {moved!r} has no rows", DataError)
    return factor.recode((*others, moved) if to_end else (moved, *others))


def set_reference_level(call: Call, x: Value, ref: Value) -> Factor:
    """Evaluate R's relevel(), which makes `ref` the first level."""
    return replace(_move_level(call, convert_to_factor(call, x), ref), kind="factor", contrast=None)


def select_contrast(name: str, call: Call, level: Value | None) -> Contrast:
    """Evaluate patsy's Treatment(reference) or Sum(omit), in which a number is a label."""
    if level is None:
        return Contrast(name)
    if len(labels := call.to_labels(level)) != 1:
        call.raise_error("it takes a single level")
    return Contrast(name, labels[0])


def select_r_contrast(name: str, call: Call, n: Value, base: Value | None = None) -> Contrast:
    """Evaluate R's contr.treatment(n, base) or contr.sum(n), in which `base` is a position."""
    position = None if base is None else float(call.to_integer(base, "base", 1, MAX_COLUMNS))
    return Contrast(name, position, call.to_integer(n, "n", 2, MAX_COLUMNS))


def _read_contrast(call: Call, value: Value) -> Contrast:
    if isinstance(value, Contrast):
        return value
    if not isinstance(value, str) or (name := value.lower().removeprefix("contr.")) not in _CONTRASTS:
        call.raise_error(
            "the available contrasts are contr.treatment, contr.sum, contr.poly and contr.SAS; "
            "to select the reference level write C(g, Treatment('b'))"
        )
    return Contrast(name)


def set_contrast(
    call: Call,
    x: Value,
    contrast: Value | None = None,
    levels: Value | None = None,
    *,
    contr: Value | None = None,
    base: Value | None = None,
) -> Factor:
    """Evaluate R's and patsy's C(). R names the second argument `contr`."""
    if contrast is not None and contr is not None:
        call.raise_error("give either contr or contrast")
    if isinstance(levels, float):
        call.raise_error("its third argument is a vector of levels; R's how.many is not supported")
    factor = convert_to_factor(call, x) if levels is None else build_factor(call, x, levels)
    requested = contr if contrast is None else contrast
    if requested is None and base is None:
        return factor
    factor = build_factor(call, factor)  # positions and counts refer to the levels in use
    coding = _read_contrast(call, "treatment" if requested is None else requested)
    if base is not None:
        if coding != Contrast("treatment"):
            call.raise_error("base applies only to contr.treatment")
        coding = Contrast("treatment", float(call.to_integer(base, "base", 1, MAX_COLUMNS)))
    if not call.is_new_data and coding.level_count not in (None, len(factor.levels)):
        call.raise_error(f"the contrast is for {coding.level_count} levels, and the factor has {len(factor.levels)}")
    level = float(len(factor.levels)) if coding.name == "sas" else coding.level
    if level is not None:
        factor = _move_level(call, factor, level, to_end=coding.name == "sum")
    return replace(
        factor, kind="ordered" if coding.name == "poly" else "factor", contrast="sum" if coding.name == "sum" else None
    )


def _cross_factors(call: Call, first: Factor, second: Factor, separator: str, drop: bool, lex_order: bool) -> Factor:
    major, minor = (first, second) if lex_order else (second, first)
    is_complete = (first.codes >= 0) & (second.codes >= 0)
    combinations = np.where(is_complete, major.codes.astype(np.int64) * len(minor.levels) + minor.codes, -1)
    used_combinations = np.unique(combinations[is_complete], sorted=True)
    level_count = len(major.levels) * len(minor.levels)
    if not drop and level_count > MAX_COLUMNS:
        call.raise_error(
            f"it has {level_count:,} levels, and the limit is {MAX_COLUMNS:,}; write drop = TRUE", DataError
        )
    level_combinations = used_combinations if drop else np.arange(level_count)
    indices = (divmod(combination, len(minor.levels)) for combination in level_combinations.tolist())
    pairs = ((major.levels[i], minor.levels[j]) for i, j in indices)
    labels = [separator.join(pair if lex_order else pair[::-1]) for pair in pairs]
    used_labels = pd.Index([labels[index] for index in level_combinations.searchsorted(used_combinations)])
    if used_labels.has_duplicates:  # R merges them
        duplicate = used_labels[used_labels.duplicated()][0]
        call.raise_error(
            f"two combinations have the label {duplicate!r}; set another sep, such as sep = '_'", DataError
        )
    codes = np.where(is_complete, level_combinations.searchsorted(combinations), -1)
    return Factor(call.node.text, codes, (), "factor").relabel(labels)


def build_interaction(
    call: Call, first: Value, /, *others: Value, drop: Value = False, sep: Value = ".", lex_order: Value = False
) -> Factor:
    """Evaluate R's interaction(): a level for each combination. `first` varies fastest, unless `lex_order`."""
    if not isinstance(sep, str):
        call.raise_error("sep must be text")
    if not all(isinstance(x, np.ndarray | Factor) for x in (first, *others)):
        call.raise_error("its unnamed arguments must be columns; name drop, sep and lex.order")
    should_drop_unused = call.to_bool(drop, "drop") or call.is_new_data
    *leading, result = (convert_to_factor(call, x) for x in (first, *others))
    for factor in reversed(leading):
        result = _cross_factors(call, factor, result, sep, should_drop_unused, call.to_bool(lex_order, "lex.order"))
    return replace(
        result.drop_unused_levels() if drop and not call.is_new_data else result, kind="factor", contrast=None
    )


def cut_into_intervals(
    call: Call,
    x: Value,
    breaks: Value,
    labels: Value | None = None,
    include_lowest: Value = False,
    right: Value = True,
    dig_lab: Value = 3.0,
    ordered_result: Value = False,
) -> Factor | np.ndarray:
    """Evaluate R's cut(). A scalar `breaks` is a number of intervals of equal length."""

    def compute_equal_breaks() -> np.ndarray:
        values, interval_count = call.to_sample(x).values, call.to_integer(breaks, "breaks", 2, MAX_VECTOR_LENGTH)
        edges = np.linspace(values.min(), values.max(), interval_count + 1)
        edges[[0, -1]] += np.ptp(values) / np.array([-1000, 1000])
        return edges

    edges = np.sort(call.to_vector(breaks)) if isinstance(breaks, tuple) else call.memoize_state(compute_equal_breaks)
    if len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
        call.raise_error("breaks must have two or more values, all distinct")
    for digits in range(call.to_integer(dig_lab, "dig.lab", 1, 17), 18):
        edge_labels = [f"{edge + 0.0:.{digits}g}".replace("inf", "Inf") for edge in edges]
        if len(set(edge_labels)) == len(edge_labels):
            break
    if edges[0] == -np.inf:
        edge_labels[-1] = edge_labels[-1].replace("Inf", " Inf")  # R pads it to the width of -Inf
    values, is_right_closed = call.to_numbers(x), call.to_bool(right, "right")
    codes = edges.searchsorted(values, "left" if is_right_closed else "right") - 1
    template = "({},{}]" if is_right_closed else "[{},{})"
    names = [template.format(*pair) for pair in pairwise(edge_labels)]
    if call.to_bool(include_lowest, "include.lowest"):
        end = 0 if is_right_closed else len(names) - 1
        codes[values == edges[0 if is_right_closed else -1]] = end
        names[end] = f"[{names[end][1:-1]}]"
    codes[codes == len(names)] = -1
    is_ordered = call.to_bool(ordered_result, "ordered_result")
    factor = Factor(call.node.text, codes, tuple(names), "ordered" if is_ordered else "factor")
    if labels is False:
        return get_level_numbers(factor)
    return factor if labels is None else _apply_labels(call, factor, labels)


def get_level_numbers(factor: Factor) -> np.ndarray:
    """Return the 1-based position of each row's level, with NaN for a missing value."""
    return factor.map_levels(np.arange(len(factor.levels)) + 1)


def _parse_days(call: Call, factor: Factor) -> np.ndarray:
    """Convert dates and timestamps to days since 1970-01-01 UTC, and durations and times of day to days."""
    levels = pd.Index(factor.levels, dtype=object)
    try:
        elapsed = pd.to_datetime(levels, format="ISO8601", utc=True) - pd.Timestamp(0, unit="s", tz="UTC")
    except ValueError:
        elapsed = pd.to_timedelta(levels, errors="coerce")
        if elapsed.hasnans or np.isfinite([*map(parse_number, levels)]).any():  # pandas reads "5" as nanoseconds
            problem = f"{factor.name!r} must hold ISO 8601 dates or durations, but holds {format_quoted(factor.levels)}"
            call.raise_error(problem, DataError)
    return factor.map_levels(elapsed.to_numpy() / np.timedelta64(1, "D"))


def convert_to_numbers(call: Call, x: Value) -> np.ndarray:
    """Evaluate R's as.numeric(). The type of `x` in the fit selects the conversion, since new data may be text."""
    column = call.to_column(x)
    if not call.is_new_data and isinstance(column, Factor):
        if column.kind in ("factor", "ordered"):
            call.match_fitted_levels(column)
        elif column.kind == "date":
            call.memoize_state(lambda: "date")
    state = call.transform_state.get(call.node.text)
    if isinstance(state, tuple):
        return get_level_numbers(call.match_fitted_levels(call.to_factor(column)))
    if not isinstance(column, Factor) or column.kind == "logical":
        return as_numbers(column)
    if state == "date":
        return _parse_days(call, column)
    return column.map_levels([parse_number(level) for level in column.levels])
