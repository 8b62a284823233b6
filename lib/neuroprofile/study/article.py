"""The study's report.html, a single page that needs no other file.

The Jinja templates in templates/ hold all of its wording. This module gives them the tables, figures and settings
that the finished stages saved, and the functions that they call.
"""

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
from scipy import ndimage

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
from neuroprofile.study.agreement import OtherSeeds, noise_effect
from neuroprofile.study.beyond_images import verdicts as beyond_verdicts
from neuroprofile.study.claims import CLAIMS, MANY, UNTESTED
from neuroprofile.study.folder import Run
from neuroprofile.study.names import DETECTORS
from neuroprofile.study.settings import PLACES, preset_settings
from neuroprofile.study.stages import STAGES, concerns
from neuroprofile.study.templating import report_environment

# These settings have no effect when the user brings a model.
_TRAINING_SETTINGS = (
    "network",
    "width",
    "activation",
    "batch_norm",
    "epochs",
    "batch_size",
    "learning_rate",
    "network_cache",
)
_NARROW_FIGURE_INCHES = 5  # a phone shows a figure of this width without scrolling
_PAGE_ASPECT_RATIO = 1.3  # height over width of the space that an A4 page leaves for a figure
_WIDE_GAP = 0.8  # of the widest gap in a figure; the gaps between its rows differ slightly with their text

# Renders the body of a template's `{% call %}` block. Jinja passes it as the argument `caller`.
Body = Callable[[], str]


def write_report(run: Run) -> Path:
    """Write report.html into the run's folder, and return its path."""
    path = run.folder / "report.html"
    write_text(path, Article(run).html)
    return path


class Article:
    """The report of a run. It leaves out any stage that is unfinished, or out of date with the stages before it.

    Attributes:
        html: The page.
        environment: The Jinja environment with this run's results, which can render other templates too.
    """

    def __init__(self, run: Run) -> None:
        manifest = run.manifest
        records = {}
        for stage in STAGES:
            if manifest.stands(stage) and concerns(stage, manifest.settings):
                records[stage] = manifest.records[stage]

        used, mixed = _settings_used(records)
        settings = _settings_to_show(used)
        standard = preset_settings("paper")
        departures = {
            name: value
            for name, value in settings.items()
            if name not in PLACES and value != standard.get(name)
        }
        is_standard = departures.keys() <= {"seed"} and not settings["model"] and not settings["train"]

        self.environment = report_environment()
        self.environment.globals |= {
            "run": run,
            "dataset": run.dataset,
            "saved": cache(run.table),
            "settings": settings,
            "is_standard": is_standard,
            "seeds": OtherSeeds(run, is_standard=is_standard),
            "CLAIMS": CLAIMS,
            "MANY": MANY,
            "FAMILIES": FAMILIES,
            "detectors": DETECTORS,
            "paper_tables": tables,
            "beyond": beyond_verdicts,
            "evenly": evenly,
            "hash_of": _results_hash,
            "math": _mathml,
            "moved_verdicts": _moved_verdicts,
            "noise_effect": noise_effect,
            "relative_distances": relative_distances,
            "table_of": pd.DataFrame,
        }
        macros = self.environment.get_template("pieces.html.j2").module
        figure_numbers = count(1)
        self.html = self.environment.get_template("report.html.j2").render(
            of={stage: StageContent(run, stage, macros, figure_numbers) for stage in records},
            records=records,
            code={stage: _highlighted_code(run, stage) for stage in records},
            warnings=dict.fromkeys(text for stage in records for text in records[stage]["warnings"]),
            mixed=mixed,
            departures=departures,
        )


class StageContent:
    """Sets one stage's findings, figures and tables on the page.

    A template calls a method in a `{% call %}` block, whose body is the text of the finding or of the caption:

        {% call of["05_stats"].figure("deltas", "Text for a screen reader") %}The caption.{% endcall %}

    A stage whose record has "wording" stored its finished text, but not every number behind it. Such a stage is shown
    in that text, and the bodies are never rendered.

    Args:
        run: The run.
        stage: The name of a finished stage.
        macros: The macros of pieces.html.j2, which hold the HTML of a figure and of a table.
        figure_numbers: A counter that all the stages share.
    """

    def __init__(self, run: Run, stage: str, macros: Any, figure_numbers: Iterator[int]) -> None:
        self._run = run
        self._macros = macros
        self._figure_numbers = figure_numbers
        record = run.manifest.records[stage]
        self.files = record["files"]
        self.stored = run.facts(record["wording"]) if "wording" in record else None

    def words(self, key: str, caller: Body) -> Markup:
        """A finding, to go inside a paragraph."""
        if self.stored:
            return Markup.escape(self.stored["findings"].get(key, ""))
        return tidy(caller())

    def finding(self, key: str, caller: Body) -> Markup:
        """A finding as a paragraph of its own, or nothing if its text is empty."""
        text = self.words(key, caller)
        return Markup("<p>{}</p>").format(text) if text else text

    def figure(self, key: str, alt: str, caller: Body, table: str | list[str] | None = None) -> str:
        """The figure saved as `key`, or nothing if the stage drew none. `table` names the tables with its numbers."""
        file = f"figures/{key}.png"
        if file not in self.files:
            return ""
        if self.stored:
            description = self.stored["figures"][key]
        else:
            description = {"caption": tidy(caller()), "alt": alt, "table": table}

        with Image.open(self._run.file(file)) as image:
            width_in_inches = image.width / image.info["dpi"][0]
            strips = _page_sized_strips(image.convert("RGB"))
        sources = []
        for strip in strips:
            # Lossless WebP takes a third of the size of the PNG.
            url = inline(strip.save, "webp", lossless=True, quality=25, method=1)
            sources.append((url, strip.size))
        is_narrow = width_in_inches <= _NARROW_FIGURE_INCHES
        return self._macros.figure(key, next(self._figure_numbers), description, sources, is_narrow)

    def table(self, key: str, caller: Body) -> str:
        """A table, or nothing if it has no rows. The body calls `cells`, and its text is the caption."""
        if self.stored:
            content = self.stored["tables"].get(key)
        else:
            self._cells: dict[str, Any] = {"rows": []}
            caption = tidy(caller())  # the body's call of `cells` replaces `self._cells`
            content = {"caption": caption, **self._cells}
        if not content or not content["rows"]:
            return ""
        return self._macros.table(key, content)

    def cells(self, table: pd.DataFrame, formats: Any = ".3g", csv: str | None = None) -> str:
        """Within the body of `table`, give that table its cells. `csv` names the saved table that they come from."""
        self._cells = cells_of(table, formats, csv)
        return ""


def _settings_used(records: dict[str, Record]) -> tuple[dict[str, Any], list[str]]:
    """The settings of all the stages together, and the names of those on which two stages differ.

    Stages can differ if notebooks were run by hand. The later stage's value is the one returned.
    """
    settings: dict[str, Any] = {}
    mixed = set()
    for record in records.values():
        for name, value in record["settings"].items():
            if name in settings and settings[name] != value:
                mixed.add(name)
            settings[name] = value
    return settings, sorted(mixed)


def _settings_to_show(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that had an effect. Paths are cut to their last part, since a report may be shared."""
    unused: list[str] = []
    if settings["train"]:
        unused.append("data")
    if settings["model"]:
        unused.extend(_TRAINING_SETTINGS)
    shown = {}
    for name, value in settings.items():
        if name in unused:
            continue
        if value and name in ADDITIONS:
            shown[name] = without_folders(value)
        elif value and name in PLACES:
            shown[name] = Path(value).name
        else:
            shown[name] = value
    return shown


def _moved_verdicts(variants: pd.DataFrame, claims: pd.DataFrame) -> pd.DataFrame:
    """For each claim, how many variants of the method change its verdict.

    Args:
        variants: A row for each variant, with its verdicts in the columns "claim_1" and so on. The first row is the
            run's own method.
        claims: The table of `judge_claims`.

    Returns:
        A row for each "claim" that the run could test, with its "statement", its "verdict" and the count, "moved".
    """
    statements = claims.groupby("claim").statement.first()
    rows = []
    for column, verdicts in variants.filter(like="claim_").items():
        own_verdict = verdicts.iloc[0]
        if own_verdict == UNTESTED:
            continue
        number = int(column.removeprefix("claim_"))
        n_moved = sum(verdict not in (own_verdict, UNTESTED) for verdict in verdicts)
        rows.append((number, statements[number], own_verdict, n_moved))
    return pd.DataFrame(rows, columns=["claim", "statement", "verdict", "moved"])


def _results_hash(record: Record) -> str:
    """A hash of a stage's numerical results. It leaves out files whose bytes can differ between equal runs."""
    left_out = ("figures/", "notes/", "model.")
    files = [(name, digest) for name, digest in record["files"].items() if not name.startswith(left_out)]
    return hash_of(*sorted(files))


def _mathml(latex: str, display: str = "inline") -> Markup:
    """A formula that a browser shows without any script. `display` is "inline" or "block"."""
    return Markup(convert(latex, display=display))


def _highlighted_code(run: Run, stage: str) -> Markup | None:
    """The code that a stage ran, as HTML. It is None after a run by hand, since the cells may have been edited."""
    notebook = run.folder / "notebooks" / f"{stage}.ipynb"
    if not run.manifest.records[stage]["batch"] or not notebook.exists():
        return None
    source = "\n\n".join(executed_code(notebook))
    return Markup(pygments.highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))


def _page_sized_strips(image: Image.Image) -> list[Image.Image]:
    """Cut a tall figure into strips, so that it prints over several pages and is not shrunk to fit one.

    Each cut is in the middle of a gap in the lower half of the page. It takes the last of the widest gaps, since a
    narrow gap lies between a panel and its title, or between an image and its caption.
    """
    page_height = int(_PAGE_ASPECT_RATIO * image.width)
    if image.height <= page_height:
        return [image]
    half_page = page_height // 2
    brightness = np.asarray(image)[half_page:page_height].sum(axis=(1, 2))
    gap_numbers, _ = ndimage.label(brightness == brightness.max())
    gaps = [rows for (rows,) in ndimage.find_objects(gap_numbers)]
    widest = max(gap.stop - gap.start for gap in gaps)
    last = [gap for gap in gaps if gap.stop - gap.start >= _WIDE_GAP * widest][-1]
    cut = half_page + (last.start + last.stop) // 2
    top = image.crop((0, 0, image.width, cut))
    rest = image.crop((0, cut, image.width, image.height))
    return [top, *_page_sized_strips(rest)]
