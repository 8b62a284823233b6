"""General charts of a table: lines, dots with intervals and heat maps."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from neuroprofile.arrays import evenly
from neuroprofile.display import FAINT, INK, short
from neuroprofile.plots.theme import COLOURS, DASHES, MARKERS, WIDTH, legend_above, panels

MOST_ROWS = 120  # beyond this, a chart shows an even selection and leaves the rest to its table


def lines(
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    panel: str,
    hue: str,
    shares: bool = False,
    faint: str | None = None,
    label: str | None = None,
) -> Figure:
    """A line per `hue` in each `panel`. With `faint`, that hue is a thin line for each value of column "unit"."""
    groups = list(table.groupby(panel, sort=False))
    figure, axes = panels(len(groups), 4 if len(groups) > 6 else 3, 2.4, sharey=shares)
    order = [name for name in table[hue].unique() if name != faint]
    for ax, (title, rows) in zip(axes, groups, strict=True):
        for name, line in rows.groupby(hue, sort=False):
            if name == faint:
                for _, unit in line.groupby("unit", sort=False):
                    ax.plot(unit[x], unit[y], color=FAINT, linewidth=0.7, label=name, zorder=1)
            else:
                style = order.index(name)
                ax.plot(line[x], line[y], DASHES[style % 4], color=COLOURS[style], linewidth=1.8, label=name)
        ax.set(title=title, xlabel=textwrap.fill(rows["x_label"].iloc[0], 20) if "x_label" in rows else x)
        ax.xaxis.set_major_locator(MaxNLocator(4, integer=pd.api.types.is_integer_dtype(rows[x])))
        if shares:
            ax.set_ylim(0, 1.02)
            ax.yaxis.set_major_formatter(PercentFormatter(1))
    if shares:
        figure.supylabel(label or y, fontsize="medium")
    legend_above(figure, axes)
    return figure


def dots(
    table: pd.DataFrame,
    *,
    row: str,
    value: str,
    hue: str,
    panel: str | None = None,
    marks: Sequence[float] = (),
    shares: bool = False,
    label: str | None = None,
) -> Figure:
    """A dot per `hue` on each `row`, with a bar where there are columns "low" and "high"."""
    names, order = evenly(table[row].unique(), MOST_ROWS), list(table[hue].unique())
    groups = list(table.groupby(panel, sort=False)) if panel and len(table) else [("", table)]
    row_height = 0.16 if len(names) > 30 else 0.2 + 0.035 * len(order)
    figure, axes = panels(len(groups), 4, 0.7 + row_height * len(names), sharey=True, sharex=True)
    for ax, (title, rows) in zip(axes, groups, strict=True):
        for name, points in rows[rows[row].isin(names)].groupby(hue, sort=False):
            style = order.index(name)
            offset = (style - (len(order) - 1) / 2) * 0.6 / len(order)
            y = points[row].map(names.index).to_numpy(float) + offset
            ax.plot(points[value], y, MARKERS[style], color=COLOURS[style], markersize=4.5, label=name)
            if "low" in points:
                ax.hlines(y, points["low"], points["high"], color=COLOURS[style], linewidth=1.1)
        for mark in marks:
            ax.axvline(mark, color=FAINT, linewidth=0.8, zorder=0)
        for stripe in range(0, len(names), 2):
            ax.axhspan(stripe - 0.5, stripe + 0.5, color="#f4f4f4", linewidth=0, zorder=-1)
        ax.set(title=title, ylim=(max(1, len(names)) - 0.5, -0.5))
        if shares:
            ax.xaxis.set_major_formatter(PercentFormatter(1))
    axes[0].set_yticks(range(len(names)), [short(name, 34) for name in names])
    figure.supxlabel(label or value, fontsize="medium")
    legend_above(figure, axes)
    return figure


def heat_maps(
    matrices: dict[str, pd.DataFrame], *, spec: str, limits: Any, label: str, hide_under: float = -np.inf
) -> Figure:
    """Matrices with the same rows, side by side. Cells carry their value, in format `spec`, while that fits."""
    first, (low, high) = next(iter(matrices.values())), limits
    columns = min(len(matrices), 2)
    height = float(np.clip(0.27 * len(first) + 1.1, 2.2, WIDTH / columns))
    figure, axes = panels(len(matrices), columns, height, sharey=True)
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=True):
        values = matrix.to_numpy(float)
        picture = ax.imshow(values, "Blues", aspect="auto", interpolation="none", vmin=low, vmax=high)
        across = evenly(range(values.shape[1]), 24 // columns)
        down = evenly(range(len(values)), 40 // columns)
        names = [short(matrix.columns[j], 26 if columns == 1 else 20) for j in across]
        ax.set_xticks(across, names, rotation=40, ha="right", rotation_mode="anchor")
        ax.set_yticks(down, [short(matrix.index[i], 30) for i in down])
        ax.set(title=title, xlabel=matrix.columns.name or "", ylabel=matrix.index.name or "")
        ax.tick_params(length=0)
        if values.shape[1] <= 24 // columns and len(values) <= 30:
            for i, j in np.argwhere(values >= hide_under):
                colour = "white" if values[i, j] > np.interp(0.6, (0, 1), limits) else INK
                text = format(values[i, j], spec)
                ax.text(j, i, text, ha="center", va="center", size=8.5, color=colour, in_layout=False)
    shrink = min(0.7, 5 / figure.get_figheight())
    figure.colorbar(picture, ax=axes, label=label, shrink=shrink, aspect=30, pad=0.02)
    return figure


def confusion_shares(counts: pd.DataFrame, column: str, classes: Any, titles: list[str]) -> pd.DataFrame:
    """A confusion matrix for `heat_maps`: `column` by "label" and "prediction", as shares of each label."""
    matrix = counts.pivot_table(column, "label", "prediction", fill_value=0)
    shares = matrix.div(matrix.sum(axis=1), axis=0).reindex(classes, columns=classes, fill_value=0)
    named = shares.rename(index=dict(enumerate(titles)))
    return named.rename_axis(index="true class", columns="predicted class")
