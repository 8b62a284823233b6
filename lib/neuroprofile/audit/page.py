"""An audit's report.html: one offline page, worded by the templates from the audit's tables, and its charts."""

from collections.abc import Callable, Iterator, Mapping
from decimal import ROUND_DOWN, Context
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import PackageLoader, PrefixLoader
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from PIL import Image

from neuroprofile.audit.measures import why_no_flags
from neuroprofile.data.dataset import are_thumbnails
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE, UNSEEN
from neuroprofile.display import BLUE, FAINT, GREY, RED, inline, printable, short
from neuroprofile.files import write_text
from neuroprofile.plots.templating import cells_of, new_environment, tidy
from neuroprofile.plots.theme import panels, unless_empty
from neuroprofile.runs.folder import Run
from neuroprofile.runs.scoring import cannot_flag, pooled_classes
from neuroprofile.stats import acceptance, robustness
from neuroprofile.stats.estimates import clearly_first

_MOST_ROWS = 40  # of a table on the page; its file has them all
_LONGEST_NAME, _MOST_WORDS = 32, 3  # of a class, outside the tables
_PANEL_WIDTH, _COLUMNS = 3.0, 3
_STYLES = {"risk": (BLUE, "-", "o"), "confidence": (RED, "--", "s")}
_FEWEST_IN_A_BIN = 10


def write_page(audit: Run) -> Path:
    path = audit.folder / "report.html"
    write_text(path, page_html(audit))
    return path


def page_html(audit: Run) -> str:
    environment = new_environment(PrefixLoader({"audit": PackageLoader("neuroprofile.audit")}))
    names = audit.dataset.class_names
    environment.filters |= {"file_name": _file_name, "points": _points, "tidy": tidy, "limit": _limit}
    environment.filters["brief"] = lambda text: short(printable(text), _LONGEST_NAME)
    environment.filters["class_name"] = lambda k: _brief(names[int(k)])

    @cache
    def saved(name: str) -> pd.DataFrame | None:
        return audit.table(name) if audit.manifest.has(f"tables/{name}.csv") else None

    monitor = audit.monitor() if audit.manifest.has("monitor.npz") else None
    charts = accuracy_curves, acceptance_curves, calibration, novelties, differences
    caveats = pooled_classes(monitor, names), cannot_flag(monitor, FALSE_ALARM_RATE, names)
    return environment.get_template("audit/page.html.j2").render(
        dataset=audit.dataset,
        figures=audit.facts("audit"),
        design=audit.facts("data/design"),
        record=audit.manifest.records["audit"],
        saved=saved,
        cells=partial(_cells, names=names),
        panels=_panels,
        chart=_chart,
        gallery=partial(_gallery, audit),
        plots={plot.__name__: plot for plot in charts},
        acceptance=acceptance,
        clearly_first=clearly_first,
        fewest_in_a_class=robustness.FEWEST_IN_A_CLASS,
        no_monitor=why_no_flags(monitor),
        caveats=list(filter(None, caveats)),
    )


def _brief(name: str) -> str:
    """ImageNet's names run to a dozen words."""
    words = printable(name).split()
    return short(" ".join(words[:_MOST_WORDS]) + "…" * (len(words) > _MOST_WORDS), _LONGEST_NAME)


def _points(share: float, sign: str = "") -> str:
    return f"{100 * share:{sign}.1f}".replace("-", "\N{MINUS SIGN}")


def _limit(threshold: float, score: str = "risk") -> str:
    """Three digits, rounded so as to accept no more. A confidence counts from 1, or they would all be nines."""
    gap = Context(3, ROUND_DOWN).create_decimal(str(threshold if score == "risk" else 1 - threshold))
    return f"≤ {gap:g}" if score == "risk" else f"≥ 1 \N{MINUS SIGN} {gap:g}"


def _file_name(row: Any) -> str:
    return printable(row["file"]) if isinstance(row["file"], str) else f"row {row['source']}"


def _cells(table: pd.DataFrame, headings: dict[str, str], formats: Any, csv: str, *, names: list[str]) -> Any:
    """The columns in `headings`, with classes by name. The column "image" is the file, or else the row."""
    shown = table.head(_MOST_ROWS).copy()
    if "image" in headings:
        shown["image"] = [_file_name(row) for row in shown.to_dict("records")]
    for column in shown.columns.intersection(["class", "taken_for", "label", "prediction", "likelier"]):
        shown[column] = shown[column].map(dict(enumerate(map(printable, names))))
    formats = {heading: formats for heading in headings} if isinstance(formats, str) else formats
    formats = {headings[c]: spec for c, spec in formats.items() if pd.api.types.is_float_dtype(shown[c])}
    cells = cells_of(shown[list(headings)].rename(columns=headings), formats, csv)
    return cells | {"more": len(table) - len(shown)}


def _panels(plot: Callable[..., Figure | None], table: pd.DataFrame, by: str, *more: Any) -> dict[Any, str]:
    """A chart for each value of the column `by`, so that they can wrap on a narrow screen."""
    charts = {name: _chart(plot(rows, *more)) for name, rows in table.groupby(by, sort=False)}
    return {name: source for name, source in charts.items() if source}


def _chart(figure: Figure | None) -> str:
    return inline(figure.savefig, "svg", metadata={"Date": None, "Creator": None}) if figure else ""


def _gallery(audit: Run, name: str) -> list[dict[str, Any]]:
    """The rows of a gallery's table, each with its "pictures": for a change, before, after and the difference."""
    if not audit.manifest.has(f"figures/{name}.npy"):
        return []
    rows, exact = audit.table(name).to_dict("records"), are_thumbnails(audit.dataset.shape)
    for row, before, after in zip(rows, *audit.array(f"figures/{name}"), strict=True):
        moved = abs(after.astype(int) - before).max(axis=2)
        difference = 255 - (255 * moved // max(1, moved.max())).astype(np.uint8)
        shown = map(Image.fromarray, [before, after, difference] if pd.notna(row["how"]) else [after])
        row["pictures"] = [inline(each.save, "webp", lossless=exact, quality=92) for each in shown]
    return rows


def accuracy_curves(table: pd.DataFrame, units: Mapping[str, str], lowest: float | None = None) -> Figure:
    """From `robustness.by_strength`. `lowest` is the least accuracy to leave room for."""
    figure, groups = _axes_by(table, "change", 1.35)
    bottom = max(0, (table.low.min() if lowest is None else lowest) - 0.02)
    for ax, name, rows in groups:
        ax.fill_between(rows.strength, rows.low, rows.high, color=BLUE, alpha=0.18, linewidth=0)
        ax.axhline(rows.accuracy[rows.strength == 0].iloc[0], color=FAINT, linewidth=0.8, zorder=0)
        ax.plot(rows.strength, rows.accuracy, "o-", color=BLUE, markersize=3.5)
        ax.set(title=name, xlabel=units[name], ylabel="accuracy", ylim=(bottom, 1.01))
    return figure


@unless_empty
def acceptance_curves(table: pd.DataFrame) -> Figure:
    figure, groups = _axes_by(table, "images", 1.9)
    for ax, images, rows in groups:
        for score, line in rows.groupby("score", sort=False):
            colour, dashes, _ = _STYLES[score]
            ax.plot(line.accepted, line.wrong, dashes, color=colour, label=f"by {score}")
        ax.set(title=f"{images} images", xlabel="predictions accepted", ylabel="wrong among those")
        ax.set(xlim=(0, 1.02), ylim=(0, max(0.01, rows.wrong.max() * 1.1)))
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(loc="upper left")
    return figure


def calibration(table: pd.DataFrame) -> Figure | None:
    if (table := table[table.n >= _FEWEST_IN_A_BIN]).empty:
        return None
    figure, groups = _axes_by(table, "images", 1.9)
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
        filled = name == "test"
        ax.stairs(shares, edges, fill=filled, color=colour, alpha=0.4 if filled else 1, label=name, lw=1.6)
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


def _axes_by(table: pd.DataFrame, column: str, height: float) -> tuple[Figure, Iterator[tuple[Any, ...]]]:
    groups = list(table.groupby(column, sort=False))
    extra = 0.4 * (len(groups) > _COLUMNS)  # `panels` leaves room for one row's labels only
    width = _PANEL_WIDTH * min(len(groups), _COLUMNS)
    figure, axes = panels(len(groups), _COLUMNS, height + extra, width=width)
    for ax in axes:
        ax.xaxis.set_major_locator(MaxNLocator(5))
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.3g}%"))
    return figure, ((ax, name, rows) for ax, (name, rows) in zip(axes, groups, strict=True))
