"""The charts of an audit. A panel is as wide as a phone, so the page can set each on its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from neuroprofile.detectors.base import UNSEEN
from neuroprofile.plots.theme import BLUE, FAINT, GREY, RED, panels, unless_empty

_PANEL_WIDTH, _COLUMNS = 3.0, 3
_STYLES = {"risk": (BLUE, "-", "o"), "confidence": (RED, "--", "s")}
_FEWEST_IN_A_BIN = 10


def accuracy_curves(table: pd.DataFrame, units: Mapping[str, str], lowest: float | None = None) -> Figure:
    """From `robustness.by_strength`. `lowest` is the least accuracy to leave room for."""
    figure, groups = _panels(table, "change", 1.35)
    bottom = max(0, (table.low.min() if lowest is None else lowest) - 0.02)
    for ax, name, rows in groups:
        ax.fill_between(rows.strength, rows.low, rows.high, color=BLUE, alpha=0.18, linewidth=0)
        ax.axhline(rows.accuracy[rows.strength == 0].iloc[0], color=FAINT, linewidth=0.8, zorder=0)
        ax.plot(rows.strength, rows.accuracy, "o-", color=BLUE, markersize=3.5)
        ax.set(title=name, xlabel=units[name], ylabel="accuracy", ylim=(bottom, 1.01))
    return figure


@unless_empty
def acceptance(table: pd.DataFrame) -> Figure:
    figure, groups = _panels(table, "images", 1.9)
    for ax, images, rows in groups:
        for score, line in rows.groupby("score", sort=False):
            ax.plot(
                line.accepted, line.wrong, _STYLES[score][1], color=_STYLES[score][0], label=f"by {score}"
            )
        ax.set(title=f"{images} images", xlabel="predictions accepted", ylabel="wrong among those")
        ax.set(xlim=(0, 1.02), ylim=(0, max(0.01, rows.wrong.max() * 1.1)))
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(loc="upper left")
    return figure


def calibration(table: pd.DataFrame) -> Figure | None:
    if (table := table[table.n >= _FEWEST_IN_A_BIN]).empty:
        return None
    figure, groups = _panels(table, "images", 1.9)
    for ax, images, rows in groups:
        ax.plot([0, 1], [0, 1], color=FAINT, linewidth=0.8)
        for score in rows.score.sort_values(ascending=False).unique():
            line, (colour, dashes, marker) = rows[rows.score == score], _STYLES[score]
            ax.plot(line.stated, line.wrong, dashes + marker, color=colour, markersize=3.5, label=score)
        ax.set(title=f"{images} images", xlabel="stated chance of an error", ylabel="share that is wrong")
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(loc="lower right")
    return figure


@unless_empty
def novelties(scores: pd.DataFrame) -> Figure:
    """From the columns set and novelty. The last bin holds all beyond it."""
    figure, (ax,) = panels(1, 1, 1.9, width=1.3 * _PANEL_WIDTH)
    known = scores.novelty[scores.novelty < UNSEEN]
    low, high = np.quantile(known if len(known) else [0], [0.002, 0.97])
    edges = np.linspace(low, max(high, low + 1), 31)
    for (name, rows), colour in zip(scores.groupby("set"), (GREY, RED), strict=True):
        shares = np.histogram(rows.novelty.clip(edges[0], edges[-1]), edges)[0] / len(rows)
        ax.stairs(
            shares,
            edges,
            fill=name == "test",
            color=colour,
            alpha=0.4 if name == "test" else 1,
            label=name,
            lw=1.6,
        )
    ax.set(xlabel="novelty", ylabel="share of the images")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@unless_empty
def differences(table: pd.DataFrame) -> Figure:
    """From the columns change and difference, with its interval."""
    figure, (ax,) = panels(1, 1, 0.1 + 0.22 * len(table), width=1.3 * _PANEL_WIDTH)
    ax.axvline(0, color=FAINT, linewidth=0.8)
    ax.hlines(table.change, 100 * table.difference_low, 100 * table.difference_high, color=BLUE)
    ax.plot(100 * table.difference, table.change, "o", color=BLUE, markersize=4.5)
    ax.set(xlabel="points of accuracy gained", ylim=(len(table) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:+g}" if abs(value) > 1e-9 else "0"))
    return figure


def _panels(table: pd.DataFrame, column: str, height: float) -> tuple[Figure, Iterator[tuple[Any, Any, Any]]]:
    groups = list(table.groupby(column, sort=False))
    extra = 0.4 * (len(groups) > _COLUMNS)  # `panels` leaves room for one row's labels only
    figure, axes = panels(
        len(groups), _COLUMNS, height + extra, width=_PANEL_WIDTH * min(len(groups), _COLUMNS)
    )
    for ax in axes:
        ax.xaxis.set_major_locator(MaxNLocator(5))
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.3g}%"))
    return figure, ((ax, name, rows) for ax, (name, rows) in zip(axes, groups, strict=True))
