"""Marginal effects and effect curves, against closed forms and differences of predictions."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg
from jaxglm.inference import margins
from jaxglm.inference.covariance import compute_covariance

DATA = simulate_frame("poisson").assign(year=2000 + np.arange(80) % 3, flag=np.arange(80) % 2 == 0)


def fit_poisson(formula, data=DATA, **options):
    return jg.glm(formula, data, family="poisson", **options)


def compute_average_change(fit, name, low, high):
    return (fit.predict(DATA.assign(**{name: high})) - fit.predict(DATA.assign(**{name: low}))).mean()


def compute_curve(fit, name):
    return margins.compute_effect_curve(compute_covariance(fit._estimate), name, 0.95)


@pytest.mark.parametrize("covariance_options", [{}, {"type": "HC2"}, {"cluster": np.arange(80) // 4}])
def test_effects_and_errors_match_closed_forms_with_interaction_and_exposure(covariance_options):
    fit = fit_poisson("y ~ x * flag", exposure="t")
    x, flag, t = (DATA[name].to_numpy(float) for name in ("x", "flag", "t"))

    def compute_effects(b):
        def compute_mean(flag):
            return t * np.exp(b[0] + b[1] * x + b[2] * flag + b[3] * x * flag)

        return np.array(
            [np.mean(compute_mean(flag) * (b[1] + b[3] * flag)), np.mean(compute_mean(1) - compute_mean(0))]
        )

    coef, table = fit.coef.to_numpy(), fit.marginal_effects(**covariance_options)
    jacobian = np.array([compute_effects(coef + 1e-20j * step).imag * 1e20 for step in np.eye(4)])
    assert table.index.tolist() == [("x", "slope"), ("flag", "TRUE - FALSE")]
    assert_close(table["estimate"], compute_effects(coef))
    assert_close(table["se"] ** 2, np.diag(jacobian.T @ fit.vcov(**covariance_options).to_numpy() @ jacobian), 1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "log(t) * g",
        "t + I(t^2) + t:x",
        "poly(t, 3)",
        "scale(t) + sqrt(t)",
        "ns(t, df = 3)",
        "bs(t, df = 4)",
        "t + offset(log(t))",
        "t + cut(t, c(0, 1, 3))",
    ],
)
def test_slopes_match_central_differences(terms):
    fit = fit_poisson(f"y ~ {terms}")
    actual = fit.marginal_effects("t")["estimate"]
    with ignore_glm_warnings():  # the finite-difference step leaves the range of a spline
        assert_close(actual, compute_average_change(fit, "t", DATA["t"] - 1e-6, DATA["t"] + 1e-6) / 2e-6, 1e-5)


def test_a_slope_includes_the_exposure_if_it_is_the_same_column():
    by_option, by_term = fit_poisson("y ~ log(t)", exposure="t"), fit_poisson("y ~ log(t) + offset(log(t))")
    assert_close(by_option.marginal_effects(), by_term.marginal_effects())


@pytest.mark.parametrize(
    ("terms", "predictor", "column", "values"),
    [
        ("g * x", "g", "g", "abc"),
        ("relevel(g, 'b')", "g", "g", "abc"),
        ("I(g == 'b') * x", "g", "g", "abc"),
        ("factor(year) * x", "factor(year)", "year", (2000, 2001, 2002)),
        ("cut(t, c(0, 1, 1.5, 3)) + x", "cut(t, c(0, 1, 1.5, 3))", "t", (0.5, 1.2, 2)),
    ],
)
def test_contrasts_are_differences_of_average_predictions(terms, predictor, column, values):
    fit = fit_poisson(f"y ~ {terms}")
    assert_close(
        fit.marginal_effects(predictor)["estimate"],
        [compute_average_change(fit, column, values[0], value) for value in values[1:]],
    )


def test_an_array_fit_matches_a_formula_fit_that_drops_missing_values():
    incomplete = DATA.assign(x=DATA["x"].where(DATA.index % 7 > 0))
    subset = incomplete.dropna()
    array_fit = jg.glm_fit(subset[["x", "z"]].assign(one=1), subset["y"], family="poisson")
    assert_close(array_fit.marginal_effects(), fit_poisson("y ~ x + z", incomplete).marginal_effects())
    assert_close(array_fit.marginal_effects()["estimate"], array_fit.coef[:2] * subset["y"].mean())


def test_effects_do_not_depend_on_the_block_size(monkeypatch):
    fit = fit_poisson("y ~ poly(x, 2) + g + factor(year)", exposure="t")
    expected = fit.marginal_effects()
    monkeypatch.setattr("jaxglm.tuning.AVERAGE_BLOCK_ELEMENTS", 30)
    pd.testing.assert_frame_equal(fit.marginal_effects(), expected, rtol=1e-7)


def test_a_separated_level_has_a_finite_contrast():
    with ignore_glm_warnings():
        fit = fit_poisson("y ~ g", DATA.assign(y=DATA["y"] * (DATA["g"] != "c")))
    assert_close(fit.marginal_effects().loc[("g", "c - a"), "estimate"], -DATA["y"][DATA["g"] == "a"].mean())


def test_a_nonestimable_contrast_is_nan_with_a_warning():
    fit = fit_poisson("y ~ g * flag", DATA.assign(flag=DATA["flag"] & (DATA["g"] != "c")))
    with pytest.warns(jg.DataWarning, match="gc:flagTRUE"):
        assert fit.marginal_effects()["estimate"].isna().tolist() == [False, True, True]


def test_an_unknown_or_absent_predictor_raises_value_error():
    with pytest.raises(ValueError, match="Did you mean 'year'"):
        fit_poisson("y ~ year").marginal_effects("Year")
    with pytest.raises(ValueError, match="need a predictor"):
        fit_poisson("y ~ 1").marginal_effects()


@pytest.mark.parametrize("step", ["ifelse(year >= 2001, 1, 0)", "sign(pmax(year - 2001, 0))", "I(year %/% 2)"])
def test_a_step_function_does_not_contribute_to_the_slope(step):
    fit = fit_poisson(f"y ~ year + {step}")
    assert_close(fit.marginal_effects()["estimate"], fit.coef["year"] * fit.fitted.mean())


def test_slope_errors_match_the_complex_step_jacobian():
    data = simulate_frame("binomial")
    fit = jg.glm("y ~ x * log(t) + I(t^2) + offset(t / 4)", data, family="binomial")
    x, t = data["x"].to_numpy(), data["t"].to_numpy()

    def compute_slope(b):
        mean = 1 / (1 + np.exp(-(b[0] + b[1] * x + (b[2] + b[4] * x) * np.log(t) + b[3] * t**2 + t / 4)))
        return np.mean(mean * (1 - mean) * ((b[2] + b[4] * x) / t + 2 * b[3] * t + 1 / 4))

    coef = fit.coef.to_numpy()
    gradient = np.array([compute_slope(coef + 1e-20j * step).imag * 1e20 for step in np.eye(5)])
    expected = [compute_slope(coef), np.sqrt(gradient @ fit.vcov().to_numpy() @ gradient)]
    assert_close(fit.marginal_effects("t")[["estimate", "se"]].iloc[0], expected, 1e-10)


def test_a_column_with_two_values_gets_a_contrast():
    data = DATA.assign(dose=np.where(DATA["flag"], 2.5, 1), one=1)
    expected = fit_poisson("y ~ flag + x").marginal_effects()
    for fit in (
        fit_poisson("y ~ log(dose) + x", data),
        jg.glm_fit(data[["one", "dose", "x"]], data["y"], family="poisson"),
    ):
        assert fit.marginal_effects().index.tolist() == [("dose", "2.5 - 1"), ("x", "slope")]
        assert_close(fit.marginal_effects(), expected)


def test_an_infinite_derivative_affects_only_its_predictor():
    fit = fit_poisson("y ~ sqrt(n) + x", DATA.assign(n=np.arange(80) % 4))
    with pytest.warns(jg.DataWarning, match=r"'n'.*sqrt\(n\) has no finite derivative"):
        table = fit.marginal_effects()
    assert_close(table["estimate"], [np.inf * fit.coef["sqrt(n)"], fit.coef["x"] * fit.fitted.mean()])
    assert table["se"].isna().tolist() == [True, False]


def test_an_infinite_derivative_outside_an_interaction_is_ignored():
    data = DATA.assign(n=np.arange(80) % 4, on=lambda d: (d["n"] > 0) * d["z"])
    fit = fit_poisson("y ~ sqrt(n):on", data)
    expected = (fit.fitted * fit.coef.iloc[1] * data["on"] / (2 * np.sqrt(data["n"].clip(1)))).mean()
    assert_close(fit.marginal_effects("n")["estimate"], expected)


def test_effects_under_separation_are_limits():
    data = simulate_frame("binomial").assign(exposed=np.arange(80) // 60, dose=np.maximum(np.arange(80) - 59, 0))
    data["y"] = np.maximum(data["y"], data["exposed"])
    subset_fit = jg.glm("y ~ x", data[:60], family="binomial")
    with ignore_glm_warnings():
        binary_fit, dose_fit = (jg.glm(f"y ~ {name} + x", data, family="binomial") for name in ("exposed", "dose"))
    slope = subset_fit.marginal_effects()["estimate"].item() * 60 / 80
    assert_close(binary_fit.marginal_effects()["estimate"], [1 - subset_fit.predict(data).mean(), slope], 1e-6)
    with pytest.warns(jg.DataWarning, match="'dose' are infinite or NaN"):
        assert_close(dose_fit.marginal_effects()["estimate"], [np.inf, slope], 1e-6)


@pytest.mark.parametrize("term", ["factor(year)", "C(year)", "relevel(factor(year), '2001')", "cut(year, 2)"])
def test_a_factor_term_can_be_selected_by_its_column_name(term):
    fit = fit_poisson(f"y ~ {term} * x")
    name = fit.marginal_effects().index[0][0]
    pd.testing.assert_frame_equal(fit.marginal_effects("year").loc["year"], fit.marginal_effects(name).loc[name])
    assert_close(compute_curve(fit, "year"), compute_curve(fit, name))


@pytest.mark.parametrize("terms", ["x + z", "x * g", "poly(x, 2) * z + offset(x * t / 9)", "I(x * z) + cut(x, 3)"])
def test_the_curve_is_the_average_prediction(terms):
    fit = fit_poisson(f"y ~ {terms}", exposure="t")
    curve = compute_curve(fit, "x")["estimate"].iloc[::40]
    assert_close(curve, [fit.predict(DATA.assign(x=x)).mean() for x in curve.index])


@pytest.mark.parametrize("terms", ["ns(day, 40)", "sin(day / 20) + log(day)", "floor(day / 300)", "day + I(day == 64)"])
def test_linear_interpolation_of_the_curve_matches_predictions(terms):
    day = (np.arange(1.0, 201) / 2) ** 1.5
    data = {"day": day, "y": np.random.default_rng(0).poisson(100 + 30 * np.sin(np.arange(200) / 3))}
    fit = fit_poisson(f"y ~ {terms}", data)
    curve, points = compute_curve(fit, "day")["estimate"], np.r_[day, np.linspace(day[0], day[-1], 5000)]
    expected = fit.predict({"day": points})
    assert_close(np.interp(points, curve.index, curve), expected, atol=0.01 * np.ptp(expected))


@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("poisson", "identity"), ("gamma", "inverse")])
def test_the_band_of_a_single_predictor_is_the_confidence_interval(family, link):
    fit = jg.glm("y ~ x", simulate_frame(family), family=family, link=link)
    curve = compute_curve(fit, "x")
    assert_close(curve, fit.predict({"x": curve.index.to_numpy()}, se=True, interval="confidence"))


def test_the_curve_of_a_factor_column_is_evaluated_at_its_levels():
    fit = fit_poisson("y ~ factor(year) + year:x")
    expected = [fit.predict(DATA.assign(year=year)).mean() for year in (2000, 2001, 2002)]
    assert_close(compute_curve(fit, "year")["estimate"], expected)


def test_an_effect_that_needs_an_out_of_range_mean_is_nan():
    data = pd.DataFrame({"x": np.r_[0:10, 10:20], "treated": np.repeat([1, 0], 10)})
    fit = fit_poisson("y ~ x + treated", data.assign(y=60 - 3 * data["x"] - 20 * data["treated"]), link="identity")
    with pytest.warns(jg.DataWarning, match="'treated'.*outside the range"):
        assert_close(fit.marginal_effects()["estimate"], [-3, np.nan])
    with pytest.warns(jg.DataWarning, match="'x'.*outside the range"):
        curve = compute_curve(fit, "x")
    assert curve.isna().all(axis=1).tolist() == (curve.index > 40 / 3).tolist()


def test_a_date_has_a_slope_per_day():
    data = DATA.assign(date=pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA["t"] * 100, "D"), day=DATA["t"] * 100)
    fit, expected = fit_poisson("y ~ poly(as.numeric(date), 2) + x", data), fit_poisson("y ~ poly(day, 2) + x", data)
    assert_close(fit.marginal_effects(), expected.marginal_effects())
    assert_close(compute_curve(fit, "date")[:3], compute_curve(expected, "day")[:3])


@pytest.mark.parametrize(
    ("terms", "equivalent"),
    [
        ("interaction(year, g)", "factor(year) * g"),
        ("C(year, contr.sum) * x + C(g, Sum)", "factor(year) * x + g"),
        ("factor(Q('year')) + g", "factor(year) + g"),
    ],
)
def test_effects_do_not_depend_on_the_coding(terms, equivalent):
    fit, expected = fit_poisson(f"y ~ {terms}"), fit_poisson(f"y ~ {equivalent}")
    pd.testing.assert_frame_equal(fit.marginal_effects(["year", "g"]), expected.marginal_effects(["year", "g"]))


def test_a_contrast_that_needs_an_unseen_combination_is_nan():
    fit = fit_poisson("y ~ interaction(g, flag) + x", DATA.assign(flag=DATA["flag"] & (DATA["g"] != "c")))
    with pytest.warns(jg.DataWarning, match="unseen level"):
        assert fit.marginal_effects()["estimate"].isna().tolist() == [False, True, True, False]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e9])
def test_a_slope_in_an_aliased_column_is_nan_at_any_scale(scale):
    fit = fit_poisson("y ~ a + b + z", DATA.assign(a=scale * DATA["x"], b=2 * scale * DATA["x"]))
    with pytest.warns(jg.DataWarning, match="could not estimate"):
        assert fit.marginal_effects()["estimate"].isna().tolist() == [True, True, False]


def test_a_slope_skips_imputed_rows():
    fit = fit_poisson("y ~ ifelse(is.na(x), 0, x)", DATA.assign(x=DATA["x"].where(DATA["flag"])))
    assert_close(fit.marginal_effects()["estimate"], fit.coef.iloc[1] * (fit.fitted * DATA["flag"]).mean())
    assert compute_curve(fit, "x").notna().all(axis=None)


def test_the_curve_of_a_separated_level_is_the_average_limit():
    data = DATA.assign(y=DATA["y"] * (DATA["g"] != "a"))
    with ignore_glm_warnings():
        fit = fit_poisson("y ~ g + x", data)
    assert_close(compute_curve(fit, "g")["estimate"], [fit.predict(data.assign(g=g)).mean() for g in "abc"])
    curve = compute_curve(fit, "x")["estimate"].iloc[::40]
    assert_close(curve, [fit.predict(data.assign(x=x)).mean() for x in curve.index])
