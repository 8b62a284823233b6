"""Judging the paper's claims again under another reading of its method."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from neuroprofile.stats.claims import judge_claims
from neuroprofile.stats.detection import auroc
from neuroprofile.stats.tables import class_deltas
from neuroprofile.study.distances import Density, distance_of
from neuroprofile.study.resources import paper_tables
from neuroprofile.study.run import Dataset
from neuroprofile.trace import Trace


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
    paper_distances, paper_tests = paper_tables() if dataset.is_paper_data else (None, None)
    claims = judge_claims(
        distances,
        None,
        None,
        n_classes=dataset.n_classes,
        paper_distances=paper_distances,
        paper_tests=paper_tests,
    )
    claims = claims[claims.verdict != "not applicable"]
    scores = {name: table.distance.dropna() for name, table in sets.items()}
    deltas = class_deltas(distances, dataset.n_classes, ["rotation"]).cliffs_delta.dropna()
    return {
        "auroc_noise": auroc(scores["test"], scores["noise"]),
        "auroc_rotation": auroc(scores["test"], scores["rotation"]),
        "median_rotation_delta": deltas.median() if len(deltas) else np.nan,
        **{f"claim_{row.claim}": row.verdict for row in claims.itertuples()},
    }
