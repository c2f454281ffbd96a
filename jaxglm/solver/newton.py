"""The step rule and the stopping rule: Fisher scoring, then Newton's method, with step halving.

`update_state` takes the derivatives at the trial point and proposes the next one. It does not read the data, so every
executor shares it.

The step norm is sum_j |step_j| max_i |X_ij|, a bound on the change in any row's eta. It is invariant to the scales of
the columns, the weights and the response.
"""

import operator
from math import inf
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxglm.errors import Status
from jaxglm.linalg.control import tree_where
from jaxglm.linalg.factorization import Factorization, factorize_symmetric
from jaxglm.linalg.products import get_singularity_tolerance
from jaxglm.solver.likelihood import Hessian, LossAndScore, Parameters

RUNNING = -1
MAX_ITER = 200

_NEWTON_SWITCH_STEP_NORM = 1.0  # a smaller step switches from the expected to the observed information
_MAX_LOCAL_STEP_NORM = 1e-2  # a smaller Newton step skips the descent test, which rounding error may dominate
_MIN_DIVERGING_STEP_NORM = 0.1
_MAX_SHAPE_FACTOR = 8.0  # by which one step may multiply or divide `shape + shape_unit`
MAX_SHAPE = 1e8


class StepSettings(NamedTuple):
    """The free parameters, step bounds and tolerances of one run."""

    fixed_mask: Array  # (p,): coefficients that keep their initial values
    is_shape_fixed: Array
    column_max_abs: Array  # (p,): the norm of a unit step in each coefficient
    shape_unit: Array  # steps in the shape are additive below this, and multiplicative above it
    tolerance: Array  # on the norm of the remaining error
    separation_tolerance: Array  # a large step with a smaller predicted decrease indicates separation
    max_initial_increase: Array  # of the loss in the first step; a larger one indicates an extreme fitted mean
    max_iter: Array  # of the first run; the runs of the shape search get at least MAX_ITER
    max_start_iter: Array  # while `shift_fraction` is positive
    max_step_norm: float | None = None  # the bound is the larger of this and twice the previous step norm
    max_first_step_norm: float = inf  # the bound if there is no previous step
    is_quadratic: bool = False  # a step from the current Hessian is exact, and so may end the run
    max_reuse_contraction: float = 0.05  # a reused Hessian is stale if the ratio of step norms exceeds this


class NewtonDirection(NamedTuple):
    """The Newton or quasi-Newton direction, and the terms of the Hessian that the step rule uses."""

    coef: Array  # the full step in the coefficients, with the shape fixed
    min_relative_pivot: Array
    shape_sensitivity: Array | None = None  # minus the derivative of the optimal coefficients in the shape
    shape: Array | None = None  # the second derivative of the profile loss in the shape


class HessianFactorization(NamedTuple):
    """A factorized Hessian, with the coefficients eliminated from the shape's block."""

    coef: Factorization
    shape_sensitivity: Array | None = None
    shape: Array | None = None

    def compute_direction(self, score: Array) -> NewtonDirection:
        """Return the Newton direction for the coefficients' `score`."""
        return NewtonDirection(self.coef.solve(score), self.coef.min_relative_pivot, self.shape_sensitivity, self.shape)


class NewtonState(NamedTuple):
    """The state of one run between two evaluations."""

    point: Parameters  # the last point accepted
    step: Parameters
    step_norm: Array
    loss: Array  # at `point`, plus any increase allowed to the first step; after convergence, predicted at `trial`
    uses_observed_information: Array  # whether the next Hessian is the observed information
    is_hessian_stale: Array  # whether a reused Hessian must be recomputed
    restart_from_null: Array  # see `ModelData.restart_from_null`
    n_iter: Array
    status: Array

    @property
    def trial(self) -> Parameters:
        """The point to evaluate next."""
        return jax.tree.map(operator.add, self.point, self.step)


def init_state(point: Parameters, observed: ArrayLike) -> NewtonState:
    """Return the state whose first trial point is `point`, to be evaluated with the `observed` information or not."""
    zero = jnp.zeros((), point.coef.dtype)
    return NewtonState(
        point,
        step=jax.tree.map(jnp.zeros_like, point),
        step_norm=zero,
        loss=zero + jnp.inf,
        uses_observed_information=jnp.asarray(observed, bool),
        is_hessian_stale=jnp.zeros((), bool),
        restart_from_null=jnp.zeros((), bool),
        n_iter=jnp.zeros((), jnp.int32),
        status=jnp.full((), RUNNING, jnp.int32),
    )


def factorize_hessian(hessian: Hessian, fixed_mask: Array, diagonal_order: int = 0) -> HessianFactorization:
    """Factorize `hessian` outside `fixed_mask`. Its leading block of order `diagonal_order` must be diagonal."""
    coef = factorize_symmetric(hessian.coef, fixed_mask, diagonal_order)
    if hessian.cross is None or hessian.shape is None:
        return HessianFactorization(coef)
    shape_sensitivity = coef.solve(hessian.cross)
    return HessianFactorization(coef, shape_sensitivity, hessian.shape - (shape_sensitivity * hessian.cross).sum())


def compute_profile_score(evaluation: LossAndScore, direction: NewtonDirection) -> Array:
    """Return the score of the shape with the coefficients profiled out, to first order."""
    assert evaluation.shape_score is not None
    assert direction.shape_sensitivity is not None
    return evaluation.shape_score - (direction.shape_sensitivity * evaluation.score).sum()


def _compute_shape_step(shape: Array, score: Array, curvature: Array, unit: Array) -> tuple[Array, Array]:
    """Return a bounded step in `shape`, and its norm.

    The step is exact for a normal log-likelihood in the variance `shape + unit`, and tends to Newton's near the
    maximum. On that scale, the boundary at 0 is at a finite distance.
    """
    scale = shape + unit
    scaled_score = score * scale
    min_curvature = jnp.where(
        scaled_score > 0, scaled_score / (_MAX_SHAPE_FACTOR - 1), -scaled_score / (1 - 1 / _MAX_SHAPE_FACTOR)
    )
    scaled_curvature = jnp.maximum(curvature * scale**2 - 2 * scaled_score, min_curvature)
    step = jnp.clip(
        scale * scaled_score / jnp.where(scaled_curvature > 0, scaled_curvature, 1), -shape, MAX_SHAPE - shape
    )
    # A shape within rounding error of the boundary is set to exactly 0.
    step = jnp.where(shape + step < get_singularity_tolerance(shape.dtype) * unit, -shape, step)
    return step, jnp.abs(step) / scale


def _propose_step(
    point: Parameters, evaluation: LossAndScore, direction: NewtonDirection, settings: StepSettings
) -> tuple[Parameters, Array, Array]:
    """Return the full step from `point`, its norm, and its predicted decrease (-inf in a cold start)."""
    coef = direction.coef
    predicted_decrease = (coef * evaluation.score).sum() / 2
    shift_fraction = jnp.zeros_like(predicted_decrease) if point.shift_fraction is None else point.shift_fraction
    shape, step_norm = None, shift_fraction
    if point.shape is not None:
        assert direction.shape is not None
        assert direction.shape_sensitivity is not None
        score = jnp.where(
            settings.is_shape_fixed | (shift_fraction > 0), 0, compute_profile_score(evaluation, direction)
        )
        shape, shape_step_norm = _compute_shape_step(point.shape, score, direction.shape, settings.shape_unit)
        coef = coef - direction.shape_sensitivity * shape
        predicted_decrease, step_norm = predicted_decrease + score * shape / 2, shift_fraction + shape_step_norm
    step = Parameters(coef, shape, None if point.shift_fraction is None else -shift_fraction)
    step_norm = step_norm + (jnp.abs(coef) * settings.column_max_abs).sum()
    return step, step_norm, jnp.where(shift_fraction > 0, -jnp.inf, predicted_decrease)


def update_state(
    state: NewtonState,
    evaluation: LossAndScore,
    direction: NewtonDirection,
    is_hessian_current: Array | bool,
    settings: StepSettings,
) -> NewtonState:
    """Accept `state.trial` and propose the next step, or reject it and halve the step.

    `evaluation` and `direction` belong to the trial point. `is_hessian_current` is false if `direction` comes from a
    Hessian that was computed at an earlier point.
    """
    trial, loss = state.trial, evaluation.loss
    rounding = get_singularity_tolerance(loss.dtype)
    step, step_norm, predicted_decrease = _propose_step(trial, evaluation, direction, settings)
    is_starting = predicted_decrease == -jnp.inf
    if settings.max_step_norm is not None:
        radius = jnp.where(
            state.step_norm > 0, jnp.maximum(settings.max_step_norm, 2 * state.step_norm), settings.max_first_step_norm
        )
        fraction = jnp.where(is_starting, 1, jnp.minimum(radius / step_norm, 1))
        step, step_norm = jax.tree.map(lambda leaf: leaf * fraction, step), step_norm * fraction

    is_local = state.uses_observed_information & (state.step_norm > 0) & (state.step_norm < _MAX_LOCAL_STEP_NORM)
    is_descent = loss <= state.loss + rounding * jnp.abs(state.loss)
    is_accepted = lax.optimization_barrier(jnp.isfinite(loss) & jnp.isfinite(step_norm) & (is_local | is_descent))

    # The error after this step is about its norm times the rate of convergence.
    contraction = jnp.where(state.step_norm > 0, step_norm / state.step_norm, 1)
    rate = jnp.where(
        state.uses_observed_information,
        jnp.maximum(step_norm, jnp.where(is_hessian_current, contraction**2, contraction)),
        1,
    )
    is_semidefinite = direction.min_relative_pivot > -rounding
    # Small Newton steps that neither contract nor predict a decrease are rounding error.
    is_stagnant = is_local & is_hessian_current & (contraction > 0.5) & (step_norm < _MAX_LOCAL_STEP_NORM)
    is_noise = is_stagnant & (predicted_decrease <= jnp.finfo(predicted_decrease.dtype).eps * jnp.abs(loss))
    # Subtracting a larger decrease from the loss would lose digits to cancellation.
    is_exact = settings.is_quadratic & is_hessian_current & (predicted_decrease < loss / 2)
    is_within_tolerance = step_norm * jnp.minimum(rate, 1) <= settings.tolerance
    is_converged = lax.optimization_barrier(
        (is_within_tolerance | is_noise | is_exact) & is_semidefinite & ~is_starting
    )
    is_flat = is_hessian_current & ~is_starting & (predicted_decrease < settings.separation_tolerance)
    is_diverging = is_flat & (step_norm > _MIN_DIVERGING_STEP_NORM) & (step_norm > state.step_norm / 2)
    is_full_rank = direction.min_relative_pivot > rounding
    status = jnp.where(is_converged, jnp.where(is_full_rank, Status.OK, Status.RANK_DEFICIENT), RUNNING)
    is_slow = (state.step_norm > 0) & (contraction > jnp.where(is_hessian_current, 0.5, settings.max_reuse_contraction))
    max_increase = jnp.where(state.restart_from_null, jnp.inf, settings.max_initial_increase)
    accepted = state._replace(
        point=trial,
        step=step,
        step_norm=step_norm,
        loss=loss + jnp.where(is_starting, max_increase, -jnp.where(is_converged, predicted_decrease, 0)),
        uses_observed_information=is_semidefinite
        & (state.uses_observed_information | (step_norm < _NEWTON_SWITCH_STEP_NORM))
        & ~is_starting,
        is_hessian_stale=is_slow,
        status=jnp.where(is_diverging & ~is_converged, Status.SEPARATION, status).astype(jnp.int32),
    )
    # If the first step increases the loss by more than `max_initial_increase`, restart from the null model. After
    # step halving, the next step would overflow the same row's mean.
    is_restart = jnp.isfinite(state.loss) & (state.point.shift_fraction is not None and state.point.shift_fraction > 0)
    rejected = state._replace(
        step=jax.tree.map(lambda leaf: jnp.where(is_restart, 0, leaf / 2), state.step),
        step_norm=jnp.where(is_restart, 0, state.step_norm / 2),
        restart_from_null=state.restart_from_null | is_restart,
        # The expected information ignores residuals, so it would keep underestimating an outlier's curvature.
        uses_observed_information=state.uses_observed_information | (jnp.isfinite(state.loss) & ~is_restart),
        is_hessian_stale=jnp.ones((), bool),
        status=jnp.where(state.step_norm < rounding, Status.STALLED, RUNNING).astype(jnp.int32),
    )
    state = tree_where(is_accepted, accepted, rejected)
    n_iter = state.n_iter + 1
    is_exhausted = n_iter >= settings.max_iter
    if state.point.shift_fraction is not None:
        is_exhausted |= (state.point.shift_fraction > 0) & (n_iter >= settings.max_start_iter)
    is_exhausted &= state.status == RUNNING
    return state._replace(n_iter=n_iter, status=jnp.where(is_exhausted, int(Status.NOT_CONVERGED), state.status))


def get_final_parameters(state: NewtonState) -> Parameters:
    """Return the result of a finished run. The last step is not evaluated, so only a converged run takes it."""
    is_converged = (state.status == Status.OK) | (state.status == Status.RANK_DEFICIENT)
    return tree_where(is_converged, state.trial, state.point)
