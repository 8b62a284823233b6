"""Gates: conditions on an audit's figures, such as "accuracy>=0.9", that decide its exit status.

Any figure that `figures.RANGES` lists can be gated.
"""

import difflib
import math
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from neuroprofile.audit.figures import DIFFERENCE_OF_SHARES, RANGES, TITLES, flattened
from neuroprofile.display import listed

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARISON_WORDS = {">=": "at least", "<=": "at most", ">": "more than", "<": "less than"}
_OPPOSITE_SIGNS = {">=": "<=", "<=": ">=", ">": "<", "<": ">"}
# The last comparison in the text counts, since a class name may contain < or >.
_GATE = re.compile(r"(?s)(?P<key>.*)(?P<sign>[<>]=?)(?P<bound>[^<>]*)")
_NAMED_KEY = re.compile(
    r"(?s)(?P<against>|against\.)(?P<kind>classes|changes|slices)\.(?P<name>.+)\.(?P<measure>\w+)"
)
_INTERVAL_END = re.compile("_(low|high)$")
_DIGITS = 12  # so that 88 of 100 less 90 of 100 is -0.02, and not a hair under
# The figures that speak of all classes or all slices, with the entry of audit.json's "untested" that concerns each.
_WORST_OF = {
    "worst_class": "classes",
    "worst_slice": "slices",
    "against.worst_class": "classes",
    "against.worst_slice": "slices",
}


class Gate(NamedTuple):
    """A condition on one figure: its key in audit.json, one of >= <= > <, and a bound."""

    key: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a gate such as "accuracy>=0.9" or "changes.noise.drop<=5%".

        Raises:
            ValueError: if the text is no gate, names no figure, or has a bound that no value could miss.
        """
        form = f"A gate is a key, one of >= <= > < and a number, such as 'accuracy>=0.9', not {text!r}."
        parts = _GATE.fullmatch(text)
        if not parts:
            raise ValueError(f"{form} Quote it, or the shell takes > for a redirection.")
        gate = cls(key=parts["key"].strip(), sign=parts["sign"], bound=_number(parts["bound"]))
        if not math.isfinite(gate.bound):
            raise ValueError(form)
        gate._require_can_fail(_range_of(gate.key))
        return gate

    def __str__(self) -> str:
        return f"{self.key}{self.sign}{self.bound:.{_DIGITS}g}"

    def holds_for(self, value: float) -> bool:
        return _COMPARISONS[self.sign](round(value, _DIGITS), self.bound)

    def judged(self, document: Mapping[str, Any], requested: Collection[str]) -> dict[str, Any]:
        """The gate's entry in audit.json, with the keys require, value, passed and message.

        Missing evidence never passes. A gate fails if its figure could not be computed, and a gate on the worst
        class or slice fails if a class or slice has no test input.

        Args:
            document: the content of audit.json.
            requested: as for `why_not_asked_for`.
        """
        value = flattened(document).get(self.key)
        figure = _INTERVAL_END.sub("", self.key)
        if value is None:
            reason = why_not_asked_for(figure, requested) or document["left_out"].get(figure, "")
            passed = False
            message = f"{self.key} could not be computed, so the gate fails. {reason}".strip()
        elif figure in _WORST_OF and document["untested"][_WORST_OF[figure]]:
            kind = _WORST_OF[figure]
            passed = False
            message = (
                f"The gate covers all {kind}, but these {kind} have no test input: "
                f"{listed(document['untested'][kind])}. Add some, or gate the other {kind} by name."
            )
        else:
            passed = self.holds_for(value)
            message = self._in_words(value)
        return {"require": str(self), "value": value, "passed": passed, "message": message}

    def why_it_cannot_pass(self, requested: Collection[str]) -> str | None:
        """Why the gate will fail whatever is measured, if it will. `requested` is as for `why_not_asked_for`."""
        lowest, highest = _range_of(self.key)
        if not lowest <= self.bound <= highest:
            return f"{self.key} is always between {lowest} and {highest}. For a percentage, write '{self}%'."
        return why_not_asked_for(self.key, requested)

    def _in_words(self, value: float) -> str:
        """What was measured and what the gate asks, as in "Accuracy is 88%. The gate requires at least 90%."."""
        figure = _generic_key(self.key)
        title = TITLES.get(figure, figure).format(name=name_in(_INTERVAL_END.sub("", self.key))[1])
        if end := _INTERVAL_END.search(self.key):
            side = "lower" if end[1] == "low" else "upper"
            title = f"at the {side} end of the 95% confidence interval, {title}"
        title = title[0].upper() + title[1:]

        shown = self._rounded(value)
        if figure.endswith(".drop"):  # a drop is a gain with the opposite sign
            return (
                f"{title} {_gain_in_words(-shown)}. {_limit_on_gain(_OPPOSITE_SIGNS[self.sign], -self.bound)}"
            )
        if RANGES[figure] == DIFFERENCE_OF_SHARES:
            return f"{title} {_gain_in_words(shown)}. {_limit_on_gain(self.sign, self.bound)}"
        as_text = _plain if figure.endswith("auroc") else _percentage
        requirement = f"{_COMPARISON_WORDS[self.sign]} {as_text(self.bound)}"
        return f"{title} is {as_text(shown)}. The gate requires {requirement}."

    def _rounded(self, value: float) -> float:
        """To a tenth of a percentage point, or with more digits if rounding would move it across the bound."""
        for digits in range(3, _DIGITS):
            if self.holds_for(round(value, digits)) == self.holds_for(value):
                return round(value, digits)
        return value

    def _require_can_fail(self, value_range: tuple[int, int]) -> None:
        """Refuse a bound that is met at both ends of the figure's range, as one that is meant in points is."""
        lowest, highest = value_range
        # "drop<1" fails only if accuracy falls from 100% to 0%, so it too is meant in points.
        margin = 10**-_DIGITS if value_range == DIFFERENCE_OF_SHARES else 0
        if self.holds_for(lowest + margin) and self.holds_for(highest - margin):
            message = f"The gate {self} could never fail, since {self.key} is always between {lowest} and {highest}."
            if self.bound:
                message += f" For percentage points, write '{self}%'."
            raise ValueError(message)


def name_in(key: str) -> tuple[str, str]:
    """What a key is about and which one, as in ("classes", "cat"). Two empty strings if it names none."""
    parts = _NAMED_KEY.fullmatch(key)
    return (parts["kind"], parts["name"]) if parts else ("", "")


def why_not_asked_for(key: str, requested: Collection[str]) -> str | None:
    """Why the audit's arguments rule a figure out, or None if they do not.

    `requested` has the names of the audit's transformations, and of the optional arguments that it was given,
    such as "unfamiliar", "against" and "by".
    """
    needed = {"novelty": "unfamiliar", "against": "against"}.get(key.split(".")[0])
    if needed and needed not in requested:
        return f"This figure needs --{needed}."
    kind, name = name_in(key)
    if kind == "changes" and name not in requested:
        return f"This figure needs {name} among --changes."
    if key.removeprefix("against.").startswith(("slices", "worst_slice")) and "by" not in requested:
        return "This figure needs --by."
    return None


def _plain(number: float) -> str:
    return f"{number:.{_DIGITS}g}"


def _percentage(share: float) -> str:
    return f"{_plain(100 * share)}%"


def _points(difference: float) -> str:
    """The size of a difference of shares, in percentage points."""
    number = _plain(100 * abs(difference))
    return "1 point" if number == "1" else f"{number} points"


def _gain_in_words(gain: float) -> str:
    if gain == 0:
        return "changed by 0 points"
    return f"{'rose' if gain > 0 else 'fell'} by {_points(gain)}"


def _limit_on_gain(sign: str, bound: float) -> str:
    """The sentence for the condition `gain sign bound`, in which a negative gain is a fall."""
    if bound == 0:
        wishes = {
            ">=": "allows no fall",
            "<=": "allows no rise",
            ">": "requires a rise",
            "<": "requires a fall",
        }
        return f"The gate {wishes[sign]}."
    movement = "rise" if bound > 0 else "fall"
    sign_on_size = sign if bound > 0 else _OPPOSITE_SIGNS[sign]
    verb = "requires" if sign_on_size.startswith(">") else "allows"
    return f"The gate {verb} a {movement} of {_COMPARISON_WORDS[sign_on_size]} {_points(bound)}."


def _generic_key(key: str) -> str:
    """A key as `RANGES` lists it: "changes.noise.drop_low" becomes "changes.NAME.drop"."""
    figure = _INTERVAL_END.sub("", key)
    if parts := _NAMED_KEY.fullmatch(figure):
        return parts.expand(r"\g<against>\g<kind>.NAME.\g<measure>")
    return figure


def _number(text: str) -> float:
    """A number or a percentage. NaN if the text is neither."""
    text = text.strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        return math.nan
    return round(value / 100 if text.endswith("%") else value, _DIGITS)


def _range_of(key: str) -> tuple[int, int]:
    """The least and the greatest value of the figure that a key names. An unknown key is refused."""
    figure = _generic_key(key)
    if figure in RANGES:
        return RANGES[figure]
    keys = [each + end for each in RANGES for end in ("", "_low", "_high")]
    close = difflib.get_close_matches(key, keys, n=1)
    hint = f"Did you mean {close[0]}?" if close else "docs/audit.md lists the keys."
    raise ValueError(f"An audit has no figure named {key!r}. {hint}")
