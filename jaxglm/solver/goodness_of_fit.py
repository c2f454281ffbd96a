"""The deviance and Pearson's statistic."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxglm.families import Family
from jaxglm.solver.likelihood import ModelData, Parameters, apply_weights, compute_eta


class GoodnessOfFit(NamedTuple):
    """The deviance and Pearson's chi-squared statistic, at dispersion 1."""

    deviance: Array
    pearson: Array


def compute_goodness_of_fit(family: Family, data: ModelData, point: Parameters) -> GoodnessOfFit:
    """Return the deviance and Pearson's statistic of `data` at `point`."""
    family, eta = family.with_shape(point.shape), compute_eta(data, point)
    residual = data.y - family.mean(eta)
    pearson = jnp.where(
        residual == 0, 0, residual**2 / family.compute_response_variance(eta)
    )  # V is 0 at a boundary mean
    return GoodnessOfFit(
        *(apply_weights(data.weights, values).sum() for values in (family.unit_deviance(data.y, eta), pearson))
    )
