"""Exact detection of separation and of non-identifiable directions.

The test uses only the design and which responses equal a support endpoint, never fitted values.
"""

from dataclasses import dataclass
from functools import cached_property
from math import copysign, isinf

import numpy as np
from scipy.linalg import qr
lazy from scipy.optimize import nnls

from jaxglm.errors import Status
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.problem import SolveOutput
from jaxglm.families import Family

_TOLERANCE = 1e-7  # relative to the norm of a row


@dataclass(frozen=True)
class Separation:
    """The directions, in the solver's coordinates, along which the likelihood has no unique finite maximum.

    The finite part of the model is the fit to the rows that are not separated.
    """

    is_separated: np.ndarray  # (n,): the rows that are fitted exactly in the limit
    null_space: np.ndarray  # (p, j): of all rows of positive weight
    finite_part_null_space: np.ndarray  # (p, k): the null space of the finite part
    recession_direction: np.ndarray  # (p,): increases the likelihood of every separated row

    def combine_status(self, status: np.int32) -> np.int32:
        """Return the status of the whole model, given the `status` of its finite part."""
        if status not in (Status.OK, Status.BOUNDARY):
            return status
        return np.int32(Status.SEPARATION if self.is_separated.any() else Status.RANK_DEFICIENT)

    @property
    def rank(self) -> int:
        """The rank of the design, separated rows included."""
        return len(self.null_space) - self.null_space.shape[1]

    @property
    def finite_rank(self) -> int:
        """The rank of the finite part."""
        return len(self.finite_part_null_space) - self.finite_part_null_space.shape[1]

    @cached_property
    def fixed_mask(self) -> np.ndarray:
        """The coordinates to fix, selected by pivoted QR, so that the finite part identifies the others."""
        fixed_mask = np.zeros(len(self.finite_part_null_space), bool)
        fixed_mask[
            qr(self.finite_part_null_space.T, mode="r", pivoting=True, check_finite=False)[1][
                : self.finite_part_null_space.shape[1]
            ]
        ] = True
        return fixed_mask

    def compute_limits(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the limits of `values = rows @ coef`: unchanged if identified, infinite if divergent, or else NaN."""
        tolerance = _TOLERANCE / 100 * _compute_row_norms(rows)
        slopes = rows @ self.recession_direction
        divergent_values = np.where(np.abs(slopes) > tolerance / 100, np.copysign(np.inf, slopes), np.nan)
        values = np.where(_compute_row_norms(rows @ self.finite_part_null_space) > tolerance, divergent_values, values)
        return np.where(_compute_row_norms(rows @ self.null_space) > tolerance, np.nan, values)


def _compute_row_norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def split_null_space(gram: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the eigenvectors of `gram` and its nullity. The leading eigenvectors span the null space."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return eigenvectors, int((eigenvalues <= 10 * _TOLERANCE**2 * eigenvalues.max(initial=0)).sum())


def _compute_null_space(gram: np.ndarray) -> np.ndarray:
    eigenvectors, nullity = split_null_space(gram)
    return eigenvectors[:, :nullity]


def compute_recession_signs(family: Family, y: np.ndarray) -> np.ndarray:
    """Return the sign of the infinite eta that fits each `y` exactly, or 0 if there is none."""
    signs = np.zeros(y.shape, np.int8)
    for endpoint, eta in family.boundary_etas.items():
        if isinf(eta):
            signs[y == endpoint] = copysign(1, eta)
    return signs


def find_separation(Z: np.ndarray | BlockedDesign, signs: np.ndarray, has_weight: np.ndarray) -> Separation | None:
    """Return the separation of the rows `has_weight` of the whitened design `Z`, or None if there is none.

    A direction of recession leaves eta unchanged where `signs` is 0, and elsewhere changes it only with that sign.
    By Gordan's theorem, either one direction strictly moves all candidate rows, or a convex combination of some signed
    rows is zero. No direction of recession moves those rows, so each iteration restricts the search to their null
    space. A rank-deficient `Z` gives a `Separation` even if no row is separated.
    """
    candidates, is_interior = np.flatnonzero(has_weight & (signs != 0)), has_weight & (signs == 0)
    gram = Z[is_interior].T @ Z[is_interior] if isinstance(Z, np.ndarray) else Z.compute_gram(is_interior)
    subspace = _compute_null_space(gram)
    recession_direction = np.zeros(len(subspace))
    while subspace.size:
        rows = (Z[candidates] if isinstance(Z, np.ndarray) else Z.take(candidates)) @ subspace
        norms = _compute_row_norms(rows)
        is_nonzero = norms > _TOLERANCE * len(subspace) ** 0.5
        candidates = candidates[is_nonzero]
        rows = rows[is_nonzero] * (signs[candidates] / norms[is_nonzero])[:, None]
        if not len(candidates):
            break
        multipliers, residual_norm = _find_min_norm_combination(rows)
        if residual_norm > _TOLERANCE / 10:
            recession_direction = subspace @ (multipliers @ rows) / residual_norm
            break
        dependent_rows = rows[multipliers > _TOLERANCE * multipliers.max()]
        subspace = subspace @ _compute_null_space(dependent_rows.T @ dependent_rows)
    if not subspace.size:
        return None
    is_separated = np.zeros(len(signs), bool)
    is_separated[candidates] = True
    return Separation(is_separated, subspace @ _compute_null_space(rows.T @ rows), subspace, recession_direction)


def _find_min_norm_combination(rows: np.ndarray) -> tuple[np.ndarray, float]:
    """Solve `w @ rows = 0, sum(w) = 1` by non-negative least squares. Return `w` and the residual norm."""
    target = np.append(np.zeros(rows.shape[1]), 1)
    return nnls(np.vstack([rows.T, np.ones(len(rows))]), target, maxiter=100 * len(target))


def has_exact_separation_test(family: Family) -> bool:
    """Return whether the design and the response alone determine if the maximum of `family` is finite."""
    return family.supports_irls or bool(family.boundary_etas)


def remove_separation(
    weights: np.ndarray, fixed_mask: np.ndarray, separation: Separation
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `weights` and `fixed_mask` of the finite part of `separation`."""
    finite_part_mask = fixed_mask.copy()
    finite_part_mask[~fixed_mask] = separation.fixed_mask
    return np.where(separation.is_separated, 0, weights), finite_part_mask


def with_separation_status(output: SolveOutput, separation: Separation | None) -> SolveOutput:
    """Return `output`, the fit of the finite part of `separation`, with the status of the whole model."""
    return output if separation is None else output._replace(status=separation.combine_status(output.status))
