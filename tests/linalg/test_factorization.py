"""The sweep, Cholesky and block Schur factorizations against NumPy's inverse."""

import jax
import numpy as np
import pytest
from support import assert_close

from jaxglm import tuning
from jaxglm.linalg.factorization import factorize_symmetric

pytestmark = pytest.mark.parametrize(
    ("order", "diagonal_order"),
    [(6, 0), (tuning.MAX_SWEEP_ORDER + 2, 0), (9, 4)],
    ids=["sweep", "cholesky", "schur"],
)


@jax.enable_x64(True)
def factorize(matrix, fixed_mask, diagonal_order):
    return jax.device_get(jax.jit(factorize_symmetric, static_argnums=2)(matrix, fixed_mask, diagonal_order))


def simulate_design(rng, order, diagonal_order):
    """Return a matrix whose first `diagonal_order` columns are the indicators of one factor."""
    X = rng.normal(size=(100, order))
    X[:, :diagonal_order] = np.arange(100)[:, None] % (diagonal_order + 1) == np.arange(diagonal_order)
    return X


def invert_submatrix(matrix, mask):
    inverse = np.zeros_like(matrix)
    inverse[np.ix_(mask, mask)] = np.linalg.inv(matrix[np.ix_(mask, mask)])
    return inverse


@pytest.mark.parametrize("fixed_indices", [[], [1, 5]])
def test_factorization_inverts_the_free_submatrix(rng, order, diagonal_order, fixed_indices):
    X, vector = simulate_design(rng, order, diagonal_order), rng.normal(size=order)
    gram, is_free = X.T @ X, ~np.isin(np.arange(order), fixed_indices)
    actual, expected = factorize(gram, ~is_free, diagonal_order), invert_submatrix(gram, is_free)
    assert_close(actual.compute_inverse(), expected)
    assert_close(actual.solve(vector), expected @ vector)
    submatrix = gram[np.ix_(is_free, is_free)]
    assert_close(actual.min_relative_pivot, np.diag(np.linalg.cholesky(submatrix)).min() ** 2 / submatrix.max())


def test_later_of_dependent_coordinates_is_zero(rng, order, diagonal_order):
    X = simulate_design(rng, order, diagonal_order)
    X[:, 5] = X[:, 0] - X[:, 4]
    actual = factorize(X.T @ X, np.zeros(order, bool), diagonal_order)
    assert abs(actual.min_relative_pivot) < 1e-14
    assert_close(actual.compute_inverse(), invert_submatrix(X.T @ X, np.arange(order) != 5))


def test_indefinite_matrix_gives_a_positive_definite_inverse(rng, order, diagonal_order):
    X = simulate_design(rng, order, diagonal_order)
    matrix = X.T @ X
    matrix[5, 5] *= -1
    actual = factorize(matrix, np.zeros(order, bool), diagonal_order)
    assert actual.min_relative_pivot < 0
    assert np.linalg.eigvalsh(actual.compute_inverse()).min() > 0
