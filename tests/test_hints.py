"""A hint corrects a misspelling or translates another package's name, and never suggests an unrelated name."""

import re

import pytest
from support import simulate_frame

import jaxglm as jg
from jaxglm.spellings import suggest_names


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"family": "nbinom2"}, "family='negative_binomial'"),
        ({"family": "nbinom1"}, "family='negative_binomial1'"),
        ({"family": "negative_binomial2"}, "family='negative_binomial'"),
        ({"family": "negative.binomial"}, "Did you mean 'negative_binomial'?"),
        ({"family": "inverse.gaussian"}, "Did you mean 'inverse_gaussian'?"),
        ({"family": "poisson()"}, "Did you mean 'poisson'?"),
        ({"family": "zip"}, "zeroinfl"),
        ({"link": "loglog"}, "Link.of"),
        ({"cov_type": "HC0"}, "summary(type='HC0')"),
        ({"ziformula": "~ x"}, "zeroinfl"),
        ({"dispformula": "~ x"}, "dispersion_formula="),
        ({"freq_weights": "t"}, "frequencies="),
    ],
)
def test_name_from_another_package_raises_with_the_equivalent_call(options, expected):
    with pytest.raises((TypeError, ValueError), match=re.escape(expected)) as exception_info:
        jg.glm("y ~ x", simulate_frame("poisson"), **{"family": "poisson"} | options)
    assert ("Did you mean" in str(exception_info.value)) == expected.startswith("Did you mean")


@pytest.mark.parametrize(
    ("given_name", "name"),
    [("HC4", "HC3"), ("x1", "x2"), ("max", "tax"), ("multinomial", "binomial"), ("log(t)", "t"), ("type", "dtype")],
)
def test_unrelated_similar_name_is_not_suggested(given_name, name):
    assert not suggest_names(given_name, [name])


@pytest.mark.parametrize("given_name", ["expsoure", "exposur", "Exposure", "exxposure", "xposure", "exposeurr"])
def test_misspelling_is_corrected(given_name):
    assert suggest_names(given_name, ["exposure", "offset"]) == " Did you mean 'exposure'?"
