"""The steps in which a refitted audit differs from its origin. It has few labels, so it does not halve them."""

from pathlib import Path

import numpy as np
import pandas as pd

from neuroprofile.audit.cache import StepCache
from neuroprofile.audit.findings import Findings
from neuroprofile.audit.measures.risk import TOO_FEW_ERRORS, Risks, certified_thresholds
from neuroprofile.audit.origin import Origin
from neuroprofile.audit.outcomes import Traced, stratified_mask
from neuroprofile.audit.selection import notes_on_sampling, why_no_guarantee
from neuroprofile.audit.subject import Subject
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.error_model.refitting import refit
from neuroprofile.stats import acceptance
from neuroprofile.stats.estimates import Estimate
from neuroprofile.stats.robustness import UNCHANGED

# Of the labelled inputs, to fit and calibrate the monitor. Scoring ranks the paper's distance among the others.
MONITOR_SHARE = 0.8


def estimate_risks(subject: Subject, origin: Origin, traced: Traced, cache: StepCache) -> Risks:
    """Refit the origin's error model on all the inputs. The scores are each input's out-of-fold ones."""

    def fit(folder: Path) -> None:
        trace = traced.traces[UNCHANGED]
        result = refit(origin.errors.fitted_, subject.test, trace, subject.groups, subject.seed("errors"))
        origin.errors.with_fit(result.fitted).save(folder / "errors.npz")
        np.savez(folder / "arrays.npz", old_risks=result.old_risks, mean_logits=result.mean_logits)

    folder = cache.folder("error model", origin.errors_hash, fit)
    model = ErrorModel.load(folder / "errors.npz", subject.net)
    with np.load(folder / "arrays.npz") as arrays:
        old_risks = arrays["old_risks"]
        mean_logits = arrays["mean_logits"]
    record = model.held_out_
    scores = {"risk": record.risks, "unfamiliarity": record.unfamiliarity, "old_risk": old_risks}
    return Risks(
        model=model,
        thresholds=certified_thresholds(model),
        scores=pd.DataFrame(scores),
        clean_logits=mean_logits,
        evaluation_logits={UNCHANGED: mean_logits},
    )


def measure_refit(subject: Subject, origin: Origin, outcomes: pd.DataFrame) -> Findings:
    """How the origin's risk ranks the errors on the new source, and whether the new guarantee applies."""
    findings = Findings()
    aurocs = acceptance.aurocs(outcomes.assign(risk=outcomes.old_risk), seed=subject.seed("bootstrap"))
    findings.figures["refit.old_auroc"] = Estimate(left_out=TOO_FEW_ERRORS)
    findings.figures.add(aurocs[aurocs.score == "risk"], "refit.old_auroc", "auroc")

    columns = None if subject.columns is None else subject.columns.iloc[subject.given.rows]
    warning = why_no_guarantee(
        columns, ~outcomes.right.to_numpy(), outcomes.old_risk.to_numpy(), origin.errors.held_out_
    )
    findings.notes += notes_on_sampling(columns)
    if warning:
        findings.warnings.append(warning)
    findings.facts["refit"] = {
        "origin": origin.dataset.name,
        "first_accuracy": origin.usual_accuracy,
        "guaranteed": warning is None,
        "warning": warning,
        "inherited_classes": origin.classes_beyond(subject.test.labels),
    }
    return findings


def with_part_for_monitor(subject: Subject, traced: Traced) -> Traced:
    """The monitor is not cross-fitted, so it needs a fitting part."""
    is_fitting = stratified_mask(subject.test.labels, MONITOR_SHARE, subject.seed("parts"), subject.groups)
    return traced._replace(is_fitting=is_fitting)
