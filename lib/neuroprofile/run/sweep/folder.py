"""A sweep's folder: its marker file, and the files that came back from each cell."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.csv_tables import read_table
from neuroprofile.files import digest, read_json, write_json
from neuroprofile.run.manifest import DamagedManifest, Manifest
from neuroprofile.run.settings import SOURCES
from neuroprofile.run.sweep.grid import Cell
from neuroprofile.run.sweep.worker import JOINED, SUMMARISED, Outcome

FORMAT, FORMAT_VERSION = "neuroprofile sweep", 1
SUMMARIES = ("cells", "claims", "deltas", *JOINED)
DONE, FAILED, PENDING = "done", "failed", "pending"


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._marker = path, path / "sweep.json"

    def description(self) -> dict[str, Any]:
        if not self._marker.is_file():
            raise ValueError(f"There is no sweep in {self.path}. Make one with: neuroprofile sweep FILE.yml")
        try:
            stored = read_json(self._marker)
        except ValueError as error:
            raise ValueError(f"{error} Delete it, and repeat the sweep's command.") from error
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(
                f"{self._marker} was not written by a neuroprofile sweep. Choose another folder."
            )
        damaged = ValueError(f"{self._marker} is damaged. Delete it, and repeat the sweep's command.")
        if not isinstance(stored.get("format_version"), int):
            raise damaged
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {stored['format_version']}, and this neuroprofile reads up to "
                f"{FORMAT_VERSION}. Upgrade neuroprofile."
            )
        if not isinstance(stored.get("shared_settings"), dict):
            raise damaged
        return stored

    def describe(self, description: dict[str, Any]) -> None:
        write_json(self._marker, {"format": FORMAT, "format_version": FORMAT_VERSION, **description})

    def seal(self) -> None:
        """Note the hash of each joined table."""
        tables = [path for name in SUMMARIES if (path := self.path / f"{name}.csv").is_file()]
        write_json(self._marker, self.description() | {"files": {path.name: digest(path) for path in tables}})

    def summary(self, name: str) -> Path | None:
        """A joined table, if the sweep has it. Sweeps that lack "files" are taken as they are."""
        path, hashes = self.path / f"{name}.csv", self.description().get("files")
        found = digest(path) if path.is_file() else None
        if isinstance(hashes, dict) and hashes.get(path.name) != found:
            raise ValueError(
                f"{path} is missing, or not the file that the sweep wrote. Repeat the sweep's command."
            )
        return path if found else None

    def require_ours(self) -> None:
        """Refuse a folder in which a sweep would write over someone else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. A sweep needs a folder.")
        entries = ("cells", "failed", *(f"{name}.csv" for name in SUMMARIES))
        if self._marker.exists():
            self.description()
        elif any(self.path.glob("cells/*/log.txt")):
            return  # only the marker is lost
        elif taken := [name for name in entries if (self.path / name).exists()]:
            raise ValueError(
                f"{self.path} is not a sweep's folder, and a sweep would write over its {taken[0]}. "
                "Choose another --out."
            )

    def has_finished(self, cell: Cell) -> bool:
        """Whether the cell's results are here, from the same settings and the same contents of users' files."""
        try:
            manifest = Manifest(self._results(cell))
        except DamagedManifest:
            return False
        tables = (f"tables/{name}.csv" for name in SUMMARISED)
        if not all(manifest.is_unaltered(table) for table in tables if manifest.writer(table)):
            return False
        # A file that only the workers have cannot be compared.
        here = cell.settings | {n: None for n in SOURCES if not Path(cell.settings[n] or ".").exists()}
        return all(
            name in manifest.records and not manifest.different_settings(name, cell.settings)
            for name in cell.stages
        ) and not manifest.different_sources(cell.stages[0], here)

    def keep(self, cell: Cell, outcome: Outcome) -> Path:
        """Store what came back, whole or not at all, in place of any earlier attempt. Return where."""
        results, failure, scratch = self._results(cell), self.path / "failed" / cell.name, self.path / ".work"
        shutil.rmtree(scratch, ignore_errors=True)
        files = outcome.files | ({"error.txt": f"{outcome.error}\n".encode()} if outcome.error else {})
        for relative, content in files.items():
            (scratch / "new" / relative).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "new" / relative).write_bytes(content)
        for earlier in (results, failure):
            if earlier.exists():
                earlier.rename(scratch / earlier.parent.name)
        target = failure if outcome.error else results
        target.parent.mkdir(exist_ok=True)
        (scratch / "new").rename(target)
        shutil.rmtree(scratch)
        return target

    def table(self, cell: Cell, name: str) -> pd.DataFrame | None:
        path = self._results(cell) / "tables" / f"{name}.csv"
        return read_table(path) if path.is_file() else None

    def _results(self, cell: Cell) -> Path:
        return self.path / "cells" / cell.name
