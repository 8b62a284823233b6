"""An audit's figures by their keys, as audit.json holds them, and the gates: conditions on those figures."""

import difflib
import math
import operator
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from neuroprofile.changes.catalogue import NATURAL
from neuroprofile.stats.estimates import Estimate
from neuroprofile.stats.robustness import FEWEST_IN_A_CLASS

FORMAT_VERSION = 1
_OF_A_FAMILY = "changes.{}.accuracy changes.{}.drop changes.{}.failure_rate against.changes.{}.accuracy"
_FIGURES = (
    *("accuracy", "worst_class", "classes.NAME.accuracy"),
    *(key.format(name) for name in NATURAL for key in _OF_A_FAMILY.split()),
    *(f"errors.{kind}{score}auroc" for kind in ("", "changed_") for score in ("", "confidence_")),
    *("novelty.auroc", "novelty.confidence_auroc", "novelty.flagged"),
    *("against.accuracy", "against.newly_wrong", "against.worst_class"),
)
KEYS = ("format_version", *(f"{key}{end}" for key in _FIGURES for end in ("", "_low", "_high")))
_TOO_FEW = f"It takes {FEWEST_IN_A_CLASS} test images of a class."
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_DIGITS = 12  # so that 88 of 100 less 90 of 100 is -0.02, and not a hair under


class Figures(dict[str, Estimate]):
    """Each figure with its interval, by its key in audit.json."""

    def add(self, table: pd.DataFrame, key: str, column: str) -> None:
        """A figure for each row, from `column` and its interval. Braces in `key` name other columns."""
        for row in table.to_dict("records"):
            self[key.format(**row)] = Estimate(row[column], row[f"{column}_low"], row[f"{column}_high"])

    def add_aurocs(self, aurocs: pd.DataFrame, otherwise: str) -> None:
        """From `acceptance.aurocs`. Those that it lacks are left out, for this reason."""
        self.update({key: Estimate(left_out=otherwise) for key in _FIGURES if key.startswith("errors.")})
        kind = aurocs.images.map({"unchanged": "", "changed": "changed_"})
        score = aurocs.score.map({"risk": "", "confidence": "confidence_"})
        self.add(aurocs.assign(kind=kind, score=score), "errors.{kind}{score}auroc", "auroc")

    def add_classes(self, by_class: pd.DataFrame, names: list[str]) -> None:
        """From `robustness.by_class`, with the column class_name."""
        self.update({f"classes.{name}.accuracy": Estimate(left_out=_TOO_FEW) for name in names})
        self.add(by_class, "classes.{class_name}.accuracy", "accuracy")
        self.add_worst(by_class, "worst_class", "accuracy")

    def add_worst(self, by_class: pd.DataFrame, key: str, column: str) -> None:
        self[key] = Estimate(left_out=_TOO_FEW)
        self.add(by_class.sort_values(column, kind="stable").head(1), key, column)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([(key, *each) for key, each in self.items()], columns=["key", *Estimate._fields])

    def document(self) -> dict[str, Any]:
        """Nested by the parts of each key. A figure that is left out is null, with its reason under "left_out"."""
        document: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for key, figure in self.items():
            *parents, name = parts_of(key)
            node = document
            for parent in parents:
                node = node.setdefault(parent, {})
            node |= {end: None if math.isnan(x) else float(x) for end, x in figure.columns(name).items()}
        return document | {"left_out": {key: each.left_out for key, each in self.items() if each.left_out}}


def parts_of(key: str) -> list[str]:
    """The path of a key in audit.json. A class's name may hold dots."""
    of_a_class = re.fullmatch(r"(?s)(classes)\.(.+)\.(\w+)", key)
    return [*of_a_class.groups()] if of_a_class else key.split(".")


def why_not_asked_for(key: str, given: Collection[str]) -> str | None:
    """If a figure is ruled out from the start. `given` names the audit's inputs and families."""
    parts = parts_of(key)
    if (needed := {"novelty": "unfamiliar", "against": "against"}.get(parts[0])) and needed not in given:
        return f"It needs --{needed}."
    if "changes" in parts[:-2] and parts[-2] not in given:
        return f"It needs {parts[-2]} among --changes."
    return None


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
        if re.sub(r"(?s)^classes\..+\.", "classes.NAME.", key := key.strip()) not in KEYS:
            close = difflib.get_close_matches(key, KEYS, n=1)
            hint = f"Did you mean {close[0]}?" if close else "docs/audit.md lists the keys."
            raise ValueError(f"An audit has no figure named {key!r}. {hint}")
        return cls(key, sign, bound)

    def __str__(self) -> str:
        return f"{self.key}{self.sign}{self.bound:.{_DIGITS}g}"

    def judged(self, document: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        """As audit.json lists it. A figure that could not be computed fails."""
        value: Any = document
        for part in parts_of(self.key):
            value = (value or {}).get(part)
        if value is None:
            figure = re.sub("_(low|high)$", "", self.key)
            reason = why_not_asked_for(figure, given) or document["left_out"].get(figure, "")
            passed, said = False, f"{self.key} could not be computed. {reason}".strip()
        else:
            passed = _COMPARISONS[self.sign](round(value, _DIGITS), self.bound)
            said = f"{self.key} is {value:.4g}."
        return {"require": str(self), "value": value, "passed": passed, "message": said}
