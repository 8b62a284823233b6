"""The real `datasets` package, which the quick tests only imitate."""

import io

import numpy as np
import pytest
from PIL import Image

from neuroprofile import load_images
from neuroprofile.images.reading.loading import load_for_shape

pytestmark = pytest.mark.release

IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(6) % 3


def data_set(images, **saving):
    import datasets

    pictures = []
    for image in images:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG", **saving)
        pictures.append({"bytes": file.getvalue(), "path": None})
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["z", "y", "x"]))
    return datasets.Dataset.from_dict({"image": pictures, "label": LABELS}, features)


def flipped_as(key):
    return lambda batch: batch | {key: [np.flipud(picture) for picture in batch["image"]]}


def test_a_transform_is_applied_or_refused_but_never_ignored():
    data = load_images(data_set(IMAGES).with_transform(flipped_as("pixel_values")))
    assert np.array_equal(data.images, IMAGES[:, ::-1])
    assert data.class_names == ["z", "y", "x"]
    with pytest.raises(ValueError, match="adds 'input'"):
        load_images(data_set(IMAGES).with_transform(flipped_as("input")))


def test_a_transform_that_renumbers_the_classes_voids_their_names():
    renumbered = data_set(IMAGES).with_transform(
        lambda batch: batch | {"label": [2 - k for k in batch["label"]]}
    )
    assert np.array_equal(load_images(renumbered, class_names=["x", "y", "z"]).labels, 2 - LABELS)


def test_12_bit_pictures_are_refused():
    deep = data_set(IMAGES[..., 0] * np.uint16(16))
    for source in (deep, deep.to_iterable_dataset()):
        with pytest.raises(ValueError, match="--bits 12"):
            load_for_shape(source, (8, 8, 1))


def test_junk_exif_is_ignored():
    assert np.array_equal(load_images(data_set(IMAGES, exif=b"junk and more junk")).images, IMAGES)
