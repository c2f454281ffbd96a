"""The fitted distribution of the response: modes, probabilities, simulation and expected frequencies."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm import tuning
from jaxglm.arrays import Seed
from jaxglm.errors import check_count, check_result_size
from jaxglm.families import Family
from jaxglm.inference.prediction_rows import PredictionRows
from jaxglm.model import Estimate
from jaxglm.rowwise.evaluation import compute_log_density, compute_means

_MAX_EXACT_COUNT = 2**53  # float64 cannot represent every larger integer
_MAX_UNPOOLED_ROWS = 5000  # up to this count, `pool_rows` is exact
_MAX_BINS = 100  # of a rootogram, excluding the tails


def count_elements(values: ArrayLike) -> int:
    """Return `np.size(values)` without expanding a range or stacking the arrays in a list."""
    if isinstance(values, range):
        return max(-((values.start - values.stop) // values.step), 0)  # `len` overflows above 2**63
    if isinstance(values, list | tuple) and values:
        return len(values) * count_elements(values[0])
    return int(np.size(values))


def _check_discrete_family(estimate: Estimate, feature: str) -> None:
    """Raise ValueError, naming `feature`, unless the response of `estimate` is discrete."""
    if not estimate.family.is_discrete:
        raise ValueError(
            f"{feature} applies to counts and binomial outcomes, not to the {estimate.family.name} family."
        )


def compute_mode(rows: PredictionRows) -> np.ndarray:
    """Return the mode of the response in each of `rows`; the larger value if there are two."""
    _check_discrete_family(rows.estimate, "type='mode'")
    mu, family = rows.mean, rows.estimate.family
    if family.response_kind == "proportion":
        return np.minimum(np.floor((rows.trials + 1) * mu), rows.trials) / rows.trials
    if rows.distribution.is_tabulated:
        return rows.distribution.compute_modes()
    with np.errstate(invalid="ignore"):
        excess_dispersion = np.where(mu > 0, family.variance(mu) / mu - 1, 0)
    return np.floor(np.maximum(mu - excess_dispersion, 0) * (1 + 1e-12))


def compute_probabilities(rows: PredictionRows, counts: ArrayLike | None) -> pd.DataFrame:
    """Return P(Y = k) for each of `rows` and each k in `counts`. For a binomial, k is the number of successes."""
    estimate, family = rows.estimate, rows.estimate.family
    _check_discrete_family(estimate, "probabilities()")
    if not family.has_likelihood:
        raise ValueError(f"The {family.name} family has no probabilities: fit a family with a likelihood.")
    is_binomial = family.response_kind == "proportion"
    if is_binomial and len(fractions := rows.trials[rows.trials % 1 > 0]):
        raise ValueError(f"probabilities() requires whole numbers of trials, but the weights include {fractions[0]:g}.")
    if counts is None:
        counts = range(int(np.nanmax(rows.trials if is_binomial else estimate.model.y, initial=1)) + 1)
    row_count, column_count = len(rows.labels), count_elements(counts)
    request = f"probabilities() of {column_count:,} counts in {row_count:,} rows"
    check_result_size(request, column_count * max(row_count, 1), "Pass fewer counts, or fewer rows.")
    counts = np.atleast_1d(counts)
    if counts.ndim != 1 or counts.dtype.kind not in "iuf" or not ((counts >= 0) & (counts % 1 == 0)).all():
        raise ValueError(
            f"counts must be non-negative whole numbers in one dimension, such as range(10), got {counts}."
        )
    table = _compute_probability_table(family, counts, rows.eta, rows.trials)
    return pd.DataFrame(table, rows.labels.copy(), pd.Index(counts.astype(int), name="count"), copy=False)


def _compute_probability_table(family: Family, counts: np.ndarray, eta: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return the probabilities, (rows, counts), evaluated in blocks to bound the temporary memory."""
    table = np.empty((len(trials), len(counts)))
    for start in range(0, table.size, tuning.HOST_BLOCK_ELEMENTS):
        stop = min(start + tuning.HOST_BLOCK_ELEMENTS, table.size)
        row_indices, column_indices = np.divmod(np.arange(start, stop), len(counts))
        y, block_eta = counts[column_indices], eta[..., row_indices]
        if family.response_kind == "proportion":
            block_trials = trials[row_indices]
            log_densities = compute_log_density(family, y / block_trials, block_eta, block_trials)
            log_densities = np.where(y > block_trials, -np.inf, log_densities)
        else:
            log_densities = compute_log_density(family, y, block_eta)
        np.exp(log_densities, out=table.ravel()[start:stop])
    table[np.isnan(np.atleast_2d(eta)).any(axis=0)] = np.nan
    return table


def simulate_responses(estimate: Estimate, sample_count: int, seed: Seed) -> pd.DataFrame:
    """Draw `sample_count` responses for each fitted row, repeating each row by its frequency."""
    check_count("n", sample_count)
    model = estimate.model
    row_count = int(model.frequencies.sum())
    request = f"simulate(n={sample_count:,}) of {row_count:,} rows"
    check_result_size(request, int(sample_count) * row_count, "Simulate fewer at a time.")
    row_indices = np.repeat(np.arange(len(model.y)), model.frequencies.astype(int))
    has_mean = ~np.isnan(estimate.row_values.mean[row_indices])
    values = np.full((sample_count, len(row_indices)), np.nan)
    values[:, has_mean] = estimate.build_distribution(row_indices[has_mean]).draw(
        np.random.default_rng(seed), sample_count
    )
    if estimate.family.is_count and has_mean.all():
        values = values.astype(np.int64)
    labels = model.observations.labels[row_indices]
    return pd.DataFrame(values.T, labels, pd.RangeIndex(sample_count, name="sample"), copy=False)


def compute_count_frequencies(estimate: Estimate, max_count: int | None) -> pd.DataFrame:
    """Return the observed and expected frequencies in bins of counts, each labelled by its smallest count.

    Bins of equal width cover 0 to `max_count`, and the last bin holds the upper tail. If `max_count` is None and all
    counts are large, the bins start near the smallest count, and the first bin holds the lower tail.
    """
    if not estimate.family.is_count or not estimate.model.has_likelihood:
        raise ValueError(f"A rootogram needs a likelihood for counts, which this {estimate.family.name} fit lacks.")
    y, weights = estimate.model.y, estimate.model.weights
    min_count = 0
    if max_count is None:
        low, high = map(int, np.quantile(y, [0.005, 0.995], weights=weights, method="inverted_cdf"))
        max_count = max(high, 5)
        if high > _MAX_BINS and low > high / 2:  # bins from 0 would put the whole sample in a few bins
            min_count = low
    check_count("max_count", max_count)
    if max_count > _MAX_EXACT_COUNT:
        raise ValueError(f"max_count is {max_count:,}, and the limit is {_MAX_EXACT_COUNT:,}.")
    bin_width = (max_count - min_count) // _MAX_BINS + 1
    starts = np.arange(max(min_count - bin_width, 0), max_count + bin_width + 1, bin_width)
    ends, tail_start = starts[1:] - 1, int(starts[-1])
    eta, pooled_weights = pool_rows(estimate)
    if estimate.build_distribution(slice(0)).is_tabulated:
        check_result_size(f"max_count={max_count:,}", tail_start * len(pooled_weights), "Pass a smaller max_count.")
        table = _compute_probability_table(estimate.family, np.arange(tail_start), eta, pooled_weights)
        cumulative = np.cumsum(pooled_weights @ table)[ends]
    else:
        means = compute_means(estimate.family, eta)
        cumulative = estimate.family.cdf(ends[:, None], means, np.ones(1), 1) @ pooled_weights
    bin_indices = np.searchsorted(ends, np.rint(y))
    observed = np.bincount(bin_indices, weights, len(starts))
    expected = np.diff(cumulative, prepend=0, append=pooled_weights.sum()).clip(0)
    return pd.DataFrame({"observed": observed, "expected": expected}, pd.Index(starts, name="count"))


def pool_rows(estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Return eta and weights for a sum over rows. In a large sample, rows with means within 0.2% are merged."""
    has_weight = estimate.model.weights > 0
    eta, weights = estimate.eta[..., has_weight], estimate.model.weights[has_weight]
    if len(weights) <= _MAX_UNPOOLED_ROWS:
        return eta, weights
    if eta.ndim == 2:  # pool the rows whose linear predictors all round to the same multiple of 0.02
        bin_indices = pd.MultiIndex.from_arrays(np.rint(50 * eta)).factorize()[0]
        bin_weights = np.bincount(bin_indices, weights)
        eta_sums = np.array([np.bincount(bin_indices, weights * predictor_eta) for predictor_eta in eta])
        return eta_sums / bin_weights, bin_weights
    bin_indices = np.rint(500 * np.log(np.maximum(estimate.row_values.mean[has_weight], 1e-300))).astype(int)
    bin_indices -= bin_indices.min()
    bin_weights = np.bincount(bin_indices, weights)
    is_occupied = bin_weights > 0
    return np.bincount(bin_indices, weights * eta)[is_occupied] / bin_weights[is_occupied], bin_weights[is_occupied]
