"""Whether errors can be told from correct predictions: the error model, its thresholds, and a watch on each family."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows
from neuroprofile.audit.cache import StepCache
from neuroprofile.audit.findings import Findings
from neuroprofile.audit.outcomes import Traced, clean_rows
from neuroprofile.audit.subject import Subject
from neuroprofile.changes.kinds import AS_GIVEN
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.serving.score_log import LOGGED
from neuroprofile.serving.watch import Watch
from neuroprofile.serving.watch.replay import replayed, rows_until_alarm
from neuroprofile.serving.watch.thresholds import Thresholds
from neuroprofile.stats import acceptance
from neuroprofile.stats.estimates import Estimate
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Trace

TOO_FEW_ERRORS = (
    f"An AUROC needs at least {acceptance.FEWEST_OF_A_KIND} wrong predictions, and as many correct ones."
)
WATCH_COLUMNS = [
    "max_error",
    "change",
    "n",
    "fixed_accepted",
    "fixed_wrong",
    "accepted",
    "wrong",
    "alarm_after",
    "fixed_n_wrong",
    "n_wrong",
    "on_alarm",
]
ON_ALARM = "reject"  # as `Audit.watch` does by default


class Risks(NamedTuple):
    """The fitted error model, and what it says of the test inputs.

    The logits here are averaged over its test-time augmentations, which makes them more accurate than the model's own.

    Attributes:
        model: the error model.
        thresholds: the certified threshold on the risk for each target error rate, or 0 where there is none.
        scores: the columns risk and unfamiliarity, for the outcomes of the evaluation part and with their index.
        clean_logits: (test inputs, classes).
        evaluation_logits: by the name of a set in `Traced`, the logits of its inputs in the evaluation part.
    """

    model: ErrorModel
    thresholds: dict[float, float]
    scores: pd.DataFrame
    clean_logits: np.ndarray
    evaluation_logits: dict[str, Array]

    @property
    def max_error(self) -> float:
        """The target error rate that the page reports on: 2% if a threshold is certified for that, and else 5%."""
        return 0.02 if self.thresholds[0.02] else 0.05

    @property
    def threshold(self) -> float:
        """The one for `max_error`."""
        return self.thresholds[self.max_error]


def estimate_risks(subject: Subject, traced: Traced, outcomes: pd.DataFrame, cache: StepCache) -> Risks:
    """Fit an error model on the fitting part of the test set, and score the evaluation part with it."""
    model, fitting_logits = _fit_error_model(subject, traced, cache)
    rows = {name: traced.evaluation_rows(name) for name in traced.copies}
    parts = [(Rows(traced.copies[name].images, rows[name]), traced.traces[name][rows[name]]) for name in rows]
    scores, logits = score_inputs(model, parts, cache, step="risks", traced_in=list(traced.copies))

    ends = np.cumsum([len(each) for each in rows.values()])
    by_set = dict(zip(rows, np.split(logits, ends[:-1]), strict=True))
    clean_logits = np.empty((len(subject.test), subject.dataset.n_classes), np.float32)
    clean_logits[traced.is_fitting] = fitting_logits
    clean_logits[~traced.is_fitting] = by_set.pop(UNCHANGED)
    # Copies, or `logits` would stay in memory with its second copy of the clean inputs' logits.
    evaluation_logits: dict[str, Array] = {name: values.copy() for name, values in by_set.items()}
    evaluation_logits[UNCHANGED] = Rows(clean_logits, rows[UNCHANGED])

    return Risks(
        model=model,
        thresholds=certified_thresholds(model),
        scores=pd.DataFrame(scores, outcomes.index[~outcomes.fitted_on], columns=["risk", "unfamiliarity"]),
        clean_logits=clean_logits,
        evaluation_logits=evaluation_logits,
    )


def certified_thresholds(model: ErrorModel) -> dict[float, float]:
    """`Risks.thresholds`."""
    with warnings.catch_warnings(action="ignore"):  # the page says which targets cannot be certified
        return {max_error: model.threshold(max_error=max_error) for max_error in acceptance.MAX_ERRORS}


def score_inputs(
    model: ErrorModel,
    parts: Sequence[tuple[Array, Trace]],
    cache: StepCache,
    *,
    step: str,
    traced_in: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """Score some traced inputs with the error model, as the cached `step`.

    Args:
        parts: inputs with their trace, in pairs.
        traced_in: the steps that made those traces.

    Returns:
        The risk and the unfamiliarity, (inputs, 2), and the averaged logits, (inputs, classes).
    """

    def score() -> dict[str, np.ndarray]:
        n_inputs = sum(len(inputs) for inputs, _ in parts)
        scores = np.empty((n_inputs, 2))
        logits = np.empty((n_inputs, model.fitted_.encoder.signature.classes), np.float32)
        n_done = 0
        for inputs, trace in parts:
            for batch in trace.signature.batches(inputs.shape):
                scored = model.score_batch(inputs[batch], trace[batch])
                rows = slice(n_done + batch.start, n_done + batch.stop)
                scores[rows] = np.column_stack([scored.scores.risks, scored.scores.unfamiliarity])
                logits[rows] = scored.mean_logits
            n_done += len(inputs)
        return {"scores": scores, "logits": logits}

    arrays = cache.arrays(step, [cache.keys[name] for name in ("error model", *traced_in)], score)
    return arrays["scores"], arrays["logits"]


def measure_risk(outcomes: pd.DataFrame, risks: Risks, seed: int) -> Findings:
    """The risk against plain confidence on the evaluation part: AUROC, thresholds, coverage curves and calibration."""
    evaluated = outcomes[~outcomes.fitted_on]
    # A refitted audit has no fitting part. It sets its thresholds on all inputs, by their out-of-fold risks.
    fitting_part = clean_rows(outcomes[outcomes.fitted_on] if outcomes.fitted_on.any() else outcomes)
    aurocs = acceptance.aurocs(evaluated, seed=seed)
    tables = {
        "aurocs": aurocs,
        "thresholds": acceptance.thresholds(evaluated, fitting_part, risks.thresholds),
        "acceptance": acceptance.curves(evaluated),
        "calibration": acceptance.calibration(evaluated),
    }
    findings = Findings(tables=tables, stored={"errors": risks.model})
    for name in ("auroc", "confidence_auroc", "changed_auroc", "changed_confidence_auroc"):
        findings.figures["errors", name] = Estimate(left_out=TOO_FEW_ERRORS)
    inputs = aurocs.images.map({"unchanged": "", "changed": "changed_"})
    score = aurocs.score.map({"risk": "", "confidence": "confidence_"})
    findings.figures.add(aurocs.assign(inputs=inputs, score=score), "errors.{inputs}{score}auroc", "auroc")
    return findings


def measure_watch(
    subject: Subject, outcomes: pd.DataFrame, risks: Risks, families: Sequence[str]
) -> Findings:
    """Replay each family's copies as a stream, through the fixed threshold and through a watch that gets no labels.

    The table has a row for each stream. `accepted` is the watch's coverage, `wrong` its error rate among accepted
    predictions, and `n_wrong` the number of those errors. The same names with "fixed_" are the fixed threshold's.
    """
    evaluated = outcomes[~outcomes.fitted_on].sample(frac=1, random_state=subject.seed("streams"))
    is_tested = subject.is_tested
    # As in scoring, a prediction of a class without test inputs gets no risk.
    evaluated = evaluated.assign(risk=evaluated.risk.where(is_tested[evaluated.prediction]))
    thresholds = Thresholds(risks.model.held_out_, risks.max_error)
    table = []
    for name in (UNCHANGED, *families):
        stream = evaluated[evaluated.change == name]
        if stream.empty or not risks.threshold:
            continue
        watch = Watch(thresholds, subject.dataset.class_names, tested=is_tested, on_alarm=ON_ALARM)
        played = replayed(watch, stream[list(LOGGED)])
        watch_accepts = played.accepted
        threshold_accepts = stream.risk <= risks.threshold
        table.append(
            {
                "max_error": risks.max_error,
                "change": name,
                "n": len(stream),
                "fixed_accepted": threshold_accepts.mean(),
                "fixed_wrong": (~stream.right[threshold_accepts]).mean(),
                "accepted": watch_accepts.mean(),
                "wrong": (~stream.right[watch_accepts]).mean(),
                "alarm_after": rows_until_alarm(played),
                "fixed_n_wrong": (~stream.right[threshold_accepts]).sum(),
                "n_wrong": (~stream.right[watch_accepts]).sum(),
                "on_alarm": ON_ALARM,
            }
        )
    return Findings(
        tables={"watch": pd.DataFrame(table, columns=WATCH_COLUMNS).astype({"alarm_after": "Int64"})}
    )


def _fit_error_model(subject: Subject, traced: Traced, cache: StepCache) -> tuple[ErrorModel, np.ndarray]:
    """The error model, and the averaged logits of the clean inputs that it was fitted on, (inputs, classes).

    It learns from the copies that are traced already, so it costs few further forward passes.
    """
    fitting_part = subject.test[traced.is_fitting]
    train = (subject.train.images, subject.train.labels) if subject.train else None

    def fit(folder: Path) -> None:
        position_in_part = np.cumsum(traced.is_fitting) - 1
        known = {}
        for name, copies in traced.copies.items():
            renumbered = copies._replace(places=position_in_part[copies.places], trace=traced.traces[name])
            known[name] = renumbered.some(np.flatnonzero(traced.is_fitting[copies.places]))
        model = ErrorModel(
            subject.net,
            changes=subject.families,
            fill=subject.kind.fill,
            seed=subject.seed("errors"),
            views=subject.settings.views,
            size=subject.sizes.errors_size,
        )
        examples, training = model.examples(
            fitting_part.images, fitting_part.labels, train=train, traced=known, train_trace=traced.training
        )
        examples.groups = pd.factorize(subject.groups[traced.is_fitting])[0]
        model.learn(examples, training).save(folder / "errors.npz")
        logits = [examples.encoding(name).logits[: len(fitting_part)] for name in (AS_GIVEN, *model.views_)]
        np.save(folder / "logits.npy", np.mean(logits, axis=0))

    trace_keys = [cache.keys.get(name) for name in (*traced.copies, "training")]
    train_labels = subject.train.labels.tolist() if subject.train else None
    depends_on = subject.settings.views, subject.sizes.errors_size, trace_keys, train_labels
    folder = cache.folder("error model", depends_on, fit)
    return ErrorModel.load(folder / "errors.npz", subject.net), np.load(folder / "logits.npy")
