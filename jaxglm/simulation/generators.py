"""Count distributions for simulation studies, parameterised by their mean, each with its true variance function.

>>> import jaxglm as jg
>>> clustered = jg.generators.ClusteredPoisson(size=2)
>>> clustered.variance(10.0), clustered.sample([10.0, 20.0], seed=0).shape
(25.0, (2,))
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from math import inf, log1p, sqrt
from numbers import Real
from typing import Literal, Self, get_args, override

import numpy as np
from numpy.typing import ArrayLike

from jaxglm.arrays import Seed
from jaxglm.errors import check_choice, check_result_size, format_list
from jaxglm.families.counts import CountDistribution, draw_gamma_mixture
from jaxglm.fit import Fit
from jaxglm.inference.distribution import count_elements

type FloatOrArray = float | np.ndarray
type ClusterSizeDistribution = Literal["poisson", "geometric"]
type DrawFunction = Callable[[np.random.Generator, np.ndarray], ArrayLike]


def _check_parameter(name: str, value: object, is_valid: bool, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} must be {expected}, not {value!r}.")


def _compute_excess_dispersion(ratio: float) -> float:
    """Return `ratio - 1`, the variance in excess of Poisson's as a multiple of the mean."""
    _check_parameter("The dispersion of a Poisson mixture", ratio, 1 <= ratio < inf, "at least 1 (see UnderDispersed)")
    return ratio - 1


@dataclass(frozen=True)
class Generator:
    """Base class of the count distributions that `study` simulates from.

    A subclass is a frozen dataclass that defines `draw` and `variance`, and optionally `with_dispersion`.

    Examples
    --------
    >>> import jaxglm as jg
    >>> class DoubledPoisson(jg.generators.Generator):
    ...     def draw(self, rng, mu):
    ...         return 2 * rng.poisson(mu / 2)
    ...
    ...     def variance(self, mu):
    ...         return 2 * mu
    >>> DoubledPoisson().sample([4.0, 10.0], seed=0) % 2
    array([0, 0])
    """

    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        """Draw one count for each mean, without validating `mu`.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of random numbers.
        mu : numpy.ndarray
            The means. In a study their shape is (samples, rows).

        Returns
        -------
        numpy.ndarray
            Counts with the shape of `mu`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> import numpy as np
        >>> jg.generators.Poisson().draw(np.random.default_rng(0), np.ones((2, 3))).shape
        (2, 3)
        """
        raise NotImplementedError

    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        """Return the true variance at each mean.

        Parameters
        ----------
        mu : float or numpy.ndarray
            The means.

        Returns
        -------
        float or numpy.ndarray
            Variances with the shape of `mu`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.generators.NegativeBinomial(theta=2).variance(10.0)
        60.0
        """
        raise NotImplementedError

    def mean(self, mu: FloatOrArray) -> FloatOrArray:
        """Return the true mean, which is `mu` for every generator.

        Parameters
        ----------
        mu : float or numpy.ndarray
            The means.

        Returns
        -------
        float or numpy.ndarray
            `mu` itself.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.generators.ZeroInflated(zero=0.5).mean(10.0)
        10.0
        """
        return mu

    def sample(self, mu: ArrayLike, *, seed: Seed = None) -> np.ndarray:
        """Draw one count for each mean, from a seed.

        Parameters
        ----------
        mu : array_like
            The means, finite and non-negative.
        seed : int or numpy.random.Generator, optional
            The seed, or anything else that `numpy.random.default_rng` accepts.

        Returns
        -------
        numpy.ndarray
            Integer counts with the shape of `mu`.

        Raises
        ------
        ValueError
            If a mean is negative or not finite, or `mu` exceeds the size limit.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.generators.Poisson().sample([0.0, 5.0, 50.0], seed=0).shape
        (3,)
        """
        check_result_size("sample(mu)", count_elements(mu), "Pass fewer means at a time.")
        means = np.asarray(mu, float)
        if not (is_valid := np.isfinite(means) & (means >= 0)).all():
            raise ValueError(f"mu must be finite and non-negative, but contains {format_list(means[~is_valid])}.")
        return np.asarray(self.draw(np.random.default_rng(seed), means), np.int64)

    def with_dispersion(self, ratio: float, mu: float) -> Self:
        """Return a generator of the same class whose variance at `mu` is `ratio` times `mu`.

        Parameters
        ----------
        ratio : float
            The variance-to-mean ratio.
        mu : float
            The mean at which the ratio holds.

        Returns
        -------
        Generator
            A copy with its parameter changed. `Poisson` returns itself, as the reference in a grid of dispersions.

        Raises
        ------
        ValueError
            If the class has no dispersion parameter, or cannot attain `ratio`.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.generators.NegativeBinomial().with_dispersion(3, mu=10)
        NegativeBinomial(theta=5.0)
        """
        raise ValueError(f"{type(self).__name__} has no dispersion parameter. Pass one generator for each dispersion.")

    def parameters(self) -> dict[str, Real]:
        """Return the numeric parameters, which a study's grid may vary.

        Returns
        -------
        dict
            The value of each numeric field, by name.

        Examples
        --------
        >>> import jaxglm as jg
        >>> jg.generators.ClusteredPoisson(size=3).parameters()
        {'size': 3}
        """
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Real)}


@dataclass(frozen=True)
class Poisson(Generator):
    """Poisson counts, with variance mu.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.generators.Poisson().variance(10.0)
    10.0
    """

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        return rng.poisson(mu)

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        return self


@dataclass(frozen=True)
class ClusteredPoisson(Generator):
    """The sum of a Poisson number N of cluster sizes Z, with variance E[N] * E[Z**2].

    Parameters
    ----------
    size : float, default 2.0
        The mean cluster size, at least 1.
    sizes : {"poisson", "geometric"}, default "poisson"
        The distribution of Z: one plus a Poisson count, or geometric on 1, 2, ...

    Raises
    ------
    ValueError
        If a parameter is outside its range.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.generators.ClusteredPoisson(size=2, sizes="geometric").variance(10.0)
    30.0
    """

    size: float = 2.0
    sizes: ClusterSizeDistribution = "poisson"

    def __post_init__(self) -> None:
        _check_parameter("size", self.size, 1 <= self.size < inf, "at least 1")
        check_choice("sizes", self.sizes, get_args(ClusterSizeDistribution.__value__))

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        cluster_counts = rng.poisson(mu / self.size)
        return cluster_counts + draw_gamma_mixture(rng, cluster_counts * (self.size - 1), self._size_phi)

    @property
    def _size_phi(self) -> float:
        """The phi of the NB1 distribution of Z - 1."""
        return self.size - 1 if self.sizes == "geometric" else 0

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu / self.size * (self.size**2 + (self.size - 1) * (1 + self._size_phi))

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        half_excess = _compute_excess_dispersion(ratio) / 2
        return replace(self, size=half_excess + (1 if self.sizes == "geometric" else sqrt(half_excess**2 + 1)))


@dataclass(frozen=True)
class NegativeBinomial1(Generator):
    """The Poisson-gamma mixture with variance mu * (1 + phi) (NB1).

    Parameters
    ----------
    phi : float, default 1.0
        The excess variance as a multiple of the mean, non-negative. Zero gives Poisson counts.

    Raises
    ------
    ValueError
        If `phi` is negative or not finite.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.generators.NegativeBinomial1(phi=3).variance(10.0)
    40.0
    """

    phi: float = 1.0

    def __post_init__(self) -> None:
        _check_parameter("phi", self.phi, 0 <= self.phi < inf, "finite and non-negative")

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        return draw_gamma_mixture(rng, mu, self.phi)

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu * (1 + self.phi)

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        return replace(self, phi=_compute_excess_dispersion(ratio))


@dataclass(frozen=True)
class NegativeBinomial(Generator):
    """The Poisson-gamma mixture with variance mu + mu**2 / theta (NB2).

    Parameters
    ----------
    theta : float, default 1.0
        The shape of the gamma distribution, positive. Infinity gives Poisson counts.

    Raises
    ------
    ValueError
        If `theta` is not positive.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.generators.NegativeBinomial(theta=5).variance(10.0)
    30.0
    """

    theta: float = 1.0

    def __post_init__(self) -> None:
        _check_parameter("theta", self.theta, self.theta > 0, "positive")

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        return draw_gamma_mixture(rng, mu, mu / self.theta)

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu + mu**2 / self.theta

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        return replace(self, theta=inf if ratio == 1 else mu / _compute_excess_dispersion(ratio))


@dataclass(frozen=True)
class PoissonLognormal(Generator):
    """The Poisson-lognormal mixture, with variance mu + mu**2 * (exp(sigma**2) - 1).

    Parameters
    ----------
    sigma : float, default 0.5
        The standard deviation of the normal noise in the log mean, non-negative.

    Raises
    ------
    ValueError
        If `sigma` is negative or not finite.

    Examples
    --------
    >>> import jaxglm as jg
    >>> round(jg.generators.PoissonLognormal(sigma=0.5).variance(10.0))
    38
    """

    sigma: float = 0.5

    def __post_init__(self) -> None:
        _check_parameter("sigma", self.sigma, 0 <= self.sigma < inf, "finite and non-negative")

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        return rng.poisson(mu * rng.lognormal(-(self.sigma**2) / 2, self.sigma, np.shape(mu)))

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu + mu**2 * np.expm1(self.sigma**2)

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        return replace(self, sigma=sqrt(log1p(_compute_excess_dispersion(ratio) / mu)))


@dataclass(frozen=True)
class ZeroInflated(Generator):
    """A mixture of structural zeros and counts from `base`, with overall mean mu.

    Parameters
    ----------
    zero : float, default 0.2
        The probability of a structural zero, in [0, 1).
    base : Generator, default Poisson()
        The distribution of the other counts, which is drawn at mean mu / (1 - zero).

    Raises
    ------
    ValueError
        If `zero` is outside its range, or `base` is not a generator.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.generators.ZeroInflated(zero=0.5).variance(10.0)
    110.0
    """

    zero: float = 0.2
    base: Generator = Poisson()

    def __post_init__(self) -> None:
        _check_parameter("zero", self.zero, 0 <= self.zero < 1, "a probability in [0, 1)")
        _check_parameter("base", self.base, isinstance(self.base, Generator), "one of jaxglm.generators")

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        return self.base.draw(rng, mu / (1 - self.zero)) * (rng.random(np.shape(mu)) >= self.zero)

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return (1 - self.zero) * self.base.variance(mu / (1 - self.zero)) + mu**2 * self.zero / (1 - self.zero)

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        if self.base != Poisson():
            raise ValueError(f"Setting the dispersion requires base=Poisson(), not {self.base!r}. Vary 'zero' instead.")
        return replace(self, zero=_compute_excess_dispersion(ratio) / (ratio - 1 + mu))


@dataclass(frozen=True)
class UnderDispersed(Generator):
    """Binomial counts, with the smallest number of trials for which the variance is at least ratio * mu.

    Parameters
    ----------
    ratio : float, default 0.5
        The lower bound on the variance-to-mean ratio, in (0, 1).

    Raises
    ------
    ValueError
        If `ratio` is outside its range.

    Examples
    --------
    >>> import jaxglm as jg
    >>> print(jg.generators.UnderDispersed(ratio=0.5).variance(10.0))
    5.0
    """

    ratio: float = 0.5

    def __post_init__(self) -> None:
        _check_parameter("ratio", self.ratio, 0 < self.ratio < 1, "between 0 and 1")

    def _compute_trial_counts(self, mu: FloatOrArray) -> FloatOrArray:
        # The factor below 1 prevents rounding error from adding a trial.
        return np.maximum(np.ceil(mu / (1 - self.ratio) * (1 - 1e-12)), 1)

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        trial_counts = self._compute_trial_counts(mu)
        return rng.binomial(np.asarray(trial_counts, np.int64), mu / trial_counts)

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu * (1 - mu / self._compute_trial_counts(mu))

    @override
    def with_dispersion(self, ratio: float, mu: float) -> Self:
        return replace(self, ratio=ratio)


@dataclass(frozen=True)
class Fitted(Generator):
    """The count distribution that a fit estimated, at any mean.

    Parameters
    ----------
    fit : Fit
        A Poisson, quasi-Poisson, NB1 or NB2 fit. Quasi-Poisson counts are drawn from the NB1 of equal variance.

    Raises
    ------
    ValueError
        If `fit` is not a fit of one of those families.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Eth", jg.datasets.load("quine"), family="poisson")
    >>> print(jg.generators.Fitted(fit).variance(10.0))
    10.0
    """

    fit: Fit = field(repr=False)

    def __post_init__(self) -> None:
        _check_parameter("fit", type(self.fit), isinstance(self.fit, Fit), "a result of glm()")
        if not isinstance(self.fit.family, CountDistribution):
            raise ValueError(
                f"{self.fit.family!r} does not define a distribution of counts for each mean. Use fit.simulate()."
            )

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        return self.fit._estimate.family.draw(rng, mu, np.ones(1), self.fit.dispersion)

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return self.fit.dispersion * self.fit._estimate.family.variance(mu)


@dataclass(frozen=True)
class Custom(Generator):
    """Counts from a user-defined function.

    Parameters
    ----------
    function : callable
        `function(rng, mu)` returns non-negative integers with the shape of `mu`, and with those means.
    true_variance : callable, optional
        `true_variance(mu)` returns their variances. Without it, `variance` is NaN.

    Examples
    --------
    >>> import jaxglm as jg
    >>> doubled = jg.generators.Custom(lambda rng, mu: 2 * rng.poisson(mu / 2), lambda mu: 2 * mu)
    >>> doubled.variance(10.0)
    20.0
    """

    function: DrawFunction = field(repr=False)
    true_variance: Callable[[FloatOrArray], FloatOrArray] | None = field(default=None, repr=False)

    @override
    def draw(self, rng: np.random.Generator, mu: np.ndarray) -> np.ndarray:
        counts = np.asarray(self.function(rng, mu))
        if counts.shape != np.shape(mu) or not (np.isfinite(counts) & (counts >= 0) & (counts % 1 == 0)).all():
            raise ValueError(f"function(rng, mu) must return non-negative integers of shape {np.shape(mu)}, like mu.")
        return counts

    @override
    def variance(self, mu: FloatOrArray) -> FloatOrArray:
        return mu * np.nan if self.true_variance is None else self.true_variance(mu)
