"""Orthonormal bases of a design's column space, and the detection of aliased columns.

The solver works on X @ transform, whose columns are orthogonal with a mean square of 1. Column scales, column means
and near collinearity then affect neither its accuracy nor its iteration count.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, lapack

from jaxglm import tuning

ALIASING_TOLERANCE = 1e-11  # as in R: a column's residual norm on the earlier columns, relative to its norm
GRAM_ALIASING_TOLERANCE = 1e-10  # on the square of that ratio, which is all that a Gram matrix resolves


class RowSliceable(Protocol):
    """A matrix that can be read in blocks of rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The row count and the column count."""

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Basis:
    """A change of basis: coefficients are `transform @ coordinates`, and X = Z @ factor for Z = X @ transform."""

    transform: np.ndarray  # (p, rank), zero in the aliased rows; a sparse array in a matrix-free fit
    factor: np.ndarray  # (rank, p)
    aliased: np.ndarray  # (p,)
    predictor_splits: tuple[int, ...] = ()  # the first coordinate of each linear predictor after the first
    diagonal_block_columns: np.ndarray | None = None  # indicator columns that, rescaled, are the first coordinates

    @property
    def rank(self) -> int:
        """The number of coordinates."""
        return self.transform.shape[1]

    @property
    def sparse_transform(self) -> np.ndarray | sparse.csr_array:
        """`transform`, as a sparse array if its diagonal block makes sparse products faster."""
        is_sparse = self.diagonal_block_columns is not None and len(self.diagonal_block_columns) > 0.95 * self.rank
        return sparse.csr_array(self.transform) if is_sparse else self.transform

    @property
    def predictor_indices(self) -> np.ndarray:
        """The index of each coordinate's linear predictor."""
        return np.searchsorted(self.predictor_splits, np.arange(self.rank), "right")

    @property
    def predictor_masks(self) -> np.ndarray:
        """The mask of each linear predictor's coordinates, (predictors, rank)."""
        return self.predictor_indices == np.arange(len(self.predictor_splits) + 1)[:, None]

    def is_estimable(self, rows: np.ndarray) -> np.ndarray:
        """Return which `rows` lie in the row space of X, so that their linear predictors are estimable."""
        dependent = self.factor[:, self.aliased]
        combination = self.transform @ dependent
        rounding = 1e-7 * (np.abs(rows) @ np.abs(combination) + np.abs(dependent).sum(axis=0))
        return ~(np.abs(rows @ combination - rows[:, self.aliased]) > rounding).any(axis=1)

    def require_whitened(self, operation: str) -> None:
        """Raise `ValueError` naming `operation` in a subclass whose basis is not orthonormal."""

    def compute_submodel_basis(self, columns: np.ndarray) -> np.ndarray:
        """Return an orthonormal basis, in coordinates, of the submodel that has only `columns`."""
        self.require_whitened("Tables of deviance")
        return self.factor[:, columns] @ compute_gram_schmidt_basis(self.factor[:, columns]).transform


def compute_orthonormal_basis(X: np.ndarray, predictor_splits: tuple[int, ...] = ()) -> Basis:
    """Return a basis of `X`, block diagonal by predictor. Of collinear columns the later is aliased, as in R."""
    if predictor_splits:
        parts = [compute_orthonormal_basis(part) for part in np.split(X, predictor_splits, axis=1)]
        transform = block_diag(*(part.transform for part in parts))
        factor = block_diag(*(part.factor for part in parts))
        ranks = np.cumsum([part.rank for part in parts])
        return Basis(transform, factor, np.concatenate([part.aliased for part in parts]), tuple(ranks[:-1].tolist()))
    with np.errstate(over="ignore", invalid="ignore"):
        return compute_cholesky_basis(X.T @ X / len(X)) or compute_qr_basis(X)


def compute_cholesky_basis(gram: np.ndarray, min_relative_norm: float = 1e-4) -> Basis | None:
    """Return the basis from the Cholesky factor of `gram`.

    Return None unless each column's residual norm on the earlier columns exceeds `min_relative_norm` times its norm.
    """
    factor, error_code = lapack.dpotrf(gram)
    if error_code or not len(gram) or not (np.diag(factor) > min_relative_norm * np.sqrt(np.diag(gram))).all():
        return None
    return Basis(lapack.dtrtri(factor)[0], factor, np.zeros(len(gram), bool))


def compute_schur_basis(indicators: np.ndarray, gram: np.ndarray, min_relative_norm: float) -> Basis | None:
    """Return `compute_cholesky_basis` with the orthogonal columns `indicators` ordered first and only rescaled."""
    column_count, indicator_count, norms = len(gram), len(indicators), np.sqrt(np.diag(gram))
    other_columns, coordinates = np.delete(np.arange(column_count), indicators), np.arange(indicator_count)
    if not (norms > 0).all():
        return None
    coupling = gram[np.ix_(indicators, other_columns)] / norms[indicators, None]
    complement = compute_cholesky_basis(gram[np.ix_(other_columns, other_columns)] - coupling.T @ coupling)
    if complement is None or not (np.diag(complement.factor) > min_relative_norm * norms[other_columns]).all():
        return None
    transform, factor = np.zeros((2, column_count, column_count))
    factor[coordinates, indicators] = norms[indicators]
    factor[:, other_columns] = np.vstack([coupling, complement.factor])
    transform[indicators, coordinates] = 1 / norms[indicators]
    transform[other_columns, indicator_count:] = complement.transform
    transform[indicators, indicator_count:] = -coupling / norms[indicators, None] @ complement.transform
    return Basis(transform, factor, np.zeros(column_count, bool), diagonal_block_columns=indicators)


def compute_aliased_schur_basis(indicators: np.ndarray, gram: np.ndarray, min_relative_norm: float) -> Basis | None:
    """Return `compute_schur_basis` for a singular `gram`. The caller must verify the aliases against the rows."""
    aliased = _find_aliased_candidates(indicators, gram)
    kept, indicators = np.flatnonzero(~aliased), indicators[~aliased[indicators]]
    reduced = compute_schur_basis(np.searchsorted(kept, indicators), gram[np.ix_(kept, kept)], min_relative_norm)
    if reduced is None:
        return None
    transform, factor = np.zeros((len(gram), len(kept))), np.zeros((len(kept), len(gram)))
    transform[kept], factor[:, kept] = reduced.transform, reduced.factor
    factor[:, aliased] = transform.T @ gram[:, aliased]
    return Basis(transform, factor, aliased, diagonal_block_columns=indicators)


def _find_aliased_candidates(indicators: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Return a mask of the zero columns, and of the last column of each linear dependency that `gram` shows."""
    norms = np.sqrt(np.diag(gram))
    aliased = norms == 0
    indicators, other_columns = indicators[~aliased[indicators]], np.setdiff1d(np.flatnonzero(~aliased), indicators)
    coupling, correlation = (
        gram[np.ix_(indices, other_columns)] / np.outer(norms[indices], norms[other_columns])
        for indices in (indicators, other_columns)
    )
    eigenvalues, eigenvectors = np.linalg.eigh(correlation - coupling.T @ coupling)
    null = eigenvectors[:, eigenvalues < GRAM_ALIASING_TOLERANCE]
    relations = np.zeros((len(gram), null.shape[1]))
    relations[other_columns], relations[indicators] = null, -coupling @ null
    relations = np.linalg.qr(relations)[0]
    for _ in null.T:
        squared_norms = np.einsum("ij,ij->i", relations, relations)
        aliased[last := np.flatnonzero(squared_norms > GRAM_ALIASING_TOLERANCE)[-1]] = True
        projections = relations[:last] @ relations[last] / squared_norms[last]
        relations = relations[:last] - np.outer(projections, relations[last])
    return aliased


def compute_qr_basis(X: RowSliceable, weights: np.ndarray | None = None) -> Basis:
    """Return the basis that is orthonormal under `weights`, by a QR factorization updated with each block of rows."""
    row_count, column_count = X.shape
    factor, block_rows = np.zeros((0, column_count)), max(4 * column_count, 8192)
    for start in range(0, row_count, block_rows):
        block = X[start : start + block_rows]
        if weights is not None:
            block = block * np.sqrt(weights[start : start + block_rows])[:, None]
        factor = np.asarray(np.linalg.qr(np.vstack([factor, block]), mode="r"))
    return compute_gram_schmidt_basis(factor / np.sqrt(row_count if weights is None else weights.sum()))


def compute_gram_schmidt_basis(factor: np.ndarray, tolerance: float = ALIASING_TOLERANCE) -> Basis:
    """Return the basis by block Gram-Schmidt in column order, for any `factor` with factor.T @ factor = X.T @ X / n."""
    column_count = factor.shape[1]
    directions, combinations, aliased = np.array(factor.T, order="C"), np.eye(column_count), np.ones(column_count, bool)

    def orthogonalize(earlier: slice, later: int | slice) -> None:
        projections = directions[later] @ directions[earlier].T
        directions[later] -= projections @ directions[earlier]
        combinations[later] -= projections @ combinations[earlier]

    for j, column in enumerate(factor.T):
        start = j - j % tuning.GRAM_SCHMIDT_BLOCK_COLUMNS
        for _ in range(2 if 0 < j == start else 0):  # the second pass removes the rounding error of the first
            orthogonalize(slice(j), slice(j, j + tuning.GRAM_SCHMIDT_BLOCK_COLUMNS))
        initial_norm = np.hypot.reduce(directions[j])
        orthogonalize(slice(start, j), j)
        if np.hypot.reduce(directions[j]) < 0.7 * initial_norm:  # reorthogonalize after cancellation (Kahan-Parlett)
            orthogonalize(slice(j), j)
        norm = np.hypot.reduce(directions[j])
        if norm > tolerance * np.hypot.reduce(column):
            aliased[j], directions[j], combinations[j] = False, directions[j] / norm, combinations[j] / norm
        else:
            directions[j] = 0
    return Basis(combinations[~aliased].T, directions[~aliased] @ factor, aliased)


def find_nested_coordinates(
    columns: np.ndarray, predictor_splits: tuple[int, ...], Z: np.ndarray, Z_splits: tuple[int, ...]
) -> np.ndarray | None:
    """Return the block diagonal A with `Z @ A = columns`, or None if a predictor's columns are outside its span."""
    blocks = []
    for nested, full in zip(np.split(columns, predictor_splits, axis=1), np.split(Z, Z_splits, axis=1), strict=True):
        blocks.append(np.linalg.solve(full.T @ full, full.T @ nested))
        if (np.abs(nested - full @ blocks[-1]) > 1e-6 * np.abs(nested).max(axis=0, initial=0) + 1e-12).any():
            return None
    return block_diag(*blocks)
