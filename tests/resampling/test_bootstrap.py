"""The bootstrap against loops of single fits, R's boot.ci and closed forms."""

import json
from functools import cache
from itertools import accumulate

import numpy as np
import pytest
from support import FAMILIES, TESTS_DIRECTORY, assert_close, ignore_glm_warnings, simulate_frame

import jaxglm as jg

FORMULA = "y ~ x + z + g"
METHODS = ["percentile", "basic", "bca", "studentized"]


def assert_equals_refits(data, formula, replicate_count, **options):
    with ignore_glm_warnings():
        fit, rows = jg.glm(formula, data, **options), data.dropna()
        indices = np.random.default_rng(0).integers(len(rows), size=(replicate_count, len(rows)))
        result = fit.bootstrap(indices=indices)
        for replicate, row_indices in enumerate(indices):
            refit = jg.glm(formula, rows.iloc[row_indices], **options)
            assert_close(result.coef.loc[replicate], refit.coef.reindex(fit.coef.index), atol=1e-8)
            assert_close(1 / result.theta[replicate], 1 / refit.theta, atol=1e-9)
            assert_close(result.dispersion[replicate], refit.dispersion)
    return result


@pytest.mark.parametrize("family", FAMILIES)
def test_replicates_with_outlier_missing_value_and_rare_level_equal_refits(family):
    data = simulate_frame(family).sort_values("y", ignore_index=True)
    data.loc[70, "x"], data.loc[5, "z"], data.loc[9, "t"], data.loc[[0, 78], "g"] = 12, np.nan, 0, "rare"
    result = assert_equals_refits(data, FORMULA + " + offset(z^2)", 20, family=FAMILIES[family], weights="t")
    assert "rank_deficient" in set(result.status)


def test_resamples_that_reuse_the_hessian_equal_refits():
    data = simulate_frame("negative_binomial", 3300).assign(h=np.resize(list("ABCDEFGHIJKL"), 3300))
    data.loc[0, "x"], data.loc[[1, 2], "h"], data.loc[[1, 2], "y"] = 15, "rare", [0, 3]
    assert_equals_refits(data, FORMULA + " + h", 8, family="negative_binomial")


def test_resamples_on_a_boundary_equal_refits():
    data = simulate_frame("poisson").assign(y=lambda rows: np.random.default_rng(0).poisson(3 * rows["z"]))
    result = assert_equals_refits(data, "y ~ z", 20, family="poisson", link="identity")
    assert set(result.status) == {"ok", "boundary"}


def test_studentized_interval_is_defined_when_a_boundary_fixes_a_coefficient():
    data = {"g": list("aaaabbbbbbcccccc"), "y": [1] * 4 + [1, 1, 0] * 4}
    with ignore_glm_warnings():
        result = jg.glm("y ~ g", data, family="binomial", link="log").bootstrap(40, seed=0, strata="g")
        assert result.confint(0.5, method="studentized").loc["gb"].notna().all()


def test_replicates_with_infinite_theta_count_as_extreme_values():
    result = assert_equals_refits(simulate_frame("poisson", seed=1), "y ~ z", 60, family="negative_binomial")
    assert set(result.status) == {"ok"}
    assert 3 < np.isinf(result.theta).sum() < 57
    assert result.confint(of="theta").loc["theta", "upper"] == np.inf


@pytest.mark.parametrize("method", METHODS)
def test_intervals_for_theta_contain_the_estimate(method):
    fit = jg.glm(FORMULA, simulate_frame("negative_binomial"), family="negative_binomial")
    lower, upper = fit.bootstrap(200, seed=0).confint(method=method, of="theta").loc["theta"]
    assert 0 <= lower < fit.theta < upper < np.inf


@pytest.mark.parametrize("method", METHODS[1:])
def test_infinite_theta_has_only_a_percentile_interval(method):
    result = jg.glm(FORMULA, simulate_frame("poisson"), family="negative_binomial").bootstrap(50, seed=0)
    with pytest.raises(ValueError, match="percentile"):
        result.confint(method=method, of="theta")


def fit_quine():
    return jg.glm("Days ~ Eth + Sex", jg.datasets.load("quine"), family="quasipoisson")


@cache
def get_quine_bootstrap():
    """Return the bootstrap on the resamples that make_intervals.R draws from a Lehmer generator."""
    states = list(accumulate(range(250 * 146), lambda state, _: state * 48271 % 2147483647, initial=1))[1:]
    return fit_quine().bootstrap(indices=np.reshape(states, (250, 146)) % 146)


@pytest.mark.parametrize("method", METHODS)
def test_intervals_agree_with_boot_ci(method):
    expected = [
        bounds[method] for bounds in json.loads((TESTS_DIRECTORY / "resampling/data/intervals.json").read_text())
    ]
    coef, ratio, dispersion = (
        get_quine_bootstrap().confint(0.9, method=method, of=of)
        for of in ("coef", lambda p: np.exp(p["SexM"]), "dispersion")
    )
    assert_close(np.r_[coef[:2], ratio, dispersion], expected, rtol=1e-6)


def test_function_returning_a_dict_gets_an_interval_for_each_key():
    result = get_quine_bootstrap()
    bounds = result.confint(of=lambda p: {"eth": p["EthN"], "scale": p["dispersion"]})
    assert_close(bounds.loc[["eth", "scale"]], [result.confint().loc["EthN"], result.confint(of="dispersion").iloc[0]])


SCHEME_OPTIONS = [{}, {"strata": "g"}, {"kind": "cluster", "cluster": np.arange(80) // 2}]
SCHEME_OPTIONS += [{"kind": "parametric"}, {"kind": "bayesian"}]


@pytest.mark.parametrize("options", SCHEME_OPTIONS)
def test_standard_error_and_intervals_of_a_mean_match_closed_forms(options):
    data = simulate_frame("gaussian")
    y = data["y"] = data["y"] + 5 * (data["g"] == "a") + 4 * (data.index // 2 % 2)
    expected = y.std(ddof=0) / 80**0.5
    if "strata" in options:
        expected = (y - y.groupby(data["g"]).transform("mean")).std(ddof=0) / 80**0.5
    if "cluster" in options:
        expected = y.groupby(options["cluster"]).mean().std(ddof=0) / 40**0.5
    result = jg.glm("y ~ 1", data, family="gaussian").bootstrap(seed=0, **options)
    assert_close(result.se, expected, rtol=0.05)
    for method in METHODS:
        assert_close((result.confint(method=method) - y.mean()) / expected, [[-1.96, 1.96]], atol=0.3)


@pytest.mark.parametrize("options", SCHEME_OPTIONS)
def test_seed_gives_the_same_replicates_for_any_chunk_size(options, select_plan):
    fit = jg.glm(FORMULA, simulate_frame("poisson"), family="poisson")
    expected = fit.bootstrap(21, seed=3, **options).coef
    select_plan(chunk_size=4)
    assert_close(fit.bootstrap(21, seed=3, **options).coef, expected)
    assert not np.allclose(fit.bootstrap(21, seed=4, **options).coef, expected)


def test_absent_levels_are_reported_and_strata_prevent_them():
    data = simulate_frame("poisson")
    data.loc[0, ["g", "y"]] = "single", 3
    fit = jg.glm(FORMULA, data, family="poisson")
    with pytest.warns(jg.BatchWarning, match=r"of 100 resamples.*rank_deficient"):
        result = fit.bootstrap(100, seed=0)
    assert result.coef["gsingle"].isna().equals(result.status != "ok")
    assert "rank_deficient" in str(result)
    with pytest.warns(jg.BatchWarning, match="no value for gsingle"):
        result.confint()
    assert set(fit.bootstrap(100, seed=0, strata="g").status) == {"ok"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "at least 1"),
        ({"kind": "case"}, "Did you mean 'cases'"),
        ({"cluster": "g"}, "cluster= requires kind='cluster', not 'cases'"),
        ({"kind": "cluster"}, "requires cluster="),
        ({"kind": "bayesian", "strata": "g"}, "strata= requires kind"),
        ({"kind": "cluster", "cluster": np.arange(80) // 8, "strata": "g"}, "within one"),
        ({"indices": np.zeros((2, 79), int)}, "80 columns"),
        ({"indices": np.full((2, 80), 80)}, "0 to 79"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jg.glm(FORMULA, simulate_frame("poisson"), family="poisson").bootstrap(**options)


def test_plot_marks_each_estimate_and_interval():
    panels, bounds = get_quine_bootstrap().plot().axes, get_quine_bootstrap().confint()
    assert [panel.get_title() for panel in panels[:3]] == list(bounds.index)
    actual = np.array([[line.get_xdata()[0] for line in panel.lines] for panel in panels[:3]])
    assert_close(actual[:, 0], fit_quine().coef)
    assert_close(actual[:, 1:], bounds)
