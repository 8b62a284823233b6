"""The monitor in an audit: fitting it, the failures that it misses, and how well it detects OOD inputs.

The names of settings, keys and tables are part of the stored format, and several are alike:

- *unfamiliar* is the user's set of out-of-distribution (OOD) inputs.
- *novelty* is the monitor's measure of how unusual an input's activations are. It is also the section of audit.json
  with all figures on OOD detection, which the table *strangers* has too.
- *unfamiliarity* is unrelated to both. It is the error model's Mahalanobis score, which the watch uses.
"""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, batches
from neuroprofile.audit.cache import StepCache
from neuroprofile.audit.findings import GALLERY_SIZE, Findings
from neuroprofile.audit.measures.risk import Risks, score_inputs
from neuroprofile.audit.outcomes import LOGITS_IN_A_BATCH, Traced, clean_rows, stratified_mask
from neuroprofile.audit.subject import Subject
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.detectors.histograms import ProfileModel, distance_table
from neuroprofile.detectors.log_odds import error_log_odds
from neuroprofile.detectors.monitor import Monitor, shared_scores
from neuroprofile.detectors.tuning import tuning_set, tuning_size
from neuroprofile.stats import acceptance
from neuroprofile.stats.detection import auroc, contest
from neuroprofile.stats.estimates import Estimate, share
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Trace, joined

# The fitting part of the test set is shared out by the next five constants, which were chosen by trial.
MIN_PER_CLASS = 4  # inputs on average, for the monitor to learn from
LEARNING_SHARE = 0.7  # of the fitting part, where there are no training inputs to learn from
TUNING_SHARE = 0.3  # of what is then left; the rest calibrates
MIN_TUNING_INPUTS = 100  # correctly classified ones; with fewer, the monitor keeps its fixed weights
MAX_TUNING_INPUTS = 600

TOO_FEW_TO_LEARN = (
    f"The monitor needs an average of {MIN_PER_CLASS} inputs per class to be fitted. "
    "Give the model's training set with --train."
)
TOO_FEW_OOD = (
    f"This figure needs at least {acceptance.FEWEST_OF_A_KIND} out-of-distribution inputs in --unfamiliar."
)
NO_THRESHOLD = "No threshold on the risk can be certified, so every input is rejected."
# Each score that is tried on OOD inputs, with its key in audit.json. The monitor's score joins the novelty of the
# activations with the doubt in the logits. The section "novelty" has them all, and plain "auroc" is novelty's alone.
OOD_KEYS = {
    "monitor": "novelty.monitor_auroc",
    "novelty": "novelty.auroc",
    "confidence": "novelty.confidence_auroc",
    "risk": "novelty.risk_auroc",
}


class Detectors(NamedTuple):
    """The monitor and the paper's profiles. Each is None where there are too few inputs to fit it."""

    monitor: Monitor | None
    profiles: ProfileModel | None


def fit_detectors(subject: Subject, traced: Traced, risks: Risks, cache: StepCache) -> Detectors:
    """Fit both on the training inputs, or else on most of the fitting part. The rest tunes and calibrates."""
    test = subject.test
    clean = traced.traces[UNCHANGED]
    # Learning and tuning each take a share of the fitting part, and what is then unused calibrates.
    unused = np.flatnonzero(traced.is_fitting)
    min_inputs = MIN_PER_CLASS * len(set(test.labels))
    if subject.train and traced.training and len(subject.train) >= min_inputs:
        trace = traced.training
        labels = subject.train.labels
    else:
        learning, unused = _split(subject, unused, LEARNING_SHARE, seed_for="calibration")
        trace = clean[learning]
        labels = test.labels[learning]
    if len(labels) < min_inputs:
        return Detectors(monitor=None, profiles=None)

    monitor = Monitor(seed=subject.seed("monitor")).fit(trace, labels)
    max_tuning = min(MAX_TUNING_INPUTS, tuning_size(subject.kind.shape))
    tuning_share = min(TUNING_SHARE, max_tuning / max(1, len(unused)))
    tuning, rest = _split(subject, unused, tuning_share, seed_for="tuning")
    n_correct = (clean.predictions[tuning] == test.labels[tuning]).sum()
    if n_correct >= MIN_TUNING_INPUTS and len(rest) >= len(tuning):
        unused = rest
        examples = tuning_set(type(subject.kind), test[tuning], monitor.seed)
        cache.bar.total += 2  # steps that could not be foreseen
        tuned_on, logits, _ = _traced_and_scored(
            examples.images, "monitor tuning", tuning.tolist(), risks, cache
        )
        tuned = copy.copy(monitor).learn(examples, tuned_on, logits)
        if not tuning_hurts(tuned, monitor, traced, test.labels, tuning):
            monitor = tuned
    with warnings.catch_warnings(action="ignore"):  # the page names the classes that are pooled
        monitor.calibrate(clean[unused], viewed=risks.clean_logits[unused])

    is_right = trace.predictions == labels
    profiles = ProfileModel().fit(trace[is_right].activations, labels[is_right]) if is_right.any() else None
    return Detectors(monitor=monitor, profiles=profiles)


def tuning_hurts(
    tuned: Monitor, fixed: Monitor, traced: Traced, labels: np.ndarray, rows: np.ndarray
) -> bool:
    """Whether the fixed weights detect failures with a higher AUROC than the tuned ones.

    The failures are the audit's misclassified copies of the test inputs `rows`, which tuning has not seen. They are
    compared with those of `rows` that are classified correctly.
    """
    failures = []
    for name, copies in traced.copies.items():
        trace = traced.traces[name]
        is_failure = np.isin(copies.places, rows) & (trace.predictions != labels[copies.places])
        if name != UNCHANGED and is_failure.any():
            failures.append(trace[is_failure])
    if not failures:
        return False
    clean = traced.traces[UNCHANGED][rows]
    correct = clean[clean.predictions == labels[rows]]
    tuned_auroc, fixed_auroc = (
        auroc(scores[: len(correct)], scores[len(correct) :])
        for scores in shared_scores([tuned, fixed], joined([correct, *failures]))
    )
    return fixed_auroc > tuned_auroc


def detectors_to_store(subject: Subject, traced: Traced, detectors: Detectors) -> Findings:
    """With the distances of the correctly classified evaluation inputs, among which scoring ranks a new distance."""
    findings = Findings(stored=detectors._asdict())
    if detectors.profiles:
        clean = traced.traces[UNCHANGED]
        rows = np.flatnonzero(~traced.is_fitting & (clean.predictions == subject.test.labels))
        parts = [rows[batch] for batch in batches((len(rows), subject.dataset.n_classes))] or [rows]
        tables = [
            distance_table(detectors.profiles, clean[part], "test", subject.test[part]) for part in parts
        ]
        findings.stored["real_distances"] = pd.concat(tables)
    return findings


def monitor_scores(monitor: Monitor | None, traced: Traced, risks: Risks) -> pd.DataFrame:
    """The columns p_value and novelty, for the outcomes of the evaluation part. NaN without a monitor."""
    scores = np.full((2, len(risks.scores)), np.nan)
    if monitor:
        parts = _evaluation_batches(traced, risks, traced.copies)
        scores = np.hstack([monitor.assess(trace, logits) for trace, logits in parts])
    return pd.DataFrame(scores.T, risks.scores.index, columns=["p_value", "novelty"])


def measure_missed_failures(traced: Traced, outcomes: pd.DataFrame, risks: Risks) -> Findings:
    """The failures that pass every check: they are confident, have a low risk, and are not flagged by the monitor.

    The table "slipping" counts how many pass each check, "slipped" lists those that pass all, and the gallery
    "slipped_most" shows the most confident of those.
    """
    risk_limit = risks.threshold or 0.5
    failures = acceptance.slipping(outcomes[~outcomes.fitted_on], risk_limit, FALSE_ALARM_RATE)
    # These columns are cumulative: each is true of the failures that pass that check and all before it.
    checks = ["confident", "low_risk", "unflagged"]
    counts = failures.assign(failures=True).groupby("images", sort=False)[["failures", *checks]].sum()
    missed = failures[failures.unflagged].sort_values("doubt", kind="stable").drop(columns=checks)
    shown = missed[missed.was_right].drop_duplicates("source").head(GALLERY_SIZE)
    return Findings(
        tables={"slipping": counts.assign(risk_limit=risk_limit).reset_index(), "slipped": missed},
        galleries={"slipped_most": traced.gallery(shown)},
    )


def measure_ood_detection(
    subject: Subject,
    unfamiliar: Split,
    traced: Traced,
    outcomes: pd.DataFrame,
    risks: Risks,
    monitor: Monitor | None,
    cache: StepCache,
) -> Findings:
    """How well four scores tell the user's out-of-distribution (OOD) inputs from clean test inputs.

    The scores are the monitor's, its novelty alone, the model's confidence and the risk. `outcomes` has the
    `monitor_scores`.
    """
    findings = Findings()
    has_enough = len(unfamiliar) >= acceptance.FEWEST_OF_A_KIND
    if not (has_enough and monitor):
        reason = TOO_FEW_TO_LEARN if has_enough else TOO_FEW_OOD
        for name in ("auroc", "monitor_auroc", "confidence_auroc", "risk_auroc", "flagged", "rejected"):
            findings.figures["novelty", name] = Estimate(left_out=reason)
        return findings

    trace, logits, ood_risks = _traced_and_scored(
        unfamiliar.images, "unfamiliar", subject.hashes["unfamiliar"], risks, cache
    )
    p_values, novelty = monitor.assess(trace, logits)
    ood = pd.DataFrame(subject.identify("unfamiliar", unfamiliar.rows))
    ood = ood.assign(set="unfamiliar", novelty=novelty, doubt=error_log_odds(trace.logits), p_value=p_values)
    # As in scoring, a prediction of a class without test inputs is never accepted.
    is_accepted = (ood_risks <= risks.threshold) & subject.is_tested[trace.predictions]
    ood["risk"] = ood_risks
    clean = clean_rows(outcomes[~outcomes.fitted_on]).assign(set="test")
    both = pd.concat([clean[ood.columns], ood])

    clean_scores = [monitor.score(*batch) for batch in _evaluation_batches(traced, risks, [UNCHANGED])]
    scores = both.assign(
        monitor=np.concatenate([*clean_scores, monitor.score(trace, logits)]),
        confidence=both.doubt,
        # The bootstrap resamples sources. Those are the test set's groups, and each OOD input under a new number.
        source=np.append(clean.group, len(outcomes) + np.arange(len(ood))),
    )
    aurocs = contest(
        scores,
        detectors=list(OOD_KEYS),
        negatives={"unfamiliar": "test"},
        reference="monitor",
        mean_of=[],
        seed=subject.seed("bootstrap"),
    )
    aurocs["key"] = aurocs.detector.map(OOD_KEYS)
    findings.tables = {"novelties": both, "strangers": aurocs}
    findings.figures.add(aurocs, None, "auroc")
    findings.figures["novelty.rejected"] = (
        share(~is_accepted) if risks.threshold else Estimate(left_out=NO_THRESHOLD)
    )
    why_not = why_no_flags(monitor)
    findings.figures["novelty.flagged"] = (
        Estimate(left_out=why_not) if why_not else share(p_values <= FALSE_ALARM_RATE)
    )
    return findings


def why_no_flags(monitor: Monitor | None) -> str | None:
    """Why the monitor can flag no input at all, if that is so."""
    if monitor is None or monitor.calibration_ is None:
        return TOO_FEW_TO_LEARN
    smallest_p_value = 1 / (1 + len(monitor.calibration_.scores))
    if smallest_p_value > FALSE_ALARM_RATE:
        return "The monitor has too few calibration inputs to flag anything at a 5% false-positive rate."
    return None


def _split(
    subject: Subject, rows: np.ndarray, share: float, *, seed_for: str
) -> tuple[np.ndarray, np.ndarray]:
    """A share of each class among the test inputs `rows`, and the rest. No group is divided."""
    chosen = stratified_mask(subject.test.labels[rows], share, subject.seed(seed_for), subject.groups[rows])
    return rows[chosen], rows[~chosen]


def _traced_and_scored(
    inputs: Array, step: str, depends_on: object, risks: Risks, cache: StepCache
) -> tuple[Trace, np.ndarray, np.ndarray]:
    """The inputs' trace, their logits averaged over the error model's augmentations, and their risks, all cached."""
    trace = cache.trace(step, depends_on, inputs)
    scores, logits = score_inputs(
        risks.model, [(inputs, trace)], cache, step=f"{step} scores", traced_in=[step]
    )
    return trace, logits, scores[:, 0]


def _evaluation_batches(
    traced: Traced, risks: Risks, names: Iterable[str]
) -> Iterator[tuple[Trace, np.ndarray]]:
    """The trace and the averaged logits of the named sets' evaluation inputs, a batch at a time."""
    for name in names:
        rows = traced.evaluation_rows(name)
        logits = risks.evaluation_logits[name]
        for batch in batches(logits.shape, LOGITS_IN_A_BATCH):
            yield traced.traces[name][rows[batch]], logits[batch]
