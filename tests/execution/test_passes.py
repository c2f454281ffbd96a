"""A streaming fit makes few passes over its rows, and omits none that its accuracy needs."""

import numpy as np
import pytest
from plain_irls import (
    COLUMN_COUNT,
    ROW_COUNT,
    assert_agrees,
    assert_is_poisson_maximum,
    compute_true_means,
    fit_irls,
    fit_poisson,
    record_passes,
    simulate_tall_data,
)
from support import assert_close, ignore_glm_warnings

import jaxglm as jg
from jaxglm.linalg.factorization import DenseFactorization
from jaxglm.linalg.products import compute_weighted_gram
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.solver.likelihood import LossAndScore, Parameters
from jaxglm.solver.newton import HessianFactorization
from jaxglm.solver.quasi_newton import BFGSHessian


@pytest.fixture
def passes(monkeypatch):
    return record_passes(monkeypatch)


def count_full_passes(passes):
    return sum(design.shape[0] == ROW_COUNT for design in passes)


def test_outliers_under_a_non_canonical_link_cost_few_passes(rng, passes):
    X, _ = simulate_tall_data(rng)
    y = rng.gamma(2, compute_true_means(X) / 2)
    X[rng.integers(ROW_COUNT, size=3), 1:] *= 100
    fit = jg.glm_fit(X, y, family="gamma", link="log")
    ratio = y / np.exp(X @ fit.coef.to_numpy())
    newton_step = np.linalg.solve((X.T * ratio) @ X, X.T @ (ratio - 1))
    assert np.abs(newton_step).max() < 1e-8
    assert 8 <= count_full_passes(passes) < 60  # Fisher scoring alone takes many hundreds


@pytest.mark.parametrize("outlier", [100, 300, 3000, -3000])
def test_an_outlier_whose_mean_would_overflow_costs_few_passes(rng, passes, outlier):
    X, y = simulate_tall_data(rng)
    X[77, 1] = outlier
    assert_is_poisson_maximum(fit_poisson(X, y), X, y)
    assert 4 <= count_full_passes(passes) < 30


def test_a_loop_that_stops_early_is_corrected_by_the_final_evaluation(rng, monkeypatch):
    monkeypatch.setattr("jaxglm.execution.streaming._compute_tolerance", lambda evaluator, step: 1e-4)
    X, y = simulate_tall_data(rng)
    assert_agrees(fit_poisson(X, y), fit_irls(X, y))


@pytest.mark.parametrize(("mean", "noise_std", "expected_count"), [(0, 1, 1), (1e6, 1, 1), (0, 1e-5, 2)])
def test_least_squares_takes_one_pass_unless_its_loss_cancels(rng, passes, mean, noise_std, expected_count):
    X, _ = simulate_tall_data(rng)
    X[:, -1] = np.arange(ROW_COUNT) == 1  # a row that the sample misses
    y, weights = rng.normal(np.log(compute_true_means(X)), noise_std), rng.uniform(0.5, 2, ROW_COUNT)
    coef, (residual_sum_of_squares,), *_ = np.linalg.lstsq(X * weights[:, None] ** 0.5, y * weights**0.5)
    fit = jg.glm_fit(X, y + mean, family="gaussian", weights=weights)
    assert_agrees(fit, (coef + mean * np.eye(COLUMN_COUNT)[0], np.diag(np.linalg.inv((X.T * weights) @ X)) ** 0.5))
    assert_close(
        [fit.deviance, fit.dispersion],
        [residual_sum_of_squares, residual_sum_of_squares / (ROW_COUNT - COLUMN_COUNT)],
        rtol=1e-9,
        atol=0,
    )
    assert count_full_passes(passes) == expected_count


def test_an_exact_least_squares_fit_has_zero_dispersion(rng):
    X, _ = simulate_tall_data(rng)
    fit = jg.glm_fit(X, X @ np.arange(COLUMN_COUNT), family="gaussian")
    assert_close(fit.coef, np.arange(COLUMN_COUNT), rtol=0, atol=1e-12)
    assert 0 <= fit.dispersion < 1e-24


@pytest.mark.parametrize(
    ("row_count", "column_count", "row_axis"), [(3001, 50, 0), (20_000, 7, 1), (9000, 20, 1), (130, 3, 0)]
)
def test_a_tiled_gram_matrix_equals_the_direct_product(rng, row_count, column_count, row_axis):
    X, weights = rng.normal(size=(row_count, column_count)), rng.normal(size=row_count)
    actual = CompiledFunction(compute_weighted_gram)(X.T if row_axis else X, weights, row_axis=row_axis)
    assert_close(actual, (X.T * weights) @ X, rtol=1e-11, atol=1e-11)


def test_a_bfgs_update_satisfies_the_secant_equation(rng):
    design = rng.normal(size=(40, 4))
    true_hessian, step = design.T @ design, rng.normal(size=4)
    initial_hessian, score = 1.2 * true_hessian + np.eye(4), true_hessian @ step
    inverse = np.linalg.inv(initial_hessian[:3, :3])
    factorization = HessianFactorization(
        DenseFactorization(inverse, 1), inverse @ initial_hessian[3, :3], 1 / np.linalg.inv(initial_hessian)[3, 3]
    )
    hessian = BFGSHessian(factorization)
    hessian.update(Parameters(step[:3], step[3]), LossAndScore(0, np.zeros(3), 0))
    actual = hessian.update(Parameters(np.zeros(3), 0), LossAndScore(0, score[:3], score[3]))
    shape_step = (score[3] - actual.shape_sensitivity @ score[:3]) / actual.shape
    assert_close([*actual.coef - actual.shape_sensitivity * shape_step, shape_step], step, rtol=1e-12)


def test_a_streaming_fit_reaches_a_boundary_maximum_in_bounded_passes(rng, select_plan, passes):
    X = np.column_stack([np.ones(3000), rng.normal(size=(3000, 3))])
    y = rng.poisson(np.exp(X @ [0, 0.5, -0.4, 0.3]))
    with ignore_glm_warnings():
        in_memory = fit_poisson(X, y, link="identity")
        select_plan(design_form="blocked")
        streamed = fit_poisson(X, y, link="identity")
    assert (streamed.plan.executor, in_memory.plan.executor) == ("streaming", "in_memory")
    assert streamed.status == in_memory.status == "boundary"
    assert_close(streamed.coef, in_memory.coef, rtol=1e-8)
    assert 50 <= len(passes) < 250
