"""An independent NumPy implementation of IRLS, and simulated tall data to compare fits on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from support import assert_close, assert_matches

import jaxglm as jg
from jaxglm.execution.block_evaluator import BlockEvaluator

ROW_COUNT, COLUMN_COUNT = 140_000, 8  # large enough for the streaming executor and a pilot fit


class ReferenceFamily(NamedTuple):
    link: Callable
    inverse_link: Callable
    dmu_deta: Callable  # as a function of mu
    variance: Callable


class ReferenceFit(NamedTuple):
    coef: np.ndarray
    se: np.ndarray  # at dispersion 1


POISSON = ReferenceFamily(np.log, np.exp, lambda mu: mu, lambda mu: mu)
LOG_GAMMA = POISSON._replace(variance=np.square)
LOGIT = ReferenceFamily(special.logit, special.expit, lambda mu: mu - mu**2, lambda mu: mu - mu**2)
PROBIT = ReferenceFamily(stats.norm.ppf, stats.norm.cdf, lambda mu: stats.norm.pdf(stats.norm.ppf(mu)), LOGIT.variance)


def fit_irls(X, y, weights=1.0, offset=0.0, family=POISSON):
    """Fit by Fisher scoring, with a QR decomposition in each iteration and no safeguards."""
    X = np.asarray(X, float)
    eta = family.link((y + y.mean()) / 2)
    for _ in range(100):
        mu = family.inverse_link(eta)
        root_weights = np.sqrt(weights / family.variance(mu)) * family.dmu_deta(mu)
        working_response = eta - offset + (y - mu) / family.dmu_deta(mu)
        R = np.linalg.qr(np.column_stack([X, working_response]) * root_weights[:, None], mode="r")
        R_inverse = np.linalg.inv(R[:-1, :-1])
        coef = R_inverse @ R[:-1, -1]
        eta, previous_eta = X @ coef + offset, eta
        if np.abs(eta - previous_eta).max() < 1e-9:
            return ReferenceFit(coef, np.linalg.norm(R_inverse, axis=1))
    raise AssertionError("The reference IRLS did not converge in 100 iterations.")


def assert_agrees(fit, expected, columns=slice(None), rtol=1e-8):
    """Compare `columns` of `fit` with the `expected` coefficients and standard errors at dispersion 1."""
    coef, se = expected
    assert_matches(fit.coef.to_numpy()[columns], coef, rtol, se)
    assert_close(fit.se.to_numpy()[columns] / fit.dispersion**0.5, se, rtol=rtol, atol=0)


def assert_is_poisson_maximum(fit, X, y):
    """Check the score equations and the standard errors directly, for data on which `fit_irls` diverges."""
    mu = np.exp(X @ fit.coef.to_numpy())
    covariance = np.linalg.inv((X.T * mu) @ X)
    assert np.abs(covariance @ X.T @ (y - mu)).max() < 1e-9
    assert_close(fit.se, np.diag(covariance) ** 0.5, rtol=1e-7, atol=0)


def simulate_tall_data(rng, row_count=ROW_COUNT):
    """Return a design with an intercept and normal columns, and Poisson responses."""
    X = rng.normal(size=(row_count, COLUMN_COUNT))
    X[:, 0] = 1
    return X, rng.poisson(compute_true_means(X)).astype(float)


def compute_true_means(X):
    return np.exp(X @ np.linspace(0.5, -0.3, COLUMN_COUNT))


def fit_poisson(X, y, **options):
    return jg.glm_fit(X, y, family="poisson", **options)


def record_passes(monkeypatch):
    """Return a list that receives the `BlockedDesign` of each later pass of the streaming executor."""
    designs, evaluate_derivatives = [], BlockEvaluator.evaluate_derivatives

    def record_pass(evaluator, *arguments, **options):
        designs.append(evaluator.design)
        return evaluate_derivatives(evaluator, *arguments, **options)

    monkeypatch.setattr(BlockEvaluator, "evaluate_derivatives", record_pass)
    return designs
