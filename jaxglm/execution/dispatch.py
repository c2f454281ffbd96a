"""One run of the solver on one problem, by the executor that its plan names."""

from jaxglm import tuning
from jaxglm.execution.in_memory import solve_in_memory
from jaxglm.execution.plan import ExecutionPlan, select_plan
from jaxglm.execution.problem import Problem, SolveOutput
from jaxglm.execution.streaming import solve_streamed


def execute_plan(problem: Problem, plan: ExecutionPlan) -> SolveOutput:
    """Solve `problem` as `plan` says, without any recovery."""
    if not problem.is_dense:
        problem = problem._replace(options=problem.options._replace(max_start_iter=tuning.MAX_BLOCKED_START_ITER))
    return (solve_in_memory if plan.executor == "in_memory" else solve_streamed)(problem, plan)


def solve_once(problem: Problem) -> SolveOutput:
    """Solve `problem` under its default plan, without any recovery."""
    return execute_plan(problem, select_plan(problem))
