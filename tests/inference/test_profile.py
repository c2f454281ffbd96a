"""Profile-likelihood intervals, against closed forms and independent refits."""

import numpy as np
import pytest
from inference_support import CRITICAL_DEVIANCE, fit_quine, simulate_zero_level
from scipy import stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg


def compute_deviance_increase(fit, X, y, column, value):
    """Return the deviance increase of an independent refit with the coefficient of `column` fixed at `value`."""
    with ignore_glm_warnings():
        refit = jg.glm_fit(np.delete(X, column, 1), y, family=fit.family, offset=value * X[:, column])
    return refit.deviance - fit.deviance


def build_separated_problem(kind):
    """Return the family, X and y of a problem with the given `kind` of separation."""
    data = simulate_zero_level({"zero baseline": "a"}.get(kind, "c"))
    X = np.column_stack([np.ones(80), data["x"], data["g"] == "b", data["g"] == "c"])
    if kind.startswith("zero"):
        return "poisson", X, data["y"].to_numpy()
    if kind == "quasi-complete":
        return "binomial", X, np.maximum(simulate_frame("binomial")["y"].to_numpy(), X[:, 3])
    return "binomial", X[:, :2], 1.0 * (X[:, 1] > 0.5)


@pytest.mark.parametrize("kind", ["zero level", "zero baseline", "quasi-complete", "complete"])
def test_profile_limits_are_one_sided_under_separation(kind):
    family, X, y = build_separated_problem(kind)
    with pytest.warns(jg.SeparationWarning):
        fit = jg.glm_fit(X, y, family=family)
    limits = fit.confint().to_numpy()
    assert (np.isinf(limits) == (limits == fit.coef.to_numpy()[:, None])).all()
    assert np.isinf(limits).sum() == np.isinf(fit.coef).sum() > 0
    for column, side in np.argwhere(np.isfinite(limits)):
        assert_close(compute_deviance_increase(fit, X, y, column, limits[column, side]), CRITICAL_DEVIANCE, 1e-6)


def test_profile_limit_ends_at_the_boundary():
    data = simulate_zero_level("c")
    with pytest.warns(jg.BoundaryWarning):
        fit = jg.glm("y ~ g - 1", data, family="poisson", link="identity")
    with pytest.raises(ValueError, match="undefined on the boundary"):
        fit.vif()
    limits = fit.confint()
    assert_close(limits.loc["gc"], [0, CRITICAL_DEVIANCE / 2 / (data["g"] == "c").sum()], 1e-6, 1e-8)
    y = data["y"][data["g"] == "a"]
    loglik_decreases = [stats.poisson.logpmf(y, [[y.mean()], [mu]]).sum(1) @ [1, -1] for mu in limits.loc["ga"]]
    assert_close(2 * np.array(loglik_decreases), CRITICAL_DEVIANCE, 1e-6)


def test_gaussian_profile_is_the_t_interval():
    fit = fit_quine("gaussian")
    assert_close(fit.confint(0.9)["upper"], fit.coef + stats.t.ppf(0.95, 139) * fit.se)
    assert_close(fit.tidy(method="profile"), fit.tidy())


def test_theta_limits_reach_the_critical_deviance():
    fit = fit_quine("negative_binomial")
    assert_close(
        [2 * (fit.loglik - fit_quine(jg.NegativeBinomial(theta)).loglik) for theta in fit.confint_theta()],
        CRITICAL_DEVIANCE,
        1e-6,
    )
    with pytest.raises(ValueError, match="does not estimate theta"):
        fit_quine("poisson").confint_theta()


@pytest.mark.parametrize("y", [[2, 3, 4, 3] * 10, [0, 1, 2, 3, 4, 6, 2, 5] * 5], ids=["at inf", "finite"])
def test_upper_theta_limit_is_infinite_if_poisson_is_not_rejected(y):
    fit = jg.glm("y ~ 1", {"y": y}, family="negative_binomial")
    lower, upper = fit.confint_theta()
    assert upper == np.inf
    assert_close(
        2 * (fit.loglik - stats.nbinom.logpmf(y, lower, lower / (lower + np.mean(y))).sum()), CRITICAL_DEVIANCE, 1e-6
    )
