"""Accuracy: on clean inputs and under each family of transformations, overall and by class."""

import numpy as np
import pandas as pd

from neuroprofile.audit.findings import GALLERY_SIZE, Findings
from neuroprofile.audit.outcomes import Traced, clean_rows
from neuroprofile.display import listed
from neuroprofile.stats import robustness
from neuroprofile.stats.acceptance import CONFIDENT
from neuroprofile.stats.estimates import Estimate, share
from neuroprofile.stats.robustness import UNCHANGED

TOO_FEW_IN_A_CLASS = (
    f"The accuracy of a class needs at least {robustness.FEWEST_IN_A_CLASS} test inputs of that class."
)
# A share of the largest logit. Another batch changes the last digits of float32, by far less than this.
NO_EFFECT_TOLERANCE = 1e-4


def measure_accuracy(outcomes: pd.DataFrame, ineffective: list[str]) -> Findings:
    """The clean accuracy, and the accuracy by family and by strength. Its table "changes" has the worst first.

    `ineffective` is the result of `without_effect`.
    """
    clean = clean_rows(outcomes)
    by_family = robustness.by_family(outcomes)
    by_family["no_effect"] = by_family.change.isin(ineffective)
    findings = Findings(tables={"changes": by_family, "strengths": robustness.by_strength(outcomes)})
    findings.figures["accuracy"] = share(clean.right, clean.group)
    findings.figures.add(by_family, "changes.{change}.accuracy", "accuracy")
    findings.figures.add(by_family, "changes.{change}.drop", "drop")
    findings.facts["no_effect"] = ineffective
    if ineffective:
        findings.notes.append(
            f"These transformations had no effect on the model's logits: {listed(ineffective)}. "
            "The model's preprocessing may undo such a transformation, as an uncased tokenizer undoes a change of "
            "letter case. Its result is then no sign of a robust network."
        )
    return findings


def without_effect(traced: Traced) -> list[str]:
    """The families that have no effect, because the model gives each of their copies the logits of its original.

    A tokenizer that lowers all letters undoes a change of case, for one. That is no sign of a robust network.
    """
    clean = traced.traces[UNCHANGED].logits
    tolerance = NO_EFFECT_TOLERANCE * abs(clean).max()
    moved = {
        name: abs(traced.traces[name].logits - clean[copies.places]).max()
        for name, copies in traced.copies.items()
    }
    return [name for name in moved if name != UNCHANGED and moved[name] <= tolerance]


def measure_classes(outcomes: pd.DataFrame, class_names: list[str]) -> Findings:
    """Each class's accuracy and number of test inputs, and the lowest accuracy of any class."""
    clean = clean_rows(outcomes)
    by_class = robustness.by_class(outcomes)
    findings = Findings(tables={"classes": by_class})
    figures = findings.figures
    counts = np.bincount(clean.label, minlength=len(class_names)).tolist()
    for name, count in zip(class_names, counts, strict=True):
        figures["classes", name, "accuracy"] = Estimate(left_out=TOO_FEW_IN_A_CLASS)
        figures.counts["classes", name] = count
    names = [class_names[label] for label in by_class["class"]]
    figures.add(by_class.assign(name=names), "classes.{name}.accuracy", "accuracy")
    # `by_class` leaves out small classes, but one of those may be the worst.
    accuracies = [share(rows.right, rows.group).columns("accuracy") for _, rows in clean.groupby("label")]
    figures.add_worst(pd.DataFrame(accuracies), "worst_class", "accuracy")
    return findings


def measure_confident_errors(outcomes: pd.DataFrame, traced: Traced) -> Findings:
    """The clean inputs that the model gets wrong with high confidence, the most confident first."""
    clean = clean_rows(outcomes)
    errors = clean[~clean.right & (clean.confidence >= CONFIDENT)].sort_values("doubt", kind="stable")
    return Findings(
        tables={"confident_errors": errors[["source", "file", "label", "prediction", "confidence"]]},
        galleries={"surest_errors": traced.gallery(errors.head(GALLERY_SIZE))},
    )
