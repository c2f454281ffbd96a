"""Model-based and sandwich covariances, against R and closed forms."""

import numpy as np
import pytest
from inference_support import CRITICAL_DEVIANCE, QUINE, R_VALUES, fit_quine, simulate_zero_level
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg


def test_sandwiches_match_r():
    fit = fit_quine("poisson")
    assert_close(fit.tidy(type="HC2")["se"], R_VALUES["hc2"])
    with pytest.warns(jg.DataWarning, match="AgeF1, AgeF2, AgeF3"):  # R's errors for these omit the clusters' means
        clustered = fit.tidy(type="HC1", cluster="Age")["se"]
    assert_close(clustered, np.where(fit.coef.index.isin(["SexM", "EthN", "LrnSL"]), R_VALUES["clustered_hc1"], np.nan))
    assert_close(fit.tidy(type="HC3")["p_value"], R_VALUES["hc3_p"], 1e-6)
    assert_close(
        fit.confint(method="wald", type="HC2")["lower"], fit.coef - CRITICAL_DEVIANCE**0.5 * np.array(R_VALUES["hc2"])
    )


def test_observed_covariance_matches_its_closed_form():
    data = simulate_frame("negative_binomial")
    X, y = np.column_stack([np.ones(80), data["x"], data["g"] == "b", data["g"] == "c"]), data["y"].to_numpy()
    fit = jg.glm_fit(X, y, family="negative_binomial")
    mu, theta = fit.fitted.to_numpy(), fit.theta
    assert_close(fit.vcov("observed"), np.linalg.inv((X.T * theta * mu * (theta + y) / (theta + mu) ** 2) @ X))


@pytest.mark.parametrize("kind", ["observed", "HC0", "HC3"])
def test_covariance_under_separation_is_that_of_the_other_rows(kind):
    data = simulate_zero_level("c")
    with ignore_glm_warnings():
        actual = jg.glm("y ~ x + g", data, family="poisson").vcov(kind)
    assert_close(actual.iloc[:3, :3], jg.glm("y ~ x + g", data[data["g"] != "c"], family="poisson").vcov(kind), 1e-6)
    assert actual["gc"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "hc3"}, "Did you mean 'HC3'"),
        ({"type": "HC3", "cluster": "Age"}, "requires type='HC0'"),
        ({"cluster": np.ones(146)}, "two or more"),
        ({"cluster": QUINE["Age"].where(QUINE.index != 4)}, "missing in rows 4"),
        ({"type": "HC0", "method": "profile"}, "method='wald'"),
        ({"level": 95}, "between 0 and 1"),
    ],
)
def test_invalid_covariance_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit_quine("poisson").tidy(**options)


def test_hc3_names_a_row_of_leverage_one():
    with pytest.raises(jg.DataError, match="leverage of 1: 7"):
        fit_quine("poisson", "Days ~ singleton", QUINE.assign(singleton=QUINE.index == 7)).vcov("HC3")


@pytest.mark.parametrize("family", ["quasipoisson", "negative_binomial"])
def test_frequencies_give_the_inference_of_repeated_rows(family):
    data = simulate_frame(family).assign(f=np.arange(80) % 4, school=np.arange(80) // 5)
    aggregated = jg.glm("y ~ x + g", data, family=family, frequencies="f", exposure="t")
    repeated = jg.glm("y ~ x + g", data.loc[data.index.repeat(data["f"])], family=family, exposure="t")
    for compute_values in (
        *(lambda fit, kind=kind: fit.vcov(kind) for kind in ("observed", "HC1", "HC2", "HC3")),
        lambda fit: fit.vcov("HC1", cluster="school"),
        lambda fit: fit.confint(),
        lambda fit: fit.confint_theta() if family == "negative_binomial" else fit.dispersion,
        lambda fit: fit.anova(),
        lambda fit: fit.drop1(),
        lambda fit: fit.vif(),
        lambda fit: fit.wald_test("g", cluster="school").p_value,
        lambda fit: fit.marginal_effects(type="HC3"),
        lambda fit: fit.predict(data, se=True, interval="prediction"),
        lambda fit: fit.cooks.groupby(level=0).first()[[1, 2, 3]],
    ):
        assert_close(compute_values(aggregated), compute_values(repeated), 1e-6)
