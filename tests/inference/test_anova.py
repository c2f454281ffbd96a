"""Analysis of deviance tables, against R and independent refits."""

import numpy as np
import pandas as pd
import pytest
from inference_support import R_VALUES, fit_quine, simulate_zero_level
from scipy import stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg


def test_deviance_tables_refit_theta():
    fit = fit_quine("negative_binomial")
    assert_close(fit.anova()["deviance"], 2 * np.diff(R_VALUES["nb_added"]), 1e-6)
    assert_close(
        fit.drop1()["p_value"], stats.chi2.sf(2 * (fit.loglik - np.array(R_VALUES["nb_dropped"])), [1, 3, 1, 1]), 1e-6
    )


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize(
    ("terms", "data"),
    [
        (["1", "x", "I(2 * x)", "g"], simulate_frame("negative_binomial")),
        (["1", "g", "x"], simulate_zero_level("c")),
        (["0", "x", "z"], simulate_frame("negative_binomial")),
    ],
    ids=["aliased", "separated", "no intercept"],
)
def test_deviance_tables_match_independent_refits(family, terms, data):
    def fit_terms(terms):
        with ignore_glm_warnings():
            return jg.glm("y ~ " + " + ".join(terms), data, family=family)

    full, added = fit_terms(terms), [fit_terms(terms[: k + 1]) for k in range(len(terms))]
    assert_close(full.anova()["deviance"], 2 * np.diff([fit.loglik for fit in added]), 1e-6, 1e-7)
    assert_close(full.anova()["df"], -np.diff([fit.df_residual for fit in added]))
    dropped = [fit_terms([other for other in terms if other != term]) for term in terms[1:]]
    assert_close(full.drop1()["deviance"], [2 * (full.loglik - fit.loglik) for fit in dropped], 1e-6, 1e-7)


def test_deviance_tables_from_arrays_match_those_from_a_formula():
    data = simulate_frame("poisson").assign(one=1.0)
    array_fit = jg.glm_fit(data[["x", "one", "z"]], data["y"], family="poisson")
    formula_fit = jg.glm("y ~ x + z", data, family="poisson")
    pd.testing.assert_frame_equal(array_fit.anova(), formula_fit.anova())
    pd.testing.assert_frame_equal(array_fit.drop1(), formula_fit.drop1())


def test_tables_of_an_intercept_only_model_are_empty():
    null_fit = jg.glm("y ~ 1", simulate_frame("poisson"), family="poisson")
    assert null_fit.anova().empty
    assert null_fit.drop1().empty
    assert null_fit.vif().empty


def test_zero_dispersion_gives_no_p_values_or_quantile_residuals():
    fit = jg.glm("y ~ g", simulate_frame("gaussian").assign(y=0.0), family="gaussian")
    assert fit.anova()["p_value"].isna().all()
    with pytest.raises(ValueError, match="no residual variation"):
        fit.residuals("quantile")
