"""The public kernel: pure functions that follow the caller's dtype and compose with JAX's transforms."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh
from jax.typing import ArrayLike, DTypeLike

from jaxglm.errors import Status, check_choice
from jaxglm.families import Family
from jaxglm.linalg.control import use_default_trace_settings
from jaxglm.linalg.operators import ColumnMajorOperator
from jaxglm.linalg.products import compute_whitening, matmul
from jaxglm.solver.likelihood import (
    LossAndScore,
    ModelData,
    Parameters,
    apply_weights,
    compute_eta,
    compute_hessian,
    compute_loss_and_score,
)
from jaxglm.solver.loop import SolverOptions, create_cold_start, run_solver
from jaxglm.solver.newton import compute_profile_score, factorize_hessian
from jaxglm.solver.shape_search import SolverResult

__all__ = ["KernelFit", "Status", "fit", "information", "score"]

type InformationKind = Literal["expected", "observed"]
type _Inputs = tuple[Family, ModelData, Array]


class KernelFit(NamedTuple):
    """The result of `fit`, as a pytree of arrays.

    Attributes
    ----------
    coef : jax.Array of shape (p,)
        The coefficients.
    deviance : jax.Array
        The residual deviance.
    n_iter : jax.Array
        The number of evaluations of the likelihood in the run that gave `coef`.
    status : jax.Array
        A `Status` code. 0 is `Status.OK`.
    theta, theta_se : jax.Array or None
        The negative binomial's theta and its standard error, if estimated. They are inf and NaN at the Poisson limit.
    phi : jax.Array or None
        The shape parameter of another family, if estimated.
    """

    coef: Array
    deviance: Array
    n_iter: Array
    status: Array
    theta: Array | None = None
    theta_se: Array | None = None
    phi: Array | None = None


@jax.transfer_guard("allow")  # default weights and family parameters are Python numbers
def _prepare_inputs(
    family: Family, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, offset: ArrayLike | None
) -> tuple[Family, Array, ModelData]:
    """Check the types and shapes of the arguments, and convert them to one floating-point dtype."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be a family object, such as jaxglm.Poisson(), got {family!r}.")
    if len(family.predictor_links) > 1:
        raise ValueError(f"family must have one linear predictor, but {family!r} has {len(family.predictor_links)}.")
    X, y = jnp.asarray(X), jnp.asarray(y)
    if X.ndim != 2 or y.shape != X.shape[:1]:
        raise ValueError(f"X must have shape (n, p) and y shape (n,), got {X.shape} and {y.shape}.")
    dtype = jnp.promote_types(jnp.result_type(X, y, 1.0), jnp.float32)
    X, y = X.astype(dtype), y.astype(dtype)
    weights, offset = (
        jnp.broadcast_to(jnp.asarray(default if value is None else value, dtype), y.shape)
        for value, default in ((weights, 1), (offset, 0))
    )
    family = jax.tree.map(lambda parameter: jnp.asarray(parameter, dtype), family)
    return family, X, ModelData(ColumnMajorOperator(X.T), y, weights, offset, restart_from_null=jnp.zeros((), bool))


def _compile[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Apply `jax.jit` to `function`, with automatic mesh axes: explicit axes reject sums over sharded rows."""

    @wraps(function)
    def call_on_mesh(*arguments: object) -> Result:
        shardings = (jax.typeof(leaf).sharding for leaf in jax.tree.leaves(arguments))
        mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
        if mesh is None:
            return function(*arguments)
        with use_abstract_mesh(mesh):
            return auto_axes(function, out_sharding=PartitionSpec())(*arguments)

    return jax.jit(call_on_mesh)


_compute_loss_and_score, _compute_hessian = _compile(compute_loss_and_score), _compile(compute_hessian)


@jax.custom_jvp
def _maximize_likelihood(family: Family, data: ModelData, fixed_mask: Array) -> SolverResult:
    start = create_cold_start(family, len(fixed_mask), data.y.dtype)
    return run_solver(family, data, start, fixed_mask, SolverOptions())


@_maximize_likelihood.defjvp
@use_default_trace_settings()
def _differentiate_maximum(primals: _Inputs, tangents: _Inputs) -> tuple[SolverResult, SolverResult]:
    """Apply the implicit function theorem to the score equations, without differentiating the iterations."""
    family, data, fixed_mask = primals
    maximum = _maximize_likelihood(*primals)
    point = maximum.point._replace(shift_fraction=None)
    score_tangent: LossAndScore = jax.jvp(partial(compute_loss_and_score, point=point), (family, data), tangents[:2])[1]
    hessian = factorize_hessian(compute_hessian(family, data, point, observed=True), fixed_mask)
    direction = hessian.compute_direction(score_tangent.score)
    coef, shape = direction.coef, None
    if point.shape is not None:
        assert hessian.shape is not None
        assert hessian.shape_sensitivity is not None
        is_interior = point.shape > 0
        profile_tangent = compute_profile_score(score_tangent, direction)
        shape = profile_tangent * (is_interior / jnp.where(is_interior, hessian.shape, 1))
        coef -= hessian.shape_sensitivity * shape
    zero_tangent = jax.tree.map(jax.custom_derivatives.zero_from_primal, maximum)
    return maximum, zero_tangent._replace(point=zero_tangent.point._replace(coef=coef, shape=shape))


@_compile
def _fit_whitened(family: Family, X: Array, data: ModelData) -> KernelFit:
    """Fit in a nearly orthonormal basis of `X`, and transform the coefficients back."""
    basis = compute_whitening(jax.lax.stop_gradient(data.design.compute_gram(data.weights / data.weights.sum())))
    data = data._replace(design=ColumnMajorOperator(matmul(basis.T, X.T)))
    maximum = _maximize_likelihood(family, data, jnp.zeros(len(basis), bool))
    point = maximum.point._replace(shift_fraction=None)
    unit_deviance = family.with_shape(point.shape).unit_deviance(data.y, compute_eta(data, point))
    low, high = family.support
    is_invalid = (data.weights < 0) | ((data.weights > 0) & ((data.y < low) | (data.y > high)))
    status = jnp.where(is_invalid.any(), int(Status.STALLED), maximum.status)
    result = KernelFit(
        matmul(basis, point.coef), apply_weights(data.weights, unit_deviance).sum(), maximum.n_iter, status
    )
    if family.shape_name != "theta" or point.shape is None:
        return result._replace(phi=point.shape)
    is_interior = point.shape > 0
    alpha = jnp.where(is_interior, point.shape, 1)
    shape_hessian = compute_hessian(family, data, point, observed=True).shape
    assert shape_hessian is not None
    shape_information = jnp.where(is_interior, shape_hessian, 1)
    return result._replace(
        theta=jnp.where(is_interior, 1 / alpha, jnp.inf),
        theta_se=jnp.where(is_interior, 1 / (alpha**2 * jnp.sqrt(shape_information)), jnp.nan),
    )


@use_default_trace_settings()
def fit(
    family: Family,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> KernelFit:
    """Fit a model by maximum likelihood.

    Derivatives with respect to the data and the family's parameters are implicit: they cost one linear solve, whatever
    the number of iterations. The recovery of `jaxglm.glm` does not run: after `Status.SEPARATION` or `Status.BOUNDARY`,
    the coefficients are the last iterate, not the limit.

    Parameters
    ----------
    family : Family
        A family object with one linear predictor, such as ``jaxglm.Poisson()``.
    X : array_like of shape (n, p)
        The design matrix. No intercept is added.
    y : array_like of shape (n,)
        The response. For the binomial family, the proportion of successes.
    weights : array_like of shape (n,), optional
        Prior weights, 1 by default. A row of weight 0 has no effect.
    offset : array_like of shape (n,), optional
        Added to the linear predictor, 0 by default.

    Returns
    -------
    KernelFit
        The estimates. Invalid data and failure to converge are reported in `status`, and raise nothing.

    Raises
    ------
    TypeError
        If `family` is not a family object.
    ValueError
        If the shapes of `X` and `y` do not match, or `family` has several linear predictors.

    Examples
    --------
    >>> import jaxglm as jg, numpy as np
    >>> X, y = np.ones((3, 1)), np.array([1, 2, 6])
    >>> result = jg.kernel.fit(jg.Poisson(), X, y)
    >>> round(float(np.exp(result.coef[0])), 4), int(result.status)
    (3.0, 0)
    """
    return _fit_whitened(*_prepare_inputs(family, X, y, weights, offset))


def _create_parameters(family: Family, coef: ArrayLike, dtype: DTypeLike) -> Parameters:
    if family.estimates_shape:
        raise ValueError(f"family must have a fixed shape, as in jaxglm.NegativeBinomial(theta=2), got {family!r}.")
    return Parameters(jnp.asarray(coef, dtype))


@use_default_trace_settings()
def score(
    family: Family,
    X: ArrayLike,
    y: ArrayLike,
    coef: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """Compute the gradient of the log-likelihood in the coefficients, at dispersion 1.

    Parameters
    ----------
    family : Family
        A family object with one linear predictor, such as ``jaxglm.Poisson()``. Any shape parameter must be given.
    X : array_like of shape (n, p)
        The design matrix. No intercept is added.
    y : array_like of shape (n,)
        The response. For the binomial family, the proportion of successes.
    coef : array_like of shape (p,)
        The coefficients at which to evaluate.
    weights : array_like of shape (n,), optional
        Prior weights, 1 by default. A row of weight 0 has no effect.
    offset : array_like of shape (n,), optional
        Added to the linear predictor, 0 by default.

    Returns
    -------
    jax.Array of shape (p,)
        The score at `coef`.

    Raises
    ------
    TypeError
        If `family` is not a family object.
    ValueError
        If the shapes of `X` and `y` do not match, or `family` has several linear predictors or an estimated shape.

    Examples
    --------
    >>> import jaxglm as jg, numpy as np
    >>> X, y = np.ones((3, 1)), np.array([1, 2, 6])
    >>> jg.kernel.score(jg.Poisson(), X, y, np.zeros(1)).tolist()
    [6.0]
    """
    family, X, data = _prepare_inputs(family, X, y, weights, offset)
    return _compute_loss_and_score(family, data, _create_parameters(family, coef, X.dtype)).score


@use_default_trace_settings()
def information(
    family: Family,
    X: ArrayLike,
    y: ArrayLike,
    coef: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    kind: InformationKind = "expected",
) -> Array:
    """Compute the information matrix of the coefficients, at dispersion 1.

    Parameters
    ----------
    family : Family
        A family object with one linear predictor, such as ``jaxglm.Poisson()``. Any shape parameter must be given.
    X : array_like of shape (n, p)
        The design matrix. No intercept is added.
    y : array_like of shape (n,)
        The response. For the binomial family, the proportion of successes.
    coef : array_like of shape (p,)
        The coefficients at which to evaluate.
    weights : array_like of shape (n,), optional
        Prior weights, 1 by default. A row of weight 0 has no effect.
    offset : array_like of shape (n,), optional
        Added to the linear predictor, 0 by default.
    kind : {"expected", "observed"}, default "expected"
        Fisher's information, or the negated Hessian of the log-likelihood. They are equal under a canonical link.

    Returns
    -------
    jax.Array of shape (p, p)
        The information at `coef`.

    Raises
    ------
    TypeError
        If `family` is not a family object.
    ValueError
        If the shapes of `X` and `y` do not match, or `family` has several linear predictors or an estimated shape,
        or `kind` is unknown.

    Examples
    --------
    >>> import jaxglm as jg, numpy as np
    >>> X, y = np.ones((3, 1)), np.array([1, 2, 6])
    >>> jg.kernel.information(jg.Poisson(), X, y, np.zeros(1)).tolist()
    [[3.0]]
    """
    check_choice("kind", kind, get_args(InformationKind.__value__))
    family, X, data = _prepare_inputs(family, X, y, weights, offset)
    return _compute_hessian(family, data, _create_parameters(family, coef, X.dtype), kind == "observed").coef
