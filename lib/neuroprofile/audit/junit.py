"""An audit's gates as JUnit test cases, for a CI server."""

from neuroprofile.audit.audit import Audit
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.audit.gates import Gate, name_in
from neuroprofile.changes.kinds import kind_named
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.storage.junit import Case

MAX_NAMED = 200  # newly wrong inputs in one failure; the audit's table has them all


def gate_cases(audit: Audit) -> list[Case]:
    """A case for each gate. A gate on the comparison with an earlier audit names the inputs that have become wrong."""
    cases = []
    for gate in audit.figures["gates"]:
        text = gate["require"]
        is_comparison = text.startswith("against.") and "against" in audit.figures
        details = _newly_wrong(audit, text) if is_comparison else []
        cases.append(Case("audit", "gates", text, None if gate["passed"] else gate["message"], details))
    return cases


def _newly_wrong(audit: Audit, gate: str) -> list[str]:
    """A line for each newly wrong input: under the family that the gate names, or else among the clean inputs."""
    topic, name = name_in(Gate.parse(gate).key)
    noun = kind_named(audit.figures["kind"]).noun
    table = AuditFolder(audit.folder).measured("newly_wrong").fillna({"file": "", "how": ""})
    rows = table[table.change == (name if topic == "changes" else UNCHANGED)]
    lines = []
    for row in rows.head(MAX_NAMED).itertuples():
        original = row.file or f"{noun} {row.source}"
        shown = f"{original} ({row.how})" if row.how else original
        lines.append(f"{shown}: expected {row.label_name}, got {row.prediction_name}")
    return lines
