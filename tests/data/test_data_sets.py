from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import torch
from PIL import Image
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from neuroprofile import Preprocess, load_images

IMAGES = np.random.default_rng(0).integers(256, size=(23, 6, 7, 3), dtype=np.uint8)
LABELS, MEAN, STD = np.arange(23) % 3, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
PREPROCESS, NORMALISED = (
    Preprocess(scale=1 / 255, mean=MEAN, std=STD),
    np.float32((IMAGES / 255 - MEAN) / STD),
)


def tensors(images):
    return TensorDataset(torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(LABELS))


def sliced(images, labels=LABELS):
    return tf.data.Dataset.from_tensor_slices((images, labels))


class Rows:
    """As a Hugging Face Dataset gives them. The release checks have a real one."""

    def __init__(self, change=lambda image: image):
        self.features, self.change = {"label": SimpleNamespace(names=["z", "y", "x"])}, change

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, row):
        return {"img": Image.fromarray(self.change(IMAGES[row])), "label": LABELS[row], "site": f"s{row % 2}"}


SAME = {
    "bytes": lambda: tensors(IMAGES),
    "scaled": lambda: tensors(np.float32(IMAGES / 255)),
    "normalised": lambda: tensors(NORMALISED),
    "a loader that shuffles": lambda: DataLoader(tensors(NORMALISED), 5, shuffle=True, drop_last=True),
    "a loader with a sampler": lambda: DataLoader(tensors(NORMALISED), 5, sampler=range(23)),
    "tf": lambda: sliced(np.float32(IMAGES)),
    "tf in batches, one-hot": lambda: sliced(NORMALISED, np.eye(3)[LABELS]).batch(4),
    "a mask first": lambda: tf.data.Dataset.from_tensor_slices(
        {"a_mask": 0 * IMAGES, "image": IMAGES, "label": LABELS}
    ),
    "labels in a dict": lambda: sliced(IMAGES, {"label": LABELS}).batch(5),
    "rows": Rows,
}


@pytest.mark.parametrize("kind", SAME)
def test_a_data_set_gives_the_pixels_of_its_files(kind):
    data = load_images(SAME[kind](), preprocess=PREPROCESS, lazy=True)
    assert data.images.dtype == np.uint8 and np.array_equal(data.images[:], IMAGES)
    assert np.array_equal(data.labels, LABELS)


def test_without_a_preprocessing_tensors_stay_as_they_are_and_so_do_signed_pixels():
    assert np.array_equal(load_images(tensors(NORMALISED), preprocess=Preprocess()).images, NORMALISED)
    scans = np.float32(IMAGES) * 10 - 1000
    assert np.array_equal(load_images(tensors(scans), preprocess=Preprocess(mean=40, std=400)).images, scans)


@pytest.mark.parametrize(("mean", "std", "darkest"), [(0.05, 0.1, 0), (0.5, 0.5, 128)])
def test_normalised_tensors_without_low_values_are_known(mean, std, darkest):
    images, preprocess = IMAGES.clip(darkest), Preprocess(scale=1 / 255, mean=mean, std=std)
    assert np.array_equal(
        load_images(tensors(np.float32((images / 255 - mean) / std)), preprocess=preprocess).images, images
    )


def test_grey_batches_are_not_taken_for_one_image():
    assert np.array_equal(load_images(sliced(IMAGES[..., 0]).batch(11)).images, IMAGES[..., :1])


def test_its_class_names_and_columns_are_kept():
    data = load_images(Rows(), class_names=["x", "y", "z"])
    assert np.array_equal(data.labels, 2 - LABELS) and [*data.columns["site"][:2]] == ["s0", "s1"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sliced(IMAGES).shuffle(23), "shuffles"),
        (lambda: DataLoader(tensors(IMAGES), 5, sampler=SubsetRandomSampler(range(20))), "shuffles"),
        (lambda: Rows(lambda image: np.random.default_rng().permutation(image)), "augments"),
        (lambda: iter(zip(IMAGES, LABELS, strict=True)), "only once"),
        (lambda: sliced(IMAGES).batch(5, drop_remainder=True), "drop_remainder"),
        (lambda: sliced(IMAGES).repeat(), "for ever"),
        (lambda: DataLoader(tensors(IMAGES), 5, sampler=range(23), drop_last=True), "drop_last"),
    ],
)
def test_one_that_would_give_another_audit_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        load_images(make())
