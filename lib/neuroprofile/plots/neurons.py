"""Single neurons: their activations, and the histograms fitted to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import norm

from neuroprofile.plots.charts import dots
from neuroprofile.plots.theme import BLUE, RED, SKY, legend_above, panels, short, unless_empty


def against_normal(activations: pd.DataFrame) -> Figure:
    """Each neuron's histogram, under the normal curve of the same mean and standard deviation."""
    figure, axes = panels(activations.shape[1], 4, 2.0)
    for ax, (neuron, values) in zip(axes, activations.items(), strict=True):
        counts, edges = np.histogram(values.astype(float), 30)
        ax.stairs(counts, edges, fill=True, color=BLUE, label="observed")
        if spread := values.std(ddof=0):
            x = np.linspace(min(edges[0], values.mean() - 2 * spread), edges[-1], 200)
            expected = norm.pdf(x, values.mean(), spread) * len(values) * (edges[1] - edges[0])
            ax.plot(x, expected, "--", color=RED, label="normal curve")
        ax.set(title=f"neuron {neuron}", xlabel="activation")
    figure.supylabel("images", fontsize="medium")
    legend_above(figure, axes)
    return figure


def neuron_bins(histograms: Mapping[str, pd.DataFrame]) -> Figure:
    """A titled panel for each table from `ProfileModel.histogram`."""
    figure, axes = panels(len(histograms), 4, 2.0)
    for ax, (title, bins) in zip(axes, histograms.items(), strict=True):
        if len(wide := bins[bins.right > bins.left]):
            widths = wide.right - wide.left
            ax.bar(wide.left, wide.probability, widths, align="edge", color=SKY, linewidth=0.5, label="bins")
        # A bin that holds one exact value has no width to draw.
        if len(exact := bins[bins.right == bins.left]):
            ax.vlines(exact.left, 0, exact.probability, color=BLUE, linewidth=4, label="one exact value")
        ax.set(title=short(title, 30), xlabel="activation", ylim=(0, None))
    figure.supylabel("probability", fontsize="medium")
    legend_above(figure, axes)
    return figure


def sparsity(neurons: pd.DataFrame) -> Figure:
    """The shares in a table from `describe_neurons`."""
    shares = {
        "activations that are zero": neurons.zero_share,
        "neurons that never vary": neurons.constant / neurons.neurons,
        "varying neurons that are not normal": neurons.non_normal_share,
    }
    long = neurons[["class"]].assign(**shares).melt("class", value_name="share")
    return dots(long, row="class", value="share", hue="variable", shares=True)


@unless_empty
def explained_neurons(explanation: pd.DataFrame) -> Figure:
    """A panel for each neuron of `Monitor.explain`."""
    groups = list(explanation.groupby("neuron", sort=False))
    figure, axes = panels(len(groups), 4, 2.3, sharey=True)
    for ax, (_, bins) in zip(axes, groups, strict=True):
        _draw_explanation(ax, bins)
    axes[0].set_ylabel("probability")
    legend_above(figure, axes)
    return figure


def _draw_explanation(ax: Any, bins: pd.DataFrame) -> None:
    """One bar a bin, equally wide: the bins hold equal shares of all classes, so their widths vary a lot."""
    places, first = np.arange(len(bins)), bins.iloc[0]
    ax.bar(places, bins.probability, 0.9, color=SKY, linewidth=0, label="predicted class")
    ax.plot(places, bins.group_probability, "o", color=BLUE, markersize=3.5, label="its nearest group")
    ax.axvline(places[bins.in_bin.to_numpy()][0], color=RED, linestyle="--", label="this input")
    ax.set_xticks([0, 2, len(bins) - 1], ["rest", "low", "high"])
    ax.set(title=f"neuron {first.neuron}: {first.contribution:+.2f}", ylim=(0, 1.04))
