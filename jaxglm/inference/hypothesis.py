"""The result of a hypothesis test, its reference distributions, and the likelihood-ratio test of two fits."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from math import inf

import numpy as np
import pandas as pd
from scipy.special import chdtrc, erfc, fdtrc

from jaxglm.errors import DataError, format_list
from jaxglm.families import Family, ModelledDispersion, NegativeBinomial, NegativeBinomial1, Poisson, ZeroInflated
from jaxglm.families.compound import ZeroModified
from jaxglm.inference.covariance import get_reference_df
from jaxglm.linalg.basis import find_nested_coordinates
from jaxglm.model import Estimate, Estimates
from jaxglm.model.matrix_free import is_in_column_space

_NESTING_HINT = "Pass the smaller model first, or use compare()."


@dataclass(frozen=True, repr=False)
class HypothesisTest:
    """The result of `lr_test`, `Fit.wald_test`, `Fit.dispersion_test` or `Fit.zero_test`.

    Attributes
    ----------
    method : str
        Description of the test.
    statistic : float
        Value of the test statistic.
    p_value : float
        Probability, under the null hypothesis, of a statistic at least as extreme.
    df : float or None
        Degrees of freedom of a chi-squared test, or of the numerator of an F test. None for other tests.
    estimate : float or None
        Estimate of the tested quantity, if it is a scalar: the contrast, the dispersion or the excess of zeros.

    Examples
    --------
    >>> import jaxglm as jg
    >>> fit = jg.glm("Days ~ Sex + Age + Eth + Lrn", jg.datasets.load("quine"), family="poisson")
    >>> test = fit.wald_test("Age")
    >>> test.method, test.df, test.p_value < 0.001
    ('Wald chi-squared test', 3, True)
    """

    method: str
    statistic: float
    p_value: float
    df: float | None = None
    estimate: float | None = None

    def _get_numeric_fields(self) -> dict[str, float]:
        names = ("estimate", "statistic", "df", "p_value")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name} = {value:.5g}" for name, value in self._get_numeric_fields().items())
        return f"{self.method}\n{fields}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.method)}</p>{pd.DataFrame([self._get_numeric_fields()]).to_html(index=False)}"


def compute_scaled_test(
    chi_squared: np.ndarray | float, df: np.ndarray | float, df_residual: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the statistic and p-value for `chi_squared` on `df`: an F test, unless `df_residual` is infinite."""
    test_df, statistic = np.where(df > 0, df, np.nan), np.asarray(np.maximum(chi_squared, 0))
    if np.all(df_residual == inf):
        # `erfc` is forty times as fast as `chdtrc`.
        return statistic, erfc(np.sqrt(statistic / 2)) if np.all(test_df == 1) else chdtrc(test_df, statistic)
    return statistic / test_df, fdtrc(test_df, df_residual, statistic / test_df)


def compute_deviance_drop(full: Estimates, reduced: Estimates, refits_shape: bool) -> np.ndarray:
    """Return the unscaled likelihood-ratio statistic of each pair of models; NaN unless both converged.

    Deviances at different shapes are not comparable, so with `refits_shape` the solver's losses give the statistic.
    """
    with np.errstate(invalid="ignore"):
        drop = (
            2 * (reduced.output.loss - full.output.loss) if refits_shape else reduced.output.deviance - full.deviances
        )
    return np.where(full.is_converged & reduced.is_converged, drop, np.nan)


def compute_boundary_p_value(statistic: np.ndarray, df: int) -> np.ndarray:
    """Return the p-value with one parameter on its boundary: an equal mixture of chi-squared on `df` and `df - 1`."""
    tail_sum = compute_scaled_test(statistic, df, inf)[1] + (chdtrc(df - 1, statistic) if df > 1 else 0)
    return np.where(statistic <= 1e-9, 1, tail_sum / 2)


def describe_reference_distribution(df_residual: float) -> str:
    """Return the name of the test that `compute_scaled_test` performs for `df_residual`."""
    return "chi-squared test" if df_residual == inf else f"F test on {df_residual:,} residual degrees of freedom"


def require_same_data(estimates: Sequence[Estimate]) -> None:
    """Raise DataError unless all `estimates` have the same rows, response, weights and frequencies."""
    first = estimates[0].model
    labels = first.observations.labels
    for model in (estimate.model for estimate in estimates[1:]):
        if not labels.equals(model.observations.labels):
            unmatched_labels = labels.symmetric_difference(model.observations.labels, sort=False)
            difference = (
                f"rows {format_list(unmatched_labels)} are in one and not the other"
                if len(unmatched_labels)
                else "they are repeated or ordered differently"
            )
            raise DataError(
                f"The fits use different rows ({len(first.y):,} and {len(model.y):,}): {difference}. "
                "Drop the rows with a missing value in any of the variables, and fit every model to that frame."
            )
        if not np.array_equal(first.y, model.y):
            raise DataError(
                f"The fits have different responses ({first.response_name!r} and {model.response_name!r} differ in "
                f"rows {format_list(labels[first.y != model.y])}), so their likelihoods are not comparable."
            )
        has_same_weights = np.array_equal(first.prior_weights, model.prior_weights)
        if not (has_same_weights and np.array_equal(first.frequencies, model.frequencies)):
            raise DataError("The fits have different weights or frequencies, so their likelihoods are not comparable.")


def run_lr_test(small: Estimate, large: Estimate) -> HypothesisTest:
    """Run the likelihood-ratio test of `small` against `large`, in which it must be nested."""
    require_same_data([small, large])
    is_on_boundary = _is_on_boundary(small.model.family, large.model.family)
    if not _is_nested(small, large):
        raise ValueError(
            f"The models are not nested: the second cannot reproduce the terms and offset of the first. {_NESTING_HINT}"
        )
    df = large.n_parameters - small.n_parameters
    if not df:
        raise ValueError(f"The two models are the same: they are nested and both have {large.n_parameters} parameters.")
    if not (small.converged and large.converged):
        raise ValueError(
            "lr_test() requires two fits that converged, but their statuses are "
            f"{small.status.name.lower()!r} and {large.status.name.lower()!r}."
        )
    if large.model.family.estimates_shape or not large.family.has_saturated_model:
        if not small.model.has_likelihood:
            raise ValueError(f"The {small.family.name} fit has no likelihood to test: its counts are not integers.")
        chi_squared = 2 * (large.loglik - small.loglik)
    else:
        chi_squared = (small.deviance - large.deviance) / large.dispersion
    df_residual = get_reference_df(large)
    statistic, p_value = compute_scaled_test(chi_squared, df, df_residual)
    method = f"Likelihood-ratio {describe_reference_distribution(df_residual)}"
    if is_on_boundary:
        p_value = compute_boundary_p_value(statistic, df)
        method += ", corrected for the boundary"
    return HypothesisTest(method, float(statistic), float(p_value), df)


def _is_on_boundary(small: Family, large: Family) -> bool:
    """Return whether `small` is `large` with a parameter on its boundary. Raise ValueError if they are not nested."""
    if small == large:
        return False
    if small.link == large.link:
        if type(small) is Poisson and isinstance(large, NegativeBinomial | NegativeBinomial1) and large.estimates_shape:
            return True
        if isinstance(small, ZeroModified) and isinstance(large, ZeroModified) and small.kind == large.kind:
            return _is_on_boundary(small.count, large.count)
        if type(small) is type(large) and large.estimates_shape:
            return small.shape == 0
        if isinstance(large, ModelledDispersion | ZeroInflated):
            if small == large.count:
                return isinstance(large, ZeroInflated)
            if type(small) is Poisson and large.count.shape is None:
                raise ValueError(
                    f"Poisson is {large.name} with several parameters on their boundaries, which has no chi-squared "
                    "test. Test each of the two models against the negative binomial, or use compare()."
                )
    raise ValueError(f"The models are not nested: {small!r} is not a special case of {large!r}. {_NESTING_HINT}")


def _is_nested(small: Estimate, large: Estimate) -> bool:
    """Return whether each linear predictor of `large` spans that of `small` and the difference of their offsets."""
    has_weight = large.model.weights > 0
    if not isinstance(large_matrix := large.get_verified_matrix(), np.ndarray):
        # The design is too large to materialise. A random combination of columns is almost surely outside the
        # column space if any one column is.
        combination = small.get_verified_matrix() @ np.random.default_rng(0).uniform(1, 2, small.basis.rank)
        vector = combination / (np.abs(combination).max() or 1) + small.model.offset - large.model.offset
        return is_in_column_space(large_matrix, vector, has_weight)
    small_offsets, large_offsets = np.atleast_2d(small.model.offset), np.atleast_2d(large.model.offset)
    small_designs = np.split(small.Z, small.basis.predictor_splits, axis=1)
    blocks = [
        np.column_stack([Z, small_offset - large_offset])
        for Z, small_offset, large_offset in zip(small_designs, small_offsets, large_offsets, strict=False)
    ]
    if len(blocks) < len(large_offsets):  # `small` lacks the second linear predictor, which is constant under it
        if isinstance(large.family, ZeroInflated) and large.basis.rank - large.basis.predictor_splits[0] > 1:
            raise ValueError(
                "With no excess zeros, the terms of a zero part mean nothing: their coefficients are not identified, "
                "so the statistic has no chi-squared distribution. Use '| 1', or compare()."
            )
        blocks.append(np.column_stack([np.ones(len(has_weight)), large_offsets[1]]))
    splits = tuple(np.cumsum([block.shape[1] for block in blocks[:-1]], dtype=int))
    small_Z, large_Z = np.hstack(blocks)[has_weight], large.Z[has_weight]
    return find_nested_coordinates(small_Z, splits, large_Z, large.basis.predictor_splits) is not None
