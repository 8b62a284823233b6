"""Putting the claims to a run, or to another reading of the paper's method."""

from collections.abc import Mapping

import pandas as pd

from neuroprofile.data.dataset import Dataset
from neuroprofile.detectors.distances import Density, distance_of
from neuroprofile.paper.claims import CLAIMS, AboutNamedClasses
from neuroprofile.paper.evidence import Evidence, paper_figures, run_figures
from neuroprofile.paper.verdicts import NOT_APPLICABLE
from neuroprofile.stats import auroc, class_deltas
from neuroprofile.trace import Trace

COLUMNS = ["claim", "set", "rule", "paper", "ours", "verdict", "statement", "question"]


def judge_claims(
    distances: pd.DataFrame,
    dataset: Dataset,
    *,
    tests: pd.DataFrame | None = None,
    neurons: pd.DataFrame | None = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """A row per claim, and for claims about rotation a row per rotation set.

    `tests` comes from `compare_sets` and `neurons` from `describe_neurons`; without them claims 8 and 1 are
    left out. On other data than the paper's, its column is empty, and claims 4 and 6 are not applicable.
    """
    bounded = any(
        table is not None and (table["set"] == "rotation_bounded").any() for table in (distances, tests)
    )
    rotations = ["rotation"] + ["rotation_bounded"] * bounded
    figures = run_figures(distances, dataset.n_classes, rotations)
    evidence, paper = Evidence(figures, tests, neurons, alpha / dataset.n_classes), Evidence(paper_figures())
    rows = []
    for number, claim in CLAIMS.items():
        judge, rule = claim.judge, claim.rule
        if isinstance(claim, AboutNamedClasses) and not dataset.is_paper_data:
            judge, rule = claim.describe, claim.elsewhere
        reported = claim.in_paper(paper) if dataset.is_paper_data else ""
        for name in rotations if claim.about == "rotation" else [claim.about]:
            if finding := judge(evidence, name):
                rows.append((number, name, rule, reported, *finding, claim.statement, claim.question))
    return pd.DataFrame(rows, columns=COLUMNS)


def distances_under(density: Density, traces: Mapping[str, Trace]) -> dict[str, pd.DataFrame]:
    return {
        name: pd.DataFrame(
            {"set": name, "prediction": trace.predictions, "distance": distance_of(density, trace)}
        )
        for name, trace in traces.items()
    }


def judge_variant(sets: Mapping[str, pd.DataFrame], dataset: Dataset) -> dict[str, object]:
    """Detection against the test set, the median delta of rotation, and the verdicts that distances decide."""
    distances = pd.concat(sets.values(), ignore_index=True)
    claims = judge_claims(distances, dataset)
    scores = {name: table.distance.dropna() for name, table in sets.items()}
    deltas = class_deltas(distances, dataset.n_classes, ["rotation"]).cliffs_delta.dropna()
    return {
        "auroc_noise": auroc(scores["test"], scores["noise"]),
        "auroc_rotation": auroc(scores["test"], scores["rotation"]),
        "median_rotation_delta": deltas.median(),
        **{f"claim_{row.claim}": row.verdict for row in claims.itertuples() if row.verdict != NOT_APPLICABLE},
    }
