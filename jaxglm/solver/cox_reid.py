"""Estimation of the shape by the Cox-Reid adjusted profile likelihood, l - log det(X'WX) / 2."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.errors import Status
from jaxglm.families import Family
from jaxglm.linalg.factorization import factorize_symmetric
from jaxglm.linalg.operators import DesignOperator
from jaxglm.solver.likelihood import (
    CoxReidTerms,
    ModelData,
    Parameters,
    apply_weights,
    compute_eta,
    compute_row_information,
)
from jaxglm.solver.loop import SolverOptions, compute_scales, run_solver
from jaxglm.solver.shape_search import SolverResult

_MAX_ROUNDS, _UNDAMPED_ROUNDS = 100, 10
_SHAPE_TOLERANCE = {4: 1e-3, 8: 1e-6}  # on the relative change in a round, by the dtype's size in bytes

type _Carry = tuple[SolverResult, CoxReidTerms, Array, Array]  # then whether to continue, and the round's index


def compute_leverages(design: DesignOperator, weights: Array, fixed_mask: Array) -> Array:
    """Return the diagonal of the hat matrix, as the gradient of log det(X'WX) in log `weights`."""
    gram, pull_back = jax.vjp(design.compute_gram, weights)
    return weights * pull_back(factorize_symmetric(gram, fixed_mask).compute_inverse())[0]


def solve_cox_reid(
    family: Family, data: ModelData, start: Parameters, fixed_mask: Array, options: SolverOptions
) -> SolverResult:
    """Alternate `run_solver` with an update of the means and leverages, until the shape converges."""
    scales = compute_scales(family, data)

    def run_round(carry: _Carry) -> _Carry:
        previous, adjustment, _, round_index = carry
        result = run_solver(family, data._replace(adjustment=adjustment), previous.point, fixed_mask, options, scales)
        eta, shape = compute_eta(data, result.point), result.point.shape
        assert shape is not None
        working_weights = apply_weights(
            data.weights, compute_row_information(family.with_shape(shape), data.y, eta, observed=False)
        )
        change = jnp.abs(shape - previous.point.shape) / (shape + 1 / scales.mean_response)
        is_changing = (result.status == Status.OK) & (
            (round_index == 0) | (change > _SHAPE_TOLERANCE[shape.dtype.itemsize])
        )
        result = result._replace(status=jnp.where(is_changing, int(Status.NOT_CONVERGED), result.status))
        updated = CoxReidTerms(family.link.mean(eta), compute_leverages(data.design, working_weights, fixed_mask))
        # With few residual degrees of freedom, the undamped fixed-point iteration can cycle.
        damping = jnp.where(round_index < _UNDAMPED_ROUNDS, 0, 0.5).astype(shape.dtype)
        adjustment = jax.tree.map(lambda new, old: new + damping * (old - new), updated, adjustment)
        return result, adjustment, is_changing & (round_index < _MAX_ROUNDS), round_index + 1

    # The first round uses leverages proportional to the weights, and the mean response as every mean.
    uniform_leverages = data.weights * (jnp.sum(~fixed_mask) / data.weights.sum())
    zero, integer_zero = jnp.zeros_like(scales.mean_response), jnp.zeros((), jnp.int32)
    initial = (
        SolverResult(start, zero, integer_zero, integer_zero, zero),
        CoxReidTerms(jnp.full_like(uniform_leverages, scales.mean_response), uniform_leverages),
    )
    return lax.while_loop(lambda carry: carry[2], run_round, (*initial, jnp.ones((), bool), integer_zero))[0]
