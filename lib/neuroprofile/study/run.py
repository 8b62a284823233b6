"""Reading a run folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neuroprofile.arrays import ValueRange
from neuroprofile.files import PathLike, digest, read_json
from neuroprofile.metamorphic.suite import Suite
from neuroprofile.profiles.histograms import ProfileModel
from neuroprofile.study.csv_tables import read_table
from neuroprofile.study.manifest import Manifest
from neuroprofile.trace import Trace

if TYPE_CHECKING:
    from neuroprofile.network.classifier import Classifier
    from neuroprofile.profiles.monitor import Monitor


@dataclass(frozen=True)
class Dataset:
    """data/dataset.json: what a run is about."""

    name: str
    is_paper_data: bool
    class_names: list[str]
    image_shape: list[int]
    value_range: list[Any]
    model_name: str | None  # None for a network that the run trained
    input_scale: float
    weights: str

    @property
    def n_classes(self) -> int:
        return len(self.class_names)

    @property
    def values(self) -> ValueRange:
        return ValueRange(*self.value_range)

    @property
    def titles(self) -> list[str]:
        """Each class by number and name, for axes and tables."""
        return [name if name == str(k) else f"{k} {name}" for k, name in enumerate(self.class_names)]


@dataclass(frozen=True)
class Split:
    """`rows` are the images' places in the original split, of which a run may use a part."""

    images: np.ndarray
    labels: np.ndarray
    rows: np.ndarray


class Run:
    def __init__(self, folder: PathLike, *, trust: bool = False) -> None:
        self.folder, self.trust = Path(folder).absolute(), trust
        self.manifest = Manifest(self.folder)

    def require(self, *stages: str) -> None:
        if not self.manifest.path.exists():
            raise ValueError(
                f"There is no run in {self.folder}. Make one with: neuroprofile run --preset quick --out {self.folder}"
            )
        if missing := self.manifest.first_missing(stages):
            raise ValueError(
                f"In {self.folder}, {missing} is missing or out of date. Finish the run by repeating its "
                "neuroprofile run command."
            )

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(**read_json(self._file("data/dataset.json")))

    @cached_property
    def tracing(self) -> dict[str, Any]:
        """traces/network.json: the layer, and the identity of the network that was traced."""
        return read_json(self._file("traces/network.json"))

    def split(self, name: str) -> Split:
        return Split(*(self.array(f"data/{name}_{part}") for part in ("images", "labels", "rows")))

    def array(self, relative: str) -> np.ndarray:
        return np.load(self._file(f"{relative}.npy"), mmap_mode="r")

    def trace(self, name: str) -> Trace:
        folder = "traces" if name in ("train", "test") else "derived"
        return Trace(self.array(f"{folder}/{name}_activations"), self.array(f"{folder}/{name}_logits"))

    def table(self, name: str) -> pd.DataFrame:
        return read_table(self._file(f"tables/{name}.csv"))

    def notes(self, stage: str) -> dict[str, Any]:
        return read_json(self._file(f"notes/{stage}.json"))

    def settings_of(self, stage: str) -> dict[str, Any]:
        return self.manifest.records[stage]["settings"]

    def profiles(self) -> ProfileModel:
        return ProfileModel.load(self._unaltered("03_density", "profiles.npz"))

    def monitor(self) -> "Monitor":
        from neuroprofile.profiles.monitor import Monitor  # here, since it brings scikit-learn

        return Monitor.load(self._unaltered("08_monitor", "monitor.npz"))

    def suite(self, name: str = "suite") -> Suite:
        return Suite.load(self._file(f"{name}.npz"))

    def classifier_at(self, layer: str | None) -> "Classifier":
        """A fresh copy of the run's network, read at `layer`."""
        from neuroprofile.network.classifier import Classifier  # here, since most readers need no TensorFlow

        return Classifier(
            self._file("model.keras"), layer=layer, input_scale=self.dataset.input_scale, trust=self.trust
        )

    def classifier(self) -> "Classifier":
        """A fresh copy of the network that the profiles come from."""
        net = self.classifier_at(self.tracing["layer"])
        if net.identity() != self.tracing["identity"]:
            raise ValueError(
                f"{self.folder / 'model.keras'} is not the model that this run's profiles were fitted on. Put the "
                "original back, or start a new run with --model."
            )
        return net

    def _file(self, relative: str) -> Path:
        if not (path := self.folder / relative).is_file():
            raise ValueError(
                f"{path} is missing. Repeat the run's neuroprofile run command to write it again."
            )
        return path

    def _unaltered(self, stage: str, relative: str) -> Path:
        if digest(path := self._file(relative)) != self.manifest.records[stage]["files"][relative]:
            raise ValueError(
                f"{path} is not the file that {stage} wrote for this model. Repeat the run to mend it."
            )
        return path
