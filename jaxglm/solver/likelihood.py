"""The loss of a model and its derivatives, by automatic differentiation of the family's loss in each row.

Each total is a sum over rows, so the results for blocks or shards of the data can be added.
"""

from collections.abc import Callable
from math import isinf
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxglm.arrays import AnyArray
from jaxglm.families import Family
from jaxglm.families.base import Eta
from jaxglm.families.elementary import log
from jaxglm.linalg.operators import DesignOperator, RowValues


class ResponseCounts(NamedTuple):
    """The unique responses and their summed weights, so that terms without eta are evaluated once for each value."""

    values: AnyArray
    weights: AnyArray


class CoxReidTerms(NamedTuple):
    """The values of each row that are constant within a round of the Cox-Reid adjustment."""

    means: Array
    leverages: Array


class ModelData(NamedTuple):
    """One model's rows. A row of weight zero has no effect, whatever finite values it holds."""

    design: DesignOperator
    y: AnyArray
    weights: AnyArray
    offset: AnyArray
    response_counts: ResponseCounts | None = None
    initial_eta_shift: AnyArray | None = None  # the initial eta minus the eta of the initial coefficients
    null_eta: AnyArray | None = None  # the X @ coef of the null model, a scalar
    restart_from_null: AnyArray = False  # whether the first step regresses `null_eta`, not the working response
    adjustment: CoxReidTerms | None = None
    is_shared_except_weights: bool | None = (
        None  # True if the models of a batch share everything else, parameters included
    )

    def weight_rows(self, values: RowValues) -> RowValues:
        """Return `apply_weights` of this model's weights and `values`."""
        # Without the barrier, XLA recomputes shared values for each model of a batch.
        return apply_weights(
            self.weights, lax.optimization_barrier(values) if self.is_shared_except_weights else values
        )


class Parameters(NamedTuple):
    """A point in parameter space.

    IRLS starts from an eta near the response, which is outside the column space. `shift_fraction` is the fraction of
    `ModelData.initial_eta_shift` still applied. A full step sets it to 0; halved steps keep the means valid.
    """

    coef: AnyArray
    shape: AnyArray | None = None
    shift_fraction: AnyArray | None = None


class LossAndScore(NamedTuple):
    """The loss at a point, and the scores, which are its negated gradient."""

    loss: Array
    score: Array
    shape_score: Array | None = None
    shape_loss: Array | None = None  # the part that depends on the shape and the response alone


class Hessian(NamedTuple):
    """The second derivatives of the loss, in blocks."""

    coef: Array
    cross: Array | None = None
    shape: Array | None = None


def differentiate_elementwise[Result](function: Callable[[Array], Result]) -> Callable[[Array], Result]:
    """Return the derivative of an elementwise `function`, by forward mode."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def compute_partials(function: Callable[[Eta], RowValues], eta: Eta) -> RowValues:
    """Return the derivative of an elementwise `function` at `eta`, or a tuple with one for each predictor."""
    if not isinstance(eta, tuple):
        return differentiate_elementwise(function)(eta)

    def differentiate_predictor(index: int) -> RowValues:
        return differentiate_elementwise(lambda x: function((*eta[:index], x, *eta[index + 1 :])))(eta[index])

    return tuple(map(differentiate_predictor, range(len(eta))))


def apply_weights(weights: Array, values: RowValues) -> RowValues:
    """Return `weights * values`, with 0 in rows of weight zero even if the value is not finite."""
    return jax.tree.map(lambda leaf: weights * jnp.where((weights == 0) & ~jnp.isfinite(leaf), 0, leaf), values)


def compute_eta(data: ModelData, point: Parameters) -> Eta:
    """Return the linear predictor at `point`, including the offset and any remaining initial shift."""
    eta = data.design.matvec(point.coef)
    if isinstance(eta, tuple):
        return tuple(product + offset for product, offset in zip(eta, data.offset, strict=True))
    eta += data.offset
    if point.shift_fraction is None or data.initial_eta_shift is None:
        return eta
    return eta + point.shift_fraction * data.initial_eta_shift


def compute_row_scores(family: Family, y: Array, eta: Eta) -> RowValues:
    """Return the derivative in `eta` of each row's log-likelihood, at weight 1 and dispersion 1."""
    return compute_partials(lambda eta: -family.loss(y, eta), eta)


def compute_row_information(family: Family, y: Array, eta: Eta, observed: Array | bool) -> RowValues:
    """Return each row's `observed` or expected information about `eta`, or about each pair of predictors.

    A GLM's loss is linear in `y`, so the expectation is its value at y = mu. Other families always give the observed.
    """
    if family.has_expected_information:
        y = jnp.where(observed, y, family.mean(eta))
    return compute_partials(lambda eta: compute_partials(lambda eta: family.loss(y, eta), eta), eta)


def _compute_row_loss(family: Family, y: Array, eta: Array) -> Array:
    """Return each row's loss, which is infinite outside `family.eta_range`."""
    low, high = family.eta_range
    loss = family.loss(y, eta)
    return loss if isinf(low) and isinf(high) else jnp.where((low < eta) & (eta < high), loss, jnp.inf)


def _sum_shape_derivatives(family: Family, data: ModelData, eta: Eta, shape: Array, order: int) -> Array:
    """Return the derivative of the loss in `shape` of some `order`. Order 0 omits the term that depends on `eta`."""
    responses = data
    if data.response_counts is not None:
        responses = data._replace(y=data.response_counts.values, weights=data.response_counts.weights)
    terms: list[tuple[ModelData, Callable[[Array], Array]]] = [
        (responses, lambda shape: family.with_shape(shape).compute_shape_loss(responses.y))
    ]
    if order:
        terms.append((data, lambda shape: family.with_shape(shape).loss(data.y, eta)))
    if data.adjustment is not None:
        # log det(X'WX) / 2, linearized in log W about the fit that gave the leverages.
        means, leverages = data.adjustment
        terms.append(
            (data._replace(weights=leverages), lambda shape: -log(family.with_shape(shape).variance(means)) / 2)
        )
    for _ in range(order):
        terms = [(rows, differentiate_elementwise(term)) for rows, term in terms]
    sums = [rows.weight_rows(term(shape)).sum() for rows, term in terms]
    return jnp.asarray(sum(sums))


def compute_loss_and_score(family: Family, data: ModelData, point: Parameters, eta: Eta | None = None) -> LossAndScore:
    """Return the loss and the scores at `point`. Pass `eta` if it is already computed."""
    eta = compute_eta(data, point) if eta is None else eta
    family_at_shape = family.with_shape(point.shape)
    loss = data.weight_rows(_compute_row_loss(family_at_shape, data.y, eta)).sum()
    scores = compute_row_scores(family_at_shape, data.y, eta)
    if point.shift_fraction is not None and data.initial_eta_shift is not None:
        information = compute_row_information(family_at_shape, data.y, eta, observed=False)
        # A full step removes the shift, so the coefficients must absorb it, as with the IRLS working response.
        scores += point.shift_fraction * data.initial_eta_shift * information
        if data.null_eta is not None:
            is_restart = (point.shift_fraction == 1) & data.restart_from_null
            scores = jnp.where(is_restart, data.null_eta * information, scores)
    score = data.design.rmatvec(data.weight_rows(scores))
    if point.shape is None:
        return LossAndScore(loss, score)
    shape_score = -_sum_shape_derivatives(family, data, eta, point.shape, order=1)
    shape_loss = _sum_shape_derivatives(family, data, eta, point.shape, order=0)
    return LossAndScore(loss + shape_loss, score, shape_score, shape_loss)


def compute_hessian(
    family: Family, data: ModelData, point: Parameters, observed: Array | bool, eta: Eta | None = None
) -> Hessian:
    """Return the `observed` or expected information at `point`. The shape's diagonal entry is always observed."""
    eta = compute_eta(data, point) if eta is None else eta
    information = compute_row_information(family.with_shape(point.shape), data.y, eta, observed)
    gram = data.design.compute_gram(data.weight_rows(information))
    if point.shape is None:
        return Hessian(gram)
    differentiate = differentiate_elementwise(lambda shape: compute_row_scores(family.with_shape(shape), data.y, eta))
    mixed = differentiate(point.shape)
    cross = -data.design.rmatvec(data.weight_rows(mixed)) * (observed if family.has_expected_information else True)
    return Hessian(gram, cross, _sum_shape_derivatives(family, data, eta, point.shape, order=2))
