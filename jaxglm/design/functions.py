"""The functions and operators that a formula may use, with R's semantics.

Each takes a `Call` first. Its other parameters have R's argument names, by which `match_arguments` binds them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from jaxglm.design import bases, factors, summaries
from jaxglm.design.call import Call, Value, is_na, pack_constants
from jaxglm.design.columns import Column, Factor, build_logical, find_missing
from jaxglm.design.constants import build_sequence, concatenate
from jaxglm.design.limits import MAX_VECTOR_LENGTH
from jaxglm.errors import DataError


def _create_elementwise(function: Callable[..., np.ndarray], arity: Sequence[int] = (1,)) -> Callable[..., Value]:
    """Wrap the NumPy `function` to accept scalars, constant vectors and columns, in any count among `arity`."""

    def evaluate_call(call: Call, *args: Value) -> Value:
        if len(args) not in arity:
            call.raise_error(f"it cannot take {len(args)} arguments")
        if all(isinstance(arg, float) for arg in args):
            return float(function(*map(np.float64, args)))  # type: ignore[arg-type]
        if not any(isinstance(arg, np.ndarray | Factor) for arg in args):
            vectors = [call.to_vector(arg) for arg in args]
            if len({len(vector) for vector in vectors} - {1}) > 1:
                call.raise_error("its constant vectors differ in length")
            return pack_constants(function(*vectors).tolist())
        return function(*(arg if isinstance(arg, float) else call.to_numbers(arg) for arg in args))

    return evaluate_call


def _create_unary(function: Callable[..., np.ndarray]) -> Callable[..., Value]:
    evaluate_call = _create_elementwise(function)
    return lambda call, x: evaluate_call(call, x)  # names the argument, as R does


def _compute_power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), np.nan, x**y)  # NaN^0 is 1, which would hide a missing value


def _compute_logarithm(x: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return the logarithm of `x`. Bases 10 and 2 use dedicated functions, as in R, so log(1000, 10) is exactly 3."""
    result = np.log(x) / np.log(base)
    for exact_base, logarithm in ((10, np.log10), (2, np.log2)):
        if np.any(is_exact_base := base == exact_base):
            result = np.where(is_exact_base, logarithm(x), result)
    return result


def _evaluate_log(call: Call, x: Value, base: Value = np.e) -> Value:
    return _create_elementwise(_compute_logarithm, [2])(call, x, base)


def _round_to_digits(x: np.ndarray, digits: int) -> np.ndarray:
    """Round `x` as R 4 does: to the nearer of the two candidates in float64, and to the even one in a tie."""
    if digits == 0:
        return np.rint(x)
    magnitude, multiplier = np.abs(x), float(f"1e{digits}")
    scaled = magnitude * multiplier
    lower, upper = np.floor(scaled) / multiplier, np.ceil(scaled) / multiplier
    below, above = magnitude - lower, upper - magnitude
    is_rounded_down = (below < above) | ((below == above) & (np.floor(scaled) % 2 == 0))
    exceeds_precision = digits + (np.frexp(x)[1] - 0.5) * np.log10(2) > np.finfo(float).precision
    return np.where(exceeds_precision, x, np.copysign(np.where(is_rounded_down, lower, upper), x))


def _evaluate_round(call: Call, x: Value, digits: Value = 0.0) -> Value:
    return _create_elementwise(partial(_round_to_digits, digits=call.to_integer(digits, "digits", -22, 22)))(call, x)


def _create_parallel_extremum(propagating: np.ufunc, skipping: np.ufunc) -> Callable[..., Value]:
    def evaluate_call(call: Call, *args: Value, na_rm: Value = False) -> Value:
        select = skipping if call.to_bool(na_rm, "na.rm") else propagating
        return _create_elementwise(lambda *values: reduce(select, values), range(1, MAX_VECTOR_LENGTH))(call, *args)

    return evaluate_call


def _is_categorical(value: Value) -> bool:
    return isinstance(value, str) or (isinstance(value, Factor) and value.kind != "logical")


def _evaluate_comparison(comparison: Callable[..., np.ndarray], call: Call, left: Value, right: Value) -> Factor:
    if comparison in (np.equal, np.not_equal) and (_is_categorical(left) or _is_categorical(right)):
        x, y = map(factors.get_level_numbers, _unify_levels(call, left, right))
    elif _is_ordinal_comparison(call, left, right):
        x, y = _rank_operands(call, left, right)
    elif _is_ordinal_comparison(call, right, left):
        y, x = _rank_operands(call, right, left)
    else:
        x, y = call.to_numbers(left), call.to_numbers(right)
        if comparison in (np.equal, np.not_equal):
            _check_exact_matches(call, x[x == y])
    return build_logical(call.node.text, comparison(x, y), np.isnan(x) | np.isnan(y))


def _check_exact_matches(call: Call, matches: np.ndarray) -> None:
    """Raise DataError if `matches` are so large that different 64-bit identifiers are equal in float64."""
    if ((np.abs(matches) >= 2.0**53) & (np.abs(matches) <= 2.0**64)).any():
        advice = "for an identifier, compare its level as text, as in factor(id) == '9007199254740993'"
        call.raise_error(f"integers of 2^53 or more are not exact in float64; {advice}", DataError)


def _is_ordinal_comparison(call: Call, column: Value, constant: Value) -> bool:
    """Return whether `column` was an ordered factor in the fit, and `constant` can be one of its levels."""
    was_ordered = (
        call.node.text in call.transform_state if call.is_new_data else getattr(column, "kind", "") == "ordered"
    )
    return was_ordered and isinstance(constant, str | float)


def _rank_operands(call: Call, column: Value, constant: Value) -> tuple[np.ndarray, np.ndarray]:
    factor = call.match_fitted_levels(call.to_factor(column))
    return factors.get_level_numbers(factor), np.array(factors.find_level(call, factor, *call.to_labels(constant)) + 1)


def _unify_levels(call: Call, *values: Value) -> list[Factor]:
    operands = [call.to_factor(value) for value in values]
    levels = tuple(dict.fromkeys([*factor.levels for factor in operands]))
    return [factor.recode(levels) for factor in operands]


def _evaluate_logical_operator(absorbing_value: bool, call: Call, left: Value, right: Value) -> Factor:
    """Evaluate `|` (`absorbing_value` True) or `&` (False). That value overrides a missing other operand."""
    x, y = np.abs(np.sign(call.to_numbers(left))), np.abs(np.sign(call.to_numbers(right)))
    is_absorbed = (x == absorbing_value) | (y == absorbing_value)
    return build_logical(call.node.text, is_absorbed == absorbing_value, ~is_absorbed & np.isnan(x + y))


def _evaluate_in(call: Call, x: Value, table: Value) -> Factor:
    """Evaluate R's %in%, which compares text if either operand is text or a factor, and otherwise numbers."""
    column, constants = call.to_column(x), call.to_constants(table)
    candidates = tuple(constant for constant in constants if not is_na(constant))
    if _is_categorical(column) or any(map(_is_categorical, candidates)):
        factor, labels = call.to_factor(column), set(call.to_labels(candidates))
        is_member = factor.map_levels([level in labels for level in factor.levels]) == 1
    else:
        values = call.to_numbers(column)
        is_member = np.isin(values, call.to_vector(candidates))
        _check_exact_matches(call, values[is_member])
    if len(candidates) < len(constants):  # NA matches a missing value
        return build_logical(call.node.text, is_member | find_missing(column))
    return build_logical(call.node.text, is_member, find_missing(column))


def _evaluate_ifelse(call: Call, test: Value, yes: Value, no: Value) -> Column:
    condition = call.to_numbers(test)
    branches = [branch for branch in (yes, no) if not is_na(branch)]
    is_text = any(map(_is_categorical, branches))
    if not is_text and not all(isinstance(branch, Factor | bool) for branch in branches):
        return np.where(np.isnan(condition), np.nan, np.where(condition, call.to_numbers(yes), call.to_numbers(no)))
    first, second = _unify_levels(call, yes, no)
    codes = np.where(np.isnan(condition), -1, np.where(condition, first.codes, second.codes))
    if is_text:
        return Factor(call.node.text, codes, first.levels, "text")
    return build_logical(call.node.text, codes == 1, codes < 0)


_NUMPY_UNARY_NAMES = "abs sqrt exp expm1 log1p log2 log10 sin cos tan sinh cosh tanh floor ceil trunc sign square"
_INVERTIBLE_NAMES = "sin cos tan sinh cosh tanh"
_COMPARISONS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _create_unary(getattr(np, name)) for name in _NUMPY_UNARY_NAMES.split()},
    **{
        prefix + name: _create_unary(getattr(np, "arc" + name))
        for name in _INVERTIBLE_NAMES.split()
        for prefix in ("a", "arc")
    },
    "ceiling": _create_unary(np.ceil),
    "log": _evaluate_log,
    "round": _evaluate_round,
    "+": _create_elementwise(lambda *args: reduce(np.add, args), (1, 2)),
    "-": _create_elementwise(lambda x, y=None: -x if y is None else x - y, (1, 2)),
    "*": _create_elementwise(np.multiply, [2]),
    "/": _create_elementwise(np.divide, [2]),
    "%%": _create_elementwise(np.mod, [2]),
    "%/%": _create_elementwise(np.floor_divide, [2]),
    **dict.fromkeys(["^", "power"], _create_elementwise(_compute_power, [2])),
    **dict.fromkeys(["pmin", "minimum"], _create_parallel_extremum(np.minimum, np.fmin)),
    **dict.fromkeys(["pmax", "maximum"], _create_parallel_extremum(np.maximum, np.fmax)),
    **{symbol: partial(_evaluate_comparison, test) for symbol, test in _COMPARISONS.items()},
    "|": partial(_evaluate_logical_operator, True),
    "&": partial(_evaluate_logical_operator, False),
    "!": lambda call, x: _evaluate_comparison(np.equal, call, call.to_numbers(x), 0.0),
    "%in%": _evaluate_in,
    "is.na": lambda call, x: build_logical(call.node.text, find_missing(call.to_column(x))),
    **dict.fromkeys(["ifelse", "where"], _evaluate_ifelse),
    **dict.fromkeys(["(", "I"], lambda call, x: x),
    "offset": lambda call, x: call.to_numbers(x),
    "cbind": lambda call, successes, failures, /: np.column_stack(
        [call.to_numbers(successes), call.to_numbers(failures)]
    ),
    "c": concatenate,
    **dict.fromkeys([":", "seq"], build_sequence),
    "as.numeric": factors.convert_to_numbers,
    "as.integer": lambda call, x: np.trunc(factors.convert_to_numbers(call, x)),
    "as.character": lambda call, x: replace(call.to_factor(x), kind="text", contrast=None),
    "as.factor": factors.convert_to_factor,
    "factor": factors.build_factor,
    "ordered": partial(factors.build_factor, ordered=True),
    "relevel": factors.set_reference_level,
    "interaction": factors.build_interaction,
    "cut": factors.cut_into_intervals,
    "C": factors.set_contrast,
    "Treatment": lambda call, reference=None: factors.select_contrast("treatment", call, reference),
    "Sum": lambda call, omit=None: factors.select_contrast("sum", call, omit),
    "contr.treatment": partial(factors.select_r_contrast, "treatment"),
    "contr.sum": lambda call, n: factors.select_r_contrast("sum", call, n),
    "mean": summaries.compute_mean,
    "sd": summaries.compute_sd,
    "median": summaries.compute_median,
    "min": partial(summaries.compute_extremum, np.minimum),
    "max": partial(summaries.compute_extremum, np.maximum),
    "quantile": summaries.compute_quantiles,
    "scale": bases.apply_scale,
    "center": bases.apply_center,
    "standardize": bases.apply_standardize,
    "poly": bases.build_polynomial_basis,
    "bs": bases.build_b_spline_basis,
    "ns": bases.build_natural_spline_basis,
}
