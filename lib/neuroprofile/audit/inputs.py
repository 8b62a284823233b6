"""What an audit examines: the model, the images and the changes, checked against each other before any long work."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import AfterValidator, BaseModel, BeforeValidator, create_model, model_validator

from neuroprofile.arrays import Array, Rows, ValueRange, as_many_as_fit, batches, in_memory, sample_rows
from neuroprofile.audit.gates import Gate
from neuroprofile.changes.catalogue import NATURAL, combination
from neuroprofile.changes.families import Family
from neuroprofile.changes.geometric import Fill, fill_for
from neuroprofile.checks import blaming_input
from neuroprofile.data.dataset import (
    Dataset,
    ImageSet,
    Split,
    are_thumbnails,
    file_names,
    pixel_range_of,
    scale_caution,
)
from neuroprofile.data.loading import load_for_shape
from neuroprofile.files import legible
from neuroprofile.models.classifier import Classifier, with_layer, with_layers
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.runs.inputs import checked_names, kept, order_doubts, sampled, users_images, users_model
from neuroprofile.runs.settings import (
    PREPROCESS_SETTINGS,
    Count,
    ModelName,
    Place,
    Settings,
    Words,
    layers_of,
    preprocess_under,
    setting,
)

if TYPE_CHECKING:
    from neuroprofile.audit.audit import AuditStage


FEWEST_TEST_IMAGES = 10
_MOST_BYTES_HELD = 2**27  # of a set's pixels; a larger one is read again when needed


@dataclass(frozen=True)
class Subject:
    """`files` names each picture of the test set as loaded, and `hashes` has one of each set's pixels."""

    net: Classifier
    dataset: Dataset
    test: Split
    files: list[str] | None
    train: Split | None
    unfamiliar: Array | None
    unfamiliar_names: pd.DataFrame | None
    families: dict[str, Family]
    fill: Fill
    sizes: Sizes
    hashes: dict[str, str]

    def names_of(self, split: Split) -> pd.DataFrame:
        return _names(split.rows, self.files)


def open_subject(run: "AuditStage") -> Subject:
    settings = run.settings
    with blaming_input():
        net = with_layers(with_layer(users_model(settings, run.trust), settings.layer), layers_of(settings))
        paths = [path for path in (settings.train, settings.test) if path]
        *training, testing = sets = users_images(paths, settings, net, net.preprocess)
        test = sampled(testing, settings.test_size, run.seed("test subset"))
        test = kept(run, "test", replace(test, images=_held(test.images)), testing.sources)
        dataset = _dataset(settings, net, sets, test)
        sizes = Sizes.under(settings, dataset.shape, len(test), dataset.n_classes)
        train = _training(training[0], sizes.train_size, run.seed("train subset")) if training else None
        unfamiliar, names = _unfamiliar(run, net, dataset, sizes.unfamiliar_size)
        images = {"test": test.images, "train": train and train.images, "unfamiliar": unfamiliar}
        hashes = {name: _hash(each) for name, each in images.items() if each is not None}
        for name in [*hashes][1:]:
            _check_alike(run, getattr(settings, name), images[name], dataset)
        for doubt in (*filter(None, (each.caution for each in sets)), *order_doubts(dataset)):
            run.warn(doubt)
        run.dataset = dataset = replace(dataset, weights=with_layer(net, None).identity())
        families = run.families(net, settings.changes)
        fill = fill_for(test.images) if settings.border == "auto" else run.fill(settings.border)
    return Subject(
        net, dataset, test, testing.sources, train, unfamiliar, names, families, fill, sizes, hashes
    )


def _dataset(settings: Any, net: Classifier, sets: list[ImageSet], test: Split) -> Dataset:
    if len(test) < FEWEST_TEST_IMAGES:
        raise ValueError(f"An audit needs at least {FEWEST_TEST_IMAGES} test images, not {len(test)}.")
    if (values := ValueRange.of(test.images)).span == 0:
        raise ValueError(f"Every pixel of the test images is {values.low:g}: there is nothing to audit.")
    n_outputs = net.trace(test.images[:1]).logits.shape[1]
    black, white = pixel_range_of(test.images)
    return Dataset(
        name=legible("/".join(Path(settings.test).parts[-2 if Path(settings.test).is_dir() else -1 :])),
        is_paper_data=False,
        class_names=checked_names(
            settings.classes or sets[0].class_names or net.class_names, sets, n_outputs
        ),
        image_shape=list(test.images.shape[1:]),
        value_range=[min(black, values.low), max(white, values.high), values.whole],
        model_name=legible(Path(settings.model).name),
        input_scale=net.input_scale,
        weights="",
        preprocess=net.preprocess.departures(),
    )


def _training(data: ImageSet, size: int, seed: int) -> Split:
    labels = np.asarray(data.labels)
    rows = evenly_by_class(labels, size, seed)
    return Split(_held(Rows(data.images, rows)), labels[rows], rows)


def _unfamiliar(run: "AuditStage", net: Classifier, dataset: Dataset, size: int) -> tuple[Any, Any]:
    if not (settings := run.settings).unfamiliar:
        return None, None
    data = load_for_shape(
        settings.unfamiliar, dataset.shape, shape=settings.image_shape, preprocess=net.preprocess
    )
    rows = sample_rows(np.arange(len(data.images)), size, run.seed("unfamiliar"))
    return _held(Rows(data.images, rows)), _names(rows, data.sources)


def _names(rows: np.ndarray, files: list[str] | None) -> pd.DataFrame:
    return pd.DataFrame({"source": rows, "file": file_names(files, rows)})


def _check_alike(run: "AuditStage", path: str, images: Any, dataset: Dataset) -> None:
    if images.shape[1:] != dataset.shape:
        raise ValueError(
            f"The images in {path} have shape {images.shape[1:]}, but the test images {dataset.shape}."
        )
    if caution := scale_caution(images, dataset.values[:2], "the test set"):
        run.warn(f"{Path(path).name}: {caution}")


def _held(images: Array) -> Array:
    return in_memory(images) if np.prod(images.shape) * images.dtype.itemsize <= _MOST_BYTES_HELD else images


def _hash(images: Array) -> str:
    total = hashlib.sha256(repr(tuple(map(int, images.shape))).encode())
    for part in batches(images.shape):
        total.update(images[part].tobytes())
    return total.hexdigest()


_BOUNDS = ("rotation", "shift", "scale", "blur", "noise", "brightness", "contrast", "jpeg", "occlusion")
SHARED = (
    *("seed", "classes", "image_shape", *PREPROCESS_SETTINGS, "layer", "layers", "min_scale"),
    *(f"max_{name}" for name in _BOUNDS),
    "views",
)
_fields: dict[str, Any] = {
    name: (Settings.model_fields[name].annotation, Settings.model_fields[name]) for name in SHARED
}
_AsInARun: Any = create_model("_AsInARun", __base__=BaseModel, **_fields)


def _families(names: list[str]) -> list[str]:
    if not names or set(names) - set(NATURAL):
        raise ValueError(f"should be one or more of {', '.join(NATURAL)}")
    return [name for name in NATURAL if name in names]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class AuditSettings(_AsInARun):
    model: ModelName | None = setting(None, "[Your model](your-own-model.md)")
    test: Place | None = setting(None, "Labelled images that it was not trained on")
    train: Place | None = setting(None, "Its training images, which sharpen the monitor and the risk")
    unfamiliar: Place | None = setting(None, "Images of none of its classes")
    against: Place | None = setting(None, "The folder of an earlier audit, to compare with")
    require: Annotated[list[str], BeforeValidator(_as_list)] = setting([], "[Gates](audit.md#gates)")
    changes: Annotated[Words, AfterValidator(_families)] = setting(
        list(NATURAL), "The families of changes. Leave out any that would alter a label"
    )
    border: Literal["auto", "fill", "reflect"] = setting(
        "auto",
        "What a geometric change brings in from outside: the lowest pixel value (`fill`), the image (`reflect`), "
        "or (`auto`) a plain background where there is one, and else the image",
    )
    test_size: Count | None = setting(None, "Use a seeded sample of this many test images")
    train_size: Count | None = setting(None, "Training images to use, evenly from the classes")
    unfamiliar_size: Count | None = setting(None, "Unfamiliar images to use")
    copies: Count | None = setting(None, "Changed copies for each family, to measure accuracy on")
    errors_size: Count | None = setting(
        None, "Changed copies for each family, for the error model to learn from"
    )
    search_size: Count | None = setting(
        None, "Test images to search for their mildest failure; also `--size`"
    )
    approximate: bool | None = setting(
        None,
        "Use the [coarse-then-fine search](transformations.md#the-search). Without it, only beyond 64 x 64 pixels",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model is None or self.test is None:
            raise ValueError("An audit needs a model and labelled test images: set model and test.")
        preprocess_under(vars(self), Preprocess())
        combination(self)
        for text in self.require:
            Gate.parse(text)
        return self


# For each size: the most images, and the most pixel values among them, which stand in for the time of a pass.
_USUAL = {
    "train_size": (10_000, 120_000_000),
    "unfamiliar_size": (2000, 45_000_000),
    "copies": (1000, 30_000_000),
    "errors_size": (1000, 12_000_000),
    "search_size": (500, 310_000),
    "check_size": (256, 7_200_000),
}
_FEWEST_SEARCHED, _TRAINING_PER_CLASS, _COPIES_OF_AN_IMAGE, _MOST_FITTED_ON = 50, 10, 4, 5000


class Sizes(NamedTuple):
    train_size: int
    unfamiliar_size: int
    copies: int
    errors_size: int
    search_size: int
    check_size: int
    approximate: bool

    @classmethod
    def under(cls, settings: Any, shape: tuple[int, ...], n_test: int, n_classes: int) -> "Sizes":
        usual = {name: as_many_as_fit(shape, *limits) for name, limits in _USUAL.items()}
        usual["train_size"] = max(usual["train_size"], _TRAINING_PER_CLASS * n_classes)
        usual["search_size"] = max(usual["search_size"], _FEWEST_SEARCHED)
        usual["copies"] = min(usual["copies"], _COPIES_OF_AN_IMAGE * n_test)
        approximate = not are_thumbnails(shape) if settings.approximate is None else settings.approximate
        return cls(
            **{name: getattr(settings, name, None) or usual[name] for name in usual}, approximate=approximate
        )


def share_to_fit_on(n_test: int) -> float:
    return min(0.5, _MOST_FITTED_ON / n_test)


def from_each_class(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask that holds this share of every class, as nearly as can be."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    chosen = np.zeros(len(labels), bool)
    chosen[
        order[(np.arange(math.ceil(share * len(labels))) / share).astype(int).clip(max=len(labels) - 1)]
    ] = True
    return chosen


def evenly_by_class(labels: np.ndarray, size: int, seed: int) -> np.ndarray:
    """`size` rows, in order, with as many of each class as can be, so that a rare one is not lost."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(ranks, kind="stable")[:size]])
