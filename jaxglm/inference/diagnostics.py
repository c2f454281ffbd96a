"""Residuals, influence measures and collinearity. With frequencies, each value is that of one observation."""

from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxglm.arrays import Seed, is_broadcast
from jaxglm.errors import check_choice, format_list
from jaxglm.inference.sandwich import compute_hat_values
from jaxglm.model import Estimate

type ResidualType = Literal["deviance", "pearson", "working", "response", "quantile"]


def get_default_residual_type(estimate: Estimate) -> ResidualType:
    """Return the residual type of the summary and the default of `Fit.residuals`."""
    if estimate.family.has_saturated_model:
        return "deviance"
    return "pearson" if estimate.family.has_variance else "response"


def compute_residuals(estimate: Estimate, kind: ResidualType | None = None, seed: Seed = None) -> np.ndarray:
    """Return the residuals of type `kind`, as R defines them. Only quantile residuals use `seed`."""
    kind = kind or get_default_residual_type(estimate)
    check_choice("type", kind, get_args(ResidualType.__value__))
    if kind in ("deviance", "working"):
        estimate.require_expected_information(f"Use type='quantile' or 'pearson': {kind} residuals are defined")
    if kind == "pearson" and not estimate.family.has_variance:
        raise ValueError(f"Pearson residuals require a variance: define a variance() method on {estimate.family.name}.")
    if kind == "quantile":
        return compute_quantile_residuals(estimate, slice(None), seed)
    model = estimate.model
    raw_residuals = model.y - estimate.row_values.mean
    if kind == "response":
        return raw_residuals
    with np.errstate(divide="ignore", invalid="ignore"):
        if kind == "working":
            return np.where(raw_residuals == 0, 0, raw_residuals / estimate.derivatives.mean)
        if kind == "deviance":
            residuals = np.copysign(np.sqrt(model.prior_weights * estimate.row_values.unit_deviance), raw_residuals)
        else:
            residuals = raw_residuals * np.sqrt(model.prior_weights / estimate.variances)
    return np.where((raw_residuals == 0) | (model.prior_weights == 0), 0, residuals)


def compute_quantile_residuals(estimate: Estimate, rows: np.ndarray | slice, seed: Seed) -> np.ndarray:
    """Return Dunn and Smyth's residuals of `rows`: normal quantiles of uniform draws between F(y-) and F(y)."""
    family = estimate.family
    y, distribution = estimate.model.y[rows], estimate.build_distribution(rows)
    if not estimate.dispersion > 0:
        raise ValueError(
            f"Quantile residuals require dispersion > 0, got {estimate.dispersion:g}: there is no residual variation."
        )
    upper = lower = distribution.cdf(y)
    if family.is_discrete:
        lower = distribution.cdf(np.maximum(y - (1 if family.is_count else 1 / distribution.trials), 0))
    if family.is_discrete or family.boundary_etas:
        lower = np.where(y == 0, 0, lower)
    uniform = lower + np.random.default_rng(seed).random(len(y)) * (upper - lower)
    min_tail = np.finfo(float).epsneg  # a smaller upper tail rounds the CDF to 1; caps the residuals near 8.2
    return ndtri(np.clip(uniform, min_tail, 1 - min_tail))


def compute_residual_quartiles(estimate: Estimate) -> np.ndarray:
    """Return the minimum, quartiles and maximum of the default residuals, with rows repeated by their frequencies."""
    residuals, counts = compute_residuals(estimate), estimate.model.observation_counts
    fractional_ranks = (estimate.model.nobs - 1) * np.array([0, 0.25, 0.5, 0.75, 1])
    ranks = np.array([np.floor(fractional_ranks), np.ceil(fractional_ranks)], int)
    if is_broadcast(counts):
        lower, upper = np.sort(residuals)[ranks]
    else:
        order = np.argsort(residuals)
        lower, upper = residuals[order[np.searchsorted(np.cumsum(counts[order]), ranks, "right")]]
    return lower + fractional_ranks % 1 * (upper - lower)


class RocCurve(NamedTuple):
    """A receiver operating characteristic curve."""

    false_positive_rate: np.ndarray
    true_positive_rate: np.ndarray

    @property
    def area(self) -> float:
        """The area under the curve."""
        return float(np.trapezoid(self.true_positive_rate, self.false_positive_rate))


def compute_roc_curve(y: np.ndarray, probabilities: np.ndarray, trials: np.ndarray) -> RocCurve:
    """Return the curve for proportions `y` of `trials`. `probabilities` that differ by rounding error are ties."""
    is_known = ~np.isnan(probabilities)
    order = np.flatnonzero(is_known)[np.argsort(-probabilities[is_known])]
    descending = probabilities[order]
    tie_tolerances = 1e-9 * np.minimum(descending, 1 - descending)[1:]
    is_last_of_tie = np.append(descending[:-1] - descending[1:] > tie_tolerances, True)[: len(order)]

    def compute_rates(counts: np.ndarray) -> np.ndarray:
        cumulative_counts = np.append(0, np.cumsum(counts[order])[is_last_of_tie])
        return cumulative_counts / (cumulative_counts[-1] or np.nan)

    return RocCurve(compute_rates(trials * (1 - y)), compute_rates(trials * y))


def compute_leverage(estimate: Estimate) -> np.ndarray:
    """Return the diagonal of the hat matrix. A value within rounding error of 1 is exactly 1."""
    estimate.require_expected_information("Leverages and Cook's distances are defined")
    weights, covariance = estimate.model.prior_weights * estimate.derivatives.expected, estimate.covariance[None]
    hat_values = np.concatenate(
        [compute_hat_values(Z, weights[rows], covariance)[0] for rows, Z in estimate.iterate_blocks()]
    )
    return np.where(np.abs(hat_values - 1) < 1e-12, 1, hat_values)


def compute_cooks_distance(estimate: Estimate) -> np.ndarray:
    """Return Cook's distance of each row; NaN at a leverage of 1."""
    hat_values = compute_leverage(estimate)
    deleted_residuals = compute_residuals(estimate, "pearson") / np.where(hat_values == 1, np.nan, 1 - hat_values)
    return deleted_residuals**2 * hat_values / (estimate.dispersion * estimate.basis.rank or np.nan)


def compute_variance_inflation(estimate: Estimate) -> pd.DataFrame:
    """Return Fox and Monette's generalised variance inflation factor of each term."""
    design = estimate.model.observations.design
    if not (is_finite := np.isfinite(estimate.coef)).all():
        names = format_list(np.array(design.names)[~is_finite].tolist())
        raise ValueError(f"Variance inflation is infinite: {names} cannot be estimated. Drop or merge those terms.")
    if estimate.active_set is not None:
        raise ValueError(
            "Variance inflation is undefined on the boundary, where constraints fix some coefficients. Change the link."
        )
    terms = [term for term in design.terms if term.variables]
    term_indices = np.full(design.shape[1], -1)  # -1 for an intercept
    for index, term in enumerate(terms):
        term_indices[term.columns] = index
    predictor_indices = np.searchsorted(design.predictor_splits, np.arange(design.shape[1]), "right")
    # Determinants from a square root of the covariance avoid squaring its condition number.
    root = estimate.basis.transform @ np.linalg.cholesky(estimate.covariance)

    def compute_logdet(column_mask: np.ndarray) -> float:
        diagonal = np.diag(np.linalg.qr(root[column_mask].T, mode="r"))
        return 2 * np.log(np.abs(diagonal)).sum()

    def compute_log_gvif(index: int) -> float:
        is_in_term = term_indices == index
        # A term is compared only with the terms of the same linear predictor.
        is_peer = (term_indices >= 0) & (predictor_indices == predictor_indices[terms[index].columns.start])
        return compute_logdet(is_in_term) + compute_logdet(is_peer & ~is_in_term) - compute_logdet(is_peer)

    gvif = np.exp([compute_log_gvif(index) for index in range(len(terms))])
    df = np.bincount(term_indices[term_indices >= 0], minlength=len(terms))
    labels = pd.Index([term.label for term in terms], name="term")
    return pd.DataFrame({"gvif": gvif, "df": df, "se_inflation": gvif ** (1 / (2 * df))}, labels)
