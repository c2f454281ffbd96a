"""Each design operator against the NumPy matrix that it represents."""

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag
from support import assert_close

from jaxglm.linalg.categorical_operator import CategoricalOperator
from jaxglm.linalg.operators import (
    BorderedOperator,
    ColumnMajorOperator,
    MultiPredictorOperator,
    RowMajorOperator,
    TransformedOperator,
)


@jax.enable_x64(True)
def compute_products(operator, coef, row_values, weights):
    def multiply(operator):
        products = operator.matvec(coef), operator.rmatvec(row_values), operator.compute_gram(weights)
        return *products, operator.compute_column_max_abs()

    return jax.device_get(jax.jit(multiply)(operator))


def assert_represents(operator, X, rng, is_bound_tight=True):
    coef, row_values, weights = rng.normal(size=X.shape[1]), rng.normal(size=len(X)), rng.random(len(X))
    matvec, rmatvec, gram, bound = compute_products(operator, coef, row_values, weights)
    assert_close(matvec, X @ coef)
    assert_close(rmatvec, X.T @ row_values)
    assert_close(gram, (X.T * weights) @ X)
    assert (bound >= np.abs(X).max(axis=0)).all()
    if is_bound_tight:
        assert_close(bound, np.abs(X).max(axis=0))


@pytest.mark.parametrize("has_products", [False, True])
def test_column_major_operator_matches_its_matrix(rng, has_products):
    X = rng.normal(size=(48, 5))
    operator = ColumnMajorOperator(X.T)
    assert_represents(operator.with_products() if has_products else operator, X, rng)


@pytest.mark.parametrize(("shape", "dtype"), [((37, 3), np.int8), ((512, 24), np.float32)])
def test_row_major_operator_computes_in_float64_for_any_stored_dtype(rng, shape, dtype):
    X = rng.normal(0, 20, shape).astype(dtype)
    assert_represents(RowMajorOperator(X), X.astype(float), rng)


def test_transformed_operator_matches_the_product_with_its_basis(rng):
    X, basis = rng.normal(size=(20, 5)), rng.normal(size=(5, 3))
    assert_represents(TransformedOperator(ColumnMajorOperator(X.T), basis), X @ basis, rng, is_bound_tight=False)


def test_bordered_operator_replaces_the_last_column(rng):
    X = rng.normal(size=(20, 4))
    assert_represents(BorderedOperator(ColumnMajorOperator((X * [1, 1, 1, 0]).T), X[:, -1]), X, rng)


@pytest.mark.parametrize("row_count", [40, 2400], ids=["separate", "crossed"])
def test_categorical_operator_matches_its_indicator_matrix(rng, row_count):
    widths, numeric = (2, 3, 2), rng.normal(size=(row_count, 2))
    codes, values = tuple(rng.integers(width + 1, size=row_count) for width in widths), rng.normal(size=row_count)
    indicators = [np.eye(width + 1)[group_codes] for width, group_codes in zip(widths, codes, strict=True)]
    order = rng.permutation([0, 1, 2, 3, 5, 6, 7, 9, 10])  # omits each group's extra code
    X = np.hstack([numeric, *indicators[:2], indicators[2] * values[:, None]])[:, order]
    operator = CategoricalOperator(numeric, codes, (None, None, values), order, widths)
    assert_represents(operator, X, rng, is_bound_tight=False)


@pytest.mark.parametrize("has_products", [False, True])
def test_multi_predictor_operator_matches_a_block_diagonal_matrix(rng, has_products):
    columns, coef, row_values = rng.normal(size=(5, 20)), rng.normal(size=5), rng.normal(size=(2, 20))
    first, cross, second = rng.random((3, 20))
    operator, X = MultiPredictorOperator(columns, (3,)), block_diag(columns[:3].T, columns[3:].T)
    operator = operator.with_products() if has_products else operator
    matvec, rmatvec, gram, bound = compute_products(operator, coef, tuple(row_values), [[first], [cross, second]])
    weight_matrix = np.block([[np.diag(first), np.diag(cross)], [np.diag(cross), np.diag(second)]])
    assert_close(np.concatenate(matvec), X @ coef)
    assert_close(rmatvec, X.T @ row_values.ravel())
    assert_close(gram, X.T @ weight_matrix @ X)
    assert_close(bound, np.abs(X).max(axis=0))
