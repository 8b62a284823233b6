"""The model and the data of a run, checked against each other before any long work."""

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroprofile.arrays import Rows, ValueRange
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data import ImageSet, is_fashion_mnist, load_digits, load_fashion_mnist
from neuroprofile.data.dataset import Dataset, Split, are_thumbnails
from neuroprofile.data.framing import framed
from neuroprofile.data.on_disk import mapped_images
from neuroprofile.data.to_shape import load_for_shape
from neuroprofile.files import legible, writing
from neuroprofile.models.classifier import Classifier, with_layer
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.models.training import Recipe, cache_network
from neuroprofile.plots.theme import undrawable
from neuroprofile.run.doubts import doubts
from neuroprofile.run.folder import REFERENCE_FILE, Run
from neuroprofile.run.preprocessing import preprocess_under
from neuroprofile.seeds import sample_rows

if TYPE_CHECKING:
    from neuroprofile.run.stage import Stage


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


def users_model(settings: Any, trust: bool) -> Classifier:
    net = Classifier(settings.model, trust=trust)
    net.preprocess = preprocess_under(vars(settings), net.preprocess)
    return net


def write_model(stage: "Stage", name: str, net: Classifier, dataset: Dataset) -> None:
    weights = with_layer(net, None).identity()
    stage.outputs.write("data/dataset", asdict(dataset) | {"weights": weights})
    if net.backend.reference:
        # With the hash of its file, so that an edit which the identity misses still makes later stages stale.
        stage.outputs.write(
            Path(REFERENCE_FILE).stem, {"identity": net.identity(), "code": stage.sources["model"]}
        )
        return
    path = stage.outputs.path(name + net.backend.suffix)
    # Saving a model twice gives different bytes, which would make every later stage stale.
    with suppress(BadInput):
        earlier = Run(stage.folder)
        same_weights = earlier.dataset.weights == weights
        if same_weights and earlier.manifest.records[stage.name]["sources"].get("model") == stage.sources.get(
            "model"
        ):
            shutil.copyfile(earlier.file(path.name), path)
            return
    with writing(path):
        net.backend.save(path)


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


def users_images(
    paths: list[str], settings: Any, net: Classifier | None, preprocess: Preprocess
) -> list[ImageSet]:
    """Labelled sets, which all get the shape and the classes of the first."""
    load = partial(load_for_shape, shape=settings.image_shape, preprocess=preprocess)
    wanted = net.input_shape if net else None
    first = load(paths[0], wanted, class_names=settings.classes)
    if (
        net
        and net.class_names
        and not settings.classes
        and set(first.class_names or ()) <= set(net.class_names)
    ):
        first = load(paths[0], wanted, class_names=net.class_names)
    sets = [first, *(load(path, first.images.shape[1:], class_names=first.class_names) for path in paths[1:])]
    for path, data in zip(paths, sets, strict=True):
        if data.labels is None:
            raise ValueError(
                f"{path} has no labels, which are needed. Add a label column or array, or use a folder per class."
            )
        if data.class_names != first.class_names:
            raise ValueError(
                f"{path} names its classes, but {paths[0]} numbers them. List the names in the order of the "
                "numbers with --classes."
            )
    return sets


def _split(stage: "Stage", name: str, data: ImageSet) -> Split:
    part = sampled(data, getattr(stage.settings, f"{name}_size"), stage.seed(f"{name} subset"))
    return kept(stage, name, part, data.sources)


def sampled(data: ImageSet, size: int | None, seed: int) -> Split:
    rows = sample_rows(np.arange(len(data.images)), size, seed)
    return Split(Rows(data.images, rows), np.asarray(data.labels)[rows], rows)


def kept(stage: "Stage", name: str, split: Split, files: list[str] | None) -> Split:
    """Small images are copied into the folder now, so that pictures are decoded only once."""
    stage.outputs.write_array(f"data/{name}_labels", split.labels)
    stage.outputs.write_array(f"data/{name}_rows", split.rows)
    if files and name == "test":
        stage.outputs.write("data/test_files", {"names": [*map(legible, files)]})
    if getattr(stage.settings, name) and not are_thumbnails(split.images.shape[1:]):
        stage.outputs.write(f"data/{name}_source", {"sha256": stage.sources[name]})
        return split
    return replace(
        split, images=mapped_images(stage.outputs.write_array(f"data/{name}_images", split.images))
    )


def checked_names(names: list[str] | None, sets: list[ImageSet], n_outputs: int | None) -> list[str]:
    labels = np.concatenate([data.labels for data in sets if data.labels is not None])
    low, high = int(labels.min()), int(labels.max())
    n_classes = n_outputs or (len(names) if names else high + 1)
    if names and len(names) != n_classes:
        raise ValueError(
            f"The model has {n_classes} outputs, but there are {len(names)} classes ({', '.join(names[:12])}). "
            "Name one class for each output, in order, with --classes."
        )
    if high >= n_classes:
        raise ValueError(
            f"The labels run from {low} to {high}, but the model has {n_classes} outputs. Number them from 0 to "
            f"{n_classes - 1}."
        )
    if low == high:
        raise ValueError("All the images have one label. A classifier needs at least two classes.")
    return list(names or map(str, range(n_classes)))
