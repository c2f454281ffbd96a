"""Data and comparisons that the tests of `glm_many`, `glm_by` and `glm_scan` share."""

import json

import numpy as np
import pandas as pd
from support import TESTS_DIRECTORY, assert_close, simulate_frame

import jaxglm as jg

R_VALUES = json.loads((TESTS_DIRECTORY / "many/values.json").read_text())
NB = "negative_binomial"
TERMS, ROW_COUNT = "~ x + g", 40  # one shape, so that the tests share compiled programs
SAMPLES = simulate_frame("poisson", ROW_COUNT).drop(columns="y").set_axis([f"s{row}" for row in range(ROW_COUNT)])


def simulate_responses(family="poisson"):
    """Return the responses "a", "b" and "c", with the index of `SAMPLES`."""
    columns = {key: simulate_frame(family, ROW_COUNT, seed)["y"] for seed, key in enumerate("abc")}
    return pd.DataFrame(columns).set_axis(SAMPLES.index)


def simulate_stores():
    """Return shuffled zero-inflated counts: 128 rows of store "p" and 110 of store "q"."""
    frames = [simulate_frame(NB, 128, 0).assign(store="p"), simulate_frame(NB, 110, 1).assign(store="q")]
    data = pd.concat(frames, ignore_index=True).sample(frac=1, random_state=0)
    return data.assign(y=data["y"] * (np.random.default_rng(0).random(len(data)) > 0.25))


def fit_single(y, terms=TERMS, samples=SAMPLES, **options):
    return jg.glm(f"y {terms}", samples.assign(y=y), **options)


def assert_member_matches(fits, key, expected):
    """Assert that the model `key` of `fits` equals the single fit `expected`."""
    for name in ("coef", "se", "p_value"):
        assert_close(getattr(fits, name).loc[key], getattr(expected, name))
    for name in ("deviance", "loglik", "dispersion", "theta", "phi", "nobs", "df_residual"):
        assert_close(getattr(fits, name)[key], getattr(expected, name))
    assert_close(fits[key].coef, expected.coef)
