"""The mean and the losses of each held-out row.

Only the fold's fit and the row's predictors determine whether a row is scored. Dropping a row because its loss is
infinite or undefined would select rows by their response, and retain only the correct predictions.
"""

import numpy as np

from jaxglm.families import Family
from jaxglm.families.links import SATURATED_ETA
from jaxglm.model import Model
from jaxglm.rowwise.evaluation import evaluate_rows
from jaxglm.rowwise.formulas import RowValues


def evaluate_held_out_rows(
    model: Model, family: Family, rows: np.ndarray, eta: np.ndarray, dispersion: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the mean and each loss of `rows`, given their folds' `family`, `eta` and `dispersion`.

    `eta` is NaN where the fold does not determine it. The results are NaN where the row is not scored.
    """
    y, prior_weights = model.y[rows], model.prior_weights[rows]
    evaluate_limit = _evaluate_glm_limit if family.has_saturated_model else _evaluate_density_limit
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if family.estimates_dispersion:  # a weight is then a precision, not an exponent of the density
            trials, exponent, dispersion = np.ones(len(y)), 1.0, dispersion / prior_weights
        else:
            trials, exponent = model.trials[rows], prior_weights / model.trials[rows]
        mean, unit_deviance, saturated = evaluate_limit(family, y, np.clip(eta, *family.eta_range), trials, dispersion)
        unit_deviance = np.where(np.isnan(unit_deviance) | np.isinf(mean), np.inf, unit_deviance)
        log_score = exponent * (trials * unit_deviance / (2 * dispersion) - saturated)
        point_mass_score = np.where(unit_deviance > 0, np.inf, -np.inf)
        log_score = np.where(dispersion == 0, point_mass_score, log_score)
        has_deviance = ~np.isnan(mean) & (prior_weights > 0)
        return {
            "mean": mean,
            "mse": (y - mean) ** 2,
            "mae": np.abs(y - mean),
            "deviance": np.where(has_deviance, prior_weights * unit_deviance, np.nan),
            "log_score": np.where(has_deviance & model.has_likelihood, log_score, np.nan),
        }


def average_losses(losses: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean of `losses`, omitting NaN. It is +inf if any loss is, even if another is -inf."""
    is_scored = ~np.isnan(losses) & (weights > 0)
    if not is_scored.any():
        return np.nan
    if np.isposinf(losses[is_scored]).any():
        return np.inf
    return float(np.average(losses[is_scored], weights=weights[is_scored]))


def _evaluate_glm_limit(
    family: Family, y: np.ndarray, eta: np.ndarray, trials: np.ndarray, dispersion: np.ndarray
) -> RowValues:
    """Call `evaluate_rows`, with exact means at the support's endpoints, where a custom inverse link may give NaN."""
    result = evaluate_rows(family, y, eta, trials, dispersion)
    mean = np.where(np.isnan(eta), np.nan, result.mean)
    for endpoint, endpoint_eta in family.boundary_etas.items():
        mean[eta == endpoint_eta] = endpoint
    return result._replace(mean=mean)


def _evaluate_density_limit(
    family: Family, y: np.ndarray, eta: np.ndarray, trials: np.ndarray, dispersion: np.ndarray
) -> RowValues:
    """Call `evaluate_rows` in the limit of infinite `eta`, at which a log-density often evaluates to inf - inf.

    A value diverges if it still changes when the finite substitute for infinity is doubled.
    """

    def substitute_infinity(bound: float) -> np.ndarray:
        return family.complete_eta(np.where(np.isinf(eta), np.copysign(bound, eta), eta), bound)

    finite_eta = substitute_infinity(SATURATED_ETA)
    result = evaluate_rows(family, y, finite_eta, trials, dispersion)
    mean, unit_deviance = result.mean, result.unit_deviance
    if np.isinf(eta).any():
        doubled = evaluate_rows(family, y, substitute_infinity(2 * SATURATED_ETA), trials, dispersion)
        exact = evaluate_rows(family, y, eta, trials, dispersion)
        mean_ratio = doubled.mean / mean
        mean = np.select([mean_ratio > 1.5, mean_ratio < 1 / 1.5], [np.copysign(np.inf, mean), 0], mean)
        unit_deviance = np.where(doubled.unit_deviance > unit_deviance + 1, exact.unit_deviance, unit_deviance)
    lower, upper = family.support
    unit_deviance = np.where((mean < lower) | (mean > upper), np.inf, unit_deviance)  # no density has such a mean
    is_undetermined = np.isnan(np.atleast_2d(finite_eta)).any(axis=0)
    return RowValues(np.where(is_undetermined, np.nan, mean.clip(lower, upper)), unit_deviance, result.saturated)
