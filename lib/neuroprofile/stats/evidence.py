"""The figures by class that the claims are judged on, in one shape for a run and for the paper."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from neuroprofile.stats.samples import require_columns
from neuroprofile.stats.tables import class_deltas, share_inside, summarise

MIN_IMAGES = 5


@dataclass(frozen=True)
class Evidence:
    """`table` is indexed by set and class. It has n, mean, std and cliffs_delta, and for a run the shares."""

    table: pd.DataFrame

    @classmethod
    def of_run(cls, distances: pd.DataFrame, n_classes: int, rotation_sets: Sequence[str]) -> "Evidence":
        names, others = [""] * n_classes, ["test", "noise", *rotation_sets]
        return cls._joined(
            summarise(distances, names, ["train", *others]),
            class_deltas(distances, n_classes, others),
            share_inside(distances, names, rotation_sets).drop(columns=["class_name", "n"]),
        )

    @classmethod
    def of_paper(cls, paper_distances: pd.DataFrame, paper_tests: pd.DataFrame) -> "Evidence":
        distance_columns = ["set", "class", "n", "mean", "std"]
        test_columns = ["set", "class", "cliffs_delta"]
        require_columns(paper_distances, distance_columns, "the paper's distances")
        require_columns(paper_tests, test_columns, "the paper's tests")
        return cls._joined(paper_distances[distance_columns], paper_tests[test_columns])

    @classmethod
    def _joined(cls, table: pd.DataFrame, *others: pd.DataFrame) -> "Evidence":
        for other in others:
            table = table.merge(other, on=["set", "class"], how="left")
        return cls(table.set_index(["set", "class"]))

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
