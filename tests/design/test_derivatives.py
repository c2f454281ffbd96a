"""Derivatives of formula variables, against Richardson-extrapolated differences and closed forms."""

import numpy as np
import pytest
from support import assert_close

from jaxglm.design.derivatives import PIECEWISE_CONSTANT, RULES, differentiate
from jaxglm.design.evaluate import Scope
from jaxglm.design.frames import Table
from jaxglm.design.functions import FUNCTIONS
from jaxglm.design.syntax import parse_formula

X, Z = np.random.default_rng(0).uniform(0.1, 0.9, (2, 30))
UNARY = [
    "abs",
    "sqrt",
    "square",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
]
INVERSES = [prefix + name for name in ("sin", "cos", "tan", "sinh", "tanh") for prefix in ("a", "arc")]
SMOOTH_EXPRESSIONS = [
    *(f"{name}(x * z)" for name in [*UNARY, *INVERSES, "I", "offset", "as.numeric", "np.exp", "base::sqrt"]),
    *("acosh(1 + x)", "arccosh(1 + x)", "abs(x - z)", "log(x, 3)", "log(z, base = x + 1)", "+x", "-x", "(z - x) / x"),
    *("x^3", "(x - 1)^2", "z^x", "power(x, x)", "(7 * x) %% z", "7 %% x", "x * (z > 0.5)", "x - mean(x) * max(x)"),
    *("pmin(x, z, 0.5)", "pmax(2 * x, z)", "minimum(x, z)", "maximum(x, 0.5)", "cbind(x, x^2)"),
    *("ifelse(x > z, x^2, -x)", "where(no = x, test = z > 0.5, yes = 1)", "scale(x)", "scale(log(x), FALSE, 2)"),
    *(
        "center(x^2)",
        "standardize(x, ddof = 1)",
        "log(base = 2, x)",
        "pmax(x, 0.5, na.rm = TRUE)",
        "poly(degree = 2, x)",
    ),
    *("poly(x, 4)", "poly(exp(x), degree = 3, raw = TRUE)", "exp(poly(x, 1))", "I(poly(x, 2))"),
    *("bs(x, 6)", "bs(x, knots = c(0.3, 0.6), degree = 1, intercept = TRUE)", "bs(x * z, 5, degree = 2)"),
    *("ns(x, 1)", "splines::ns(log(x), df = 4, intercept = TRUE)", "ns(x, 3, Boundary.knots = c(0.3, 0.7))"),
]


def fit_expression(text, x):
    node, scope = parse_formula(text), Scope(Table({"x": x, "z": Z[: len(x)]}))
    scope.evaluate_variable(node)
    return node, lambda x: Scope(Table({"x": x, "z": Z[: len(x)]}), transform_state=scope.transform_state)


def test_every_function_has_a_rule_or_is_piecewise_constant():
    assert FUNCTIONS.keys() == RULES.keys() | PIECEWISE_CONSTANT
    assert not RULES.keys() & PIECEWISE_CONSTANT


def test_every_rule_has_a_test_expression():
    names = {node.value for text in SMOOTH_EXPRESSIONS for node in parse_formula(text).walk()}
    assert not RULES.keys() - names


@pytest.mark.parametrize("text", SMOOTH_EXPRESSIONS)
def test_rules_match_differences_at_smooth_points(text):
    node, create_scope = fit_expression(text, X)
    difference_h, difference_2h = (
        create_scope(X + h).evaluate_variable(node) - create_scope(X - h).evaluate_variable(node) for h in (1e-5, 2e-5)
    )
    assert_close(differentiate(create_scope(X), node, "x"), (8 * difference_h - difference_2h) / 12e-5, 1e-8, 1e-8)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((step, [0, 0, 0]) for step in ("floor(x)", "ceiling(x)", "sign(x)", "round(x + 0.5)", "x %/% 1")),
        *(
            (step, [0, 0, 0])
            for step in ("ifelse(x >= 1, 1, 0)", "as.numeric(x >= 1)", "(x >= 1) * 1", "as.integer(x)")
        ),
        ("x %% 1", [1, 1, 1]),
        ("abs(x - 1)", [-1, 0, 1]),
        ("pmax(x - 1, 0)", [0, 0.5, 1]),
        ("sqrt(x)", [np.inf, 0.5, 8**-0.5]),
        ("x * sqrt(x)", [0, 1.5, 1.5 * 2**0.5]),
        ("x^0", [0, 0, 0]),
        ("sqrt(pmax(x - 1.75, 0))", [0, 0, 1]),
        ("ifelse(x > 0, log(x), 0)", [0, 1, 0.5]),
    ],
)
def test_derivatives_at_jumps_kinks_and_singularities_follow_the_conventions(text, expected):
    node, create_scope = fit_expression(text, np.arange(3.0))
    assert_close(differentiate(create_scope(np.arange(3.0)), node, "x"), expected)
