"""Inputs that break GLM software, against 50-digit answers. tests/hard-cases/README.md gives the rules."""

import warnings

import numpy as np
import pytest
from support import HARD_CASES, assert_matches, fit_hard_case

import jaxglm as jg

WARNINGS = {"separation": jg.SeparationWarning, "boundary": jg.BoundaryWarning, "non_integer": jg.DataWarning}


def parametrize_cases(outcome):
    cases = [case for case in HARD_CASES if case["expect"]["outcome"] == outcome]
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])


@parametrize_cases("fit")
def test_regular_cases_match_the_high_precision_estimates(case):
    fit, expected = fit_hard_case(case), case["expect"]
    assert fit.status == "ok"
    assert fit.coef.index.tolist() == expected["names"]
    for key, floor in {"coef": expected["se"], "se": 0, "theta": 0, "deviance": 1, "loglik": 1}.items():
        assert_matches(getattr(fit, key), expected[key], expected["rtol"], floor)
    assert "Residual deviance" in fit.summary()


@parametrize_cases("warn")
def test_degenerate_cases_warn_once_and_match_the_finite_estimates(case):
    expected = case["expect"]
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        fit = fit_hard_case(case)
    assert [warning.category for warning in records] == [WARNINGS[expected["kind"]]]
    assert records[0].filename == fit_hard_case.__code__.co_filename
    assert all(word.lower() in str(records[0].message).lower() for word in expected["mentions"])
    finite_names = list(expected["finite_coef"])
    assert_matches(fit.coef[finite_names], list(expected["finite_coef"].values()), expected["rtol"], 1)
    assert_matches(fit.deviance, expected["deviance"], expected["rtol"], 1)
    assert np.isinf(fit.coef.drop(finite_names)).all()
    assert fit.p_value.drop(finite_names).isna().all()
    assert "Residual deviance" in fit.summary()


@parametrize_cases("error")
def test_invalid_cases_raise_a_data_error_that_names_the_cause(case):
    with pytest.raises(jg.DataError) as error:
        fit_hard_case(case)
    assert all(word.lower() in str(error.value).lower() for word in case["expect"]["mentions"])
