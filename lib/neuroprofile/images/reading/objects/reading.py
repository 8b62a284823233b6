"""A data set object as an InputSet."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Made, require_finite
from neuroprofile.data import streams
from neuroprofile.data.errors import ShapeNeeded
from neuroprofile.data.input_set import InputSet, renamed
from neuroprofile.data.labels import encode_labels, label_among
from neuroprofile.data.tables import as_texts
from neuroprofile.images.reading.decoding import Decoded, decoded, depth_facts, pixels_of
from neuroprofile.images.reading.objects.items import ORIGIN
from neuroprofile.images.reading.objects.names import names_of
from neuroprofile.images.reading.objects.sources import SAMPLE_SIZE, Source, fingerprint, is_a
from neuroprofile.images.reading.options import ReadOptions
from neuroprofile.storage.files import writing

# Undoing float32 arithmetic on whole pixel values misses them by less than this.
ROUNDING_ERROR = 0.01


def is_data_set(source: Any) -> bool:
    if isinstance(source, str | bytes | os.PathLike | list | tuple | Mapping) or hasattr(source, "__array__"):
        return False
    return hasattr(source, "__iter__") or hasattr(source, "__getitem__")


def load_data_set(given: Any, options: ReadOptions) -> InputSet:
    """One pass finds the labels. What cannot be indexed goes to a temporary file meanwhile, so memory stays flat."""
    source = Source(given, options.label_column)
    converter = _Converter(_repeatable_sample(source), options)
    records = []
    sizes = []
    peaks = []
    are_bytes = []
    with tempfile.TemporaryFile() as spool, writing(f"A temporary file in {tempfile.gettempdir()}"):
        for row, item in enumerate(source):
            image = converter.convert(item.image, row)
            records.append(item.facts)
            sizes.append(image.size)
            are_bytes.append(image.pixels.dtype == np.uint8)
            if image.peak is not None:
                peaks.append(image.peak)
            if not source.is_indexed:
                spool.write(image.pixels.tobytes())
                streams.check_unpacked_size(f"{ORIGIN}, which may be endless,", spool.tell())
        shape = (len(records), *converter.shape)
        dtype = np.uint8 if all(are_bytes) else np.float32
        if source.is_indexed:
            images: Made = _Indexed(source, converter, shape, dtype)
        else:
            images = _Spooled(spool, are_bytes, shape, dtype)

    data = InputSet(
        images,
        sources=_file_names(source, len(records)),
        sizes=np.array(sizes),
        **depth_facts(max(peaks, default=None), options.framing.bits, ORIGIN),
    )
    return _with_labels(data, pd.DataFrame(records, index=range(len(records))), source, options)


def _with_labels(data: InputSet, table: pd.DataFrame, source: Source, options: ReadOptions) -> InputSet:
    """Add the labels and further columns to a set. `table` has a row for each item, with all but its image."""
    label = label_among(list(table), options.label_column, ORIGIN)
    shown = table.assign(row=table.index)
    own_names = None
    for column in table:
        values = _values(table[column])
        names = names_of(source, column, values, column == label)
        if names and (column != label or values.ndim == 1):
            shown[column] = table[column].map(dict(enumerate(names)))
        if column == label:
            own_names = names
    data = replace(data, columns=as_texts(shown))
    if not label:
        return data

    classes = options.class_names
    if own_names and classes and set(own_names).isdisjoint(classes):
        own_names = None  # the caller's names are others for the same numbers
    values = _values(table[label])
    fields = encode_labels(values, own_names or classes, ORIGIN)
    fields["labels_are_names"] = bool(own_names) or values.dtype.kind in "US"
    data = replace(data, **fields)
    return renamed(data, classes, ORIGIN) if own_names and classes else data


def _repeatable_sample(source: Source) -> list[Any]:
    """The first images, provided that a second reading gives the same."""
    sample = list(islice(source, SAMPLE_SIZE))
    first = [fingerprint(item) for item in sample]
    second = [fingerprint(item) for item in islice(source, SAMPLE_SIZE)]
    if not sample or first != second:
        raise ValueError(
            "The data set is empty, or gives other images when it is read again: it shuffles, augments, runs only "
            "once or is an endless iterator. Give one pass over it, without random transforms, and with shuffle=False."
        )
    return [item.image for item in sample]


def _values(column: pd.Series) -> np.ndarray:
    """A column as an array, with a second axis if its cells are lists of one length."""
    try:
        return np.array(column.tolist())
    except ValueError:
        return column.astype(str).to_numpy()


def _file_names(source: Source, count: int) -> list[str] | None:
    """Those of a torchvision ImageFolder, if the items are its files."""
    folder = source.dataset
    if (
        not is_a(folder, "torchvision", "DatasetFolder")
        or source.rows is not None
        or len(folder.samples) != count
    ):
        return None
    return [os.path.relpath(path, folder.root) for path, _ in folder.samples]


class _Converter:
    """Turns an item's image into what its file would give: scaling and normalising, if done already, are undone."""

    def __init__(self, sample: list[Any], options: ReadOptions) -> None:
        self._channels = options.channels
        self._framing = options.framing
        floats = [image for image in sample if isinstance(image, np.ndarray) and image.dtype.kind == "f"]
        self._undo = options.preprocess.undoing(floats) if floats and options.preprocess else None
        if not self._channels:
            self._channels = max(
                self._decoded(image, row).pixels.shape[2] for row, image in enumerate(sample)
            )
        self.shape = self._decoded(sample[0], 0).pixels.shape

    def convert(self, image: Any, row: int) -> Decoded:
        """The image in the data set's one shape: uint8 if that holds its values, and otherwise float32."""
        result = self._decoded(image, row)
        if result.pixels.shape != self.shape:
            raise ShapeNeeded(
                f"Row {row} of the data set has the shape {result.pixels.shape}, but the first row has "
                f"{self.shape}. Give a Preprocess with resize and crop."
            )
        return result._replace(pixels=_as_bytes_if_exact(result.pixels))

    def _decoded(self, image: Any, row: int) -> Decoded:
        """The pixels of an array, of a picture file's bytes, or of a Pillow picture."""
        if isinstance(image, np.ndarray):
            return Decoded(pixels=self._pixels_of_array(image, row), size=image.shape[:2])
        read = partial(pixels_of, channels=self._channels, framing=self._framing)
        if isinstance(image, bytes):
            return decoded(image, f"Row {row} of the data set", read)
        try:
            return read(image)
        except (ValueError, OSError) as error:
            raise ValueError(f"Row {row} of the data set cannot be read as an image: {error}") from error

    def _pixels_of_array(self, image: np.ndarray, row: int) -> np.ndarray:
        """An array of (height, width, channels) with its preprocessing undone, and resized and cropped."""
        require_finite(image[None], "The data set's images", row)
        if self._undo:
            image = self._undo(image)
            if abs(image - np.rint(image)).max() < ROUNDING_ERROR:
                image = np.rint(image)
        image = _as_bytes_if_exact(image)
        if image.shape[2] == 1 and self._channels == 3:
            image = image.repeat(3, axis=2)
        is_framed = self._framing.size(*image.shape[:2]) == image.shape[:2]
        return image if is_framed else self._framing.of_array(image)


def _as_bytes_if_exact(pixels: np.ndarray) -> np.ndarray:
    as_bytes = pixels.astype(np.uint8)
    return as_bytes if np.array_equal(pixels, as_bytes) else pixels.astype(np.float32)


class _Indexed(Made):
    """Images that are fetched from the data set when sliced."""

    def __init__(self, source: Source, converter: _Converter, shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(shape, dtype)
        self._source = source
        self._converter = converter

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for place, row in enumerate(rows.tolist()):
            result[place] = self._converter.convert(self._source.item(row).image, row).pixels
        return result


class _Spooled(Made):
    """Images that lie end to end in a file, each as uint8 where `are_bytes` says so, and otherwise as float32."""

    def __init__(self, file: IO[bytes], are_bytes: list[bool], shape: tuple[int, ...], dtype: Any) -> None:
        super().__init__(shape, dtype)
        file.flush()
        self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)  # this outlives the file
        self._are_bytes = are_bytes
        lengths = np.where(are_bytes, 1, 4) * np.prod(shape[1:])
        self._offsets = np.cumsum(lengths) - lengths

    def _make(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for place, row in enumerate(rows.tolist()):
            stored_as = np.uint8 if self._are_bytes[row] else np.float32
            result[place] = np.ndarray(self.shape[1:], stored_as, self._content, self._offsets[row])
        if hasattr(mmap, "MADV_DONTNEED"):  # give the pages back, so that memory stays flat
            self._content.madvise(mmap.MADV_DONTNEED)
        return result
