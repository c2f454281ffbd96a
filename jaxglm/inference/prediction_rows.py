"""The linear predictors of fitted or new rows, and their restriction to the range of valid means."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxglm.design import ColumnLike, FrameLike
from jaxglm.design.matrix import Matrix
from jaxglm.errors import DataWarning, emit_warning, format_list
from jaxglm.families import Family
from jaxglm.families.links import SATURATED_ETA
from jaxglm.inference.covariance import Covariance
from jaxglm.model import Estimate
from jaxglm.model.distribution import Distribution
from jaxglm.rowwise.evaluation import compute_link_margins, compute_mean_derivatives, compute_means, invert_link

_BOUNDARY_TOLERANCE = 1e-8  # relative to the largest fitted eta


@dataclass(frozen=True, eq=False)
class PredictionRows:
    """The fitted rows or encoded new rows, with the quantities that all types of prediction use."""

    estimate: Estimate
    matrix: np.ndarray | None  # None for the fitted rows
    unmasked_eta: np.ndarray  # the linear predictors, including those that give no valid mean
    labels: pd.Index
    trials: np.ndarray  # the prior weight of each future response; NaN where it is missing

    @cached_property
    def eta(self) -> np.ndarray:
        """`unmasked_eta` with NaN where the mean is out of range. The first access warns about those rows."""
        eta, is_out_of_range = mask_out_of_range(self.estimate, self.unmasked_eta)
        if is_out_of_range.any():
            emit_warning(
                f"The predictions for rows {format_list(self.labels[is_out_of_range])} are NaN: they are "
                f"{describe_mean_range(self.estimate.family)}. type='link' gives their linear predictors.",
                DataWarning,
            )
        return eta

    @cached_property
    def mean(self) -> np.ndarray:
        """The predicted mean of each row."""
        return compute_means(self.estimate.family, self.eta)

    @cached_property
    def mean_derivative(self) -> np.ndarray:
        """The derivative of `mean` in each linear predictor, in the shape of `eta`."""
        return np.where(np.isnan(self.mean), np.nan, compute_mean_derivatives(self.estimate.family, self.eta))

    def compute_link_se(self, covariance: Covariance) -> np.ndarray:
        """Return the standard errors of a single linear predictor, with NaN where it is not finite."""
        se = np.concatenate([covariance.compute_standard_errors(Z) for _, Z in self._generate_blocks()])
        return np.where(np.isfinite(self.unmasked_eta), se, np.nan)

    def compute_delta_se(self, derivatives: np.ndarray, covariance: Covariance) -> np.ndarray:
        """Return the delta-method standard errors of a quantity with the given `derivatives` in eta.

        The result is NaN where the quantity depends only on linear predictors that separation makes infinite.
        """
        gradients = (
            self.estimate.compute_coordinate_gradients(Z, derivatives[..., rows]) for rows, Z in self._generate_blocks()
        )
        se = np.concatenate([covariance.compute_standard_errors(gradient) for gradient in gradients])
        if self.estimate.separation is None:
            return se
        is_varying = (derivatives != 0) & (np.abs(self.unmasked_eta) < SATURATED_ETA / 2)
        return np.where(np.atleast_2d(is_varying).any(axis=0), se, np.nan)

    @property
    def distribution(self) -> Distribution:
        """The distribution of the response at the estimated parameters."""
        return Distribution(self.estimate.family, self.eta, self.trials, self.estimate.dispersion)

    def _generate_blocks(self) -> Iterable[tuple[slice, np.ndarray]]:
        """Return blocks of design rows in the coordinates of the basis, each with its row slice."""
        if self.matrix is None:
            return self.estimate.iterate_blocks()
        return [(slice(None), self.matrix @ self.estimate.basis.transform)]


def build_prediction_rows(
    estimate: Estimate,
    new: FrameLike | Matrix | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
) -> PredictionRows:
    """Encode the data `new` with its `offset` and `exposure`, or return the fitted rows if `new` is None."""
    model = estimate.model
    if new is None:
        if offset is not None or exposure is not None:
            raise ValueError("offset= and exposure= apply only to new rows, but new is None: pass the data as well.")
        trials = np.where(model.trials > 0, model.trials, 1)
        return PredictionRows(estimate, None, estimate.eta, model.observations.labels.copy(), trials)
    rows = model.observations.encode(new, offset=offset, exposure=exposure)
    with np.errstate(invalid="ignore"):
        eta = evaluate_linear_predictors(estimate, rows.matrix) + (0 if rows.offset is None else rows.offset)
    eta = complete_eta(estimate, eta)
    nan_indices = np.flatnonzero(np.isnan(eta).any(axis=0))
    nonestimable_indices = nan_indices[~np.isnan(rows.matrix[nan_indices]).any(axis=1)]  # no input is missing
    if len(nonestimable_indices):
        warn_nonestimable(
            estimate, f"The predictions for rows {format_list(rows.labels[nonestimable_indices])} are NaN"
        )
    trials = np.ones(len(rows.labels)) if rows.trials is None else np.where(rows.trials == 0, 1, rows.trials)
    return PredictionRows(estimate, rows.matrix, eta if len(eta) > 1 else eta[0], rows.labels.copy(), trials)


def warn_nonestimable(estimate: Estimate, message: str) -> None:
    """Emit `message` as a DataWarning that names the non-finite coefficients, if there are any."""
    names = np.array(estimate.model.observations.design.names)[~np.isfinite(estimate.coef)].tolist()
    if names:
        emit_warning(f"{message}: they depend on {format_list(names)}, which the data could not estimate.", DataWarning)


def evaluate_linear_predictors(
    estimate: Estimate, matrix: np.ndarray, column_indices: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Return eta without the offset, (linear predictors, rows), for the design rows in `matrix`.

    `matrix` holds the columns at `column_indices`, and the other columns are zero. Eta is infinite where that is its
    limit under separation, and NaN where it is not estimable.
    """
    basis, design = estimate.basis, estimate.model.observations.design
    coef = np.where(basis.aliased, 0, estimate.coef)
    is_finite = np.isfinite(coef).all()
    full_matrix = matrix
    if not isinstance(column_indices, slice) and (basis.aliased.any() or not is_finite):
        full_matrix = np.zeros((len(matrix), len(coef)), order="F")
        full_matrix[:, column_indices] = matrix
    with np.errstate(invalid="ignore"):
        if is_finite:
            predictor_indices = np.searchsorted(design.predictor_splits, np.arange(len(coef)), "right")
            predictor_coefs = coef * (predictor_indices == np.arange(len(design.predictor_splits) + 1)[:, None])
            eta = np.array([matrix @ predictor_coef[column_indices] for predictor_coef in predictor_coefs])
        else:
            eta = estimate.as_batch.compute_eta(full_matrix @ basis.transform)
        if basis.aliased.any():
            eta[:, ~basis.is_estimable(full_matrix)] = np.nan
    return eta


def complete_eta(estimate: Estimate, eta: np.ndarray) -> np.ndarray:
    """Saturate infinite entries of a multi-predictor `eta`, and fill each NaN that does not affect the response."""
    if len(eta) == 1:
        return eta
    return estimate.family.complete_eta(np.where(np.isinf(eta), np.copysign(SATURATED_ETA, eta), eta), SATURATED_ETA)


def _get_eta_bounds(family: Family) -> tuple[float, float]:
    """Return the bounds of the first linear predictor, bypassing `Density`'s override for the solver."""
    return Family.eta_range.__get__(family)


def describe_mean_range(family: Family) -> str:
    """Return the clause of a warning that states the range of valid means of `family`."""
    low, high = family.mean_range
    return f"outside the range of the {family.name} mean under the {family.link.name} link, {low:g} to {high:g}"


def mask_out_of_range(estimate: Estimate, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `eta` with NaN in the first linear predictor where the mean is invalid, and the mask of those rows."""
    low, high = _get_eta_bounds(estimate.family)
    first_eta = np.atleast_2d(eta)[0]
    is_out_of_range = (first_eta < low) | (first_eta > high)
    if not is_out_of_range.any():
        return eta, is_out_of_range
    if estimate.active_set is not None:  # rounding can move a row on the boundary across it
        tolerance = _BOUNDARY_TOLERANCE * np.abs(estimate.eta[np.isfinite(estimate.eta)]).max(initial=0)
        is_out_of_range = (first_eta < low - tolerance) | (first_eta > high + tolerance)
    eta = eta.copy()
    np.atleast_2d(eta)[0] = np.where(is_out_of_range, np.nan, np.clip(first_eta, low, high))
    return eta, is_out_of_range


def shift_eta(family: Family, eta: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return `eta + shift` for the first linear predictor, clipped at its bounds and at a pole of the link."""
    with np.errstate(invalid="ignore"):
        shifted = np.clip(eta + shift, *_get_eta_bounds(family))
        if family.link.reference_etas.get(np.inf) == 0:
            return np.where(np.sign(eta) * shifted <= 0, np.copysign(0, eta), shifted)
    return shifted


def compute_link_limits(family: Family, mean: np.ndarray, margin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return limits around `mean` that are symmetric on the link scale, given `margin` on the response scale."""
    eta, link_margin = compute_link_margins(family, np.clip(mean, *family.mean_range), margin)
    link_margin = np.where(np.isinf(eta), 0 * margin, link_margin)  # a mean that is rounded to a bound
    limits = [invert_link(family, shift_eta(family, eta, sign * link_margin)) for sign in (-1, 1)]
    lower = np.maximum(np.minimum(*limits), 1 if family.response_kind == "positive count" else -np.inf)
    return np.minimum(lower, mean), np.maximum(np.maximum(*limits), mean)
