"""The tests for overdispersion and excess zeros."""

from typing import get_args

import numpy as np
import pytest
from scipy import stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg
from bench.dispersion_type1_error import compute_closed_form_rates
from jaxglm.inference.dispersion import DispersionMethod

FORMULA = "y ~ x + z + g"
METHODS = get_args(DispersionMethod.__value__)


def fit_model(data, family="poisson", **options):
    return jg.glm(FORMULA, data, family=family, **options)


def test_statistics_follow_their_definitions():
    fit = fit_model(data := simulate_frame("poisson"))
    y, mu, hat = data["y"], fit.fitted, fit.hat
    excess = (y - mu) ** 2 - y
    for method, statistic in {"farrington": (excess / mu + hat).sum() + 75, "pearson": fit.pearson_chi2}.items():
        tails = stats.chi2.sf(statistic, 75), stats.chi2.cdf(statistic, 75)
        for alternative, p_value in zip(("greater", "less", "two-sided"), (*tails, 2 * min(tails)), strict=True):
            test = fit.dispersion_test(method, alternative=alternative)
            assert_close([test.statistic, test.df, test.p_value], [statistic, 75, p_value])
    assert_close(fit.dispersion_test("score").statistic, (excess + hat * mu).sum() / np.sqrt(2 * mu @ mu))
    assert_close(
        fit.dispersion_test("cameron_trivedi", alternative="less").p_value,
        stats.norm.cdf(stats.ttest_1samp(excess / mu, 0).statistic),
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_method_detects_its_alternative(method):
    def compute_p_value(fit, alternative):
        return fit.dispersion_test(method, alternative=alternative, n=199, seed=0).p_value

    overdispersed = fit_model(simulate_frame("negative_binomial"))
    underdispersed = fit_model(simulate_frame("poisson").assign(y=[4, 5, 6, 5] * 20))
    assert compute_p_value(overdispersed, "greater") < 0.01 < 0.95 < compute_p_value(underdispersed, "greater")
    if method != "lr":
        assert compute_p_value(underdispersed, "less") < 0.01 < 0.95 < compute_p_value(overdispersed, "less")
        assert_close(compute_p_value(overdispersed, "two-sided"), 2 * compute_p_value(overdispersed, "greater"), atol=0)


def test_bootstrap_agrees_with_the_exact_conditional_test():
    y = np.random.default_rng(2).poisson(3, 60)
    test = jg.glm("y ~ 1", {"y": y}, family="poisson").dispersion_test("bootstrap", n=4000, seed=0)
    is_as_extreme = np.random.default_rng(0).multinomial(y.sum(), np.full(60, 1 / 60), 20_000).var(axis=1) >= y.var()
    assert_close(test.p_value, is_as_extreme.mean(), atol=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_result_does_not_depend_on_aggregation_or_the_fitted_family(method):
    data = simulate_frame("poisson", seed=3).assign(f=np.arange(80) % 3)
    fits = fit_model(data, "negative_binomial", frequencies="f"), fit_model(data.loc[data.index.repeat(data["f"])])
    aggregated, repeated = (fit.dispersion_test(method, n=99, seed=0) for fit in fits)
    assert_close([aggregated.statistic, aggregated.p_value], [repeated.statistic, repeated.p_value], 1e-6, 1e-8)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_separated_rows_do_not_affect_the_p_values(family):
    data = simulate_frame("negative_binomial")
    with ignore_glm_warnings():
        separated = fit_model(data.assign(y=data["y"] * (data["g"] != "c")), family)
    reference = fit_model(data[data["g"] != "c"], family)
    for method in METHODS[:-1]:
        assert_close(separated.dispersion_test(method).p_value, reference.dispersion_test(method).p_value, 1e-5, 0)
    assert_close(separated.zero_test().p_value, reference.zero_test().p_value, 1e-6)


@pytest.mark.parametrize(("mean", "column_count"), [(0.1, 8), (1, 8), (50, 8)])
def test_default_method_has_its_nominal_type_1_error_rate(mean, column_count):
    assert 0.035 < compute_closed_form_rates(mean, column_count, 3000)["farrington"] < 0.065


def test_zero_statistic_equals_van_den_broeks_score_statistic():
    y = simulate_frame("negative_binomial")["y"]
    test, zero_probability = jg.glm("y ~ 1", {"y": y}, family="poisson").zero_test(), np.exp(-y.mean())
    excess = (y == 0).sum() - 80 * zero_probability
    assert_close(test.estimate, excess)
    assert_close(
        test.statistic**2, excess**2 / (80 * zero_probability * (1 - zero_probability) - y.sum() * zero_probability**2)
    )


@pytest.mark.parametrize(("mean", "theta"), [(0.5, 1), (4, 2), (60, 0.5), (8, 30)])
def test_zero_statistic_accounts_for_the_estimation_of_theta(mean, theta):
    y = np.random.default_rng(0).negative_binomial(theta, theta / (theta + mean), 250)
    fit = jg.glm("y ~ 1", {"y": y}, family="negative_binomial")
    counts, parameters = np.arange(20_000), np.array([y.mean(), fit.theta])

    def compute_log_pmf(mu, theta):
        return stats.nbinom.logpmf(counts, theta, theta / (theta + mu))

    pmf = np.exp(compute_log_pmf(*parameters))
    scores = np.array(
        [
            compute_log_pmf(*(parameters + step)) - compute_log_pmf(*(parameters - step))
            for step in np.diag(1e-4 * parameters)
        ]
    )
    gradient = pmf[0] * scores[:, 0]
    variance = 250 * (pmf[0] * (1 - pmf[0]) - gradient @ np.linalg.solve((scores * pmf) @ scores.T, gradient))
    assert_close(fit.zero_test().statistic, ((y == 0).sum() - 250 * pmf[0]) / variance**0.5, 1e-4)


def test_zero_test_detects_its_alternatives():
    data = simulate_frame("poisson", 250)
    assert fit_model(data.assign(y=data["y"] * (data.index % 4 > 0)), "negative_binomial").zero_test().p_value < 0.01
    assert fit_model(data[data["y"] > 0]).zero_test(alternative="less").p_value < 0.01
    assert_close(fit_model(data.assign(y=data["y"] + 2000)).zero_test(alternative="two-sided").p_value, 1)


def test_unsupported_fits_and_invalid_options_raise():
    data = simulate_frame("poisson")
    for call, message in [
        (fit_model(data, weights="t").dispersion_test, "frequencies="),
        (fit_model(data, weights="t").zero_test, "exposure="),
        (fit_model(data, "gaussian").dispersion_test, "apply to counts"),
        (fit_model(data, "quasipoisson").zero_test, "no probability of a zero"),
        (jg.glm("y ~ 1", {"y": [3]}, family="poisson").dispersion_test, "no residual degrees"),
        (lambda: fit_model(data).dispersion_test("pearsons"), "Did you mean 'pearson'"),
        (lambda: fit_model(data).dispersion_test("lr", alternative="two.sided"), "Did you mean 'two-sided'"),
        (lambda: fit_model(data).dispersion_test("lr", alternative="less"), "cannot be underdispersed"),
        (lambda: fit_model(data).dispersion_test("bootstrap", n=0), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
