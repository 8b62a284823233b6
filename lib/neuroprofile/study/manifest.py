"""manifest.json: what was asked of a run folder, what each stage did there, and whether that still stands."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from neuroprofile.files import digest, read_json, write_json
from neuroprofile.study.resources import REFERENCE_SWEEP
from neuroprofile.study.settings import Settings, preset_settings
from neuroprofile.study.stages import STAGES

FORMAT, FORMAT_VERSION = "neuroprofile run", 1
# Settings that name a user's files. A stage depends on what is in them, not on where they are.
SOURCE_SETTINGS = ("model", "train", "test")
PLACES = (*SOURCE_SETTINGS, "data_dir", "network_cache", "sweep")
_OWN_ENTRIES = (
    *("data", "derived", "figures", "notebooks", "notes", "tables", "traces", "report.html"),
    *("model.keras", "profiles.npz", "monitor.npz", "suite.npz", "evasion_suite.npz"),
)


class Manifest:
    """Read from `folder`, or new if it has none. `records` holds one entry per finished stage."""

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
        self.settings: Settings = preset_settings(self.preset) | stored.get("settings", {})
        self.records: dict[str, dict[str, Any]] = stored.get("stages", {})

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

    def input_hashes(self, name: str) -> dict[str, str]:
        return {source: self.records[source]["result"] for source in STAGES[name].inputs}

    def stands(self, name: str) -> bool:
        """Whether the stage finished, on the results that the stages before it have now."""
        inputs = self.records.get(name, {}).get("inputs")
        return inputs is not None and all(
            self.stands(source) and self.records[source]["result"] == result
            for source, result in inputs.items()
        )

    def first_missing(self, names: tuple[str, ...]) -> str | None:
        """The earliest stage to run before all of `names` stand."""
        for name in names:
            if not self.stands(name):
                return self.first_missing(STAGES[name].inputs) or name
        return None

    def why_run(self, name: str, settings: Settings) -> str | None:
        """Why a batch run cannot skip this stage; None if it can."""
        record = self.records.get(name)
        if record is None:
            return "not run yet"
        if different := self.different_settings(name, settings):
            return f"{', '.join(different)} changed"
        if not self.stands(name) or record["sources"] != source_hashes(name, settings):
            return "its inputs changed"
        if "code" not in record:
            return "last run by hand"
        if record["code"] != STAGES[name].code_hash():
            return "its code changed"
        if not (self.folder / "notebooks" / f"{name}.ipynb").exists():
            return "its executed notebook is missing"
        if altered := self.altered(name):
            return f"{altered[0]} is missing or altered"
        return None

    def different_settings(self, name: str, settings: Settings) -> list[str]:
        used = self.records[name]["settings"]
        return [n for n in STAGES[name].settings if n not in PLACES and used.get(n) != settings[n]]

    def altered(self, name: str) -> list[str]:
        files = self.records[name]["files"]
        return [f for f in files if not (self.folder / f).is_file() or digest(self.folder / f) != files[f]]


def source_hashes(name: str, settings: Settings) -> dict[str, str]:
    hashes = {}
    for setting in SOURCE_SETTINGS:
        if setting in STAGES[name].settings and settings[setting]:
            if not (path := Path(settings[setting])).exists():
                raise ValueError(f"{path} does not exist. Check the path given for {setting}.")
            hashes[setting] = digest(path)
    if "sweep" in STAGES[name].settings:
        tables = sorted(Path(settings["sweep"] or REFERENCE_SWEEP).glob("*.csv"))
        hashes |= {f"sweep/{table.name}": digest(table) for table in tables}
    return hashes


def result_hash(name: str, files: dict[str, str]) -> str:
    """What later stages depend on. The model counts through the hash of its weights, in dataset.json."""
    data = sorted(
        item for item in files.items() if STAGES[name].declares(item[0]) and item[0] != "model.keras"
    )
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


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
