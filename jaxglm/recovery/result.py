"""The outputs of single and batched fits after recovery, and solves in a transformed basis."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxglm.errors import Status
from jaxglm.execution.dispatch import solve_once
from jaxglm.execution.plan import ExecutionPlan
from jaxglm.execution.problem import Problem, SolveOutput
from jaxglm.recovery.separation import Separation


class RecoveredOutput(NamedTuple):
    """The solver output of one model after recovery."""

    output: SolveOutput
    separation: Separation | None = None
    active_set: np.ndarray | None = None  # the mask of the rows whose mean is on a bound of its range
    covariance_root: np.ndarray | None = (
        None  # R in covariance = R @ R.T; avoids cancellation if that is ill-conditioned
    )
    plan: ExecutionPlan | None = None  # of the run that gave `output`; set by `maximize_likelihood`


@dataclass(frozen=True)
class BatchOutput:
    """The solver outputs of a batch after recovery, and the separations of those models that have one."""

    output: SolveOutput
    separations: dict[int, Separation] = field(default_factory=dict)
    plan: ExecutionPlan | None = None


def solve_transformed(problem: Problem, free_basis: np.ndarray, fixed_count: int = 0) -> RecoveredOutput:
    """Solve `problem` with its free coordinates in `free_basis`, whose last `fixed_count` directions are fixed.

    The result is in the original coordinates.
    """
    free_indices = np.flatnonzero(~problem.fixed_mask)
    transform, fixed_mask = np.eye(len(problem.fixed_mask)), problem.fixed_mask.copy()
    transform[np.ix_(free_indices, free_indices)] = free_basis
    fixed_mask[free_indices[len(free_indices) - fixed_count :]] = True
    start = problem.start._replace(coef=np.linalg.solve(transform, problem.start.coef))
    output = solve_once(problem.with_transform(transform)._replace(start=start, fixed_mask=fixed_mask))
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(output.covariance))
    output = output._replace(
        coef=transform @ output.coef,
        covariance=transform @ output.covariance @ transform.T,
        shape_sensitivity=None if output.shape_sensitivity is None else transform @ output.shape_sensitivity,
    )
    return RecoveredOutput(output, covariance_root=transform @ (eigenvectors * np.sqrt(np.abs(eigenvalues))))


def mark_unconverged(output: SolveOutput) -> SolveOutput:
    """Return `output` with the status NOT_CONVERGED, unless it is STALLED."""
    return output if output.status == Status.STALLED else output._replace(status=np.int32(Status.NOT_CONVERGED))
