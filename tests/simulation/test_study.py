"""The generators and `study`, against closed forms and single fits."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.stats import norm
from support import TESTS_DIRECTORY, assert_close, ignore_glm_warnings, run_page, simulate_frame

import jaxglm as jg
from jaxglm import generators as gen
from jaxglm.simulation.methods import TEST_METHODS, WALD_METHODS

TWO_ARM_DATA, Z_CRITICAL = {"x": [0, 1]}, norm.ppf(0.975)
MIXTURES = [
    gen.ClusteredPoisson(2.5),
    gen.ClusteredPoisson(3, "geometric"),
    gen.NegativeBinomial1(2),
    gen.NegativeBinomial(1.5),
    gen.PoissonLognormal(0.4),
    gen.ZeroInflated(0.3),
]


def run_study(**options):
    """Run a study with 200 rows and two coefficients by default, so that the tests share compiled programs."""
    defaults = {"coef": [2, 0.1], "generators": gen.NegativeBinomial1(3), "grid": {"n": 200}, "methods": "poisson"}
    return jg.study("~ x", **{"data": TWO_ARM_DATA, "replicates": 300, "seed": 0} | defaults | options)


def assert_moments(generator):
    mu = np.array([0, 0.3, 4, 25])
    draws = generator.sample(np.tile(mu, (100_000, 1)), seed=0)
    for values, expected in [(draws, generator.mean(mu)), ((draws - mu) ** 2, generator.variance(mu))]:
        assert (np.abs(values.mean(axis=0) - expected) <= 4 * values.std(axis=0) / len(values) ** 0.5).all()


@pytest.mark.parametrize(
    "generator",
    [
        *MIXTURES,
        gen.Poisson(),
        gen.ClusteredPoisson(1),
        gen.NegativeBinomial(np.inf),
        gen.ZeroInflated(0.2, gen.NegativeBinomial(2)),
        gen.UnderDispersed(0.4),
        gen.Custom(lambda rng, mu: 2 * rng.poisson(mu / 2), lambda mu: 2 * mu),
    ],
    ids=repr,
)
def test_generators_have_their_declared_mean_and_variance(generator):
    assert_moments(generator)


@pytest.mark.parametrize("family", WALD_METHODS)
def test_fitted_generator_has_the_variance_of_its_fit(family):
    fit = jg.glm("y ~ x", simulate_frame("negative_binomial", 200), family=family)
    assert_moments(gen.Fitted(fit))
    pearson = fit.residuals("response") / np.sqrt(gen.Fitted(fit).variance(fit.fitted) / fit.dispersion)
    assert_close(pearson, fit.residuals("pearson"))
    assert_close(
        run_study(generators=fit, coef=[2, 0]).table["variance_ratio"], gen.Fitted(fit).variance(np.exp(2)) / np.exp(2)
    )


@pytest.mark.parametrize("generator", MIXTURES, ids=repr)
def test_with_dispersion_sets_the_variance_to_mean_ratio(generator):
    assert_close([generator.with_dispersion(ratio, 7).variance(7) for ratio in (1, 4)], [7, 28])
    with pytest.raises(ValueError, match="UnderDispersed"):
        generator.with_dispersion(0.5, 7)


def test_study_matches_closed_forms():
    methods = ["poisson", "quasipoisson", "negative_binomial1", "sandwich"]
    table = run_study(methods=methods, replicates=4000, coef=[3, 0.1]).table.query("term == 'x'").set_index("method")
    sd = np.sqrt(4 * (np.exp(-3) + np.exp(-3.1)) / 100)
    for method, row in table.iterrows():
        ratio = 0.5 if method == "poisson" else 1
        coverage, power = (
            2 * norm.cdf(Z_CRITICAL * ratio) - 1,
            norm.cdf([0.1 / sd - Z_CRITICAL * ratio, -0.1 / sd - Z_CRITICAL * ratio]).sum(),
        )
        expected = {"bias": 0, "sd": sd, "rmse": sd, "se_ratio": ratio, "coverage": coverage, "power": power}
        for measure, value in expected.items():
            assert abs(row[measure] - value) < 3.5 * row[f"{measure}_mcse"], (method, measure)
        expected_mcse = [np.sqrt(coverage * (1 - coverage)), sd, sd / 2**0.5, ratio / 2**0.5]
        actual_mcse = row[["coverage_mcse", "bias_mcse", "sd_mcse", "se_ratio_mcse"]]
        assert_close(actual_mcse, np.divide(expected_mcse, 4000**0.5), rtol=0.1)
    assert_close(table["variance_ratio"], 4)


def test_every_method_equals_single_fits_of_the_same_samples():
    rng, x = np.random.default_rng(0), np.linspace(-1, 1, 200)
    data = pd.DataFrame({"x": x, "t": rng.uniform(1, 2, 200)})
    Y = rng.negative_binomial(60, 60 / (60 + np.tile(data["t"] * np.exp(1 + x / 10), (12, 1))))
    options = {
        "coef": [1, 0.1],
        "methods": [*WALD_METHODS, "sandwich", *TEST_METHODS],
        "replicates": 25 * len(Y),
        "level": 0.7,
    }
    table = jg.study("~ x + offset(log(t))", data, generators=lambda rng, mu: np.tile(Y, (25, 1)), **options).table
    rows = table.query("term != '(Intercept)'").set_index("method")
    fits = {name: [jg.glm("y ~ x", data.assign(y=y), family=name, exposure="t") for y in Y] for name in WALD_METHODS}
    tidy = {name: [fit.tidy(level=0.7) for fit in family_fits] for name, family_fits in fits.items()}
    tidy["sandwich"] = [fit.tidy(level=0.7, type="HC3") for fit in fits["poisson"]]
    for method, frames in tidy.items():
        single_fits = pd.DataFrame([frame.iloc[1] for frame in frames])
        expected = [
            single_fits["estimate"].mean() - 0.1,
            single_fits["estimate"].repeat(25).std(),
            single_fits["se"].mean(),
        ]
        assert_close(rows.loc[method, ["bias", "sd", "mean_se"]], expected, 1e-6)
        assert_close(rows.loc[method, "power"], (single_fits["p_value"] < 0.3).mean())
    for method in TEST_METHODS:
        assert_close(
            rows.loc[method, "power"], np.mean([fit.dispersion_test(method).p_value < 0.3 for fit in fits["poisson"]])
        )


def test_dispersion_tests_have_a_size_only_under_poisson():
    table = run_study(methods=TEST_METHODS, grid={"n": 200, "dispersion": [1, 2]}, replicates=1000).table
    null, overdispersed = (table[table["dispersion"] == ratio] for ratio in (1, 2))
    assert null["size"].between(0.02, 0.07).all()
    assert overdispersed["size"].isna().all()
    assert (overdispersed["power"] > 0.99).all()


def test_nested_bootstrap_agrees_with_the_sandwich():
    table = run_study(methods=["bootstrap", "sandwich"], resamples=100).table
    bootstrap, sandwich = (table[table["method"] == name] for name in ("bootstrap", "sandwich"))
    assert_close(bootstrap["mean_se"], sandwich["mean_se"], 0.03)
    assert_close(bootstrap["coverage"], sandwich["coverage"], atol=0.05)


def test_seeded_results_do_not_depend_on_chunk_size_or_other_methods(select_plan):
    options = {"methods": ["poisson", "bootstrap"], "resamples": 3}
    table = run_study(**options).table
    pd.testing.assert_frame_equal(run_study().table, table[:2])
    assert not run_study(**options, seed=1).table.equals(table)
    select_plan(chunk_size=7)
    pd.testing.assert_frame_equal(run_study(**options).table, table, rtol=1e-7)


def test_failed_samples_are_counted():
    with pytest.warns(jg.BatchWarning, match="no finite estimate"):
        table = run_study(
            coef=[np.log(0.02), 0], generators=gen.Poisson(), methods=["poisson", "sandwich", "score"], replicates=1000
        ).table
    assert_close(table["failed"] / 1000, 1 - (1 - np.exp(-2)) ** 2, atol=0.04)  # an arm with no counts
    assert table["power"].notna().all()
    with ignore_glm_warnings():
        table = run_study(coef=[-30, 0], methods=["poisson", "bootstrap"]).table
    assert (table["failed"] == 300).all()
    assert table["coverage"].isna().all()


def test_grid_axes_appear_in_the_table_report_and_plot():
    generators = {"<i>": gen.ClusteredPoisson(), "reference": gen.Poisson()}
    grid = {"n": 200, "size": [1, 3], "x": [0, 0.5]}
    result = run_study(
        data=lambda n, rng: {"x": rng.normal(size=n)}, generators=generators, grid=grid, coef={"(Intercept)": 1}
    )
    rows = result.table.query("term == 'x'")
    assert rows["size_value"].tolist() == [1, 1, 3, 3] * 2
    assert rows["truth"].tolist() == [0, 0.5] * 4
    assert_close(rows["variance_ratio"], [1, 1, 11 / 3, 11 / 3, 1, 1, 1, 1])
    assert "&lt;i&gt;" in result._repr_html_()
    assert pickle.loads(pickle.dumps(result)).table.equals(result.table)
    panel = result.plot("power", ax=Figure().subplots(2, 2)).axes[1]
    assert panel.get_title() == "<i>, size_value = 3"
    assert_close(panel.lines[0].get_ydata(), rows["power"][2:4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["quasi_poisson"]}, "Did you mean 'quasipoisson'"),
        ({"methods": []}, "at least one of"),
        ({"replicate": 10}, "Did you mean 'replicates'"),
        ({"level": 95}, "between 0 and 1"),
        ({"coef": [1]}, "a value for each"),
        ({"coef": {"X": 1}}, "Did you mean 'x'"),
        ({"coef": [100, 0]}, "log scale"),
        ({"grid": [50]}, "dict"),
        ({"grid": {"n": 2}}, "more rows"),
        ({"grid": {"n": []}}, "from 1 to"),
        ({"grid": {"n": [50, 50]}}, "distinct numbers"),
        ({"grid": {"n": 50, "theta": 1}}, "Unknown grid axis"),
        ({"grid": {"n": 50, "phi": -1}}, "non-negative"),
        ({"grid": {"n": 50, "phi": 1, "dispersion": 2}}, "cannot vary 'phi'"),
        ({"grid": {"n": 50, "dispersion": 2}, "generators": lambda rng, mu: mu}, "no dispersion parameter"),
        ({"grid": {}, "data": lambda n, rng: TWO_ARM_DATA}, "must specify 'n'"),
        ({"generators": gen.Poisson}, "must be an instance"),
        ({"generators": []}, "at least one generator"),
        ({"generators": [gen.Poisson()] * 2}, "duplicate labels"),
        ({"generators": lambda rng, mu: mu}, "non-negative integers"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_study(**options)


def test_ambiguous_grid_axis_is_rejected():
    with pytest.raises(ValueError, match="also the name of a coefficient"):
        jg.study("~ n", {"n": [0, 1]}, coef=[1, 0], generators=gen.Poisson(), grid={"n": 50})


def test_example_script_reproduces_its_coverage_and_power_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = runpy.run_path(str(TESTS_DIRECTORY.parent / "examples/overdispersion_study.py"))["result"].table.query(
        "term == 'x'"
    )
    coverage = table.groupby("method", sort=False)["coverage"].mean()
    assert_close(coverage, [2 * norm.cdf(Z_CRITICAL / 2) - 1, 0.95, 0.95, 0.95], atol=0.02)
    assert table.query("method == 'sandwich'")["power"].is_monotonic_increasing
    assert (tmp_path / "power.png").exists()


def test_docs_page_runs_without_failed_samples():
    namespace = run_page("docs/studies.md")
    assert namespace["result"].table["failed"].max() == 0
