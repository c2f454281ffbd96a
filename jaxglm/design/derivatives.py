"""Exact derivatives of a formula's variables in one column, by forward-mode differentiation of the expression tree.

A piecewise constant function has derivative 0, also at a jump. At a kink the derivative is the mean of the
one-sided derivatives.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxglm.design import bases
from jaxglm.design.call import Call, Value
from jaxglm.design.evaluate import Scope, match_arguments, remove_namespace
from jaxglm.design.functions import FUNCTIONS
from jaxglm.design.syntax import Node

type Tangent = np.ndarray | float


class Dual(NamedTuple):
    """The value of an expression and its derivative."""

    value: Value
    tangent: Tangent = 0.0


_ONE, _THREE, _FALSE = Dual(1.0), Dual(3.0), Dual(False)  # default arguments


def differentiate(scope: Scope, node: Node, column: str) -> np.ndarray:
    """Return the derivative of `node` with respect to `column` in each row of `scope`. A basis gives a matrix."""
    with np.errstate(all="ignore"):  # a non-finite derivative is a result
        tangent = _compute_tangent(scope, node, column)
    return tangent if isinstance(tangent, np.ndarray) and tangent.ndim else np.full(len(scope.table), tangent)


def _compute_tangent(scope: Scope, node: Node, column: str) -> Tangent:
    if column not in node.find_column_names():
        return 0.0
    if node.kind == "name":
        return 1.0
    name = remove_namespace(node.value)
    if name in PIECEWISE_CONSTANT:
        return 0.0
    duals = []
    for arg in node.args:
        value = scope.evaluate(arg)
        duals.append(Dual(value, _compute_tangent(scope, arg, column) if isinstance(value, np.ndarray) else 0.0))
    call = Call(node, len(scope.table), None, scope.transform_state, is_new_data=True)
    args, options = match_arguments(call, FUNCTIONS[name], list(duals))
    return RULES[name](call, *args, **options)


def _get_vectors(call: Call, x: Dual) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the tangent of `x`, each with one number per row."""
    return call.to_numbers(x.value), np.broadcast_to(np.ravel(x.tangent), call.row_count)


def _apply_chain_rule(partial_derivative: Tangent, tangent: np.ndarray) -> np.ndarray:
    """Return the product, which is 0 where `tangent` is 0 even if `partial_derivative` is not finite."""
    return np.where(tangent == 0, 0.0, partial_derivative * tangent)


def _create_unary_rule(derivative: Callable[[np.ndarray], Tangent]) -> Callable[..., Tangent]:
    def apply_rule(call: Call, x: Dual) -> Tangent:
        value, tangent = _get_vectors(call, x)
        return _apply_chain_rule(derivative(value), tangent)

    return apply_rule


def _differentiate_sum(sign: int, call: Call, *args: Dual) -> Tangent:
    """Differentiate unary or binary `+` and `-`, where `sign` is that of the last operand."""
    *first, last = (_get_vectors(call, arg)[1] for arg in args)
    return sum(first, sign * last)


def _differentiate_product(call: Call, left: Dual, right: Dual) -> Tangent:
    (x, dx), (y, dy) = _get_vectors(call, left), _get_vectors(call, right)
    # A zero factor with a finite derivative cancels an infinite derivative of the other, as in x * sqrt(x).
    return np.where((y == 0) & np.isfinite(dy), 0, dx * y) + np.where((x == 0) & np.isfinite(dx), 0, x * dy)


def _differentiate_quotient(call: Call, left: Dual, right: Dual) -> Tangent:
    (x, dx), (y, dy) = _get_vectors(call, left), _get_vectors(call, right)
    return _apply_chain_rule(1 / y, dx) - _apply_chain_rule(x / y / y, dy)


def _differentiate_remainder(call: Call, left: Dual, right: Dual) -> Tangent:
    (x, dx), (y, dy) = _get_vectors(call, left), _get_vectors(call, right)
    return dx - _apply_chain_rule(np.floor_divide(x, y), dy)


def _differentiate_power(call: Call, left: Dual, right: Dual) -> Tangent:
    (x, dx), (y, dy) = _get_vectors(call, left), _get_vectors(call, right)
    tangent = _apply_chain_rule(np.where(y == 0, 0, y * x ** (y - 1)), dx)
    if not dy.any():
        return tangent
    return tangent + _apply_chain_rule(np.where((x == 0) & (y > 0), 0, x**y * np.log(x)), dy)


def _differentiate_log(call: Call, x: Dual, base: Dual | None = None) -> Tangent:
    value, tangent = _get_vectors(call, x)
    numerator = Dual(np.log(value), _apply_chain_rule(1 / value, tangent))
    if base is None:
        return numerator.tangent
    return _differentiate_quotient(
        call, numerator, Dual(np.log(call.to_numbers(base.value)), _differentiate_log(call, base))
    )


def _differentiate_extremum(select: np.ufunc, call: Call, *args: Dual, **options: Dual) -> Tangent:
    """Differentiate `pmin` or `pmax`. At a tie, the one-sided derivatives are the extreme tangents."""
    values, tangents = map(np.array, zip(*(_get_vectors(call, arg) for arg in args), strict=True))
    active_tangents = np.where(values == select.reduce(values), tangents, np.nan)
    return (np.fmin.reduce(active_tangents) + np.fmax.reduce(active_tangents)) / 2


def _differentiate_ifelse(call: Call, test: Dual, yes: Dual, no: Dual) -> Tangent:
    return np.where(call.to_numbers(test.value), np.ravel(yes.tangent), np.ravel(no.tangent))


def _differentiate_identity(call: Call, x: Dual) -> Tangent:
    return x.tangent


def _differentiate_scale(call: Call, x: Dual, *args: Dual, **options: Dual) -> Tangent:
    _, std = call.transform_state[call.node.text]
    return _get_vectors(call, x)[1] / std


def _differentiate_poly(call: Call, x: Dual, degree: Dual = _ONE, **options: Dual) -> Tangent:
    value, tangent = _get_vectors(call, x)
    if (polynomials := call.transform_state.get(call.node.text)) is None:  # raw = TRUE
        powers = np.arange(1, call.to_vector(degree.value)[0] + 1)
        return _apply_chain_rule(powers * value[:, None] ** (powers - 1), tangent[:, None])
    centred, norms = value - polynomials.centre, polynomials.norms
    basis = [np.full_like(value, 1 / norms[0]), *polynomials(value).T]
    derivatives = [np.zeros_like(value)] * 2
    for polynomial, shift, norm, next_norm in zip(basis, polynomials.shifts, norms, norms[1:], strict=False):
        derivatives.append((polynomial + (centred - shift) * derivatives[-1] - norm * derivatives[-2]) / next_norm)
    return _apply_chain_rule(np.column_stack(derivatives[2:]), tangent[:, None])


def _differentiate_bs(
    call: Call,
    x: Dual,
    df: Dual | None = None,
    knots: Dual | None = None,
    degree: Dual = _THREE,
    intercept: Dual = _FALSE,
    boundary_knots: Dual | None = None,
) -> Tangent:
    value, tangent = _get_vectors(call, x)
    all_knots, spline_degree = call.transform_state[call.node.text], int(call.to_vector(degree.value)[0])
    derivatives = bases.evaluate_b_splines(value, all_knots, spline_degree, derivative=1)
    is_on_knot = np.isin(value, all_knots[1:-1])  # a kink, if the multiplicity of the knot is the degree
    left_derivatives = bases.evaluate_b_splines(
        np.nextafter(value[is_on_knot], -np.inf), all_knots, spline_degree, derivative=1
    )
    derivatives[is_on_knot] = (derivatives[is_on_knot] + left_derivatives) / 2
    return _apply_chain_rule(derivatives[:, 0 if intercept.value else 1 :], tangent[:, None])


def _differentiate_ns(
    call: Call,
    x: Dual,
    df: Dual | None = None,
    knots: Dual | None = None,
    intercept: Dual = _FALSE,
    boundary_knots: Dual | None = None,
) -> Tangent:
    value, tangent = _get_vectors(call, x)
    derivatives = bases.evaluate_natural_splines(
        value, call.transform_state[call.node.text], bool(intercept.value), derivative=True
    )
    return _apply_chain_rule(derivatives, tangent[:, None])


_INVERSE_DERIVATIVES: dict[str, Callable[[np.ndarray], Tangent]] = {
    "sin": lambda x: 1 / np.sqrt((1 - x) * (1 + x)),
    "cos": lambda x: -1 / np.sqrt((1 - x) * (1 + x)),
    "tan": lambda x: 1 / (1 + x**2),
    "sinh": lambda x: 1 / np.hypot(x, 1),
    "cosh": lambda x: 1 / np.sqrt((x - 1) * (x + 1)),
    "tanh": lambda x: 1 / ((1 - x) * (1 + x)),
}
_UNARY_DERIVATIVES: dict[str, Callable[[np.ndarray], Tangent]] = {
    "abs": np.sign,
    "sqrt": lambda x: 0.5 / np.abs(np.sqrt(x)),  # sqrt(-0.0) is -0.0
    "square": lambda x: 2 * x,
    "exp": np.exp,
    "expm1": np.exp,
    "log1p": lambda x: 1 / (1 + x),
    "log2": lambda x: 1 / (x * np.log(2)),
    "log10": lambda x: 1 / (x * np.log(10)),
    "sin": np.cos,
    "cos": lambda x: -np.sin(x),
    "tan": lambda x: np.cos(x) ** -2,
    "sinh": np.cosh,
    "cosh": np.sinh,
    "tanh": lambda x: np.cosh(x) ** -2,
    **{prefix + name: derivative for name, derivative in _INVERSE_DERIVATIVES.items() for prefix in ("a", "arc")},
}

# Each rule has the parameters of its entry in `FUNCTIONS`, with a `Dual` for each argument.
RULES: dict[str, Callable[..., Tangent]] = {
    **{name: _create_unary_rule(derivative) for name, derivative in _UNARY_DERIVATIVES.items()},
    "log": _differentiate_log,
    "+": partial(_differentiate_sum, 1),
    "-": partial(_differentiate_sum, -1),
    "*": _differentiate_product,
    "/": _differentiate_quotient,
    "%%": _differentiate_remainder,
    **dict.fromkeys(["^", "power"], _differentiate_power),
    **dict.fromkeys(["pmin", "minimum"], partial(_differentiate_extremum, np.fmin)),
    **dict.fromkeys(["pmax", "maximum"], partial(_differentiate_extremum, np.fmax)),
    **dict.fromkeys(["ifelse", "where"], _differentiate_ifelse),
    **dict.fromkeys(["(", "I", "offset", "as.numeric"], _differentiate_identity),
    "cbind": lambda call, successes, failures: np.column_stack(
        [_get_vectors(call, x)[1] for x in (successes, failures)]
    ),
    **dict.fromkeys(["scale", "center", "standardize"], _differentiate_scale),
    "poly": _differentiate_poly,
    "bs": _differentiate_bs,
    "ns": _differentiate_ns,
}

PIECEWISE_CONSTANT = frozenset(
    {"floor", "ceil", "ceiling", "trunc", "sign", "round", "%/%", "as.integer"}
    | {"==", "!=", "<", "<=", ">", ">=", "|", "&", "!", "%in%", "is.na"}
    | {"factor", "as.factor", "as.character", "ordered", "relevel", "cut", "interaction"}
    | {"C", "Treatment", "Sum", "contr.treatment", "contr.sum"}
    | {"c", ":", "seq", "mean", "sd", "median", "min", "max", "quantile"}  # constants, fixed by the fit
)
