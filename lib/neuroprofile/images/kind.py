"""Images as a kind of input: the implementation of `changes.kinds.InputKind`, which documents each method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, ValueRange, as_images, as_many_as_fit, child_seed
from neuroprofile.changes.families import REFLECT, Family, Fill, require_grids
from neuroprofile.changes.kinds import InputKind, kind_named
from neuroprofile.data.dataset import IMAGES, Dataset, Split
from neuroprofile.data.duplicates import Duplicates
from neuroprofile.data.input_set import FileList, GivenLabels, InputSet
from neuroprofile.data.label_checks import Failure
from neuroprofile.display import thumbnail
from neuroprofile.images import appearance, synthetic
from neuroprofile.images.augmentation import AUGMENTATIONS, augmented
from neuroprofile.images.blank import PlainImages, are_blank
from neuroprofile.images.catalogue import DEFAULT_FAMILIES, FAMILIES, GEOMETRIC, FamilyContext, combination
from neuroprofile.images.duplicates import find_duplicates
from neuroprofile.images.flattened import look_like_images
from neuroprofile.images.framing import are_thumbnails
from neuroprofile.images.input_checks import check_inputs
from neuroprofile.images.pixel_range import pixel_range_of, scale_problem
from neuroprofile.images.preprocess import Preprocess
from neuroprofile.images.reading.given_labels import given_labels
from neuroprofile.images.reading.listing import read_listing
from neuroprofile.images.reading.loading import (
    holds_pictures,
    images_for,
    is_listing,
    load_for_shape,
    pictures_for,
)
from neuroprofile.images.reading.pictures import is_picture, pictures_in
from neuroprofile.images.resampling import fill_for
from neuroprofile.models.classifier import Classifier, as_inputs, takes_images
from neuroprofile.models.layouts import MAX_CHANNELS
from neuroprofile.models.traced_sample import TracedSample
from neuroprofile.rows.reading import flat_sample
from neuroprofile.trace import Traceable

# Pixel values among the synthetic OOD images, which bounds the time to trace them.
MAX_OOD_VALUES = 10_000_000


@dataclass
class Images(InputKind):
    """What the images of one data set look like.

    Attributes:
        shape: (height, width, channels), or (height, width).
        pixel_range: the values of black and of white.
        fill: what geometric transformations and augmentations bring in from beyond the border.
        plain: the data set's own images of one plain colour, which are no blank frames. None if it has none.
    """

    shape: tuple[int, ...]
    pixel_range: tuple[float, float]
    fill: Fill
    plain: PlainImages | None = None

    name = IMAGES
    noun = "image"
    column_names: ClassVar[Mapping[str, str]] = {}
    augmentations = tuple(AUGMENTATIONS)
    families = DEFAULT_FAMILIES
    # The study judges the monitor on the geometric families, so it is not tuned on them.
    tuning_families = tuple(name for name in DEFAULT_FAMILIES if name not in GEOMETRIC)

    @classmethod
    def recognises(cls, source: Any, net: Classifier, settings: Any) -> bool:
        """Flat rows are images if the model or a setting gives them a shape, or if they look like images."""
        if takes_images(net) or holds_pictures(source):
            return True
        if settings.image_shape or settings.resize or settings.crop or net.preprocess.framing:
            return not kind_named("text").recognises(source, net, settings)  # no shape makes images of texts
        rows = flat_sample(source)
        return rows is not None and look_like_images(rows)

    @classmethod
    def adapted(cls, net: Traceable) -> Traceable:
        return net

    @classmethod
    def load(cls, given: Any, net: Traceable) -> Array:
        """A `Classifier` also takes a path, and has its images resized and cropped."""
        return as_images(as_inputs(net, given) if isinstance(net, Classifier) else given)

    @classmethod
    def read_set(
        cls,
        source: Any,
        shape: Sequence[int | None] | None,
        preprocess: Preprocess,
        settings: Mapping[str, Any],
        *,
        class_names: list[str] | None = None,
        label_column: str | None = "",
    ) -> InputSet:
        return load_for_shape(
            source,
            shape,
            shape=settings["image_shape"],
            class_names=class_names,
            preprocess=preprocess,
            label_column=label_column,
        )

    @classmethod
    def read_new(
        cls,
        given: Any,
        dataset: Dataset,
        preprocess: Preprocess,
        settings: Mapping[str, Any],
        *,
        scale_of: str | None,
    ) -> InputSet:
        read = pictures_for if isinstance(given, FileList) else images_for
        data = read(given, dataset.shape, preprocess)
        if scale_of and (problem := scale_problem(data.images, dataset.values[:2], scale_of)):
            raise ValueError(problem)
        return data

    @classmethod
    def files_in(cls, path: Path, *, allow_missing: bool = False) -> FileList | None:
        if path.is_dir():
            return FileList(path, pictures_in(path))
        if not is_listing(path):
            return None
        listing = read_listing(path.expanduser())
        return FileList(listing.folder, listing.files(allow_missing=allow_missing))

    @classmethod
    def labels_in(
        cls,
        path: Path,
        files: list[str],
        dataset: Dataset,
        label_column: str | None,
        settings: Mapping[str, Any],
    ) -> GivenLabels | None:
        return given_labels(path, files, dataset.class_names, label_column)

    @classmethod
    def is_input_file(cls, path: Path) -> bool:
        return is_picture(path)

    @classmethod
    def check_settings(cls, settings: Any) -> None:
        require_grids(settings, combination)

    @classmethod
    def are_small(cls, shape: tuple[int, ...]) -> bool:
        return are_thumbnails(shape)

    @classmethod
    def check_inputs(
        cls, sets: Mapping[str, Split], dataset: Dataset, sample: TracedSample, settings: Any, **options: Any
    ) -> list[Failure]:
        return check_inputs(sets, dataset, sample, settings, **options)

    @classmethod
    def duplicates(cls, test: Split, train: Split | None) -> Duplicates:
        return find_duplicates(test, train)

    @classmethod
    def built_in_family(cls, name: str, net: Classifier, dataset: Dataset, settings: Any) -> Family:
        context = FamilyContext(
            net=net, dataset=dataset, settings=settings, seed=partial(child_seed, settings.seed)
        )
        family = FAMILIES[name](context)
        assert family is not None, "only an attack can be ruled out"
        return family

    @classmethod
    def describing(cls, inputs: Array, *, fill: Fill | None = None) -> Self:
        _require_channels_last(inputs.shape[1:])
        fill = fill_for(inputs) if fill is None else fill
        pixel_range = pixel_range_of(inputs)
        plain = PlainImages.among(inputs, pixel_range)
        return cls(shape=inputs.shape[1:], pixel_range=pixel_range, fill=fill, plain=plain)

    @classmethod
    def for_audit(cls, inputs: Array, settings: Any) -> tuple[Self, ValueRange]:
        """The range is from black to white, or wider if the pixels go beyond those. `border` decides the fill."""
        found = ValueRange.of(inputs)
        if found.span == 0:
            raise ValueError(f"Every pixel of the test images is {found.low:g}: there is nothing to audit.")
        black, white = pixel_range_of(inputs)
        values = ValueRange(low=min(black, found.low), high=max(white, found.high), whole=found.whole)
        fill: Fill = values.low if settings.border == "fill" else REFLECT
        if settings.border == "auto":
            fill = fill_for(inputs)
        return cls(shape=inputs.shape[1:], pixel_range=(values.low, values.high), fill=fill), values

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], *, fill: Fill) -> Self:
        black, white = stored["pixels"].tolist()
        plain = PlainImages.from_arrays(stored)
        return cls(shape=tuple(stored["shape"].tolist()), pixel_range=(black, white), fill=fill, plain=plain)

    def arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {"shape": self.shape, "pixels": self.pixel_range}
        return arrays | self.plain.arrays() if self.plain else arrays

    def require_shape(self, inputs: Array, owner: str) -> None:
        """Grey images may come with or without an axis of channels."""
        shape = inputs.shape[1:]
        _require_channels_last(shape)
        if (*shape, 1)[:3] != (*self.shape, 1)[:3]:
            raise ValueError(f"These images have the shape {shape}, but {owner} have {self.shape}.")

    def require_scale(self, inputs: Array, owner: str, *, labelled: bool = False) -> None:
        if problem := scale_problem(inputs, self.pixel_range, owner, labelled=labelled):
            raise ValueError(problem)

    def are_blank(self, inputs: np.ndarray) -> np.ndarray:
        return are_blank(inputs, self.pixel_range, self.plain)

    def augmented(self, inputs: np.ndarray, augmentation: str) -> np.ndarray:
        return augmented(inputs, augmentation, self.fill)

    def ood_inputs(self, most: int, seed: int) -> np.ndarray:
        count = as_many_as_fit(self.shape, most, MAX_OOD_VALUES)
        return synthetic.noise_images(self.shape, count, self.pixel_range, seed)

    @classmethod
    def tuning_ood(cls, held_out: Array, seed: int) -> dict[str, np.ndarray]:
        return synthetic.torn_and_blotched(held_out, seed)

    def traits(self, split: Split, original_sizes: np.ndarray | None) -> pd.DataFrame:
        return appearance.traits(split, original_sizes, self.pixel_range)

    def preview(self, item: np.ndarray) -> np.ndarray:
        return thumbnail(item, self.pixel_range)

    @classmethod
    def shown(cls, before: np.ndarray | None, after: np.ndarray, shape: tuple[int, ...]) -> list[str]:
        return appearance.page_pictures(before, after, lossless=are_thumbnails(shape))


def _require_channels_last(shape: tuple[int, ...]) -> None:
    if len(shape) == 3 and shape[0] <= MAX_CHANNELS < shape[2]:
        raise ValueError(f"Images of shape {shape} have their channels first. Put them last.")
