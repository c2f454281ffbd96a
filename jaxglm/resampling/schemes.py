"""Bootstrap sampling schemes.

Each draws its replicates in order from one NumPy generator, so a seed gives the same replicates on every device and
for every chunk size.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxglm.arrays import Seed, allocate_aligned
from jaxglm.design import ColumnLike
from jaxglm.errors import DataError, check_choice, check_count, check_result_size
from jaxglm.inference.covariance import read_cluster_codes
from jaxglm.inference.distribution import count_elements
from jaxglm.model import Detail, Estimate
from jaxglm.model.refit import (
    MultiplicityBuilder,
    MultiplicityCounter,
    create_counter,
    refit_leaving_out,
    refit_simulated,
    refit_weighted,
)
from jaxglm.resampling.refitted import Refits, check_refit_count
from jaxglm.resampling.seeds import create_private_generator

type BootstrapKind = Literal["cases", "cluster", "parametric", "bayesian"]

_DEFAULT_REPLICATE_COUNT = 2000
# Above both limits, multinomial counts are drawn instead of one index for each observation. The limits determine the
# random stream, so they are not tuning parameters.
_MAX_DRAWN_INDICES = 100_000
_MAX_DRAWN_INDICES_PER_ROW = 20


def count_indices(indices: np.ndarray, bin_count: int) -> np.ndarray:
    """Return `np.bincount` of each row of `indices`, as floats of shape (len(indices), bin_count)."""
    counts = allocate_aligned((len(indices), bin_count))
    counts.fill(0)
    np.add.at(counts.ravel(), (indices + bin_count * np.arange(len(indices))[:, None]).ravel(), 1.0)
    return counts


def _create_case_sampler(
    rng: np.random.Generator, observation_counts: np.ndarray, strata: np.ndarray | None
) -> MultiplicityBuilder:
    """Return a sampler of observations with replacement, within `strata`. Row i has `observation_counts[i]` of them."""
    counts = observation_counts.astype(np.int64)
    total_count, row_count = int(counts.sum()), len(counts)
    if total_count > max(_MAX_DRAWN_INDICES, _MAX_DRAWN_INDICES_PER_ROW * row_count):
        counts_by_stratum = (
            [counts] if strata is None else [counts * (strata == stratum) for stratum in np.unique(strata[counts > 0])]
        )

        def draw_counts(start: int, stop: int) -> MultiplicityCounter:
            multiplicities = np.zeros((stop - start, row_count), np.int64)
            for replicate, stratum_counts in product(multiplicities, counts_by_stratum):
                stratum_size = int(stratum_counts.sum())
                replicate += rng.multinomial(stratum_size, stratum_counts / stratum_size)
            return create_counter(multiplicities)

        return draw_counts
    if strata is None and (counts == 1).all():
        return lambda start, stop: partial(count_indices, rng.integers(total_count, size=(stop - start, total_count)))

    observation_rows = np.repeat(np.arange(row_count), counts)
    stratum_starts: np.ndarray | int = 0
    stratum_stops: np.ndarray | int = total_count
    if strata is not None:
        observation_rows = observation_rows[np.argsort(strata[observation_rows], kind="stable")]
        sorted_strata = strata[observation_rows]
        stratum_starts = np.searchsorted(sorted_strata, sorted_strata)
        stratum_stops = np.searchsorted(sorted_strata, sorted_strata, "right")

    def draw_indices(start: int, stop: int) -> MultiplicityCounter:
        indices = rng.integers(stratum_starts, stratum_stops, (stop - start, total_count))
        return partial(count_indices, np.asarray(observation_rows[indices]))

    return draw_indices


class Jackknife(NamedTuple):
    """Refits that each omit one resampling unit: an observation or a cluster."""

    refits: Refits
    multiplicities: np.ndarray  # the number of identical units that each refit represents
    strata: np.ndarray  # the stratum of each omitted unit


@dataclass(frozen=True, eq=False)
class BootstrapScheme:
    """A reproducible bootstrap. `rng` never advances, so the same replicates can be refitted in more detail."""

    estimate: Estimate
    kind: BootstrapKind
    replicate_count: int
    rng: np.random.Generator
    clusters: np.ndarray | None
    strata: np.ndarray | None
    indices: np.ndarray | None

    def _create_sampler(self) -> MultiplicityBuilder:
        """Return a sampler of row multiplicities that starts at the first replicate."""
        model, rng, indices, clusters = self.estimate.model, deepcopy(self.rng), self.indices, self.clusters
        if indices is not None:
            row_stops = np.cumsum(model.observation_counts if indices.shape[1] == model.nobs else model.frequencies)
            if np.array_equal(row_stops, np.arange(1, len(row_stops) + 1)):
                return lambda start, stop: partial(count_indices, indices[start:stop])
            return lambda start, stop: partial(count_indices, np.searchsorted(row_stops, indices[start:stop], "right"))
        if self.kind == "cases":
            return _create_case_sampler(rng, model.observation_counts, self.strata)
        if clusters is not None:
            cluster_count = clusters.max() + 1
            draw_clusters = _create_case_sampler(rng, np.ones(cluster_count), self._compute_unit_strata())
            return lambda start, stop: create_counter(
                draw_clusters(start, stop)(cluster_count)[:, clusters] * model.frequencies
            )

        def draw_dirichlet_weights(start: int, stop: int) -> MultiplicityCounter:
            gammas = rng.standard_gamma(model.observation_counts, size=(stop - start, len(model.observation_counts)))
            return create_counter(gammas * (model.nobs / gammas.sum(axis=1, keepdims=True)))

        return draw_dirichlet_weights

    def _compute_unit_strata(self) -> np.ndarray | None:
        """Return the stratum of each cluster, or of each row if there are no clusters."""
        if self.strata is None or self.clusters is None:
            return self.strata
        is_used = self.estimate.model.weights > 0
        strata = np.zeros(self.clusters.max() + 1, int)
        strata[self.clusters[is_used]] = self.strata[is_used]
        if (strata[self.clusters] != self.strata)[is_used].any():
            raise DataError("Each group of cluster= must lie within one group of strata=.")
        return strata

    def refit_replicates(self, detail: Detail) -> Refits:
        """Refit every replicate, and compute the statistics that `detail` requests."""
        if self.kind == "parametric":
            estimates = refit_simulated(self.estimate, self.replicate_count, deepcopy(self.rng), detail)
        else:
            estimates = refit_weighted(self.estimate, self.replicate_count, self._create_sampler(), detail, "resamples")
        return Refits(self.estimate, estimates, pd.RangeIndex(self.replicate_count, name="replicate"))

    def run_jackknife(self, detail: Detail) -> Jackknife:
        """Refit without each resampling unit in turn, and compute the statistics that `detail` requests."""
        model, clusters, strata = self.estimate.model, self.clusters, self._compute_unit_strata()
        if clusters is None:
            units = np.flatnonzero(model.observation_counts)
            estimates, multiplicities = refit_leaving_out(self.estimate, units, detail), model.observation_counts[units]
        else:
            units = np.arange(clusters.max() + 1)

            def omit_clusters(start: int, stop: int) -> MultiplicityCounter:
                return create_counter(model.frequencies * (clusters != units[start:stop, None]))

            estimates = refit_weighted(self.estimate, len(units), omit_clusters, detail, "folds")
            multiplicities = np.ones(len(units))
        unit_strata = np.zeros(len(units), int) if strata is None else strata[units]
        return Jackknife(Refits(self.estimate, estimates, pd.Index(units)), multiplicities, unit_strata)


def build_scheme(
    estimate: Estimate,
    replicate_count: int | None,
    kind: BootstrapKind,
    seed: Seed,
    cluster: ColumnLike | None,
    strata: ColumnLike | None,
    indices: ArrayLike | None,
) -> BootstrapScheme:
    """Validate the options of `Fit.bootstrap`, and return the scheme that they specify for `estimate`."""
    check_choice("kind", kind, get_args(BootstrapKind.__value__))
    if kind == "cluster" and cluster is None:
        raise ValueError("kind='cluster' requires cluster=, the group of each row.")
    if kind != "cluster" and cluster is not None:
        raise ValueError(f"cluster= requires kind='cluster', not {kind!r}.")
    if strata is not None and kind not in ("cases", "cluster"):
        raise ValueError(f"strata= requires kind='cases' or 'cluster', not {kind!r}.")
    index_array = None if indices is None else _read_indices(estimate, indices, kind, replicate_count)
    if index_array is not None:
        replicate_count = len(index_array)
    elif replicate_count is None:
        replicate_count = _DEFAULT_REPLICATE_COUNT
    check_count("n", replicate_count)
    check_refit_count(f"n={replicate_count:,}", replicate_count, len(estimate.coef), "Use fewer replicates.")
    cluster_codes = None if cluster is None else read_cluster_codes(estimate, cluster, "cluster")[0]
    stratum_codes = None if strata is None else read_cluster_codes(estimate, strata, "strata")[0]
    if cluster_codes is not None and not cluster_codes.any():
        raise DataError("cluster= has one value in all the rows used, but resampling requires at least two.")
    rng = create_private_generator(seed)
    return BootstrapScheme(estimate, kind, replicate_count, rng, cluster_codes, stratum_codes, index_array)


def _read_indices(
    estimate: Estimate, indices: ArrayLike, kind: BootstrapKind, replicate_count: int | None
) -> np.ndarray:
    """Return a validated copy of `indices`, (replicates, observations)."""
    check_result_size("indices=", count_elements(indices), "Pass fewer resamples, or draw them with n= and seed=.")
    model, array = estimate.model, np.array(indices)
    if kind != "cases":
        raise ValueError(f"indices= requires kind='cases', not {kind!r}.")
    if array.dtype.kind not in "iu" or array.ndim != 2 or array.shape[1] not in (model.nobs, model.frequencies.sum()):
        raise ValueError(
            f"indices must be integers with a row for each resample and {model.nobs:,} columns, "
            f"not {array.dtype} of shape {array.shape}."
        )
    if replicate_count not in (None, len(array)):
        raise ValueError(f"n={replicate_count}, but indices= has {len(array):,} rows. Omit n.")
    if array.size and not 0 <= array.min() <= array.max() < array.shape[1]:
        raise ValueError(
            f"indices must index the observations used, from 0 to {array.shape[1] - 1:,}, "
            f"but range from {array.min():,} to {array.max():,}."
        )
    return array.astype(np.int64, copy=False)
