"""Reading a finished sweep, and what its runs agree on. The functions take the tables of `SweepResults`."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.checks import blaming_input
from neuroprofile.display import span
from neuroprofile.stats.by_class import MIN_IMAGES
from neuroprofile.storage.archives import require_readable
from neuroprofile.storage.files import PathLike, read_json
from neuroprofile.storage.tables import read_table
from neuroprofile.study.claims import FAILS, HOLDS, PARTLY, printed_tables
from neuroprofile.study.folder import Run
from neuroprofile.study.names import DETECTORS
from neuroprofile.study.settings import preset_settings
from neuroprofile.study.stages import REFERENCE_SWEEP
from neuroprofile.study.tables import Agreement, rotation_agreement

FORMAT, FORMAT_VERSION = "neuroprofile sweep", 1
DONE = "done"  # the status of a finished cell
BEST_BASELINE, PAPERS_DISTANCE = "the best baseline", "the paper's distance"
BEST_OF_ONE_LAYER = "the best one-layer baseline"
_CLAIM = ["claim", "set", "statement"]
_VERDICTS = [HOLDS, PARTLY, FAILS]
_MARGINS = [
    *("cell", "group", "seed", "against", "detector", "auroc", "monitor_auroc"),
    *("difference", "difference_low", "difference_high", "outcome", "ours"),
]
_BUILT_IN_DETECTORS = (*DETECTORS, "risk", "averaged", "confidence")
_HEADLINE_DETECTORS = ("monitor", "monitor_no_layers", "max_softmax", "distance", "risk", "confidence")
_ECONOMIES = {"rotation_size", "baselines", "contest_sets", "evasion_size"}  # settings that only spare time


class SweepResults:
    """The sweep in `folder`, or the reference sweep, whose `name` is None. `runs` are the finished `cells`.

    In each table, `group` names the runs that share data and network. Those of a stage not run are empty.
    """

    @blaming_input()
    def __init__(self, folder: PathLike | None) -> None:
        path = REFERENCE_SWEEP if folder is None else Path(folder)
        self.name = None if folder is None else path.resolve().name
        self.shared_settings = read_shared_settings(path)
        if missing := [name for name in ("cells", "claims", "deltas") if not (path / f"{name}.csv").exists()]:
            raise ValueError(f"{path / missing[0]}.csv is missing. Let the sweep end, or repeat its command.")
        cells = read_table(path / "cells.csv")
        as_written = pd.read_csv(path / "cells.csv", dtype=str, keep_default_na=False)
        for name in cells.select_dtypes(["number", "bool"]).columns.intersection(["data", "network"]):
            cells[name] = as_written[name]  # a network may be called 007
        self._varied = as_written.loc[:, "status":].iloc[:, 1:].rename(columns={"architecture": "network"})
        cells["group"] = cells["network"] + (" on " + cells["data"] if cells["data"].nunique() > 1 else "")
        self.cells, self.runs = cells, cells[cells["status"] == DONE]

        def joined(name: str) -> pd.DataFrame:
            labels, file = self.runs[["cell", "data", "network", "group", "seed"]], path / f"{name}.csv"
            return labels.merge(read_table(file), on="cell") if file.exists() else pd.DataFrame()

        self.claims, self.deltas, self.passing = joined("claims"), joined("deltas"), joined("passing")
        self.detectors, self.detectors_no_layers = joined("detectors"), joined("detectors_no_layers")
        self.wrong_or_right = joined("wrong_or_right")

    def overview(self) -> dict[str, Any]:
        """Facts for the report. `standard` is the group, if any, that is the standard study under other seeds."""
        paper = {name: setting_text(value) for name, value in preset_settings("paper").items()}
        alike = (self._varied == pd.Series(paper).reindex(self._varied.columns)).all(axis=1)
        alike &= (self.cells["data"] == paper["data"]) & (self.shared_settings.keys() <= _ECONOMIES)
        whole = self.runs[alike.groupby(self.cells["group"]).transform("all")[self.runs.index]]
        standard = next(iter(whole[["group", "data", "network"]].to_dict("records")), None)
        facts = {"cells": len(self.cells), "runs": len(self.runs), "shared_settings": self.shared_settings}
        return {"name": self.name, **facts, "standard": standard}


def read_shared_settings(folder: Path) -> dict[str, str]:
    """The settings that a sweep's cells share and the paper preset does not. Any other folder is refused."""
    if not (path := folder / "sweep.json").is_file():
        raise ValueError(f"There is no sweep in {folder}. Make one with: neuroprofile sweep FILE.yml")
    match read_json(path):
        case {"format": kind, "format_version": int(version)} as stored if kind == FORMAT:
            require_readable(folder, version, FORMAT_VERSION)
            return stored.get("shared_settings", {})
    raise ValueError(f"{path} was not written by a neuroprofile sweep. Choose another folder.")


def setting_text(value: Any) -> str:
    """A setting's value as `--set` takes it."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def claim_counts(claims: pd.DataFrame) -> pd.DataFrame:
    """For each claim and group, the runs with each verdict. `judged` is their sum."""
    flags = {verdict: claims["verdict"] == verdict for verdict in _VERDICTS}
    counts = claims.assign(**flags).groupby([*_CLAIM, "group"], sort=False)[_VERDICTS].sum()
    table = counts.assign(judged=counts.sum(axis=1)).reset_index()
    return table.sort_values(["claim", "set"], kind="stable", ignore_index=True)


def claim_scopes(counts: pd.DataFrame) -> pd.DataFrame:
    """How far each claim reaches. `always_in` lists the groups in whose every judged run it holds."""
    rows = []
    for claim, groups in counts.groupby(_CLAIM, sort=False):
        holds, partly, fails, judged = groups[[*_VERDICTS, "judged"]].sum()
        always_in = groups["group"][(groups["judged"] > 0) & (groups[HOLDS] == groups["judged"])].tolist()
        if holds == judged:
            scope = "general" if judged else "not judged"
        else:
            scope = "some networks" if always_in else "some seeds" if holds else "no run"
        rows.append((*claim, holds, partly, fails, judged, scope, "; ".join(always_in)))
    return pd.DataFrame(rows, columns=[*_CLAIM, *_VERDICTS, "judged", "scope", "always_in"])


def measured_deltas(deltas: pd.DataFrame) -> pd.DataFrame:
    """The deltas for rotation, then noise, that rest on enough images for the claims to count them."""
    kept = deltas[deltas["set"].isin(["rotation", "noise"]) & (deltas["n_other"] >= MIN_IMAGES)]
    return kept.dropna(subset="cliffs_delta").sort_values(["set", "class"], ascending=[False, True])


def delta_ranges(deltas: pd.DataFrame) -> pd.DataFrame:
    """Each class's delta over the runs of each group, and on Fashion-MNIST the paper's."""
    by_class = deltas.groupby(["data", "network", "set", "class", "class_name"], sort=False)["cliffs_delta"]
    ranges = by_class.agg(runs="size", lowest="min", median="median", highest="max").reset_index()
    paper_tests = printed_tables()[1]
    paper = paper_tests[["set", "class"]].assign(data="fashion-mnist", paper=paper_tests["cliffs_delta"])
    return ranges.merge(paper, on=["data", "set", "class"], how="left")


def monitor_margins(detectors: pd.DataFrame, no_layers: pd.DataFrame | None = None) -> pd.DataFrame:
    """Each run's monitor against its best baseline and against the paper's distance, in mean AUROC.

    If a baseline reads earlier layers, the best of the others also meets the monitor, with and without its
    layers. `outcome` is level unless the paired interval of the difference excludes zero.
    """
    if detectors.empty:
        return pd.DataFrame(columns=_MARGINS)
    duels = [_duel(detectors, BEST_BASELINE)]
    if (layered := detectors["detector"] == "neighbours_layers").any():
        # A user's own detector may read earlier layers too.
        duels.append(_duel(detectors[~layered & detectors["detector"].isin(DETECTORS)], BEST_OF_ONE_LAYER))
        if no_layers is not None and not no_layers.empty:
            duels.append(_duel(no_layers, BEST_OF_ONE_LAYER, "monitor_no_layers"))
    rivals = pd.concat([*duels, _duel(detectors, PAPERS_DISTANCE)], ignore_index=True)
    outcome = np.select([rivals.difference_low > 0, rivals.difference_high < 0], ["ahead", "behind"], "level")
    return rivals.assign(monitor_auroc=rivals.auroc + rivals.difference, outcome=outcome)[_MARGINS]


def _duel(contest: pd.DataFrame, against: str, ours: str = "monitor") -> pd.DataFrame:
    means = contest[contest["set"] == "mean"].dropna(subset=["auroc", "difference"])
    others = means[~means["detector"].isin([name for name in DETECTORS if name.startswith("monitor")])]
    rivals = others[(others["detector"] == "distance") == (against == PAPERS_DISTANCE)]
    return rivals.loc[rivals.groupby("cell", sort=False)["auroc"].idxmax()].assign(against=against, ours=ours)


def headline_ranges(passing: pd.DataFrame, detectors: pd.DataFrame, errors: pd.DataFrame) -> pd.DataFrame:
    """The lowest and the highest value of each headline figure among the runs of each group."""
    keys = ["group", "measure", "detector", "set"]
    sources = {
        "passing": (passing.assign(detector="distance"), "share"),
        "caught": (detectors, "caught_at_5"),
        "auroc": (detectors, "auroc"),
        "wrong_or_right": (errors, "auroc"),
    }
    parts = [rows.assign(measure=m, value=rows[column]) for m, (rows, column) in sources.items() if len(rows)]
    values = pd.concat(parts or [pd.DataFrame()]).reindex(columns=[*keys, "value"])
    is_users_own = ~values["detector"].isin(_BUILT_IN_DETECTORS)
    kept = values[values["detector"].isin(_HEADLINE_DETECTORS) | is_users_own].dropna(subset="value")
    return kept.groupby(keys, sort=False)["value"].agg(runs="size", lowest="min", highest="max").reset_index()


def beside(value: float, lowest: float, highest: float, spec: str) -> str:
    """The other seeds' range, worded for brackets after a value. A bare range that misses it would read as a slip."""
    others, shown = span([lowest, highest], spec), format(value, spec)
    if shown == others:
        return "the same with other seeds"
    within = lowest <= value <= highest or shown in (format(lowest, spec), format(highest, spec))
    return others if within else f"but {others} with other seeds"


class OtherSeeds:
    """A sweep's `n` repeats of this run under other seeds. There are none unless it is the `standard` study."""

    def __init__(self, run: Run, *, standard: bool) -> None:
        self.n, swept = 0, standard and run.manifest.has("tables/variability_headlines.csv")
        if swept and (group := run.facts("notes/sweep")["standard"]):

            def own(name: str, *columns: str) -> pd.DataFrame:
                table = run.table(f"variability_{name}")
                return table[(table[list(columns)].astype(str) == [group[c] for c in columns]).all(axis=1)]

            self.n = int(own("runs", "data", "network").runs.sum())
            self._headlines, self._claims = own("headlines", "group"), own("claims", "group")
            self._deltas, self._margins = own("deltas", "data", "network"), own("monitor", "group")

    def span(self, value: float, measure: str, detector: str, name: str, spec: str = ".0%") -> str:
        """The range of the headline figure that has this value here, or nothing if the sweep lacks it."""
        if not self.n:
            return ""
        rows = self._headlines.query("measure == @measure and detector == @detector and set == @name")
        return beside(value, rows.lowest.min(), rows.highest.max(), spec) if rows.lowest.notna().any() else ""

    def margins(self) -> pd.DataFrame:
        """The monitor against the best baseline, in each of those runs."""
        return self._margins[self._margins.against == BEST_BASELINE] if self.n else pd.DataFrame()

    def holding(self, claim: int, name: str) -> str:
        rows = self._claims[(self._claims.claim == claim) & (self._claims["set"] == name)]
        return f"{rows.holds.sum()} of {rows.judged.sum()}"

    def noise_deltas(self, k: int) -> list[dict[str, Any]]:
        """The row of `delta_ranges` for the noise that class `k` takes, if there is one."""
        return self._deltas.query("set == 'noise' and `class` == @k").to_dict("records") if self.n else []

    def agreement(self) -> Agreement | None:
        found = rotation_agreement(self._deltas) if self.n else None
        return found if found and found.classes else None
