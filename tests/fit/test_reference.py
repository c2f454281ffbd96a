"""Agreement with R on every statistic of the reference models."""

import numpy as np
import pytest
from support import REFERENCE, assert_close, fit_reference_case, load_reference_data, mark_slow

SCALARS = [
    "dispersion",
    "deviance",
    "null_deviance",
    "pearson_chi2",
    "df_residual",
    "df_null",
    "nobs",
    "loglik",
    "aic",
    "bic",
    "theta",
    "theta_se",
    "phi",
    "phi_se",
]


def parametrize_cases(key, slow_prefixes=()):
    """Parametrize `name` over the reference cases that have an expected value for `key`."""
    names = [name for name in REFERENCE if key in REFERENCE[name]["expected"]]
    assert names, f"no reference case has {key!r}"  # pytest would skip the test
    return pytest.mark.parametrize(
        "name", [mark_slow(name) if name.startswith(slow_prefixes) else name for name in names]
    )


def load_case(name):
    return fit_reference_case(name), REFERENCE[name]["expected"]


def assert_p_values_close(actual, expected):
    actual, expected = (np.log(np.maximum(np.asarray(p, float), 1e-300)) for p in (actual, expected))
    assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@parametrize_cases("coef")
def test_coefficients_and_fit_statistics_match_r(name):
    fit, expected = load_case(name)
    assert fit.status == "ok"
    assert fit.coef.index.tolist() == expected["names"]
    for key in ["coef", "se", "statistic", *(key for key in SCALARS if key in expected)]:
        assert_close(getattr(fit, key), expected[key])
    assert_p_values_close(fit.p_value, expected["p_value"])
    assert all(term in fit.summary() for term in expected["names"])


@parametrize_cases("fitted")
def test_fitted_values_residuals_and_influence_match_r(name):
    fit, expected = load_case(name)
    rows = np.array(expected["rows"]) - 1
    for key in expected.keys() & {"fitted", "hat", "cooks"}:
        assert_close(getattr(fit, key).loc[rows], expected[key])
    for residual_type in ("deviance", "pearson", "working", "response"):
        if f"residuals_{residual_type}" in expected:
            assert_close(fit.residuals(type=residual_type).loc[rows], expected[f"residuals_{residual_type}"], atol=1e-9)


@parametrize_cases("predict")
def test_predictions_match_r(name):
    fit, expected = load_case(name)
    rows, expected_predictions = np.array(expected["rows"]) - 1, expected["predict"]
    new_data = load_reference_data(REFERENCE[name]["data"]).loc[rows]
    for prediction_type in expected_predictions.keys() & {"link", "response", "count", "zero"}:
        assert_close(fit.predict(new_data, type=prediction_type), expected_predictions[prediction_type])
        assert_close(fit.predict(type=prediction_type).loc[rows], expected_predictions[prediction_type])
        if f"{prediction_type}_se" in expected_predictions:
            assert_close(
                fit.predict(new_data, type=prediction_type, se=True)["se"],
                expected_predictions[f"{prediction_type}_se"],
            )
            assert_close(
                fit.predict(type=prediction_type, se=True)["se"].loc[rows],
                expected_predictions[f"{prediction_type}_se"],
            )
    if "prob_zero" in expected_predictions:
        assert_close(fit.probabilities(new_data, [0])[0], expected_predictions["prob_zero"])


@parametrize_cases("confint_wald")
def test_confidence_intervals_match_r(name):
    fit, expected = load_case(name)
    for method in ("wald", "profile"):
        if expected_limits := expected.get(f"confint_{method}"):
            assert_close(
                fit.confint(method=method, use_t=False), [pair or [None, None] for pair in expected_limits], atol=1e-9
            )


@parametrize_cases("se_hc0")
def test_sandwich_standard_errors_match_r(name):
    fit, expected = load_case(name)
    for covariance_type in ("hc0", "hc1", "hc3"):
        if expected_se := expected.get(f"se_{covariance_type}"):
            assert_close(np.sqrt(np.diag(fit.vcov(type=covariance_type.upper()))), expected_se)
    if expected_clustered := expected.get("se_cluster"):
        assert_close(fit.tidy(cluster=expected_clustered["column"])["se"], expected_clustered["se"])


@parametrize_cases("anova")
def test_analysis_of_deviance_matches_r(name):
    fit, expected = load_case(name)
    for key in ("anova", "drop1"):
        table, expected_rows = getattr(fit, key)(refit_theta=False), expected[key]
        assert table.index.tolist() == [row["term"] for row in expected_rows]
        for column in ("df", "deviance", "residual_deviance"):
            assert_close(table[column], [row[column] for row in expected_rows], atol=1e-8)
        assert_p_values_close(table["p_value"], [row["p"] for row in expected_rows])


@parametrize_cases("dispersion_test")
def test_cameron_trivedi_test_matches_r(name):
    fit, expected = load_case(name)
    test = fit.dispersion_test(method="cameron_trivedi")
    assert_close(test.statistic, expected["dispersion_test"]["statistic"])
    assert_p_values_close(test.p_value, expected["dispersion_test"]["p"])


@parametrize_cases("kfold_mse", slow_prefixes=("biochemists", "doctorvisits", "fhh1_nb"))
def test_cross_validation_errors_match_r(name):
    fit, expected = load_case(name)
    folds = np.arange(len(load_reference_data(REFERENCE[name]["data"]))) % 5
    assert_close(fit.kfold(folds=folds).fold_mse, expected["kfold_mse"])
    if "loocv_mse" in expected:
        assert_close(fit.loocv().mse, expected["loocv_mse"])
