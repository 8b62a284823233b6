"""The worst case: for a sample of correctly classified inputs, the mildest transformation that makes each one fail."""

import numpy as np
import pandas as pd

from neuroprofile.arrays import end_to_end
from neuroprofile.audit.cache import StepCache
from neuroprofile.audit.findings import Findings, Gallery
from neuroprofile.audit.outcomes import clean_rows
from neuroprofile.audit.subject import Subject
from neuroprofile.changes.copies import in_words
from neuroprofile.changes.search import Failures, search
from neuroprofile.changes.suite import Suite
from neuroprofile.detectors.histograms import ProfileModel, distance_of
from neuroprofile.stats import robustness
from neuroprofile.stats.estimates import share
from neuroprofile.trace import Trace

NOTHING_TO_SEARCH = "The search starts from correctly classified test inputs, and there are none."


def inputs_to_search(subject: Subject, clean: Trace) -> np.ndarray:
    """The ascending positions of a random sample of the test inputs that the model gets right."""
    shuffled = np.random.default_rng(subject.seed("searched")).permutation(len(subject.test))
    is_right = clean.predictions == subject.test.labels
    return np.sort(shuffled[is_right[shuffled]][: subject.sizes.search_size])


def search_family(
    subject: Subject, name: str, positions: np.ndarray, clean: Trace, cache: StepCache
) -> Failures:
    """Search one family, on the test inputs at `positions`. `clean` is the trace of all test inputs."""
    family = subject.families[name]
    tried = subject.test[positions]
    fill = subject.kind.fill
    approximate = name in subject.approximate_families

    def run_search() -> dict[str, np.ndarray]:
        logits = clean.logits[positions]
        found = search(
            subject.net, tried, family, fill=fill, approximate=approximate, logits=logits, keep_images=False
        )
        return {"failed": found.failed, "steps": found.steps, "predictions": found.table.prediction}

    arrays = cache.arrays(f"{name} search", (family, approximate, positions.tolist()), run_search)
    return Failures.of(family, tried, arrays["failed"], arrays["steps"], arrays["predictions"], fill)


def measure_failures(
    subject: Subject, outcomes: pd.DataFrame, positions: np.ndarray, failures: dict[str, Failures]
) -> Findings:
    """Each family's failure rate among the inputs at `positions`, all its failures, and its mildest one to show."""
    tables = [
        found.table.assign(change=name, how=in_words(found.table, found.family))
        for name, found in failures.items()
    ]
    table = pd.concat(tables, ignore_index=True)
    table.insert(1, "file", subject.identify("test", table.source.to_numpy())["file"])
    failing = end_to_end([found.images for found in failures.values()])
    if (excerpts := subject.kind.excerpts(failing)) is not None:
        table.insert(2, "changed_file", excerpts)
    mildest = robustness.mildest(table, clean_rows(outcomes).set_index("source").confidence)
    gallery = Gallery(
        cases=table.loc[mildest],
        before=end_to_end([found.origin.images for found in failures.values()]),
        after=failing,
    )
    findings = Findings(tables={"failures": table}, galleries={"mildest": gallery})
    for name in subject.families:
        rate = share(failures[name].failed, subject.groups[positions], otherwise=NOTHING_TO_SEARCH)
        findings.figures["changes", name, "failure_rate"] = rate
    return findings


def collect_suite(
    subject: Subject, failures: dict[str, Failures], profiles: ProfileModel | None, cache: StepCache
) -> Findings:
    """The failures as a regression suite for `neuroprofile replay`, each with its distance under the `profiles`."""
    inputs = end_to_end([found.images for found in failures.values()])
    trace = cache.trace("failures", [cache.keys[f"{name} search"] for name in failures], inputs)
    distances = distance_of(profiles, trace) if profiles else np.full(len(trace), np.nan)
    ends = np.cumsum([len(found.table) for found in failures.values()])
    by_family = dict(zip(failures, np.split(distances, ends[:-1]), strict=True))
    suite = Suite.collect(failures, by_family, subject.dataset, subject.files["test"]).confirmed(trace.logits)
    kept = suite.held()
    findings = Findings(stored={"suite": kept})
    if len(kept) < len(suite):
        findings.notes.append(
            f"To limit its size, the regression suite in suite.npz keeps only {len(kept):,} of the "
            f"{len(suite):,} failures that the search found."
        )
    return findings
