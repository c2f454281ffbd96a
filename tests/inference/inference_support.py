"""Data and reference values that the inference tests share."""

import json

from scipy import stats
from support import QUINE_FORMULA, TESTS_DIRECTORY, simulate_frame

import jaxglm as jg

R_VALUES = json.loads((TESTS_DIRECTORY / "inference/values.json").read_text())  # from make_values.R
QUINE = jg.datasets.load("quine")
CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)


def fit_quine(family, formula=QUINE_FORMULA, data=QUINE, **options):
    return jg.glm(formula, data, family=family, **options)


def simulate_zero_level(level):
    """Return Poisson data whose response is zero wherever the factor `g` equals `level`."""
    data = simulate_frame("poisson")
    return data.assign(y=data["y"] * (data["g"] != level))
