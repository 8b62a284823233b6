"""Where errors gather: in classes, in the slices that the user named, in weak spots, and in doubtful labels."""

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches, evenly
from neuroprofile.audit.exclusions import empty_slices
from neuroprofile.audit.findings import GALLERY_SIZE, Findings
from neuroprofile.audit.measures.risk import Risks
from neuroprofile.audit.outcomes import Traced, clean_rows, stratified_mask
from neuroprofile.audit.subject import Subject
from neuroprofile.detectors.error_model.encoding import Embedding
from neuroprofile.detectors.error_model.model import EMBEDDING_SAMPLE_SIZE
from neuroprofile.stats import class_acceptance, slices
from neuroprofile.stats.label_noise import doubtful_labels
from neuroprofile.stats.robustness import UNCHANGED

NONE_IN_A_SLICE = "No threshold on the risk is certified, or the slice has no input that this figure counts."
NONE_IN_A_CLASS = (
    "No threshold on the risk is certified, or the evaluation split has no input that this figure counts."
)


def measure_class_acceptance(subject: Subject, outcomes: pd.DataFrame, risks: Risks) -> Findings:
    """Each class's coverage, errors and misses at the fixed threshold, on the clean inputs of the evaluation part."""
    clean = clean_rows(outcomes)
    class_names = subject.dataset.class_names
    # As in scoring, a prediction of a class without test inputs is never accepted.
    clean = clean.assign(accepted=(clean.risk <= risks.threshold) & subject.is_tested[clean.prediction])
    evaluated = clean[~clean.fitted_on & (risks.threshold > 0)]
    table = class_acceptance.by_class(evaluated, len(class_names), risks.max_error)
    findings = Findings(tables={"class_acceptance": table.assign(max_error=risks.max_error)})
    named = table.assign(name=class_names)
    for measure in class_acceptance.MEASURES:
        findings.figures.add(named, "classes.{name}." + measure, measure, otherwise=NONE_IN_A_CLASS)
    return findings


def measure_slices(outcomes: pd.DataFrame, columns: pd.DataFrame, risks: Risks) -> Findings:
    """Accuracy, coverage and selective risk for each value of the user's `columns`, which are indexed by source."""
    table = slices.by_slice(outcomes, columns, risks.threshold)
    findings = Findings(tables={"slices": table.assign(max_error=risks.max_error)})
    for name in slices.MEASURES:
        findings.figures.add(table, "slices.{column}.{slice}." + name, name, otherwise=NONE_IN_A_SLICE)
    for row in table.itertuples():
        findings.figures.counts["slices", row.column, row.slice] = row.n
    findings.figures.add_worst(table, "worst_slice", "accuracy")
    return findings


def measure_weak_spots(subject: Subject, traced: Traced, outcomes: pd.DataFrame) -> Findings:
    """Subsets with more errors than their classes explain: found on half of the inputs, and confirmed on the rest.

    The candidates are the extremes of the inputs' traits, such as brightness, and clusters of their activations.
    """
    clean = clean_rows(outcomes)
    seed = subject.seed("spots")
    is_discovery = stratified_mask(subject.test.labels, 0.5, seed, subject.groups)
    activations = traced.traces[UNCHANGED].activations
    embedding = Embedding.fit(activations[evenly(range(len(activations)), EMBEDDING_SAMPLE_SIZE)], seed)
    embedded = np.vstack([embedding.of(activations[part]) for part in batches(activations.shape)])
    traits = subject.kind.traits(subject.test, subject.original_sizes)
    candidates = list(slices.candidates(traits, embedded, is_discovery, seed))
    spots, masks = slices.weak_spots(clean, candidates, is_discovery)

    spots = spots.join(slices.typical_traits(traits, masks))

    # A spot's accuracy comes from the confirmation half alone, so the list of its members marks that half.
    clean = clean.assign(half=np.where(is_discovery, "discovery", "confirmation"))
    by_spot = [clean[mask].assign(spot=number) for number, mask in enumerate(masks, start=1)]
    members = pd.concat(by_spot) if by_spot else clean.head(0).assign(spot=0)
    listed = members[["spot", "source", "file", "label", "prediction", "right", "half"]]
    findings = Findings(tables={"weak_spots": spots, f"weak_spot_{subject.kind.noun}s": listed})
    for number, errors in members[~members.right].groupby("spot"):
        findings.galleries[f"weak_spot_{number}"] = traced.gallery(
            errors.loc[evenly(errors.index, GALLERY_SIZE)]
        )
    return findings


def measure_labels(traced: Traced, outcomes: pd.DataFrame, risks: Risks) -> Findings:
    """All test inputs, ranked by the probability that their label is wrong."""
    clean = clean_rows(outcomes)
    table = clean[["source", "file", "label"]].join(
        doubtful_labels(risks.clean_logits, clean.label.to_numpy())
    )
    table = table.sort_values("suspicion", ascending=False, kind="stable")
    shown = table[table.suspicion > 0.5].head(2 * GALLERY_SIZE)
    gallery = traced.gallery(shown.assign(prediction=shown.likelier, how=""))
    return Findings(tables={"doubtful_labels": table}, galleries={"most_doubtful": gallery})


def untested(subject: Subject) -> dict[str, list[str]]:
    """The names of the classes, and of the slices, that have no test input."""
    names = subject.dataset.class_names
    # The outputs before the first label, such as a background, are no classes of the test set.
    first_class = max(0, subject.settings.label_offset or 0)
    classes = np.setdiff1d(range(first_class, len(names)), subject.test.labels)
    slice_names = [f"{column}.{value}" for column, value in empty_slices(subject.slices, subject.test.rows)]
    return {"classes": [names[label] for label in classes], "slices": slice_names}
