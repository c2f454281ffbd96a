"""A grid search of the profile likelihood for the global maximum over the shape.

If the initial run's maximum may be only local, the same loop profiles a geometric grid of shapes, then refines the best
grid point that is outside the basin of that maximum.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxglm.errors import Status
from jaxglm.linalg.control import tree_where
from jaxglm.solver import newton
from jaxglm.solver.likelihood import LossAndScore, Parameters
from jaxglm.solver.newton import RUNNING, NewtonDirection, NewtonState, StepSettings

_INITIAL, _GRID, _REFINEMENT = range(3)
_GRID_RATIO = 2.5
_GRID_TOLERANCE, _STEEP_GRID_TOLERANCE = 1e-2, 0.3
_MIN_STEEP_RATIO = 20  # of the profile slope in log shape to the predicted decrease from the coefficients
_MIN_CUTOFF_SHAPE = 2.0  # at larger shapes, the overdispersion dominates the variance of every positive count


class SolverResult(NamedTuple):
    """The final point of a run, and its status."""

    point: Parameters
    loss: Array
    n_iter: Array
    status: Array
    min_relative_pivot: Array


class GridSettings(NamedTuple):
    """The trigger, range and cutoff of the grid of shapes."""

    min_boundary_distance: Array  # a maximum this many standard errors from the boundary is taken as the global one
    min_shape: Array  # the smallest positive grid point
    max_loss_increase: Array  # over the best loss, at which the grid ends
    has_loss_bound: bool  # whether the loss is a deviance plus a term in the shape and the response alone
    is_allowed: Array  # if false, a fit that needs the grid ends as NOT_CONVERGED, and does not delay its batch


class GridState(NamedTuple):
    """The stage of the search, and the best grid point to refine."""

    stage: Array
    candidate: Parameters
    candidate_loss: Array


class SolverState(NamedTuple):
    """The whole state of the solver: the current run, and the best finished one."""

    run: NewtonState
    best: SolverResult
    grid_state: GridState | None

    @property
    def is_running(self) -> Array:
        """Whether another evaluation is needed."""
        return self.run.status == RUNNING


def init_state(point: Parameters, observed: ArrayLike) -> SolverState:
    """Return the state whose first trial point is `point`."""
    run = newton.init_state(point, observed)
    grid_state = None if point.shape is None else GridState(run.n_iter + _INITIAL, point, run.loss)
    return SolverState(run, SolverResult(point, run.loss, run.n_iter, run.status, run.step_norm), grid_state)


def _select_grid_tolerance(point: Parameters, evaluation: LossAndScore, direction: NewtonDirection) -> Array:
    """Return a tolerance for a grid point that is just tight enough to determine the sign of the profile score."""
    assert point.shape is not None
    predicted_decrease = (direction.coef * evaluation.score).sum() / 2
    profile_slope = jnp.abs(newton.compute_profile_score(evaluation, direction)) * point.shape
    return jnp.where(profile_slope > _MIN_STEEP_RATIO * predicted_decrease, _STEEP_GRID_TOLERANCE, _GRID_TOLERANCE)


def update_state(
    state: SolverState,
    evaluation: LossAndScore,
    direction: NewtonDirection,
    is_hessian_current: Array | bool,
    settings: StepSettings,
    grid: GridSettings,
) -> SolverState:
    """Apply `newton.update_state` to the current run and, if that ends the run, start the next one."""
    grid_state, best = state.grid_state, state.best
    is_on_grid = jnp.asarray(grid_state is not None and grid_state.stage == _GRID)
    tolerance = settings.tolerance
    if grid_state is not None:
        tolerance = jnp.where(is_on_grid, _select_grid_tolerance(state.run.trial, evaluation, direction), tolerance)
    max_iter = jnp.maximum(
        settings.max_iter, newton.MAX_ITER * (grid_state is not None and grid_state.stage != _INITIAL)
    )
    run_settings = settings._replace(
        is_shape_fixed=settings.is_shape_fixed | is_on_grid, tolerance=tolerance, max_iter=max_iter
    )
    run = newton.update_state(state.run, evaluation, direction, is_hessian_current, run_settings)
    run = run._replace(status=lax.optimization_barrier(run.status))
    point = newton.get_final_parameters(run)
    result = SolverResult(point, run.loss, run.n_iter, run.status, direction.min_relative_pivot)
    if grid_state is None:
        return SolverState(run, result, None)

    assert point.shape is not None
    assert best.point.shape is not None
    assert evaluation.shape_loss is not None
    assert direction.shape is not None
    is_ok, is_initial = run.status == Status.OK, grid_state.stage == _INITIAL
    is_global = point.shape**2 * direction.shape > grid.min_boundary_distance**2
    needs_grid = is_initial & is_ok & ~is_global & ~settings.is_shape_fixed
    is_deferred = needs_grid & ~grid.is_allowed
    result = result._replace(status=jnp.where(is_deferred, int(Status.NOT_CONVERGED), run.status))

    is_other_basin = (point.shape - best.point.shape) * newton.compute_profile_score(evaluation, direction) > 0
    is_candidate = (
        is_on_grid & is_ok & (is_other_basin | (run.loss < best.loss)) & (run.loss < grid_state.candidate_loss)
    )
    grid_state = tree_where(
        lax.optimization_barrier(is_candidate), GridState(grid_state.stage, point, run.loss), grid_state
    )
    is_dominated = run.loss > best.loss + grid.max_loss_increase
    if grid.has_loss_bound:  # the deviance is non-negative and `shape_loss` increases, which bounds larger shapes
        is_bounded = evaluation.shape_loss > best.loss
        is_dominated = is_bounded | (is_dominated & ~is_other_basin & (point.shape > _MIN_CUTOFF_SHAPE))
    is_cut_off = (point.shape > best.point.shape) & is_dominated
    has_next_grid_point = is_on_grid & ~is_cut_off & (point.shape * _GRID_RATIO < newton.MAX_SHAPE)
    starts_grid_run = lax.optimization_barrier((needs_grid & ~is_deferred) | has_next_grid_point)
    starts_refinement = lax.optimization_barrier(
        is_on_grid & ~has_next_grid_point & jnp.isfinite(grid_state.candidate_loss)
    )

    shape = jnp.where(is_initial & (point.shape > 0), 0, point.shape * _GRID_RATIO + grid.min_shape)
    start = tree_where(starts_grid_run, point._replace(shape=shape), grid_state.candidate)
    next_run = newton.init_state(start, observed=True)
    is_improved = (grid_state.stage == _REFINEMENT) & is_ok & (run.loss < best.loss)
    starts_run = starts_grid_run | starts_refinement
    next_state = SolverState(
        run=tree_where(starts_run, next_run._replace(is_hessian_stale=~next_run.is_hessian_stale), run),
        best=tree_where(is_initial | is_improved, result, best),
        grid_state=grid_state._replace(stage=jnp.where(starts_grid_run, _GRID, _REFINEMENT).astype(jnp.int32)),
    )
    return tree_where(run.status == RUNNING, state._replace(run=run), next_state)
