"""The cache of an audit's slow steps. Each keeps its result under traces/, so a killed audit loses only one step."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from neuroprofile.arrays import Array
from neuroprofile.audit.subject import Subject
from neuroprofile.storage.bundled import library_hash
from neuroprofile.storage.files import digest, hash_of, read_json, write_json, writing
from neuroprofile.storage.mapped import mapped_array
from neuroprofile.storage.traces import trace_from, trace_into, trace_parts
from neuroprofile.trace import Trace


class StepCache:
    """Runs named steps, or reuses the results that an earlier audit left in the same folder.

    A result is reused if its *key* is the same. The key is a hash of the library's code, the model, the test set, the
    seed, and whatever else the step says that it depends on.

    Attributes:
        keys: the key of each step so far. A step that builds on another depends on that one's key.
        reused: the names of the steps that were not run again.
        bar: the progress bar, which counts the steps.
    """

    def __init__(self, folder: Path, subject: Subject, bar: tqdm) -> None:
        self.keys: dict[str, str] = {}
        self.reused: list[str] = []
        self.bar = bar
        self._folder = folder / "traces"
        self._net = subject.net
        self._signature = subject.net.trace(subject.test.images[:0]).signature
        self._common_key = hash_of(
            library_hash(),
            self._signature,
            subject.hashes["logits"],
            subject.hashes["test"],
            subject.test.labels.tolist(),
            subject.stand_ins.tolist(),
            np.isin(subject.given.rows, subject.test.rows).tolist(),
            subject.groups.tolist(),
            subject.settings.seed,
            subject.kind.fill,
        )

    def folder(self, step: str, depends_on: Any, write: Callable[[Path], object]) -> Path:
        """The folder with a step's result. `write` is called to fill it, unless it can be reused."""
        self.bar.set_postfix_str(step)
        key = hash_of(self._common_key, depends_on)
        self.keys[step] = key
        folder = self._folder / step.replace(" ", "_")
        if _is_complete(folder, key):
            self.reused.append(step)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            with writing(folder):
                write(folder)
            # Last, so that half a result is never taken for a whole one.
            write_json(folder / ".stamp", [key, digest(folder)])
        self.bar.update()
        return folder

    def arrays(
        self, step: str, depends_on: Any, compute: Callable[[], dict[str, Any]]
    ) -> dict[str, np.ndarray]:
        """A step whose result is a few named arrays."""
        folder = self.folder(step, depends_on, lambda folder: np.savez(folder / "arrays.npz", **compute()))
        with np.load(folder / "arrays.npz") as arrays:
            return dict(arrays)

    def trace(self, step: str, depends_on: Any, inputs: Array) -> Trace:
        """A step that traces inputs. The result stays on disk, and is memory-mapped."""

        def write(folder: Path) -> None:
            trace_into(lambda part: folder / f"{part}.npy", self._net, inputs)

        folder = self.folder(step, (depends_on, len(inputs)), write)
        layers = list(self._signature.layers)
        arrays = []
        for part in trace_parts(layers):
            path = folder / f"{part}.npy"
            # A trace needs its logits as a plain array.
            arrays.append(np.load(path, mmap_mode="r") if part == "logits" else mapped_array(path))
        return trace_from(arrays, layers, self._signature.identity)


def _is_complete(folder: Path, key: str) -> bool:
    """Whether the folder holds the undamaged result of a step with this key."""
    with suppress(ValueError, OSError):
        return read_json(folder / ".stamp") == [key, digest(folder)]
    return False
