"""`--against`: pairing an audit's predictions with those of an earlier audit, input by input."""

from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.audit.baseline import stored_design
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.subject import Subject
from neuroprofile.display import listed
from neuroprofile.stats.robustness import UNCHANGED


class EarlierAudit:
    """An earlier audit of the same inputs and labels, under the same transformations. Any other is refused.

    Args:
        audit: its folder.
        subject: what the new audit examines.
        design: the result of `subject.design`.
    """

    def __init__(self, audit: AuditFolder, subject: Subject, design: dict[str, Any]) -> None:
        self.model_name = audit.dataset.model_name
        self._audit = audit
        earlier_design = stored_design(audit)
        sources = audit.array("data/test_rows")
        # The same files are the same inputs, even if another model resizes them otherwise.
        same_files = earlier_design["files"] == design["files"] and np.array_equal(
            sources, subject.given.rows
        )
        if earlier_design["pixels"] != design["pixels"] and not same_files:
            raise self._refusal("test inputs", "Give both audits the same --test, test_size and seed.")
        self._require_same_labels(subject)
        if different := _different_transformations(earlier_design, design):
            remedy = "Give both audits the same --changes and --set."
            if audit.dataset.shape != subject.dataset.shape:
                remedy = (
                    "The strengths of transformations depend on the size of the inputs. "
                    f"Use the earlier audit's size, which was {audit.dataset.shape}."
                )
            raise self._refusal("transformations", f"The audits differ in {listed(different, 12)}. {remedy}")

        # The same files may be listed in another order, and so have other source numbers.
        outcomes = audit.table("outcomes")
        renumbered = outcomes.source.map(dict(zip(sources, subject.given.rows, strict=True)))
        self._right = _right_by_case(outcomes.assign(source=renumbered))

    def paired(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """The outcomes that the earlier audit has too, with the column earlier_right. Either may have left some out."""
        earlier_right = self._right.reindex(_right_by_case(outcomes).index)
        both = outcomes.assign(earlier_right=earlier_right.to_numpy()).dropna(subset="earlier_right")
        if set(both.change) != set(outcomes.change):
            raise self._refusal(
                "transformations", "Audit the earlier model again, with this version of neuroprofile."
            )
        return both.astype({"earlier_right": bool})

    def _require_same_labels(self, subject: Subject) -> None:
        """By number or by name, since two models may order their classes differently."""
        labels = self._audit.array("data/test_labels")
        earlier_names = np.take(self._audit.dataset.class_names, labels)
        names = np.take(subject.dataset.class_names, subject.given.labels)
        if not np.array_equal(labels, subject.given.labels) and not np.array_equal(earlier_names, names):
            raise self._refusal(
                "labels for the test inputs", "Give both audits the same labels and --classes."
            )

    def _refusal(self, what: str, remedy: str) -> ValueError:
        return ValueError(
            f"The audit in {self._audit.folder} cannot be compared with this one, because it used other {what}. "
            f"{remedy}"
        )


def _different_transformations(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The names of the families, and of the settings for drawing copies, in which two designs differ."""
    different = []
    for part in ("changes", "draws"):
        names = earlier[part] | now[part]
        different += [name for name in names if earlier[part].get(name) != now[part].get(name)]
    # A user's own function is known by its effect on a few fixed inputs, whose last digits vary by machine.
    for name, effect in now["effects"].items():
        earlier_effect = earlier["effects"].get(name, [])
        is_alike = len(effect) == len(earlier_effect) and np.allclose(
            effect, earlier_effect, rtol=0.01, atol=1e-4
        )
        if not is_alike and name not in different:
            different.append(name)
    return different


def _right_by_case(outcomes: pd.DataFrame) -> pd.Series:
    """The column right, indexed by all that identifies a case: family, source, strength and the copy's number."""
    copy_number = outcomes.groupby("change").cumcount().where(outcomes.change != UNCHANGED, 0)
    return outcomes.set_index(["change", "source", "strength", copy_number]).right
