"""The test of whether float32 rounding of the linear predictor is negligible relative to the sampling error."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm.arrays import AnyArray
from jaxglm.families import Family
from jaxglm.solver.likelihood import ModelData, Parameters, apply_weights, compute_eta, compute_row_information

_MAX_ROW_ERROR = 1e-4  # in standard deviations of a response
_MAX_COEFFICIENT_ERROR = 1e-2  # in standard errors


def compute_rounding_statistic(family: Family, data: ModelData, point: Parameters) -> Array:
    """Return the Pearson statistic that the rounding errors of the first linear predictor would give alone."""
    eta = compute_eta(data, point)
    information = compute_row_information(family.with_shape(point.shape), data.y, eta, observed=False)
    first_eta, first_information = (jax.tree.leaves(values)[0] for values in (eta, information))
    magnitude = jnp.abs(first_eta) + jnp.abs(jnp.atleast_2d(data.offset)[0]) + (0 if family.link.has_units else 1)
    error = magnitude * jnp.finfo(first_eta.dtype).epsneg
    return apply_weights(data.weights, jnp.square(error) * jnp.abs(first_information)).sum()


def is_rounding_negligible(family: Family, statistic: AnyArray, pearson: AnyArray, row_count: AnyArray) -> AnyArray:
    """Compare the result of `compute_rounding_statistic` with the residual variation of `row_count` rows."""

    def is_negligible_relative_to(variation: AnyArray) -> AnyArray:
        is_small = (statistic < _MAX_ROW_ERROR**2 * variation) & (variation < jnp.inf)  # false if variation underflows
        return is_small & (statistic * row_count <= _MAX_COEFFICIENT_ERROR**2 * variation)

    is_negligible = is_negligible_relative_to(pearson) if family.has_saturated_model else True
    return is_negligible & (family.estimates_dispersion or is_negligible_relative_to(row_count))
