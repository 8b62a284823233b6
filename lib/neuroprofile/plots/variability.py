"""Charts with a mark for each run of a sweep."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from neuroprofile.plots.charts import MOST_ROWS, dots
from neuroprofile.plots.theme import BLUE, INK, RED, SKY, evenly, legend_above, panels, short

MOST_GROUPS = 8
_VERDICT_STYLES: dict[str, dict[str, Any]] = {
    "holds": {"facecolor": BLUE, "edgecolor": "white"},
    "partly": {"facecolor": SKY, "edgecolor": "white", "hatch": "////"},
    "fails": {"facecolor": "white", "edgecolor": RED, "hatch": "xxxx"},
}


def verdict_bars(counts: pd.DataFrame) -> Figure:
    """For each `title` and `group`, a bar that divides its `judged` runs into `holds`, `partly` and `fails`."""
    titles, groups = list(counts["title"].unique()), evenly(counts["group"].unique(), MOST_GROUPS)
    figure, axes = panels(len(groups), MOST_GROUPS, 0.6 + 0.33 * len(titles), sharey=True)
    for ax, group in zip(axes, groups, strict=True):
        rows = counts[(counts["group"] == group) & (counts["judged"] > 0)]
        y, left = rows["title"].map(titles.index).to_numpy(float), np.zeros(len(rows))
        for verdict, style in _VERDICT_STYLES.items():
            share = (rows[verdict] / rows["judged"]).to_numpy(float)
            ax.barh(y[share > 0], share[share > 0], 0.62, left[share > 0], linewidth=0.6, **style)
            left += share
        for height, holds, judged in zip(y, rows["holds"], rows["judged"], strict=True):
            ax.text(1.06, height, f"{holds}/{judged}", va="center", size=8.5, color=INK)
        ax.set(xlim=(0, 1.55), ylim=(len(titles) - 0.5, -0.5), xticks=[])
        ax.set_title(textwrap.fill(short(group, 40), 13, break_on_hyphens=False), loc="left", size=8.5)
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0)
    axes[0].set_yticks(range(len(titles)), [textwrap.fill(title, 44) for title in titles], size=8.5)
    handles = [Patch(label=verdict, **style) for verdict, style in _VERDICT_STYLES.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))
    return figure


def delta_dots(deltas: pd.DataFrame, paper: pd.DataFrame) -> Figure:
    """A dot per run for each `class` and `set`, styled by `network`, with a stroke at the value `paper`."""
    points = deltas.sort_values("class", kind="stable").rename(columns={"cliffs_delta": "Cliff's delta"})
    figure = dots(
        points, row="class_name", value="Cliff's delta", hue="network", panel="set", marks=(0, -0.474)
    )
    if paper.empty:
        return figure
    names = evenly(points["class_name"].unique(), MOST_ROWS)
    for ax in figure.axes:
        marks = paper[(paper["set"] == ax.get_title()) & paper["class_name"].isin(names)]
        y = marks["class_name"].map(names.index)
        ax.plot(marks["paper"], y, "|", color=INK, markersize=22, markeredgewidth=1.6, label="the paper")
    figure.legends.clear()
    legend_above(figure, figure.axes)
    return figure
