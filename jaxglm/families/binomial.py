"""Families for proportions. The response is the proportion of successes, and the weight is the trial count."""

from typing import override

import numpy as np
from jax import Array
from scipy.special import betaincc

from jaxglm.arrays import AnyArray
from jaxglm.families.base import Family
from jaxglm.families.links import LOGIT
from jaxglm.families.special import log_factorial_excess, xlogx


class Binomial(Family):
    """The binomial family: the proportion of successes in a known number of trials, which `weights` gives.

    Parameters
    ----------
    link : str or Link, default "logit"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [0, 1, 1, 1]}, family=jg.Binomial(link="probit"))
    >>> print(f"{fit.fitted[0]:.3f}")
    0.750
    """

    keyword = "binomial"
    default_link = LOGIT
    variance_formula = "mu * (1 - mu)"
    response_kind = "proportion"

    @override
    def variance(self, mu: AnyArray) -> AnyArray:
        return mu * (1 - mu)

    @override
    def loss(self, y: Array, eta: Array) -> Array:
        return -y * self.link.log_mean(eta) - (1 - y) * self.link.log_complement(eta)

    @override
    def unit_deviance(self, y: Array, eta: Array) -> Array:
        return 2 * (self.loss(y, eta) + xlogx(y) + xlogx(1 - y))

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        excess = log_factorial_excess
        return excess(weights) - excess(weights * y) - excess(weights * (1 - y))

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        trials = self._get_trial_counts(weights, "draw")
        return rng.binomial(trials, mu) / trials

    @override
    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        trials = self._get_trial_counts(weights, "cdf")
        successes = np.floor(y * trials * (1 + 2**-51) + 1e-3)  # y may have been rounded down
        # scipy.special.bdtr loses accuracy from 1e8 trials, and is NaN from 2**31.
        probability = betaincc(successes + 1, np.maximum(trials - successes, 1), mu)
        return np.where((successes >= trials) & ~np.isnan(probability), 1, probability)

    def _get_trial_counts(self, weights: np.ndarray, method_name: str) -> np.ndarray:
        if not self.has_likelihood:
            raise self._create_distribution_error()
        if len(indices := np.flatnonzero(weights % 1)):
            raise ValueError(
                f"Binomial.{method_name} requires integer weights (trial counts); {len(indices)} values are not "
                f"integers, first weights[{indices[0]}]={weights.flat[indices[0]]}."
            )
        return np.maximum(weights, 1).astype(int)


class QuasiBinomial(Binomial):
    """Proportions whose variance is the binomial variance times an estimated dispersion. It has no likelihood.

    Parameters
    ----------
    link : str or Link, default "logit"
        The link function.

    Raises
    ------
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [0, 1, 1, 1]}, family=jg.QuasiBinomial())
    >>> print(f"{fit.dispersion:.3f}")
    1.333
    """

    keyword = "quasibinomial"
    variance_formula = "dispersion * mu * (1 - mu)"
    estimates_dispersion = True
    has_likelihood = False
