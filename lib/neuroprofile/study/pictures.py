"""Sheets of images with a caption under each. The sizes in this file were chosen by eye."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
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

_LABEL_POINTS = 9
_CAPTION_POINTS = 7.7  # 6 points once the figure is printed on A4
_CAPTION_LINE_HEIGHT = 0.135  # inches
_MOST_CAPTION_LINES = 3  # into which one line of a caption may be wrapped
_LABEL_WIDTH = 1.25  # inches
_LARGEST_SIDE = 0.9  # inches, of an image
_ROW_GAP = 0.12  # inches
_BORDER = 0.05  # inches
_POINTS_PER_INCH = 72
_MOST_LETTERS = 80  # more than any caption has room for, so that the search for a fit starts close


def image_sheet(cells: Sequence[Cell], value_range: tuple[float, float], *, columns: int = 10) -> Figure:
    """Rows of images, each with its caption.

    Args:
        cells: For each image, the label of its row, the image (height, width, channels) and its caption.
        value_range: The pixel values to show as black and as white.
        columns: The most images in a row. Further ones are left out.
    """
    if not len(cells):
        figure = Figure(figsize=(WIDTH, 0.6))
        figure.text(0.5, 0.5, "There are no such images in this run.", ha="center", va="center", color=GREY)
        return figure

    table = pd.DataFrame(cells, columns=["row", "image", "caption"]).groupby("row").head(columns)
    margin = _LABEL_WIDTH if any(table.row) else _BORDER
    column_width = (WIDTH - margin) / columns
    side = min(column_width * 0.9, _LARGEST_SIDE)

    # One axes measured in inches: an axes for each image would take seconds to lay out.
    figure = Figure()
    ax = figure.add_axes((0, 0, 1, 1), autoscale_on=False)
    ax.set_axis_off()
    top = _BORDER
    for name, row in table.groupby("row", sort=False):
        middle = top + side / 2
        label = _wrapped(name, margin - 0.1, _LABEL_POINTS)
        ax.text(margin - 0.08, middle, label, ha="right", va="center", size=_LABEL_POINTS)
        captions = [_wrapped(caption, column_width * 0.94, _CAPTION_POINTS) for caption in row.caption]
        for column, (image, caption) in enumerate(zip(row.image, captions, strict=True)):
            x = margin + (column + 0.5) * column_width
            _draw_centred(ax, for_display(image, value_range), x, middle, side)
            ax.text(x, top + side + 0.03, caption, ha="center", va="top", size=_CAPTION_POINTS)
        n_lines = 1 + max(caption.count("\n") for caption in captions)
        top += side + _ROW_GAP + _CAPTION_LINE_HEIGHT * n_lines
    figure.set_size_inches(WIDTH, top)
    ax.set(xlim=(0, WIDTH), ylim=(top, 0))
    return figure


@unless_empty
def gallery(suite: Suite, dataset: Dataset) -> Figure:
    """A sheet with a row for each transformation. It shows the mildest failures, at most one from each class."""
    cells = []
    for name, cases in dataset.titled(suite.cases, "label", "prediction").groupby("family", sort=False):
        mildest = cases.sort_values("strength", key=abs, kind="stable").groupby("label").head(1)
        for case in mildest.itertuples():
            caption = f"{case.label}\n→ {case.prediction}\n{change_text(case)}"
            cells.append((display_name(name), suite.images[case.Index], caption))
    return image_sheet(cells, dataset.values[:2], columns=7)


def _draw_centred(ax: Axes, image: np.ndarray, x: float, y: float, side: float) -> None:
    """Draw an image in its own proportions, as large as fits into the square of this `side` around (x, y)."""
    half_height, half_width = np.array(image.shape[:2]) / max(image.shape[:2]) * side / 2
    extent = (x - half_width, x + half_width, y + half_height, y - half_height)
    ax.imshow(image, extent=extent, interpolation="none", aspect="auto")


def _wrapped(text: object, inches: float, points: float) -> str:
    """Break each line between words, to a width in type of this size. What still overflows is cut short.

    `textwrap` counts letters, which will not do for class names in wide scripts or in capitals.
    """
    wrapped = []
    for line in str(text).split("\n"):
        first, *others = line.split() or [""]
        parts = [first]
        for word in others:
            longer = f"{parts[-1]} {word}"
            if len(parts) == _MOST_CAPTION_LINES or _cut_to_fit(longer, inches, points) == longer:
                parts[-1] = longer
            else:
                parts.append(word)
        wrapped += [_cut_to_fit(part, inches, points) for part in parts]
    return "\n".join(wrapped)


@functools.cache
def _cut_to_fit(line: str, inches: float, points: float) -> str:
    """The line, cut short until it is at most that wide in type of this size."""
    font = FontProperties(size=points)
    for n_letters in range(min(len(line), _MOST_LETTERS), 1, -1):
        shortened = short(line, n_letters)
        width, _, _ = text_to_path.get_text_width_height_descent(shortened, font, ismath=False)
        if width <= _POINTS_PER_INCH * inches:
            return shortened
    return line[:1]
