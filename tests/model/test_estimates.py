"""Single and batched fits share their statistics, so both are compared with a loop of independent NumPy fits."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import FAMILIES, assert_close, simulate_frame

import jaxglm as jg

ROW_COUNT = 40
VARIANCE_POWERS = {"poisson": 1, "quasipoisson": 1, "gamma": 2}


def fit_reference(family, X, y):
    """Return the statistics of a log-link GLM, by Fisher scoring and R's conventions."""
    power, eta = VARIANCE_POWERS[family], np.log(y + 0.5)
    for _ in range(100):
        mu = np.exp(eta)
        weighted_design = X.T * mu ** (2 - power)
        covariance = np.linalg.inv(weighted_design @ X)
        coef = covariance @ weighted_design @ (eta + y / mu - 1)
        eta = X @ coef
    dispersion, loglik = np.sum((y - mu) ** 2 / mu**power) / (len(y) - len(coef)), np.nan
    if family == "poisson":
        dispersion, loglik = 1, stats.poisson.logpmf(y, mu).sum()
    elif family == "gamma":  # R substitutes the mean deviance for the dispersion in the likelihood
        mean_deviance = 2 * np.mean(y / mu - 1 - np.log(y / mu))
        loglik = stats.gamma.logpdf(y, 1 / mean_deviance, scale=mu * mean_deviance).sum()
    return {"coef": coef, "se": np.sqrt(dispersion * np.diag(covariance)), "dispersion": dispersion, "loglik": loglik}


@pytest.mark.parametrize("family", VARIANCE_POWERS)
def test_batched_and_single_statistics_match_independent_fits(family):
    data = simulate_frame(family, ROW_COUNT)
    X = np.column_stack([np.ones(ROW_COUNT), data["x"], data["g"] == "b", data["g"] == "c"])
    Y = pd.DataFrame({key: simulate_frame(family, ROW_COUNT, seed)["y"] for seed, key in enumerate("abc")})
    fits = jg.glm_many("~ x + g", data, Y, family=FAMILIES[family])
    for key, y in Y.items():
        fit = jg.glm("y ~ x + g", data.assign(y=y), family=FAMILIES[family])
        for name, expected in fit_reference(family, X, y.to_numpy()).items():
            assert_close(getattr(fits, name).loc[key], expected)
            assert_close(getattr(fit, name), expected)
