"""`--require`: conditions on an audit's figures."""

import difflib
import math
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from neuroprofile.run.audit.figures import KEYS, figure_at, why_not_asked_for

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_DIGITS = 12  # so that 88 of 100 less 90 of 100 is -0.02, and not a hair under


class Gate(NamedTuple):
    key: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Gate":
        key, sign, rest = (*re.split(r"([<>]=?)", text, maxsplit=1), "", "")[:3]
        bound = math.nan
        with suppress(ValueError):
            bound = float(rest)
        if not math.isfinite(bound):
            raise ValueError(
                f"A gate is a key, one of >= <= > < and a number, such as 'accuracy>=0.9', not {text!r}. Quote it, "
                "or the shell takes > for a redirection."
            )
        if (key := key.strip()) not in KEYS:
            close = difflib.get_close_matches(key, KEYS, n=1)
            hint = f"Did you mean {close[0]}?" if close else "docs/audit.md lists the keys."
            raise ValueError(f"An audit has no figure named {key!r}. {hint}")
        return cls(key, sign, bound)

    def __str__(self) -> str:
        return f"{self.key}{self.sign}{self.bound:.{_DIGITS}g}"

    def judged(self, document: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
        """As audit.json lists it. A figure that could not be computed fails."""
        if (value := figure_at(document, self.key)) is None:
            figure = re.sub("_(low|high)$", "", self.key)
            reason = why_not_asked_for(figure, settings) or document["left_out"].get(figure, "")
            passed, said = False, f"{self.key} could not be computed. {reason}".strip()
        else:
            passed = _COMPARISONS[self.sign](round(value, _DIGITS), self.bound)
            said = f"{self.key} is {value:.4g}."
        return {"require": str(self), "value": value, "passed": passed, "message": said}
