"""Simulation studies, including their sampling, and the workload of a typical notebook.

Each implementation of a study draws different samples, so their coverages agree only within Monte Carlo error.
"""

import sys
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from bench.harness import ROOT, Data, Implementation, Job, run_python
from bench.jobs.common import import_jaxglm, import_statsmodels, simulate_response


def simulate_design() -> Data:
    return {"x": np.random.default_rng(0).standard_normal(200)}


def run_study_jaxglm(data: Data, **options: object) -> pd.Series:
    jg = import_jaxglm()
    generator = jg.generators.NegativeBinomial(theta=2)
    table = jg.study("~ x", data, coef=[1.5, 0.3], generators=generator, seed=0, **options).table
    return table.query("term == 'x'")["coverage"]


R_SETUP = "set.seed(0); X <- cbind(1, x); mu <- exp(1.5 + 0.3 * x); family <- poisson(); "
R_INTERVAL_STUDY = """rowMeans(replicate(1000, {
  y <- rnbinom(200, 2, mu = mu); fit <- fastglmPure(X, y, family, method = 2); nb <- fastglm_nb(X, y)
  m <- fit$fitted.values; bread <- solve(crossprod(X, m * X)); influence <- X %*% bread
  robust <- sqrt(sum((influence[, 2] * (y - m) / (1 - m * rowSums(influence * X)))^2))
  se <- c(fit$se[2], fit$se[2] * sqrt(sum((y - m)^2 / m) / 198), nb$se[2], robust)
  abs(c(fit$coefficients[2], fit$coefficients[2], nb$coefficients[2], fit$coefficients[2]) - 0.3) < 1.96 * se
}))"""
R_BOOTSTRAP_STUDY = """mean(replicate(20, {
  y <- rnbinom(200, 2, mu = mu)
  slopes <- replicate(500, { i <- sample.int(200, replace = TRUE)
    fastglmPure(X[i, ], y[i], family, method = 2)$coefficients[2] })
  prod(quantile(slopes, c(0.025, 0.975)) - 0.3) < 0
}))"""


def run_study_statsmodels(data: Data) -> np.ndarray:
    sm = import_statsmodels()
    rng, X, is_covered = np.random.default_rng(0), sm.add_constant(data["x"]), []
    for _ in range(200):
        y = simulate_response(rng, "negative_binomial", X @ [1.5, 0.3], theta=2)
        model = sm.GLM(y, X, sm.families.Poisson())
        fits = model.fit(), model.fit(scale="X2"), sm.NegativeBinomial(y, X).fit(disp=0), model.fit(cov_type="HC0")
        is_covered.append([abs(fit.params[1] - 0.3) < 1.96 * fit.bse[1] for fit in fits])
    return np.mean(is_covered, axis=0)


TERMS = ("Sex", "Age", "Eth", "Lrn", "Eth:Sex")
FORMULAS = [f"Days ~ {' + '.join(terms)}" for size in (1, 2, 3) for terms in combinations(TERMS, size)][:20]


def run_notebook_jaxglm() -> None:
    """Print the minimum leave-one-out mean squared error, then the compilation count."""
    import jax.monitoring

    import jaxglm as jg

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    quine = jg.datasets.load("quine")
    for formula in FORMULAS:
        fits = [jg.glm(formula, quine, family=name) for name in ("poisson", "quasipoisson", "negative_binomial")]
        print(*(fit.summary() for fit in fits), file=sys.stderr)
    print(jg.compare(*fits, cv="loo")["mse"].min(), events.count("/jax/core/compile/backend_compile_duration"))


def run_notebook_statsmodels() -> None:
    sm = import_statsmodels()
    quine = pd.read_csv(ROOT / "tests/reference/data/quine.csv")
    poisson = partial(sm.GLM, family=sm.families.Poisson())
    for formula in FORMULAS:
        model = sm.GLM.from_formula(formula, quine, family=sm.families.Poisson())
        fits = [model.fit(), model.fit(scale="X2"), sm.NegativeBinomial.from_formula(formula, quine).fit(disp=0)]
        print(*(fit.summary() for fit in fits), file=sys.stderr)
    X, y, indices = model.exog, model.endog, np.arange(len(quine))
    errors = [  # quasi-Poisson predictions equal the Poisson predictions
        [y[i] - model_class(y[indices != i], X[indices != i]).fit(disp=0).predict(X[[i]])[0] for i in indices]
        for model_class in (poisson, sm.NegativeBinomial)
    ]
    print(np.square(errors).mean(axis=1).min(), 0)


def spawn_notebook(library: str, data: Data) -> float:
    program = f"from bench.jobs.studies import run_notebook_{library} as run_notebook; run_notebook()"
    return float(run_python(program).split()[0])


ANALYSIS_PROGRAM = """
import jaxglm as jg
quine, formula = jg.datasets.load("quine"), "Days ~ Sex + Age + Eth + Lrn"
poisson, nb = (jg.glm(formula, quine, family=name) for name in ("poisson", "negative_binomial"))
print(poisson.summary(), nb.summary(), nb.confint(), jg.compare(poisson, nb, cv="loo"))
print(nb.bootstrap(2000, seed=0).confint(), nb.anova())
inflated = jg.zeroinfl(f"{formula} | 1", quine, family="negative_binomial")
print(inflated.summary(), inflated.loglik)
"""

JOBS = [
    Job(
        "study",
        "10,000 samples of 200 rows: Poisson, quasi-Poisson, negative binomial and sandwich intervals",
        20,
        simulate_design,
        partial(run_study_jaxglm, replicates=10_000),
        [
            Implementation("fastglm loop", R_SETUP + R_INTERVAL_STUDY, "fastglm", fraction=0.1, tolerance=0.1),
            Implementation("statsmodels loop", run_study_statsmodels, "statsmodels.api", fraction=0.02, tolerance=0.15),
        ],
    ),
    Job(
        "study-nested",
        "500 samples of 200 rows, each with 500 resamples",
        20,
        simulate_design,
        partial(run_study_jaxglm, replicates=500, resamples=500, methods=["bootstrap"]),
        [Implementation("fastglm loop", R_SETUP + R_BOOTSTRAP_STUDY, "fastglm", fraction=0.04, tolerance=0.2)],
    ),
    Job(
        "notebook",
        "a new process fits 20 formulas in 3 families, with summaries, then compares 3 fits by leave-one-out",
        2,
        dict,
        partial(spawn_notebook, "jaxglm"),
        [Implementation("statsmodels", partial(spawn_notebook, "statsmodels"), "statsmodels", tolerance=1e-3)],
    ),
    Job(
        "analysis",
        "a new process fits 3 count models to quine, with summaries, profile intervals, leave-one-out, "
        "2,000 resamples and an analysis of deviance",
        1,
        dict,
        lambda _: float(run_python(ANALYSIS_PROGRAM).split()[-1]),
    ),
]
