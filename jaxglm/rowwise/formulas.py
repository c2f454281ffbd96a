"""The elementwise JAX functions of a fitted model, which `evaluation` compiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxglm.arrays import AnyArray
from jaxglm.families import Family
from jaxglm.families.base import Eta
from jaxglm.solver.likelihood import (
    compute_partials,
    compute_row_information,
    compute_row_scores,
    differentiate_elementwise,
)
from jaxglm.solver.loop import compute_initial_eta


class RowValues(NamedTuple):
    """The mean and the likelihood terms of each row."""

    mean: AnyArray
    unit_deviance: AnyArray
    saturated: AnyArray  # the log-density at mu = y


class RowDerivatives(NamedTuple):
    """Derivatives in eta by row, at weight and dispersion 1."""

    mean: AnyArray
    score: AnyArray
    expected: AnyArray  # information
    observed: AnyArray  # information


def compute_means(family: Family, eta: Array) -> Array:
    """Return the means at `eta`, including the limits that separation and boundaries produce."""
    mean = family.mean(eta)
    for endpoint, endpoint_eta in family.boundary_etas.items():
        mean = jnp.where(eta == endpoint_eta, endpoint, mean)
    return mean


def compute_mean_derivatives(family: Family, eta: Eta) -> Eta:
    """Return the derivatives of the means in `eta`, or 0 where it is infinite."""
    return jax.tree.map(
        lambda values, derivative: jnp.where(jnp.isinf(values), 0, derivative), eta, compute_partials(family.mean, eta)
    )


def differentiate_means(family: Family, eta: Eta) -> tuple[Array, Eta]:
    """Return the means and their gradients in `eta`."""
    return compute_means(family, eta), compute_mean_derivatives(family, eta)


def differentiate_means_twice(family: Family, eta: Eta) -> tuple[Array, Eta, Eta]:
    """Return the means, and their gradients and Hessians in `eta`, which are 0 where it is infinite."""
    hessian = compute_partials(lambda eta: compute_partials(family.mean, eta), eta)
    is_infinite = jnp.isinf(jnp.stack(jax.tree.leaves(eta))).any(axis=0)
    return *differentiate_means(family, eta), jax.tree.map(lambda values: jnp.where(is_infinite, 0, values), hessian)


def differentiate_predictor_values(family: Family, eta: Eta) -> Eta:
    """Return the derivatives of `compute_predictor_values` in each linear predictor of `eta`."""
    return compute_partials(family.compute_predictor_values, eta)


def compute_link_margins(family: Family, mean: Array, margin: Array) -> tuple[Array, Array]:
    """Transform `mean` and its `margin` of error to the link scale, by the delta method."""
    eta = family.link.predictor(mean)
    return eta, margin / jnp.abs(differentiate_elementwise(family.link.mean)(eta))


def invert_link(family: Family, eta: Array) -> Array:
    """Apply the inverse link of the first linear predictor to `eta`."""
    return family.link.mean(eta)


def evaluate_rows(family: Family, y: Array, eta: Array, weights: Array, dispersion: Array) -> RowValues:
    """Return the `RowValues` at `eta`, which may be infinite. The deviance is NaN outside `family.eta_range`."""
    deviance = family.unit_deviance(y, eta)
    if family.has_saturated_model:
        low, high = family.eta_range
        deviance = jnp.where((eta < low) | (eta > high), jnp.nan, jnp.maximum(deviance, 0))
    for endpoint, endpoint_eta in family.boundary_etas.items():
        deviance = jnp.where(eta == endpoint_eta, jnp.where(y == endpoint, 0, jnp.inf), deviance)
    return RowValues(compute_means(family, eta), deviance, family.saturated(y, weights, dispersion))


def differentiate_rows(family: Family, y: Array, eta: Array) -> RowDerivatives:
    """Return the `RowDerivatives` at `eta`. The score and information are 0 where the mean is a support endpoint."""
    derivatives = (
        compute_row_scores(family, y, eta),
        *(compute_row_information(family, y, eta, is_observed) for is_observed in (False, True)),
    )
    mean_derivative = compute_mean_derivatives(family, eta)
    if isinstance(eta, tuple):
        return RowDerivatives(mean_derivative, *derivatives)
    low, high = family.eta_range
    is_interior = (low < eta) & (eta < high)
    return RowDerivatives(mean_derivative, *(jnp.where(is_interior, values, 0) for values in derivatives))


def compute_shape_scores(family: Family, y: Array, eta: Array, shape: Array) -> Array:
    """Return the derivative in `shape` of each row's log-likelihood."""
    return -differentiate_elementwise(
        lambda shape: family.with_shape(shape).loss(y, eta) + family.with_shape(shape).compute_shape_loss(y)
    )(shape)


def evaluate_rows_and_null(
    family: Family, y: Array, eta: Array, weights: Array, dispersion: Array, average: Array
) -> tuple[RowValues, Array]:
    """Return `evaluate_rows` and the unit deviances at mu = `average`, in one program because a summary needs both."""
    if family.has_saturated_model:
        null_deviance = family.unit_deviance(y, family.link.predictor(average))
    else:
        null_deviance = y * jnp.nan
    return evaluate_rows(family, y, eta, weights, dispersion), null_deviance


def compute_predictor_values(family: Family, eta: Array) -> tuple[Array, ...]:
    """Return the distribution parameter that each linear predictor in `eta` models."""
    return family.compute_predictor_values(eta)


def compute_variances(family: Family, eta: Array) -> Array:
    """Return the variance of each response at `eta`, at weight and dispersion 1."""
    return family.compute_response_variance(eta)


def compute_initial_rows(family: Family, y: Array, average: Array) -> tuple[Array, Array]:
    """Return the initial eta of IRLS, given the `average` of `y`, and each row's expected information there."""
    eta = compute_initial_eta(family, y, average)
    return eta, compute_row_information(family, y, eta, False)
