"""Prediction intervals: quantiles of the response distribution, mixed over the sampling distribution of eta."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from jaxglm import tuning
from jaxglm.errors import check_level
from jaxglm.families import Family, Gaussian
from jaxglm.inference.covariance import compute_critical_value
from jaxglm.inference.prediction_rows import PredictionRows, shift_eta
from jaxglm.rowwise.evaluation import compute_means

# Continuous quantiles are found on a logarithmic grid with relative spacing 1e-9, starting at exp(-512) times the mean.
_LOG_GRID_STEP, _MEAN_GRID_INDEX = 2.0**-30, 2.0**39
# The ratio of the mean's standard error to the response's standard deviation selects each row's quadrature rule.
_SE_RATIO_BOUNDS = (0.01, 0.1, 1, 4, 16)
_NODE_COUNTS = (1, 2, 7, 57, 201, 401)  # one for each interval between those bounds
_MAX_HERMITE_NODES = 7  # at larger ratios the integrand is nearly a step function, which requires a uniform grid


def compute_prediction_limits(rows: PredictionRows, link_se: np.ndarray, level: float, df: float) -> np.ndarray:
    """Return the lower and upper prediction limits at `level`, (2, rows), given the standard errors `link_se`."""
    estimate, family = rows.estimate, rows.estimate.family
    critical_value = compute_critical_value(level, df)
    if rows.distribution.is_tabulated:
        return compute_tabulated_limits(rows, level)
    with np.errstate(divide="ignore", invalid="ignore"):
        response_std = np.sqrt(estimate.dispersion * family.variance(rows.mean) / rows.trials)
        mean_se = link_se * np.abs(rows.mean_derivative)
        rule_indices = np.searchsorted(_SE_RATIO_BOUNDS, mean_se / response_std)
    if isinstance(family, Gaussian):
        return rows.mean + np.outer([-1, 1], critical_value * np.hypot(response_std, mean_se))

    limits = np.full((2, len(response_std)), np.nan)  # remains NaN where a boundary mean has no standard error
    for rule_index, node_count in enumerate(_NODE_COUNTS):
        rule_rows = np.flatnonzero(
            (rule_indices == rule_index) & (response_std > 0) & np.isfinite(response_std + mean_se)
        )
        nodes, node_weights = _compute_normal_quadrature(node_count)
        for start in range(0, len(rule_rows), tuning.PREDICTION_LIMIT_BLOCK_ROWS):
            row_indices = rule_rows[start : start + tuning.PREDICTION_LIMIT_BLOCK_ROWS]
            shifts = np.outer(nodes, link_se[row_indices])
            etas = shift_eta(family, rows.eta[row_indices], shifts)
            node_means = compute_means(family, etas.ravel()).reshape(etas.shape)
            mixture = _Mixture(family, node_means, node_weights, rows.trials[row_indices], estimate.dispersion)
            limits[:, row_indices] = [
                mixture.find_quantile(probability, rows.mean[row_indices], response_std[row_indices])
                for probability in (0.5 - level / 2, 0.5 + level / 2)
            ]
    return limits


def compute_tabulated_limits(rows: PredictionRows, level: float) -> np.ndarray:
    """Return plug-in limits, (2, rows), for a count family defined by its log-density: they ignore sampling error."""
    check_level(level)
    if not rows.distribution.is_tabulated:
        name = rows.estimate.family.name
        raise ValueError(f"interval='prediction' requires the distribution function, which {name} lacks.")
    probabilities = np.outer([0.5 - level / 2, 0.5 + level / 2], np.ones(len(rows.labels)))
    return np.where(np.isnan(rows.trials), np.nan, rows.distribution.compute_quantiles(probabilities))


def _compute_normal_quadrature(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `node_count` nodes and weights for an expectation over the standard normal distribution."""
    if node_count <= _MAX_HERMITE_NODES:
        nodes, node_weights = np.polynomial.hermite_e.hermegauss(node_count)
    else:
        nodes = np.linspace(-4.5, 4.5, node_count)
        node_weights = np.exp(-(nodes**2) / 2)
    return nodes, node_weights / node_weights.sum()


@dataclass(frozen=True)
class _Mixture:
    """For each row, a mixture of the family's distribution at the means of the quadrature nodes."""

    family: Family
    means: np.ndarray  # (nodes, rows)
    node_weights: np.ndarray  # (nodes,)
    trials: np.ndarray
    dispersion: float

    def find_quantile(self, probability: float, mean: np.ndarray, response_std: np.ndarray) -> np.ndarray:
        """Return each row's quantile at `probability`, starting the search from `mean` and `response_std`.

        The search variable `k` is an integer: a count, a number of successes, or an index of the logarithmic grid.
        """
        family = self.family
        response_scale = self.trials if family.response_kind == "proportion" else np.ones(len(mean))

        def to_response(k: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
            if family.is_discrete:
                return np.minimum(k / response_scale[rows], family.support[1])
            return np.where(k > 0, mean[rows] * np.exp((k - _MEAN_GRID_INDEX) * _LOG_GRID_STEP), 0)

        def is_cdf_reached(k: np.ndarray, rows: np.ndarray) -> np.ndarray:
            node_cdfs = family.cdf(to_response(k, rows), self.means[:, rows], self.trials[rows], self.dispersion)
            return ~(self.node_weights @ node_cdfs < probability)  # NaN ends the search

        if family.is_discrete:
            initial_k, step = np.rint(np.maximum(mean + ndtri(probability) * response_std, 0) * response_scale), 1
        else:
            initial_k, step = np.full(len(mean), _MEAN_GRID_INDEX), 2**28
        with np.errstate(all="ignore"):
            return to_response(_find_first_true(is_cdf_reached, initial_k, step), slice(None))


def _find_first_true(
    predicate: Callable[[np.ndarray, np.ndarray], np.ndarray], initial_k: np.ndarray, step: float
) -> np.ndarray:
    """Return each row's smallest integer k >= 0 with `predicate(k, rows)`, by exponential search and bisection."""
    low, high = np.full(len(initial_k), -np.inf), np.full(len(initial_k), np.inf)
    rows, k = np.arange(len(initial_k)), initial_k
    while len(rows):
        is_true = predicate(k, rows)
        high[rows[is_true]], low[rows[~is_true]] = k[is_true], k[~is_true]
        is_wide = high[rows] - low[rows] > np.maximum(1, low[rows] * 1e-15)
        is_active = is_wide & (high[rows] > 0) & (low[rows] < 1e300)
        rows = rows[is_active]
        active_low, active_high = low[rows], high[rows]
        k = np.where(
            active_low == -np.inf,
            np.maximum(active_high - step, 0),
            np.where(active_high == np.inf, active_low + step, np.floor((active_low + active_high) / 2)),
        )
        step *= 2
    return high
