"""The charts of an audit's page, drawn with seaborn.

Each function draws one small panel, so that the page can wrap a row of them on a narrow screen. The sizes, in
inches or in points, were chosen by eye. `nouns` is what a chart calls the inputs, such as "images".
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from neuroprofile.detectors.calibration import UNSEEN
from neuroprofile.display import BLUE, FAINT, GREY, RED
from neuroprofile.plots.theme import panels, unless_empty

_PANEL_WIDTH = 3.0  # inches; three fit across the page, and one across a phone
_WIDE_PANEL_WIDTH = 1.3 * _PANEL_WIDTH  # for a chart that stands alone
_FEWEST_IN_A_BIN = 10  # predictions; the error rate of fewer is too noisy to draw

# How the two scores that rank predictions are told apart.
_SCORE_COLOURS = {"risk": BLUE, "confidence": RED}
_SCORE_LINES = {"risk": "-", "confidence": "--"}
_SCORE_MARKERS = {"risk": "o", "confidence": "s"}


def accuracy_curves(table: pd.DataFrame, units: Mapping[str, str], lowest: float) -> Figure:
    """Accuracy against the strength of one transformation, with its interval as a band.

    Args:
        table: One transformation's rows, with the columns change, strength, accuracy, low and high.
        units: The unit of strength of each transformation.
        lowest: The lowest accuracy to leave room for, so that all such panels have the same scale.
    """
    figure, ax = _percent_panel(height=1.35)
    name = table.change.iloc[0]
    clean_accuracy = table.accuracy[table.strength == 0].iloc[0]
    ax.axhline(clean_accuracy, color=FAINT, linewidth=0.8, zorder=0)
    ax.fill_between(table.strength, table.low, table.high, color=BLUE, alpha=0.18, linewidth=0)
    sns.lineplot(table, x="strength", y="accuracy", estimator=None, color=BLUE, marker="o", ax=ax)
    ax.set(title=name, xlabel=units[name], ylabel="accuracy", ylim=(max(0, lowest - 0.02), 1.01))
    return figure


def risk_coverage_curves(table: pd.DataFrame) -> Figure:
    """Risk-coverage curves: the error rate among accepted predictions, against the share that is accepted.

    `table` has the rows of one set of inputs, with the columns images (its name), score, accepted and wrong.
    """
    figure, ax = _percent_panel(height=1.9)
    for score, curve in table.groupby("score", sort=False):
        sns.lineplot(
            curve,
            x="accepted",
            y="wrong",
            estimator=None,
            sort=False,
            color=_SCORE_COLOURS[score],
            linestyle=_SCORE_LINES[score],
            label=score,
            ax=ax,
        )
    ax.set(
        title=table.images.iloc[0],
        xlabel="coverage (share accepted)",
        ylabel="error rate\namong accepted",
    )
    ax.set(xlim=(0, 1.02), ylim=(0, max(0.01, table.wrong.max() * 1.1)))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left")
    return figure


def calibration(table: pd.DataFrame) -> Figure | None:
    """A reliability diagram: the observed error rate of each bin, against its predicted probability of an error.

    `table` has the bins of one set of inputs, with the columns images (its name), score, n, stated and wrong.
    There is no diagram if every bin is too small.
    """
    bins = table[table.n >= _FEWEST_IN_A_BIN]
    if bins.empty:
        return None
    figure, ax = _percent_panel(height=1.9)
    ax.plot([0, 1], [0, 1], color=FAINT, linewidth=0.8)
    sns.lineplot(
        bins,
        x="stated",
        y="wrong",
        hue="score",
        style="score",
        hue_order=sorted(set(bins.score), reverse=True),
        style_order=sorted(set(bins.score), reverse=True),
        palette=_SCORE_COLOURS,
        markers=_SCORE_MARKERS,
        estimator=None,
        ax=ax,
    )
    ax.set(
        title=bins.images.iloc[0],
        xlabel="predicted error rate",
        ylabel="observed error rate",
    )
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="lower right")
    return figure


@unless_empty
def novelties(scores: pd.DataFrame, nouns: str) -> Figure:
    """Histograms of the column novelty: filled for the set "test", and an outline for the other set.

    A few extreme scores would squeeze the rest together, so the outer bins also hold all that lies beyond them.
    """
    figure, (ax,) = panels(1, 1, 1.9, width=_WIDE_PANEL_WIDTH)
    scored = scores.novelty[scores.novelty < UNSEEN]
    low, high = np.quantile(scored if len(scored) else [0], [0.002, 0.97])
    high = max(high, low + 1)
    for name, rows in scores.groupby("set"):
        is_test = name == "test"
        sns.histplot(
            x=rows.novelty.clip(low, high),
            bins=np.linspace(low, high, 31),
            stat="proportion",
            element="step",
            fill=is_test,
            color=GREY if is_test else RED,
            alpha=0.4 if is_test else 1,
            linewidth=0 if is_test else 1.6,
            label=f"test {nouns}" if is_test else f"OOD {nouns}",
            ax=ax,
        )
    ax.set(xlabel="novelty score", ylabel=f"share of the {nouns}")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@unless_empty
def differences(table: pd.DataFrame) -> Figure:
    """The accuracy gained over an earlier model under each transformation, in percentage points.

    `table` has the columns change, difference, difference_low and difference_high.
    """
    figure, (ax,) = panels(1, 1, 0.3 + 0.22 * len(table), width=_WIDE_PANEL_WIDTH)
    ax.axvline(0, color=FAINT, linewidth=0.8)
    ax.hlines(table.change, 100 * table.difference_low, 100 * table.difference_high, color=BLUE)
    sns.scatterplot(x=100 * table.difference, y=table.change, color=BLUE, linewidth=0, ax=ax)
    ax.set(xlabel="change in accuracy\n(percentage points)", ylabel="", ylim=(len(table) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:+g}" if abs(value) > 1e-9 else "0")
    return figure


def _percent_panel(height: float) -> tuple[Figure, Axes]:
    """A figure of one panel with few ticks, whose vertical axis shows shares in per cent."""
    figure, (ax,) = panels(1, 1, height, width=_PANEL_WIDTH)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
    ax.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")
    return figure, ax
