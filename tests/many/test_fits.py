"""`Fits` as a container: keys, members, copies, pickles and reports."""

import pickle

import numpy as np
import pandas as pd
import pytest
from many_support import NB, SAMPLES, TERMS, fit_single, simulate_responses
from support import assert_close

import jaxglm as jg


def test_results_pickle_escape_html_and_are_copies():
    fits = jg.glm_many(TERMS, SAMPLES, simulate_responses().rename(columns={"a": "<b>"}), family="poisson")
    restored = pickle.loads(pickle.dumps(fits))
    for name in ("status", "loglik", "coef", "deviance"):
        result = getattr(fits, name)
        result.iloc[0] = np.nan
        assert getattr(fits, name).equals(getattr(restored, name))
    pd.testing.assert_frame_equal(restored.test("~ x"), fits.test("~ x"))
    assert "&lt;b&gt;" in fits._repr_html_()
    assert "3 poisson models of ~ x + g: 3 ok" in repr(fits)


def test_a_member_without_the_reference_level_keeps_the_coefficients_of_the_batch():
    Y, has_response = simulate_responses(), SAMPLES["g"] != "a"
    Y["a"] = Y["a"].where(has_response)
    with pytest.warns(jg.BatchWarning, match="rank_deficient"):
        fits = jg.glm_many(TERMS, SAMPLES, Y, family="poisson")
    member, expected = pickle.loads(pickle.dumps(fits["a"])), fit_single(Y["a"], family="poisson")
    assert_close([member.coef, member.se], [fits.coef.loc["a"], fits.se.loc["a"]])
    assert_close(member.predict(SAMPLES[has_response], se=True), expected.predict(se=True))
    assert_close(member.wald_test({"gc": 1, "gb": -1}).p_value, expected.p_value["gc"])
    with pytest.warns(jg.DataWarning, match="could not estimate"):
        assert member.predict(SAMPLES[~has_response]).isna().all()


def test_results_share_no_index_or_theta_array_with_the_caller():
    Y, theta = simulate_responses(NB), np.array([1.0, 2.0, 3.0])
    fits = jg.glm_many(TERMS, SAMPLES, Y, family=jg.NegativeBinomial(theta=theta))
    Y.columns.name, theta[:] = "edited", 9
    attributes = [getattr(fits, name) for name in ("coef", "statistic", "theta", "nobs", "status")]
    for result in (*attributes, fits.wald_test("x"), fits.test("~ x")):
        for axis in result.axes:
            axis.name = "renamed"
    assert (fits.se.index.name, fits.se.columns.name, Y.columns.name) == (None, None, "edited")
    assert_close(fits.theta, [1, 2, 3])


@pytest.mark.parametrize(
    ("key", "message"), [("gen", "Did you mean 'gene'"), (0, "The keys are gene"), ("duplicate", "2 models")]
)
def test_an_unknown_or_ambiguous_key_raises(key, message):
    Y = simulate_responses().set_axis(["gene", "duplicate", "duplicate"], axis=1)
    fits = jg.glm_many(TERMS, SAMPLES, Y, family="poisson")
    with pytest.raises(KeyError, match=message):
        fits[key]
