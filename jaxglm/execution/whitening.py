"""The orthonormal basis of a design that is read in blocks."""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from jaxglm import tuning
from jaxglm.execution.blocked_design import BlockedDesign, select_stratified_rows
from jaxglm.execution.plan import should_use_schur_basis
from jaxglm.execution.sources import CategoricalSource, RowSource
from jaxglm.linalg.basis import (
    GRAM_ALIASING_TOLERANCE,
    Basis,
    compute_aliased_schur_basis,
    compute_cholesky_basis,
    compute_gram_schmidt_basis,
    compute_qr_basis,
    compute_schur_basis,
)

# Transforming X'WX after summation amplifies its rounding error by the inverse square of the smallest relative pivot.
# Below these pivots, each block of X is transformed instead.
MIN_GRAM_TRANSFORM_PIVOT = 1e-3
_MIN_FLOAT32_GRAM_TRANSFORM_PIVOT = 0.1

_MAX_ALIASING_MEAN_SQUARE = 1e-20  # for each column, of the residual of a linear dependence that counts as exact


def whiten_blocked_design(X: BlockedDesign, is_used: np.ndarray, float32: bool) -> tuple[Basis, BlockedDesign]:
    """Return a basis for `X[is_used]`, and `X` in that basis. `X` must have the identity transform.

    The cheapest conclusive method is used: the Gram matrix of a sample, that of all the rows, then a QR decomposition.
    Columns that are independent in a sample are independent in all the rows, so most designs need only the first.
    """
    schur_columns = None if float32 else _select_schur_columns(X.source)
    with np.errstate(over="ignore", invalid="ignore"):
        basis = _compute_full_rank_basis(schur_columns, _compute_sample_gram(X, is_used))
        if basis is None:
            gram = X.compute_gram(is_used) / is_used.sum()
            basis = _compute_full_rank_basis(schur_columns, gram)
            basis = basis or _compute_aliased_basis(X, is_used, schur_columns, gram)
    if basis is not None and not (float32 and _compute_min_relative_pivot(basis) < _MIN_FLOAT32_GRAM_TRANSFORM_PIVOT):
        return basis, replace(X, transform=basis.transform, diagonal_block_columns=basis.diagonal_block_columns)
    basis = basis or compute_qr_basis(X, is_used)
    return basis, X.with_transform(basis.transform)


def _compute_sample_gram(X: BlockedDesign, is_used: np.ndarray) -> np.ndarray:
    sample_size = max(X.source.block_size, tuning.RANK_SAMPLE_ROWS_PER_COLUMN * X.shape[1])
    rows = select_stratified_rows(X.shape[0], sample_size)
    return X.take(rows).compute_gram(is_used[rows]) / max(is_used[rows].sum(), 1)


def _select_schur_columns(source: RowSource) -> np.ndarray | None:
    """Return the indicator columns of the largest factor, if they should be eliminated by a Schur complement."""
    if not isinstance(source, CategoricalSource) or not source.indicator_columns:
        return None
    columns = max(source.indicator_columns, key=len)
    return columns[: source.shape[1] - 1] if len(columns) and should_use_schur_basis(len(columns)) else None


def _compute_full_rank_basis(schur_columns: np.ndarray | None, gram: np.ndarray) -> Basis | None:
    """Return a basis from `gram`, or None if a relative pivot is below MIN_GRAM_TRANSFORM_PIVOT."""
    basis = None if schur_columns is None else compute_schur_basis(schur_columns, gram, MIN_GRAM_TRANSFORM_PIVOT)
    return basis or compute_cholesky_basis(gram, MIN_GRAM_TRANSFORM_PIVOT)


def _compute_min_relative_pivot(basis: Basis) -> float:
    """Return the smallest fraction of a column's norm that is orthogonal to the earlier columns."""
    factor = basis.factor[:, ~basis.aliased]
    return (np.abs(np.diag(factor)) / np.linalg.norm(factor, axis=0)).min(initial=1)


def _compute_aliased_basis(
    X: BlockedDesign, is_used: np.ndarray, schur_columns: np.ndarray | None, gram: np.ndarray
) -> Basis | None:
    """Return a basis from `gram` if every column with a small pivot is exactly aliased, and otherwise None."""
    if not np.isfinite(gram).all():
        return None
    norms = np.sqrt(np.diag(gram))
    scale = np.where(norms > 0, norms, 1)
    basis = (
        None if schur_columns is None else compute_aliased_schur_basis(schur_columns, gram, MIN_GRAM_TRANSFORM_PIVOT)
    )
    if basis is None:
        factor, pivots, rank, _ = lapack.dpstrf(gram / scale / scale[:, None], tol=GRAM_ALIASING_TOLERANCE)
        basis = compute_gram_schmidt_basis(np.triu(factor)[:rank, np.argsort(pivots)] * norms, MIN_GRAM_TRANSFORM_PIVOT)
    # One pass with a random combination of the linear dependences detects any that is only approximate.
    combination = np.zeros(len(gram))
    combination[basis.aliased] = np.random.default_rng(0).uniform(1, 2, basis.aliased.sum()) / scale[basis.aliased]
    residuals = (X @ (combination - basis.transform @ (basis.factor @ combination)))[is_used]
    return basis if residuals @ residuals / len(residuals) < _MAX_ALIASING_MEAN_SQUARE * len(gram) else None
