"""Reading the folder of a run or of an audit. Every file is checked against the manifest."""

import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from IPython.display import Image
from matplotlib.figure import Figure

from neuroprofile.arrays import Array, Rows, batches, child_seed
from neuroprofile.changes.geometric import REFLECT, Fill
from neuroprofile.changes.suite import Suite
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.arrays import mapped_images
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.data.loading import load_for_shape
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.display import progress
from neuroprofile.files import (
    PathLike,
    digest,
    mapped_file,
    read_json,
    read_table,
    write_json,
    write_table,
    write_text,
    writing,
)
from neuroprofile.models.classifier import Classifier, with_layer, with_layers
from neuroprofile.models.preprocess import preprocess_of
from neuroprofile.models.reader import Layers
from neuroprofile.runs.manifest import AUDIT, MODEL_FILES, DamagedManifest, Kind, Manifest, kind_of_files
from neuroprofile.runs.settings import preset_settings
from neuroprofile.study.derived import Noise
from neuroprofile.study.tables import Layouts
from neuroprofile.trace import Trace, Traceable

if TYPE_CHECKING:
    from neuroprofile.detectors.error_model import ErrorModel
    from neuroprofile.detectors.monitor import Monitor


REFERENCE_FILE = "model.json"  # stands in for a model that cannot be saved


class Run:
    """`inputs` gathers what has been read, as the manifest describes it."""

    def __init__(self, folder: PathLike, *, trust: bool = False, kind: Kind | None = None) -> None:
        self.folder, self.trust = Path(folder).absolute(), trust
        self.manifest = Manifest(self.folder, kind)
        self._first = self.manifest.kind.first
        self._repeat = f"Repeat its {self.manifest.kind.format} command"
        self.inputs: dict[str, Any] = {}
        self._outside: dict[str, Array] = {}

    def require(self, *stages: str) -> None:
        """An audit is one stage, which stands in for any."""
        if not self.manifest.path.exists() and kind_of_files(self.folder):
            raise DamagedManifest(self.manifest.path, "it is missing")
        if not self.manifest.path.exists():
            raise ValueError(
                f"There is no audit in {self.folder}. Name the --out of an earlier neuroprofile audit."
                if self.manifest.kind == AUDIT
                else f"There is no run in {self.folder}. Make one with: neuroprofile run --preset quick --out "
                f"{self.folder}"
            )
        if missing := self.manifest.first_missing(
            *([self._first] if self.manifest.kind == AUDIT else stages)
        ):
            raise ValueError(
                f"In {self.folder}, {missing} is missing or out of date. {self._repeat} to finish."
            )

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(**self.facts("data/dataset"))

    @cached_property
    def tracing(self) -> dict[str, Any]:
        """traces/network.json: the layer, and the identity of the network that was traced."""
        return self.facts("traces/network")

    def split(self, name: str) -> Split:
        labels, rows = (self.array(f"data/{name}_{part}") for part in ("labels", "rows"))
        if self.manifest.writer(f"data/{name}_images.npy"):
            return Split(mapped_images(self.file(f"data/{name}_images.npy")), labels, rows)
        return Split(Rows(self._images_outside(name), rows), labels, rows)

    def test_files(self) -> list[str] | None:
        """The name of each picture in the original test split, if it was a folder."""
        return (
            self.facts("data/test_files")["names"] if self.manifest.writer("data/test_files.json") else None
        )

    def noise(self) -> Array:
        """The noise images of notebook 04. Large ones are drawn again."""
        if self.manifest.writer("derived/noise_images.npy"):
            return self.array("derived/noise_images")
        used, like = self.settings_of("04_derive_data"), self.split("train").images
        seed = child_seed(used.seed, "noise")
        return Noise(like, len(self.trace("noise")), used.noise_kind, self.dataset.values, seed)

    def array(self, relative: str) -> np.ndarray:
        return np.load(self.file(f"{relative}.npy"), mmap_mode="r")

    def trace(self, name: str, *, layers: bool = False) -> Trace:
        folder = "traces" if name in ("train", "test") else "derived"
        return Trace(
            self.array(f"{folder}/{name}_activations"),
            self.array(f"{folder}/{name}_logits"),
            layers={
                layer: self.array(f"{folder}/{name}_layer_{k}")
                for k, layer in enumerate(self._layers(layers))
            },
            identity=self.tracing["identity"],
        )

    def fill(self, border: str) -> Fill:
        """What geometric changes bring in from outside, under this value of the setting."""
        return REFLECT if border == "reflect" else self.dataset.values.low

    def counted(self, name: str, correct_only: bool) -> tuple[Split, Trace]:
        """The images of a split that take part in the paper's sets, and their trace."""
        split, trace = self.split(name), self.trace(name)
        counts = (trace.predictions == split.labels) | (not correct_only)
        if name == "train" and not counts.any():
            raise BadInput("The network gets no training image right. Check --classes and the preprocessing.")
        return split[counts], trace[counts]

    def table(self, name: str) -> pd.DataFrame:
        return read_table(self.file(table_path(name)))

    def facts(self, name: str) -> dict[str, Any]:
        return read_json(self.file(f"{name}.json"))

    def settings_of(self, stage: str) -> SimpleNamespace:
        """A setting that is newer than the run had its default."""
        return SimpleNamespace(**preset_settings("paper") | self._note(f"settings of {stage}"))

    def profiles(self) -> ProfileModel:
        return ProfileModel.load(self.file("profiles.npz"))

    def monitor(self) -> "Monitor":
        from neuroprofile.detectors.monitor import Monitor

        return Monitor.load(self.file("monitor.npz"))

    def errors(self, net: Classifier) -> "ErrorModel":
        from neuroprofile.detectors.error_model import ErrorModel

        return ErrorModel.load(self.file("errors.npz"), net)

    def suite(self, name: str = "suite") -> Suite:
        return Suite.load(self.file(f"{name}.npz"))

    def classifier_at(self, layer: str | None, layers: Layers = None) -> Classifier:
        """The run's network, read at `layer`."""
        net = self._opened(self.file(self.model_name), None)
        if net.backend.reference and net.identity() != self.dataset.weights:
            raise BadInput(f"{net.backend.reference} has changed since 01_train. Run that stage again.")
        with blaming_input():
            return with_layers(with_layer(net, layer), layers)

    def classifier(self, *, layers: bool = False, model: Any = None) -> Classifier:
        """The network that the profiles come from. It is known by its identity, so it may have been saved again.

        `model` is where to look for it instead.
        """
        self._note(self.model_name)
        net = self._opened(self.folder / self.model_name, self.tracing["layer"], model)
        if net.identity() != self.tracing["identity"]:
            command = self.manifest.kind.command
            name = net.backend.reference or (self.folder / self.model_name if model is None else "That")
            raise BadInput(
                f"{name} is not the model that this {command}'s profiles were fitted on. Put the original back, "
                f"or start a new {command} of it."
            )
        return with_layers(net, self._layers(layers))

    @property
    def model_name(self) -> str:
        if not (names := [name for name in MODEL_FILES if self.manifest.writer(name)]):
            raise DamagedManifest(self.manifest.path, "it lists no model")
        return names[0]

    def file(self, relative: str) -> Path:
        path, writer = self.folder / relative, self.manifest.writer(relative)
        if writer is None or not path.is_file():
            raise BadInput(f"{path} is missing. {self._repeat} to write it again.")
        if relative not in self.inputs and not self.manifest.is_unaltered(relative):
            raise BadInput(f"{path} is not the file that {writer} wrote. Run that stage again to mend it.")
        self._note(relative)
        return path

    def _layers(self, wanted: bool) -> list[str]:
        return self.tracing.get("layers", []) if wanted else []

    def _note(self, entry: str) -> Any:
        if (writer := self.manifest.writer(entry)) is None:
            raise BadInput(f"{self.folder} lacks the {entry}. {self._repeat}.")
        return self.inputs.setdefault(entry, self.manifest.offers(writer)[entry])

    def _opened(self, path: Path, layer: str | None, model: Any = None) -> Classifier:
        if model is None:
            model = self._place_of("model") if path.name == REFERENCE_FILE else path
        with blaming_input():
            return Classifier(model, layer=layer, preprocess=preprocess_of(self.dataset), trust=self.trust)

    def _place_of(self, setting: str) -> str:
        """The latest command's, since a user's file may move without making any stage stale."""
        return self.manifest.settings[setting] or self.manifest.records[self._first]["settings"][setting]

    def _images_outside(self, name: str) -> Array:
        if name not in self._outside:
            path, record = self._place_of(name), self.manifest.records[self._first]
            self._note(f"data/{name}_source.json")
            with blaming_input():
                if not Path(path).exists() or digest(Path(path)) != record["sources"][name]:
                    raise ValueError(
                        f"{path} has changed or moved since {self._first} read it. {self._repeat}, with the "
                        "path that the images have now."
                    )
                shape, preprocess = record["settings"]["image_shape"], preprocess_of(self.dataset)
                data = load_for_shape(path, self.dataset.shape, shape=shape, preprocess=preprocess)
            self._outside[name] = data.images
        return self._outside[name]


def table_path(name: str) -> str:
    return f"{name}.csv" if "/" in name else f"tables/{name}.csv"


class Outputs:
    """Files wait in a side folder until `move_in`, so a notebook that stops halfway changes nothing."""

    def __init__(self, folder: Path, side: str) -> None:
        self._folder, self._side = folder, folder / ".work" / side
        self._written: set[str] = set()
        self.hashes: dict[str, str] = {}
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._side, ignore_errors=True)

    def path(self, relative: str) -> Path:
        self._written.add(relative)
        path = self._side / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, result: Any) -> Any:
        """Write a result in the form and place that suit its kind, and return what a notebook should show."""
        match result:
            case None:
                pass
            case pd.DataFrame():
                write_table(self.path(table_path(name)), result)
            case Figure():
                return self._write_figure(name, result)
            case Layouts():
                for key, layout in result.items():
                    write_text(self.path(f"tables/{key}.tex"), layout.latex())
            case dict():
                write_json(self.path(f"{name}.json"), result)
            case _:
                result.save(self.path(f"{name}.npz"))
        return result

    def write_array(self, name: str, array: Array) -> Path:
        """A batch at a time, and not through a mapping, whose pages would count as memory."""
        path = self.path(f"{name}.npy")
        path.unlink(missing_ok=True)  # an earlier run of the cell may still have it mapped
        with writing(path), path.open("wb") as stream:
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
            np.lib.format.write_array_header_1_0(stream, header)
            for part in batches(array.shape):
                stream.write(array[part].tobytes())
        return path

    def new_array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return mapped_file(self.path(f"{name}.npy"), shape)

    def hash_all(self) -> None:
        """Each file must be waiting, or be in the run as an earlier `move_in` left it."""
        for relative in sorted(self._written):
            waiting, moved = self._side / relative, self._folder / relative
            if waiting.is_file():
                self.hashes[relative] = digest(waiting)
            elif not moved.is_file() or digest(moved) != self.hashes.get(relative):
                raise BadInput(
                    f"{relative} was removed or replaced after this notebook saved it, so the run stays as it "
                    "was. Run all of the cells again."
                )

    def move_in(self) -> None:
        for relative in self._written:
            if (waiting := self._side / relative).is_file():
                (self._folder / relative).parent.mkdir(exist_ok=True)
                waiting.replace(self._folder / relative)
        self.discard()

    def _write_figure(self, name: str, figure: Figure) -> Image:
        png = self.path(f"figures/{name}.png")
        with writing(png):
            figure.savefig(png, dpi=max(130, 900 / figure.get_figwidth()))
        figure.set_layout_engine("none")  # laid out once is enough
        with writing(pdf := self.path(f"figures/{name}.pdf")):
            figure.savefig(pdf, metadata={"CreationDate": None})
        return Image(png.read_bytes(), alt=name.replace("_", " "), width=round(figure.get_figwidth() * 90))


def trace_into(
    new_array: Callable[[str, tuple[int, ...]], np.ndarray],
    net: Traceable,
    images: Array,
    description: str | None = None,
) -> Trace:
    """Trace images a batch at a time, into an array that `new_array(part, shape)` makes for each of `parts_of`."""
    empty = net.trace(images[:0])
    arrays = [new_array(part, (len(images), values.shape[1])) for part, values in parts_of(empty).items()]
    with progress(description, len(images)) as bar:
        for part in empty.signature.batches(images.shape):
            for array, values in zip(arrays, parts_of(net.trace(images[part])).values(), strict=True):
                array[part] = values
            bar.update(part.stop - part.start)
    return trace_from(arrays, empty)


def parts_of(trace: Trace) -> dict[str, np.ndarray]:
    """By number, since a layer's name may not be fit for a file."""
    layers = {f"layer_{k}": values for k, values in enumerate(trace.layers.values())}
    return {"activations": trace.activations, "logits": trace.logits, **layers}


def trace_from(parts: Sequence[np.ndarray], like: Trace) -> Trace:
    return Trace(*parts[:2], layers=dict(zip(like.layers, parts[2:], strict=True)), identity=like.identity)
