"""One large model: tall, many-level, sparse or wide, against a plain NumPy IRLS."""

import pickle
import tracemalloc
from contextlib import contextmanager
from functools import cache

import numpy as np
import pandas as pd
import pytest
from plain_irls import (
    COLUMN_COUNT,
    LOG_GAMMA,
    LOGIT,
    POISSON,
    PROBIT,
    ROW_COUNT,
    assert_agrees,
    compute_true_means,
    fit_irls,
    fit_poisson,
    simulate_tall_data,
)
from scipy import optimize, sparse, stats
from support import (
    HARD_CASES,
    QUINE_FORMULA,
    assert_close,
    assert_matches,
    fit_hard_case,
    ignore_glm_warnings,
    run_page,
)

import jaxglm as jg
from jaxglm.errors import NoCovarianceError
from jaxglm.model.matrix_free import is_in_column_space

LEVEL_COUNT = 20_000
MEGABYTE = 1e6


@contextmanager
def assert_peak_memory_below(max_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


# Tall


@pytest.mark.parametrize("sort_key", ["response", "column"])
def test_sorted_rows_agree_with_irls(rng, sort_key):
    X, y = simulate_tall_data(rng)
    order = np.argsort(y if sort_key == "response" else X[:, 1])
    assert_agrees(fit_poisson(X[order], y[order]), fit_irls(X, y))


def test_heavy_tailed_columns_agree_with_irls(rng):
    X, _ = simulate_tall_data(rng)
    X[:, 1:4] = rng.standard_t(1.5, (ROW_COUNT, 3))
    y = rng.poisson(np.exp(np.tanh(X[:, 1]))).astype(float)
    assert_agrees(fit_poisson(X, y), fit_irls(X, y))


def test_a_column_that_is_nonzero_in_twenty_of_a_million_rows_is_estimated(rng):
    X, y = simulate_tall_data(rng, 1_000_000)
    X[:, -1] = np.isin(np.arange(len(y)), rng.choice(len(y), 20))
    assert_agrees(fit_poisson(X, y), fit_irls(X, y))


@pytest.mark.parametrize("form", ["fortran", "float32", "int8", "strided", "mapped", "frame"])
def test_every_layout_and_dtype_of_x_agrees_with_irls(rng, form, tmp_path):
    X, y = simulate_tall_data(rng)
    X = X.round()
    np.save(tmp_path / "X.npy", X)
    converted = {
        "fortran": np.asfortranarray(X),
        "float32": X.astype(np.float32),
        "int8": X.astype(np.int8),
        "strided": np.repeat(X, 2, axis=1)[:, ::2],
        "mapped": np.load(tmp_path / "X.npy", mmap_mode="r"),
        "frame": pd.DataFrame(X),
    }[form]
    fit, expected = fit_poisson(converted, y), fit_irls(X, y)
    assert_agrees(fit, expected)
    assert_close(pickle.loads(pickle.dumps(fit)).fitted, np.exp(X @ expected[0]), rtol=1e-8)


def test_missing_values_weights_and_offsets_agree_with_irls(rng):
    X, y = simulate_tall_data(rng)
    weights, offset = rng.integers(3, size=ROW_COUNT).astype(float), rng.normal(size=ROW_COUNT) / 4
    X[::5, 3], y[::11] = np.nan, np.nan
    is_kept = ~np.isnan(X[:, 3] + y)
    with ignore_glm_warnings():
        fit = fit_poisson(X, y, weights=weights, offset=offset)
    X, y, weights, offset = X[is_kept], y[is_kept], weights[is_kept], offset[is_kept]
    assert_agrees(fit, expected := fit_irls(X, y, weights, offset))
    assert_close(fit.fitted, mu := np.exp(X @ expected[0] + offset), rtol=1e-8)
    saturated, null = stats.poisson.logpmf(y, y), np.exp(offset) * (weights @ y) / (weights @ np.exp(offset))
    assert_close(fit.deviance, 2 * weights @ (saturated - stats.poisson.logpmf(y, mu)), rtol=1e-10)
    assert_close(fit.null_deviance, 2 * weights @ (saturated - stats.poisson.logpmf(y, null)), rtol=1e-10)


def test_the_error_for_an_infinite_value_names_its_column_and_row(rng):
    X, y = simulate_tall_data(rng)
    X[:100_000, 1], X[123_456, 4] = np.nan, np.inf
    with pytest.raises(jg.DataError, match=r"x5.*123456"):
        fit_poisson(X, y)


def test_gamma_and_probit_fits_agree_with_irls(rng):
    X, y = simulate_tall_data(rng)
    gamma_y, binary_y = rng.gamma(2, compute_true_means(X)), (y > 1) * 1.0
    assert_agrees(jg.glm_fit(X, gamma_y, family="gamma", link="log"), fit_irls(X, gamma_y, family=LOG_GAMMA))
    assert_agrees(jg.glm_fit(X, binary_y, family="binomial", link="probit"), fit_irls(X, binary_y, family=PROBIT))


def test_estimated_theta_solves_its_score_equation(rng):
    X, _ = simulate_tall_data(rng)
    y = rng.negative_binomial(2, 2 / (2 + compute_true_means(X))).astype(float)
    fit = jg.glm_fit(X, y, family="negative_binomial")
    assert_agrees(fit, fit_irls(X, y, family=POISSON._replace(variance=lambda mu: mu + mu**2 / fit.theta)))
    mu = fit.fitted.to_numpy()

    def compute_theta_score(theta):
        harmonic = np.append(0, np.cumsum(1 / (theta + np.arange(y.max()))))
        return np.sum(harmonic[y.astype(int)] - np.log1p(mu / theta) + (mu - y) / (theta + mu))

    assert_close(fit.theta, optimize.brentq(compute_theta_score, 1, 3, xtol=1e-12), rtol=1e-8)


@pytest.mark.parametrize("is_pathological", [False, True])
def test_a_large_hurdle_fit_equals_separate_fits_of_its_parts(rng, is_pathological):
    """Sorted rows, weights of zero, an offset, and a level that a sample of the rows is likely to miss."""
    row_count = 40_000
    data = pd.DataFrame(
        {"x": rng.normal(size=row_count), "t": rng.uniform(1, 2, row_count), "w": rng.integers(3, size=row_count)}
    )
    data["y"] = rng.poisson(data["t"] * np.exp(0.3 * data["x"])) * (rng.random(row_count) < 0.8)
    data["rare"] = rng.random(row_count) < 0.3
    if is_pathological:
        data = data.sort_values("y", ignore_index=True)
        data["rare"] = data.index.isin(data.query("y == 3 and w > 0").index[:2])
    fit = jg.hurdle("y ~ x + rare | x", data, family="poisson", exposure="t", weights="w")
    X, y, w = np.column_stack([np.ones(row_count), data["x"], data["rare"]]), data["y"].to_numpy(), data["w"].to_numpy()
    assert_agrees(fit, fit_irls(X[:, :2], 1.0 * (y > 0), w, family=LOGIT), slice(3, None))

    rate = data["t"].to_numpy() * np.exp(X @ fit.coef.to_numpy()[:3])
    mean = rate / -np.expm1(-rate)
    covariance = np.linalg.inv((X.T * (w * (y > 0) * mean * (1 + rate - mean))) @ X)
    assert_close(covariance @ X.T @ (w * (y > 0) * (y - mean)), 0, atol=1e-9)
    assert_close(fit.se.iloc[:3], np.sqrt(np.diag(covariance)), rtol=1e-8, atol=0)


@pytest.mark.parametrize("shift", range(0, 64, 24))
def test_the_alignment_of_x_does_not_change_the_fit(rng, shift):
    X, y = simulate_tall_data(rng, 90_000)
    X = X[:, :-1]
    buffer = np.empty(X.nbytes + 128, np.uint8)
    shifted = np.ndarray(X.shape, float, buffer, -buffer.ctypes.data % 64 + shift)
    shifted[:] = X
    assert_agrees(fit_poisson(shifted, y), fit_irls(X, y))


def test_underdispersed_counts_give_infinite_theta(rng):
    X, _ = simulate_tall_data(rng)
    y = compute_true_means(X).round()
    fit = jg.glm_fit(X, y, family="negative_binomial")
    assert fit.theta == np.inf
    assert_agrees(fit, fit_irls(X, y))


def test_aliased_columns_get_nan_coefficients(rng):
    X, y = simulate_tall_data(rng)
    X[:, 3], X[:, 5] = X[:, 1] - 2 * X[:, 2], 0
    X[7, 5], weights = 1, np.arange(ROW_COUNT) > 9
    fit, columns = fit_poisson(X, y, weights=weights), [0, 1, 2, 4, 6, 7]
    assert fit.coef.index[fit.coef.isna()].tolist() == ["x4", "x6"]
    assert np.flatnonzero(fit.fitted.isna()).tolist() == [7]
    assert_agrees(fit, fit_irls(X[:, columns], y, weights), columns)


@pytest.mark.parametrize("shift", [500, 1e6])
def test_ill_conditioned_columns_keep_full_accuracy(rng, shift):
    X, y = simulate_tall_data(rng)
    X[:, 1] += shift
    coef, se = fit_irls(X - shift * (np.arange(COLUMN_COUNT) == 1), y)
    assert_agrees(fit_poisson(X, y), (coef[1:], se[1:]), slice(1, None))


def test_float32_is_accurate_with_an_uncentred_column(rng):
    X, y = simulate_tall_data(rng)
    X[:, 1] += 500
    assert_agrees(fit_poisson(X, y, dtype="float32"), fit_irls(X, y), rtol=1e-4)


def test_a_separating_column_gets_an_infinite_coefficient(rng):
    X, y = simulate_tall_data(rng)
    X[:, -1] = np.arange(ROW_COUNT) % 5000 == 0
    y[X[:, -1] == 1] = 0
    with pytest.warns(jg.SeparationWarning, match="28 rows"):
        fit = fit_poisson(X, y)
    assert fit.coef["x8"] == -np.inf
    assert_agrees(fit, fit_irls(X[:, :-1], y, 1 - X[:, -1]), slice(-1))


# One for each fallback and each method of computing the basis. Any other shape or family would cost a compilation.
HARD_CASE_IDS = ("year_cubic", "more_columns_than_rows", "logistic_quasi_separation", "poisson_identity_boundary")
SELECTED_HARD_CASES = [case for case in HARD_CASES if case["id"] in HARD_CASE_IDS]


@pytest.mark.parametrize("case", SELECTED_HARD_CASES, ids=[case["id"] for case in SELECTED_HARD_CASES])
def test_hard_cases_agree_with_their_references_in_blocks(case, select_plan):
    select_plan(design_form="blocked")
    with ignore_glm_warnings():
        fit, expected = fit_hard_case(case), case["expect"]
    assert_matches(fit.deviance, expected["deviance"], expected["rtol"], 1)
    if expected["outcome"] == "fit":
        assert fit.status == "ok"
        assert_matches(fit.coef, expected["coef"], expected["rtol"], expected["se"])
        assert_matches(fit.se, expected["se"], expected["rtol"], 0)
    else:
        assert fit.status == expected["kind"].replace("non_integer", "ok")
        assert_matches(
            fit.coef[list(expected["finite_coef"])], list(expected["finite_coef"].values()), expected["rtol"], 1
        )


def test_editing_one_element_of_a_large_x_raises(rng, monkeypatch):
    monkeypatch.setattr("jaxglm.tuning.MAX_COPIED_ELEMENTS", 0)
    X, y = simulate_tall_data(rng)
    fit = fit_poisson(X, y)
    X[17, 2] += 1e-9
    assert np.isfinite(fit.se).all()
    for read_matrix in (fit.residuals, fit.predict, lambda: fit.vcov("HC3"), lambda: pickle.dumps(fit)):
        with pytest.raises(jg.DataError, match="X has changed"):
            read_matrix()


# Factors and sparse matrices


def test_indicator_columns_are_never_formed(rng):
    row_count = 200_000
    data = pd.DataFrame(
        {name: pd.Categorical(rng.integers(size, size=row_count)) for name, size in {"a": 40, "b": 10}.items()}
    )
    data["t"] = rng.uniform(1, 2, row_count)
    data["y"] = rng.poisson(data["t"]) * (data["a"] != 7)
    with assert_peak_memory_below(8 * row_count * 400 / 6), ignore_glm_warnings():
        fit = jg.glm("y ~ a * b", data, family="poisson", exposure="t")
        assert "Null deviance" in fit.summary()
        predicted = fit.predict(se=True)
    totals = data.groupby(["a", "b"], observed=True)[["y", "t"]].transform("sum")
    assert_close(predicted["fit"], data["t"] * totals["y"] / totals["t"], rtol=1e-8)


def simulate_sparse_data(rng, row_count, column_count):
    """Return X and y. X has an intercept, and two entries in each row, sometimes in the same column."""
    columns = np.column_stack([np.zeros(row_count, int), rng.integers(1, column_count, (row_count, 2))])
    values = np.column_stack([np.ones(row_count), rng.uniform(0.5, 1, (row_count, 2))])
    X = sparse.csr_array((values.ravel(), columns.ravel(), 3 * np.arange(row_count + 1)), (row_count, column_count))
    return X, rng.poisson(np.exp(2 + X @ rng.normal(0, 0.2, column_count))).astype(float)


def test_sparse_x_agrees_with_irls_and_is_not_modified(rng):
    X, y = simulate_sparse_data(rng, 30_000, 40)
    original = X.copy()
    assert_agrees(fit_poisson(X, y), fit_irls(original.toarray(), y))
    np.testing.assert_array_equal([X.data, X.indices], [original.data, original.indices])


def test_sparse_x_is_never_made_dense(rng):
    X, y = simulate_sparse_data(rng, 200_000, 400)
    with assert_peak_memory_below(8 * np.prod(X.shape) / 10):
        fit = fit_poisson(X.tocsc(), y)
        assert "Null deviance" in fit.summary()
    assert_close(X.T @ fit.fitted.to_numpy(), X.T @ y, rtol=1e-10)


# Wide


def test_lbfgs_agrees_with_irls_on_a_small_fit():
    data, family = jg.datasets.load("quine"), "negative_binomial"
    actual, expected = (jg.glm(QUINE_FORMULA, data, family=family, solver=solver) for solver in ("lbfgs", "irls"))
    assert_agrees(actual, (expected.coef, expected.se), rtol=1e-7)
    assert_close(actual.theta, expected.theta)


def test_a_wide_dense_fit_computes_standard_errors_on_request(rng):
    X = rng.normal(size=(2500, 502)).round(2)
    X[:, 0], X[:, -1] = 1, 3
    y = rng.poisson(np.exp(1 + X[:, 1] / 3)).astype(float)
    shifts = np.append([0, 1e7], np.full(500, 10))
    fit, (coef, se) = fit_poisson(X + shifts, y, solver="lbfgs"), fit_irls(X[:, :-1], y)
    assert fit.coef.index[fit.coef.isna()].tolist() == ["x502"]
    assert_agrees(fit, (coef[1:], se[1:]), slice(1, -1), rtol=1e-5)
    assert_close(fit.predict((X + shifts)[:5]), np.exp(X[:5, :-1] @ coef), rtol=1e-6)


def test_a_wide_sparse_fit_converges_in_linear_memory(rng):
    X, y = simulate_sparse_data(rng, 200_000, LEVEL_COUNT)
    with assert_peak_memory_below(100 * MEGABYTE):
        fit = fit_poisson(X, y)
    assert fit.status == "ok"
    assert_close(X.T @ fit.fitted.to_numpy(), X.T @ y, rtol=1e-6)


@cache
def fit_many_levels(has_zero_baseline=False):
    """Return counts in 20,000 groups, some of them all zero, and their fit."""
    rng, group = np.random.default_rng(2), np.arange(5 * LEVEL_COUNT) % LEVEL_COUNT
    x = rng.normal(2000, 1, len(group))
    y = rng.poisson(np.exp(rng.normal(0, 0.5, LEVEL_COUNT)[group] + (x - 2000) / 4))
    y[group == 0] = not has_zero_baseline
    data = pd.DataFrame({"y": y, "x": x, "g": pd.Categorical(group)})
    with pytest.warns(jg.SeparationWarning):
        return data, jg.glm("y ~ g + x", data, family="poisson")


@pytest.mark.parametrize("has_zero_baseline", [False, True])
def test_a_factor_of_twenty_thousand_levels_agrees_with_the_profile_likelihood(has_zero_baseline):
    data, fit = fit_many_levels(True) if has_zero_baseline else fit_many_levels()
    group, x, y = data["g"].cat.codes.to_numpy(), data["x"].to_numpy() - 2000, data["y"].to_numpy()

    def compute_profile_means(slope):
        return np.exp(slope * x) * (np.bincount(group, y) / np.bincount(group, np.exp(slope * x)))[group]

    slope = optimize.brentq(lambda slope: x @ (y - compute_profile_means(slope)), 0, 1, xtol=1e-14)
    assert fit.status == "separation"
    assert_close(fit.coef["x"], slope, rtol=1e-6)
    assert_close(fit.fitted, compute_profile_means(slope), rtol=1e-6)
    assert_close(fit.predict(data[:100]), compute_profile_means(slope)[:100], rtol=1e-6)
    assert np.isinf(fit.coef["(Intercept)"]) == has_zero_baseline


def test_a_wide_fit_reports_in_linear_memory():
    _, fit = fit_many_levels()
    with assert_peak_memory_below(100 * MEGABYTE):
        assert "more in .coef" in repr(fit)
        assert "Standard errors need" in fit.summary()
        assert_close(pickle.loads(pickle.dumps(fit)).predict(), fit.fitted)


def compute_sandwich(fit):
    return fit.vcov("HC0")


@pytest.mark.parametrize(
    "compute_result",
    [
        lambda fit: fit.se,
        compute_sandwich,
        lambda fit: fit.predict(se=True),
        lambda fit: fit.confint(),
        lambda fit: fit.hat,
        lambda fit: fit.anova(),
        lambda fit: fit.kfold(2, seed=0),
    ],
    ids=["se", "sandwich", "predict", "confint", "hat", "anova", "kfold"],
)
def test_a_wide_fit_raises_for_results_that_need_a_gram_matrix(compute_result, monkeypatch):
    _, fit = fit_many_levels()
    if compute_result is compute_sandwich:  # raising only after the scores are computed would take hours
        monkeypatch.setattr(
            "jaxglm.inference.covariance._generate_score_blocks",
            lambda *_: pytest.fail("The scores were computed original the column limit was checked."),
        )
    with (
        assert_peak_memory_below(100 * MEGABYTE),
        pytest.raises((NoCovarianceError, ValueError), match="10,000 columns"),
    ):
        compute_result(fit)


def test_column_space_membership_is_decided_for_a_wide_design():
    data, fit = fit_many_levels()
    Z, x, is_used = fit._estimate.matrix, data["x"].to_numpy() - 2000, np.ones(len(data), bool)
    assert is_in_column_space(Z, x + data["g"].cat.codes.to_numpy() % 3, is_used)
    assert not is_in_column_space(Z, x**2, is_used)


def test_a_likelihood_ratio_test_of_a_wide_fit_runs_in_linear_memory():
    data, fit = fit_many_levels()
    small = jg.glm("y ~ x", data, family="poisson")
    with assert_peak_memory_below(100 * MEGABYTE):
        test = jg.lr_test(small, fit)
    assert_close([test.statistic, test.df], [small.deviance - fit.deviance, LEVEL_COUNT - 1])


def test_irls_raises_beyond_its_column_limit():
    with pytest.raises(ValueError, match="limited to 10,000 columns"):
        jg.glm("y ~ g", fit_many_levels()[0], family="poisson", solver="irls")


def test_the_examples_of_the_large_data_page_run():
    namespace = run_page("docs/large-data.md")
    assert_close(namespace["mapped"].coef, namespace["fit"].coef, rtol=1e-12)
