"""The loss and its derivatives for one problem, summed over blocks of rows."""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm import tuning
from jaxglm.arrays import AnyArray, is_broadcast, to_dense
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.problem import Problem, find_unique_responses
from jaxglm.execution.sources import HostMatrix, RowSelection, SparseSource
from jaxglm.families import Family
from jaxglm.linalg.operators import ExternalOperator
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.threads import partition_jobs
from jaxglm.solver import loop
from jaxglm.solver.goodness_of_fit import GoodnessOfFit, compute_goodness_of_fit
from jaxglm.solver.likelihood import (
    Hessian,
    LossAndScore,
    ModelData,
    Parameters,
    ResponseCounts,
    compute_hessian,
    compute_loss_and_score,
)
from jaxglm.solver.loop import ProblemScales
from jaxglm.solver.newton import HessianFactorization, factorize_hessian
from jaxglm.solver.rounding import compute_rounding_statistic

# Replaces `scales.column_max_abs` in a call: its shape changes after the first pass, which would recompile.
_OMITTED: AnyArray = None


class Evaluation(NamedTuple):
    """Sums over rows at one point. A field is None if the pass did not compute it."""

    loss_and_score: LossAndScore
    coef_hessian: AnyArray
    cross_hessian: AnyArray
    shape_hessian: AnyArray
    goodness_of_fit: GoodnessOfFit | None
    has_active_bound: AnyArray
    rounding_statistic: AnyArray  # computed with `goodness_of_fit`, in float32 only

    @property
    def hessian(self) -> Hessian:
        """The three blocks of the Hessian."""
        return Hessian(self.coef_hessian, self.cross_hessian, self.shape_hessian)

    def transform_columns(self, matrix: HostMatrix) -> Evaluation:
        """Multiply the sums that are linear in the design, the score and `cross_hessian`, by `matrix`."""
        return self._replace(
            loss_and_score=self.loss_and_score._replace(score=self.loss_and_score.score @ matrix),
            cross_hessian=None if self.cross_hessian is None else self.cross_hessian @ matrix,
        )


class _PassInputs(NamedTuple):
    """The inputs that are the same for every block of a pass."""

    family: Family
    point: Parameters
    scales: ProblemScales
    use_observed_hessian: AnyArray
    restart_from_null: AnyArray
    needs_column_max_abs: AnyArray
    constant_weight: AnyArray  # used where the block's weights are None
    constant_offset: AnyArray  # used where the block's offset is None


class _BlockResult(NamedTuple):
    """The `Evaluation` of one or more blocks, and the largest absolute value of each column in them."""

    evaluation: Evaluation
    column_max_abs: AnyArray


def _merge_results(first: _BlockResult, second: _BlockResult) -> _BlockResult:
    evaluation = jax.tree.map(np.add, first.evaluation, second.evaluation)
    return _BlockResult(evaluation, np.maximum(first.column_max_abs, second.column_max_abs))


def _sum_block(
    inputs: _PassInputs, data: ModelData, duplicate_count: AnyArray, with_hessian: bool, with_statistics: bool
) -> _BlockResult:
    """Evaluate one block, with weight zero for its first `duplicate_count` rows."""
    family, point, scales = inputs.family, inputs.point, inputs.scales
    is_duplicate = jnp.arange(len(data.y)) < duplicate_count
    weights = jnp.where(is_duplicate, 0, inputs.constant_weight if data.weights is None else data.weights)
    data = data._replace(weights=weights, offset=inputs.constant_offset if data.offset is None else data.offset)

    def compute_initial_eta_shift() -> Array:
        return loop.compute_initial_eta(family, data.y, scales.mean_response) - data.offset

    # Every pass with shift_fraction > 0 computes the Hessian, so the other passes need no shift.
    if with_hessian and family.supports_irls and point.shift_fraction is not None:
        shift = lax.cond(point.shift_fraction > 0, compute_initial_eta_shift, lambda: jnp.zeros_like(weights))
        data = data._replace(
            initial_eta_shift=shift, null_eta=scales.null_eta, restart_from_null=inputs.restart_from_null
        )
    hessian = compute_hessian(family, data, point, inputs.use_observed_hessian)
    evaluation = Evaluation(
        compute_loss_and_score(family, data, point),
        hessian.coef if with_hessian else None,
        hessian.cross if with_hessian else None,
        hessian.shape if with_statistics else None,
        compute_goodness_of_fit(family, data, point) if with_statistics else None,
        loop.has_active_bound(family, data, point, scales),
        compute_rounding_statistic(family, data, point) if with_statistics and weights.dtype == jnp.float32 else None,
    )
    compute_max_abs = data.design.compute_column_max_abs
    column_max_abs = lax.cond(inputs.needs_column_max_abs, compute_max_abs, lambda: jnp.zeros_like(compute_max_abs()))
    return _BlockResult(evaluation, column_max_abs)


_evaluate_block = CompiledFunction(_sum_block)
_compute_scales = CompiledFunction(loop.compute_scales)
_factorize_hessian = CompiledFunction(factorize_hessian)


def _estimate_scales(problem: Problem) -> ProblemScales:
    """Return the scales of `problem` from evenly spaced rows, plus those with the largest and smallest response."""
    y, weights = problem.y, problem.weights
    if is_broadcast(weights):
        extreme_rows = [y.argmax(), y.argmin()]
    else:
        extreme_rows = [np.where(weights > 0, y, -np.inf).argmax(), np.where(weights > 0, y, np.inf).argmin()]
    spaced_count = tuning.SCALE_SAMPLE_ROWS - len(extreme_rows)
    rows = np.append(extreme_rows, np.arange(spaced_count) * (len(y) - 1) // (spaced_count - 1))
    sample = ModelData(ExternalOperator(0.0), y[rows], weights[rows], problem.offset[..., rows])
    scales = _compute_scales(problem.family, sample)
    return scales._replace(total_weight=scales.total_weight * len(y) / len(rows))


class BlockEvaluator:
    """Evaluates a `problem` with a `BlockedDesign`. A pilot fit passes the `scales` of the full problem."""

    def __init__(self, problem: Problem, block_size: int, scales: ProblemScales | None = None) -> None:
        self.problem, self.block_size = problem, block_size
        self.design: BlockedDesign = problem.design
        self.scales = scales or _estimate_scales(problem)
        self.last_evaluation: Evaluation | None = None
        self._blocks = self.design.partition_rows(block_size)
        self._response_counts = None
        if (unique := find_unique_responses(problem.family, problem.y)) is not None:
            totals = np.bincount(unique.codes, problem.weights, len(unique.values))
            self._response_counts = ResponseCounts(unique.values, totals)

    @np.errstate(over="ignore", invalid="ignore")  # a trial point may overflow, and is then rejected
    def evaluate_derivatives(
        self,
        point: Parameters,
        *,
        use_observed_hessian: bool,
        with_hessian: bool,
        with_statistics: bool = False,
        restart_from_null: bool = False,
    ) -> Evaluation:
        """Return the loss and score at `point`, from one pass over the rows.

        `with_statistics` adds `shape_hessian` and `goodness_of_fit`. `with_hessian` adds those and the whole Hessian.
        The first pass also sets `scales.column_max_abs`.
        """
        problem, transform, is_first_pass = self.problem, self.design.transform, self.last_evaluation is None
        # Blocks are evaluated in the columns of the source, and only their total is transformed.
        inputs = _PassInputs(
            problem.family,
            point._replace(coef=transform @ point.coef),
            self.scales._replace(column_max_abs=_OMITTED),
            np.bool(use_observed_hessian),
            np.bool(restart_from_null),
            is_first_pass,
            problem.weights[0],
            problem.offset[..., :1],
        )
        sum_blocks = partial(self._sum_blocks, inputs, with_hessian, with_hessian or with_statistics)
        total = reduce(_merge_results, self.design.map_jobs(sum_blocks, partition_jobs(len(self._blocks))))
        if is_first_pass:
            self.scales = self.scales._replace(column_max_abs=total.column_max_abs @ abs(transform))
        evaluation = total.evaluation.transform_columns(transform)
        if with_hessian:
            evaluation = evaluation._replace(coef_hessian=self.design.transform_gram(evaluation.coef_hessian))
        self.last_evaluation = evaluation
        return evaluation

    def factorize_hessian(self, hessian: Hessian, float32: bool | None = None) -> HessianFactorization:
        """Factorize a `hessian` of this problem, using the diagonal block of its design."""
        diagonal_size = self.design.diagonal_block_size
        return _factorize_hessian(hessian, self.problem.fixed_mask, diagonal_order=diagonal_size, float32=float32)

    @np.errstate(over="ignore", invalid="ignore")  # the error state of the caller does not reach a worker thread
    def _sum_blocks(
        self, inputs: _PassInputs, with_hessian: bool, with_statistics: bool, indices: range
    ) -> _BlockResult:
        """Return the merged results of the blocks at `indices`."""
        calls = (
            (inputs, self._build_block_data(index, inputs.point.coef), self._blocks[index].duplicate_count)
            for index in indices
        )
        results = _evaluate_block.map_calls(
            calls, with_hessian=with_hessian, with_statistics=with_statistics, float32=self.problem.float32
        )
        if isinstance(self.design.source, SparseSource):
            rows = (self._blocks[index].rows for index in indices)
            results = map(self._apply_sparse_block, rows, results, strict=True)
        return reduce(_merge_results, results)

    def _build_block_data(self, index: int, coef: np.ndarray) -> ModelData:
        """Return the data of block `index`. The response counts cover all the rows, so only block 0 includes them."""
        problem, rows, counts = self.problem, self._blocks[index].rows, self._response_counts
        weights, offset = (
            None if is_broadcast(values) else values[..., rows] for values in (problem.weights, problem.offset)
        )
        counts = counts and ResponseCounts(counts.values, counts.weights * (index == 0))
        return ModelData(self.design.build_operator(rows, coef), problem.y[rows], weights, offset, counts)

    def _apply_sparse_block(self, rows: RowSelection, result: _BlockResult) -> _BlockResult:
        """Multiply the row terms in `result` by the sparse block at `rows`, which compiled code never receives."""
        block, (evaluation, column_max_abs) = self.design.source.read_rows(self.design.to_source_rows(rows)), result
        if evaluation.coef_hessian is not None:
            evaluation = evaluation._replace(coef_hessian=self.design.complete_gram(rows, evaluation.coef_hessian))
        if self.last_evaluation is None:
            column_max_abs = to_dense(abs(block).max(axis=0)).ravel()
        return _BlockResult(evaluation.transform_columns(block), column_max_abs)
