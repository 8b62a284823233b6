"""How the sets of images come from one another."""

from collections.abc import Mapping
from typing import NamedTuple

from matplotlib.figure import Figure

from neuroprofile.plots.theme import GREY, INK, SET_STYLES, WIDTH


class _Box(NamedTuple):
    place: tuple[float, float]  # column and height
    title: str
    parent: str | None = None
    step: str = ""


def derived_map(sizes: Mapping[str, int], *, correct_only: bool) -> Figure:
    """`sizes` counts the images of each set, and of the two splits as "all train" and "all test"."""
    kept = "keep the correct" if correct_only else "keep all"
    boxes = {
        "all train": _Box((0, 1.5), "train split"),
        "all test": _Box((0, 3), "test split"),
        "generator": _Box((0, 0), "random\npixels"),
        "test": _Box((2, 3), "test", "all test", kept),
        "train": _Box((1, 1.5), "train", "all train", kept),
        "rotation": _Box((2, 2), "rotation", "train", "turn until wrong"),
        "rotation_bounded": _Box((2, 1), "small rotation", "train", "turn a little, keep the wrong"),
        "noise": _Box((2, 0), "noise", "generator", "count every answer as wrong"),
    }
    figure = Figure(figsize=(WIDTH, 3.7))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(-0.3, 2.38), ylim=(-0.45, 3.45))
    ax.set_axis_off()
    drawn = {}
    for name, box in boxes.items():
        compared = name in SET_STYLES
        frame = {
            "boxstyle": "round,pad=0.55",
            "facecolor": "white" if compared else "#f0f0f0",
            "edgecolor": SET_STYLES[name][0] if compared else "none",
            "linewidth": 2,
        }
        text = box.title + (f"\n{sizes[name]:,}" if name in sizes else "")
        drawn[name] = ax.text(*box.place, text, ha="center", va="center", bbox=frame, color=INK)
    for name, box in boxes.items():
        if box.parent is None:
            continue
        start, end = boxes[box.parent].place, box.place
        ends = {"patchA": drawn[box.parent].get_bbox_patch(), "patchB": drawn[name].get_bbox_patch()}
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
