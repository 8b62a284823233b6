"""The long steps of an audit. Each keeps its result under traces/, so that a killed audit loses only one."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from neuroprofile.arrays import Array
from neuroprofile.audit.inputs import Subject
from neuroprofile.storage.bundled import library_hash
from neuroprofile.storage.files import digest, hash_of, read_json, write_json, writing
from neuroprofile.storage.traces import trace_from, trace_into, trace_parts
from neuroprofile.trace import Trace

Arrays = dict[str, Any]


class Steps:
    """A result is used again while the model, the test images, the code and what the step was given are the same.

    `kept` names the steps that were not done again, and `keys` has a hash of all that each one follows from.
    """

    def __init__(self, folder: Path, subject: Subject, bar: tqdm) -> None:
        self._folder, self._net, self.bar = folder / "traces", subject.net, bar
        self._signature = subject.net.trace(subject.test.images[:0]).signature
        marks = subject.test.labels, subject.stand_ins, subject.groups
        test = subject.hashes["test"], [each.tolist() for each in marks]
        model = self._signature, subject.answers
        self._shared = hash_of(library_hash(), model, subject.settings.seed, subject.fill, test)
        self.kept: list[str] = []
        self.keys: dict[str, str] = {}

    def folder(self, name: str, given: Any, write: Callable[[Path], object]) -> Path:
        """The step's folder, written now unless it stands. Its stamp comes last, so half a folder never does."""
        self.bar.set_postfix_str(name)
        key = self.keys[name] = hash_of(self._shared, given)
        folder = self._folder / name.replace(" ", "_")
        with suppress(ValueError, OSError):
            if read_json(folder / ".stamp") == [key, digest(folder)]:
                self.kept.append(name)
        if name not in self.kept:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            with writing(folder):
                write(folder)
            write_json(folder / ".stamp", [key, digest(folder)])
        self.bar.update()
        return folder

    def arrays(self, name: str, given: Any, make: Callable[[], Arrays]) -> Arrays:
        folder = self.folder(name, given, lambda folder: np.savez(folder / "arrays.npz", **make()))
        with np.load(folder / "arrays.npz") as arrays:
            return dict(arrays)

    def trace(self, name: str, given: Any, images: Array) -> Trace:
        def write(folder: Path) -> None:
            trace_into(lambda part: folder / f"{part}.npy", self._net, images)

        folder, layers = self.folder(name, (given, len(images)), write), list(self._signature.layers)
        arrays = [np.load(folder / f"{part}.npy", mmap_mode="r") for part in trace_parts(layers)]
        return trace_from(arrays, layers, self._signature.identity)
