"""Every execution plan, selected directly, agrees with an independent IRLS on the same difficult data."""

import pickle
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from plain_irls import (
    COLUMN_COUNT,
    LOG_GAMMA,
    ReferenceFit,
    assert_agrees,
    assert_is_poisson_maximum,
    compute_true_means,
    fit_irls,
    fit_poisson,
    record_passes,
    simulate_tall_data,
)
from scipy import sparse
from support import assert_close, assert_matches, ignore_glm_warnings

import jaxglm as jg
from jaxglm.execution import batch
from jaxglm.execution.plan import ExecutionPlan
from jaxglm.execution.sources import CategoricalSource, DenseSource, SparseSource
from jaxglm.execution.streaming import select_pilot_rows

ROW_COUNT, BLOCK_SIZE = 40_000, 4096
PILOT_ROWS = select_pilot_rows(ROW_COUNT, COLUMN_COUNT, BLOCK_SIZE)
IS_UNSAMPLED = ~np.isin(np.arange(ROW_COUNT), PILOT_ROWS)
UNSAMPLED_ROW = np.flatnonzero(IS_UNSAMPLED)[0]
TERMS = "x1 + x2 + x3 + x4 + x5 + g"

IN_MEMORY = {"design_form": "dense", "executor": "in_memory"}
STREAMING = {"design_form": "blocked", "executor": "streaming", "block_size": BLOCK_SIZE}
MATRIX_FREE = STREAMING | {"design_form": "matrix_free"}


class Dataset(NamedTuple):
    """One Poisson model as arrays and as a frame, with its reference fit."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    frame: pd.DataFrame
    expected: ReferenceFit

    def fit(self, input_format, **options):
        options |= {"weights": self.weights, "offset": self.offset}
        if input_format == "formula":
            return jg.glm(f"y ~ {TERMS}", self.frame, family="poisson", **options)
        convert = {"row-major": np.ascontiguousarray, "column-major": np.asfortranarray, "sparse": sparse.csr_array}
        return fit_poisson(convert[input_format](self.X), self.y, **options)


@pytest.fixture(scope="module", params=[True, False], ids=["rare level unsampled", "rare level sampled"])
def dataset(request):
    """Rows sorted by response, a rare level, an outlier that the pilot sample misses, zero weights and an offset."""
    rng = np.random.default_rng(0)
    X, y = simulate_tall_data(rng, ROW_COUNT)
    order = np.argsort(y, kind="stable")
    X, y = X[order], y[order]
    rare_rows = rng.choice(np.flatnonzero(request.param == IS_UNSAMPLED), 20, replace=False)
    levels = np.where(X[:, -2] > 0, "b", "a").astype(object)
    levels[rare_rows] = "rare"
    X[:, -2], X[:, -1], X[UNSAMPLED_ROW, 1] = levels == "b", levels == "rare", 15
    weights, offset = rng.integers(4, size=ROW_COUNT) / 2, rng.normal(0, 0.1, ROW_COUNT)
    weights[[UNSAMPLED_ROW, *rare_rows]] = 1
    frame = pd.DataFrame({f"x{index}": X[:, index] for index in range(1, 6)} | {"g": pd.Categorical(levels), "y": y})
    return Dataset(X, y, weights, offset, frame, fit_irls(X, y, weights, offset))


@pytest.fixture
def passes(monkeypatch):
    return record_passes(monkeypatch)


def assert_pilot_fit_ran(passes):
    """Check that the first pass read exactly PILOT_ROWS, so the pilot fit saw no row of IS_UNSAMPLED."""
    np.testing.assert_array_equal(passes[0].rows, PILOT_ROWS)
    assert passes[-1].shape[0] == ROW_COUNT


# Every plan on the same data


@pytest.mark.parametrize(
    ("design_form", "input_format", "dtype"),
    [
        ("dense", "row-major", "float64"),
        ("dense", "row-major", "float32"),
        ("blocked", "row-major", "float64"),
        ("blocked", "formula", "float64"),
    ],
)
def test_the_in_memory_executor_agrees_with_irls(dataset, select_plan, passes, design_form, input_format, dtype):
    select_plan(design_form=design_form, executor="in_memory")
    fit = dataset.fit(input_format, dtype=dtype)
    assert (fit.plan.executor, fit.plan.hessian, fit.plan.precision) == ("in_memory", "exact", dtype)
    assert (fit.plan.block_size > ROW_COUNT) == (design_form == "dense")  # only a dense plan counts padding
    assert not passes
    assert_agrees(fit, dataset.expected, rtol=1e-8 if dtype == "float64" else 1e-4)


@pytest.mark.parametrize(
    ("input_format", "source_type", "dtype"),
    [
        ("row-major", DenseSource, "float64"),
        ("row-major", DenseSource, "float32"),
        ("column-major", DenseSource, "float64"),
        ("formula", CategoricalSource, "float64"),
        ("sparse", SparseSource, "float64"),
    ],
)
def test_streaming_bfgs_agrees_with_irls(dataset, select_plan, passes, input_format, source_type, dtype):
    select_plan(**STREAMING)
    fit = dataset.fit(input_format, dtype=dtype)
    plan = fit.plan
    assert (plan.executor, plan.hessian, plan.precision, plan.block_size) == ("streaming", "bfgs", dtype, BLOCK_SIZE)
    assert {type(design.source) for design in passes} == {source_type}
    assert_pilot_fit_ran(passes)
    assert_agrees(fit, dataset.expected, rtol=1e-8 if dtype == "float64" else 1e-4)


@pytest.mark.parametrize(
    ("overrides", "input_format", "solver", "rtol"),
    [
        (STREAMING, "row-major", "lbfgs", 1e-7),
        (MATRIX_FREE, "row-major", "auto", 1e-5),
        (MATRIX_FREE, "formula", "auto", 1e-5),
    ],
    ids=["whitened", "matrix-free dense", "matrix-free categorical"],
)
def test_streaming_lbfgs_agrees_with_irls(dataset, select_plan, overrides, input_format, solver, rtol):
    select_plan(**overrides)
    fit = dataset.fit(input_format, solver=solver)
    assert (fit.plan.executor, fit.plan.hessian, fit.plan.block_size) == ("streaming", "lbfgs", BLOCK_SIZE)
    assert_agrees(fit, dataset.expected, rtol=rtol)


@pytest.fixture
def batch_plans(monkeypatch, select_plan):
    """Select chunks of 2 models, and return a list that receives the plan of each batch."""
    plans, select_batch_plan = [], batch.select_batch_plan

    def record_plan(*arguments):
        plans.append(select_batch_plan(*arguments))
        return plans[-1]

    select_plan(chunk_size=2)
    monkeypatch.setattr(batch, "select_batch_plan", record_plan)
    return plans


def test_a_batch_of_responses_agrees_with_irls(dataset, batch_plans):
    X, y, weights, offset, frame, _ = dataset
    Y = np.column_stack([y, y[::-1], y + 1])
    fits = jg.glm_many(f"~ {TERMS}", frame, Y, family="poisson", weights=weights, offset=offset)
    for index, response in enumerate(Y.T):
        expected = fit_irls(X, response, weights, offset)
        assert_matches(fits.coef.iloc[index], expected.coef, 1e-8, expected.se)
        assert_close(fits.se.iloc[index], expected.se, rtol=1e-8, atol=0)
    assert [(plan.executor, plan.hessian, plan.block_size) for plan in batch_plans] == [("batch", "exact", 2)]


def test_a_batch_of_resamples_agrees_with_irls(dataset, batch_plans, rng):
    X, y, weights, offset = (values[dataset.weights > 0] for values in dataset[:4])
    identity, resample = np.arange(len(y)), rng.integers(len(y), size=len(y))
    actual = dataset.fit("row-major").bootstrap(indices=[identity, resample, identity]).coef.to_numpy()
    resampled = fit_irls(X[resample], y[resample], weights[resample], offset[resample])
    for coef, expected in zip(actual, [dataset.expected, resampled, dataset.expected], strict=True):
        assert_matches(coef, expected.coef, 1e-8, expected.se)
    assert [(plan.executor, plan.block_size) for plan in batch_plans] == [("batch", 2)]


def test_the_kernel_under_vmap_agrees_with_irls(dataset):
    X, y = dataset.X, dataset.y
    all_weights = np.array([np.ones(ROW_COUNT), dataset.weights])
    with jax.enable_x64(True):
        actual = np.asarray(jax.vmap(lambda weights: jg.kernel.fit(jg.Poisson(), X, y, weights).coef)(all_weights))
    assert_close(actual, [fit_irls(X, y, weights).coef for weights in all_weights], rtol=1e-8)


# The plan object


def test_a_plan_prints_in_one_line():
    plan = ExecutionPlan("streaming", "cpu", "float64", 4096, "bfgs", "cpu", (0,))
    assert repr(plan) == "ExecutionPlan(streaming on cpu, float64, 4,096 rows per call, bfgs Hessian)"
    plan = ExecutionPlan("batch", "NVIDIA H100", "float32", 512, "reused", "gpu", (0, 1))
    assert str(plan) == "ExecutionPlan(batch on 2 × NVIDIA H100, float32, 512 models per call, reused Hessian)"


def test_a_pickled_fit_keeps_its_plan(rng, select_plan):
    select_plan(**STREAMING)
    fit = fit_poisson(*simulate_tall_data(rng, ROW_COUNT))
    assert fit.plan.executor == "streaming"
    assert pickle.loads(pickle.dumps(fit)).plan == pickle.loads(pickle.dumps(fit.plan)) == fit.plan


@pytest.mark.parametrize("overrides", [IN_MEMORY, STREAMING], ids=["in memory", "streaming"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_regular_fit_takes_few_iterations(rng, select_plan, overrides, order):
    select_plan(**overrides)
    X, y = simulate_tall_data(rng, ROW_COUNT)
    weights, offset = rng.uniform(0.5, 2, ROW_COUNT), rng.normal(0, 0.1, ROW_COUNT)
    fit = fit_poisson(np.asarray(X, order=order), y, weights=weights, offset=offset)
    assert fit.plan.executor == overrides["executor"]
    assert_agrees(fit, fit_irls(X, y, weights, offset))
    assert 1 <= fit.n_iter <= 8


# Data for which the pilot sample is not representative


@pytest.fixture
def pilot_data(rng, select_plan, passes):
    """Yield X and y for a streaming fit, and check afterwards that its pilot fit ran on PILOT_ROWS."""
    select_plan(**STREAMING)
    yield simulate_tall_data(rng, ROW_COUNT)
    assert_pilot_fit_ran(passes)


@pytest.mark.parametrize("sort_key", ["response", "column"])
def test_row_order_does_not_change_the_fit(pilot_data, sort_key):
    X, y = pilot_data
    order = np.argsort(y if sort_key == "response" else X[:, 1])
    assert_agrees(fit_poisson(X[order], y[order]), fit_irls(X, y))


def test_a_level_outside_the_pilot_sample_is_estimated(pilot_data, rng):
    X, y = pilot_data
    X[:, -1] = IS_UNSAMPLED & (rng.random(ROW_COUNT) < 1e-3)
    assert X[:, -1].any()
    assert not X[PILOT_ROWS, -1].any()
    assert_agrees(fit_poisson(X, y), fit_irls(X, y))


@pytest.mark.parametrize("outlier", [30, 300, 1e4])
def test_an_outlier_outside_the_pilot_sample_costs_few_passes(pilot_data, passes, outlier):
    X, y = pilot_data
    X[UNSAMPLED_ROW, 1] = outlier
    assert X[PILOT_ROWS, 1].max() < 10
    fit = fit_poisson(X, y)
    assert_is_poisson_maximum(fit, X, y)
    assert fit.n_iter < 25
    assert 4 <= sum(design.shape[0] == ROW_COUNT for design in passes) < 30  # n_iter omits an abandoned run


def test_an_outlier_converges_under_a_saturating_link(rng, passes):
    X, _ = simulate_tall_data(rng, 70_000)
    y = rng.random(len(X)) < -np.expm1(-compute_true_means(X) / 3)
    outlier_row = np.flatnonzero(~y)[0]
    X[outlier_row, 1] = 1000
    fit = jg.glm_fit(X, y, family="binomial", link="cloglog")
    assert passes[0].shape[0] < len(X)
    assert outlier_row not in passes[0].rows
    hazard = np.exp(X @ fit.coef.to_numpy())
    assert np.abs(X.T @ np.where(y, hazard / np.expm1(hazard), -hazard)).max() < 1e-4


def test_the_deviance_is_finite_where_the_mean_of_an_outlier_underflows():
    with jax.enable_x64(True):
        actual = np.asarray(jg.Poisson().unit_deviance(np.array([2.0, 0.0]), jax.numpy.full(2, -800.0)))
    assert_close(actual, [2 * (2 * (np.log(2) + 800) - 2), 0])


def test_the_pilot_fit_is_skipped_if_its_sample_has_no_weight(rng, select_plan, passes):
    select_plan(**STREAMING)
    X, y = simulate_tall_data(rng, ROW_COUNT)
    assert_agrees(fit_poisson(X, y, weights=IS_UNSAMPLED * 1.0), fit_irls(X[IS_UNSAMPLED], y[IS_UNSAMPLED]))
    assert {design.shape[0] for design in passes} == {ROW_COUNT}


def test_separation_is_detected_after_a_pilot_fit(pilot_data, rng):
    X, y = pilot_data
    X[:, -1] = is_separated = (y == 0) & (rng.random(ROW_COUNT) < 0.1)
    with ignore_glm_warnings():
        fit = fit_poisson(X, y)
    assert (fit.status, fit.coef.iloc[-1]) == ("separation", -np.inf)
    assert_agrees(fit, fit_irls(X[~is_separated, :-1], y[~is_separated]), slice(-1))


def test_a_non_canonical_link_converges_on_large_responses(pilot_data, rng):
    X, _ = pilot_data
    y = rng.gamma(2, compute_true_means(X) / 2) * 1e9
    assert_agrees(jg.glm_fit(X, y, family="gamma", link="log"), fit_irls(X, y, family=LOG_GAMMA))


def test_a_pilot_estimate_that_is_infeasible_for_other_rows_is_discarded(pilot_data, rng):
    X, _ = pilot_data
    y = rng.poisson(20 + X[:, 1]).astype(float)
    X[UNSAMPLED_ROW, 1] = -100
    assert X[UNSAMPLED_ROW] @ np.linalg.lstsq(X[PILOT_ROWS], y[PILOT_ROWS])[0] < 0
    fit = fit_poisson(X, y, link="identity")
    mu = X @ fit.coef.to_numpy()
    assert mu.min() > 0
    assert np.abs(np.linalg.solve((X.T * y / mu**2) @ X, X.T @ (y / mu - 1))).max() < 1e-8
