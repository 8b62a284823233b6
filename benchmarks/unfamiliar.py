"""Unfamiliar images against test images: the monitor and its rivals. See docs/monitor.md."""

import argparse
import copy

import numpy as np
import pandas as pd
from _rivals import Inputs, tuned_rivals
from _subjects import Subject, arguments, keep, subjects, unfamiliar

from neuroprofile import Monitor, Trace
from neuroprofile.arrays import end_to_end
from neuroprofile.data.dataset import Split
from neuroprofile.stats.detection import auroc, contest

FAMILIAR, _TUNING_IMAGES = "familiar", 500


def main(subject: Subject, options: argparse.Namespace) -> None:
    sets = {FAMILIAR: (subject.held_out, subject.judged)} | unfamiliar(subject, options.design)
    others, train, labels = [*sets][1:], subject.net.trace(subject.train.images), subject.train.labels
    tuning, sample = _traced(subject, {name: pair[0][:_TUNING_IMAGES] for name, pair in sets.items()})

    def mean_auroc(scores: np.ndarray) -> float:
        return float(np.mean([auroc(scores[tuning == FAMILIAR], scores[tuning == name]) for name in others]))

    rivals = tuned_rivals(subject, train, sample, mean_auroc)
    names, inputs = _traced(subject, {name: pair[1] for name, pair in sets.items()})
    ours = {"monitor": Monitor().fit(train, labels)}
    ours["monitor, no layers"] = Monitor().fit(Trace(train.activations, train.logits), labels)
    ours["monitor, no logits"] = copy.copy(ours["monitor"])
    ours["monitor, no logits"].use_logits = False
    scores = {name: monitor.score(inputs.trace) for name, monitor in ours.items()}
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
    best = results[results.detector.isin(rivals)].sort_values("auroc").groupby("set").tail(1)
    print(subject.name, table.round(4).to_string(), best.round(4).to_string(index=False), sep="\n\n")


def _traced(subject: Subject, sets: dict[str, Split]) -> tuple[np.ndarray, Inputs]:
    images = end_to_end([split.images for split in sets.values()])
    return np.repeat([*sets], [*map(len, sets.values())]), Inputs(images, subject.net.trace(images))


if __name__ == "__main__":
    chosen = arguments(__doc__)
    for each in subjects(chosen):
        main(each, chosen)
