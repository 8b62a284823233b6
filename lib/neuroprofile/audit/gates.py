"""An audit's figures by their keys, as audit.json holds them, and the gates: conditions on those figures."""

import difflib
import math
import operator
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import pandas as pd

from neuroprofile.stats.estimates import Estimate
from neuroprofile.stats.robustness import FEWEST_IN_A_CLASS
from neuroprofile.stats.slices import MEASURES

FORMAT_VERSION = 1
_FIGURES = (
    *("accuracy", "worst_class", "classes.NAME.accuracy"),
    *(f"changes.NAME.{measure}" for measure in ("accuracy", "drop", "failure_rate")),
    *("worst_slice", "against.worst_slice", "against.slices.NAME.accuracy"),
    *(f"slices.NAME.{measure}" for measure in MEASURES),
    *(f"errors.{kind}{score}auroc" for kind in ("", "changed_") for score in ("", "confidence_")),
    *("novelty.auroc", "novelty.monitor_auroc", "novelty.confidence_auroc", "novelty.flagged"),
    *("against.accuracy", "against.newly_wrong", "against.worst_class", "against.changes.NAME.accuracy"),
)
KEYS = ("format_version", *(f"{key}{end}" for key in _FIGURES for end in ("", "_low", "_high")))
_TOO_FEW = f"It takes {FEWEST_IN_A_CLASS} test images of a class or slice."
_NONE_IN_A_SLICE = "There is no threshold, or the slice has no such images."
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_NAMED = re.compile(r"(?s)^(|against\.)(classes|changes|slices)\.(.+)\.(\w+)")
_DIGITS = 12  # so that 88 of 100 less 90 of 100 is -0.02, and not a hair under


class Figures(dict[str, Estimate]):
    """Each figure with its interval, by its key in audit.json. `facts` are counts and names, by their paths."""

    def __init__(self) -> None:
        self.facts: dict[tuple[str, ...], Any] = {}
        self._paths: dict[str, tuple[str, ...]] = {}

    def put(self, path: tuple[str, ...], figure: Estimate) -> None:
        """For a key with a user's names, which may hold dots."""
        self._paths[".".join(path)], self[".".join(path)] = path, figure

    def add(self, table: pd.DataFrame, key: str, column: str, otherwise: str = "") -> None:
        """A figure for each row, from `column` and its interval. Braces in `key` name other columns.

        Without a `key`, each row has its own.
        """
        for row in table.to_dict("records"):
            figure = Estimate(row[column], row[f"{column}_low"], row[f"{column}_high"])
            path = tuple(part.format(**row) for part in (key or row["key"]).split("."))
            self.put(path, Estimate(left_out=otherwise) if math.isnan(figure.value) else figure)

    def add_aurocs(self, aurocs: pd.DataFrame, otherwise: str) -> None:
        """From `acceptance.aurocs`. Those that it lacks are left out, for this reason."""
        self.update({key: Estimate(left_out=otherwise) for key in _FIGURES if key.startswith("errors.")})
        kind = aurocs.images.map({"unchanged": "", "changed": "changed_"})
        score = aurocs.score.map({"risk": "", "confidence": "confidence_"})
        self.add(aurocs.assign(kind=kind, score=score), "errors.{kind}{score}auroc", "auroc")

    def add_classes(self, by_class: pd.DataFrame, names: list[str]) -> None:
        """From `robustness.by_class`, with the column class_name."""
        for name in names:
            self.put(("classes", name, "accuracy"), Estimate(left_out=_TOO_FEW))
        self.add(by_class, "classes.{class_name}.accuracy", "accuracy")
        self.add_worst(by_class, "worst_class", "accuracy")

    def add_slices(self, slices: pd.DataFrame) -> None:
        """From `slices.by_slice`."""
        for name in MEASURES:
            self.add(slices, f"slices.{{column}}.{{slice}}.{name}", name, _NONE_IN_A_SLICE)
        self.facts |= {("slices", row.column, row.slice, "n"): row.n for row in slices.itertuples()}
        self.add_worst(slices, "worst_slice", "accuracy")

    def add_worst(self, table: pd.DataFrame, key: str, column: str) -> None:
        """Among the classes or slices with enough images."""
        self[key] = Estimate(left_out=_TOO_FEW)
        self.add(table[table.n >= FEWEST_IN_A_CLASS].sort_values(column, kind="stable").head(1), key, column)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([(key, *each) for key, each in self.items()], columns=["key", *Estimate._fields])

    def document(self) -> dict[str, Any]:
        """Nested by the parts of each key. A figure that is left out is null, with its reason under "left_out"."""
        document: dict[str, Any] = {"format_version": FORMAT_VERSION}
        entries: dict[tuple[str, ...], Any] = {}
        for key, figure in self.items():
            *parents, name = self._paths.get(key) or key.split(".")
            for end, value in figure.columns(name).items():
                entries[*parents, end] = None if math.isnan(value) else float(value)
        for (*parents, name), value in (entries | self.facts).items():
            reduce(lambda node, parent: node.setdefault(parent, {}), parents, document)[name] = value
        return document | {"left_out": {key: each.left_out for key, each in self.items() if each.left_out}}


def flattened(document: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The content of audit.json, by whole keys."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def name_in(key: str) -> tuple[str, str]:
    """What a key is about (classes, changes or slices) and which one, or two empty texts."""
    found = _NAMED.fullmatch(key)
    return (found[2], found[3]) if found else ("", "")


def why_not_asked_for(key: str, given: Collection[str]) -> str | None:
    """If a figure is ruled out from the start. `given` names the audit's inputs and families."""
    kind, name = name_in(key)
    needed = {"novelty": "unfamiliar", "against": "against"}.get(key.split(".")[0])
    if needed and needed not in given:
        return f"It needs --{needed}."
    if kind == "changes" and name not in given:
        return f"It needs {name} among --changes."
    is_of_a_slice = key.removeprefix("against.").startswith(("slices", "worst_slice"))
    return "It needs --by." if is_of_a_slice and "by" not in given else None


class Gate(NamedTuple):
    key: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Gate":
        key, sign, rest = (*re.split(r"([<>]=?)(?=[^<>]*$)", text, maxsplit=1), "", "")[:3]
        bound = math.nan
        with suppress(ValueError):
            bound = round(float(rest.strip().removesuffix("%")) / (100 if "%" in rest else 1), _DIGITS)
        if not math.isfinite(bound):
            form = f"A gate is a key, one of >= <= > < and a number, such as 'accuracy>=0.9', not {text!r}."
            raise ValueError(form + " Quote it, or the shell takes > for a redirection." * (not sign))
        if re.sub(f"{_NAMED.pattern}$", r"\1\2.NAME.\4", key := key.strip()) not in KEYS:
            close = difflib.get_close_matches(key, KEYS, n=1)
            hint = f"Did you mean {close[0]}?" if close else "docs/audit.md lists the keys."
            raise ValueError(f"An audit has no figure named {key!r}. {hint}")
        return cls(key, sign, bound)

    def __str__(self) -> str:
        return f"{self.key}{self.sign}{self.bound:.{_DIGITS}g}"

    def judged(self, document: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        """As audit.json lists it. A figure that could not be computed fails."""
        if (value := flattened(document).get(self.key)) is None:
            figure = re.sub("_(low|high)$", "", self.key)
            reason = why_not_asked_for(figure, given) or document["left_out"].get(figure, "")
            passed, said = False, f"{self.key} could not be computed. {reason}".strip()
        else:
            passed = _COMPARISONS[self.sign](round(value, _DIGITS), self.bound)
            said = f"{self.key} is {value:.4g}."
        return {"require": str(self), "value": value, "passed": passed, "message": said}
