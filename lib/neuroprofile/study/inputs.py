"""The study's model and images: the built-in ones or a user's, checked before any long work."""

from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import ValueRange, as_many_as_fit
from neuroprofile.audit import loading
from neuroprofile.audit.exclusions import check_duplicates
from neuroprofile.audit.settings import preprocess_under
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.input_set import InputSet
from neuroprofile.images.framing import framed
from neuroprofile.images.input_checks import check_inputs
from neuroprofile.images.kind import Images
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.classifier import Classifier, with_layer
from neuroprofile.models.traced_sample import TracedSample
from neuroprofile.plots.theme import undrawable
from neuroprofile.storage.files import legible
from neuroprofile.study.builtin import is_fashion_mnist, load_digits, load_fashion_mnist
from neuroprofile.study.folder import Run
from neuroprofile.study.recipe import Recipe
from neuroprofile.study.stage import Stage
from neuroprofile.study.training import cache_key, cache_network, untrained_network

# The input checks trace up to this many training images, or fewer of large ones, but never under the minimum.
MAX_CHECK_SIZE = 512
MIN_CHECK_SIZE = 128
MAX_CHECK_VALUES = 2**23  # pixel values among them, which stand in for the time of a forward pass


@dataclass(frozen=True)
class Inputs:
    """What the study starts from.

    Attributes:
        train: the training images and labels.
        test: the test images and labels.
        dataset: their shape, range and class names.
        net: the user's model, or None if the run is to train one.
        caches: folders of networks that are trained already.
    """

    train: Split
    test: Split
    dataset: Dataset
    net: Classifier | None
    caches: list[Path]


@blaming_input()
def load_inputs(stage: Stage) -> Inputs:
    """Load the images and any model that the stage's settings name, check them, and keep the images in the run."""
    settings = stage.settings
    net = loading.load_model(settings.model, settings, stage.trust) if settings.model else None
    if not net and (settings.mean or settings.std or settings.bgr):
        raise ValueError("--mean, --std and --bgr describe a model of your own. Give one with --model.")
    preprocess = net.preprocess if net else preprocess_under(vars(settings), Preprocess())
    name, (train_set, test_set) = _load_data(settings, net, preprocess)
    are_own = bool(settings.train)
    train = loading.sample_of(train_set, settings.train_size, stage.seed("train subset"))
    test = loading.sample_of(test_set, settings.test_size, stage.seed("test subset"))
    train = loading.keep_split(stage.outputs, "train", train, train_set, on_file=are_own)

    shape = train.images.shape[1:]
    if test.images.shape[1:] != shape:
        raise ValueError(f"Training images have shape {shape}, but the test images {test.images.shape[1:]}.")
    dataset = _describe(name, train, [train_set, test_set], net, preprocess, settings)
    # The next notebook would find a wrong layer name too, but only after training.
    if layer := stage.manifest.settings["layer"]:
        named = net or Classifier(untrained_network(Recipe.of(settings, seed=0), dataset))
        with_layer(named, layer).trace(train.images[:1])

    sample = None
    if net:
        size = max(MIN_CHECK_SIZE, as_many_as_fit(shape, MAX_CHECK_SIZE, MAX_CHECK_VALUES))
        sample = TracedSample.draw(net, train, size=size, seed=stage.seed("input check"))
    splits = {"training": train, "test": test}
    for failure in check_inputs(
        splits, dataset, sample, settings, labels_are_names=train_set.labels_are_names
    ):
        stage.warn(failure.message)

    notes: list[str] = []
    if are_own and not dataset.is_paper_data:
        originals, table, notes = check_duplicates(test, test_set, train_set, Images, dataset, settings)
        stage.outputs.write("duplicates", table)
        test = test[originals == np.arange(len(test))]
    test = loading.keep_split(stage.outputs, "test", test, test_set, on_file=are_own)
    for note in [*notes, *loading.untested(test.labels, dataset), undrawable(dataset.class_names)]:
        if note:
            stage.warn(note)
    return Inputs(train=train, test=test, dataset=dataset, net=net, caches=_network_caches(stage))


def _describe(
    name: str,
    train: Split,
    sets: list[InputSet],
    net: Classifier | None,
    preprocess: Preprocess,
    settings: Any,
) -> Dataset:
    """The facts that the run stores. The network's identity is filled in once it has been trained."""
    values = ValueRange.of(train.images)
    if values.span == 0:
        raise ValueError(f"Every pixel of the training images is {values.low:g}: there is nothing to study.")
    n_outputs = loading.count_outputs(net, train.images) if net else None
    own_scale = settings.input_scale or 1 / max(abs(values.low), abs(values.high))
    return Dataset(
        name=name,
        is_paper_data=is_fashion_mnist(*sets),
        class_names=loading.checked_names(settings, net, sets, n_outputs),
        image_shape=list(train.images.shape[1:]),
        value_range=list(values),
        model_name=legible(Path(settings.model).name) if net else None,
        input_scale=net.input_scale if net else own_scale,
        weights="",
        preprocess=preprocess.departures(),
    )


def _network_caches(stage: Stage) -> list[Path]:
    """The run's own cache, and any shared one.

    A network's key includes the text of the training code, which differs between releases. If another release made
    this folder, its network is therefore cached again under today's key, so that the run keeps it.
    """
    own = stage.folder / "networks"
    shared = stage.settings.network_cache
    record = stage.manifest.records.get(stage.name)
    if record and record["packages"].get("neuroprofile") != metadata.version("neuroprofile"):
        with suppress(BadInput):  # it studied a user's model, or its files are damaged
            earlier = Run(stage.folder)
            files = earlier.file("model.keras"), earlier.file("tables/history.csv")
            seed = record["seeds"]["training"]
            recipe = Recipe.of(earlier.settings_of(stage.name), seed=seed)
            key = cache_key(recipe, earlier.dataset, earlier.split("train"), earlier.split("test"))
            cache_network(*files, own, key)
    return [own, Path(shared)] if shared else [own]


def _load_data(settings: Any, net: Classifier | None, preprocess: Preprocess) -> tuple[str, list[InputSet]]:
    """The data set's name, and its training set and test set."""
    if settings.train:
        given = {f"--{name} {getattr(settings, name)}": getattr(settings, name) for name in ("train", "test")}
        return legible(Path(settings.train).name), loading.load_labelled_sets(
            given, settings, net, preprocess
        )
    digits = settings.data == "digits"
    sets = load_digits() if digits else load_fashion_mnist(settings.data_dir)
    name = "scikit-learn's digits" if digits else "Fashion-MNIST"
    return name, [replace(each, images=framed(each.images, preprocess.framing)) for each in sets]
