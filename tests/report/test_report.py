"""Summaries and tables, as text and as HTML."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support import QUINE_FORMULA, ignore_glm_warnings, simulate_frame

import jaxglm as jg

QUINE = jg.datasets.load("quine")


def fit_quine(family, **options):
    return jg.glm(QUINE_FORMULA, QUINE, family=family, **options)


def normalize_whitespace(report):
    return " ".join(report.split())


@pytest.mark.parametrize(
    ("family", "expected_excerpts"),
    [
        (
            "poisson",
            [
                "-6.8081 -3.0646 -1.1189 1.8185 9.9091",
                "z value Pr(>|z|) (Intercept) 2.71538 0.06468 41.980 < 2e-16 ***",
                "SexM 0.16160 0.04253 3.799 0.000145 ***",
                "2073.53 on 145",
                "1696.71 on 139",
                "AIC: 2299.18",
                "Pearson/df: 13.167, deviance/df: 12.207",
            ],
        ),
        ("quasipoisson", ["t value", "SexM 0.1616 0.1543 1.047 0.297", "Dispersion: 13.16684", "AIC: NA"]),
        ("negative_binomial", ["Theta: 1.2749 (Std. Error 0.1610)", "mu + mu^2 / theta", "167.95 on 139"]),
    ],
)
def test_summary_matches_the_output_of_r(family, expected_excerpts):
    text = normalize_whitespace(fit_quine(family).summary())
    assert [excerpt for excerpt in expected_excerpts if excerpt not in text] == []


def test_summary_shows_and_names_robust_errors():
    fit = fit_quine("poisson")
    text = normalize_whitespace(fit.summary(type="HC3"))
    assert "with robust (HC3) standard errors" in text
    assert f"{fit.tidy(type='HC3').loc['EthN', 'se']:.4f}" in text
    assert "overdispersed" in text
    assert "too small" not in text
    with pytest.warns(jg.DataWarning, match="AgeF1, AgeF2, AgeF3"):
        assert "clustered by Age (4 clusters)" in fit.summary(cluster="Age")


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        (np.array(["no", "Yes"]), "y = 'no' (failure: 'Yes')"),
        (pd.Categorical(["well", "ill"], ["well", "ill"]), "y = 'ill' (failure: 'well')"),
        (np.array([False, True]), "y = 1 (True)"),
    ],
)
def test_reports_name_the_success_level(outcomes, expected):
    data = simulate_frame("binomial").assign(y=lambda frame: outcomes[frame["y"].to_numpy(int)])
    fit = jg.glm("y ~ x", data, family="binomial")
    fits = jg.glm_by("y ~ x", data, by="g", family="binomial")
    scan = jg.glm_scan("y ~ x", data, data[["z"]], family="binomial")
    for report in (fit.summary(), repr(fit), repr(fits), repr(scan)):
        assert f"Success: {expected}" in report


def test_overdispersion_note_appears_exactly_when_the_test_rejects():
    fits = [jg.glm("y ~ x", simulate_frame("poisson", seed=seed), family="poisson") for seed in range(30)]
    rejected = [fit.dispersion_test().p_value < 0.05 for fit in fits]
    assert ["overdispers" in fit.summary().lower() for fit in fits] == rejected
    assert 0 < sum(rejected) < 30
    assert "family='negative_binomial'" in fit_quine("poisson").summary()


def test_overdispersion_note_is_absent_where_the_test_does_not_apply():
    underdispersed = jg.glm("y ~ 1", {"y": [2, 3, 4, 3]}, family="negative_binomial")
    saturated = jg.glm("y ~ x", {"y": [2, 30], "x": [0, 1]}, family="poisson")
    for fit in (underdispersed, saturated, *map(fit_quine, ("quasipoisson", "negative_binomial", "gaussian"))):
        assert "overdispers" not in fit.summary().lower()
    assert "Theta is infinite" in underdispersed.summary()
    assert "Overdispersion was not checked: weights=" in fit_quine("poisson", weights=np.full(146, 2)).summary()


def test_summary_reports_dropped_rows_aliasing_and_separation():
    data = simulate_frame("poisson").assign(y=lambda d: d["y"] * (d["g"] != "c"), twice=lambda d: 2 * d["x"])
    data.loc[:2, "x"] = np.nan
    with ignore_glm_warnings():
        fit = jg.glm("y ~ x + twice + g", data, family="poisson", weights=1.0 * (data.index != 9))
    text = normalize_whitespace(fit.summary())
    for excerpt in ("76 (3 dropped for", "1 of weight zero", "twice NA NA", "not estimated: twice", "gc -Inf NA"):
        assert excerpt in text
    assert "Separation" in repr(fit)
    assert jg.table(fit).loc[["twice", "gc"]].squeeze().tolist() == ["NA", "-Inf"]


def test_summary_with_frequencies_is_that_of_repeated_rows():
    data = QUINE.assign(f=np.arange(146) % 3)
    actual = jg.glm(QUINE_FORMULA, data, family="poisson", frequencies="f").summary()
    expected = jg.glm(QUINE_FORMULA, data.loc[data.index.repeat(data["f"])], family="poisson").summary()
    assert actual[actual.index("Deviance") :] == expected[expected.index("Deviance") :]


def test_table_shows_coefficients_and_statistics_of_each_fit():
    poisson, small = fit_quine("poisson"), jg.glm("Days ~ Eth", QUINE, family="negative_binomial")
    table = jg.table(small, poisson, names=["small", "full"])
    assert table.loc["SexM"].to_dict() == {"small": "", "full": "0.162*** (0.0425)"}
    assert table.index[-5:].tolist() == ["Observations", "Theta", "Log-likelihood", "AIC", "BIC"]
    assert jg.table(poisson, exponentiate=True).loc["EthN", "poisson"] == "0.586*** [0.540, 0.637]"
    assert jg.table(poisson, poisson).columns.is_unique
    with pytest.raises(ValueError, match="different name"):
        jg.table(small, poisson, names=["one"])


def test_html_escapes_names():
    data = simulate_frame("negative_binomial").assign(**{"<b>": lambda d: "<b>" + d["g"]})
    fit = jg.glm("y ~ `<b>` + x", data, family="poisson")
    for result in (
        fit,
        fit.summary(),
        fit.tidy(),
        fit.anova(),
        fit.marginal_effects(),
        fit.wald_test("x", cluster="<b>"),
        jg.table(fit, names=["<b>"]),
    ):
        assert "<b>" not in result._repr_html_()
        assert "&lt;b&gt;" in result._repr_html_()


def test_pickled_results_render_the_same_html():
    fit = fit_quine("poisson")
    for result in (fit, fit.summary(), fit.dispersion_test()):
        assert pickle.loads(pickle.dumps(result))._repr_html_() == result._repr_html_()
