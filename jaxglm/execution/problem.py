"""The inputs and outputs of one solve, and the function that the in-memory and batch executors compile."""

from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm import tuning
from jaxglm.arrays import AnyArray
from jaxglm.errors import Status
from jaxglm.execution.blocked_design import BlockedDesign
from jaxglm.execution.sources import DenseSource
from jaxglm.families import Family
from jaxglm.linalg.operators import BorderedOperator, ColumnMajorOperator, MultiPredictorOperator, TransformedOperator
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.padding import pad_zeros
from jaxglm.solver.cox_reid import solve_cox_reid
from jaxglm.solver.goodness_of_fit import compute_goodness_of_fit
from jaxglm.solver.likelihood import (
    Hessian,
    LossAndScore,
    ModelData,
    Parameters,
    ResponseCounts,
    compute_hessian,
    compute_loss_and_score,
)
from jaxglm.solver.loop import ProblemScales, SolverOptions, compute_scales, create_cold_start, run_solver
from jaxglm.solver.newton import HessianFactorization, factorize_hessian
from jaxglm.solver.rounding import compute_rounding_statistic, is_rounding_negligible

_MIN_WELL_CONDITIONED_PIVOT = 1e-6  # below this relative pivot, the Gram matrix has lost too much precision


class UniqueResponses(NamedTuple):
    """The response, as `values[codes]`."""

    values: AnyArray
    codes: AnyArray = None  # None if `values` is 0, 1, 2, ..., so that each response is its code


class ParentFit(NamedTuple):
    """The fit that a batch resamples: its scales, and its derivatives at its maximum."""

    scales: ProblemScales
    loss_and_score: LossAndScore
    hessian: Hessian
    reuse_hessian: bool | None = None  # True if each resample is close enough to the parent to reuse its first Hessian


class LeftOut(NamedTuple):
    """The index of a row, and the weight that a leave-one-out fold subtracts from it."""

    row: AnyArray
    weight: AnyArray


class Problem(NamedTuple):
    """The inputs of one solve. A dense problem is padded with rows of weight zero and with fixed columns of zeros."""

    family: Family
    design: Any  # a `DesignOperator`, or on the host a `BlockedDesign`, which is not padded
    y: AnyArray
    weights: AnyArray
    offset: AnyArray
    start: Parameters
    fixed_mask: AnyArray  # the coefficients that keep their values in `start`
    options: SolverOptions = SolverOptions()
    transform: AnyArray | None = None  # a change of basis, applied on the right of `design`
    unique_responses: UniqueResponses | None = None
    parent: ParentFit | None = None
    left_out: LeftOut | None = None
    border_column: AnyArray | None = None  # replaces the last column of `design`
    # Flags are True or None, which JAX treats as different pytree structures, so each case is compiled separately.
    float32: bool | None = None
    cox_reid: bool | None = None
    lbfgs: bool | None = None

    @property
    def is_dense(self) -> bool:
        """Whether the design is formed and padded, rather than read in blocks."""
        return isinstance(self.design, ColumnMajorOperator | MultiPredictorOperator)

    @property
    def blocked_design(self) -> BlockedDesign:
        """The design, as the streaming executor reads it."""
        if not self.is_dense:
            return self.design
        source = DenseSource(self.design.columns.T, getattr(self.design, "predictor_splits", ()))
        return BlockedDesign(source, np.eye(source.shape[1]) if self.transform is None else self.transform)

    def get_design_matrix(self) -> Any:
        """Return the (n, p) design in the solver's coordinates: an array if `is_dense`, or else a `BlockedDesign`."""
        if not self.is_dense:
            return self.design
        matrix = np.asarray(self.design.columns).T
        if self.border_column is not None:
            matrix = np.column_stack([matrix[:, :-1], self.border_column])
        return matrix if self.transform is None else matrix @ self.transform

    def with_transform(self, transform: np.ndarray | None = None) -> Problem:
        """Return this problem without the fields of a batch, and with its design multiplied by any `transform`."""
        single = self._replace(unique_responses=None, parent=None, left_out=None, border_column=None)
        if isinstance(self.design, MultiPredictorOperator):  # a transform may mix the predictors, so it stays separate
            current = np.eye(len(self.fixed_mask)) if self.transform is None else self.transform
            return single._replace(
                design=replace(self.design, products=None),
                transform=self.transform if transform is None else current @ transform,
            )
        matrix = self.get_design_matrix()
        if isinstance(matrix, np.ndarray):
            design = ColumnMajorOperator(matrix.T if transform is None else transform.T @ matrix.T)
        else:
            design = matrix if transform is None else matrix.with_transform(transform)
        return single._replace(design=design, transform=None)

    def with_cold_start(self) -> Problem:
        """Return this problem with a cold start. Fixed coefficients and a fixed shape keep their values."""
        start = create_cold_start(self.family, len(self.fixed_mask), float)
        shape = self.start.shape if self.options.is_shape_fixed else start.shape
        return self._replace(
            start=Parameters(np.where(self.fixed_mask, self.start.coef, 0), shape, start.shift_fraction)
        )


class Detail(IntEnum):
    """The statistics to compute at the maximum. Each member includes those before it."""

    POINT = 0
    PEARSON = 1
    DEVIANCE = 2
    COVARIANCE = 3


class SolveOutput(NamedTuple):
    """A fit in the solver's coordinates. In a batch, each field has the models on its first axis."""

    coef: AnyArray
    shape: AnyArray
    status: AnyArray
    n_iter: AnyArray
    min_relative_pivot: AnyArray
    loss: AnyArray
    deviance: AnyArray = None
    pearson: AnyArray = None
    covariance: AnyArray = None  # the inverse of the expected information, at dispersion 1
    shape_information: AnyArray = None  # observed: at fixed means for a GLM, and otherwise of the profile likelihood
    shape_sensitivity: AnyArray = None  # -d coef / d shape, if the covariance is joint

    @property
    def is_well_conditioned(self) -> AnyArray:
        """Whether the Hessian was factorized with enough precision."""
        return self.min_relative_pivot > _MIN_WELL_CONDITIONED_PIVOT

    @property
    def is_regular(self) -> AnyArray:
        """Whether the solve converged and is well conditioned."""
        return (self.status == Status.OK) & self.is_well_conditioned


def build_problem(
    family: Family,
    columns: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    offset: np.ndarray,
    shape: tuple[int, int],
    predictor_splits: tuple[int, ...] = (),
) -> Problem:
    """Return a problem with a cold start, padded to `shape`, (rows, columns). `columns` is the transposed design."""
    row_count, column_count = shape
    padded = pad_zeros(columns, column_count, row_count)
    return Problem(
        family.get_compiled_equivalent(),
        MultiPredictorOperator(padded, predictor_splits) if predictor_splits else ColumnMajorOperator(padded),
        pad_zeros(y, row_count),
        pad_zeros(weights, row_count),
        pad_zeros(offset, row_count),
        start=create_cold_start(family, column_count, float),
        fixed_mask=np.arange(column_count) >= len(columns),
    )


def find_unique_responses(family: Family, y: np.ndarray) -> UniqueResponses | None:
    """Return the unique values of `y`, if `family` has shape terms that are cheaper to evaluate once for each."""
    if not family.estimates_shape:
        return None
    codes: np.ndarray
    max_direct_value = min(len(y) // tuning.MIN_ROWS_PER_DIRECT_RESPONSE, tuning.MAX_DIRECT_RESPONSE_VALUE)
    if (max_response := y.max()) < max_direct_value and np.array_equal(codes := y.astype(np.int32), y):
        values = np.arange(max_response + 1)  # avoids a sort
    elif len(y) <= tuning.MAX_SORTED_RESPONSE_ROWS:
        values, codes = np.unique(y, return_inverse=True)
    else:
        return None
    slot_count = max(tuning.MIN_UNIQUE_RESPONSE_SLOTS, 1 << (len(values) - 1).bit_length())
    if slot_count >= len(y):
        return None
    return UniqueResponses(pad_zeros(values, slot_count), codes.astype(np.int32, copy=False))


def build_model_data(problem: Problem) -> ModelData:
    """Return the rows of a traced `problem`, with its change of basis and any left-out weight applied."""
    design = (
        problem.design if problem.border_column is None else BorderedOperator(problem.design, problem.border_column)
    )
    design = design if problem.transform is None else TransformedOperator(design, problem.transform)
    weights, response_counts = problem.weights, None
    if problem.unique_responses is not None:
        values, codes = problem.unique_responses
        codes = problem.y.astype(jnp.int32) if codes is None else codes
        response_counts = ResponseCounts(values, jax.ops.segment_sum(weights, codes, len(values)))
    if problem.left_out is not None:
        row, weight = problem.left_out
        weights = jnp.where(jnp.arange(len(weights)) == row, weights - weight, weights)
        if response_counts is not None:
            response_counts = response_counts._replace(weights=response_counts.weights.at[codes[row]].add(-weight))
    return ModelData(design, problem.y.astype(weights.dtype), weights, problem.offset, response_counts)


def _compute_derivatives(family: Family, data: ModelData, point: Parameters) -> tuple[LossAndScore, Hessian]:
    return compute_loss_and_score(family, data, point), compute_hessian(family, data, point, observed=True)


@CompiledFunction
def compute_parent_fit(problem: Problem) -> ParentFit:
    """Return the scales and the derivatives at `problem.start`, which all resamples of `problem` share."""
    data = build_model_data(problem)
    return ParentFit(compute_scales(problem.family, data), *_compute_derivatives(problem.family, data, problem.start))


def _compute_initial_derivatives(problem: Problem, data: ModelData) -> tuple[LossAndScore, Hessian] | None:
    """Return a resample's derivatives at its parent's maximum, where the batch shares the terms of every row."""
    if problem.parent is None:
        return None
    if problem.left_out is None:
        return _compute_derivatives(problem.family, data._replace(is_shared_except_weights=True), problem.start)
    row, weight = problem.left_out
    columns = problem.design.columns[:, row, None]
    design = (
        MultiPredictorOperator(columns, problem.design.predictor_splits)
        if isinstance(problem.design, MultiPredictorOperator)
        else ColumnMajorOperator(columns)
    )
    row_data = ModelData(design, problem.y[row, None], weight[None], problem.offset[..., row, None])
    row_derivatives = _compute_derivatives(problem.family, row_data, problem.start)
    return jax.tree.map(jnp.subtract, (problem.parent.loss_and_score, problem.parent.hessian), row_derivatives)


def solve_problem(problem: Problem, detail: Detail) -> SolveOutput:
    """Solve a traced `problem`, and compute the statistics that `detail` requests."""
    family, data = problem.family, build_model_data(problem)
    if problem.cox_reid is not None:
        result = solve_cox_reid(family, data, problem.start, problem.fixed_mask, problem.options)
    else:
        result = run_solver(
            family,
            data,
            problem.start,
            problem.fixed_mask,
            problem.options,
            scales=None if problem.parent is None else problem.parent.scales,
            initial_derivatives=_compute_initial_derivatives(problem, data),
            reuse_hessian=problem.parent is not None and problem.parent.reuse_hessian is not None,
        )
    point = result.point._replace(shift_fraction=None)
    output = SolveOutput(point.coef, point.shape, result.status, result.n_iter, result.min_relative_pivot, result.loss)
    if detail >= Detail.PEARSON:
        deviance, pearson = compute_goodness_of_fit(family, data, point)
        output = output._replace(pearson=pearson, deviance=deviance if detail >= Detail.DEVIANCE else None)
    if detail >= Detail.COVARIANCE:
        information = compute_hessian(family, data, point, observed=False)
        output = with_covariance(output, family, information, factorize_hessian(information, problem.fixed_mask))
        if point.coef.dtype == jnp.float32:
            rounding = compute_rounding_statistic(family, data, point)
            is_accurate = is_rounding_negligible(family, rounding, output.pearson, (data.weights > 0).sum())
            output = output._replace(status=jnp.where(is_accurate, output.status, int(Status.STALLED)))
    return output


def with_covariance(
    output: SolveOutput, family: Family, information: Hessian, factorization: HessianFactorization
) -> SolveOutput:
    """Add the covariance to `output`.

    For a GLM it is conditional on the shape, as in R. For another family it is joint, if the shape is positive.
    """
    inverse = factorization.coef.compute_inverse()
    if family.has_expected_information or factorization.shape is None:
        return output._replace(covariance=inverse, shape_information=information.shape)
    shape_sensitivity = factorization.shape_sensitivity * (output.shape > 0)
    covariance = inverse + shape_sensitivity[:, None] * shape_sensitivity / factorization.shape
    return output._replace(
        covariance=covariance, shape_information=factorization.shape, shape_sensitivity=shape_sensitivity
    )


def with_warm_start(problem: Problem, output: SolveOutput) -> Problem:
    """Return `problem`, starting from the estimates in `output`."""
    return problem._replace(start=Parameters(output.coef, output.shape, np.zeros(())))
