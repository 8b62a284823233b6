"""All that an error model has learnt, and the validation that decides whether it is better than confidence."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array
from neuroprofile.changes.sampling import UNCHANGED
from neuroprofile.detectors.errors.examples import Examples
from neuroprofile.detectors.errors.guarantees import FEWEST_WRONG, Record
from neuroprofile.detectors.errors.learner import Learner
from neuroprofile.detectors.errors.lessons import CONFIDENCE, UNCHANGED_SHARE, Lessons, evidence, oddness
from neuroprofile.detectors.errors.opinions import Opinions
from neuroprofile.detectors.errors.reading import Reading
from neuroprofile.detectors.errors.viewer import Viewer
from neuroprofile.detectors.errors.views import AS_GIVEN, VIEWS, helpful_views
from neuroprofile.stats.detection import auroc


class Judge(NamedTuple):
    """`fallback` is why the risk is only calibrated confidence, or empty."""

    viewer: Viewer
    views: list[str]
    opinions: Opinions
    learner: Learner
    record: Record
    validation: pd.DataFrame
    fallback: str

    @classmethod
    def fit(cls, held: Examples, train: Examples | None, most_views: int, seed: int) -> "Judge":
        tried = {view: held.trial_logits(view) for view in (AS_GIVEN, *VIEWS)} if most_views else {}
        views = helpful_views(tried, held.trial_labels, most_views)
        lessons = Lessons(held, train, views, seed)
        columns, learn_from = lessons.evidence(), np.ones(len(held.labels), bool)
        risks, odd = lessons.unseen_risk(columns, learn_from), oddness(columns)
        for rows, without in lessons.left_out_in_turn():
            risks[rows] = lessons.unseen_risk(without, ~rows)[rows]
        validation = _validation(held.families, lessons.wrong, risks, columns[:, CONFIDENCE])
        if fallback := _why_not(validation, len(np.unique(held.sources[lessons.wrong]))):
            odd = oddness(Lessons(held, train, [], seed).evidence()) if views else odd
            views, columns, learn_from = [], columns[:, [CONFIDENCE]], lessons.unchanged
            risks = lessons.unseen_risk(columns, learn_from)
        families = [np.flatnonzero(held.families == name) for name in validation.change[1:]]
        record = Record.of(risks, lessons.wrong, odd, families)
        learner = lessons.learner(columns, learn_from)
        return cls(held.viewer, views, lessons.opinions(), learner, record, validation, fallback)

    def risk_and_oddness(self, images: Array) -> tuple[np.ndarray, np.ndarray]:
        risks, odd = np.empty(len(images)), np.empty((len(images), len(self.viewer.sketches)))
        for part in self.viewer.signature.batches(images.shape):
            batch = images[part]
            own = self.viewer.read_batch(batch, AS_GIVEN, part.start)
            risks[part], odd[part] = self.weigh(batch, own, part.start)
        return risks, odd

    def weigh(self, batch: np.ndarray, own: Reading, first_row: int) -> tuple[np.ndarray, np.ndarray]:
        """The risk and the oddness of a batch that has been read as given."""
        views = [self.viewer.read_batch(batch, view, first_row) for view in self.views]
        columns = evidence(own, views, self.opinions)
        return self.learner.risk(columns), oddness(columns)


def _validation(
    families: np.ndarray, wrong: np.ndarray, risks: np.ndarray, doubts: np.ndarray
) -> pd.DataFrame:
    table = []
    for name in dict.fromkeys([UNCHANGED, *families.tolist()]):
        rows = families == name
        aurocs = [auroc(scores[rows & ~wrong], scores[rows & wrong]) for scores in (risks, doubts)]
        table.append((name, int(rows.sum()), wrong[rows].mean(), risks[rows].mean(), *aurocs))
    return pd.DataFrame(table, columns=["change", "n", "wrong", "mean_risk", "auroc", "confidence_auroc"])


def _why_not(validation: pd.DataFrame, n_wrong: int) -> str:
    gains = validation.auroc - validation.confidence_auroc
    if n_wrong < FEWEST_WRONG:
        return f"Only {n_wrong} of the held-out images are ever wrong, changed or not"
    if gains.isna().all():
        return "No family has both right and wrong predictions"
    # An AUROC from few errors, or few right answers, counts for little.
    weights = validation.n * validation.wrong * (1 - validation.wrong)
    weights[0] = min(weights[0], UNCHANGED_SHARE * weights.sum())
    gain = (gains * weights).sum() / weights.sum()
    return "" if gain > 0 else f"In validation its AUROC was {-gain:.3f} under that of the model's confidence"
