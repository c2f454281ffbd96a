"""The base class of the families."""

import copy
from math import inf, isinf
from typing import Any, ClassVar, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm.arrays import AnyArray
from jaxglm.errors import check_choice
from jaxglm.families.links import LOG, Link, LinkName, as_link
from jaxglm.spellings import suggest_names

ResponseKind = Literal["real", "positive", "non-negative", "count", "positive count", "proportion"]
# One linear predictor, or a tuple if the family has several. The family decides which, so a union cannot be narrowed.
type Eta = Any


class Family:
    """A response distribution with its link: the base class for user-defined GLM families.

    A subclass must define `variance` and `unit_deviance` with `jax.numpy`; JAX derives their derivatives.
    Defining `saturated` adds a likelihood, and `draw` and `cdf` add a distribution.

    A family is an immutable pytree whose leaves are its numeric parameters, so a new value causes no compilation.

    Parameters
    ----------
    link : str or Link, optional
        The link function. The default is the class attribute `default_link`.
    **parameters : float
        A value for each name in the class attribute `parameters`.

    Attributes
    ----------
    link : Link
        The link function of this instance.
    default_link : Link
        Class attribute. The default is the log link.
    response_kind : {"non-negative", "real", "positive", "count", "positive count", "proportion"}
        Class attribute: the valid responses.
    estimates_dispersion : bool
        Class attribute: whether the dispersion is estimated from the Pearson statistic, or fixed at 1 (the default).
    parameters : tuple of str
        Class attribute: the names of fixed numeric parameters, which become attributes of each instance.

    Raises
    ------
    TypeError
        If a keyword is not in `parameters`.
    ValueError
        If `link` is not a known name.

    Examples
    --------
    >>> import jax.numpy as jnp, jaxglm as jg
    >>> class SquaredVariance(jg.Family):
    ...     response_kind, estimates_dispersion = "positive", True
    ...
    ...     def variance(self, mu):
    ...         return mu**2
    ...
    ...     def unit_deviance(self, y, eta):
    ...         ratio = y / self.link.mean(eta)
    ...         return 2 * (ratio - 1 - jnp.log(ratio))
    >>> jg.glm("y ~ 1", {"y": [1, 2, 6]}, family=SquaredVariance()).fitted.round(6).tolist()
    [3.0, 3.0, 3.0]
    """

    keyword: ClassVar[str]  # the `family=` name of a built-in family
    default_link: ClassVar[Link] = LOG
    variance_formula: ClassVar[str | None] = None
    support: ClassVar[tuple[float, float]] = (0.0, inf)
    response_kind: ClassVar[ResponseKind] = "non-negative"
    estimates_dispersion: ClassVar[bool] = False
    has_expected_information: ClassVar[bool] = True  # the loss is linear in y, so E[loss] is the loss at y = mu
    has_saturated_model: ClassVar[bool] = True  # the deviance is relative to mu = y; otherwise it is -2 log-likelihood
    supports_irls: ClassVar[bool] = True  # one linear predictor, initialised from y, and a variance function
    is_unimodal: ClassVar[bool] = False  # known to have one maximum; read only if there are several linear predictors
    parameters: ClassVar[tuple[str, ...]] = ()

    link: Link

    def __init__(self, *, link: LinkName | Link | None = None, **parameters: AnyArray) -> None:
        for name in parameters.keys() - set(self.parameters):
            hint = suggest_names(name, ("link", *self.parameters)) or " A subclass must list it in `parameters`."
            raise TypeError(f"{type(self).__name__}() has no parameter {name!r}.{hint}")
        vars(self).update(parameters, link=self.default_link if link is None else as_link(link))

    def variance(self, mu: AnyArray) -> AnyArray:
        """Return the variance function V(mu). A subclass must define this.

        Parameters
        ----------
        mu : array
            Means, as a NumPy or JAX array.

        Returns
        -------
        array
            The variance of each response at weight 1 and dispersion 1.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.NegativeBinomial(theta=2).variance(4.0)
        12.0
        """
        raise NotImplementedError

    def unit_deviance(self, y: Array, eta: Array) -> Array:
        """Return each row's deviance at weight 1. A subclass must define this.

        Parameters
        ----------
        y : jax.Array
            Responses.
        eta : jax.Array
            Linear predictors, offsets included. The means are `self.link.mean(eta)`.

        Returns
        -------
        jax.Array
            Twice the log-likelihood at mu = y minus twice that at `eta`, at dispersion 1.

        Examples
        --------
        >>> import jax.numpy as jnp, jaxglm as jg
        >>> jg.Gaussian().unit_deviance(jnp.array([3.0]), jnp.array([1.0])).tolist()
        [4.0]
        """
        raise NotImplementedError

    def saturated(self, y: Array, weights: Array, dispersion: Array) -> Array:
        """Return each row's log-likelihood at mu = y. Defining this enables `loglik`, `aic` and `bic`.

        Parameters
        ----------
        y : jax.Array
            Responses.
        weights : jax.Array
            Prior weights; for a binomial family, trial counts.
        dispersion : jax.Array
            The dispersion.

        Returns
        -------
        jax.Array
            The log-likelihoods, weights included. The base class returns NaN.

        Examples
        --------
        >>> import jax.numpy as jnp, jaxglm as jg
        >>> round(jg.Gaussian().saturated(jnp.ones(1), jnp.ones(1), jnp.ones(1)).item(), 4)
        -0.9189
        """
        return jnp.full_like(y, jnp.nan)

    def draw(self, rng: np.random.Generator, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        """Draw random responses. Defining this enables simulation and the parametric bootstrap.

        Consecutive calls on the rows of a two-dimensional `mu` must give the same values as one call on all of it.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        mu : numpy.ndarray
            Means, with the observations on the last axis.
        weights : numpy.ndarray
            Prior weights; for a binomial family, trial counts.
        dispersion : float
            The dispersion.

        Returns
        -------
        numpy.ndarray
            Responses with the shape of `mu`.

        Raises
        ------
        ValueError
            If the family has no distribution.

        Examples
        --------
        >>> import numpy as np, jaxglm as jg
        >>> jg.Poisson().draw(np.random.default_rng(0), np.full((2, 3), 4.0), np.ones(3), 1.0).shape
        (2, 3)
        """
        raise self._create_distribution_error()

    def cdf(self, y: np.ndarray, mu: np.ndarray, weights: np.ndarray, dispersion: float) -> np.ndarray:
        """Return the distribution function. Defining this enables quantile residuals and prediction intervals.

        Parameters
        ----------
        y : numpy.ndarray
            Values in the support.
        mu : numpy.ndarray
            Means.
        weights : numpy.ndarray
            Prior weights; for a binomial family, trial counts.
        dispersion : float
            The dispersion.

        Returns
        -------
        numpy.ndarray
            P(Y <= y).

        Raises
        ------
        ValueError
            If the family has no distribution.

        Examples
        --------
        >>> import numpy as np, jaxglm as jg
        >>> jg.Poisson().cdf(np.arange(2), np.ones(2), np.ones(2), 1.0).round(4)
        array([0.3679, 0.7358])
        """
        raise self._create_distribution_error()

    def _create_distribution_error(self) -> ValueError:
        return ValueError(f"{self!r} defines a mean and a variance but no distribution, which this method requires.")

    def loss(self, y: Array, eta: Array) -> Array:
        """Return the solver's objective by row: half the unit deviance, up to terms that depend only on `y`."""
        return self.unit_deviance(y, eta) / 2

    def mean(self, eta: Eta) -> Array:
        """Return the expected response.

        Parameters
        ----------
        eta : jax.Array or tuple of jax.Array
            Linear predictors, offsets included; a tuple if the family has several.

        Returns
        -------
        jax.Array
            The mean of each row.

        Examples
        --------
        >>> import jax.numpy as jnp, jaxglm as jg
        >>> jg.Binomial().mean(jnp.zeros(2)).tolist()
        [0.5, 0.5]
        """
        return self.link.mean(eta)

    def compute_response_variance(self, eta: Eta) -> Array:
        """Return the variance of the response at `eta`, at weight 1 and dispersion 1."""
        return self.variance(self.mean(eta))

    @property
    def predictor_links(self) -> dict[str, Link]:
        """The name and the link of each linear predictor."""
        return {"mean": self.link}

    def compute_predictor_values(self, eta: Eta) -> tuple[Array, ...]:
        """Return the distribution parameter that each linear predictor in `eta` models."""
        return (self.mean(eta),)

    def complete_eta(self, eta: np.ndarray, saturated_eta: float) -> np.ndarray:
        """Fill the NaNs in `eta` where another predictor, of magnitude `saturated_eta`, determines the response."""
        return eta

    def compute_initial_means(self, y: Array, average: Array) -> Array:
        """Return initial means: `y` shrunk towards its `average`, so that they are strictly inside `mean_range`."""
        return (y + average) / 2

    def compute_sample_size_terms(self, weights: AnyArray) -> AnyArray:
        """Return each row's contribution to n in deviance / n, the dispersion at which R evaluates the likelihood."""
        return weights

    @property
    def name(self) -> str:
        """The `keyword` of a built-in family, or the class name of a subclass."""
        return vars(type(self)).get("keyword", type(self).__name__)

    @property
    def has_likelihood(self) -> bool:
        """Whether `saturated` is defined."""
        return type(self).saturated is not Family.saturated

    @property
    def has_variance(self) -> bool:
        """Whether `variance` is defined."""
        return True

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss is known to be quadratic in eta, so that one Newton step is exact."""
        return False

    @property
    def required_methods(self) -> dict[str, tuple[str, ...]]:
        """The methods that a subclass must define, with their argument names."""
        return {"variance": ("mu",), "unit_deviance": ("y", "eta")}

    @property
    def shape_name(self) -> str | None:
        """The name under which the shape parameter is reported, "theta" or "phi", or None if there is none."""
        return None

    @property
    def shape(self) -> AnyArray:
        """The shape parameter (1 / theta, or phi), or None if it is absent or not yet estimated."""
        return getattr(self, self.parameters[0]) if self.shape_name else None

    @property
    def estimates_shape(self) -> bool:
        """Whether the solver estimates a non-negative shape parameter jointly with the coefficients."""
        return False

    def with_shape(self, shape: AnyArray) -> Self:
        """Return this family with its shape parameter fixed at `shape`, or unchanged unless `estimates_shape`."""
        return self

    def compute_shape_loss(self, y: Array) -> Array:
        """Return the terms of `-saturated` that depend on the shape. They must be increasing in the shape."""
        return jnp.zeros_like(y)

    def compute_shape_scale(self, average: AnyArray) -> AnyArray:
        """Return the shape that doubles the variance of a response whose mean is `average`."""
        return 1 / average

    def convert_shape(self, name: str, shape: AnyArray) -> AnyArray:
        """Convert `shape` to the parameter `name`, "theta" or "phi". Return NaN if that is not `shape_name`."""
        if self.shape_name != name:
            return np.nan
        with np.errstate(divide="ignore"):
            return np.divide(1, shape) if name == "theta" else shape

    @property
    def is_count(self) -> bool:
        """Whether the response is a count."""
        return self.response_kind in ("count", "positive count")

    @property
    def is_discrete(self) -> bool:
        """Whether the response is a count or a binomial proportion."""
        return self.is_count or self.is_binomial

    @property
    def is_binomial(self) -> bool:
        """Whether the response is a proportion of trials. A `Density` of proportions is continuous."""
        return self.response_kind == "proportion" and self.supports_irls

    @property
    def mean_range(self) -> tuple[float, float]:
        """The interval of means that both the distribution and the link allow."""
        return max(self.support[0], min(self.link.reference_etas)), min(self.support[1], max(self.link.reference_etas))

    @property
    def eta_range(self) -> tuple[float, float]:
        """The open interval of valid linear predictors."""
        if isinf(self.mean_range[0]):
            return -inf, inf
        low, high = sorted(self.link.reference_etas[mean] for mean in self.mean_range)
        return low, high

    @property
    def has_pole(self) -> bool:
        """Whether the inverse link has a pole at eta = 0, with valid means on both sides."""
        return self.supports_irls and isinf(self.mean_range[0]) and self.link.reference_etas.get(inf) == 0

    @property
    def boundary_etas(self) -> dict[float, float]:
        """The support endpoints that a response can equal, each mapped to the eta that fits it exactly."""
        if self.response_kind in ("real", "positive"):
            return {}
        return {endpoint: self.link.reference_etas[endpoint] for endpoint in self.support if not isinf(endpoint)}

    def get_compiled_equivalent(self) -> Family:
        """Return the family whose compiled programs this family reuses."""
        return self

    def get_arguments(self) -> dict[str, AnyArray]:
        """Return the numeric parameters as keyword arguments of the constructor."""
        return {name: getattr(self, name) for name in self.parameters}

    def replace(self, **changes: object) -> Self:
        """Return a copy with the attributes in `changes` replaced."""
        family = copy.copy(self)
        vars(family).update(changes)
        return family

    def __init_subclass__(cls) -> None:
        check_choice("response_kind", cls.response_kind, get_args(ResponseKind))
        cls.default_link = as_link(cls.default_link)
        if cls.response_kind == "real":
            cls.support = -inf, inf
        elif cls.response_kind == "proportion":
            cls.support = 0.0, 1.0

        def flatten(family: Family) -> tuple[list[AnyArray], Link]:
            return [getattr(family, name) for name in cls.parameters], family.link

        def unflatten(link: Link, values: list[AnyArray]) -> Family:
            family = object.__new__(cls)
            vars(family).update(zip(cls.parameters, values, strict=True), link=link)
            return family

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"Attribute {name!r} cannot be changed, because a family is immutable; create a new {type(self).__name__}. "
            "A subclass needs no __init__: list its parameter names in `parameters`."
        )

    def _get_key(self) -> tuple[object, ...]:
        return type(self), *(getattr(self, name) for name in ("link", *self.parameters))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and other._get_key() == self._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __repr__(self) -> str:
        arguments = [f"{name}={value}" for name, value in self.get_arguments().items()]
        return f"{type(self).__name__}({', '.join([*arguments, f'link={self.link!r}'])})"
