"""Shared test helpers: R's reference cases, simulated data and assertions."""

import json
import re
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxglm as jg

TESTS_DIRECTORY = Path(__file__).parent
REFERENCE = {case["id"]: case for case in json.loads((TESTS_DIRECTORY / "reference/cases.json").read_text())}
HARD_CASES = json.loads((TESTS_DIRECTORY / "hard-cases/cases.json").read_text())
QUINE_FORMULA = "Days ~ Sex + Age + Eth + Lrn"


def load_reference_data(name):
    for directory in (TESTS_DIRECTORY / "reference/data", TESTS_DIRECTORY.parent.parent / "shared/reference/data"):
        if (directory / name).exists():
            return pd.read_csv(directory / name)
    return pytest.skip(f"{name} is not distributed with jaxglm (CC BY-NC-SA); see tests/reference/README.md")


@cache
def fit_reference_case(name):
    case = REFERENCE[name]
    data, family = load_reference_data(case["data"]), case["family"]
    if case["model"] != "glm":
        return getattr(jg, case["model"])(case["formula"], data, family=family)
    if case["theta"] or case["power"]:
        family = jg.NegativeBinomial(theta=case["theta"]) if case["theta"] else jg.Tweedie(power=case["power"])
    return jg.glm(case["formula"], data, family=family, link=case["link"], weights=case["weights"])


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(actual, expected, rtol=1e-7, atol=1e-10):
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=rtol, atol=atol)


@contextmanager
def ignore_glm_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jg.GLMWarning)
        yield


FAMILIES = {
    "poisson": jg.Poisson(),
    "quasipoisson": jg.QuasiPoisson(),
    "negative_binomial": jg.NegativeBinomial(),
    "gaussian": jg.Gaussian(),
    "binomial": jg.Binomial(),
    "quasibinomial": jg.QuasiBinomial(link="probit"),
    "gamma": jg.Gamma(link="log"),
    "inverse_gaussian": jg.InverseGaussian(link="log"),
    "tweedie": jg.Tweedie(power=1.5),
}


def simulate_frame(family, row_count=80, seed=0):
    """Return a frame with a response `y` for `family`, numeric `x` and `z`, a factor `g` and an exposure `t`."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "z": rng.random(row_count),
            "g": rng.permutation(np.resize(list("abc"), row_count)),
        }
    )
    eta = 0.4 * data["x"] - 0.5 * data["z"] + 0.3 * (data["g"] == "b")
    mu = np.exp(1.2 + eta)
    if "binomial" in family and "negative" not in family:
        y = rng.random(row_count) < 1 / (1 + np.exp(-eta))
    else:
        y = {
            "poisson": lambda: rng.poisson(mu),
            "gaussian": lambda: rng.normal(mu),
            "gamma": lambda: rng.gamma(3, mu / 3),
            "inverse_gaussian": lambda: rng.wald(mu, 20),
            "tweedie": lambda: rng.gamma(rng.poisson(mu / 2) * 2, 1),
        }.get(family, lambda: rng.negative_binomial(2, 2 / (2 + mu)))()
    return data.assign(y=np.asarray(y, float), t=rng.uniform(0.5, 2, row_count))


def read_code_blocks(page, language="python"):
    """Return the fenced code blocks of a Markdown `page`, given relative to the repository root."""
    return re.findall(rf"```{language}\n(.*?)```", (TESTS_DIRECTORY.parent / page).read_text(), re.S)


def run_page(page):
    """Execute the Python blocks of `page`, and return the resulting namespace."""
    exec("".join(read_code_blocks(page)), namespace := {})
    return namespace


def fit_hard_case(case):
    data = pd.read_csv(TESTS_DIRECTORY / "hard-cases" / case["data"])
    return jg.glm(case["formula"], data, family=case["family"], link=case["link"], weights=case["weights"])


def assert_matches(actual, expected, rtol, floor):
    """Assert that non-finite values are equal, and the others within `rtol * max(abs(expected), floor)`."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(expected))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    tolerances = rtol * np.maximum(np.abs(expected), np.asarray(floor, float))
    assert (np.abs(actual[is_finite] - expected[is_finite]) <= tolerances[is_finite]).all(), (actual, expected)
