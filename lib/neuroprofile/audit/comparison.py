"""`against`: two audits, image by image and change by change."""

from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.inputs import Subject
from neuroprofile.display import listed
from neuroprofile.images.input_checks import Failure, Weights, check_labels, enforce
from neuroprofile.stats.estimates import paired_difference
from neuroprofile.stats.robustness import UNCHANGED

_WARNED_OF = {"fits this model better": "preprocessing", "sigmoid": "sigmoids"}
_WARNED_OF |= {"16-bit pictures in": "pixels", "of the test set has pixels": "pixels"}
_CASE = ["change", "source", "strength"]


def require_sound(audit: AuditFolder, despite: list[str] | None) -> list[str]:
    """Refuse a baseline that fails an input check, since any model would seem better than it.

    The labels are checked again on the stored predictions. The other checks are read from the stored warnings.
    """
    failures = []
    for warning in audit.facts("audit")["warnings"]:
        failures += [Failure(check, warning) for words, check in _WARNED_OF.items() if words in warning]

    clean = audit.table("outcomes").query("change == 'unchanged'")
    labels = clean.label.to_numpy()
    weights = Weights.of(labels, all_labels=labels)
    failure = check_labels(clean.prediction.to_numpy(), labels, weights, audit.dataset.class_names, 0)
    if failure:
        failures.append(failure)

    refusal = f"{audit.folder} is no baseline, since it fails an input check. Audit that model again."
    return enforce([Failure(check, f"{refusal} {message}") for check, message in failures], despite)


class Earlier:
    """An earlier audit that used the same images and the same changes as the design `now`. Any other is refused."""

    def __init__(self, audit: AuditFolder, subject: Subject, now: dict[str, Any]) -> None:
        self._folder, self.dataset, self._outcomes = audit.folder, audit.dataset, audit.table("outcomes")
        then = audit.facts("data/design")
        labels, rows = audit.array("data/test_labels"), audit.array("data/test_rows")
        # The same files are the same images, even if another model frames them otherwise.
        same_files = then["files"] == now["files"] and np.array_equal(rows, subject.given.rows)
        if then["pixels"] != now["pixels"] and not same_files:
            raise self._other("test images", "Give the same --test, test_size and seed.")
        # The same pictures may be listed in another order.
        self._outcomes["source"] = self._outcomes.source.map(dict(zip(rows, subject.given.rows, strict=True)))
        now_named = np.take(subject.dataset.class_names, subject.given.labels)
        names = now_named, np.take(self.dataset.class_names, labels)
        if not np.array_equal(labels, subject.given.labels) and not np.array_equal(*names):
            raise self._other("labels for the test images", "Give the same labels and --classes.")
        both = [design["changes"] | design["draws"] for design in (then, now)]
        different = [name for name in both[0] | both[1] if both[0].get(name) != both[1].get(name)]
        for name, effect in now["effects"].items():
            before = then.get("effects", {}).get(name, [])
            is_alike = len(effect) == len(before) and np.allclose(effect, before, 0.01, 1e-4)
            if name not in different and not is_alike:
                different.append(name)
        if different:
            remedy = "Give both the same --changes and --set."
            if self.dataset.shape != subject.dataset.shape:
                remedy = f"Changes go by the images' size, which was {self.dataset.shape}. Give both that."
            raise self._other(f"changes: they differ in {listed(different, 12)}", remedy)

    def paired(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """Those of `outcomes` that the earlier model met too, with its answer. Either may have left images out."""
        tables = self._outcomes, outcomes
        places = [x.groupby("change").cumcount().where(x.change != UNCHANGED, 0) for x in tables]
        then, now = (x.set_index([*_CASE, place]).right for x, place in zip(tables, places, strict=True))
        both = outcomes.assign(earlier_right=then.reindex(now.index).to_numpy())
        both = both.dropna(subset="earlier_right")
        if set(both.change) != set(outcomes.change):
            raise self._other("changes", "Audit the earlier model again, with this version of neuroprofile.")
        return both.astype({"earlier_right": bool})

    def _other(self, what: str, remedy: str) -> ValueError:
        return ValueError(f"{self._folder} cannot be compared, since it used other {what}. {remedy}")


def slice_differences(paired: pd.DataFrame, columns: pd.DataFrame) -> pd.DataFrame:
    """This model's accuracy minus the earlier one's in each slice, the greatest fall first."""
    unchanged, table = paired[paired.change == UNCHANGED], []
    for column in columns:
        for value, rows in unchanged.groupby(unchanged.source.map(columns[column])):
            lead = paired_difference(rows.right, rows.earlier_right, rows.group)
            table.append({"column": column, "slice": value, "n": len(rows), **lead.columns("difference")})
    return pd.DataFrame(table).sort_values("difference", kind="stable", ignore_index=True)


def differences(paired: pd.DataFrame) -> pd.DataFrame:
    """This model's accuracy minus the earlier one's, on the unchanged images and under each family."""
    table = []
    for name, rows in paired.groupby("change", sort=False):
        lead = paired_difference(rows.right, rows.earlier_right, rows.group)
        accuracies = {"earlier": rows.earlier_right.mean(), "accuracy": rows.right.mean()}
        broken, mended = rows.earlier_right & ~rows.right, rows.right & ~rows.earlier_right
        key = "against.accuracy" if name == UNCHANGED else f"against.changes.{name}.accuracy"
        counts = {"broken": broken.sum(), "mended": mended.sum(), "key": key}
        table.append({"change": name, "n": len(rows), **accuracies, **lead.columns("difference"), **counts})
    return pd.DataFrame(table)


def class_differences(paired: pd.DataFrame) -> pd.DataFrame:
    """The same on the unchanged images of each class, the greatest fall first."""
    unchanged = paired[paired.change == UNCHANGED]
    classes = unchanged.groupby("label")
    table = [(k, len(x), *paired_difference(x.right, x.earlier_right, x.group)[:3]) for k, x in classes]
    columns = ["class", "n", "difference", "difference_low", "difference_high"]
    return pd.DataFrame(table, columns=columns).sort_values("difference", kind="stable", ignore_index=True)
