"""A result folder: reading its files, each against its checksum, and putting new results in, all at once."""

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
from neuroprofile.storage.manifest import PAGE, Manifest, Record, software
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
        if writer is None or not path.is_file():
            if writer:
                self.require_unchanged()
            raise BadInput(f"{path} is missing. {self._repeat} to write it again.")
        # Hashing a large file is slow, so it is repeated only if the file seems to have changed.
        status = path.stat()
        state = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._checked.get(relative) != state and not self.manifest.is_intact(relative):
            self.require_unchanged()
            raise BadInput(f"{path} is not the file that {writer} wrote. Run that stage again to restore it.")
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
        """tables/NAME.csv, or NAME.csv if the name includes a subfolder."""
        return self.read(_table_path(name), read_table)

    def facts(self, name: str) -> dict[str, Any]:
        """The content of NAME.json."""
        return self.read(f"{name}.json", files.read_json)

    def array(self, name: str) -> np.ndarray:
        """NAME.npy, mapped into memory and read-only."""
        return self.read(f"{name}.npy", partial(np.load, mmap_mode="r"))


class Outputs:
    """The new results of an audit or of a stage, which become the manifest's record `name`.

    They wait in a subfolder of .work/ until `commit`, so work that stops halfway changes nothing. `discard()` removes
    that subfolder, and so does the end of this object. `by_hand` is for a notebook that no command is running.
    """

    def __init__(
        self, folder: Path, manifest_class: type[Manifest], name: str, *, by_hand: bool = False
    ) -> None:
        self._folder = folder
        self._manifest_class = manifest_class
        self._name = name
        self._began = time.monotonic()
        # A command holds the folder's lock, so it can clear up after a killed one. Two kernels may run one notebook.
        parent = folder / ".work" / ("by hand" if by_hand else "commands")
        if not by_hand:
            shutil.rmtree(parent, ignore_errors=True)
        self._staging = parent / uuid.uuid4().hex
        self._hashes: dict[
            str, str | None
        ] = {}  # of each file, by its path in the folder; None until `commit`
        self.discard = weakref.finalize(self, shutil.rmtree, self._staging, ignore_errors=True)

    def path(self, relative: str) -> Path:
        """Where to write this file of the folder."""
        self._hashes[relative] = None
        path = self._staging / relative
        path.parent.mkdir(parents=True, exist_ok=True)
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
        """Have `writer` write this file. The file counts as a result only if `writer` ends without an error."""
        path = self.path(relative)
        del self._hashes[relative]
        with writing(path):
            writer(path)
        self._hashes[relative] = None

    def write_array(self, name: str, array: Array) -> Path:
        """Write NAME.npy a batch at a time. A memory map would be simpler, but its pages would count as memory."""
        path = self.path(f"{name}.npy")
        path.unlink(missing_ok=True)  # an earlier run of the cell may still have it mapped
        with writing(path), path.open("wb") as stream:
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": tuple(map(int, array.shape))}
            np.lib.format.write_array_header_1_0(stream, header)
            for part in batches(array.shape):
                stream.write(array[part].tobytes())
        return path

    def commit(self, record: Record) -> None:
        """Put the results in the place of the earlier ones, and save `record` with their checksums.

        The caller holds the folder's lock. A notebook may commit again, after running some of its cells again.
        """
        self._hash_files()
        manifest = self._manifest_class(self._folder)
        # The order of these steps leaves nothing outdated if the process dies: first the page goes, then the record.
        if not manifest.keeps_page(self._name):
            (self._folder / PAGE).unlink(missing_ok=True)
        earlier = manifest.records.pop(self._name, {})
        manifest.save()
        self._replace_files(earlier.get("files", {}))
        manifest.records[self._name] = {
            **record,
            "files": dict(sorted(self._hashes.items())),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self._began, 1),
            **software(),
        }
        manifest.save()

    def _hash_files(self) -> None:
        """Hash the waiting files, and check that those of an earlier `commit` are still as it left them."""
        for relative, known_hash in self._hashes.items():
            waiting = self._staging / relative
            committed = self._folder / relative
            if waiting.is_file():
                self._hashes[relative] = digest(waiting)
            elif not committed.is_file() or digest(committed) != known_hash:
                raise BadInput(f"{relative} was removed or replaced after it was saved. Run all cells again.")

    def _replace_files(self, earlier_files: dict[str, str]) -> None:
        """Remove those of the earlier files that have no successor, and move the waiting files in."""
        for relative in earlier_files.keys() - self._hashes.keys():
            outdated = self._folder / relative
            if outdated.resolve().is_relative_to(self._folder.resolve()):  # a manifest may have been edited
                outdated.unlink(missing_ok=True)
        for relative in self._hashes:
            waiting = self._staging / relative
            if waiting.is_file():
                target = self._folder / relative
                target.parent.mkdir(exist_ok=True)
                _move(waiting, target)


def _move(source: Path, target: Path) -> None:
    """Move a file. An array is linked in its new place, since it may be mapped, and Windows renames no such file."""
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
