"""The log-likelihoods of fitted models, as R computes them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxglm.families import Family


class FlatObservations(NamedTuple):
    """All the observations of some models, with one entry for each row of each model."""

    model_indices: np.ndarray
    y: np.ndarray
    prior_weights: np.ndarray
    trials: np.ndarray
    frequencies: np.ndarray


# From a block and each model's dispersion, the log-likelihood of each row at mu = y.
type SaturatedEvaluator = Callable[[FlatObservations, np.ndarray], np.ndarray]


def compute_likelihood_dispersions(family: Family, deviances: np.ndarray, block: FlatObservations) -> np.ndarray:
    """Return the dispersion that R substitutes into the likelihood, for each model that has rows in `block`."""
    if not family.estimates_dispersion:
        return np.ones(len(deviances))
    sizes = np.bincount(
        block.model_indices, block.frequencies * family.compute_sample_size_terms(block.prior_weights), len(deviances)
    )
    return deviances / np.where(sizes > 0, sizes, np.nan)


@np.errstate(divide="ignore", invalid="ignore")
def compute_log_likelihoods(
    family: Family, deviances: np.ndarray, blocks: Iterable[FlatObservations], evaluate_saturated: SaturatedEvaluator
) -> np.ndarray:
    """Return each model's saturated log-likelihood less half its scaled deviance. An exact fit gives infinity."""
    if not family.has_likelihood:
        return np.full(len(deviances), np.nan)
    totals, dispersions = np.zeros(len(deviances)), np.ones(len(deviances))
    for block in blocks if family.has_saturated_model else ():
        block_dispersions = compute_likelihood_dispersions(family, deviances, block)
        dispersions = np.where(np.isnan(block_dispersions), dispersions, block_dispersions)
        weights = block.frequencies * block.prior_weights
        terms = np.where(weights > 0, weights / block.trials * evaluate_saturated(block, dispersions), 0)
        totals += np.bincount(block.model_indices, terms, len(deviances))
    return np.where(dispersions == 0, np.inf, totals - deviances / (2 * dispersions))
