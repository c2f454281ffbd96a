"""Special functions in forms that avoid the cancellation of their textbook formulas."""

from collections.abc import Sequence
from functools import partial
from math import pi

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike
from numpy.polynomial.polynomial import polyder, polyfromroots

from jaxglm.families.elementary import log, log1p, reciprocal

_STIRLING_SERIES = (0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188, 0, -691 / 360360, 0, 1 / 156)
_SHIFT = 8  # the series is accurate to 1e-15 for x >= 8
_RISING_FACTORIAL = polyfromroots(range(-1, -_SHIFT, -1))  # (x + 1)(x + 2)...(x + 7)
_LOG1P_SERIES = tuple((-1) ** (k + 1) / (k + 2) for k in range(10))
_MAX_LOG1P_SERIES_ARGUMENT = 0.04


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate at `x` by Horner's rule. `coefficients` are in order of increasing degree."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def xlogx(x: Array) -> Array:
    """Return x log(x), which is 0 at 0."""
    return x * log(jnp.where(x > 0, x, 1))


def stirling_error(inverse: ArrayLike) -> Array:
    """Return log(x!) minus Stirling's approximation, as a function of `inverse` = 1 / x, smooth at x = inf."""
    return _stirling(0, jnp.asarray(inverse, jnp.result_type(inverse, float)))


@partial(jax.jit, static_argnums=0)
def _stirling_derivative(order: int, inverse: Array) -> Array:
    """Return the derivative of `stirling_error` of `order` 0, 1 or 2. Autodiff takes four times the arithmetic.

    The asymptotic series is evaluated at u = 1 / x. A small x is first shifted to x + 8, and `shift` is the correction
    from the recurrence of the gamma function.
    """
    is_small = inverse > 1 / _SHIFT
    safe = jnp.where(is_small, inverse, 1)
    x, growth = reciprocal(safe), 1 + _SHIFT * safe  # x + 8 = x * growth
    inverse_growth = reciprocal(growth)
    log_growth = lax.optimization_barrier(log(growth))  # prevents recomputation in each derivative
    u = jnp.where(is_small, safe * inverse_growth, inverse)
    u_derivative = jnp.where(is_small, inverse_growth * inverse_growth, 1)

    def evaluate_series(order: int) -> Array:
        even = _evaluate_polynomial(polyder(_STIRLING_SERIES, order)[1 - order % 2 :: 2].tolist(), u * u)
        return even if order % 2 else u * even

    product, *product_derivatives = (
        _evaluate_polynomial(polyder(_RISING_FACTORIAL, k).tolist(), x) for k in range(order + 1)
    )
    if order == 0:
        shift = (x + 0.5) * log_growth - log(product * u**7) - _SHIFT
        return evaluate_series(0) + jnp.where(is_small, shift, 0)
    first, *second = (derivative * reciprocal(product) for derivative in product_derivatives)
    # The derivatives of `shift` in x, scaled by x and by x**2.
    scaled_gradient = x * (log_growth - first + 7 * u) - _SHIFT * (x + 0.5) * u
    if order == 1:
        return evaluate_series(1) * u_derivative - jnp.where(is_small, x * scaled_gradient, 0)
    scaled_hessian = x * x * (first * first - second[0] - 7 * u * u)
    scaled_hessian += _SHIFT * u * ((x + 0.5) * (1 + inverse_growth) - 2 * x)
    shift = x * x * (scaled_hessian + 2 * scaled_gradient)
    shift -= 2 * _SHIFT * evaluate_series(1) * u_derivative * inverse_growth
    return evaluate_series(2) * u_derivative * u_derivative + jnp.where(is_small, shift, 0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _stirling(order: int, inverse: Array) -> Array:
    value = _stirling_derivative(order, inverse)
    return value if value.ndim else lax.optimization_barrier(value)  # prevents recomputation of a scalar in each row


@_stirling.defjvp
def _stirling_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if order == 2:
        return jax.jvp(partial(_stirling_derivative, order), primals, tangents)
    return _stirling(order, *primals), _stirling(order + 1, *primals) * tangents[0]


def log_factorial_excess(x: Array) -> Array:
    """Return log(x!) - (x log(x) - x), which is 0 at 0."""
    safe = jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, log(2 * pi * safe) / 2 + stirling_error(1 / safe), 0)


def xlog1p(x: Array, ratio: Array) -> Array:
    """Return x log(1 + ratio), which is 0 where `x` is 0, even if `ratio` is -1."""
    return x * log1p(jnp.maximum(jnp.where(x > 0, ratio, 0), jnp.finfo(ratio.dtype).epsneg - 1))


def _compute_eta_score(y: Array, mu: Array, alpha: Array) -> Array:
    return (y - mu) * reciprocal(1 + alpha * mu)


def _compute_variance_ratio(y: Array, mu: Array, alpha: Array) -> Array:
    """Return 1 + alpha * `_compute_eta_score`, without cancellation where the result is near 0."""
    return (1 + alpha * y) * reciprocal(1 + alpha * mu)


@jax.custom_jvp
def _log1p_remainder(b: Array, ratio: Array) -> Array:
    """Return (log1p(b) - b) / b**2, where `ratio` is 1 + b. It ends in a division, which XLA does not duplicate."""
    is_near_zero = jnp.abs(b) < _MAX_LOG1P_SERIES_ARGUMENT
    numerator = jnp.where(is_near_zero, _evaluate_polynomial(_LOG1P_SERIES, b), log(ratio) - b)
    return numerator / jnp.where(is_near_zero, 1, b * b)


@_log1p_remainder.defjvp
def _log1p_remainder_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (b, ratio), remainder = primals, _log1p_remainder(*primals)
    is_near_zero = jnp.abs(b) < jnp.finfo(b.dtype).eps ** 0.25
    direct = -(1 + 2 * remainder * ratio) / jnp.where(is_near_zero, 1, b * ratio)
    # The tangents of `b` and `ratio` are equal, but that of `b` suffers from cancellation.
    return remainder, jnp.where(is_near_zero, 1 / 3 + b * (0.6 * b - 0.5), direct) * tangents[1]


def _compute_odds_ratio_minus_one(y: Array, mu: Array, alpha: Array) -> Array:
    return (y - mu) / jnp.where(y > 0, mu * (1 + alpha * y), 1)


@jax.custom_jvp
def count_divergence(y: Array, log_mu: Array, alpha: Array) -> Array:
    """Return y log(y / mu) - (y + 1/alpha) log((1 + alpha y) / (1 + alpha mu)), smooth through alpha = 0."""
    mu = jnp.exp(log_mu)
    score, ratio = _compute_eta_score(y, mu, alpha), _compute_variance_ratio(y, mu, alpha)
    b = alpha * score
    # log1p(b) / alpha; the first form is 0 / 0 at alpha = 0, and the second cancels for large b
    second_term = jnp.where(b > 1, log(ratio) * reciprocal(alpha), score * (1 + b * _log1p_remainder(b, ratio)))
    return xlog1p(y, _compute_odds_ratio_minus_one(y, mu, alpha)) - second_term


def _count_divergence_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    y, log_mu, alpha = primals
    mu = jnp.exp(log_mu)
    score = _compute_eta_score(y, mu, alpha)
    partials = (  # lazy, because an unused partial derivative still takes time to trace
        lambda: xlog1p(jnp.sign(y), _compute_odds_ratio_minus_one(y, mu, alpha)),
        lambda: -score,
        lambda: jnp.square(score) * _log1p_remainder(alpha * score, _compute_variance_ratio(y, mu, alpha)),
    )
    terms = [
        compute_partial() * tangent
        for compute_partial, tangent in zip(partials, tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
    ]
    return count_divergence(*primals), sum(terms[1:], terms[0])


count_divergence.defjvp(_count_divergence_jvp, symbolic_zeros=True)
