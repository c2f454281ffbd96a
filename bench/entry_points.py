"""Time one fit of each family through each entry point, at three row counts: `python -m bench.entry_points`."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bench import harness
from bench.harness import Data, TimedFunction, Timing
from bench.jobs.common import evaluate_coefficients, fit_rustystats, import_statsmodels, simulate_response
from bench.tables import format_header, format_row, format_seconds


class FamilySettings(NamedTuple):
    response_distribution: str
    statsmodels_class: str
    link: str | None = "log"  # None selects the default link
    is_in_rustystats: bool = True


FAMILIES = {
    "poisson": FamilySettings("poisson", "Poisson"),
    "quasipoisson": FamilySettings("negative_binomial", "Poisson"),
    "negative_binomial": FamilySettings("negative_binomial", "NegativeBinomial"),
    "negative_binomial1": FamilySettings("negative_binomial", "NegativeBinomial", is_in_rustystats=False),
    "binomial": FamilySettings("binomial", "Binomial", link=None),
    "gaussian": FamilySettings("gaussian", "Gaussian", link=None),
    "gamma": FamilySettings("gamma", "Gamma"),
    "inverse_gaussian": FamilySettings("gamma", "InverseGaussian", is_in_rustystats=False),
    "tweedie": FamilySettings("poisson", "Tweedie"),
}
FORMULA = "y ~ site + a + b + c"
ROW_COUNTS = (3000, 30_000, 300_000)
WARM_BUDGET_SECONDS, TOLERANCE = 0.5, 1e-2
COLUMNS = ("Family", "Rows", "First call", "Peak", "Arrays", "pandas", "polars", "Kernel", "Fastest peer", "Ratio")


def simulate_data(family_name: str, row_count: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the same data as a frame, and as X and y."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {"a": rng.normal(size=row_count), "b": rng.random(row_count), "c": rng.exponential(size=row_count)}
    )
    frame["site"] = rng.choice(["east", "north", "south", "west"], row_count)
    X = np.column_stack([np.ones(row_count), pd.get_dummies(frame["site"], drop_first=True), frame[["a", "b", "c"]]])
    eta = X @ [0.8, 0.2, -0.1, 0, 0.3, -0.4, 0.1]
    frame["y"] = y = simulate_response(rng, FAMILIES[family_name].response_distribution, eta)
    return frame, np.ascontiguousarray(X), y


def build_entry_points(family_name: str, frame: pd.DataFrame, X: np.ndarray, y: np.ndarray) -> dict[str, TimedFunction]:
    # Imported here, because the peers' interpreters also import this module and may lack these packages.
    import jax
    import polars

    import jaxglm as jg
    from jaxglm.families import as_family

    family = jg.Tweedie(power=1.5) if family_name == "tweedie" else as_family(family_name, FAMILIES[family_name].link)
    polars_frame = polars.DataFrame({column: frame[column].tolist() for column in frame})
    jitted_fit = jax.jit(lambda X, y: jg.kernel.fit(family, X, y).coef)

    def fit_kernel(_: Data) -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(jitted_fit(X, y))

    return {
        "arrays": lambda _: evaluate_coefficients(jg.glm_fit(X, y, family=family)),
        "pandas": lambda _: evaluate_coefficients(jg.glm(FORMULA, frame, family=family)),
        "polars": lambda _: evaluate_coefficients(jg.glm(FORMULA, polars_frame, family=family)),
        "kernel": fit_kernel,
    }


def fit_statsmodels(family_name: str, link: str | None, data: Data) -> ArrayLike:
    sm, X, y, class_name = import_statsmodels(), data["X"], data["y"], FAMILIES[family_name].statsmodels_class
    if class_name == "NegativeBinomial":
        model = sm.NegativeBinomial(y, X, loglike_method="nb1" if family_name.endswith("1") else "nb2")
        fit = model.fit(disp=0, maxiter=200)
    else:
        options = {"var_power": 1.5} if family_name == "tweedie" else {}
        fit = sm.GLM(y, X, getattr(sm.families, class_name)(link and sm.families.links.Log(), **options)).fit()
    _ = fit.bse
    return fit.params[: X.shape[1]]


PEERS = {"statsmodels": fit_statsmodels, "rustystats": fit_rustystats}


def time_peers(family_name: str, X: np.ndarray, y: np.ndarray) -> dict[str, Timing]:
    """Time each installed peer on arrays, its fastest input type."""
    timings = {}
    with TemporaryDirectory() as path:
        harness.save_data({"X": X, "y": y}, directory := Path(path))
        for peer in PEERS if FAMILIES[family_name].is_in_rustystats else ["statsmodels"]:
            if python := harness.find_python(peer):
                command = [python, "-m", "bench.entry_points", family_name, "--peer", peer, directory]
                timings[peer] = harness.spawn_worker(command, directory)
    return timings


def time_family(family_name: str, row_count: int) -> str:
    """Time every entry point and peer, and return the row of the table."""
    frame, X, y = simulate_data(family_name, row_count)
    timings = {
        name: harness.time_function(function, {}, WARM_BUDGET_SECONDS)
        for name, function in build_entry_points(family_name, frame, X, y).items()
    }
    array_timing, peer_timings = timings["arrays"], time_peers(family_name, X, y)
    values = [family_name, f"{row_count:,}", format_seconds(array_timing.first_seconds)]
    values += [f"{array_timing.peak_mb:.0f} MB", *(format_seconds(timing.warm_seconds) for timing in timings.values())]
    if peer_timings:
        seconds, fastest = min((timing.warm_seconds, name) for name, timing in peer_timings.items())
        values += [f"{fastest}, {format_seconds(seconds)}", f"{seconds / array_timing.warm_seconds:.1f}×"]
    else:
        values += ["none", ""]
    mismatches = [
        name
        for name, timing in (timings | peer_timings).items()
        if not harness.compute_relative_difference(array_timing.result, timing.result) < TOLERANCE
    ]
    return format_row(values) + (f" RESULTS DIFFER: {mismatches}" if mismatches else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.entry_points", description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=" ".join(FAMILIES))
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS)
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        (peer, directory), family_name = options.peer, options.families[0]
        function = partial(PEERS[peer], family_name, FAMILIES[family_name].link)
        harness.run_worker(function, peer, Path(directory), WARM_BUDGET_SECONDS)
    elif options.worker:
        print(time_family(options.families[0], options.worker))
    else:
        print(format_header(COLUMNS), flush=True)
        for family_name in options.families:
            for row_count in options.rows:
                command = [sys.executable, "-m", "bench.entry_points", family_name, "--worker", str(row_count)]
                subprocess.run(command, cwd=harness.ROOT, check=True)


if __name__ == "__main__":
    main()
