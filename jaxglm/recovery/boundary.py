"""Maxima on the boundary of the valid means, by interior-point continuation and an active set."""

import numpy as np
lazy from scipy.optimize import linprog

from jaxglm.errors import Status
from jaxglm.execution.dispatch import solve_once
from jaxglm.execution.problem import Problem, SolveOutput, with_warm_start
from jaxglm.linalg.basis import compute_qr_basis
from jaxglm.recovery.result import RecoveredOutput, mark_unconverged, solve_transformed
from jaxglm.recovery.separation import split_null_space
from jaxglm.rowwise.evaluation import compute_initial_rows, differentiate_rows
from jaxglm.solver.loop import get_eta_bounds

_MAX_ACTIVE_SET_SOLVES = 6
_SHRINKAGE_PATH = (1.0, 0.5, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)


def create_empty_output(problem: Problem) -> SolveOutput:
    """Return the output for a `problem` with no row of positive weight: its start, with zero loss and covariance."""
    zero = np.zeros(())
    shape = None if problem.start.shape is None else zero + np.nan
    covariance = np.zeros((len(problem.fixed_mask),) * 2)
    status, n_iter = np.int32(Status.OK), np.int32(0)
    shape_sensitivity = None if shape is None or problem.family.has_expected_information else covariance[0]
    return SolveOutput(
        problem.start.coef, shape, status, n_iter, zero + 1, zero, zero, zero, covariance, shape, shape_sensitivity
    )


def compute_start_eta(problem: Problem) -> np.ndarray:
    """Return the linear predictor at `problem.start.coef`."""
    return problem.get_design_matrix() @ problem.start.coef + problem.offset


def solve_reweighted(problem: Problem) -> RecoveredOutput:
    """Solve in coordinates that are orthonormal under the working weights, which span many orders of magnitude."""
    family = problem.family.with_shape(problem.start.shape)
    information = differentiate_rows(family, problem.y, compute_start_eta(problem)).expected
    working_weights = problem.weights * np.nan_to_num(information)
    relative_weights = np.maximum(working_weights / working_weights.max(), 0)
    basis = compute_qr_basis(problem.get_design_matrix()[:, ~problem.fixed_mask], relative_weights)
    if basis.aliased.any():
        result = RecoveredOutput(solve_once(problem))
    else:
        result = solve_transformed(problem, basis.transform)
    # The design has full rank here, so a direction without information is divergent.
    return result if result.output.status == Status.OK else RecoveredOutput(mark_unconverged(result.output))


def solve_by_continuation(problem: Problem, failed: SolveOutput) -> RecoveredOutput:
    """Solve `problem`, whose direct solve gave `failed`, with y shrunk towards its average by decreasing fractions.

    A shrunken response is interior to the support, so its likelihood acts as a barrier function. This interior-point
    method finds maxima on the boundary, and interior maxima that Newton's method misses from a cold start.
    """
    average = np.average(np.clip(problem.y, *problem.family.mean_range), weights=problem.weights)
    if average in problem.family.mean_range:  # every remaining response equals the same endpoint
        average = 0.5
    problem, n_iter = _with_constant_start(problem, average), failed.n_iter
    if not np.isfinite(failed.loss) and problem.start.shift_fraction and problem.is_dense:
        problem = _with_feasible_start(problem, average)
    etas: list[np.ndarray] = []
    for shrinkage in _SHRINKAGE_PATH:
        output = solve_once(problem._replace(y=problem.y + shrinkage * (average - problem.y)))
        if output.status not in (Status.OK, Status.RANK_DEFICIENT):
            return RecoveredOutput(mark_unconverged(failed))
        problem, n_iter = with_warm_start(problem, output), n_iter + output.n_iter
        etas = [*etas[-3:], compute_start_eta(problem)]

    eta_bounds = np.full(len(problem.y), np.nan)
    for endpoint, eta in get_eta_bounds(problem.family).items():
        eta_bounds[(problem.y == endpoint) & (problem.weights > 0)] = eta
    # The slack of an active constraint decreases with the shrinkage, while the others converge. A slack that is
    # already negligible may not decrease in the last step, so it is also compared with an earlier one.
    slacks = np.abs(np.array(etas) - eta_bounds)
    active_set = slacks[-1] < np.maximum(0.6 * slacks[-2], 3e-3 * slacks[-4])
    if not active_set.any():
        output = solve_once(problem)
        output = output._replace(n_iter=n_iter + output.n_iter)
        return RecoveredOutput(output) if output.is_regular else solve_reweighted(with_warm_start(problem, output))
    for _ in range(min(active_set.sum(), _MAX_ACTIVE_SET_SOLVES)):
        output = _solve_on_boundary(problem, active_set, (eta_bounds - etas[-1])[active_set])
        if output.status == Status.OK:
            output = output._replace(status=np.int32(Status.BOUNDARY), n_iter=n_iter + output.n_iter)
            return RecoveredOutput(output, active_set=active_set)
        # A nearly active constraint can be misclassified as active and make other rows infeasible. Remove the row
        # with the largest slack from `active_set` and solve again.
        active_set[np.where(active_set, slacks[-1], -1).argmax()] = False
    return RecoveredOutput(mark_unconverged(output))


def _with_constant_start(problem: Problem, average: float) -> Problem:
    """If the offsets differ, start from a constant `X @ coef` that keeps eta in range for the most extreme offset."""
    offsets = problem.offset[..., problem.weights > 0]
    has_lower_bound, has_upper_bound = np.isfinite(problem.family.eta_range)
    if not np.ptp(offsets) or not (has_lower_bound or has_upper_bound):
        return problem
    offset = np.mean([offsets.min()] * int(has_lower_bound) + [offsets.max()] * int(has_upper_bound))
    y = np.mean(problem.family.mean_range) if has_lower_bound and has_upper_bound else average
    output = solve_once(problem._replace(y=np.full_like(problem.y, y), offset=np.full_like(problem.offset, offset)))
    return with_warm_start(problem, output) if output.is_regular else problem


def _with_feasible_start(problem: Problem, average: float) -> Problem:
    """Start from the point that maximises the smallest slack of the bounds on eta, if the linear program succeeds."""
    bounds, is_free, has_weight = np.array(problem.family.eta_range), ~problem.fixed_mask, problem.weights > 0
    if not np.isfinite(bounds).any():
        return problem
    rows, eta = problem.get_design_matrix()[has_weight][:, is_free], compute_start_eta(problem)[has_weight]
    signs = np.array([-1.0, 1.0])[np.isfinite(bounds)]
    # Variables: the step in the free coordinates, then the margin, in units of the eta of the average response.
    eta_scale = np.abs(compute_initial_rows(problem.family, np.array([average]), np.ones(1))[0, 0] - bounds).min()
    constraints = np.vstack([np.column_stack([sign * rows, np.ones(len(rows))]) for sign in signs])
    slack = np.concatenate([sign * (bounds[int(sign > 0)] - eta) / eta_scale for sign in signs])
    free_count = is_free.sum()
    result = linprog(-np.eye(free_count + 1)[-1], constraints, slack, bounds=[(None, None)] * free_count + [(0, 1)])
    if not result.success:
        return problem
    coef = problem.start.coef.copy()
    coef[is_free] += eta_scale * result.x[:-1]
    return problem._replace(start=problem.start._replace(coef=coef, shift_fraction=np.zeros(())))


def _solve_on_boundary(problem: Problem, active_set: np.ndarray, eta_steps: np.ndarray) -> SolveOutput:
    """Move the rows of `active_set` by `eta_steps` onto their bounds, and solve in the null space of those rows."""
    rows = problem.get_design_matrix()[active_set][:, ~problem.fixed_mask]
    coef = problem.start.coef.copy()
    coef[~problem.fixed_mask] += np.linalg.lstsq(rows, eta_steps, rcond=1e-7)[0]
    directions, nullity = split_null_space(rows.T @ rows)
    weights = np.where(active_set, 0, problem.weights)
    problem = problem._replace(start=problem.start._replace(coef=coef), weights=weights)
    if not problem.weights.any():
        return create_empty_output(problem)
    return solve_transformed(problem, directions, len(directions) - nullity).output
