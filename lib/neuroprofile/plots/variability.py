"""Charts with a mark for each run of a sweep."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from neuroprofile.arrays import evenly
from neuroprofile.glossary import plain
from neuroprofile.plots.charts import MOST_ROWS, dots
from neuroprofile.plots.distances import DELTA_MARKS
from neuroprofile.plots.theme import BLUE, INK, RED, SKY, legend_above, panels, short, unless_empty

MOST_GROUPS = 8
_VERDICT_STYLES: dict[str, dict[str, Any]] = {
    "holds": {"facecolor": BLUE, "edgecolor": "white"},
    "partly": {"facecolor": SKY, "edgecolor": "white", "hatch": "////"},
    "fails": {"facecolor": "white", "edgecolor": RED, "hatch": "xxxx"},
}


@unless_empty
def verdict_bars(counts: pd.DataFrame) -> Figure:
    """For each claim and group, a bar that divides its `judged` runs into `holds`, `partly` and `fails`."""
    bounded = np.where(counts["set"] == "rotation_bounded", " (small turns)", "")
    counts = counts.assign(title=counts.claim.astype(str) + ". " + counts.statement + bounded)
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


def delta_dots(deltas: pd.DataFrame, ranges: pd.DataFrame) -> Figure:
    """A dot per run for each `class` and `set`, styled by `network`, with a stroke where `ranges` has the paper's."""
    points = deltas[deltas.network.isin(evenly(deltas.network.unique(), MOST_GROUPS))]
    points, paper = points.sort_values("class", kind="stable"), ranges.dropna(subset="paper")
    figure = dots(
        points,
        row="class_name",
        value="cliffs_delta",
        hue="network",
        panel="set",
        marks=DELTA_MARKS,
        label="Cliff's delta",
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


@unless_empty
def margin_dots(margins: pd.DataFrame) -> Figure:
    """Rows of a table from `monitor_margins`."""
    ours = margins.get("ours", pd.Series("monitor", margins.index))
    points = margins.assign(
        run=margins.group + ", seed " + margins.seed.astype(str),
        against=(ours.map(plain) + "\nagainst " + margins.against).str.removeprefix("our "),
        low=margins.difference_low,
        high=margins.difference_high,
    )
    label = "the monitor's mean AUROC minus its rival's"
    return dots(points, row="run", value="difference", hue="against", marks=(0,), label=label)
