"""The statuses of the models of `glm_many` that are not regular fits."""

import numpy as np
import pandas as pd
import pytest
from many_support import (
    NB,
    ROW_COUNT,
    SAMPLES,
    TERMS,
    assert_member_matches,
    fit_single,
    simulate_responses,
    simulate_stores,
)
from matplotlib.figure import Figure
from scipy import stats
from support import assert_close, ignore_glm_warnings

import jaxglm as jg


def test_a_constrained_maximum_has_the_boundary_status():
    samples = pd.DataFrame({"x": np.arange(ROW_COUNT, dtype=float)})
    Y = pd.DataFrame({"interior": samples["x"] // 4 + 3, "boundary": np.maximum(samples["x"] - 15, 0)})
    with ignore_glm_warnings():
        fits = jg.glm_many("~ x", samples, Y, family="poisson", link="identity")
    assert fits.status.tolist() == ["ok", "boundary"]
    assert_close(fits.coef.loc["boundary"], [0, Y["boundary"].sum() / samples["x"].sum()], atol=1e-9)


def test_each_failure_has_its_status_and_does_not_affect_other_models():
    y, is_first_row = simulate_responses(NB)["a"], np.arange(ROW_COUNT) == 0
    Y = pd.DataFrame(
        {
            "ok": y,
            "all_zero": 0,
            "separation": y.where(SAMPLES["g"] != "c", 0),
            "missing_values": y.mask(is_first_row),
            "rank_deficient": y.where(SAMPLES["g"] != "c"),
            "too_few_rows": y.where(np.arange(ROW_COUNT) < 3),
            "theta_infinite": 5 + np.arange(ROW_COUNT) % 2,
            "invalid_values": y.mask(is_first_row, -1),
        }
    )
    with pytest.warns(jg.BatchWarning, match="7 of 8 models") as warnings:
        fits = jg.glm_many(TERMS, SAMPLES, Y, family=NB)
    assert len(warnings) == 1
    assert fits.status.tolist() == Y.columns.tolist()
    with ignore_glm_warnings():
        for key in ("ok", "missing_values", "theta_infinite"):
            assert_member_matches(fits, key, fit_single(Y[key], family=NB))
        assert_close(fits.coef.loc["separation"], fit_single(Y["separation"], family=NB).coef)
        assert_close(fits.coef.loc["rank_deficient"], [*fit_single(Y["rank_deficient"], family=NB).coef, np.nan])
    assert fits.coef.loc["separation", "gc"] == -np.inf
    assert fits.coef.loc[["all_zero", "invalid_values"]].isna().all(axis=None)
    with pytest.raises(jg.DataError, match="rows s0"):
        fits["invalid_values"]

    table = fits.test("~ x")
    tested = table.dropna()
    assert set(Y) - set(tested.index) == {"all_zero", "too_few_rows", "invalid_values"}
    assert table.loc[["ok", "separation", "rank_deficient"], "df"].tolist() == [2, 2, 1]
    assert_close(tested["p_adjusted"], stats.false_discovery_control(tested["p_value"]))
    assert fits.wald_test("g")["p_value"].dropna().index.tolist() == ["ok", "missing_values", "theta_infinite"]
    assert "theta" in fits.plot(ax=Figure().add_subplot()).axes[0].get_ylabel()


def test_binomial_two_part_and_nb1_models_have_their_specific_statuses():
    data = simulate_stores().query("store == 'p'")
    with ignore_glm_warnings():
        binary = jg.glm_many(TERMS, SAMPLES, np.c_[np.ones(ROW_COUNT), SAMPLES["x"] > 0], family="binomial")
        inflated = jg.glm_many(
            "~ x | z",
            data,
            data[["y"]].to_numpy() + np.arange(2),
            family=jg.ZeroInflated(jg.Poisson()),
            exposure=np.ones((128, 2)),
        )
        underdispersed = jg.glm_many(
            TERMS, data, 5 + np.indices((128, 2))[0] % 2, family="negative_binomial1", exposure=np.ones((128, 2))
        )
    assert binary.status.tolist() == ["all_one", "separation"]
    assert inflated.status.tolist() == ["ok", "no_zeros"]
    assert underdispersed.status.tolist() == ["phi_zero"] * 2


def test_a_model_without_a_maximum_does_not_affect_other_models():
    Y = pd.DataFrame({"regular": [1, 2, 3, 4, 5, 6], "divergent": [-1, -2, -3, 4, 5, 6]})
    with pytest.warns(jg.BatchWarning, match="1 of 2 models"):
        fits = jg.glm_many("~ g", {"g": list("aaabbb")}, Y, family="gaussian", link="log")
    assert fits.status["divergent"] in ("not_converged", "stalled")
    assert fits.coef.loc["divergent"].isna().all()
    assert_close(fits.coef.loc["regular"], np.log([2, 2.5]))
