"""Sheets of images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.changes.families import change_text
from neuroprofile.changes.suite import Suite
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.display import (
    BLUE,
    GREY,
    INK,
    RED,
    SKY,
    for_display,
    log_edges,
    short,
)
from neuroprofile.report.theme import WIDTH, plain, unless_empty, wrapped
from neuroprofile.trace import Trace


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
