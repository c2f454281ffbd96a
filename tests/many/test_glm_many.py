"""`glm_many` equals single fits, for each family."""

import runpy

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
from support import FAMILIES, TESTS_DIRECTORY, assert_close, ignore_glm_warnings, mark_slow, run_page, simulate_frame

import jaxglm as jg


@pytest.mark.parametrize("name", FAMILIES)
def test_each_response_equals_its_single_fit(name):
    Y, family = simulate_responses(name), FAMILIES[name]
    fits = jg.glm_many(TERMS, SAMPLES, Y, family=family)
    assert list(fits) == ["a", "b", "c"]
    for key in fits:
        assert_member_matches(fits, key, fit_single(Y[key], family=family))


@pytest.mark.parametrize(
    ("terms", "reduced", "options"),
    [
        (TERMS, "~ x", {"family": "negative_binomial1"}),
        ("~ x | z", "~ 1 | z", {"family": jg.ZeroInflated(jg.Poisson())}),
        mark_slow("~ x", "~ 1", {"family": NB, "dispersion_formula": "~ z"}),
    ],
    ids=["NB1", "zero-inflated", "dispersion formula"],
)
def test_density_families_equal_single_fits_by_response_and_by_group(terms, reduced, options):
    data = simulate_stores()
    store_rows = data.query("store == 'p'")
    fit = jg.glm(f"y {terms}", store_rows, exposure="t", **options)
    by_group = jg.glm_by(f"y {terms}", data, by="store", exposure="t", **options)
    Y = store_rows[["y", "y"]].set_axis(["p", "q"], axis=1)
    by_response = jg.glm_many(terms, store_rows, Y, exposure=np.outer(store_rows["t"], [1, 2]), **options)
    assert_member_matches(by_group, "p", fit)
    assert_member_matches(by_response, "p", fit)
    test = jg.lr_test(jg.glm(f"y {reduced}", store_rows, exposure="t", **options), fit)
    assert_close(
        by_response.test(reduced).loc["p", ["df", "statistic", "p_value"]],
        [test.df, test.statistic, test.p_value],
        1e-6,
    )


def test_theta_equals_single_fits_for_small_large_and_fractional_counts():
    data = simulate_frame("poisson", 128).drop(columns="y")
    Y = pd.DataFrame(np.random.default_rng(0).negative_binomial(1, 0.4, (128, 3)), columns=list("abc"), dtype=float)
    Y.loc[0, "a"], Y.loc[1, "b"], Y["zeros"] = np.nan, 31, 0.0
    for value in (3, 32, 2.5):
        Y.loc[2, "c"] = value
        with ignore_glm_warnings():
            fits, expected_fits = (
                jg.glm_many(TERMS, data, Y, family=NB),
                [fit_single(Y[key], samples=data, family=NB) for key in "abc"],
            )
        assert fits.status.tolist() == ["missing_values", "ok", "ok", "all_zero"]
        for key, fit in zip("abc", expected_fits, strict=True):
            assert_close([fits.theta[key], fits.loglik[key], *fits.coef.loc[key]], [fit.theta, fit.loglik, *fit.coef])


@pytest.mark.parametrize("family", [jg.Hurdle(), jg.ZeroTruncated()], ids=repr)
def test_hurdle_and_truncated_families_equal_single_fits(family):
    Y = simulate_responses(NB) % 5 + isinstance(family, jg.ZeroTruncated)
    fits = jg.glm_many("~ x", SAMPLES, Y, family=family)
    assert_member_matches(fits, "b", fit_single(Y["b"], "~ x", family=family))


def test_results_do_not_depend_on_the_chunk_size(select_plan):
    Y = np.random.default_rng(0).poisson(np.linspace(0, 0.4, 50), (ROW_COUNT, 50))
    with ignore_glm_warnings():
        unchunked = jg.glm_many(TERMS, SAMPLES, Y, family="poisson")
        select_plan(chunk_size=8)
        chunked = jg.glm_many(TERMS, SAMPLES, Y, family="poisson")
    assert {"ok", "separation", "all_zero"} <= set(unchunked.status)
    pd.testing.assert_frame_equal(chunked.tidy(), unchunked.tidy(), rtol=1e-7)


@pytest.mark.slow
def test_the_gene_counts_example_detects_most_effects_with_few_false_positives():
    with ignore_glm_warnings():
        namespace = runpy.run_path(str(TESTS_DIRECTORY.parent / "examples/gene_counts.py"))
    is_true_positive = namespace["effect"][namespace["significant"]] > 0
    assert is_true_positive.sum() > 400
    assert is_true_positive.mean() > 0.92


def test_the_many_models_page_runs():
    namespace = run_page("docs/many-models.md")
    assert (namespace["scan"].status == "ok").all()
