"""General charts of a table, drawn with seaborn: lines, dots with intervals, and heat maps.

The sizes in this file, in inches or in points, were chosen by eye.
"""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from neuroprofile.arrays import evenly
from neuroprofile.display import FAINT, short
from neuroprofile.plots.theme import COLOURS, MARKERS, WIDTH, legend_above, panels

MOST_ROWS = 120  # beyond this, a dot plot shows an even selection and leaves the rest to its table
_DODGE = 0.6  # the share of a row's height over which the dots of different hues are spread
_MOST_COLUMN_LABELS = 24  # slanted labels that fit across the whole figure without overlap
_MOST_ROW_LABELS = 40  # labels that fit down a heat map of the greatest height
_MOST_ANNOTATED_ROWS = 30  # with more rows, a cell is lower than its number
_PANEL_PADDING = 0.12  # inches above and below a heat map, so that a title is nearest to its own panel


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
    """Line charts of `y` against `x`, with a panel for each value of `panel` and a line for each of `hue`.

    Args:
        table: Has the four named columns. An optional column "x_label" gives each panel's axis label.
        shares: Whether `y` runs from 0 to 1. The panels then share one axis, in per cent.
        faint: A value of `hue` to draw in the background, as a thin line for each value of the column "unit".
        label: The label of the shared axis, by default `y`.
    """
    groups = list(table.groupby(panel, sort=False))
    columns = 4 if len(groups) > 6 else 3
    figure, axes = panels(len(groups), columns, 2.4, sharey=shares)
    hues = [name for name in table[hue].unique() if name != faint]
    for ax, (title, rows) in zip(axes, groups, strict=True):
        is_faint = rows[hue] == faint
        if is_faint.any():
            background = rows[is_faint].reset_index(drop=True)
            sns.lineplot(background, x=x, y=y, units="unit", estimator=None, color=FAINT, lw=0.7, ax=ax)
            ax.plot([], [], color=FAINT, linewidth=0.7, label=faint)  # one legend entry for all of them
        sns.lineplot(
            rows[~is_faint].reset_index(drop=True),
            x=x,
            y=y,
            hue=hue,
            hue_order=hues,
            style=hue,
            style_order=hues,
            estimator=None,
            linewidth=1.8,
            legend=ax is axes[0],
            ax=ax,
        )
        x_label = textwrap.fill(rows["x_label"].iloc[0], 20) if "x_label" in rows else x
        ax.set(title=title, xlabel=x_label, ylabel="")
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
    """A dot plot of `value`, with a row for each value of `row` and a kind of dot for each value of `hue`.

    Args:
        table: Has the named columns. If it also has "low" and "high", each dot gets that interval as a bar.
        panel: A column whose values each get a panel.
        marks: Values at which to draw a reference line.
        shares: Whether to show `value` in per cent.
        label: The label of the axis, by default `value`.
    """
    names = evenly(table[row].unique(), MOST_ROWS)
    hues = list(table[hue].unique())
    groups = list(table.groupby(panel, sort=False)) if panel and len(table) else [("", table)]
    row_height = 0.16 if len(names) > 30 else 0.2 + 0.035 * len(hues)
    figure, axes = panels(len(groups), 4, 0.7 + row_height * len(names), sharey=True, sharex=True)
    for ax, (title, rows) in zip(axes, groups, strict=True):
        shown = rows[rows[row].isin(names)]
        for name, points in shown.groupby(hue, sort=False):
            style = hues.index(name)
            offset = (style - (len(hues) - 1) / 2) * _DODGE / len(hues)
            heights = points[row].map(names.index).to_numpy(float) + offset
            # seaborn's pointplot would estimate intervals of its own, and these are already known.
            ax.plot(points[value], heights, MARKERS[style], color=COLOURS[style], markersize=4.5, label=name)
            if "low" in points:
                ax.hlines(heights, points["low"], points["high"], color=COLOURS[style], linewidth=1.1)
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
    matrices: dict[str, pd.DataFrame],
    *,
    spec: str,
    limits: tuple[float, float],
    label: str,
    hide_under: float = -np.inf,
) -> Figure:
    """Heat maps in two columns, with one colour bar. Each cell shows its value, if the cells are large enough.

    Args:
        matrices: The matrices by title. They all have the same rows.
        spec: The format of a cell's value, such as ".0%".
        limits: The values of the lightest and of the darkest colour.
        label: The label of the colour bar.
        hide_under: Smaller values are coloured, but not written.
    """
    n_rows = len(next(iter(matrices.values())))
    columns = min(len(matrices), 2)
    height = float(np.clip(0.27 * n_rows + 1.1, 2.2, WIDTH / columns))
    figure, axes = panels(len(matrices), columns, height, sharey=True)
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=True):
        values = matrix.to_numpy(float)
        has_room = matrix.shape[1] <= _MOST_COLUMN_LABELS // columns and n_rows <= _MOST_ANNOTATED_ROWS
        sns.heatmap(
            values,
            vmin=limits[0],
            vmax=limits[1],
            cmap="Blues",
            annot=has_room,
            fmt=spec,
            annot_kws={"size": 8.5, "in_layout": False},
            cbar=False,
            xticklabels=False,
            yticklabels=False,
            rasterized=not has_room,  # or the PDF would hold a shape for each of many cells
            ax=ax,
        )
        if has_room:
            # seaborn has written every value that is not NaN, row by row.
            for text, value in zip(list(ax.texts), values[~np.isnan(values)], strict=True):
                if value < hide_under:
                    text.remove()
        ax.set_title(title)
        _label_cells(ax, matrix, columns)
    shrink = min(0.7, 5 / figure.get_figheight())
    has_several_rows = len(matrices) > columns
    if has_several_rows:
        figure.set_layout_engine("constrained", h_pad=_PANEL_PADDING)
    # At the top of a tall figure, the colour bar is in view at once, and no page break cuts it.
    anchor = (0, 1) if has_several_rows else (0, 0.5)
    colours = axes[0].collections[0]
    figure.colorbar(colours, ax=axes, label=label, shrink=shrink, aspect=30, pad=0.02, anchor=anchor)
    return figure


def _label_cells(ax: Axes, matrix: pd.DataFrame, panels_across: int) -> None:
    """Label as many of a heat map's rows and columns as fit, evenly spaced."""
    columns = evenly(range(matrix.shape[1]), _MOST_COLUMN_LABELS // panels_across)
    most_letters = 26 if panels_across == 1 else 20
    column_names = [short(name, most_letters) for name in matrix.columns[columns]]
    ax.set_xticks(np.add(columns, 0.5), column_names, rotation=40, ha="right", rotation_mode="anchor")

    rows = evenly(range(len(matrix)), _MOST_ROW_LABELS // panels_across)
    ax.set_yticks(np.add(rows, 0.5), [short(name, 30) for name in matrix.index[rows]])

    ax.set(xlabel=matrix.columns.name or "", ylabel=matrix.index.name or "")
    ax.tick_params(length=0)


def confusion_shares(
    counts: pd.DataFrame, column: str, classes: Sequence[int], titles: list[str]
) -> pd.DataFrame:
    """A confusion matrix for `heat_maps`, in which each row is divided by its true class's total.

    Args:
        counts: Has the columns "label" and "prediction", and in `column` the number of such inputs.
        classes: The indices of the classes to show.
        titles: The titles of all classes. The rows get these, and the columns keep the indices.
    """
    matrix = counts.pivot_table(column, index="label", columns="prediction", fill_value=0)
    shares = matrix.div(matrix.sum(axis=1), axis=0)
    shown = shares.reindex(index=classes, columns=classes, fill_value=0)
    named = shown.rename(index=dict(enumerate(titles)))
    return named.rename_axis(index="true class", columns="predicted class")
