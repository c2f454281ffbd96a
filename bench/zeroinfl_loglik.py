"""Compare the maximised log-likelihood of `zeroinfl` with those of pscl and statsmodels, on simulated samples.

Run `python -m bench.zeroinfl_loglik`. It fails if a fit with status "ok" has a lower log-likelihood than a peer's.
"""

import argparse
import subprocess
import sys
import warnings
from io import StringIO
from itertools import cycle, product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import jaxglm as jg

FORMULA = "y ~ x + g | z + g"
# Family, row count, and intercept of the zero part.
SCENARIOS = list(product(("poisson", "negative_binomial"), (40, 100, 250), (-2.5, -0.3)))
LOGLIK_TOLERANCE = 1e-6
PARAMETER_NAMES = ["count_1", "count_x", "count_g", "zero_1", "zero_z", "zero_g", "alpha"]

PSCL_SCRIPT = f"""
for (sample in split(rows <- read.csv(file("stdin")), rows$sample)) {{
  dist <- if (sample$family[1] == "poisson") "poisson" else "negbin"
  fit <- try(suppressWarnings(pscl::zeroinfl({FORMULA}, sample, dist = dist)), silent = TRUE)
  parameters <- if (inherits(fit, "try-error")) rep(NaN, 7) else
    c(coef(fit), if (is.null(fit$theta)) 0 else 1 / fit$theta)
  cat(sprintf("%.17g", parameters), "\\n")
}}
"""


def simulate_sample(seed: int, family: str, row_count: int, zero_intercept: float) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x, z, g = rng.normal(size=row_count), rng.normal(size=row_count), rng.integers(2, size=row_count)
    mu = np.exp(0.8 + 0.5 * x - 0.4 * g)
    counts = rng.poisson(mu if family == "poisson" else rng.gamma(2, mu / 2))
    y = np.where(rng.random(row_count) < expit(zero_intercept + 0.7 * z + 0.5 * g), 0, counts)
    return pd.DataFrame({"sample": seed, "family": family, "y": y, "x": x, "z": z, "g": g})


def build_designs(sample: pd.DataFrame) -> list[np.ndarray]:
    """Return the model matrices of the count part and the zero part."""
    return [np.column_stack([np.ones(len(sample)), sample[name], sample["g"]]) for name in "xz"]


def compute_loglik(sample: pd.DataFrame, parameters: np.ndarray) -> float:
    """Evaluate the log-likelihood at a peer's `parameters`. The peers' values lose precision at large theta."""
    (X, Z), y, alpha = build_designs(sample), sample["y"].to_numpy(), parameters[-1]
    mu, log_odds = np.exp(X @ parameters[:3]), Z @ parameters[3:6]
    log_pmf = stats.poisson.logpmf(y, mu)
    if alpha:
        log_rising_factorial = np.append(0, np.cumsum(np.log1p(alpha * np.arange(y.max()))))
        log_pmf += mu + log_rising_factorial[y] - (y + 1 / alpha) * np.log1p(alpha * mu)
    log_count_part, log_zero_part = log_pmf - np.logaddexp(0, log_odds), -np.logaddexp(0, -log_odds)
    row_logliks = np.where(y > 0, log_count_part, np.logaddexp(log_zero_part, log_count_part))
    return float(row_logliks.sum()) if alpha >= 0 else np.nan


def fit_pscl(samples: list[pd.DataFrame]) -> np.ndarray:
    csv = pd.concat(samples).to_csv(index=False)
    process = subprocess.run(["Rscript", "-e", PSCL_SCRIPT], input=csv, capture_output=True, text=True, check=True)
    return np.loadtxt(StringIO(process.stdout), ndmin=2)


def fit_statsmodels(sample: pd.DataFrame) -> np.ndarray:
    from statsmodels.discrete.count_model import ZeroInflatedNegativeBinomialP, ZeroInflatedPoisson

    model_class = ZeroInflatedPoisson if sample["family"][0] == "poisson" else ZeroInflatedNegativeBinomialP
    try:
        model = model_class(sample["y"].to_numpy(), *build_designs(sample))
        parameters = model.fit(maxiter=500, disp=0, skip_hessian=True).params
    except np.linalg.LinAlgError:
        return np.full(len(PARAMETER_NAMES), np.nan)
    return np.concatenate([parameters[3:6], parameters[:3], parameters[6:] if len(parameters) > 6 else [0]])


def compute_peer_logliks(samples: list[pd.DataFrame]) -> pd.DataFrame:
    estimates = {"pscl": fit_pscl(samples), "statsmodels": map(fit_statsmodels, samples)}
    return pd.DataFrame({name: list(map(compute_loglik, samples, values)) for name, values in estimates.items()})


def fit_jaxglm(samples: list[pd.DataFrame]) -> pd.DataFrame:
    fits = (jg.zeroinfl(FORMULA, sample, family=sample["family"][0]) for sample in samples)
    return pd.DataFrame([{"status": fit.status, "loglik": fit.loglik} for fit in fits])


def tabulate_comparisons(fits: pd.DataFrame, peer_logliks: pd.DataFrame) -> pd.DataFrame:
    """Count, by status, the `fits` whose log-likelihood is below each peer's, and those at least 0.01 above it."""
    columns = {"fits": pd.Series(True, fits.index)}
    for name, peer_loglik in peer_logliks.items():
        columns[f"below {name}"] = fits["loglik"] < peer_loglik - LOGLIK_TOLERANCE
        columns[f"above {name} by 0.01"] = ~(fits["loglik"] < peer_loglik + 0.01)
    return pd.DataFrame(columns).groupby(fits["status"]).sum()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.zeroinfl_loglik", description=__doc__)
    parser.add_argument("--samples", type=int, default=500)
    seeds = range(parser.parse_args().samples)
    samples = [simulate_sample(seed, *scenario) for seed, scenario in zip(seeds, cycle(SCENARIOS), strict=False)]
    with warnings.catch_warnings(record=True):  # statsmodels overrides an "ignore" filter
        table = tabulate_comparisons(fit_jaxglm(samples), compute_peer_logliks(samples))
    print(table.to_string())
    sys.exit(int(table.filter(like="below").loc["ok"].any()))


if __name__ == "__main__":
    main()
