"""From what a data set yields (a tuple, a dict or a bare image, alone or in a batch) to single items."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from neuroprofile.arrays import as_array
from neuroprofile.data.labels import label_among
from neuroprofile.models.layouts import MAX_CHANNELS

ORIGIN = "the data set"
# By precedence. A Hugging Face transform adds `pixel_values`, and often leaves the untransformed `image` beside it.
IMAGE_KEYS = ("pixel_values", "image", "img")

Picture = Image.Image | bytes  # the latter is the content of a picture file


class Item(NamedTuple):
    image: Picture | np.ndarray  # an array is (height, width, channels)
    facts: dict[str, Any]  # the label and the other entries, as plain Python values


def fields_of(element: Any) -> dict[str, Picture | np.ndarray]:
    """The entries of a dict or of a tuple (image, label, ...). A nested entry gets a name such as "meta.site"."""
    if isinstance(element, Mapping) and not _is_undecoded(element):
        return dict(_flattened(element))
    parts = element if isinstance(element, tuple | list) else [element]
    entries: dict[Any, Any] = {}
    for position, part in enumerate(parts):
        if isinstance(part, Mapping) and not _is_undecoded(part):
            entries |= {name: value for name, value in part.items() if name not in entries}
        elif position < 2:
            entries[("image", "label")[position]] = part
    return dict(_flattened(entries))


def image_key(fields: Mapping[str, Any]) -> str:
    """The name of the entry that the model is given."""
    candidates = [name for name, value in fields.items() if _may_be_image(value)]
    if not candidates:
        raise ValueError(
            f"The data set's items have no image among their fields {list(fields)}. Give (image, label) "
            "pairs, or a list of paths."
        )
    usual = [name for name in IMAGE_KEYS if name in candidates]
    return (usual or candidates)[0]


def are_batches(elements: Iterable[Any], label_column: str | None) -> bool:
    """Whether a data set that begins with these elements yields batches, to judge by their shapes and labels.

    Only three axes leave a doubt. They are a batch of grey images if there is always a label for each position on
    the first axis, unless those are better read as one image's row of class indicators, such as a one-hot label.
    """
    always_indicators = True
    lengths = set()
    for element in elements:
        fields = fields_of(element)
        image = fields[image_key(fields)]
        if not isinstance(image, np.ndarray):
            return False
        label: Any = fields.get(label_among(list(fields), label_column or None, ORIGIN) or "")
        if image.ndim == 4 and len(image) == 1 and label is not None:
            return np.shape(label)[:1] == (1,)  # otherwise it is an image processor's batch of one picture
        if image.ndim != 3:
            return image.ndim > 3
        if np.shape(label)[:1] != image.shape[:1]:
            return False
        is_probabilities = (
            label.ndim == 1 and label.dtype.kind in "biuf" and 0 <= label.min() <= label.max() <= 1
        )
        has_channels = image.shape[0] in (1, 3) or image.shape[2] <= MAX_CHANNELS
        always_indicators &= is_probabilities and (has_channels or bool(np.isclose(label.sum(), 1)))
        lengths.add(image.shape[0])
    return not (always_indicators and len(lengths) == 1)


def items_in(element: Any, is_batch: bool) -> Iterator[Item]:
    """The one item of an element, or the several of a batch."""
    fields = fields_of(element)
    image = fields.pop(image_key(fields))
    others = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    if not is_batch or not isinstance(image, np.ndarray):
        facts = {name: value.tolist() for name, value in others.items() if value.ndim < 2}
        yield Item(image=_channels_last(image), facts=facts)
        return
    shared = {name: value.tolist() for name, value in others.items() if value.ndim == 0}
    per_image = {
        name: value.tolist()
        for name, value in others.items()
        if value.ndim in (1, 2) and len(value) == len(image)
    }
    for position, each in enumerate(image):
        facts = {name: values[position] for name, values in per_image.items()}
        yield Item(image=_channels_last(each), facts=facts | shared)


def _may_be_image(value: Any) -> bool:
    return isinstance(value, Picture) or (value.ndim > 1 and value.dtype.kind in "biuf")


def _channels_last(image: Any) -> Any:
    """One image's array as (height, width, channels). A picture stays as it is."""
    if not isinstance(image, np.ndarray):
        return image
    if image.ndim == 4 and len(image) == 1:
        image = image[0]
    if image.ndim > 3:
        raise ValueError(
            f"An image of the data set has the shape {image.shape}. Each label must belong to a single image."
        )
    image = np.atleast_3d(image)
    return np.moveaxis(image, 0, -1) if image.shape[0] <= MAX_CHANNELS < image.shape[2] else image


def _flattened(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Picture | np.ndarray]]:
    for name, value in entries.items():
        if isinstance(value, Mapping) and not _is_undecoded(value):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _plain(value)


def _is_undecoded(value: Mapping[Any, Any]) -> bool:
    """Whether this is how Hugging Face stores a picture: a file's content, or its path."""
    if value.keys() != {"bytes", "path"}:
        return isinstance(value.get("bytes"), bytes)
    return isinstance(value["bytes"], bytes) or (
        isinstance(value["path"], str) and Path(value["path"]).is_file()
    )


def _plain(value: Any) -> Picture | np.ndarray:
    """An entry as a picture or an array. What fits neither, such as a ragged list of boxes, becomes blank."""
    if isinstance(value, Mapping):
        return value["bytes"] or Path(value["path"]).read_bytes()
    if isinstance(value, Image.Image):
        return value
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.asarray(as_array(value, "Images") if hasattr(value, "detach") else value)
        is_bytes = array.size and isinstance(array.flat[0], bytes)
        return np.char.decode(array.astype(bytes), "utf-8", "replace") if is_bytes else array
    return np.array("")
