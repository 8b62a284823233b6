"""report.html: one offline article, worded by the templates from what the finished stages saved."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pygments
from latex2mathml.converter import convert
from markupsafe import Markup
from PIL import Image
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from neuroprofile.arrays import evenly
from neuroprofile.display import inline
from neuroprofile.images.catalogue import FAMILIES
from neuroprofile.plots.templating import cells_of, tidy
from neuroprofile.stats.by_class import relative_distances
from neuroprofile.storage.bundled import executed_code
from neuroprofile.storage.files import hash_of, write_text
from neuroprofile.storage.manifest import Record
from neuroprofile.study import tables
from neuroprofile.study.additions import ADDITIONS, without_folders
from neuroprofile.study.claims import MANY
from neuroprofile.study.folder import Run
from neuroprofile.study.names import DETECTORS
from neuroprofile.study.settings import PLACES, preset_settings
from neuroprofile.study.stages import STAGES, concerns
from neuroprofile.study.templating import report_environment
from neuroprofile.study.variability import OtherSeeds

_OF_NETWORK = ("network", "width", "activation", "batch_norm")
_OF_TRAINING = (*_OF_NETWORK, "epochs", "batch_size", "learning_rate", "network_cache")
_NARROW_INCHES = 5  # a phone shows so wide a figure whole
_PAGE_SHAPE = 1.3  # height over width of what A4 leaves for a figure
Body = Callable[[], str]


def write_report(run: Run) -> Path:
    write_text(path := run.folder / "report.html", Article(run).html)
    return path


def warnings_of(run: Run, stage: str) -> list[str]:
    if run.manifest.is_from_version_1(stage):
        return list(run.facts(f"notes/{stage}")["warnings"].values())
    return run.manifest.records[stage]["warnings"]


class Article:
    """The page. Only stages whose results still stand take part."""

    def __init__(self, run: Run) -> None:
        manifest = run.manifest
        standing = [name for name in STAGES if manifest.stands(name) and concerns(name, manifest.settings)]
        records = {name: manifest.records[name] for name in standing}
        used = [item for record in records.values() for item in record["settings"].items()]
        settings, standard = _shown(dict(used)), preset_settings("paper")
        departures = {n: v for n, v in settings.items() if v != standard.get(n) and n not in PLACES}
        is_standard = departures.keys() <= {"seed"} and not (settings["model"] or settings["train"])
        self.environment = environment = report_environment()
        environment.globals |= {
            "MANY": MANY,
            "paper_tables": tables,
            "math": lambda source, display="inline": Markup(convert(source, display=display)),
            "hash_of": _results_hash,
            "moved_verdicts": _moved_verdicts,
            "detectors": DETECTORS,
            "FAMILIES": FAMILIES,
            "evenly": evenly,
            "relative_distances": relative_distances,
            "table_of": pd.DataFrame,
            "run": run,
            "dataset": run.dataset,
            "saved": cache(run.table),
            "settings": settings,
            "is_standard": is_standard,
            "seeds": OtherSeeds(run, standard=is_standard),
        }
        parts, numbers = environment.get_template("pieces.html.j2").module, count(1)
        self.html = environment.get_template("report.html.j2").render(
            of={name: Pieces(run, name, parts, numbers) for name in records},
            records=records,
            code={name: _code_that_ran(run, name) for name in records},
            warnings=dict.fromkeys(text for name in records for text in warnings_of(run, name)),
            mixed=sorted({name for name, value in used if value != dict(used)[name]}),
            departures=departures,
        )


def _moved_verdicts(variants: pd.DataFrame, claims: pd.DataFrame) -> pd.DataFrame:
    """Each claim's verdict in the first row of `variants`, and how many of the others judge it otherwise."""
    statements, rows = claims.groupby("claim").statement.first(), []
    for column, (first, *others) in variants.filter(like="claim_").items():
        if first != "untested":
            number = int(column.removeprefix("claim_"))
            moved = sum(each not in (first, "untested") for each in others)
            rows.append((number, statements[number], first, moved))
    return pd.DataFrame(rows, columns=["claim", "statement", "verdict", "moved"])


def _shown(settings: dict[str, Any]) -> dict[str, Any]:
    """Without what a user's own data or model made irrelevant, or the folders of whoever made the report."""
    unused = ("data",) * bool(settings["train"]) + _OF_TRAINING * bool(settings["model"])
    settings = settings | {name: without_folders(settings[name]) for name in ADDITIONS if settings.get(name)}
    return {n: Path(v).name if n in PLACES and v else v for n, v in settings.items() if n not in unused}


def _results_hash(record: Record) -> str:
    others = ("figures/", "notes/", "model.")
    return hash_of(*sorted(item for item in record["files"].items() if not item[0].startswith(others)))


def _code_that_ran(run: Run, stage: str) -> Markup | None:
    """None after a run by hand, whose cells may have been edited."""
    executed = run.folder / "notebooks" / f"{stage}.ipynb"
    if not (run.manifest.records[stage]["batch"] and executed.exists()):
        return None
    source = "\n\n".join(executed_code(executed))
    return Markup(pygments.highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))


def _strips(image: Image.Image) -> list[Image.Image]:
    """A tall figure is cut where it has least ink, so that it prints over pages and is not shrunk to fit one."""
    if image.height <= (most := int(_PAGE_SHAPE * image.width)):
        return [image]
    cut = most - int(np.asarray(image)[most : most // 2 : -1].sum(axis=(1, 2)).argmax())
    return [image.crop((0, 0, image.width, cut)), *_strips(image.crop((0, cut, *image.size)))]


class Pieces:
    """One stage's part of a page. `parts` has the macros that set each kind of piece.

    A stage in format version 1 stored its own words, and not every number behind them. It is told in those
    words, and the bodies are never run.
    """

    def __init__(self, run: Run, stage: str, parts: Any, numbers: Iterator[int]) -> None:
        self.run, self.parts, self.numbers = run, parts, numbers
        self.files = run.manifest.records[stage]["files"]
        self.stored = run.facts(f"notes/{stage}") if run.manifest.is_from_version_1(stage) else None

    def words(self, key: str, caller: Body) -> Markup:
        """A finding, to go inside a paragraph. One with an empty body is left out."""
        return Markup.escape(self.stored["findings"].get(key, "")) if self.stored else tidy(caller())

    def finding(self, key: str, caller: Body) -> Markup:
        text = self.words(key, caller)
        return Markup("<p>{}</p>").format(text) if text else text

    def figure(self, key: str, alt: str, caller: Body, table: str | list[str] | None = None) -> str:
        """Left out if the stage had nothing to draw. `table` has the keys of the tables with its numbers."""
        if f"figures/{key}.png" not in self.files:
            return ""
        stored = self.stored["figures"][key] if self.stored else None
        note = stored or {"caption": tidy(caller()), "alt": alt, "table": table}
        with Image.open(self.run.file(f"figures/{key}.png")) as image:
            narrow = image.width / image.info["dpi"][0] <= _NARROW_INCHES
            strips = _strips(image.convert("RGB"))
        # Lossless WebP takes a third of the size of the PNG.
        sources = [(inline(x.save, "webp", lossless=True, quality=25, method=1), x.size) for x in strips]
        return self.parts.figure(key, next(self.numbers), note, sources, narrow)

    def table(self, key: str, caller: Body) -> str:
        """The body is `cells(...)`, then the caption. A table without rows is left out."""
        self._cells: dict[str, Any] = {"rows": []}
        note = self.stored["tables"].get(key) if self.stored else {"caption": tidy(caller())} | self._cells
        return self.parts.table(key, note) if note and note["rows"] else ""

    def cells(self, table: pd.DataFrame, formats: Any = ".3g", csv: str | None = None) -> str:
        """Give the table that is being worded its cells. `csv` names the saved table that they come from."""
        self._cells = cells_of(table, formats, csv)
        return ""
