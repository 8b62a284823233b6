"""Reading a sweep's joined tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.checks import blaming_input
from neuroprofile.csv_tables import read_table
from neuroprofile.files import PathLike
from neuroprofile.resources import REFERENCE_SWEEP
from neuroprofile.run.sweep.folder import DONE, SweepFolder


class SweepResults:
    """The sweep in `folder`, or the reference sweep. `name` is None for the latter.

    `runs` are the finished `cells`. They and the other tables have a column `group`, which names the runs
    that share their data and network. `detectors` is empty if no run held the contest.
    """

    @blaming_input()
    def __init__(self, folder: PathLike | None) -> None:
        self._folder = REFERENCE_SWEEP if folder is None else Path(folder)
        self.name = None if folder is None else self._folder.resolve().name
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
        held_contest = SweepFolder(self._folder).summary("detectors")
        self.detectors = self._labelled("detectors") if held_contest else pd.DataFrame()

    def overview(self) -> dict[str, Any]:
        facts = {"cells": len(self.cells), "runs": len(self.runs), "shared_settings": self.shared_settings}
        return {"name": self.name, **facts}

    def _labelled(self, name: str) -> pd.DataFrame:
        return self.runs[["cell", "data", "network", "group", "seed"]].merge(self._read(name), on="cell")

    def _read(self, name: str) -> pd.DataFrame:
        if not (path := SweepFolder(self._folder).summary(name)):
            raise ValueError(
                f"{self._folder / name}.csv is missing. Wait for the sweep to end, or repeat its command."
            )
        return read_table(path)
