"""The model and the data of a run, checked against each other before any long work."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from neuroprofile.arrays import ValueRange
from neuroprofile.data import ImageSet, is_fashion_mnist, load_digits, load_fashion_mnist
from neuroprofile.data.to_shape import load_for_shape
from neuroprofile.files import write_json
from neuroprofile.network.architectures import Architecture
from neuroprofile.network.classifier import Classifier
from neuroprofile.seeds import sample_rows
from neuroprofile.study.run import Dataset, Split
from neuroprofile.study.stage import Stage, blaming_input

_SCALES = {"1": 1.0, "1/255": 1 / 255, "255": 255.0}


@dataclass(frozen=True)
class Inputs:
    """`net` is the user's model, or None if the run is to train `architecture`."""

    train: Split
    test: Split
    dataset: Dataset
    net: Classifier | None
    architecture: Architecture


def load_inputs(stage: Stage) -> Inputs:
    settings = stage.settings
    architecture = Architecture(
        **{name: settings[name] for name in ("network", "width", "activation", "batch_norm")}
    )
    with blaming_input():
        net = None
        if settings["model"]:
            net = Classifier(
                settings["model"], input_scale=settings["input_scale"] or 1.0, trust=stage.run.trust
            )
        name, train_set, test_set = _load_data(settings, net)
        train, test = (
            _split(images, settings[part] or name, settings[f"{part}_size"], stage.seed(f"{part} subset"))
            for part, images in (("train", train_set), ("test", test_set))
        )
        shape = train.images.shape[1:]
        if test.images.shape[1:] != shape:
            raise ValueError(
                f"The training images have shape {shape}, but the test images {test.images.shape[1:]}."
            )
        values = ValueRange.of(train.images)
        if values.span == 0:
            raise ValueError(
                f"Every pixel of the training images is {values.low:g}: there is nothing to study."
            )
        n_outputs = net.trace(train.images[:1]).logits.shape[1] if net else None
        class_names = _class_names(
            settings["classes"] or train_set.class_names, train_set, test_set, n_outputs
        )
        # The next notebook would find a wrong layer name too, but only after training.
        model = net.model if net else architecture.build(shape, len(class_names))
        Classifier(model, layer=stage.requested["layer"]).trace(train.images[:1])
    dataset = Dataset(
        name=name,
        is_paper_data=is_fashion_mnist(train_set, test_set),
        class_names=class_names,
        image_shape=list(shape),
        value_range=list(values),
        model_name=Path(settings["model"]).name if net else None,
        input_scale=net.input_scale
        if net
        else settings["input_scale"] or 1 / max(abs(values.low), abs(values.high)),
        weights="",
    )
    inputs = Inputs(train, test, dataset, net, architecture)
    for key, doubt in _doubts(inputs, stage.seed("input check")).items():
        stage.warn(key, doubt)
    return inputs


def save_inputs(stage: Stage, inputs: Inputs, net: Classifier) -> None:
    """Copy the images and the model into the run, so that it needs nothing outside its folder."""
    for name, split in (("train", inputs.train), ("test", inputs.test)):
        for part, array in vars(split).items():
            stage.save_array(f"data/{name}_{part}", array)
    net.model.save(stage.path("model.keras"))
    write_json(stage.path("data/dataset.json"), asdict(inputs.dataset) | {"weights": net.identity()})


def _load_data(settings: Mapping[str, Any], net: Classifier | None) -> tuple[str, ImageSet, ImageSet]:
    if settings["train"] is None:
        if settings["data"] == "digits":
            return "scikit-learn's digits", *load_digits()
        return "Fashion-MNIST", *load_fashion_mnist(settings["data_dir"])
    given = settings["image_shape"] and tuple(settings["image_shape"])
    wanted = net.input_shape if net else None
    train = load_for_shape(settings["train"], wanted, shape=given, class_names=settings["classes"])
    test = load_for_shape(
        settings["test"], train.images.shape[1:], shape=given, class_names=train.class_names
    )
    if test.class_names != train.class_names:
        raise ValueError(
            f"{settings['test']} names its classes, but {settings['train']} numbers them. List the names in the "
            "order of the numbers with --classes."
        )
    return Path(settings["train"]).name, train, test


def _split(data: ImageSet, origin: str, size: int | None, seed: int) -> Split:
    if data.labels is None:
        raise ValueError(
            f"{origin} has no labels, and a study needs them. Add a label column or array, or use a folder per class."
        )
    rows = sample_rows(np.arange(len(data.images)), size, seed)
    return Split(data.images if len(rows) == len(data.images) else data.images[rows], data.labels[rows], rows)


def _class_names(
    names: list[str] | None, train: ImageSet, test: ImageSet, n_outputs: int | None
) -> list[str]:
    labels = np.concatenate([data.labels for data in (train, test) if data.labels is not None])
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


def _doubts(inputs: Inputs, seed: int) -> dict[str, str]:
    """What looks wrong without being provably so."""
    doubts = {}
    trained_on, tested_on = inputs.dataset.values, ValueRange.of(inputs.test.images)
    if not 0.1 < tested_on.span / trained_on.span < 10:
        doubts["ranges"] = (
            f"Training pixels run from {trained_on.low:g} to {trained_on.high:g}, but test pixels from "
            f"{tested_on.low:g} to {tested_on.high:g}. Were the two sets saved on the same scale?"
        )
    if misplaced := [(k, n) for k, n in enumerate(inputs.dataset.class_names) if n.isdigit() and int(n) != k]:
        doubts["numerals"] = (
            f"The class named {misplaced[-1][1]} is output {misplaced[-1][0]}: names are sorted as text, as Keras "
            "sorts them. If the model or the test labels count differently, give the order with --classes."
        )
    if inputs.net is None:
        return doubts
    rows = sample_rows(np.arange(len(inputs.train.labels)), 512, seed)
    images, labels = inputs.train.images[rows].astype(np.float32), inputs.train.labels[rows]

    def fit(net: Classifier, scale: float) -> tuple[float, float]:
        """Loss tells scales apart where accuracy barely moves."""
        try:
            trace = net.trace(images * (scale / net.input_scale))
        except ValueError:  # the logits overflowed
            return np.inf, 0.0
        loss = -log_softmax(trace.logits, axis=1)[np.arange(len(labels)), labels].mean()
        return float(loss), float((trace.predictions == labels).mean())

    loss, accuracy = fit(inputs.net, inputs.net.input_scale)
    others = {text: fit(inputs.net, scale) for text, scale in _SCALES.items()}
    best = min(others, key=lambda text: others[text])
    # A larger scale always lowers the loss of a model that makes no errors, so it must also fix some.
    gain = others[best][1] - accuracy
    if others[best][0] < 0.8 * loss and (
        gain > 0.01 or (gain >= -0.05 and _SCALES[best] < inputs.net.input_scale)
    ):
        doubts["scale"] = (
            f"--input-scale {best} fits this model better than {inputs.net.input_scale:g}: on {len(rows)} training "
            f"images, accuracy is {others[best][1]:.1%} against {accuracy:.1%}, and loss {others[best][0]:.3g} "
            f"against {loss:.3g}."
        )
    elif accuracy < 1.2 / inputs.dataset.n_classes:
        doubts["chance"] = (
            f"The model gets only {accuracy:.0%} of {len(rows)} training images right, which is about chance. Are "
            "the classes in the order of its outputs (--classes), and the pixels on its scale (--input-scale)?"
        )
    return doubts
