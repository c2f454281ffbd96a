"""Detection of the contrasts whose sandwich variance is zero, or incomplete, by construction.

A unit (a row, or a cluster) has leverage 1 in a direction that changes no other unit's linear predictor. Its score
in that direction is zero at the maximum whatever the response, so the sandwich omits that component of the variance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh, lapack

from jaxglm.model import Estimate

MAX_OMITTED_FRACTION = 0.1  # of the model-based variance, which understates a standard error by 5%
_MIN_VARIANCE_RATIO = 1e-13  # to the average direction; a smaller sandwich variance is rounding error
_SCREENING_RATIO = 1e-6  # to the average direction; a smaller sandwich variance triggers the search
_ETA_RELATIVE_ERROR = 1e-13
_EIGENVALUE_TOLERANCE = 1e-7
_ROW_REASON = (
    "the residuals that determine them are zero by construction, as in a level with one row or an exact fit. "
    "Merge such levels with others, or use the model-based standard errors."
)
_CLUSTER_REASON = (
    "the cluster scores that determine them are zero by construction, as when a regressor identifies a cluster or the "
    "fit is exact. Cluster by a variable that has several clusters in each level of those terms."
)


@dataclass(frozen=True, eq=False)
class Degeneracy:
    """The variance that a singular sandwich omits. Model-based variances are at dispersion 1."""

    omitted_root: np.ndarray  # (rank, k), a square root of the model-based covariance that the sandwich omits
    noise_ratio: float  # a sandwich variance up to this multiple of the model-based variance is numerically zero
    reason: str  # for warnings and the summary

    def is_degenerate(self, sandwich: np.ndarray, model_based: np.ndarray, omitted: np.ndarray) -> np.ndarray:
        """Return which contrasts are degenerate, given their `sandwich`, `model_based` and `omitted` variances."""
        return ~(sandwich > self.noise_ratio * model_based) | (omitted > MAX_OMITTED_FRACTION * model_based)


def find_degeneracy(
    estimate: Estimate, sandwich: np.ndarray, total_score: np.ndarray, cluster_codes: np.ndarray | None
) -> Degeneracy | None:
    """Return the degeneracy of `sandwich`, or None if it has full rank. Without `cluster_codes`, units are rows."""
    model, inverse = estimate.model, estimate.covariance
    if not estimate.basis.rank:
        return None
    weights = _compute_information_weights(estimate)
    # Another Newton step would change a contrast by up to its model-based standard error times sqrt(decrement).
    coordinate_score = total_score[: estimate.basis.rank]  # without the score of a jointly estimated shape
    decrement = coordinate_score @ inverse @ coordinate_score
    eta_scale = np.where(weights > 0, np.abs(estimate.eta), 0) + (not estimate.family.link.has_units)
    rounding_noise = _ETA_RELATIVE_ERROR**2 * np.vdot(weights, eta_scale**2) / model.nobs
    residual_ratio = estimate.pearson_chi2 / model.nobs if estimate.family.has_saturated_model else 1
    typical_ratio = residual_ratio + np.nan_to_num(np.trace(sandwich)) / (np.trace(inverse) or 1)
    solver_noise = 4 * decrement + rounding_noise
    shifted = sandwich - (solver_noise + _SCREENING_RATIO * typical_ratio) * inverse
    if np.isfinite(shifted).all() and not lapack.dpotrf(shifted)[1]:  # positive definite
        return None
    omitted_root = _find_leverage_one_directions(estimate, weights, cluster_codes)
    reason = _ROW_REASON if cluster_codes is None else _CLUSTER_REASON
    return Degeneracy(omitted_root, float(solver_noise + _MIN_VARIANCE_RATIO * typical_ratio), reason)


def _compute_information_weights(estimate: Estimate) -> np.ndarray:
    """Return each row's information on each linear predictor, in the shape of eta; 0 where it is not finite."""
    information = (
        estimate.derivatives.expected if estimate.family.has_expected_information else estimate.derivatives.observed
    )
    if estimate.basis.predictor_splits:
        information = np.einsum("iij->ij", information)
    return estimate.model.weights * np.nan_to_num(np.abs(information), posinf=0)


def _compute_gram(estimate: Estimate, weights: np.ndarray) -> np.ndarray:
    """Return `Z.T @ diag(weights) @ Z`, with one diagonal block for each linear predictor."""
    if not isinstance(Z := estimate.get_verified_matrix(), np.ndarray):
        return Z.compute_gram(weights)
    predictor_indices = estimate.basis.predictor_indices
    is_same_predictor = predictor_indices[:, None] == predictor_indices
    return estimate.compute_coordinate_gradients(Z, weights).T @ Z * is_same_predictor


def _find_leverage_one_directions(
    estimate: Estimate, weights: np.ndarray, cluster_codes: np.ndarray | None
) -> np.ndarray:
    """Return the directions in which one unit has leverage 1, orthonormal under the information, (rank, k).

    With each unit's information scaled by a random multiplier, such a direction is a generalised eigenvector whose
    eigenvalue is that unit's multiplier. A second set of multipliers rejects coincidences. The cost is three Gram
    matrices, whatever the number of units.
    """
    codes = np.arange(len(estimate.model.y)) if cluster_codes is None else cluster_codes
    multipliers, check_multipliers = np.random.default_rng(0).random((2, codes.max() + 1))
    multipliers.sort()
    information = _compute_gram(estimate, weights)
    _, pivots, rank, _ = lapack.dpstrf(information, tol=1e-12 * information.diagonal().max())
    free_indices = pivots[:rank] - 1  # separation leaves the other coordinates without information
    block = np.ix_(free_indices, free_indices)
    eigenvalues, eigenvectors = eigh(_compute_gram(estimate, weights * multipliers[codes])[block], information[block])
    unit_indices = np.searchsorted((multipliers[1:] + multipliers[:-1]) / 2, eigenvalues)
    is_candidate = np.abs(eigenvalues - multipliers[unit_indices]) < _EIGENVALUE_TOLERANCE
    if cluster_codes is None:  # a row with a frequency above 1 is several units
        is_candidate &= estimate.model.frequencies[unit_indices] == 1
    directions = np.zeros((len(information), is_candidate.sum()))
    if not is_candidate.any():
        return directions
    directions[free_indices] = eigenvectors[:, is_candidate]
    check_gram = _compute_gram(estimate, weights * check_multipliers[codes])
    rayleigh_quotients = np.einsum("ij,ij->j", directions, check_gram @ directions)
    errors = np.abs(rayleigh_quotients - check_multipliers[unit_indices[is_candidate]])
    return directions[:, errors < _EIGENVALUE_TOLERANCE]
