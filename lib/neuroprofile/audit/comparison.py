"""`against`: two audits, image by image and change by change."""

from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.audit.inputs import Subject
from neuroprofile.display import listed
from neuroprofile.runs.folder import Run
from neuroprofile.stats.estimates import paired_difference
from neuroprofile.stats.robustness import UNCHANGED

_CASE = ["change", "source", "how"]


class Earlier:
    """An earlier audit that used the same images and the same changes as the design `now`. Any other is refused."""

    def __init__(self, audit: Run, subject: Subject, now: dict[str, Any]) -> None:
        self._folder, self.dataset, self._outcomes = audit.folder, audit.dataset, audit.table("outcomes")
        then = audit.facts("data/design")
        labels, rows = audit.array("data/test_labels"), audit.array("data/test_rows")
        # The same files are the same images, even if another model frames them otherwise.
        same_files = then["files"] == now["files"] and np.array_equal(rows, subject.test.rows)
        if then["pixels"] != now["pixels"] and not same_files:
            raise self._other("test images", "Give the same --test, test_size and seed.")
        now_named = np.take(subject.dataset.class_names, subject.test.labels)
        names = now_named, np.take(self.dataset.class_names, labels)
        if not np.array_equal(labels, subject.test.labels) and not np.array_equal(*names):
            raise self._other("labels for the test images", "Give the same labels and --classes.")
        both = [design["changes"] | design["draws"] for design in (then, now)]
        if different := [name for name in both[0] | both[1] if both[0].get(name) != both[1].get(name)]:
            remedy = "Give both the same --changes and --set."
            if self.dataset.shape != subject.dataset.shape:
                remedy = f"Changes go by the images' size, which was {self.dataset.shape}. Give both that."
            raise self._other(f"changes: they differ in {listed(different, 12)}", remedy)

    def paired(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """`outcomes`, with the earlier model's answer to each."""
        then = self._outcomes.fillna({"how": ""})
        if not np.array_equal(then[_CASE], outcomes[_CASE]):
            raise self._other("changes", "Audit the earlier model again, with this version of neuroprofile.")
        return outcomes.assign(earlier_right=then.right.to_numpy())

    def _other(self, what: str, remedy: str) -> ValueError:
        return ValueError(f"{self._folder} cannot be compared, since it used other {what}. {remedy}")


def differences(paired: pd.DataFrame) -> pd.DataFrame:
    """This model's accuracy minus the earlier one's, on the unchanged images and under each family."""
    table = []
    for name, rows in paired.groupby("change", sort=False):
        lead = paired_difference(rows.right, rows.earlier_right, rows.source)
        accuracies = {"earlier": rows.earlier_right.mean(), "accuracy": rows.right.mean()}
        broken, mended = rows.earlier_right & ~rows.right, rows.right & ~rows.earlier_right
        key = "against.accuracy" if name == UNCHANGED else f"against.changes.{name}.accuracy"
        counts = {"broken": broken.sum(), "mended": mended.sum(), "key": key}
        table.append({"change": name, "n": len(rows), **accuracies, **lead.columns("difference"), **counts})
    return pd.DataFrame(table)
