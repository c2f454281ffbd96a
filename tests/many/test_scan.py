"""`glm_scan`, against statmod's score tests and single fits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from many_support import R_VALUES
from scipy import sparse, stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg

FORMULA, G = "y ~ x + g", np.array(R_VALUES["G"], float)
DATA = pd.DataFrame(R_VALUES["samples"]).assign(y=np.array(R_VALUES["Y"])[:, 0])
POISSON_SCORE_STATISTICS = np.square(R_VALUES["score"]["poisson"])


@pytest.mark.parametrize("family", R_VALUES["score"])
def test_score_tests_match_statmod(family):
    scan = jg.glm_scan(FORMULA, DATA, G, family=family)
    assert_close(scan.statistic, np.square(R_VALUES["score"][family]), 1e-6)
    assert_close(scan.p_value, 2 * stats.norm.sf(np.abs(R_VALUES["score"][family])), 1e-6)


@pytest.mark.parametrize(
    "matrix", [G.astype(np.int8), G.astype(np.float32), G.astype(">i2"), sparse.csr_array(G), G + 1e6]
)
def test_each_type_of_G_gives_the_same_statistics(matrix):
    assert_close(jg.glm_scan(FORMULA, DATA, matrix, family="poisson").statistic, POISSON_SCORE_STATISTICS, 1e-6)


@pytest.mark.parametrize(
    "matrix",
    [
        G.astype(np.int64) << 32,
        G.astype(np.int64) + 2**62,
        G.astype(np.uint64) + np.uint64(2**63),
        G.astype(np.int32) + 2**30,
        G.astype(np.float16),
        G + 1e4,
        G + 1e12,
        G * 1e40,
        G * 1e-30,
        G + 1e5 * DATA[["x"]].to_numpy(),
    ],
)
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-3), ("float64", 1e-6)])
def test_statistics_are_invariant_to_extreme_scales_and_shifts_of_G(matrix, dtype, rtol):
    scan = jg.glm_scan(FORMULA, DATA, matrix, family="poisson", dtype=dtype)
    assert_close(scan.statistic, POISSON_SCORE_STATISTICS, rtol)


def test_float32_refits_equal_float64():
    columns = pd.DataFrame({"offset": G[:, 0] + 1e9, "flag": G[:, 1] > 0, "collinear": 1e9 + DATA["x"]})
    with pytest.warns(jg.BatchWarning, match="1 rank_deficient"):
        scan = jg.glm_scan(FORMULA, DATA, columns, family="poisson", test="wald", dtype="float32")
    expected = jg.glm_scan(FORMULA, DATA, np.c_[G[:, 0], G[:, 1] > 0], family="poisson", test="wald")
    assert_close([scan.coef[:2], scan.se[:2]], [expected.coef, expected.se], 1e-3)
    boolean_scans = (
        jg.glm_scan(FORMULA, DATA, G > 0, family="poisson", dtype=dtype) for dtype in ("float32", "float64")
    )
    assert_close(*(boolean_scan.statistic for boolean_scan in boolean_scans), 1e-3)


def test_a_shift_of_G_is_not_removed_without_an_intercept():
    scan = jg.glm_scan("y ~ 0 + I(1 + x / 100)", DATA, G + 1e4, family="poisson", dtype="float32")
    assert_close(scan.statistic, jg.glm_scan("y ~ 0 + I(1 + x / 100)", DATA, G + 1e4, family="poisson").statistic, 1e-3)


def test_results_share_no_index():
    columns = pd.DataFrame(G)
    scan = jg.glm_scan(FORMULA, DATA, columns, family="poisson")
    scan.p_value.index.name = scan.tidy().index.name = scan.tidy().columns.name = "renamed"
    assert (scan.status.index.name, scan.tidy().columns.name, columns.columns.name) == (None, None, None)


def test_frequencies_with_dropped_rows_equal_the_expanded_data():
    frequencies, data = np.arange(40) % 2 + (np.arange(40) % 4 == 1), DATA.assign(x=DATA["x"].mask(DATA.index == 1))
    rows, incomplete_G = np.repeat(np.arange(40), frequencies)[2:], np.where(np.eye(40, 5, -5), np.nan, G)
    with ignore_glm_warnings():
        weighted = jg.glm_scan(FORMULA, data, incomplete_G, family="quasipoisson", frequencies=frequencies)
        expanded = jg.glm_scan(FORMULA, data.iloc[rows], incomplete_G[rows], family="quasipoisson")
    pd.testing.assert_frame_equal(weighted.tidy(), expanded.tidy(), rtol=1e-7)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson", "negative_binomial", "binomial"])
def test_refits_equal_single_fits(family):
    data, options = simulate_frame(family, 40), {"family": family, "offset": "z"}
    wald, lr = (jg.glm_scan(FORMULA, data, G, test=test, **options) for test in ("wald", "lr"))
    for key in (0, 4):
        fit = jg.glm(f"{FORMULA} + added", data.assign(added=G[:, key]), **options)
        for name in ("coef", "se", "statistic", "p_value"):
            assert_close(getattr(wald, name)[key], getattr(fit, name)["added"])
        test = jg.lr_test(jg.glm(FORMULA, data, **options), fit)
        assert_close([lr.statistic[key], lr.p_value[key]], [test.statistic, test.p_value], 1e-6)


@pytest.mark.parametrize("test", ["score", "wald", "lr"])
def test_degenerate_columns_have_their_statuses_and_do_not_affect_others(test):
    complete, is_first_row = pd.Series(G[:, 0]), DATA.index == 0
    columns = {
        "complete": complete,
        "imputed": complete.mask(is_first_row, complete[1:].mean()),
        "missing": complete.mask(is_first_row),
        "collinear": 2 * DATA["x"] - 1,
        "constant": 0,
        "empty": np.nan,
        "infinite": complete.mask(is_first_row, np.inf),
        "separating": DATA["y"] == 0,
    }
    with pytest.warns(jg.BatchWarning) as warnings:
        table = jg.glm_scan(FORMULA, DATA, pd.DataFrame(columns), family="poisson", test=test).tidy()
    assert len(warnings) == 1
    separating_status = "ok" if test == "score" else "separation"
    assert table["status"].tolist() == [
        "ok",
        "ok",
        "missing_values",
        *["rank_deficient"] * 3,
        "invalid_values",
        separating_status,
    ]
    assert_close(table.loc["missing", "p_value"], table.loc["imputed", "p_value"])
    assert_close(
        table.loc["complete", "p_value"], jg.glm_scan(FORMULA, DATA, G, family="poisson", test=test).p_value[0]
    )
    tested = table.dropna(subset="p_value")
    assert tested.index.tolist() == ["complete", "imputed", "missing", *["separating"] * (test != "wald")]
    assert_close(tested["p_adjusted"], stats.false_discovery_control(tested["p_value"]))
    if test == "lr":
        positive_rows_fit = jg.glm(FORMULA, DATA.query("y > 0"), family="poisson")
        assert table.loc["separating", "coef"] == -np.inf
        assert_close(
            table.loc["separating", "statistic"],
            jg.glm(FORMULA, DATA, family="poisson").deviance - positive_rows_fit.deviance,
        )


@pytest.mark.parametrize("test", ["score", "wald", "lr"])
def test_a_separated_null_model_is_tested_on_its_non_separated_rows(test):
    is_unseparated = DATA["g"] != "c"
    columns = np.c_[G, G[:, 0] * ~is_unseparated]  # the final column is zero in every non-separated row
    with ignore_glm_warnings():
        scan = jg.glm_scan(FORMULA, DATA.assign(y=DATA["y"] * is_unseparated), columns, family="poisson", test=test)
    assert_close(
        scan.p_value[:5],
        jg.glm_scan(FORMULA, DATA, G, family="poisson", test=test, weights=is_unseparated * 1.0).p_value,
        1e-6,
    )
    assert scan.status.tolist() == [*["ok" if test == "score" else "separation"] * 5, "rank_deficient"]


def test_statistics_stay_in_column_order_across_chunks():
    columns = np.tile(G.astype(np.int8), 300)
    assert_close(
        jg.glm_scan(FORMULA, DATA, columns, family="poisson").statistic, np.tile(POISSON_SCORE_STATISTICS, 300), 1e-6
    )


def test_the_result_pickles_and_escapes_html():
    scan = jg.glm_scan(FORMULA, DATA, pd.DataFrame(G).add_prefix("<i>"), family="poisson")
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(scan)).tidy(), scan.tidy())
    assert "&lt;i&gt;0" in scan._repr_html_()
    assert repr(scan).startswith("Score tests of 5 columns: 5 ok")
    with pytest.raises(AttributeError, match="test='wald'"):
        _ = scan.coef


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"G": G.T}, "transposed"), ({"test": "lrt"}, "Did you mean 'lr'"), ({"family": "negative_binomial1"}, "GLM")],
)
def test_invalid_arguments_raise_with_the_cause(overrides, message):
    with pytest.raises(ValueError, match=message):
        jg.glm_scan(FORMULA, DATA, **{"G": G, "family": "poisson"} | overrides)
