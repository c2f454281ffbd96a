"""Predictions, their intervals, probabilities and simulation."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import FAMILIES, assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg
from jaxglm import tuning


def fit_simulated(family, row_count=80, **options):
    data = simulate_frame(family, row_count)
    return jg.glm("y ~ x + z + g", data, family=FAMILIES[family], **options), data


def build_reference_distribution(fit, mu):
    return {
        "poisson": lambda: stats.poisson(mu),
        "negative_binomial": lambda: stats.nbinom(fit.theta, fit.theta / (fit.theta + mu)),
        "quasipoisson": lambda: stats.nbinom(mu / (fit.dispersion - 1), 1 / fit.dispersion),
        "gamma": lambda: stats.gamma(1 / fit.dispersion, scale=mu * fit.dispersion),
        "binomial": lambda: stats.bernoulli(mu),
    }[fit.family.name]()


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial"])
def test_probabilities_and_mode_match_scipy(family):
    fit, data = fit_simulated(family)
    expected = build_reference_distribution(fit, fit.fitted.to_numpy()[:, None]).pmf(np.arange(40))
    assert_close(fit.probabilities(data, range(40)), expected)
    assert_close(fit.probabilities(), expected[:, : int(data["y"].max()) + 1])
    assert_close(fit.predict(type="mode"), expected.argmax(axis=1))


def test_probabilities_in_several_blocks_match_scipy():
    fit, _ = fit_simulated("poisson")
    new = simulate_frame("poisson", 3000)
    assert len(new) * 100 > tuning.HOST_BLOCK_ELEMENTS
    assert_close(
        fit.probabilities(new, range(100)), stats.poisson.pmf(np.arange(100), fit.predict(new).to_numpy()[:, None])
    )


def test_binomial_predictions_use_the_trial_counts():
    data = simulate_frame("poisson").assign(n=20 + np.arange(80) % 3)
    fit = jg.glm("cbind(y, n - y) ~ x", data, family="binomial")
    expected = stats.binom.pmf(np.arange(23), data[["n"]], fit.fitted.to_numpy()[:, None])
    assert_close(fit.probabilities(), expected)
    assert_close(fit.predict(type="mode") * data["n"], expected.argmax(axis=1))
    assert_close(
        fit.predict(interval="prediction")["upper"] * data["n"], (expected.cumsum(axis=1) < 0.975).sum(axis=1), atol=1
    )


@pytest.mark.parametrize("covariance_options", [{}, {"vcov_type": "HC3"}, {"cluster": np.arange(80) // 4}])
def test_confidence_interval_with_exposure_matches_the_closed_form(covariance_options):
    fit, data = fit_simulated("quasipoisson", exposure="t")
    X = np.column_stack([np.ones(80), data["x"], data["z"], data["g"] == "b", data["g"] == "c"])
    mu = 3 * np.exp(X @ fit.coef)
    se = np.sqrt(
        np.diag(
            X
            @ fit.vcov(covariance_options.get("vcov_type"), cluster=covariance_options.get("cluster")).to_numpy()
            @ X.T
        )
    )
    ratio = np.exp(stats.t.ppf(0.95, 75) * se)
    expected = np.column_stack([mu, mu * se, mu / ratio, mu * ratio])
    assert_close(
        fit.predict(data.assign(t=3), se=True, interval="confidence", level=0.9, **covariance_options), expected
    )
    assert_close(fit.predict(data, exposure=3), mu)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negative_binomial", "gamma"])
def test_prediction_limits_are_quantiles_of_the_mixture(family):
    fit, _ = fit_simulated(family)
    new = pd.DataFrame({"x": [0, 1, 3, 6, 10, 14], "z": 0.5, "g": "a"})
    link, limits = fit.predict(new, type="link", se=True), fit.predict(new, interval="prediction")
    normal_quantiles = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    mixture = build_reference_distribution(fit, np.exp(link["fit"].to_numpy() + np.outer(normal_quantiles, link["se"])))
    for column, probability in (("lower", 0.025), ("upper", 0.975)):
        assert (mixture.cdf(limits[column]).mean(axis=0) > probability - 5e-4).all()
        assert (mixture.cdf(limits[column] - fit.family.is_discrete).mean(axis=0) < probability + 5e-4).all()


def test_gaussian_prediction_interval_matches_the_closed_form():
    fit, _ = fit_simulated("gaussian")
    margin = stats.t.ppf(0.975, 75) * np.sqrt(fit.dispersion * (1 + fit.hat))
    assert_close(fit.predict(interval="prediction")["upper"], fit.fitted + margin)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gamma", "tweedie"])
def test_prediction_intervals_cover_new_responses(family):
    fit, _ = fit_simulated(family, 250)
    new = simulate_frame(family, 1000, seed=1)
    limits = fit.predict(new, interval="prediction", level=0.8)
    coverages = [
        new["y"].between(limits["lower"], limits["upper"], inclusive).mean() for inclusive in ("neither", "both")
    ]
    assert coverages[0] < 0.85
    assert coverages[1] > 0.75


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial", "gamma"])
def test_missing_values_give_nan_rows_and_empty_frames_give_no_rows(family):
    fit, data = fit_simulated(family)
    new = data[:3].assign(x=[0, np.nan, 1], g=["a", "b", None]).set_axis(list("pqr"))
    calls = [lambda rows, kind=kind: fit.predict(rows, se=True, interval=kind) for kind in ("confidence", "prediction")]
    if fit.family.is_discrete:
        calls += [fit.probabilities, lambda rows: fit.predict(rows, type="mode").to_frame()]
    for call in calls:
        assert_close(call(new).loc[["p"]], call(new[:1]))
        assert call(new).loc[["q", "r"]].isna().all(axis=None)
        assert len(call(new[:0])) == 0


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_a_separated_level_predicts_zero(family):
    data = simulate_frame("negative_binomial")
    with ignore_glm_warnings():
        fit = jg.glm("y ~ x + g", data.assign(y=data["y"] * (data["g"] != "c")), family=family)
    subset_fit = jg.glm("y ~ x + g", data[data["g"] != "c"], family=family)
    new = pd.DataFrame({"x": 1.0, "g": ["b", "c"]})
    for interval in ("confidence", "prediction"):
        assert_close(fit.predict(new, interval=interval)[:1], subset_fit.predict(new[:1], interval=interval), 1e-6)
        assert_close(fit.predict(new, interval=interval)[1:], [[0, np.nan, np.nan]])
    assert_close(fit.probabilities(new, [0, 1]).loc[1], [1, 0])
    assert not fit.simulate(5, seed=0)[data["g"] == "c"].any(axis=None)


def test_a_nonestimable_prediction_is_nan_with_a_warning():
    data = simulate_frame("poisson").assign(high=lambda d: (d["z"] > 0.5) & (d["g"] != "c"))
    with pytest.warns(jg.DataWarning, match="rows 1 are NaN.*gc:highTRUE"):
        actual = jg.glm("y ~ g * high", data, family="poisson").predict({"g": ["c", "c"], "high": [False, True]})
    assert_close(actual, [data["y"][data["g"] == "c"].mean(), np.nan])


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negative_binomial", "binomial", "gamma"])
def test_simulate_has_the_fitted_moments(family):
    fit, _ = fit_simulated(family)
    draws, expected = fit.simulate(2000, seed=0), build_reference_distribution(fit, fit.fitted)
    standardized = (draws.to_numpy().T - expected.mean()) / expected.std()
    assert_close([standardized.mean(), standardized.var()], [0, 1], atol=0.02)
    pd.testing.assert_frame_equal(fit.simulate(3, seed=0), draws.iloc[:, :3])


def test_simulate_repeats_rows_by_frequency():
    fit, data = fit_simulated("poisson", frequencies=np.arange(80) % 3)
    assert fit.simulate(seed=0).index.equals(data.index.repeat(np.arange(80) % 3))


def test_invalid_arguments_raise_value_error():
    (fit, data), (gaussian, _), (quasi, _) = map(fit_simulated, ("poisson", "gaussian", "quasipoisson"))
    for call, message in [
        (lambda: fit.predict(type="links"), "Did you mean 'link'"),
        (lambda: fit.predict(type="mode", se=True), "does not support se=True"),
        (lambda: fit.predict(type="mode", interval="confidence"), "does not support interval='confidence'"),
        (lambda: fit.predict(type="link", interval="prediction"), "does not support interval='prediction'"),
        (lambda: fit.predict(interval="prediction", level=95), "between 0 and 1"),
        (lambda: fit.predict(exposure=2), "pass the data"),
        (lambda: fit.probabilities(data, [0.5]), "whole numbers"),
        (lambda: fit.probabilities(data, range(10**7)), "fewer counts"),
        (lambda: fit.simulate(10**8), "fewer at a time"),
        (lambda: gaussian.predict(type="mode"), "applies to counts"),
        (quasi.probabilities, "no probabilities"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("family", "link", "x"),
    [("gamma", "inverse", 40), ("poisson", "identity", -40), ("poisson", "sqrt", -40), ("binomial", "log", 40)],
)
def test_a_mean_out_of_range_is_nan_with_a_warning(family, link, x):
    fit, new = jg.glm("y ~ x", simulate_frame(family), family=family, link=link), {"x": [0, x]}
    assert_close(fit.predict(new, type="link", se=True)["fit"], fit.coef.iloc[0] + fit.coef["x"] * np.array([0, x]))
    calls = [partial(fit.predict, se=True, interval=interval) for interval in ("confidence", "prediction")]
    if fit.family.is_discrete:
        calls += [fit.probabilities, partial(fit.predict, type="mode", interval="prediction")]
    for call in calls:
        with pytest.warns(jg.DataWarning, match="rows 1 are NaN: they are outside the range"):
            result = call(new)
        assert result.loc[1].isna().all()
        assert_close(result[:1], call({"x": [0]}))


def test_rows_on_a_boundary_are_in_range():
    data = {"x": np.arange(10) / 3 + 0.7, "y": [0, 0, 0, 0, 1, 3, 4, 7, 8, 12]}
    with ignore_glm_warnings():
        fit = jg.glm("y ~ x", data, family="poisson", link="identity")
    assert fit.fitted[0] == 0
    assert_close(fit.predict(data), fit.fitted)


def test_a_confidence_interval_is_clipped_at_a_pole_of_the_link():
    fit = jg.glm("y ~ x", simulate_frame("gaussian"), family="gaussian", link="inverse")
    pole = -fit.coef.iloc[0] / fit.coef["x"]
    result = fit.predict({"x": [pole - 0.01, pole + 0.01]}, interval="confidence")
    assert result["fit"].between(result["lower"], result["upper"]).all()
    assert [result["upper"][0], result["lower"][1]] == [np.inf, -np.inf]


def test_a_prediction_copies_the_index():
    fit, data = fit_simulated("poisson")
    fit.predict(data).index.name = fit.predict(se=True).index.name = "row"
    assert data.index.name is fit.predict().index.name is None


@pytest.mark.parametrize(("response", "options"), [("cbind(y, n - y)", {}), ("I(y / n)", {"weights": "n"})])
def test_trial_counts_are_read_from_new_rows(response, options):
    data = simulate_frame("poisson").assign(n=20 + np.arange(80) % 3)
    fit = jg.glm(f"{response} ~ x", data, family="binomial", **options)
    assert_close(fit.predict(data, type="mode", interval="prediction"), fit.predict(type="mode", interval="prediction"))
    assert_close(fit.probabilities(data), stats.binom.pmf(np.arange(23), data[["n"]], fit.fitted.to_numpy()[:, None]))
    assert_close(fit.probabilities(data[["x"]])[1], fit.fitted)
    missing = fit.predict(data[:2].assign(n=[20, np.nan]), interval="prediction")
    assert missing.isna().to_numpy().tolist() == [[False, False, False], [False, True, True]]


def test_zero_inflated_standard_errors_match_closed_forms():
    data = simulate_frame("poisson").assign(y=lambda d: d["y"] * (d.index % 3 > 0))
    fit = jg.zeroinfl("y ~ x | x", data, family="poisson")
    X, zeros = np.column_stack([np.ones(80), data["x"]]), np.zeros((80, 2))
    count, zero = np.exp(X @ fit.coef[:2]), special.expit(X @ fit.coef[2:])
    gradients = {
        "count": count[:, None] * np.hstack([X, zeros]),
        "zero": (zero * (1 - zero))[:, None] * np.hstack([zeros, X]),
        "response": (count * (1 - zero))[:, None] * np.hstack([X, -zero[:, None] * X]),
    }
    for kind, gradient in gradients.items():
        expected = np.sqrt(np.vecdot(gradient @ fit.vcov().to_numpy(), gradient))
        assert_close(fit.predict(type=kind, se=True)["se"], expected, 1e-12, 0)
