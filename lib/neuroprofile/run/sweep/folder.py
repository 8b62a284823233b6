"""A sweep's folder: its marker file, and the files that came back from each cell."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.csv_tables import read_table
from neuroprofile.files import read_json, write_json
from neuroprofile.run.manifest import Manifest
from neuroprofile.run.settings import SOURCES
from neuroprofile.run.sweep.grid import Cell
from neuroprofile.run.sweep.worker import Outcome

FORMAT, FORMAT_VERSION = "neuroprofile sweep", 1
SUMMARIES = ("cells", "claims", "deltas", "detectors", "false_alarms")
DONE, FAILED, PENDING = "done", "failed", "pending"


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._marker = path, path / "sweep.json"

    def description(self) -> dict[str, Any]:
        if not self._marker.is_file():
            raise ValueError(f"There is no sweep in {self.path}. Make one with: neuroprofile sweep FILE.yml")
        stored = read_json(self._marker)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise ValueError(
                f"{self._marker} was not written by a neuroprofile sweep. Choose another folder."
            )
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {stored['format_version']}, and this neuroprofile reads up to "
                f"{FORMAT_VERSION}. Upgrade neuroprofile."
            )
        return stored

    def describe(self, description: dict[str, Any]) -> None:
        write_json(self._marker, {"format": FORMAT, "format_version": FORMAT_VERSION, **description})

    def require_ours(self) -> None:
        """Refuse a folder in which a sweep would write over someone else's files."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file. A sweep needs a folder.")
        entries = ("cells", "failed", *(f"{name}.csv" for name in SUMMARIES))
        if self._marker.exists():
            self.description()
        elif taken := [name for name in entries if (self.path / name).exists()]:
            raise ValueError(
                f"{self.path} is not a sweep's folder, and a sweep would write over its {taken[0]}. "
                "Choose another --out."
            )

    def has_finished(self, cell: Cell) -> bool:
        """Whether the cell's results are here, from the same settings and the same contents of users' files."""
        manifest = Manifest(self._results(cell))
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
