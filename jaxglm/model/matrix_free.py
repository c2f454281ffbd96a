"""Fits by L-BFGS for designs with too many columns to form a Gram matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np
from scipy import sparse
lazy from scipy.sparse.linalg import LinearOperator, lsmr

from jaxglm import tuning
from jaxglm.arrays import to_dense
from jaxglm.errors import NoCovarianceError, Status
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.plan import select_plan
from jaxglm.execution.problem import Problem
from jaxglm.execution.sources import CategoricalSource, DenseSource
from jaxglm.execution.streaming import solve_streamed
from jaxglm.execution.whitening import MIN_GRAM_TRANSFORM_PIVOT
from jaxglm.linalg.basis import ALIASING_TOLERANCE, Basis, compute_cholesky_basis
from jaxglm.recovery.result import RecoveredOutput
from jaxglm.recovery.separation import Separation, compute_recession_signs, remove_separation, with_separation_status
from jaxglm.rowwise.evaluation import compute_initial_rows
from jaxglm.solver.likelihood import Parameters

type _Block = np.ndarray | sparse.csr_array  # some rows of the source of a design

_ROUNDING_TOLERANCE = 1e-12
_MAX_LSMR_ITERATIONS = 2000


@dataclass(frozen=True)
class ScaledBasis(Basis):
    """A basis that centres and scales the columns without whitening. Only zero and constant columns are aliased."""

    @override
    def require_whitened(self, operation: str) -> None:
        raise ValueError(
            f"{operation} need the Gram matrix, which a matrix-free fit does not form. "
            f"solver='irls' forms it, for up to {tuning.MAX_GRAM_COLUMNS:,} columns."
        )


@dataclass(frozen=True)
class SparseSeparation(Separation):
    """A separation whose finite part has a sparse null space, in which every column is a direction of recession."""

    fixed_indices: np.ndarray  # the coordinate to fix for each of those directions

    @property
    @override
    def finite_rank(self) -> int:
        return self.rank - len(self.fixed_indices)

    @cached_property
    @override
    def fixed_mask(self) -> np.ndarray:
        return np.isin(np.arange(len(self.recession_direction)), self.fixed_indices)

    @override
    def compute_limits(self, rows: _Block, values: np.ndarray) -> np.ndarray:
        sparse_rows = sparse.csr_array(rows)
        slopes, tolerances = (
            sparse_rows @ self.finite_part_null_space,
            _ROUNDING_TOLERANCE * (abs(sparse_rows) @ abs(self.finite_part_null_space)),
        )
        is_increasing, is_decreasing = ((sign * slopes > tolerances).sum(axis=1) > 0 for sign in (1, -1))
        conditions = [is_increasing & is_decreasing, is_increasing, is_decreasing]
        return np.select(conditions, [np.nan, np.inf, -np.inf], values)


def _sum_columns(X: BlockedDesign, *terms: tuple[np.ndarray, Callable[[_Block], _Block]]) -> np.ndarray:
    """Return `weights @ function(source of X)` for each `(weights, function)` in `terms`, in one pass."""

    def sum_block(rows: slice, block: _Block) -> np.ndarray:
        return np.array([weights[rows] @ function(block) for weights, function in terms])

    return np.asarray(sum(X.map_blocks(sum_block)))


def _identity(block: _Block) -> _Block:
    return block


def _square(block: _Block) -> _Block:
    return block * block


def _rmatvec(Z: BlockedDesign, row_values: np.ndarray) -> np.ndarray:
    """Return `Z.T @ row_values`."""
    return _sum_columns(Z, (row_values, _identity))[0] @ Z.transform


def _compute_centers_and_norms(
    X: BlockedDesign, weights: np.ndarray, intercept_index: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the value to subtract from each column of `X`, and the weighted norm of the result: 0 for a constant.

    A column is centred if there is an intercept and its mean exceeds its standard deviation. The others gain little.
    """
    sums, squares = _sum_columns(X, (weights, _identity), (weights, _square))
    means, squared_norms = sums / weights.sum(), squares.copy()
    is_centered = (sums * means > squares / 2) & (intercept_index is not None)
    if intercept_index is not None:
        is_centered[intercept_index] = False

    def square_deviations(block: _Block) -> np.ndarray:
        return (to_dense(block[:, is_centered]) - means[is_centered]) ** 2

    if is_centered.any():  # a second pass: the one-pass formula cancels catastrophically for a time stamp
        squared_norms[is_centered] = _sum_columns(X, (weights, square_deviations))[0]
    squared_norms = np.where(squared_norms > ALIASING_TOLERANCE**2 * squares, squared_norms, 0)
    return np.where(is_centered, means, 0), np.sqrt(squared_norms)


def _compute_scaled_basis(problem: Problem, intercept_index: int | None) -> tuple[ScaledBasis, np.ndarray]:
    """Return a basis in which the information has a diagonal near 1, and the initial coordinates in it."""
    X, column_count = problem.design, problem.design.shape[1]
    eta, information = compute_initial_rows(problem.family, problem.y, problem.weights)
    working_weights = problem.weights * information
    centers, norms = _compute_centers_and_norms(X, working_weights, intercept_index)
    identity, is_nonzero = sparse.eye_array(column_count, format="csr"), norms > 0
    centering, coef = 0 * identity, np.zeros(column_count)
    if intercept_index is not None:
        intercept_value = X[:1][0, intercept_index]
        indices = np.full(column_count, intercept_index), np.arange(column_count)
        centering = sparse.csr_array((centers / intercept_value, indices), identity.shape)
        coef[intercept_index] = np.average(eta - problem.offset, weights=working_weights) / intercept_value
    transform = (identity - centering)[:, is_nonzero] @ sparse.diags_array(1 / norms[is_nonzero])
    factor = sparse.diags_array(norms[is_nonzero]) @ (identity + centering)[is_nonzero]
    return ScaledBasis(sparse.csr_array(transform), sparse.csr_array(factor), ~is_nonzero), factor @ coef


def _find_sparse_separation(problem: Problem, basis: Basis, intercept_index: int | None) -> SparseSeparation | None:
    """Return the separation by single columns and by the reference levels of factors, if there is any.

    A column x separates if |signs @ x| = sum(|x|): it is zero in each row whose response is not a support endpoint,
    and it moves the eta of all its other rows towards their endpoints.
    """
    X, column_count, has_weight = problem.design, problem.design.shape[1], problem.weights > 0
    signs = has_weight * compute_recession_signs(problem.family, problem.y).astype(float)
    if not signs.any():
        return None
    abs_sums, signed_sums = _sum_columns(X, (has_weight * 1.0, abs), (signs, _identity))
    is_finite = (np.abs(signed_sums) < abs_sums * (1 - _ROUNDING_TOLERANCE)) & ~basis.aliased
    fixed_columns = np.flatnonzero(~is_finite & ~basis.aliased)
    direction_blocks = [sparse.diags_array(np.sign(signed_sums), format="csc")[:, fixed_columns]]
    if isinstance(X.source, CategoricalSource) and intercept_index is not None:
        for indicator_columns in X.source.indicator_columns:
            reference = np.zeros(column_count)  # X @ reference is the indicator of the reference level
            reference[intercept_index], reference[indicator_columns] = 1, -1
            row_count, signed_sum = abs_sums @ reference, signed_sums @ reference
            if row_count == abs(signed_sum) > 0 and is_finite[indicator_columns].any():
                direction_blocks.append(sparse.csc_array(np.sign(signed_sum) * reference[:, None]))
                fixed_columns = np.append(fixed_columns, indicator_columns[is_finite[indicator_columns]][0])
    if not len(fixed_columns):
        return None
    directions = sparse.hstack(direction_blocks, format="csr")
    is_separated, null_space = has_weight & (X @ directions.sum(axis=1) != 0), basis.factor @ directions
    fixed_indices = np.cumsum(~basis.aliased)[fixed_columns] - 1
    return SparseSeparation(is_separated, np.zeros((basis.rank, 0)), null_space, null_space.sum(axis=1), fixed_indices)


def _transform_design(X: BlockedDesign, basis: Basis, intercept_index: int | None) -> BlockedDesign:
    """Return `X` in `basis`.

    Dense columns with a large mean are centred block by block, or rounding in the score would exceed the tolerance.
    """
    if intercept_index is not None and isinstance(X.source, DenseSource):
        shifts = np.abs(to_dense(basis.transform[[intercept_index]]))[0]
        if MIN_GRAM_TRANSFORM_PIVOT * shifts.max() > shifts[np.count_nonzero(~basis.aliased[:intercept_index])]:
            return X.with_transform(basis.transform)
    return replace(X, transform=basis.transform)


def maximize_matrix_free(problem: Problem, intercept_index: int | None) -> tuple[Basis, BlockedDesign, RecoveredOutput]:
    """Solve `problem`, given in its original columns, and return the basis, the design in it, and the solution."""
    basis, coef = _compute_scaled_basis(problem, intercept_index)
    Z = _transform_design(problem.design, basis, intercept_index)
    weights, fixed_mask = problem.weights, np.zeros(basis.rank, bool)
    if (separation := _find_sparse_separation(problem, basis, intercept_index)) is not None:
        weights, fixed_mask = remove_separation(weights, fixed_mask, separation)
    start = Parameters(coef, problem.start.shape, np.zeros(()))
    scaled_problem = problem._replace(design=Z, weights=weights, fixed_mask=fixed_mask, start=start, lbfgs=True)
    plan = select_plan(scaled_problem)
    output = solve_streamed(scaled_problem, plan, needs_covariance=False)
    if problem.float32 and output.status != Status.OK:
        return maximize_matrix_free(problem._replace(float32=None), intercept_index)
    return basis, Z, RecoveredOutput(with_separation_status(output, separation), separation, plan=plan)


def _compute_centered_gram(Z: BlockedDesign, weights: np.ndarray) -> np.ndarray:
    """Return the Gram matrix of `Z`. Columns with a large mean suffer cancellation, so they are recomputed centred."""
    gram = Z.compute_gram(weights)
    uncentered_norms = np.sqrt(_sum_columns(Z, (weights, _square))[0]) @ abs(Z.transform)  # near 1 once centred
    for index in np.flatnonzero(MIN_GRAM_TRANSFORM_PIVOT * uncentered_norms > 1):
        column = Z @ (np.arange(len(gram)) == index).astype(float)
        gram[index] = gram[:, index] = _rmatvec(Z, weights * column)
    return gram


def compute_matrix_free_covariance(
    Z: BlockedDesign, working_weights: np.ndarray, separation: Separation | None
) -> np.ndarray:
    """Return the inverse information of a matrix-free fit. Raise NoCovarianceError if it is too large or singular."""
    if (column_count := Z.shape[1]) > tuning.MAX_GRAM_COLUMNS:
        raise NoCovarianceError(
            f"Standard errors need the inverse of a {column_count:,} by {column_count:,} matrix, and the limit is "
            f"{tuning.MAX_GRAM_COLUMNS:,} columns. Test terms with lr_test() instead."
        )
    is_free = np.ones(column_count, bool) if separation is None else ~separation.fixed_mask
    if (basis := compute_cholesky_basis(_compute_centered_gram(Z[:, is_free], working_weights), 1e-6)) is None:
        raise NoCovarianceError(
            "There are no standard errors: some columns are collinear. solver='irls' finds and names them."
        )
    covariance = np.zeros((column_count, column_count))
    covariance[np.ix_(is_free, is_free)] = basis.transform @ basis.transform.T
    return covariance


def is_in_column_space(Z: BlockedDesign, vector: np.ndarray, row_mask: np.ndarray) -> bool:
    """Return whether a linear combination of the columns of `Z` equals `vector` on `row_mask`, by LSMR."""
    operator = LinearOperator(
        Z.shape,
        matvec=lambda coef: row_mask * (Z @ coef),
        rmatvec=lambda row_values: _rmatvec(Z, row_mask * row_values),
        dtype=float,
    )
    target, tolerance = row_mask * vector, _ROUNDING_TOLERANCE
    residual_norm = lsmr(operator, target, atol=tolerance, btol=tolerance, conlim=0, maxiter=_MAX_LSMR_ITERATIONS)[3]
    return bool(residual_norm <= 1e-7 * np.linalg.norm(target))
