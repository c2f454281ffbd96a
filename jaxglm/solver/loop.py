"""The compiled solver loop, with the scales, settings and initial values of a problem."""

from math import isinf
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxglm.errors import Status
from jaxglm.families import Density, Family
from jaxglm.families.base import Eta
from jaxglm.families.elementary import log
from jaxglm.linalg.control import batched_cond, tree_where
from jaxglm.linalg.factorization import factorize_symmetric
from jaxglm.linalg.operators import RowValues
from jaxglm.solver import shape_search
from jaxglm.solver.likelihood import (
    Hessian,
    LossAndScore,
    ModelData,
    Parameters,
    apply_weights,
    compute_eta,
    compute_hessian,
    compute_loss_and_score,
)
from jaxglm.solver.newton import MAX_ITER, HessianFactorization, StepSettings, factorize_hessian
from jaxglm.solver.shape_search import GridSettings, SolverResult, SolverState

_MAX_STEP_NORM = 20.0  # a longer step can end where a non-concave likelihood has a negligible gradient
_MAX_CONSTRAINED_STEP_NORM = 0.05  # near a bound on eta, each full step would need repeated halving

type _Carry = tuple[SolverState, HessianFactorization | None]  # the factorization only if it is reused


class SolverOptions(NamedTuple):
    """The caller's options. All are traced values, so changing one does not recompile."""

    is_shape_fixed: ArrayLike = False
    max_iter: ArrayLike = MAX_ITER
    max_start_iter: ArrayLike = MAX_ITER
    allow_shape_search: ArrayLike = True  # False leaves a fit that needs the grid of shapes as not converged
    detect_separation: ArrayLike = True


class ProblemScales(NamedTuple):
    """The scales of one problem, which make the tolerances dimensionless."""

    mean_response: Array
    max_response: Array
    mean_weight: Array  # of the rows of positive weight
    total_weight: Array
    null_eta: Array | None  # the X @ coef that gives the mean response, if the family can restart from it
    eta_unit: Array
    column_max_abs: Array
    log_mean_ratio: Array | None  # the log of the ratio of the arithmetic to the geometric mean of 1 + y
    overdispersion: Array | None  # the variance of the response over its mean, minus 1


def compute_initial_eta(family: Family, y: Array, mean_response: Array) -> Array:
    """Return a valid eta whose mean is near `y`."""
    return family.link.predictor(family.compute_initial_means(jnp.clip(y, *family.mean_range), mean_response))


def compute_scales(family: Family, data: ModelData) -> ProblemScales:
    """Return the scales of the response, the weights and the columns of `data`."""
    is_used, total_weight = data.weights > 0, data.weights.sum()
    mean_response = (data.weights * jnp.clip(data.y, *family.mean_range)).sum() / total_weight
    eta_unit = jnp.ones_like(mean_response)
    if family.link.has_units:
        # The base class's start: an override may map a tiny response to a huge eta.
        eta = family.link.predictor(
            Family.compute_initial_means(family, jnp.clip(data.y, *family.mean_range), mean_response)
        )
        mean_abs_eta = (data.weights * jnp.where(jnp.isfinite(eta), jnp.abs(eta), 0)).sum() / total_weight
        eta_unit = jnp.where(mean_abs_eta > 0, mean_abs_eta / 10, 1)
    log_mean_ratio = overdispersion = None
    if family.estimates_shape:
        values, weights = data.response_counts or (data.y, data.weights)
        log_mean_ratio = log(1 + mean_response) - apply_weights(weights, log(1 + values)).sum() / total_weight
        overdispersion = (
            apply_weights(weights, jnp.square(values - mean_response)).sum() / (total_weight * mean_response) - 1
        )
    null_eta = None
    if family.supports_irls and not family.is_quadratic and all(map(isinf, family.eta_range)) and not family.has_pole:
        null_eta = family.link.predictor(mean_response) - (data.weights * data.offset).sum() / total_weight
    max_response = jnp.where(is_used, data.y, 0).max()
    mean_weight, column_max_abs = total_weight / is_used.sum(), data.design.compute_column_max_abs()
    return ProblemScales(
        mean_response,
        max_response,
        mean_weight,
        total_weight,
        null_eta,
        eta_unit,
        column_max_abs,
        log_mean_ratio,
        overdispersion,
    )


def create_settings(
    family: Family, scales: ProblemScales, fixed_mask: Array, options: SolverOptions
) -> tuple[StepSettings, GridSettings]:
    """Return the settings of the step rule and of the shape search, for a problem with `scales`."""
    mean, eps = scales.mean_response, float(jnp.finfo(scales.mean_response.dtype).eps)
    separation_tolerance = jnp.full_like(mean, -jnp.inf)
    if any(map(isinf, family.boundary_etas.values())) or not family.supports_irls:
        information = mean**2 / family.with_shape(0.0).variance(mean) if family.supports_irls else 1
        threshold = eps**0.45 * scales.mean_weight * jnp.minimum(information, 1)
        separation_tolerance = jnp.where(options.detect_separation, threshold, separation_tolerance)
    max_increase = jnp.full_like(separation_tolerance, jnp.inf)
    if scales.null_eta is not None:  # hundreds of times the loss of means with a relative error of 1
        max_increase = 400 * scales.total_weight * scales.max_response * mean / family.with_shape(0.0).variance(mean)
    settings = StepSettings(
        fixed_mask=fixed_mask,
        is_shape_fixed=jnp.asarray(options.is_shape_fixed),
        column_max_abs=scales.column_max_abs / scales.eta_unit,
        shape_unit=family.compute_shape_scale(mean),
        tolerance=jnp.full_like(separation_tolerance, eps**0.6),
        separation_tolerance=separation_tolerance,
        max_initial_increase=jnp.where(max_increase > 0, max_increase, jnp.inf),
        max_iter=jnp.asarray(options.max_iter),
        max_start_iter=jnp.asarray(options.max_start_iter),
    )
    if not family.supports_irls:
        settings = settings._replace(max_step_norm=_MAX_STEP_NORM, max_first_step_norm=_MAX_STEP_NORM)
    elif not all(map(isinf, family.eta_range)):
        settings = settings._replace(max_step_norm=_MAX_CONSTRAINED_STEP_NORM)
    elif family.shape_name:  # far from the maximum, the loss is nearly linear and Newton steps overshoot
        settings = settings._replace(max_step_norm=_MAX_STEP_NORM)
    # Counts of very different magnitudes can give separate maxima, each with a small standard error.
    is_heterogeneous = scales.log_mean_ratio is not None and scales.log_mean_ratio > 1.5
    return settings, GridSettings(
        min_boundary_distance=jnp.where(is_heterogeneous, jnp.inf, 2),
        min_shape=0.3 * settings.shape_unit * mean / scales.max_response,
        max_loss_increase=20 * scales.mean_weight,
        has_loss_bound=family.has_saturated_model,
        is_allowed=jnp.asarray(options.allow_shape_search),
    )


def create_cold_start(family: Family, column_count: int, dtype: DTypeLike) -> Parameters:
    """Return the parameters of a cold start. `init_solver_state` replaces the NaN shape with an estimate."""
    shape = np.full((), np.nan, dtype) if family.estimates_shape else None
    return Parameters(np.zeros(column_count, dtype), shape, np.ones((), dtype))


def regress_initial_eta(family: Density, data: ModelData, start: Parameters, fixed_mask: Array) -> Array:
    """Return the coefficients of the least-squares fit to `family.compute_initial_etas`."""
    eta = compute_eta(data, start)
    residual = jax.tree.map(jnp.subtract, family.compute_initial_etas(data.y, data.weights), eta)
    gram_weights: RowValues = data.weights
    if isinstance(eta, tuple):
        gram_weights = [[data.weights * (k == other) for other in range(len(eta))] for k in range(len(eta))]
    gram = factorize_symmetric(data.design.compute_gram(gram_weights), fixed_mask)
    return start.coef + gram.solve(data.design.rmatvec(apply_weights(data.weights, residual)))


def init_solver_state(family: Family, start: Parameters, scales: ProblemScales) -> SolverState:
    """Return the state at `start`. A cold start uses Fisher scoring, and a warm start Newton's method."""
    if start.shape is not None:
        initial_shape = family.compute_shape_scale(scales.mean_response)
        if family.supports_irls and scales.overdispersion is not None:  # the null model's moment estimate
            initial_shape = jnp.clip(initial_shape * scales.overdispersion, 0, 1)
        start = start._replace(shape=jnp.where(jnp.isnan(start.shape), initial_shape, start.shape))
    return shape_search.init_state(start, observed=True if start.shift_fraction is None else start.shift_fraction == 0)


def run_solver(
    family: Family,
    data: ModelData,
    start: Parameters,
    fixed_mask: Array,
    options: SolverOptions,
    scales: ProblemScales | None = None,
    initial_derivatives: tuple[LossAndScore, Hessian] | None = None,
    reuse_hessian: bool = False,
) -> SolverResult:
    """Maximize the likelihood from `start`, over the coefficients outside `fixed_mask` and the shape.

    `initial_derivatives` are those at `start`, if the caller can compute them for less than a pass over `data`. With
    `reuse_hessian`, that Hessian is kept while the steps contract by `StepSettings.max_reuse_contraction`.
    """
    scales = compute_scales(family, data) if scales is None else scales
    settings, grid = create_settings(family, scales, fixed_mask, options)
    if start.shift_fraction is not None and isinstance(family, Density):
        coef = jnp.where(start.shift_fraction > 0, regress_initial_eta(family, data, start, fixed_mask), start.coef)
        start = Parameters(coef, start.shape)
    elif start.shift_fraction is not None:
        initial_eta_shift = compute_initial_eta(family, data.y, scales.mean_response) - compute_eta(data, start)
        data = data._replace(initial_eta_shift=initial_eta_shift, null_eta=scales.null_eta)
    state = init_solver_state(family, start, scales)

    initial_hessian = None
    if initial_derivatives is not None:
        initial_hessian = factorize_hessian(initial_derivatives[1], fixed_mask)
        direction = initial_hessian.compute_direction(initial_derivatives[0].score)
        state = shape_search.update_state(state, initial_derivatives[0], direction, True, settings, grid)

    def run_iteration(carry: _Carry) -> _Carry:
        state, stored_hessian = carry
        trial = state.run.trial

        def recompute_hessian(eta: Eta) -> HessianFactorization:
            return factorize_hessian(
                compute_hessian(family, data, trial, state.run.uses_observed_information, eta), fixed_mask
            )

        eta, is_hessian_current = compute_eta(data, trial), stored_hessian is None or state.run.is_hessian_stale
        if stored_hessian is None:
            hessian = recompute_hessian(eta)
        else:
            needs_hessian = state.run.is_hessian_stale & state.is_running
            hessian = batched_cond(needs_hessian, recompute_hessian, eta, stored_hessian)
        trial_data = data._replace(restart_from_null=state.run.restart_from_null)
        evaluation = compute_loss_and_score(family, trial_data, trial, eta)
        direction = hessian.compute_direction(evaluation.score)
        state = shape_search.update_state(state, evaluation, direction, is_hessian_current, settings, grid)
        return state, None if stored_hessian is None else hessian

    carry = state, initial_hessian if reuse_hessian else None
    # `vmap` retraces the body until the set of batched leaves is stable. The no-op select batches them all at once.
    carry = tree_where(fixed_mask.any(), carry, carry)
    best = lax.while_loop(lambda carry: carry[0].is_running, run_iteration, carry)[0].best
    if not get_eta_bounds(family):
        return best
    is_active = has_active_bound(family, data, best.point, scales)
    return best._replace(status=jnp.where(is_active, int(Status.BOUNDARY), best.status))


def get_eta_bounds(family: Family) -> dict[float, float]:
    """Return the finite bounds on eta, keyed by the boundary response that attains each."""
    return {y: eta for y, eta in family.boundary_etas.items() if not isinf(eta)}


def has_active_bound(family: Family, data: ModelData, point: Parameters, scales: ProblemScales) -> Array:
    """Return whether any row's eta at `point` is within rounding error of its bound in `get_eta_bounds`."""
    eta, is_active = compute_eta(data, point), jnp.zeros((), bool)
    tolerance = jnp.finfo(data.y.dtype).eps ** 0.5 * scales.eta_unit
    for y, bound in get_eta_bounds(family).items():
        is_active |= ((data.y == y) & (data.weights > 0) & (jnp.abs(eta - bound) < tolerance)).any()
    return is_active
