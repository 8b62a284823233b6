"""The steps of an audit, in order, from a checked model and test set to the content of audit.json."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neuroprofile.audit.cache import StepCache
from neuroprofile.audit.comparison import EarlierAudit
from neuroprofile.audit.figures import Figures
from neuroprofile.audit.findings import Findings
from neuroprofile.audit.measures import accuracy, differences, failures, monitoring, refitting, risk, subsets
from neuroprofile.audit.outcomes import outcome_table, trace_inputs
from neuroprofile.audit.subject import Subject
from neuroprofile.display import progress
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.storage.folder import Outputs


def measurements(subject: Subject, earlier: EarlierAudit | None, cache: StepCache) -> Iterator[Findings]:
    """Take every measurement, and yield its findings.

    A new measurement is one more `yield` here. To let users gate one of its figures, list that in `figures.RANGES`.
    """
    origin = subject.origin

    # 1. Predict: on the clean test inputs, and on copies of them under random transformations.
    traced = trace_inputs(subject, cache)
    outcomes = outcome_table(subject, traced)
    overall = accuracy.measure_accuracy(outcomes, accuracy.without_effect(traced))
    worst_first = overall.tables["changes"].change.tolist()
    yield overall
    yield accuracy.measure_classes(outcomes, subject.dataset.class_names)
    yield accuracy.measure_confident_errors(outcomes, traced)

    # 2. Search for the mildest transformation that breaks a correct prediction.
    clean = traced.traces[UNCHANGED]
    searched = failures.inputs_to_search(subject, clean)
    found = {name: failures.search_family(subject, name, searched, clean, cache) for name in worst_first}
    if found:
        yield failures.measure_failures(subject, outcomes, searched, found)

    # 3. Learn the risk that a prediction is wrong on one part of the test set, and evaluate it on the other.
    if origin:
        risks = refitting.estimate_risks(subject, origin, traced, cache)
        yield refitting.measure_refit(subject, origin, outcomes.join(risks.scores))
    else:
        risks = risk.estimate_risks(subject, traced, outcomes, cache)
    scored = outcomes.join(risks.scores)
    yield risk.measure_risk(scored, risks, subject.seed("bootstrap"))
    yield risk.measure_watch(subject, scored, risks, worst_first)

    # 4. Look for the subsets of the test set in which errors gather.
    yield subsets.measure_class_acceptance(subject, scored, risks)
    if len(subject.slices):
        yield subsets.measure_slices(scored, subject.slices, risks)
    yield subsets.measure_weak_spots(subject, traced, outcomes)
    yield subsets.measure_labels(traced, outcomes, risks)

    # 5. Fit the monitor, which flags unusual activations, and see what gets past it.
    # In a refit it has seen the evaluation part, so it cannot be judged there.
    for_monitor = refitting.with_part_for_monitor(subject, traced) if origin else traced
    detectors = monitoring.fit_detectors(subject, for_monitor, risks, cache)
    scores = monitoring.monitor_scores(None if origin else detectors.monitor, traced, risks)
    scored = scored.join(scores.p_value)
    yield Findings(tables={"outcomes": scored})
    yield monitoring.detectors_to_store(subject, for_monitor, detectors)
    yield monitoring.measure_missed_failures(traced, scored, risks)
    if subject.unfamiliar:
        with_novelty = scored.join(scores.novelty)
        yield monitoring.measure_ood_detection(
            subject, subject.unfamiliar, traced, with_novelty, risks, detectors.monitor, cache
        )

    # 6. Compare with an earlier model, and keep the failures for testing a later one.
    if earlier:
        yield differences.measure_differences(traced, earlier.paired(outcomes), subject.slices)
    if found:
        yield failures.collect_suite(subject, found, detectors.profiles, cache)


def measure(subject: Subject, earlier: EarlierAudit | None, folder: Path, outputs: Outputs) -> dict[str, Any]:
    """Take the `measurements`, write their tables to `outputs`, and return the content of audit.json without gates."""
    figures = Figures()
    notes = list(subject.notes)
    warnings = subject.warnings
    facts: dict[str, Any] = {}
    fallback = None
    with progress("Auditing", _count_cached_steps(subject), "steps") as bar:
        cache = StepCache(folder, subject, bar)
        for findings in measurements(subject, earlier, cache):
            findings.write(outputs, subject.kind, subject.dataset.class_names)
            figures.update(findings.figures)
            facts |= findings.facts
            notes += findings.notes
            warnings += findings.warnings
            if "errors" in findings.stored:
                fallback = findings.stored["errors"].fallback_
    if cache.reused:
        print(f"Kept from an earlier audit: {', '.join(cache.reused)}.", file=sys.stderr)
    outputs.write("figures", figures.table())

    document = figures.document()
    document |= subject.facts
    for key, entries in facts.items():
        document[key] = document[key] | entries if key in document else entries
    document["kind"] = subject.kind.name
    document["model"] = subject.dataset.model_name
    document["test"] = subject.dataset.name
    document["warnings"] = warnings
    document["untested"] = subsets.untested(subject)
    if earlier:
        document["compared_with"] = earlier.model_name
    return document | {"notes": notes, "fallback": fallback}


def _count_cached_steps(subject: Subject) -> int:
    """For the progress bar."""
    if subject.origin:
        return 2  # tracing the inputs, and refitting the error model
    count = 3  # tracing the clean inputs, fitting the error model, and scoring with it
    if subject.families:
        count += 2 * len(subject.families) + 1  # a trace and a search for each, and tracing the failures
    if subject.train:
        count += 1
    if subject.unfamiliar:
        count += 2
    return count
