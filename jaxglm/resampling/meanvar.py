"""Variance against mean: within bins of a predictor, within bins of the fitted means, or across resamples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.arrays import Seed
from jaxglm.design import read_pair
from jaxglm.errors import DataError, check_count, check_keywords, check_result_size
from jaxglm.inference.distribution import count_elements
from jaxglm.model import Estimate
from jaxglm.report import plots
from jaxglm.report.binning import assign_quantile_bins, average_by_bin
from jaxglm.report.figure_types import Axes, Figure
from jaxglm.report.text import Report, Reportable, build_frame_table
from jaxglm.runtime.batch_sizes import select_chunk_size
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.devices import get_host_device
from jaxglm.runtime.padding import pad_zeros, round_row_count
from jaxglm.runtime.progress import show_progress
from jaxglm.runtime.threads import map_parallel

_MAX_BINS = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class MeanVariance(Reportable):
    """The mean and the variance of a response in each group, bin or resample.

    It is returned by `mean_variance`, `bootstrap_mean_variance` and `Fit.mean_variance`.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.mean_variance([1, 3, 4, 8], by=["a", "a", "b", "b"]).table
       mean  variance
    a   2.0       2.0
    b   6.0       8.0
    """

    _table: pd.DataFrame
    _sizes: pd.Series
    _title: str
    _models: Mapping[str, Estimate] = field(default_factory=dict)

    @property
    def table(self) -> pd.DataFrame:
        """The mean and the variance in each group, bin or resample."""
        return self._table.copy()

    @property
    def sizes(self) -> pd.Series:
        """The number of observations in each group, bin or resample."""
        return self._sizes.copy()

    @check_keywords
    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Plot variance against mean, with the line variance = mean and the variance function of each fit, if any.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure
            The figure that contains the plot.

        Examples
        --------
        >>> import jaxglm as jg
        >>> quine = jg.datasets.load("quine")
        >>> figure = jg.mean_variance(quine["Days"], by=quine["Age"]).plot()
        """
        return plots.plot_mean_variance(self.table, self.sizes, self._title, self._models, ax)

    def _build_report(self) -> Report:
        return Report.from_blocks(self._title, build_frame_table(self.table.assign(n=self.sizes), max_rows=20))


@CompiledFunction
def _compute_resample_moments(y: jax.Array, indices: jax.Array, row_count: jax.Array) -> jax.Array:
    """Return the mean and the variance of `y` at each row of `indices`. Entries past `row_count` are padding."""
    is_observed = jnp.arange(len(y)) < row_count

    def compute_moments(resample_indices: jax.Array) -> jax.Array:
        resample = y[resample_indices]
        return jnp.stack([resample.mean(where=is_observed), resample.var(ddof=1, where=is_observed)])

    return jax.vmap(compute_moments)(indices)


@check_keywords
def bootstrap_mean_variance(y: ArrayLike, n: int = 1000, *, seed: Seed = None) -> MeanVariance:
    """Compute the mean and the variance of `y` in bootstrap resamples.

    For Poisson counts, the results are distributed around the line variance = mean.

    Parameters
    ----------
    y : array_like
        The response. Missing values are dropped.
    n : int, default 1000
        The number of resamples.
    seed : int or numpy.random.Generator, optional
        The seed, or anything else that `numpy.random.default_rng` accepts.

    Returns
    -------
    MeanVariance
        One row for each resample.

    Raises
    ------
    DataError
        If `y` has an infinite value, or fewer than two values.
    ValueError
        If `n` is not a positive integer, or the result would exceed the size limit.

    Examples
    --------
    >>> import jaxglm as jg
    >>> table = jg.bootstrap_mean_variance(jg.datasets.load("quine")["Days"], seed=0).table
    >>> bool((table["variance"] > table["mean"]).all())
    True
    """
    check_count("n", n)
    check_result_size(f"n={n:,}", 3 * int(n), "Use fewer resamples.")
    values, _ = read_pair(y, None)
    if len(values) < 2:
        raise DataError(f"A variance requires at least two values of y, but there are {len(values)}.")
    rng, row_count, padded_row_count = np.random.default_rng(seed), len(values), round_row_count(len(values))
    padded_values = pad_zeros(values, padded_row_count)
    chunk_size = select_chunk_size(padded_row_count, n, [get_host_device()])
    index_chunks = (
        rng.integers(row_count, size=(min(chunk_size, n - start), row_count)) for start in range(0, n, chunk_size)
    )

    def evaluate_chunk(indices: np.ndarray) -> np.ndarray:
        padded_indices = pad_zeros(indices, chunk_size, padded_row_count)
        return _compute_resample_moments(padded_values, padded_indices, row_count)[: len(indices)]

    moment_chunks = []
    with show_progress(n, "resamples") as advance_progress:
        for moments in map_parallel(evaluate_chunk, index_chunks):
            moment_chunks.append(moments)
            advance_progress(len(moments))
    table = pd.DataFrame(np.concatenate(moment_chunks), pd.RangeIndex(n, name="replicate"), ["mean", "variance"])
    return MeanVariance(table, pd.Series(row_count, table.index), f"Mean and variance in {n:,} resamples")


def _check_bin_count(bin_count: int) -> None:
    check_count("bins", bin_count)
    if bin_count > _MAX_BINS:
        raise ValueError(f"bins= specifies {bin_count:,} bins, and the limit is {_MAX_BINS:,}. Use fewer bins.")


def _compute_bin_edges(x: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the edges of R's `cut`: equally spaced, with the outer two extended by 0.1% of the range of `x`."""
    minimum, maximum = x.min(), x.max()
    margin = (maximum - minimum or abs(minimum) or 1) / 1000
    if minimum == maximum:
        return np.linspace(minimum - margin, maximum + margin, bin_count + 1)
    edges = np.linspace(minimum, maximum, bin_count + 1)
    edges[[0, -1]] = minimum - margin, maximum + margin
    return edges


@check_keywords
def mean_variance(y: ArrayLike, *, by: ArrayLike, bins: int | Sequence[float] = 15) -> MeanVariance:
    """Compute the mean and the variance of `y` within the levels or bins of `by`.

    Parameters
    ----------
    y : array_like
        The response. Rows in which `y` or `by` is missing are dropped.
    by : array_like
        The grouping variable. If it is numeric, it is binned as by R's `cut`, with intervals closed on the right.
    bins : int or sequence of float, default 15
        The number of bins of equal width, or their edges. It is ignored unless `by` is numeric.

    Returns
    -------
    MeanVariance
        One row for each level or bin, with NaN for an empty bin.

    Raises
    ------
    DataError
        If `y` or `by` has an infinite value, or no row has both.
    ValueError
        If `bins` is invalid, or specifies more than 100,000 bins.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.mean_variance([1, 3, 4, 8], by=[0, 1, 9, 10], bins=2).table.to_numpy().tolist()
    [[2.0, 2.0], [6.0, 8.0]]
    """
    values, groups = read_pair(y, by)
    if not len(values):
        raise DataError("Every row has a missing value in y or by.")
    if not isinstance(groups, pd.Categorical):
        has_edges = isinstance(bins, range) or np.ndim(bins) > 0
        bin_count = count_elements(bins) - 1 if has_edges else cast(int, bins)
        _check_bin_count(bin_count)
        groups = pd.cut(groups, bins if has_edges else _compute_bin_edges(groups, bin_count))
    grouped = pd.Series(values).groupby(groups, observed=False)
    table = pd.DataFrame({"mean": grouped.mean(), "variance": grouped.var()})
    return MeanVariance(table, grouped.size(), f"Mean and variance in {len(table):,} groups")


def compute_fitted_mean_variance(models: Mapping[str, Estimate], bins: int) -> MeanVariance:
    """Average the squared residuals of the first of `models` within `bins` quantile bins of its fitted means."""
    _check_bin_count(bins)
    estimate = next(iter(models.values()))
    model = estimate.model
    rows = np.flatnonzero(model.observation_counts)
    y, mu, counts = model.y[rows], estimate.row_values.mean[rows], model.observation_counts[rows]
    bin_indices = assign_quantile_bins(mu, bins, counts)
    sizes = np.bincount(bin_indices, counts)
    squared_residuals = model.prior_weights[rows] * (y - mu) ** 2 * model.nobs / (estimate.df_residual or np.nan)
    columns = {
        "mean": average_by_bin(mu, bin_indices, counts),
        "variance": average_by_bin(squared_residuals, bin_indices, counts),
    }
    table = pd.DataFrame(columns, pd.RangeIndex(len(sizes), name="bin"))
    return MeanVariance(table, pd.Series(sizes.astype(int), table.index), "Variance about the fitted mean", models)
