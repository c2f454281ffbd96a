"""Two-part models: one large fit, and a bootstrap."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bench.harness import Data, Implementation, Job
from bench.jobs.common import import_jaxglm, import_statsmodels, simulate_response

if TYPE_CHECKING:
    from jaxglm import Fit

FORMULA = "y ~ a + b + c + d | a + b"
R_DISTRIBUTIONS = {"poisson": "poisson", "negative_binomial": "negbin"}


def simulate_zero_inflated(row_count: int, family: str, resample_count: int = 0) -> Data:
    """Return zero-inflated counts, and the peers' row indices for the first `resample_count` resamples."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((row_count, 4)), columns=["a", "b", "c", "d"])
    counts = simulate_response(rng, family, 1 + frame.to_numpy() @ [0.3, -0.2, 0.1, 0])
    frame["y"] = counts * (rng.logistic(size=row_count) > 0.5 * frame["a"] - 0.7)
    return {"frame": frame, "indices": np.random.default_rng(0).integers(row_count, size=(resample_count, row_count))}


def fit_jaxglm(model: str, family: str, data: Data) -> "Fit":
    return getattr(import_jaxglm(), model)(FORMULA, data["frame"], family=family)


def fit_statsmodels(data: Data) -> np.ndarray:
    X = data["frame"].drop(columns="y").to_numpy()
    X = np.column_stack([np.ones(len(X)), X])
    model = import_statsmodels().ZeroInflatedPoisson(data["frame"]["y"].to_numpy(), X, exog_infl=X[:, :3])
    return np.roll(model.fit(disp=0, maxiter=200).params, -3)


def format_r_call(function: str, family: str, frame: str) -> str:
    return f"coef({function}({FORMULA}, {frame}, dist = '{R_DISTRIBUTIONS[family]}'))"


def create_jobs(name: str, model: str, family: str) -> list[Job]:
    r_functions = {"fastglm": {"zeroinfl": "fastglm_zi", "hurdle": "fastglm_hurdle"}[model], "pscl": model}
    single_fit_peers = [
        Implementation(package, format_r_call(function, family, "frame"), package, tolerance=1e-2)
        for package, function in r_functions.items()
    ]
    if (model, family) == ("zeroinfl", "poisson"):
        single_fit_peers.append(Implementation("statsmodels", fit_statsmodels, "statsmodels.api", tolerance=1e-2))
    bootstrap_peers = [
        Implementation(
            f"{package} loop",
            f"sapply(1:20, function(b) {format_r_call(function, family, 'frame[indices[b, ] + 1, ]')})",
            package,
            fraction=0.02,
            tolerance=1e-2,
        )
        for package, function in r_functions.items()
    ]
    fit_model = partial(fit_jaxglm, model, family)
    return [
        Job(
            name,
            f"{model}, {family}, 100,000 rows",
            2,
            partial(simulate_zero_inflated, 100_000, family),
            lambda data: fit_model(data).coef,
            single_fit_peers,
        ),
        Job(
            f"{name}-boot",
            f"1,000 case resamples of {model}, {family}, 1,000 rows",
            10,
            partial(simulate_zero_inflated, 1000, family, resample_count=20),
            lambda data: fit_model(data).bootstrap(1000, seed=0).coef,
            bootstrap_peers,
        ),
    ]


JOBS = [
    *create_jobs("zip", "zeroinfl", "poisson"),
    *create_jobs("zinb", "zeroinfl", "negative_binomial"),
    *create_jobs("hurdle", "hurdle", "poisson"),
    *create_jobs("hurdle-nb", "hurdle", "negative_binomial"),
]
