"""An audit's report.html: one offline page. The templates word it from the audit's stored tables."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import PackageLoader, PrefixLoader
from matplotlib.figure import Figure

from neuroprofile.audit import charts
from neuroprofile.audit.conclusions import Conclusions
from neuroprofile.audit.findings import CLASS_COLUMNS
from neuroprofile.audit.folder import RECORD, AuditFolder
from neuroprofile.audit.measures.monitoring import why_no_flags
from neuroprofile.changes.kinds import kind_named
from neuroprofile.data.dataset import IMAGES
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.display import inline, printable, short, threshold_text
from neuroprofile.plots.templating import cells_of, new_environment, tidy
from neuroprofile.serving.scoring import MAX_ERROR, cannot_flag, pooled_classes
from neuroprofile.serving.watch.thresholds import MIN_LABELS_TO_OPEN
from neuroprofile.stats import acceptance, robustness
from neuroprofile.storage.files import write_text

MAX_ROWS = 40  # of a table on the page; its file has them all
# A name in a sentence is cut to these, since some of ImageNet's class names run to a dozen words.
MAX_NAME_LETTERS = 32
MAX_NAME_WORDS = 3
MAX_EXCERPT_LETTERS = 200  # of a text in a table; the stored table has more
NO_TRANSFORMATION = "(no transformation)"  # the brackets keep it apart from any name of a family


def write_page(audit: AuditFolder) -> Path:
    path = audit.folder / "report.html"
    write_text(path, page_html(audit))
    return path


def page_html(audit: AuditFolder) -> str:
    """Render the page. The templates get the audit's conclusions, and functions that lay out its tables."""
    conclusions = Conclusions(audit)
    class_names = audit.dataset.class_names
    kind = conclusions.kind
    shows_pictures = kind.name == IMAGES
    environment = new_environment(PrefixLoader({"audit": PackageLoader("neuroprofile.audit")}))
    # As globals, which imported macros see too.
    environment.globals |= {
        "kind": kind,
        "noun": kind.noun,
        "nouns": conclusions.nouns,
        "shows_pictures": shows_pictures,
    }
    environment.filters |= {
        "brief": lambda text: short(printable(text), MAX_NAME_LETTERS),
        "class_name": lambda label: _short_class_name(class_names[int(label)]),
        # A gallery shows a text itself, so there it needs only its row.
        "file_name": _file_name if shows_pictures else _row_number,
        "limit": threshold_text,
        "points": _points,
        "tidy": tidy,
        "with_set_names": partial(_with_set_names, names=conclusions.set_names),
    }

    monitor = audit.monitor() if audit.manifest.has("monitor.npz") else None
    caveats = [
        pooled_classes(monitor, class_names, kind.noun),
        cannot_flag(monitor, FALSE_ALARM_RATE, class_names, kind.noun),
    ]
    return environment.get_template("audit/page.html.j2").render(
        conclusions=conclusions,
        dataset=audit.dataset,
        figures=conclusions.figures,
        design=audit.facts("data/design"),
        record=audit.manifest.records[RECORD],
        needs_trust=audit.needs_trust,
        needs_model=kind.has_model and audit.model_place() is None,
        saved=conclusions.table,
        cells=partial(_cells, class_names=class_names),
        panels=_panels,
        chart=_chart,
        gallery=partial(_gallery, audit),
        plots=charts,
        acceptance=acceptance,
        default_target=MAX_ERROR,
        false_positive_rate=FALSE_ALARM_RATE,
        fewest_in_a_class=robustness.FEWEST_IN_A_CLASS,
        labels_to_reopen=MIN_LABELS_TO_OPEN,
        no_monitor=why_no_flags(monitor),
        monitor_caveats=[caveat for caveat in caveats if caveat],
    )


def _with_set_names(table: pd.DataFrame, names: Mapping[str, str]) -> pd.DataFrame:
    """With the reader's words for clean and for transformed inputs, in the columns "images" and "change"."""
    return table.replace({"images": dict(names), "change": {robustness.UNCHANGED: NO_TRANSFORMATION}})


def _short_class_name(name: str) -> str:
    words = printable(name).split()
    ellipsis = "…" if len(words) > MAX_NAME_WORDS else ""
    return short(" ".join(words[:MAX_NAME_WORDS]) + ellipsis, MAX_NAME_LETTERS)


def _points(share: float, sign: str = "") -> str:
    """A difference of shares in percentage points. With `sign="+"`, a positive one shows its sign too."""
    return f"{100 * share:{sign}z.1f}".replace("-", "\N{MINUS SIGN}")


def _file_name(row: Mapping[str, Any]) -> str:
    """An input's file or the start of its text, or else its row in the set."""
    return (
        short(printable(row["file"]), MAX_EXCERPT_LETTERS)
        if isinstance(row["file"], str)
        else _row_number(row)
    )


def _row_number(row: Mapping[str, Any]) -> str:
    return f"row {row['source']}"


def _cells(
    table: pd.DataFrame,
    headings: dict[str, str],
    formats: dict[str, str] | str,
    csv: str,
    *,
    class_names: list[str],
    intervals: Collection[str] = (),
) -> dict[str, Any]:
    """A table's first rows as text, for the templates' `table` macro. Classes are shown by name.

    Args:
        table: all rows.
        headings: the heading of each column to show. The column "image" is made from file and source.
        formats: the format of each column of floats, or one for all. "points" is for percentage points.
        csv: the name of the stored table, which the page links to.
        class_names: by index.
        intervals: the columns to show with their confidence interval, from NAME_low and NAME_high.
    """
    shown = table.head(MAX_ROWS).copy()
    if "image" in headings:
        shown["image"] = [_file_name(row) for row in shown.to_dict("records")]
    names = {label: printable(name) for label, name in enumerate(class_names)}
    for column in shown.columns.intersection(CLASS_COLUMNS):
        shown[column] = shown[column].map(names)
    if isinstance(formats, str):
        formats = dict.fromkeys(headings, formats)
    rows = shown.to_dict("records")
    for column, spec in formats.items():
        if pd.api.types.is_float_dtype(shown[column]):
            shown[column] = [_number(row, column, spec, with_interval=column in intervals) for row in rows]
    cells = cells_of(shown[list(headings)].rename(columns=headings), {}, csv)
    return cells | {"more": len(table) - len(shown)}


def _number(row: Mapping[str, Any], column: str, spec: str, *, with_interval: bool) -> str:
    """One cell, such as "91.7% (91.2% to 92.3%)". A missing number is a dash."""

    def text(value: float) -> str:
        return f"{100 * value:z.1f}" if spec == "points" else format(value, spec)

    if pd.isna(row[column]):
        return "-"
    if not with_interval:
        return text(row[column])
    return f"{text(row[column])} ({text(row[f'{column}_low'])} to {text(row[f'{column}_high'])})"


def _panels(plot: Callable[..., Figure | None], table: pd.DataFrame, by: str, *more: Any) -> dict[str, str]:
    """A chart of its own for each value of the column `by`, so that the charts can wrap on a narrow screen."""
    addresses = {name: _chart(plot(rows, *more)) for name, rows in table.groupby(by, sort=False)}
    return {name: address for name, address in addresses.items() if address}


def _chart(figure: Figure | None) -> str:
    """A data address for an <img>, or "" for no figure."""
    return inline(figure.savefig, "svg", metadata={"Date": None, "Creator": None}) if figure else ""


def _gallery(audit: AuditFolder, name: str) -> list[dict[str, Any]]:
    """The rows of a gallery's table, each with what is "shown" of it. Empty if the audit has no such gallery."""
    if not audit.manifest.has(f"figures/{name}.npy"):
        return []
    cases = audit.measured(name).to_dict("records")
    kind = kind_named(audit.dataset.kind)
    befores, afters = audit.array(f"figures/{name}")
    for case, before, after in zip(cases, befores, afters, strict=True):
        is_transformed = pd.notna(case["how"])
        case["shown"] = kind.shown(before if is_transformed else None, after, audit.dataset.shape)
        if kind.name != IMAGES:
            # A line break stays, but a page cannot hold the other control characters.
            case["shown"] = [
                (edit, "\n".join(map(printable, text.split("\n")))) for edit, text in case["shown"]
            ]
    return cases
