"""The summary that `neuroprofile audit` prints: the main results of the page's first screen, as plain text."""

from neuroprofile.audit.conclusions import Conclusions
from neuroprofile.audit.folder import AuditFolder
from neuroprofile.display import listed
from neuroprofile.stats.acceptance import MAX_ERRORS
from neuroprofile.stats.robustness import UNCHANGED

MAX_LISTED = 12  # regressions on one line; the page has them all


def summary_lines(audit: AuditFolder) -> list[str]:
    conclusions = Conclusions(audit)
    figures = conclusions.figures
    lines = _comparison(conclusions, audit.dataset.class_names) if "against" in figures else []
    lines.append(
        f"Accuracy: {figures['accuracy']:.1%} on {conclusions.n_test:,} {conclusions.set_names[UNCHANGED]}."
    )
    if len(conclusions.table("changes")):
        lines.append(_robustness(conclusions))
    lines.append(_deployment(conclusions))
    for gate in figures["gates"]:
        lines.append(f"Gate {gate['require']} {'passed' if gate['passed'] else 'FAILED'}: {gate['message']}")
    return [*lines, f"Report: {audit.folder / 'report.html'}"]


def _comparison(conclusions: Conclusions, class_names: list[str]) -> list[str]:
    regressions = {
        "Classes": [class_names[row["class"]] for row in conclusions.regressions("against_classes")],
        "Slices": [f"{row['column']} = {row['slice']}" for row in conclusions.regressions("against_slices")],
        "Transformations": [row["change"] for row in conclusions.regressions("against")],
    }
    lines = [" ".join(conclusions.comparison)]
    for title, names in regressions.items():
        if names:
            lines.append(
                f"{title} with significantly lower accuracy than before: {listed(names, MAX_LISTED)}."
            )
    return lines


def _robustness(conclusions: Conclusions) -> str:
    if conclusions.harmful.empty:
        return "Robustness: no transformation lowers accuracy significantly."
    worst = conclusions.harmful.iloc[0]
    return (
        f"Robustness: the largest drop in accuracy is {100 * worst['drop']:.1f} percentage points, "
        f"under {worst.change}."
    )


def _deployment(conclusions: Conclusions) -> str:
    streams = conclusions.table("watch")
    if streams.empty:
        target = max(MAX_ERRORS)
        return (
            f"Deployment: no threshold on the risk can be certified for a target of {target:.0%} errors among "
            f"accepted predictions. {conclusions.what_it_would_take(target)}"
        )
    clean = streams.iloc[0]
    return (
        f"Deployment: at a target of {clean.max_error:.0%} errors among accepted predictions, "
        f"a watch accepts {clean.accepted:.0%} of the {conclusions.set_names[UNCHANGED]}."
    )
