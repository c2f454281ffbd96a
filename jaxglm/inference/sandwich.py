"""The sandwich estimator, for one model or with a leading axis of models."""

from collections.abc import Iterable

import numpy as np

from jaxglm.model.estimates import compute_contrast_variances

MAX_LEVERAGE = 1 - 1e-10  # above this, a residual is zero by construction


def compute_hat_values(Z: np.ndarray, working_weights: np.ndarray, unscaled_covariances: np.ndarray) -> np.ndarray:
    """Return the leverage of each row of `Z` under each model, (models, rows)."""
    return working_weights * compute_contrast_variances(unscaled_covariances, Z)


def compute_leverage_inflation(hat_values: np.ndarray, kind: str) -> np.ndarray:
    """Return the factor on each squared score for `kind` "HC2" or "HC3"; NaN at a leverage of 1."""
    return np.where(hat_values < MAX_LEVERAGE, 1 - hat_values, np.nan) ** (-1 if kind == "HC2" else -2)


def compute_sandwich(bread: np.ndarray, score_blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Return `bread @ meat @ bread.T`, where the meat sums the outer products of the rows of each block of scores."""
    meat = np.asarray(sum(scores.mT @ scores for scores in score_blocks))
    return bread @ meat @ bread.mT
