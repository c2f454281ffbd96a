"""The likelihood-ratio test of two fits, against R and closed forms."""

import numpy as np
import pytest
from inference_support import QUINE, R_VALUES, fit_quine
from scipy import stats
from support import assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg


def test_lr_test_matches_r():
    test = jg.lr_test(fit_quine("quasipoisson", "Days ~ Eth"), fit_quine("quasipoisson"))
    assert_close([test.statistic, test.p_value], R_VALUES["lr_f"], 1e-6)
    test = jg.lr_test(fit_quine("negative_binomial", "Days ~ Sex"), fit_quine("negative_binomial"))
    assert_close(test.p_value, stats.chi2.sf(2 * (R_VALUES["nb_added"][4] - R_VALUES["nb_added"][1]), 5), 1e-6)


def test_lr_test_uses_a_chi_squared_mixture_only_on_the_boundary():
    data = simulate_frame("negative_binomial")
    large = jg.glm("y ~ x + z", data, family="negative_binomial")
    for formula, family, compute_expected in [
        ("y ~ x + z", "poisson", lambda s: stats.chi2.sf(s, 1) / 2),
        ("y ~ x", "poisson", lambda s: stats.chi2.sf(s, [1, 2]).mean()),
        ("y ~ x + z", jg.NegativeBinomial(theta=1), lambda s: stats.chi2.sf(s, 1)),
    ]:
        small = jg.glm(formula, data, family=family)
        assert_close(jg.lr_test(small, large).p_value, compute_expected(2 * (large.loglik - small.loglik)), atol=0)
    underdispersed_fits = [
        jg.glm("y ~ 1", {"y": [2, 3, 4, 3]}, family=name) for name in ("poisson", "negative_binomial")
    ]
    assert jg.lr_test(*underdispersed_fits).p_value == 1


@pytest.mark.parametrize(
    ("small_options", "message"),
    [
        ({"data": QUINE[1:]}, "different rows"),
        ({"formula": "I(Days + 1) ~ Sex"}, "different responses"),
        ({"weights": np.full(146, 2)}, "different weights"),
        ({"formula": "Days ~ Sex * Eth"}, "not nested"),
        ({"formula": "Days ~ Sex", "offset": np.arange(146) / 146}, "not nested"),
        ({"family": "negative_binomial"}, "smaller model first"),
        ({"family": "quasipoisson"}, "not nested"),
        ({}, "the same"),
    ],
)
def test_lr_test_rejects_fits_that_are_not_comparable(small_options, message):
    with pytest.raises(ValueError, match=message):
        jg.lr_test(fit_quine(**{"family": "poisson"} | small_options), fit_quine("poisson"))


def test_lr_test_rejects_non_integer_counts():
    with ignore_glm_warnings(), pytest.raises(ValueError, match="not integers"):
        jg.lr_test(*(fit_quine(family, "I(Days / 2) ~ Eth") for family in ("poisson", "negative_binomial")))
