"""Wald tests, against R and closed forms."""

import numpy as np
import pytest
from inference_support import R_VALUES, fit_quine, simulate_zero_level
from support import assert_close, ignore_glm_warnings

import jaxglm as jg


def test_wald_tests_match_r():
    contrasts = [{"AgeF3": 1, "AgeF2": -1}, {"SexM": 1, "LrnSL": 1}]
    matrix = [[0, 0, 0, -1, 1, 0, 0], [0, 1, 0, 0, 0, 0, 1]]
    robust = fit_quine("poisson").wald_test(contrasts, value=[0.1, 0.5], type="HC3")
    scaled = fit_quine("quasipoisson").wald_test(matrix, value=[0.1, 0.5])
    assert_close([robust.statistic, robust.p_value], R_VALUES["wald_hc3"], 1e-6)
    assert_close([scaled.statistic, scaled.p_value], R_VALUES["wald_f"], 1e-6)


def test_wald_test_of_a_term_matches_its_quadratic_form():
    fit, age = fit_quine("poisson"), ["AgeF1", "AgeF2", "AgeF3"]
    assert_close(
        fit.wald_test("Age").statistic, fit.coef[age] @ np.linalg.solve(fit.vcov().loc[age, age], fit.coef[age])
    )
    single = fit.wald_test("SexM")
    assert_close([single.estimate, single.p_value], [fit.coef["SexM"], fit.p_value["SexM"]])


@pytest.mark.parametrize(
    ("contrast", "options", "message"),
    [
        ("age", {}, "Did you mean 'Age'"),
        ({"Age": 1}, {}, "no coefficient 'Age'"),
        ([1, 2], {}, "each of the 7"),
        (3, {}, "each of the 7"),
        (["Age", {"SexM": 1}], {}, "one form"),
        ({"SexM": np.nan}, {}, "finite"),
        ([{"SexM": 1}, {"SexM": 2}], {}, "follow from the others"),
        ("Age", {"value": [0, 1]}, "each of the 3"),
        ("Age", {"cluster": "Sex"}, "too few clusters"),
    ],
)
def test_wald_test_rejects_invalid_contrasts(contrast, options, message):
    with pytest.raises(ValueError, match=message):
        fit_quine("poisson").wald_test(contrast, **options)


def test_wald_test_rejects_a_separated_coefficient():
    with ignore_glm_warnings(), pytest.raises(ValueError, match="gc has none"):
        jg.glm("y ~ g", simulate_zero_level("c"), family="poisson").wald_test("g")
