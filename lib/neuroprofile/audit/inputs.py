"""What an audit examines: the model, the images and the changes, checked against each other before any long work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile import arrays
from neuroprofile.arrays import ValueRange, as_many_as_fit, child_seed
from neuroprofile.audit import groups as grouping
from neuroprofile.audit import loading as inputs
from neuroprofile.audit import slices
from neuroprofile.audit.gates import Gate
from neuroprofile.audit.memory import require_memory
from neuroprofile.audit.own_families import Remembered
from neuroprofile.audit.settings import layers_of
from neuroprofile.changes.families import REFLECT, Family, Fill, Perturbation
from neuroprofile.data.dataset import Dataset, Split, file_names
from neuroprofile.display import counted, listed, thumbnail
from neuroprofile.images import input_checks as misreading
from neuroprofile.images.catalogue import FAMILIES, FamilyContext
from neuroprofile.images.duplicates import IN_TRAINING
from neuroprofile.images.image_set import ImageSet, are_thumbnails
from neuroprofile.images.pixel_range import pixel_range_of
from neuroprofile.images.preprocess import Preprocess, preprocess_for_files
from neuroprofile.images.reading.loading import load_for_shape
from neuroprofile.images.resampling import fill_for
from neuroprofile.models.classifier import Classifier, with_layer, with_layers, with_some_layers
from neuroprofile.storage.files import legible
from neuroprofile.storage.folder import Outputs

FEWEST_TEST_IMAGES, _FEWEST_DIFFERENT = 10, 3
_DUPLICATES_SHOWN = 6  # pairs, as many as in the other galleries
_MOST_BYTES_HELD = 2**27  # of a set's pixels; a larger one is read again when needed
# For each size: the most images, and the most pixel values among them, which stand in for the time of a pass.
_USUAL = {
    "train_size": (10_000, 120_000_000),
    "unfamiliar_size": (2000, 45_000_000),
    "copies": (1000, 30_000_000),
    "errors_size": (500, 12_000_000),
    "search_size": (500, 310_000),
    "check_size": (256, 7_200_000),
}
_FEWEST_SEARCHED, _TRAINING_PER_CLASS, _COPIES_OF_AN_IMAGE = 50, 10, 4


class Sizes(NamedTuple):
    """How many images each step takes. None depends on the model, so two audits can be paired."""

    train_size: int
    unfamiliar_size: int
    copies: int
    errors_size: int
    search_size: int
    check_size: int
    approximate: bool

    @classmethod
    def under(cls, settings: Any, shape: tuple[int, ...], n_test: int, n_classes: int) -> Self:
        usual = {name: as_many_as_fit(shape, *limits) for name, limits in _USUAL.items()}
        usual["train_size"] = max(usual["train_size"], _TRAINING_PER_CLASS * n_classes)
        usual["search_size"] = max(usual["search_size"], _FEWEST_SEARCHED)
        usual["copies"] = min(usual["copies"], _COPIES_OF_AN_IMAGE * n_test)
        approximate = not are_thumbnails(shape) if settings.approximate is None else settings.approximate
        return cls._make([*(getattr(settings, name, None) or usual[name] for name in usual), approximate])


@dataclass(frozen=True)
class Subject:
    """`files` has the name of each picture of a set as it was loaded, and `hashes` one of each set's pixels.

    `test` is what remains of the test images `given`, without repeats and training images. `stand_ins` has a
    place in it for each one given: copies are drawn from those, so that leaving some out moves no other's.
    `groups` numbers the group of each image of `test`, and `slices` has the columns `by`, indexed by source.
    """

    net: Classifier
    dataset: Dataset
    given: Split
    test: Split
    stand_ins: np.ndarray
    train: Split | None
    unfamiliar: Split | None
    files: dict[str, list[str] | None]
    hashes: dict[str, str]
    families: dict[str, Family]
    fill: Fill
    sizes: Sizes
    settings: Any
    warnings: list[str]
    notes: list[str]
    groups: np.ndarray
    slices: pd.DataFrame
    picture_sizes: np.ndarray | None
    answers: str  # a hash of the logits of some test images

    def seed(self, use: str) -> int:
        return child_seed(self.settings.seed, use)

    @property
    def approximate(self) -> list[str]:
        """The families that are searched so. A gate on a failure rate gets the exact search."""
        gated = {Gate.parse(text).key.partition(".failure_rate")[0] for text in self.settings.require}
        return [name for name in self.families if self.sizes.approximate and f"changes.{name}" not in gated]

    def names(self, name: str, rows: np.ndarray) -> dict[str, Any]:
        """The columns that identify some images of a set."""
        return {"source": rows, "file": file_names(self.files[name], rows)}

    def design(self, test_source: str | None) -> dict[str, Any]:
        """data/design.json: what a later audit must match to be compared with this one."""
        grids = {name: family.grid(self.dataset.shape) for name, family in self.families.items()}
        return {
            "pixels": self.hashes["test"],
            "files": test_source or self.hashes["test"],
            "changes": {name: [len(x), *x.agg(["min", "max"]).values.ravel()] for name, x in grids.items()},
            "effects": {name: getattr(family, "effect", []) for name, family in self.families.items()},
            "units": {name: family.unit for name, family in self.families.items()},
            "draws": {"seed": self.settings.seed, "copies": self.sizes.copies, "border": self.fill},
            "sizes": self.sizes._asdict() | {"train": len(self.train or ()), "approximate": self.approximate},
        }


def open_subject(
    given: Mapping[str, Any],
    changes: Mapping[str, Family | None],
    settings: Any,
    preprocess: Preprocess | None,
    trust: bool,
    outputs: Outputs,
) -> Subject:
    """`given` has the model and the sets of images. What scoring needs of them goes to `outputs`."""
    net = inputs.users_model(given["model"], settings, trust, preprocess)
    net, layers = with_layer(net, settings.layer or net.layer), layers_of(settings)
    net = with_some_layers(net) if layers == "auto" else with_layers(net, layers)
    labelled = {f"The {name} set": given[name] for name in ("train", "test") if given[name] is not None}
    *training, testing = sets = inputs.users_images(labelled, settings, net, net.preprocess)
    seed, columns = partial(child_seed, settings.seed), slices.slice_columns(testing, settings.by)
    groups = grouping.group_ids(testing, settings.group) if settings.group else np.arange(len(testing.images))
    test = inputs.sample_of(testing, settings.test_size, seed("test subset"))
    test = _held(inputs.keep_split(outputs, "test", test, testing, on_file=bool(settings.test)))
    dataset = _dataset(settings, net, sets, test)
    sizes = Sizes.under(settings, dataset.shape, len(test), dataset.n_classes)
    _require_memory(net, test, sets, sizes, len(changes))
    splits, files = {"test": test}, {"test": testing.sources}
    for data in training:
        splits["train"] = _held(data.split().evenly_by_class(sizes.train_size, seed("train subset")))
    if given["unfamiliar"] is not None:
        options = {"shape": settings.image_shape, "preprocess": preprocess_for_files(dataset)}
        data = load_for_shape(given["unfamiliar"], dataset.shape, **options)
        splits["unfamiliar"] = _held(inputs.sample_of(data, sizes.unfamiliar_size, seed("unfamiliar")))
        files["unfamiliar"] = data.sources
    for name, split in splits.items():
        if (shape := split.images.shape[1:]) != dataset.shape:
            raise ValueError(f"The {name} images have shape {shape}, but the test images {dataset.shape}.")

    sample = misreading.TracedSample.draw(net, test, size=sizes.check_size, seed=seed("input check"))
    trace = sample.trace
    # The earlier audit has confirmed the labels, so a model that does not fit them should fail its gates.
    skip = ("classes", "chance") if settings.against else ()
    warnings = misreading.check_inputs(
        splits, dataset, sample, settings, labels_are_names=testing.labels_are_names, skip=skip
    )
    training_set = training[0] if training else None
    found, duplicates, notes = inputs.check_duplicates(
        test, testing, training_set, dataset.class_names, settings
    )
    outputs.write("duplicates", duplicates)
    _keep_duplicate_gallery(outputs, duplicates, testing, training_set, dataset)
    if settings.group:
        compared_set = None if "repeats" in (settings.despite or ()) else training_set
        notes += grouping.notes_on_groups(testing, compared_set, settings.group)
        shared = grouping.is_in_training(groups[test.rows], compared_set, settings.group)
        if shared.any():
            found = np.where(shared | shared[found], IN_TRAINING, found)
            count = counted(shared.sum(), "test image")
            notes.append(f"Left out: {count}, as each one's {settings.group} is in the training set.")
    groups = pd.factorize(groups[test.rows][found == np.arange(len(test))])[0]
    if settings.group and len(set(groups)) < grouping.FEWEST_GROUPS:
        seen = f"The test set has {len(set(groups))} values of {settings.group} that no training image has"
        raise ValueError(
            f"{seen}, and --group needs {grouping.FEWEST_GROUPS}. Use --by, or --despite repeats."
        )
    if len(kept := np.flatnonzero(found == np.arange(len(test)))) < _FEWEST_DIFFERENT:
        raise ValueError(f"The test set has only {len(kept)} different images.")
    left = columns.reindex(test.rows[kept])
    if gone := [f"{name} = {value}" for name in columns for value in {*columns[name]} - {*left[name]}]:
        notes.append(f"No test image is left of {listed(sorted(gone))}, so no figure holds there.")
    stand_ins = np.where(found == IN_TRAINING, np.arange(len(test)) % len(kept), np.searchsorted(kept, found))

    inputs.keep_model(outputs, net, dataset)
    tracing = {"layer": net.layer, "layers": [*trace.layers], "identity": trace.identity}
    outputs.write("traces/network", tracing)
    families, scope = dict[str, Any](), FamilyContext(net, dataset, settings, seed)
    for name, family in changes.items():
        if isinstance(family, Perturbation):
            family = Remembered(family, test.images[:6], dataset)
        families[name] = family.fitted_to(test.images) if family else FAMILIES[name](scope)
    fill: Any = {"fill": dataset.values.low, "reflect": REFLECT}.get(settings.border)
    fill = fill_for(test.images) if fill is None else fill
    hashes = {name: arrays.content_hash(split.images) for name, split in splits.items()}
    images = test, test[kept], stand_ins, splits.get("train"), splits.get("unfamiliar"), files, hashes
    said = warnings, notes + inputs.untested(test.labels[kept], dataset)
    answers = arrays.content_hash(trace.logits)
    made = families, fill, sizes, settings
    return Subject(net, dataset, *images, *made, *said, groups, columns, testing.sizes, answers)


def from_each_class(
    labels: np.ndarray, share: float, seed: int, groups: np.ndarray | None = None
) -> np.ndarray:
    """A mask that holds this share of every class, as nearly as can be. A group goes whole, by its first label."""
    if groups is not None:
        _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
        return from_each_class(labels[firsts], share, seed)[places]
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    places = (np.arange(math.ceil(share * len(labels))) / share).astype(int).clip(max=len(labels) - 1)
    return np.isin(np.arange(len(labels)), order[places])


def _dataset(settings: Any, net: Classifier, sets: list[ImageSet], test: Split) -> Dataset:
    if len(test) < FEWEST_TEST_IMAGES:
        raise ValueError(f"An audit needs at least {FEWEST_TEST_IMAGES} test images, not {len(test)}.")
    if (values := ValueRange.of(test.images)).span == 0:
        raise ValueError(f"Every pixel of the test images is {values.low:g}: there is nothing to audit.")
    n_outputs, (black, white) = net.trace(test.images[:0]).logits.shape[1], pixel_range_of(test.images)
    place = Path(settings.test or "memory")
    return Dataset(
        name=legible("/".join(place.parts[-2 if place.is_dir() else -1 :])),
        is_paper_data=False,
        class_names=inputs.checked_names(settings, net, sets, n_outputs),
        image_shape=list(test.images.shape[1:]),
        value_range=[min(black, values.low), max(white, values.high), values.whole],
        model_name=legible(Path(settings.model).name) if settings.model else net.backend.name,
        input_scale=net.input_scale,
        weights=with_layer(net, None).identity(),
        preprocess=net.preprocess.departures(),
    )


def _require_memory(
    net: Classifier, test: Split, sets: list[ImageSet], sizes: Sizes, n_families: int
) -> None:
    """`sets` are the training set, if there is one, and the test set."""
    signature = net.trace(test.images[:0]).signature
    n_training = sum(min(len(data.images), sizes.train_size) for data in sets[:-1])
    require_memory(
        n_inputs=len(test) + n_families * sizes.copies + n_training,
        n_outputs=signature.classes,
        n_histograms=len(np.unique(test.labels)) * signature.neurons,
    )


def _keep_duplicate_gallery(
    outputs: Outputs,
    duplicates: pd.DataFrame | None,
    testing: ImageSet,
    training: ImageSet | None,
    dataset: Dataset,
) -> None:
    """A few pairs for the page. Those that are not identical come first, since a reader may doubt them."""
    if duplicates is None or duplicates.empty:
        return
    shown = duplicates.sort_values("identical", kind="stable").head(_DUPLICATES_SHOWN)
    copies = []
    matches = []
    for pair in shown.to_dict("records"):
        match_set = training if training and pair["match_set"] == "train" else testing
        copies.append(thumbnail(testing.images[[pair["source"]]][0], dataset.values[:2]))
        matches.append(thumbnail(match_set.images[[pair["match_source"]]][0], dataset.values[:2]))
    outputs.write_array("figures/duplicates_shown", np.array([copies, matches]))
    outputs.write(
        "duplicates_shown", shown.assign(how=np.where(shown.identical, "identical", "nearly identical"))
    )


def _held(split: Split) -> Split:
    small = math.prod(split.images.shape) * split.images.dtype.itemsize <= _MOST_BYTES_HELD
    return Split(arrays.in_memory(split.images), split.labels, split.rows) if small else split
