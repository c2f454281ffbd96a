"""Lazy imports, simulated data and peer code that several jobs use."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bench.harness import Data

if TYPE_CHECKING:
    from jaxglm import Fit, Fits


def import_jaxglm() -> ModuleType:
    return import_module("jaxglm")


def import_statsmodels() -> ModuleType:
    return import_module("statsmodels.api")


@cache
def import_glmax() -> ModuleType:
    import_module("jax").config.update("jax_enable_x64", True)
    return import_module("glmax")


def evaluate_coefficients(fit: "Fit | Fits") -> pd.Series | pd.DataFrame:
    """Return `fit.coef`, after evaluating the lazy `fit.se` so that the timing includes it."""
    _ = fit.se
    return fit.coef


def fit_rustystats(family: str, link: str | None, data: Data) -> np.ndarray:
    """Fit through the array interface, which is faster than the documented data frame interface."""
    extension = import_module("rustystats._rustystats")
    if family == "negative_binomial":
        fit = extension.fit_negbinomial_py(data["y"], data["X"])[0]
    else:
        fit = extension.fit_glm_py(data["y"], data["X"], family, link)
    fit.bse()
    return fit.params


def simulate_response(
    rng: np.random.Generator, family: str, eta: np.ndarray, theta: float | np.ndarray = 3.0
) -> np.ndarray:
    """Draw a response from `family`, with its default link (log for the gamma)."""
    mu = np.exp(eta)
    if family == "binomial":
        return (rng.random(eta.shape) < mu / (np.e + mu)).astype(float)
    if family == "gamma":
        return rng.gamma(3, mu / 3)
    if family == "gaussian":
        return rng.normal(eta)
    return rng.poisson(mu * rng.gamma(theta, 1 / theta, eta.shape) if family == "negative_binomial" else mu) * 1.0


def simulate_arrays(row_count: int, column_count: int, family: str = "poisson") -> Data:
    """Return X (an intercept and normal predictors) and y, whose mean is near 3 under a log link."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    X[:, 0] = 1
    coef = np.append(1, rng.normal(0, 0.5 / column_count**0.5, column_count - 1))
    return {"X": X, "y": simulate_response(rng, family, X @ coef)}


def simulate_survey(row_count: int, family: str = "poisson") -> Data:
    """Return a frame of two numeric and two string predictors, and a formula with 8 coefficients."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(50, 12, row_count), "income": rng.lognormal(0, 0.5, row_count)})
    frame["region"], frame["roof"] = rng.choice(list("ABCDE"), row_count), rng.choice(["light", "strong"], row_count)
    eta = 1.5 - frame["age"] / 100 + frame["income"] / 10 + 0.2 * (frame["region"] == "B")
    frame["y"] = simulate_response(rng, family, eta.to_numpy())
    return {"frame": frame, "formula": "y ~ region + roof + age + income"}
