"""The recovery policy, which single fits and the models of a batch share.

A run is final if it ends at a regular maximum and `needs_other_starts` is false. Otherwise any separation is removed,
and `recover_fit` passes reformulated problems to the same solver.
"""

from jaxglm.errors import Status
from jaxglm.execution.dispatch import execute_plan
from jaxglm.execution.plan import select_plan
from jaxglm.execution.problem import Problem, SolveOutput, with_warm_start
from jaxglm.recovery.boundary import (
    compute_start_eta,
    create_empty_output,
    solve_by_continuation,
    solve_reweighted,
)
from jaxglm.recovery.multistart import needs_multistart, run_multistart
from jaxglm.recovery.poles import has_pole_crossing, solve_with_pole_restart
from jaxglm.recovery.result import RecoveredOutput
from jaxglm.recovery.separation import (
    compute_recession_signs,
    find_separation,
    has_exact_separation_test,
    remove_separation,
    with_separation_status,
)
from jaxglm.solver.loop import SolverOptions, get_eta_bounds
from jaxglm.solver.newton import MAX_ITER

_MIN_SEPARATED_ETA = 2.0  # after a solve, a row with a smaller eta times its recession sign is not separated


def maximize_likelihood(problem: Problem) -> RecoveredOutput:
    """Fit `problem`, with recovery if its first run is not final."""
    plan = select_plan(problem)
    output = execute_plan(problem, plan)
    if output.is_regular and not needs_other_starts(problem, output):
        return RecoveredOutput(output, plan=plan)
    separation = None
    if has_exact_separation_test(problem.family):
        signs = compute_recession_signs(problem.family, problem.y)
        if not problem.is_dense and output.status in (Status.SEPARATION, Status.RANK_DEFICIENT, Status.OK):
            # Fewer candidate rows make the test cheaper on a large design. It remains exact.
            eta = compute_start_eta(with_warm_start(problem, output))
            signs[signs * eta < _MIN_SEPARATED_ETA] = 0
        separation = find_separation(problem.get_design_matrix()[:, ~problem.fixed_mask], signs, problem.weights > 0)
    if separation is not None:
        weights, fixed_mask = remove_separation(problem.weights, problem.fixed_mask, separation)
        problem = problem._replace(weights=weights, fixed_mask=fixed_mask)
    recovered, plan = recover_fit(problem), select_plan(problem._replace(float32=None, lbfgs=None))
    output = with_separation_status(recovered.output, separation)
    return recovered._replace(output=output, separation=separation or recovered.separation, plan=plan)


def needs_other_starts(problem: Problem, output: SolveOutput) -> bool:
    """Return whether `output`, a regular maximum reached from a cold start, may be only a local maximum."""
    return has_pole_crossing(problem, output.coef) or needs_multistart(problem, output)


def get_retry_options(problem: Problem) -> SolverOptions:
    """Return the options for a problem from which any exact separation has been removed."""
    detect_separation = not has_exact_separation_test(problem.family)
    return problem.options._replace(max_iter=MAX_ITER, allow_shape_search=True, detect_separation=detect_separation)


def recover_fit(problem: Problem) -> RecoveredOutput:
    """Fit `problem`, from which any separation has been removed, in float64 from a cold start, with all fallbacks."""
    problem = (
        problem.with_transform()
        ._replace(options=get_retry_options(problem), float32=None, lbfgs=None)
        .with_cold_start()
    )
    if not problem.weights.any():
        return RecoveredOutput(create_empty_output(problem))
    output = solve_with_pole_restart(problem)
    if not has_exact_separation_test(problem.family):
        return run_multistart(problem, output)
    if output.status not in (Status.OK, Status.RANK_DEFICIENT) or (
        get_eta_bounds(problem.family) and not output.is_regular
    ):
        return solve_by_continuation(problem, output)
    return RecoveredOutput(output) if output.is_regular else solve_reweighted(with_warm_start(problem, output))
