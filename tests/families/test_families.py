"""The families' elementwise functions against mpmath and SciPy."""

import pickle
from itertools import product
from typing import get_args

import jax
import mpmath
import numpy as np
import pytest
from scipy import stats
from support import FAMILIES, assert_close

import jaxglm as jg
from jaxglm.families import _FAMILIES_BY_NAME, FamilyName, LinkName
from jaxglm.families.links import _LINKS_BY_NAME

COUNTS = [0, 1, 2, 7, 9, 100, 1e6, 1e12]
THETAS = [0.01, 0.5, 1, 7.9, 8.1, 1e3, 1e8, 1e15]


@pytest.fixture(autouse=True)
def enable_high_precision():
    with jax.enable_x64(True), mpmath.workdps(80):
        yield


def compute_log_density(family, y, eta):
    return family.saturated(y, 1.0, 1.0) - family.unit_deviance(y, eta) / 2


def compute_exact_log_pmf(y, eta, alpha):
    y, mu, theta, loggamma = mpmath.mpf(y), mpmath.exp(eta), 1 / mpmath.mpf(alpha), mpmath.loggamma
    log_coefficient = loggamma(y + theta) - loggamma(theta) - loggamma(y + 1)
    return log_coefficient + y * mpmath.log(mu / (mu + theta)) - theta * mpmath.log1p(mu / theta)


def build_grid(*other_axes):
    """Return rows of (y, eta, *other_axes), with means both near to and far from y."""
    return np.array(
        [(y, np.log(ratio * (y + 0.5)), *rest) for y, ratio, *rest in product(COUNTS, [1e-3, 1.1, 50], *other_axes)]
    )


@pytest.mark.parametrize("order", [0, 1, 2])
def test_the_negative_binomial_log_pmf_and_its_shape_derivatives_match_mpmath(order):
    def evaluate(y, eta, alpha):
        return compute_log_density(jg.NegativeBinomial().with_shape(alpha), y, eta)

    for _ in range(order):
        evaluate = jax.grad(evaluate, 2)
    points = np.vstack([build_grid(1 / np.array(THETAS)), [(0, 30, 0.5), (2, 400, 0.5)]])
    expected = [mpmath.diff(compute_exact_log_pmf, tuple(point), (0, 0, order)) for point in points]
    assert_close(jax.jit(jax.vmap(evaluate))(*points.T), expected, rtol=1e-9)


@pytest.mark.parametrize("family", [jg.Poisson(), jg.NegativeBinomial(np.inf)], ids=str)
def test_poisson_and_infinite_theta_give_the_poisson_log_pmf(family):
    expected = [mpmath.mpf(y) * eta - mpmath.exp(eta) - mpmath.loggamma(y + 1) for y, eta in build_grid()]
    assert_close(jax.jit(compute_log_density)(family, *build_grid().T), expected, rtol=1e-12)


@pytest.mark.parametrize("family", [jg.Poisson(), jg.NegativeBinomial(2)], ids=str)
def test_the_log_pmf_is_accurate_for_a_count_far_below_its_mean(family):
    eta = np.array([20.0, 30.0, 45.0])
    expected = [compute_exact_log_pmf(1, value, getattr(family, "alpha", 1e-40)) for value in eta]
    assert_close(jax.jit(compute_log_density)(family, np.ones(3), eta), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("link", "exact_probability"),
    [
        ("logit", lambda eta, y: 1 / (1 + mpmath.exp(-eta if y else eta))),
        ("probit", lambda eta, y: mpmath.ncdf(eta if y else -eta)),
        ("cloglog", lambda eta, y: -mpmath.expm1(-mpmath.exp(eta)) if y else mpmath.exp(-mpmath.exp(eta))),
    ],
)
def test_binomial_log_probabilities_are_accurate_in_both_tails(link, exact_probability):
    points = np.array(list(product([0, 1], [-700, -38, -21, -18.5, -5, 0, 5, 21, 38])))
    expected = [mpmath.log(exact_probability(eta, y)) for y, eta in points]
    assert_close(jax.jit(jg.Binomial(link=link).unit_deviance)(*points.T) / -2, expected, rtol=1e-9, atol=1e-15)


# Each at a weight of 4 and a dispersion of 2, where the family uses them.
DISTRIBUTIONS = [
    (jg.Poisson(), 3.0, stats.poisson(3)),
    (jg.QuasiPoisson(), 3.0, stats.nbinom(3, 1 / 2)),
    (jg.NegativeBinomial(2), 3.0, stats.nbinom(2, 2 / 5)),
    (jg.NegativeBinomial(np.inf), 3.0, stats.poisson(3)),
    (jg.Gaussian(), 3.0, stats.norm(3, 0.5**0.5)),
    (jg.Gamma(), 3.0, stats.gamma(2, scale=3 / 2)),
    (jg.InverseGaussian(), 3.0, stats.invgauss(3 / 2, scale=2)),
    (jg.Binomial(), 0.3, stats.rv_discrete(values=(np.arange(5) / 4, stats.binom.pmf(range(5), 4, 0.3)))),
]


def draw_and_check_cdf(family, mean):
    mu, weights = np.full(50_000, mean), np.full(50_000, 4.0)
    sample = family.draw(np.random.default_rng(0), mu, weights, 2.0)
    points = np.quantile(sample, [0.01, 0.3, 0.6, 0.99], method="lower")
    cumulative = family.cdf(points, mu[:4], weights[:4], 2.0)
    assert_close((sample <= points[:, None]).mean(axis=1), cumulative, atol=0.01)
    return sample, points, cumulative


@pytest.mark.parametrize(
    ("family", "mean", "distribution"), DISTRIBUTIONS, ids=lambda value: getattr(value, "name", "")
)
def test_draws_and_distribution_functions_match_scipy(family, mean, distribution):
    _, points, cumulative = draw_and_check_cdf(family, mean)
    assert_close(cumulative, distribution.cdf(points))


def test_tweedie_draws_have_the_stated_moments():
    sample, *_ = draw_and_check_cdf(jg.Tweedie(1.5), 3.0)
    assert_close([sample.mean(), sample.var()], [3, 3**1.5 / 2], rtol=0.03)


@pytest.mark.parametrize("family", [jg.Tweedie(1.5), *(family for family, *_ in DISTRIBUTIONS)], ids=str)
def test_draws_are_independent_of_chunking(family):
    mu, rng = np.full((3, 5), 0.6), np.random.default_rng(0)
    chunks = [family.draw(rng, chunk, np.ones(5), 2.0) for chunk in (mu[:1], mu[1:])]
    assert_close(np.concatenate(chunks), family.draw(np.random.default_rng(0), mu, np.ones(5), 2.0))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=str)
def test_families_are_immutable_values(family):
    assert {family} == {pickle.loads(pickle.dumps(family)), jax.tree.map(float, family)}
    with pytest.raises(AttributeError, match="cannot be changed"):
        family.link = None


@pytest.mark.parametrize(
    ("family", "value"), [(jg.NegativeBinomial, 0), (jg.NegativeBinomial, np.nan), (jg.Tweedie, 0.5)]
)
def test_an_out_of_range_parameter_is_rejected(family, value):
    with pytest.raises(ValueError, match="must be"):
        family(value)


@pytest.mark.parametrize("value", [-2.0, np.array(-2.0), np.float32(-2), [1, -2], np.array([np.nan, -2]), np.nan, "2"])
@pytest.mark.parametrize("family", [jg.NegativeBinomial, jg.NegativeBinomial1, jg.Tweedie])
def test_an_invalid_parameter_is_rejected_in_any_container(family, value):
    with pytest.raises(ValueError, match="must be a"):
        family(value)


def test_a_family_copies_an_array_parameter():
    values = np.array([1.0, 2.0])
    family = jg.NegativeBinomial1(phi=values)
    values[:] = 0
    assert family.phi.tolist() == [1, 2]


@pytest.mark.parametrize("trials", [1e8, 3e9, 1e13])
def test_the_binomial_cdf_approaches_the_normal_one_for_many_trials(trials):
    std = (trials * 0.3 * 0.7) ** 0.5
    successes = np.rint(0.3 * trials + std * np.array([-2, 0, 1]))
    actual = jg.Binomial().cdf(successes / trials, np.array(0.3), np.array([trials]), 1.0)
    np.testing.assert_allclose(actual, stats.norm.cdf((successes + 0.5 - 0.3 * trials) / std), atol=1 / std)


def test_fractional_trial_counts_are_reported_with_their_index():
    with pytest.raises(ValueError, match=r"Binomial.draw requires integer weights.*2 values.*weights\[1\]=2.5"):
        jg.Binomial().draw(np.random.default_rng(0), np.full(3, 0.5), np.array([1, 2.5, 0.5]), 1.0)


def test_the_literal_types_list_every_family_and_link_name():
    assert set(get_args(FamilyName.__value__)) == set(_FAMILIES_BY_NAME)
    assert set(get_args(LinkName.__value__)) == set(_LINKS_BY_NAME)
