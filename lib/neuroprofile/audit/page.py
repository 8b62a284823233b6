"""An audit's report.html: one offline page, worded by the templates from the audit's tables."""

from collections.abc import Callable
from decimal import ROUND_DOWN, Context
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import PackageLoader, PrefixLoader
from matplotlib.figure import Figure
from PIL import Image

from neuroprofile.audit import charts
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.measures import why_no_flags
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import inline, printable, short
from neuroprofile.images.image_set import are_thumbnails
from neuroprofile.plots.templating import cells_of, new_environment, tidy
from neuroprofile.serving.scoring import cannot_flag, pooled_classes
from neuroprofile.stats import acceptance, robustness
from neuroprofile.stats.estimates import clearly_first
from neuroprofile.storage.files import write_text

_MOST_ROWS = 40  # of a table on the page; its file has them all
_LONGEST_NAME, _MOST_WORDS = 32, 3  # of a class, outside the tables


def write_page(audit: AuditFolder) -> Path:
    path = audit.folder / "report.html"
    write_text(path, page_html(audit))
    return path


def page_html(audit: AuditFolder) -> str:
    environment = new_environment(PrefixLoader({"audit": PackageLoader("neuroprofile.audit")}))
    names = audit.dataset.class_names
    environment.filters |= {"file_name": _file_name, "points": _points, "tidy": tidy, "limit": _limit}
    environment.filters["brief"] = lambda text: short(printable(text), _LONGEST_NAME)
    environment.filters["class_name"] = lambda k: _brief(names[int(k)])

    @cache
    def saved(name: str) -> pd.DataFrame | None:
        return audit.table(name) if audit.manifest.has(f"tables/{name}.csv") else None

    monitor = audit.monitor() if audit.manifest.has("monitor.npz") else None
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
        plots=charts,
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
    sources = {name: _chart(plot(rows, *more)) for name, rows in table.groupby(by, sort=False)}
    return {name: source for name, source in sources.items() if source}


def _chart(figure: Figure | None) -> str:
    return inline(figure.savefig, "svg", metadata={"Date": None, "Creator": None}) if figure else ""


def _gallery(audit: AuditFolder, name: str) -> list[dict[str, Any]]:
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
