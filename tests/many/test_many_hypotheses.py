"""`Fits.test` and `Fits.wald_test`, against single fits and edgeR."""

import numpy as np
import pandas as pd
import pytest
from many_support import NB, R_VALUES, ROW_COUNT, SAMPLES, TERMS, fit_single, simulate_responses
from scipy import stats
from support import assert_close, ignore_glm_warnings

import jaxglm as jg


def test_cox_reid_and_the_default_test_match_edger():
    with ignore_glm_warnings():  # unadjusted, the first theta is infinite
        unadjusted, adjusted = (
            jg.glm_many(TERMS, R_VALUES["samples"], R_VALUES["Y"], family=NB, cox_reid=flag) for flag in (False, True)
        )
    assert_close(adjusted.theta, R_VALUES["theta"], 1e-4)
    assert_close(1 / adjusted.theta, R_VALUES["profiled"], atol=5e-4)  # edgeR lets the means move within the adjustment
    assert_close(adjusted[2].coef, adjusted.coef.loc[2])
    for fits in (unadjusted, adjusted):
        assert_close(fits.test("~ x")["p_value"], stats.f.sf(np.array(R_VALUES["lr"]) / 2, 2, ROW_COUNT - 4), 1e-4)
    pd.testing.assert_frame_equal(adjusted.test("~ x", method="lr"), unadjusted.test("~ x", method="lr"))


@pytest.mark.parametrize("name", ["poisson", "quasipoisson", NB])
def test_tests_and_intervals_equal_those_of_single_fits(name):
    Y = simulate_responses(name)
    fits, fit = jg.glm_many(TERMS, SAMPLES, Y, family=name), fit_single(Y["b"], family=name)
    merged = fit_single(Y["b"], "~ x + I(g != 'a')", family=name)
    pairs = [
        (fits.test("~ x", method="lr"), jg.lr_test(fit_single(Y["b"], "~ x", family=name), fit)),
        (fits.test(contrast={"gb": 1, "gc": -1}, method="lr"), jg.lr_test(merged, fit)),
        (fits.wald_test("g"), fit.wald_test("g")),
        (fits.wald_test({"gb": 1, "gc": -1}), fit.wald_test({"gb": 1, "gc": -1})),
    ]
    for table, test in pairs:
        assert_close(table.loc["b", ["df", "statistic", "p_value"]], [test.df, test.statistic, test.p_value], 1e-6)
    assert ("p_adjusted" in fits.wald_test("g")) == (name != NB)
    rows = fits.tidy(level=0.9, exponentiate=True).query("model == 'b'")
    assert_close(rows[["lower", "upper"]], np.exp(fit.confint(0.9, method="wald")))


@pytest.mark.slow
def test_the_default_test_controls_type_1_error_where_wald_does_not():
    Y = jg.generators.NegativeBinomial(theta=5).sample(np.full((6, 4000), 50), seed=0)
    with ignore_glm_warnings():
        fits = jg.glm_many("~ treated", {"treated": [0, 1] * 3}, Y, family=NB)
    assert 0.035 < (fits.test("~ 1")["p_value"] < 0.05).mean() < 0.065
    assert (fits.p_value["treated"] < 0.05).mean() > 0.15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reduced": "~ z"}, "not nested"),
        ({"reduced": "~ g + x"}, "drops nothing"),
        ({}, "either reduced="),
        ({"reduced": "~ x", "contrast": "g"}, "not both"),
    ],
)
def test_an_invalid_null_model_raises(arguments, message):
    fits = jg.glm_many(TERMS, SAMPLES, simulate_responses(), family="poisson")
    with pytest.raises(ValueError, match=message):
        fits.test(**arguments)
