"""Tests of the Poisson variance against overdispersion and underdispersion."""

from dataclasses import replace
from typing import Literal, get_args

import numpy as np
from scipy.special import chdtr, chdtrc, ndtr

from jaxglm.arrays import Seed
from jaxglm.errors import check_choice, check_count, check_result_size
from jaxglm.families import NegativeBinomial, Poisson
from jaxglm.inference.diagnostics import compute_leverage
from jaxglm.inference.hypothesis import HypothesisTest, run_lr_test
from jaxglm.model import Detail, Estimate, estimate_model
from jaxglm.model.refit import refit_simulated
from jaxglm.model.specification import WEIGHTS_UNSUPPORTED_REASON

type DispersionMethod = Literal["farrington", "pearson", "score", "cameron_trivedi", "lr", "bootstrap"]
type Alternative = Literal["greater", "less", "two-sided"]

_OUTPUTS_PER_REFIT = 16  # in addition to the coefficients: status, loss, statistics and padding


def get_unsupported_reason(estimate: Estimate) -> str | None:
    """Return the reason why the dispersion and zero tests do not apply to `estimate`, or None if they do."""
    family = estimate.family
    if not family.is_count:
        return f"they apply to counts, not to the {family.name} family."
    if len(family.predictor_links) > 1 or family.response_kind == "positive count":
        return "they apply to untruncated counts with one linear predictor. Use lr_test() or compare()."
    if estimate.model.observations.weights is not None:
        return WEIGHTS_UNSUPPORTED_REASON
    if not estimate.converged:
        return "the fit did not converge."
    return None if estimate.df_residual else "the fit has no residual degrees of freedom."


def check_count_test(estimate: Estimate, alternative: Alternative) -> None:
    """Raise ValueError if `alternative` is unknown, or if the dispersion and zero tests do not apply to `estimate`."""
    check_choice("alternative", alternative, get_args(Alternative.__value__))
    if reason := get_unsupported_reason(estimate):
        raise ValueError(f"The tests for overdispersion and excess zeros do not run on this fit: {reason}")


def compute_dispersion_statistic(
    method: str, y: np.ndarray, mu: np.ndarray, frequencies: np.ndarray, hat_values: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the statistic of a closed-form `method`, and its upper and lower tail probabilities.

    `y`, `mu` and `hat_values` may have a leading axis of samples.
    """
    frequencies = frequencies * (mu > 0)  # a separated row, with a mean of zero, has no information on the variance
    mu = np.where(mu > 0, mu, 1)

    def sum_observations(values: np.ndarray | float) -> np.ndarray:
        return (frequencies * values).sum(axis=-1)

    nobs, rank = frequencies.sum(axis=-1), np.rint(sum_observations(hat_values))
    excess = (y - mu) ** 2 - y  # has mean zero under the Poisson model
    if method in ("farrington", "pearson"):
        # Farrington's statistic is sum(excess / mu + hat) + nobs - rank, in which the leverages sum to the rank.
        statistic = sum_observations((excess + (mu if method == "farrington" else y)) / mu)
        chi_squared = np.maximum(statistic, 0)
        return statistic, chdtrc(nobs - rank, chi_squared), chdtr(nobs - rank, chi_squared)
    if method == "score":
        # Dean and Lawless's statistic: the leverage term corrects the downward bias of the squared residuals.
        # A sum of squares is skewed, so the reference is the scaled chi-squared with the same mean and variance.
        statistic = sum_observations(excess + hat_values * mu) / np.sqrt(2 * sum_observations(mu**2))
        df = sum_observations((1 - hat_values) * mu) ** 2 / sum_observations((1 - hat_values) * mu**2)
        chi_squared = np.maximum(df + statistic * np.sqrt(2 * df * nobs / (nobs - rank)), 0)
        return statistic, chdtrc(df, chi_squared), chdtr(df, chi_squared)
    # Cameron and Trivedi's statistic is the one-sample t statistic of excess / mu.
    relative_excess = excess / mu
    mean = sum_observations(relative_excess) / nobs
    variance = sum_observations((relative_excess - mean[..., None]) ** 2) / (nobs - 1)
    statistic = mean / np.sqrt(variance / nobs)
    return statistic, ndtr(-statistic), ndtr(statistic)


def select_p_value(alternative: Alternative, upper_tail: float, lower_tail: float) -> float:
    """Return the p-value for `alternative`, given the two tail probabilities of the statistic."""
    if alternative == "two-sided":
        return float(min(2 * min(upper_tail, lower_tail), 1))
    return float(upper_tail if alternative == "greater" else lower_tail)


def run_dispersion_test(
    estimate: Estimate, method: DispersionMethod, alternative: Alternative = "greater", n: int = 0, seed: Seed = None
) -> HypothesisTest:
    """Test the Poisson model with the terms of `estimate`. Only the bootstrap uses `n`, its size, and `seed`."""
    check_choice("method", method, get_args(DispersionMethod.__value__))
    check_count_test(estimate, alternative)
    poisson = _refit_with_family(estimate, Poisson)
    if method == "lr":
        if alternative != "greater":
            raise ValueError(
                f"method='lr' requires alternative='greater', got {alternative!r}: the negative binomial cannot be "
                "underdispersed. Use method='farrington'."
            )
        test = run_lr_test(poisson, _refit_with_family(estimate, NegativeBinomial))
        return replace(test, method="Poisson against negative binomial. " + test.method)

    model, mu = poisson.model, poisson.row_values.mean
    rank = poisson.basis.rank if poisson.separation is None else poisson.separation.finite_rank
    informative_count = model.frequencies @ (mu > 0)
    df = round(informative_count - rank)
    if method == "bootstrap":
        statistic, upper_tail, lower_tail = _bootstrap_pearson_statistic(poisson, n, seed)
    else:
        with np.errstate(divide="ignore", invalid="ignore"):  # separation can leave no degrees of freedom
            # The other methods use only the sum of the leverages.
            hat_values = compute_leverage(poisson) if method == "score" else rank / informative_count
            results = compute_dispersion_statistic(method, model.y, mu, model.frequencies, hat_values)
        statistic, upper_tail, lower_tail = map(float, results)
    return HypothesisTest(
        f"Dispersion test ({method}) of the Poisson model, alternative: {alternative}",
        statistic,
        select_p_value(alternative, upper_tail, lower_tail),
        df if method in ("farrington", "pearson") else None,
        estimate=poisson.pearson_chi2 / df if df else np.nan,
    )


def _refit_with_family(estimate: Estimate, family_class: type[Poisson | NegativeBinomial]) -> Estimate:
    """Return the fit of the same terms and link under `family_class`, which may be `estimate` itself."""
    family = family_class(link=estimate.family.link)
    refit = estimate if estimate.model.family == family else estimate_model(replace(estimate.model, family=family))
    if not refit.converged:
        raise ValueError(f"The dispersion test requires the {family.name} fit of these terms, which did not converge.")
    return refit


def _bootstrap_pearson_statistic(poisson: Estimate, n: int, seed: Seed) -> tuple[float, float, float]:
    """Return Pearson's statistic, and its upper and lower tail probabilities in `n` parametric bootstrap samples."""
    check_count("n", n)
    check_result_size(f"n={n:,}", n * (poisson.basis.rank + _OUTPUTS_PER_REFIT), "Use a smaller n.")
    refits = refit_simulated(poisson, n, np.random.default_rng(seed), Detail.PEARSON)
    statistic, replicates = poisson.pearson_chi2, refits.output.pearson[refits.is_converged]
    tie_tolerance = 1e-7 * statistic  # ties are common with small counts
    upper_count = (replicates >= statistic - tie_tolerance).sum()
    lower_count = (replicates <= statistic + tie_tolerance).sum()
    return statistic, (1 + upper_count) / (1 + len(replicates)), (1 + lower_count) / (1 + len(replicates))
