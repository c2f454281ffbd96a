"""The fallback for an inverse link with a pole, such as 1 / eta with a Gaussian response.

Each assignment of the rows to the two sides of the pole has a local maximum, and a long Newton step can reach any.
"""

import numpy as np

from jaxglm.execution.dispatch import solve_once
from jaxglm.execution.problem import Problem, SolveOutput, with_warm_start
from jaxglm.families import Gamma
from jaxglm.solver.loop import SolverOptions

_MIN_RESPONSE_FRACTION = 1e-2  # of the average response; replaces the responses that are smaller or of opposite sign


def has_pole_crossing(problem: Problem, coef: np.ndarray) -> bool:
    """Return whether `coef` gives linear predictors on both sides of a pole of the inverse link."""
    if not problem.family.has_pole:
        return False
    eta = (problem.get_design_matrix() @ coef + problem.offset)[problem.weights > 0]
    return bool((eta < 0).any() and (eta > 0).any())


def solve_with_pole_restart(problem: Problem) -> SolveOutput:
    """Solve `problem`. If the result crosses a pole, restart from means of one sign, and return the better fit."""
    initial = solve_once(problem)
    if not has_pole_crossing(problem, initial.coef):
        return initial
    average = np.average(problem.y, weights=problem.weights)
    sign = np.sign(average)
    # The gamma family allows only positive means, and under this link its likelihood is concave.
    gamma_problem = problem._replace(
        family=Gamma(link=problem.family.link),
        y=np.maximum(sign * problem.y, _MIN_RESPONSE_FRACTION * abs(average)),
        offset=sign * problem.offset,
        start=problem.start._replace(coef=sign * problem.start.coef),
        options=SolverOptions(),
    )
    one_sided = solve_once(gamma_problem.with_cold_start())
    restarted = solve_once(with_warm_start(problem, one_sided._replace(coef=sign * one_sided.coef)))
    return restarted if restarted.is_regular and not initial.loss <= restarted.loss else initial
