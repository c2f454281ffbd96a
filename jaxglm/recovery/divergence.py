"""Divergent directions of non-concave likelihoods.

The design alone does not determine when a zero part vanishes, so these directions are inferred from the fit.
"""

from dataclasses import dataclass
from typing import override

import numpy as np

from jaxglm.errors import Status
from jaxglm.execution.dispatch import solve_once
from jaxglm.execution.problem import Problem, SolveOutput, with_warm_start
from jaxglm.families.links import SATURATED_ETA
from jaxglm.recovery.result import RecoveredOutput, mark_unconverged, solve_transformed
from jaxglm.recovery.separation import Separation, split_null_space
from jaxglm.rowwise.evaluation import differentiate_rows
from jaxglm.solver.newton import MAX_SHAPE

TERMINATED_STATUSES = (Status.OK, Status.SEPARATION, Status.RANK_DEFICIENT)
MIN_RIDGE_SHAPE = 10.0  # a larger shape may be diverging
LOSS_TOLERANCE = 1e-6
_MIN_INFORMATION = 1e-5  # of a row's absolute score plus its absolute observed information
_MIN_DIVERGENT_ETA = 8.0  # a larger |eta| is diverging if it no longer affects the likelihood


@dataclass(frozen=True)
class BoundaryLimit(Separation):
    """A limit in which no row is separated, but some rows' distribution parameters reach an end of their range."""

    @override
    def combine_status(self, status: np.int32) -> np.int32:
        if status not in (Status.OK, Status.BOUNDARY):
            return status
        return np.int32(Status.BOUNDARY if self.recession_direction.any() else Status.RANK_DEFICIENT)


def build_predictor_designs(problem: Problem) -> np.ndarray:
    """Return the matrices that map all coordinates to each linear predictor: (predictors, rows, columns)."""
    Z, splits = np.asarray(problem.design.columns).T, getattr(problem.design, "predictor_splits", ())
    column_predictors = np.searchsorted(splits, np.arange(Z.shape[1]), "right")
    designs = np.array([Z * (column_predictors == index) for index in range(len(splits) + 1)])
    return designs if problem.transform is None else designs @ problem.transform


def select_min_loss(outputs: list[SolveOutput]) -> SolveOutput:
    """Return the element of `outputs` with the lowest loss, counting NaN as infinite."""
    return min(outputs, key=lambda output: np.nan_to_num(output.loss, nan=np.inf))


def follow_shape_ridge(problem: Problem, output: SolveOutput) -> SolveOutput:
    """Profile the likelihood from `output.shape` to `MAX_SHAPE`. Return the best fit, as a boundary if it is the last.

    As a truncated negative binomial's theta decreases, its untruncated mean decreases in proportion. Newton's method
    converges slowly along that curved ridge.
    """
    design = build_predictor_designs(problem)[0][problem.weights > 0] * ~problem.fixed_mask
    intercept_direction = np.linalg.lstsq(design, np.ones(len(design)))[0]
    profile_problem, path = problem._replace(options=problem.options._replace(is_shape_fixed=True)), [output]
    for shape in np.geomspace(output.shape, MAX_SHAPE, 12)[1:]:
        coef = path[-1].coef - intercept_direction * np.log(shape / path[-1].shape)
        path.append(solve_once(with_warm_start(profile_problem, output._replace(coef=coef, shape=np.asarray(shape)))))
    best, last = select_min_loss(path), path[-1]
    if last.status not in TERMINATED_STATUSES or last.loss > best.loss + LOSS_TOLERANCE:
        return best
    shape_contribution = np.outer(last.shape_sensitivity, last.shape_sensitivity) / last.shape_information
    return last._replace(
        status=np.int32(Status.BOUNDARY),
        n_iter=sum(step.n_iter for step in path),
        covariance=last.covariance - shape_contribution,  # conditional on the shape
        shape_information=np.asarray(np.nan),
        shape_sensitivity=None,
    )


def solve_boundary_limit(problem: Problem, initial: SolveOutput) -> RecoveredOutput:
    """Fix at their limit the directions in which the likelihood is flat at `initial`, and solve over the others."""
    is_free, has_weight, designs = ~problem.fixed_mask, problem.weights > 0, build_predictor_designs(problem)
    eta = designs @ initial.coef + problem.offset
    is_informative = has_weight & _is_informative(problem, initial, eta)
    is_saturated = has_weight & ~is_informative & (np.abs(eta) > _MIN_DIVERGENT_ETA)
    rows = designs[..., is_free]
    flat_basis, identified_basis = _compute_null_and_row_spaces(rows[is_informative])
    if not flat_basis.size:  # only the shape can have diverged
        status = Status.OK if initial.status == Status.OK else Status.BOUNDARY
        return RecoveredOutput(initial._replace(status=np.int32(status)))

    is_divergent = is_saturated & (np.abs(rows @ flat_basis).max(axis=-1) > 1e-7)
    flat_coef = flat_basis.T @ initial.coef[is_free]
    signed_rows = rows[is_divergent] @ flat_basis * np.sign(eta[is_divergent])[:, None]
    direction = flat_basis @ _find_recession_direction(signed_rows, flat_coef)
    limit_coef = initial.coef.copy()
    limit_coef[is_free] += SATURATED_ETA * direction - flat_basis @ flat_coef
    basis = np.hstack([identified_basis, flat_basis])
    for coef in (limit_coef, initial.coef):  # the second is the fallback if no ray reaches the limit
        start = problem.start._replace(coef=coef)
        output = solve_transformed(problem._replace(start=start), basis, flat_basis.shape[1]).output
        if output.loss <= initial.loss + LOSS_TOLERANCE:
            break
    if output.status not in TERMINATED_STATUSES:
        return RecoveredOutput(mark_unconverged(output))

    null_space = _compute_null_and_row_spaces(rows[is_informative | is_saturated])[0]
    direction = direction / (np.linalg.norm(direction) or 1)
    # If the last predictor diverges equally in every row, only its intercept is infinite, and its slopes stay at zero.
    is_uniform = (
        coef is limit_coef
        and is_divergent[-1].sum() == is_divergent.sum() == has_weight.sum()
        and np.ptp(rows[is_divergent] @ direction) < 1e-7
    )
    unidentified_basis = np.column_stack([null_space, direction]) if is_uniform else flat_basis
    limit = BoundaryLimit(np.zeros(len(problem.y), bool), null_space, unidentified_basis, direction)
    output = output._replace(status=limit.combine_status(np.int32(Status.OK)), n_iter=initial.n_iter + output.n_iter)
    return RecoveredOutput(output, limit, is_divergent.any(axis=0))


def _is_informative(problem: Problem, output: SolveOutput, eta: np.ndarray) -> np.ndarray:
    """Return where the likelihood still depends on `eta`: (predictors, rows)."""
    derivatives = differentiate_rows(
        problem.family.with_shape(output.shape), problem.y, eta if len(eta) > 1 else eta[0]
    )
    information = np.einsum("kkn->kn", derivatives.observed.reshape(len(eta), len(eta), -1))
    return np.abs(derivatives.score) + np.abs(information) > _MIN_INFORMATION


def _compute_null_and_row_spaces(rows: np.ndarray) -> list[np.ndarray]:
    """Return orthonormal bases of the null space and of the row space of `rows`."""
    eigenvectors, nullity = split_null_space(rows.T @ rows)
    return np.hsplit(eigenvectors, [nullity])


def _find_recession_direction(signed_rows: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Return a direction d, scaled so that `abs(signed_rows @ d)` is at least 1 wherever it is not negligible.

    It changes all rows equally if possible, so that a part that vanishes also vanishes for new rows. Otherwise it is a
    multiple of `fallback`.
    """
    if not len(signed_rows):
        return np.zeros_like(fallback)
    uniform = np.linalg.lstsq(signed_rows, np.ones(len(signed_rows)))[0]
    direction = uniform if (signed_rows @ uniform > 0.5).all() else fallback
    slopes = np.abs(signed_rows @ direction)
    return direction / max(slopes.min(), 1e-3 * slopes.max())
