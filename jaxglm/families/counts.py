"""Families for counts."""

from math import inf
from numbers import Real
from typing import Self, override

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import betainc, pdtr

from jaxglm.arrays import AnyArray
from jaxglm.families.base import Family
from jaxglm.families.checks import validate_parameter
from jaxglm.families.elementary import log, reciprocal
from jaxglm.families.links import LOG, Link, LinkName
from jaxglm.families.special import count_divergence, log_factorial_excess, stirling_error, xlog1p


def draw_gamma_mixture(rng: np.random.Generator, mu: np.ndarray, overdispersion: AnyArray) -> np.ndarray:
    """Draw negative binomial counts with variance mu * (1 + overdispersion), or Poisson counts if that is `mu`."""
    if not np.any(overdispersion):
        return rng.poisson(mu).astype(float)
    overdispersion = np.maximum(overdispersion, 1e-10)
    return rng.negative_binomial(np.maximum(mu / overdispersion, 1e-300), 1 / (1 + overdispersion)).astype(float)


def _compute_gamma_mixture_cdf(y: np.ndarray, mu: np.ndarray, overdispersion: AnyArray) -> np.ndarray:
    """Return P(Y <= y) for the distribution of `draw_gamma_mixture`."""
    if not np.any(overdispersion):
        return pdtr(y, mu)
    overdispersion = np.maximum(overdispersion, 1e-10)
    return betainc(np.maximum(mu / overdispersion, 1e-300), np.floor(y) + 1, 1 / (1 + overdispersion))


class CountDistribution(Family):
    """The Poisson, or a gamma mixture of Poissons."""

    default_link = LOG
    response_kind = "count"

    @override
    def compute_initial_means(self, y: Array, average: Array) -> Array:
        # For rare events, y = 1 carries little information about its mean, so the initial mean stays near the average.
        prior_mean = average + jnp.maximum(y - 1, 0) / 4
        return (y + 1) * prior_mean / (1 + prior_mean)

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return draw_gamma_mixture(rng, mu, self._compute_overdispersion(mu, dispersion))

    @override
    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        return _compute_gamma_mixture_cdf(y, mu, self._compute_overdispersion(mu, dispersion))

    def _compute_overdispersion(self, mu: np.ndarray, dispersion: float) -> AnyArray:
        """Return variance / mean - 1."""
        return 0


class Poisson(CountDistribution):
    """The Poisson family: counts whose variance equals their mean.

    Parameters
    ----------
    link : str or Link, default "log"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family=jg.Poisson())
    >>> print(f"{fit.fitted[0]:.2f}")
    21.23
    """

    keyword = "poisson"
    variance_formula = "mu"

    @override
    def variance(self, mu: AnyArray) -> AnyArray:
        return mu

    @override
    def loss(self, y: Array, eta: Array) -> Array:
        return self.link.mean(eta) - y * self.link.log_mean(eta)

    @override
    def unit_deviance(self, y: Array, eta: Array) -> Array:
        mu, min_mu = self.link.mean(eta), jnp.finfo(eta.dtype).tiny ** 0.5
        underflow = jnp.where((mu < min_mu) & (y > 0), jnp.log(min_mu) - self.link.log_mean(eta), 0)
        return 2 * (xlog1p(y, (y - mu) / jnp.where(y > 0, jnp.maximum(mu, min_mu), 1)) + y * underflow - (y - mu))

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * log_factorial_excess(y)


class QuasiPoisson(Poisson):
    """Counts with variance dispersion * mu, where the dispersion is estimated. It has no likelihood.

    Parameters
    ----------
    link : str or Link, default "log"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [0, 2, 7]}, family=jg.QuasiPoisson())
    >>> print(f"{fit.dispersion:.3f}")
    4.333
    """

    keyword = "quasipoisson"
    variance_formula = "dispersion * mu"
    estimates_dispersion = True
    has_likelihood = False

    @override
    def get_compiled_equivalent(self) -> Family:
        return Poisson(link=self.link) if type(self) is QuasiPoisson else self

    def _compute_overdispersion(self, mu: np.ndarray, dispersion: float) -> AnyArray:
        """Return that of the gamma mixture with the same mean and variance, which substitutes for a distribution."""
        if not dispersion >= 1:
            raise self._create_distribution_error()
        return dispersion - 1


class NegativeBinomial(CountDistribution):
    """The negative binomial family (NB2): counts with variance mu + mu**2 / theta.

    Parameters
    ----------
    theta : float or array_like, optional
        The shape parameter; `inf` gives the Poisson. By default it is estimated by maximum likelihood.
        `glm_many` accepts one value for each response.
    link : str or Link, default "log"
        The link function.

    Raises
    ------
    ValueError
        If `theta` is not positive, or `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family=jg.NegativeBinomial())
    >>> print(f"{fit.theta:.2f}")
    1.16
    """

    keyword = "negative_binomial"
    variance_formula = "mu + mu^2 / theta"
    parameters = ("alpha",)
    shape_name = "theta"

    alpha: AnyArray  # 1 / theta, so that the Poisson limit is the finite point alpha = 0

    def __init__(self, theta: ArrayLike | None = None, *, link: LinkName | Link | None = None) -> None:
        super().__init__(link=link)
        value = validate_parameter(
            "theta", theta, lambda values: values > 0, "a positive number, or None to estimate it"
        )
        vars(self)["alpha"] = None if value is None else 1 / value

    @property
    def theta(self) -> AnyArray:
        """The fixed theta, or None if it is estimated."""
        if isinstance(self.alpha, Real) and self.alpha == 0:
            return inf
        return None if self.alpha is None else 1 / self.alpha

    @override
    def variance(self, mu: AnyArray) -> AnyArray:
        return mu * (1 + self.alpha * mu)

    @override
    def unit_deviance(self, y: Array, eta: Array) -> Array:
        return 2 * count_divergence(y, self.link.log_mean(eta), jnp.asarray(self.alpha, eta.dtype))

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return -weights * (log_factorial_excess(y) + self.compute_shape_loss(y))

    @override
    def compute_shape_loss(self, y: Array) -> Array:
        variance_ratio = 1 + self.alpha * y
        return (
            log(variance_ratio) / 2
            + stirling_error(self.alpha)
            - stirling_error(self.alpha * reciprocal(variance_ratio))
        )

    @property
    @override
    def estimates_shape(self) -> bool:
        return self.alpha is None

    @override
    def with_shape(self, shape: AnyArray) -> Self:
        return self.replace(alpha=shape) if self.estimates_shape else self

    def _compute_overdispersion(self, mu: np.ndarray, dispersion: float) -> AnyArray:
        return self.alpha * mu

    @override
    def get_arguments(self) -> dict[str, AnyArray]:
        return {"theta": self.theta}
