"""What the runs of a sweep agree on. Tables come as `SweepResults` has them, with a `group` for each row."""

import numpy as np
import pandas as pd

from neuroprofile.paper.evidence import printed_tables
from neuroprofile.paper.verdicts import FAILS, HOLDS, PARTLY
from neuroprofile.stats.tables import MIN_IMAGES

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
