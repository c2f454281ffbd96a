"""The linear predictors of the rows that each fold of a cross-validation leaves out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxglm.model.estimate import Estimate
from jaxglm.model.estimates import Estimates
from jaxglm.recovery.separation import Separation, compute_recession_signs, find_separation, split_null_space

_MIN_NULL_SPACE_COMPONENT = 1e-9  # of a row of Z along a separating direction; a smaller one is rounding error


class HeldOutRows(NamedTuple):
    """The rows that each fold predicts, sorted by fold. A row with a frequency may occur in several folds."""

    fold_indices: np.ndarray
    row_indices: np.ndarray
    multiplicities: np.ndarray  # how many of the row's observations the fold leaves out


def compute_held_out_eta(estimate: Estimate, folds: Estimates, held_out: HeldOutRows) -> np.ndarray:
    """Return eta, offset included, for each held-out row; NaN where its fold does not determine it.

    This replaces the direction of recession in those separations of `folds` on which a held-out row depends.
    """
    model, Z, separations = estimate.model, estimate.Z[held_out.row_indices], folds.batch.separations
    for index, separation in separations.items():
        rows = slice(*np.searchsorted(held_out.fold_indices, [index, index + 1]))
        if (
            separation.is_separated.any()
            and (np.abs(Z[rows] @ separation.finite_part_null_space) > _MIN_NULL_SPACE_COMPONENT).any()
        ):
            multiplicities = model.frequencies - np.bincount(
                held_out.row_indices[rows], held_out.multiplicities[rows], len(model.y)
            )
            separations[index] = _with_refit_direction(estimate, separation, multiplicities * model.prior_weights > 0)
    eta = folds.compute_eta(Z, held_out.fold_indices)
    eta[:, np.isin(held_out.row_indices, estimate.undetermined_rows)] = np.nan
    return (eta if len(eta) > 1 else eta[0]) + model.offset[..., held_out.row_indices]


def _with_refit_direction(estimate: Estimate, separation: Separation, is_training: np.ndarray) -> Separation:
    """Return `separation` with the direction of recession that a single fit to the training rows selects.

    Of several separating directions, that with the widest margin is used. It depends on which rows whiten the design.
    """
    if separation.rank - separation.finite_rank < 2:
        return separation
    Z, signs = estimate.Z[is_training], compute_recession_signs(estimate.family, estimate.model.y[is_training])
    directions, null_count = split_null_space(Z.T @ Z)
    row_space = directions[:, null_count:]
    transform = row_space / np.sqrt(np.mean((Z @ row_space) ** 2, axis=0))
    whitened = find_separation(Z @ transform, signs, np.ones(len(Z), bool))
    if whitened is None or not whitened.recession_direction.any():
        return separation
    direction = transform @ whitened.recession_direction
    return replace(separation, recession_direction=direction / np.linalg.norm(direction))
