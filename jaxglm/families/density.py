"""Families given by a log-density, with one linear predictor or several."""

from collections.abc import Mapping
from math import inf
from typing import ClassVar, override

import jax.numpy as jnp
from jax import Array

from jaxglm.arrays import AnyArray
from jaxglm.errors import check_choice
from jaxglm.families.base import Eta, Family
from jaxglm.families.links import Link, as_link


class Density(Family):
    """The base class for a user-defined distribution, given by its log-density.

    A subclass defines `log_density` with `jax.numpy`; JAX derives its derivatives. Each parameter of the distribution
    has a linear predictor. Defining `variance` adds Pearson residuals.

    Parameters
    ----------
    link : str or Link, optional
        The link of the mean. The default is the first value in `links`.
    **parameters : float
        A value for each name in the class attribute `parameters`.

    Attributes
    ----------
    links : mapping of str to str or Link
        Class attribute: the name and link of each parameter of `log_density`, in order, with the mean first.
    starts : mapping of str to float
        Class attribute: initial values of the parameters after the mean. The default is a linear predictor of 0.
    response_kind : {"non-negative", "real", "positive", "count", "positive count", "proportion"}
        Class attribute: the valid responses. A proportion is strictly between 0 and 1.
    parameters : tuple of str
        Class attribute: the names of fixed numeric parameters, which become attributes of each instance.

    Raises
    ------
    TypeError
        If `links` is not a non-empty mapping, or a keyword is not in `parameters`.
    ValueError
        If a link name, a key of `starts` or `response_kind` is unknown.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxglm as jg
    >>> class Geometric(jg.Density):
    ...     response_kind, links = "count", {"mean": "log"}
    ...
    ...     def log_density(self, y, mu):
    ...         return y * jnp.log(mu) - (y + 1) * jnp.log1p(mu)
    >>> round(jg.glm("y ~ 1", {"y": [0, 1, 5]}, family=Geometric()).fitted[0], 6).item()
    2.0
    """

    has_expected_information = has_saturated_model = supports_irls = False
    links: ClassVar[Mapping[str, str | Link]] = {"mean": "log"}
    starts: ClassVar[Mapping[str, float]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not isinstance(cls.links, Mapping) or not cls.links:
            raise TypeError(
                f"{cls.__name__}.links must map each parameter to a link, as in {{'mean': 'log'}}, got {cls.links!r}."
            )
        for link in cls.links.values():
            as_link(link)
        for name in cls.starts:
            check_choice("parameter in starts", name, list(cls.links)[1:])
        cls.default_link = as_link(next(iter(cls.links.values())))

    def log_density(self, y: Array, *parameters: Array) -> Array:
        """Return the log-probability or log-density of each response. A subclass must define this.

        Parameters
        ----------
        y : jax.Array
            Responses.
        *parameters : jax.Array
            The distribution parameters by row, in the order of `links`, after the inverse links.

        Returns
        -------
        jax.Array
            One value for each row, normalising constant included. NaN marks a response outside the support.

        Examples
        --------
        >>> import jax.numpy as jnp, jaxglm as jg
        >>> class Exponential(jg.Density):
        ...     def log_density(self, y, mu):
        ...         return -jnp.log(mu) - y / mu
        >>> Exponential().log_density(jnp.array([2.0]), jnp.array([1.0])).tolist()
        [-2.0]
        """
        raise NotImplementedError

    @override
    def variance(self, mu: AnyArray, *parameters: AnyArray) -> AnyArray:
        """Return the variance of each response. Defining this enables Pearson residuals.

        Parameters
        ----------
        mu : array
            Means.
        *parameters : array
            The other distribution parameters, in the order of `links`.

        Returns
        -------
        array
            The variances. The base class returns NaN.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.NegativeBinomial1(phi=2).variance(4.0)
        12.0
        """
        return mu * jnp.nan

    @property
    @override
    def has_variance(self) -> bool:
        return (
            type(self).variance is not Density.variance
            or type(self).compute_response_variance is not Density.compute_response_variance
        )

    @property
    @override
    def required_methods(self) -> dict[str, tuple[str, ...]]:
        variance = {"variance": tuple(self.links)} if type(self).variance is not Density.variance else {}
        return variance | ({"log_density": ("y", *self.links)} if type(self).loss is Density.loss else {})

    @override
    def _create_distribution_error(self) -> ValueError:
        return ValueError(
            f"The distribution function of {self.name} is required, but is derived from log_density only for counts."
        )

    @property
    @override
    def predictor_links(self) -> dict[str, Link]:
        first, *others = self.links
        return {first: self.link} | {name: as_link(self.links[name]) for name in others}

    @override
    def compute_predictor_values(self, eta: Eta) -> tuple[Array, ...]:
        etas = eta if isinstance(eta, tuple) else (eta,)
        return tuple(link.mean(predictor) for link, predictor in zip(self.predictor_links.values(), etas, strict=True))

    @override
    def loss(self, y: Array, eta: Eta) -> Array:
        return -self.log_density(y, *self.compute_predictor_values(eta))

    @override
    def unit_deviance(self, y: Array, eta: Eta) -> Array:
        """Return -2 log-likelihood, as there is no saturated model. It is infinite where the log-density is NaN."""
        loss = self.loss(y, eta)
        return jnp.where(jnp.isnan(loss) & ~jnp.isnan(sum(self.compute_predictor_values(eta))), inf, 2 * loss)

    @override
    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(y)

    @override
    def mean(self, eta: Eta) -> Array:
        return self.compute_predictor_values(eta)[0]

    @override
    def compute_response_variance(self, eta: Eta) -> Array:
        return self.variance(*self.compute_predictor_values(eta))

    def compute_initial_etas(self, y: Array, weights: Array) -> Eta:
        """Return linear predictors by row, whose regressions on the designs give the initial coefficients."""
        average = (weights * y).sum() / weights.sum()
        etas = [self.link.predictor(self.compute_initial_means(jnp.clip(y, *self.mean_range), average))]
        for name, link in list(self.predictor_links.items())[1:]:
            etas.append(link.predictor(jnp.full_like(y, self.starts[name])) if name in self.starts else 0 * y)
        return tuple(etas) if len(etas) > 1 else etas[0]

    @property
    @override
    def eta_range(self) -> tuple[float, float]:
        return -inf, inf  # invalid parameters are detected by a non-finite log-density

    @property
    @override
    def boundary_etas(self) -> dict[float, float]:
        return {}
