"""Logs of scores with their true labels, for judging a watch. Each is computed once, and then kept in a folder.

With `design`, every log comes from the first halves of `_subjects.halves`, and otherwise from the second halves.
"""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from _real import DOMAINS, IMAGENET, PACS, SMALL_PHOTOGRAPHS, resnet_20, with_head_for
from _strange_changes import STRANGE
from _subjects import halves, pictures
from scipy.special import expit

from neuroprofile import Classifier, ErrorModel, Preprocess
from neuroprofile.arrays import batches
from neuroprofile.changes.copies import Copies
from neuroprofile.data import load_fashion_mnist
from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.detectors.tuning import NO_CLASS
from neuroprofile.serving.score_log import LOGGED

STREAM_LENGTH = 2000


class Deployment(NamedTuple):
    """A model in use: its held-out record, its target, and its logs on usual inputs and under each shift."""

    name: str
    held_out: HeldOutRecord
    n_classes: int
    max_error: float
    usual: pd.DataFrame
    shifted: dict[str, pd.DataFrame]


def deployments(folder: Path, *, design: bool = False) -> Iterator[Deployment]:
    makers: list[Callable[[bool], list[Deployment]]] = [cifar, rare_class, pacs]
    for make in makers:
        path = folder / f"{make.__name__}{'_design' if design else ''}.pickle"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(make(design)))
        yield from pickle.loads(path.read_bytes())


def logged(errors: ErrorModel, images: Any, labels: Any) -> pd.DataFrame:
    """What a server would log, with the truth beside it."""
    parts = [errors.score_batch(images[rows]).scores for rows in batches(images.shape)]
    table = pd.concat(
        [pd.DataFrame(dict(zip(LOGGED, part, strict=True))) for part in parts], ignore_index=True
    )
    table["label"] = labels
    return table.assign(wrong=table.prediction != table.label)


def mixed(usual: pd.DataFrame, others: pd.DataFrame, share: float) -> pd.DataFrame:
    """As many rows as can be had, of which `share` are the `others`."""
    n_rows = int(min(len(usual) / (1 - share), len(others) / share))
    n_others = round(n_rows * share)
    return pd.concat([usual[: n_rows - n_others], others[:n_others]], ignore_index=True)


def cifar(design: bool) -> list[Deployment]:
    """ResNet-20, with the error model that an audit of 10,000 test images gives it."""
    net = Classifier(resnet_20(), preprocess=Preprocess(**IMAGENET), layers="auto")
    size = Preprocess(resize=32, crop=32)
    held_out, judged = halves(pictures("CIFAR-10-dataset/test", size), design)
    train = pictures("CIFAR-10-dataset/train", size, lazy=True).evenly_by_class(10_000, 0)
    errors = ErrorModel(net, size=500)
    errors.fit(held_out.images, held_out.labels, train=(train.images[:], train.labels))

    usual = logged(errors, judged.images, judged.labels)
    shifted = {}
    for name, family in STRANGE.items():
        copies = Copies.drawn(judged, family, STREAM_LENGTH, "reflect", 1)
        shifted[name] = logged(errors, copies.images, judged.labels[copies.places])
    ood = halves(pictures("CIFAR-100-dataset/test", size, lazy=True), design)[1][:STREAM_LENGTH]
    shifted["CIFAR-100"] = logged(errors, ood.images, NO_CLASS)
    shifted["1 in 6 OOD"] = mixed(usual, shifted["CIFAR-100"], 1 / 6)
    return [Deployment("ResNet-20", errors.held_out_, 10, 0.02, usual, shifted)]


def rare_class(design: bool) -> list[Deployment]:
    """A small network that finds one class of Fashion-MNIST, which makes up 3% of its images and then 10%."""
    import torch
    from sklearn.neural_network import MLPClassifier

    shirt, pullover = 6, 2
    train, _ = load_fashion_mnist()
    rows = np.random.default_rng(0).permutation(len(train.images))
    images = np.asarray(train.images)[rows]
    labels = (np.asarray(train.labels)[rows] == (pullover if design else shirt)).astype(int)
    frame = pd.DataFrame({"label": labels})

    def with_share(part: pd.DataFrame, share: float) -> np.ndarray:
        part = part.reset_index(names="row")
        return mixed(part[part.label == 0], part[part.label == 1], share).row.to_numpy()

    training = with_share(frame[:20_000], 0.03)
    fitted = MLPClassifier([64], max_iter=10, random_state=0)
    fitted.fit(images[training].reshape(len(training), -1) / 255, labels[training])
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    )
    for layer, weights, biases in zip((model[1], model[3]), fitted.coefs_, fitted.intercepts_, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(biases)})

    held_out = with_share(frame[20_000:22_700], 0.03)
    errors = ErrorModel(Classifier(model, preprocess=Preprocess(scale=1 / 255)), size=500)
    errors.fit(images[held_out], labels[held_out])
    logs = []
    for part, share in ((frame[25_000:40_000], 0.03), (frame[40_000:50_000], 0.1)):
        chosen = with_share(part, share)
        logs.append(logged(errors, images[chosen], labels[chosen]))
    return [Deployment("rare class", errors.held_out_, 2, 0.02, logs[0], {"3% to 10%": logs[1]})]


def pacs(design: bool) -> list[Deployment]:
    """ResNet-18 with a head for each domain of PACS, which then meets the other three."""
    sets = {name: halves(pictures(f"{PACS}/{name}", SMALL_PHOTOGRAPHS), False) for name in DOMAINS}
    made = []
    for source, (train, test) in sets.items():
        held_out, judged = halves(test, False)
        errors = ErrorModel(
            with_head_for(train.images, train.labels, SMALL_PHOTOGRAPHS), size=min(318, len(held_out) // 2)
        )
        errors.fit(held_out.images, held_out.labels, train=(train.images, train.labels))
        targets = {name: parts[0 if design else 1] for name, parts in sets.items() if name != source}
        shifted = {name: logged(errors, split.images, split.labels) for name, split in targets.items()}
        usual = logged(errors, judged.images, judged.labels)
        made.append(Deployment(source, errors.held_out_, 7, 0.05, usual, shifted))
    return made


def simulated(n_classes: int, seed: int) -> Deployment:
    """A model with many classes that differ in both scores, and 2,500 held-out inputs. Its risks are calibrated."""
    generator = np.random.default_rng([n_classes, seed])
    offsets = generator.normal(size=(2, n_classes))

    def log_of(n_rows: int) -> pd.DataFrame:
        predictions = generator.integers(n_classes, size=n_rows)
        log_odds, unfamiliarity = offsets[:, predictions] + generator.normal(size=(2, n_rows))
        risks = expit(1.5 * log_odds - 4)
        wrong = generator.random(n_rows) < risks
        table = pd.DataFrame(dict(zip(LOGGED, (risks, unfamiliarity, predictions), strict=True)))
        return table.assign(label=(predictions + wrong) % n_classes, wrong=wrong)

    known = log_of(2500)
    held_out = HeldOutRecord.of(
        RiskScores(*(known[name].to_numpy() for name in LOGGED)), known.label.to_numpy()
    )
    return Deployment(f"{n_classes} classes", held_out, n_classes, 0.02, log_of(50_000), {})
