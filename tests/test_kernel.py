"""The public kernel against textbook log-densities, finite differences and loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from support import assert_close, simulate_frame

import jaxglm as jg
from jaxglm.kernel import Status

INVERSE_LINKS = {
    "log": jnp.exp,
    "identity": lambda eta: eta,
    "sqrt": jnp.square,
    "inverse": lambda eta: 1 / eta,
    "1/mu^2": lambda eta: eta**-0.5,
    "logit": lambda eta: 1 / (1 + jnp.exp(-eta)),
    "probit": ndtr,
    "cloglog": lambda eta: 1 - jnp.exp(-jnp.exp(eta)),
}
# For each family: the terms of the log-density that depend on the mean, and its links.
LOG_DENSITIES = {
    jg.Poisson(): (lambda y, mu: y * jnp.log(mu) - mu, "log identity sqrt"),
    jg.NegativeBinomial(2): (lambda y, mu: y * jnp.log(mu) - (y + 2) * jnp.log(mu + 2), "log identity sqrt"),
    jg.Gaussian(): (lambda y, mu: -((y - mu) ** 2) / 2, "identity log inverse"),
    jg.Binomial(): (lambda y, mu: y * jnp.log(mu) + (1 - y) * jnp.log(1 - mu), "logit probit cloglog log identity"),
    jg.Gamma(): (lambda y, mu: -y / mu - jnp.log(mu), "inverse log identity"),
    jg.InverseGaussian(): (lambda y, mu: -((y - mu) ** 2) / (2 * y * mu**2), "1/mu^2 inverse log identity"),
    jg.Tweedie(1.5): (lambda y, mu: -2 * y / mu**0.5 - 2 * mu**0.5, "log sqrt"),
}


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


def simulate_arrays(family, seed=0):
    data = simulate_frame(family, 40, seed)
    weights = np.where(data.index == 3, 0, data["t"])
    return np.c_[np.ones(40), data[["x", "z"]]], data["y"].to_numpy(), weights, np.linspace(0, 0.1, 40)


@pytest.mark.parametrize(
    ("family", "link"),
    [(family, link) for family, (_, links) in LOG_DENSITIES.items() for link in links.split()],
    ids=str,
)
def test_score_and_information_match_autodiff_of_the_log_density(family, link):
    X, y, weights, offset = simulate_arrays(family.name)
    coef = np.array([-0.7 if link == "log" else 0.5, 0.05, 0.1])
    family_with_link = family.replace(link=jg.Poisson(link=link).link)

    def compute_loglik(coef, y):
        return weights @ LOG_DENSITIES[family][0](y, INVERSE_LINKS[link](X @ coef + offset))

    @jax.jit
    def compute_pairs(coef):
        arguments, hessian = (family_with_link, X, y, coef, weights, offset), jax.hessian(compute_loglik)
        return [
            (jg.kernel.score(*arguments), jax.grad(compute_loglik)(coef, y)),
            (jg.kernel.information(*arguments, kind="observed"), -hessian(coef, y)),
            (jg.kernel.information(*arguments), -hessian(coef, INVERSE_LINKS[link](X @ coef + offset))),
        ]

    for actual, expected in compute_pairs(coef):
        assert_close(actual, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("family", "sources"),
    [
        (jg.Poisson(), ["poisson"]),
        (jg.Binomial(link="cloglog"), ["binomial"]),
        (jg.NegativeBinomial(), ["negative_binomial", "binomial"]),  # 0/1 counts give theta = inf
    ],
    ids=str,
)
def test_first_and_second_derivatives_in_the_data_match_finite_differences(family, sources):
    """The first by reverse mode and the second by forward over reverse, as `jax.hessian` takes them."""

    def sum_outputs(*data):
        result = jg.kernel.fit(family, *data)
        return result.coef.sum() + result.deviance / 10 + (0 if result.theta is None else 1 / result.theta)

    @jax.jit
    def compute_derivatives(data, direction):
        (value, gradient), (_, hessian_product) = jax.jvp(jax.value_and_grad(sum_outputs, range(4)), data, direction)
        return value, *(sum(map(jnp.vdot, parts, direction, strict=True)) for parts in (gradient, hessian_product))

    for source in sources:
        data, rng = simulate_arrays(source), np.random.default_rng(0)
        for perturbed_index in range(4):
            direction = [rng.normal(size=part.shape) * (index == perturbed_index) for index, part in enumerate(data)]
            direction[1] *= data[1] > (
                family.support[1] == 1
            )  # a response on the boundary of the support has no central difference
            direction[2] *= data[2] > 0
            below, at, above = (
                np.array(
                    compute_derivatives(
                        tuple(a + step * d for a, d in zip(data, direction, strict=True)), (*direction,)
                    )
                )
                for step in (-1e-4, 0, 1e-4)
            )
            assert np.isfinite(at).all()
            assert_close(at[1:], (above - below)[:2] / 2e-4, rtol=1e-4, atol=1e-6)


def test_derivatives_in_a_fixed_theta_match_finite_differences():
    def fit_slope(theta):
        return jg.kernel.fit(jg.NegativeBinomial(theta), *simulate_arrays("negative_binomial")).coef[1]

    (values, first), (_, second) = jax.jit(
        jax.vmap(lambda theta: jax.jvp(jax.value_and_grad(fit_slope), [theta], [1.0]))
    )(np.array([1.999, 2, 2.001, np.inf]))
    assert_close([first[1], second[1]], [(values[2] - values[0]) / 2e-3, (first[2] - first[0]) / 2e-3], rtol=1e-5)
    assert_close([values[3], first[3]], [jg.kernel.fit(jg.Poisson(), *simulate_arrays("negative_binomial")).coef[1], 0])


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-7), (np.float32, 1e-3)])
def test_a_batch_keeps_its_dtype_and_equals_single_fits(dtype, rtol):
    samples = [simulate_arrays(source, seed) for source in ("negative_binomial", "binomial") for seed in range(10)]
    stacked = (np.array(part, dtype) for part in zip(*samples, strict=True))
    batch = jax.vmap(lambda *data: jg.kernel.fit(jg.NegativeBinomial(), *data))(*stacked)
    assert batch.coef.dtype == batch.deviance.dtype == batch.theta.dtype == dtype
    assert batch.status.tolist() == [Status.OK] * 20
    for index, (X, y, weights, offset) in enumerate(samples):
        fit = jg.glm_fit(X, y, family="negative_binomial", weights=weights, offset=offset)
        actual = [*batch.coef[index], batch.deviance[index], batch.theta[index], batch.theta_se[index]]
        assert_close(actual, [*fit.coef, fit.deviance, fit.theta, fit.theta_se], rtol=rtol, atol=rtol / 10)


@pytest.mark.parametrize(
    ("transform_data", "status"),
    [
        (lambda X, y: (X, y), Status.OK),
        (lambda X, y: (X * [1, 1e9, 1e-9], y), Status.OK),
        (lambda X, y: (X[:, [0, 1, 1]], y), Status.RANK_DEFICIENT),
        (lambda X, y: (np.c_[X[:, :2], np.arange(40) < 8], y * (np.arange(40) >= 8)), Status.SEPARATION),
        (lambda X, y: (X, y - 1), Status.STALLED),
        (lambda X, y: (X, y * np.nan), Status.STALLED),
    ],
)
def test_status_identifies_each_failure(transform_data, status):
    assert jg.kernel.fit(jg.Poisson(), *transform_data(*simulate_arrays("poisson")[:2])).status == status


def test_maximum_on_a_boundary_has_boundary_status():
    X = np.c_[np.ones(5), np.arange(5)]
    result = jg.kernel.fit(jg.Poisson(link="identity"), X, np.array([0, 0, 1, 4, 5]))
    assert result.status == Status.BOUNDARY
    assert_close(result.coef[0], 0)


@pytest.mark.parametrize(
    "setting", [jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")], ids=["rank", "dtype"]
)
def test_fit_traces_under_strict_promotion_settings(setting):
    with setting:
        result = jax.eval_shape(jg.kernel.fit, jg.NegativeBinomial(), *simulate_arrays("poisson"))
    assert result.coef.shape == (3,)


def test_invalid_arguments_raise_descriptive_errors():
    X, y, *_ = simulate_arrays("poisson")
    with pytest.raises(TypeError, match="family object"):
        jg.kernel.fit("poisson", X, y)
    with pytest.raises(ValueError, match=r"X must have shape .* got \(40, 3\) and \(39,\)"):
        jg.kernel.fit(jg.Poisson(), X, y[1:])
    with pytest.raises(ValueError, match="theta=2"):
        jg.kernel.score(jg.NegativeBinomial(), X, y, np.zeros(3))
    with pytest.raises(ValueError, match="kind 'fisher'"):
        jg.kernel.information(jg.Poisson(), X, y, np.zeros(3), kind="fisher")
