"""Reading a finished sweep, and summarising how its results vary between runs.

A *sweep* repeats the study over a grid of data, networks and seeds. A *cell* is one point of that grid, and a
*group* is the cells that differ only in their seed. The functions here take the tables of `SweepResults`.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from neuroprofile.checks import blaming_input
from neuroprofile.stats.by_class import MIN_IMAGES
from neuroprofile.storage.archives import require_readable
from neuroprofile.storage.files import PathLike, read_json
from neuroprofile.storage.tables import read_table
from neuroprofile.study.claims import CLAIMS, FAILS, HOLDS, PARTLY, printed_tables
from neuroprofile.study.names import DETECTORS
from neuroprofile.study.settings import preset_settings
from neuroprofile.study.stages import REFERENCE_SWEEP

FORMAT = "neuroprofile sweep"
FORMAT_VERSION = 1
DONE = "done"  # the status of a finished cell

# What `monitor_margins` compares the monitor against.
BEST_BASELINE = "the best baseline"
BEST_OF_ONE_LAYER = "the best one-layer baseline"
PAPERS_DISTANCE = "the paper's distance"

_PREDICTION_LEVEL = 0.95
_LARGEST_DELTA = 0.9995  # any larger |delta| is printed as 1.000, and Fisher's z of 1 is infinite

_CLAIM_COLUMNS = ["claim", "set", "statement"]
_VERDICTS = [HOLDS, PARTLY, FAILS]
_MARGIN_COLUMNS = [
    "cell",
    "group",
    "seed",
    "against",
    "detector",
    "auroc",
    "monitor_auroc",
    "difference",
    "difference_low",
    "difference_high",
    "outcome",
    "ours",
]
_BUILT_IN_DETECTORS = (*DETECTORS, "risk", "averaged", "confidence")
_MONITOR_VARIANTS = [name for name in DETECTORS if name.startswith("monitor")]
# The built-in detectors whose ranges the report quotes. It also quotes those of a user's own detectors.
_HEADLINE_DETECTORS = ("monitor", "monitor_no_layers", "max_softmax", "distance", "risk", "confidence")
# A sweep may change these to save time, and still count as a repetition of the standard study.
_TIME_SAVING_SETTINGS = {"rotation_size", "baselines", "contest_sets", "evasion_size"}


class SweepResults:
    """The tables of the sweep in `folder`, or of the reference sweep that comes with the package if that is None.

    Attributes:
        name: The folder's name, or None for the reference sweep.
        shared_settings: The settings in which all cells differ from the paper preset, as text.
        cells: A row for each cell, with its "data", "network", "group", "seed" and "status".
        runs: The rows of the cells that finished.
        claims, deltas, passing, detectors, detectors_no_layers, wrong_or_right: The tables of the finished runs, one
            below the other, with the labels of each row's cell. A table is empty if the sweep skipped its stage.
    """

    @blaming_input()
    def __init__(self, folder: PathLike | None) -> None:
        self._folder = REFERENCE_SWEEP if folder is None else Path(folder)
        self.name = None if folder is None else self._folder.resolve().name
        self.shared_settings = read_shared_settings(self._folder)
        for name in ("cells", "claims", "deltas"):
            path = self._folder / f"{name}.csv"
            if not path.exists():
                raise ValueError(f"{path} is missing. Let the sweep end, or repeat its command.")

        cells = read_table(self._folder / "cells.csv")
        self._cells_as_text = pd.read_csv(self._folder / "cells.csv", dtype=str, keep_default_na=False)
        # A name that looks like a number, such as 007, must stay as it was written.
        for column in cells.select_dtypes(["number", "bool"]).columns.intersection(["data", "network"]):
            cells[column] = self._cells_as_text[column]
        cells["group"] = cells["network"]
        if cells["data"].nunique() > 1:
            cells["group"] += " on " + cells["data"]
        self.cells = cells
        self.runs = cells[cells["status"] == DONE]

        # A claim is identified by its number. Its wording depends on the release that ran the cell.
        statements = {number: claim.statement for number, claim in CLAIMS.items()}
        self.claims = self._read_results("claims")
        if "statement" in self.claims:
            self.claims["statement"] = self.claims["claim"].map(statements)
        self.deltas = self._read_results("deltas")
        self.passing = self._read_results("passing")
        self.detectors = self._read_results("detectors")
        self.detectors_no_layers = self._read_results("detectors_no_layers")
        self.wrong_or_right = self._read_results("wrong_or_right")

    def overview(self) -> dict[str, Any]:
        """Facts for the report. "standard" names the group, if any, that is the standard study under other seeds."""
        return {
            "name": self.name,
            "cells": len(self.cells),
            "runs": len(self.runs),
            "shared_settings": self.shared_settings,
            "standard": self._standard_group(),
        }

    def _read_results(self, name: str) -> pd.DataFrame:
        path = self._folder / f"{name}.csv"
        if not path.exists():
            return pd.DataFrame()
        labels = self.runs[["cell", "data", "network", "group", "seed"]]
        return labels.merge(read_table(path), on="cell")

    def _standard_group(self) -> dict[str, str] | None:
        """The labels of the first group that has a finished run, and the paper preset's settings in every cell."""
        if not self.shared_settings.keys() <= _TIME_SAVING_SETTINGS:
            return None
        paper = pd.Series({name: setting_text(value) for name, value in preset_settings("paper").items()})
        # The settings that the grid varies come after "status". The column "network" is a label, so the setting of
        # that name is stored as "architecture".
        varied = self._cells_as_text.loc[:, "status":].drop(columns="status")
        varied = varied.rename(columns={"architecture": "network"})
        is_standard = (varied == paper.reindex(varied.columns)).all(axis=1)
        is_standard &= self.cells["data"] == paper["data"]
        for labels in self.runs[["group", "data", "network"]].to_dict("records"):
            if is_standard[self.cells["group"] == labels["group"]].all():
                return labels
        return None


def read_shared_settings(folder: Path) -> dict[str, str]:
    """The settings in which all of a sweep's cells differ from the paper preset. Any other folder is refused."""
    path = folder / "sweep.json"
    if not path.is_file():
        raise ValueError(f"There is no sweep in {folder}. Make one with: neuroprofile sweep FILE.yml")
    match read_json(path):
        case {"format": kind, "format_version": int(version)} as stored if kind == FORMAT:
            require_readable(folder, version, FORMAT_VERSION)
            return stored.get("shared_settings", {})
    raise ValueError(f"{path} was not written by a neuroprofile sweep. Choose another folder.")


def setting_text(value: Any) -> str:
    """A setting's value, written as `--set` takes it."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def claim_counts(claims: pd.DataFrame) -> pd.DataFrame:
    """For each claim, set and group, the number of runs where it "holds", holds "partly" or "fails".

    "judged" is the sum of the three. It leaves out the runs where the claim is untested or not applicable.
    """
    has_verdict = {verdict: claims["verdict"] == verdict for verdict in _VERDICTS}
    by_group = claims.assign(**has_verdict).groupby([*_CLAIM_COLUMNS, "group"], sort=False)
    counts = by_group[_VERDICTS].sum()
    counts["judged"] = counts.sum(axis=1)
    return counts.reset_index().sort_values(["claim", "set"], kind="stable", ignore_index=True)


def claim_scopes(counts: pd.DataFrame) -> pd.DataFrame:
    """How generally each claim holds, from the table of `claim_counts`.

    Returns:
        A row for each claim and set, with the counts summed over the groups. "always_in" lists the groups where the
        claim holds in every judged run. "scope" is "general" if it holds in all judged runs, "some networks" if it
        always holds in some group, "some seeds" if it holds at all, and otherwise "no run" or "not judged".
    """
    rows = []
    for claim, groups in counts.groupby(_CLAIM_COLUMNS, sort=False):
        holds, partly, fails, judged = groups[[*_VERDICTS, "judged"]].sum()
        always_in = groups.query("judged > 0 and holds == judged")["group"].tolist()
        if not judged:
            scope = "not judged"
        elif holds == judged:
            scope = "general"
        elif always_in:
            scope = "some networks"
        elif holds:
            scope = "some seeds"
        else:
            scope = "no run"
        rows.append((*claim, holds, partly, fails, judged, scope, "; ".join(always_in)))
    return pd.DataFrame(rows, columns=[*_CLAIM_COLUMNS, *_VERDICTS, "judged", "scope", "always_in"])


def measured_deltas(deltas: pd.DataFrame) -> pd.DataFrame:
    """The Cliff's deltas of rotation, and then of noise, that rest on enough images for the claims to count them."""
    kept = deltas[deltas["set"].isin(["rotation", "noise"]) & (deltas["n_other"] >= MIN_IMAGES)]
    return kept.dropna(subset="cliffs_delta").sort_values(["set", "class"], ascending=[False, True])


def delta_ranges(deltas: pd.DataFrame) -> pd.DataFrame:
    """The "lowest", "median" and "highest" Cliff's delta of each set and class, over the "runs" of each group.

    "predicted_low" and "predicted_high" are the `prediction_interval` for a run with another seed. On Fashion-MNIST,
    the column "paper" has the paper's delta.
    """
    by_class = deltas.groupby(["data", "network", "set", "class", "class_name"], sort=False)["cliffs_delta"]
    ranges = by_class.agg(runs="size", lowest="min", median="median", highest="max").reset_index()
    intervals = [prediction_interval(values) for _, values in by_class]
    ranges = ranges.join(pd.DataFrame(intervals, columns=["predicted_low", "predicted_high"], dtype=float))
    printed = printed_tables().tests
    paper = printed[["set", "class"]].assign(data="fashion-mnist", paper=printed["cliffs_delta"])
    return ranges.merge(paper, on=["data", "set", "class"], how="left")


def prediction_interval(deltas: pd.Series) -> tuple[float, float]:
    """The 95% prediction interval for the Cliff's delta of one more run, given those of at least two runs.

    It is Student's interval, mean ± t s √(1 + 1/n). Delta is bounded, and skewed near its bounds, so the interval is
    computed for Fisher's z = artanh(delta) and transformed back.
    """
    n_runs = len(deltas)
    if n_runs < 2:
        return np.nan, np.nan
    z = np.arctanh(deltas.clip(-_LARGEST_DELTA, _LARGEST_DELTA))
    t = stats.t.ppf((1 + _PREDICTION_LEVEL) / 2, df=n_runs - 1)
    half_width = t * z.std(ddof=1) * np.sqrt(1 + 1 / n_runs)
    return float(np.tanh(z.mean() - half_width)), float(np.tanh(z.mean() + half_width))


def monitor_margins(detectors: pd.DataFrame, no_layers: pd.DataFrame | None = None) -> pd.DataFrame:
    """Compare each run's monitor with its best baseline and with the paper's distance, by mean AUROC.

    The monitor reads several layers of the network, and most baselines read only one. If the sweep includes the
    baseline that reads several, the monitor is also compared with the best of the rest.

    Args:
        detectors: `SweepResults.detectors`. Its "difference" is the monitor's AUROC minus that of the row's detector.
        no_layers: `SweepResults.detectors_no_layers`, which is the same for a monitor that reads one layer.

    Returns:
        A row for each run and comparison. "ours" names the monitor, "against" the comparison, and "detector" the
        baseline. "outcome" is "ahead" or "behind" if the paired interval of the difference excludes 0, else "level".
    """
    if detectors.empty:
        return pd.DataFrame(columns=_MARGIN_COLUMNS)
    is_distance = detectors["detector"] == "distance"
    reads_layers = detectors["detector"] == "neighbours_layers"

    comparisons = [_best_in_each_run(detectors[~is_distance], BEST_BASELINE)]
    if reads_layers.any():
        # A user's own detector is left out, since it may read several layers too.
        reads_one_layer = detectors["detector"].isin(DETECTORS) & ~reads_layers
        comparisons.append(_best_in_each_run(detectors[reads_one_layer & ~is_distance], BEST_OF_ONE_LAYER))
        if no_layers is not None and not no_layers.empty:
            baselines = no_layers[no_layers["detector"] != "distance"]
            comparisons.append(_best_in_each_run(baselines, BEST_OF_ONE_LAYER, ours="monitor_no_layers"))
    comparisons.append(_best_in_each_run(detectors[is_distance], PAPERS_DISTANCE))

    margins = pd.concat(comparisons, ignore_index=True)
    margins["monitor_auroc"] = margins.auroc + margins.difference
    margins["outcome"] = "level"
    margins.loc[margins.difference_low > 0, "outcome"] = "ahead"
    margins.loc[margins.difference_high < 0, "outcome"] = "behind"
    return margins[_MARGIN_COLUMNS]


def _best_in_each_run(results: pd.DataFrame, against: str, ours: str = "monitor") -> pd.DataFrame:
    """Each run's row with the highest mean AUROC, apart from the variants of the monitor, labelled as a comparison."""
    means = results[results["set"] == "mean"].dropna(subset=["auroc", "difference"])
    baselines = means[~means["detector"].isin(_MONITOR_VARIANTS)]
    best_rows = baselines.groupby("cell", sort=False)["auroc"].idxmax()
    return baselines.loc[best_rows].assign(against=against, ours=ours)


def headline_ranges(passing: pd.DataFrame, detectors: pd.DataFrame, errors: pd.DataFrame) -> pd.DataFrame:
    """The "lowest" and "highest" value of each main result, over the "runs" of each group.

    Args:
        passing: `SweepResults.passing`, the share of each set that the paper's distance does not flag.
        detectors: `SweepResults.detectors`, with AUROC and the true-positive rate at 5% false positives.
        errors: `SweepResults.wrong_or_right`, the AUROC for telling wrong predictions from correct ones.

    Returns:
        A row for each "group", "measure", "detector" and "set".
    """
    sources = [
        ("passing", passing.assign(detector="distance"), "share"),
        ("caught", detectors, "caught_at_5"),
        ("auroc", detectors, "auroc"),
        ("wrong_or_right", errors, "auroc"),
    ]
    parts = []
    for measure, table, column in sources:
        if len(table):
            parts.append(table.assign(measure=measure, value=table[column]))
    keys = ["group", "measure", "detector", "set"]
    values = pd.concat(parts or [pd.DataFrame()]).reindex(columns=[*keys, "value"])
    is_users_own = ~values["detector"].isin(_BUILT_IN_DETECTORS)
    values = values[values["detector"].isin(_HEADLINE_DETECTORS) | is_users_own].dropna(subset="value")
    return (
        values.groupby(keys, sort=False)["value"].agg(runs="size", lowest="min", highest="max").reset_index()
    )
