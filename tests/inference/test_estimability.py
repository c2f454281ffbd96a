"""Tests of terms and contrasts when columns are aliased."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, simulate_frame

import jaxglm as jg

ROW_INDICES = np.arange(80)
DATA = simulate_frame("gaussian").assign(donor=np.array(list("pqrstuvw"))[ROW_INDICES // 10], ill=ROW_INDICES // 40)
COUNTS = pd.DataFrame({key: simulate_frame("poisson", seed=seed)["y"] for seed, key in enumerate("ab")})
parametrize_term_order = pytest.mark.parametrize("terms", ["x + ill + donor", "x + donor + ill"])


@parametrize_term_order
@pytest.mark.parametrize("contrast", ["ill", ["x", "ill"], {"ill": 1}, {"donort": 1, "donorq": -1}])
def test_a_confounded_term_cannot_be_tested(terms, contrast):
    fit = jg.glm(f"y ~ {terms}", DATA, family="gaussian")
    fits = jg.glm_many(f"~ {terms}", DATA, COUNTS, family="poisson")
    for run_test in (fit.wald_test, fits.wald_test, lambda contrast: fits.test(contrast=contrast)):
        with pytest.raises(ValueError, match=r"(ill, donor|donor, ill) are confounded.*Remove one"):
            run_test(contrast)


@parametrize_term_order
def test_estimable_contrasts_equal_those_of_a_full_rank_model(terms):
    fit, reference = (jg.glm(f"y ~ {rhs}", DATA, family="gaussian") for rhs in (terms, "x + donor"))
    for contrast in ("x", "donorq", {"donorv": 1, "donorw": -1}):
        assert_close(fit.wald_test(contrast).p_value, reference.wald_test(contrast).p_value)
    assert_close(fit.wald_test(["ill", "donor"]).p_value, reference.wald_test("donor").p_value)
    dropped, nested_test = fit.drop1(), fit.wald_test("donor")
    assert_close(dropped.loc["ill", ["df", "p_value"]], [0, np.nan])
    assert_close([nested_test.df, nested_test.p_value], [6, dropped.loc["donor", "p_value"]])


@parametrize_term_order
def test_a_batch_has_no_p_value_for_a_confounded_coefficient(terms):
    fits, reference = (jg.glm_many(f"~ {rhs}", DATA, COUNTS, family="poisson") for rhs in (terms, "x + donor"))
    estimable = ["(Intercept)", "x", "donorq", "donorr", "donors"]
    assert_close(fits.p_value.dropna(axis=1, how="all"), reference.p_value[estimable])
    assert fits.tidy().query("term == 'ill'")[["statistic", "p_value", "lower", "upper"]].isna().all(axis=None)
    assert_close(fits.test(contrast="x")["p_value"], reference.test(contrast="x")["p_value"])
    assert_close(fits["a"].coef, fits.coef.loc["a"])
    assert "Confounded with" in repr(fits)


def test_a_single_fit_has_no_p_value_for_a_term_that_a_nested_one_absorbs():
    fit = jg.glm("y ~ x + ill + donor", DATA, family="gaussian")
    assert fit.p_value.index[fit.p_value.isna()].tolist() == ["ill", "donorw"]
    assert "No test for ill" in repr(fit)
    assert fit.anova().loc["ill", "df"] == 1


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_a_redundant_column_is_reported_and_does_not_change_the_estimates(scale):
    data = DATA.assign(x=DATA["x"] * scale)
    fit, reference = (jg.glm(f"y ~ {terms}", data, family="gaussian") for terms in ("x + z + I(2 * x)", "x + z"))
    assert_close(fit.tidy()[:3], reference.tidy())
    assert "Confounded with I(2 * x), so not estimable separately: x." in " ".join(fit.summary().split())
    with pytest.raises(ValueError, match="confounded"):
        fit.wald_test("x")
    assert_close(fit.wald_test({"x": 1, "I(2 * x)": 2}).p_value, reference.p_value["x"])
    assert_close(fit.wald_test("z").p_value, reference.p_value["z"])


@pytest.mark.parametrize("cell", ["g == 'c' and ill == 1", "g == 'a' and ill == 1", "g == 'b' and ill == 0"])
def test_an_interaction_with_an_empty_cell_is_tested_on_its_estimable_contrasts(cell):
    fit = jg.glm("y ~ g * ill", DATA.query(f"not ({cell})"), family="gaussian")
    test = fit.wald_test("g:ill")
    assert_close([test.df, test.p_value], [1, fit.drop1().loc["g:ill", "p_value"]])
    assert fit.p_value.isna().tolist() == fit.coef.isna().tolist()
