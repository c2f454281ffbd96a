"""Variance inflation factors and quantile residuals."""

import numpy as np
import pytest
from inference_support import QUINE, R_VALUES, fit_quine
from scipy import stats
from support import FAMILIES, assert_close, simulate_frame

import jaxglm as jg


def test_variance_inflation_matches_r():
    assert_close(fit_quine("poisson").vif(), R_VALUES["gvif"])
    with pytest.raises(ValueError, match="duplicate"):
        fit_quine("poisson", "Days ~ Sex + duplicate", QUINE.assign(duplicate=QUINE["Sex"])).vif()


def test_quantile_residuals_are_uniform_draws_within_the_cdf_jump():
    fit = fit_quine("negative_binomial")
    distribution = stats.nbinom(fit.theta, fit.theta / (fit.theta + fit.fitted))
    uniform = stats.norm.cdf(fit.residuals("quantile", seed=1))
    fractions = (uniform - distribution.cdf(QUINE["Days"] - 1)) / distribution.pmf(QUINE["Days"])
    assert_close(fractions, np.random.default_rng(1).random(146), 1e-6, 1e-8)


@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma", "tweedie", "gaussian"])
def test_quantile_residuals_of_a_true_model_are_normal(family):
    data = simulate_frame(family, 250)
    if family == "tweedie":  # at power 1.5 and dispersion 2, a Poisson(sqrt(mu)) sum of exponentials of mean sqrt(mu)
        sqrt_mu, rng = np.exp(0.6 + 0.2 * data["x"]), np.random.default_rng(1)
        data["y"] = rng.gamma(rng.poisson(sqrt_mu), sqrt_mu)
    fit = jg.glm("y ~ x + z + g", data, family=FAMILIES[family])
    assert stats.kstest(fit.residuals("quantile", seed=0), "norm").pvalue > 0.05
