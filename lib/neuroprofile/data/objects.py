"""The data set objects of PyTorch, TensorFlow and Hugging Face, known by how they behave and never imported."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from neuroprofile.arrays import Made, as_array, require_finite
from neuroprofile.data import arrays
from neuroprofile.data.dataset import ImageSet
from neuroprofile.data.labels import distinct_names, encode_labels, label_among, renamed
from neuroprofile.data.listing import as_texts
from neuroprofile.data.pictures import Framing, decoded, pixels_of
from neuroprofile.files import writing

Item = tuple[Any, dict[str, Any]]  # an image, and what else is known of it
_ORIGIN, _SAMPLE, _TF_INFINITE = "the data set", 200, -1
_FIXED_BATCH = r"shape=\(\d+(, \w+){3}\)"


def is_data_set(source: Any) -> bool:
    if isinstance(source, str | bytes | os.PathLike | list | tuple | Mapping) or hasattr(source, "__array__"):
        return False
    return hasattr(source, "__iter__") or hasattr(source, "__getitem__")


def load_data_set(
    source: Any,
    classes: list[str] | None,
    channels: int | None,
    framing: Framing,
    label_column: str | None,
    preprocess: Any,
) -> ImageSet:
    """One pass finds the labels. What cannot be indexed goes to a temporary file meanwhile, so memory stays flat."""
    source = _unwrapped(source)
    sample = [*islice(_items(source), _SAMPLE)]
    again = [np.asarray(image) for image, _ in islice(_items(source), _SAMPLE)]
    if not sample or len(again) != len(sample) or not all(map(np.array_equal, (x for x, _ in sample), again)):
        raise ValueError(
            "The data set is empty, or gives other images when it is read again: it shuffles, augments or runs only "
            "once. Give it without random transforms, and with shuffle=False."
        )
    pixels = _Pixels([image for image, _ in sample], channels, framing, preprocess)
    indexed, rows, sizes, whole = _is_indexed(source), list[Any](), [], True
    with tempfile.TemporaryFile() as spool, writing(f"A temporary file in {tempfile.gettempdir()}"):
        for image, row in _items(source):
            values = pixels.of(image, len(rows))
            whole = whole and np.array_equal(values, values.astype(np.uint8))
            rows.append(row)
            sizes.append(image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2])
            if not indexed:
                spool.write(values.tobytes())
                arrays.check_unpacked_size(_ORIGIN, spool.tell())
        spool.flush()
        shape = (len(rows), *pixels.shape)
        stored = source if indexed else np.memmap(spool, pixels.dtype, "r", shape=shape)
    images = _Indexed(source, pixels, shape, whole) if indexed else arrays.as_pixels(stored, _ORIGIN, True)
    table = pd.DataFrame(rows)
    is_folder = any(kind.__name__ == "DatasetFolder" for kind in type(source).__mro__)  # torchvision's
    files = [os.path.relpath(path, source.root) for path, _ in source.samples] if is_folder else []
    facts: dict[str, Any] = {"sources": files if len(files) == len(rows) else None, "sizes": np.array(sizes)}
    named = {x: table[x].map(dict(enumerate(names))) for x in table if (names := _names_in(source, x))}
    facts["columns"] = as_texts(table.assign(**named, row=table.index))
    if not (name := label_among([*table], label_column, _ORIGIN)):
        return ImageSet(images, **facts)
    own, given = _names_in(source, name) or _class_names(source), np.array(table[name].tolist())
    if own and classes and not {*own} & {*classes}:
        own = None  # the caller's names are others for the same numbers
    facts["labels_are_names"] = bool(own) or given.dtype.kind in "US"
    data = ImageSet(images, *encode_labels(given, own or classes, _ORIGIN), **facts)
    return renamed(data, classes, _ORIGIN) if own and classes else data


class _Pixels:
    """Turns an item's image into what its file would give: scaling and normalising, if done already, are undone."""

    def __init__(self, sample: list[Any], channels: int | None, framing: Framing, preprocess: Any) -> None:
        self._channels, self._framing = channels, framing
        floats = [x for x in sample if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
        self._undo = preprocess.undoing(floats) if floats and preprocess else None
        self.shape, self.dtype = (), np.dtype(np.float32)
        self._channels = channels or max(self.of(image, 0).shape[2] for image in sample)
        first = self.of(sample[0], 0)
        self.shape, self.dtype = first.shape, np.dtype(np.float32 if floats else first.dtype)

    def of(self, image: Any, row: int) -> np.ndarray:
        if isinstance(image, np.ndarray):
            require_finite(image[None], "The data set's images", row)
            image = self._undo(image) if self._undo else image
            image = np.rint(image) if self._undo and abs(image - np.rint(image)).max() < 0.01 else image
            image = image.astype(np.uint8 if np.array_equal(image, image.astype(np.uint8)) else np.float32)
            image = image.repeat(3, 2) if (image.shape[2], self._channels) == (1, 3) else image
            is_framed = self._framing.size(*image.shape[:2]) == image.shape[:2]
            image = image if is_framed else self._framing.of_array(image)
        else:
            image = pixels_of(image, self._channels, self._framing)[0]
        if self.shape and image.shape != self.shape:
            found = f"Row {row} of the data set has the shape {image.shape}, and the first {self.shape}."
            raise arrays.ShapeNeeded(f"{found} Give a Preprocess with resize and crop.")
        return image.astype(np.promote_types(image.dtype, self.dtype)) if self.shape else image


class _Indexed(Made):
    def __init__(self, source: Any, pixels: _Pixels, shape: tuple[int, ...], whole: bool) -> None:
        super().__init__(shape, np.uint8 if whole else np.float32)
        self._source, self._pixels = source, pixels

    def _make(self, rows: np.ndarray) -> np.ndarray:
        images = [self._pixels.of(next(_split(self._source[row]))[0], row) for row in rows.tolist()]
        return np.array(images, self.dtype).reshape(len(rows), *self.shape[1:])


def _unwrapped(source: Any) -> Any:
    """A DataLoader that only shuffles and batches gives way to its Dataset."""
    if hasattr(source, "cardinality") and source.cardinality() == _TF_INFINITE:
        raise ValueError("The data set repeats for ever. Give it without .repeat().")
    if re.search(_FIXED_BATCH, str(getattr(source, "element_spec", ""))):
        raise ValueError("The data set may leave out its last images. Batch it without drop_remainder.")
    if not hasattr(source, "collate_fn"):
        return source
    sampler = getattr(source.batch_sampler, "sampler", None)
    takes_all = type(sampler).__name__ in ("SequentialSampler", "RandomSampler")
    is_plain = takes_all and getattr(source.collate_fn, "__name__", "") == "default_collate"
    if is_plain and len(source.sampler) == len(source.dataset):
        return source.dataset
    if source.drop_last:
        raise ValueError("The DataLoader may leave out its last images. Give it with drop_last=False.")
    return source


def _is_indexed(source: Any) -> bool:
    streams = hasattr(source, "collate_fn") or any("Iterable" in x.__name__ for x in type(source).__mro__)
    if streams or not (hasattr(source, "__getitem__") and hasattr(source, "__len__") and len(source)):
        return False
    return len([*_split(source[0])]) == 1


def _items(source: Any) -> Iterator[Item]:
    in_batches = getattr(source, "batch_sampler", None) is not None  # else the first shows it
    for element in map(source.__getitem__, range(len(source))) if _is_indexed(source) else source:
        yield from (items := [*_split(element, in_batches)])
        in_batches = in_batches or len(items) > 1


def _split(element: Any, in_batches: bool = False) -> Iterator[Item]:
    """The one or more images of a tuple (image, label, ...), a dict, or a bare image or batch."""
    if not isinstance(element, Mapping):
        parts = element if isinstance(element, tuple | list) else [element]
        pair = dict(zip(("image", "label"), parts, strict=False))
        nested = (part if isinstance(part, Mapping) else {key: part} for key, part in pair.items())
        element = {name: value for part in nested for name, value in part.items()}
    fields = {str(name): _plain(value) for name, value in element.items()}
    pictures = [name for name, x in fields.items() if isinstance(x, Image.Image) or x.ndim > 1]
    if not (pictures := [name for name in pictures if name in ("image", "img", "pixel_values")] or pictures):
        remedy = "Give (image, label) pairs, or paths in a list."
        raise ValueError(f"The data set's items have no image, but {list(fields)}. {remedy}")
    image = fields[pictures[0]]
    others = {name: x for name, x in fields.items() if name != pictures[0] and not isinstance(x, Image.Image)}
    label = others.get("label", np.array(0))
    is_one_hot = label.ndim == 1 and label.dtype.kind == "f" and label.sum() == 1
    grey_batch = label.shape[:1] == np.shape(image)[:1] != (1,) and not is_one_hot
    axes = getattr(image, "ndim", 0)
    if not (axes and (in_batches or axes == 4 or (axes == 3 and grey_batch))):
        image, others = [image], {name: x[None] for name, x in others.items()}
    for k, each in enumerate(image):
        if isinstance(each, np.ndarray):
            each = np.atleast_3d(each)
            each = np.moveaxis(each, 0, -1) if each.shape[0] <= arrays.MAX_CHANNELS < each.shape[2] else each
        yield each, {name: x[k].tolist() for name, x in others.items() if x.ndim < 3}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping) and value.get("bytes"):  # Hugging Face's picture, not yet decoded
        return decoded(value["bytes"], "A picture of the data set", Image.Image.copy)
    if isinstance(value, Image.Image):
        return value
    with suppress(ValueError):  # a ragged list, such as one of boxes
        array = np.asarray(as_array(value, "Images") if hasattr(value, "detach") else value)
        is_bytes = array.size and isinstance(array.flat[0], bytes)
        return np.char.decode(array.astype(bytes), "utf-8", "replace") if is_bytes else array
    return np.array("")


def _names_in(source: Any, column: str) -> list[str] | None:
    """Those of a column that is a ClassLabel."""
    features = getattr(_innermost(source), "features", None)
    names = getattr(features.get(column), "names", None) if isinstance(features, Mapping) else None
    return distinct_names(names) if names else None


def _class_names(source: Any) -> list[str] | None:
    """Those of a Keras directory or an ImageFolder."""
    source = _innermost(source)
    names = getattr(source, "class_names", None) or getattr(source, "class_to_idx", None)
    names = sorted(names, key=names.__getitem__) if isinstance(names, Mapping) else names
    still_hold = names and not getattr(source, "target_transform", None)
    return distinct_names(map(str, names or ())) if still_hold else None


def _innermost(source: Any) -> Any:
    """The data set in a Subset or a DataLoader."""
    return _innermost(source.dataset) if hasattr(source, "dataset") else source
