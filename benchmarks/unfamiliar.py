"""Unfamiliar images against test images: the monitor and its rivals. See docs/monitor.md."""

import argparse
import copy

import numpy as np
import pandas as pd
from _rivals import Inputs, tuned_rivals
from _subjects import Subject, arguments, keep, subjects, unfamiliar

from neuroprofile import Monitor, Trace
from neuroprofile.arrays import Array, end_to_end
from neuroprofile.changes.families import REFLECT
from neuroprofile.data.dataset import Split
from neuroprofile.detectors.log_odds import error_log_odds
from neuroprofile.detectors.tuning import tuning_set
from neuroprofile.images.kind import Images
from neuroprofile.stats.detection import auroc, contest
from neuroprofile.study.confidence_baselines import augmented_logits

FAMILIAR, _TUNING_IMAGES = "familiar", 500


def main(subject: Subject, options: argparse.Namespace) -> None:
    sets = {FAMILIAR: (subject.held_out, subject.judged)} | unfamiliar(subject, options.design)
    others, train, labels = [*sets][1:], subject.net.trace(subject.train.images), subject.train.labels
    tuning, sample = _traced(subject, {name: pair[0][:_TUNING_IMAGES] for name, pair in sets.items()})

    def mean_auroc(scores: np.ndarray) -> float:
        return float(np.mean([auroc(scores[tuning == FAMILIAR], scores[tuning == name]) for name in others]))

    rivals = tuned_rivals(subject, train, sample, mean_auroc)
    names, inputs = _traced(subject, {name: pair[1] for name, pair in sets.items()})
    untuned, examples = Monitor().fit(train, labels), tuning_set(Images, subject.held_out, 0)
    traced = subject.net.trace(examples.images)
    monitor = copy.copy(untuned).learn(examples, traced, _in_view(subject, examples.images, traced))
    viewed = _in_view(subject, inputs.images, inputs.trace)
    scores = {
        "monitor": monitor.score(inputs.trace, viewed),
        "monitor, no view": copy.copy(untuned).learn(examples, traced).score(inputs.trace),
        "monitor, untuned": untuned.score(inputs.trace),
        "confidence in the view": error_log_odds(viewed),
    }
    ours = [*scores][:3]
    scores |= {name: score(inputs) for name, score in rivals.items()}
    results = contest(
        pd.DataFrame(scores).assign(set=names, source=range(len(names))),
        detectors=[*scores],
        negatives=dict.fromkeys(others, FAMILIAR),
        mean_of=others,
        reference="monitor",
        seed=0,
    )
    keep(results, "unfamiliar", subject, options.out)
    table = results.pivot(index="detector", columns="set", values="auroc").sort_values(
        "mean", ascending=False
    )
    best = results[~results.detector.isin(ours)].sort_values("auroc").groupby("set").tail(1)
    print(subject.name, table.round(4).to_string(), best.round(4).to_string(index=False), sep="\n\n")


def _in_view(subject: Subject, images: Array, trace: Trace) -> np.ndarray:
    """The logits, averaged with those of the view that an audit usually takes."""
    return (trace.logits + augmented_logits(subject.net, images, ["flip and shift"], REFLECT)[0]) / 2


def _traced(subject: Subject, sets: dict[str, Split]) -> tuple[np.ndarray, Inputs]:
    images = end_to_end([split.images for split in sets.values()])
    return np.repeat([*sets], [*map(len, sets.values())]), Inputs(images, subject.net.trace(images))


if __name__ == "__main__":
    chosen = arguments(__doc__)
    for each in subjects(chosen):
        main(each, chosen)
