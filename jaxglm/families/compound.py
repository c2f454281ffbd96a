"""Count models built on the Poisson or the negative binomial: NB1, truncation, excess zeros, modelled dispersion."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self, override

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxglm.arrays import AnyArray
from jaxglm.families.base import Eta, Family, ResponseKind
from jaxglm.families.checks import validate_parameter
from jaxglm.families.counts import CountDistribution, NegativeBinomial, Poisson
from jaxglm.families.density import Density
from jaxglm.families.elementary import log, reciprocal
from jaxglm.families.links import LOG, LOGIT, Link, LinkName
from jaxglm.families.special import log_factorial_excess


def _compute_negative_log_pmf(count: Family, y: Array, eta: Array) -> Array:
    """Return -log P(y) under the family `count`, constants included."""
    return count.unit_deviance(y, eta) / 2 - count.saturated(y, jnp.ones(()), jnp.ones(()))


class NegativeBinomial1(CountDistribution, Density):
    """The NB1 negative binomial family: counts with variance mu * (1 + phi).

    Parameters
    ----------
    phi : float or array_like, optional
        The overdispersion; 0 gives the Poisson. By default it is estimated by maximum likelihood.
        `glm_many` accepts one value for each response.
    link : str or Link, default "log"
        The link function.

    Raises
    ------
    ValueError
        If `phi` is negative or not finite, or `link` is not a known name.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family=jg.NegativeBinomial1())
    >>> print(f"{fit.phi:.2f}")
    13.74
    """

    keyword = "negative_binomial1"
    variance_formula = "mu * (1 + phi)"
    parameters = ("phi",)
    shape_name = "phi"

    phi: AnyArray

    def __init__(self, phi: ArrayLike | None = None, *, link: LinkName | Link | None = None) -> None:
        super().__init__(link=link)
        vars(self)["phi"] = validate_parameter(
            "phi",
            phi,
            lambda values: (values >= 0) & (values < np.inf),
            "a finite non-negative number, or None to estimate it",
        )

    @override
    def loss(self, y: Array, eta: Eta) -> Array:
        nb2 = NegativeBinomial(link=self.link).with_shape(self.phi * reciprocal(self.link.mean(eta)))
        return nb2.loss(y, eta) + nb2.compute_shape_loss(y)

    @override
    def unit_deviance(self, y: Array, eta: Eta) -> Array:
        return 2 * (self.loss(y, eta) + log_factorial_excess(y))

    @override
    def variance(self, mu: AnyArray, *parameters: AnyArray) -> AnyArray:
        return mu * (1 + self.phi)

    @override
    def compute_shape_scale(self, average: AnyArray) -> AnyArray:
        return average**0

    @override
    def _compute_overdispersion(self, mu: np.ndarray, dispersion: float) -> AnyArray:
        return self.phi

    @property
    @override
    def estimates_shape(self) -> bool:
        return self.phi is None

    @override
    def with_shape(self, shape: AnyArray) -> Self:
        return self.replace(phi=shape) if self.estimates_shape else self

    # The mean has the same range as the Poisson's, so the same separation and boundary tests apply.
    eta_range = Family.eta_range
    boundary_etas = Family.boundary_etas


class Compound(Density):
    """A family that wraps the family `count`, and uses its link for the first linear predictor."""

    response_kind: ClassVar[ResponseKind] = "count"
    parameters = ("count",)

    count: Family

    @override
    def replace(self, **changes: object) -> Self:
        if "link" in changes:
            changes["count"] = self.count.replace(link=changes["link"])
        return super().replace(**changes)

    @override
    def get_arguments(self) -> dict[str, AnyArray]:
        return self.count.get_arguments()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.count!r})"


class ZeroModified(Compound):
    """A count family with a modified probability of zero. The probabilities of positive counts keep their ratios."""

    kind: ClassVar[str]

    def __init__(self, count: Literal["poisson", "negative_binomial"] | Family = "poisson") -> None:
        classes = {cls.keyword: cls for cls in (Poisson, NegativeBinomial)}
        family = classes[count]() if isinstance(count, str) and count in classes else count
        if isinstance(family, str) or type(family) not in classes.values():
            raise ValueError(f"A {self.kind} model requires family='poisson' or 'negative_binomial', not {count!r}.")
        vars(self).update(count=family, link=family.link)

    def _modify_loss(self, y: Array, count_loss: Array, eta: Eta) -> Array:
        """Return -log P(y) from `count_loss`, its value under `count`. Both may omit constants where y > 0."""
        raise NotImplementedError

    @override
    def loss(self, y: Array, eta: Eta) -> Array:
        return self._modify_loss(y, self.count.loss(y, _get_count_eta(eta)), eta)

    @override
    def unit_deviance(self, y: Array, eta: Eta) -> Array:
        return 2 * self._modify_loss(y, _compute_negative_log_pmf(self.count, y, _get_count_eta(eta)), eta)

    @override
    def compute_shape_loss(self, y: Array) -> Array:
        return self.count.compute_shape_loss(y)

    def _compute_positive_scale(self, eta: Eta) -> Array:
        """Return the ratio of a positive count's probability to its probability under `count`."""
        raise NotImplementedError

    @override
    def mean(self, eta: Eta) -> Array:
        return self._compute_positive_scale(eta) * self.count.mean(_get_count_eta(eta))

    @override
    def compute_response_variance(self, eta: Eta) -> Array:
        mu, scale = self.count.mean(_get_count_eta(eta)), self._compute_positive_scale(eta)
        variance = scale * (self.count.variance(mu) + (1 - scale) * mu**2)
        # As P(Y = 1) approaches 1, cancellation can make the variance zero or negative.
        return jnp.maximum(variance, jnp.finfo(mu.dtype).eps * scale * mu)

    def _compute_log_positive_probability(self, eta: Array) -> Array:
        """Return log P(Y > 0) under `count`."""
        return log(-jnp.expm1(-self.count.loss(jnp.zeros_like(eta), eta)))

    @override
    def compute_initial_etas(self, y: Array, weights: Array) -> Eta:
        positive_mean = (weights * y).sum() / (weights * (y > 0)).sum()
        return self.link.predictor(jnp.where(y > 0, (y + positive_mean) / 2, positive_mean))

    @property
    @override
    def name(self) -> str:
        return f"{self.kind} {self.count.name}"

    @property
    @override
    def shape_name(self) -> str | None:
        return self.count.shape_name

    @property
    @override
    def shape(self) -> AnyArray:
        return self.count.shape

    @property
    @override
    def estimates_shape(self) -> bool:
        return self.count.estimates_shape

    @override
    def with_shape(self, shape: AnyArray) -> Self:
        return self.replace(count=self.count.with_shape(shape))


def _get_count_eta(eta: Eta) -> Array:
    return eta[0] if isinstance(eta, tuple) else eta


class ZeroTruncated(ZeroModified):
    """A count distribution conditioned on a positive count.

    Parameters
    ----------
    count : {"poisson", "negative_binomial"} or Family, default "poisson"
        The count distribution: a name, or a `Poisson` or `NegativeBinomial` instance.

    Raises
    ------
    ValueError
        If `count` is another family.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("y ~ 1", {"y": [1, 2, 6]}, family=jg.ZeroTruncated("poisson"))
    >>> print(f"{fit.fitted[0]:.3f}")
    3.000
    """

    kind = "zero-truncated"
    response_kind = "positive count"
    links: ClassVar[Mapping[str, str | Link]] = {"count": LOG}

    def _modify_loss(self, y: Array, count_loss: Array, eta: Eta) -> Array:
        return jnp.where(y > 0, count_loss + self._compute_log_positive_probability(eta), jnp.inf)

    def _compute_positive_scale(self, eta: Eta) -> Array:
        return jnp.exp(-self._compute_log_positive_probability(eta))


class ZeroInflated(ZeroModified):
    """A mixture of a count distribution and a point mass at zero: the family of `zeroinfl`.

    The second linear predictor, the zero part, is the log odds of an excess zero.

    Parameters
    ----------
    count : {"poisson", "negative_binomial"} or Family, default "poisson"
        The count distribution: a name, or a `Poisson` or `NegativeBinomial` instance.

    Raises
    ------
    ValueError
        If `count` is another family.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.ZeroInflated(jg.NegativeBinomial(theta=2))
    ZeroInflated(NegativeBinomial(theta=2.0, link='log'))
    """

    kind = "zero-inflated"
    links: ClassVar[Mapping[str, str | Link]] = {"count": LOG, "zero": LOGIT}

    def _modify_loss(self, y: Array, count_loss: Array, eta: Eta) -> Array:
        # P(0) = (1 - p) * (P_count(0) + p / (1 - p)), where p is the probability of an excess zero.
        zero_correction = jnp.where(y > 0, 0, LOGIT.log_complement(eta[1] + count_loss))
        return count_loss - LOGIT.log_complement(eta[1]) + zero_correction

    def _compute_positive_scale(self, eta: Eta) -> Array:
        return LOGIT.mean(-eta[1])

    @override
    def complete_eta(self, eta: np.ndarray, saturated_eta: float) -> np.ndarray:
        is_always_zero = (eta[0] < -saturated_eta / 2) | (eta[1] > saturated_eta / 2)
        return np.where(is_always_zero & np.isnan(eta), [[-saturated_eta], [saturated_eta]], eta)

    @override
    def compute_initial_etas(self, y: Array, weights: Array) -> Eta:
        return super().compute_initial_etas(y, weights), jnp.where(y > 0, -2.0, 1.0)


class Hurdle(ZeroModified):
    """A binary model of y > 0 with a zero-truncated count distribution: the family of `hurdle`.

    The second linear predictor, the zero part, is the log odds of a positive count.

    Parameters
    ----------
    count : {"poisson", "negative_binomial"} or Family, default "poisson"
        The count distribution: a name, or a `Poisson` or `NegativeBinomial` instance.

    Raises
    ------
    ValueError
        If `count` is another family.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.Hurdle("poisson")
    Hurdle(Poisson(link='log'))
    """

    kind = "hurdle"
    is_unimodal = True
    links: ClassVar[Mapping[str, str | Link]] = {"count": LOG, "zero": LOGIT}

    def _modify_loss(self, y: Array, count_loss: Array, eta: Eta) -> Array:
        positive = count_loss + self._compute_log_positive_probability(eta[0]) - LOGIT.log_mean(eta[1])
        return jnp.where(y > 0, positive, -LOGIT.log_complement(eta[1]))

    def _compute_positive_scale(self, eta: Eta) -> Array:
        return jnp.exp(LOGIT.log_mean(eta[1]) - self._compute_log_positive_probability(eta[0]))

    @override
    def complete_eta(self, eta: np.ndarray, saturated_eta: float) -> np.ndarray:
        return np.where((eta[1] < -saturated_eta / 2) & np.isnan(eta), -saturated_eta, eta)

    @override
    def compute_predictor_values(self, eta: Eta) -> tuple[Array, ...]:
        """Return the count part's mean and, as R's pscl does, the ratio of the response's mean to it."""
        return self.count.mean(eta[0]), self._compute_positive_scale(eta)

    @override
    def compute_initial_etas(self, y: Array, weights: Array) -> Eta:
        return super().compute_initial_etas(y, weights), jnp.where(y > 0, 2.0, -2.0)


class ModelledDispersion(Compound):
    """A negative binomial whose log theta, or for NB1 whose log phi, is a second linear predictor."""

    links: ClassVar[Mapping[str, str | Link]] = {"mean": LOG, "dispersion": LOG}

    def __init__(self, count: Family) -> None:
        if type(count) not in (NegativeBinomial, NegativeBinomial1) or not count.estimates_shape:
            raise ValueError(
                f"dispersion_formula= requires a negative binomial that estimates its shape, not {count!r}."
            )
        vars(self).update(count=count, link=count.link)

    def _build_count_family(self, eta: Eta) -> Family:
        return self.count.with_shape(jnp.exp(-eta[1] if self.count.shape_name == "theta" else eta[1]))

    @override
    def loss(self, y: Array, eta: Eta) -> Array:
        count = self._build_count_family(eta)
        return count.loss(y, eta[0]) + count.compute_shape_loss(y)

    @override
    def unit_deviance(self, y: Array, eta: Eta) -> Array:
        return 2 * _compute_negative_log_pmf(self._build_count_family(eta), y, eta[0])

    @override
    def compute_response_variance(self, eta: Eta) -> Array:
        return self._build_count_family(eta).compute_response_variance(eta[0])

    @property
    @override
    def name(self) -> str:
        return f"{self.count.name} with modelled {self.count.shape_name}"
