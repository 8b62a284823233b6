"""Reading a sweep's joined tables."""

from pathlib import Path

import pandas as pd

from neuroprofile.files import PathLike
from neuroprofile.study.csv_tables import read_table
from neuroprofile.study.resources import REFERENCE_SWEEP
from neuroprofile.study.sweep.folder import DONE, SweepFolder


class SweepResults:
    """The sweep in `folder`, or the reference sweep. `title` names it in a sentence.

    `runs` are the finished `cells`. They and the other tables have a column `group`, which names the runs
    that share their data and network. `detectors` is None if no run held the contest.
    """

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = REFERENCE_SWEEP if folder is None else Path(folder)
        self.is_reference = folder is None
        self.title = "the reference sweep" if folder is None else f"the sweep {self._folder.resolve().name}"
        self.shared_settings: dict[str, str] = SweepFolder(self._folder).description()["shared_settings"]
        cells = self._read("cells")
        as_written = pd.read_csv(self._folder / "cells.csv", dtype=str, keep_default_na=False)
        for name in cells.select_dtypes(["number", "bool"]).columns.intersection(["data", "network"]):
            cells[name] = as_written[name]  # a network may be called 007
        one_data_set = cells["data"].nunique() == 1
        self.cells = cells.assign(
            group=cells["network"] if one_data_set else cells["network"] + " on " + cells["data"]
        )
        self.runs = self.cells[self.cells["status"] == DONE]
        self.claims, self.deltas = self._labelled("claims"), self._labelled("deltas")
        self.detectors = self._labelled("detectors") if (self._folder / "detectors.csv").exists() else None

    def _labelled(self, name: str) -> pd.DataFrame:
        return self.runs[["cell", "data", "network", "group", "seed"]].merge(self._read(name), on="cell")

    def _read(self, name: str) -> pd.DataFrame:
        if not (path := self._folder / f"{name}.csv").is_file():
            raise ValueError(f"{path} is missing. Wait for the sweep to end, or repeat its command.")
        return read_table(path)
