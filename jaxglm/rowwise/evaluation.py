"""Evaluation of `formulas` on NumPy arrays of any length, in blocks of two fixed lengths to limit compilation."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxglm import tuning
from jaxglm.families import Family
from jaxglm.rowwise import formulas
from jaxglm.runtime.compilation import CompiledFunction
from jaxglm.runtime.threads import map_parallel

type RowArgument = np.ndarray | float  # a value for each row, or one for all rows


def _apply_to_block(block: jax.Array, function: Callable[..., object], structure: PyTreeDef) -> jax.Array:
    """Call `function` on the arguments of `structure` whose leaves are the rows of `block`, and stack the results."""
    return jnp.stack(jax.tree.leaves(function(*structure.unflatten(list(block)))))


_run_block = CompiledFunction(_apply_to_block)


def _map_rows(function: Callable[..., object], family: Family, *arguments: RowArgument) -> np.ndarray:
    """Return the stacked results of the elementwise `function(family, *arguments)`: (results, rows).

    A two-dimensional argument holds several linear predictors, and is passed as a tuple of vectors.
    """
    pytrees = (tuple(np.asarray(value)) if getattr(value, "ndim", 0) == 2 else value for value in arguments)
    leaves, structure = jax.tree.flatten([family.get_compiled_equivalent(), *pytrees])
    row_count = next((len(leaf) for leaf in leaves if np.ndim(leaf)), 1)
    is_short = row_count <= 8 * tuning.SHORT_ROWWISE_BLOCK
    block_size = tuning.SHORT_ROWWISE_BLOCK if is_short else tuning.LONG_ROWWISE_BLOCK

    def evaluate_block(start: int) -> np.ndarray:
        block = np.zeros((len(leaves), block_size))  # one array, so that all leaves take one transfer
        length = min(block_size, row_count - start)
        for destination, leaf in zip(block, leaves, strict=True):
            destination[:length] = leaf[start : start + block_size] if np.ndim(leaf) else leaf
        return _run_block(block, function=function, structure=structure)[:, :length]

    return np.concatenate(list(map_parallel(evaluate_block, range(0, max(row_count, 1), block_size))), axis=1)


def compute_means(family: Family, eta: np.ndarray) -> np.ndarray:
    """Return the means at `eta`, which may be infinite."""
    return _map_rows(formulas.compute_means, family, eta)[0]


def compute_mean_derivatives(family: Family, eta: np.ndarray) -> np.ndarray:
    """Return the derivatives of the means in `eta`, with its shape."""
    return _map_rows(formulas.compute_mean_derivatives, family, eta).reshape(eta.shape)


class MeanDerivatives(NamedTuple):
    """Means and their derivatives in the linear predictors, with the rows on the last axis."""

    mean: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray  # empty unless order is 2


def differentiate_means(family: Family, eta: np.ndarray, order: Literal[1, 2]) -> MeanDerivatives:
    """Return the means and their derivatives up to `order`, for `eta` of shape (linear predictors, rows)."""
    function = formulas.differentiate_means if order == 1 else formulas.differentiate_means_twice
    results, predictor_count = _map_rows(function, family, eta if len(eta) > 1 else eta[0]), len(eta)
    mean, gradient, hessian = np.split(results, [1, 1 + predictor_count])
    return MeanDerivatives(mean[0], gradient, hessian.reshape(-1, predictor_count, eta.shape[1]))


def differentiate_predictor_value(family: Family, eta: np.ndarray, predictor_index: int) -> np.ndarray:
    """Return the derivatives in `eta`, with its shape, of row `predictor_index` of `compute_predictor_values`."""
    derivatives = _map_rows(formulas.differentiate_predictor_values, family, eta)
    return derivatives[predictor_index :: len(family.predictor_links)].reshape(eta.shape)


def compute_link_margins(family: Family, mean: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Transform `mean` and its `margin` of error to the link scale: (2, rows)."""
    return _map_rows(formulas.compute_link_margins, family, mean, margin)


def invert_link(family: Family, eta: np.ndarray) -> np.ndarray:
    """Apply the inverse link of the first linear predictor to `eta`."""
    return _map_rows(formulas.invert_link, family, eta)[0]


def evaluate_rows(
    family: Family, y: RowArgument, eta: RowArgument, weights: RowArgument = 1, dispersion: RowArgument = 1
) -> formulas.RowValues:
    """Return the means, unit deviances and saturated log-likelihoods. The parameters of `family` may vary by row."""
    return formulas.RowValues(*_map_rows(formulas.evaluate_rows, family, y, eta, weights, dispersion))


def evaluate_rows_and_null(family: Family, *arguments: RowArgument) -> tuple[formulas.RowValues, np.ndarray]:
    """Return `evaluate_rows` and the null model's unit deviances. `arguments` end with the average response."""
    *rows, null_deviance = _map_rows(formulas.evaluate_rows_and_null, family, *arguments)
    return formulas.RowValues(*rows), null_deviance


def differentiate_rows(family: Family, y: RowArgument, eta: np.ndarray) -> formulas.RowDerivatives:
    """Return the mean derivatives, scores and information. Several linear predictors index the leading axes."""
    results, predictor_count = _map_rows(formulas.differentiate_rows, family, y, eta), len(family.predictor_links)
    if predictor_count == 1:
        return formulas.RowDerivatives(*results)
    mean, score, information = np.split(results, [predictor_count, 2 * predictor_count])
    return formulas.RowDerivatives(mean, score, *information.reshape(2, predictor_count, predictor_count, -1))


def compute_predictor_values(family: Family, eta: np.ndarray) -> np.ndarray:
    """Return the distribution parameter that each linear predictor in `eta` models: (predictors, rows)."""
    return _map_rows(formulas.compute_predictor_values, family, eta)


def compute_variances(family: Family, eta: np.ndarray) -> np.ndarray:
    """Return the variance of each response at `eta`, at weight and dispersion 1."""
    return _map_rows(formulas.compute_variances, family, eta)[0]


def compute_log_density(
    family: Family, y: RowArgument, eta: np.ndarray, trials: RowArgument = 1, dispersion: RowArgument = 1
) -> np.ndarray:
    """Return each row's log-likelihood of `y` at `eta`."""
    rows = evaluate_rows(family, y, eta, trials, dispersion)
    return rows.saturated - trials * rows.unit_deviance / (2 * dispersion)


def compute_shape_scores(family: Family, y: RowArgument, eta: np.ndarray, shape: float) -> np.ndarray:
    """Return each row's score for `shape`, or 0 where the first linear predictor is not finite."""
    scores = _map_rows(formulas.compute_shape_scores, family, y, eta, shape)[0]
    return np.where(np.isfinite(np.atleast_2d(eta)[0]), scores, 0)


def compute_initial_rows(family: Family, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the initial eta of IRLS and each row's expected information there: (2, rows)."""
    average = np.average(np.clip(y, *family.mean_range), weights=weights)
    return _map_rows(formulas.compute_initial_rows, family.with_shape(1 / average), y, average)
