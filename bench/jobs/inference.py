"""Intervals, tests, predictions and diagnostics of a Poisson fit. Every timed call includes the fit."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bench.harness import Data, Implementation, Job, TimedFunction
from bench.jobs.common import import_jaxglm, import_statsmodels, simulate_survey

if TYPE_CHECKING:
    from jaxglm import Fit

SMALL_ROW_COUNT, COUNTS = 1500, np.arange(20)


def simulate_households(row_count: int) -> Data:
    """Simulate overdispersed counts, for which the dispersion tests reject, in clusters of 20 rows."""
    data = simulate_survey(row_count, "negative_binomial")
    data["frame"]["village"] = np.arange(row_count) // 20
    return data


def fit_jaxglm(data: Data, family: str = "poisson") -> "Fit":
    return import_jaxglm().glm(data["formula"], data["frame"], family=family)


def fit_statsmodels(data: Data, model: str = "Poisson", **options: Any) -> Any:
    """Fit a model of statsmodels.discrete, whose Newton solver is faster than `GLM`."""
    return getattr(import_statsmodels(), model).from_formula(data["formula"], data["frame"]).fit(disp=0, **options)


def create_statsmodels_peer(code: TimedFunction, tolerance: float = Implementation.tolerance) -> Implementation:
    return Implementation("statsmodels", code, "statsmodels.api", tolerance=tolerance)


def create_r_peer(package: str, code: str, tolerance: float = Implementation.tolerance) -> Implementation:
    program = f"fit <- glm(as.formula(formula), poisson, frame); {code}"
    return Implementation(f"R {package}", program, package, tolerance=tolerance)


def compute_lr_statsmodels(data: Data) -> ArrayLike:
    return 2 * (fit_statsmodels(data, "NegativeBinomial", maxiter=200).llf - fit_statsmodels(data).llf)


def compute_margins_statsmodels(data: Data) -> ArrayLike:
    effects = fit_statsmodels(data).get_margeff()
    return [effects.margeff[-2:], effects.margeff_se[-2:]]


def compute_influence_statsmodels(data: Data) -> ArrayLike:
    sm = import_statsmodels()
    influence = sm.GLM.from_formula(data["formula"], data["frame"], family=sm.families.Poisson()).fit().get_influence()
    return [influence.hat_matrix_diag, influence.cooks_distance[0]]


def compute_quantile_residuals_statsmodels(data: Data) -> ArrayLike:
    special, y, mu = import_module("scipy.special"), data["frame"]["y"].to_numpy(), fit_statsmodels(data).predict()
    lower, upper = np.nan_to_num(special.pdtr(y - 1, mu)), special.pdtr(y, mu)
    return special.ndtri(lower + np.random.default_rng(0).random(len(y)) * (upper - lower))


def compute_influence_jaxglm(data: Data) -> ArrayLike:
    fit = fit_jaxglm(data)
    return [fit.hat, fit.cooks]


def create_jobs(
    name: str, description: str, large_row_count: int, code: TimedFunction, *peers: Implementation, target: float = 2
) -> list[Job]:
    """Create a small and a large job. `large_row_count` keeps the slowest peer within a few seconds."""
    return [
        Job(
            f"infer-{name}-{size}",
            f"{description}, {row_count:,} x 8",
            target,
            partial(simulate_households, row_count),
            code,
            peers,
        )
        for size, row_count in (("small", SMALL_ROW_COUNT), ("large", large_row_count))
    ]


JOBS = [
    *create_jobs(
        "profile",
        "profile intervals",
        20_000,
        lambda data: fit_jaxglm(data).confint(),
        create_r_peer("MASS", "t(confint(fit))", tolerance=1e-3),  # R interpolates a spline
        target=10,
    ),
    *create_jobs(
        "hc3",
        "HC3 standard errors",
        200_000,
        lambda data: fit_jaxglm(data).tidy(type="HC3")["se"],
        create_r_peer("sandwich", "sqrt(diag(vcovHC(fit)))"),  # statsmodels gives HC0 under this name
    ),
    *create_jobs(
        "cluster",
        "clustered standard errors",
        200_000,
        lambda data: fit_jaxglm(data).tidy(type="HC1", cluster="village")["se"],
        create_r_peer("sandwich", "sqrt(diag(vcovCL(fit, frame$village, type = 'HC1')))"),
        create_statsmodels_peer(
            lambda data: fit_statsmodels(data, cov_type="cluster", cov_kwds={"groups": data["frame"]["village"]}).bse
        ),
    ),
    *create_jobs(
        "anova",
        "sequential analysis of deviance",
        200_000,
        lambda data: fit_jaxglm(data).anova()["deviance"],
        create_r_peer("stats", "anova(fit, test = 'Chisq')$Deviance[-1]"),
        target=10,
    ),
    *create_jobs(
        "drop1",
        "single-term deletions",
        200_000,
        lambda data: fit_jaxglm(data).drop1()["deviance"],
        create_r_peer("stats", "drop1(fit, test = 'Chisq')$LRT[-1]"),
        target=10,
    ),
    *create_jobs(
        "lr",
        "Poisson against negative binomial",
        50_000,
        lambda data: import_jaxglm().lr_test(fit_jaxglm(data), fit_jaxglm(data, "negative_binomial")).statistic,
        create_r_peer("MASS", "2 * (logLik(glm.nb(as.formula(formula), frame)) - logLik(fit))"),
        create_statsmodels_peer(compute_lr_statsmodels),
    ),
    *create_jobs(
        "dispersion",
        "Cameron and Trivedi's test",
        200_000,
        lambda data: fit_jaxglm(data).dispersion_test("cameron_trivedi").statistic,
        create_r_peer("AER", "dispersiontest(fit)$statistic"),
        # The closest variant uses HC3 standard errors, which differ by a factor of sqrt(1 - 1 / n).
        create_statsmodels_peer(
            lambda data: fit_statsmodels(data).get_diagnostic().test_dispersion().statistic[6], tolerance=1e-3
        ),
    ),
    *create_jobs(
        "margins",
        "average slopes with standard errors",
        100_000,
        lambda data: fit_jaxglm(data).marginal_effects(["age", "income"])[["estimate", "se"]].T,
        create_statsmodels_peer(compute_margins_statsmodels),
    ),
    *create_jobs(
        "predict",
        "predictions for new rows with confidence intervals",
        200_000,
        lambda data: fit_jaxglm(data).predict(data["frame"], interval="confidence")[["lower", "upper"]],
        create_r_peer(
            "stats", "with(predict(fit, frame, se.fit = TRUE), exp(t(fit + outer(se.fit, qnorm(c(0.025, 0.975))))))"
        ),
        create_statsmodels_peer(lambda data: fit_statsmodels(data).get_prediction(data["frame"]).conf_int()),
    ),
    *create_jobs(
        "probabilities",
        "probabilities of 20 counts in each row",
        100_000,
        lambda data: fit_jaxglm(data).probabilities(counts=COUNTS),
        create_r_peer("stats", "outer(0:19, fitted(fit), dpois)"),
        create_statsmodels_peer(lambda data: fit_statsmodels(data).predict(which="prob", y_values=COUNTS)),
    ),
    *create_jobs(
        "influence",
        "leverages and Cook's distances",
        200_000,
        compute_influence_jaxglm,
        create_r_peer(
            "stats",
            "measures <- influence(fit, do.coef = FALSE); c(measures$hat, cooks.distance(fit, measures))",
            tolerance=1e-3,
        ),
        create_statsmodels_peer(compute_influence_statsmodels),
    ),
    *create_jobs(
        "quantile",
        "randomised quantile residuals",
        200_000,
        lambda data: fit_jaxglm(data).residuals("quantile", seed=0),
        create_statsmodels_peer(compute_quantile_residuals_statsmodels),
    ),
    *create_jobs(
        "vif",
        "generalised variance inflation",
        200_000,
        lambda data: fit_jaxglm(data).vif()["gvif"],
        create_r_peer("car", "vif(fit)[, 1]"),
    ),
]
