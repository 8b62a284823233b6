"""What the runs of a sweep agree on. Tables come as `SweepResults` has them, with a `group` for each row."""

import numpy as np
import pandas as pd

from neuroprofile.paper.evidence import printed_tables
from neuroprofile.paper.verdicts import FAILS, HOLDS, PARTLY
from neuroprofile.stats.tables import MIN_IMAGES

GENERAL, SOME_NETWORKS, SOME_SEEDS = "general", "some networks", "some seeds"
NO_RUN, NOT_JUDGED = "no run", "not judged"
BEST_BASELINE, PAPERS_DISTANCE = "the best baseline", "the paper's distance"
AHEAD, LEVEL, BEHIND = "ahead", "level", "behind"
_CLAIM = ["claim", "set", "statement"]
_VERDICTS = [HOLDS, PARTLY, FAILS]
_MARGINS = [
    *("cell", "group", "seed", "against", "detector", "auroc", "monitor_auroc"),
    *("difference", "difference_low", "difference_high", "outcome"),
]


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


def monitor_margins(detectors: pd.DataFrame) -> pd.DataFrame:
    """Each run's monitor against the paper's distance and against its best baseline, in mean AUROC.

    `outcome` is ahead or behind when the paired interval of the difference excludes zero, and else level.
    """
    if detectors.empty:
        return pd.DataFrame(columns=_MARGINS)
    means = detectors[detectors["set"] == "mean"].dropna(subset=["auroc", "difference"])
    is_ours, is_papers = means["detector"].str.startswith("monitor"), means["detector"] == "distance"
    best = means[~is_ours & ~is_papers].groupby("cell", sort=False)["auroc"].idxmax()
    rivals = pd.concat(
        [means.loc[best].assign(against=BEST_BASELINE), means[is_papers].assign(against=PAPERS_DISTANCE)],
        ignore_index=True,
    )
    rivals["monitor_auroc"] = rivals["auroc"] + rivals["difference"]
    clear = [rivals["difference_low"] > 0, rivals["difference_high"] < 0]
    rivals["outcome"] = np.select(clear, [AHEAD, BEHIND], LEVEL)
    return rivals[_MARGINS]
