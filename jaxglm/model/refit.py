"""Batches of refits of one estimate, with other multiplicities, responses or columns."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxglm import tuning
from jaxglm.errors import Status
from jaxglm.execution.batch import BatchedInputs, with_column_products
from jaxglm.execution.problem import Detail, LeftOut, Problem, build_problem, compute_parent_fit, find_unique_responses
from jaxglm.linalg.basis import Basis
from jaxglm.model.estimate import Estimate
from jaxglm.model.estimates import Estimates
from jaxglm.model.problems import build_model_problem
from jaxglm.model.specification import WEIGHTS_UNSUPPORTED_REASON, Model
from jaxglm.recovery.batch import fit_batch
from jaxglm.recovery.result import BatchOutput
from jaxglm.runtime.padding import pad_zeros, select_batch_shape, select_tight_shape
from jaxglm.solver.likelihood import Parameters

# From a padded row count, the multiplicity of each row in each of some models, as floats. It runs on a worker thread.
type MultiplicityCounter = Callable[[int], np.ndarray]
# From the range of models `start` to `stop`, their counter. It is called in order, so it may draw random numbers.
type MultiplicityBuilder = Callable[[int, int], MultiplicityCounter]

MAX_EXPANDED_ROWS = 10_000_000  # observations, when rows are repeated by their frequencies


def get_min_detail(estimate: Estimate) -> Detail:
    """Return the lowest `Detail` that gives all the parameters of a refit of `estimate`."""
    return Detail.PEARSON if estimate.family.estimates_dispersion else Detail.POINT


def create_counter(multiplicities: np.ndarray) -> MultiplicityCounter:
    """Return the counter of `multiplicities` that are already known."""
    return partial(pad_zeros, multiplicities.astype(float, copy=False))


def build_estimates(estimate: Estimate, batch: BatchOutput, nobs: np.ndarray | None = None) -> Estimates:
    """Return `batch` as refits of `estimate`, by default with its number of observations."""
    nobs = np.full(len(batch.output.status), estimate.model.nobs) if nobs is None else nobs
    return Estimates(estimate.model.family, estimate.basis, batch, nobs, estimate.basis.rank)


def _start_at_estimate(problem: Problem, estimate: Estimate) -> Problem:
    shape = None if estimate.shape is None else np.nan_to_num(estimate.shape)
    return problem._replace(start=Parameters(pad_zeros(estimate.coordinates, len(problem.fixed_mask)), shape))


def build_refit_problem(estimate: Estimate) -> Problem:
    """Return the problem of `estimate`, padded for a batch and starting at its maximum."""
    estimate.basis.require_whitened("Batches of refits")
    shape = select_batch_shape(*estimate.Z.shape)
    problem = build_model_problem(estimate.model, estimate.Z, shape, estimate.basis.predictor_splits)
    return _start_at_estimate(problem, estimate)._replace(
        unique_responses=find_unique_responses(problem.family, problem.y)
    )


def _build_resampling_problem(estimate: Estimate, reuses_hessian: bool) -> Problem:
    problem = build_refit_problem(estimate)
    if estimate.Z.size >= tuning.MIN_SHARED_DERIVATIVE_ELEMENTS:
        parent = compute_parent_fit(problem, float32=problem.float32)
        problem = problem._replace(parent=parent._replace(reuse_hessian=reuses_hessian or None))
    return with_column_products(problem)


def refit_weighted(
    estimate: Estimate, model_count: int, build_counter: MultiplicityBuilder, detail: Detail, unit: str
) -> Estimates:
    """Refit `model_count` models, with multiplicities in place of the frequencies."""
    (row_count, rank), prior_weights = estimate.matrix.shape, estimate.model.prior_weights
    is_near_parent = row_count >= tuning.MIN_HESSIAN_REUSE_ROWS_PER_COLUMN * rank
    problem = _build_resampling_problem(estimate, is_near_parent and rank >= tuning.MIN_HESSIAN_REUSE_COLUMNS)
    scale = None if (prior_weights == 1).all() else pad_zeros(prior_weights, len(problem.y))
    # Only Pearson's dispersion needs the number of observations, so the other families skip that pass.
    nobs, is_weighted = np.full(model_count, np.nan), (prior_weights > 0) * 1.0

    def build_inputs(models: slice, count_rows: MultiplicityCounter) -> BatchedInputs:
        multiplicities = count_rows(len(problem.y))
        if estimate.family.estimates_dispersion:  # einsum, because BLAS would start its threads
            nobs[models] = np.einsum("mn,n->m", multiplicities[:, :row_count], is_weighted)
        return {"weights": multiplicities if scale is None else multiplicities * scale}

    def build_chunk(start: int, stop: int) -> partial[BatchedInputs]:
        return partial(build_inputs, slice(start, stop), build_counter(start, stop))

    return build_estimates(estimate, fit_batch(problem, model_count, build_chunk, detail, unit), nobs)


def refit_leaving_out(estimate: Estimate, rows: np.ndarray, detail: Detail) -> Estimates:
    """Refit without one observation of each of `rows` in turn."""
    weights = estimate.model.prior_weights[rows]

    def build_chunk(start: int, stop: int) -> BatchedInputs:
        return {"left_out": LeftOut(rows[start:stop], weights[start:stop])}

    problem = _build_resampling_problem(estimate, reuses_hessian=True)
    batch = fit_batch(problem, len(rows), build_chunk, detail, "folds", sends_rows=False)
    return build_estimates(estimate, batch, estimate.model.nobs - (weights > 0))


def refit_simulated(estimate: Estimate, model_count: int, rng: np.random.Generator, detail: Detail) -> Estimates:
    """Refit to `model_count` samples from `estimate`. A row with a frequency gets that many independent responses."""
    model = estimate.model
    if model.family.is_count and not np.isin(model.prior_weights, (0, 1)).all():
        raise ValueError(f"Counts cannot be simulated for refitting: {WEIGHTS_UNSUPPORTED_REASON}")
    if model.nobs > max(MAX_EXPANDED_ROWS, len(model.y)):
        raise ValueError(
            f"Simulation repeats each row by its frequency, and is limited to {MAX_EXPANDED_ROWS:,} observations."
        )
    rows = np.repeat(np.arange(len(model.y)), model.observation_counts.astype(int))
    distribution, shape = estimate.build_distribution(rows), select_batch_shape(len(rows), estimate.basis.rank)
    arrays = estimate.Z[rows].T, model.y[rows], model.prior_weights[rows], model.offset[..., rows]
    problem = build_problem(model.family, *arrays, shape, estimate.basis.predictor_splits)
    problem = with_column_products(_start_at_estimate(problem, estimate)._replace(float32=model.float32 or None))

    def build_chunk(start: int, stop: int) -> BatchedInputs:
        return {"y": pad_zeros(distribution.draw(rng, stop - start), len(problem.y))}

    return build_estimates(estimate, fit_batch(problem, model_count, build_chunk, detail, "samples"))


def refit_with_added_columns(
    estimate: Estimate, model_count: int, read_columns: Callable[[int, int], np.ndarray], is_untestable: np.ndarray
) -> Estimates:
    """Refit with each of `model_count` columns added as the last coordinate.

    `read_columns(start, stop)` gives them padded, one in each row. It also fills in `is_untestable`, the mask of the
    columns whose models are returned as not converged.
    """
    model, rank = estimate.model, estimate.basis.rank + 1
    row_count = select_tight_shape(*estimate.Z.shape)[0]
    problem = _start_at_estimate(build_model_problem(model, estimate.Z, (row_count, rank)), estimate)
    problem = problem._replace(
        fixed_mask=np.zeros(rank, bool), unique_responses=find_unique_responses(model.family, problem.y)
    )
    placeholder = np.cos(np.arange(row_count) ** 2.0)  # converges quickly, so that it does not delay its chunk

    def build_inputs(start: int, stop: int) -> BatchedInputs:
        columns, is_replaced = read_columns(start, stop), is_untestable[start:stop, None]
        return {"border_column": np.where(is_replaced, placeholder, columns) if is_replaced.any() else columns}

    def build_chunk(start: int, stop: int) -> partial[BatchedInputs]:
        return partial(build_inputs, start, stop)

    batch = fit_batch(with_column_products(problem), model_count, build_chunk, Detail.COVARIANCE, "columns")
    batch.output.status[is_untestable] = Status.STALLED
    basis = Basis(np.eye(rank), np.eye(rank), np.zeros(rank, bool))
    return Estimates(model.family, basis, batch, np.full(model_count, model.nobs), rank)


def refit_resampled_responses(
    template: Model,
    Z: np.ndarray,
    Y: np.ndarray,
    fits: Estimates,
    response_indices: np.ndarray,
    build_counter: MultiplicityBuilder,
) -> Estimates:
    """Refit one resample for each of `response_indices`, which index the rows of `Y` and their `fits` on design `Z`."""
    problem = build_model_problem(template, Z, select_tight_shape(*Z.shape))
    problem = with_column_products(problem._replace(start=Parameters(problem.start.coef)))
    Y = pad_zeros(Y, len(problem.y))

    def build_inputs(indices: np.ndarray, count_rows: MultiplicityCounter) -> BatchedInputs:
        return {"y": Y[indices], "weights": count_rows(len(problem.y)), "start": Parameters(fits.output.coef[indices])}

    def build_chunk(start: int, stop: int) -> partial[BatchedInputs]:
        return partial(build_inputs, response_indices[start:stop], build_counter(start, stop))

    batch = fit_batch(problem, len(response_indices), build_chunk, Detail.POINT, "resamples")
    return Estimates(template.family, fits.basis, batch, fits.nobs[response_indices], fits.full_rank)
