"""Bootstrap confidence intervals, as R's `boot.ci` computes them.

Replicates lie along the last axis, and `original` is the estimate from the original data. NaN replicates are omitted,
and infinite ones are extreme order statistics. Each interval has shape (..., 2).
"""

import numpy as np
from scipy.special import ndtr, ndtri

_RANK_TOLERANCE = 1e-9  # a rank this close to an integer is not interpolated


def _compute_quantiles(replicates: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return order statistic (R + 1) p of R `replicates` for each probability p, interpolated on the normal scale."""
    sorted_replicates = np.sort(replicates, axis=-1)
    count = (~np.isnan(sorted_replicates)).sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        rank = np.clip((count + 1) * probabilities, 1, np.maximum(count, 1))
        lower_rank = np.floor(np.nan_to_num(rank, nan=1) + _RANK_TOLERANCE).astype(int)
        upper_rank = np.minimum(lower_rank + 1, np.maximum(count, 1))
        lower = np.take_along_axis(sorted_replicates, lower_rank - 1, axis=-1)
        upper = np.take_along_axis(sorted_replicates, upper_rank - 1, axis=-1)
        z_lower, z, z_upper = (ndtri(ranks / (count + 1)) for ranks in (lower_rank, rank, upper_rank))
        interpolated = np.where(np.isinf(lower), lower, lower + (z - z_lower) / (z_upper - z_lower) * (upper - lower))
    quantiles = np.where(rank - lower_rank < _RANK_TOLERANCE, lower, interpolated)
    return np.where(np.isnan(rank), np.nan, quantiles)


def _compute_tail_probabilities(level: float) -> np.ndarray:
    """Return the cumulative probabilities at the bounds of an equal-tailed interval at `level`."""
    return np.array([1 - level, 1 + level]) / 2


def compute_percentile_interval(replicates: np.ndarray, level: float) -> np.ndarray:
    """Return the equal-tailed quantiles of `replicates`."""
    return _compute_quantiles(replicates, _compute_tail_probabilities(level))


def compute_basic_interval(original: np.ndarray, replicates: np.ndarray, level: float) -> np.ndarray:
    """Return the percentile interval, reflected about `original`."""
    with np.errstate(invalid="ignore"):
        return 2 * original[..., None] - compute_percentile_interval(replicates, level)[..., ::-1]


def compute_studentized_interval(
    original: np.ndarray, se: np.ndarray, replicates: np.ndarray, replicate_se: np.ndarray, level: float
) -> np.ndarray:
    """Return the bootstrap-t interval, from the standard errors `se` of `original` and `replicate_se`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        pivots = np.where(np.isinf(replicates), replicates, (replicates - original[..., None]) / replicate_se)
        return original[..., None] - se[..., None] * compute_percentile_interval(pivots, level)[..., ::-1]


def compute_acceleration(jackknife_values: np.ndarray, multiplicities: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return the BCa acceleration of each row of `jackknife_values`, (components, units), from its influence values."""
    accelerations = []
    for values in jackknife_values:
        weights = np.where(np.isfinite(values), multiplicities, 0)
        values = np.where(weights > 0, values, 0)
        stratum_sizes = np.maximum(np.bincount(strata, weights), 1)
        stratum_means = np.bincount(strata, weights * values) / stratum_sizes
        influence = (stratum_means[strata] - values) * (1 - 1 / stratum_sizes[strata])
        sum_of_squares = weights @ influence**2
        accelerations.append(weights @ influence**3 / (6 * sum_of_squares**1.5) if sum_of_squares else 0.0)
    return np.array(accelerations)


def compute_bca_interval(
    original: np.ndarray, replicates: np.ndarray, acceleration: np.ndarray, level: float
) -> np.ndarray:
    """Return the bias-corrected and accelerated (BCa) percentile interval."""
    with np.errstate(divide="ignore", invalid="ignore"):
        fraction_below = (replicates < original[..., None]).sum(axis=-1) / (~np.isnan(replicates)).sum(axis=-1)
        bias_correction = ndtri(fraction_below)[..., None]
        z = bias_correction + ndtri(_compute_tail_probabilities(level))
        return _compute_quantiles(replicates, ndtr(bias_correction + z / (1 - acceleration[..., None] * z)))
