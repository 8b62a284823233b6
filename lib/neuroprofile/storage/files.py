"""Files that appear whole or not at all, JSON, and hashes of files and values."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

PathLike = str | os.PathLike[str]


class NotWritten(OSError):
    """A failure to write. It names the file, which the system's own error for a full disk does not."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return [str(self)]


def legible(name: str) -> str:
    """A file's name as text. Bytes that are not UTF-8 are spelt out, as in caf\\xe9.png."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a system error in the block into a `NotWritten` that names `path`."""
    try:
        yield
    except (NotWritten, BrokenPipeError):
        raise
    except OSError as error:
        raise NotWritten(f"{path} cannot be written: {error.strerror or error}.") from error


@contextmanager
def written_whole(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends without an error."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"{target} is a folder. Name a file to write.")
    if target.exists() and not target.is_file():  # a pipe or a device, which must not be replaced
        with writing(path):
            yield target
        return
    target = target.resolve()  # through a link, not over it
    with writing(path), scratch_folder(target.parent) as folder:
        scratch = folder / target.name  # the same name, because writers choose their format by it
        yield scratch
        scratch.replace(target)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, for files that will be renamed into place. It ends with the block.

    The folder is locked while it is in use, and the system frees the lock of a killed process. So a scratch
    folder whose lock is free has been abandoned, and the next call for the same `parent` removes it.
    """
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_scratch(parent)
    folder = parent / f".neuroprofile-{uuid.uuid4().hex}.partial"
    with _owning_scratch(folder):  # locked before it exists, so that it never looks abandoned
        folder.mkdir()
        yield folder


def _remove_abandoned_scratch(parent: Path) -> None:
    for folder in parent.glob(".neuroprofile-*.partial"):
        # A folder that is in use raises a timeout, and another user's a permission error. Both are left alone.
        with suppress(OSError), _owning_scratch(folder):
            pass


@contextmanager
def _owning_scratch(folder: Path) -> Iterator[None]:
    """Hold a scratch folder's lock, without waiting for it. Afterwards remove the folder and the lock file."""
    lock_file = folder.with_suffix(".lock")
    lock = FileLock(lock_file)
    lock.acquire(timeout=0)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            lock_file.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 with Unix line ends, whole or not at all."""
    with written_whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(path: PathLike, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: it is not valid JSON ({error}).") from error


def deeper(folder: Path, above: tuple[Path, ...]) -> tuple[Path, ...]:
    """One step of a walk through a tree of folders: the real paths of the folders `above`, and then of `folder`.

    A link that leads back to one of those folders is refused, since the walk would never end.
    """
    real = folder.resolve()
    if any(each.is_relative_to(real) for each in above):
        raise ValueError(
            f"{folder} is a link that leads back to {real}, which makes a loop. Remove the link."
        )
    return (*above, real)


def hash_of(*parts: Any) -> str:
    """SHA-256 of plain values: anything that JSON holds, and other objects by their repr."""
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def digest(path: Path, above: tuple[Path, ...] = ()) -> str:
    """SHA-256 of a file, or of the names and contents of a folder's visible files.

    `above` is only for the recursion, as in `deeper`.
    """
    if not path.is_dir():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    above = deeper(path, above)
    total = hashlib.sha256()
    for child in sorted(path.iterdir(), key=lambda child: child.name):
        if not child.name.startswith((".", "__pycache__")):
            total.update(os.fsencode(child.name) + digest(child, above).encode())
    return total.hexdigest()
