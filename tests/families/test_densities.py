"""NB1, modelled dispersion, and the families and links that users define."""

import json
import pickle
from functools import cache
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import lgamma
from jax.scipy import stats as jax_stats
from jax.scipy.special import xlogy
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, gammaln
from support import TESTS_DIRECTORY, assert_close, read_code_blocks, simulate_frame

import jaxglm as jg

if TYPE_CHECKING:
    from jax.typing import ArrayLike

EXPECTED = json.loads((TESTS_DIRECTORY / "families/data/expected.json").read_text())
QUINE = jg.datasets.load("quine").assign(Days=lambda data: data["Days"] // 4)
FORMULA = "Days ~ Eth + Age"


@pytest.mark.parametrize(("family", "shape"), [("negative_binomial", "theta"), ("negative_binomial1", "phi")])
def test_modelled_dispersion_matches_glmmtmb(family, shape):
    fit, expected = jg.glm(FORMULA, QUINE, family=family, dispersion_formula="~ Eth"), EXPECTED[family]
    assert_close(fit.loglik, expected["loglik"], 1e-8)
    assert_close(fit.coef, expected["coef"], atol=1e-4)
    assert_close(fit.se, expected["se"], 1e-3)
    mu, value = fit.fitted, fit.predict(type="dispersion")
    size = value if shape == "theta" else mu / value
    assert_close(fit.probabilities(counts=[3])[3], stats.nbinom.pmf(3, size, size / (size + mu)))
    assert_close(fit.residuals(), (QUINE["Days"] - mu) / np.sqrt(mu + mu**2 / size))
    assert f"with modelled {shape}" in fit.summary()


def test_a_group_without_overdispersion_has_an_infinite_theta():
    is_underdispersed = QUINE["Eth"] == "N"
    data = QUINE.assign(Days=QUINE["Days"].mask(is_underdispersed, 2 + QUINE.index % 2))
    with pytest.warns(jg.BoundaryWarning, match="Eth = 'N'.*dispersion part runs to inf"):
        fit = jg.glm(FORMULA, data, family="negative_binomial", dispersion_formula="~ Eth")
    assert list(fit.coef.index[fit.se.isna()]) == ["dispersion_EthN"]
    assert_close(
        fit.probabilities(counts=[2])[2][is_underdispersed], stats.poisson.pmf(2, fit.fitted[is_underdispersed])
    )


def test_nb1_is_a_constant_modelled_dispersion():
    fit = jg.glm(FORMULA, QUINE, family="negative_binomial1")
    constant, varying = (jg.glm(FORMULA, QUINE, family=fit.family, dispersion_formula=f) for f in ("~ 1", "~ Eth"))
    assert_close([*fit.se, fit.phi_se / fit.phi], constant.se, 1e-6)
    assert_close(fit.vcov("HC0"), constant.vcov("HC0").iloc[:5, :5], 1e-6)
    assert_close(fit.predict(se=True, interval="confidence"), constant.predict(se=True, interval="confidence"), 1e-6)
    assert_close(fit.residuals("quantile", seed=0), constant.residuals("quantile", seed=0), 1e-6)
    assert_close(jg.lr_test(fit, varying).p_value, stats.chi2.sf(2 * (varying.loglik - fit.loglik), 1))


@cache
def load_generalized_poisson():
    """Return an instance of the class in the documentation."""
    source = next(
        block for block in read_code_blocks("docs/likelihood-models.md") if "class GeneralizedPoisson" in block
    )
    assert len(source.splitlines()) < 20
    exec(source, namespace := {"jg": jg})
    return namespace["GeneralizedPoisson"]()


def test_the_generalised_poisson_fits_underdispersion_and_overdispersion():
    rng, is_overdispersed = np.random.default_rng(0), np.arange(200) % 2
    y = np.where(is_overdispersed, rng.negative_binomial(3, 0.4, 200), rng.binomial(10, 0.6, 200))
    data = {"y": y, "group": is_overdispersed}
    fit = jg.glm("y ~ group", data, family=load_generalized_poisson(), dispersion_formula="~ group")

    def compute_consul_loss(parameters, y):
        rate, lag = parameters
        total = np.maximum(rate + lag * y, 1e-9)
        return -(np.log(rate) + (y - 1) * np.log(total) - total - gammaln(y + 1)).sum()

    groups = [minimize(compute_consul_loss, [5, 0], y[is_overdispersed == k], "Nelder-Mead", tol=1e-10) for k in (0, 1)]
    assert_close(fit.loglik, -sum(group.fun for group in groups))
    assert_close(fit.predict(type="dispersion")[:2], [(1 - group.x[1]) ** -2 for group in groups], 1e-5)
    assert fit.predict(type="dispersion")[0] < 1 < fit.predict(type="dispersion")[1]
    assert_close(fit.probabilities(counts=range(100)).sum(axis=1), 1, 1e-5)  # the density is zero beyond its support
    assert_close(fit.simulate(200, seed=0).to_numpy()[is_overdispersed == 0].var(), y[is_overdispersed == 0].var(), 0.1)


def test_the_reported_dispersion_is_the_parameter_of_a_density():
    data, family = jg.datasets.load("quine"), load_generalized_poisson()
    fit = jg.glm("Days ~ Eth", data, family=family)
    expected = np.exp(fit.coef["dispersion_(Intercept)"])
    assert_close(fit.dispersion, expected)
    assert_close(jg.glm_many("~ Eth", data, data[["Days"]], family=family).dispersion, [expected])
    replicates = fit.bootstrap(5, seed=0)
    assert_close(replicates.dispersion, np.exp(replicates.coef["dispersion_(Intercept)"]))
    assert np.isnan(jg.glm("Days ~ Eth", data, family=family, dispersion_formula="~ Eth").dispersion)


class Beta(jg.Density):
    response_kind, links = "proportion", {"mean": "logit", "precision": "log"}

    def log_density(self, y, mu, precision):
        a, b = mu * precision, (1 - mu) * precision
        return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) + lgamma(precision) - lgamma(a) - lgamma(b)


def test_a_continuous_density_matches_scipy_and_rejects_count_methods():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = rng.beta(8 * expit(x), 8 * expit(-x))
    fit = jg.glm("y ~ x", {"y": y, "x": x}, family=Beta())

    def compute_loss(b):
        return -stats.beta.logpdf(y, *(np.exp(b[2]) * expit(np.outer([1, -1], b[0] + b[1] * x)))).sum()

    expected = minimize(compute_loss, [0, 0, 1])
    assert_close([*fit.coef, fit.loglik], [*expected.x, -expected.fun], 1e-4)
    assert_close(fit.residuals(), y - fit.fitted)
    assert "Response residuals" in fit.summary()
    assert fit.predict({"x": [9]}, interval="confidence")["upper"].item() < 1
    assert len(fit.plot().axes[0].collections[0].get_offsets()) == 100
    assert_close(pickle.loads(pickle.dumps(fit)).predict(), fit.fitted)
    for call, reason in [
        (fit.simulate, "only for counts"),
        (fit.probabilities, "applies to counts"),
        (fit.plot_roc, "binomial"),
        (lambda: fit.predict(interval="prediction"), "distribution function"),
        (lambda: fit.residuals("pearson"), r"variance\(\)"),
        (lambda: jg.glm("y ~ 1", {"y": [0, 0.5]}, family=Beta()), "strictly between 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()


class Student(jg.Density):
    response_kind, links, parameters = "real", {"mean": "identity", "scale": "log"}, ("df",)

    def log_density(self, y, mu, scale):
        return jax_stats.t.logpdf(y, self.df, mu, scale)


@pytest.mark.parametrize("unit", [1e-4, 1, 1e5])
def test_a_density_fit_is_equivariant_to_the_scale_of_the_response(unit):
    y = 3 + np.random.default_rng(0).standard_t(4, 100)
    fit = jg.glm("y ~ 1", {"y": y * unit}, family=Student(df=4.0))
    expected = stats.t.fit(y, fdf=4)[1:]
    assert fit.status == "ok"
    assert_close([fit.fitted[0] / unit, fit.predict(type="scale")[0] / unit], expected, 1e-3)


def test_lbfgs_reaches_the_same_maximum():
    data = {"y": np.random.default_rng(0).standard_t(4, 100)}
    newton, lbfgs = (jg.glm("y ~ 1", data, family=Student(df=4.0), solver=name) for name in ("auto", "lbfgs"))
    assert_close(lbfgs.tidy(), newton.tidy(), 1e-5)


class CustomQuasiPoisson(jg.Family):
    response_kind, estimates_dispersion = "count", True

    def variance(self, mu: ArrayLike):  # a name that only type checkers see
        return mu

    def unit_deviance(self, y, eta):
        mu = self.link.mean(eta)
        return 2 * (xlogy(y, y) - y * jnp.log(mu) - y + mu)


def test_a_user_defined_family_and_link_match_the_built_in_ones():
    data = simulate_frame("negative_binomial")
    custom = jg.glm("y ~ x + g", data, family=CustomQuasiPoisson(), link=jg.Link.of("custom", jnp.log, jnp.exp))
    built_in = jg.glm("y ~ x + g", data, family="quasipoisson")
    for name in ("coef", "se", "deviance", "null_deviance", "cooks", "aic"):
        assert_close(getattr(custom, name), getattr(built_in, name))
    assert_close(custom.predict(se=True, interval="confidence"), built_in.predict(se=True, interval="confidence"))
    with pytest.raises(ValueError, match="no probabilities"):
        custom.probabilities()


@pytest.mark.parametrize(
    ("base", "body", "message"),
    [
        (jg.Density, {}, r"define log_density\(self, y, mean\)"),
        (jg.Density, {"log_density": lambda self, y, mu, sd: y}, "exactly those arguments"),
        (jg.Density, {"log_density": lambda self, y, mu: np.log(mu)}, "jax.numpy"),
        (jg.Density, {"log_density": lambda self, y, mu: mu.sum()}, "one value for each row"),
        (jg.Density, {"links": ["log"]}, "each parameter to a link"),
        (jg.Density, {"links": {"mean": "log", "sd": "lg"}}, "Did you mean 'log'"),
        (jg.Density, {"links": {"mean": "log", "scale": "log"}, "starts": {"scal": 1}}, "Did you mean 'scale'"),
        (jg.Density, {"response_kind": "counts"}, "Did you mean 'count'"),
        (jg.Density, {"parameters": ("df",)}, r"Faulty\(df=...\)"),
        (jg.Family, {"variance": lambda self, mu: mu}, r"define unit_deviance\(self, y, eta\)"),
    ],
)
def test_an_invalid_family_definition_is_reported(base, body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.glm("Days ~ 1", QUINE, family=type("Faulty", (base,), body)())


def test_a_density_that_is_nowhere_finite_does_not_converge():
    class NonFinite(jg.Density):
        def log_density(self, y, mu):
            return jnp.log(-mu)

    with pytest.warns(jg.ConvergenceWarning, match="must be finite"):
        assert not jg.glm("Days ~ 1", QUINE, family=NonFinite()).converged


@pytest.mark.parametrize(
    ("functions", "message"),
    [((jnp.sqrt, jnp.exp), r"link\(inverse\(eta\)\) == eta"), ((jnp.sinh, jnp.arcsinh), "means=")],
)
def test_an_invalid_link_definition_is_reported(functions, message):
    with pytest.raises(ValueError, match=message):
        jg.Link.of("faulty", *functions)
