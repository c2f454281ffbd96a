"""One large model, from arrays or a frame to its coefficients and standard errors."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bench.harness import Data, Implementation, Job
from bench.jobs.common import (
    evaluate_coefficients,
    fit_rustystats,
    import_glmax,
    import_jaxglm,
    simulate_arrays,
    simulate_response,
)

R_FAMILIES = {"poisson": "poisson()", "binomial": "binomial()", "gamma": "Gamma('log')"}


def fit_jaxglm(family: str, link: str | None, data: Data) -> ArrayLike:
    fit = import_jaxglm().glm_fit(data["X"], data["y"], family=family, link=link)
    _ = fit.se, fit.deviance
    return fit.coef


def fit_glum(family: str, data: Data) -> ArrayLike:
    link = "logit" if family == "binomial" else "log"
    model = import_module("glum").GeneralizedLinearRegressor(family=family, link=link, alpha=0, fit_intercept=False)
    return model.fit(data["X"], data["y"]).coef_


def fit_glmax(data: Data) -> ArrayLike:
    glmax = import_glmax()
    fit = glmax.fit(glmax.Poisson(), data["X"], data["y"])
    np.asarray(glmax.infer(fit).se)
    return fit.params.beta


def fit_sklearn(data: Data) -> ArrayLike:
    model = import_module("sklearn.linear_model").PoissonRegressor(alpha=0, fit_intercept=False)
    return model.fit(data["X"], data["y"]).coef_


def create_tall_job(
    name: str,
    row_count: int,
    column_count: int,
    family: str = "poisson",
    target: float = 2,
    reference_peer: str | None = None,
    extra_peers: Sequence[Implementation] = (),
) -> Job:
    link = "log" if family == "gamma" else None
    peers = [Implementation("rustystats", partial(fit_rustystats, family, link), "rustystats", tolerance=1e-3)]
    if family == "negative_binomial":
        peers.append(Implementation("fastglm_nb", "fastglm_nb(X, y)$coefficients", "fastglm"))
    else:
        fastglm = f"fastglmPure(X, y, {R_FAMILIES[family]}, method = 2)$coefficients"
        peers.append(Implementation("fastglm", fastglm, "fastglm", tolerance=1e-3))
        peers.append(Implementation("glum without SEs", partial(fit_glum, family), "glum", tolerance=1e-2))
    return Job(
        name,
        f"{family}, {row_count:,} x {column_count}",
        target,
        partial(simulate_arrays, row_count, column_count, family),
        partial(fit_jaxglm, family, link),
        [*peers, *extra_peers],
        reference_peer,
    )


def simulate_factors(row_count: int, level_counts: list[int]) -> Data:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((row_count, 3)), columns=["a", "b", "c"])
    eta = 0.3 + frame.to_numpy() @ [0.2, -0.1, 0.1]
    for level_count in level_counts:
        codes, levels = rng.integers(level_count, size=row_count), [f"level{code:04}" for code in range(level_count)]
        frame[f"f{level_count}"] = pd.Categorical.from_codes(codes, levels)
        eta += rng.normal(0, 0.15, level_count)[codes]
    return {"frame": frame.assign(y=simulate_response(rng, "poisson", eta))}


def fit_factors_glum(data: Data) -> ArrayLike:
    model = import_module("glum").GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True)
    return model.fit(data["frame"].drop(columns="y"), data["frame"]["y"]).coef_[:3]


def create_factors_job(
    name: str, row_count: int, level_counts: list[int], target: float = 2, reference_peer: str | None = None
) -> Job:
    absorbed = " + ".join(f"f{level_count}" for level_count in level_counts)
    fixest = f"fit <- fepois(y ~ a + b + c | {absorbed}, frame, vcov = 'iid', nthreads = 0); se(fit); coef(fit)"
    return Job(
        name,
        f"Poisson by formula, {row_count:,} rows, 3 numeric predictors, "
        f"and {len(level_counts)} factors of {level_counts[0]} to {level_counts[-1]:,} levels",
        target,
        partial(simulate_factors, row_count, level_counts),
        lambda data: evaluate_coefficients(import_jaxglm().glm("y ~ .", data["frame"], family="poisson"))[1:4],
        [
            Implementation("fixest", fixest, "fixest"),
            Implementation("glum without SEs", fit_factors_glum, "glum", tolerance=1e-2),
        ],
        reference_peer,
    )


EXTRA_POISSON_PEERS = [
    Implementation("glmax", fit_glmax, "glmax"),
    Implementation("scikit-learn without SEs", fit_sklearn, "sklearn.linear_model", is_comparable=False, tolerance=0.1),
]
JOBS = [
    create_tall_job("tall", 1_000_000, 50, target=4, reference_peer="rustystats", extra_peers=EXTRA_POISSON_PEERS),
    create_tall_job("tall-nb", 1_000_000, 20, "negative_binomial", target=14, reference_peer="rustystats"),
    create_tall_job("tall-logistic", 1_000_000, 30, "binomial"),
    create_tall_job("tall-gamma", 1_000_000, 30, "gamma"),
    create_tall_job("tall-20k-25", 20_000, 25),
    create_tall_job("tall-100k-10", 100_000, 10),
    create_tall_job("tall-1m-10", 1_000_000, 10),
    create_tall_job("tall-10m-10", 10_000_000, 10),
    create_tall_job("tall-100k-500", 100_000, 500),
    create_factors_job("factors", 1_000_000, [5, 10, 20, 40, 75, 150], target=7, reference_peer="fixest"),
    create_factors_job("factors-1000", 500_000, [20, 1000]),
]
