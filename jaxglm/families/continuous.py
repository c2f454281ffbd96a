"""Families for continuous responses."""

from math import inf, pi
from typing import ClassVar, override

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import gammainc, gammaln, log_ndtr, ndtr, xlogy

from jaxglm.arrays import AnyArray
from jaxglm.families.base import Family, ResponseKind
from jaxglm.families.checks import validate_parameter
from jaxglm.families.links import IDENTITY, INVERSE, INVERSE_SQUARE, LOG, Link, LinkName
from jaxglm.families.special import stirling_error


class _Continuous(Family):
    """Families whose likelihood can have several maxima, except under `start_insensitive_links`."""

    estimates_dispersion = True
    start_insensitive_links: ClassVar[tuple[Link, ...]] = ()

    @override
    def compute_initial_means(self, y: Array, average: Array) -> Array:
        shrunk_y = super().compute_initial_means(y, average)
        if self.link in self.start_insensitive_links:
            return shrunk_y
        # Starting at mu = y, as R does, selects the same local maximum as R, and rarely misses one due to an outlier.
        return jnp.where((self.mean_range[0] < y) & (y < self.mean_range[1]) & (y != 0), y, shrunk_y)


class Gaussian(_Continuous):
    """The normal family: real responses of constant variance. With the identity link, this is least squares.

    Parameters
    ----------
    link : str or Link, default "identity"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [1, 2, 6]}, family=jg.Gaussian())
    >>> print(f"{fit.dispersion:.3f}")
    7.000
    """

    keyword = "gaussian"
    default_link = IDENTITY
    variance_formula = "dispersion"
    response_kind = "real"
    start_insensitive_links = (IDENTITY, LOG)

    @property
    @override
    def is_quadratic(self) -> bool:
        return type(self) is Gaussian and self.link is IDENTITY

    @override
    def variance(self, mu: AnyArray) -> AnyArray:
        return mu**0

    @override
    def unit_deviance(self, y: Array, eta: Array) -> Array:
        return jnp.square(y - self.link.mean(eta))

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return -jnp.log(2 * pi * dispersion / weights) / 2

    @override
    def compute_sample_size_terms(self, weights: AnyArray) -> AnyArray:
        return (weights > 0) * 1.0

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return rng.normal(mu, np.sqrt(dispersion / weights))

    @override
    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return ndtr((y - mu) * np.sqrt(weights / dispersion))


def _box_cox(log_x: Array, power: AnyArray, is_centered: bool = False) -> Array:
    """Return x**power / power, minus its value at x = 1 if `is_centered`, or log(x) if `power` is 0."""
    numerator = (jnp.expm1 if is_centered else jnp.exp)(power * log_x)
    return jnp.where(power == 0, log_x, numerator / jnp.where(power == 0, 1, power))


class _PowerVariance(_Continuous):
    """Families whose variance is proportional to a power of the mean."""

    response_kind: ClassVar[ResponseKind] = "positive"
    start_insensitive_links: ClassVar[tuple[Link, ...]] = (LOG, INVERSE)

    power: AnyArray

    @override
    def variance(self, mu: AnyArray) -> AnyArray:
        return mu**self.power

    @override
    def loss(self, y: Array, eta: Array) -> Array:
        log_mu = self.link.log_mean(eta)
        return _box_cox(log_mu, 2 - self.power) - y * _box_cox(log_mu, 1 - self.power)

    @override
    def unit_deviance(self, y: Array, eta: Array) -> Array:
        log_mu = self.link.log_mean(eta)
        safe_y = jnp.where(y > 0, y, 1)
        log_ratio = log_mu - jnp.log(safe_y)
        difference = _box_cox(log_ratio, 2 - self.power, is_centered=True)
        difference -= _box_cox(log_ratio, 1 - self.power, is_centered=True)
        return 2 * jnp.where(y > 0, safe_y ** (2 - self.power) * difference, _box_cox(log_mu, 2 - self.power))


class Gamma(_PowerVariance):
    """The gamma family: positive responses with variance dispersion * mu**2.

    Parameters
    ----------
    link : str or Link, default "inverse"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [1, 2, 6]}, family=jg.Gamma(link="log"))
    >>> print(f"{fit.fitted[0]:.3f}")
    3.000
    """

    keyword = "gamma"
    default_link = INVERSE
    variance_formula = "dispersion * mu^2"
    power = 2

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * (jnp.log(2 * pi * dispersion) / 2 + jnp.log(y) + stirling_error(dispersion))

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return rng.gamma(weights / dispersion, mu * dispersion / weights).clip(min=1e-300)

    @override
    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return gammainc(weights / dispersion, y * weights / (mu * dispersion))


class InverseGaussian(_PowerVariance):
    """The inverse Gaussian family: positive responses with variance dispersion * mu**3.

    Parameters
    ----------
    link : str or Link, default "1/mu^2"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [1, 2, 6]}, family=jg.InverseGaussian())
    >>> print(f"{fit.fitted[0]:.3f}")
    3.000
    """

    keyword = "inverse_gaussian"
    default_link = INVERSE_SQUARE
    variance_formula = "dispersion * mu^3"
    power = 3

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * (jnp.log(2 * pi * dispersion) + 3 * jnp.log(y)) / 2

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return rng.wald(mu, weights / dispersion)

    @override
    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        shape = weights / dispersion
        root = np.sqrt(shape / y)
        return ndtr(root * (y / mu - 1)) + np.exp(2 * shape / mu + log_ndtr(-root * (y / mu + 1)))


class Tweedie(_PowerVariance):
    """The Tweedie family: responses with variance dispersion * mu**power. It has no likelihood.

    Parameters
    ----------
    power : float or array_like
        The variance power, at least 1. If it is below 2, responses can be zero; simulation requires 1 < power < 2.
        `glm_many` accepts one value for each response.
    link : str or Link, default "log"
        The link function.

    Raises
    ------
    ValueError
        If `power` is below 1 or not finite, or `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [0, 2, 7]}, family=jg.Tweedie(power=1.5))
    >>> print(f"{fit.fitted[0]:.3f}")
    3.000
    """

    keyword = "tweedie"
    default_link = LOG
    variance_formula = "dispersion * mu^power"
    response_kind = "non-negative"
    has_likelihood = False
    parameters = ("power",)

    def __init__(self, power: ArrayLike, *, link: LinkName | Link | None = None) -> None:
        super().__init__(link=link)
        vars(self)["power"] = validate_parameter(
            "Tweedie power",
            np.nan if power is None else power,
            lambda values: (values >= 1) & (values < inf),
            "a finite number of at least 1",
        )

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        rate, shape, scale = self._compute_compound_parameters(mu, dispersion / weights)
        # Draw one response vector at a time, so that the order of Poisson and gamma draws is independent of chunking.
        pairs = zip(np.atleast_2d(rate), np.atleast_2d(scale), strict=True)
        return np.reshape([rng.gamma(shape * rng.poisson(rates), scales) for rates, scales in pairs], mu.shape)

    @override
    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        rate, shape, scale = self._compute_compound_parameters(mu, dispersion / weights)
        min_term_count = np.maximum(np.floor(rate - 8 * np.sqrt(rate)), 1)
        total = np.exp(-rate) + np.zeros_like(y)
        # Sum over the Poisson counts within 8 standard deviations of the rate.
        for step in range(int(16 * np.sqrt(np.nanmax(rate))) + 20):
            term_count = min_term_count + step
            probability = np.exp(xlogy(term_count, rate) - rate - gammaln(term_count + 1))
            total += probability * gammainc(term_count * shape, y / scale)
        return total

    def _compute_compound_parameters(
        self, mu: np.ndarray, dispersion: np.ndarray
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the Poisson rate, gamma shape and gamma scale of the compound Poisson-gamma representation."""
        power = self.power
        if not 1 < power < 2:
            raise self._create_distribution_error()
        rate = mu ** (2 - power) / (dispersion * (2 - power))
        return rate, (2 - power) / (power - 1), dispersion * (power - 1) * mu ** (power - 1)
