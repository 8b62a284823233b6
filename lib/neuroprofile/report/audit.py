"""An audit's report.html: one offline page, worded by the templates from the audit's tables."""

import base64
import io
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from neuroprofile import plots
from neuroprofile.data.dataset import are_thumbnails
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.files import write_text
from neuroprofile.plots.theme import short
from neuroprofile.report.pieces import cells_of, tidy
from neuroprofile.report.templating import new_environment
from neuroprofile.run.audit.watchers import why_no_flags
from neuroprofile.run.cautions import monitor_caveats
from neuroprofile.run.folder import Run
from neuroprofile.stats import acceptance, robustness
from neuroprofile.wording import printable

_MOST_ROWS = 40  # of a table on the page; its file has them all
_LONGEST_NAME, _MOST_WORDS = 32, 3  # of a class, outside the tables


def write_page(audit: Run) -> Path:
    environment, names = new_environment(), audit.dataset.class_names
    environment.filters |= {
        "class_name": lambda k: _brief(names[int(k)]),
        "file_name": _file_name,
        "points": _points,
        "tidy": tidy,
    }

    @cache
    def saved(name: str) -> pd.DataFrame | None:
        return audit.table(name) if audit.manifest.has(f"tables/{name}.csv") else None

    monitor = audit.monitor() if audit.manifest.has("monitor.npz") else None
    page = environment.get_template("audit/page.html.j2").render(
        dataset=audit.dataset,
        figures=audit.facts("audit"),
        design=audit.facts("data/design"),
        record=audit.manifest.records["audit"],
        saved=saved,
        cells=partial(_cells, names=names),
        panels=_panels,
        chart=_chart,
        gallery=partial(_gallery, audit),
        plots=plots,
        acceptance=acceptance,
        fewest_in_a_class=robustness.FEWEST_IN_A_CLASS,
        no_monitor=why_no_flags(monitor),
        caveats=[*monitor_caveats(monitor, FALSE_ALARM_RATE, names)] if monitor else [],
    )
    write_text(path := audit.folder / "report.html", page)
    return path


def _brief(name: str) -> str:
    """ImageNet's names run to a dozen words."""
    words = printable(name).split()
    return short(" ".join(words[:_MOST_WORDS]) + "…" * (len(words) > _MOST_WORDS), _LONGEST_NAME)


def _points(share: float, sign: str = "") -> str:
    return f"{100 * share:{sign}.1f}".replace("-", "\N{MINUS SIGN}")


def _file_name(row: Any) -> str:
    return printable(row["file"]) if isinstance(row["file"], str) else f"row {row['source']}"


def _cells(table: pd.DataFrame, headings: dict[str, str], formats: Any, csv: str, *, names: list[str]) -> Any:
    """The columns in `headings`, with classes by name. The column "image" is the file, or else the row."""
    shown = table.head(_MOST_ROWS).copy()
    if "image" in headings:
        shown["image"] = [_file_name(row) for row in shown.to_dict("records")]
    for column in shown.columns.intersection(["class", "taken_for", "label", "prediction"]):
        shown[column] = shown[column].map(dict(enumerate(map(printable, names))))
    formats = {heading: formats for heading in headings} if isinstance(formats, str) else formats
    formats = {headings[c]: spec for c, spec in formats.items() if pd.api.types.is_float_dtype(shown[c])}
    return cells_of(shown[list(headings)].rename(columns=headings), formats, csv) | {
        "more": len(table) - len(shown)
    }


def _panels(plot: Callable[..., Figure | None], table: pd.DataFrame, by: str, *more: Any) -> dict[Any, str]:
    """A chart for each value of the column `by`, so that they can wrap on a narrow screen."""
    charts = {name: _chart(plot(rows, *more)) for name, rows in table.groupby(by, sort=False)}
    return {name: source for name, source in charts.items() if source}


def _chart(figure: Figure | None) -> str:
    if figure is None:
        return ""
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return _address("svg+xml", buffer)


def _gallery(audit: Run, name: str) -> list[dict[str, Any]]:
    """The rows of a gallery's table, each with its "pictures"."""
    if not audit.manifest.has(f"figures/{name}.npy"):
        return []
    pictures, exact = audit.array(f"figures/{name}").swapaxes(0, 1), are_thumbnails(audit.dataset.shape)

    def encoded(picture: np.ndarray) -> str:
        Image.fromarray(picture).save(buffer := io.BytesIO(), "WEBP", lossless=exact, quality=92)
        return _address("webp", buffer)

    rows = audit.table(name).to_dict("records")
    return [row | {"pictures": [*map(encoded, own)]} for row, own in zip(rows, pictures, strict=True)]


def _address(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
