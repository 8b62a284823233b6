"""Reading a sweep's joined tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from neuroprofile.checks import blaming_input
from neuroprofile.csv_tables import read_table
from neuroprofile.files import PathLike
from neuroprofile.resources import REFERENCE_SWEEP
from neuroprofile.run.settings import preset_settings
from neuroprofile.run.sweep.folder import DONE, SweepFolder
from neuroprofile.run.sweep.labels import setting_text

# These only spare time: they shrink a sample, or leave out further rivals and sets.
_ECONOMIES = {"rotation_size", "baselines", "contest_sets", "evasion_size"}


class SweepResults:
    """The sweep in `folder`, or the reference sweep. `name` is None for the latter.

    `runs` are the finished `cells`. They and the other tables have a column `group`, which names the runs
    that share their data and network. Those of a stage that the sweep lacks are empty.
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
        self._varied = as_written.loc[:, "status":].iloc[:, 1:].rename(columns={"architecture": "network"})
        one_data_set = cells["data"].nunique() == 1
        self.cells = cells.assign(
            group=cells["network"] if one_data_set else cells["network"] + " on " + cells["data"]
        )
        self.runs = self.cells[self.cells["status"] == DONE]
        self.claims, self.deltas = self._labelled("claims"), self._labelled("deltas")
        self.detectors, self.detectors_no_layers, self.passing, self.wrong_or_right = (
            self._labelled(name) if SweepFolder(self._folder).summary(name) else pd.DataFrame()
            for name in ("detectors", "detectors_no_layers", "passing", "wrong_or_right")
        )

    def overview(self) -> dict[str, Any]:
        facts = {"cells": len(self.cells), "runs": len(self.runs), "shared_settings": self.shared_settings}
        return {"name": self.name, **facts, "standard": self._standard_group()}

    def _standard_group(self) -> dict[str, str] | None:
        """The group whose runs are the standard study under other seeds."""
        standard = {name: setting_text(value) for name, value in preset_settings("paper").items()}
        alike = (self._varied == pd.Series(standard).reindex(self._varied.columns)).all(axis=1)
        alike &= (self.cells["data"] == standard["data"]) & (self.shared_settings.keys() <= _ECONOMIES)
        whole = self.runs[alike.groupby(self.cells["group"]).transform("all")[self.runs.index]]
        return next(iter(whole[["group", "data", "network"]].to_dict("records")), None)

    def _labelled(self, name: str) -> pd.DataFrame:
        return self.runs[["cell", "data", "network", "group", "seed"]].merge(self._read(name), on="cell")

    def _read(self, name: str) -> pd.DataFrame:
        if not (path := SweepFolder(self._folder).summary(name)):
            raise ValueError(
                f"{self._folder / name}.csv is missing. Wait for the sweep to end, or repeat its command."
            )
        return read_table(path)
