"""Large fits whose factors are is_independent as codes, against fits of the formed design."""

import numpy as np
import pandas as pd
import pytest
from plain_irls import (
    assert_agrees,
    fit_irls,
)
from scipy import optimize
from support import assert_close, ignore_glm_warnings

import jaxglm as jg
from jaxglm.design import read_formula


def test_rare_all_zero_and_empty_factor_combinations_agree_with_irls(rng):
    row_count = 20_000
    a, b, x = rng.integers(12, size=row_count), rng.integers(5, size=row_count), rng.normal(size=row_count)
    a[:3], b[:3] = 12, 0  # rare, and leaves four cells empty
    y = rng.poisson(np.exp(1 + a / 20 + x / 5)) * ((a != 3) | (b != 2))
    data = pd.DataFrame({"y": y, "a": pd.Categorical(a), "b": pd.Categorical(b), "x": x})
    with pytest.warns(jg.SeparationWarning, match="a = '3' and b = '2'"):
        fit = jg.glm("y ~ a * b + b * x", data, family="poisson")
    columns = {"(Intercept)": 1, "x": x} | {f"a{i}": a == i for i in range(13)} | {f"b{j}": b == j for j in range(5)}
    is_finite = np.isfinite(fit.coef).to_numpy()
    X = np.ones((row_count, is_finite.sum()))
    for column, name in zip(X.T, fit.coef.index[is_finite], strict=True):
        for part in name.split(":"):
            column *= columns[part]
    is_unseparated = (a != 3) | (b != 2)
    assert fit.coef.index[~is_finite].tolist() == ["a12:b1", "a3:b2", "a12:b2", "a12:b3", "a12:b4"]
    assert_agrees(fit, expected := fit_irls(X, y, is_unseparated), is_finite)
    assert_close(fit.predict(data[:500]), (is_unseparated * np.exp(X @ expected[0]))[:500], rtol=1e-8)


@pytest.mark.parametrize("formula", ["y ~ x + a + b + c + x:d + d + e + f", "y ~ 0 + a + b + c + d + e + f"])
def test_many_small_factors_agree_with_irls(rng, formula):
    level_counts, row_count = {"a": 3, "b": 4, "c": 30, "d": 3, "e": 5, "f": 3}, 20_000
    data = pd.DataFrame(
        {name: pd.Categorical(rng.integers(size, size=row_count)) for name, size in level_counts.items()}
    )
    data["x"] = rng.normal(size=row_count)
    data["y"] = rng.poisson(np.exp(0.2 * data["x"] + sum(0.1 * (data[name] == 1) for name in level_counts)))
    fit = jg.glm(formula, data, family="poisson")
    assert_agrees(fit, fit_irls(read_formula(formula, data).design.to_dense(), data["y"].to_numpy()))


def test_a_nearly_active_constraint_does_not_prevent_the_constrained_maximum():
    rng, row_count, level_count = np.random.default_rng(2), 20_000, 260
    g = np.append(
        np.arange(level_count),
        rng.choice(level_count, row_count - level_count, p=rng.dirichlet(np.full(level_count, 0.7))),
    )
    data = pd.DataFrame({"g": pd.Categorical(g), "h": pd.Categorical(rng.integers(4, size=row_count))})
    data["x"] = rng.normal(size=row_count)
    mu = np.exp(rng.normal(0, 1.5) + 0.4 * data["x"] + rng.normal(0, 0.2, level_count)[g])
    rng.lognormal()  # advances the generator to one of the few samples with a nearly active constraint
    data["y"] = y = rng.poisson(mu)
    with pytest.warns(jg.BoundaryWarning):
        fit = jg.glm("y ~ .", data, family="poisson", link="sqrt")
    X = read_formula("y ~ .", data).design.to_dense()
    eta = X @ fit.coef.to_numpy()
    # At a constrained maximum, the loss's gradient is a non-negative combination of the active rows (KKT).
    gradient = X.T @ (eta - y / np.where(y > 0, eta, 1))
    assert eta.min() > -1e-12
    assert optimize.nnls(X[eta < 1e-9].T, gradient)[1] < 1e-7


@pytest.fixture
def shops(rng):
    row_count, level_count = 6000, 120
    shop, x = np.arange(row_count) % level_count, rng.normal(size=row_count)
    data = pd.DataFrame({"shop": pd.Categorical(shop), "day": pd.Categorical(rng.integers(3, size=row_count)), "x": x})
    return data.assign(y=rng.poisson(np.exp(x / 4 + rng.normal(0, 0.4, level_count)[shop])), area=shop % 7)


@pytest.mark.parametrize("formula", ["y ~ x + day + shop", "y ~ 0 + shop", "y ~ 0 + shop + I(x + 300)"])
def test_a_schur_basis_agrees_with_irls(shops, formula):
    fit, X = jg.glm(formula, shops, family="poisson"), read_formula(formula, shops).design.to_dense()
    assert fit._estimate.basis.diagonal_block_columns is not None
    assert_agrees(fit, fit_irls(X, shops["y"].to_numpy()))
    covariance = np.linalg.inv((X.T * fit.fitted.to_numpy()) @ X)
    assert_close(fit.vcov(), covariance, rtol=1e-7, atol=1e-10)


def test_inference_is_the_same_with_and_without_a_schur_basis(shops, select_plan):
    def compute_results():
        fit = jg.glm("y ~ x + shop + day", shops, family="quasipoisson")
        resampled = fit.bootstrap(4, seed=0).coef
        return fit.vcov(type="HC3"), fit.predict(shops[:9], se=True), fit.anova(), fit.vif(), resampled

    schur_results = compute_results()
    select_plan(use_schur_basis=False)
    for actual, expected in zip(schur_results, compute_results(), strict=True):
        assert_close(actual, expected, rtol=1e-6, atol=1e-9)


def test_a_schur_basis_does_not_change_which_columns_are_aliased_or_infinite(shops):
    is_unseparated = shops["shop"] != 5
    with ignore_glm_warnings():
        fit = jg.glm("y ~ x + shop", shops.assign(y=shops["y"] * is_unseparated), family="poisson")
    assert fit.coef[~np.isfinite(fit.coef)].to_dict() == {"shop5": -np.inf}
    X = read_formula("y ~ x + shop", shops).design.to_dense()
    assert_agrees(
        fit,
        fit_irls(X[:, np.isfinite(fit.coef)], shops["y"].to_numpy(), is_unseparated.to_numpy()),
        np.isfinite(fit.coef),
    )
    assert jg.glm("y ~ area + shop", shops, family="poisson").coef.isna().idxmax() == "shop118"


@pytest.mark.parametrize("formula", ["y ~ factor(area) + x + shop", "y ~ shop + factor(area) + x + I(2 * x)"])
def test_nested_factors_alias_the_later_columns(shops, formula):
    fit, X = jg.glm(formula, shops, family="poisson"), read_formula(formula, shops).design.to_dense()
    assert fit._estimate.basis.diagonal_block_columns is not None
    is_independent = np.diff([np.linalg.matrix_rank(X[:240, :end]) for end in range(1, X.shape[1] + 1)], prepend=0) > 0
    assert fit.coef.notna().tolist() == is_independent.tolist()
    assert_agrees(fit, fit_irls(X[:, is_independent], shops["y"].to_numpy()), is_independent)
    assert_close(fit.predict(shops[:50]), fit.fitted[:50])
