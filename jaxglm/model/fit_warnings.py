"""The warnings of a fit, which are emitted when it is computed and repeated in its summary."""

from typing import NamedTuple

import numpy as np

from jaxglm.errors import BoundaryWarning, ConvergenceWarning, GLMWarning, SeparationWarning, Status, format_list
from jaxglm.families import ZeroInflated
from jaxglm.families.links import SATURATED_ETA
from jaxglm.model.estimate import Estimate
from jaxglm.recovery.divergence import BoundaryLimit

_MAX_SAFE_ETA = 300.0  # exp(eta) ** 2 overflows at 355
_SHAPE_DIVERGENCES: dict[str | None, str] = {"theta": "theta runs to 0", "phi": "phi runs to infinity"}


class FitWarning(NamedTuple):
    """A warning's message and class."""

    message: str
    category: type[GLMWarning]


def collect_warnings(estimate: Estimate) -> list[FitWarning]:
    """Return a warning for each of non-convergence, separation and a boundary solution that applies to `estimate`."""
    warnings = []
    separation, active_set, row_count = estimate.separation, estimate.active_set, len(estimate.model.y)
    if not estimate.converged:
        warnings.append(FitWarning(_describe_nonconvergence(estimate), ConvergenceWarning))
    if isinstance(separation, BoundaryLimit) or (estimate.status == Status.BOUNDARY and active_set is None):
        return [*warnings, FitWarning(_describe_divergence(estimate), BoundaryWarning)]
    if separation is not None:
        warnings.append(
            FitWarning(_describe_separation(estimate, separation.is_separated[:row_count]), SeparationWarning)
        )
    if active_set is not None:
        warnings.append(FitWarning(_describe_active_set(estimate, active_set[:row_count]), BoundaryWarning))
    return warnings


def _describe_nonconvergence(estimate: Estimate) -> str:
    with np.errstate(all="ignore"):
        abs_eta = np.abs(np.atleast_2d(estimate.eta))
    is_extreme = (np.isfinite(abs_eta) & (abs_eta > _MAX_SAFE_ETA)).any(axis=0) & (estimate.model.weights > 0)
    if is_extreme.any() and not estimate.family.link.has_units:
        advice = (
            f"The fitted mean is too extreme to work with in {_format_rows(estimate, is_extreme)}. "
            "If a predictor there is a typing error or a missing-value code, correct it or set it to NaN."
        )
    elif estimate.family.supports_irls:
        advice = "The likelihood may have no maximum with this link: try the default link, and check for outliers."
    else:
        advice = "The likelihood may have no maximum: try fewer terms. A log-density must be finite at its `starts`."
    return f"The fit did not converge in {estimate.n_iter} iterations, so its values are not estimates. {advice}"


def _describe_divergence(estimate: Estimate) -> str:
    """Describe a maximum at an infinite shape parameter, or at an infinite linear predictor of a density family."""
    family, active_set, has_weight = estimate.family, estimate.active_set, estimate.model.weights > 0
    if active_set is None:
        divergence = _SHAPE_DIVERGENCES.get(family.shape_name, "a parameter runs to a bound of its range")
        return (
            f"The maximum lies on the boundary: the likelihood keeps increasing as {divergence}. The fitted values are "
            "near their limit, but the coefficients that diverge with it, and their standard errors, are unreliable."
        )
    if not active_set.any():
        return f"The rows that inform each part of the model do not determine {_format_nonfinite_terms(estimate)}."
    eta = np.atleast_2d(estimate.eta)[:, has_weight]
    masks_by_limit = {"-inf": eta < -SATURATED_ETA / 2, "inf": eta > SATURATED_ETA / 2}
    if isinstance(family, ZeroInflated) and masks_by_limit["-inf"][1].all():
        return (
            "The maximum lies on the boundary: the zero part vanishes, because the count part accounts for all the "
            f"zeros. The count coefficients are those of the plain {family.count.name} model, so fit that."
        )
    divergences = [
        f"the {name} part runs to {limit}"
        for index, name in enumerate(family.predictor_links)
        for limit, is_at_limit in masks_by_limit.items()
        if is_at_limit[index].any()
    ]
    return (
        f"The maximum lies on the boundary: in {_format_rows(estimate, active_set[: len(has_weight)])}, "
        f"{' or '.join(divergences) or 'a part runs to infinity'} on the scale of its link. There is no finite "
        f"estimate for {_format_nonfinite_terms(estimate)}. The other coefficients are those of that limit. "
        "Give that part fewer terms."
    )


def _describe_separation(estimate: Estimate, is_separated: np.ndarray) -> str:
    return (
        f"Separation: the predictors separate {_format_rows(estimate, is_separated)}, in which "
        f"{estimate.model.response_name!r} is {_format_responses(estimate, is_separated)}, and fit them exactly. "
        f"There is no finite estimate for {_format_nonfinite_terms(estimate)}. The other coefficients come from the "
        "remaining rows. Merge or drop the levels or terms involved, or use confint() for one-sided limits."
    )


def _describe_active_set(estimate: Estimate, active_set: np.ndarray) -> str:
    return (
        f"The maximum lies on the boundary: the fitted mean is {_format_responses(estimate, active_set)} in "
        f"{_format_rows(estimate, active_set)}. Standard errors take those means as known, so tests and Wald "
        f"intervals are unreliable. The {estimate.family.default_link.name} link has no such boundary."
    )


def _format_nonfinite_terms(estimate: Estimate) -> str:
    names = np.array(estimate.model.observations.design.names)
    return format_list(names[~np.isfinite(estimate.coef) & ~estimate.is_unidentified], max_items=12)


def _format_responses(estimate: Estimate, row_mask: np.ndarray) -> str:
    return " or ".join(f"{value:g}" for value in np.unique(estimate.model.y[row_mask]))


def _format_rows(estimate: Estimate, row_mask: np.ndarray) -> str:
    """Return the number of rows in `row_mask`, with the factor levels that select them or else their labels."""
    observations, has_zero_weight = estimate.model.observations, estimate.model.weights == 0
    empty_levels = set(observations.design.describe_rows(has_zero_weight))
    levels = [
        level for level in observations.design.describe_rows(row_mask | has_zero_weight) if level not in empty_levels
    ]
    if levels and not row_mask.all():
        description = f"all those with {format_list(levels)}"
    else:
        description = format_list(observations.labels[row_mask])
    row_count = int(row_mask.sum())
    return f"{row_count:,} row{'s' * (row_count > 1)} ({description})"
