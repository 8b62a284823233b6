"""What an audit examines: the model, the images and the changes, checked against each other before any long work."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows, ValueRange, batches, in_memory
from neuroprofile.changes.families import Family
from neuroprofile.changes.geometric import Fill
from neuroprofile.changes.surroundings import fill_for, pixel_range_of, scale_caution
from neuroprofile.checks import blaming_input
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.image_set import ImageSet, file_names
from neuroprofile.data.to_shape import load_for_shape
from neuroprofile.files import legible
from neuroprofile.models.classifier import Classifier, with_layer, with_layers
from neuroprofile.run.audit.sizes import Sizes, evenly_by_class
from neuroprofile.run.doubts import order_doubts
from neuroprofile.run.inputs import checked_names, kept, sampled, users_images, users_model
from neuroprofile.run.settings import layers_of
from neuroprofile.seeds import sample_rows

if TYPE_CHECKING:
    from neuroprofile.run.audit.stage import AuditStage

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
