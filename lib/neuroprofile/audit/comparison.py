"""`--against`: two audits, image by image and change by change."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neuroprofile.audit.audit import finished_audit
from neuroprofile.audit.inputs import Subject
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.display import listed
from neuroprofile.stats.estimates import paired_difference
from neuroprofile.stats.robustness import UNCHANGED

if TYPE_CHECKING:
    from neuroprofile.audit.audit import AuditStage


_CASE = ["change", "source", "how"]


def design_of(run: "AuditStage", subject: Subject) -> dict[str, Any]:
    """data/design.json. The same files count as the same images, even if another model frames them otherwise."""
    shape, settings = subject.dataset.shape, run.settings
    ranges = {name: family.grid(shape) for name, family in subject.families.items()}
    return {
        "pixels": subject.hashes["test"],
        "files": run.sources["test"],
        "changes": {
            name: [len(grid), *grid.agg(["min", "max"]).values.ravel()] for name, grid in ranges.items()
        },
        "units": {name: family.unit for name, family in subject.families.items()},
        "draws": {"seed": settings.seed, "copies": subject.sizes.copies, "border": subject.fill},
        "sizes": subject.sizes._asdict() | {"train": len(subject.train or ())},
    }


class Earlier:
    """An earlier audit that used the same images and the same changes. Any other is refused."""

    def __init__(self, run: "AuditStage", subject: Subject) -> None:
        self._place = run.settings.against
        with blaming_input():
            earlier = finished_audit(self._place)
            self.dataset, self._outcomes = earlier.dataset, earlier.table("outcomes")
            then, now = earlier.facts("data/design"), design_of(run, subject)
            labels, rows = earlier.array("data/test_labels"), earlier.array("data/test_rows")
        same_files = then["files"] == now["files"] and np.array_equal(rows, subject.test.rows)
        if then["pixels"] != now["pixels"] and not same_files:
            raise self._other(
                "test images", "Give the same --test, and the same test_size and seed if it is sampled."
            )
        if not np.array_equal(labels, subject.test.labels) and not np.array_equal(
            np.take(self.dataset.class_names, labels),
            np.take(subject.dataset.class_names, subject.test.labels),
        ):
            raise self._other("labels for the test images", "Give the same labels and --classes.")
        both = [design["changes"] | design["draws"] for design in (then, now)]
        if different := [name for name in both[0] | both[1] if both[0].get(name) != both[1].get(name)]:
            remedy = "Give both the same --changes and --set."
            if self.dataset.shape != subject.dataset.shape:
                remedy = (
                    f"Changes go by the images' size, which was {self.dataset.shape}. Give both the same one."
                )
            raise self._other(f"changes: they differ in {listed(different, 12)}", remedy)

    def paired(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """`outcomes`, with the earlier model's answer to each."""
        then = self._outcomes.fillna({"how": ""})
        if not np.array_equal(then[_CASE], outcomes[_CASE]):
            raise self._other("changes", "Audit the earlier model again, with this version of neuroprofile.")
        return outcomes.assign(earlier_right=then.right.to_numpy())

    def _other(self, what: str, remedy: str) -> BadInput:
        return BadInput(
            f"The audit in {self._place} cannot be compared, since it used other {what}. {remedy}"
        )


def differences(paired: pd.DataFrame) -> pd.DataFrame:
    """This model's accuracy minus the earlier one's, on the unchanged images and under each family."""
    table = []
    for name, rows in paired.groupby("change", sort=False):
        lead = paired_difference(rows.right, rows.earlier_right, rows.source)
        accuracies = {"earlier": rows.earlier_right.mean(), "accuracy": rows.right.mean()}
        counts = {
            "broken": (rows.earlier_right & ~rows.right).sum(),
            "mended": (rows.right & ~rows.earlier_right).sum(),
        }
        key = "against.accuracy" if name == UNCHANGED else f"against.changes.{name}.accuracy"
        table.append(
            {"change": name, "n": len(rows), **accuracies, **lead.columns("difference"), **counts, "key": key}
        )
    return pd.DataFrame(table)
