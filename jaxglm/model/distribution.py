"""The distribution of each row's response under a fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxglm.families import Family
from jaxglm.rowwise.evaluation import RowArgument, compute_log_density, compute_means

_MAX_TABULATED_PROBABILITIES = 200_000_000  # rows times counts
_PROBABILITIES_PER_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Distribution:
    """The response distributions of `family` at `eta`. Results are NaN for a row whose mean is NaN."""

    family: Family
    eta: np.ndarray  # (rows,), or (predictors, rows)
    trials: np.ndarray
    dispersion: float

    @property
    def is_tabulated(self) -> bool:
        """Whether probabilities must be summed, because a count family defines a log-density but no `cdf`."""
        return self.family.is_count and not self.family.supports_irls and type(self.family).cdf is Family.cdf

    @cached_property
    def _means(self) -> np.ndarray:
        return compute_means(self.family, self.eta)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        """Return P(Y <= `y`) for each row."""
        if not self.is_tabulated:
            return self.family.cdf(y, self._means, self.trials, self.dispersion)
        probabilities = np.ones(len(y))
        for rows, counts, cumulative in self._tabulate_cdf(max_counts=y):
            is_in_block = (y[rows] >= counts[0]) & (y[rows] <= counts[-1])
            columns = (y[rows[is_in_block]] - counts[0]).astype(int)
            probabilities[rows[is_in_block]] = cumulative[is_in_block, columns]
        return np.where(np.isnan(self._means), np.nan, probabilities)

    def draw(self, rng: np.random.Generator, sample_count: int) -> np.ndarray:
        """Return random responses, (`sample_count`, rows). Consecutive calls give the same values as one call."""
        shape = (sample_count, self.eta.shape[-1])
        if not self.is_tabulated:
            return self.family.draw(rng, np.broadcast_to(self._means, shape), self.trials, self.dispersion)
        return self.compute_quantiles(rng.random(shape))

    def compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the smallest count whose `cdf` is at least each of `probabilities`, (k, rows)."""
        quantiles = np.zeros(probabilities.shape)
        for rows, _, cumulative in self._tabulate_cdf(max_probabilities=probabilities.max(axis=0)):
            for column in cumulative.T:
                quantiles[:, rows] += column < probabilities[:, rows]
        return np.where(np.isnan(self._means), np.nan, quantiles)

    def compute_modes(self) -> np.ndarray:
        """Return the most probable count of each row, or the larger one in a tie."""
        modes, mode_probabilities, previous_cdf = np.zeros((3, len(self._means)))
        for rows, counts, cumulative in self._tabulate_cdf(max_probabilities=0.999):
            for count, column in zip(counts, cumulative.T, strict=True):
                probabilities = column - previous_cdf[rows]
                modes[rows[probabilities >= mode_probabilities[rows] * (1 - 1e-12)]] = count
                mode_probabilities[rows] = np.maximum(mode_probabilities[rows], probabilities)
                previous_cdf[rows] = column
        return np.where(np.isnan(self._means), np.nan, modes)

    def _tabulate_cdf(
        self, max_counts: RowArgument = np.inf, max_probabilities: RowArgument = 1
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the active rows, a block of consecutive counts, and the `cdf` of those rows at those counts.

        A row is active until the count exceeds `max_counts` or its `cdf` reaches `max_probabilities`.
        """
        totals, start, element_count = np.zeros(len(self._means)), 0, 0
        max_counts = np.broadcast_to(max_counts, len(totals))
        max_probabilities = np.broadcast_to(np.minimum(max_probabilities, 1 - 1e-12), len(totals))
        rows = np.flatnonzero(~np.isnan(self._means))
        while len(rows):
            block_size = max(min(_PROBABILITIES_PER_BLOCK // len(rows), max(start, 8)), 1)
            counts = np.arange(start, start + block_size)
            element_count += len(rows) * block_size
            if element_count > _MAX_TABULATED_PROBABILITIES:
                raise ValueError(
                    f"Tabulating the distribution function of {self.family.name} for {len(totals):,} rows needs more "
                    f"than {_MAX_TABULATED_PROBABILITIES:,} probabilities. Use fewer rows."
                )
            eta = np.repeat(self.eta[..., rows], block_size, axis=-1)
            log_densities = compute_log_density(self.family, np.tile(counts, len(rows)), eta)
            probabilities = np.nan_to_num(np.exp(log_densities)).reshape(len(rows), -1)
            cumulative = totals[rows, None] + np.cumsum(probabilities, axis=1)
            yield rows, counts, cumulative
            totals[rows], start = cumulative[:, -1], start + block_size
            # A density may sum to slightly less than 1, so also stop where its upper tail is negligible.
            is_negligible = (probabilities[:, -1] < 1e-16) & (counts[-1] > self._means[rows]) & (totals[rows] > 0.9)
            rows = rows[(totals[rows] < max_probabilities[rows]) & (max_counts[rows] >= start) & ~is_negligible]
