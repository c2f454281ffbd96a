"""Thousands of models in one call. A peer that runs a subset of the models receives that subset precomputed.

The full matrix is wrapped in a list, which `save_data` does not export to R.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bench.harness import Data, Implementation, Job
from bench.jobs.common import evaluate_coefficients, import_glmax, import_jaxglm, import_statsmodels, simulate_response


def simulate_responses(
    row_count: int, column_count: int, response_count: int, subset_size: int, mean: float, intercept_std: float
) -> Data:
    """Simulate negative binomial responses, each with different coefficients and theta."""
    rng = np.random.default_rng(0)
    samples = pd.DataFrame(rng.standard_normal((row_count, column_count - 1))).add_prefix("x")
    X = np.column_stack([np.ones(row_count), samples])
    coef = np.vstack(
        [
            rng.normal(np.log(mean), intercept_std, response_count),
            rng.normal(0, 0.15, (column_count - 1, response_count)),
        ]
    )
    Y = simulate_response(rng, "negative_binomial", X @ coef, rng.lognormal(1, 0.5, response_count)).astype(np.int32)
    return {
        "samples": samples,
        "X": X,
        "subset_matrix": Y[:, :subset_size],
        "full_matrix": [sparse.csc_array(Y) if mean < 1 else Y],
    }


def fit_responses_jaxglm(data: Data) -> ArrayLike:
    fits = import_jaxglm().glm_many("~ .", data["samples"], data["full_matrix"][0], family="negative_binomial")
    _ = fits.se, fits.theta
    return fits.coef


@cache
def build_glmax_fits() -> Callable[[np.ndarray, np.ndarray], ArrayLike]:
    import jax

    glmax = import_glmax()
    return jax.jit(jax.vmap(lambda X, y: glmax.fit(glmax.NegativeBinomial(), X, y).params.beta, (None, 1)))


def create_responses_job(
    name: str,
    description: str,
    row_count: int,
    column_count: int,
    response_count: int,
    subset_size: int,
    mean: float,
    intercept_std: float,
    target: float = 10,
    reference_peer: str | None = None,
) -> Job:
    fraction, statsmodels_count = subset_size / response_count, subset_size // 40
    glmgampoi = "t(glm_gp(t(subset_matrix), X, size_factors = FALSE, overdispersion_shrinkage = FALSE, "
    glmgampoi += "do_cox_reid_adjustment = FALSE)$Beta)"
    fastglm = f"sapply(1:{subset_size // 4}, function(j) fastglm_nb(X, subset_matrix[, j])$coefficients)"

    def fit_responses_statsmodels(data: Data) -> ArrayLike:
        sm = import_statsmodels()
        return [
            sm.NegativeBinomial(y, data["X"]).fit(disp=0).params[:-1]
            for y in data["subset_matrix"].T[:statsmodels_count]
        ]

    return Job(
        name,
        description,
        target,
        partial(simulate_responses, row_count, column_count, response_count, subset_size, mean, intercept_std),
        fit_responses_jaxglm,
        [
            Implementation("glmGamPoi", glmgampoi, "glmGamPoi", fraction, tolerance=1e-2),
            Implementation(
                "glmax under vmap",
                lambda data: build_glmax_fits()(data["X"], data["subset_matrix"] * 1.0),
                "glmax",
                fraction,
                tolerance=1e-2,
            ),
            Implementation("fastglm_nb loop", fastglm, "fastglm", fraction / 4, tolerance=1e-2),
            Implementation(
                "statsmodels loop",
                fit_responses_statsmodels,
                "statsmodels.api",
                statsmodels_count / response_count,
                tolerance=1e-2,
            ),
        ],
        reference_peer,
    )


def simulate_groups(group_count: int, max_group_size: int) -> Data:
    """Simulate groups with lognormal sizes of at least 20, and one group of `max_group_size` rows."""
    rng = np.random.default_rng(0)
    group_sizes = np.append(20 + rng.lognormal(4, 1, group_count - 1).astype(int), max_group_size)
    frame = pd.DataFrame(rng.standard_normal((group_sizes.sum(), 3)), columns=["a", "b", "c"])
    frame["group"] = rng.permutation(np.repeat(np.arange(group_count), group_sizes))
    frame["y"] = simulate_response(
        rng, "poisson", rng.normal(1, 0.4, group_count)[frame["group"]] + frame.to_numpy()[:, :3] @ [0.2, -0.1, 0.1]
    )
    return {"frame": frame}


def fit_groups_jaxglm(data: Data) -> ArrayLike:
    fits = import_jaxglm().glm_by("y ~ a + b + c", data["frame"], by="group", family="poisson")
    return evaluate_coefficients(fits)


def fit_groups_statsmodels(data: Data) -> ArrayLike:
    sm = import_statsmodels()
    frame = data["frame"][data["frame"]["group"] < 500].assign(intercept=1.0)
    family = sm.families.Poisson()
    return [
        sm.GLM(group["y"].to_numpy(), group[["intercept", "a", "b", "c"]].to_numpy(), family).fit().params
        for _, group in frame.groupby("group")
    ]


R_GROUP_FITS = """X <- with(frame, cbind(1, a, b, c)); y <- frame$y; family <- poisson()
sapply(split(seq_along(y), as.integer(frame$group)),
  function(i) fastglmPure(X[i, ], y[i], family, method = 2)$coefficients)"""


def simulate_genotypes(row_count: int, column_count: int, subset_size: int) -> Data:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((row_count, 4)), columns=["a", "b", "c", "d"])
    frame["y"] = simulate_response(rng, "poisson", 0.5 + frame.to_numpy() @ [0.2, -0.1, 0.1, 0])
    G = (rng.integers(0, 10, (2, row_count, column_count), np.int8) < 3).sum(axis=0, dtype=np.int8)
    return {"frame": frame, "subset_matrix": G[:, :subset_size], "full_matrix": [G]}


def run_scan(test: str, data: Data) -> ArrayLike:
    return (
        import_jaxglm()
        .glm_scan("y ~ a + b + c + d", data["frame"], data["full_matrix"][0], family="poisson", test=test)
        .p_value
    )


R_SCORE_TESTS = "2 * pnorm(-abs(glm.scoretest(glm(y ~ a + b + c + d, poisson, frame), subset_matrix)))"
R_WALD_TESTS = """X <- with(frame, cbind(1, a, b, c, d)); family <- poisson()
start <- c(fastglmPure(X, frame$y, family)$coefficients, 0)
apply(subset_matrix, 2, function(g) with(fastglmPure(cbind(X, g), frame$y, family, start = start, method = 2),
  2 * pnorm(-abs(coefficients[6] / se[6]))))"""

JOBS = [
    create_responses_job(
        "many",
        "20,000 negative binomial responses, 200 x 6, one theta per response",
        response_count=20_000,
        subset_size=4000,
        row_count=200,
        column_count=6,
        mean=20,
        intercept_std=1,
        target=14,
        reference_peer="glmGamPoi",
    ),
    create_responses_job(
        "many-sparse",
        "2,000 sparse responses of mean 0.1, 5,000 x 3",
        response_count=2000,
        subset_size=400,
        row_count=5000,
        column_count=3,
        mean=0.1,
        intercept_std=0.3,
    ),
    create_responses_job(
        "many-few-rows",
        "20,000 negative binomial responses, 12 x 2",
        response_count=20_000,
        subset_size=4000,
        row_count=12,
        column_count=2,
        mean=50,
        intercept_std=1,
    ),
    Job(
        "by",
        "5,000 Poisson groups of 20 to 100,000 rows, 4 columns",
        10,
        partial(simulate_groups, 5000, 100_000),
        fit_groups_jaxglm,
        [
            Implementation("fastglm loop", R_GROUP_FITS, "fastglm"),
            Implementation("statsmodels loop", fit_groups_statsmodels, "statsmodels.api", fraction=0.1),
        ],
    ),
    Job(
        "scan",
        "score tests of 100,000 columns, Poisson, 1,000 x 5",
        10,
        partial(simulate_genotypes, 1000, 100_000, 20_000),
        partial(run_scan, "score"),
        [Implementation("R statmod", R_SCORE_TESTS, "statmod", fraction=0.2, tolerance=1e-3)],
    ),
    Job(
        "scan-wald",
        "Wald tests of 100,000 columns, Poisson, 1,000 x 5",
        10,
        partial(simulate_genotypes, 1000, 100_000, 2000),
        partial(run_scan, "wald"),
        [Implementation("fastglm loop", R_WALD_TESTS, "fastglm", fraction=0.02, tolerance=1e-3)],
    ),
]
