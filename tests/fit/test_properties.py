"""Invariance of the results under equivalent representations of the data, on seeded random samples."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import FAMILIES, assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg

FORMULA = "y ~ x + z + g"
STATISTICS = "deviance null_deviance pearson_chi2 dispersion df_residual df_null nobs loglik aic bic theta theta_se"
parametrize_families = pytest.mark.parametrize("family", FAMILIES)
SEEDS = st.integers(0, 2**32)
FAST_SETTINGS = settings(max_examples=5, derandomize=True, deadline=None, database=None)


def get_statistics(fit):
    return [getattr(fit, name) for name in STATISTICS.split()]


def assert_same_fit(actual, expected):
    assert_close(*([*fit.coef, *fit.se, *fit.p_value, *get_statistics(fit)] for fit in (actual, expected)))


def fit_frequencies_and_repeated_rows(family, seed):
    """Return a fit with `frequencies`, and a fit of the equivalent repeated rows."""
    data = simulate_frame(family, 70, seed).assign(
        n=np.random.default_rng(seed).permutation(np.resize([0, 1, 1, 2, 4], 70))
    )
    return (
        jg.glm(FORMULA, data, family=FAMILIES[family], frequencies="n"),
        jg.glm(FORMULA, data.loc[data.index.repeat(data["n"])], family=FAMILIES[family]),
    )


@parametrize_families
@FAST_SETTINGS
@given(seed=SEEDS)
def test_frequencies_equal_repeated_rows(family, seed):
    frequency_fit, repeated_fit = fit_frequencies_and_repeated_rows(family, seed)
    assert_same_fit(frequency_fit, repeated_fit)
    for covariance_type in ("observed", "HC0", "HC1", "HC2", "HC3"):
        assert_close(frequency_fit.vcov(covariance_type), repeated_fit.vcov(covariance_type))
    with ignore_glm_warnings():  # the coefficients of g have no cluster-robust standard error
        assert_close(frequency_fit.vcov(cluster="g"), repeated_fit.vcov(cluster="g"))
    assert_close(frequency_fit.mean_variance().table, repeated_fit.mean_variance().table)


@pytest.mark.parametrize("family", ["poisson", "gaussian"])
@FAST_SETTINGS
@given(seed=SEEDS)
def test_frequencies_equal_repeated_rows_in_resampling(family, seed):
    def compute_results(fit):
        scores = [(cv.mse, cv.mae, cv.deviance, cv.log_score) for cv in (fit.loocv(), fit.kfold(5, seed=seed))]
        bootstrap = fit.bootstrap(60, seed=seed)
        return scores, bootstrap.coef, bootstrap.dispersion, bootstrap.confint(0.8, method="bca")

    with ignore_glm_warnings():
        fits = fit_frequencies_and_repeated_rows(family, seed)
        for actual, expected in zip(*map(compute_results, fits), strict=True):
            assert_close(actual, expected, atol=1e-8)


@parametrize_families
@FAST_SETTINGS
@given(seed=SEEDS, power=st.integers(-12, 12))
def test_fit_is_invariant_to_row_order_and_column_scale(family, seed, power):
    data, scale = simulate_frame(family, seed=seed), np.array([1, 10.0**power, 10.0**-power, 1, 1])
    transformed_data = data.assign(x=data["x"] * scale[1], z=data["z"] * scale[2]).sample(frac=1, random_state=0)
    expected, actual = (jg.glm(FORMULA, frame, family=FAMILIES[family]) for frame in (data, transformed_data))
    assert_close(
        [*actual.coef * scale, *actual.se * scale, *get_statistics(actual)],
        [*expected.coef, *expected.se, *get_statistics(expected)],
    )
    assert_close(actual.fitted.sort_index(), expected.fitted)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "gamma", "tweedie"])
@FAST_SETTINGS
@given(seed=SEEDS)
def test_exposure_equals_a_log_offset(family, seed):
    data, family = simulate_frame(family, seed=seed), FAMILIES[family]
    fit = jg.glm(FORMULA, data, family=family, exposure="t")
    assert_same_fit(fit, jg.glm(FORMULA, data, family=family, offset=np.log(data["t"])))
    assert_same_fit(fit, jg.glm(FORMULA + " + offset(log(t))", data, family=family))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "quasibinomial"])
@settings(FAST_SETTINGS, max_examples=30)
@given(seed=SEEDS, row_count=st.integers(12, 60))
def test_score_is_zero_if_the_status_is_ok(family, seed, row_count):
    data = simulate_frame(family, row_count, seed)
    X = np.c_[np.ones(row_count), data["x"] ** 3, data["z"], data["g"] == "b"]
    with ignore_glm_warnings():
        fit = jg.glm_fit(X, data["y"], family=FAMILIES[family], weights=data["t"] ** 4)
    assert fit.status in ("ok", "separation")
    assume(fit.status == "ok")  # unlike a condition, this fails if no example reaches the assertion
    mu = fit.fitted
    dmu_deta_over_variance = {
        "negative_binomial": 1 / (1 + mu / fit.theta),
        "gamma": mu**-1.0,
        "inverse_gaussian": mu**-2.0,
        "tweedie": mu**-0.5,
    }.get(family, 1)
    score_terms = X.T * np.asarray(data["t"] ** 4 * (data["y"] - mu) * dmu_deta_over_variance)
    assert_close(score_terms.sum(axis=1) / abs(score_terms).sum(axis=1), 0, atol=1e-7)
