"""Type I error rates of the dispersion and zero tests at the 5% level: `python -m bench.dispersion_type1_error`."""

import argparse
from itertools import product

import jax
import numpy as np
import pandas as pd

import jaxglm as jg
from bench.tables import format_header, format_row
from jaxglm.inference.dispersion import compute_dispersion_statistic

ROW_COUNT, THETA = 200, 2.0
MEANS, COLUMN_COUNTS = (0.1, 0.3, 1, 5, 10, 50), (1, 4, 8)
CLOSED_FORM_METHODS = ("farrington", "pearson", "score", "cameron_trivedi")


def simulate_design(rng: np.random.Generator, mean: float, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return X (an intercept and normal predictors) and means whose logarithm has a standard deviation of 0.3."""
    X = np.column_stack([np.ones(ROW_COUNT), rng.standard_normal((ROW_COUNT, column_count - 1))])
    mu = np.exp(0.3 * X[:, 1:].sum(axis=1) / max(column_count - 1, 1) ** 0.5)
    return X, mean * mu / mu.mean()


def compute_closed_form_rates(mean: float, column_count: int, sample_count: int) -> dict[str, float]:
    """Return the rejection rates of the tests that need only the Poisson fit, with all samples in one batch."""
    rng = np.random.default_rng(0)
    X, mu = simulate_design(rng, mean, column_count)
    y = rng.poisson(mu, (sample_count, ROW_COUNT)).astype(float)
    with jax.enable_x64(True):
        fitted = np.exp(np.asarray(jax.vmap(jg.kernel.fit, (None, None, 0))(jg.Poisson(), X, y).coef) @ X.T)
    outer_products = np.einsum("ij,ik->ijk", X, X)
    covariances = np.linalg.inv(np.tensordot(fitted, outer_products, 1))
    hat = fitted * np.tensordot(covariances, outer_products, [(1, 2), (1, 2)])
    return {
        method: np.mean(compute_dispersion_statistic(method, y, fitted, np.ones(ROW_COUNT), hat)[1] < 0.05)
        for method in CLOSED_FORM_METHODS
    }


def compute_refit_rates(mean: float, column_count: int, sample_count: int) -> dict[str, float]:
    """Return the rejection rates of the tests that need a `Fit`, with one call per sample."""
    rng = np.random.default_rng(1)
    X, mu = simulate_design(rng, mean, column_count)
    p_values = []
    for _ in range(sample_count):
        poisson = jg.glm_fit(X, rng.poisson(mu), family="poisson")
        nb = jg.glm_fit(X, rng.negative_binomial(THETA, THETA / (THETA + mu)), family="negative_binomial")
        tests = {
            "lr": poisson.dispersion_test("lr"),
            "bootstrap": poisson.dispersion_test("bootstrap", n=19, seed=rng),  # the minimum n that allows p = 0.05
            "zeros, Poisson": poisson.zero_test(),
            "zeros, NB": nb.zero_test(),
        }
        p_values.append({name: test.p_value for name, test in tests.items()})
    return dict((pd.DataFrame(p_values) <= 0.05).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.dispersion_type1_error", description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000, help="samples per scenario for the closed-form tests")
    parser.add_argument("--refits", type=int, default=1000, help="samples per scenario for the other tests")
    options = parser.parse_args()
    for index, scenario in enumerate(product(MEANS, COLUMN_COUNTS)):
        rates = compute_closed_form_rates(*scenario, options.samples)
        rates |= compute_refit_rates(*scenario, options.refits)
        if index == 0:
            print(format_header(["Mean", "Coefficients", *rates]))
        print(format_row([*scenario, *(f"{100 * rate:.1f}" for rate in rates.values())]), flush=True)


if __name__ == "__main__":
    main()
