"""Variance against mean, checked with R's cut and with NumPy."""

import numpy as np
import pytest
from support import assert_close, simulate_frame

import jaxglm as jg


def test_bins_are_closed_on_the_right_like_those_of_r():
    """In R: tapply((0:10)^2, cut(0:10, 5), mean), and the same with var."""
    result = jg.mean_variance(np.arange(11) ** 2, by=np.arange(11), bins=5)
    assert_close(result.table.T, [[5 / 3, 12.5, 30.5, 56.5, 90.5], [13 / 3, 24.5, 60.5, 112.5, 180.5]])
    assert result.sizes.tolist() == [3, 2, 2, 2, 2]


def test_grouping_handles_levels_explicit_edges_empty_bins_and_missing_values():
    y = [1, 3, 4, 8, np.nan]
    assert_close(jg.mean_variance(y, by=list("aabbb")).table, [[2, 2], [6, 8]])
    assert_close(jg.mean_variance(y, by=[1, 1, 9, 9, 9], bins=[0, 2, 4, 9]).table, [[2, 2], [np.nan] * 2, [6, 8]])
    assert jg.mean_variance(y, by=[7] * 5, bins=3).sizes.tolist() == [0, 4, 0]


def test_resampled_moments_match_numpy():
    y = jg.datasets.load("quine")["Days"].to_numpy() + 1e9
    samples = y[np.random.default_rng(0).integers(len(y), size=(1100, len(y)))]
    assert_close(
        jg.bootstrap_mean_variance(y, 1100, seed=0).table.T, [samples.mean(axis=1), samples.var(axis=1, ddof=1)]
    )


def test_fit_of_balanced_groups_gives_their_variances():
    data = simulate_frame("negative_binomial", 90)
    expected = data.groupby("g")["y"].agg(["mean", "var"]).sort_values("mean")
    assert_close(jg.glm("y ~ g", data, family="poisson").mean_variance().table, expected)


def test_plots_draw_the_line_where_variance_equals_mean():
    data = simulate_frame("poisson")
    fit = jg.glm("y ~ x", data, family="poisson")
    for result in (
        jg.mean_variance(data["y"], by=data["x"]),
        jg.bootstrap_mean_variance(data["y"]),
        fit.mean_variance(),
    ):
        (line,) = (line for line in result.plot().axes[0].lines if line.get_label() == "variance = mean")
        assert_close(*line.get_data())


def test_fewer_than_two_values_are_rejected():
    with pytest.raises(jg.DataError, match="two values"):
        jg.bootstrap_mean_variance([1, np.nan])
