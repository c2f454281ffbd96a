"""Residuals of the columns of a scan, after weighted least-squares projection on the null model's design."""

from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm import tuning
from jaxglm.arrays import AnyArray
from jaxglm.linalg.products import matmul
from jaxglm.model import Estimate
from jaxglm.model.collection.columns import ColumnReader
from jaxglm.runtime.batch_sizes import select_batch_devices
from jaxglm.runtime.compilation import CompiledFunction, move_to_device
from jaxglm.runtime.devices import has_float64
from jaxglm.runtime.padding import pad_zeros, select_tight_shape

_MAX_RELATIVE_ERROR = {4: 4e-6, 8: 1e-10}  # of a residual column, by the item size of the working precision
_MIN_INFORMATION = 1e-25  # float32 squares underflow below this
_COLUMN_STATUSES = np.array(["ok", "invalid_values", "rank_deficient", "missing_values"], object)


class _NullModel(NamedTuple):
    """The null fit, with its padded rows on the last axis."""

    columns: AnyArray  # Z'
    projector: AnyArray  # (Z'WZ)^-1 Z'W, which gives the coordinates of a column's projection on Z
    working_weights: AnyArray
    scores: AnyArray  # the derivative of each row's log-likelihood in eta
    observation_counts: AnyArray


class ColumnStatistics(NamedTuple):
    """For each added column, the statistics of its coefficient at zero, adjusted for the null model's terms."""

    information: AnyArray
    score: AnyArray
    is_collinear: AnyArray
    has_missing_values: AnyArray
    has_infinite_values: AnyArray
    is_imprecise: AnyArray  # cancellation, overflow or underflow has made the other fields unreliable


def _project(null: _NullModel, added: Array, keep_residuals: bool) -> tuple[ColumnStatistics, Array | None]:
    """Return the statistics of the columns `added`, (rows, columns), with missing values imputed by the mean.

    With `keep_residuals`, also return their residuals, (columns, rows), scaled to a weighted mean square of 1.
    """
    has_missing = has_infinite = jnp.zeros(added.shape[1], bool)
    is_floating, added = jnp.issubdtype(added.dtype, jnp.floating), added.astype(null.working_weights.dtype)
    if is_floating:
        is_used, is_finite = null.observation_counts[:, None] > 0, jnp.isfinite(added)
        has_missing, has_infinite = (jnp.isnan(added) & is_used).any(axis=0), (jnp.isinf(added) & is_used).any(axis=0)
        totals = matmul(null.observation_counts, jnp.where(is_finite, added, 0))
        counts = matmul(null.observation_counts, is_finite.astype(added.dtype))
        added = jnp.where(is_finite, added, totals / jnp.maximum(counts, 1))
    coordinates = matmul(null.projector, added)
    residuals = added - matmul(null.columns.T, coordinates)
    information, score = matmul(null.working_weights, residuals * residuals), matmul(null.scores, residuals)
    # The squared norm of the projection sets the scale of the rounding error in the residuals.
    eps, projection_scale = jnp.finfo(residuals.dtype).eps, null.working_weights.sum() * (coordinates**2).sum(axis=0)
    is_collinear = information <= eps**1.2 * projection_scale
    min_information = _MIN_INFORMATION + (eps / _MAX_RELATIVE_ERROR[residuals.dtype.itemsize]) ** 2 * projection_scale
    is_imprecise = ~(information > min_information) | jnp.isinf(information) | has_infinite
    statistics = ColumnStatistics(information, score, is_collinear, has_missing, has_infinite, is_imprecise)
    if not keep_residuals:
        return statistics, None
    return statistics, (residuals * jax.lax.rsqrt(information / null.working_weights.sum())).T


_run_projection = CompiledFunction(_project)


def _subtract_minimum(columns: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `columns` less their minima over the rows `is_used`, in float64, and a bound on their rounding errors.

    Integers are subtracted exactly, before conversion.
    """
    columns = np.where(is_used[:, None], columns, columns[is_used.argmax()])
    if columns.dtype.kind in "iub":
        differences = columns.astype(np.uint64) - columns.min(axis=0).astype(np.uint64)  # exact modulo 2**64
        return differences.astype(float), np.zeros(columns.shape[1])
    minimum = np.nan_to_num(np.fmin.reduce(columns, axis=0), posinf=0, neginf=0).astype(float)
    return columns - minimum, 4 * np.finfo(float).eps * np.abs(minimum)


class Projector:
    """Projects the columns of `G` on the design of the null `estimate`, by chunk, and stores their `statistics`."""

    def __init__(self, estimate: Estimate, G: ColumnReader) -> None:
        self._estimate, self._G, self._is_float32 = estimate, G, estimate.model.float32
        self.padded_row_count, self.column_count = select_tight_shape(*estimate.Z.shape)[0], len(G)
        self._working_weights = estimate.model.weights * np.nan_to_num(estimate.derivatives.expected)
        self._scores = estimate.model.weights * np.nan_to_num(estimate.derivatives.score)
        self.total_weight = self._working_weights.sum()
        self.devices = select_batch_devices(self.padded_row_count, len(G))
        self._null = move_to_device(self._build_null_model(estimate.covariance), self._is_float32, self.devices[0])
        self.statistics = ColumnStatistics(*np.zeros((2, len(G))), *np.zeros((4, len(G)), bool))

    def _build_null_model(self, covariance: np.ndarray) -> _NullModel:
        Z, weights = self._estimate.Z, self._working_weights
        arrays = Z.T, covariance @ (Z.T * weights), weights, self._scores, self._estimate.model.observation_counts
        return _NullModel._make(pad_zeros(array, self.padded_row_count) for array in arrays)

    @cached_property
    def _float64_null(self) -> _NullModel:
        """The null model with its information inverted again, since the fit may have done so in float32."""
        Z = self._estimate.Z
        return self._build_null_model(np.linalg.pinv((Z.T * self._working_weights) @ Z, rtol=1e-13, hermitian=True))

    @cached_property
    def _is_shift_invariant(self) -> bool:
        """Whether the null design spans the constant vector, so that shifting a column leaves its test unchanged."""
        null = self._float64_null
        residuals = 1 - null.projector.sum(axis=1) @ null.columns
        return bool(null.working_weights @ residuals**2 < 1e-20 * self.total_weight)

    def project_chunk(self, start: int, stop: int, chunk_size: int, keep_residuals: bool) -> np.ndarray:
        """Store the statistics of columns `start:stop`, and with `keep_residuals` return their scaled residuals.

        The residuals are padded to (chunk_size, padded_row_count). Imprecise columns are projected again in float64.
        """
        added = columns = self._G.read_raw(start, stop)
        if columns.dtype.itemsize == 8 and (self._is_float32 or not has_float64(self.devices[0])):
            with np.errstate(over="ignore"):
                added = columns.astype(np.float32)  # JAX would wrap 64-bit integers to 32 bits
        statistics, residuals = _run_projection(
            self._null,
            pad_zeros(added, self.padded_row_count, chunk_size),
            keep_residuals=keep_residuals,
            float32=self._is_float32,
            device=self.devices[0],
        )
        self._store_statistics(np.arange(start, stop), statistics)
        imprecise_indices = np.flatnonzero(statistics.is_imprecise[: stop - start])
        if keep_residuals and len(imprecise_indices):
            residuals = np.array(residuals)  # a writable copy
        for position in range(0, len(imprecise_indices), tuning.SCAN_FALLBACK_COLUMNS):
            indices = imprecise_indices[position : position + tuning.SCAN_FALLBACK_COLUMNS]
            statistics, float64_residuals = self._project_in_float64(columns[:, indices], keep_residuals)
            self._store_statistics(start + indices, statistics)
            if keep_residuals:
                residuals[indices] = float64_residuals[: len(indices)]
        return residuals

    def _project_in_float64(self, columns: np.ndarray, keep_residuals: bool) -> tuple[ColumnStatistics, np.ndarray]:
        """Project `columns` on the host, after subtracting their minima if that leaves the tests unchanged."""
        rounding_errors, chunk_size = np.zeros(columns.shape[1]), tuning.SCAN_FALLBACK_COLUMNS
        if self._is_shift_invariant:
            columns, rounding_errors = _subtract_minimum(columns, self._estimate.model.observation_counts > 0)
        added = pad_zeros(columns.astype(float), self.padded_row_count, chunk_size)
        statistics, residuals = _run_projection(self._float64_null, added, keep_residuals=keep_residuals)
        is_rounding_error = statistics.information <= self.total_weight * pad_zeros(rounding_errors, chunk_size) ** 2
        return statistics._replace(is_collinear=statistics.is_collinear | is_rounding_error), residuals

    def _store_statistics(self, indices: np.ndarray, statistics: ColumnStatistics) -> None:
        for stored_values, values in zip(self.statistics, statistics, strict=True):
            stored_values[indices] = values[: len(indices)]

    def compute_statuses(self) -> np.ndarray:
        """Return the status name of each column, as far as the projection determines it."""
        statistics = self.statistics
        conditions = [statistics.has_infinite_values, statistics.is_collinear, statistics.has_missing_values]
        return _COLUMN_STATUSES[np.select(conditions, [1, 2, 3])]

    def find_untestable(self, columns: slice = slice(None)) -> np.ndarray:
        """Return whether each of the projected `columns` has an infinite value or is collinear with the null design."""
        return self.statistics.has_infinite_values[columns] | self.statistics.is_collinear[columns]
