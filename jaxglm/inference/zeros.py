"""The test for excess zeros in a Poisson or negative binomial fit."""

import numpy as np
from scipy.special import gammainc, gammaincc

from jaxglm.inference.dispersion import Alternative, check_count_test, select_p_value
from jaxglm.inference.distribution import pool_rows
from jaxglm.inference.hypothesis import HypothesisTest
from jaxglm.model import Estimate
from jaxglm.rowwise.evaluation import compute_log_density, compute_means, compute_shape_scores, differentiate_rows

_MAX_QUADRATURE_THETA = 1e3  # above this, cancellation dominates the integral for the shape information
_QUADRATURE_STEP = 0.3  # in log t


def run_zero_test(estimate: Estimate, alternative: Alternative) -> HypothesisTest:
    """Test the observed against the expected number of zeros, with a variance corrected for estimated parameters."""
    check_count_test(estimate, alternative)
    estimate.require_expected_information("Use rootogram(): the test for excess zeros is defined")
    model = estimate.model
    if not model.has_likelihood:
        raise ValueError(
            f"zero_test() requires a likelihood, and this {estimate.family.name} fit defines no probability of a zero. "
            "Fit family='poisson' or 'negative_binomial' to integer counts."
        )
    frequencies, eta = model.frequencies, np.where(model.frequencies > 0, estimate.eta, -np.inf)
    zero_probabilities = np.exp(compute_log_density(estimate.family, 0, eta))
    observed, expected = frequencies @ (model.y == 0), frequencies @ zero_probabilities

    # Estimation moves the expected count towards the observed one. This reduces the variance of their difference
    # by the delta-method variance of the expected count.
    expected_zeros = frequencies * zero_probabilities
    gradient = estimate.Z.T @ (expected_zeros * differentiate_rows(estimate.family, 0, eta).score)
    variance = frequencies @ (zero_probabilities * (1 - zero_probabilities)) - gradient @ estimate.covariance @ gradient
    if model.family.estimates_shape and np.isfinite(estimate.theta):
        shape_gradient = expected_zeros @ compute_shape_scores(model.family, 0, eta, 1 / estimate.theta)
        variance -= shape_gradient**2 / _compute_shape_information(estimate)
    excess, variance = observed - expected, max(variance, 1e-200)

    # If the variance is small, the excess counts rare events (zeros at large means, twos at small means), and a normal
    # approximation rejects too often. So use the mid-p value of a centred Poisson count with the same variance.
    event_counts = max(variance + excess, 1e-300) + np.arange(2)
    upper_tail, lower_tail = gammainc(event_counts, variance).mean(), gammaincc(event_counts, variance).mean()
    return HypothesisTest(
        f"Test for excess zeros: {observed:,.0f} observed, {expected:,.1f} expected, alternative: {alternative}",
        float(excess / np.sqrt(variance)),
        select_p_value(alternative, upper_tail, lower_tail),
        estimate=float(excess),
    )


def _compute_shape_information(estimate: Estimate) -> float:
    """Return the expected information for 1 / theta. The observed information can make the variance negative."""
    eta, weights = pool_rows(estimate)
    mu, theta = compute_means(estimate.family, eta)[:, None], estimate.theta
    if theta > _MAX_QUADRATURE_THETA:  # the leading term near the Poisson limit
        return float(weights @ (mu / (1 + mu / theta))[:, 0] ** 2 / 2)
    # E[trigamma(theta) - trigamma(theta + Y)] - mu / (theta (theta + mu)) as one Laplace integral, by the trapezoidal
    # rule in log t. The probability generating function of Y enters at exp(-t).
    t = np.exp(np.arange(-np.log(mu.max() + theta) - 12, np.log(45 / theta), _QUADRATURE_STEP))
    one_minus_exp = -np.expm1(-t)
    pgf_minus_one = np.expm1(-theta * np.log1p(mu * one_minus_exp / theta))
    integrand = np.expm1(-mu * t) - t / one_minus_exp * pgf_minus_one
    return float(theta**4 * _QUADRATURE_STEP * weights @ integrand @ (t * np.exp(-theta * t)))
