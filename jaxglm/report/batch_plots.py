"""Plots of batched fits and of simulation studies."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxglm.report.binning import assign_quantile_bins
from jaxglm.report.figure_types import AxesLike, Figure
from jaxglm.report.plots import ACCENT_COLOR, GUIDE_STYLE, MAX_PANELS, create_panels, draw_scatter, escape_text

_MARKERS = "osD^vPX*<>h"


def plot_dispersion_trend(means: np.ndarray, dispersions: np.ndarray, label: str, ax: AxesLike | None) -> Figure:
    """Plot `dispersions` against `means` on log scales, with binned medians. Zeros are drawn below the other points."""
    figure, (ax,) = create_panels(ax)
    is_valid = (means > 0) & np.isfinite(dispersions)
    log_means, valid_dispersions = np.log10(means[is_valid]), dispersions[is_valid]
    log_floor = np.log10(valid_dispersions[valid_dispersions > 0].min()) - 0.3 if (valid_dispersions > 0).any() else -3
    log_dispersions = np.log10(np.maximum(valid_dispersions, 10.0**log_floor))
    draw_scatter(ax, log_means, log_dispersions)
    if (bin_count := min(len(log_means) // 30, 25)) > 2 and (bins := assign_quantile_bins(log_means, bin_count)).any():
        medians = pd.DataFrame({"x": log_means, "y": log_dispersions}).groupby(bins).median()
        ax.plot(medians["x"].to_numpy(), medians["y"].to_numpy(), color=ACCENT_COLOR, label="Median")
        ax.legend(frameon=False)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(lambda power, _: f"{float(f'{10**power:.2g}'):g}")
    ax.locator_params(integer=True)
    zero_note = f" ({(valid_dispersions == 0).sum():,} zeros at the bottom)" if (valid_dispersions == 0).any() else ""
    omission_note = "" if is_valid.all() else f" ({np.count_nonzero(~is_valid):,} models not shown)"
    ax.set(
        title=f"Dispersion of {len(log_means):,} models{zero_note}",
        xlabel="Mean response" + omission_note,
        ylabel=label,
    )
    return figure


def plot_study(
    table: pd.DataFrame, measure: str, x: str, by: Sequence[str], nominal: float | None, ax: AxesLike | None
) -> Figure:
    """Plot `measure` against `x`, with a line for each method and a panel for each combination of the `by` columns."""
    groups = list(table.groupby(list(by), sort=False)) if by else [((), table)]
    if len(groups) > MAX_PANELS:
        raise ValueError(
            f"by={list(by)} gives {len(groups)} panels, and the limit is {MAX_PANELS}. Plot from .table instead."
        )
    figure, axes = create_panels(ax, len(groups), (4.2, 3.4) if by else (6.0, 4.2))
    methods, values = table["method"].unique().tolist(), pd.Index(table[x].unique())
    is_numeric = values.dtype.kind in "fiu" and len(values) > 1 and bool(np.isfinite(values).all())
    spacing = 0.5 / len(methods)
    if is_numeric:  # a method's horizontal offset must not reach the next value of `x`
        spacing = min(np.ptp(values) / 100, spacing * np.diff(np.sort(values)).min())
    for panel, (key, rows) in zip(axes, groups, strict=True):
        for index, method in enumerate(methods):
            method_rows = rows[rows["method"] == method].sort_values(x)
            offset = spacing * (index - (len(methods) - 1) / 2)
            positions = (method_rows[x] if is_numeric else values.get_indexer(method_rows[x])) + offset
            errors = 2 * method_rows[f"{measure}_mcse"]
            style = _MARKERS[index] + "-" * is_numeric
            panel.errorbar(
                positions, method_rows[measure], errors, fmt=style, markersize=4, linewidth=1.2, label=method
            )
        if not is_numeric:
            panel.set_xticks(range(len(values)), list(map(escape_text, values)), rotation=20 if len(values) > 3 else 0)
            panel.set_xlim(-0.5, len(values) - 0.5)
        if nominal is not None:
            panel.axhline(nominal, **GUIDE_STYLE)
        if panel is not axes[0]:
            panel.sharey(axes[0])
        title = ", ".join(
            value if name == "generator" else f"{name} = {value:g}" for name, value in zip(by, key, strict=True)
        )
        panel.set(
            title=escape_text(title), xlabel=escape_text(x), ylabel=escape_text(f"{measure} of {table['term'].iloc[0]}")
        )
    axes[0].legend(frameon=False, fontsize=8)
    return figure
