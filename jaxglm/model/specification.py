"""The specification of a model: observations whose response has been validated for a family."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxglm.design import Observations, Response
from jaxglm.design.columns import reduce_any_by_row
from jaxglm.design.frames import raise_for_rows
from jaxglm.errors import DataError, DataWarning, emit_warning, format_list
from jaxglm.execution.plan import SolverName
from jaxglm.families import Family, Hurdle, Tweedie, ZeroInflated

WEIGHTS_UNSUPPORTED_REASON = (
    "weights= leaves the variance of a count undefined. If the weights count repeated rows, pass them as "
    "frequencies=; if they measure time or area at risk, as exposure=."
)


@dataclass(frozen=True, eq=False)
class Model:
    """Observations and a family. Every array has one entry per complete row."""

    observations: Observations
    family: Family
    y: np.ndarray  # a binomial response is a proportion
    prior_weights: np.ndarray  # of one observation, binomial trials included
    trials: np.ndarray  # the weights that the family's density takes: the binomial totals, or else the given weights
    frequencies: np.ndarray
    offset: np.ndarray
    solver: SolverName = "auto"
    float32: bool = False
    has_integer_counts: bool = True  # False if the family expects counts or successes, and some are not integers

    @cached_property
    def weights(self) -> np.ndarray:
        """The prior weights times the frequencies."""
        return self.prior_weights if self.observations.frequencies is None else self.prior_weights * self.frequencies

    @cached_property
    def observation_counts(self) -> np.ndarray:
        """The number of observations in each row: its frequency, or 0 if its weight is zero."""
        return self.frequencies if self.prior_weights.all() else self.frequencies * (self.prior_weights > 0)

    @cached_property
    def nobs(self) -> int:
        """The number of observations of positive weight."""
        return int(self.observation_counts.sum())

    @property
    def has_likelihood(self) -> bool:
        """Whether the likelihood is defined. Of the discrete ones, only those with a shape extend to non-integers."""
        return self.family.has_likelihood and (self.has_integer_counts or self.family.shape_name is not None)

    @property
    def response_name(self) -> str:
        """The name of the response, for messages."""
        return self.observations.response.name if self.observations.response else "the response"


def specify_model(observations: Observations, family: Family) -> Model:
    """Return the model of `observations` under `family`, or raise DataError if the response is invalid for it."""
    assert observations.response is not None
    model = build_model(observations, family, *_convert_response(observations.response, observations, family))
    _check_support(model)
    _check_not_degenerate(model)
    is_noninteger = is_fractional(family, model.y, model.trials)
    if not (is_noninteger & (model.weights > 0)).any():
        return model
    _warn_noninteger_counts(model, is_noninteger)
    return replace(model, has_integer_counts=False)


def build_model(observations: Observations, family: Family, y: np.ndarray, totals: np.ndarray | None = None) -> Model:
    """Return a model without validating `y`. `totals` holds the trial counts of a two-column binomial response."""
    if observations.has_exposure and family.link.name not in ("log", "cloglog"):
        raise DataError(
            f"exposure= multiplies the mean, which requires the log link, not {family.link.name!r}. "
            "Use link='log', or give offset= on the scale of the link."
        )
    ones, zeros = (np.broadcast_to(value, len(observations.row_indices)) for value in (1.0, 0.0))  # no allocation
    weights = ones if observations.weights is None else observations.weights
    model = Model(
        observations,
        family,
        y,
        prior_weights=weights if totals is None else weights * totals,
        trials=weights if totals is None else totals,
        frequencies=ones if observations.frequencies is None else observations.frequencies,
        offset=zeros if observations.offset is None else observations.offset,
    )
    if not model.nobs:
        raise DataError("Every row has a weight of zero, or no trials, so there are no observations to fit.")
    return model


def _convert_response(
    response: Response, observations: Observations, family: Family
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `response` as one column and, if it has columns of successes and failures, the trial counts."""
    name, values = response.name, response.values
    if response.levels is not None and not (family.is_binomial and len(response.levels) <= 2):
        advice = (
            f"A binomial response has two: compare it with one of them, as in I({name} == {response.levels[-1]!r})."
            if family.is_binomial
            else f"The {family.name} family requires a numeric response; for two outcomes use family='binomial'."
        )
        raise DataError(f"The response {name!r} has the levels {format_list(response.levels)}. {advice}")
    if values.ndim == 1:
        return values, None
    if not family.is_binomial:
        raise DataError(f"The response {name!r} has two columns, which only the binomial families accept.")
    advice = "The columns are successes and failures: write cbind(successes, total - successes)."
    raise_for_rows(reduce_any_by_row(values < 0), observations.labels, f"The response {name!r} is negative", advice)
    totals = values.sum(axis=1)
    return values[:, 0] / np.where(totals > 0, totals, 1), totals


def is_outside_support(family: Family, y: np.ndarray) -> np.ndarray:
    """Return the mask of the values of `y` that are outside the support of `family`."""
    if family.response_kind == "proportion" and not family.is_binomial:
        return (y <= 0) | (y >= 1)
    if family.response_kind in ("positive", "positive count") or (isinstance(family, Tweedie) and family.power >= 2):
        return y <= 0
    return (y < family.support[0]) | (y > family.support[1])


def _check_support(model: Model) -> None:
    """Raise DataError, naming the rows, if a response is outside the support of the family."""
    family, kind = model.family, model.family.response_kind
    if not (is_invalid := is_outside_support(family, model.y)).any():
        return
    if kind == "positive count":
        violation = "zero or negative"
        advice = "A zero-truncated model requires counts of at least 1; hurdle() allows zeros."
    elif not family.supports_irls and not family.is_count:
        violation = f"not {'strictly between 0 and 1' if kind == 'proportion' else kind}"
        advice = f"{family.name} has response_kind={kind!r}; 'real' allows any number."
    elif is_outside_support(family, np.zeros(1)):
        violation = "zero or negative"
        advice = f"This {family.name} family requires positive values; Tweedie(power=1.5) allows zeros."
    elif kind == "proportion":
        violation = "negative or above 1"
        advice = "Give 0/1 outcomes, cbind(successes, failures), or proportions with the trials as weights=."
    else:
        violation = "negative"
        advice = f"The {family.name} family requires y >= 0. If these are missing-value codes, set them to NaN."
    subject = f"The response {model.response_name!r}"
    raise_for_rows(is_invalid, model.observations.labels, f"{subject} is {violation}", advice)


def _check_not_degenerate(model: Model) -> None:
    """Raise DataError if the responses of positive weight leave a linear predictor with no finite coefficient."""
    family, subject = model.family, f"The response {model.response_name!r}"
    y = model.y if model.weights.all() else model.y[model.weights > 0]
    min_mean, max_mean = family.mean_range
    if isinstance(family, Hurdle | ZeroInflated) and y.min() > 0:
        raise DataError(
            f"{subject} has no zeros, so there is no zero part to fit. "
            "Use glm(), with family=ZeroTruncated() if zeros cannot occur."
        )
    if family.response_kind == "positive count" and y.max() == 1:
        raise DataError(f"{subject} is 1 in every row used, so no coefficient of a truncated model is finite.")
    if y.max() <= min_mean or y.min() >= max_mean:
        if not y.any():
            value = "zero"
        elif family.response_kind == "proportion":
            value = "the same outcome"
        else:
            value = f"at or {'below' if y.max() <= min_mean else 'above'} {np.clip(y[0], min_mean, max_mean):g}"
        raise DataError(
            f"{subject} is {value} in every row used, so no coefficient has a finite estimate "
            f"with the {family.name} family and the {family.link.name} link. Check the column and any filter on it."
        )


def is_fractional(family: Family, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return the mask of the counts, or successes `y * trials`, that are not integers although `family` needs them."""
    if not family.has_likelihood or not family.is_discrete:
        return np.zeros(y.shape, bool)
    # A 0/1 outcome is valid with any weight, and a proportion may have been stored with few digits.
    counts, tolerance = (y, 1e-7) if family.is_count else (np.where(y == 1, 0, y * trials), 1e-3)
    is_inexact = counts != np.rint(counts)
    return np.abs(counts - np.rint(counts)) > tolerance if is_inexact.any() else is_inexact


def _warn_noninteger_counts(model: Model, is_noninteger: np.ndarray) -> None:
    rows = model.observations.labels[is_noninteger]
    advice = (
        "For rates, model the count and give exposure=; otherwise use family='quasipoisson'."
        if model.family.is_count
        else "Give the numbers of trials as weights=, or use family='quasibinomial'."
    )
    emit_warning(
        f"The response {model.response_name!r} gives non-integer counts in {len(rows):,} rows ({format_list(rows)}). "
        f"The estimates exist, but the {model.family.name} likelihood does not apply. {advice}",
        DataWarning,
    )
