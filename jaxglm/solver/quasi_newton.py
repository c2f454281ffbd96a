"""Quasi-Newton directions: BFGS updates of a factorized Hessian by the two-loop recursion, and L-BFGS."""

import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import optax

from jaxglm import tuning
from jaxglm.arrays import AnyArray
from jaxglm.linalg.control import tree_where
from jaxglm.solver.likelihood import LossAndScore, Parameters
from jaxglm.solver.newton import HessianFactorization, NewtonDirection


class BFGSHessian:
    """A factorized Hessian, corrected by the secant pair of each later evaluation."""

    def __init__(self, initial: HessianFactorization) -> None:
        """Start from the factorization `initial`, with no secant pairs."""
        self._initial = initial
        self._secant_pairs: list[tuple[np.ndarray, np.ndarray]] = []  # changes in the parameters and in the gradient
        self._previous: tuple[np.ndarray, np.ndarray] | None = None

    def update(self, point: Parameters, evaluation: LossAndScore) -> NewtonDirection:
        """Add the secant pair that ends at `point`, and return the quasi-Newton direction from there."""
        parameters, score = (
            _append_shape(point.coef, point.shape),
            _append_shape(evaluation.score, evaluation.shape_score),
        )
        if self._previous is not None:
            self._add_pair(parameters - self._previous[0], self._previous[1] - score)
        self._previous = parameters, score
        initial = self._initial
        if not self._secant_pairs:
            return initial.compute_direction(evaluation.score)
        if initial.shape is None:
            return NewtonDirection(self._solve(score), initial.coef.min_relative_pivot)
        # Eliminate the coefficients from the joint inverse, as `factorize_hessian` does.
        shape_column, step = (
            self._solve(np.append(0 * evaluation.score, 1)),
            self._solve(np.append(evaluation.score, 0)),
        )
        shape_sensitivity = -shape_column[:-1] / shape_column[-1]
        return NewtonDirection(
            step[:-1] + shape_sensitivity * step[-1],
            initial.coef.min_relative_pivot,
            shape_sensitivity,
            1 / shape_column[-1],
        )

    def _add_pair(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        if self._initial.shape is not None and not (self._initial.shape > 0 and step[-1] != 0):
            return  # the shape is fixed, or at a bound
        predicted_curvature = gradient_change @ self._solve(gradient_change)
        if predicted_curvature / 2 < step @ gradient_change < 2 * predicted_curvature:  # else it is unreliable
            self._secant_pairs.append((step, gradient_change))

    def _solve(self, vector: np.ndarray) -> AnyArray:
        """Return the corrected inverse of the joint Hessian times `vector`."""
        multipliers = []
        for step, change in reversed(self._secant_pairs):
            multipliers.append(step @ vector / (step @ change))
            vector = vector - multipliers[-1] * change
        result = self._solve_initial(vector)
        for (step, change), multiplier in zip(self._secant_pairs, reversed(multipliers), strict=True):
            result = result + (multiplier - change @ result / (step @ change)) * step
        return result

    def _solve_initial(self, vector: np.ndarray) -> np.ndarray:
        coef, shape_sensitivity, shape = self._initial
        if shape_sensitivity is None:
            return coef.solve(vector)
        shape_step = (vector[-1] - shape_sensitivity @ vector[:-1]) / shape
        return np.append(coef.solve(vector[:-1]) - shape_sensitivity * shape_step, shape_step)


def _append_shape(coef: AnyArray, shape: AnyArray) -> np.ndarray:
    return coef if shape is None else np.append(coef, shape)


def compute_lbfgs_direction(
    memory: optax.OptState | None,
    point: Parameters,
    evaluation: LossAndScore,
    shape_hessian: Array | None,
    fixed_mask: Array,
) -> tuple[optax.OptState, NewtonDirection]:
    """Add `point` to `memory`, which is None at first. Return the new memory and the L-BFGS direction."""
    method, gradient = optax.scale_by_lbfgs(tuning.LBFGS_MEMORY), jnp.where(fixed_mask, 0, -evaluation.score)
    empty_memory = method.init(point.coef)
    memory = empty_memory if memory is None else memory
    direction, updated = method.update(gradient, memory, point.coef)
    # After negative curvature or a change in the shape, the direction may not be one of descent: reset the memory.
    direction, updated = tree_where(
        direction @ gradient > 0, (direction, updated), method.update(gradient, empty_memory, point.coef)
    )
    memory = tree_where(jnp.isfinite(evaluation.loss + direction.sum()), updated, memory)
    shape_sensitivity = None if shape_hessian is None else jnp.zeros_like(direction)
    return memory, NewtonDirection(-direction, jnp.ones_like(evaluation.loss), shape_sensitivity, shape_hessian)
