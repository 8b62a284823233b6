"""`neuroprofile audit`: the notebook under papermill, and then the gates."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from neuroprofile.junit import Case
from neuroprofile.run.audit.figures import why_not_asked_for
from neuroprofile.run.audit.gates import Gate
from neuroprofile.run.audit.places import finished_audit, require_apart
from neuroprofile.run.execution import Kernel
from neuroprofile.run.folder import Run
from neuroprofile.run.manifest import AUDIT, Manifest, locked
from neuroprofile.run.recovery import recover
from neuroprofile.run.settings import Values
from neuroprofile.wording import printable

_MOST_NAMED = 200  # newly broken images in a JUnit failure
# The audit's matrices are small, and OpenBLAS's idle threads spin against the framework's and scikit-learn's.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1")}


def run_audit(folder: Path, settings: Values, *, trust: bool, say: Callable[[str], None]) -> list[Case]:
    """Returns a case for each gate."""
    folder = folder.absolute()
    recover(folder, AUDIT, say)
    Manifest(folder, AUDIT).require_ours()
    require_apart(folder, settings)
    if settings["against"]:
        finished_audit(settings["against"])
    for gate in map(Gate.parse, settings["require"]):
        if reason := why_not_asked_for(gate.key, settings):
            say(f"Warning: the gate {gate} will fail. {reason}")
    with locked(folder):
        Manifest(folder, AUDIT).save()
        kernel = Kernel(folder, sys.stderr, trust=trust, environment=_ENVIRONMENT)
        try:
            kernel.finish(AUDIT.first, settings)
        finally:
            kernel.stop()
        return _summed_up(Run(folder), say)


def _summed_up(audit: Run, say: Callable[[str], None]) -> list[Case]:
    document, worst = audit.facts("audit"), audit.table("changes").iloc[0]
    for warning in document["warnings"]:
        say(f"Warning: {printable(warning)}")
    say(
        f"Accuracy: {document['accuracy']:.1%}. Under the worst change, {worst.change}: {worst.accuracy:.1%}."
    )
    cases = []
    for gate in document["gates"]:
        say(f"Gate {gate['require']} {'passed' if gate['passed'] else 'FAILED'}: {gate['message']}")
        failure = None if gate["passed"] else gate["message"]
        cases.append(Case("audit", "gates", gate["require"], failure, _newly_broken(audit, gate["require"])))
    say(f"Report: {audit.folder / 'report.html'}")
    return cases


def _newly_broken(audit: Run, gate: str) -> list[str]:
    """The images behind a gate on the earlier audit."""
    if not (gate.startswith("against.") and audit.manifest.has("tables/newly_wrong.csv")):
        return []
    change = gate.split(".")[2] if gate.startswith("against.changes.") else "unchanged"
    rows, names = audit.table("newly_wrong").fillna({"file": "", "how": ""}), audit.dataset.class_names
    return [
        f"{row.file or f'image {row.source}'}{f' ({row.how})' * bool(row.how)}: expected {names[row.label]}, "
        f"got {names[row.prediction]}"
        for row in rows[rows.change == change].head(_MOST_NAMED).itertuples()
    ]
