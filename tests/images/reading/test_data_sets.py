from itertools import count, cycle
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import torch
from PIL import Image
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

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


class Items:
    """A map-style data set whose items `make` builds from their row."""

    def __init__(self, make, length=23):
        self.make = make
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.make(row)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((IMAGES[row % 23] + np.uint8(row // 23), LABELS[row % 23]) for row in self.rows())


class Bootstrap:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.integers(23, size=23))


def with_nested_facts(row):
    meta = {"site": "ab"[row % 2], "scan": {"affine": np.eye(4), "spacing": [1.0, 2.0]}}
    return {"meta": meta, "image": IMAGES[row], "label": LABELS[row]}


def transformed(row, batch_axis=False):
    """As from a Hugging Face transform that keeps the stored picture, which is another one here."""
    tensor = torch.tensor(NORMALISED[row]).permute(2, 0, 1)
    tensor = tensor[None] if batch_axis else tensor
    return {"image": Image.new("RGB", (7, 6)), "label": LABELS[row], "pixel_values": tensor}


def collate_as_dict(items):
    return dict(zip(("pixel_values", "labels"), default_collate(items), strict=True))


def flow(images, labels, batch_size):
    generator = tf.keras.preprocessing.image.ImageDataGenerator()
    return generator.flow(images, labels, batch_size=batch_size, shuffle=False)


SAME = {
    "a transform beside the picture": lambda: Items(transformed),
    "a transform with a batch axis": lambda: Items(lambda row: transformed(row, batch_axis=True)),
    "nested facts": lambda: Items(with_nested_facts),
    "nested facts in batches": lambda: DataLoader(
        Items(with_nested_facts), 4, collate_fn=lambda x: default_collate(x)
    ),
    "odd facts": lambda: Items(
        lambda row: (
            IMAGES[row],
            LABELS[row],
            {"none": None, "boxes": [[1], [2, 3]], "tags": [{"a": 1}] * (row % 3)},
        )
    ),
    "a Keras flow": lambda: flow(IMAGES, LABELS, 5),
    "a Keras flow of single images": lambda: flow(IMAGES, np.eye(3)[LABELS], 1),
    "a stream that drops its last batch": lambda: DataLoader(Stream(lambda: range(23)), 5, drop_last=True),
    "a loader that shuffles and collates": lambda: DataLoader(
        tensors(IMAGES), 5, shuffle=True, drop_last=True, collate_fn=collate_as_dict
    ),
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
        (lambda: Rows(lambda image: np.random.default_rng().permutation(image)), "augments"),
        (lambda: iter(zip(IMAGES, LABELS, strict=True)), "only once"),
        (lambda: sliced(IMAGES).batch(5, drop_remainder=True), "drop_remainder"),
        (lambda: sliced(IMAGES).repeat(), "for ever"),
        (lambda: sliced(IMAGES).filter(lambda _, label: label < 3).repeat(), "for ever"),
        (lambda: (pair for pair in cycle(zip(IMAGES[:20], LABELS, strict=False))), "endless"),
        (lambda: cycle(zip(IMAGES[:20], LABELS, strict=False)), "for ever"),
        (lambda: cycle(zip(IMAGES, LABELS, strict=True)), "endless"),
        (lambda: Stream(lambda: cycle(range(23))), "for ever"),
        (lambda: DataLoader(Stream(lambda: cycle(range(23))), 5), "for ever"),
        (lambda: DataLoader(tensors(IMAGES), 5, sampler=cycle(range(23))), "for ever"),
        (lambda: DataLoader(tensors(IMAGES), 5, sampler=Bootstrap()), "different images in each epoch"),
    ],
)
def test_one_that_would_give_another_audit_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        load_images(make())


def test_a_stream_that_never_repeats_is_stopped_too(monkeypatch):
    monkeypatch.setattr("neuroprofile.images.reading.objects.sources.MAX_STREAM_LENGTH", 300)
    with pytest.raises(ValueError, match="endless"):
        load_images(Stream(count))


def test_a_finite_stream_may_repeat_its_images():
    assert np.array_equal(load_images(sliced(IMAGES).repeat(50)).labels, np.tile(LABELS, 50))


SOME = [2, 3, 5, 7, 11, 13, 17]
SAMPLERS = {
    "subset": ({"sampler": SubsetRandomSampler(SOME[::-1])}, SOME),
    "subset of a tensor": ({"sampler": SubsetRandomSampler(torch.tensor(SOME))}, SOME),
    "in a given order": ({"sampler": SOME[::-1]}, SOME[::-1]),
    "weighted": ({"sampler": WeightedRandomSampler(np.isin(range(23), SOME) * np.arange(23), 50)}, SOME),
    "with replacement": ({"sampler": RandomSampler(range(23), replacement=True)}, range(23)),
}


@pytest.mark.parametrize("collate", [None, collate_as_dict])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_loader_gives_each_image_that_it_can_draw_once(kind, collate):
    options, rows = SAMPLERS[kind]
    batches = BatchSampler(options["sampler"], 4, drop_last=True)
    for loader in (
        DataLoader(tensors(IMAGES), 4, drop_last=True, collate_fn=collate, **options),
        DataLoader(tensors(IMAGES), batch_sampler=batches, collate_fn=collate),
        DataLoader(tensors(IMAGES), None, sampler=batches),
        DataLoader(tensors(IMAGES), None, **options),
    ):
        data = load_images(loader)
        assert np.array_equal(data.images, IMAGES[rows])
        assert np.array_equal(data.labels, LABELS[rows])


def test_batches_given_as_lists_of_indices():
    data = load_images(DataLoader(tensors(IMAGES), batch_sampler=[[4, 1], [9], [0, 2, 3]]))
    assert np.array_equal(data.images, IMAGES[[4, 1, 9, 0, 2, 3]])


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool, np.float32])
def test_a_one_hot_label_as_long_as_the_first_axis_does_not_make_a_batch(dtype):
    channels_first = TensorDataset(tensors(IMAGES).tensors[0], torch.tensor(np.eye(3, dtype=dtype)[LABELS]))
    for source in (channels_first, sliced(IMAGES, np.eye(6, dtype=dtype)[LABELS])):
        data = load_images(source)
        assert np.array_equal(data.images, IMAGES)
        assert np.array_equal(data.labels, LABELS)


def test_grey_batches_whose_labels_look_one_hot_are_still_batches():
    labels = np.tile([0, 1, 0], 7)
    grey = IMAGES[:21, ..., 0]
    for source in (sliced(grey, labels).batch(3), DataLoader(Items(lambda k: (grey[k], labels[k]), 21), 3)):
        data = load_images(source)
        assert np.array_equal(data.images[..., 0], grey)
        assert np.array_equal(data.labels, labels)


def test_several_labels_to_an_image_are_refused():
    with pytest.raises(ValueError, match="not one-hot"):
        load_images(TensorDataset(tensors(IMAGES).tensors[0], torch.tensor([[1, 0, 1]] * 23)))


def test_nested_facts_become_columns():
    assert [*load_images(Items(with_nested_facts)).columns["meta.site"][:3]] == ["a", "b", "a"]


class Wrapper:
    """Some rows of a data set, with other numbers for its classes. It passes on questions that it cannot answer."""

    def __init__(self, dataset, rows, numbers):
        self.dataset = dataset
        self.rows = rows
        self.numbers = numbers

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, position):
        item = self.dataset[self.rows[position]]
        return item | {"label": self.numbers[item["label"]]}

    def __getattr__(self, name):
        return getattr(self.dataset, name)


@pytest.mark.parametrize("rows", [range(23), np.flatnonzero(LABELS > 0)])
def test_the_names_inside_a_wrapper_that_renumbers_are_not_used(rows):
    wrapper = Wrapper(Rows(), rows, numbers=[2, 1, 0])
    for source in (wrapper, DataLoader(Subset(wrapper, range(len(rows))), 4)):
        data = load_images(source, class_names=["x", "y", "z"])
        assert np.array_equal(data.labels, 2 - LABELS[rows])
        assert load_images(source).class_names is None


def test_the_names_inside_a_wrapper_that_keeps_the_numbers_are_used():
    wrapper = Wrapper(Subset(Rows(), SOME), range(len(SOME)), numbers=[0, 1, 2])
    data = load_images(DataLoader(wrapper, 4, sampler=[3, 1, 0]), class_names=["x", "y", "z"])
    assert np.array_equal(data.labels, 2 - LABELS[[7, 3, 2]])


def test_a_stream_of_8_bit_pictures_may_hold_a_deep_one():
    deep = IMAGES[1, ..., 0] * np.uint16(200) + 3

    class Mixed(IterableDataset):
        def __iter__(self):
            return ((Image.fromarray(image), 0) for image in (IMAGES[0, ..., 0], deep, IMAGES[2, ..., 0]))

    expected = np.array([IMAGES[0, ..., 0], deep / 257, IMAGES[2, ..., 0]])
    assert load_images(Mixed()).images[..., 0] == pytest.approx(expected)
