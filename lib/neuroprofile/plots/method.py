"""The paper's method, on real images."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.data.dataset import Dataset
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.plots.distances import log_edges
from neuroprofile.plots.pictures import for_display
from neuroprofile.plots.theme import BLUE, INK, RED, SKY, WIDTH, short, unless_empty

_STEPS = ("1. An image", "2. How rare is each activation in that class?", "3. Add up all the costs")


@unless_empty
def method(
    steps: pd.DataFrame, images: np.ndarray, profiles: ProfileModel, test: pd.DataFrame, dataset: Dataset
) -> Figure:
    """A row for each image of `worked_examples`. `test` has the distances of test images."""
    rows = list(steps.groupby("image"))
    figure = Figure(figsize=(WIDTH, 0.4 + 1.9 * len(rows)), layout="constrained")
    parts: Any = figure.subfigures(1, 3, width_ratios=(1.1, 3.4, 1.9), wspace=0.03)
    pictures, neurons, sums = (
        part.subplots(len(rows), count, squeeze=False)
        for part, count in zip(parts, (1, len(rows[0][1]), 1), strict=True)
    )
    for part, title in zip(parts, _STEPS, strict=True):
        part.suptitle(title, weight="bold", size=10)
    edges = log_edges(pd.concat([test.distance, steps.distance.repeat(1 + len(test) // 100)]), 40)
    for row, (number, own) in enumerate(rows):
        k = own.prediction.iloc[0]
        pictures[row, 0].imshow(for_display(images[number], dataset.values[:2]), interpolation="none")
        pictures[row, 0].set(xticks=[], yticks=[], xlabel=f"taken for\n{short(dataset.titles[k], 16)}")
        for ax, step in zip(neurons[row], own.itertuples(), strict=True):
            _draw_neuron(ax, profiles.histogram(k, step.neuron), step)
        _draw_sum(sums[row, 0], test.distance[test.prediction == k].dropna(), edges, own.iloc[0])
    return figure


def _draw_neuron(ax: Any, bins: pd.DataFrame, step: Any) -> None:
    widths = bins.right - bins.left
    ax.bar(bins.left, bins.probability, widths, align="edge", color=SKY, linewidth=0.5)
    ax.vlines(bins.left[widths == 0], 0, bins.probability[widths == 0], color=SKY, linewidth=4)
    ax.axvline(step.activation, color=RED, linewidth=2)
    ax.set(title=f"costs {step.cost:.1f}", xlabel=f"neuron {step.neuron}", yticks=[], ylim=(0, None))


def _draw_sum(ax: Any, usual: pd.Series, edges: np.ndarray, step: pd.Series) -> None:
    ax.stairs(
        np.histogram(usual.clip(edges[0], edges[-1]), edges)[0], edges, fill=True, color=BLUE, alpha=0.6
    )
    ax.axvline(step.threshold, color=INK, linewidth=1, linestyle="--")
    ax.axvline(step.distance, color=RED, linewidth=2)
    outcome = (
        "" if np.isnan(step.threshold) else ": passes" if step.distance < step.threshold else ": flagged"
    )
    ax.set(xscale="log", xlim=edges[[0, -1]], yticks=[], xticks=[], xlabel="test images' distances")
    ax.minorticks_off()
    ax.set_title(f"distance {step.distance:,.0f}{outcome}")
