"""One small fit, its leave-one-out cross-validation and its bootstrap. Every timed call includes the fit."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from bench.harness import Data, Implementation, Job, run_python
from bench.jobs.common import import_glmax, import_jaxglm, import_statsmodels, simulate_arrays, simulate_survey

RESAMPLE_COUNT = 2000


@cache
def build_glmax_refits() -> Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike]:
    """Return a jitted function of X, y and a matrix with one vector of row indices per refit."""
    import jax

    glmax = import_glmax()
    return jax.jit(
        jax.vmap(lambda X, y, rows: glmax.fit(glmax.Poisson(), X[rows], y[rows]).params.beta, (None, None, 0))
    )


def run_loo_glmax(data: Data) -> ArrayLike:
    indices = np.arange(len(data["y"]))
    return build_glmax_refits()(data["X"], data["y"], indices[:-1] + (indices[:-1] >= indices[:, None]))


def refit_statsmodels(data: Data, row_selections: Iterable[np.ndarray]) -> ArrayLike:
    sm = import_statsmodels()
    return [sm.GLM(data["y"][rows], data["X"][rows], sm.families.Poisson()).fit().params for rows in row_selections]


def create_loo_job(
    name: str, row_count: int, column_count: int, fraction: float, target: float = 10, reference_peer: str | None = None
) -> Job:
    """Create a leave-one-out job whose peers run at most `fraction` of the folds."""
    fold_count = round(row_count * fraction)
    fastglm = f"sapply(1:{fold_count}, function(i) fastglmPure(X[-i, ], y[-i], poisson(), method = 2)$coefficients)"
    peers = [
        Implementation("fastglm loop", fastglm, "fastglm", fraction),
        Implementation(
            "statsmodels loop",
            lambda data: refit_statsmodels(data, (np.arange(row_count) != fold for fold in range(fold_count // 5))),
            "statsmodels.api",
            fraction / 5,
        ),
    ]
    if fraction == 1:
        peers.append(Implementation("glmax under vmap", run_loo_glmax, "glmax"))
    return Job(
        name,
        f"exact leave-one-out, Poisson, {row_count:,} x {column_count}",
        target,
        partial(simulate_arrays, row_count, column_count),
        lambda data: import_jaxglm().glm_fit(data["X"], data["y"], family="poisson").loocv().coef,
        peers,
        reference_peer,
    )


def simulate_resamples(row_count: int, column_count: int, family: str, resample_count: int) -> Data:
    """Precompute for the peers the resample indices that jaxglm draws from seed 0 within its timed call."""
    indices = np.random.default_rng(0).integers(row_count, size=(resample_count, row_count))
    return simulate_arrays(row_count, column_count, family) | {"indices": indices}


def format_r_bootstrap(resample_count: int, fit_expression: str) -> str:
    return f"sapply(1:{resample_count}, function(b) {{ i <- indices[b, ] + 1; {fit_expression} }})"


def create_bootstrap_job(
    name: str, row_count: int, column_count: int, fraction: float, target: float = 8, reference_peer: str | None = None
) -> Job:
    """Create a Poisson bootstrap job whose peers run at most `fraction` of the resamples."""
    peer_resample_count = round(RESAMPLE_COUNT * fraction)
    fastglm = format_r_bootstrap(peer_resample_count, "fastglmPure(X[i, ], y[i], poisson(), method = 2)$coefficients")
    return Job(
        name,
        f"{RESAMPLE_COUNT:,} case resamples, Poisson, {row_count:,} x {column_count}",
        target,
        partial(simulate_resamples, row_count, column_count, "poisson", peer_resample_count),
        lambda data: (
            import_jaxglm().glm_fit(data["X"], data["y"], family="poisson").bootstrap(RESAMPLE_COUNT, seed=0).coef
        ),
        [
            Implementation("fastglm loop", fastglm, "fastglm", fraction),
            Implementation(
                "glmax under vmap",
                lambda data: build_glmax_refits()(data["X"], data["y"], data["indices"]),
                "glmax",
                fraction,
            ),
            Implementation(
                "statsmodels loop",
                lambda data: refit_statsmodels(data, data["indices"][: peer_resample_count // 10]),
                "statsmodels.api",
                fraction / 10,
            ),
        ],
        reference_peer,
    )


def bootstrap_negative_binomial(data: Data) -> np.ndarray:
    result = import_jaxglm().glm_fit(data["X"], data["y"], family="negative_binomial").bootstrap(RESAMPLE_COUNT, seed=0)
    return np.column_stack([result.coef, result.theta])


def summarize_jaxglm(data: Data) -> float:
    fit = import_jaxglm().glm(data["formula"], data["frame"], family="poisson")
    str(fit.summary())
    return fit.deviance


def summarize_statsmodels(data: Data) -> float:
    sm = import_statsmodels()
    fit = sm.GLM.from_formula(data["formula"], data["frame"], family=sm.families.Poisson()).fit()
    str(fit.summary())
    return fit.deviance


COLD_START_PROGRAMS = {
    "jaxglm": "import jaxglm as jg; fit = jg.glm(formula, jg.datasets.load('quine'), family='poisson')",
    "statsmodels": "import pandas as pd, statsmodels.api as sm; quine = pd.read_csv('tests/reference/data/quine.csv');"
    "fit = sm.GLM.from_formula(formula, quine, family=sm.families.Poisson()).fit()",
}


def run_cold_start(library: str, data: Data) -> float:
    program = f"formula = 'Days ~ Sex + Age + Eth + Lrn'; {COLD_START_PROGRAMS[library]}"
    return float(run_python(f"{program}; print(fit.summary()); print(fit.deviance)").split()[-1])


JOBS = [
    create_loo_job("loo", 1500, 8, fraction=1, target=80, reference_peer="statsmodels loop"),
    create_loo_job("loo-small", 300, 5, fraction=1),
    create_loo_job("loo-large", 20_000, 20, fraction=0.005),
    create_bootstrap_job("boot", 1500, 8, fraction=1, target=12, reference_peer="fastglm loop"),
    create_bootstrap_job("boot-small", 120, 4, fraction=1),
    create_bootstrap_job("boot-large", 20_000, 13, fraction=0.05),
    Job(
        "boot-nb",
        "2,000 case resamples, negative binomial with theta refitted, 1,500 x 8",
        60,
        partial(simulate_resamples, 1500, 8, "negative_binomial", 200),
        bootstrap_negative_binomial,
        [
            Implementation(
                "fastglm_nb loop",
                format_r_bootstrap(200, "with(fastglm_nb(X[i, ], y[i]), c(coefficients, theta))"),
                "fastglm",
                fraction=0.1,
            ),
            Implementation(
                "glm.nb loop",
                format_r_bootstrap(40, "with(glm.nb(y[i] ~ X[i, ] - 1), c(coefficients, theta))"),
                "MASS",
                fraction=0.02,
            ),
        ],
        reference_peer="fastglm_nb loop",
    ),
    Job(
        "small",
        "formula to summary text, Poisson, 1,500 x 8",
        2,
        partial(simulate_survey, 1500),
        summarize_jaxglm,
        [
            Implementation(
                "R glm",
                "fit <- glm(as.formula(formula), poisson, frame); capture.output(summary(fit)); deviance(fit)",
                "stats",
            ),
            Implementation("statsmodels", summarize_statsmodels, "statsmodels.api"),
        ],
    ),
    Job(
        "cold",
        "a new process imports, fits quine and prints the summary",
        1.3,
        dict,
        partial(run_cold_start, "jaxglm"),
        [Implementation("statsmodels", partial(run_cold_start, "statsmodels"), "statsmodels")],
    ),
]
