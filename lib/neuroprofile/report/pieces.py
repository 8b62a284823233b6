"""The findings, figures and tables that a template places, each worded in the body of its `call` block."""

import base64
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from markupsafe import Markup
from PIL import Image

from neuroprofile.run.folder import Run
from neuroprofile.wording import as_text

Body = Callable[[], str]
_NARROW_INCHES = 5  # a phone shows so wide a figure whole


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
        note = (
            self.stored["figures"][key]
            if self.stored
            else {"caption": tidy(caller()), "alt": alt, "table": table}
        )
        # Lossless WebP takes a third of the size of the PNG.
        with Image.open(self.run.file(f"figures/{key}.png")) as image:
            image.convert("RGB").save(buffer := io.BytesIO(), "WEBP", lossless=True, quality=25, method=1)
        source = "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
        narrow = image.width / image.info["dpi"][0] <= _NARROW_INCHES
        return self.parts.figure(key, next(self.numbers), note, source, image.size, narrow)

    def table(self, key: str, caller: Body) -> str:
        """The body is `cells(...)`, then the caption. A table without rows is left out."""
        note = self.stored["tables"].get(key) if self.stored else self._worded(caller)
        return self.parts.table(key, note) if note and note["rows"] else ""

    def cells(
        self, table: pd.DataFrame, formats: dict[str, str] | str = ".3g", csv: str | None = None
    ) -> str:
        """Give the table that is being worded its cells. `csv` names the saved table that they come from."""
        self._cells = cells_of(table, formats, csv)
        return ""

    def _worded(self, caller: Body) -> dict[str, Any]:
        self._cells = {"rows": []}
        return {"caption": tidy(caller())} | self._cells


def cells_of(table: pd.DataFrame, formats: dict[str, str] | str, csv: str | None) -> dict[str, Any]:
    cells = as_text(table, formats)
    kinds = [_kind(column) if len(column) else "word" for _, column in cells.items()]
    return {"columns": list(cells), "kinds": kinds, "rows": cells.to_numpy().tolist(), "csv": csv}


def tidy(body: str) -> Markup:
    """On one line, and without the space that a template's line break leaves before punctuation."""
    return Markup(" ".join(re.sub(r"\n\s*(?=[.,;:)](?!\w))", "", body).split()))


def _kind(column: pd.Series) -> str:
    """How to set a column of text: as a "number", a "word" or wrapping "prose"."""
    if all(re.fullmatch(r"([-+≤≥\d.,e%° ()]|to)*", cell) for cell in column):
        return "number"
    return "prose" if max(map(len, column)) > 26 else "word"
