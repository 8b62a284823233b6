"""The figures by class that the claims are judged on, in one shape for a run and for the paper."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from neuroprofile.resources import PAPER_TABLES
from neuroprofile.stats.tables import MIN_IMAGES, class_deltas, share_inside, summarise


def printed_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables II to V (distances) and VI to VIII (tests), as the paper prints them."""
    return pd.read_csv(PAPER_TABLES / "distances.csv"), pd.read_csv(PAPER_TABLES / "tests.csv")


@dataclass(frozen=True)
class Evidence:
    """`table` is indexed by set and class. It has n, mean, std and cliffs_delta, and for a run the shares.

    A p-value in `tests` rejects at or under `level`, which is corrected for the number of classes.
    """

    table: pd.DataFrame
    tests: pd.DataFrame | None = None
    neurons: pd.DataFrame | None = None
    level: float = 0.0

    def of(self, set_name: str) -> pd.DataFrame:
        """One set's rows, indexed by class."""
        return self.table.xs(set_name)

    def paired(self, set_name: str, reference: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The rows of two sets, for the classes that have enough images in both."""
        rows, reference_rows = self.of(set_name), self.of(reference)
        enough = (rows["n"] >= MIN_IMAGES) & (reference_rows["n"] >= MIN_IMAGES)
        return rows[enough], reference_rows[enough]

    def deltas(self, set_name: str) -> pd.Series:
        """Cliff's delta of train against a set, for the classes with enough images."""
        return self.paired(set_name, "train")[0]["cliffs_delta"]


def run_figures(distances: pd.DataFrame, n_classes: int, rotation_sets: Sequence[str]) -> pd.DataFrame:
    names, others = [""] * n_classes, ["test", "noise", *rotation_sets]
    return _joined(
        summarise(distances, names, ["train", *others]),
        class_deltas(distances, n_classes, others),
        share_inside(distances, names, rotation_sets).drop(columns=["class_name", "n"]),
    )


def paper_figures() -> pd.DataFrame:
    distances, tests = printed_tables()
    return _joined(distances[["set", "class", "n", "mean", "std"]], tests[["set", "class", "cliffs_delta"]])


def _joined(table: pd.DataFrame, *others: pd.DataFrame) -> pd.DataFrame:
    for other in others:
        table = table.merge(other, on=["set", "class"], how="left")
    return table.set_index(["set", "class"])
