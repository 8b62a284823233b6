"""The folder of a run or of an audit: reading its files, each against its checksum, and putting results in."""

import shutil
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from neuroprofile.arrays import Array, batches
from neuroprofile.checks import BadInput
from neuroprofile.storage import files
from neuroprofile.storage.files import PathLike, digest, writing
from neuroprofile.storage.manifest import PAGE, Manifest, software
from neuroprofile.storage.tables import read_table, write_table

Content = TypeVar("Content")


class ResultFolder:
    """Reads the files of a result folder, each against its checksum in the manifest.

    It stands for the results that the folder held when it was opened, and refuses files that replaced those.
    """

    manifest_class: type[Manifest]

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = self.manifest_class(self.folder)
        self._repeat = f"Repeat its {self.manifest.kind.format} command"
        self._checked: dict[str, tuple[int, ...]] = {}  # each file's state when its checksum was verified

    def require_unchanged(self) -> None:
        """Refuse a folder whose results another command has replaced since this object opened it."""
        now = self.manifest_class(self.folder)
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
        return self.read(_table_path(name), read_table)

    def facts(self, name: str) -> dict[str, Any]:
        return self.read(f"{name}.json", files.read_json)

    def array(self, name: str) -> np.ndarray:
        return self.read(f"{name}.npy", partial(np.load, mmap_mode="r"))


class Outputs:
    """A stage's results. They wait in a side folder until `commit`, so one that stops halfway changes nothing."""

    def __init__(
        self, folder: Path, manifest_class: type[Manifest], stage: str, *, by_hand: bool = False
    ) -> None:
        self._folder, self._manifest_class, self._stage, self._began = (
            folder,
            manifest_class,
            stage,
            time.monotonic(),
        )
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
            write_table(self.path(_table_path(name)), result)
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
        manifest = self._manifest_class(self._folder)
        # The page goes before anything that it shows.
        if not manifest.keeps_page(self._stage):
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
