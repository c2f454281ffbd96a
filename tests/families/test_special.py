"""The special functions, against 60-digit arithmetic."""

from functools import partial

import jax
import mpmath
import numpy as np
import pytest

from jaxglm.families.elementary import log, log1p
from jaxglm.families.special import stirling_error
from jaxglm.solver.likelihood import differentiate_elementwise


def evaluate_in_float64(function, values):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(function)(np.asarray(values, float)))


def evaluate_with_mpmath(function, values):
    with mpmath.workdps(60):
        return np.array([float(function(mpmath.mpf(value))) for value in values])


def test_logarithms_are_within_two_ulps(rng):
    near_zero = np.exp(rng.uniform(-60, 0, 1000))
    positive = np.concatenate([np.exp(rng.uniform(-700, 700, 1000)), rng.uniform(0.4, 3, 2000), 1 + near_zero])
    for function, exact, values in [
        (log, mpmath.log, positive),
        (log1p, mpmath.log1p, np.concatenate([positive, near_zero, -near_zero])),
    ]:
        np.testing.assert_allclose(
            evaluate_in_float64(function, values), evaluate_with_mpmath(exact, values), rtol=2 * np.finfo(float).eps
        )


def test_logarithms_match_numpy_at_special_values():
    values = np.array([0, -1, -2, 1, np.inf, -np.inf, np.nan, np.finfo(float).max])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_in_float64(log, values), np.log(values), rtol=1e-15)
        np.testing.assert_allclose(evaluate_in_float64(log1p, values), np.log1p(values), rtol=1e-15)


@pytest.mark.parametrize(("function", "exact"), [(log, mpmath.log), (log1p, mpmath.log1p)])
def test_the_custom_derivatives_of_the_logarithms_match_mpmath(function, exact):
    values = np.geomspace(1e-6, 1e6, 13)
    for order in (1, 2, 3):
        function = differentiate_elementwise(function)
        expected = evaluate_with_mpmath(partial(mpmath.diff, exact, n=order), values)
        np.testing.assert_allclose(evaluate_in_float64(function, values), expected, rtol=1e-14)


@pytest.mark.parametrize("order", range(4))
def test_the_stirling_error_and_its_derivatives_match_mpmath(order):
    def compute_exact_error(inverse):
        x = 1 / inverse
        return mpmath.loggamma(x + 1) - (x + 0.5) * mpmath.log(x) + x - mpmath.log(2 * mpmath.pi) / 2

    function, values = stirling_error, [*np.geomspace(1e-6, 1e9, 61), 0.1249, 0.125, 0.1251]
    for _ in range(order):
        function = differentiate_elementwise(function)
    expected = evaluate_with_mpmath(lambda value: mpmath.diff(compute_exact_error, value, order), values)
    np.testing.assert_allclose(evaluate_in_float64(function, values), expected, rtol=[1e-12, 1e-11, 1e-8, 1e-7][order])
