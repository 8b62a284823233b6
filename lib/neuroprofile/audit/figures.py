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
# What a sentence calls each figure. The title of a difference names the accuracy that rose or fell.
TITLES = {
    "accuracy": "accuracy",
    "worst_class": "the lowest accuracy of any class",
    "worst_slice": "the lowest accuracy of any slice",
    "classes.NAME.accuracy": "accuracy on the class {name}",
    "classes.NAME.accepted": "the share of the predictions of {name} that are accepted",
    "classes.NAME.wrong": "the error rate among the accepted predictions of {name}",
    "classes.NAME.missed": "the share of the class {name} that is accepted as another class",
    "changes.NAME.accuracy": "accuracy under {name}",
    "changes.NAME.drop": "accuracy under {name}",
    "changes.NAME.failure_rate": "the share of correct predictions that some strength of {name} makes wrong",
    "slices.NAME.accuracy": "accuracy on the slice {name}",
    "slices.NAME.changed_accuracy": "accuracy on the transformed inputs of the slice {name}",
    "slices.NAME.accepted": "the share of predictions that are accepted in the slice {name}",
    "slices.NAME.wrong": "the error rate among accepted predictions in the slice {name}",
    "errors.auroc": "the risk's AUROC for detecting errors",
    "errors.confidence_auroc": "the confidence's AUROC for detecting errors",
    "errors.changed_auroc": "the risk's AUROC for detecting errors on transformed inputs",
    "errors.changed_confidence_auroc": "the confidence's AUROC for detecting errors on transformed inputs",
    "refit.old_auroc": "the original risk's AUROC for detecting errors",
    "novelty.auroc": "the novelty's AUROC for detecting out-of-distribution inputs",
    "novelty.monitor_auroc": "the monitor's AUROC for detecting out-of-distribution inputs",
    "novelty.confidence_auroc": "the confidence's AUROC for detecting out-of-distribution inputs",
    "novelty.risk_auroc": "the risk's AUROC for detecting out-of-distribution inputs",
    "novelty.flagged": "the share of out-of-distribution inputs that the monitor flags",
    "novelty.rejected": "the share of out-of-distribution inputs that the fixed threshold rejects",
    "against.accuracy": "accuracy",
    "against.newly_wrong": "the share of test inputs that only the earlier model classifies correctly",
    "against.worst_class": "in the class with the worst change since the earlier model, accuracy",
    "against.worst_slice": "in the slice with the worst change since the earlier model, accuracy",
    "against.changes.NAME.accuracy": "compared with the earlier model, accuracy under {name}",
    "against.slices.NAME.accuracy": "compared with the earlier model, accuracy on the slice {name}",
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
