"""Plots of one fit. Each draws on `ax`, or on a new figure if `ax` is None, and returns the figure."""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import pandas as pd
from scipy.special import ndtri
lazy from matplotlib import pyplot, ticker

from jaxglm.arrays import Seed
from jaxglm.families.counts import CountDistribution
from jaxglm.inference import diagnostics
from jaxglm.model import Estimate
from jaxglm.report.binning import assign_quantile_bins, average_by_bin
from jaxglm.report.figure_types import Axes, AxesLike, Figure

_DATA_COLOR, _FILL_COLOR, ACCENT_COLOR, _GUIDE_COLOR = "#2b6a99", "#b9d2e4", "#c8442c", "#555555"
_CURVE_COLORS = (ACCENT_COLOR, "#2c8a4f", "#8a56a8", "#c08a00")
_MAX_POINTS = 5000  # larger samples are binned or thinned
_DENSITY_BINS = 160  # per axis
_MAX_EXPANDED_ROWS = 100_000  # when rows are repeated by their frequencies
MAX_PANELS, _MAX_LABELS = 24, 120


class _LineStyle(TypedDict):
    color: str
    linewidth: float
    linestyle: str


GUIDE_STYLE = _LineStyle(color=_GUIDE_COLOR, linewidth=0.8, linestyle="--")


def create_panels(
    ax: AxesLike | None, panel_count: int = 1, size: tuple[float, float] = (6.0, 4.2)
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `panel_count` axes: those in `ax`, or new ones of `size` inches each."""
    if ax is not None:
        axes = list(np.asarray(ax, object).flat)
        if len(axes) < panel_count:
            raise ValueError(f"This plot has {panel_count} panels, so ax= needs as many axes, not {len(axes)}.")
        return axes[0].figure, axes[:panel_count]
    try:
        create_figure = pyplot.figure
    except ImportError:
        raise ImportError("Plots need matplotlib: install it, or jaxglm's 'plot' extra.") from None
    column_count = min(int(np.ceil(panel_count**0.5)), 4)
    row_count = -(-panel_count // column_count)
    figure = create_figure(figsize=(size[0] * column_count, size[1] * row_count), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def escape_text(text: object) -> str:
    """Escape the dollar signs in `text`, which matplotlib would interpret as TeX delimiters."""
    return str(text).replace("$", r"\$")


def draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw the finite points (`x`, `y`). Above `_MAX_POINTS`, draw one point per bin, coloured by its count."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(x) <= _MAX_POINTS:
        ax.scatter(x, y, s=14, color=_DATA_COLOR, alpha=min(0.8, 12 / max(len(x), 1) ** 0.5), linewidths=0)
        return
    x_bins, y_bins = (
        np.minimum((_DENSITY_BINS * (values - values.min()) / (np.ptp(values) or 1)).astype(int), _DENSITY_BINS - 1)
        for values in (x, y)
    )
    bins = x_bins * _DENSITY_BINS + y_bins
    counts, representatives = np.bincount(bins), np.zeros(_DENSITY_BINS**2, int)
    representatives[bins] = np.arange(len(bins))
    occupied_bins = np.flatnonzero(counts)
    occupied_bins = occupied_bins[np.argsort(counts[occupied_bins])]  # the densest bins are drawn last
    indices, log_counts = representatives[occupied_bins], np.log(counts[occupied_bins])
    color_min = -0.6 * log_counts.max() - 1  # below zero, so that a bin with one point is visible
    ax.scatter(x[indices], y[indices], s=6, c=log_counts, cmap="Blues", vmin=color_min, linewidths=0, rasterized=True)


def _draw_trend(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw the mean of `y` within quantile bins of `x`."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if (bin_count := min(len(x) // 20, 30)) > 2 and (bins := assign_quantile_bins(x, bin_count)).any():
        ax.plot(average_by_bin(x, bins), average_by_bin(y, bins), color=ACCENT_COLOR, linewidth=1.3)


def _expand_row_indices(observation_counts: np.ndarray) -> np.ndarray:
    """Repeat each row index by `observation_counts`, scaled down if they total more than `_MAX_EXPANDED_ROWS`."""
    row_count = int(min(observation_counts.sum(), max(len(observation_counts), _MAX_EXPANDED_ROWS)))
    return np.searchsorted(
        np.cumsum(observation_counts), (np.arange(row_count) + 0.5) * observation_counts.sum() / row_count
    )


def plot_diagnostics(estimate: Estimate, seed: Seed, ax: AxesLike | None) -> Figure:
    """Plot the residual, normal Q-Q, scale-location and influence panels. `seed` is for the quantile residuals."""
    figure, (residual_ax, quantile_ax, scale_ax, influence_ax) = create_panels(ax, 4, (4.6, 3.5))
    row_indices = _expand_row_indices(estimate.model.observation_counts)
    first_eta = np.atleast_2d(estimate.eta)[0]
    is_separated = np.isinf(first_eta[row_indices])  # their quantile residuals are exactly normal for any model
    row_indices = row_indices[~is_separated]
    note = f" ({is_separated.sum():,} separated rows not shown)" if is_separated.any() else ""
    try:
        residuals = diagnostics.compute_quantile_residuals(estimate, row_indices, seed)
        residual_type = "quantile"
    except ValueError:  # the family has no distribution
        residuals = diagnostics.compute_residuals(estimate)[row_indices] / (estimate.dispersion**0.5 or 1)
        prefix = "scaled " if estimate.family.has_saturated_model else ""
        residual_type = prefix + diagnostics.get_default_residual_type(estimate)
    residual_label = f"{residual_type} residual".capitalize()
    eta = first_eta[row_indices]

    for panel, values, title, label in (
        (residual_ax, residuals, "Residuals against fit", residual_label),
        (scale_ax, np.sqrt(np.abs(residuals)), "Spread against fit", f"√|{residual_label.lower()}|"),
    ):
        draw_scatter(panel, eta, values)
        _draw_trend(panel, eta, values)
        panel.set(title=title, xlabel="Linear predictor" + note, ylabel=label)
    residual_ax.axhline(0, **GUIDE_STYLE)

    # Thin a large sample to one point per 0.01 of the normal quantile, which keeps every point in the tails.
    row_count = len(residuals)
    expected = ndtri((np.arange(row_count) + 0.5) / row_count)
    shown_indices = np.unique(np.round(expected, 2), return_index=True)[1] if row_count > _MAX_POINTS else slice(None)
    quantile_ax.scatter(
        expected[shown_indices], np.sort(residuals)[shown_indices], s=12, color=_DATA_COLOR, alpha=0.7, linewidths=0
    )
    quantile_ax.axline((0, 0), slope=1, **GUIDE_STYLE)
    quantile_ax.set(title="Normal quantiles", xlabel="Expected", ylabel=residual_label)

    if estimate.family.has_expected_information:  # leverages require it
        _draw_influence(influence_ax, estimate)
    else:
        draw_scatter(influence_ax, estimate.row_values.mean[row_indices], estimate.model.y[row_indices])
        influence_ax.axline((0, 0), slope=1, **GUIDE_STYLE)
        response_name = escape_text(estimate.model.response_name)
        influence_ax.set(title="Response against fit", xlabel="Fitted mean", ylabel=response_name)
    return figure


def _draw_influence(ax: Axes, estimate: Estimate) -> None:
    """Draw Cook's distance against leverage, and label the three most influential rows."""
    has_weight = estimate.model.weights > 0
    leverage = diagnostics.compute_leverage(estimate)[has_weight]
    distance = diagnostics.compute_cooks_distance(estimate)[has_weight]
    draw_scatter(ax, leverage, distance)
    top_indices = pd.Series(distance)[distance > 0].nlargest(3).index
    coordinates = [leverage[top_indices].round(9), distance[top_indices].round(9)]
    for _, tied_indices in top_indices.to_series().groupby(coordinates):  # coincident points get one label
        ax.annotate(
            ", ".join(map(escape_text, estimate.model.observations.labels[has_weight][tied_indices])),
            (leverage[tied_indices.iloc[0]], distance[tied_indices.iloc[0]]),
            xytext=(-4, 0),
            textcoords="offset points",
            fontsize=8,
            ha="right",
            va="center",
        )
    omitted_count = np.count_nonzero(leverage == 1)  # their Cook's distance is 0 / 0
    note = f" ({omitted_count:,} at leverage 1 not shown)" if omitted_count else ""
    ax.set(title="Influence", xlabel="Leverage" + note, ylabel="Cook's distance")
    ax.locator_params(axis="x", nbins=5)


def plot_rootogram(table: pd.DataFrame, response_name: str, ax: AxesLike | None) -> Figure:
    """Plot the observed frequencies in `table` hanging from the expected ones, on the square-root scale.

    The last row of `table` is the upper tail. The first is the lower tail, unless its count is 0.
    """
    figure, (ax,) = create_panels(ax)
    ax.use_sticky_edges = False
    bin_width, tail_start = table.index[1] - table.index[0], table.index[-1]
    centers = table.index.to_numpy() + (bin_width - 1) / 2
    observed, expected = np.sqrt(table["observed"]), np.sqrt(table["expected"])
    bars = ax.bar(
        centers,
        observed,
        width=0.8 * bin_width,
        bottom=expected - observed,
        color=_FILL_COLOR,
        edgecolor=_DATA_COLOR,
        linewidth=0.5,
    )
    tail_labels = {-1: f"≥{tail_start:,}"} | ({0: f"<{table.index[1]:,}"} if table.index[0] > 0 else {})
    for index in tail_labels:
        bars[index].set_facecolor(_DATA_COLOR)
    (curve,) = ax.plot(centers, expected, "o-", color=ACCENT_COLOR, markersize=3, linewidth=1.3)
    ax.axhline(0, color=_GUIDE_COLOR, linewidth=0.8)
    margin = 0.03 * len(tail_labels[-1]) * (centers[-1] - centers[0])  # ticks within it would overlap a tail label
    locator = ticker.MaxNLocator(8 if tail_start < 10_000 else 4, integer=True)
    ticks = np.asarray(locator.tick_values(table.index[0], tail_start))
    ticks = ticks[(ticks >= (centers[0] + margin if 0 in tail_labels else 0)) & (ticks < tail_start - margin)]
    ax.set_xticks([*ticks, *centers[list(tail_labels)]], [*(f"{tick:,.0f}" for tick in ticks), *tail_labels.values()])
    grouping = f", in groups of {bin_width:,}" if bin_width > 1 else ""
    xlabel = f"{escape_text(response_name)}{grouping} (last bar: {tail_start:,} or more)"
    ax.set(title="Hanging rootogram", xlabel=xlabel, ylabel="√frequency")
    ax.legend([curve, bars[1]], ["Expected", "Observed"], frameon=False)
    return figure


def plot_mean_variance(
    table: pd.DataFrame, sizes: pd.Series, title: str, models: Mapping[str, Estimate], ax: AxesLike | None
) -> Figure:
    """Plot the variances in `table` against its means, with the variance function of each of `models`."""
    figure, (ax,) = create_panels(ax)
    mean, variance = table["mean"].to_numpy(), table["variance"].to_numpy()
    if len(table) > 100:
        draw_scatter(ax, mean, variance)
    else:
        ax.scatter(
            mean, variance, s=10 + 60 * sizes / sizes.max(), color=_DATA_COLOR, alpha=0.8, linewidths=0, zorder=3
        )
    margin = (np.nanmax(mean) - np.nanmin(mean)) / 20 or 0.5
    grid = np.linspace(np.nanmin(mean) - margin, np.nanmax(mean) + margin, 100)
    if all(estimate.family.is_count for estimate in models.values()):
        means = grid.clip(0)
        ax.plot(means, means, color=_GUIDE_COLOR, linestyle="--", linewidth=1.2, label="variance = mean", zorder=2.5)
    for index, (label, estimate) in enumerate(models.items()):
        if not estimate.family.has_variance:
            continue
        if isinstance(estimate.family, CountDistribution) or estimate.family.supports_irls:
            curve_means = grid.clip(*estimate.family.support)
            curve = estimate.dispersion * estimate.family.variance(curve_means)
        else:  # the variance is not a function of the mean alone, so average it within bins of the mean
            row_indices = np.flatnonzero(estimate.model.observation_counts)
            fitted_mean, counts = estimate.row_values.mean[row_indices], estimate.model.observation_counts[row_indices]
            bins = assign_quantile_bins(fitted_mean, len(table), counts)
            curve_means, curve = (
                average_by_bin(values, bins, counts) for values in (fitted_mean, estimate.variances[row_indices])
            )
        marker = "D" if len(curve_means) == 1 else ""  # a line of one point is invisible
        ax.plot(
            curve_means, curve, marker=marker, color=_CURVE_COLORS[index % len(_CURVE_COLORS)], label=escape_text(label)
        )
    ax.set(title=title, xlabel="Mean", ylabel="Variance")
    ax.legend(framealpha=0.6)
    return figure


def plot_replicates(values: pd.DataFrame, estimates: pd.Series, limits: pd.DataFrame, ax: AxesLike | None) -> Figure:
    """Plot a histogram of each column of `values`, with lines at its entries in `estimates` and `limits`."""
    names = values.columns[:MAX_PANELS]
    figure, axes = create_panels(ax, len(names), (3.0, 2.2) if len(names) > 1 else (6.0, 4.2))
    for panel, name in zip(axes, names, strict=True):
        finite_values = values[name][np.isfinite(values[name])]
        low, high = np.quantile(finite_values, [0.005, 0.995]) if len(finite_values) else (0, 0)
        shown_values = finite_values[finite_values.between(low - (high - low) / 2, high + (high - low) / 2)]
        bounds = None
        if len(shown_values) and np.ptp(shown_values) <= 1e-12 * abs(high):  # too narrow for 40 distinct edges
            half_width = max(abs(high), 1) / 2
            bounds = high - half_width, high + half_width
        panel.stairs(*np.histogram(shown_values, 40, bounds), fill=True, color=_FILL_COLOR)
        for value, style in zip((estimates[name], *limits.loc[name]), ("-", "--", "--"), strict=True):
            if np.isfinite(value):
                panel.axvline(value, color=ACCENT_COLOR, linestyle=style, linewidth=1.2)
        omitted_count = len(values) - len(shown_values)
        panel.set_title(escape_text(name) + (f" ({omitted_count:,} not shown)" if omitted_count else ""), fontsize=10)
        panel.set_yticks([])
    if len(names) < values.shape[1]:
        figure.suptitle(f"The first {len(names)} of {values.shape[1]:,}; choose others with of=")
    return figure


def plot_forest(table: pd.DataFrame, label: str, is_ratio: bool, ax: AxesLike | None) -> Figure:
    """Plot each estimate and interval in `table` on a separate line, on a log scale if `is_ratio`."""
    figure, (ax,) = create_panels(ax, size=(6.0, 1.2 + 0.3 * min(len(table), _MAX_LABELS / 2)))
    positions, has_interval = np.arange(len(table)), np.isfinite(table["lower"]) & np.isfinite(table["upper"])
    ax.hlines(positions[has_interval], table["lower"][has_interval], table["upper"][has_interval], color=_DATA_COLOR)
    has_estimate = np.isfinite(table["estimate"]) & (table["estimate"] > (0 if is_ratio else -np.inf))
    ax.plot(table["estimate"][has_estimate], positions[has_estimate], "o", color=_DATA_COLOR, markersize=5)
    ax.axvline(1 if is_ratio else 0, **GUIDE_STYLE)
    names = [
        escape_text(name) + ("" if is_finite else " (no interval)")
        for name, is_finite in zip(table.index, has_interval, strict=True)
    ]
    label_step = len(table) // _MAX_LABELS + 1
    ax.set_yticks(positions[::label_step], names[::label_step])
    ax.set(xlabel=label, ylim=(max(len(table), 1) - 0.5, -0.5))
    if is_ratio:
        ax.set_xscale("log")
        low, high = ax.get_xlim()
        if high / low < 8:
            ax.xaxis.set_major_locator(ticker.MaxNLocator(8, steps=[1, 2, 5]))
        else:
            ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 1e3 else (1,)))
        ax.xaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_locator=ticker.NullLocator())
    return figure


def plot_effect(table: pd.DataFrame, response_name: str, ax: AxesLike | None) -> Figure:
    """Plot the average predictions in `table` against its index, with their confidence limits."""
    figure, (ax,) = create_panels(ax)
    if table.index.dtype.kind == "f":
        ax.fill_between(table.index, table["lower"], table["upper"], color=_FILL_COLOR, linewidth=0)
        ax.plot(table.index, table["estimate"], color=_DATA_COLOR)
    else:
        positions, label_step = np.arange(len(table)), len(table) // 30 + 1
        ax.vlines(positions, table["lower"], table["upper"], color=_DATA_COLOR)
        ax.plot(positions, table["estimate"], "o", color=_DATA_COLOR, markersize=6 if label_step == 1 else 3)
        labels = list(map(escape_text, table.index[::label_step]))
        ax.set_xticks(positions[::label_step], labels, rotation=90 if len(table) > 6 else 0)
        ax.set_xlim(-0.5, len(table) - 0.5)
    ax.set(xlabel=escape_text(table.index.name), ylabel=f"Average predicted {escape_text(response_name)}")
    return figure


def plot_roc(curve: diagnostics.RocCurve, ax: AxesLike | None) -> Figure:
    """Plot the ROC `curve`, with its area in the legend."""
    figure, (ax,) = create_panels(ax, size=(4.6, 4.6))
    shown_indices = np.unique(np.linspace(0, len(curve.false_positive_rate) - 1, _MAX_POINTS).round().astype(int))
    ax.plot(
        curve.false_positive_rate[shown_indices],
        curve.true_positive_rate[shown_indices],
        color=_DATA_COLOR,
        label=f"AUC = {curve.area:.3f}",
    )
    ax.plot([0, 1], [0, 1], **GUIDE_STYLE)
    ax.set(title="ROC curve", xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    ax.legend(frameon=False, loc="lower right")
    return figure
