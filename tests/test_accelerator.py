"""Where there is a GPU, large work goes to it and gives the CPU's answers, and small work does not."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import QUINE_FORMULA, assert_close, ignore_glm_warnings

import jaxglm as jg
from jaxglm.runtime.compilation import CompiledFunction

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def simulate_counts(row_count):
    """Return overdispersed counts with extra zeros, in sorted rows, with a rare level, an outlier and zero weights."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.sort(rng.normal(size=row_count)), "g": rng.choice(list("abcde"), row_count)})
    data["y"] = rng.poisson(np.exp(1 + data["x"] / 3) * rng.gamma(3, 1 / 3, row_count)) * (rng.random(row_count) > 0.2)
    data.loc[:11, ["g", "y"]] = "rare", 2
    data.loc[row_count // 2, "y"] = 40
    return data.assign(w=(rng.random(row_count) > 0.05) * 1.0)


def fit_formula(row_count, family="poisson"):
    return jg.glm("y ~ x + g", simulate_counts(row_count), family=family, weights="w")


def fit_tall_array(convert_array):
    X = np.random.default_rng(0).normal(size=(150_001, 20))
    return jg.glm_fit(convert_array(X), simulate_counts(len(X))["y"].to_numpy(), family="poisson")


def put_on_default_device(X):
    with jax.enable_x64(True):
        return jax.device_put(X)


def run_scan(test):
    G = np.random.default_rng(0).binomial(2, 0.3, (1000, 3000))
    return jg.glm_scan("y ~ x + g", simulate_counts(1000), G, family="poisson", test=test).p_value


def fit_many_responses():
    Y = np.random.default_rng(0).negative_binomial(2, 0.3, (200, 3000))
    return jg.glm_many("~ x", simulate_counts(200), Y, family="negative_binomial")


def fit_groups():
    return jg.glm_by(
        "y ~ x", simulate_counts(400_000).assign(shop=np.arange(400_000) % 2000), by="shop", family="poisson"
    )


def get_estimates(result):
    return np.concatenate([result.coef, result.se])


JOBS = {
    "arrays": lambda: get_estimates(fit_tall_array(np.asarray)),
    "device array": lambda: get_estimates(fit_tall_array(put_on_default_device)),
    "factors": lambda: get_estimates(fit_formula(200_000)),
    "theta": lambda: get_estimates(fit_formula(200_000, "negative_binomial")),
    "zeroinfl": lambda: get_estimates(jg.zeroinfl("y ~ x + g | x", simulate_counts(100_000), family="poisson")),
    "folds": lambda: fit_formula(3000).loocv().coef,
    "resamples": lambda: fit_formula(1500, "negative_binomial").bootstrap(1000, seed=0).coef,
    "many": lambda: get_estimates(fit_many_responses()),
    "by": lambda: get_estimates(fit_groups()),
    "score scan": lambda: run_scan("score"),
    "Wald scan": lambda: run_scan("wald"),
}


@pytest.fixture
def platforms(monkeypatch):
    """Return a set that receives the platform of every result of a compiled function."""
    platforms, dispatch = set(), CompiledFunction._dispatch

    def record_platforms(*arguments, **options):
        results = dispatch(*arguments, **options)
        platforms.update(device.platform for leaf in jax.tree.leaves(results) for device in leaf.devices())
        return results

    monkeypatch.setattr(CompiledFunction, "_dispatch", record_platforms)
    return platforms


@pytest.mark.parametrize("job", JOBS)
def test_large_work_runs_on_the_gpu_and_agrees_with_the_cpu(job, platforms):
    with ignore_glm_warnings():
        with jax.default_device(jax.devices("cpu")[0]):
            expected = JOBS[job]()
        assert platforms == {"cpu"}
        actual = JOBS[job]()
    assert "gpu" in platforms
    assert_close(actual, expected, rtol=1e-6, atol=1e-8)


def test_small_work_stays_on_the_host(platforms):
    small = jg.glm(QUINE_FORMULA, jg.datasets.load("quine"), family="negative_binomial")
    small.summary(), small.loocv(), small.bootstrap(200, seed=0)
    assert platforms == {"cpu"}
