"""How the sets of images come from one another."""

import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.plots.theme import GREY, INK, SET_STYLES, WIDTH

# Column and height of each box.
_PLACES = {
    "all test": (0, 3.0),
    "all train": (0, 1.5),
    "generator": (0, 0.0),
    "test": (2, 3.0),
    "train": (1, 1.5),
    "rotation": (2, 2.0),
    "rotation_bounded": (2, 1.0),
    "noise": (2, 0.0),
}


def derived_map(boxes: pd.DataFrame) -> Figure:
    """`boxes` has a row per box: its "name", "text", and the "parent" and "step" that lead to it."""
    figure = Figure(figsize=(WIDTH, 3.7))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-0.3, 2.38), ylim=(-0.45, 3.45))
    ax.set_axis_off()
    drawn = {}
    for box in boxes.itertuples():
        compared = box.name in SET_STYLES
        frame = {
            "boxstyle": "round,pad=0.55",
            "facecolor": "white" if compared else "#f0f0f0",
            "edgecolor": SET_STYLES[box.name][0] if compared else "none",
            "linewidth": 2,
        }
        drawn[box.name] = ax.text(
            *_PLACES[box.name], box.text, ha="center", va="center", bbox=frame, color=INK
        )
    for box in boxes.dropna(subset="parent").itertuples():
        start, end = _PLACES[box.parent], _PLACES[box.name]
        ends = {"patchA": drawn[box.parent].get_bbox_patch(), "patchB": drawn[box.name].get_bbox_patch()}
        ax.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": GREY, "shrinkB": 4, **ends})
        x, y, falling = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2, end[1] < start[1]
        lift = 0.05 if end[1] == start[1] else 0.14
        ax.text(
            x - lift / 2,
            y - lift if falling else y + lift,
            box.step,
            ha="center",
            va="top" if falling else "bottom",
            size=9,
        )
    return figure
