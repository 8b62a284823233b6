"""Whole runs on a user's model and images, against what Keras itself gives for them."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from sklearn.datasets import load_digits

from neuroprofile.models.keras import keras

pytestmark = pytest.mark.release

AWKWARD_NAMES = ["$a_$", "<b>x", "=1+1"]  # in the order in which their folders sort


@dataclass
class Audit:
    folder: Path
    class_names: list[str]
    labels: dict[str, np.ndarray]
    activations: dict[str, np.ndarray]
    predictions: dict[str, np.ndarray]

    @classmethod
    def of(cls, folder, class_names, model, splits):
        reader = keras.Model(model.inputs[0], [model.get_layer("hidden").output, model.outputs[0]])
        audit = cls(folder, class_names, {}, {}, {})
        for name, (images, labels) in splits.items():
            activations, outputs = reader(images.astype(np.float32) * np.float32(1 / 255))
            audit.labels[name], audit.activations[name] = labels, activations.numpy().astype(float)
            audit.predictions[name] = outputs.numpy().argmax(axis=1)
        return audit

    def table(self, name):
        return pd.read_csv(self.folder / f"tables/{name}.csv")

    def report(self):
        """The report as it reads, without its listing of the notebooks' code."""
        page = BeautifulSoup((self.folder / "report.html").read_text(encoding="utf-8"), "html.parser")
        for listing in page.select("pre, style"):
            listing.decompose()
        return page


def digit_splits(digits, draw=lambda images: images[..., None]):
    """Training and test images of these digits on 0..255, sorted by label as folders would be."""
    data, splits = load_digits(), {}
    for name, part in (("train", slice(1100)), ("test", slice(1100, None))):
        groups = [data.images[part][data.target[part] == digit] for digit in digits]
        labels = np.repeat(np.arange(len(digits)), [len(group) for group in groups])
        splits[name] = (draw(np.concatenate(groups)) * 255 / 16).round().astype(np.uint8), labels
    return splits


def trained(layers, images, labels, *, from_logits):
    keras.utils.set_random_seed(0)
    outputs = inputs = keras.Input(images.shape[1:])
    for layer in layers:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    model.compile(
        keras.optimizers.Adam(0.005), keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
    )
    model.fit(images / 255, labels, epochs=8, verbose=0)
    return model


@pytest.fixture(scope="module")
def logits_and_csv(neuroprofile, tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("csv"), digit_splits(range(6))
    layers = [
        keras.layers.Flatten(),
        keras.layers.Dense(32, activation="relu", name="hidden"),
        keras.layers.Dense(6),
    ]
    model = trained(layers, *splits["train"], from_logits=True)
    model.save(folder / "mine.h5")
    for name, (images, labels) in splits.items():
        table = pd.DataFrame(images.reshape(len(images), -1)).add_prefix("pixel")
        table.assign(label=labels).to_csv(folder / f"{name}.csv", index=False)
    neuroprofile(
        "run --model mine.h5 --input-scale 1/255 --train train.csv --test test.csv --out audit", folder
    )
    return Audit.of(folder / "audit", list("012345"), model, splits)


@pytest.fixture(scope="module")
def backbone_and_folders(neuroprofile, tmp_path_factory):
    def tall_and_tinted(images):
        tints = np.random.default_rng(len(images)).uniform(0.4, 1, (len(images), 1, 1, 3))
        return np.kron(images, np.ones((2, 2)))[:, :, 2:14, None] * tints

    folder, splits = tmp_path_factory.mktemp("folders"), digit_splits([3, 5, 8], tall_and_tinted)
    convolution = [
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
    ]
    layers = [
        keras.Sequential([keras.Input((16, 12, 3)), *convolution], name="backbone"),
        keras.layers.Dense(24, activation="relu", name="hidden"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(3, activation="softmax"),
    ]
    model = trained(layers, *splits["train"], from_logits=False)
    model.save(folder / "mine.keras")
    for name, (images, labels) in splits.items():
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            path = folder / name / AWKWARD_NAMES[label] / f"{row:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    neuroprofile(
        "run --preset quick --model mine.keras --input-scale 1/255 --train train --test test --out audit",
        folder,
    )
    return Audit.of(folder / "audit", AWKWARD_NAMES, model, splits)


@pytest.fixture(params=["logits_and_csv", "backbone_and_folders"])
def audit(request):
    return request.getfixturevalue(request.param)


def test_every_stage_finishes_and_the_inputs_raise_no_doubt(audit, finished_stages):
    assert set(finished_stages(audit.folder)["01_train"]["sources"]) == {"model", "train", "test"}
    assert not [notice.text for notice in audit.report().select(".notice") if "--input-scale" in notice.text]


def test_the_accuracy_is_that_of_the_model(audit):
    labels = audit.labels["test"]
    right = audit.predictions["test"] == labels
    by_class = [right[labels == k].mean() for k in range(len(audit.class_names))]
    assert right.mean() > 0.7
    assert audit.table("accuracy").test_accuracy.tolist() == pytest.approx(by_class)
    assert f"{right.mean():.1%} of {len(labels)} test images" in audit.report().text


def test_the_distances_follow_from_the_models_hidden_layer(audit):
    rows = audit.table("distances").query("set == 'test'")
    assert rows.source.tolist() == np.flatnonzero(audit.predictions["test"] == audit.labels["test"]).tolist()
    expected = []
    for row in rows.itertuples():
        counted = (audit.labels["train"] == row.prediction) & (audit.predictions["train"] == row.prediction)
        members, profile = audit.activations["train"][counted], audit.activations["test"][row.source]
        width = np.maximum(members.std(axis=0), 1e-30)  # a dead neuron's one bin holds only zero
        shares = (np.floor(members / width) == np.floor(profile / width)).mean(axis=0)
        expected.append(-np.log(np.maximum(shares, 1e-45)).sum())
    # The last digits of an activation vary with the batch, which can move it over the edge of a bin.
    assert np.isclose(rows.distance, expected, atol=0.5).mean() > 0.98


def test_the_report_assumes_nothing_of_the_papers_study(audit):
    page = audit.report()
    assumed = r".{0,40}(?:fashion|\b(?:ten|10) classes|\bour network|\bTables? [IV]+\b).{0,40}"
    assert re.findall(assumed, page.text, re.IGNORECASE) == []
    assert [heading.text for heading in page.select("th") if heading.text.startswith("paper")] == []
    assert set(audit.table("summary")["class"]) == set(range(len(audit.class_names)))


def test_class_names_stay_text_in_the_report_and_in_spreadsheets(backbone_and_folders):
    audit = backbone_and_folders
    cells = {cell.text for cell in audit.report().select("td")}
    assert set(AWKWARD_NAMES) <= cells
    assert "<b>x" not in (audit.folder / "report.html").read_text(encoding="utf-8")
    assert audit.table("accuracy").class_name.tolist() == ["$a_$", "<b>x", "'=1+1"]
    for path in (audit.folder / "tables").glob("*.csv"):
        rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
        assert [cell for row in rows for cell in row if cell.startswith("=")] == [], path.name
