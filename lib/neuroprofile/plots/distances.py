"""Distributions of distances."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from neuroprofile.glossary import plain
from neuroprofile.plots.charts import dots
from neuroprofile.plots.theme import INK, SET_STYLES, legend_above, panels, plain_log_ticks, short
from neuroprofile.stats.effect_sizes import SIZE_LIMITS

MOST_CLASSES = 15
DELTA_MARKS = (0, -SIZE_LIMITS["medium"])  # no effect, and a large one


def class_panels(distances: pd.DataFrame, titles: Mapping[int, str], sets: Sequence[str]) -> Figure:
    """The paper's Figure 2: a panel for each class in `titles`, and a curve for each set."""
    figure, axes = panels(len(titles), 5 if len(titles) > 4 else 4, 2.1, sharex=True)
    shown = distances[distances.prediction.isin(titles) & distances["set"].isin(sets)]
    edges = log_edges(shown.distance)
    for ax, (k, title) in zip(axes, titles.items(), strict=True):
        _draw_sets(ax, shown[shown.prediction == k], sets, edges)
        ax.set_title(short(title, 18))
    figure.supxlabel("distance (nats, log scale)", fontsize="medium")
    figure.supylabel("images, scaled to each curve's peak", fontsize="medium")
    legend_above(figure, axes)
    return figure


def _draw_sets(ax: Any, distances: pd.DataFrame, sets: Sequence[str], edges: np.ndarray) -> None:
    """Curves for sets of at least 20 images; ticks along the bottom for smaller ones."""
    for name in sets:
        values = distances.distance[distances["set"] == name].dropna().clip(edges[0], edges[-1])
        colour, dashes = SET_STYLES[name]
        if len(values) >= 20:
            counts = np.histogram(values, edges)[0]
            x, y = np.sqrt(edges[:-1] * edges[1:]), counts / counts.max()
            if name == "train":
                ax.fill_between(x, y, color=colour, alpha=0.3, linewidth=0, label=name)
            else:
                ax.plot(x, y, dashes, color=colour, linewidth=1.5, label=name)
        elif len(values):
            ax.plot(
                values, np.full(len(values), 0.05), "|", color=colour, markersize=7, label=f"{name} (few)"
            )
    ax.set(xscale="log", xlim=edges[[0, -1]], ylim=(0, 1.08), yticks=[])
    plain_log_ticks(ax.xaxis)
    ax.set_xticks(_round_ticks(edges[0], edges[-1]))


def relative_ridges(relative: pd.DataFrame, titles: Mapping[str, str]) -> Figure:
    """A ridge for each set in a table from `relative_distances`. It is narrow, so that a phone can show it whole."""
    figure, axes = panels(len(titles), 1, 0.72, width=4.8, sharex=True)
    edges = log_edges(pd.concat([relative.ratio, pd.Series([0.5, 2.0])]), 70)
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        rows = relative[relative["set"] == name]
        values = rows.ratio.dropna()
        counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
        ax.stairs(counts / max(1, counts.max()), edges, fill=True, color=SET_STYLES[name][0], alpha=0.85)
        ax.axvline(1, color=INK, linewidth=1, linestyle="--")
        ax.set(xscale="log", xlim=edges[[0, -1]], ylim=(0, 1.1), yticks=[])
        ax.spines["left"].set_visible(False)
        share = f"{rows.passes.mean():.0%} pass as ordinary" if len(values) else "no images"
        ax.set_title(f"{title}: {share}", loc="left", size=11.5, pad=3)
        ax.tick_params(labelsize=11)
        plain_log_ticks(ax.xaxis, dense=edges[-1] / edges[0] < 100)
    axes[-1].set_xlabel("distance ÷ the threshold (log scale)", size=11)
    return figure


def deltas(ours: pd.DataFrame, papers: pd.DataFrame | None) -> Figure:
    """Cliff's delta by "class" and "set", with our intervals, and beside the paper's if there are any."""
    table = ours.assign(origin="ours", low=ours.delta_low, high=ours.delta_high)
    table = table if papers is None else pd.concat([table, papers.assign(origin="paper")])
    return dots(
        table.assign(set=table["set"].map(plain)),
        row="class",
        value="cliffs_delta",
        hue="origin",
        panel="set",
        marks=DELTA_MARKS,
        label="Cliff's delta",
    )


def shares_inside(inside: pd.DataFrame) -> Figure:
    """A table from `share_inside`."""
    rules = {
        "inside_train_range": "inside the training range",
        "under_test_p95": "under the test images' 95th percentile",
    }
    long = (
        inside.assign(set=inside["set"].map(plain))
        .rename(columns=rules)
        .melt(["set", "class"], list(rules.values()), "rule", "share of failures")
    )
    return dots(long, row="class", value="share of failures", hue="rule", panel="set", shares=True)


def log_edges(values: pd.Series, bins: int = 36) -> np.ndarray:
    positive = values[(values > 0) & np.isfinite(values)]
    low, high = positive.quantile([0.0005, 0.9995]) if len(positive) else (1, 10)
    return np.geomspace(low / 1.15, high * 1.15, bins + 1)


def _round_ticks(low: float, high: float) -> list[float]:
    """Up to three round values, which is all that a narrow panel has room for."""
    powers = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high) + 1)
    for multiples in ((1, 2, 5), (1, 3), (1,)):
        if len(ticks := [t for t in np.outer(powers, multiples).ravel() if low <= t <= high]) <= 3:
            break
    return ticks or [round(float(np.sqrt(low * high)), 1)]
