"""The streaming executor: the solver's loop, run on the host over blocks of rows.

A pilot fit to a sample of the rows gives the start and the initial Hessian, so most passes compute only the score.
BFGS updates correct that Hessian, and it is recomputed when the steps stop contracting. It affects only the speed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxglm import tuning
from jaxglm.arrays import is_broadcast
from jaxglm.errors import Status
from jaxglm.execution.block_evaluator import BlockEvaluator
from jaxglm.execution.blocked_design import select_stratified_rows
from jaxglm.execution.final_evaluation import MAX_RELATIVE_SE_CHANGE, estimate_relative_se_change, evaluate_maximum
from jaxglm.execution.plan import ExecutionPlan
from jaxglm.execution.problem import Problem, SolveOutput
from jaxglm.families import Family
from jaxglm.linalg.operators import TransformedOperator
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.solver import loop, shape_search
from jaxglm.solver.likelihood import LossAndScore, ModelData, Parameters
from jaxglm.solver.loop import ProblemScales, SolverOptions
from jaxglm.solver.newton import HessianFactorization, NewtonDirection
from jaxglm.solver.quasi_newton import BFGSHessian, compute_lbfgs_direction
from jaxglm.solver.shape_search import SolverResult, SolverState

type ToleranceFunction = Callable[[np.ndarray], float]  # from the latest step to the tolerance on the remaining error

_SHAPE_TOLERANCE = 3e-9
_LBFGS_TOLERANCE_PER_COLUMN = 1e-10
_MAX_LBFGS_ITER = 5000

_compute_lbfgs_direction = CompiledFunction(compute_lbfgs_direction)
_regress_initial_eta = CompiledFunction(loop.regress_initial_eta)


class _Start(NamedTuple):
    """The initial point of the loop. A pilot fit also estimates the Hessian and the loss of all the rows there."""

    point: Parameters
    factorization: HessianFactorization | None = None
    expected_loss: float = np.inf
    pilot_row_count: int = 0


class _LoopInputs(NamedTuple):
    """The arguments of `loop.create_settings`."""

    family: Family
    scales: ProblemScales
    fixed_mask: Array
    options: SolverOptions


def solve_streamed(problem: Problem, plan: ExecutionPlan, *, needs_covariance: bool = True) -> SolveOutput:
    """Solve `problem` in blocks of `plan.block_size` rows. Only `needs_covariance` forms the last Hessian."""
    problem = problem._replace(design=problem.blocked_design, transform=None, unique_responses=None)
    evaluator = BlockEvaluator(problem, plan.block_size)
    pilot = _fit_pilot(evaluator) if problem.start.shift_fraction and not problem.lbfgs else None
    if pilot is not None and pilot.pilot_row_count < tuning.MIN_PILOT_HESSIAN_ROWS_PER_COLUMN * len(problem.fixed_mask):
        pilot = pilot._replace(factorization=None)
    result = _solve_from_pilot(evaluator, pilot, partial(_compute_tolerance, evaluator))
    return evaluate_maximum(evaluator, result, needs_covariance)


def select_pilot_rows(row_count: int, column_count: int, block_size: int) -> np.ndarray | None:
    """Return the row indices of the pilot sample, or None if a pilot fit would not repay its cost."""
    if row_count < tuning.PILOT_DIVISOR * max(tuning.MIN_PILOT_ROWS_PER_COLUMN * column_count, tuning.MIN_PILOT_ROWS):
        return None
    # A partial block costs as much as a full one.
    sample_size = max(round(row_count / tuning.PILOT_DIVISOR / block_size), 1) * block_size
    return (
        select_stratified_rows(row_count, sample_size) if sample_size <= tuning.MAX_PILOT_FRACTION * row_count else None
    )


def _fit_pilot(evaluator: BlockEvaluator) -> _Start | None:
    """Return a start from a fit to a sample, itself started from a smaller sample. Return None if that fit fails."""
    problem, row_count, column_count = evaluator.problem, len(evaluator.problem.y), len(evaluator.problem.fixed_mask)
    if (rows := select_pilot_rows(row_count, column_count, evaluator.block_size)) is None:
        return None
    y, weights, offset = (
        values[..., : len(rows)] if is_broadcast(values) else values[..., rows]
        for values in (problem.y, problem.weights, problem.offset)
    )
    if not weights.any():
        return None
    options = problem.options._replace(max_iter=tuning.MAX_PILOT_ITER, allow_shape_search=True, detect_separation=True)
    sample = problem._replace(design=evaluator.design.take(rows), y=y, weights=weights, offset=offset, options=options)
    sample_evaluator = BlockEvaluator(sample, evaluator.block_size, evaluator.scales)
    tolerance = tuning.PILOT_TOLERANCE_PER_COLUMN * column_count
    result = _solve_from_pilot(sample_evaluator, _fit_pilot(sample_evaluator), lambda _: tolerance)
    # Least squares converges in one step from any start, even if the sample lacks a level.
    if result.status != Status.OK and not (problem.family.is_quadratic and result.status == Status.RANK_DEFICIENT):
        return None
    evaluation = sample_evaluator.evaluate_derivatives(result.point, use_observed_hessian=True, with_hessian=True)
    loss, score = evaluation.loss_and_score.loss, evaluation.loss_and_score.score
    scale = row_count / len(rows)
    hessian = jax.tree.map(lambda block: block * scale, evaluation.hessian)
    factorization = evaluator.factorize_hessian(hessian, problem.float32)
    coef = result.point.coef + factorization.coef.solve(score) * scale
    return _Start(result.point._replace(coef=coef), factorization, float(loss) * scale, len(rows))


def _solve_from_pilot(
    evaluator: BlockEvaluator, pilot: _Start | None, compute_tolerance: ToleranceFunction
) -> SolverResult:
    """Run the loop from `pilot`, and from the problem's start if there is no pilot fit or that run fails."""
    problem = evaluator.problem
    if pilot is not None:
        result = _run_loop(evaluator, pilot, compute_tolerance, tuning.MAX_ITER_AFTER_PILOT)
        # An outlier outside the sample can make the pilot estimate infeasible, or worse than a cold start.
        if result.status not in (Status.STALLED, Status.NOT_CONVERGED):
            return result
    max_iter = _MAX_LBFGS_ITER if problem.lbfgs else problem.options.max_iter
    return _run_loop(evaluator, _Start(_select_start(problem)), compute_tolerance, max_iter)


def _select_start(problem: Problem) -> Parameters:
    """Return the problem's start or, for a cold start of a `Density`, its initial values from a sample of the rows."""
    if problem.family.supports_irls or not problem.start.shift_fraction:
        return problem.start
    design, rows = problem.design, select_stratified_rows(len(problem.y), tuning.MIN_PILOT_ROWS)
    operator = TransformedOperator(design.build_operator(rows, problem.start.coef), design.transform)
    data = ModelData(operator, problem.y[rows], problem.weights[rows], problem.offset[..., rows])
    coef = _regress_initial_eta(problem.family, data, problem.start, problem.fixed_mask)
    return Parameters(coef, problem.start.shape, np.zeros(()))


def _compute_tolerance(evaluator: BlockEvaluator, step: np.ndarray) -> float:
    """Return the tolerance on the step norm at which the standard errors are accurate, given the latest `step`."""
    problem, scales = evaluator.problem, evaluator.scales
    if problem.lbfgs:
        return _LBFGS_TOLERANCE_PER_COLUMN * len(step)
    if loop.get_eta_bounds(problem.family):  # near a bound, the working weights are sensitive to any step
        return 0.0
    if problem.family.estimates_shape:  # the shape's term in the step norm is exact, and the deviance depends on it
        return _SHAPE_TOLERANCE
    # The step norm is an upper bound on the change in eta, and a loose one if there are many columns.
    step_norm = np.abs(step) @ scales.column_max_abs / scales.eta_unit
    return MAX_RELATIVE_SE_CHANGE / 4 * np.fmax(step_norm / estimate_relative_se_change(step, scales), 1)


@np.errstate(all="ignore")  # a trial point may overflow, and is then rejected
def _run_loop(
    evaluator: BlockEvaluator, start: _Start, compute_tolerance: ToleranceFunction, max_iter: ArrayLike
) -> SolverResult:
    """Iterate from `start` until the solver stops, with one pass over the rows for each trial point."""
    problem = evaluator.problem
    family, fixed_mask, float32 = problem.family, problem.fixed_mask, problem.float32
    inputs = _LoopInputs(family, evaluator.scales, fixed_mask, problem.options._replace(max_iter=max_iter))
    hessian, lbfgs_state = None if start.factorization is None else BFGSHessian(start.factorization), None
    state = _init_state(inputs, start.point, np.float64(start.expected_loss), float32=float32)
    while state.is_running:
        run, trial = state.run, state.run.trial
        if problem.lbfgs and not trial.shift_fraction:
            is_hessian_current = False
            evaluation = evaluator.evaluate_derivatives(
                trial, use_observed_hessian=True, with_hessian=False, with_statistics=trial.shape is not None
            )
            lbfgs_state, direction = _compute_lbfgs_direction(
                lbfgs_state, trial, evaluation.loss_and_score, evaluation.shape_hessian, fixed_mask, float32=float32
            )
            # The stopping rule must not assume the convergence rate of Newton's method.
            state = state._replace(run=run._replace(uses_observed_information=np.False_))
        else:
            # The Hessian at the initial eta is inaccurate, so it is reused only if another would be expensive.
            is_hessian_current = bool(
                hessian is None
                or run.is_hessian_stale
                or trial.shift_fraction
                or (run.point.shift_fraction and len(fixed_mask) < tuning.MIN_WIDE_COLUMNS)
                or family.is_quadratic
            )
            evaluation = evaluator.evaluate_derivatives(
                trial,
                use_observed_hessian=run.uses_observed_information,
                with_hessian=is_hessian_current,
                restart_from_null=run.restart_from_null,
            )
            if is_hessian_current or hessian is None:
                hessian = BFGSHessian(evaluator.factorize_hessian(evaluation.hessian, float32))
            direction = hessian.update(trial, evaluation.loss_and_score)
        inputs = inputs._replace(scales=evaluator.scales)  # the first pass sets column_max_abs
        tolerance = np.float64(compute_tolerance(direction.coef))
        state = _update_state(
            inputs, tolerance, state, evaluation.loss_and_score, direction, is_hessian_current, float32=float32
        )
    return state.best


@CompiledFunction
def _init_state(inputs: _LoopInputs, start: Parameters, expected_loss: Array) -> SolverState:
    """Return the state at `start`, which rejects that point if its loss is far above `expected_loss`."""
    settings, _ = loop.create_settings(*inputs)
    state = loop.init_solver_state(inputs.family, start, inputs.scales)
    return state._replace(run=state.run._replace(loss=expected_loss + settings.max_initial_increase))


@CompiledFunction
def _update_state(
    inputs: _LoopInputs,
    tolerance: Array,
    state: SolverState,
    loss_and_score: LossAndScore,
    direction: NewtonDirection,
    is_hessian_current: Array,
) -> SolverState:
    """Return the state after one iteration, given `loss_and_score` and `direction` at the trial point."""
    settings, grid = loop.create_settings(*inputs)
    is_wide = len(settings.fixed_mask) >= tuning.MIN_WIDE_COLUMNS
    settings = settings._replace(
        tolerance=jnp.maximum(tolerance, settings.tolerance),
        max_reuse_contraction=tuning.MAX_WIDE_REUSE_CONTRACTION if is_wide else tuning.MAX_REUSE_CONTRACTION,
        is_quadratic=inputs.family.is_quadratic,
    )
    return shape_search.update_state(state, loss_and_score, direction, is_hessian_current, settings, grid)
