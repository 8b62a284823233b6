"""manifest.json: what was asked of a run folder, what each stage did there, and whether that still stands."""

import platform
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from neuroprofile.arrays import usable_cores
from neuroprofile.data.labels import labels_beside
from neuroprofile.data.pictures import is_picture
from neuroprofile.files import digest, read_json, write_json, written_whole
from neuroprofile.models.opening import model_file
from neuroprofile.runs.settings import PLACES, SOURCES, Values, preset_settings
from neuroprofile.runs.stages import IN_CHECKOUT, REFERENCE_SWEEP, ROOT, needs, settings_taken

FORMAT, FORMAT_VERSION = "neuroprofile run", 2
Record = dict[str, Any]
MODEL_FILES = ("model.keras", "model.onnx", "model.tflite", "model.json")
_OWN_ENTRIES = (
    *("data", "derived", "figures", "notebooks", "notes", "tables", "traces", "report.html", "audit.json"),
    *MODEL_FILES,
    *("profiles.npz", "monitor.npz", "errors.npz", "suite.npz", "evasion_suite.npz"),
)


class Kind(NamedTuple):
    """Of a folder. `first` is the stage that reads the user's model and images."""

    format: str
    version: int
    command: str
    first: str


RUN = Kind(FORMAT, FORMAT_VERSION, "run", "01_train")
AUDIT = Kind("neuroprofile audit", 1, "audit", "audit")


class DamagedManifest(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"{path} is damaged ({cause}). Repeat the command that made the folder: it starts a new manifest, and "
            "keeps any trained network."
        )


class _StoredRecord(BaseModel, strict=True):
    settings: dict[str, Any]
    sources: dict[str, str]
    inputs: dict[str, Any] | None
    files: dict[str, str]


class _Stored(BaseModel, strict=True):
    preset: Literal["paper", "quick"]
    settings: dict[str, Any]
    stages: dict[str, _StoredRecord]


class Manifest:
    """Read from `folder`, or new if it has none. `records` holds one entry per finished stage.

    A record has the hashes of the run's files that the stage read ("inputs") and wrote ("files"), and of the
    user's that it read ("sources"). Without a `kind`, the folder may be of either.
    """

    def __init__(self, folder: Path, kind: Kind | None = RUN) -> None:
        self.folder, self.path = folder, folder / "manifest.json"
        try:
            stored = read_json(self.path) if self.path.is_file() else {}
        except ValueError as error:
            raise DamagedManifest(self.path, error.__cause__) from error
        self.kind = self._checked_kind(stored, kind) if self.path.is_file() else kind or RUN
        self.preset: str = stored.get("preset", "quick" if self.kind == RUN else "paper")
        self.settings: Values = preset_settings(self.preset) | stored.get("settings", {})
        self.records: dict[str, Record] = stored.get("stages", {})
        if self.kind == RUN and stored.get("format_version") == 1:
            self.records = {name: _from_version_1(name, self.records) for name in self.records}

    def save(self) -> None:
        content = {
            "format": self.kind.format,
            "format_version": self.kind.version,
            "preset": self.preset,
            "settings": self.settings,
            "stages": dict(sorted(self.records.items())),
        }
        write_json(self.path, content)

    def require_ours(self) -> None:
        """Refuse a folder in which a first run would write over someone else's files."""
        command = self.kind.command
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"{self.folder} is a file. The {command} needs a folder.")
        taken = [name for name in _OWN_ENTRIES if (self.folder / name).exists()]
        if taken and not self.path.exists():
            raise ValueError(
                f"{self.folder} is not a run folder, and the {command} would write over its {taken[0]}."
            )

    def require_apart(self, inputs: Iterable[Path]) -> None:
        """Refuse inputs that the folder's files would replace, or come to lie among."""
        for path in inputs:
            if belongs_to(self.folder, path) or self.folder.resolve().is_relative_to(path.resolve()):
                raise ValueError(
                    f"The {self.kind.command} would write over its own input, {path}, or into it. Choose another --out."
                )

    def writer(self, relative: str) -> str | None:
        return next((name for name in self.records if relative in self.offers(name)), None)

    def offers(self, name: str) -> dict[str, Any]:
        """What later stages can read of this one: its files, by their hashes, and its settings."""
        record = self.records[name]
        return record["files"] | {f"settings of {name}": record["settings"]}

    def has(self, relative: str) -> bool:
        """Whether a stage that still stands wrote this file."""
        return (writer := self.writer(relative)) is not None and self.stands(writer)

    def stands(self, name: str) -> bool:
        """Whether the stage finished, on the results that the stages before it have now."""
        if (inputs := self.records.get(name, {}).get("inputs")) is None:
            return False
        writers = {relative: self.writer(relative) for relative in inputs}
        return all(
            writer and self.offers(writer)[relative] == inputs[relative]
            for relative, writer in writers.items()
        ) and all(self.stands(writer) for writer in set(writers.values()) if writer)

    def first_missing(self, *names: str) -> str | None:
        """The earliest stage to run before all of `names` stand."""
        return next((each for name in names for each in (*needs(name), name) if not self.stands(each)), None)

    def why_run(self, name: str, settings: Values, code: str) -> str | None:
        """Why a batch run cannot skip this stage; None while its parameters, inputs and code are unchanged."""
        record = self.records.get(name)
        if record is None:
            return "not run yet"
        if different := self.different_settings(name, settings):
            return f"{', '.join(different)} changed"
        if not self.stands(name) or record["sources"] != source_hashes(name, settings):
            return "its inputs changed"
        if "code" not in record:
            return "last run by hand"
        if record["code"] != code:
            return "its code changed"
        if not (self.folder / "notebooks" / f"{name}.ipynb").exists():
            return "its executed notebook is missing"
        for relative, recorded in (record["files"] | record["inputs"]).items():
            if isinstance(recorded, str) and not self.is_unaltered(relative):
                return f"{relative} is missing or altered"
        return None

    def different_settings(self, name: str, settings: Values) -> list[str]:
        """A setting that is newer than the record counts as having had its default."""
        used = preset_settings("paper") | self.records[name]["settings"]
        return [n for n in settings_taken(name) if n not in PLACES and used[n] != settings[n]]

    def different_sources(self, name: str, settings: Values) -> list[str]:
        """Those of the files that `settings` name which the stage read with another content, or not at all."""
        now, then = source_hashes(name, settings), self.records[name]["sources"]
        if self.is_from_version_1(name):  # which hashed only the files that were named
            now = {key: found for key, found in now.items() if key in then or key in SOURCES}
        return [
            key for key in now | then if now.get(key) != then.get(key) and settings.get(key.split()[0], True)
        ]

    def is_unaltered(self, relative: str) -> bool:
        path, writer = self.folder / relative, self.writer(relative)
        return writer is not None and path.is_file() and digest(path) == self.offers(writer)[relative]

    def is_from_version_1(self, name: str) -> bool:
        return f"notes/{name}.json" in self.records.get(name, {}).get("files", ())

    def _checked_kind(self, stored: Any, wanted: Kind | None) -> Kind:
        stated = stored.get("format") if isinstance(stored, dict) else None
        if not (kind := next((each for each in (RUN, AUDIT) if each.format == stated), None)):
            if kind_of_files(self.folder):
                raise DamagedManifest(self.path, "it does not name its format")
            raise ValueError(f"{self.path} was not written by a neuroprofile run. Choose another folder.")
        if wanted and kind != wanted:
            raise ValueError(
                f"{self.folder} was made by {kind.format}, not by {wanted.format}. Choose another folder."
            )
        if not isinstance(stored.get("format_version"), int) or stored["format_version"] < 1:
            raise DamagedManifest(self.path, "it has no format_version")
        if stored["format_version"] > kind.version:
            raise ValueError(
                f"{self.folder} has format version {stored['format_version']}, and this neuroprofile reads up to "
                f"{kind.version}. Upgrade neuroprofile."
            )
        try:
            _Stored.model_validate(stored)
        except ValidationError as errors:
            error = errors.errors()[0]
            raise DamagedManifest(
                self.path, f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
            ) from errors
        return kind


def kind_of_files(folder: Path) -> Kind | None:
    """What made this folder, by its other files than the manifest."""
    if (folder / "data/design.json").is_file() or any(folder.glob("traces/*/.stamp")):
        return AUDIT
    dataset = folder / "data/dataset.json"
    began = (folder / ".work").is_dir() and (folder / "notebooks").is_dir()
    return RUN if began or (dataset.is_file() and b'"is_paper_data"' in dataset.read_bytes()) else None


def belongs_to(folder: Path, path: Path) -> bool:
    """Whether a run or an audit in `folder` may write or remove this."""
    path, folder = path.resolve(), folder.resolve()
    names = (*_OWN_ENTRIES, "manifest.json", "networks", ".work", ".lock")
    return path == folder or any(path.is_relative_to(folder / name) for name in names)


def _from_version_1(name: str, records: dict[str, Record]) -> Record:
    """Version 1 named the stages that one had read, each with one hash of all its results."""
    sources = records[name]["inputs"]
    if sources is None or any(
        records.get(source, {}).get("result", "") != sources[source] for source in sources
    ):
        return records[name] | {"inputs": None}
    files = {relative: found for source in sources for relative, found in records[source]["files"].items()}
    return records[name] | {
        "inputs": {f: files[f] for f in files if not f.startswith(("figures/", "notes/"))}
    }


def source_hashes(name: str, settings: Values) -> dict[str, str]:
    """Of the files outside the run that a stage reads under these settings."""
    # An audit knows its training images by the pixels of those that it uses.
    taken = ["model", "test"] if name == AUDIT.first else settings_taken(name)
    paths: dict[str, Path] = {}
    for setting in SOURCES:
        if setting in taken and settings[setting] and (path := source_file(setting, settings[setting])):
            paths[setting] = path
            if setting != "model" and path.is_file() and (labels := labels_beside(path)):
                paths[f"{setting} labels"] = labels
    if "sweep" in taken:
        folder = Path(settings["sweep"] or REFERENCE_SWEEP)
        paths |= {f"sweep/{path.name}": path for path in (*folder.glob("*.csv"), *folder.glob("sweep.json"))}
    found = {key: digest(path) for key, path in paths.items()}
    if "model" in taken and settings["model"]:
        found.setdefault("model", "")  # a repository, which is known by its identity alone
    return found


def source_file(setting: str, place: str) -> Path | None:
    path = model_file(place) if setting == "model" else Path(place)
    if path and not path.exists():
        raise ValueError(f"{path} does not exist. Check the path given for {setting}.")
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder. The system frees it if the process dies, so a killed run leaves no stale lock."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"{folder} is busy: another run is writing there. Wait, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def require_spare(
    flag: str, output: Path | None, inputs: Iterable[Path | None], folder: Path | None = None
) -> None:
    """`output` may be none of the inputs, and no file of a run or an audit, such as the one to come in `folder`."""
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"{output} is a folder. Name a file to write.")
    for given in filter(None, inputs):
        if _is_read_with(output, given.expanduser()):
            raise ValueError(f"{flag} {output} would write over the input {given}. Choose another file.")
    for parent in filter(None, [folder, *filter(_holds_a_run, output.resolve().parents)]):
        if belongs_to(parent, output):
            raise ValueError(f"{flag} {output} is among the files of {parent}. Choose another file.")


def _is_read_with(output: Path, given: Path) -> bool:
    if given.is_dir():
        return is_picture(output) and output.resolve().is_relative_to(given.resolve())
    return (
        given.is_file()
        and output.exists()
        and any(map(output.samefile, filter(None, [given, labels_beside(given)])))
    )


def _holds_a_run(folder: Path) -> bool:
    with suppress(ValueError, OSError):  # another program's manifest.json
        return bool(kind_of_files(folder)) or Manifest(folder, None).path.is_file()
    return False


def recover(folder: Path, kind: Kind, say: Callable[[str], None]) -> None:
    """Start a new manifest if the folder needs one and is ours. Its files then count for nothing, but its caches do."""
    with suppress(DamagedManifest):
        if Manifest(folder, kind).path.exists():
            return
    path = folder / "manifest.json"
    if kind_of_files(folder) != kind:
        return
    with locked(folder):
        kept = [_copy_aside(model) for name in MODEL_FILES[:-1] if (model := folder / name).is_file()]
        state = "damaged" if path.exists() else "missing"
        if path.exists():
            path.replace(folder / "manifest.damaged.json")
        Manifest(folder, kind).save()
    copies = "".join(f" A copy of its model is {copy}." for copy in kept)
    say(f"Warning: {path} was {state}, so the folder starts afresh, with what it has cached.{copies}")


def _copy_aside(model: Path) -> Path:
    """The next stage writes over it, and a folder of format version 1 has no other."""
    copy = model.parent / "networks" / f"recovered-{digest(model)[:12]}{model.suffix}"
    with written_whole(copy) as scratch:
        shutil.copyfile(model, scratch)
    return copy


_PACKAGES = (
    "neuroprofile tensorflow tensorflow-cpu keras numpy scipy pandas scikit-learn numba matplotlib papermill "
    "pillow torch onnxruntime ai-edge-litert timm transformers"
)


def software() -> dict[str, object]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    machine = f"{platform.system()} on {platform.machine()}, {usable_cores()} cores"
    return {"packages": versions, "commit": _commit(), "machine": machine}


def _commit() -> str | None:
    if not (IN_CHECKOUT and (ROOT / ".git").exists()):
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    try:
        edited = git("status", "--porcelain", "--", "lib", "notebooks")
        return git("rev-parse", "--short=12", "HEAD") + (" with local edits" if edited else "")
    except (OSError, subprocess.CalledProcessError):
        return None
