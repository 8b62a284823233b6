"""manifest.json, which says what a result folder holds, and the rules about which files are the folder's own.

A manifest has a *record* for each piece of finished work: an audit, or a stage of a run. A record has
- "settings": those that the work used;
- "sources": hashes of the user's files that it read;
- "files": the SHA-256 of each file that it wrote, by its path in the folder;
- "after": a hash of the earlier results that it was computed from;
- when it finished, and with what software.

A stage's record may also have
- "wording": the name of a JSON file with its finished findings and captions, which the report shows as they are;
- "unhashed": keys of "sources" that it read without hashing them.
"""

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
# The files and subfolders in which a run or an audit keeps results.
_RESULTS = (
    *("data", "derived", "figures", "notebooks", "notes", "tables", "traces", PAGE, "audit.json"),
    *("profiles.npz", "monitor.npz", "errors.npz", "suite.npz", "evasion_suite.npz", *SAVED_MODELS),
)
_WORKING_FILES = ("manifest.json", "networks", ".work", ".lock")
# A record has the version of each of these that is installed.
_PACKAGES = (
    "neuroprofile tensorflow tensorflow-cpu keras numpy scipy pandas scikit-learn numba matplotlib papermill "
    "pillow torch onnxruntime ai-edge-litert timm transformers"
)


class Kind(NamedTuple):
    """A kind of result folder."""

    format: str  # as the manifest states it
    version: int  # of the format that this release writes
    command: str  # the subcommand that makes such a folder
    example: str  # the command to suggest to a user who has none


RUN = Kind(format="neuroprofile run", version=3, command="run", example="run --preset quick")
AUDIT = Kind(format="neuroprofile audit", version=3, command="audit", example="audit")


class DamagedManifest(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}). Repeat the command that made the folder.")


class _RecordSchema(BaseModel, strict=True):
    settings: dict[str, Any]
    sources: dict[str, str]
    files: dict[str, str]


class _ManifestSchema(BaseModel, strict=True):
    format_version: int = Field(ge=1)
    preset: Literal["paper", "quick"]
    settings: dict[str, Any]
    stages: dict[str, _RecordSchema]


class Manifest:
    """The manifest of `folder`, or an empty one if it has none. Each kind of folder has a subclass that sets `kind`.

    Attributes:
        records: by name, as the module describes them.
        preset, settings: those of the last command. The format requires both, but only a run uses them.
    """

    kind: ClassVar[Kind]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "manifest.json"
        stored = self._read() if self.path.is_file() else {}
        self.preset: str = stored.get("preset", "quick")
        self.settings: dict[str, Any] = stored.get("settings", {})
        self.records: dict[str, Record] = stored.get("stages", {})
        if stored and stored["format_version"] < self.kind.version:
            migrations.convert_records(self.records, self.before)

    @classmethod
    def to_write(cls, folder: Path, inputs: Iterable[Path] = ()) -> Self:
        """The manifest of a folder that a command is about to write to.

        This refuses a folder whose files are someone else's, or that holds the command's `inputs` or lies among
        them. A folder of ours whose manifest is lost or damaged starts afresh, and keeps its caches.
        """
        command = cls.kind.command
        for path in inputs:
            if belongs_to(folder, path) or folder.resolve().is_relative_to(path.resolve()):
                raise ValueError(
                    f"The {command} would overwrite its own input, {path}. Choose another folder with --out."
                )
        if folder.is_file():
            raise ValueError(f"{folder} is a file. The {command} needs a folder.")

        manifest_path = folder / "manifest.json"
        if made_by(folder) == cls.kind:
            with suppress(DamagedManifest):
                return cls(folder)
            manifest_path.unlink()
        elif not manifest_path.exists():
            for name in _RESULTS:
                if (folder / name).exists():
                    raise ValueError(
                        f"{folder} is not the folder of an earlier {command}, and its {name} would be "
                        "overwritten. Choose another folder."
                    )
        return cls(folder)

    def require_present(self) -> None:
        """Refuse a folder that has no manifest.json."""
        if self.path.exists():
            return
        if made_by(self.folder):
            raise DamagedManifest(self.path, "it is missing")
        raise ValueError(
            f"There is no {self.kind.command} in {self.folder}. Make one with: neuroprofile {self.kind.example}"
        )

    def save(self) -> None:
        """Write manifest.json, whole or not at all."""
        content = {
            "format": self.kind.format,
            "format_version": self.kind.version,
            "preset": self.preset,
            "settings": self.settings,
            "stages": dict(sorted(self.records.items())),
        }
        write_json(self.path, content)

    def results_hash(self) -> str:
        """A hash of the settings and results that this object records. It tells one audit or run from another.

        Times and package versions do not count, so repeating a command with the same results keeps the hash.
        """
        parts = ("settings", "files", "after")
        return hash_of({name: [record.get(part) for part in parts] for name, record in self.records.items()})

    def writer(self, relative: str) -> str | None:
        """The name of the record that lists this file, if any does."""
        for name, record in self.records.items():
            if relative in record["files"]:
                return name
        return None

    def has(self, relative: str) -> bool:
        """Whether a record that is up to date lists this file."""
        writer = self.writer(relative)
        return writer is not None and self.stands(writer)

    def is_intact(self, relative: str) -> bool:
        """Whether this file exists, and has the checksum that is recorded for it."""
        writer = self.writer(relative)
        path = self.folder / relative
        return (
            writer is not None and path.is_file() and digest(path) == self.records[writer]["files"][relative]
        )

    def stands(self, name: str) -> bool:
        """Whether this record exists and is up to date: the results that it was computed from are still the same."""
        return name in self.records and self.records[name].get("after") == self.before(name)

    def before(self, name: str) -> str:
        """A hash of the earlier results that this record depends on. By default there are none."""
        return hash_of([])

    def keeps_page(self, name: str) -> bool:
        """Whether the folder's page is still true once this record is written."""
        return False

    def _read(self) -> dict[str, Any]:
        """The content of manifest.json, if it is valid, of this kind of folder, and not from a newer release."""
        try:
            stored = read_json(self.path)
        except ValueError as error:
            raise DamagedManifest(self.path, error.__cause__) from error
        stated = stored.get("format") if isinstance(stored, dict) else None
        if stated not in (RUN.format, AUDIT.format):
            raise DamagedManifest(self.path, "or it was not written by neuroprofile: choose another folder")
        if stated != self.kind.format:
            raise ValueError(f"{self.folder} was made by {stated}. Choose another folder.")
        # The version comes before the schema, which a newer release may have changed.
        version = stored.get("format_version")
        if isinstance(version, int):
            require_readable(self.folder, version, self.kind.version)
        try:
            _ManifestSchema.model_validate(stored)
        except ValidationError as error:
            keys = error.errors()[0]["loc"]
            raise DamagedManifest(self.path, ".".join(map(str, keys))) from error
        return stored


def stated_format(folder: Path) -> str | None:
    """The `Kind.format` that the folder's manifest states, or None if it is missing or damaged."""
    try:
        return read_json(folder / "manifest.json")["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def made_by(folder: Path) -> Kind | None:
    """The kind of a folder, judged by its other files, so that one which has lost its manifest is recognised."""
    if (folder / "data/design.json").is_file() or any(folder.glob("traces/*/.stamp")):
        return AUDIT
    dataset = folder / "data/dataset.json"
    if dataset.is_file() and b'"is_paper_data"' in dataset.read_bytes():
        return RUN
    return None


def belongs_to(folder: Path, path: Path) -> bool:
    """Whether a run or an audit in `folder` may write or remove `path`."""
    path = path.resolve()
    folder = folder.resolve()
    return path == folder or any(path.is_relative_to(folder / name) for name in _RESULTS + _WORKING_FILES)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it if the process dies, so a killed command leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"{folder} is busy: another process is writing to it. Wait for that process to finish."
        ) from None
    with held:
        yield


def software() -> Record:
    """What did the work: the versions of the packages, the commit of a checkout, and the machine."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    machine = f"{platform.system()} on {platform.machine()}, {usable_cores()} cores"
    return {"packages": versions, "commit": _commit(), "machine": machine}


def _commit() -> str | None:
    """The commit of the project's checkout, or None for an installed package or without git."""
    if not (ROOT / ".git").exists():
        return None
    git = ["git", "--no-optional-locks", "-C", str(ROOT)]
    try:
        edits = subprocess.check_output([*git, "status", "--porcelain", "--", "lib", "notebooks"])
        commit = subprocess.check_output([*git, "rev-parse", "--short=12", "HEAD"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit} with local edits" if edits else commit
