"""Predictions, with their standard errors and intervals."""

from typing import Literal

import numpy as np
import pandas as pd

from jaxglm.errors import check_choice
from jaxglm.families import Family
from jaxglm.inference.covariance import Covariance, compute_critical_value
from jaxglm.inference.distribution import compute_mode
from jaxglm.inference.prediction_limits import compute_prediction_limits, compute_tabulated_limits
from jaxglm.inference.prediction_rows import PredictionRows, shift_eta
from jaxglm.rowwise.evaluation import compute_means, compute_predictor_values, differentiate_predictor_value

# A family with several linear predictors also accepts their names, which a subclass of `Density` defines freely.
type PredictionType = Literal["response", "link", "mode", "count", "zero"]
type IntervalType = Literal["confidence", "prediction"]


def compute_predictions(
    rows: PredictionRows,
    kind: PredictionType | str,
    se: bool,
    interval: IntervalType | None,
    level: float,
    covariance: Covariance,
) -> pd.Series | pd.DataFrame:
    """Return predictions of type `kind`: a Series, or a DataFrame if `se` or `interval` adds columns."""
    family = rows.estimate.family
    links = family.predictor_links
    predictor_names = list(links) if len(links) > 1 or "count" in links else []
    check_choice("type", kind, ("response", "link", "mode", *predictor_names))
    if interval is not None:
        check_choice("interval", interval, ("confidence", "prediction"))
    if kind == "mode" and se:
        raise ValueError("type='mode' does not support se=True; use type='response'.")
    if kind != "response" and interval == ("confidence" if kind == "mode" else "prediction"):
        raise ValueError(f"type={kind!r} does not support interval={interval!r}; use type='response'.")
    eta = rows.unmasked_eta if kind == "link" else rows.eta
    values = compute_mode(rows) if kind == "mode" else _evaluate_quantity(family, kind, eta)
    if not se and interval is None:
        return pd.Series(values, rows.labels, name="fit", copy=True)

    if len(predictor_names) > 1 or kind in predictor_names:
        columns = _apply_delta_method(rows, eta, kind, covariance, level) if kind != "mode" else {}
        if interval == "prediction":
            columns["lower"], columns["upper"] = compute_tabulated_limits(rows, level)
        names = ["se"] * se + ["lower", "upper"] * (interval is not None)
        return pd.DataFrame({"fit": values} | {name: columns[name] for name in names}, rows.labels)

    columns, link_se = {"fit": values}, rows.compute_link_se(covariance)
    if se:
        columns["se"] = link_se if kind == "link" else link_se * np.abs(rows.mean_derivative)
    if interval == "confidence":
        margin = compute_critical_value(level, covariance.df) * link_se
        if kind == "link":
            limits = [eta - margin, eta + margin]
        else:
            limits = [compute_means(family, shift_eta(family, eta, sign * margin)) for sign in (-1, 1)]
        columns["lower"], columns["upper"] = np.minimum(*limits), np.maximum(*limits)
    elif interval == "prediction":
        columns["lower"], columns["upper"] = compute_prediction_limits(rows, link_se, level, covariance.df)
    return pd.DataFrame(columns, rows.labels)


def _evaluate_quantity(family: Family, kind: str, eta: np.ndarray) -> np.ndarray:
    """Return the quantity `kind` at `eta`. `"link"` is the first linear predictor."""
    if kind == "link":
        return np.atleast_2d(eta)[0]
    if kind == "response":
        return compute_means(family, eta)
    return compute_predictor_values(family, eta)[list(family.predictor_links).index(kind)]


def _differentiate_quantity(rows: PredictionRows, kind: str) -> np.ndarray:
    """Return the derivatives of the quantity `kind` in the linear predictors, in the shape of eta."""
    family = rows.estimate.family
    if kind == "link":
        derivatives = np.zeros(rows.unmasked_eta.shape)
        np.atleast_2d(derivatives)[0] = 1
        return derivatives
    if kind == "response":
        return rows.mean_derivative
    return differentiate_predictor_value(family, rows.eta, list(family.predictor_links).index(kind))


def _apply_delta_method(
    rows: PredictionRows, eta: np.ndarray, kind: str, covariance: Covariance, level: float
) -> dict[str, np.ndarray]:
    """Return the columns `se`, `lower` and `upper` for the quantity `kind` of a multi-predictor family.

    The limits are symmetric on the link scale if the quantity depends on one linear predictor, and otherwise on the
    log scale.
    """
    family, critical_value = rows.estimate.family, compute_critical_value(level, covariance.df)
    value, derivatives = _evaluate_quantity(family, kind, eta), _differentiate_quantity(rows, kind)
    se = np.where(np.isfinite(value), rows.compute_delta_se(derivatives, covariance), np.nan)
    active_indices = np.flatnonzero(np.nan_to_num(np.atleast_2d(derivatives)).any(axis=1))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if len(active_indices) == 1:
            index, limits = active_indices[0], []
            center, margin = np.atleast_2d(eta)[index], critical_value * se / np.atleast_2d(derivatives)[index]
            is_bounded = index == 0 and kind != "link"
            for shift in (-margin, margin):
                shifted = eta.copy()
                np.atleast_2d(shifted)[index] = shift_eta(family, center, shift) if is_bounded else center + shift
                limits.append(_evaluate_quantity(family, kind, shifted))
        else:
            limits = [value * np.exp(sign * critical_value * se / value) for sign in (-1, 1)]
    return {"se": se, "lower": np.minimum(*limits), "upper": np.maximum(*limits)}
