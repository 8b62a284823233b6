"""A result folder that holds a model and its detectors: what scoring, the audit and the explorer read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, Rows
from neuroprofile.changes.families import Fill
from neuroprofile.changes.kinds import kind_named
from neuroprofile.changes.suite import Suite
from neuroprofile.checks import blaming_input
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.models.classifier import (
    Classifier,
    as_opened,
    identity_on,
    output_names,
    with_kind,
    with_layer,
    with_layers,
    with_output,
)
from neuroprofile.models.opening import open_backend
from neuroprofile.models.preprocessor import preprocess_of
from neuroprofile.serving.sources import source_hashes
from neuroprofile.storage.files import PathLike
from neuroprofile.storage.folder import ResultFolder
from neuroprofile.storage.manifest import SAVED_MODELS, Record
from neuroprofile.storage.mapped import mapped_array
from neuroprofile.storage.migrations.network import network_to_current
from neuroprofile.storage.traces import trace_from, trace_parts
from neuroprofile.trace import Trace, same_model


class Detectors(NamedTuple):
    """Which detectors a folder should hold. If the file of one is missing, the folder is refused as damaged."""

    profiles: bool
    monitor: bool
    error_model: bool


class Wording(NamedTuple):
    """The parts of the messages about scoring that differ between kinds of folder."""

    scale_source: str  # the set whose range of pixel values the folder keeps
    no_monitor: str
    no_error_model: str
    gain_watch: str  # how to give a folder of an old release what a watch needs


class ExplorerData(NamedTuple):
    """What the explorer shows of a folder, besides the model and the detectors."""

    sets: list[str]  # the sets of images with whose distances an image is compared
    distances: pd.DataFrame  # a row for each image, with its set, prediction and distance
    fill: Fill
    no_monitor: str  # shown in place of the monitor, if there is none
    missing_suites: list[str]  # what the user could run to get more stored failures
    # From a class and a neuron to the activations that its histogram was fitted on, if the folder has them.
    fitted_on: Callable[[int, int], np.ndarray] | None


class ModelFolder(ResultFolder, ABC):
    """A model, the images that it was tested on, and its detectors. `trust` lets the model run code.

    An audit and a study's run each have a subclass, which says when the folder is complete.
    """

    wording: Wording
    source_name: str  # of the manifest's record that read the user's model and images

    def __init__(self, folder: PathLike, *, trust: bool = False) -> None:
        super().__init__(folder)
        self.trust = trust
        self._outside: dict[str, Array] = {}

    @abstractmethod
    def require_scorable(self) -> Self:
        """Refuse a folder that lacks what scoring needs."""

    @abstractmethod
    def require_explorable(self) -> Self:
        """Refuse a folder that lacks what the explorer needs."""

    @abstractmethod
    def detectors(self) -> Detectors:
        """Which detectors scoring uses."""

    @abstractmethod
    def explorer_data(self) -> ExplorerData:
        """Read what the explorer shows."""

    @property
    def source_record(self) -> Record:
        return self.manifest.records[self.source_name]

    @property
    def has_profiles(self) -> bool:
        """Either file counts, so that a manifest which has lost the entry of one is refused on reading."""
        return self.manifest.has("profiles.npz") or self.manifest.has("tables/real_distances.csv")

    def tested_classes(self) -> np.ndarray:
        """Whether each class has a test image, of shape (n_classes,)."""
        return np.isin(range(self.dataset.n_classes), self.array("data/test_labels"))

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(**self.facts("data/dataset"))

    @cached_property
    def tracing(self) -> dict[str, Any]:
        """traces/network.json: the layers, and the identity of the network that was traced."""
        return network_to_current(self.facts("traces/network"))

    def split(self, name: str) -> Split:
        """The images of "train" or "test", with their labels and their rows in the set that the user gave."""
        labels = self.array(f"data/{name}_labels")
        rows = self.array(f"data/{name}_rows")
        if self.manifest.writer(f"data/{name}_images.npy"):
            return Split(self.read(f"data/{name}_images.npy", mapped_array), labels, rows)
        return Split(Rows(self._images_outside(name), rows), labels, rows)

    def test_files(self) -> list[str] | None:
        """The name of each picture in the original test split, if it was a folder."""
        return self.facts("data/test_files")["names"] if self.manifest.has("data/test_files.json") else None

    def trace(self, name: str, *, layers: bool = False) -> Trace:
        """The stored trace of a split or of a derived set, with the earlier layers if `layers` is set."""
        stem = f"traces/{name}" if name in ("train", "test") else f"derived/{name}"
        names = self.tracing["layers"] if layers else []
        arrays = [self.array(f"{stem}_{part}") for part in trace_parts(names)]
        return trace_from(arrays, names, self.tracing["identity"])

    def profiles(self) -> ProfileModel:
        return self.read("profiles.npz", ProfileModel.load)

    def monitor(self) -> Monitor:
        return self.read("monitor.npz", Monitor.load)

    def errors(self, net: Classifier) -> ErrorModel:
        return self.read("errors.npz", lambda path: ErrorModel.load(path, net))

    def suite(self, name: str = "suite") -> Suite:
        return self.read(f"{name}.npz", Suite.load)

    @blaming_input()
    def classifier(self, *, layers: bool = False, model: Any = None) -> Classifier:
        """The network that the profiles come from. `model` is that network, or where to look for it instead."""
        net = self._opened(model, self.tracing)
        return with_layers(net, self.tracing["layers"] if layers else [])

    def model_place(self) -> str | None:
        """The folder's own copy of its model, or else the name that it was given by. A live model has neither."""
        saved = next(filter(self.manifest.writer, SAVED_MODELS), None)
        return str(self.folder / saved) if saved else self._place_of("model")

    def _opened(self, model: Any, network: dict[str, Any]) -> Classifier:
        """The folder's network: `model`, or else the one at `model_place`. `network` is like `tracing`.

        It must have the stored identity. Its file is not compared, so it may have been saved again.
        """
        preprocess = preprocess_of(self.dataset)
        if model is None:
            model = kind_named(self.dataset.kind).model_for(preprocess) or self.model_place()
        if model is None:
            raise ValueError(
                f"The model of {self.folder} was passed as a Python object, and could not be saved in the "
                "folder. Pass the same model again, as model=. On the command line, give a function that "
                "returns it, as in --model network.py:load --trust-model."
            )
        net = model if isinstance(model, Classifier) else as_opened(open_backend(model, trust=self.trust))
        net = with_layer(with_kind(net, self.dataset.kind, preprocess), network["layer"])
        if not same_model(identity_on(net, self.dataset.shape), network["identity"]):
            name = model if isinstance(model, str | Path) else "That"
            command = self.manifest.kind.command
            raise ValueError(
                f"{name} is not the model that this {command} was made with. Restore the original model, or "
                f"repeat the {command} with the new one."
            )
        if network["first_output"]:
            return with_output(net, output_names(net, self.dataset.shape)[0])
        return net

    @blaming_input()
    def _images_outside(self, name: str) -> Array:
        """The images of a split that was too large to copy into the folder, if the user's files are unchanged."""
        if name in self._outside:
            return self._outside[name]
        path = self._place_of(name)
        recorded = self.source_record["sources"]
        hashes = source_hashes({name: path}) if Path(path).exists() else {name: None}
        if any(key in recorded and recorded[key] != hashes[key] for key in hashes):
            raise ValueError(f"{path} has changed or moved. {self._repeat} with the current path.")
        settings = self.source_record["settings"]
        data = kind_named().read_set(path, self.dataset.shape, preprocess_of(self.dataset), settings)
        self._outside[name] = data.images
        return data.images

    def _place_of(self, setting: str) -> str:
        """The path or name that was given for the model, or for a set of images."""
        return self.source_record["settings"][setting]
