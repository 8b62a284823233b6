"""The folder of a run or of an audit: reading its files, each against its checksum, and putting results in."""

import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd

from neuroprofile import files
from neuroprofile.arrays import Array, Rows, batches
from neuroprofile.changes.families import REFLECT, Fill
from neuroprofile.changes.suite import Suite
from neuroprofile.checks import BadInput, blaming_input
from neuroprofile.data.dataset import Dataset, Split
from neuroprofile.detectors.error_model.model import ErrorModel
from neuroprofile.detectors.histograms import ProfileModel
from neuroprofile.detectors.monitor import Monitor
from neuroprofile.display import progress
from neuroprofile.files import PathLike, digest, writing
from neuroprofile.images.reading.arrays import mapped_images
from neuroprofile.images.reading.loading import load_for_shape
from neuroprofile.models.classifier import Classifier, with_layer, with_layers, with_preprocess
from neuroprofile.models.preprocess import preprocess_of
from neuroprofile.models.reader import Layers
from neuroprofile.runs.manifest import AUDIT, PAGE, SAVED_MODELS, Kind, Manifest, software, source_hashes
from neuroprofile.runs.settings import preset_settings
from neuroprofile.runs.stages import LAST_OF_PAPER
from neuroprofile.trace import Trace, Traceable, same_model

Content = TypeVar("Content")


class Run:
    """What the finished stages have left in `folder`. `trust` lets its model run code.

    It stands for the results that the folder held when it was opened, and refuses files that replaced those.
    """

    def __init__(self, folder: PathLike, *, trust: bool = False, kind: Kind | None = None) -> None:
        self.folder, self.trust = Path(folder).expanduser().absolute(), trust
        self.manifest = Manifest(self.folder, kind)
        self._repeat = f"Repeat its {self.manifest.kind.format} command"
        self._checked: dict[str, tuple[int, ...]] = {}  # each file's state when its checksum was verified
        self._outside: dict[str, Array] = {}

    def require(self, *stages: str) -> Self:
        """Refuse a folder in which these are not finished. An audit is one stage, which stands in for any."""
        self.manifest.require_present()
        needed = [AUDIT.first] if self.manifest.kind == AUDIT else stages
        if missing := self.manifest.first_missing(*needed):
            raise ValueError(f"In {self.folder}, {missing} is missing or out of date. {self._repeat}.")
        return self

    def require_unchanged(self) -> None:
        """Refuse a folder whose results another command has replaced since this object opened it."""
        now = Manifest(self.folder, self.manifest.kind)
        if now.records and now.results_hash() == self.manifest.results_hash():
            return
        command = self.manifest.kind.command
        raise BadInput(
            f"The {command} in {self.folder} was replaced or removed after it was opened. "
            f"Open the folder again, and give each {command} that you want to keep a folder of its own."
        )

    def file(self, relative: str) -> Path:
        """The path of one of the folder's files, once it is known to be as it was written."""
        path = self.folder / relative
        writer = self.manifest.writer(relative)
        if writer is None:
            raise BadInput(f"{path} is missing. {self._repeat} to write it again.")
        if not path.is_file():
            self.require_unchanged()
            raise BadInput(f"{path} is missing. {self._repeat} to write it again.")
        status = path.stat()
        state = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._checked.get(relative) != state and not self.manifest.is_intact(relative):
            self.require_unchanged()
            raise BadInput(f"{path} is not the file that {writer} wrote. Run that stage again to mend it.")
        self._checked[relative] = state
        return path

    def read(self, relative: str, reader: Callable[[Path], Content]) -> Content:
        """What `reader` makes of one of the folder's files, which is checked both before and after."""
        path = self.file(relative)
        try:
            return reader(path)
        finally:
            self.file(relative)  # another command may have replaced it between the check and the reading

    def table(self, name: str) -> pd.DataFrame:
        return self.read(_table_path(name), files.read_table)

    def facts(self, name: str) -> dict[str, Any]:
        return self.read(f"{name}.json", files.read_json)

    def array(self, name: str) -> np.ndarray:
        return self.read(f"{name}.npy", partial(np.load, mmap_mode="r"))

    def settings_of(self, stage: str) -> SimpleNamespace:
        """A setting that is newer than the run had its default."""
        return SimpleNamespace(**preset_settings("paper") | self.manifest.records[stage]["settings"])

    @cached_property
    def dataset(self) -> Dataset:
        return Dataset(**self.facts("data/dataset"))

    @cached_property
    def tracing(self) -> dict[str, Any]:
        """traces/network.json: the layers, and the identity of the network that was traced."""
        return self.facts("traces/network")

    def split(self, name: str) -> Split:
        labels, rows = (self.array(f"data/{name}_{part}") for part in ("labels", "rows"))
        if self.manifest.writer(f"data/{name}_images.npy"):
            return Split(self.read(f"data/{name}_images.npy", mapped_images), labels, rows)
        return Split(Rows(self._images_outside(name), rows), labels, rows)

    def test_files(self) -> list[str] | None:
        """The name of each picture in the original test split, if it was a folder."""
        return self.facts("data/test_files")["names"] if self.manifest.has("data/test_files.json") else None

    def trace(self, name: str, *, layers: bool = False) -> Trace:
        stem = f"{'traces' if name in ('train', 'test') else 'derived'}/{name}"
        names = self.tracing.get("layers", []) if layers else []
        arrays = [self.array(f"{stem}_{part}") for part in trace_parts(names)]
        return trace_from(arrays, names, self.tracing["identity"])

    def counted(self, name: str, correct_only: bool) -> tuple[Split, Trace]:
        """The images of a split that count towards the profiles, and their trace."""
        split, trace = self.split(name), self.trace(name)
        counts = (trace.predictions == split.labels) | (not correct_only)
        if name == "train" and not counts.any():
            raise BadInput("The network gets no training image right. Check --classes and the preprocessing.")
        return split[counts], trace[counts]

    def fill(self, border: str) -> Fill:
        """What geometric changes bring in from outside, under this value of the setting."""
        return REFLECT if border == "reflect" else self.dataset.values.low

    def profiles(self) -> ProfileModel:
        return self.read("profiles.npz", ProfileModel.load)

    def monitor(self) -> Monitor:
        return self.read("monitor.npz", Monitor.load)

    def errors(self, net: Classifier) -> ErrorModel:
        return self.read("errors.npz", lambda path: ErrorModel.load(path, net))

    def suite(self, name: str = "suite") -> Suite:
        return self.read(f"{name}.npz", Suite.load)

    @blaming_input()
    def classifier_at(self, layer: str | None, layers: Layers = None) -> Classifier:
        """The run's network, read at `layer`."""
        return with_layers(with_layer(self._opened(None, None, self.dataset.weights), layer), layers)

    @blaming_input()
    def classifier(self, *, layers: bool = False, model: Any = None) -> Classifier:
        """The network that the profiles come from. `model` is that network, or where to look for it instead."""
        net = self._opened(model, self.tracing["layer"], self.tracing["identity"])
        return with_layers(net, self.tracing.get("layers", []) if layers else [])

    def model_place(self) -> str | None:
        """The folder's own copy of its model, or else the name that it was given by. A live model has neither."""
        saved = next(filter(self.manifest.writer, SAVED_MODELS), None)
        return str(self.folder / saved) if saved else self._place_of("model")

    def _opened(self, model: Any, layer: str | None, identity: str) -> Classifier:
        """A model is known by its identity and not by its file, so it may have been saved again."""
        if model is None:
            model = self.model_place()
        if model is None:
            raise ValueError(f"The model of {self.folder} was live, and not saved. Give it as model=.")
        preprocess = preprocess_of(self.dataset)
        if not isinstance(net := model, Classifier):
            net = Classifier(model, trust=self.trust, preprocess=preprocess)
            net.backend.first_head_will_do = ";" not in identity  # which then has no fingerprint
        net = with_layer(with_preprocess(net, preprocess), layer)
        if not same_model(net.identity(), identity):
            name, command = model if isinstance(model, str | Path) else "That", self.manifest.kind.command
            raise ValueError(f"{name} is not the model that this {command} was made with. Put that back.")
        return net

    def _place_of(self, setting: str) -> str:
        """The latest command's if it names the same, since a user's file may move without making a stage stale."""
        record = self.manifest.records[self.manifest.kind.first]
        return (record.get("batch") and self.manifest.settings[setting]) or record["settings"][setting]

    @blaming_input()
    def _images_outside(self, name: str) -> Array:
        if name not in self._outside:
            path, record = self._place_of(name), self.manifest.records[self.manifest.kind.first]
            now = source_hashes({name: path}) if Path(path).exists() else {name: None}
            if any(record["sources"].get(key, found) != found for key, found in now.items()):
                raise ValueError(f"{path} has changed or moved. {self._repeat}, with the present path.")
            options = {"shape": record["settings"]["image_shape"], "preprocess": preprocess_of(self.dataset)}
            self._outside[name] = load_for_shape(path, self.dataset.shape, **options).images
        return self._outside[name]


class Outputs:
    """A stage's results. They wait in a side folder until `commit`, so one that stops halfway changes nothing."""

    def __init__(self, folder: Path, kind: Kind, stage: str, *, by_hand: bool = False) -> None:
        self._folder, self._kind, self._stage, self._began = folder, kind, stage, time.monotonic()
        # Two kernels may have one notebook open. A command holds the folder, so it clears up after a killed one.
        sides = folder / ".work" / ("by hand" if by_hand else "commands")
        if not by_hand:
            shutil.rmtree(sides, ignore_errors=True)
        self._side = sides / uuid.uuid4().hex
        self._hashes: dict[str, str | None] = {}
        self.discard = weakref.finalize(self, shutil.rmtree, self._side, ignore_errors=True)

    def path(self, relative: str) -> Path:
        """Where to write this file of the folder."""
        self._hashes[relative] = None
        (path := self._side / relative).parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, result: Any) -> Any:
        """Keep a table, a dict or anything with a `save` method, and return it. None keeps nothing."""
        if isinstance(result, pd.DataFrame):
            files.write_table(self.path(_table_path(name)), result)
        elif isinstance(result, dict):
            files.write_json(self.path(f"{name}.json"), result)
        elif result is not None:
            result.save(self.path(f"{name}.npz"))
        return result

    def write_with(self, writer: Callable[[Path], object], relative: str) -> None:
        """The file counts only if `writer` ends without an error."""
        with writing(path := self.path(relative)):
            del self._hashes[relative]
            writer(path)
        self._hashes[relative] = None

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

    def commit(self, record: dict[str, Any]) -> Manifest:
        """Put the results in the place of the stage's earlier ones, and record it. The caller holds the folder."""
        for relative, known in self._hashes.items():
            waiting, moved = self._side / relative, self._folder / relative
            if waiting.is_file():
                self._hashes[relative] = digest(waiting)
            elif not moved.is_file() or digest(moved) != known:
                raise BadInput(f"{relative} was removed or replaced after it was saved. Run all cells again.")
        manifest = Manifest(self._folder, self._kind)
        # The page goes before anything that it shows. A study's first report lacks only the later stages, and stays.
        adds_later_stage = not manifest.first_missing(LAST_OF_PAPER) and not manifest.stands(self._stage)
        if not adds_later_stage:
            (self._folder / PAGE).unlink(missing_ok=True)
        # Unrecorded first: if the process dies among the moves, the stage counts as not run.
        earlier = manifest.records.pop(self._stage, {}).get("files", {})
        manifest.save()
        for relative in earlier.keys() - self._hashes.keys():
            if (old := self._folder / relative).resolve().is_relative_to(self._folder.resolve()):
                old.unlink(missing_ok=True)
        for relative in self._hashes:
            if (waiting := self._side / relative).is_file():
                (self._folder / relative).parent.mkdir(exist_ok=True)
                _move(waiting, self._folder / relative)
        finished, seconds = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic() - self._began
        facts = {"files": dict(sorted(self._hashes.items())), "finished": finished}
        manifest.records[self._stage] = record | facts | {"seconds": round(seconds, 1)} | software()
        manifest.save()
        return manifest


def trace_parts(layers: Sequence[str]) -> list[str]:
    """What the files of a trace are called. Layers go by number, since a name may not be fit for a file."""
    return ["activations", "logits", *(f"layer_{k}" for k in range(len(layers)))]


def trace_from(parts: Sequence[np.ndarray], layers: Sequence[str], identity: str) -> Trace:
    return Trace(*parts[:2], layers=dict(zip(layers, parts[2:], strict=True)), identity=identity)


def trace_into(path_of: Callable[[str], Path], net: Traceable, images: Array, bar_title: str = "") -> Trace:
    """Trace images a batch at a time, into the .npy file that `path_of` gives for each of `trace_parts`."""

    def parts(trace: Trace) -> list[np.ndarray]:
        return [trace.activations, trace.logits, *trace.layers.values()]

    empty = net.trace(images[:0])
    paths = zip(map(path_of, trace_parts(list(empty.layers))), parts(empty), strict=True)
    arrays = [files.mapped_file(path, (len(images), like.shape[1])) for path, like in paths]
    with progress(bar_title, len(images)) as bar:
        for part in empty.signature.batches(images.shape):
            for array, values in zip(arrays, parts(net.trace(images[part])), strict=True):
                array[part] = values
            bar.update(part.stop - part.start)
    return trace_from(arrays, list(empty.layers), empty.identity)


def _move(source: Path, target: Path) -> None:
    """An array may still be mapped, and Windows renames no such file. Nor does it remove one, until later."""
    if source.suffix != ".npy":
        source.replace(target)
    elif not (target.exists() and target.samefile(source)):
        target.unlink(missing_ok=True)
        try:
            target.hardlink_to(source)
        except OSError:  # a file system without links
            shutil.copyfile(source, target)
        with suppress(OSError):
            source.unlink()


def _table_path(name: str) -> str:
    return f"{name}.csv" if "/" in name else f"tables/{name}.csv"
