"""Whether an earlier audit can be a baseline. Any model would seem better than one that was given wrong inputs."""

from collections.abc import Collection
from typing import Any

from neuroprofile.audit.folder import AuditFolder
from neuroprofile.data.label_checks import Failure, Weights, check_labels, enforce
from neuroprofile.storage.migrations.audit import design_to_current

# These need only labels and predictions, so they are run again. Audits of release 0.1.0 did not have them.
LABEL_CHECKS = ("classes", "chance")


def stored_design(audit: AuditFolder) -> dict[str, Any]:
    """The audit's data/design.json, in the form that `Subject.design` gives."""
    return design_to_current(audit.facts("data/design"), audit.facts("audit")["warnings"])


def require_sound(audit: AuditFolder, despite: Collection[str] | None) -> list[str]:
    """Refuse a baseline that fails an input check, unless `despite` names the check. Returns a note for each such."""
    failures = [
        Failure(*each) for each in stored_design(audit)["failed_checks"] if each[0] not in LABEL_CHECKS
    ]
    clean = audit.table("outcomes").query("change == 'unchanged'")
    labels = clean.label.to_numpy()
    weights = Weights.of(labels, all_labels=labels)
    if failure := check_labels(clean.prediction.to_numpy(), labels, weights, audit.dataset.class_names, 0):
        failures.append(failure)
    refusal = (
        f"{audit.folder} cannot be the baseline, because it fails an input check. Audit that model again."
    )
    overruled = enforce([Failure(check, f"{refusal} {message}") for check, message in failures], despite)
    return [failure.message for failure in overruled]
