"""Multistart optimisation of non-concave likelihoods.

The secondary predictors are those after the first: the zero part, the dispersion, or a `Density`'s other parameters.
"""

import numpy as np

from jaxglm.errors import Status
from jaxglm.execution.dispatch import solve_once
from jaxglm.execution.problem import Problem, SolveOutput, with_warm_start
from jaxglm.families import Family, ZeroInflated
from jaxglm.families.links import SATURATED_ETA
from jaxglm.linalg.basis import compute_orthonormal_basis
from jaxglm.recovery.divergence import (
    LOSS_TOLERANCE,
    MIN_RIDGE_SHAPE,
    TERMINATED_STATUSES,
    build_predictor_designs,
    follow_shape_ridge,
    select_min_loss,
    solve_boundary_limit,
)
from jaxglm.recovery.result import RecoveredOutput, mark_unconverged
from jaxglm.rowwise.evaluation import compute_log_density

_MAX_ETA_SE = 0.15  # a secondary predictor with a larger standard error triggers multistart
_MAX_SLOPE_DIRECTIONS = 8
_MAX_SEPARATING_STARTS = 3
_MAX_RANDOM_DIRECTIONS = 1024
_MAX_PROJECTION_ELEMENTS = 1 << 20  # random directions times rows
_MARGIN_LOG_ODDS = 3.0  # the absolute log odds of the rows nearest to a separating hyperplane


def may_have_several_maxima(family: Family) -> bool:
    """Return whether `family` has secondary predictors, and a likelihood that is not known to be unimodal."""
    return len(family.predictor_links) > 1 and not family.is_unimodal


def _get_secondary_columns(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the secondary predictors' columns, and those columns in the rows of positive weight."""
    indices = np.arange(problem.design.predictor_splits[0], len(problem.fixed_mask))
    if problem.transform is None:
        indices = indices[~problem.fixed_mask[indices]]
    return indices, np.asarray(problem.design.columns)[indices][:, problem.weights > 0]


def _get_transform(problem: Problem) -> np.ndarray:
    """Return the matrix that maps the solver's coordinates to coefficients of the stored columns."""
    return np.eye(len(problem.fixed_mask)) if problem.transform is None else problem.transform


def needs_multistart(problem: Problem, output: SolveOutput) -> bool:
    """Return whether the secondary predictors are so weakly identified at `output` that a higher maximum may exist."""
    if not may_have_several_maxima(problem.family):
        return False
    indices, columns = _get_secondary_columns(problem)
    transform = _get_transform(problem)[indices]
    covariance = transform @ output.covariance @ transform.T
    # The largest eigenvalue is the variance of eta in its least identified direction, in any basis.
    variances = np.linalg.eigvals(np.nan_to_num(covariance @ (columns @ columns.T) / columns.shape[1]))
    return bool(variances.real.max(initial=0) > _MAX_ETA_SE**2)


def generate_starts(problem: Problem, initial: SolveOutput) -> list[np.ndarray]:
    """Return copies of `initial.coef` whose secondary predictors are constant, sloped or nearly separating."""
    if not may_have_several_maxima(problem.family):
        return []
    indices, columns = _get_secondary_columns(problem)
    # With a basis computed from the model's rows, a model in a batch gets the same starts as its single fit.
    whitening = compute_orthonormal_basis(columns.T).transform
    columns, weights = whitening.T @ columns, problem.weights[problem.weights > 0]
    intercept = columns @ weights / weights.sum()  # the coordinates of the constant 1
    slopes = np.eye(len(intercept))[np.abs(intercept) < 0.9][:_MAX_SLOPE_DIRECTIONS]
    starts = [-3 * intercept, -intercept, intercept, *(2 * slopes - 2 * intercept), *(-2 * slopes - 2 * intercept)]
    if isinstance(problem.family, ZeroInflated) and len(slopes):
        starts += _generate_separating_starts(problem, initial, columns, intercept)
    transform = _get_transform(problem)
    steps = np.zeros((len(starts), len(transform)))
    steps[:, indices] = np.array(starts) @ whitening.T - (transform @ initial.coef)[indices]
    return list(initial.coef + steps @ np.linalg.pinv(transform * ~problem.fixed_mask).T)


def _generate_separating_starts(
    problem: Problem, initial: SolveOutput, columns: np.ndarray, intercept: np.ndarray
) -> list[np.ndarray]:
    """Return zero parts that nearly separate a half-space in which every count is zero, largest loss decrease first.

    The supremum of the likelihood can be at infinity in such a direction, which starts of small norm do not reach.
    """
    has_weight = problem.weights > 0
    is_zero = problem.y[has_weight] == 0
    if is_zero.all() or not is_zero.any():
        return []
    count_eta = (build_predictor_designs(problem)[0] @ initial.coef + problem.offset[0])[has_weight][is_zero]
    eta = np.array([count_eta, np.full(len(count_eta), -SATURATED_ETA)])
    log_probabilities = compute_log_density(problem.family.with_shape(initial.shape), 0, eta)
    zero_losses = -problem.weights[has_weight][is_zero] * log_probabilities

    direction_count = min(_MAX_RANDOM_DIRECTIONS, _MAX_PROJECTION_ELEMENTS // len(is_zero) + 1)
    directions = np.random.default_rng(0).normal(size=(direction_count, len(intercept)))
    directions -= np.outer(directions @ intercept, intercept)
    projections = directions @ columns
    thresholds = projections[:, ~is_zero].max(axis=1)
    distances = projections[:, is_zero] - thresholds[:, None]
    is_separated = distances > 1e-9
    decreases = (is_separated @ zero_losses).round(9)
    margins = np.where(is_separated, distances, np.inf).min(axis=1) / 2
    # Directions with equal decreases separate the same rows. Keep the one with the largest margin.
    order = np.argsort(-margins)
    best_indices = order[np.unique(-decreases[order], return_index=True)[1][:_MAX_SEPARATING_STARTS]]
    return [
        _MARGIN_LOG_ODDS / margins[index] * (directions[index] - (thresholds[index] + margins[index]) * intercept)
        for index in best_indices
        if decreases[index] > 0
    ]


def is_improvement(status: np.ndarray, loss: np.ndarray, initial_loss: np.ndarray) -> np.ndarray:
    """Return which restarts terminated with a `loss` below `initial_loss`."""
    return np.isin(status, TERMINATED_STATUSES) & (loss < initial_loss - LOSS_TOLERANCE)


def run_multistart(problem: Problem, initial: SolveOutput) -> RecoveredOutput:
    """Return the highest maximum among `initial`, the output of the cold start, and the solves from other starts."""
    cold_shape = problem.with_cold_start().start.shape

    def solve_from(coef: np.ndarray) -> SolveOutput:
        return solve_once(with_warm_start(problem, initial._replace(coef=coef, shape=cold_shape)))

    if not np.isfinite(initial.loss):  # the initial eta was outside the valid range of some row
        initial = solve_from(problem.start.coef)
    outputs = [initial, *map(solve_from, generate_starts(problem, initial))]
    if not any(output.status in TERMINATED_STATUSES for output in outputs):
        best = select_min_loss(outputs)
        if best.shape is not None and best.shape > MIN_RIDGE_SHAPE and not problem.options.is_shape_fixed:
            best = follow_shape_ridge(problem, best)
            if best.status == Status.BOUNDARY:
                return RecoveredOutput(best)
        else:
            best = solve_once(with_warm_start(problem, best)._replace(lbfgs=True))
        outputs = [solve_once(with_warm_start(problem, best))]
    # A regular maximum is preferred to a divergent one whose loss is equal within the tolerance.
    best = min(
        outputs,
        key=lambda output: (output.status not in TERMINATED_STATUSES, output.loss - LOSS_TOLERANCE * output.is_regular),
    )
    if best.status not in TERMINATED_STATUSES:
        return RecoveredOutput(mark_unconverged(best))
    return RecoveredOutput(best) if best.is_regular else solve_boundary_limit(with_warm_start(problem, best), best)
