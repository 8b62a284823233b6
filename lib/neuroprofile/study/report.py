"""report.html: one offline article, from what the finished stages noted."""

import base64
import io
from itertools import count
from pathlib import Path
from typing import Any

import pygments
from jinja2 import Environment, PackageLoader, StrictUndefined
from latex2mathml.converter import convert
from markupsafe import Markup
from PIL import Image
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from neuroprofile.files import write_text
from neuroprofile.study.manifest import PLACES
from neuroprofile.study.run import Run
from neuroprofile.study.settings import NETWORK, preset_settings
from neuroprofile.study.shown import listed
from neuroprofile.study.stages import STAGES, concerns


def write_report(run: Run) -> Path:
    path = run.folder / "report.html"
    write_text(path, _Article(run).render())
    return path


class _Article:
    """What the templates can ask for. Only stages whose results still stand take part."""

    def __init__(self, run: Run) -> None:
        self.run = run
        manifest = run.manifest
        self.records = {
            n: manifest.records[n] for n in STAGES if manifest.stands(n) and concerns(n, manifest.settings)
        }
        self.notes: dict[str, dict[str, Any]] = {"findings": {}, "figures": {}, "tables": {}, "warnings": {}}
        for name in self.records:
            for kind, entries in run.notes(name).items():
                self.notes[kind] |= entries
        self._figure_numbers = count(1)

    def render(self) -> str:
        environment = Environment(
            loader=PackageLoader("neuroprofile.study"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        used = {name: value for record in self.records.values() for name, value in record["settings"].items()}
        mixed = {
            n
            for record in self.records.values()
            for n, value in record["settings"].items()
            if value != used[n]
        }
        if mixed:
            self.notes["warnings"]["mixed"] = (
                f"The stages of this report were run with different values of {listed(sorted(mixed))}; manifest.json "
                "has each one's. Run all stages to bring them in line."
            )
        # A shared report should not reveal the folders of whoever made it.
        settings = {
            name: Path(value).name if name in PLACES and value else value for name, value in used.items()
        }
        for unused in _unused(settings):
            del settings[unused]
        standard = preset_settings("paper")
        environment.globals |= {
            **self.notes,
            "dataset": self.run.dataset,
            "tracing": self.run.tracing,
            "records": self.records,
            "settings": settings,
            "departures": {n: v for n, v in settings.items() if v != standard.get(n) and n not in PLACES},
            "quick": any(record["preset"] == "quick" for record in self.records.values()),
            "picture": self._picture,
            "math": lambda source, display="inline": Markup(convert(source, display=display)),
            "code_of": _highlighted_code,
        }
        return environment.get_template("report.html.j2").render()

    def _picture(self, key: str) -> dict[str, Any]:
        """A figure as a data address, in lossless WebP: a third of the size of its PNG."""
        with Image.open(self.run.folder / "figures" / f"{key}.png") as image:
            buffer = io.BytesIO()
            image.convert("RGB").save(buffer, "WEBP", lossless=True, quality=25, method=1)
        source = "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
        return {
            "source": source,
            "width": image.width,
            "height": image.height,
            "number": next(self._figure_numbers),
        }


def _unused(settings: dict[str, Any]) -> list[str]:
    """Settings that a user's own data or model made irrelevant."""
    training = [name for name in NETWORK if name not in ("model", "input_scale")]
    return ["data"] * bool(settings["train"]) + training * bool(settings["model"])


def _highlighted_code(stage: str) -> Markup:
    source = "\n\n".join(STAGES[stage].code_cells())
    return Markup(pygments.highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))
