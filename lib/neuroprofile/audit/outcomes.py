"""The model's predictions on the test inputs and on transformed copies of them, as one table of *outcomes*.

The table has a row for each clean test input, in order, and then for each copy, family by family:

- change: the family's name, or "unchanged" for a clean input.
- images: "unchanged" for a clean input, and "changed" for a copy of any family.
- source, file: the original input's row in the test set as it was loaded, and its file, if it has one.
  For text, file holds the text, and a further column changed_file the transformed text.
- group: the number of the original's group. Rows of one group are not independent, and intervals count them as one.
- label, prediction, right: the true class, the predicted class, and whether they agree.
- was_right: whether the original, before the transformation, is predicted correctly.
- confidence, doubt: the predicted class's probability p, and log((1 - p) / p), compressed where it is extreme.
- strength, how: the size of the transformation, and the transformation in words.
- fitted_on: whether the original is in the *fitting part* of the test set (never the network's own
  training set), from which the error model, the monitor and the thresholds learn. They are evaluated on the other
  inputs and their copies, the *evaluation part*. A refitted audit evaluates on all inputs, by their out-of-fold risks.

Later steps add three columns, for the evaluation part:

- risk: the error model's probability that the prediction is wrong.
- unfamiliarity: the Mahalanobis distance to the nearest class, in standard deviations above that of clean inputs.
- p_value: the monitor's. It is small for an input whose activations are unusual for its predicted class.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Rows, batches, end_to_end
from neuroprofile.audit.cache import StepCache
from neuroprofile.audit.findings import Gallery
from neuroprofile.audit.subject import Subject
from neuroprofile.changes.copies import Copies, in_words
from neuroprofile.detectors.log_odds import error_log_odds
from neuroprofile.stats.robustness import UNCHANGED
from neuroprofile.trace import Trace

MAX_FITTING_INPUTS = 5000  # otherwise half of the test set; this bounds the time and memory of fitting
# A softmax makes several float64 copies of its logits, so it gets at most this many at a time. They take 4 MB.
LOGITS_IN_A_BATCH = 2**19


class Traced(NamedTuple):
    """The inputs that an audit measures on, with the model's traces.

    Attributes:
        copies: the clean test inputs under `UNCHANGED`, and then each family's copies, in the order of the outcomes.
        traces: the trace of each of those sets.
        training: the trace of the training inputs, if there are any.
        is_fitting: (test inputs,), a mask of the fitting part.
    """

    copies: dict[str, Copies]
    traces: dict[str, Trace]
    training: Trace | None
    is_fitting: np.ndarray

    def evaluation_rows(self, name: str) -> np.ndarray:
        """The positions in one set of those inputs that belong to the evaluation part."""
        return np.flatnonzero(~self.is_fitting[self.copies[name].places])

    def gallery(self, outcomes: pd.DataFrame) -> Gallery:
        """Of some rows of the outcomes, which have kept their index."""
        originals = np.concatenate([copies.places for copies in self.copies.values()])
        before = Rows(self.copies[UNCHANGED].images, originals)
        after = end_to_end(
            [Rows(copies.images, np.arange(len(copies.places))) for copies in self.copies.values()]
        )
        return Gallery(cases=outcomes, before=before, after=after)


def trace_inputs(subject: Subject, cache: StepCache) -> Traced:
    """Draw the transformed copies, and trace them, the clean test inputs and the training inputs.

    The copies depend on the seed and not on the model, so that another model can be given exactly the same ones.
    """
    test = subject.test
    copies = {UNCHANGED: Copies.unchanged(test)}
    traces = {UNCHANGED: cache.trace(UNCHANGED, None, test.images)}
    for name, family in subject.families.items():
        seed = subject.seed(f"copies {name}")
        copies[name] = Copies.drawn(
            test, family, subject.sizes.copies, subject.kind.fill, seed, subject.stand_ins
        )
        traces[name] = cache.trace(name, family, copies[name].images)
    training = (
        cache.trace("training", subject.hashes["train"], subject.train.images) if subject.train else None
    )
    fitting_share = min(0.5, MAX_FITTING_INPUTS / len(test))
    is_fitting = stratified_mask(test.labels, fitting_share, subject.seed("parts"), subject.groups)
    if subject.origin:
        is_fitting[:] = False
    return Traced(copies=copies, traces=traces, training=training, is_fitting=is_fitting)


def outcome_table(subject: Subject, traced: Traced) -> pd.DataFrame:
    """The table that this module's docstring describes."""
    test = subject.test
    clean_is_right = traced.traces[UNCHANGED].predictions == test.labels
    tables = []
    for name, copies in traced.copies.items():
        trace = traced.traces[name]
        originals = copies.places
        parts = list(batches(trace.logits.shape, LOGITS_IN_A_BATCH))
        columns = {
            "change": name,
            **subject.identify("test", test.rows[originals]),
            "group": subject.groups[originals],
            "label": test.labels[originals],
            "prediction": trace.predictions,
            "right": trace.predictions == test.labels[originals],
            "confidence": np.concatenate([trace[part].probabilities.max(axis=1) for part in parts]),
            "strength": copies.changes.strength,
            "how": "" if name == UNCHANGED else in_words(copies.changes, subject.families[name]),
            "was_right": clean_is_right[originals],
            "images": UNCHANGED if name == UNCHANGED else "changed",
            "fitted_on": traced.is_fitting[originals],
            "doubt": np.concatenate([error_log_odds(trace.logits[part]) for part in parts]),
        }
        if excerpts := subject.kind.excerpts(copies.images):
            columns["changed_file"] = "" if name == UNCHANGED else excerpts
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def clean_rows(outcomes: pd.DataFrame) -> pd.DataFrame:
    """The outcomes of the clean test inputs."""
    return outcomes[outcomes.change == UNCHANGED]


def stratified_mask(
    labels: np.ndarray, share: float, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """A random mask that holds this share of every class, as nearly as possible.

    With `groups`, it is that share of the groups. A group is taken whole, and counts under its first input's label.
    """
    if groups is not None:
        _, first_inputs, group_of_input = np.unique(groups, return_index=True, return_inverse=True)
        return stratified_mask(labels[first_inputs], share, seed)[group_of_input]
    # Systematic sampling: evenly spaced inputs, from a list that is sorted by class and shuffled within each.
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    positions = (np.arange(math.ceil(share * len(labels))) / share).astype(int).clip(max=len(labels) - 1)
    return np.isin(np.arange(len(labels)), order[positions])
