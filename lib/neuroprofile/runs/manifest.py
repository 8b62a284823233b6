"""manifest.json: what was asked of a folder, what each stage did there, and which files are the folder's own."""

import platform
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from neuroprofile.arrays import usable_cores
from neuroprofile.files import digest, hash_of, read_json, require_readable, write_json
from neuroprofile.images.reading.label_files import labels_beside
from neuroprofile.images.reading.listing import is_listing, listed_files
from neuroprofile.images.reading.pictures import is_picture
from neuroprofile.models.opening import model_file
from neuroprofile.runs import stages
from neuroprofile.runs.settings import PLACES, SOURCES, Values, preset_settings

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
    """Of a folder. `first` is the stage that reads the user's model and images; an audit has no other."""

    format: str
    version: int
    command: str
    first: str


RUN = Kind("neuroprofile run", 3, "run", "01_train")
AUDIT = Kind("neuroprofile audit", 2, "audit", "audit")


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
    """Read from `folder`, or new if it has none. Without a `kind`, the folder may be of either.

    `preset` and `settings` are the last command's. `records` has an entry for each finished stage: its
    "settings", the hashes of the user's files that it read ("sources") and of the "files" that it wrote, the
    results that it came "after", and, unless it was run by hand, its "stamp".
    """

    def __init__(self, folder: Path, kind: Kind | None = RUN) -> None:
        self.folder, self.path, self.kind = folder, folder / "manifest.json", kind or RUN
        stored = self._read(kind) if self.path.is_file() else {}
        self.preset: str = stored.get("preset", "quick")
        self.settings: Values = preset_settings(self.preset) | stored.get("settings", {})
        self.records: dict[str, Record] = stored.get("stages", {})
        if stored.get("format_version", self.kind.version) < self.kind.version:
            self._migrate()

    @classmethod
    def to_write(cls, folder: Path, kind: Kind, inputs: Iterable[Path] = ()) -> Self:
        """Refuses a folder whose files are someone else's, or that holds the `inputs` or lies among them.

        A folder of ours that has lost its manifest starts afresh, and keeps its caches.
        """
        for path in inputs:
            if _belongs_to(folder, path) or folder.resolve().is_relative_to(path.resolve()):
                raise ValueError(f"The {kind.command} would write over its own input, {path}. Change --out.")
        if folder.is_file():
            raise ValueError(f"{folder} is a file. The {kind.command} needs a folder.")
        if not (ours := made_by(folder) == kind) and not (folder / "manifest.json").exists():
            for name in filter(lambda name: (folder / name).exists(), _RESULTS):
                raise ValueError(f"{folder} is not a {kind.command} folder: we would write over its {name}.")
        try:
            return cls(folder, kind)
        except DamagedManifest:
            if not ours:
                raise
        (folder / "manifest.json").unlink()
        return cls(folder, kind)

    def require_present(self) -> None:
        if not self.path.exists() and made_by(self.folder):
            raise DamagedManifest(self.path, "it is missing")
        if not self.path.exists():
            kind, command = self.kind.command, "audit" if self.kind == AUDIT else "run --preset quick"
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
        """A hash of the settings and results of the stages that this one needs."""
        records = [self.records.get(each, {"settings": {}, "files": {}}) for each in stages.needs(name)]
        # Saving a model twice gives different bytes. Its identity is in data/dataset.json.
        uncounted = (*PLACES, *SAVED_MODELS)
        facts = [record[part] for record in records for part in ("settings", "files")]
        return hash_of([{key: each[key] for key in each if key not in uncounted} for each in facts])

    def first_missing(self, *names: str) -> str | None:
        """The earliest stage to run before all of `names` stand."""
        needed = (each for name in names for each in (*stages.needs(name), name))
        return next((each for each in needed if not self.stands(each)), None)

    def stamp(self, name: str, settings: Values) -> str:
        """A hash of all that a stage's results follow from: settings, code, input files and earlier results."""
        own = {each: settings[each] for each in stages.settings_taken(name)}
        code = stages.code_cells(name), stages.library_hash()
        counted = {each: value for each, value in own.items() if each not in PLACES}
        return hash_of(counted, code, source_hashes(own), self.before(name))

    def why_run(self, name: str, settings: Values) -> str | None:
        """Why a batch run cannot skip this stage, if it cannot."""
        if name not in self.records:
            return "not run yet"
        if different := self.different_settings(name, settings):
            return f"{', '.join(different)} changed"
        if self.records[name].get("stamp") != self.stamp(name, settings):
            return "its code or its inputs changed, or it was run by hand"
        if not (self.folder / "notebooks" / f"{name}.ipynb").exists():
            return "its executed notebook is missing"
        damaged = (each for each in self.records[name]["files"] if not self.is_intact(each))
        return next((f"{each} is missing or altered" for each in damaged), None)

    def different_settings(self, name: str, settings: Values) -> list[str]:
        """A setting that is newer than the record counts as having had its default."""
        used = preset_settings("paper") | self.records[name]["settings"]
        return [n for n in stages.settings_taken(name) if n not in PLACES and used[n] != settings[n]]

    def different_sources(self, name: str, settings: Values) -> list[str]:
        """Those of the files that `settings` name which the stage read with another content, or not at all."""
        now = source_hashes({each: settings[each] for each in stages.settings_taken(name)})
        then = self.records[name]["sources"]
        if self.is_from_version_1(name):  # which hashed only the files that were named
            now = {key: found for key, found in now.items() if key in then or key in SOURCES}
        named = (key for key in now | then if settings.get(key.split()[0], True))
        return [key for key in named if now.get(key) != then.get(key)]

    def is_from_version_1(self, name: str) -> bool:
        return f"notes/{name}.json" in self.records.get(name, {}).get("files", ())

    def _read(self, wanted: Kind | None) -> dict[str, Any]:
        try:
            stored = read_json(self.path)
        except ValueError as error:
            raise DamagedManifest(self.path, error.__cause__) from error
        stated = stored.get("format") if isinstance(stored, dict) else None
        if stated not in (RUN.format, AUDIT.format):
            raise DamagedManifest(self.path, "or it was not written by neuroprofile: choose another folder")
        self.kind = RUN if stated == RUN.format else AUDIT
        if wanted and self.kind != wanted:
            raise ValueError(f"{self.folder} was made by {stated}. Choose another folder.")
        if isinstance(version := stored.get("format_version"), int):
            require_readable(self.folder, version, self.kind.version)
        try:
            _Stored.model_validate(stored)
        except ValidationError as errors:
            raise DamagedManifest(self.path, ".".join(map(str, errors.errors()[0]["loc"]))) from errors
        return stored

    def _migrate(self) -> None:
        """Older records list their "inputs": whole stages in run version 1, and later files and settings."""
        offered: dict[str, Any] = {}
        for name, record in self.records.items():
            offered |= record["files"] | {name: record.get("result")}
            offered[f"settings of {name}"] = record["settings"]
        for name, record in self.records.items():
            inputs = record.get("inputs")
            stood = isinstance(inputs, dict) and all(offered.get(key) == inputs[key] for key in inputs)
            record["after"] = self.before(name) if stood else None


def made_by(folder: Path) -> Kind | None:
    """What made this folder, by its other files than the manifest."""
    if (folder / "data/design.json").is_file() or any(folder.glob("traces/*/.stamp")):
        return AUDIT
    dataset = folder / "data/dataset.json"
    return RUN if dataset.is_file() and b'"is_paper_data"' in dataset.read_bytes() else None


def require_spare(flag: str, output: Path | None, inputs: Iterable[Path], folder: Path | None = None) -> None:
    """`output` may be none of the inputs, and no file of a run or an audit, such as the one to come in `folder`."""
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Name a file to write.")
    for given in map(Path.expanduser, inputs):
        may_be_it = given.is_file() and output.exists()
        files: Any = filter(None, [given, labels_beside(given)]) if may_be_it else []
        among_pictures = is_picture(output) and output.resolve().is_relative_to(given.resolve())
        if output.exists() and is_picture(output) and is_listing(given):
            root, names, _ = listed_files(given)
            files = (root / name for name in names)
        if among_pictures or any(map(output.samefile, files)):
            raise ValueError(f"{flag} {output} would write over the input {given}. Choose another file.")
    for parent in filter(None, [folder, *filter(made_by, output.resolve().parents)]):
        if _belongs_to(parent, output):
            raise ValueError(f"{flag} {output} is among the files of {parent}. Choose another file.")


def _belongs_to(folder: Path, path: Path) -> bool:
    """Whether a run or an audit in `folder` may write or remove this."""
    path, folder = path.resolve(), folder.resolve()
    names = (*_RESULTS, "manifest.json", "networks", ".work", ".lock")
    return path == folder or any(path.is_relative_to(folder / name) for name in names)


def source_files(settings: Values, names: Iterable[str] = SOURCES) -> dict[str, Path]:
    """The user's files and folders that these settings name. A model from a repository has none."""
    paths = {}
    for name in filter(settings.get, names):
        if path := model_file(settings[name]) if name == "model" else Path(settings[name]):
            if not path.exists():
                raise ValueError(f"{path} does not exist. Check the path given for {name}.")
            paths[name] = path
    return paths


def source_hashes(settings: Values) -> dict[str, str]:
    """Of the files outside the folder that a stage with these settings reads."""
    paths = source_files(settings)
    further = {"model": ""} if settings.get("model") else {}  # a repository is known by its identity alone
    for name, path in list(paths.items()):
        if name != "model" and path.is_file() and (labels := labels_beside(path)):
            paths[f"{name} labels"] = labels
        if name != "model" and is_listing(path):
            folder, files, _ = listed_files(path)
            further[f"{name} pictures"] = hash_of([digest(folder / file) for file in files])
    if "sweep" in settings:
        folder = Path(settings["sweep"] or stages.REFERENCE_SWEEP)
        paths |= {f"sweep/{path.name}": path for path in (*folder.glob("*.csv"), *folder.glob("sweep.json"))}
    return further | {key: digest(path) for key, path in paths.items()}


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
    if (stages.ROOT / ".git").exists():
        git = ["git", "--no-optional-locks", "-C", str(stages.ROOT)]
        with suppress(OSError, subprocess.CalledProcessError):
            edited = subprocess.check_output([*git, "status", "--porcelain", "--", "lib", "notebooks"])
            commit = subprocess.check_output([*git, "rev-parse", "--short=12", "HEAD"], text=True).strip()
            commit += " with local edits" * bool(edited)
    machine = f"{platform.system()} on {platform.machine()}, {usable_cores()} cores"
    return {"packages": versions, "commit": commit, "machine": machine}
