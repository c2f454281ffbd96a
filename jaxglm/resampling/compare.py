"""Comparison of fits to the same data, by information criteria and cross-validation."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd

from jaxglm.arrays import Seed
from jaxglm.inference.hypothesis import require_same_data
from jaxglm.model import Estimate
from jaxglm.resampling.crossval import (
    SCORE_NAMES,
    CrossValidation,
    ScoreName,
    draw_folds,
    refit_folds,
    run_leave_one_out,
)
from jaxglm.resampling.losses import average_losses


def _has_comparable_deviances(estimates: Sequence[Estimate]) -> bool:
    """Return whether all `estimates` have the same unit deviance, with no estimated parameter in it."""
    families = [estimate.model.family for estimate in estimates]
    signatures = {
        (type(family).unit_deviance, getattr(family, "power", None), *family.get_arguments().values())
        for family in families
    }
    return len(signatures) == 1 and all(
        family.has_saturated_model and not family.estimates_shape for family in families
    )


def _cross_validate(estimates: Sequence[Estimate], cv: int | Literal["loo"], seed: Seed) -> list[CrossValidation]:
    """Cross-validate all `estimates` on the same folds."""
    if isinstance(cv, Integral):
        folds = draw_folds(max(estimates, key=lambda estimate: estimate.basis.rank), int(cv), seed)
        return [refit_folds(estimate, *folds) for estimate in estimates]
    if isinstance(cv, str) and cv == "loo":
        return [run_leave_one_out(estimate) for estimate in estimates]
    raise ValueError(f"cv must be 'loo' or a number of folds, not {cv!r}.")


def _stack_common_losses(results: Sequence[CrossValidation], score_name: ScoreName) -> np.ndarray:
    """Return the losses, (fits, held-out rows), with NaN in each row that any of `results` does not score."""
    losses = np.array([result._row_values[score_name] for result in results])
    has_score = [score_name != "log_score" or result._refits.estimate.model.has_likelihood for result in results]
    means = np.array([result._row_values["mean"] for result in results])
    is_unscored = np.isnan(means).any(axis=0) | np.isnan(losses[has_score]).any(axis=0)
    return np.where(is_unscored, np.nan, losses)


def _compute_paired_difference(
    losses: np.ndarray, best_losses: np.ndarray, weights: np.ndarray, multiplicities: np.ndarray
) -> tuple[float, float]:
    """Return the weighted mean of `losses - best_losses` and its standard error, which is NaN for an infinite mean."""
    is_scored = ~np.isnan(losses) & (weights > 0)
    losses, best_losses = losses[is_scored], best_losses[is_scored]
    weights, multiplicities = weights[is_scored], multiplicities[is_scored]
    if (observation_count := multiplicities.sum()) < 2:
        return np.nan, np.nan
    if np.array_equal(losses, best_losses):  # subtraction would give NaN for infinite losses
        return 0.0, 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        differences = losses - best_losses
        mean = np.average(differences, weights=multiplicities * weights)
        influence = weights * (differences - mean) / np.average(weights, weights=multiplicities)
        variance = multiplicities @ influence**2 / (observation_count - 1)
        return float(mean), float(np.sqrt(variance / observation_count))


def compare_estimates(
    estimates: Sequence[Estimate], labels: Sequence[str], cv: int | Literal["loo"] | None, seed: Seed
) -> pd.DataFrame:
    """Tabulate the information criteria of `estimates`. With `cv`, add held-out scores and sort by them."""
    require_same_data(estimates)
    table = pd.DataFrame(
        [(estimate.n_parameters, estimate.aic, estimate.bic, estimate.deviance) for estimate in estimates],
        pd.Index(labels, name="model"),
        ["parameters", "aic", "bic", "deviance"],
    )
    omitted_columns = [] if _has_comparable_deviances(estimates) else ["deviance"]
    if cv is None:
        return table.drop(columns=omitted_columns)

    results = _cross_validate(estimates, cv, seed)
    _, rows, multiplicities = results[0]._held_out
    losses: dict[str, np.ndarray] = {name: _stack_common_losses(results, name) for name in SCORE_NAMES}
    weights = dict.fromkeys(losses, np.ones(len(rows)))  # the deviance and the log score already include the weights
    mse_name = "mse"
    if ((prior_weights := estimates[0].model.prior_weights[rows]) != 1).any():
        mse_name = "weighted_mse"
        losses[mse_name], weights[mse_name] = losses["mse"], prior_weights
    scores = {
        name: [average_losses(fit_losses, multiplicities * weights[name]) for fit_losses in losses[name]]
        for name in losses
    }

    criterion = "log_score" if all(estimate.model.has_likelihood for estimate in estimates) else mse_name
    order = np.lexsort([scores[mse_name], scores[criterion]])
    table = table.drop(columns="deviance").assign(**scores)
    table[[f"{criterion}_diff", f"{criterion}_diff_se"]] = [
        _compute_paired_difference(fit_losses, losses[criterion][order[0]], weights[criterion], multiplicities)
        for fit_losses in losses[criterion]
    ]
    return table.drop(columns=omitted_columns).iloc[order]
