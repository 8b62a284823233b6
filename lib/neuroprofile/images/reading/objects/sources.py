"""How to go through each kind of data set once: in a fixed order, with no image left out, and to an end."""

import hashlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from neuroprofile.images.reading.objects.items import Item, are_batches, fields_of, image_key, items_in

# So many items are read in advance, to see how a data set behaves.
SAMPLE_SIZE = 200
# A stream of unknown length counts as endless once it has given its images more than so many times on average,
MAX_REPETITIONS = 3
# provided that it has given this many. A short stream may well hold a few images many times.
MIN_ENDLESS_LENGTH = 1_000
# It also counts as endless from this length on, since a stream of augmented images never repeats.
MAX_STREAM_LENGTH = 1_000_000
# The value of tf.data.INFINITE_CARDINALITY.
_TF_INFINITE = -1
# In a tf.data element_spec: batches that all have one size, and batches of images without an axis of channels.
_TF_FIXED_BATCHES = r"shape=\(\d+(, \w+){3}\)"
_TF_GREY_BATCHES = r"shape=\(None, \d+, (\d\d+|[5-9])\)"
# Whoever made a DataLoader has imported this module already.
_TORCH_DATA = "torch.utils.data"
_ONE_PASS = "Give one pass over the images: remove .repeat() or the endless loop."


class Source:
    """A data set as single items.

    `dataset` is what the user gave, or the data set in their DataLoader. `rows` are the indices that the loader's
    sampler chooses from it, or None for all. If `is_indexed`, `item` reads any one item without the others.
    """

    def __init__(self, given: Any, label_column: str | None) -> None:
        _refuse_what_cannot_be_read_whole(given)
        self.dataset = given
        self.rows: list[Any] | None = None
        self._loader = None
        if is_a(given, "torch", "DataLoader"):
            self.dataset = given.dataset
            self.rows = _sampled_rows(given) if has_index(self.dataset) else None
            self._loader = _orderly_loader(given, self.rows)
        self._undecoded = _without_decoding(self.dataset)
        if self._loader is None and is_a(self.dataset, "datasets", "Dataset") and self.dataset.format["type"]:
            _refuse_an_unknown_transform(self.dataset)
        self._is_batched = self._yields_batches(label_column)
        self.is_indexed = self._loader is None and has_index(self.dataset) and not self._is_batched

    def item(self, position: int) -> Item:
        return next(items_in(self._element(position), is_batch=False))

    def __iter__(self) -> Iterator[Item]:
        stated_length = self._stated_length()
        fingerprints = set()
        count = 0
        for position, element in enumerate(self._elements()):
            for item in items_in(element, self._is_batched):
                yield item  # first, since hashing decodes a picture, which then no longer tells its depth
                if position >= stated_length:
                    fingerprints.add(fingerprint(item))
                    count += 1
                    _refuse_if_endless(count, len(fingerprints))

    def _elements(self) -> Iterator[Any]:
        if self._loader is not None:
            return iter(self._loader)
        if has_index(self.dataset):  # Keras's iterators have an index, but go round for ever when iterated
            return map(self._element, range(self._stated_length()))
        return iter(self.dataset)

    def _element(self, position: int) -> Any:
        row = position if self.rows is None else self.rows[position]
        if self._undecoded is not None:
            element = self._undecoded[row]
            if any(isinstance(value, bytes) for value in fields_of(element).values()):
                return element
        return self.dataset[row]

    def _stated_length(self) -> int:
        """How many elements the data set claims to have, or 0 if it does not say."""
        try:
            return len(self.dataset if self.rows is None else self.rows)
        except (TypeError, NotImplementedError):
            return 0

    def _yields_batches(self, label_column: str | None) -> bool:
        if self._loader is not None and self._loader.batch_sampler is not None:
            return True
        if re.search(_TF_GREY_BATCHES, str(getattr(self.dataset, "element_spec", ""))):
            return _first_image(self._elements()).ndim > 2
        return are_batches(islice(self._elements(), SAMPLE_SIZE), label_column)


def is_a(thing: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(
        kind.__name__ == name and kind.__module__.split(".")[0] == package for kind in type(thing).__mro__
    )


def has_index(dataset: Any) -> bool:
    is_stream = any("Iterable" in kind.__name__ for kind in type(dataset).__mro__)
    return not is_stream and hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")


def fingerprint(item: Item) -> bytes:
    """A hash of the item's image."""
    content = item.image if isinstance(item.image, bytes) else item.image.tobytes()
    return hashlib.sha256(content).digest()


def _first_image(elements: Iterator[Any]) -> np.ndarray:
    fields = fields_of(next(elements, np.empty((0, 0))))
    return np.asarray(fields[image_key(fields)])


def _refuse_what_cannot_be_read_whole(given: Any) -> None:
    if inspect.isgenerator(given):
        raise ValueError(
            "A generator runs only once, and may be endless. "
            "Give a data set that can be read again, or a pair of arrays (images, labels)."
        )
    if hasattr(given, "cardinality") and given.cardinality() == _TF_INFINITE:
        raise ValueError(f"The data set repeats for ever. {_ONE_PASS}")
    if re.search(_TF_FIXED_BATCHES, str(getattr(given, "element_spec", ""))):
        raise ValueError("The data set may leave out its last images. Batch it without drop_remainder.")


def _refuse_if_endless(count: int, distinct: int) -> None:
    """Refuse a stream that has given `count` images beyond its stated length, `distinct` of them different."""
    if count > max(MIN_ENDLESS_LENGTH, MAX_REPETITIONS * distinct):
        raise ValueError(
            "The data set seems to repeat for ever: "
            f"its first {count:,} images hold only {distinct:,} different ones. {_ONE_PASS}"
        )
    if count > MAX_STREAM_LENGTH:
        raise ValueError(
            f"The data set seems endless: it has given {MAX_STREAM_LENGTH:,} images, "
            f"and states no length. {_ONE_PASS} If it does end, give it a __len__."
        )


def _refuse_an_unknown_transform(dataset: Any) -> None:
    """A Hugging Face transform that stores its tensor under a name of its own would otherwise be ignored."""
    fields = fields_of(next(iter(dataset), np.empty((0, 0))))
    key = image_key(fields)
    if isinstance(fields[key], np.ndarray):
        return
    for name, value in fields.items():
        is_added = name.split(".")[0] not in dataset.features
        if is_added and isinstance(value, np.ndarray) and value.ndim > 2:
            raise ValueError(
                f"The data set's transform adds {name!r} beside the image {key!r}. Name it 'pixel_values' "
                "if the model takes it, and otherwise remove it."
            )


def _without_decoding(dataset: Any) -> Any:
    """A Hugging Face Dataset that hands over its picture files, so that they are read like any others.

    Its own decoding loses a file's depth and fails on damaged EXIF. None if a format, a transform or a mode applies.
    """
    if not is_a(dataset, "datasets", "Dataset") or dataset.format["type"]:
        return None
    pictures = {name: kind for name, kind in dataset.features.items() if is_a(kind, "datasets", "Image")}
    if len(pictures) != 1:
        return None
    [(name, feature)] = pictures.items()
    return None if feature.mode else dataset.cast_column(name, replace(feature, decode=False))


def _sampled_rows(loader: Any) -> list[Any] | None:
    """The indices that a DataLoader can draw, whatever chance or drop_last would leave out. None means all."""
    data = sys.modules[_TORCH_DATA]
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        count = len(sampler.data_source)
        return None if count == len(loader.dataset) else list(range(count))
    if type(sampler) is data.WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.cpu().numpy()).tolist()

    first = _one_epoch(sampler, len(loader.dataset))
    second = _one_epoch(sampler, len(loader.dataset))
    if set(first) != set(second):
        raise ValueError(
            "The DataLoader's sampler draws different images in each epoch. Give its "
            ".dataset, or a Subset of that."
        )
    shuffles = first != second or type(sampler) is data.SubsetRandomSampler
    return sorted(set(first)) if shuffles else list(dict.fromkeys(first))


def _one_epoch(sampler: Any, dataset_size: int) -> list[Any]:
    """The indices that a sampler or a batch sampler yields."""
    most = max(MIN_ENDLESS_LENGTH, MAX_REPETITIONS * dataset_size)
    draws = list(islice(sampler, most + 1))
    if len(draws) > most:
        raise ValueError(
            "The DataLoader's sampler seems to repeat for ever. Give its .dataset, or a Subset of that."
        )
    indices: list[Any] = []
    for draw in draws:
        indices += draw if np.ndim(draw) and not isinstance(draw, tuple) else [draw]
    return [index.item() if hasattr(index, "item") else index for index in indices]


def _orderly_loader(loader: Any, rows: list[Any] | None) -> Any:
    """A DataLoader like this one that gives `rows` in order and drops none, or None if its data set will do."""
    data = sys.modules[_TORCH_DATA]
    is_indexed = has_index(loader.dataset)
    options: dict[str, Any] = {"batch_size": loader.batch_size, "sampler": rows}
    if loader.batch_sampler is not None:
        if is_indexed and loader.collate_fn is data.default_collate:
            return None
        if loader.batch_size is None:
            options["batch_size"] = len(next(iter(loader.batch_sampler), [0]))
    elif isinstance(loader.sampler, data.BatchSampler):  # the data set itself takes a list of indices
        indices = range(len(loader.dataset)) if rows is None else rows
        options["sampler"] = data.BatchSampler(indices, loader.sampler.batch_size, drop_last=False)
    elif is_indexed and loader.collate_fn is data.default_convert:
        return None
    return data.DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **options,
    )
