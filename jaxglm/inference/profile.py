"""Profile-likelihood intervals. Each root-finding iteration refits the models of all limits in one batch."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Literal, get_args

import numpy as np

from jaxglm.errors import ConvergenceWarning, check_choice, emit_warning, format_list
from jaxglm.inference.covariance import Covariance, compute_critical_value
from jaxglm.inference.hypothesis import compute_deviance_drop
from jaxglm.model import Estimate, Estimates
from jaxglm.model.constrained_refit import ConstrainedRefitter

type IntervalMethod = Literal["profile", "wald"]

_MAX_ITERATIONS = 80
_MAX_STEP = 1e6  # relative to the first step; a root that is not bracketed by then is reported as infinite
_ROOT_TOLERANCE = 1e-9
_SATURATED_ETA = 12.0  # a typical log odds, or log shape, above which the likelihood is constant


def compute_confidence_limits(covariance: Covariance, method: IntervalMethod, level: float, use_t: bool) -> np.ndarray:
    """Return the lower and upper limits by `method` at `level`, (coefficients, 2)."""
    check_choice("method", method, get_args(IntervalMethod.__value__))
    if method == "wald":
        return covariance.compute_wald_limits(level, use_t)
    if covariance.description:
        raise ValueError("method='profile' does not use a covariance: with type= or cluster=, pass method='wald'.")
    return _compute_profile_limits(covariance, level, use_t)


def _compute_profile_limits(covariance: Covariance, level: float, use_t: bool) -> np.ndarray:
    """Profile each coefficient, with a GLM's theta fixed at its estimate as in R. `covariance` only scales steps."""
    estimate, coef = covariance.estimate, covariance.estimate.coef
    critical_value = compute_critical_value(level, covariance.df if use_t else inf)
    if not estimate.converged:
        return np.full((len(coef), 2), np.nan)
    if not estimate.dispersion > 0:
        return covariance.compute_wald_limits(level, use_t)
    limits = np.where(estimate.is_unidentified[:, None], np.nan, [-inf, inf])
    # An infinite coefficient equals one of its limits, so only the other limit needs a search.
    columns, sides = np.nonzero(~estimate.is_unidentified[:, None] & (coef[:, None] != limits))
    signs = 2.0 * sides - 1

    # Search k fixes its coefficient at `centres[k] + signs[k] * scales[k] * x`. After the reflection, that is the
    # first coordinate times `norms[k]`. `tangents` approximates d coordinates / dx, for the warm starts.
    estimate.basis.require_whitened("Profile intervals")
    contrasts = estimate.basis.transform[columns]
    norms = np.linalg.norm(contrasts, axis=1)
    directions = contrasts / norms[:, None]
    has_se = np.isfinite(covariance.se[columns])
    scales = np.where(has_se, covariance.se[columns], norms)
    centres = contrasts @ estimate.coordinates
    tangents = np.where(has_se[:, None], contrasts @ covariance.matrix / scales[:, None], directions) * signs[:, None]

    refitter = ConstrainedRefitter(estimate, refits_shape=False)
    last_coordinates, last_x = np.tile(estimate.coordinates, (len(columns), 1)), np.zeros(len(columns))

    def evaluate_profiles(indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        reflections = _build_householder_reflections(directions[indices])
        starts = last_coordinates[indices] + (x - last_x[indices])[:, None] * tangents[indices]
        refits = refitter.refit_with_first_fixed(reflections, np.einsum("kij,ki->kj", reflections, starts))
        is_converged = refits.is_converged
        last_coordinates[indices[is_converged]] = np.einsum("kij,kj->ki", reflections, refits.coordinates)[is_converged]
        last_x[indices[is_converged]] = x[is_converged]
        return _compute_root_deviances(estimate, refits, refits_shape=False)

    is_finite = np.isfinite(coef[columns])
    zero_x, initial_x = np.where(is_finite, 0, -inf), np.where(is_finite, critical_value, 0.0)
    saturation_x = np.maximum((_SATURATED_ETA * norms - signs * centres) / scales, 2 * critical_value)
    max_x = np.where(_find_saturating_columns(estimate)[columns], saturation_x, inf)
    roots = find_roots(evaluate_profiles, zero_x, initial_x, critical_value, max_x)
    names = estimate.model.observations.design.names
    _warn_of_failed_profiles([names[column] for column in np.unique(columns[np.isnan(roots)])])
    limits[columns, sides] = centres + signs * scales * roots
    return limits


def compute_shape_limits(estimate: Estimate, level: float) -> tuple[float, float]:
    """Return the profile limits of the shape at `level`, on the solver's scale, with the coefficients refitted."""
    if not estimate.converged or (shape := estimate.shape) is None or np.isnan(shape):
        return np.nan, np.nan
    refitter, critical_value = ConstrainedRefitter(estimate, refits_shape=True), compute_critical_value(level, inf)
    # The search is in log(shape + shape_scale), where the boundary shape = 0 is at a finite distance.
    shape_scale = estimate.family.compute_shape_scale(np.average(estimate.model.y, weights=estimate.model.weights))
    approximate_se = (2 / estimate.model.nobs) ** 0.5

    def to_shapes(signed_x: np.ndarray) -> np.ndarray:
        ratios = np.exp(np.minimum(approximate_se * signed_x, 600))  # the cap prevents overflow
        return np.maximum((shape + shape_scale) * ratios - shape_scale, 0)

    def evaluate_profile(shapes: np.ndarray) -> np.ndarray:
        return _compute_root_deviances(estimate, refitter.refit_at_shapes(shapes), refits_shape=True)

    is_zero_inside = evaluate_profile(np.zeros(1))[0] <= critical_value
    signs = np.array([1.0] if is_zero_inside else [-1.0, 1.0])
    zero_x, initial_x = np.zeros(len(signs)), np.full(len(signs), critical_value)
    roots = find_roots(
        lambda indices, x: evaluate_profile(to_shapes(signs[indices] * x)), zero_x, initial_x, critical_value
    )
    _warn_of_failed_profiles([str(estimate.family.shape_name)] if np.isnan(roots).any() else [])
    limits = to_shapes(signs * roots)
    return 0.0 if is_zero_inside else float(limits[0]), float(limits[-1])


def find_roots(
    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    zero_x: np.ndarray,
    initial_x: np.ndarray,
    target: float,
    max_x: np.ndarray | float = inf,
) -> np.ndarray:
    """Solve f(x) = `target` for several increasing functions, by the secant method safeguarded with bisection.

    `evaluate(indices, x)` returns the values of the functions at `indices`. Each function is 0 at its `zero_x`, which
    may be -inf, and x must be scaled so that 1 is a moderate step. A function that is below `target` at its `max_x` has
    the root inf. A NaN value is treated as an upper bound, and a root that only such a point bounds is NaN.
    """
    count = len(initial_x)
    max_x = np.broadcast_to(max_x, count)
    lower_bounds, upper_bounds, is_upper_nan = zero_x.copy(), np.full(count, inf), np.zeros(count, bool)
    roots, previous_x, previous_values = initial_x.copy(), zero_x.copy(), np.zeros(count)
    active = np.arange(count)
    for iteration in range(_MAX_ITERATIONS):
        if not len(active):
            break
        x, step = roots[active], 2.0**iteration  # the step doubles until the root is bracketed
        values = evaluate(active, x)
        is_below = values < target
        lower_bounds[active[is_below]], upper_bounds[active[~is_below]] = x[is_below], x[~is_below]
        is_upper_nan[active[~is_below]] = np.isnan(values[~is_below])
        lower, upper = lower_bounds[active], upper_bounds[active]
        with np.errstate(divide="ignore", invalid="ignore"):
            secant_x = x + (target - values) * (x - previous_x[active]) / (values - previous_values[active])
            is_bracketed = np.isfinite(upper - lower)
            fallback_x = np.where(is_bracketed, (lower + upper) / 2, np.where(is_below, x + step, x - step))
            is_step_bounded = is_bracketed | (np.abs(secant_x - x) < 4 * step)
            is_secant_valid = (lower <= secant_x) & (secant_x <= upper) & np.isfinite(values) & is_step_bounded
        next_x: np.ndarray = np.where(is_secant_valid, secant_x, fallback_x)
        roots[active] = next_x.clip(max=max_x[active])
        # The error after a secant step is of the order of the product of the last two residuals.
        error = np.abs((values - target) * (previous_values[active] - target))
        is_converged = is_secant_valid & (error < _ROOT_TOLERANCE)
        is_unbounded = ~is_bracketed & ((step > _MAX_STEP) | (is_below & (x >= max_x[active])))
        roots[active[is_unbounded]] = np.where(is_below, inf, -inf)[is_unbounded]
        previous_x[active], previous_values[active] = x, values
        is_exhausted = is_unbounded | (upper - lower < _ROOT_TOLERANCE)
        roots[active[is_exhausted & ~is_converged & is_upper_nan[active]]] = np.nan
        active = active[~(is_converged | is_exhausted)]
    roots[active] = np.nan
    return roots


def _compute_root_deviances(estimate: Estimate, refits: Estimates, refits_shape: bool) -> np.ndarray:
    """Return the square root of each refit's scaled deviance increase; inf if it is infeasible, NaN if it failed."""
    family = estimate.family
    increases = compute_deviance_drop(estimate.as_batch, refits, refits_shape) / estimate.dispersion
    root_deviances = np.nan_to_num(increases, nan=inf, posinf=inf).clip(min=0) ** 0.5
    has_constraints = not family.supports_irls or np.isfinite(family.eta_range).any()
    is_infeasible = has_constraints & ~np.isfinite(refits.output.loss)
    return np.where(refits.is_converged, root_deviances, np.where(is_infeasible, inf, np.nan))


def _warn_of_failed_profiles(names: Sequence[str]) -> None:
    """Emit a ConvergenceWarning for the parameters `names`, if there are any."""
    if names:
        emit_warning(
            f"Refits on the profile of {format_list(names)} did not converge, so those limits are NaN. "
            "Use a Wald or a bootstrap interval.",
            ConvergenceWarning,
        )


def _build_householder_reflections(directions: np.ndarray) -> np.ndarray:
    """Return, for each unit vector in `directions`, an orthogonal matrix that has it as the first column."""
    signs = np.where(directions[:, :1] < 0, -1, 1)
    normals = directions + signs * np.eye(1, directions.shape[1])
    outer_products = normals[:, :, None] * normals[:, None, :] / np.abs(normals[:, :1, None])
    return signs[:, :, None] * (outer_products - np.eye(directions.shape[1]))


def _find_saturating_columns(estimate: Estimate) -> np.ndarray:
    """Return the mask of the columns of a zero part or a dispersion, where a large coefficient stalls the refit."""
    design, links = estimate.model.observations.design, estimate.family.predictor_links.values()
    is_saturating = np.array([index > 0 and not link.has_units for index, link in enumerate(links)])
    return is_saturating[np.searchsorted(design.predictor_splits, np.arange(design.shape[1]), "right")]
