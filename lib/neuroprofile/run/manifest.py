"""manifest.json: what was asked of a run folder, what each stage did there, and whether that still stands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from neuroprofile.data.pairing import labels_beside
from neuroprofile.files import digest, read_json, write_json
from neuroprofile.models.names import model_file
from neuroprofile.resources import REFERENCE_SWEEP
from neuroprofile.run.settings import PLACES, SOURCES, Values, preset_settings
from neuroprofile.run.stages import needs, settings_taken

FORMAT, FORMAT_VERSION = "neuroprofile run", 2
Record = dict[str, Any]
MODEL_FILES = ("model.keras", "model.onnx", "model.tflite", "model.json")
_OWN_ENTRIES = (
    *("data", "derived", "figures", "notebooks", "notes", "tables", "traces", "report.html"),
    *MODEL_FILES,
    *("profiles.npz", "monitor.npz", "errors.npz", "suite.npz", "evasion_suite.npz"),
)


class Manifest:
    """Read from `folder`, or new if it has none. `records` holds one entry per finished stage.

    A record has the hashes of the run's files that the stage read ("inputs") and wrote ("files"), and of the
    user's that it read ("sources").
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "manifest.json"
        stored = read_json(self.path) if self.path.is_file() else {}
        if self.path.is_file():
            if not isinstance(stored, dict) or stored.get("format") != FORMAT:
                raise ValueError(f"{self.path} was not written by a neuroprofile run. Choose another folder.")
            if stored["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{folder} has format version {stored['format_version']}, and this neuroprofile reads up to "
                    f"{FORMAT_VERSION}. Upgrade neuroprofile."
                )
        self.preset: str = stored.get("preset", "quick")
        self.settings: Values = preset_settings(self.preset) | stored.get("settings", {})
        self.records: dict[str, Record] = stored.get("stages", {})
        if stored.get("format_version") == 1:
            self.records = {name: _from_version_1(name, self.records) for name in self.records}

    def save(self) -> None:
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "preset": self.preset,
            "settings": self.settings,
            "stages": dict(sorted(self.records.items())),
        }
        write_json(self.path, content)

    def require_ours(self) -> None:
        """Refuse a folder in which a first run would write over someone else's files."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"{self.folder} is a file. A run needs a folder.")
        taken = [name for name in _OWN_ENTRIES if (self.folder / name).exists()]
        if taken and not self.path.exists():
            raise ValueError(f"{self.folder} is not a run folder, and a run would write over its {taken[0]}.")

    def writer(self, relative: str) -> str | None:
        return next((name for name in self.records if relative in self.offers(name)), None)

    def offers(self, name: str) -> dict[str, Any]:
        """What later stages can read of this one: its files, by their hashes, and its settings."""
        record = self.records[name]
        return record["files"] | {f"settings of {name}": record["settings"]}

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


def _from_version_1(name: str, records: dict[str, Record]) -> Record:
    """Version 1 named the stages that one had read, each with one hash of all its results."""
    sources = records[name]["inputs"]
    if sources is None or any(records.get(source, {}).get("result") != sources[source] for source in sources):
        return records[name] | {"inputs": None}
    files = {relative: found for source in sources for relative, found in records[source]["files"].items()}
    return records[name] | {
        "inputs": {f: files[f] for f in files if not f.startswith(("figures/", "notes/"))}
    }


def source_hashes(name: str, settings: Values) -> dict[str, str]:
    """Of the files outside the run that a stage reads under these settings."""
    taken = settings_taken(name)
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
