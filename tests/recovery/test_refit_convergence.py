"""A refit that did not converge, or whose precision was too low, is never reported as accurate."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg
from jaxglm.errors import Status
from jaxglm.execution import batch
from jaxglm.model import constrained_refit


@pytest.fixture
def fail_distant_refits(monkeypatch):
    """Return a function that makes a profile's refits fail if their loss exceeds that of `fit` by `max_increase`."""
    refit = constrained_refit.fit_batch

    def install_patch(fit, max_increase):
        def refit_or_fail(*arguments, **keywords):
            result = refit(*arguments, **keywords)
            is_distant = result.output.loss > fit._estimate.solution.output.loss + max_increase
            result.output.status[is_distant] = Status.NOT_CONVERGED
            return result

        monkeypatch.setattr(constrained_refit, "fit_batch", refit_or_fail)

    return install_patch


@pytest.mark.parametrize(("family", "method"), [("poisson", "confint"), ("negative_binomial", "confint_theta")])
def test_a_failed_refit_inside_a_profile_interval_gives_nan(family, method, fail_distant_refits):
    fit = jg.glm("y ~ x", simulate_frame(family), family=family)
    fail_distant_refits(fit, max_increase=1.0)
    with pytest.warns(jg.ConvergenceWarning, match="did not converge"):
        assert np.isnan(getattr(fit, method)()).all(axis=None)


def test_a_failed_refit_outside_a_profile_interval_changes_nothing(fail_distant_refits):
    fit = jg.glm("y ~ x", simulate_frame("poisson"), family="poisson")
    expected = fit.confint()
    fail_distant_refits(fit, max_increase=stats.chi2.ppf(0.95, 1) / 2 + 1e-3)
    assert_close(fit.confint(), expected, rtol=1e-6)


def test_a_profile_is_correct_where_the_default_start_is_infeasible():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 1, 25), rng.choice(list("abc"), 25)
    y, X = rng.poisson(3 * x * x), np.column_stack([x, g == "b", g == "c"])
    with pytest.warns(jg.BoundaryWarning):
        fit = jg.glm("y ~ x + g", {"x": x, "g": g, "y": y}, family="poisson", link="identity")
    intercept = fit.confint().at["(Intercept)", "lower"]

    def compute_deviance(coef):
        mu = np.maximum(intercept + X @ coef, 1e-12)
        return 2 * (special.xlogy(y, y / mu) - y + mu).sum()

    constraint = {"type": "ineq", "fun": lambda coef: intercept + X @ coef}
    expected = optimize.minimize(compute_deviance, [5, 1, 1], method="SLSQP", constraints=constraint, tol=1e-10)
    assert_close(expected.fun - fit.deviance, stats.chi2.ppf(0.95, 1), rtol=1e-5)


def test_cox_reid_reports_a_cycle_as_not_converged_and_damps_the_others():
    samples = {"x": [0.12573, -0.132105, 0.640423, 0.1049, -0.535669, 0.361595], "g": [0, 1] * 3}
    Y = np.array([[4, 1, 57, 0, 1, 3], [5, 9, 14, 3, 30, 6]]).T
    with ignore_glm_warnings():
        fits = jg.glm_many("~ x + g", samples, Y, family="negative_binomial", cox_reid=True)
    assert fits.status.tolist() == ["not_converged", "ok"]
    assert fits.theta.isna().tolist() == [True, False]


def simulate_weak_inflation(sample_count, row_count=40):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=row_count)})
    Y = rng.poisson(np.exp(0.5 + 0.5 * data[["x"]].to_numpy()), (row_count, sample_count))
    return data, Y * (rng.random(Y.shape) > 0.15)


@pytest.mark.parametrize("function_name", ["glm_many", "glm_by"])
def test_a_batch_of_zero_inflated_models_reaches_the_likelihood_of_single_fits(function_name):
    data, Y = simulate_weak_inflation(30)
    family = jg.ZeroInflated("poisson")
    stacked = pd.concat([data.assign(y=y, sample=index) for index, y in enumerate(Y.T)], ignore_index=True)
    with ignore_glm_warnings():
        if function_name == "glm_many":
            fits = jg.glm_many("~ x | x", data, Y, family=family)
        else:
            fits = jg.glm_by("y ~ x | x", stacked, by="sample", family=family)
        expected = [jg.glm("y ~ x | x", data.assign(y=y), family=family).loglik for y in Y.T]
    assert_close(fits.loglik, expected, rtol=0, atol=1e-5)


def test_a_parametric_bootstrap_runs_in_the_precision_of_its_fit(monkeypatch):
    precisions, solve = [], batch.solve_chunk

    def record_precision(*arguments, float32, device, **options):
        precisions.append(float32)
        return solve(*arguments, float32=float32, device=device, **options)

    monkeypatch.setattr(batch, "solve_chunk", record_precision)
    jg.glm("y ~ x", simulate_frame("poisson"), family="poisson", dtype="float32").bootstrap(
        5, kind="parametric", seed=0
    )
    assert precisions == [True]


def simulate_line(intercept, scale, row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "y": scale * (intercept + x + rng.normal(size=row_count))})


@pytest.mark.parametrize(
    ("intercept", "scale", "row_count"),
    [(1e9, 1, 200), (1e5, 1, 200), (0, 1e30, 200), (0, 1e-30, 200), (1e7, 1, 300_000)],
)
def test_float32_finishes_in_float64_where_it_would_lose_the_response(intercept, scale, row_count):
    data = simulate_line(intercept, scale, row_count)
    expected = stats.linregress(data["x"], data["y"])
    fit = jg.glm("y ~ x", data, family="gaussian", dtype="float32")
    assert fit.status == "ok"
    assert_close([fit.coef["x"], fit.se["x"]], [expected.slope, expected.stderr], rtol=1e-6, atol=0)


def test_float32_batches_finish_in_float64_where_they_would_lose_the_response():
    data = simulate_line(1e9, 1, 200)
    expected = stats.linregress(data["x"], data["y"])
    fits = jg.glm_many("~ x", data, data[["y"]], family="gaussian", dtype="float32")
    assert_close([fits.coef.at["y", "x"], fits.se.at["y", "x"]], [expected.slope, expected.stderr], rtol=1e-6)
    folds = jg.glm("y ~ x", data, family="gaussian", dtype="float32").loocv()
    assert_close(folds.coef.at[0, "x"], stats.linregress(data["x"][1:], data["y"][1:]).slope, rtol=1e-6)


def test_a_dispersion_test_raises_above_the_sample_limit():
    with pytest.raises(ValueError, match="limit is 200,000,000"):
        jg.glm("y ~ x", simulate_frame("poisson"), family="poisson").dispersion_test("bootstrap", n=10**10)
