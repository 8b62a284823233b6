"""The three networks of the contests, each with images to fit on and images to be judged on."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from _real import IMAGENET, RESNET_8, place, resnet_20, with_head_for

from neuroprofile import Classifier, Preprocess, load_images
from neuroprofile.arrays import ValueRange
from neuroprofile.data.dataset import Split
from neuroprofile.study.derived import Noise

# Changed copies for each family. The first is the default; the others are fewer, to bound the time.
SIZES = {"resnet-20": 2000, "resnet-8": 1000, "flowers": 200}


class Subject(NamedTuple):
    """`blocks` are the modules that a rival with gradients reads; none if that is too slow or not PyTorch."""

    name: str
    net: Classifier
    train: Split
    held_out: Split
    judged: Split
    blocks: list[Any]


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--networks", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument(
        "--design", action="store_true", help="leave the images that are reported on untouched"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/contest"), help="the folder for the full tables"
    )
    return parser.parse_args()


def subjects(options: argparse.Namespace) -> Iterator[Subject]:
    for name in options.networks:
        folder, blocks = "CIFAR-10-dataset/{}", []
        if name == "flowers":
            net = Classifier(
                "hf:timm/resnet18.a1_in1k", preprocess=Preprocess(**IMAGENET, resize=146, crop=128)
            )
            folder = "flower_photos/dataset/{}"
        elif name == "resnet-8":
            net = Classifier(place(f"{RESNET_8}/pretrainedResnet.h5"), layers="auto")
        else:
            net = Classifier(resnet_20(), preprocess=Preprocess(**IMAGENET), layers="auto")
            blocks = [net.model.layer1, net.model.layer2, net.model.layer3]
        train = pictures(folder.format("train"), net.preprocess)
        test = pictures(folder.format("val" if name == "flowers" else "test"), net.preprocess)
        net = with_head_for(train.images, train.labels, net.preprocess) if name == "flowers" else net
        yield Subject(name, net, train, *halves(test, options.design), blocks)


def unfamiliar(subject: Subject, design: bool) -> dict[str, tuple[Split, Split]]:
    """Each set's part to tune rivals on, and its part to be judged on."""
    like = subject.train.images
    framing = Preprocess(resize=like.shape[1], crop=like.shape[1])
    folders = {"CIFAR-100": "CIFAR-100-dataset/test", "flowers": "flower_photos/dataset/train"}
    if subject.name == "flowers":
        sets = {"CIFAR-10": pictures("CIFAR-10-dataset/test", framing, lazy=True)[::10]}
    else:
        sets = {name: pictures(folder, framing) for name, folder in folders.items()}
    n = min(2000, len(subject.judged))
    sets["noise"] = Split(
        Noise(like, n, "uniform", ValueRange(0, 255, True), 0)[:], np.zeros(n), np.arange(n)
    )
    return {name: halves(split, design) for name, split in sets.items()}


def pictures(relative: str, preprocess: Preprocess, *, lazy: bool = False) -> Split:
    data = load_images(place(relative), preprocess=preprocess, lazy=lazy)
    assert data.labels is not None
    return Split(data.images, data.labels, np.arange(len(data.labels)))


def halves(split: Split, design: bool) -> tuple[Split, Split]:
    """The first half is where every design was tried. With `design`, it is halved in its turn."""
    first, second = np.array_split(np.random.default_rng(0).permutation(len(split)), 2)
    first, second = np.array_split(first, 2) if design else (first, second)
    return split[first], split[second]


def keep(table: pd.DataFrame, name: str, subject: Subject, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    table.to_csv(folder / f"{subject.name}_{name}.csv", index=False)
