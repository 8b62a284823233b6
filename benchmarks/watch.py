"""The watch on streams that shift, and the risk against its rivals on natural shifts. See docs/watch.md.

Each set is halved as in _subjects.py. The design saw only first halves, and every stream comes from a second.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from _real import DOMAINS, IMAGENET, PACS, SMALL_PHOTOGRAPHS, resnet_20, with_head_for
from _rivals import Inputs, tuned_rivals
from _strange_changes import STRANGE
from _subjects import Subject, halves, pictures
from scipy.special import logit
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from neuroprofile import Classifier, ErrorModel, Preprocess, Trace
from neuroprofile.arrays import Rows, batches, evenly
from neuroprofile.changes.copies import Copies
from neuroprofile.detectors.held_out import RiskScores
from neuroprofile.detectors.log_odds import error_log_odds, log_odds_against
from neuroprofile.detectors.shift import Shift
from neuroprofile.serving.score_log import LOGGED
from neuroprofile.serving.watch import WINDOW, Watch
from neuroprofile.serving.watch.replay import replayed
from neuroprofile.stats.acceptance import safe_threshold
from neuroprofile.stats.detection import auroc
from neuroprofile.trace import joined

REPEATS, LONG_STREAMS, FALL = 10, 60, 0.15


def logged(errors: ErrorModel, images: Any, labels: Any) -> tuple[pd.DataFrame, Trace]:
    """What a server would log, with the truth beside it."""
    tables, traces = [], []
    for part in batches(images.shape):
        evidence, logits, trace = errors.score_batch(images[part])
        traces.append(trace)
        tables.append(pd.DataFrame(dict(zip(LOGGED, evidence, strict=True))))
        tables[-1]["mean logits"] = log_odds_against(logits, evidence.predictions)
    table = pd.concat(tables, ignore_index=True).assign(label=labels)
    return table.assign(wrong=table.prediction != table.label), joined(traces)


def new_watch(errors: ErrorModel, max_error: float) -> Watch:
    return Watch(
        errors.held_out_, max_error, np.ones(errors.held_out_.predictions.max() + 1, bool), pd.DataFrame
    )


def streamed(
    errors: ErrorModel, max_error: float, usual: pd.DataFrame, rows: pd.DataFrame
) -> dict[str, float]:
    """The means over some shuffles of `rows`, each after usual images."""
    taken, delays = [], []
    for seed in range(REPEATS):
        before, stream = usual.sample(WINDOW, random_state=seed), rows.sample(frac=1, random_state=seed)
        accepted, rung = replayed(new_watch(errors, max_error), before, stream)
        taken.append(stream.wrong[accepted])
        delays.append(rung or np.inf)
    fixed, wrong = rows.wrong[rows.risk <= errors.held_out_.threshold(max_error)], pd.concat(taken)
    rates = rows.sort_values("risk").wrong.expanding().mean().to_numpy()
    estimate = Shift(errors.held_out_, RiskScores(*(rows[name].to_numpy() for name in LOGGED))).accuracy()
    return {
        **{"accuracy": 1 - rows.wrong.mean(), **estimate._asdict()},
        **{"fixed": len(fixed) / len(rows), "fixed_wrong": fixed.mean()},
        **{"accepted": len(wrong) / REPEATS / len(rows), "wrong": wrong.mean()},
        "best": np.max(np.flatnonzero(rates <= max_error) + 1, initial=0) / len(rows),
        **{"alarm": np.median(delays), "latest_alarm": max(delays)},
    }


def cifar() -> tuple[pd.DataFrame, dict[str, float]]:
    """ResNet-20, with the error model that an audit of 10,000 test images gives it."""
    net, size = (
        Classifier(resnet_20(), preprocess=Preprocess(**IMAGENET), layers="auto"),
        Preprocess(resize=32, crop=32),
    )
    held, judged = halves(pictures("CIFAR-10-dataset/test", size), False)
    train = pictures("CIFAR-10-dataset/train", size, lazy=True).evenly_by_class(10_000, 0)
    errors = ErrorModel(net, size=500).fit(held.images, held.labels, train=(train.images[:], train.labels))
    usual = logged(errors, judged.images, judged.labels)[0]
    sets = {"unchanged": usual}
    for name, family in STRANGE.items():
        copies = Copies.drawn(judged, family, 3000, "reflect", 1)
        sets[name] = logged(errors, copies.images, judged.labels[copies.places])[0]
    for name, folder in {"CIFAR-100": "CIFAR-100-dataset/test", "textures": "DeepTexture/images"}.items():
        sets[name] = logged(errors, halves(pictures(folder, size, lazy=True), False)[1][:2000].images, -1)[0]
    sets["noise"] = logged(errors, np.random.default_rng(1).integers(256, size=(1000, 32, 32, 3)), -1)[0]
    for name in (*STRANGE, "CIFAR-100"):  # thinned with usual images, until accuracy falls by just that much
        if (share := FALL / (sets[name].wrong.mean() - usual.wrong.mean())) <= 1:
            parts = (
                x.sample(round(2000 * part), random_state=0)
                for x, part in ((sets[name], share), (usual, 1 - share))
            )
            sets[f"some {name}"] = pd.concat(parts, ignore_index=True)
    table = pd.DataFrame({name: streamed(errors, 0.02, usual, rows) for name, rows in sets.items()}).T
    long = (usual.sample(10_000, replace=True, random_state=seed) for seed in range(LONG_STREAMS))
    facts: dict[str, Any] = {
        "false alarms": np.mean([bool(replayed(new_watch(errors, 0.02), usual[:0], x)[1]) for x in long])
    }
    watch, said = new_watch(errors, 0.02), set()
    for start in range(0, len(usual), 25):
        watch.add(usual.sort_values("label", kind="stable")[start : start + 25])
        said.add(watch.status().alarm)
    facts["other alarms, class by class"] = sum("Risks" in alarm or "unfamiliar" in alarm for alarm in said)
    draws = (usual.sample(2500, replace=True, random_state=seed) for seed in range(200))
    limits = (safe_threshold(x.risk.to_numpy(), x.wrong.to_numpy(), 0.02) or 0 for x in draws)
    return table, facts | {
        "thresholds that miss": np.mean([usual.wrong[usual.risk <= x].mean() > 0.02 for x in limits])
    }


def pacs() -> tuple[pd.DataFrame, pd.DataFrame]:
    """A head for each domain in turn. The streams of the others, and the contest on them."""
    sets = {name: halves(pictures(f"{PACS}/{name}", SMALL_PHOTOGRAPHS), False) for name in DOMAINS}
    streams, contest = {}, list[dict[str, Any]]()
    for source, (train, test) in sets.items():
        net, (held, judged) = (
            with_head_for(train.images, train.labels, SMALL_PHOTOGRAPHS),
            halves(test, False),
        )
        errors = ErrorModel(net, size=min(318, len(held) // 2))
        examples = errors.examples(held.images, held.labels, train=(train.images, train.labels))
        errors.learn(*examples)
        rivals = _rivals(Subject(source, net, train, held, judged, []), examples[0])
        usual = None
        for target, split in ({source: judged} | {x: sets[x][1] for x in DOMAINS if x != source}).items():
            rows, trace = logged(errors, split.images, split.labels)
            usual = rows if usual is None else usual
            streams[source, target] = streamed(errors, 0.05, usual, rows)
            scores = {
                "risk": logit(rows.risk),
                "confidence": error_log_odds(trace.logits),
                "mean logits": rows["mean logits"],
            }
            for name, x in (
                scores | {name: score(Inputs(None, trace)) for name, score in rivals.items()}
            ).items():
                wrong, x = rows.wrong.to_numpy(), np.asarray(x)
                augrc = wrong[np.argsort(x, kind="stable")].cumsum().mean() / len(wrong)
                figures = {"auroc": auroc(x[~wrong], x[wrong]), "augrc": augrc}
                contest.append({"source": source, "target": target, "score": name, **figures})
    return pd.DataFrame(streams).T, pd.DataFrame(contest)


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
    print(
        *(pd.DataFrame(x, index=None if hasattr(x, "index") else [0]).round(3).to_string() for x in cifar()),
        sep="\n",
    )
    streams, contest = pacs()
    print(streams.round(3).to_string(), by_target(contest).round(3).to_string(), sep="\n")
