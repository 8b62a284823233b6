"""The test set is checked before it is believed."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binomtest

from neuroprofile import Audit, Classifier, ErrorModel, GaussianNoise
from neuroprofile.arrays import ValueRange
from neuroprofile.data.dataset import Split
from neuroprofile.data.repeats import IN_TRAINING, originals
from neuroprofile.study.builtin import load_fashion_mnist


def saved_again(images, way):
    def one(picture):
        if way == "resized":
            return picture.resize((32, 32), Image.BICUBIC).resize(picture.size, Image.BILINEAR)
        picture.save(
            stream := io.BytesIO(),
            **({"format": "JPEG", "quality": 80} if way == "jpeg" else {"format": "PNG"}),
        )
        return Image.open(stream)

    return np.array([one(Image.fromarray(image[..., 0])) for image in images])[..., None]


def split(images, labels):
    return Split(images, np.asarray(labels), np.arange(len(labels)))


def test_training_images_are_left_out_and_counted(audited, held, command):
    images, labels, right = held
    np.savez("train.npz", x=audited.images[:900], y=audited.labels[:900])
    mixed = np.concatenate([audited.images[:300], images]), np.concatenate([audited.labels[:300], labels])
    done = command(mixed, "--train", "train.npz", "--set", "train_size=50")
    assert done.figures["accuracy"] == right.mean()
    assert "300 test images, as each is also a training image" in done.verdict and "300 test" in done.said
    assert pd.read_csv("out/tables/outcomes.csv").source.min() == 300
    # What is left still pairs with an audit that knew of no training images.
    assert command(mixed, "--against", "out", "--require", "against.accuracy>=0", out="next").status == 0


def test_the_training_set_is_no_test_set_unless_the_user_insists(held, command):
    assert "397 are also training images" in command(held[:2], "--train", "test.npz").said
    done = command(held[:2], "--train", "test.npz", "--despite", "repeats")
    assert done.figures["accuracy"] == held[2].mean() and "--despite repeats" in done.verdict


def test_ten_repeats_of_each_image_count_as_one(held, command):
    images, labels, right = (each[:150] for each in held)
    again = [saved_again(images, way) for way in ("same", "jpeg", "resized") * 3]
    done = command((np.concatenate([images, *again]), np.tile(labels, 10)))
    interval = binomtest(right.sum(), 150).proportion_ci(method="wilson")
    assert [done.figures[f"accuracy_{end}"] for end in ("low", "high")] == pytest.approx(
        list(interval), abs=0.01
    )
    # JPEG mangles 8 x 8 pixels so much that a few repeats look no more alike than different digits do.
    assert sum(each["n"] for each in done.figures["classes"].values()) == pytest.approx(150, abs=5)
    assert "as each repeats another" in done.verdict


@pytest.mark.parametrize("way", ["same", "jpeg", "resized"])
def test_each_repeat_finds_its_original_in_any_order(held, way):
    images, labels = held[0][:100], held[1][:100]
    order = np.random.default_rng(0).permutation(200)
    found = originals(
        split(np.concatenate([images, saved_again(images, way)])[order], np.tile(labels, 2)[order]), None
    )
    assert (order[found] % 100 == order % 100).all() and len(set(found)) == 100
    assert (originals(split(saved_again(images, way), labels), split(*held[:2])) == IN_TRAINING).all()


def test_different_images_stay_however_alike_their_class_is(audited):
    assert len(set(originals(split(audited.images, audited.labels), None))) == len(audited.labels)
    generator, labels = np.random.default_rng(0), np.arange(40) % 2
    parts = generator.uniform(50, 200, (2, 96, 96, 3))[labels] + generator.normal(0, 4, (40, 96, 96, 3))
    assert originals(split(parts, labels), None).tolist() == list(range(40))
    # One scene under ever-changing light: each frame has a near neighbour, and only an equal one repeats it.
    frames = parts[0] * generator.uniform(0.5, 1.2, (200, 1, 1, 1)) + generator.normal(0, 3, (200, 96, 96, 3))
    found = originals(split(frames[[*range(100), 7]], [0] * 101), split(frames[99:], [0] * 101))
    assert found.tolist() == [*range(99), IN_TRAINING, 7]


def test_close_neighbours_in_a_large_training_set_are_no_repeats():
    train, test = load_fashion_mnist()
    images = np.concatenate([saved_again(train.images[:50], "jpeg"), test.images[:500]])
    found = (
        originals(split(images, np.r_[train.labels[:50], test.labels[:500]]), train.split()) == IN_TRAINING
    )
    assert found[:50].all() and found[50:].mean() < 0.02


def test_an_error_model_leaves_repeats_out_too(audited, held):
    net = Classifier(audited.model.path, input_scale=1 / 255)
    with pytest.warns(UserWarning, match="200 test images, as each repeats"):
        errors = ErrorModel(net, changes={"noise": GaussianNoise(limit=0.5)}, views=0)
        errors.fit(np.tile(held[0][:100], (3, 1, 1, 1)), np.tile(held[1][:100], 3))
    assert errors.validation_.n[0] == 100


def test_a_class_without_test_images_is_named_and_promised_nothing(held, command):
    images, labels, _ = held
    done = command((images[labels != 7], labels[labels != 7]), "--require", "classes.7.accuracy>=0.1")
    assert done.status == 1 and "No test image is of class 7" in done.verdict
    scores = Audit.load("out").score(images)
    assert scores.risk.isna().equals(scores.prediction == 7) and scores.risk.isna().any()


@pytest.mark.parametrize("label", [0, "Total", ""])
def test_a_row_of_totals_is_no_image(held, command, label):
    table = pd.DataFrame(held[0].reshape(-1, 64).astype(int)).add_prefix("pixel").assign(label=held[1])
    pd.concat([table, pd.DataFrame([{**table.sum(), "label": label}])]).to_csv("test.csv", index=False)
    assert command("test.csv").figures["changes"] == command(held[:2], out="clean").figures["changes"]


def test_no_single_image_sets_the_range(held, command):
    images = held[0].astype(np.float32)
    images[5] *= 1.5
    assert ValueRange.of(images)[:2] == (0, 255)
    images[5] *= 50
    assert "Row 5 of the test set" in command((images, held[1])).said
