"""Single neurons: their activations, and the histograms fitted to them."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import norm

from neuroprofile.plots.theme import BLUE, RED, SKY, legend_above, panels, short


def against_normal(activations: pd.DataFrame) -> Figure:
    """Each column's histogram, under the normal curve of the same mean and standard deviation."""
    figure, axes = panels(activations.shape[1], 4, 2.0)
    for ax, (title, values) in zip(axes, activations.items(), strict=True):
        counts, edges = np.histogram(values.astype(float), 30)
        ax.stairs(counts, edges, fill=True, color=BLUE, label="observed")
        if spread := values.std(ddof=0):
            x = np.linspace(min(edges[0], values.mean() - 2 * spread), edges[-1], 200)
            expected = norm.pdf(x, values.mean(), spread) * len(values) * (edges[1] - edges[0])
            ax.plot(x, expected, "--", color=RED, label="normal curve")
        ax.set(title=title, xlabel="activation")
    figure.supylabel("images", fontsize="medium")
    legend_above(figure, axes)
    return figure


def neuron_bins(bins: pd.DataFrame, *, columns: int = 4) -> Figure:
    """Fitted bins (left, right, probability) in each "panel", with a line at its "value" if there is one."""
    groups = list(bins.groupby("panel", sort=False))
    figure, axes = panels(len(groups), columns, 2.0)
    for ax, (title, rows) in zip(axes, groups, strict=True):
        _draw_bins(ax, rows)
        ax.set_title(short(title, 30))
    figure.supylabel("probability", fontsize="medium")
    legend_above(figure, axes)
    return figure


def _draw_bins(ax: Any, bins: pd.DataFrame) -> None:
    wide = bins[bins.right > bins.left]
    if len(wide):
        ax.bar(
            wide.left,
            wide.probability,
            wide.right - wide.left,
            align="edge",
            color=SKY,
            linewidth=0.5,
            label="bins",
        )
    # A bin that holds one exact value has no width to draw.
    if len(exact := bins[bins.right == bins.left]):
        ax.vlines(exact.left, 0, exact.probability, color=BLUE, linewidth=4, label="one exact value")
    if "value" in bins:
        ax.axvline(bins["value"].iloc[0], color=RED, linestyle="--", label="this input")
    ax.set(xlabel="activation", ylim=(0, None))


def explained_neurons(explanation: pd.DataFrame) -> Figure:
    """A panel for each neuron of `Monitor.explain`."""
    groups = list(explanation.groupby("neuron", sort=False))
    figure, axes = panels(len(groups), 4, 2.3, sharey=True)
    for ax, (_, bins) in zip(axes, groups, strict=True):
        draw_explanation(ax, bins)
    axes[0].set_ylabel("probability")
    legend_above(figure, axes)
    return figure


def draw_explanation(ax: Any, bins: pd.DataFrame) -> None:
    """One bar a bin, equally wide: the bins hold equal shares of all classes, so their widths vary a lot."""
    places, first = np.arange(len(bins)), bins.iloc[0]
    ax.bar(places, bins.probability, 0.9, color=SKY, linewidth=0, label="predicted class")
    ax.plot(places, bins.group_probability, "o", color=BLUE, markersize=3.5, label="its nearest group")
    ax.axvline(places[bins.in_bin.to_numpy()][0], color=RED, linestyle="--", label="this input")
    ax.set_xticks([0, 2, len(bins) - 1], ["rest", "low", "high"])
    ax.set(title=f"neuron {first.neuron}: {first.contribution:+.2f}", ylim=(0, 1.04))
