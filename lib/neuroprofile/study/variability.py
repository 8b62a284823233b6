"""What the runs of a sweep agree on. Tables come as `SweepResults` has them, with a `group` for each row."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.checks import blaming_input
from neuroprofile.display import span
from neuroprofile.files import PathLike, read_table
from neuroprofile.runs.folder import Run
from neuroprofile.runs.settings import preset_settings
from neuroprofile.runs.stages import REFERENCE_SWEEP
from neuroprofile.stats.by_class import MIN_IMAGES
from neuroprofile.study.claims import FAILS, HOLDS, PARTLY, printed_tables
from neuroprofile.study.sweep import DONE, SweepFolder, setting_text
from neuroprofile.study.tables import Agreement, rotation_agreement

GENERAL, SOME_NETWORKS, SOME_SEEDS = "general", "some networks", "some seeds"
NO_RUN, NOT_JUDGED = "no run", "not judged"
BEST_BASELINE, PAPERS_DISTANCE = "the best baseline", "the paper's distance"
BEST_OF_ONE_LAYER = "the best one-layer baseline"
AHEAD, LEVEL, BEHIND = "ahead", "level", "behind"
_CLAIM = ["claim", "set", "statement"]
_VERDICTS = [HOLDS, PARTLY, FAILS]
_MARGINS = [
    *("cell", "group", "seed", "against", "detector", "auroc", "monitor_auroc"),
    *("difference", "difference_low", "difference_high", "outcome", "ours"),
]
_HEADLINE_DETECTORS = ("monitor", "monitor_no_layers", "max_softmax", "distance", "risk", "confidence")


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
            scope = GENERAL if judged else NOT_JUDGED
        else:
            scope = SOME_NETWORKS if always_in else SOME_SEEDS if holds else NO_RUN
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

    Where a baseline reads earlier layers too, the best of the others is a further rival, and meets the monitor
    without its layers as well. `outcome` is ahead or behind when the paired interval of the difference excludes
    zero, and else level.
    """
    if detectors.empty:
        return pd.DataFrame(columns=_MARGINS)
    means = _means(detectors)
    one_layer = means[means["detector"] != "neighbours_layers"]
    duels = [_best(means).assign(against=BEST_BASELINE, ours="monitor")]
    if len(one_layer) < len(means):
        duels.append(_best(one_layer).assign(against=BEST_OF_ONE_LAYER, ours="monitor"))
        if no_layers is not None and not no_layers.empty:
            duels.append(_best(_means(no_layers)).assign(against=BEST_OF_ONE_LAYER, ours="monitor_no_layers"))
    duels.append(means[means["detector"] == "distance"].assign(against=PAPERS_DISTANCE, ours="monitor"))
    rivals = pd.concat(duels, ignore_index=True)
    rivals["monitor_auroc"] = rivals["auroc"] + rivals["difference"]
    clear = [rivals["difference_low"] > 0, rivals["difference_high"] < 0]
    rivals["outcome"] = np.select(clear, [AHEAD, BEHIND], LEVEL)
    return rivals[_MARGINS]


def headline_ranges(
    passing: pd.DataFrame, detectors: pd.DataFrame, wrong_or_right: pd.DataFrame
) -> pd.DataFrame:
    """The lowest and the highest value of each headline figure among the runs of each group."""
    keys = ["group", "measure", "detector", "set"]
    sources = {
        "passing": (passing.assign(detector="distance"), "share"),
        "caught": (detectors, "caught_at_5"),
        "auroc": (detectors, "auroc"),
        "wrong_or_right": (wrong_or_right, "auroc"),
    }
    parts = [
        table.assign(measure=measure, value=table[column])[[*keys, "value"]]
        for measure, (table, column) in sources.items()
        if not table.empty
    ]
    values = pd.concat(parts) if parts else pd.DataFrame(columns=[*keys, "value"])
    values = values[values["detector"].isin(_HEADLINE_DETECTORS)].dropna(subset="value")
    return (
        values.groupby(keys, sort=False)["value"].agg(runs="size", lowest="min", highest="max").reset_index()
    )


def _means(contest: pd.DataFrame) -> pd.DataFrame:
    return contest[contest["set"] == "mean"].dropna(subset=["auroc", "difference"])


def _best(means: pd.DataFrame) -> pd.DataFrame:
    baselines = means[~means["detector"].str.startswith("monitor") & (means["detector"] != "distance")]
    return means.loc[baselines.groupby("cell", sort=False)["auroc"].idxmax()]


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


def beside(value: float, lowest: float, highest: float, spec: str) -> str:
    """The other seeds' range, worded for brackets after a value. A bare range that misses it would read as a slip."""
    others, shown = span([lowest, highest], spec), format(value, spec)
    if shown == others:
        return "the same with other seeds"
    within = lowest <= value <= highest or shown in (format(lowest, spec), format(highest, spec))
    return others if within else f"but {others} with other seeds"


class OtherSeeds:
    """`n` counts those runs. It is 0 unless this run is the `standard` study, and the sweep repeats that."""

    def __init__(self, run: Run, *, standard: bool) -> None:
        swept = standard and run.manifest.has("tables/variability_headlines.csv")
        self.n = 0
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
        rows = self._headlines
        rows = rows[(rows.measure == measure) & (rows.detector == detector) & (rows["set"] == name)]
        return beside(value, rows.lowest.min(), rows.highest.max(), spec) if rows.lowest.notna().any() else ""

    def margins(self) -> pd.DataFrame:
        """The monitor against the best baseline, in each of those runs."""
        return self._margins[self._margins.against == BEST_BASELINE] if self.n else pd.DataFrame()

    def holding(self, claim: int, name: str) -> str:
        rows = self._claims[(self._claims.claim == claim) & (self._claims["set"] == name)]
        return f"{rows.holds.sum()} of {rows.judged.sum()}"

    def agreement(self) -> Agreement | None:
        found = rotation_agreement(self._deltas) if self.n else None
        return found if found and found.classes else None
