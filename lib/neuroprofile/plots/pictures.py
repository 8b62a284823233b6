"""Sheets of images."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from neuroprofile.changes.families import change_text
from neuroprofile.changes.suite import Suite
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.glossary import plain
from neuroprofile.plots.theme import GREY, WIDTH, unless_empty, wrapped
from neuroprofile.trace import Trace

_THUMBNAIL_SIDE = 192


def for_display(image: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """An image (height, width, channels) as RGB in 0..1. Other than three or four channels are averaged."""
    scaled = np.clip((np.asarray(image, float) - value_range[0]) / (value_range[1] - value_range[0]), 0, 1)
    return (
        scaled[..., :3]
        if scaled.shape[2] in (3, 4)
        else np.repeat(scaled.mean(axis=2, keepdims=True), 3, axis=2)
    )


def thumbnail(image: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """RGB bytes, shrunk if the image is large."""
    picture = Image.fromarray(np.rint(255 * for_display(image, value_range)).astype(np.uint8))
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return np.asarray(picture)


def cases(table: pd.DataFrame, thumbnails: np.ndarray) -> Figure:
    """A row of the sheet for each of `thumbnails` (rows, cases, ...). The last has the wrong answers."""
    answers = "→ " + table.prediction_name + "\n" + table.change + "\n" + table.how
    texts = [table.label_name, answers] if len(thumbnails) > 1 else [table.label_name + "\n" + answers]
    cells = [
        (" " * number, image, text)
        for number, row in enumerate(thumbnails)
        for image, text in zip(row, texts[number], strict=True)
    ]
    return image_sheet(pd.DataFrame(cells, columns=["row", "image", "text"]), (0, 255), columns=9)


def examples(split: Split, dataset: Dataset) -> Figure:
    return _strip(split.images[:], [dataset.titles[k] for k in split.labels], dataset)


def answers(images: np.ndarray, trace: Trace, dataset: Dataset, angles: Sequence[float] = ()) -> Figure:
    """Images with the network's prediction, and its confidence or else the angle by which each was turned."""
    notes = [f"{angle:g}°" for angle in angles] or [f"{p:.0%} sure" for p in trace.probabilities.max(axis=1)]
    texts = [f"{dataset.titles[k]}\n{note}" for k, note in zip(trace.predictions, notes, strict=False)]
    return _strip(images, texts, dataset)


def before_after(found: Mapping[str, pd.DataFrame], dataset: Dataset) -> Figure:
    """Two rows for each table from `Failures.examples`."""
    cells = []
    for name, cases in found.items():
        title = plain(name)
        for case in dataset.titled(cases, "label", "prediction").itertuples():
            cells.append((f"{title}\nbefore", case.before, case.label))
            cells.append((f"{title}\nafter", case.after, f"{change_text(case)}\n{case.prediction}"))
    return image_sheet(pd.DataFrame(cells, columns=["row", "image", "text"]), dataset.values[:2], columns=8)


@unless_empty
def gallery(suite: Suite, dataset: Dataset) -> Figure:
    """A row for each family, with its mildest failures, at most one from a class."""
    cells = []
    for name, cases in dataset.titled(suite.cases, "label", "prediction").groupby("family", sort=False):
        mildest = cases.sort_values("strength", key=abs, kind="stable").groupby("label").head(1)
        for case in mildest.itertuples():
            text = f"{case.label}\n→ {case.prediction}\n{change_text(case)}"
            cells.append((plain(name), suite.images[case.Index], text))
    return image_sheet(pd.DataFrame(cells, columns=["row", "image", "text"]), dataset.values[:2], columns=7)


def contact_sheet(strips: Mapping[str, pd.DataFrame], dataset: Dataset) -> Figure:
    """A row for each named table from `across_range`. Changes beyond the bounds are in brackets."""
    cells = [
        (name, step.image, f"({change_text(step)})" if step.beyond else change_text(step))
        for name, strip in strips.items()
        for step in strip.itertuples()
    ]
    table = pd.DataFrame(cells, columns=["row", "image", "text"])
    table["text"] = table.text.str.replace(
        "shift ", "shift\n"
    )  # fractions of a pixel are too long for one line
    return image_sheet(table, dataset.values[:2], columns=table.row.value_counts().max())


def image_sheet(cells: pd.DataFrame, value_range: tuple[float, float], *, columns: int = 10) -> Figure:
    """Each row of `cells` has an "image", a "text" to put under it, and the "row" of the sheet that it joins.

    Rows are labelled by that value, and hold at most `columns` images.
    """
    rows = (
        [(name, group.head(columns)) for name, group in cells.groupby("row", sort=False)]
        if len(cells)
        else []
    )
    if not rows:
        figure = Figure(figsize=(WIDTH, 0.6))
        figure.text(0.5, 0.5, "There are no such images in this run.", ha="center", va="center", color=GREY)
        return figure
    margin = 1.25 if any(str(name).strip() for name, _ in rows) else 0.05
    pitch = (WIDTH - margin) / columns
    side = min(pitch * 0.9, 0.9)
    rows = [
        (name, group.assign(text=[_wrapped(text, pitch * 0.94, 7.5) for text in group.text]))
        for name, group in rows
    ]
    row_heights = [side + 0.12 + 0.135 * (group.text.str.count("\n").max() + 1) for _, group in rows]
    figure = Figure(figsize=(WIDTH, sum(row_heights) + 0.05))
    # One axes measured in inches: an axes for each image would take seconds to lay out.
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(figure.get_figheight(), 0), autoscale_on=False)
    ax.set_axis_off()
    for top, (name, group) in zip(np.cumsum([0.05, *row_heights]), rows, strict=False):
        ax.text(
            margin - 0.08, top + side / 2, _wrapped(name, margin - 0.1, 9), ha="right", va="center", size=9
        )
        for column, (image, text) in enumerate(zip(group.image, group.text, strict=True)):
            half_height, half_width = np.array(image.shape[:2]) / max(image.shape[:2]) * side / 2
            x, y = margin + (column + 0.5) * pitch, top + side / 2
            extent = (x - half_width, x + half_width, y + half_height, y - half_height)
            ax.imshow(for_display(image, value_range), extent=extent, interpolation="none", aspect="auto")
            ax.text(x, top + side + 0.03, text, ha="center", va="top", size=7.5)
    return figure


def _strip(images: np.ndarray, texts: list[str], dataset: Dataset) -> Figure:
    return image_sheet(pd.DataFrame({"row": "", "image": list(images), "text": texts}), dataset.values[:2])


def _wrapped(text: object, inches: float, size: float) -> str:
    return "\n".join(wrapped(line, 72 * inches, size) for line in str(text).split("\n"))
