"""Each basis is orthonormal, reproduces its design, and identifies the aliased columns."""

import numpy as np
import pytest
from support import assert_close

from jaxglm.linalg.basis import (
    compute_aliased_schur_basis,
    compute_cholesky_basis,
    compute_orthonormal_basis,
    compute_qr_basis,
    compute_schur_basis,
    find_nested_coordinates,
)

INDICATOR_COLUMNS = np.arange(2, 7)


@pytest.fixture
def X(rng):
    """Return an intercept, a numeric column, five indicators of a six-level factor, and another numeric column."""
    indicators = np.eye(6)[np.arange(60) % 6, 1:]
    return np.column_stack([np.ones(60), rng.normal(5, 1, 60), indicators, rng.normal(0, 1e3, 60)])


def assert_is_basis(basis, X, aliased_columns=(), weights=None):
    Z, weights = X @ basis.transform, np.ones(len(X)) if weights is None else weights
    assert np.flatnonzero(basis.aliased).tolist() == list(aliased_columns)
    assert not basis.transform[basis.aliased].any()
    assert_close((Z.T * weights) @ Z / weights.sum(), np.eye(X.shape[1] - len(aliased_columns)), atol=1e-8)
    assert_close(Z @ basis.factor, X, atol=1e-8)


def test_cholesky_basis_whitens_a_design_of_full_rank(X):
    assert_is_basis(compute_cholesky_basis(X.T @ X / len(X)), X)


def test_nearly_collinear_column_is_rejected_by_cholesky_and_kept_by_qr(X, rng):
    X = np.column_stack([X, X[:, 1] + rng.normal(0, 1e-5, len(X))])
    assert compute_cholesky_basis(X.T @ X / len(X)) is None
    assert compute_schur_basis(INDICATOR_COLUMNS, X.T @ X / len(X), 1e-3) is None
    assert_is_basis(compute_orthonormal_basis(X), X)


def test_qr_basis_is_orthonormal_under_weights_over_several_blocks(rng):
    X, weights = rng.normal(3, 1, (9000, 3)), rng.random(9000)
    assert_is_basis(compute_qr_basis(X, weights), X, weights=weights)


def test_schur_basis_only_rescales_the_indicator_columns(X):
    basis = compute_schur_basis(INDICATOR_COLUMNS, X.T @ X / len(X), 1e-3)
    assert_is_basis(basis, X)
    assert_close(X @ basis.transform[:, :5], X[:, INDICATOR_COLUMNS] * 6**0.5)


def test_zero_columns_and_the_last_column_of_each_dependency_are_aliased(X):
    X = np.column_stack([X, X[:, 2] + X[:, 3], np.zeros(len(X)), X[:, 1] - 2])
    assert_is_basis(compute_orthonormal_basis(X), X, [8, 9, 10])
    assert_is_basis(compute_aliased_schur_basis(INDICATOR_COLUMNS, X.T @ X / len(X), 1e-3), X, [8, 9, 10])


def test_only_rows_in_the_row_space_are_estimable(X):
    basis = compute_orthonormal_basis(np.column_stack([X[:, :2], X[:, 1] - 2]))
    assert basis.is_estimable(np.array([[1, 7, 5], [0, 1, 1], [1, 7, 6]])).tolist() == [True, True, False]


def test_each_predictor_gets_a_separate_basis(X):
    basis = compute_orthonormal_basis(X[:, [0, 1, 1, 0, 7]], (3,))
    assert np.flatnonzero(basis.aliased).tolist() == [2]
    assert basis.predictor_splits == (2,)
    assert not basis.transform[:3, 2:].any()
    assert not basis.transform[3:, :2].any()


def test_nested_coordinates_exist_only_inside_the_column_space(X, rng):
    Z = X @ compute_orthonormal_basis(X).transform
    assert_close(Z @ find_nested_coordinates(X[:, :3], (), Z, ()), X[:, :3])
    assert find_nested_coordinates(rng.normal(size=(len(X), 1)), (), Z, ()) is None
