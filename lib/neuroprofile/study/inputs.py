"""TODO."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroprofile.arrays import ValueRange, as_many_as_fit, sample_rows
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Dataset, ImageSet, Split
from neuroprofile.data.pictures import framed
from neuroprofile.files import legible
from neuroprofile.models.classifier import Classifier, with_layer
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.report.theme import undrawable
from neuroprofile.runs.folder import Run
from neuroprofile.runs.inputs import (
    checked_names,
    kept,
    model_doubts,
    order_doubts,
    sampled,
    users_images,
    users_model,
)
from neuroprofile.runs.settings import preprocess_under
from neuroprofile.data.builtin import is_fashion_mnist, load_digits, load_fashion_mnist
from neuroprofile.study.training import Recipe, cache_network

if TYPE_CHECKING:
    from neuroprofile.study.stage import Stage


@dataclass(frozen=True)
class Inputs:
    """`net` is the user's model, or None if the run is to train one. `caches` are folders of trained networks."""

    train: Split
    test: Split
    dataset: Dataset
    net: Classifier | None
    caches: list[Path]


def load_inputs(stage: "Stage") -> Inputs:
    settings, net = stage.settings, None
    with blaming_input():
        if settings.model:
            net = users_model(settings, stage.trust)
        elif settings.mean or settings.std or settings.bgr:
            raise ValueError("--mean, --std and --bgr describe a model of your own. Give one with --model.")
        preprocess = net.preprocess if net else preprocess_under(vars(settings), Preprocess())
        name, train_set, test_set = _load_data(settings, net, preprocess)
        train, test = _split(stage, "train", train_set), _split(stage, "test", test_set)
        values = _checked_range(train, test)
        n_outputs = net.trace(train.images[:1]).logits.shape[1] if net else None
        own_scale = settings.input_scale or 1 / max(abs(values.low), abs(values.high))
        names = settings.classes or train_set.class_names or (net.class_names if net else None)
        dataset = Dataset(
            name=name,
            is_paper_data=is_fashion_mnist(train_set, test_set),
            class_names=checked_names(names, [train_set, test_set], n_outputs),
            image_shape=list(train.images.shape[1:]),
            value_range=list(values),
            model_name=legible(Path(settings.model).name) if net else None,
            input_scale=net.input_scale if net else own_scale,
            weights="",
            preprocess=preprocess.departures(),
        )
        # The next notebook would find a wrong layer name too, but only after training.
        if layer := stage.requested["layer"]:
            named = net or Classifier(Recipe.of(settings, seed=0).untrained(dataset))
            with_layer(named, layer).trace(train.images[:1])
        cautions = filter(None, [train_set.caution, test_set.caution, undrawable(dataset.class_names)])
        for doubt in (*cautions, *doubts(dataset, train, test, net, stage.seed("input check"))):
            stage.warn(doubt)
    return Inputs(train, test, dataset, net, _network_caches(stage))


def _network_caches(stage: "Stage") -> list[Path]:
    """The run's own cache, and any shared one. Format version 1 had none, so its network is put in."""
    own, shared = stage.folder / "networks", stage.settings.network_cache
    if stage.manifest.is_from_version_1(stage.name):
        with suppress(BadInput):  # it studied a user's model, or its files are damaged
            earlier = Run(stage.folder)
            files = earlier.file("model.keras"), earlier.file("tables/history.csv")
            seed = earlier.manifest.records[stage.name]["seeds"]["training"]
            recipe = Recipe.of(earlier.settings_of(stage.name), seed=seed)
            cache_network(
                *files, own, recipe.key(earlier.dataset, earlier.split("train"), earlier.split("test"))
            )
    return [own, Path(shared)] if shared else [own]


def _checked_range(train: Split, test: Split) -> ValueRange:
    shape, values = train.images.shape[1:], ValueRange.of(train.images)
    if test.images.shape[1:] != shape:
        raise ValueError(
            f"The training images have shape {shape}, but the test images {test.images.shape[1:]}."
        )
    if values.span == 0:
        raise ValueError(f"Every pixel of the training images is {values.low:g}: there is nothing to study.")
    return values


def _load_data(
    settings: Any, net: Classifier | None, preprocess: Preprocess
) -> tuple[str, ImageSet, ImageSet]:
    if settings.train is None:
        digits = settings.data == "digits"
        sets = load_digits() if digits else load_fashion_mnist(settings.data_dir)
        train, test = (replace(each, images=framed(each.images, preprocess.framing)) for each in sets)
        return "scikit-learn's digits" if digits else "Fashion-MNIST", train, test
    train, test = users_images([settings.train, settings.test], settings, net, preprocess)
    return legible(Path(settings.train).name), train, test


def _split(stage: "Stage", name: str, data: ImageSet) -> Split:
    part = sampled(data, getattr(stage.settings, f"{name}_size"), stage.seed(f"{name} subset"))
    return kept(stage, name, part, data.sources)


def doubts(dataset: Dataset, train: Split, test: Split, net: Classifier | None, seed: int) -> Iterator[str]:
    trained_on, tested_on = dataset.values, ValueRange.of(test.images)
    if not 0.1 < tested_on.span / trained_on.span < 10:
        yield (
            f"Training pixels run from {trained_on.low:g} to {trained_on.high:g}, but test pixels from "
            f"{tested_on.low:g} to {tested_on.high:g}. Were the two sets saved on the same scale?"
        )
    yield from order_doubts(dataset)
    if net:
        size = max(128, as_many_as_fit(dataset.shape, 512, 2**23))
        yield from model_doubts(
            net, train[sample_rows(np.arange(len(train)), size, seed)], "training", dataset
        )
