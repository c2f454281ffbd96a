"""The last pass of a streaming fit, which computes the statistics at the maximum and verifies convergence."""

import numpy as np

from jaxglm.arrays import AnyArray
from jaxglm.errors import Status
from jaxglm.execution.block_evaluator import BlockEvaluator, Evaluation
from jaxglm.execution.problem import SolveOutput, with_covariance
from jaxglm.solver import loop
from jaxglm.solver.goodness_of_fit import GoodnessOfFit
from jaxglm.solver.loop import ProblemScales
from jaxglm.solver.rounding import is_rounding_negligible
from jaxglm.solver.shape_search import SolverResult

MAX_RELATIVE_SE_CHANGE = 2e-8


def estimate_relative_se_change(step: np.ndarray, scales: ProblemScales) -> float:
    """Return about twice the relative change in a standard error from `step`, through one rare column or all."""
    return max((np.abs(step) * scales.column_max_abs).max(initial=0), 2 * np.sqrt(step @ step)) / scales.eta_unit


def _evaluate_result(evaluator: BlockEvaluator, result: SolverResult, with_hessian: bool) -> Evaluation:
    """Evaluate `result.point` in one more pass, unless the loss is quadratic and the last pass determines it."""
    last, loss = evaluator.last_evaluation, result.loss
    # The solver's loss is a difference from the last one, which is accurate only if less than half has cancelled.
    if (
        evaluator.problem.family.is_quadratic
        and last is not None
        and last.coef_hessian is not None
        and loss > last.loss_and_score.loss / 2
    ):
        zero_score: AnyArray = np.zeros_like(last.loss_and_score.score)
        at_maximum = last.loss_and_score._replace(loss=loss, score=zero_score)
        return last._replace(loss_and_score=at_maximum, goodness_of_fit=GoodnessOfFit(2 * loss, 2 * loss))
    return evaluator.evaluate_derivatives(
        result.point, use_observed_hessian=False, with_hessian=with_hessian, with_statistics=True
    )


@np.errstate(all="ignore")
def evaluate_maximum(
    evaluator: BlockEvaluator, result: SolverResult, needs_covariance: bool, allow_repeat: bool = True
) -> SolveOutput:
    """Return the statistics at `result.point`.

    The Hessian behind the covariance also gives a last Newton step at no cost. If that step would change the
    standard errors by more than MAX_RELATIVE_SE_CHANGE, the pass is repeated once at the new point.
    """
    problem, evaluation = evaluator.problem, _evaluate_result(evaluator, result, needs_covariance)
    assert evaluation.goodness_of_fit is not None
    status = np.int32(Status.BOUNDARY) if evaluation.has_active_bound else result.status
    (coef, shape, _), (deviance, pearson) = result.point, evaluation.goodness_of_fit
    if evaluation.rounding_statistic is not None:
        row_count = np.count_nonzero(problem.weights)
        if not is_rounding_negligible(problem.family, evaluation.rounding_statistic, pearson, row_count):
            status = np.int32(Status.STALLED)
    loss, score = evaluation.loss_and_score.loss, evaluation.loss_and_score.score
    output = SolveOutput(coef, shape, status, result.n_iter, result.min_relative_pivot, loss, deviance, pearson)
    if not needs_covariance:
        return output._replace(shape_information=evaluation.shape_hessian)
    factorization = evaluator.factorize_hessian(evaluation.hessian)
    min_relative_pivot = np.minimum(factorization.coef.min_relative_pivot, result.min_relative_pivot)
    output = output._replace(min_relative_pivot=min_relative_pivot)
    if not np.isfinite(output.loss):
        output = output._replace(status=np.int32(Status.STALLED))
    elif status == Status.OK and not loop.get_eta_bounds(problem.family):  # the step could cross a bound on eta
        step: np.ndarray = factorization.coef.solve(score)
        output = output._replace(coef=coef + step)
        is_step_negligible = estimate_relative_se_change(step, evaluator.scales) < MAX_RELATIVE_SE_CHANGE
        if allow_repeat and not problem.float32 and not is_step_negligible:
            refined = result._replace(point=result.point._replace(coef=output.coef), n_iter=result.n_iter + 1)
            return evaluate_maximum(evaluator, refined, needs_covariance, allow_repeat=False)
    return with_covariance(output, problem.family, evaluation.hessian, factorization)
