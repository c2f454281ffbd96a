"""The data that each plot draws, and the example script and inference page that use the plots."""

import io
import runpy

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats
from support import FAMILIES, TESTS_DIRECTORY, assert_close, ignore_glm_warnings, run_page, simulate_frame

import jaxglm as jg
from jaxglm.inference import distribution
from jaxglm.report import batch_plots

matplotlib.use("Agg")


def fit_simulated(family, **options):
    return jg.glm("y ~ x + g", simulate_frame(family), family=FAMILIES[family], **options)


def test_qq_plot_shows_sorted_residuals_repeated_by_frequency():
    fit = fit_simulated("poisson")
    assert_close(
        fit.plot(seed=3).axes[1].collections[0].get_offsets()[:, 1], np.sort(fit.residuals("quantile", seed=3))
    )
    assert len(fit_simulated("poisson", frequencies=np.full(80, 3)).plot().axes[1].collections[0].get_offsets()) == 240


def test_a_family_without_a_distribution_shows_deviance_residuals():
    fit = jg.glm("y ~ 1", {"y": [2, 3, 4, 3]}, family="quasipoisson")
    assert "deviance" in fit.plot().axes[0].get_ylabel()


@pytest.mark.parametrize(("max_unpooled_rows", "rtol"), [(5000, 1e-7), (10, 1e-4)])
def test_rootogram_shows_observed_and_expected_frequencies(max_unpooled_rows, rtol, monkeypatch):
    monkeypatch.setattr(distribution, "_MAX_UNPOOLED_ROWS", max_unpooled_rows)
    fit = fit_simulated("poisson")
    ax = fit.rootogram(max_count=6).axes[0]
    expected = [stats.poisson.pmf(k, fit.fitted).sum() for k in range(7)] + [stats.poisson.sf(6, fit.fitted).sum()]
    assert_close(ax.lines[0].get_ydata() ** 2, expected, rtol)
    assert_close(
        [bar.get_height() ** 2 for bar in ax.patches],
        np.bincount(simulate_frame("poisson")["y"].astype(int).clip(0, 7)),
    )
    assert ax.get_xticklabels()[-1].get_text() == "≥7"


def test_rootogram_groups_large_counts():
    y = np.random.default_rng(0).poisson(900, 80)
    ax = jg.glm("y ~ 1", {"y": y}, family="poisson").rootogram(max_count=999).axes[0]
    assert_close(
        ax.lines[0].get_ydata() ** 2, 80 * np.diff(stats.poisson.cdf([*range(-1, 1000, 10), np.inf], y.mean()))
    )
    assert_close([bar.get_height() ** 2 for bar in ax.patches], np.bincount(y // 10, minlength=101))


def test_rootogram_pools_both_tails_of_counts_that_are_all_large():
    y = np.append(np.random.default_rng(0).poisson(1e6, 240), 0)
    table = distribution.compute_count_frequencies(jg.glm("y ~ 1", {"y": y}, family="poisson")._estimate, None)
    edges = np.array([0, *table.index[1:], np.inf])
    assert_close(table["observed"], np.histogram(y, edges)[0])
    assert_close(table["expected"], len(y) * np.diff(stats.poisson.cdf(edges - 1, y.mean())), atol=1e-6)
    assert table["observed"].iloc[0] == 1
    assert table["observed"].max() < 20


def test_replicates_that_differ_only_by_rounding_are_drawn():
    ax = fit_simulated("poisson").bootstrap(20, seed=0).plot(of=lambda p: (p["x"] + 1.1) - p["x"]).axes[0]
    assert ax.patches[0].get_data().values.sum() == 20


def test_the_trend_has_one_point_for_each_tied_linear_predictor():
    data = simulate_frame("gaussian", 240).sort_values("y")  # bins that split ties would follow this order
    fit = jg.glm("y ~ g", data, family="gaussian")
    eta, trend = fit.plot().axes[0].lines[0].get_data()
    assert_close(eta, data.groupby("g")["y"].mean().sort_values())
    assert_close(trend, 0)


def test_the_dispersion_trend_has_one_point_for_each_tied_mean():
    means, dispersions = np.repeat([1.0, 10.0, 100.0], 101), np.tile(np.geomspace(0.1, 10, 101), 3)
    line = batch_plots.plot_dispersion_trend(means, dispersions, "dispersion", None).axes[0].lines[0]
    assert_close(line.get_data(), [[0, 1, 2], [0, 0, 0]])


def test_forest_plot_shows_rate_ratios():
    fit = fit_simulated("poisson")
    ax = fit.plot_coefficients(type="HC1").axes[0]
    expected = fit.tidy(exponentiate=True, type="HC1")[1:]
    assert_close(np.array(ax.collections[0].get_segments())[:, :, 0], expected[["lower", "upper"]])
    assert ax.get_xlabel().startswith("Rate ratio")


def test_effect_plot_shows_the_average_prediction():
    fit, data = fit_simulated("poisson", exposure="t"), simulate_frame("poisson")
    grid, curve = fit.plot_effect("x").axes[0].lines[0].get_data()
    assert_close(curve[::20], [fit.predict(data.assign(x=x)).mean() for x in grid[::20]])
    assert_close(
        fit.plot_effect("g").axes[0].lines[0].get_ydata(), [fit.predict(data.assign(g=g)).mean() for g in "abc"]
    )


def test_roc_area_equals_the_mann_whitney_statistic():
    fit, y = fit_simulated("binomial"), simulate_frame("binomial")["y"] == 1
    false_positive_rate, true_positive_rate = fit.plot_roc().axes[0].lines[0].get_data()
    assert_close(
        np.trapezoid(true_positive_rate, false_positive_rate),
        stats.mannwhitneyu(fit.fitted[y], fit.fitted[~y]).statistic / y.sum() / (~y).sum(),
    )


def test_separated_fits_with_dollar_signs_draw_on_given_axes():
    data = simulate_frame("poisson").assign(y=lambda d: d["y"] * (d["g"] != "c"), g=lambda d: "$^$" + d["g"])
    data = data.rename(columns={"y": "$_$", "g": "$^$"}, index=lambda row: f"$^${row}")
    with ignore_glm_warnings():
        fit = jg.glm("`$_$` ~ x + `$^$`", data, family="poisson")
    figure, axes = pyplot.subplots(2, 4)
    assert fit.plot(ax=axes[0]) is fit.rootogram(ax=axes[1, 0]) is fit.plot_coefficients(ax=axes[1, 1]) is figure
    assert fit.plot_effect("$^$", ax=axes[1, 2]) is fit.mean_variance(bins=4).plot(ax=axes[1, 3]) is figure
    figure.savefig(io.BytesIO())  # as TeX, these names would not parse
    assert "26 separated rows not shown" in axes[0, 0].get_xlabel()


def test_invalid_plot_requests_raise_value_error():
    for call, message in [
        (fit_simulated("poisson").plot_roc, "binomial fit"),
        (fit_simulated("quasipoisson").rootogram, "likelihood for counts"),
        (lambda: fit_simulated("poisson").plot(ax=pyplot.gca()), "4 panels"),
        (lambda: fit_simulated("poisson").plot_effect("X"), "Did you mean 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_example_script_prints_a_report_and_saves_four_plots(tmp_path, monkeypatch, capsys):
    example = TESTS_DIRECTORY.parent / "examples/referee_report.py"
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example))
    assert "corrected for the boundary" in capsys.readouterr().out
    assert len(list(tmp_path.glob("*.png"))) == 4
    assert len(example.read_text().splitlines()) < 20


def test_inference_page_estimates_the_reference_theta():
    names = run_page("docs/inference.md")
    assert_close(names["nb"].theta, 1.2749, 1e-4)
