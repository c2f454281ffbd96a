"""Link functions: the map between the mean and the linear predictor, `eta`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Literal, SupportsIndex

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, ndtr, ndtri

from jaxglm.errors import check_choice
from jaxglm.families.elementary import log, log1p

type LinkName = Literal["log", "identity", "sqrt", "logit", "probit", "cloglog", "inverse", "1/mu^2"]
type Elementwise = Callable[[Array], Array]

# A finite substitute for an infinite eta: exp(-40) is below float64 epsilon, and the derivatives stay finite.
SATURATED_ETA = 40.0


@dataclass(frozen=True, eq=False)
class Link:
    """A link function with its inverse. Create a user-defined link with `Link.of`.

    Parameters
    ----------
    name : str
        The name shown in summaries.
    predictor : callable
        The link function, from the mean mu to the linear predictor eta.
    mean : callable
        The inverse link, from eta to mu.
    log_mean, log_complement : callable
        From eta to log(mu) and to log(1 - mu). These remain accurate where mu itself rounds to 0 or 1.
    reference_etas : dict of float to float
        The eta at each end of the range of means, and at mu = 0 and mu = 1 if those are inside it.
    has_units : bool, default False
        Whether the scale of eta depends on the units of the response.

    Examples
    --------
    >>> import jaxglm as jg
    >>> link = jg.Poisson().link
    >>> link.name, link.mean(0.0).item()
    ('log', 1.0)
    """

    name: str
    predictor: Elementwise
    mean: Elementwise
    log_mean: Elementwise
    log_complement: Elementwise
    reference_etas: dict[float, float]
    has_units: bool = False

    @classmethod
    def of(cls, name: str, link: Elementwise, inverse: Elementwise, means: tuple[float, float] = (0, inf)) -> Link:
        """Create a link from a monotonic function and its inverse, both written with `jax.numpy`.

        Parameters
        ----------
        name : str
            The name shown in summaries.
        link : callable
            The elementwise map from the mean to the linear predictor.
        inverse : callable
            The elementwise map from the linear predictor to the mean.
        means : tuple of float, default (0, inf)
            The open interval that `link` maps onto the real line.

        Returns
        -------
        Link
            A value for any `link=` option.

        Raises
        ------
        ValueError
            If, at eta = -0.5 or 0.5, `link` does not invert `inverse`, or the mean is outside `means`.

        Examples
        --------
        >>> import jax.numpy as jnp, jaxglm as jg
        >>> softplus = jg.Link.of("softplus", lambda mu: jnp.log(jnp.expm1(mu)), lambda eta: jnp.logaddexp(0, eta))
        >>> round(jg.glm("y ~ 1", {"y": [0, 1, 5]}, family="poisson", link=softplus).fitted[0], 6).item()
        2.0
        """
        low, high = map(float, means)
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            etas = jnp.array([-0.5, 0.5])
            mus = inverse(etas)
            if not jnp.allclose(link(mus), etas, atol=1e-4):
                raise ValueError(f"Link {name!r} requires link(inverse(eta)) == eta, got {link(mus)} for eta={etas}.")
            if not ((low < mus) & (mus < high)).all():
                raise ValueError(
                    f"Link {name!r} maps eta={etas} to {mus}, outside means={means}. "
                    "Check that the arguments are in the order (link, inverse)."
                )
            eta_at_high = inf if mus[1] > mus[0] else -inf
            interior_etas = {mu: float(link(jnp.asarray(mu))) for mu in (0.0, 1.0) if low < mu < high}
        log_mean, log_complement = partial(_compute_log_mean, inverse), partial(_compute_log_complement, inverse)
        return cls(
            name, link, inverse, log_mean, log_complement, interior_etas | {low: -eta_at_high, high: eta_at_high}
        )

    def __repr__(self) -> str:
        return repr(self.name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return (as_link, (self.name,)) if _LINKS_BY_NAME.get(self.name) is self else super().__reduce_ex__(protocol)


def _compute_log_mean(inverse: Elementwise, eta: Array) -> Array:
    """Return log(mu), with mu clipped away from 0: one mean that underflows would make the total loss NaN."""
    mu = inverse(eta)
    return jnp.log(jnp.maximum(mu, jnp.finfo(mu.dtype).tiny ** 0.25))


def _compute_log_complement(inverse: Elementwise, eta: Array) -> Array:
    """Return log(1 - mu), with mu clipped away from 1."""
    mu = inverse(eta)
    return jnp.log1p(-jnp.minimum(mu, 1 - jnp.finfo(mu.dtype).epsneg))


def _log_logistic(eta: Array, sign: int = 1) -> Array:
    """Return log(1 / (1 + exp(-sign * eta))) without cancellation. Both signs reuse the same exp and log1p."""
    # With `abs` and `minimum` instead of `where`, autodiff would give the wrong derivatives at eta = 0.
    is_positive = eta > 0
    linear = jnp.where(is_positive, 0, eta) if sign > 0 else jnp.where(is_positive, -eta, 0)
    return linear - log1p(jnp.exp(jnp.where(is_positive, -eta, eta)))


def _cumulative_hazard(eta: Array) -> Array:
    return jnp.exp(jnp.minimum(eta, 40))  # the mean already rounds to 1, and the derivatives would overflow


def _log_cloglog(eta: Array) -> Array:
    series = eta - _cumulative_hazard(eta) / 2
    return jnp.where(eta < -18, series, jnp.log(-jnp.expm1(-_cumulative_hazard(jnp.maximum(eta, -19)))))


def _create_power_link(name: str, power: float, predictor: Elementwise, mean: Elementwise) -> Link:
    reference_etas = {0.0: 0.0, 1.0: 1.0, inf: inf} if power > 0 else {0.0: inf, 1.0: 1.0, inf: 0.0}
    if abs(power) == 1:
        reference_etas[-inf] = -inf  # negative means are possible too, so eta is unbounded
    return Link(
        name,
        predictor,
        mean,
        log_mean=lambda eta: log(eta) / power,
        log_complement=lambda eta: jnp.log1p(-mean(eta)),
        reference_etas=reference_etas,
        has_units=True,
    )


_PROBABILITY_ETAS = {0.0: -inf, 1.0: inf}

LOG = Link(
    "log",
    predictor=jnp.log,
    mean=jnp.exp,
    log_mean=lambda eta: eta,
    log_complement=lambda eta: jnp.log(-jnp.expm1(eta)),
    reference_etas={0.0: -inf, 1.0: 0.0, inf: inf},
)
LOGIT = Link(
    "logit",
    predictor=lambda mu: jnp.log(mu / (1 - mu)),
    mean=lambda eta: jnp.exp(_log_logistic(eta)),
    log_mean=_log_logistic,
    log_complement=lambda eta: _log_logistic(eta, -1),
    reference_etas=_PROBABILITY_ETAS,
)
PROBIT = Link(
    "probit",
    predictor=ndtri,
    mean=ndtr,
    log_mean=log_ndtr,
    log_complement=lambda eta: log_ndtr(-eta),
    reference_etas=_PROBABILITY_ETAS,
)
CLOGLOG = Link(
    "cloglog",
    predictor=lambda mu: jnp.log(-jnp.log1p(-mu)),
    mean=lambda eta: -jnp.expm1(-_cumulative_hazard(eta)),
    log_mean=_log_cloglog,
    log_complement=lambda eta: -_cumulative_hazard(eta),
    reference_etas=_PROBABILITY_ETAS,
)
IDENTITY = _create_power_link("identity", 1, lambda mu: mu, lambda eta: eta)
SQRT = _create_power_link("sqrt", 0.5, jnp.sqrt, jnp.square)
INVERSE = _create_power_link("inverse", -1, jnp.reciprocal, jnp.reciprocal)
INVERSE_SQUARE = _create_power_link("1/mu^2", -2, lambda mu: 1 / mu**2, lambda eta: 1 / jnp.sqrt(eta))

_LINKS_BY_NAME = {link.name: link for link in (LOG, IDENTITY, SQRT, LOGIT, PROBIT, CLOGLOG, INVERSE, INVERSE_SQUARE)}


def as_link(link: str | Link) -> Link:
    """Return `link` if it is a `Link`, or else the built-in link with that R name."""
    if isinstance(link, Link):
        return link
    check_choice("link", link, _LINKS_BY_NAME)
    return _LINKS_BY_NAME[link]
