"""Sheets of images with a caption under each."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from neuroprofile.changes.families import change_text
from neuroprofile.changes.suite import Suite
from neuroprofile.data.dataset import Dataset
from neuroprofile.display import GREY, for_display, short
from neuroprofile.plots.theme import WIDTH, unless_empty
from neuroprofile.study.names import display_name

Cell = tuple[str, np.ndarray, str]  # the label of a row, an image in that row, and its caption


def image_sheet(cells: Sequence[Cell], value_range: tuple[float, float], *, columns: int = 10) -> Figure:
    """A labelled row for the cells that share a label, with the first `columns` of their images."""
    if not len(cells):
        figure = Figure(figsize=(WIDTH, 0.6))
        figure.text(0.5, 0.5, "There are no such images in this run.", ha="center", va="center", color=GREY)
        return figure
    table = pd.DataFrame(cells, columns=["row", "image", "text"]).groupby("row").head(columns)
    margin = 1.25 if any(table.row) else 0.05
    pitch = (WIDTH - margin) / columns
    side = min(pitch * 0.9, 0.9)
    texts = [_wrapped(text, pitch * 0.94, 7.7) for text in table.text]
    rows = list(table.assign(text=texts).groupby("row", sort=False))
    row_heights = [side + 0.12 + 0.135 * (group.text.str.count("\n").max() + 1) for _, group in rows]
    figure = Figure(figsize=(WIDTH, sum(row_heights) + 0.05))
    # One axes measured in inches: an axes for each image would take seconds to lay out.
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(figure.get_figheight(), 0), autoscale_on=False)
    ax.set_axis_off()
    for top, (name, group) in zip(np.cumsum([0.05, *row_heights]), rows, strict=False):
        y = top + side / 2
        ax.text(margin - 0.08, y, _wrapped(name, margin - 0.1, 9), ha="right", va="center", size=9)
        for column, (image, text) in enumerate(zip(group.image, group.text, strict=True)):
            half_height, half_width = np.array(image.shape[:2]) / max(image.shape[:2]) * side / 2
            x = margin + (column + 0.5) * pitch
            extent = (x - half_width, x + half_width, y + half_height, y - half_height)
            ax.imshow(for_display(image, value_range), extent=extent, interpolation="none", aspect="auto")
            ax.text(x, top + side + 0.03, text, ha="center", va="top", size=7.7)  # 6 points on A4
    return figure


@unless_empty
def gallery(suite: Suite, dataset: Dataset) -> Figure:
    """A row for each family, with its mildest failures, at most one from a class."""
    cells = []
    for name, cases in dataset.titled(suite.cases, "label", "prediction").groupby("family", sort=False):
        mildest = cases.sort_values("strength", key=abs, kind="stable").groupby("label").head(1)
        for case in mildest.itertuples():
            text = f"{case.label}\n→ {case.prediction}\n{change_text(case)}"
            cells.append((display_name(name), suite.images[case.Index], text))
    return image_sheet(cells, dataset.values[:2], columns=7)


def _wrapped(text: object, inches: float, size: float) -> str:
    """Each line broken between words into at most three of that width. What still overflows is cut short."""
    wrapped = []
    for line in str(text).split("\n"):
        parts = line.split()[:1] or [""]
        for word in line.split()[1:]:
            if len(parts) == 3 or _fitted(longer := f"{parts[-1]} {word}", inches, size) == longer:
                parts[-1] += f" {word}"
            else:
                parts.append(word)
        wrapped += [_fitted(part, inches, size) for part in parts]
    return "\n".join(wrapped)


@functools.cache
def _fitted(line: str, inches: float, size: float) -> str:
    """Cut short until it is at most that wide, in type of this size."""
    font = FontProperties(size=size)
    for most in range(min(len(line), 80), 1, -1):
        if text_to_path.get_text_width_height_descent(short(line, most), font, False)[0] <= 72 * inches:
            return short(line, most)
    return line[:1]
