"""Only what is certainly the same picture is a duplicate."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from neuroprofile.data.dataset import Split
from neuroprofile.data.duplicates import IN_TRAINING
from neuroprofile.images.duplicates import find_duplicates, is_same_picture
from neuroprofile.study.builtin import load_fashion_mnist

SIDE = 64


def split(images, labels=None):
    rows = np.arange(len(images))
    return Split(np.asarray(images), 0 * rows if labels is None else np.asarray(labels), rows)


def originals(test, train=None):
    return find_duplicates(split(test), None if train is None else split(train)).originals.tolist()


def saved_again(image, way):
    picture = Image.fromarray(image)
    if way == "resized":
        picture = picture.resize((100, 100), Image.BICUBIC).resize(picture.size, Image.BILINEAR)
    if way == "jpeg":
        stream = io.BytesIO()
        picture.resize((256, 256), Image.LANCZOS).save(stream, "JPEG", quality=75)
        picture = Image.open(stream).resize(picture.size, Image.LANCZOS)
    return np.asarray(picture)


@pytest.fixture(scope="module")
def photographs():
    """Twelve different views of scikit-learn's two photographs."""
    views = [
        Image.fromarray(photograph[top : top + 256, left : left + 256]).resize((SIDE, SIDE))
        for photograph in load_sample_images().images
        for top in (40, 160)
        for left in (60, 180, 300)
    ]
    return np.array(views)


def washer():
    """A bright disc on a dark belt, without noise."""
    down, across = np.mgrid[:SIDE, :SIDE] - SIDE // 2
    return np.where(np.hypot(down, across) < 22, 180.0, 40.0)[..., None]


@pytest.mark.parametrize("way", ["same", "jpeg", "resized"])
def test_each_copy_finds_its_original_in_any_order(photographs, way):
    copies = [saved_again(image, way) for image in photographs]
    order = np.random.default_rng(0).permutation(24)
    views = (order % 12).tolist()
    assert originals(np.concatenate([photographs, copies])[order]) == [views.index(view) for view in views]

    pairs = find_duplicates(split(copies), split(photographs)).pairs
    assert pairs.match_position.tolist() == [*range(12)]
    assert (pairs.match_set == "train").all()
    assert (pairs.identical == (way == "same")).all()


@pytest.mark.parametrize(("scale", "offset"), [(1 / 255, 0), (2 / 255, -1), (257, 0)])
def test_the_scale_of_the_pixels_does_not_matter(photographs, scale, offset):
    images = np.array([*photographs, saved_again(photographs[3], "jpeg")], float)
    assert originals(images * scale + offset) == [*range(12), 3]


def test_equal_values_of_another_type_are_identical(photographs):
    pairs = find_duplicates(split(photographs[:1].astype(np.float32)), split(photographs)).pairs
    assert pairs.identical.tolist() == [True]


def test_other_images_change_no_verdict(photographs):
    images = [*photographs[:3], saved_again(photographs[1], "jpeg")]
    noise = np.random.default_rng(0).integers(256, size=(200, SIDE, SIDE, 3), dtype=np.uint8)
    assert originals(images) == originals([*images, *photographs[3:], *noise])[:4] == [0, 1, 2, 1]


def test_a_copy_under_another_label_is_found_and_reported(photographs):
    duplicates = find_duplicates(split(photographs[[0, 1, 0]], labels=[0, 1, 2]))
    assert duplicates.pairs[["position", "label", "match_label"]].values.tolist() == [[2, 2, 0]]
    assert "In 1 pair of duplicates, the same image has two labels" in duplicates.notes("image")[1]


def test_plain_fields_stay_beside_busy_pictures(photographs):
    generator = np.random.default_rng(0)
    fields = np.rint(generator.normal([70, 110, 60], 1.5, (100, SIDE, SIDE, 3)))
    blanks = np.full((3, SIDE, SIDE, 3), np.reshape([100, 101, 100], (3, 1, 1, 1)))
    assert originals([*fields, *photographs, *blanks]) == [*range(114), 112]


def test_sketches_that_differ_by_one_stroke_stay():
    sketches = np.full((20, SIDE, SIDE), 255, np.uint8)
    sketches[:, 10:50, [10, 50]] = 0
    for row, sketch in enumerate(sketches):
        sketch[20 + row, 25:30] = 0
    assert originals(sketches) == [*range(20)]


@pytest.mark.parametrize("noise", [0, 2, 5])
def test_parts_that_differ_by_one_small_defect_stay(noise):
    parts = washer() + np.random.default_rng(0).normal(0, noise, (30, SIDE, SIDE, 1))
    for number, part in enumerate(parts[1:]):
        part[30:32, 9 + number : 11 + number] -= 30  # the first few are chips in the rim
    assert originals(parts) == [*range(30)]


def test_exposures_of_one_scene_stay():
    generator = np.random.default_rng(0)
    assert originals(washer() + generator.normal(0, 2, (100, SIDE, SIDE, 1))) == [*range(100)]
    # Under changing light each frame has a near neighbour, and only an equal one is its copy.
    scene = generator.uniform(50, 200, (96, 96, 3))
    frames = scene * generator.uniform(0.5, 1.2, (200, 1, 1, 1)) + generator.normal(0, 3, (200, 96, 96, 3))
    assert originals(frames[[*range(100), 7]], frames[99:]) == [*range(99), IN_TRAINING, 7]


def test_parts_that_lie_in_nearly_the_same_place_stay():
    generator = np.random.default_rng(0)
    down, across = np.mgrid[:SIDE, :SIDE] - SIDE // 2
    radii = [np.hypot(down - y, across - x) for y, x in generator.normal(0, 0.2, (100, 2))]
    parts = 40 + 140 * np.clip(22 - np.array(radii), 0, 1)
    assert originals(generator.normal(parts, 1.5)) == [*range(100)]


def test_a_grey_version_is_another_picture(photographs):
    grey = np.asarray(Image.fromarray(photographs[7]).convert("L").convert("RGB"))
    assert not is_same_picture(photographs[7], grey)


def test_a_slow_fade_forms_no_chain(photographs):
    frames = photographs[0] + 0.2 * np.arange(40).reshape(-1, 1, 1, 1)
    found = originals(frames)
    assert all(map(is_same_picture, frames[:-1], frames[1:]))
    assert 3 < len(set(found)) < 40
    for frame, original in zip(frames, found, strict=True):
        assert found[original] == original
        assert is_same_picture(frame, frames[original])


def test_tiny_images_are_duplicates_only_if_identical():
    digits = load_digits().images
    assert originals([*digits, digits[5]]) == [*range(len(digits)), 5]
    train, test = load_fashion_mnist()
    images = np.concatenate([train.images[:50], test.images[:2000]])
    assert originals(images, train.images) == [IN_TRAINING] * 50 + [*range(50, 2050)]
