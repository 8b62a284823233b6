"""The figures that an audit reports, and their layout in audit.json.

A figure is one number with its 95% interval. Its key, such as "changes.noise.drop", is its path in audit.json.
The ends of the interval lie beside it, under the same key with "_low" and "_high" appended.
"""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from neuroprofile.stats.estimates import Estimate

FORMAT_VERSION = 1

SHARE = (0, 1)
DIFFERENCE_OF_SHARES = (-1, 1)
# Every figure, with the range of its values. NAME stands for a class, a transformation, or COLUMN.VALUE of a slice.
RANGES = {
    "accuracy": SHARE,
    "worst_class": SHARE,
    "worst_slice": SHARE,
    "classes.NAME.accuracy": SHARE,
    "classes.NAME.accepted": SHARE,
    "classes.NAME.wrong": SHARE,
    "classes.NAME.missed": SHARE,
    "changes.NAME.accuracy": SHARE,
    "changes.NAME.drop": DIFFERENCE_OF_SHARES,
    "changes.NAME.failure_rate": SHARE,
    "slices.NAME.accuracy": SHARE,
    "slices.NAME.changed_accuracy": SHARE,
    "slices.NAME.accepted": SHARE,
    "slices.NAME.wrong": SHARE,
    "errors.auroc": SHARE,
    "errors.confidence_auroc": SHARE,
    "errors.changed_auroc": SHARE,
    "errors.changed_confidence_auroc": SHARE,
    "refit.old_auroc": SHARE,
    "novelty.auroc": SHARE,
    "novelty.monitor_auroc": SHARE,
    "novelty.confidence_auroc": SHARE,
    "novelty.risk_auroc": SHARE,
    "novelty.flagged": SHARE,
    "novelty.rejected": SHARE,
    "against.accuracy": DIFFERENCE_OF_SHARES,
    "against.newly_wrong": SHARE,
    "against.worst_class": DIFFERENCE_OF_SHARES,
    "against.worst_slice": DIFFERENCE_OF_SHARES,
    "against.changes.NAME.accuracy": DIFFERENCE_OF_SHARES,
    "against.slices.NAME.accuracy": DIFFERENCE_OF_SHARES,
}

KeyPath = tuple[str, ...]  # a key in parts, since a user's names may contain dots


class Figures:
    """The figures of one audit, in the order in which they were measured.

    Attributes:
        estimates: each figure with its interval.
        counts: the number of test inputs in each class and slice.
    """

    def __init__(self) -> None:
        self.estimates: dict[KeyPath, Estimate] = {}
        self.counts: dict[KeyPath, int] = {}

    def __setitem__(self, key: str | KeyPath, estimate: Estimate) -> None:
        path = tuple(key.split(".")) if isinstance(key, str) else key
        self.estimates[path] = estimate

    def update(self, other: "Figures") -> None:
        self.estimates |= other.estimates
        self.counts |= other.counts

    def add(self, table: pd.DataFrame, key: str | None, column: str, otherwise: str = "") -> None:
        """Add a figure for each row of a table.

        Args:
            table: has `column`, and the ends of its interval in `column` + "_low" and `column` + "_high".
            key: the figure's key, in which braces name other columns, as in "changes.{change}.drop". With
                None, the table's column "key" has each row's whole key.
            column: the column of values.
            otherwise: why a figure is left out, where its value is NaN.
        """
        for row in table.to_dict("records"):
            path = tuple(part.format(**row) for part in (key or row["key"]).split("."))
            if math.isnan(row[column]):
                self[path] = Estimate(left_out=otherwise)
            else:
                self[path] = Estimate(row[column], row[f"{column}_low"], row[f"{column}_high"])

    def add_worst(self, table: pd.DataFrame, key: str, column: str) -> None:
        """Add the minimum of a column over all classes or slices, however few inputs they have.

        Each end of the interval is the lowest such end, which may belong to another row than the lowest value.
        A gate on the low end then holds for every class or slice.
        """
        self[key] = Estimate(
            value=table[column].min(), low=table[f"{column}_low"].min(), high=table[f"{column}_high"].min()
        )

    def table(self) -> pd.DataFrame:
        """One row for each figure, with the columns key, value, low, high and left_out."""
        rows = [(".".join(path), *estimate) for path, estimate in self.estimates.items()]
        return pd.DataFrame(rows, columns=["key", *Estimate._fields])

    def document(self) -> dict[str, Any]:
        """The figures as audit.json nests them. One that is left out is None, with its reason under "left_out"."""
        document: dict[str, Any] = {"format_version": FORMAT_VERSION}
        reasons = {}
        for path, estimate in self.estimates.items():
            for name, value in estimate.columns(path[-1]).items():
                _node(document, path[:-1])[name] = None if math.isnan(value) else float(value)
            if estimate.left_out:
                reasons[".".join(path)] = estimate.left_out
        for path, count in self.counts.items():
            _node(document, path)["n"] = count
        return document | {"left_out": reasons}


def flattened(document: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The content of audit.json by whole keys, as in {"changes.noise.drop": 0.04}."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _node(document: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    """The nested dict at this path, which is created if it is missing."""
    for part in path:
        document = document.setdefault(part, {})
    return document
