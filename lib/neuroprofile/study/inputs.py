"""The study's model and images: the built-in ones or a user's, checked before any long work."""

from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from neuroprofile.arrays import ValueRange, as_many_as_fit
from neuroprofile.audit import loading as inputs
from neuroprofile.audit.exclusions import check_duplicates
from neuroprofile.audit.settings import preprocess_under
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.images import input_checks as misreading
from neuroprofile.images.framing import framed
from neuroprofile.images.image_set import ImageSet
from neuroprofile.images.kind import Images
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.models.classifier import Classifier, with_layer
from neuroprofile.plots.theme import undrawable
from neuroprofile.storage.files import legible
from neuroprofile.study.builtin import is_fashion_mnist, load_digits, load_fashion_mnist
from neuroprofile.study.folder import Run
from neuroprofile.study.stage import Stage
from neuroprofile.study.training import Recipe, cache_network


@dataclass(frozen=True)
class Inputs:
    """`net` is the user's model, or None if the run is to train one. `caches` are folders of trained networks."""

    train: Split
    test: Split
    dataset: Dataset
    net: Classifier | None
    caches: list[Path]


@blaming_input()
def load_inputs(stage: Stage) -> Inputs:
    settings = stage.settings
    net = inputs.load_model(settings.model, settings, stage.trust) if settings.model else None
    if not net and (settings.mean or settings.std or settings.bgr):
        raise ValueError("--mean, --std and --bgr describe a model of your own. Give one with --model.")
    preprocess = net.preprocess if net else preprocess_under(vars(settings), Preprocess())
    name, sets = _load_data(settings, net, preprocess)
    train = inputs.sample_of(sets[0], settings.train_size, stage.seed("train subset"))
    test = inputs.sample_of(sets[1], settings.test_size, stage.seed("test subset"))
    train = inputs.keep_split(stage.outputs, "train", train, sets[0], on_file=bool(settings.train))
    shape, values = train.images.shape[1:], ValueRange.of(train.images)
    if test.images.shape[1:] != shape:
        raise ValueError(f"Training images have shape {shape}, but the test images {test.images.shape[1:]}.")
    if values.span == 0:
        raise ValueError(f"Every pixel of the training images is {values.low:g}: there is nothing to study.")
    n_outputs = net.trace(train.images[:1]).logits.shape[1] if net else None
    own_scale = settings.input_scale or 1 / max(abs(values.low), abs(values.high))
    dataset = Dataset(
        name=name,
        is_paper_data=is_fashion_mnist(*sets),
        class_names=inputs.checked_names(settings, net, sets, n_outputs),
        image_shape=list(shape),
        value_range=list(values),
        model_name=legible(Path(settings.model).name) if net else None,
        input_scale=net.input_scale if net else own_scale,
        weights="",
        preprocess=preprocess.departures(),
    )
    # The next notebook would find a wrong layer name too, but only after training.
    if layer := stage.manifest.settings["layer"]:
        named = net or Classifier(Recipe.of(settings, seed=0).untrained(dataset))
        with_layer(named, layer).trace(train.images[:1])
    sample = None
    if net:
        size = max(128, as_many_as_fit(shape, 512, 2**23))
        sample = misreading.TracedSample.draw(net, train, size=size, seed=stage.seed("input check"))
    splits = {"training": train, "test": test}
    failed_checks = misreading.check_inputs(
        splits, dataset, sample, settings, labels_are_names=sets[0].labels_are_names
    )
    said = [failure.message for failure in failed_checks]
    if settings.train and not dataset.is_paper_data:
        duplicates = check_duplicates(test, sets[1], sets[0], Images, dataset, settings)
        stage.outputs.write("duplicates", duplicates.table)
        test = test[duplicates.originals == np.arange(len(test))]
        said += duplicates.notes
    test = inputs.keep_split(stage.outputs, "test", test, sets[1], on_file=bool(settings.train))
    said += [*inputs.untested(test.labels, dataset), *filter(None, [undrawable(dataset.class_names)])]
    for text in said:
        stage.warn(text)
    return Inputs(train, test, dataset, net, _network_caches(stage))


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
            key = recipe.key(earlier.dataset, earlier.split("train"), earlier.split("test"))
            cache_network(*files, own, key)
    return [own, Path(shared)] if shared else [own]


def _load_data(settings: Any, net: Classifier | None, preprocess: Preprocess) -> tuple[str, list[ImageSet]]:
    if settings.train:
        given = {f"--{name} {getattr(settings, name)}": getattr(settings, name) for name in ("train", "test")}
        return legible(Path(settings.train).name), inputs.load_labelled_sets(given, settings, net, preprocess)
    digits = settings.data == "digits"
    sets = load_digits() if digits else load_fashion_mnist(settings.data_dir)
    name = "scikit-learn's digits" if digits else "Fashion-MNIST"
    return name, [replace(each, images=framed(each.images, preprocess.framing)) for each in sets]
