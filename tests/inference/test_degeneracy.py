"""Sandwich variances that are zero, or incomplete, by construction."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg
from jaxglm.inference.covariance import compute_covariance


def compute_clustered_se(X, y, mu, clusters):
    """Return the clustered HC0 standard errors of a Poisson fit, by the textbook formula."""
    bread = np.linalg.inv((X.T * mu) @ X)
    totals = pd.DataFrame(X * (y - mu)[:, None]).groupby(np.asarray(clusters)).sum().to_numpy()
    return np.sqrt(np.diag(bread @ totals.T @ totals @ bread) * len(totals) / (len(totals) - 1))


def build_singleton_data(family, level="d"):
    data = simulate_frame(family)
    data.loc[data["y"].argsort().iloc[40], "g"] = level
    return data


@pytest.mark.parametrize(("family", "scale"), [("poisson", 1), ("gaussian", 1e-9), ("gaussian", 1e9)])
def test_a_regressor_that_is_the_cluster_has_no_test(family, scale):
    data = simulate_frame(family).assign(y=lambda frame: frame["y"] * scale)
    fit = jg.glm("y ~ g", data, family=family)
    for compute_values in (
        lambda: fit.tidy(cluster="g").drop(columns="estimate"),
        lambda: fit.vcov(cluster="g"),
        lambda: fit.confint(method="wald", cluster="g"),
        lambda: fit.wald_test("g", cluster="g").p_value,
        lambda: fit.wald_test({"gb": 1, "gc": -1}, cluster="g").p_value,
        lambda: fit.predict(data, interval="confidence", se=True, cluster="g").drop(columns="fit"),
        lambda: fit.marginal_effects(cluster="g")["p_value"],
    ):
        with pytest.warns(jg.DataWarning, match="clustered by g .* zero by construction"):
            assert np.isnan(np.asarray(compute_values())).all()
    with ignore_glm_warnings():
        assert "are NaN for (Intercept), gb, gc" in " ".join(fit.summary(cluster="g").split())
        assert "*" not in jg.table(fit, cluster="g").loc["gb"].item()


@pytest.mark.parametrize(("row_count", "cluster_count"), [(240, 12), (6000, 120)], ids=["dense", "categorical"])
def test_cluster_fixed_effects_have_nan_se_and_slopes_do_not(row_count, cluster_count):
    data = simulate_frame("poisson", row_count).assign(firm=pd.Categorical(np.arange(row_count) % cluster_count))
    fit = jg.glm("y ~ x + z + firm", data, family="poisson")
    with pytest.warns(jg.DataWarning, match="firm1"):
        se = fit.tidy(cluster="firm")["se"]
    X = np.column_stack([data["x"], data["z"], pd.get_dummies(data["firm"])])
    assert se.dropna().index.tolist() == ["x", "z"]
    assert_close(
        se.dropna(), compute_clustered_se(X, data["y"].to_numpy(), fit.fitted.to_numpy(), data["firm"])[:2], 1e-6
    )
    assert_close(fit.wald_test("x", cluster="firm").statistic, (fit.coef["x"] / se["x"]) ** 2)


def test_treatment_se_requires_two_treated_clusters():
    data = simulate_frame("poisson").assign(school=np.arange(80) // 8)
    fit = jg.glm("y ~ x + I(school < 1)", data, family="poisson")
    with pytest.warns(jg.DataWarning, match="school < 1"):
        assert fit.tidy(cluster="school")["se"].isna().tolist() == [False, False, True]
    fit = jg.glm("y ~ x + I(school < 2)", data, family="poisson")
    X = np.column_stack([np.ones(80), data["x"], data["school"] < 2])
    expected = compute_clustered_se(X, data["y"].to_numpy(), fit.fitted.to_numpy(), data["school"])
    assert_close(fit.tidy(cluster="school")["se"], expected, 1e-6)


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
def test_a_singleton_level_affects_only_the_contrasts_that_include_it(family):
    data = build_singleton_data(family)
    fit, reference = (jg.glm("y ~ x + g", rows, family=family) for rows in (data, data.query("g != 'd'")))
    with pytest.warns(jg.DataWarning, match="NaN for gd: .* one row"):
        assert_close(fit.tidy(type="HC0")["se"], [*reference.tidy(type="HC0")["se"], np.nan])
    with pytest.warns(jg.DataWarning):
        assert fit.predict(se=True, vcov_type="HC0")["se"].isna().tolist() == (data["g"] == "d").tolist()
    with pytest.warns(jg.DataWarning):
        assert np.isnan(fit.wald_test("g", type="HC1").p_value)
    assert fit.marginal_effects("x", type="HC0")["se"].item() > 0


def test_a_singleton_baseline_does_not_affect_contrasts_among_other_levels():
    data = build_singleton_data("poisson", level="Z")
    fit, reference = (jg.glm("y ~ x + g", rows, family="poisson") for rows in (data, data.query("g != 'Z'")))
    with pytest.warns(jg.DataWarning):
        assert fit.tidy(type="HC0")["se"].dropna().index.tolist() == ["x"]
    assert_close(fit.wald_test({"gb": 1, "ga": -1}, type="HC0").p_value, reference.wald_test("gb", type="HC0").p_value)


def test_a_row_with_frequency_two_is_not_a_singleton():
    data = build_singleton_data("poisson").assign(frequency=2)
    aggregated = jg.glm("y ~ g", data, family="poisson", frequencies="frequency")
    repeated = jg.glm("y ~ g", pd.concat([data, data]), family="poisson")
    assert_close(aggregated.vcov("HC0"), repeated.vcov("HC0"))


@pytest.mark.parametrize(("family", "scale"), [("gaussian", 1e-12), ("gaussian", 1e12), ("poisson", 1)])
@pytest.mark.parametrize("options", [{"type": "HC3"}, {"cluster": np.arange(20) // 2}])
def test_an_exact_fit_has_no_robust_p_value(family, scale, options):
    x = np.arange(20.0)
    fit = jg.glm("y ~ x", {"x": x, "y": 2**x if family == "poisson" else scale * (0.1 + x / 3)}, family=family)
    with pytest.warns(jg.DataWarning, match="exact"):
        assert fit.tidy(**options)["p_value"].isna().all()


def test_small_residuals_are_not_an_exact_fit():
    data = simulate_frame("gaussian")
    expected = jg.glm("y ~ x", data, family="gaussian").tidy(type="HC0")["se"]
    assert_close(jg.glm("I(y + 1e9) ~ x", data, family="gaussian").tidy(type="HC0")["se"], expected, 1e-5)
    scaled, unscaled = (jg.glm(f"I(abs(y) * {scale}) ~ x", data, family="quasipoisson") for scale in (1e-15, 1))
    assert_close(scaled.vcov("HC0"), unscaled.vcov("HC0"))


def test_cluster_fixed_effects_have_nan_se_in_a_two_part_model():
    data = simulate_frame("poisson", 128).assign(y=lambda frame: frame["y"] * (frame.index % 4 > 0))
    fit = jg.glm("y ~ x + g | 1", data, family=jg.ZeroInflated(jg.Poisson()))
    with pytest.warns(jg.DataWarning):
        assert fit.tidy(cluster="g")["se"].isna().tolist() == [True, False, True, True, False]


def test_a_sandwich_of_full_rank_has_no_degeneracy():
    estimate = jg.glm("y ~ x + g", simulate_frame("poisson"), family="poisson")._estimate
    assert compute_covariance(estimate, "HC1").degeneracy is None
    assert compute_covariance(estimate, cluster=np.arange(80) // 4).degeneracy is None
