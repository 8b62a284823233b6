"""The risk against its baselines on natural shifts: a head for each domain of PACS meets the others.

docs/errors.md has the results. Each set is halved as in _subjects.py, and the design saw only first halves.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from _real import DOMAINS, PACS, SMALL_PHOTOGRAPHS, with_head_for
from _rivals import Inputs, tuned_rivals
from _subjects import Subject, halves, pictures
from scipy.special import logit
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from neuroprofile import ErrorModel, Trace
from neuroprofile.arrays import Rows, batches, evenly
from neuroprofile.detectors.log_odds import error_log_odds, log_odds_against
from neuroprofile.stats.detection import auroc
from neuroprofile.trace import joined


def risk_and_logits(errors: ErrorModel, images: Any) -> tuple[dict[str, np.ndarray], Trace]:
    """The scores that the error model's forward passes give, and the images' trace."""
    scored = [errors.score_batch(images[part]) for part in batches(images.shape)]
    trace = joined([each.trace for each in scored])
    mean_logits = np.concatenate([each.mean_logits for each in scored])
    scores = {
        "risk": logit(np.concatenate([each.scores.risks for each in scored])),
        "confidence": error_log_odds(trace.logits),
        "mean logits": log_odds_against(mean_logits, trace.predictions),
    }
    return scores, trace


def pacs() -> pd.DataFrame:
    """A row for each source, target and score."""
    sets = {name: halves(pictures(f"{PACS}/{name}", SMALL_PHOTOGRAPHS), False) for name in DOMAINS}
    table = []
    for source, (train, test) in sets.items():
        net = with_head_for(train.images, train.labels, SMALL_PHOTOGRAPHS)
        held, judged = halves(test, False)
        errors = ErrorModel(net, size=min(318, len(held) // 2))
        examples = errors.examples(held.images, held.labels, train=(train.images, train.labels))
        errors.learn(*examples)
        rivals = _rivals(Subject(source, net, train, held, judged, []), examples[0])
        for target in DOMAINS:
            split = judged if target == source else sets[target][1]
            scores, trace = risk_and_logits(errors, split.images)
            scores |= {name: np.asarray(score(Inputs(None, trace))) for name, score in rivals.items()}
            wrong = trace.predictions != split.labels
            for name, values in scores.items():
                augrc = wrong[np.argsort(values, kind="stable")].cumsum().mean() / len(wrong)
                figures = {"auroc": auroc(values[~wrong], values[wrong]), "augrc": augrc}
                table.append({"source": source, "target": target, "score": name, **figures})
    return pd.DataFrame(table)


def _rivals(subject: Subject, held: Any) -> dict[str, Any]:
    """Tuned on the held-out images and their copies, as the risk is. Half of those are the neighbours."""
    net, rows = subject.net, np.array(evenly(range(len(held.labels)), 2000))
    trace, train = net.trace(Rows(held.inputs, rows)), net.trace(subject.train.images)
    wrong, tuning = trace.predictions != held.labels[rows], held.originals[rows] % 2 == 0
    sample = Inputs(None, trace[tuning])

    def measure(scores: np.ndarray) -> float:
        return auroc(scores[~wrong[tuning]], scores[wrong[tuning]])

    def best(options: Iterator[Any]) -> Any:
        return max(options, key=lambda score: measure(score(sample)))

    def over_norm(p: int) -> Any:
        def score(inputs: Inputs) -> np.ndarray:
            centred = inputs.trace.logits - inputs.trace.logits.mean(axis=1, keepdims=True)
            return -centred.max(axis=1) / (np.linalg.norm(centred, p, axis=1) if p else 1)

        return score

    known = normalize(np.vstack([train.activations, trace.activations[~tuning]]))
    is_wrong = np.append(train.predictions != subject.train.labels, wrong[~tuning])
    kinds = [NearestNeighbors().fit(known[mask]) for mask in (~is_wrong, is_wrong)]

    def right_less_wrong(k: int, weight: float) -> Any:
        def score(inputs: Inputs) -> np.ndarray:
            profiles, top = normalize(inputs.trace.activations), np.sort(inputs.trace.logits, axis=1)
            near, far = (np.log(x.kneighbors(profiles, k)[0] + 1e-9).mean(axis=1) for x in kinds)
            return near - far - weight * (top[:, -1] - top[:, -2])

        return score

    return tuned_rivals(subject, train, sample, measure) | {
        # Cattelan and Silva's, and that of arXiv 2505.15008, both in our own implementation.
        "logit over its p-norm": best(over_norm(p) for p in range(11)),
        "right less wrong": best(right_less_wrong(k, w) for k in (1, 5, 25) for w in (0, 0.01, 0.03, 0.1)),
    }


def by_target(contest: pd.DataFrame) -> pd.DataFrame:
    """Each score's mean over the sources. Cartoons served for the design, so they are not in "reported"."""
    shifted = contest[contest.source != contest.target]
    table = pd.concat([shifted, shifted[shifted.target != "cartoon"].assign(target="reported")])
    from_photographs = shifted[(shifted.source == "photo") & (shifted.target != "cartoon")]
    table = pd.concat([table, from_photographs.assign(target="from photo")])
    return table.pivot_table(["auroc", "augrc"], "score", "target").sort_values(("augrc", "reported"))


if __name__ == "__main__":
    print(by_target(pacs()).round(3).to_string())
