"""manifest.json: what was asked of a folder, what each stage did there, and which files are the folder's own."""

import platform
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from neuroprofile.arrays import usable_cores
from neuroprofile.storage.archives import require_readable
from neuroprofile.storage.bundled import ROOT
from neuroprofile.storage.files import digest, hash_of, read_json, write_json
from neuroprofile.storage.migrations import manifest as migrations

Record = dict[str, Any]

PAGE = "report.html"
SAVED_MODELS = ("model.keras", "model.onnx", "model.tflite")
_RESULTS = (
    *("data", "derived", "figures", "notebooks", "notes", "tables", "traces", PAGE, "audit.json"),
    *("profiles.npz", "monitor.npz", "errors.npz", "suite.npz", "evasion_suite.npz", *SAVED_MODELS),
)
_PACKAGES = (
    "neuroprofile tensorflow tensorflow-cpu keras numpy scipy pandas scikit-learn numba matplotlib papermill "
    "pillow torch onnxruntime ai-edge-litert timm transformers"
)


class Kind(NamedTuple):
    """A kind of result folder: its name in the manifest, its format version, and the command that makes it."""

    format: str
    version: int
    command: str
    example: str


RUN = Kind(format="neuroprofile run", version=3, command="run", example="run --preset quick")
AUDIT = Kind(format="neuroprofile audit", version=2, command="audit", example="audit")


class DamagedManifest(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}). Repeat the command that made the folder.")


class _StoredRecord(BaseModel, strict=True):
    settings: dict[str, Any]
    sources: dict[str, str]
    files: dict[str, str]


class _Stored(BaseModel, strict=True):
    format_version: int = Field(ge=1)
    preset: Literal["paper", "quick"]
    settings: dict[str, Any]
    stages: dict[str, _StoredRecord]


class Manifest:
    """Read from `folder`, or new if it has none. Each kind of folder has a subclass, which sets `kind`.

    `preset` and `settings` are the last command's. `records` has an entry for each finished stage: its
    "settings", the hashes of the user's files that it read ("sources") and of the "files" that it wrote, the
    results that it came "after", and, unless it was run by hand, its "stamp".
    """

    kind: ClassVar[Kind]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "manifest.json"
        stored = self._read() if self.path.is_file() else {}
        self.preset: str = stored.get("preset", "quick")
        self.settings: dict[str, Any] = stored.get("settings", {})
        self.records: dict[str, Record] = stored.get("stages", {})
        if stored.get("format_version", self.kind.version) < self.kind.version:
            migrations.convert_records(self.records, self.before)

    @classmethod
    def to_write(cls, folder: Path, inputs: Iterable[Path] = ()) -> Self:
        """Refuses a folder whose files are someone else's, or that holds the `inputs` or lies among them.

        A folder of ours that has lost its manifest starts afresh, and keeps its caches.
        """
        kind = cls.kind
        for path in inputs:
            if belongs_to(folder, path) or folder.resolve().is_relative_to(path.resolve()):
                raise ValueError(f"The {kind.command} would write over its own input, {path}. Change --out.")
        if folder.is_file():
            raise ValueError(f"{folder} is a file. The {kind.command} needs a folder.")
        if not (ours := made_by(folder) == kind) and not (folder / "manifest.json").exists():
            for name in filter(lambda name: (folder / name).exists(), _RESULTS):
                raise ValueError(f"{folder} is not a {kind.command} folder: we would write over its {name}.")
        try:
            return cls(folder)
        except DamagedManifest:
            if not ours:
                raise
        (folder / "manifest.json").unlink()
        return cls(folder)

    def require_present(self) -> None:
        if not self.path.exists() and made_by(self.folder):
            raise DamagedManifest(self.path, "it is missing")
        if not self.path.exists():
            kind, command = self.kind.command, self.kind.example
            raise ValueError(f"There is no {kind} in {self.folder}. Make one: neuroprofile {command}")

    def save(self) -> None:
        head = {"format": self.kind.format, "format_version": self.kind.version, "preset": self.preset}
        records = dict(sorted(self.records.items()))
        write_json(self.path, head | {"settings": self.settings, "stages": records})

    def results_hash(self) -> str:
        """A hash of the settings and results that this object records. It tells one audit or run from another.

        Times and package versions do not count, so repeating a command with the same results keeps the hash.
        """
        parts = ("settings", "files", "after")
        return hash_of({name: [record.get(part) for part in parts] for name, record in self.records.items()})

    def writer(self, relative: str) -> str | None:
        return next((name for name, record in self.records.items() if relative in record["files"]), None)

    def has(self, relative: str) -> bool:
        """Whether a stage that still stands wrote this file."""
        return (writer := self.writer(relative)) is not None and self.stands(writer)

    def is_intact(self, relative: str) -> bool:
        """Whether this file is as its stage wrote it."""
        path, record = self.folder / relative, self.records.get(self.writer(relative) or "")
        return record is not None and path.is_file() and digest(path) == record["files"][relative]

    def stands(self, name: str) -> bool:
        """Whether the stage finished, on the results that the stages before it have now."""
        return name in self.records and self.records[name].get("after") == self.before(name)

    def before(self, name: str) -> str:
        """A hash of the earlier results that this record depends on. By default there are none."""
        return hash_of([])

    def keeps_page(self, name: str) -> bool:
        """Whether the folder's page is still true once this record is written."""
        return False

    def _read(self) -> dict[str, Any]:
        try:
            stored = read_json(self.path)
        except ValueError as error:
            raise DamagedManifest(self.path, error.__cause__) from error
        stated = stored.get("format") if isinstance(stored, dict) else None
        if stated not in (RUN.format, AUDIT.format):
            raise DamagedManifest(self.path, "or it was not written by neuroprofile: choose another folder")
        if stated != self.kind.format:
            raise ValueError(f"{self.folder} was made by {stated}. Choose another folder.")
        if isinstance(version := stored.get("format_version"), int):
            require_readable(self.folder, version, self.kind.version)
        try:
            _Stored.model_validate(stored)
        except ValidationError as errors:
            raise DamagedManifest(self.path, ".".join(map(str, errors.errors()[0]["loc"]))) from errors
        return stored


def stated_format(folder: Path) -> str | None:
    """The `Kind.format` that the folder's manifest states, or None if it is missing or damaged."""
    try:
        return read_json(folder / "manifest.json")["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def made_by(folder: Path) -> Kind | None:
    """What made this folder, by its other files than the manifest."""
    if (folder / "data/design.json").is_file() or any(folder.glob("traces/*/.stamp")):
        return AUDIT
    dataset = folder / "data/dataset.json"
    return RUN if dataset.is_file() and b'"is_paper_data"' in dataset.read_bytes() else None


def belongs_to(folder: Path, path: Path) -> bool:
    """Whether a run or an audit in `folder` may write or remove this."""
    path, folder = path.resolve(), folder.resolve()
    names = (*_RESULTS, "manifest.json", "networks", ".work", ".lock")
    return path == folder or any(path.is_relative_to(folder / name) for name in names)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder. The system frees it if the process dies, so a killed run leaves no stale lock."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"{folder} is busy: another run is writing there. Wait for it.") from None
    with held:
        yield


def software() -> Record:
    """What did the work: the packages' versions, the commit of a checkout, and the machine."""
    versions, commit = {"python": platform.python_version()}, None
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if (ROOT / ".git").exists():
        git = ["git", "--no-optional-locks", "-C", str(ROOT)]
        with suppress(OSError, subprocess.CalledProcessError):
            edited = subprocess.check_output([*git, "status", "--porcelain", "--", "lib", "notebooks"])
            commit = subprocess.check_output([*git, "rev-parse", "--short=12", "HEAD"], text=True).strip()
            commit += " with local edits" * bool(edited)
    machine = f"{platform.system()} on {platform.machine()}, {usable_cores()} cores"
    return {"packages": versions, "commit": commit, "machine": machine}
