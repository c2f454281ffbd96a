"""The analysis of deviance tables of R's `anova` and `drop1`. Each refits its submodels in one batch."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxglm.inference.covariance import get_reference_df
from jaxglm.inference.hypothesis import compute_deviance_drop, compute_scaled_test
from jaxglm.model import Estimate
from jaxglm.model.constrained_refit import ConstrainedRefitter


def compute_anova(estimate: Estimate, refit_theta: bool) -> pd.DataFrame:
    """Return the sequential table, which adds the terms in the order of the formula."""
    design = estimate.model.observations.design
    terms = [term for term in design.terms if term.variables]
    indices = np.arange(design.shape[1])
    is_intercept = np.isin(indices, [term.columns.start for term in design.terms if not term.variables])
    column_masks = [is_intercept | (indices < term.columns.start) for term in terms]
    ranks, deviances = _refit_submodels(estimate, column_masks, refit_theta)
    ranks, deviances = np.append(ranks, estimate.basis.rank), np.append(deviances, estimate.deviance)
    labels = [term.label for term in terms]
    return _build_table(estimate, labels, np.diff(ranks), -np.diff(deviances), deviances[1:], estimate.dispersion)


def compute_drop1(estimate: Estimate, refit_theta: bool) -> pd.DataFrame:
    """Return the table of single-term deletions, for the terms that no interaction contains."""
    design = estimate.model.observations.design
    terms = [
        term
        for term in design.terms
        if term.variables and not any(term.variables < other.variables for other in design.terms)
    ]
    indices = np.arange(design.shape[1])
    column_masks = [~np.isin(indices, indices[term.columns]) for term in terms]
    ranks, deviances = _refit_submodels(estimate, column_masks, refit_theta)
    # R estimates the dispersion by deviance / df in `drop1`, but by Pearson's statistic in `anova`.
    dispersion = estimate.deviance / (estimate.df_residual or np.nan) if estimate.family.estimates_dispersion else 1
    labels = [term.label for term in terms]
    df = estimate.basis.rank - ranks
    return _build_table(estimate, labels, df, deviances - estimate.deviance, deviances, dispersion)


def _refit_submodels(
    estimate: Estimate, column_masks: Sequence[np.ndarray], refit_theta: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank and the deviance of the submodel that each of `column_masks` selects.

    With `refit_theta`, a deviance is that of the full model plus the likelihood-ratio statistic.
    """
    if not estimate.converged:
        raise ValueError(f"anova() and drop1() require a converged fit, but status={estimate.status.name.lower()!r}.")
    subspaces = [estimate.basis.compute_submodel_basis(mask) for mask in column_masks]
    if not subspaces:
        return np.zeros(0, int), np.zeros(0)
    refits_shape = refit_theta and estimate.model.family.estimates_shape
    submodels = ConstrainedRefitter(estimate, refits_shape).refit_subspaces(subspaces)
    deviances = estimate.deviance + compute_deviance_drop(estimate.as_batch, submodels, refits_shape)
    return np.array([subspace.shape[1] for subspace in subspaces]), deviances


def _build_table(
    estimate: Estimate,
    labels: list[str],
    df: np.ndarray,
    deviance_drops: np.ndarray,
    residual_deviances: np.ndarray,
    dispersion: float,
) -> pd.DataFrame:
    """Return a row for each of `labels`, with the test of its deviance drop divided by `dispersion`."""
    deviance_drops = np.where(df > 0, np.maximum(deviance_drops, 0), 0)
    statistic, p_value = compute_scaled_test(deviance_drops / (dispersion or np.nan), df, get_reference_df(estimate))
    columns = {"df": df, "deviance": deviance_drops, "residual_deviance": residual_deviances}
    return pd.DataFrame(columns | {"statistic": statistic, "p_value": p_value}, pd.Index(labels, name="term"))
