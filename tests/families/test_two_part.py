"""Zero-inflated, hurdle and truncated models, against R and against textbook likelihoods.

The column count of the count part is static in the compiled program, so every model here has five count coefficients.
"""

import json
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit
from support import TESTS_DIRECTORY, assert_close, ignore_glm_warnings

import jaxglm as jg
from jaxglm.resampling.bootstrap import _compute_model_based_se
from jaxglm.resampling.refitted import Refits

EXPECTED = json.loads((TESTS_DIRECTORY / "families/data/expected.json").read_text())
ROW = np.arange(1, 147)
QUINE = jg.datasets.load("quine").assign(Days=lambda d: d["Days"] // 4, t=1 + ROW % 3, w=1 + ROW % 2, group=ROW % 20)
FORMULA = "y ~ x + u + g | x"


def simulate_data(seed=0, theta=None, log_odds=-0.6):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=180), "u": rng.random(180), "g": np.resize(list("abc"), 180)})
    mu = np.exp(1.3 + 0.3 * data["x"] + 0.3 * (data["g"] == "b"))
    y = rng.poisson(mu if theta is None else rng.gamma(theta, mu / theta))
    return data.assign(y=np.where(rng.random(180) < expit(log_odds + 0.6 * data["x"]), 0, y))


DATA, OVERDISPERSED = simulate_data(), simulate_data(theta=3)


@cache
def fit_poisson():
    return jg.zeroinfl(FORMULA, DATA, family="poisson")


@cache
def fit_negative_binomial():
    return jg.zeroinfl(FORMULA, OVERDISPERSED, family="negative_binomial")


def compute_parts(coef, data):
    eta = (
        coef[0]
        + coef[1] * data["x"]
        + coef[2] * data["u"]
        + coef[3] * (data["g"] == "b")
        + coef[4] * (data["g"] == "c")
    )
    return np.exp(eta.to_numpy()), expit(coef[5] + coef[6] * data["x"].to_numpy())


def compute_mean(coef, data):
    mu, excess = compute_parts(coef, data)
    return mu * (1 - excess)


def compute_pmf(coef, data, y):
    """Return the textbook zero-inflated probability. An eighth parameter is theta."""
    mu, excess = compute_parts(coef, data)
    count = stats.poisson.pmf(y, mu) if len(coef) == 7 else stats.nbinom.pmf(y, coef[7], coef[7] / (coef[7] + mu))
    return excess * (y == 0) + (1 - excess) * count


def compute_row_logliks(coef, data):
    return np.log(compute_pmf(coef, data, data["y"].to_numpy()) + 1e-300)


def maximize_loglik(data, start, fixed_indices=()):
    free = np.setdiff1d(np.arange(len(start)), fixed_indices)

    def compute_loss(values):
        coef = np.array(start, float)
        coef[free] = values
        return -compute_row_logliks(coef, data).sum()

    return -minimize(compute_loss, np.asarray(start, float)[free], method="SLSQP", tol=1e-10).fun


def compute_jacobian(function, coef, step=1e-4):
    return np.stack([function(coef + h) - function(coef - h) for h in step * np.eye(len(coef))], axis=-1) / (2 * step)


def compute_delta_se(function, fit):
    slopes = compute_jacobian(function, fit.coef.to_numpy())
    return np.sqrt(((slopes @ fit.vcov().to_numpy()) * slopes).sum(axis=-1))


@pytest.mark.parametrize("model", ["zeroinfl", "hurdle"])
def test_weights_offsets_and_sandwiches_match_pscl(model):
    fit = getattr(jg, model)(
        "Days ~ Eth + Age | Eth + offset(t / 4)", QUINE, family="poisson", weights="w", exposure="t"
    )
    expected = EXPECTED[model]
    assert_close(fit.loglik, expected["loglik"], 1e-9)
    assert_close(fit.coef, expected["coef"], 1e-5)
    assert_close(fit.se, expected["se"], 1e-4)
    assert_close(fit.tidy(type="HC0")["se"], expected["se_hc0"], 1e-4)
    assert_close(fit.tidy(cluster="group")["se"], expected["se_cluster"], 1e-4)
    assert_close(fit.residuals()[:5], expected["pearson"], 1e-5)
    assert_close(fit.predict(QUINE[:5]), fit.fitted[:5])


def test_frequencies_match_repeated_rows():
    data = OVERDISPERSED[:120].assign(n=np.resize([1, 2, 0, 3], 120))
    counted = jg.zeroinfl(FORMULA, data, family="negative_binomial", frequencies="n")
    repeated = jg.zeroinfl(FORMULA, data.loc[data.index.repeat(data["n"])], family="negative_binomial")
    for name in ("coef", "se", "theta", "theta_se", "bic", "pearson_chi2", "df_residual"):
        assert_close(getattr(counted, name), getattr(repeated, name))
    assert_close(counted.vcov("HC1"), repeated.vcov("HC1"))
    assert_close(counted.marginal_effects(), repeated.marginal_effects(), 1e-5)


def test_missing_values_aliases_and_a_formula_without_a_bar_match_explicit_models():
    data = DATA.assign(twice=2 * DATA["x"], v=DATA["u"].mask(DATA.index < 3))
    fit = jg.zeroinfl("y ~ x + twice + u + g | x + twice + v", data, family="poisson")
    plain = jg.zeroinfl("y ~ x + u + g | x + v", data[3:], family="poisson")
    assert list(fit.coef.index[fit.coef.isna()]) == ["count_twice", "zero_twice"]
    assert_close(fit.tidy().dropna(), plain.tidy())
    assert_close(fit.predict(data[3:9], se=True), plain.predict(data[3:9], se=True))
    same = (jg.hurdle(f"y ~ x + u + g{bar}", DATA, family="poisson").coef for bar in ("", " | x + u + g"))
    pd.testing.assert_series_equal(*same)


def test_negative_binomial_standard_errors_are_joint_with_theta():
    fit = fit_negative_binomial()
    coef = np.append(fit.coef, fit.theta)
    scores = compute_jacobian(lambda coef: compute_row_logliks(coef, OVERDISPERSED), coef)
    bread = np.linalg.inv(
        -compute_jacobian(
            lambda coef: compute_jacobian(lambda coef: compute_row_logliks(coef, OVERDISPERSED).sum(), coef), coef
        )
    )
    assert_close([*fit.se, fit.theta_se], np.sqrt(np.diag(bread)), 1e-4)
    assert_close(fit.vcov("HC0"), (bread @ scores.T @ scores @ bread)[:7, :7], 1e-3, 1e-7)
    mixed = _compute_model_based_se(
        Refits.from_estimate(fit._estimate), lambda p: 10 * p["zero_(Intercept)"] + p["theta"]
    )
    assert_close(mixed**2, [10, 1] @ bread[5::2, 5::2] @ [10, 1], 1e-3)  # as a studentized interval needs it
    assert_close(fit.wald_test("zero_x").p_value, fit.p_value["zero_x"])


def test_profile_limits_lower_the_likelihood_by_the_critical_value():
    fit = fit_poisson()
    limits = fit.confint().to_numpy()
    for term, side in [(1, 0), (5, 0), (6, 1)]:
        start = np.where(np.arange(7) == term, limits[term, side], fit.coef)
        assert_close(2 * (fit.loglik - maximize_loglik(DATA, start, [term])), stats.chi2.ppf(0.95, 1), 1e-5)


def test_the_interval_for_theta_refits_both_parts():
    fit = fit_negative_binomial()
    for theta in fit.confint_theta():
        assert_close(
            2 * (fit.loglik - maximize_loglik(OVERDISPERSED, [*fit.coef, theta], [7])), stats.chi2.ppf(0.95, 1), 1e-5
        )


def test_tables_of_deviance_are_likelihood_ratio_tests():
    fit = fit_poisson()
    constant = jg.zeroinfl("y ~ x + u + g | 1", DATA, family="poisson")
    dropped = fit.drop1()
    assert list(dropped.index) == ["count_x", "count_u", "count_g", "zero_x"]
    assert_close(dropped.loc["zero_x", "p_value"], jg.lr_test(constant, fit).p_value, 1e-6)
    without_g = maximize_loglik(DATA, fit.coef * [1, 1, 1, 0, 0, 1, 1], [3, 4])
    assert_close(dropped.loc["count_g", "deviance"], 2 * (fit.loglik - without_g), 1e-6)
    assert_close(fit.anova().loc["zero_x", "deviance"], dropped.loc["zero_x", "deviance"])


def test_nested_pairs_on_a_boundary_halve_the_p_value():
    plain = jg.glm("y ~ x + u + g", OVERDISPERSED, family="poisson")
    constant, inflated = (jg.zeroinfl(f"y ~ x + u + g | {zero}", OVERDISPERSED, family="poisson") for zero in "1x")
    for small, large in [(plain, constant), (inflated, fit_negative_binomial())]:
        assert_close(jg.lr_test(small, large).p_value, stats.chi2.sf(2 * (large.loglik - small.loglik), 1) / 2, atol=0)
    for small, large, reason in [
        (plain, inflated, "mean nothing"),
        (plain, fit_negative_binomial(), "several parameters"),
        (jg.hurdle(FORMULA, OVERDISPERSED, family="poisson"), inflated, "not nested"),
    ]:
        with pytest.raises(ValueError, match=reason):
            jg.lr_test(small, large)


@pytest.mark.parametrize("kind", ["response", "count", "zero", "link"])
def test_predictions_have_delta_method_errors(kind):
    fit, new = fit_poisson(), DATA[:6]

    def compute_prediction(coef):
        mu, excess = compute_parts(coef, new)
        return {"response": mu * (1 - excess), "count": mu, "zero": excess, "link": np.log(mu)}[kind]

    scale = {"zero": stats.logistic.ppf, "link": np.asarray}.get(kind, np.log)
    actual = fit.predict(new, type=kind, se=True, interval="confidence")
    assert_close(actual["fit"], compute_prediction(fit.coef.to_numpy()))
    assert_close(actual["se"], compute_delta_se(compute_prediction, fit), 1e-6)
    margin = stats.norm.ppf(0.975) * compute_delta_se(lambda coef: scale(compute_prediction(coef)), fit)
    assert_close(scale(actual[["lower", "upper"]]), scale(actual[["fit"]].to_numpy()) + np.outer(margin, [-1, 1]), 1e-6)


def test_the_fitted_distribution_is_the_textbook_one():
    fit = fit_negative_binomial()
    counts = np.arange(150)
    table = compute_pmf(np.append(fit.coef, fit.theta), OVERDISPERSED, counts[:, None]).T
    cdf = table.cumsum(axis=1)
    assert_close(fit.probabilities(counts=counts), table)
    assert_close(fit.predict(type="mode"), table.argmax(axis=1))
    assert_close(fit.predict(interval="prediction", level=0.8)["upper"], (cdf < 0.9).sum(axis=1))
    assert_close(fit.residuals(), (OVERDISPERSED["y"] - fit.fitted) / np.sqrt(table @ counts**2 - fit.fitted**2))
    step = OVERDISPERSED.index, OVERDISPERSED["y"]
    below = cdf[step] - stats.norm.cdf(fit.residuals("quantile", seed=0))
    assert ((below >= 0) & (below <= table[step])).all()
    draws = fit.simulate(500, seed=0).to_numpy()
    assert_close(np.bincount(draws.ravel())[:8] / draws.size, table.mean(axis=0)[:8], atol=0.005)


def test_marginal_effects_include_both_parts():
    def compute_average_slope(coef):
        return (
            compute_mean(coef, DATA.assign(x=DATA["x"] + 1e-4)) - compute_mean(coef, DATA.assign(x=DATA["x"] - 1e-4))
        ).mean() / 2e-4

    fit = fit_poisson()
    actual = fit.marginal_effects("x").iloc[0]
    assert_close(
        actual[["estimate", "se"]],
        [compute_average_slope(fit.coef.to_numpy()), compute_delta_se(compute_average_slope, fit)],
        1e-5,
    )


def test_reports_plots_and_pickling_support_two_parts():
    fit = fit_negative_binomial()
    assert f"Theta: {fit.theta:.5g}" in fit.summary()
    assert jg.table(fit).loc["zero_x"].item().startswith(f"{fit.coef['zero_x']:#.3g}")
    assert fit.vif().loc["zero_x", "gvif"] == pytest.approx(1)
    assert_close(pickle.loads(pickle.dumps(fit)).predict(DATA), fit.predict(DATA))
    expected = fit.rootogram().axes[0].lines[0].get_ydata() ** 2
    assert_close(expected[:-1], fit.probabilities(counts=range(len(expected) - 1)).sum())
    assert_close(expected.sum(), fit.nobs)
    assert fit.plot().axes[3].get_title() == "Response against fit"
    assert len(fit.plot_coefficients().axes[0].get_yticks()) == 5
    assert len(fit.mean_variance().plot().axes[0].lines) == 2


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda fit: fit.cooks, "only for exponential families"),
        (lambda fit: fit.vcov("HC3"), "use HC1"),
        (lambda fit: fit.vcov("expected"), "only for exponential families"),
        (lambda fit: fit.residuals("deviance"), "'quantile' or 'pearson'"),
        (lambda fit: fit.dispersion_test(), "lr_test"),
        (lambda fit: fit.zero_test(), "lr_test"),
        (lambda fit: fit.confint_theta(), "does not estimate theta"),
        (lambda fit: fit.predict(type="zero", interval="prediction"), "type='response'"),
        (lambda _: jg.hurdle(FORMULA, DATA, family="gamma"), "'poisson' or 'negative_binomial'"),
        (lambda _: jg.zeroinfl(FORMULA, DATA[DATA["y"] > 0], family="poisson"), "no zeros"),
        (lambda _: jg.glm("y ~ x", DATA, family=jg.ZeroTruncated()), "hurdle"),
        (lambda _: jg.glm("y ~ x", DATA.assign(y=1), family=jg.ZeroTruncated()), "1 in every row"),
    ],
)
def test_unsupported_calls_report_the_reason(call, reason):
    with pytest.raises(ValueError, match=reason):
        call(fit_poisson())


def test_folds_and_resamples_match_single_refits():
    fit, folds = fit_poisson(), DATA.index % 4
    refits = [jg.zeroinfl(FORMULA, DATA[folds != k], family="poisson") for k in range(4)]
    result = fit.kfold(folds=folds)
    assert_close(result.coef, [refit.coef for refit in refits])
    scores = [compute_row_logliks(refit.coef.to_numpy(), DATA[folds == k]) for k, refit in enumerate(refits)]
    assert_close(result.log_score, -np.mean(scores))
    assert_close(fit.loocv().coef.iloc[0], jg.zeroinfl(FORMULA, DATA[1:], family="poisson").coef)
    indices = np.random.default_rng(0).integers(180, size=(4, 180))
    expected = [jg.zeroinfl(FORMULA, DATA.iloc[rows], family="poisson").coef for rows in indices]
    assert_close(fit.bootstrap(indices=indices).coef, expected)


@pytest.mark.parametrize("kind", ["cases", "cluster", "bayesian", "parametric"])
def test_each_bootstrap_recovers_the_standard_errors(kind):
    fit, cluster = fit_poisson(), DATA.index // 2 if kind == "cluster" else None
    assert_close(fit.bootstrap(200, kind=kind, cluster=cluster, seed=0).se, fit.se, 0.3)


def test_bca_and_studentized_intervals_are_near_wald_intervals():
    fit = fit_poisson()
    boot, wald = fit.bootstrap(400, seed=0), fit.confint(method="wald")
    for method in ("bca", "studentized"):
        assert (boot.confint(method=method).sub(wald).div(fit.se, axis=0).abs() < 1).all(axis=None)


def test_a_truncated_model_is_the_count_part_of_a_hurdle():
    hurdle, positive = jg.hurdle(FORMULA, DATA, family="poisson"), DATA[DATA["y"] > 0]
    fit = jg.glm("y ~ x + u + g", positive, family=jg.ZeroTruncated())
    assert_close(fit.tidy(), hurdle.tidy()[:5], 1e-6)
    mu, link = fit.predict(type="count", se=True), fit.predict(type="link", se=True)
    assert_close(fit.fitted, mu["fit"] / -np.expm1(-mu["fit"]))
    assert_close(fit.loglik, np.log(stats.poisson.pmf(positive["y"], mu["fit"]) / stats.poisson.sf(0, mu["fit"])).sum())
    assert_close(mu["se"], link["se"] * mu["fit"])
    assert fit.simulate(20, seed=0).min(axis=None) == 1
    assert not fit.probabilities(counts=[0]).any(axis=None)


def test_a_vanishing_zero_part_leaves_the_plain_model():
    data = DATA.assign(y=np.where(DATA.index == DATA["x"].abs().argmin(), 0, 1 + DATA.index % 2))
    with pytest.warns(jg.BoundaryWarning, match="zero part vanishes"):
        fit = jg.zeroinfl(FORMULA, data, family="poisson")
    plain = jg.glm("y ~ x + u + g", data, family="poisson")
    assert (fit.status, fit.coef["zero_(Intercept)"]) == ("boundary", -np.inf)
    assert_close(fit.coef["zero_x"], 0)
    assert np.isnan(fit.p_value["zero_x"])
    assert_close(fit.tidy()[:5], plain.tidy(), 1e-6)
    assert_close(fit.tidy(type="HC0")[:5], plain.tidy(type="HC0"), 1e-6)
    assert_close(fit.predict(data[:5], se=True), plain.predict(data[:5], se=True), 1e-6)
    assert fit.predict(type="zero", se=True)["se"].isna().all()
    with pytest.warns(jg.BatchWarning, match="boundary"):
        folds = fit.kfold(folds=DATA.index % 4)
    refits = [jg.glm("y ~ x + u + g", data[DATA.index % 4 != k], family="poisson").coef for k in range(4)]
    assert_close(folds.coef.iloc[:, :5], refits, 1e-6, 1e-8)
    assert folds.unscored.empty


def test_a_level_without_excess_zeros_has_one_sided_limits():
    data = DATA.assign(y=np.where(DATA["g"] == "c", DATA["y"].clip(lower=1), DATA["y"]))
    with pytest.warns(jg.BoundaryWarning, match="g = 'c'.*zero part runs to -inf.*zero_gc"):
        fit = jg.zeroinfl("y ~ x + u + g | g", data, family="poisson")
    limits = fit.confint()
    assert limits.loc["zero_gc", "lower"] == fit.coef["zero_gc"] == -np.inf
    shifted = data.assign(b=data["g"] == "b", shift=(data["g"] == "c") * limits.loc["zero_gc", "upper"])
    constrained = jg.zeroinfl("y ~ x + u + g | b + offset(shift)", shifted, family="poisson")
    assert_close(2 * (fit.loglik - constrained.loglik), stats.chi2.ppf(0.95, 1), 1e-5)


def test_a_bounded_profile_deviance_gives_an_infinite_limit():
    with ignore_glm_warnings():
        fit = jg.zeroinfl("y ~ x + u + g | g", simulate_data(3, log_odds=-4.5), family="poisson")
    limits = fit.confint()
    assert np.isinf(limits[5:]).any(axis=None)
    assert (np.isinf(limits) | (limits.abs() < 15)).all(axis=None)


@pytest.mark.parametrize(("model", "value"), [("zeroinfl", 0), ("hurdle", 0), ("hurdle", 1)])
def test_a_level_of_one_value_is_fitted_exactly(model, value):
    level = DATA["g"] == "c"
    with pytest.warns(jg.BoundaryWarning, match="g = 'c'"):
        fit = getattr(jg, model)("y ~ x + u + g | g", DATA.assign(y=DATA["y"].mask(level, value)), family="poisson")
    rest = getattr(jg, model)("y ~ x + u + g + I(x^2) | g", DATA[~level], family="poisson")
    assert_close(fit.fitted[level], value)
    assert_close(fit.predict(DATA[level]), value)
    assert_close(fit.residuals()[level], 0, atol=1e-5)
    assert_close(fit.pearson_chi2, (fit.residuals() ** 2).sum())
    assert_close(rest.wald_test("count_I(x^2)").statistic, 2 * (rest.loglik - fit.loglik), 0.1)


def test_a_separated_zero_part_leaves_the_count_part():
    data = DATA.assign(y=np.where(DATA["x"] > 0, DATA["y"].clip(lower=1), 0))
    with pytest.warns(jg.BoundaryWarning, match="zero_x"):
        fit = jg.hurdle(FORMULA, data, family="poisson")
    truncated = jg.glm("y ~ x + u + g", data[data["y"] > 0], family=jg.ZeroTruncated())
    assert fit.coef["zero_x"] == np.inf
    assert_close(fit.tidy()[:5], truncated.tidy(), 1e-6)
    assert_close(fit.loglik, truncated.loglik)


def test_theta_at_infinity_gives_the_poisson_model():
    data = DATA.assign(y=DATA["y"].clip(upper=6))
    fit, poisson = (jg.zeroinfl(FORMULA, data, family=family) for family in ("negative_binomial", "poisson"))
    assert fit.theta == np.inf
    assert_close(fit.tidy(type="HC0"), poisson.tidy(type="HC0"), 1e-6)
    assert "zero-inflated Poisson fit" in " ".join(fit.summary().split())


def test_theta_at_zero_gives_the_logarithmic_series():
    y = np.resize([1, 1, 1, 1, 1, 1, 1, 2, 3, 60], 100)
    with pytest.warns(jg.BoundaryWarning, match="theta runs to 0"):
        fit = jg.glm("y ~ 1", {"y": y}, family=jg.ZeroTruncated("negative_binomial"))
    assert fit.theta < 1e-7
    assert 0 < fit.se.item() < 1
    series = minimize(lambda odds: -stats.logser.logpmf(y, expit(odds)).sum(), 3, method="Nelder-Mead")
    assert_close(fit.loglik, -series.fun, 1e-6)
    assert_close(fit.fitted, y.mean(), 1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_no_start_finds_a_higher_maximum(seed):
    data = simulate_data(seed, log_odds=-2.5)[:60]
    with ignore_glm_warnings():
        fit = jg.zeroinfl(FORMULA, data, family="poisson")
    assert fit.converged
    for zero in ([-1, 0], [-4, 2], [-4, -2]):
        assert maximize_loglik(data, [1.3, 0, 0, 0, 0, *zero]) < fit.loglik + 1e-6
